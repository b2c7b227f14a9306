"""The judge: whether two sides agree on one tensor.

It asks two questions. Is it the same formula, with both sides in float64, element by element? And is the port
as precise, by each side's distance from its own float64 result? docs/verdicts.md states the rule.
"""

import dataclasses
import itertools
import math
import operator

import numpy as np
from numpy.typing import DTypeLike

from jaxgrad.parity._judge.elementwise import (
    Judgement,
    Question,
    Status,
    allowance,
    elementwise,
    flushed,
    magnitudes,
    rms,
    scale_of,
    total,
    worst,
)
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import (
    bits,
    distance,
    epsilon,
    is_float,
    is_half,
    largest,
    typical_rounding,
)
from jaxgrad.parity._judge.precision import (
    allowed_imprecision,
    imprecision,
    input_rounding,
    is_float64_to_blame,
    may_round_on_purpose,
    own_error,
)
from jaxgrad.parity._judge.tolerances import (
    FLIPPED_SHARE,
    FLIPS,
    FLOOR,
    IMPRECISION,
    IMPRECISION_16,
    MARGIN,
    MOST,
    RESOLUTION,
    ROUNDINGS,
    Measuring,
)

_BLOCK = 1 << 18  # Large tensors are judged in parts, which bounds the temporaries.


def judge(reference: Measured, port: Measured, tolerance: float | None = None) -> Judgement:
    """Judge one tensor. A `tolerance` replaces both questions, as a share of the largest element."""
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
            judgement = _floats(reference.map(cut), port.map(cut), bound)
        parts.append(dataclasses.replace(judgement, index=judgement.index + block.start))
    worst = max(parts, key=_severity)
    count = sum(part.count for part in parts if part.status == worst.status)
    return dataclasses.replace(worst, count=count)


def _blocks(size: int) -> list[slice]:
    edges = np.linspace(0, size, math.ceil(size / _BLOCK) + 1).astype(int)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _severity(judgement: Judgement) -> tuple[int, bool, float]:
    rank = ("empty", "ok", "noise", "fault").index(judgement.status)
    return rank, judgement.question != "precision", judgement.error


def _kind(side: Measured) -> str:
    """Return the dtype that has to be equal. JAX narrows integers by default, which changes no value."""
    return "integer" if side.value.dtype.kind in "iu" else side.value.dtype.name


def _discrete(reference: Measured, port: Measured) -> Judgement:
    """Judge integers or booleans. They differ by rounding only where they were decided near a tie."""
    off = reference.value != port.value
    if reference.exact is None or port.exact is None or reference.fallback_reason or port.fallback_reason:
        return _mismatch("fault", "value", off)
    if np.any(reference.exact != port.exact):
        return _mismatch("fault", "formula", reference.exact != port.exact)
    torch_flips = np.count_nonzero(reference.value != reference.exact)
    jax_flips = np.count_nonzero(port.value != port.exact)
    if jax_flips <= IMPRECISION_16 * torch_flips:
        return Judgement("ok", "precision", 0.0, 0.0)
    return _mismatch("noise", "precision", off)


def _mismatch(status: Status, question: Question, off: np.ndarray) -> Judgement:
    if not off.any():
        return Judgement("ok", question, 0.0, 0.0)
    return Judgement(status, question, 1.0, 0.0, int(off.argmax()), int(off.sum()))


