"""What a check has found, as text, as HTML and as a plot."""

from __future__ import annotations

import dataclasses
import json
import math
import textwrap
from collections.abc import Iterable
from html import escape
from typing import Any, Literal

from jaxgrad.parity._judge.finding import Finding

Sections = dict[str, list[str]]
"""The lines under each title."""
_SHOWN = 6
_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}
_PLOTTED_ZERO = 1e-17  # A logarithmic axis has no place for 0.


def _shortened(findings: list[Finding]) -> list[str]:
    lines = [str(finding) for finding in findings[:_SHOWN]]
    if len(findings) > _SHOWN:
        lines.append(f"and {len(findings) - _SHOWN} more")
    return lines


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Return the first few, each once."""
    names = list(dict.fromkeys(names))
    text = separator.join(names[:_SHOWN])
    if len(names) > _SHOWN:
        text += f", and {len(names) - _SHOWN} more"
    return text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _text(headline: str, sections: Sections) -> str:
    """The findings come under the empty title. A failure's notes share a paragraph, to keep it short."""
    wrapper = textwrap.TextWrapper(
        120, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
    lines = [headline]
    for title, items in sections.items():
        if title and "" in sections:
            lines.append(textwrap.fill(f"{title}: {'; '.join(items)}", 120, subsequent_indent="    "))
            continue
        if title:
            lines.append(f"{title}:")
        for item in items:
            prose, *code = item.split("\n")
            lines += [wrapper.fill(prose), *(f"      {line}" for line in code)]
    return "\n".join(lines)


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _html(verdict: str, headline: str, sections: Sections, findings: list[Finding]) -> str:
    parts = [f'<div><p style="color:{_COLOURS[verdict]}"><b>{escape(headline)}</b></p>']
    for title, items in sections.items():
        parts.append(f"<p>{title}</p><ul>" if title else "<ul>")
        for item in items:
            prose, _, code = escape(item).partition("\n")
            parts.append(f"<li>{prose}<pre>{code}</pre></li>" if code else f"<li>{prose}</li>")
        parts.append("</ul>")
    parts.append("<details><summary>The first 100 comparisons</summary><table>")
    parts.append(_row("th", "compared", "status", "error", "allowed"))
    for finding in findings[:100]:
        parts.append(
            _row("td", finding.label, finding.status, f"{finding.error:.1e}", f"{finding.tolerance:.1e}")
        )
    return "".join(parts) + "</table></details></div>"


def _share_of_tolerance(finding: Finding) -> float:
    if finding.tolerance:
        return finding.error / finding.tolerance
    return math.inf if finding.error else 0


def _plot(title: str, findings: list[Finding], ax: Any) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plot needs matplotlib: install jaxgrad with its [plot] extra") from error
    if ax is None:
        _, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    findings = [
        f for f in findings if f.status == "fault" or (f.status != "empty" and math.isfinite(f.error))
    ]
    by_step = any(finding.step is not None for finding in findings)
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        place = (finding.step or 0) if by_step else finding.name
        groups.setdefault(place, []).append(finding)
    worst = [
        max(group, key=lambda f: (f.status == "fault", _share_of_tolerance(f))) for group in groups.values()
    ]
    xs = list(groups) if by_step else list(range(len(groups)))
    # A wrong setting has no figure, and `max` keeps a NaN that comes first.
    errors = [max(finding.error, _PLOTTED_ZERO) for finding in worst]
    allowed = [max(finding.tolerance, _PLOTTED_ZERO) for finding in worst]
    ax.semilogy(xs, errors, "o", markersize=4, label="error")
    ax.semilogy(xs, allowed, "k_", markersize=10, label="allowed")
    faults = [(x, finding) for x, finding in zip(xs, worst, strict=True) if finding.status == "fault"]
    for i, (x, fault) in enumerate(faults):
        ax.axvline(x, color=_COLOURS["fail"], linewidth=1, label=None if i else "fault")
        label = (fault.name if by_step else fault.what).replace("$", r"\$")
        ax.annotate(
            label, (x, 0.5), xycoords=ax.get_xaxis_transform(), rotation=90, ha="right", va="center", size=8
        )
    if by_step:
        ax.set_xlabel("step")
    else:
        # matplotlib would read a name with dollar signs as a formula.
        ax.set_xticks(xs, [name.replace("$", r"\$") for name in groups], rotation=45, ha="right")
    ax.set(ylabel="relative error", title=title)
    ax.legend()
    return ax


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
        return _plot(self.title, self.findings, ax)

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        total = len(self.findings)
        if self.verdict == "fail":
            counts = counted(len(self.failures), "fault")
            if self.consequences:
                counts += f", with {counted(len(self.consequences), 'consequence')}"
            return f"FAILED: {self.title}: {counts}"
        if self.verdict == "inconclusive":
            return f"INCONCLUSIVE: {self.title}, in {len(self.unresolved)} of {total} comparisons"
        return f"OK: {self.title}, in {total} comparisons"

    def _sections(self) -> Sections:
        sections = {
            "": _shortened(self.failures or self.unresolved),
            "Notes": self.notes,
            "Not checked": self.unchecked,
        }
        return {title: lines for title, lines in sections.items() if lines}

    def __repr__(self) -> str:
        return _text(self._headline(), self._sections())

    def _repr_html_(self) -> str:
        return _html(self.verdict, self._headline(), self._sections(), self.findings)
