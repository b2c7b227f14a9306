"""A few statistics that stand for a tensor, by which the other side can recognise it.

A model has too many values to keep, and the two sides order their axes differently. So each value is reduced
to statistics of its sorted elements: an image has the same ones with its channels first or last. Those cannot
show that a port has mixed the elements up, as by a wrong reshape. The `arrangement` is for that.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._float64.inputs import is_plain
from jaxgrad.parity._judge.tolerances import Locating, Measuring

MEAN_MAGNITUDE = 0
_RMS = 1
_MEAN = 2
_SAMPLES = slice(3, None)
_QUANTILES = np.array([0, 1, 3, 8, 16, 24, 32, 40, 48, 56, 61, 63, 64]) / 64
LENGTH = 3 + len(_QUANTILES)
_LEAST_CUBED = 1e-50  # The cubes of much smaller numbers would underflow.


class Sketch(NamedTuple):
    """No transpose changes any of this.

    Attributes:
        statistics: The mean magnitude, the root mean square, the mean, and some quantiles.
            No reshaping or repeating changes these either.
        arrangement: For each axis, how each element goes with its neighbour. They are sorted.
        is_distinctive: Finding these on the other side is no coincidence, as it would be for a mask.
        is_plain: The elements have so few digits that they are positions or the like.
    """

    statistics: np.ndarray
    arrangement: tuple[float, ...]
    is_distinctive: bool
    is_plain: bool

    @property
    def rms(self) -> float:
        return self.statistics[_RMS]

    @property
    def is_mask(self) -> bool:
        samples = self.statistics[_SAMPLES]
        return not self.is_distinctive and samples[0] == 0 and samples[-1] == 1

    @property
    def mean(self) -> float:
        return self.statistics[_MEAN]

    @property
    def is_constant(self) -> bool:
        samples = self.statistics[_SAMPLES]
        return bool(samples[0] == samples[-1])


def _real(x: np.ndarray) -> np.ndarray:
    """The two frameworks' complex gradients are conjugates."""
    return np.asarray(x.real + np.abs(x.imag) / 2 if np.iscomplexobj(x) else x, float)


def in_order(x: np.ndarray) -> np.ndarray:
    """Return the sorted elements. The sides differ in those that a mask has made huge, so they go."""
    ordered = np.sort(_real(x), axis=None)
    start, stop = np.searchsorted(ordered, [-Locating.MASKED, Locating.MASKED])
    return ordered[start:stop] if start < stop else ordered[np.isfinite(ordered)]


def _with_next_along(axis: int, x: np.ndarray, squares: np.ndarray) -> float:
    """Return the mean of an element times the square of the next one. Both arrays are contiguous.

    That is not symmetric in the two neighbours, so a reversal shows.
    """
    stride = math.prod(x.shape[axis + 1 :])
    rows = x.reshape(-1, x.shape[axis] * stride)
    total = np.einsum("ij,ij", rows[:, :-stride], squares.reshape(rows.shape)[:, stride:])
    return float(total) / (x.size - len(rows) * stride)


def _arrangement(x: np.ndarray, rms: float, may_be_masked: bool = True) -> tuple[float, ...]:
    """Return `_with_next_along` for each axis, as if the root mean square were 1."""
    if x.size > Locating.LARGEST_ARRANGED:
        return ()
    if may_be_masked and not max(x.max(), -x.min()) < Locating.MASKED:
        x = np.where(np.abs(x) < Locating.MASKED, x, 0)
    # The order of the axes does not matter, so a transposed array is read as it lies in memory.
    x = np.ascontiguousarray(x.transpose(np.argsort(x.strides)[::-1]))
    unit = rms or 1
    if not _LEAST_CUBED < unit < 1 / _LEAST_CUBED:
        x = x / unit
        unit = 1
    squares = x * x
    axes = [axis for axis, length in enumerate(x.shape) if length > 1]
    return tuple(sorted(_with_next_along(axis, x, squares) / unit**3 for axis in axes))


def _is_distinctive(x: np.ndarray, ordered: np.ndarray, samples: np.ndarray) -> bool:
    if x.dtype.kind in "biu":
        return False
    if x.size <= 2:  # So few elements prove something only by their many digits.
        return not is_plain(samples, Measuring.PLAIN_BITS).all()
    # Unlike a mask, it has a third value between its least and its greatest.
    return bool(np.searchsorted(ordered, ordered[0], "right") < np.searchsorted(ordered, ordered[-1]))


def sketch(x: np.ndarray, ordered: np.ndarray, is_arranged: bool = True) -> Sketch | None:
    """Return the sketch of `x`, or None if it has no finite element. `ordered` is `in_order(x)`."""
    if not ordered.size:
        return None
    samples = ordered[np.minimum((_QUANTILES * ordered.size).astype(int), ordered.size - 1)]
    with np.errstate(all="ignore"):
        rms = float(np.sqrt(np.einsum("i,i", ordered, ordered) / ordered.size))
        negative, positive = np.split(ordered, [np.searchsorted(ordered, 0)])
        above = positive.sum()
        below = negative.sum()
        mean_magnitude = (above - below) / ordered.size
        mean = (above + below) / ordered.size
        is_all_there = ordered.size == x.size and max(-ordered[0], ordered[-1]) < Locating.MASKED
        arrangement = _arrangement(_real(x), rms, may_be_masked=not is_all_there) if is_arranged else ()
    return Sketch(
        np.array([mean_magnitude, rms, mean, *samples]),
        arrangement,
        _is_distinctive(x, ordered, samples),
        bool(is_plain(samples, Locating.POSITION_BITS).all()),
    )


def rearranged(original: Sketch, x: np.ndarray) -> Sketch:
    """Return the sketch of `x`, which has the same elements as the tensor of `original`."""
    with np.errstate(all="ignore"):
        return original._replace(arrangement=_arrangement(_real(x), original.rms))


def distances(rows: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """Return the distance to each row, which is another sketch's statistics, as a share of their size."""
    scale = np.abs(statistics) + statistics[MEAN_MAGNITUDE]
    with np.errstate(over="ignore"):
        return np.max(np.abs(rows - statistics) / np.maximum(scale, np.finfo(float).tiny), axis=-1)


def distance(first: Sketch, second: Sketch) -> float:
    return float(distances(first.statistics, second.statistics))


def outline(sketch: Sketch, size: int, sign: int = 1) -> np.ndarray:
    """Return the few statistics of the tensor times `sign` that follow from those of the tensor.

    Unless it is a single number, all its positive multiples have the same.
    """
    samples = sign * sketch.statistics[_SAMPLES]
    statistics = [sketch.statistics[MEAN_MAGNITUDE], sign * sketch.mean, samples.min(), samples.max()]
    return np.array(statistics) / (sketch.rms if size > 1 else 1)


def distances_into(rows: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return how far each row's samples are from being elements of `ordered`.

    Infinite if chance could put them so.
    """
    samples = rows[:, _SAMPLES]
    places = np.searchsorted(ordered, samples)

    def element(offset: int) -> np.ndarray:
        return ordered.take(places + offset, mode="clip")

    gaps = np.minimum(np.abs(samples - element(-1)), np.abs(samples - element(0)))
    shares = gaps / (np.abs(samples) + rows[:, [MEAN_MAGNITUDE]])
    is_hit = (shares <= Locating.EQUAL) | (gaps <= Locating.HIT * (element(1) - element(-2)))
    return np.where(is_hit.all(-1), shares.max(-1), np.inf)
