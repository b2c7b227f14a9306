"""What a check found."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any, Literal

from jaxgrad.parity._judge import display
from jaxgrad.parity._judge.finding import Finding

Verdict = Literal["pass", "fail", "inconclusive"]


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
        return [finding for finding in self.findings if finding.status == "fault"]

    @property
    def consequences(self) -> list[Finding]:
        """The differences that follow from the faults. One of them may hide a further fault."""
        return [finding for finding in self.findings if finding.status == "consequence"]

    @property
    def unresolved(self) -> list[Finding]:
        """What noise left open, and what no comparison has covered. Each says what would settle it."""
        if all(finding.status == "empty" for finding in self.findings):
            detail = "Give the check inputs or steps that have results."
            return [Finding("nothing", "no numbers could be compared", "noise", detail=detail)]
        return [finding for finding in self.findings if finding.status == "noise"]

    @property
    def verdict(self) -> Verdict:
        """One fault makes it "fail". Otherwise one unresolved comparison makes it "inconclusive"."""
        if self.failures:
            return "fail"
        return "inconclusive" if self.unresolved else "pass"

    @property
    def ok(self) -> bool:
        """Whether all that matters was covered, and all of it agreed."""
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
            for key in ("error", "tolerance"):
                if not math.isfinite(finding[key]):
                    finding[key] = None
        return json.dumps({"ok": self.ok, "verdict": self.verdict, **fields}, indent=1, allow_nan=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the errors over the steps, or else over the layers, and return the matplotlib axes.

        Each fault that the text names is marked and labelled.

        Args:
            ax: The axes to draw on. The default is a new figure.
        """
        return display.plot(self.title, self.findings, ax)

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        total = len(self.findings)
        if self.verdict == "fail":
            counts = display.counted(len(self.failures), "fault")
            if self.consequences:
                counts += f", with {display.counted(len(self.consequences), 'consequence')}"
            return f"FAILED: {self.title}: {counts}"
        if self.verdict == "inconclusive":
            return f"INCONCLUSIVE: {self.title}, in {len(self.unresolved)} of {total} comparisons"
        return f"OK: {self.title}, in {total} comparisons"

    def _sections(self) -> display.Sections:
        sections = {
            "": display.shortened(self.failures or self.unresolved),
            "Notes": self.notes,
            "Not checked": self.unchecked,
        }
        return {title: lines for title, lines in sections.items() if lines}

    def __repr__(self) -> str:
        return display.text(self._headline(), self._sections())

    def _repr_html_(self) -> str:
        return display.html(self.verdict, self._headline(), self._sections(), self.findings)
