"""From the results of a loop's steps to its report."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity import _blame
from jaxgrad.parity._draws.findings import UsedKeys, judge_draws
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.unseen import UnseenBranches
from jaxgrad.parity._io.fields import Float64Facts, Seen, WatchedLoop, WatchedStep
from jaxgrad.parity._judge.finding import Finding, Location, finding_on, with_hint
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import epsilon, folded_change, is_float, largest, wide
from jaxgrad.parity._judge.report import Report, listed
from jaxgrad.parity._judge.rules import hidden_share, is_negligible
from jaxgrad.parity._judge.tolerances import FLOOR, RESOLUTION
from jaxgrad.parity._judge.wording import without_tf32
from jaxgrad.parity._loop.bias_correction import without_its_rounding
from jaxgrad.parity._loop.diagnosis import Diagnoser
from jaxgrad.parity._loop.dtypes import other_dtypes
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.gradient_factors import other_clipping
from jaxgrad.parity._loop.hidden_factors import Assumptions
from jaxgrad.parity._loop.idle_limits import IdleLimits
from jaxgrad.parity._loop.norm_guard import Leeways
from jaxgrad.parity._loop.radam import unseen_adaptive_steps, wrong_radam_settings
from jaxgrad.parity._loop.rates import Rates
from jaxgrad.parity._loop.real_run import RealRun
from jaxgrad.parity._loop.run import optimizers_of, rate_of
from jaxgrad.parity._loop.scalars import distinct_norms
from jaxgrad.parity._loop.whole_step import StepScalars, wrong_settings
from jaxgrad.parity._pipeline import Ledger

_STEPS_LATER = "The port has moved it, and torch first steps it after the watched steps. Watch more steps."


@dataclasses.dataclass
class RunReport:
    """Collects the findings, step by step.

    Attributes:
        torch_traces: As `Observer.traces`.
        is_data_given: The port gets the model's own inputs, with all that the loop has drawn into them.
        used_keys: The random keys of the steps so far. None where the step has no way to get a new one.
        hidden: The largest fault that a step without float64 runs could hide, as a share of that step.
    """

    loop: WatchedLoop
    torch_traces: Mapping[int | tuple[int, int], dict[str, Any]]
    pairing: Pairing
    ledger: Ledger
    is_data_given: bool
    used_keys: UsedKeys | None
    hidden: float = 0.0

    def __post_init__(self) -> None:
        self._assumptions = Assumptions(self.ledger, self.loop.phases)
        self._rates = Rates()
        self._unseen = UnseenBranches(self.is_data_given)
        self._leeways = Leeways(self.loop.phases)
        self._limits = IdleLimits(self.loop.idle_clips)
        self._lacks_clipping: list[bool] = []

    @property
    def report(self) -> Report:
        return self.ledger.report

    # One step

    def add_step(self, step: MeasuredStep, fixed_keys: list[RandomCall] | None) -> None:
        """`fixed_keys` are those of the `RealRun`."""
        if fixed_keys is None:
            self.report.unchecked.append("whether the port's key changes from step to step: watch 2 steps")
        tensors = self._tensors(step)
        scalars = self._scalars(step)
        if not step.jax.torch.whole.skipped:
            self._assumptions.of_optimizers(step.jax.torch, step.torch_results, tensors)
        of_whole_step = self._loss_and_norms(step, scalars)
        if _blame.has_diverged(self.report.findings):
            self.report.findings += _blame.after_divergence([*tensors.values(), *of_whole_step])
        else:
            findings = self._blamed(step, tensors, of_whole_step, scalars, fixed_keys or [])
            self.report.findings += _with_advice_on_micro_batches(findings, scalars)
        self._rates.add_step(step)
        self._unseen.add_step(step.jax.replay)

    def _blamed(
        self,
        step: MeasuredStep,
        tensors: dict[Key, Finding],
        scalars: list[Finding],
        in_step: StepScalars,
        fixed_keys: list[RandomCall],
    ) -> list[Finding]:
        torch_step = step.jax.torch
        program = step.jax.program
        results = [*tensors.values(), *scalars]
        conditions, results = judge_draws(
            step.jax.replay,
            program.random_calls,
            results,
            self.ledger,
            step=torch_step.number,
            earlier=self.used_keys,
            is_data_given=self.is_data_given,
            fixed=fixed_keys,
        )
        if program.stopped_at is not None:
            conditions = [_with_end_of_trace(finding, program.stopped_at) for finding in conditions]
            self.report.notes.append(f"tracing has stopped at {program.stopped_at}")
        if program.jaxpr is not None:
            conditions += wrong_settings(torch_step.whole, program.jaxpr, step.jax_results, torch_step.number)
            conditions += wrong_radam_settings(
                torch_step.whole, program.jaxpr, step.jax.injected, step.jax_results, torch_step.number
            )
        if not any(x.status == "fault" and x.question == "formula" for x in results):
            conditions += other_dtypes(step.jax.lost_updates, torch_step.number)
        self._lacks_clipping.append(step.jax.lacks_clipping)
        conditions += self._limits.wrong_in_step(step.jax.clips, torch_step.number)
        if conditions:
            return _blame.after_unequal_conditions(conditions, results)

        # `judge_draws` may have added a hint to one of them.
        scalars = results[len(tensors) :]
        tensors = dict(zip(tensors, results, strict=False))
        diagnoser = Diagnoser(step, tensors, self.pairing, self.torch_traces)
        has_wrong_norm = any(x.kind is Kind.GRADIENT_NORM and x.status == "fault" for x in scalars)
        if has_wrong_norm and (seen := _norm_ahead_of_all_faults(step, tensors, in_step)) is not None:
            locate = functools.partial(diagnoser.with_line, factor=in_step.factor_on_norm(seen))
            return _blame.with_loss_and_norms([], scalars, locate) + _blame.after_divergence(tensors.values())
        findings = _blame.in_step(tensors, optimizers_of(torch_step.whole), diagnoser.diagnose)
        self._rates.follow(diagnoser.with_other_rate, findings)
        return _blame.with_loss_and_norms(findings, scalars, diagnoser.with_line)

    def _tensors(self, step: MeasuredStep) -> dict[Key, Finding]:
        watched = step.jax.torch.whole
        findings = {}
        for key in step.torch_results:
            if key in step.jax_results:
                finding = self._compared(step, key)
                if finding.status == "ok" or key not in step.jax.reader.unsure:
                    findings[key] = finding
        # A parameter with one element fits any explanation, so the others are diagnosed first.
        singles = {name for name in watched.groups if watched.before[name].size == 1}
        return dict(sorted(findings.items(), key=lambda item: item[0].name in singles))

    def _compared(self, step: MeasuredStep, key: Key) -> Finding:
        watched = step.jax.torch.whole
        reference = step.torch_results[key]
        port = step.jax_results[key]
        # A skipped step shows nothing of the formulas, and a state matters only through its updates.
        is_evidence = not watched.skipped and key.kind in (Kind.UPDATE, Kind.STATISTIC)
        subject = key.at_any_step() if is_evidence else None
        finding = self.ledger.compare(key, reference, port, subject)
        if finding.status in ("fault", "noise") and finding.question in ("formula", "value"):
            leeway = self._leeways.of(key, reference, step.jax.torch)
            if leeway is not None and leeway.shape == reference.value.shape:
                reference = dataclasses.replace(reference, leeway=leeway)
                finding = self.ledger.compare(key, reference, port, subject)
        if key.kind is not Kind.UPDATE:
            return finding
        if finding.question == "precision" and finding.status == "fault":
            port = without_its_rounding(port, watched, key.name)
            finding = self.ledger.compare(key, reference, port, subject)
        if finding.question == "value" and finding.status != "fault":
            finding = self._with_resolution(watched, finding, reference, port)
        if finding.status in ("fault", "noise") and self._is_negligible(step, key):
            return finding_on(key, "ok", finding.question)
        if finding.status == "fault" and key.name in self.loop.unwatched:
            # An optimizer that the loop makes late may belong to this step, unknown to `watch`.
            return finding_on(key, "noise", detail=_STEPS_LATER)
        return finding

    def _is_negligible(self, step: MeasuredStep, key: Key) -> bool:
        """Return whether both updates are nothing beside a later one, as when a warm-up starts from 0."""
        watched = step.jax.torch.whole
        name = key.name
        if name not in watched.grads:
            return False
        fastest = max((x for x in self.loop.phases if name in x.grads), key=lambda x: rate_of(x, name))
        if rate_of(watched, name) >= FLOOR * rate_of(fastest, name):
            return False
        full_step = largest(folded_change(fastest.before[name], fastest.after[name]))
        return is_negligible(step.torch_results[key], step.jax_results[key], full_step)

    def _with_resolution(
        self, step: WatchedStep, finding: Finding, reference: Measured, port: Measured
    ) -> Finding:
        """Without float64 runs, two steps also agree if both are lost in the rounding of their weights."""
        if self.ledger.tolerance is not None or not _should_move(step, finding.name):
            return finding
        share = hidden_share(reference, port)
        if share <= RESOLUTION:
            self.hidden = max(self.hidden, share)
            return finding
        detail = (
            f"There is no float64 to compare, since {reference.fallback_reason or port.fallback_reason}. "
            f"Rounding could hide a fault of {min(share, 1):.0%} of this step."
        )
        if reference.has_tf32:
            detail += f" {without_tf32(reference)}"
        return dataclasses.replace(finding, status="noise", detail=detail)

    def _has_float64(self, step: MeasuredStep) -> bool:
        facts = self.loop.float64
        if not isinstance(facts, Float64Facts) or facts.fallback_reason or self.ledger.tolerance is not None:
            return False
        return all(x.exact is not None and not x.fallback_reason for x in step.jax_results.values())

    def _scalars(self, step: MeasuredStep) -> StepScalars:
        program = step.jax.program
        dtypes = [program.coarsest, *(x.fewest_digits for x in step.torch_results.values())]
        in_batch = [float(np.abs(wide(on_host(x)))) for x in step.jax.batch if not x.ndim and not is_key(x)]
        return StepScalars(
            step.jax.torch.phases,
            step.jax_results,
            step.jax.torch.number,
            self._has_float64(step),
            max(dtypes, key=epsilon),
            given_numbers=[*program.scalars.kept, *in_batch],
        )

    def _loss_and_norms(self, step: MeasuredStep, scalars: StepScalars) -> list[Finding]:
        """Compare the norms before clipping, and the loss unless the step has reported that itself."""
        torch_step = step.jax.torch
        if torch_step.whole.skipped:
            return []
        findings = []
        for phase in torch_step.phases:
            if phase.gradients is None:
                if (loss := scalars.loss(phase)) is None:
                    self.report.unchecked.append("the loss, which one side does not have as a single number")
                else:
                    findings.append(loss)
            findings += self._assumptions.of_clipping(phase, scalars, step.jax.program.jaxpr)
        return findings

    # The whole run

    def finished(self, run: RealRun, has_average: bool) -> Report:
        """Return the report, with all that the steps have not covered."""
        report = self.report
        steps = [step.whole for step in run.torch_steps]
        self.ledger.require_a_step()
        if not all(step.skipped for step in steps):
            self._require_all_optimizers(run)
        if self.hidden:
            report.notes.append(
                f"without float64, a fault of {self.hidden:.2%} of a step could hide where the steps agree"
            )
        unmapped = self._unmapped(steps)
        # If the user has left some weights out, torch may clip only those.
        if self._lacks_clipping and all(self._lacks_clipping) and not unmapped:
            self._limits.require_clipping(self.ledger)
        report.unchecked[:] = self._limits.unchecked(report.unchecked)
        report.unchecked += self._unseen.unchecked()
        report.unchecked += unseen_adaptive_steps(steps)
        self._assumptions.close()
        report.findings = self._rates.with_advice(report.findings)
        kinds = {finding.kind for finding in report.findings}
        if any(step.loss_scale is not None for step in steps) and Kind.LOSS_SCALE not in kinds:
            report.unchecked.append("the loss scale, since the port has no `optim.grad_scaler`")
        if has_average and Kind.AVERAGE not in kinds:
            report.unchecked.append("the average of the weights in the JAX optimizer's state")
        report.unchecked += self._steps_not_taken(run)
        report.unchecked += unmapped
        return self.ledger.close()

    def _require_all_optimizers(self, run: RealRun) -> None:
        for name in run.unstepped:
            self.ledger.require(
                Key(name, "its steps"),
                "It has not stepped in any watched step. Watch more steps, or leave it out.",
            )
        covered = optimizers_of(*self.loop.phases[: run.phase_count])
        for optimizer in optimizers_of(*self.loop.phases):
            if optimizer not in covered:
                self.ledger.require(
                    Key(f"torch's optimizer of {listed(sorted(optimizer))}", "its steps"),
                    "It first steps after what your steps have matched. Give more batches, or step it in "
                    "train_step.",
                )
        if self.loop.unwatched:
            self.ledger.require(
                Key(f"torch's optimizer of {listed(self.loop.unwatched)}", "its steps"),
                "It first steps after the watched steps. Watch more steps, or end the block before then.",
            )

    def _steps_not_taken(self, run: RealRun) -> list[str]:
        lines = []
        if run.phase_count < len(self.loop.phases):
            lines.append(f"the loop after step {len(run.torch_steps)}, the last whole one with a batch")
        compared = {finding.step for finding in self.report.findings}
        for step in run.torch_steps:
            if step.whole.skipped and step.number not in compared:
                lines.append(f"step {step.number}, which torch skipped")
        return lines

    def _unmapped(self, steps: list[WatchedStep]) -> list[str]:
        lines = [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        known = set(self.pairing.ignored).union(*(link.names for link in self.pairing.links))
        changed = []
        for name, first in steps[0].before.items():
            if name in known or not is_float(first):
                continue
            if not np.array_equal(first, steps[-1].after.get(name, ())):
                changed.append(name)
        if changed:
            lines.append(f"{listed(changed)}, which the loop changes and the mapping does not pair")
        return lines


def _should_move(step: WatchedStep, parameter: str) -> bool:
    """Return whether it has a gradient and a learning rate that are not zero."""
    if not np.any(step.grads.get(parameter, 0)):
        return False
    return rate_of(step, parameter) > 0


def _with_end_of_trace(finding: Finding, stopped_at: Location) -> Finding:
    """A port that cannot be traced gets no draws, and the advice is to make it traceable."""
    if finding.kind is not Kind.RANDOMNESS or finding.jax_at is not None:
        return finding
    detail = f"{finding.detail} Tracing has stopped at this line of JAX's, which needs a concrete value."
    return dataclasses.replace(finding, detail=detail, jax_at=stopped_at)


def _norm_ahead_of_all_faults(
    step: MeasuredStep, tensors: Mapping[Key, Finding], scalars: StepScalars
) -> Seen | None:
    """Return the norm of torch's that the port has wrong, if all wrong tensors are computed after that."""
    wrong = [key for key, finding in tensors.items() if finding.status == "fault"]
    is_wrong_earlier = any(key.kind in (Kind.LOSS, Kind.GRADIENT, Kind.STATISTIC) for key in wrong)
    # The tensors say more about a port that does not clip at all, or that clips other groups.
    if is_wrong_earlier or not distinct_norms(step.jax_results):
        return None
    for phase in step.jax.torch.phases:
        for seen in phase.clipped_from:
            if scalars.norm(seen).status == "fault":
                return None if other_clipping(step, phase) else seen
        if any(key.name in phase.grads for key in wrong):
            break
    return None


def _with_advice_on_micro_batches(findings: list[Finding], scalars: StepScalars) -> list[Finding]:
    """It goes to the first fault, if the losses agree, a norm does not, and no line is to blame."""
    wrong = {finding.kind for finding in findings if finding.status in ("fault", "consequence")}
    faults = [index for index, finding in enumerate(findings) if finding.status == "fault"]
    if Kind.GRADIENT_NORM not in wrong or Kind.LOSS in wrong or not faults or findings[faults[0]].lines:
        return findings
    advised = list(findings)
    advised[faults[0]] = with_hint(findings[faults[0]], scalars.on_clipped_micro_batches(scalars.phases[0]))
    return advised
