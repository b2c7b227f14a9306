"""The judge: whether two sides agree on one tensor.

It asks two questions. Is it the same formula, with both sides in float64, element by element? And is the port
as precise, by each side's distance from its own float64 result? docs/judge.md states the rule.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Literal

import ml_dtypes
import numpy as np

from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import (
    bits,
    distance,
    epsilon,
    is_float,
    is_half,
    largest,
    typical_rounding,
    wide,
)
from jaxgrad.parity._judge.tolerances import (
    CANCELLED,
    CANCELLED_AT_MOST,
    FLOOR,
    FLOOR_64,
    IMPRECISION,
    IMPRECISION_16,
    IMPRECISION_COARSER,
    MARGIN,
    OUTSIZED,
    RESOLUTION,
    ROUNDINGS,
    Measuring,
)

Status = Literal["ok", "fault", "noise", "empty", "consequence"]
Question = Literal["form", "formula", "precision", "value"]

_BLOCK = 1 << 18  # Large tensors are judged in parts, which bounds the temporaries.


@dataclasses.dataclass(frozen=True)
class Judgement:
    """`error` and `allowed` are absolute. For precision they are relative, and hold for the whole tensor."""

    status: Status
    question: Question
    error: float = math.nan
    allowed: float = math.nan
    index: int = 0
    """The flat position of the element that `error` belongs to."""
    count: int = 0
    """How many elements are off, or unresolved."""


def judge(reference: Measured, port: Measured, tolerance: float | None = None) -> Judgement:
    """A `tolerance` replaces the two questions with one bound, as a share of the largest element."""
    if reference.value.shape != port.value.shape or _kind(reference) != _kind(port):
        return Judgement("fault", "form")
    if not reference.value.size:
        return Judgement("empty", "value")
    if not is_float(reference.value):
        return _discrete(reference, port)
    bound = None if tolerance is None else tolerance * largest(reference.value)
    reference = reference.map(np.ravel)
    port = port.map(np.ravel)
    parts = []
    for block in _blocks(reference.value.size):
        cut = operator.itemgetter(block)
        with np.errstate(all="ignore"):
            found = _floats(reference.map(cut), port.map(cut), bound)
        parts.append(dataclasses.replace(found, index=found.index + block.start))
    worst = max(parts, key=_severity)
    count = sum(part.count for part in parts if part.status == worst.status)
    return dataclasses.replace(worst, count=count)


def _blocks(size: int) -> list[slice]:
    edges = np.linspace(0, size, math.ceil(size / _BLOCK) + 1).astype(int)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _severity(found: Judgement) -> tuple[int, bool, float]:
    rank = ("empty", "ok", "noise", "fault").index(found.status)
    return rank, found.question != "precision", found.error


def _kind(side: Measured) -> str:
    """JAX narrows integers by default, which changes no value."""
    return "integer" if side.value.dtype.kind in "iu" else side.value.dtype.name


def _discrete(reference: Measured, port: Measured) -> Judgement:
    """Integers and booleans. They differ by rounding only where what they were decided on is near a tie."""
    off = reference.value != port.value
    if reference.exact is None or port.exact is None or reference.rough or port.rough:
        return _mismatch("fault", "value", off)
    if np.any(reference.exact != port.exact):
        return _mismatch("fault", "formula", reference.exact != port.exact)
    their_flips = np.count_nonzero(reference.value != reference.exact)
    our_flips = np.count_nonzero(port.value != port.exact)
    if our_flips <= IMPRECISION_16 * their_flips:
        return Judgement("ok", "precision", 0.0, 0.0)
    return _mismatch("noise", "precision", off)


def _mismatch(status: Status, question: Question, off: np.ndarray) -> Judgement:
    if not off.any():
        return Judgement("ok", question, 0.0, 0.0)
    return Judgement(status, question, 1.0, 0.0, int(off.argmax()), int(off.sum()))


def _floats(reference: Measured, port: Measured, bound: float | None) -> Judgement:
    if bound is not None:
        gap = distance(reference.value, port.value)
        return _worst("value", reference.value, gap, np.full_like(gap, bound))
    doubt = _total(reference.doubt, port.doubt)
    if reference.exact is not None and port.exact is not None:
        formula = _elementwise(
            "formula", reference, reference.exact, port.exact, doubt + _total(reference.noise)
        )
        if formula.status == "ok" and not reference.formula_only:
            return _precision(reference, port) or formula
        is_all_float64 = not (reference.rough or port.rough)
        if formula.status in ("ok", "empty") or is_all_float64:
            return formula
    # Without float64, rounding itself is the noise: what torch's result has, and what its inputs' would add.
    noise = doubt + _input_rounding(reference) + reference.grain
    if reference.exact is not None:
        last_rounding = epsilon(reference.kept_in) / 2 * abs(reference.exact)
        noise = noise + distance(reference.value, reference.exact) + last_rounding
    return _elementwise(
        "value", reference, reference.value, port.value, noise, reference.allowed + port.allowed
    )


def _total(*parts: np.ndarray | None) -> np.ndarray:
    return sum((wide(part) for part in parts if part is not None), np.zeros(1))


def _input_rounding(reference: Measured) -> np.ndarray:
    """What one rounding of the inputs would change."""
    return _total(reference.noise) * (typical_rounding(reference.kept_in) / Measuring.NUDGE)


def _ordinary(reference: Measured, sizes: np.ndarray) -> np.ndarray:
    """The magnitudes that are neither zero nor outsized. Never empty."""
    limit = OUTSIZED * reference.unit
    found = sizes[(sizes > 0) & (sizes <= limit)]
    return found if found.size else np.array([min(limit, sizes.max())])


def has_cancelled(reference: Measured) -> bool:
    return reference.exact is not None and _has_cancelled(reference, np.abs(reference.exact))


def _has_cancelled(reference: Measured, sizes: np.ndarray) -> bool:
    """Whether the tensor is zero but for rounding, as the gradient of a bias before batch norm is."""
    return bool(
        sizes.max() <= CANCELLED * reference.unit
        and _total(reference.noise).max() >= RESOLUTION * sizes.max()
    )


def _elementwise(
    question: Question,
    reference: Measured,
    expected: np.ndarray,
    actual: np.ndarray,
    noise: np.ndarray,
    stored_tolerance: float = 0.0,
) -> Judgement:
    share = FLOOR_64 if bits(reference.kept_in) == 64 else FLOOR
    gap = distance(expected, actual)
    sizes = np.nan_to_num(np.abs(wide(expected)), posinf=0)
    typical = max(float(np.median(_ordinary(reference, sizes))), _blur(reference, sizes) / share)
    scale = sizes + typical
    floor = share * scale
    if np.all(gap <= floor):
        return _worst(question, expected, gap, floor)
    allowed = floor + MARGIN * _pooled(noise, scale) + stored_tolerance
    if question == "value":
        allowed += _flushed(reference)
    found = _worst(question, expected, gap, allowed)
    # An element that needs the noise to pass is unresolved if that noise could hide a real fault.
    unresolved = (gap > floor) & (allowed > RESOLUTION * scale)
    if found.status == "fault" or not unresolved.any():
        return found
    at = int(np.where(unresolved, gap, 0).argmax())
    return Judgement("noise", question, float(gap[at]), float(allowed[at]), at, int(unresolved.sum()))


def _blur(reference: Measured, sizes: np.ndarray) -> float:
    """The absolute error that float64 itself leaves, where terms cancel and where weights are subtracted."""
    blur = CANCELLED * reference.unit
    if not _has_cancelled(reference, sizes):
        blur = min(blur, CANCELLED_AT_MOST * sizes.max())
    weight_size = reference.grain / typical_rounding(reference.dtype or float)
    return blur + MARGIN * weight_size * epsilon(float)


def _pooled(noise: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """One sample of an element's noise can be small by luck, so add that of the elements of its size."""
    noise = np.broadcast_to(np.nan_to_num(noise, posinf=0), scale.shape)
    _, exponent = np.frexp(scale)
    size_class = (exponent + 1100) // 4  # Four powers of two make a class. The shift keeps it positive.
    squares = np.bincount(size_class, np.nan_to_num(noise / scale, posinf=0) ** 2)
    return noise + scale * np.sqrt(squares / np.bincount(size_class))[size_class]


