"""What a check found."""

import dataclasses
import json
import math
from typing import Any, Literal

from jaxgrad.parity import _display
from jaxgrad.parity._judge import Question
from jaxgrad.parity._judge import Status as Status

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One comparison.

    Attributes:
        name: The tensor, the layer, or the gap between two layers.
        what: Which of its values was compared, and under which conditions.
        status: "ok"; "fault"; "noise" where rounding could hide a fault, which makes the verdict
            inconclusive; "empty" where there were no finite numbers to compare; "consequence" for a
            difference that an earlier fault accounts for.
        error: The largest difference, over the reference's largest element. NaN if there is no number. For
            a fault of precision, the port's relative distance from its own float64 result.
        tolerance: What was allowed, on the same scale.
        step: The training step, from 1, if there is one.
        detail: Where the difference is, and its likely cause. For "noise", what would settle it.
        question: What was asked last: the "form" (structure, shape, dtype or a setting), the "formula" in
            float64, the "precision" in the real dtype, or the "value" in the real dtype alone.
    """

    name: str
    what: str
    status: Status
    error: float = math.nan
    tolerance: float = math.nan
    step: int | None = None
    detail: str = ""
    question: Question = "value"

    @property
    def label(self) -> str:
        return ("" if self.step is None else f"step {self.step}, ") + f"{self.name}: {self.what}"

    def __str__(self) -> str:
        numbers = (
            "" if math.isnan(self.error) else f" differs by {self.error:.1e} (allowed: {self.tolerance:.1e})"
        )
        return self.label + numbers + (f". {self.detail}" if self.detail else "")


@dataclasses.dataclass(repr=False)
class Report:
    """The result of a check. It is true if it is `ok`.

    Attributes:
        title: What was checked.
        findings: Every comparison, causes before their effects.
        notes: What is worth knowing, but is no fault.
        unchecked: What the check could not cover.
    """

    title: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)

    @property
    def failures(self) -> list[Finding]:
        """The faults, the earliest cause first."""
        if any(finding.status != "empty" for finding in self.findings):
            return [finding for finding in self.findings if finding.status == "fault"]
        return [Finding("nothing", "no numbers could be compared", "fault")]

    @property
    def consequences(self) -> list[Finding]:
        """The differences that follow from the faults. One of them may hide a further fault."""
        return [finding for finding in self.findings if finding.status == "consequence"]

    @property
    def unresolved(self) -> list[Finding]:
        """The comparisons that noise left open. Each says what would settle it."""
        return [finding for finding in self.findings if finding.status == "noise"]

    @property
    def verdict(self) -> Verdict:
        """One fault makes it "fail". Otherwise one unresolved comparison makes it "inconclusive"."""
        if self.failures:
            return "fail"
        return "inconclusive" if self.unresolved else "pass"

    @property
    def ok(self) -> bool:
        """Whether something was compared, and all of it agreed."""
        return self.verdict == "pass"

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with the report as its message, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        """Strict JSON: numbers that are not finite become null."""
        fields = dataclasses.asdict(self)
        for finding in fields["findings"]:
            finding.update({key: None for key in ("error", "tolerance") if not math.isfinite(finding[key])})
        return json.dumps({"ok": self.ok, "verdict": self.verdict, **fields}, indent=1, allow_nan=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the errors over the steps, or else over the layers, and return the matplotlib axes."""
        return _display.plot(self, ax)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return _display.text(self)

    def _repr_html_(self) -> str:
        return _display.html(self)
