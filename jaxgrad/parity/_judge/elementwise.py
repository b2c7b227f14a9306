"""Comparing two arrays element by element, within a floor and some measured noise."""

import dataclasses
import math
from typing import Literal

import numpy as np

from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import bits, distance, epsilon, typical_rounding, wide
from jaxgrad.parity._judge.tolerances import (
    CANCELLED,
    CANCELLED_AT_MOST,
    FLOOR,
    FLOOR_64,
    HEAVY_TAIL,
    LUCK,
    MARGIN,
    NOISIEST,
    OUTSIZED,
    RESOLUTION,
)

Status = Literal["ok", "fault", "noise", "empty", "consequence"]
Question = Literal["form", "formula", "precision", "value"]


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


def total(*parts: np.ndarray | None) -> np.ndarray:
    return sum((wide(part) for part in parts if part is not None), np.zeros(1))


def magnitudes(x: np.ndarray) -> np.ndarray:
    """With 0 for what is not finite."""
    return np.nan_to_num(np.abs(wide(x)), posinf=0)


def rms(x: np.ndarray) -> float:
    top = float(x.max())
    if not 0 < top < math.inf:
        return top
    return top * math.sqrt(np.mean((x / top) ** 2))  # Scaled, so that the squares do not overflow.


def ordinary(reference: Measured, sizes: np.ndarray) -> np.ndarray:
    """Return the magnitudes that are neither zero nor outsized. Never empty."""
    limit = OUTSIZED * reference.unit
    nonzero = sizes[(sizes > 0) & (sizes <= limit)]
    return nonzero if nonzero.size else np.array([min(limit, sizes.max())])


def has_cancelled(reference: Measured, sizes: np.ndarray) -> bool:
    """Return whether the tensor is zero but for rounding, as the gradient of a bias before batch norm is."""
    noise = total(reference.noise, reference.constant_error).max()
    return bool(sizes.max() <= CANCELLED * reference.unit and noise >= RESOLUTION * sizes.max())


def flushed(reference: Measured) -> float:
    """Return what may be lost because XLA sets subnormal numbers to zero."""
    return float(np.finfo(np.float64 if bits(reference.value.dtype) == 64 else np.float32).tiny)


def _blur(reference: Measured, sizes: np.ndarray) -> float:
    """Return the error that float64 itself leaves, where terms cancel and where weights are subtracted."""
    blur = CANCELLED * reference.unit
    if not has_cancelled(reference, sizes):
        blur = min(blur, CANCELLED_AT_MOST * sizes.max())
    weight_size = reference.weight_rounding / typical_rounding(reference.dtype or float)
    return blur + MARGIN * weight_size * epsilon(float)


def _pooled(noise: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """One perturbed run can underestimate an element's noise, so add that of elements of similar size."""
    noise = np.broadcast_to(np.nan_to_num(noise, posinf=0), scale.shape)
    _, exponent = np.frexp(scale)
    size_class = (exponent + 1100) // 4  # Four powers of two make a class. The shift keeps it positive.
    shares = np.nan_to_num(noise / scale, posinf=0)
    typical = np.sqrt(np.bincount(size_class, shares**2) / np.bincount(size_class))
    # In a language model a few elements are far more sensitive than the rest, and one sample misses some.
    greatest = np.zeros(len(typical))
    np.maximum.at(greatest, size_class, shares)
    borrowed = np.clip(greatest / HEAVY_TAIL, typical, HEAVY_TAIL * typical)[size_class]
    # Under Adam, one element can have a billion times the noise of most, and then sets both of those alone.
    # No luck makes a sample that much too small, so the quiet elements get only what is common.
    common = np.zeros(len(typical))
    for one in np.flatnonzero(greatest):
        common[one] = np.quantile(shares[size_class == one], 1 - NOISIEST, method="higher")
    return noise + scale * np.minimum(borrowed, np.maximum(common[size_class], LUCK * shares))


def _floor_share(reference: Measured) -> float:
    return FLOOR_64 if bits(reference.kept_in) == 64 else FLOOR


def scale_of(reference: Measured, expected: np.ndarray) -> np.ndarray:
    """Return what each element's difference is a share of: its own size plus the typical size."""
    sizes = magnitudes(expected)
    typical = float(np.median(ordinary(reference, sizes)))
    return sizes + max(typical, _blur(reference, sizes) / _floor_share(reference))


def allowance(reference: Measured, scale: np.ndarray, noise: np.ndarray, fixed: float) -> np.ndarray:
    return _floor_share(reference) * scale + MARGIN * _pooled(noise, scale) + fixed


def elementwise(
    question: Question,
    reference: Measured,
    expected: np.ndarray,
    actual: np.ndarray,
    noise: np.ndarray,
    fixed: float = 0.0,
) -> Judgement:
    """`fixed` is allowed to every element, without a margin."""
    gap = distance(expected, actual)
    scale = scale_of(reference, expected)
    leeway = total(reference.leeway)
    floor = _floor_share(reference) * scale + leeway
    if np.all(gap <= floor):
        return worst(question, expected, gap, floor)
    allowed = allowance(reference, scale, noise, fixed) + leeway
    judgement = worst(question, expected, gap, allowed)
    # An element that needs the noise to pass is unresolved if that noise could hide a real fault.
    unresolved = (gap > floor) & (allowed > RESOLUTION * scale)
    if judgement.status == "fault" or not unresolved.any():
        return judgement
    at = int(np.where(unresolved, gap, 0).argmax())
    return Judgement("noise", question, float(gap[at]), float(allowed[at]), at, int(unresolved.sum()))


def worst(question: Question, expected: np.ndarray, gap: np.ndarray, allowed: np.ndarray) -> Judgement:
    off = gap > allowed
    if off.any():
        at = int(np.where(off, gap, 0).argmax())
        return Judgement("fault", question, float(gap[at]), float(allowed[at]), at, int(off.sum()))
    at = int(gap.argmax())
    status: Status = "ok" if np.isfinite(wide(expected)).any() else "empty"
    return Judgement(status, question, float(gap[at]), float(allowed[at]), at)
