"""From both optimizers' updates to the report.

Each side steps from its own weights. So once one update is wrong, all later ones may be, and only the first
step that differs has faults. Its updates are fitted to torch's, as those of a training loop are.
"""

import collections
import math
from collections.abc import Iterable, Mapping

import numpy as np

from jaxgrad.parity import _blame
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.finding import Finding, absent, finding_on, with_hint
from jaxgrad.parity._judge.keys import Key, Kind, step_key
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import largest, wide
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import is_negligible
from jaxgrad.parity._judge.tolerances import Clipping, Explaining
from jaxgrad.parity._judge.wording import compared_arrays
from jaxgrad.parity._loop.causes import fit
from jaxgrad.parity._pipeline import Ledger

_LATER_STEPS = 4
_SKIPPED = (
    "torch has skipped this parameter, since it had no gradient, and the port has moved it. Use an optimizer "
    "from `jaxgrad.optim`, which takes `active=`."
)
_GUARD = "`clip_grad_norm_` adds 1e-6 to the norm that it divides by, and so does `optim.clip_grad_norm`."


class _Updates:
    """Both sides' updates, and what their differences look like."""

    def __init__(self, recording: Recording, jax_results: Mapping[Key, Measured], may_clip: bool) -> None:
        self.may_clip = may_clip
        self.grads = recording.given["grads"]
        self.names = list(recording.given["params"])
        self.in_torch = recording.results()
        self.in_jax = jax_results

    def _factor(self, step: int) -> float | None:
        """Return the port's step over torch's, if that is one number for all parameters."""
        factors = []
        for name in self.names:
            key = step_key(Kind.UPDATE, name, step)
            if key not in self.in_torch or key not in self.in_jax:
                return None
            expected, actual = compared_arrays("formula", self.in_torch[key], self.in_jax[key])
            if expected.size > 1 and (expected.any() or actual.any()):
                factors.append(fit(actual - expected, expected))
        excesses = [factor for factor in factors if factor is not None]
        if not excesses or len(excesses) < len(factors):
            return None
        is_shared = all(math.isclose(x, excesses[0], rel_tol=Explaining.SAME_FACTOR) for x in excesses)
        return 1 + excesses[0] if is_shared else None

    def _share_of_guard(self, step: int) -> float:
        """Return what torch's clipping would add to the norm of this step's gradients, as a share of it."""
        norms = [np.linalg.norm(wide(x)) for x in self.grads[step - 1].values() if x is not None]
        return Clipping.GUARD / (math.hypot(*norms) or math.inf)

    def _on_the_guard(self, step: int, error: float) -> str:
        share = self._share_of_guard(step)
        factor = self._factor(step)
        if factor is not None and math.isclose(factor - 1, share, rel_tol=Explaining.SAME_FACTOR):
            return f"Every update is torch's times 1 + 1e-6 / norm, with the gradients' norm. {_GUARD}"
        largest_share = max(map(self._share_of_guard, range(1, step + 1)))
        if factor is None and self.may_clip and error <= 2 * largest_share:
            return f"That is small enough to come from the clipping, if `before_step` clips: {_GUARD}"
        return ""

    def _on_the_rate(self, step: int) -> str:
        keys = [step_key(Kind.UPDATE, name, step) for name in self.names]
        if not any(self.in_torch[key].value.any() for key in keys):
            return "torch has not moved in this step, as with a learning rate of 0. Compare the schedules."
        if (factor := self._factor(step)) is None:
            return ""
        text = f"Every update is torch's times {factor:.7g}, which that factor on the learning rate gives."
        later = [self._factor(step + ahead) for ahead in range(1, _LATER_STEPS + 1)]
        known = [x for x in later if x is not None]
        is_constant = all(math.isclose(x - 1, factor - 1, rel_tol=Explaining.UNEXPLAINED) for x in known)
        if step > 1:
            return f"{text} The earlier steps agree, so compare the schedules from here on."
        if len(known) == len(later) and not is_constant:
            return (
                f"{text} Compare the schedules: the next factors are {', '.join(f'{x:.4g}' for x in known)}."
            )
        return text

    def diagnosis(self, finding: Finding, is_first: bool) -> _blame.Diagnosis:
        assert finding.step is not None
        if finding.question == "form":
            return _blame.Diagnosis(finding, finding.detail)
        if self.grads[finding.step - 1][finding.name] is None:
            return _blame.Diagnosis(with_hint(finding, _SKIPPED), _SKIPPED)
        if is_first and finding.question != "precision":
            hint = self._on_the_guard(finding.step, finding.error) or self._on_the_rate(finding.step)
            return _blame.Diagnosis(with_hint(finding, hint))
        return _blame.Diagnosis(finding)


def _full_steps(results: Mapping[Key, Measured]) -> dict[str, float]:
    """Return each parameter's largest update in the whole run."""
    sizes: dict[str, float] = collections.defaultdict(float)
    for key, result in results.items():
        sizes[key.name] = max(sizes[key.name], largest(result.value))
    return sizes


def report_on_steps(
    recording: Recording,
    source: str,
    results: Iterable[tuple[Key, Measured]],
    tolerance: float | None,
    may_clip: bool = False,
) -> Report:
    """Judge the updates that `source` has made of a recording's gradients."""
    updates = _Updates(recording, dict(results), may_clip)
    title = f"optimizer in {source} against {recording.source}, over {len(updates.grads)} steps"
    ledger = Ledger(title, tolerance)
    report = ledger.report
    report.unchecked += recording.unchecked
    ledger.require_a_step()
    report.findings += [absent(key, source) for key in updates.in_jax if key not in updates.in_torch]
    full_steps = _full_steps(updates.in_torch)
    by_step: dict[int | None, dict[Key, Finding]] = collections.defaultdict(dict)
    for key, reference in updates.in_torch.items():
        if (port := updates.in_jax.get(key)) is None:
            report.findings.append(absent(key, recording.source))
            continue
        finding = ledger.compare(key, reference, port, Key(key.name, "every comparison"))
        if finding.status in ("fault", "noise") and is_negligible(reference, port, full_steps[key.name]):
            finding = finding_on(key, "ok", finding.question)
        by_step[key.step][key] = finding

    has_diverged = bool(report.findings)
    for findings in by_step.values():
        if has_diverged:
            report.findings += _blame.after_divergence(findings.values())
        else:
            report.findings += _blamed(findings, updates)
            has_diverged = _blame.has_diverged(findings.values())
    return ledger.close()


def _blamed(findings: Mapping[Key, Finding], updates: _Updates) -> list[Finding]:
    return _blame.in_step(findings, [], lambda key, is_first: updates.diagnosis(findings[key], is_first))
