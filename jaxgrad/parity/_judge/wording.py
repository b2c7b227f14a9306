"""The judge's decision on a tensor, put into words.

`rules.judge` returns only numbers and typed values. `compare` turns them into a `Finding`. No code reads the
sentences that are made here.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator

import numpy as np

from jaxgrad.parity._judge.elementwise import Judgement, Question
from jaxgrad.parity._judge.finding import Finding, finding_on, with_hint
from jaxgrad.parity._judge.keys import Key
from jaxgrad.parity._judge.measured import Measured, one_sided_roundings
from jaxgrad.parity._judge.numbers import distance, epsilon, is_float, largest, wide
from jaxgrad.parity._judge.rules import judge
from jaxgrad.parity._judge.tolerances import Explaining

_TF32_OFF = {
    "cudnn_tf32": "`torch.backends.cudnn.allow_tf32 = False`",
    "matmul_tf32": '`torch.set_float32_matmul_precision("highest")`',
    "global_tf32": '`torch.backends.fp32_precision = "ieee"`',
}
_SEARCHED = 1 << 22  # Sorting more elements than this is not worth a hint.


class Pattern(enum.Enum):
    """A simple relation that accounts for nearly all of a difference. It explains, and never excuses."""

    CONJUGATE = "They are complex conjugates."
    TRANSPOSE = "One is the other's transpose."
    REORDERED = "These are the same numbers in another order."
    FACTOR = "It is the reference times {factor:.7g}."


def factor_between(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the factor that fits best, by least squares."""
    return float(np.vdot(expected, actual).real / (np.vdot(expected, expected).real or 1))


def _undone_by_each_pattern(
    expected: np.ndarray, actual: np.ndarray
) -> Iterator[tuple[Pattern, np.ndarray, np.ndarray]]:
    """Yield each pattern that could apply, with two arrays that are equal if it does."""
    if np.iscomplexobj(expected):
        yield Pattern.CONJUGATE, expected.conj(), actual
    if expected.ndim >= 2:
        yield Pattern.TRANSPOSE, expected.swapaxes(-1, -2), actual
    if expected.size > 2:  # Fewer elements fit these by chance.
        yield Pattern.REORDERED, np.sort(expected, None), np.sort(actual, None)
        if factor := factor_between(expected, actual):
            yield Pattern.FACTOR, factor * expected, actual


def pattern_of(expected: np.ndarray, actual: np.ndarray) -> Pattern | None:
    if expected.shape != actual.shape or not expected.size:
        return None
    if expected.size > _SEARCHED:
        expected = expected.flat[:_SEARCHED]
        actual = actual.flat[:_SEARCHED]
    expected = wide(expected)
    actual = wide(actual)
    gap = distance(expected, actual).max()
    with np.errstate(all="ignore"):
        for pattern, a, b in _undone_by_each_pattern(expected, actual):
            if a.shape == b.shape and Explaining.PATTERN * distance(a, b).max() < gap < math.inf:
                return pattern
    return None


def _position(judgement: Judgement, expected: np.ndarray, actual: np.ndarray) -> str:
    at = tuple(map(int, np.unravel_index(judgement.index, expected.shape)))
    if not is_float(expected):
        return f"at {list(at)} it is {actual[at]}, not {expected[at]}"
    return f"at {list(at)} it is {wide(actual[at]):.9g}, not {wide(expected[at]):.9g}"


def _difference(judgement: Judgement, expected: np.ndarray, actual: np.ndarray) -> str:
    text = f"{judgement.count} of {expected.size} elements are off; {_position(judgement, expected, actual)}."
    if judgement.question == "formula":
        text = f"The formula differs: in float64, {text}"
    pattern = pattern_of(expected, actual)
    if pattern is Pattern.FACTOR:
        text += " " + pattern.value.format(factor=factor_between(wide(expected), wide(actual)))
    elif pattern is not None:
        text += " " + pattern.value
    return text


def _imprecision(judgement: Judgement, reference: Measured, port: Measured) -> str:
    assert port.exact is not None
    text = (
        f"The formula is the same, but the port is less precise: "
        f"{_position(judgement, port.exact, port.value)}."
    )
    if epsilon(port.coarsest) > epsilon(reference.coarsest):
        return f"{text} It computes in {port.coarsest}, and torch does not."
    return text


