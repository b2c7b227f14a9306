"""The parts of a report as text, HTML and a plot."""

import math
import textwrap
from collections.abc import Iterable
from html import escape
from typing import Any

from jaxgrad.parity._judge.finding import Finding

Sections = dict[str, list[str]]
"""The lines under each title."""
_SHOWN = 6
_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}
_PLOTTED_ZERO = 1e-17  # A logarithmic axis has no place for 0.


def shortened(findings: list[Finding]) -> list[str]:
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


def text(headline: str, sections: Sections) -> str:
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


def html(verdict: str, headline: str, sections: Sections, findings: list[Finding]) -> str:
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


def plot(title: str, findings: list[Finding], ax: Any) -> Any:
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
