"""From the results of a loop's steps to findings, with the first cause first."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import draws_from, one_sided
from jaxgrad.parity._draws.findings import UsedKeys, judge_draws
from jaxgrad.parity._io.fields import AVERAGE, SCALER, WatchedStep
from jaxgrad.parity._judge.finding import Finding, as_consequence, compared_arrays, with_hint, without_tf32
from jaxgrad.parity._judge.measured import Key, Measured, Results
from jaxgrad.parity._judge.numbers import epsilon, is_float
from jaxgrad.parity._judge.report import Report, listed
from jaxgrad.parity._judge.rules import hidden_share
from jaxgrad.parity._judge.tolerances import RESOLUTION
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.causes import with_line
from jaxgrad.parity._loop.jax_side import Step, TraceOfPort
from jaxgrad.parity._loop.run import Cut, Run, optimizers_of
from jaxgrad.parity._loop.whole_step import StepNumbers, wrong_settings
from jaxgrad.parity._model.settings import with_advice
from jaxgrad.parity._pipeline import Ledger


@dataclasses.dataclass
class RunReport:
    """Collects the findings, step by step."""

    run: Cut
    watched: Run
    pairing: Pairing
    ledger: Ledger
    is_data_given: bool
    used_keys: UsedKeys | None
    """None where the step has no way to get a new key."""
    unread: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each key of torch's state, the parameters for which the port's could not be read."""
    hidden: float = 0.0
    """The largest fault that a step without float64 runs could hide, as a share of that step."""

    @property
    def report(self) -> Report:
        return self.ledger.report

    def _with_cause(
        self,
        key: Key,
        findings: dict[Key, Finding],
        theirs: Results,
        ours: Results,
        trace: TraceOfPort | None,
    ) -> Finding:
        """Add the cause to a finding and, given `trace`, its line too."""
        finding = findings[key]
        if finding.what == "statistic":
            return with_advice(finding, self.pairing, finding.name)
        if finding.status != "fault" or finding.question not in ("formula", "value"):
            return finding
        if key.what == AVERAGE or key.name == SCALER:  # No line of the model computes these.
            return finding
        step = self.run.steps[(key.step or 0) - 1]
        expected, actual = compared_arrays(finding.question, theirs[key], ours[key])
        factor = None
        # Of several updates, only the last one's gradient is known.
        if sum(key.name in names for names in step["optimizers"]) == 1:
            factor = causes.gradient_factor(step, key.name, key.what, expected, actual - expected)
        if factor is not None and key.what != "update":
            finding = with_hint(finding, f"This gradient is torch's times {factor:.5g}.")
        moments = [findings.get(key._replace(what=moment)) for moment in causes.FIRST_MOMENTS]
        gradients_agree = any(moment and moment.status == "ok" for moment in moments)
        gradients_agree |= (
            any(x.status == "ok" and x.what == "gradient" for x in findings.values()) and key.what == "update"
        )
        if trace is not None and not gradients_agree:
            finding = self._with_line(finding, trace, factor)
        if finding.jax_at or finding.torch_at:
            return finding
        if key.what != "update":
            return finding if factor is None else with_hint(finding, causes.of_gradients(step, factor))
        rate = ours.get(key._replace(what="lr"))
        return with_hint(
            finding,
            causes.of_update(
                step, key.name, expected, actual - expected, None if rate is None else float(rate.value)
            ),
        )

    def _with_resolution(
        self, step: WatchedStep, finding: Finding, theirs: Measured, ours: Measured
    ) -> Finding:
        """Without float64 runs, two steps also agree if both are lost in the rounding of their weights."""
        is_moved = (
            np.any(step["grads"].get(finding.name, 0))
            and float(step["groups"][finding.name].get("lr") or 0) > 0
        )
        if not is_moved or self.ledger.tolerance is not None:
            return finding
        share = hidden_share(theirs, ours)
        if share <= RESOLUTION:
            self.hidden = max(self.hidden, share)
            return finding
        detail = (
            f"There is no float64 to compare, since {theirs.fallback_reason or ours.fallback_reason}. "
            f"Rounding could hide a fault of {min(share, 1):.0%} of this step."
        )
        if theirs.has_tf32:
            detail += f" {without_tf32(theirs)}"
        return dataclasses.replace(finding, status="noise", detail=detail)

    def _with_line(self, finding: Finding, trace: TraceOfPort, factor: float | None) -> Finding:
        """Look through the phases in which this tensor is stepped, in order."""
        assert finding.step is not None
        for index in self.run.ranges[finding.step - 1]:
            optimizers = self.run.phases[index]["optimizers"]
            is_own = finding.name not in self.pairing.parameters or any(finding.name in x for x in optimizers)
            if index + 1 not in self.watched.traces or not is_own:
                continue
            try:
                theirs = Trace.from_stored(self.watched.traces[index + 1])
                if located := with_line(finding, theirs, *trace(theirs), factor):
                    return located
            except Exception as error:  # The verdict stands without it.
                return explain.unknown(finding, error)
        return finding

    def _compared(self, step: WatchedStep, theirs: Results, ours: Results) -> dict[Key, Finding]:
        findings = {}
        for key, reference in theirs.items():
            if key not in ours:
                self.unread.setdefault(key.what, []).append(key.name)
                continue
            # A skipped step shows nothing of the formulas, and a state matters only through its updates.
            is_evidence = not step["skipped"] and key.what in ("update", "statistic")
            subject = key._replace(step=None) if is_evidence else None
            finding = self.ledger.compare(key, reference, ours[key], subject)
            if finding.what == "update" and finding.question == "value" and finding.status != "fault":
                finding = self._with_resolution(step, finding, reference, ours[key])
            findings[key] = finding
        return findings

    def _hidden_by_the_step(self, step: Step, theirs: Results, ours: Results) -> list[Finding]:
        """Compare the loss and the norm before clipping, unless the step reports its gradients itself."""
        watched = self.run.steps[step.number - 1]
        if watched["skipped"] or "gradients" in watched:
            return []
        float64 = self.run.float64
        is_exact = not isinstance(float64, str) and not float64["rough"] and self.ledger.tolerance is None
        is_exact &= all(x.exact is not None and not x.fallback_reason for x in ours.values())
        dtypes = [step.program.coarsest, *(x.fewest_digits for x in theirs.values())]
        # Without momentum or with it, SGD's own step shows a factor.
        is_factor_visible = self.unread.keys() <= {"step", "momentum_buffer", AVERAGE, "scale"}
        phases = [self.run.phases[index] for index in self.run.ranges[step.number - 1]]
        numbers = StepNumbers(
            phases, ours, step.number, is_exact, max(dtypes, key=epsilon), is_factor_visible
        )
        findings = []
        for phase in phases:
            if (loss := numbers.loss(phase)) is None:
                self.report.unchecked.append("the loss, which one side does not have as a single number")
            else:
                findings.append(loss)
            if step.program.jaxpr is not None:
                findings += numbers.norms(phase)
        return findings

    def add_step(self, step: Step, theirs: Results, ours: Results, trace: TraceOfPort) -> None:
        report = self.report
        watched = self.run.steps[step.number - 1]
        findings = self._compared(watched, theirs, ours)
        hidden = self._hidden_by_the_step(step, theirs, ours)
        # After a step that is wrong, or that drew other numbers, the optimizers' states no longer agree.
        if report.failures or any(finding.what == "randomness" for finding in report.findings):
            report.findings += map(as_consequence, [*findings.values(), *hidden])
            return
        wrong, others = judge_draws(
            step.replay,
            step.program.sites,
            [*findings.values(), *hidden],
            report,
            step=step.number,
            earlier=self.used_keys,
            is_data_given=self.is_data_given,
        )
        if step.program.jaxpr is not None:
            wrong += wrong_settings(watched, step.program.jaxpr, ours, step.number)
        if wrong:
            report.findings += [*wrong, *map(as_consequence, others)]
            return
        findings = dict(zip(findings, others, strict=False))
        hidden = others[len(findings) :]
        # An optimizer that goes wrong changes what the later ones are given, and so does a wrong gradient.
        order = optimizers_of(watched)

        def stage(key: Key) -> int:
            if key.what in ("value", "gradient"):
                return -1
            return next(
                (i for i, names in enumerate(order) if key.name in names), len(order) * (len(order) > 1)
            )

        keys = sorted(findings, key=stage)
        first = next((key for key in keys if findings[key].status == "fault"), None)
        blamed: list[Finding] = []
        causes_said = set()
        for key in keys:
            finding = findings[key]
            is_explained = bool(blamed and (blamed[0].lines or stage(key) > stage(first or key)))
            if is_explained or any(x.name == finding.name for x in blamed):
                report.findings.append(as_consequence(finding))
                continue
            explained = self._with_cause(key, findings, theirs, ours, trace if key == first else None)
            # One wrong rate or factor shows in every tensor.
            cause = explained.detail.removeprefix(finding.detail)
            if explained.status == "fault" and cause in causes_said:
                explained = as_consequence(explained)
            elif explained.status == "fault":
                blamed.append(explained)
                causes_said |= {cause} - {""}
            report.findings.append(explained)
        for finding in hidden:
            if report.failures:
                finding = as_consequence(finding)
            elif finding.status == "fault":
                finding = self._with_line(finding, trace, None)
            report.findings.append(finding)

    def _require_all_optimizers(self, unstepped: list[str]) -> None:
        self.ledger.require_a_step()
        if all(step["skipped"] for step in self.run.steps):
            return
        for name in unstepped:
            self.ledger.require(
                Key(name, "its steps"),
                "It has not stepped in any watched step. Watch more steps, or leave it out.",
            )
        for optimizer in self.run.left_out():
            self.ledger.require(
                Key(f"torch's optimizer of {listed(sorted(optimizer))}", "its steps"),
                "It first steps after what your steps have matched. Give more batches, or step it in "
                "train_step.",
            )
        if names := self.watched.given["unwatched"]:
            self.ledger.require(
                Key(f"torch's optimizer of {listed(names)}", "its steps"),
                "It first steps after the watched steps. Watch more steps, or end the block before then.",
            )

    def finished(self, has_average: bool, unstepped: list[str]) -> Report:
        report = self.report
        self._require_all_optimizers(unstepped)
        draws = draws_from(draw for step in self.run.steps for draw in step["draws"] if draw["is_branch"])
        report.unchecked += [f"the other side of the random branch at {at}" for at in one_sided(draws)]
        if self.hidden:
            report.notes.append(
                f"without float64, a fault of {self.hidden:.2%} of a step could hide where the steps agree"
            )
        for key, names in self.unread.items():
            if key != "step":  # Other optimizers keep one count for all, which the steps themselves show.
                report.unchecked.append(
                    f"the optimizer's state {key} of {listed(names)}, which cannot be read in JAX"
                )
        if self.unread.keys() & causes.FIRST_MOMENTS:
            report.unchecked.append(
                "a factor on the gradients, if the optimizer's step hides it as Adam's does"
            )
        if has_average and not any(finding.what == AVERAGE for finding in report.findings):
            report.unchecked.append("the average of the weights in the JAX optimizer's state")
        if self.run.position < len(self.run.phases):
            report.unchecked.append(
                f"the loop after step {len(self.run.steps)}, the last whole one with a batch"
            )
        for number, step in enumerate(self.run.steps, 1):
            if step["skipped"] and not any(finding.step == number for finding in report.findings):
                report.unchecked.append(f"step {number}, which torch skipped")
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        if unmapped := self._unmapped_changes():
            report.unchecked.append(
                f"{listed(unmapped)}, which the loop changes and the mapping does not pair"
            )
        return self.ledger.close()

    def _unmapped_changes(self) -> list[str]:
        known = {name for link in self.pairing.links for name in link.names} | set(self.pairing.ignored)
        first = self.run.steps[0]["before"]
        last = self.run.steps[-1]["after"]
        others = [name for name in first if name not in known and is_float(first[name])]
        return [name for name in others if not np.array_equal(first[name], last.get(name, ()))]
