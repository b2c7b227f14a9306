"""One comparison as users see it, and the places in their code that it names."""

from __future__ import annotations

import dataclasses
import math
import pathlib

from jaxgrad.parity._judge.elementwise import Question, Status
from jaxgrad.parity._judge.keys import Key, Kind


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
        """Describe this place as a report does.

        Args:
            side: What to call the framework in the heading.

        Returns:
            The heading, and the code on a line of its own if there is any.
        """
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
        detail: Where the difference is, and its cause if that was shown. For "noise", what would settle it.
        question: What was asked last: the "form" (structure, shape, dtype or a setting), the "formula" in
            float64, the "precision" in the real dtype, or the "value" in the real dtype alone.
        torch_at: Where the results first differ in torch, with `file`, `line`, `function` and `operation`.
            None if that is unknown.
        jax_at: Likewise in JAX.
        fix: JAX code or a setting that removes the difference there. Empty if the check has found none.
        suspects: The lines among which the fault lies, likeliest first, and at most 8 of each side. They
            begin with `jax_at`, and torch's follow JAX's.
        kind: What sort of thing was compared. It is for the checker's own use, and its values may change.
        advice: What a report opens with, where there is no `fix`. It is for the checker's own use too.
        may_hide_more: The search for faults has stopped here early. It is for the checker's own use too.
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
    kind: Kind = dataclasses.field(default=Kind.OTHER, repr=False, compare=False)
    may_hide_more: bool = dataclasses.field(default=False, repr=False, compare=False)
    advice: str = dataclasses.field(default="", repr=False, compare=False)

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
        return "\n".join(filter(None, [what_to_do(self), summary(self), *places(self)]))


def what_to_do(finding: Finding) -> str:
    """Return the line with which a report opens this finding. Empty if nothing is known to help."""
    if finding.fix:
        return f"To match torch, use: {finding.fix}"
    if finding.advice or finding.jax_at is None:
        return finding.advice
    if finding.torch_at is None:
        return f"Look at {_by_file([finding.jax_at])}."
    return f"Compare {_by_file([finding.jax_at])} in JAX with {_by_file([finding.torch_at])} in torch."


def summary(finding: Finding) -> str:
    """Return what differs, and all that is known about it, as one paragraph."""
    text = finding.label
    if not math.isnan(finding.error):
        text += f" differs by {finding.error:.1e} (allowed: {finding.tolerance:.1e})"
    return f"{text}. {finding.detail}" if finding.detail else text


def places(finding: Finding) -> list[str]:
    """Return the lines of text that show each side's code."""
    lines = []
    for side, location in (("torch", finding.torch_at), ("JAX", finding.jax_at)):
        if location is not None:
            lines += location.lines(side)
    others = [at for at in finding.suspects if at.side == "JAX" and at != finding.jax_at]
    if others:
        lines.append(f"If that line is right, look at: {_by_file(others)}")
    return lines


def with_hint(finding: Finding, hint: str) -> Finding:
    """The hint is added to a fault, and to nothing else."""
    if finding.status != "fault" or not hint:
        return finding
    return dataclasses.replace(finding, detail=f"{finding.detail} {hint}".strip())


def with_advice(finding: Finding, advice: str) -> Finding:
    return dataclasses.replace(finding, advice=advice) if advice else finding


def key_of(finding: Finding) -> Key:
    """Return the key of the result that the finding is on."""
    return Key(finding.name, finding.what, finding.step, finding.kind)


def finding_on(key: Key, status: Status, question: Question = "value", detail: str = "") -> Finding:
    """Return a finding on this result, without figures."""
    return Finding(key.name, key.what, status, step=key.step, detail=detail, question=question, kind=key.kind)


def absent(key: Key, side: str) -> Finding:
    return finding_on(key, "fault", "form", f"The structures differ: only {side} has it.")