def _flushed(reference: Measured) -> float:
    """XLA sets subnormal numbers to zero."""
    return float(np.finfo(np.float64 if bits(reference.value.dtype) == 64 else np.float32).tiny)


def _worst(question: Question, expected: np.ndarray, gap: np.ndarray, allowed: np.ndarray) -> Judgement:
    off = gap > allowed
    if off.any():
        at = int(np.where(off, gap, 0).argmax())
        return Judgement("fault", question, float(gap[at]), float(allowed[at]), at, int(off.sum()))
    at = int(gap.argmax())
    status: Status = "ok" if np.isfinite(wide(expected)).any() else "empty"
    return Judgement(status, question, float(gap[at]), float(allowed[at]), at)


def _allowed_imprecision(reference: Measured, port: Measured) -> float:
    """How many times torch's rounding error the port may have."""
    if epsilon(port.coarsest) > epsilon(reference.coarsest):
        return IMPRECISION_COARSER
    if is_half(reference.coarsest):
        return IMPRECISION_16
    return IMPRECISION


def _precision(reference: Measured, port: Measured) -> Judgement | None:
    """None if the port is precise enough."""
    assert reference.exact is not None and port.exact is not None
    sizes = np.abs(reference.exact)
    # Where torch itself overflows, or nearly does, there is nothing to live up to.
    counted = np.isfinite(wide(reference.value)) & (sizes < float(ml_dtypes.finfo(reference.kept_in).max) / 2)
    if not counted.any():
        return None
    sizes = np.where(counted, sizes, 0)
    typical = reference.unit if _has_cancelled(reference, sizes) else _rms(_ordinary(reference, sizes))

    def relative(error: np.ndarray | float) -> np.ndarray:
        return np.where(counted, np.maximum(error - _flushed(reference), 0) / (sizes + typical), 0)

    theirs = typical_rounding(reference.kept_in)
    for error in (distance(reference.value, reference.exact), _input_rounding(reference), reference.grain):
        theirs = max(theirs, _rms(np.nan_to_num(relative(error), posinf=0)))
    allowed = _allowed_imprecision(reference, port) * theirs
    ours = relative(distance(port.value, port.exact) if port.error is None else port.error)
    if _rms(ours) <= allowed:
        return None
    return Judgement("fault", "precision", _rms(ours), allowed, int(ours.argmax()))


