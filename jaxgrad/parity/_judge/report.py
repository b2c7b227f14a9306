"""What a check has found, as text, as HTML and as a plot."""

from __future__ import annotations

import dataclasses
import json
import math
import textwrap
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxgrad.parity._judge.finding import Finding, places, summary, what_to_do
from jaxgrad.parity._judge.plot import COLOURS, plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Sections = dict[str, list[str]]
"""The lines under each title."""
_SHOWN = 6
_WIDTH = 120


class _Entry(NamedTuple):
    """One finding in a report. Only its `prose` is wrapped, since the rest has code."""

    what_to_do: str
    prose: str
    places: list[str]


def _entries(findings: list[Finding]) -> list[_Entry]:
    entries = [_Entry(what_to_do(x), summary(x), places(x)) for x in findings[:_SHOWN]]
    if len(findings) > _SHOWN:
        entries.append(_Entry("", f"and {len(findings) - _SHOWN} more", []))
    return entries


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Return the first few, each once."""
    names = list(dict.fromkeys(names))
    text = separator.join(names[:_SHOWN])
    if len(names) > _SHOWN:
        text += f", and {len(names) - _SHOWN} more"
    return text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent="    ", break_on_hyphens=False
    )


def _text(headline: str, entries: list[_Entry], sections: Sections) -> str:
    lines = [headline]
    for entry in entries:
        if entry.what_to_do:
            lines += [f"  - {entry.what_to_do}", _wrapped(entry.prose, "    ")]
        else:
            lines.append(_wrapped(entry.prose, "  - "))
        lines += [f"      {line}" for line in entry.places]
    for title, items in sections.items():
        if entries:  # A failure's notes share a paragraph, to keep it short.
            lines.append(_wrapped(f"{title}: {'; '.join(items)}", ""))
        else:
            lines += [f"{title}:", *(_wrapped(item, "  - ") for item in items)]
    return "\n".join(lines)


def _list_item(entry: _Entry) -> str:
    lead = f"<b>{escape(entry.what_to_do)}</b><br>" if entry.what_to_do else ""
    code = escape("\n".join(entry.places))
    return f"<li>{lead}{escape(entry.prose)}{f'<pre>{code}</pre>' if code else ''}</li>"


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _html(
    verdict: str, headline: str, entries: list[_Entry], sections: Sections, findings: list[Finding]
) -> str:
    parts = [f'<div><p style="color:{COLOURS[verdict]}"><b>{escape(headline)}</b></p>']
    if entries:
        parts += ["<ul>", *map(_list_item, entries), "</ul>"]
    for title, items in sections.items():
        parts += [f"<p>{title}</p><ul>", *(f"<li>{escape(item)}</li>" for item in items), "</ul>"]
    parts.append("<details><summary>The first 100 comparisons</summary><table>")
    parts.append(_row("th", "compared", "status", "error", "allowed"))
    for finding in findings[:100]:
        parts.append(
            _row("td", finding.label, finding.status, f"{finding.error:.1e}", f"{finding.tolerance:.1e}")
        )
    return "".join(parts) + "</table></details></div>"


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
        """Do nothing if the report is `ok`, and otherwise fail as an `assert` does.

        Raises:
            AssertionError: The verdict is "fail" or "inconclusive". The message is the report.
        """
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        """Write the report as strict JSON, in which numbers that are not finite become null.

        Returns:
            The text of one object, with `ok`, `verdict` and the report's attributes.
        """
        fields = dataclasses.asdict(self)
        for finding in fields["findings"]:
            del finding["kind"], finding["may_hide_more"], finding["advice"]
            for key in ("error", "tolerance"):
                if not math.isfinite(finding[key]):
                    finding[key] = None
        return json.dumps({"ok": self.ok, "verdict": self.verdict, **fields}, indent=1, allow_nan=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the errors over the steps, or else over the layers.

        Each fault that the text names is marked and labelled.

        Args:
            ax: The axes to draw on. The default is a new figure.

        Returns:
            The matplotlib axes.

        Raises:
            ModuleNotFoundError: matplotlib is not installed.
        """
        return plot(self.title, self.findings, ax)

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        total = len(self.findings)
        if self.verdict == "fail":
            counts = counted(len(self.failures), "fault")
            if any(finding.may_hide_more for finding in self.findings):
                counts = f"at least {counts}"
            return f"FAILED: {self.title}: {counts}"
        if self.verdict == "inconclusive":
            return f"INCONCLUSIVE: {self.title}, in {len(self.unresolved)} of {total} comparisons"
        return f"OK: {self.title}, in {total} comparisons"

    def _what_follows(self) -> list[str]:
        if not self.failures or not self.consequences:
            return []
        return [f"{counted(len(self.consequences), 'more difference')}, listed in report.consequences"]

    def _content(self) -> tuple[str, list[_Entry], Sections]:
        sections = {
            "As a consequence": self._what_follows(),
            "Notes": self.notes,
            "Not checked": self.unchecked,
        }
        filled = {title: lines for title, lines in sections.items() if lines}
        return self._headline(), _entries(self.failures or self.unresolved), filled

    def __repr__(self) -> str:
        return _text(*self._content())

    def _repr_html_(self) -> str:
        return _html(self.verdict, *self._content(), self.findings)
