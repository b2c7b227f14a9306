"""A report as text, HTML and a plot."""

from __future__ import annotations

import math
import textwrap
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgrad.parity._report import Finding, Report

_SHOWN = 6
_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}


def _headline(report: Report) -> str:
    total = len(report.findings)
    if report.verdict == "fail":
        return f"FAILED: {report.title}, in {len(report.failures)} of {total} comparisons"
    if report.verdict == "inconclusive":
        return f"INCONCLUSIVE: {report.title}, in {len(report.unresolved)} of {total} comparisons"
    return f"OK: {report.title}, in {total} comparisons"


def _shortened(findings: list[Finding]) -> list[str]:
    lines = [str(finding) for finding in findings[:_SHOWN]]
    if len(findings) > _SHOWN:
        lines.append(f"and {len(findings) - _SHOWN} more")
    return lines


def _places(findings: list[Finding], named_already: list[Finding]) -> list[str]:
    known = {finding.name for finding in named_already}
    names = list(dict.fromkeys(finding.name for finding in findings if finding.name not in known))
    more = f", and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ["; ".join(names[:_SHOWN]) + more] if names else []


def _sections(report: Report) -> dict[str, list[str]]:
    sections = {
        "Faults, the earliest cause first": _shortened(report.failures),
        "Consequences": _places(report.consequences, report.failures),
        "Not resolved": _shortened(report.unresolved),
        "Notes": report.notes,
        "Not checked": report.unchecked,
    }
    return {title: lines for title, lines in sections.items() if lines}


def text(report: Report) -> str:
    lines = [_headline(report)]
    for title, items in _sections(report).items():
        lines += [
            f"{title}:",
            *(
                textwrap.fill(
                    item, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
                )
                for item in items
            ),
        ]
    return "\n".join(lines)


def html(report: Report) -> str:
    colour = _COLOURS[report.verdict]
    parts = [f'<div><p style="color:{colour}"><b>{escape(_headline(report))}</b></p>']
    for title, items in _sections(report).items():
        parts += [f"<p>{title}</p><ul>", *(f"<li>{escape(item)}</li>" for item in items), "</ul>"]
    parts.append("<details><summary>The first 100 comparisons</summary><table>")
    rows = [(f.label, f.status, f"{f.error:.1e}", f"{f.tolerance:.1e}") for f in report.findings[:100]]
    for tag, row in [("th", ("compared", "status", "error", "allowed")), *(("td", row) for row in rows)]:
        parts.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "".join(parts) + "</table></details></div>"


def _worst(findings: list[Finding]) -> Finding:
    """The one that uses most of its tolerance."""
    return max(findings, key=lambda f: f.error / f.tolerance if f.tolerance else (math.inf if f.error else 0))


def plot(report: Report, ax: Any) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plot needs matplotlib: install jaxgrad with its [plot] extra") from error
    ax = ax or plt.subplots(figsize=(7, 3.5), layout="constrained")[1]
    findings = [f for f in report.findings if f.status in ("ok", "fault") and math.isfinite(f.error)]
    by_step = any(finding.step is not None for finding in findings)
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.step or 0 if by_step else finding.name, []).append(finding)
    worst = [_worst(group) for group in groups.values()]
    xs = list(groups) if by_step else list(range(len(groups)))
    errors = [max(finding.error, 1e-17) for finding in worst]
    ax.semilogy(xs, errors, "o-", markersize=3, label="error")
    ax.semilogy(xs, [max(finding.tolerance, 1e-17) for finding in worst], "k--", linewidth=1, label="allowed")
    faults = [(x, error) for x, error, f in zip(xs, errors, worst, strict=True) if f.status == "fault"]
    if faults:
        ax.plot(*zip(*faults, strict=True), "rx", label="fault")
    if not by_step:
        ax.set_xticks(xs, [name.replace("$", r"\$") for name in groups], rotation=45, ha="right")
    ax.set(xlabel="step" if by_step else "", ylabel="relative error", title=report.title)
    ax.legend()
    return ax