def is_repeatable(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two runs agree, though the order of a parallel sum may differ."""
    rounding = IMPRECISION * epsilon(first.dtype) if is_float(first) else 0
    return judge(Measured(first), Measured(second), min(rounding, RESOLUTION)).status != "fault"


def is_roughly(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return whether two results are the same but for rounding or a small fault."""
    return judge(Measured(expected), Measured(actual), Measuring.SAME_LAYOUT).status != "fault"


def is_settled_without_noise(reference: Measured, port: Measured) -> bool:
    """Return whether measuring the noise could not change the judgement.

    Noise only widens what is allowed. And it is no more than what rounding does to the real results.
    """
    judgement = judge(reference, port)
    if judgement.status in ("ok", "empty") or judgement.question == "form":
        return True
    if judgement.question != "formula" or reference.exact is None or port.exact is None:
        return False
    # A program that is float64 itself shows no rounding beside its float64 run.
    if judgement.status != "fault" or not is_float(reference.value) or bits(reference.coarsest) == 64:
        return False
    rounding = rms(distance(reference.value, reference.exact)) + rms(distance(port.value, port.exact))
    least = max(epsilon(side.coarsest) for side in (reference, port)) * rms(magnitudes(reference.exact))
    return bool(rms(distance(reference.exact, port.exact)) > Measuring.CERTAIN * max(rounding, least))


def is_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return whether two real results differ by no more than a deep model's rounding."""
    tolerance = Measuring.CLOSE * epsilon(expected.dtype) if is_float(expected) else 0
    return judge(Measured(expected), Measured(actual), min(tolerance, RESOLUTION)).status != "fault"


def may_be_rounding(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return False if two real results are so far apart that a fault is all but certain."""
    tolerance = Measuring.FAR_OFF * epsilon(expected.dtype) if is_float(expected) else 0
    return judge(Measured(expected), Measured(actual), tolerance).status != "fault"


def is_negligible(reference: Measured, port: Measured, full_step: float) -> bool:
    """Return whether two updates are both within what `full_step`, another of that weight, may be off by.

    A warm-up that starts from 1e-10 of the rate is then the same as one that starts from 0.
    """
    for side in (reference, port):
        if not np.all(np.abs(side.value if side.exact is None else side.exact) <= FLOOR * full_step):
            return False
    return True


def is_same_setting(expected: float, actual: float) -> bool:
    return math.isclose(expected, actual, rel_tol=FLOOR)


def is_asked_only_its_formula(coarsest: str, *, is_rescaled: bool, is_made_up: bool) -> bool:
    """Nobody needs precision far from their own inputs, and half precision has no room for our probes."""
    return is_rescaled or (is_made_up and is_half(coarsest))


def _floats(reference: Measured, port: Measured, bound: float | None) -> Judgement:
    if bound is not None:
        gap = distance(reference.value, port.value)
        return worst("value", reference.value, gap, np.full_like(gap, bound))
    if reference.exact is None or port.exact is None:
        return _without_float64(reference, port)
    formula = _formula(reference, port)
    if formula.status == "empty":
        return formula
    if formula.status == "ok":
        return formula if reference.formula_only else _precision(reference, port, formula)
    # The float64 results differ. That counts only if both can be trusted.
    if is_float64_to_blame(reference, port):
        return _despite_float64(reference, port)
    if reference.fallback_reason or port.fallback_reason:
        return _without_float64(reference, port)
    return formula


def _formula(reference: Measured, port: Measured) -> Judgement:
    """Ask the first question: whether the two float64 results are the same."""
    assert reference.exact is not None and port.exact is not None
    noise = total(reference.constant_error, port.constant_error, reference.noise)
    formula = elementwise("formula", reference, reference.exact, port.exact, noise)
    size = reference.value.size
    few = max(min(FLIPS, MOST * size), FLIPPED_SHARE * size)
    if formula.status == "noise" and reference.is_trained and formula.count <= few:
        # They are within their noise, which the optimizer has scaled up. Its state shows their gradients.
        return dataclasses.replace(formula, status="ok")
    return formula


def _precision(reference: Measured, port: Measured, formula: Judgement) -> Judgement:
    """Ask the second question, once `formula` has shown that both sides compute the same function."""
    if not may_round_on_purpose(reference, port):
        return imprecision(reference, port) or formula
    judgement = _despite_float64(reference, port)
    if judgement.status == "fault":  # Nothing shows whether torch's rounding is meant.
        return dataclasses.replace(judgement, status="noise")
    return judgement


def _least_noise(reference: Measured, port: Measured) -> np.ndarray:
    """Return the noise of real results whose distance from float64 is no measure of their rounding."""
    share = allowed_imprecision(reference, port) * typical_rounding(reference.coarsest) / MARGIN
    return share * scale_of(reference, reference.value)


def _despite_float64(reference: Measured, port: Measured) -> Judgement:
    return _by_values(reference, port, _least_noise(reference, port))


def _rounding_noise(reference: Measured, port: Measured) -> np.ndarray:
    """Without float64, the noise is torch's own rounding, and what that of its inputs would add."""
    noise = total(reference.constant_error, port.constant_error) + input_rounding(reference)
    if reference.is_trained:
        # The port's float64 run shows which elements the optimizer is sensitive to, even if torch has none.
        for side in (reference, port):
            if side.exact is not None:
                noise = noise + own_error(side, reference.weight_rounding)
        return (
            noise + IMPRECISION * typical_rounding(reference.kept_in) * magnitudes(reference.value) / MARGIN
        )
    if reference.exact is not None:
        last_rounding = epsilon(reference.kept_in) / 2 * abs(reference.exact)
        noise = noise + distance(reference.value, reference.exact) + last_rounding
    return noise + reference.weight_rounding


def _without_float64(reference: Measured, port: Measured) -> Judgement:
    return _by_values(reference, port, _rounding_noise(reference, port))


def _fixed_allowance(reference: Measured, port: Measured) -> float:
    fixed = reference.allowed + port.allowed + flushed(reference)
    return fixed + ROUNDINGS * reference.weight_rounding if reference.is_trained else fixed


def _by_values(reference: Measured, port: Measured, noise: np.ndarray) -> Judgement:
    fixed = _fixed_allowance(reference, port)
    judgement = elementwise("value", reference, reference.value, port.value, noise, fixed)
    if judgement.status != "fault" or not reference.is_trained:
        return judgement
    if reference.has_tf32:  # It flips so many ReLUs that a right step can be far off in most elements.
        return dataclasses.replace(judgement, status="noise")
    # A flipped ReLU moves many elements a little, and a tiny gradient that torch rounds badly a few a lot.
    scale = scale_of(reference, reference.value)
    gap = distance(reference.value, port.value)
    far_off = gap > allowance(reference, scale, noise, fixed) + RESOLUTION * scale
    is_certain = far_off.mean() > MOST or np.isinf(gap).any()
    return judgement if is_certain else dataclasses.replace(judgement, status="noise")


def hidden_share(reference: Measured, port: Measured) -> float:
    """Return how large a fault could pass without float64, as a share of the typical element."""
    reference = reference.map(np.ravel)
    port = port.map(np.ravel)
    sizes = magnitudes(reference.value)
    if not sizes.any():
        return math.inf
    with np.errstate(all="ignore"):
        scale = scale_of(reference, reference.value)
        has_float64 = reference.exact is not None and port.exact is not None
        measure = _least_noise if has_float64 and is_float64_to_blame(reference, port) else _rounding_noise
        allowed = allowance(reference, scale, measure(reference, port), _fixed_allowance(reference, port))
    return float(np.median(allowed[sizes > 0] / sizes[sizes > 0]))


def gradient_error(gradient: float, largest_gradient: float, dtype: DTypeLike) -> float:
    """Return the share of a gradient that may be rounding, when there is no float64 run.

    It may be what is left of larger terms.
    """
    if not gradient:
        return 0.0
    return min(epsilon(dtype) * largest_gradient / gradient, 1.0)
