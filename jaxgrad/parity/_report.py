"""What a check found."""

import dataclasses
import json
import math
from typing import Any, Literal

from jaxgrad.parity import _display

Status = Literal["ok", "fault", "noise", "empty"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One comparison.

    Attributes:
        name: The tensor, the layer, or the gap between two layers.
        what: Which of its values was compared, and under which conditions.
        status: "ok"; "fault"; "noise" where rounding alone explains a large difference, or could hide one;
            "empty" where there were no finite numbers to compare.
        error: The largest difference, over the reference's largest element. NaN if there is no number.
        tolerance: What was allowed, on the same scale.
        step: The training step, from 1, if there is one.
        detail: Where the difference is, and its likely cause.
    """

    name: str
    what: str
    status: Status
    error: float = math.nan
    tolerance: float = math.nan
    step: int | None = None
    detail: str = ""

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
        if any(finding.status in ("ok", "fault") for finding in self.findings):
            return [finding for finding in self.findings if finding.status == "fault"]
        return [Finding("nothing", "no numbers could be compared", "fault")]

    @property
    def ok(self) -> bool:
        """Whether something was compared, and all of it agreed."""
        return not self.failures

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
        return json.dumps({"ok": self.ok, **fields}, indent=1, allow_nan=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the errors over the steps, or else over the layers, and return the matplotlib axes."""
        return _display.plot(self, ax)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return _display.text(self)

    def _repr_html_(self) -> str:
        return _display.html(self)
