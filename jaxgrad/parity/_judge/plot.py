"""A report's errors beside what was allowed, over the steps or else over the layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jaxgrad.parity._judge.finding import Finding

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#9a6700"}
_PLOTTED_ZERO = 1e-17  # A logarithmic axis has no place for 0.


def _new_axes() -> Axes:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("plot needs matplotlib: install jaxgrad with its [plot] extra") from error
    _, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    return ax


def _is_plotted(finding: Finding) -> bool:
    return finding.status == "fault" or (finding.status != "empty" and math.isfinite(finding.error))


def _severity(finding: Finding) -> tuple[bool, float]:
    if finding.tolerance:
        share_of_tolerance = finding.error / finding.tolerance
    else:
        share_of_tolerance = math.inf if finding.error else 0
    return finding.status == "fault", share_of_tolerance


def _worst_at_each_place(findings: list[Finding], by_step: bool) -> list[Finding]:
    groups: dict[int | str, list[Finding]] = {}
    for finding in findings:
        place = (finding.step or 0) if by_step else finding.name
        groups.setdefault(place, []).append(finding)
    return [max(group, key=_severity) for group in groups.values()]


def _literally(text: str) -> str:
    """matplotlib would read a text with dollar signs as a formula."""
    return text.replace("$", r"\$")


def _mark_faults(ax: Axes, xs: list[int], findings: list[Finding], by_step: bool) -> None:
    legend_entry: str | None = "fault"
    for x, finding in zip(xs, findings, strict=True):
        if finding.status != "fault":
            continue
        ax.axvline(x, color=COLOURS["fail"], linewidth=1, label=legend_entry)
        legend_entry = None
        label = _literally(finding.name if by_step else finding.what)
        ax.annotate(
            label, (x, 0.5), xycoords=ax.get_xaxis_transform(), rotation=90, ha="right", va="center", size=8
        )


def plot(title: str, findings: list[Finding], ax: Axes | None) -> Axes:
    if ax is None:
        ax = _new_axes()
    findings = list(filter(_is_plotted, findings))
    by_step = any(finding.step is not None for finding in findings)
    worst = _worst_at_each_place(findings, by_step)
    if by_step:
        xs = [finding.step or 0 for finding in worst]
        ax.set_xlabel("step")
    else:
        xs = list(range(len(worst)))
        ax.set_xticks(xs, [_literally(finding.name) for finding in worst], rotation=45, ha="right")
    # A wrong setting has no figure, and `max` keeps a NaN that comes first.
    errors = [max(finding.error, _PLOTTED_ZERO) for finding in worst]
    allowed = [max(finding.tolerance, _PLOTTED_ZERO) for finding in worst]
    ax.semilogy(xs, errors, "o", markersize=4, label="error")
    ax.semilogy(xs, allowed, "k_", markersize=10, label="allowed")
    _mark_faults(ax, xs, worst, by_step)
    ax.set(ylabel="relative error", title=title)
    ax.legend()
    return ax
