"""One comparison as users see it: the judge's decision on a tensor, put into words."""

from __future__ import annotations

import dataclasses
import enum
import math
import pathlib

import numpy as np

from jaxgrad._checks import NON_NEGATIVE
from jaxgrad.parity._judge.elementwise import Judgement, Question, Status
from jaxgrad.parity._judge.measured import Key, Measured, one_sided_roundings
from jaxgrad.parity._judge.numbers import distance, epsilon, is_float, largest, wide
from jaxgrad.parity._judge.rules import judge
from jaxgrad.parity._judge.tolerances import Explaining


@dataclasses.dataclass(frozen=True)
class Location:
    """An operation in the user's code.

    Attributes:
        file: The path of the innermost file that is not a framework's. A saved recording has only the part
            by which it is imported.
        line: The line in it.
        function: The function that the line is in.
        operation: The framework's function or layer that the line calls.
        code: The line's text. Empty if the user has only handed the framework's function to the check.
        arguments: Those of a torch call.
        layer: The torch module that was running.
        side: "torch" or "JAX".
        iteration: In JAX, the index in each scan around the line, the outermost first.
    """

    file: str
    line: int
    function: str
    operation: str
    code: str = ""
    arguments: str = ""
    layer: str = ""
    iteration: tuple[int, ...] = ()
    side: str = "torch"

    def __str__(self) -> str:
        return f"{pathlib.PureWindowsPath(self.file).name}:{self.line}, in {self.function}: {self.operation}"

    def lines(self, side: str) -> list[str]:
        """Return the lines that a report shows for this place."""
        heading = f"{side}: {self}"
        if self.arguments:
            heading += f"({self.arguments})"
        if self.layer:
            heading += f", in {self.layer}"
        if self.iteration:
            heading += f", at index {', '.join(map(str, self.iteration))} of the scan"
        return [heading, f"    {self.code}"] if self.code else [heading]


def _by_file(locations: list[Location]) -> str:
    lines: dict[str, list[str]] = {}
    for at in locations:
        lines.setdefault(pathlib.PureWindowsPath(at.file).name, []).append(str(at.line))
    return "; ".join(f"{file}:{', '.join(numbers)}" for file, numbers in lines.items())


@dataclasses.dataclass(frozen=True)
class Finding:
    """One comparison.

    Attributes:
        name: The tensor, the layer, or the gap between two layers.
        what: Which of its values was compared, and under which conditions.
        status: "ok"; "fault"; "noise" where a fault could hide, in rounding or because nothing has covered
            it, which makes the verdict inconclusive; "empty" where there were no finite numbers to compare;
            "consequence" for a difference that an earlier fault accounts for.
        error: The largest difference, over the reference's largest element. NaN if there is no number. For
            a fault of precision, the port's relative distance from its own float64 result.
        tolerance: What was allowed, on the same scale.
        step: The training step, from 1, if there is one.
        detail: Where the difference is, and its likely cause. For "noise", what would settle it.
        question: What was asked last: the "form" (structure, shape, dtype or a setting), the "formula" in
            float64, the "precision" in the real dtype, or the "value" in the real dtype alone.
        torch_at: Where the sides part in torch, with `file`, `line`, `function` and `operation`, or None.
        jax_at: Likewise in JAX.
        fix: JAX code that equals torch's call there, if that is a known trap.
        suspects: The lines among which the fault lies, likeliest first, and at most 8 of each side. They
            begin with `jax_at`, and torch's follow JAX's.
    """

    name: str
    what: str
    status: Status
    error: float = math.nan
    tolerance: float = math.nan
    step: int | None = None
    detail: str = ""
    question: Question = "value"
    torch_at: Location | None = None
    jax_at: Location | None = None
    fix: str = ""
    suspects: tuple[Location, ...] = ()

    @property
    def lines(self) -> tuple[tuple[str, int, str], ...]:
        """The file, the line and the operation on each side that has a place."""
        return tuple((at.file, at.line, at.operation) for at in (self.torch_at, self.jax_at) if at)

    @property
    def label(self) -> str:
        """The step, the name and what was compared."""
        label = f"{self.name}: {self.what}"
        return label if self.step is None else f"step {self.step}, {label}"

    def __str__(self) -> str:
        text = self.label
        if not math.isnan(self.error):
            text += f" differs by {self.error:.1e} (allowed: {self.tolerance:.1e})"
        if self.detail:
            text += f". {self.detail}"
        lines = [text]
        for side, location in (("torch", self.torch_at), ("JAX", self.jax_at)):
            if location is not None:
                lines += location.lines(side)
        others = [at for at in self.suspects if at.side == "JAX" and at != self.jax_at]
        if others:
            lines.append(f"or at: {_by_file(others)}")
        if self.fix:
            lines.append(f"To match torch, use: {self.fix}")
        return "\n".join(lines)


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


def pattern_of(expected: np.ndarray, actual: np.ndarray) -> Pattern | None:
    if expected.shape != actual.shape or not expected.size:
        return None
    if expected.size > _SEARCHED:
        expected = expected.flat[:_SEARCHED]
        actual = actual.flat[:_SEARCHED]
    expected = wide(expected)
    actual = wide(actual)
    gap = distance(expected, actual).max()

    def explains(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and Explaining.PATTERN * distance(a, b).max() < gap < math.inf

    with np.errstate(all="ignore"):
        if np.iscomplexobj(expected) and explains(expected.conj(), actual):
            return Pattern.CONJUGATE
        if expected.ndim >= 2 and explains(expected.swapaxes(-1, -2), actual):
            return Pattern.TRANSPOSE
        if expected.size > 2 and explains(np.sort(expected, None), np.sort(actual, None)):
            return Pattern.REORDERED
        factor = factor_between(expected, actual)
        if expected.size > 2 and factor and explains(factor * expected, actual):
            return Pattern.FACTOR
    return None


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None:
        NON_NEGATIVE.check("tolerance", tolerance)
    return tolerance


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
    return (
        f"{text} Look for a cast, a form that cancels or overflows, or a product that is given a lower "
        "precision, by its `precision=` or by `jax.default_matmul_precision`."
    )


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
                f"The real results differ in {judgement.count} of {reference.value.size} elements, and "
                f"one is "
                "far from its own float64 result. Either that side loses many digits, or its rounding is "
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


def compare(key: Key, reference: Measured, port: Measured, tolerance: float | None = None) -> Finding:
    judgement = judge(reference, port, tolerance)
    finding = Finding(key.name, key.what, judgement.status, step=key.step, question=judgement.question)
    if judgement.question == "form":
        theirs = reference.value
        ours = port.value
        if theirs.shape != ours.shape:
            return with_hint(finding, f"The shape is {ours.shape}, not {theirs.shape}.")
        return with_hint(finding, f"The dtype is {ours.dtype}, not {theirs.dtype}.")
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


def with_hint(finding: Finding, hint: str) -> Finding:
    """The hint is added to a fault, and to nothing else."""
    if finding.status != "fault" or not hint:
        return finding
    return dataclasses.replace(finding, detail=f"{finding.detail} {hint}".strip())


def absent(key: Key, side: str) -> Finding:
    detail = f"The structures differ: only {side} has it."
    return Finding(key.name, key.what, "fault", step=key.step, detail=detail, question="form")


def as_consequence(finding: Finding) -> Finding:
    if finding.status not in ("fault", "noise"):
        return finding
    return dataclasses.replace(finding, status="consequence")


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
