"""One comparison, as users see it."""

from __future__ import annotations

import dataclasses
import math

from jaxgrad.parity._judge.elementwise import Question, Status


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
        """The step, the name and what was compared."""
        label = f"{self.name}: {self.what}"
        return label if self.step is None else f"step {self.step}, {label}"

    def __str__(self) -> str:
        text = self.label
        if not math.isnan(self.error):
            text += f" differs by {self.error:.1e} (allowed: {self.tolerance:.1e})"
        if self.detail:
            text += f". {self.detail}"
        return text
