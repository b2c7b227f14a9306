"""Whether two samples come from one distribution, with a bound on false alarms that always holds.

If they do, swapping the two elements of any pair changes nothing. So for any feature of an element, the
differences within the pairs have random signs, and Hoeffding's inequality bounds their sum.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxgrad.parity._judge.numbers import epsilon, is_half
from jaxgrad.parity._judge.tolerances import Sampling

# The features: the value, its squared distance from the middle, and whether each is beyond these quantiles.
_VALUE_QUANTILES = (0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999)
_DISTANCE_QUANTILES = (0.1, 0.25, 0.5, 0.7, 0.85, 0.95, 0.98, 0.995, 0.999, 0.9999)
_FEATURES = 2 + len(_VALUE_QUANTILES) + len(_DISTANCE_QUANTILES)
_VECTORS = 64  # So many rows are enough to show that a matrix is orthogonal.


def critical_score(chance: float, tensors: int = 1) -> float:
    """Samples that are drawn alike exceed it with at most this chance, in any of so many tensors."""
    return math.sqrt(2 * math.log(2 * _FEATURES * max(tensors, 1) / chance))


def _features(both: np.ndarray) -> Iterator[np.ndarray]:
    """They are defined by the two samples together, so a swap does not change them."""
    distances = np.abs(both - both.mean())
    yield both
    yield distances**2
    for values, quantiles in ((both, _VALUE_QUANTILES), (distances, _DISTANCE_QUANTILES)):
        for threshold in np.quantile(values, quantiles):
            yield (values > threshold).astype(float)


def score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference in any feature, in units of what chance would give."""
    stride = (first.size // Sampling.LARGEST_SAMPLE) | 1
    both = np.stack([first.ravel()[::stride], second.ravel()[::stride]]).astype(float)
    if not np.isfinite(both).all():
        return math.inf
    both /= np.abs(both).max() or 1
    highest = 0.0
    for theirs, ours in _features(both):
        gaps = theirs - ours
        if size := np.linalg.norm(gaps):
            highest = max(highest, float(abs(gaps.sum()) / size))
    return highest


def is_too_small(size: int, critical: float) -> bool:
    return size < Sampling.ENOUGH * critical**2


def is_constant(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Whether all elements, or those along `axis`, are one number that no random draw would have repeated."""
    length = x.size if axis is None else x.shape[axis]
    is_alike = x.max(axis, keepdims=True) == x.min(axis, keepdims=True)
    is_zero = ~x.any(axis, keepdims=True)
    can_repeat = length == 1 or (is_half(x.dtype) and length < Sampling.REPEATS)
    return np.asarray(is_zero if can_repeat else is_alike)


def orthogonal_gain(x: np.ndarray) -> float | None:
    """Return the gain, if the tensor's rows or its columns are orthogonal and all of one length."""
    if x.ndim < 2:
        return None
    matrix = x.reshape(len(x), -1)
    vectors = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:_VECTORS].astype(float)
    count, length = vectors.shape
    # With fewer vectors, random ones would too often be orthogonal to within their rounding.
    if count < (3 if is_half(x.dtype) else 2) or not np.isfinite(vectors).all() or not vectors.any():
        return None
    gram = vectors @ vectors.T
    square = np.trace(gram) / count
    # This is about 1 for independent draws.
    departure = math.sqrt(length * np.mean((gram / square - np.eye(count)) ** 2))
    return math.sqrt(square) if departure < max(Sampling.ORTHOGONAL, 4 * epsilon(x.dtype)) else None


def is_patterned(x: np.ndarray, critical: float) -> bool:
    """Whether neighbours along some axis are too much alike for random draws, as in a table of sines."""
    centred = x.astype(float) - x.astype(float).mean()
    for axis in range(x.ndim):
        lined_up = np.moveaxis(centred, axis, 0)
        products = lined_up[1:] * lined_up[:-1]
        is_alike = products.sum() > Sampling.SMOOTH * np.sum(centred**2)
        if is_alike and products.sum() > critical * np.linalg.norm(products):
            return True
    return False