def _rms(x: np.ndarray) -> float:
    top = float(x.max())
    if not 0 < top < math.inf:
        return top
    return top * math.sqrt(np.mean((x / top) ** 2))  # Scaled, so that the squares do not overflow.


def is_repeatable(first: np.ndarray, second: np.ndarray, has_drawn: bool) -> bool:
    """Whether two runs agree. Without a random draw, the order of a parallel sum may still differ."""
    tolerance = 0 if has_drawn else RESOLUTION
    return judge(Measured(first), Measured(second), tolerance).status != "fault"


def is_same_setting(theirs: float, ours: float) -> bool:
    return math.isclose(theirs, ours, rel_tol=FLOOR)


def is_asked_only_its_formula(coarsest: str, *, is_rescaled: bool, is_made_up: bool) -> bool:
    """Nobody needs precision far from their own inputs, and half precision has no room for our probes."""
    return is_rescaled or (is_made_up and is_half(coarsest))


def state_nudge(dtypes: Iterable[np.dtype]) -> float:
    """How well an optimizer's state is known, when each side has rounded its own in the earlier steps."""
    is_narrow = any(bits(dtype) < 64 for dtype in dtypes)
    return epsilon(np.float32 if is_narrow else float)


def spread(sample: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Three measures of a tensor's size, from a sample and from sums over all of it. Each sees other faults.

    Adam blows up the rounding of a few tiny gradients, which the median does not see. A fault in a few rows
    of an embedding shows only in the sums.
    """
    sizes = np.nan_to_num(np.abs(sample), nan=np.inf, posinf=np.inf)
    return np.array(
        [sizes.mean(), np.median(sizes), np.nan_to_num(np.abs(sums).mean(), nan=np.inf, posinf=np.inf)]
    )


def judge_watched(
    size: np.ndarray,
    gap: np.ndarray,
    noise: np.ndarray,
    inherited: np.ndarray,
    stored: np.ndarray,
    dtype: np.dtype,
) -> Judgement:
    """For a loop that cannot be run again in float64. All arguments are `spread`s, and so is the result's
    error.

    Args:
        size: Of torch's result.
        gap: Of its difference from the port's.
        noise: Of the change in the port's when the weights are moved by `JITTER`.
        inherited: Of the part of an update's gap that is in the optimizer's state too, which is judged on its
            own. The noise is the port's alone, so only this covers tiny gradients that torch rounds worse.
        stored: Of the numbers that the result is a difference of, or of the result itself.
        dtype: Theirs.
    """
    grain = stored * epsilon(dtype) / 4
    # Without float64 the two questions are one, so the floor has room for a port that is less precise.
    floor = (FLOOR_64 if bits(dtype) == 64 else IMPRECISION * FLOOR) * size + ROUNDINGS * grain
    allowed = floor + MARGIN * np.maximum(noise - 2 * grain, 0)  # Moving a weight rounds it anew.
    for_mean, _, for_sums = np.minimum(inherited, RESOLUTION / 2 * size)
    allowed += [for_mean, 0, for_sums]  # A few tiny gradients do not move the median.
    if np.any(gap > allowed):
        at = int(np.argmax(gap > allowed))
        return Judgement("fault", "value", gap[at] / (size[at] or 1), allowed[at] / (size[at] or 1))
    is_resolved = gap[0] - ROUNDINGS * grain[0] <= RESOLUTION / 2 * size[0]
    return Judgement(
        "ok" if is_resolved else "noise", "value", gap[0] / (size[0] or 1), allowed[0] / (size[0] or 1)
    )


def is_rounded_away(size: float, stored: float, dtype: np.dtype) -> bool:
    """Whether a step is so small against its weights that their rounding leaves under one digit of it."""
    return size < IMPRECISION_16 * stored * epsilon(dtype) / 4


def is_only_rounding(gradient: float, largest_gradient: float, dtype: np.dtype) -> bool:
    """Whether a watched gradient has cancelled to zero, as that of a bias before batch norm does."""
    # In half precision that much would take in gradients that are real.
    return gradient < IMPRECISION * min(epsilon(dtype), epsilon(np.float32)) * largest_gradient
