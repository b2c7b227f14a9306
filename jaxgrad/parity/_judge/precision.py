"""Whether the port is as precise, and whether a float64 run can be trusted."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jaxgrad.parity._judge.elementwise import (
    Judgement,
    Status,
    flushed,
    has_cancelled,
    magnitudes,
    ordinary,
    rms,
    scale_of,
    total,
)
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import bits, distance, epsilon, is_half, typical_rounding, wide
from jaxgrad.parity._judge.tolerances import (
    FAR,
    FEW,
    FLIPS,
    FLOOR,
    IMPRECISION,
    IMPRECISION_16,
    IMPRECISION_COARSER,
    MARGIN,
    RESOLUTION,
    ROUNDINGS,
    STRAY,
    Measuring,
)


def input_rounding(reference: Measured) -> np.ndarray:
    """Return what one rounding of the inputs would change."""
    return total(reference.noise) * (typical_rounding(reference.kept_in) / Measuring.NUDGE)


def allowed_imprecision(reference: Measured, port: Measured) -> float:
    """Return how many times torch's rounding error the port may have."""
    if epsilon(port.coarsest) > epsilon(reference.coarsest):
        return IMPRECISION_COARSER
    if is_half(reference.coarsest):
        return IMPRECISION_16
    return IMPRECISION


def _without_flips(errors: np.ndarray) -> np.ndarray:
    """Leave out the worst few errors, which an optimizer may have made of nothing, but never an overflow."""
    count = min(FLIPS, math.ceil(errors.size / 2))
    finite = np.where(np.isinf(errors), 0, errors)
    flips = np.argpartition(finite, -count)[-count:]
    errors = errors.copy()
    errors[flips] -= finite[flips]
    return errors


def imprecision(reference: Measured, port: Measured) -> Judgement | None:
    """Return the fault, or None if the port is precise enough."""
    assert reference.exact is not None and port.exact is not None
    if bits(port.coarsest) == 64:  # Its float64 run is no wider, so their distance is no error.
        return None
    sizes = np.abs(reference.exact)
    # Where torch itself overflows, or nearly does, there is nothing to live up to.
    counted = np.isfinite(wide(reference.value)) & (sizes < float(ml_dtypes.finfo(reference.kept_in).max) / 2)
    if not counted.any():
        return None
    sizes = np.where(counted, sizes, 0)
    is_cancelled = has_cancelled(reference, sizes)
    typical = reference.unit if is_cancelled else rms(ordinary(reference, sizes))

    def relative(error: np.ndarray | float) -> np.ndarray:
        return np.where(counted, np.maximum(error - flushed(reference), 0) / (sizes + typical), 0)

    allowed = allowed_imprecision(reference, port) * _torch_error(reference, relative)
    errors = relative(distance(port.value, port.exact) if port.error is None else port.error)
    if reference.is_trained and is_cancelled:
        errors = np.where(np.isinf(errors), errors, 0)  # Each side has scaled up its own rounding of a zero.
    elif reference.is_trained:
        errors = _without_flips(errors)
    if rms(errors) <= allowed:
        return None
    status: Status = "noise" if port.may_have_jumped else "fault"
    return Judgement(status, "precision", rms(errors), allowed, int(errors.argmax()))


def _torch_error(reference: Measured, relative: Callable[[np.ndarray | float], np.ndarray]) -> float:
    """Return the largest estimate of torch's rounding error. `relative` scales an error by each element."""
    assert reference.exact is not None
    estimate = typical_rounding(reference.kept_in)
    # torch's own error is one sample, which says little if it has few elements or is ruled by a few.
    may_be_lucky = reference.exact.size <= FEW or reference.is_trained
    if may_be_lucky:
        estimate = max(estimate, typical_rounding(reference.fewest_digits))
    for error in (
        distance(reference.value, reference.exact),
        total(reference.error),
        input_rounding(reference),
        reference.weight_rounding,
    ):
        estimate = max(estimate, rms(np.nan_to_num(relative(error), posinf=0)))
    return estimate


def own_error(side: Measured, weight_rounding: float) -> np.ndarray:
    """Return the real result's distance from the float64 one, less the rounding of the weight."""
    assert side.exact is not None
    return np.maximum(distance(side.value, side.exact) - ROUNDINGS * weight_rounding, 0)


def is_float64_to_blame(reference: Measured, port: Measured) -> bool:
    """Return whether the float64 runs differ because one of them is another function than its own real code.

    That is so if it has strayed far from its real result, while the two real results have stayed together.
    """
    assert reference.exact is not None and port.exact is not None
    scale = scale_of(reference, reference.value)
    exact_gap = distance(reference.exact, port.exact)
    off = exact_gap > FLOOR * scale
    if not off.any():
        return False

    def share(gap: np.ndarray) -> float:
        return rms(np.minimum(gap[off] / scale[off], 1))

    strayed = max(share(own_error(side, reference.weight_rounding)) for side in (reference, port))
    is_far = strayed > FAR * epsilon(reference.coarsest)
    # Honest cancellation takes both sides far from their float64 runs, but leaves a small fault between
    # those.
    explains_the_gap = share(exact_gap) >= strayed / MARGIN
    return is_far and explains_the_gap and share(distance(reference.value, port.value)) <= strayed / FAR


def may_round_on_purpose(reference: Measured, port: Measured) -> bool:
    """Return whether only torch's real result is far from the formula that both sides have in float64.

    Then either torch loses digits, or its dtype is part of its formula and the port has left that out.
    """
    assert reference.exact is not None
    if has_cancelled(reference, magnitudes(reference.exact)):
        return False
    if reference.has_tf32 and reference.is_trained:
        return False  # TF32 flips enough ReLUs to move all of a deep model's gradients by several percent.
    scale = scale_of(reference, reference.exact)
    finite = np.isfinite(wide(reference.value))

    def errors(side: Measured) -> np.ndarray:
        return np.where(finite, np.minimum(own_error(side, reference.weight_rounding) / scale, 1), 0)

    def is_only_torch_far(statistic: Callable[[np.ndarray], float | np.floating], least: float) -> bool:
        torch_error = statistic(errors(reference))
        is_far = torch_error > max(least, FAR * epsilon(reference.fewest_digits))
        return bool(is_far and allowed_imprecision(reference, port) * statistic(errors(port)) < torch_error)

    # One flipped ReLU moves all of a model's earlier gradients a little. Only those have a dtype of their
    # own.
    if is_only_torch_far(np.median, STRAY if reference.dtype is None else RESOLUTION):
        return True
    # A few elements may be far off too, as past a cutoff. In a step, an optimizer makes such ones by itself.
    return reference.dtype is None and is_only_torch_far(rms, RESOLUTION)
