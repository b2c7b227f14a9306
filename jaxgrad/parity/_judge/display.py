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
    """The first few, each once."""
    names = list(dict.fromkeys(names))
    text = separator.join(names[:_SHOWN])
    if len(names) > _SHOWN:
        text += f", and {len(names) - _SHOWN} more"
    return text


def places(findings: list[Finding], named_already: list[Finding]) -> list[str]:
    known = {finding.name for finding in named_already}
    names = [finding.name for finding in findings if finding.name not in known]
    return [listed(names, "; ")] if names else []


def text(headline: str, sections: Sections) -> str:
    wrapper = textwrap.TextWrapper(
        100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
    lines = [headline]
    for title, items in sections.items():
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
        parts.append(f"<p>{title}</p><ul>")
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
    findings = [f for f in findings if f.status in ("ok", "fault") and math.isfinite(f.error)]
    by_step = any(finding.step is not None for finding in findings)
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        place = (finding.step or 0) if by_step else finding.name
        groups.setdefault(place, []).append(finding)
    worst = [max(group, key=_share_of_tolerance) for group in groups.values()]
    xs = list(groups) if by_step else list(range(len(groups)))
    errors = [max(finding.error, _PLOTTED_ZERO) for finding in worst]
    allowed = [max(finding.tolerance, _PLOTTED_ZERO) for finding in worst]
    ax.semilogy(xs, errors, "o-", markersize=3, label="error")
    ax.semilogy(xs, allowed, "k--", linewidth=1, label="allowed")
    if faults := [i for i, finding in enumerate(worst) if finding.status == "fault"]:
        ax.plot([xs[i] for i in faults], [errors[i] for i in faults], "rx", label="fault")
    if by_step:
        ax.set_xlabel("step")
    else:
        # matplotlib would read a name with dollar signs as a formula.
        ax.set_xticks(xs, [name.replace("$", r"\$") for name in groups], rotation=45, ha="right")
    ax.set(ylabel="relative error", title=title)
    ax.legend()
    return ax