def without_tf32(reference: Measured) -> str:
    """Return the advice for a comparison that TF32 has left open."""
    settings = [_TF32_OFF[kind] for kind in reference.products if kind in _TF32_OFF]
    return f"torch has used TF32, which keeps only 10 bits. Run it again with {' and '.join(settings)}."


def _remedy(judgement: Judgement, reference: Measured, port: Measured) -> str:
    """Return what would settle an unresolved comparison."""
    if judgement.question == "precision" and port.may_have_jumped:
        return (
            "The formula is the same, and the port is precise enough on the host, but not on its device. "
            "That may be only a near tie, as at a ReLU, which the device decides otherwise. Try other or "
            "fewer inputs."
        )
    if judgement.question == "precision":
        return (
            "The formula is the same, but the port's rounding decides a near tie otherwise. Try other inputs."
        )
    if judgement.question == "value" and reference.has_tf32:
        count = f"{judgement.count} of {reference.value.size} elements"
        return f"The real results leave {count} open. {without_tf32(reference)}"
    text = f"Noise could hide a fault of 1% in {judgement.count} of {reference.value.size} elements."
    if judgement.question == "value":
        cause = reference.fallback_reason or port.fallback_reason
        if not cause:
            return (
                f"The real results differ in {judgement.count} of {reference.value.size} elements, and one "
                "is far from its own float64 result. Either that side loses many digits, or its rounding is "
                "part of its formula. Write such rounding with `round` or a cast, or else use "
                "better-conditioned inputs."
            )
        return f"{text} There is no float64 to compare, since {cause}. Change that, or use wider inputs."
    if reference.is_trained:
        return (
            f"{text} That may come from constants that were rounded, from data that the loop computes in "
            "half precision, or from numbers that it reads with `.item()`, as torch's Adafactor does. "
            "Watch a run in float32."
        )
    if reference.constant_error is not None or port.constant_error is not None:
        return f"{text} It comes from rounded constants: pass those as inputs, or keep them in a wider dtype."
    return (
        f"{text} The function amplifies even float64's rounding here: use smaller or "
        "better-conditioned inputs."
    )


def compared_arrays(question: Question, reference: Measured, port: Measured) -> tuple[np.ndarray, np.ndarray]:
    if question == "formula" and reference.exact is not None and port.exact is not None:
        return reference.exact, port.exact
    return reference.value, port.value


def _other_form(expected: np.ndarray, actual: np.ndarray) -> str:
    if expected.shape != actual.shape:
        return f"The shape is {actual.shape}, not {expected.shape}."
    return f"The dtype is {actual.dtype}, not {expected.dtype}."


def compare(key: Key, reference: Measured, port: Measured, tolerance: float | None = None) -> Finding:
    judgement = judge(reference, port, tolerance)
    finding = finding_on(key, judgement.status, judgement.question)
    if judgement.question == "form":
        return with_hint(finding, _other_form(reference.value, port.value))
    expected, actual = compared_arrays(judgement.question, reference, port)
    detail = ""
    if judgement.status == "noise":
        detail = _remedy(judgement, reference, port)
    elif judgement.status == "fault" and judgement.question == "precision":
        detail = _imprecision(judgement, reference, port)
    elif judgement.status == "fault":
        detail = _difference(judgement, expected, actual)
    unit = 1.0 if judgement.question == "precision" else largest(expected) or 1.0
    return dataclasses.replace(
        finding, error=judgement.error / unit, tolerance=judgement.allowed / unit, detail=detail
    )


def note_on_products(reference: Measured, port: Measured) -> str:
    """Return one line on how an accelerator has multiplied, or nothing if none has."""
    is_jax_precise = "float32" in port.products
    if reference.has_tf32:
        note = "torch has used TF32"
        return f"{note}, and JAX ran in true float32" if is_jax_precise else note
    sides = ["torch"] if "float32" in reference.products else []
    if is_jax_precise:
        sides.append("JAX")
    if not sides:
        return ""
    return f"{' and '.join(sides)} ran in true float32, where an accelerator's default precision may be lower"


def notes_on(finding: Finding, reference: Measured, port: Measured) -> list[str]:
    """Return what a report says beside a finding that the judge's own rule gave."""
    notes = one_sided_roundings(reference, port)
    if finding.question != "value" or finding.status == "empty":
        return notes
    if cause := reference.fallback_reason or port.fallback_reason:
        notes.append(f"compared in the real dtype where float64 did not settle it, since {cause}")
    elif is_float(reference.value):
        notes.append("compared in the real dtype where a float64 result was far from its own side's real one")
    return notes
