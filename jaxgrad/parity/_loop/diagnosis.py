"""What is behind one wrong result of a training step: its line, or else what the difference looks like."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._blame import Diagnosis
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.finding import Finding, with_advice, with_hint
from jaxgrad.parity._judge.keys import Key, Kind, state_key, step_key
from jaxgrad.parity._judge.numbers import folded, largest, wide
from jaxgrad.parity._judge.tolerances import Explaining
from jaxgrad.parity._judge.wording import compared_arrays
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.gradient_factors import OtherClipping, decay_in_gradient, factor_in, other_clipping
from jaxgrad.parity._loop.lines import Symptom, line_in_phase
from jaxgrad.parity._loop.norm_guard import MissingGuard, missing_guard
from jaxgrad.parity._loop.scalars import ScalarRole, jax_estimates
from jaxgrad.parity._model.settings import tested_advice_on


def _caused_by(cause: causes.Cause | OtherClipping | MissingGuard, finding: Finding) -> Diagnosis:
    return Diagnosis(with_advice(with_hint(finding, str(cause)), cause.advice), cause)


@dataclasses.dataclass(frozen=True)
class Diagnoser:
    """For one step.

    Attributes:
        findings: The comparison of each of its results.
        torch_traces: As `Observer.traces`.
        with_other_rate: The updates that a learning rate has explained so far.
    """

    step: MeasuredStep
    findings: Mapping[Key, Finding]
    pairing: Pairing
    torch_traces: Mapping[int | tuple[int, int], dict[str, Any]]
    with_other_rate: list[Key] = dataclasses.field(default_factory=list)
    _causes: list[causes.Cause] = dataclasses.field(default_factory=list)
    _clippings: dict[int, OtherClipping | None] = dataclasses.field(default_factory=dict)

    def diagnose(self, key: Key, is_first: bool) -> Diagnosis:
        """Explain a fault. The line is looked for only if it is the first of the step."""
        finding = self.findings[key]
        if key.kind is Kind.STATISTIC:
            advice = self._advice_on_statistic(key)
            return Diagnosis(with_hint(finding, advice), advice or key.kind)
        # No line of the model computes an average or a loss scale.
        if finding.question not in ("formula", "value") or key.kind in (Kind.AVERAGE, Kind.LOSS_SCALE):
            return Diagnosis(finding)
        return self._of_difference(key, is_first)

    def _advice_on_statistic(self, key: Key) -> str:
        """The results are changes, to which the value before the step is added back."""
        question = self.findings[key].question
        if question == "form":
            return ""
        changes = compared_arrays(question, self.step.torch_results[key], self.step.jax_results[key])
        before = wide(folded(self.step.jax.torch.exact_before[key.name]))
        return tested_advice_on(self.pairing, key.name, before, before + changes[0], before + changes[1])

    def _of_difference(self, key: Key, is_first: bool) -> Diagnosis:
        finding = self.findings[key]
        torch_result = self.step.torch_results[key]
        expected, actual = compared_arrays(finding.question, torch_result, self.step.jax_results[key])
        gap = actual - expected
        # Each of these accounts for the whole difference, so no line is to blame.
        setting = self._skipping(key, gap) or self._clipping(key) or self._beta(key, expected, gap)
        if (reason := setting or missing_guard(self.step, key)) is not None:
            return _caused_by(reason, finding)
        factor = self._gradient_factor(key)
        if factor is not None and key.kind is not Kind.UPDATE and self._could_show_a_factor(key.name):
            factor = 0.0 if abs(factor) < Explaining.NO_GRADIENT else factor
            finding = with_hint(finding, f"This gradient is torch's times {factor:.5g}.")
        if is_first and not self._do_gradients_agree(key):
            finding = self.with_line(finding, factor)
        if finding.lines or (cause := self._cause(key, expected, gap, factor)) is None:
            return Diagnosis(finding)
        if isinstance(cause, causes.OtherRate):
            self.with_other_rate.append(key)
        self._causes.append(cause)
        first_alike = next((x for x in self._causes if causes.are_alike(x, cause)), cause)
        return _caused_by(cause, finding)._replace(cause=first_alike)

    def _agrees(self, name: str, slot: str) -> bool:
        """Return whether this slot of the parameter's state is the same on both sides."""
        if (finding := self.findings.get(state_key(name, slot, self.step.jax.torch.number))) is not None:
            return finding.status == "ok"
        factor = factor_in(self.step, name, slot)  # `check_training` does not judge every state.
        return factor is not None and math.isclose(factor, 1, rel_tol=Explaining.SAME_GRADIENT)

    def _differs(self, name: str, slot: str) -> bool:
        finding = self.findings.get(state_key(name, slot, self.step.jax.torch.number))
        return finding is not None and finding.status == "fault"

    def _skipping(self, key: Key, gap: np.ndarray) -> causes.Skipped | None:
        torch_step = self.step.jax.torch
        update = self.step.jax_results.get(step_key(Kind.UPDATE, key.name, torch_step.number))
        if update is None or key.kind is Kind.GRADIENT:
            return None
        is_skipped = key.name in torch_step.whole.groups and key.name not in torch_step.whole.grads
        if is_skipped and torch_step.whole.gradients is not None:  # The zeros themselves have been compared.
            return causes.Skipped(is_by_torch=True)
        return causes.of_skipping(torch_step.whole, key.name, update.value, gap)

    def _clipping(self, key: Key) -> OtherClipping | None:
        if key.kind is Kind.GRADIENT:
            return None
        for index, phase in enumerate(self.step.jax.torch.phases):
            if key.name in phase.grads:
                if index not in self._clippings:
                    self._clippings[index] = other_clipping(self.step, phase)
                return self._clippings[index]
        return None

    def _beta(self, key: Key, expected: np.ndarray, gap: np.ndarray) -> causes.OtherBeta | None:
        watched = self.step.jax.torch.whole
        if key.slot not in causes.ADAMS_MOMENTS or key.name not in watched.grads:
            return None
        if not any(self._agrees(key.name, slot) for slot in causes.ADAMS_MOMENTS):
            return None
        return causes.of_moment(watched, key.name, key.slot, expected, gap)

    def _gradient_factor(self, key: Key) -> float | None:
        """Return JAX's gradient over torch's, if this result shows that it is a multiple."""
        if key.kind is Kind.UPDATE:
            return factor_in(self.step, key.name, None)
        return factor_in(self.step, key.name, key.slot) if key.slot in causes.FIRST_MOMENTS else None

    def _cause(
        self, key: Key, expected: np.ndarray, gap: np.ndarray, factor: float | None
    ) -> causes.Cause | None:
        torch_step = self.step.jax.torch
        for slot in causes.FIRST_MOMENTS:
            if self._differs(key.name, slot) and (decay := decay_in_gradient(self.step, key.name, slot)):
                return decay
        shows_factors = self._could_show_a_factor(key.name)
        if key.kind is Kind.UPDATE:
            # `check_training` judges few states, so there an update is the first to show such a factor.
            for slot in causes.FIRST_MOMENTS if shows_factors else ():
                in_moment = factor_in(self.step, key.name, slot)
                if in_moment is not None and not self._agrees(key.name, slot):
                    return causes.of_gradients(self._phase_of(key.name), in_moment)
            rate = self.step.jax_results.get(step_key(Kind.RATE, key.name, torch_step.number))
            slots = (*causes.FIRST_MOMENTS, "square_avg", "sum")
            known = causes.Known(
                rate=None if rate is None else float(rate.value),
                has_same_gradient=any(self._agrees(key.name, slot) for slot in slots),
                has_other_moment=any(self._differs(key.name, slot) for slot in slots),
                has_same_moments=all(self._agrees(key.name, slot) for slot in causes.ADAMS_MOMENTS),
            )
            return causes.of_update(torch_step.whole, key.name, expected, gap, known)
        if factor is not None and shows_factors:
            return causes.of_gradients(self._phase_of(key.name), factor)
        return None

    def _could_show_a_factor(self, name: str) -> bool:
        """Return whether a factor on this gradient means anything.

        One element fits any factor, so it counts only if nothing else is trained.
        """
        grads = self.step.jax.torch.whole.grads
        return name in grads and (grads[name].size > 1 or len(grads) == 1)

    def _phase_of(self, parameter: str) -> WatchedStep:
        """Return the last one that steps it. A later backward pass may leave other gradients in it."""
        return [phase for phase in self.step.jax.torch.phases if parameter in phase.grads][-1]

    def _do_gradients_agree(self, key: Key) -> bool:
        """If they do, the fault is the optimizer's, and no line of the model is worth looking for."""
        if key.kind in (Kind.LOSS, Kind.GRADIENT):
            return False
        if any(self._agrees(key.name, slot) for slot in causes.FIRST_MOMENTS):
            return True
        return any(x.kind is Kind.GRADIENT and x.status == "ok" for x in self.findings.values())

    def _has_factor(self, phase: WatchedStep, at_the_optimizer: float | None, factor: float) -> bool:
        """Return whether the port's gradients are torch's times `factor`, as far as anything shows."""
        norms = [float(wide(seen.real)) for seen in phase.clipped_from] or [math.hypot(*phase.norms.values())]
        roots = [x.value for x in jax_estimates(self.step.jax_results, ScalarRole.ROOT, is_exact=False)]
        if np.isclose(factor * norms[0], roots, Explaining.SAME_FACTOR, 0).any():
            return True
        if at_the_optimizer is None:
            return not phase.clipped_from
        # A port that does not clip has the gradients that torch had before it did.
        unclipped = at_the_optimizer * causes.shrinking_by_clipping(phase)
        return math.isclose(unclipped, factor, rel_tol=Explaining.SAME_FACTOR)

    def _is_cut_off(self, finding: Finding, factor: float | None) -> bool:
        key = step_key(Kind.UPDATE, finding.name, self.step.jax.torch.number)
        has_stayed = False
        if key in self.step.jax_results:  # Its weight decay may still move it a little.
            in_torch = largest(self.step.torch_results[key].value)
            has_stayed = largest(self.step.jax_results[key].value) <= Explaining.UNEXPLAINED * in_torch
        return has_stayed or (factor is not None and abs(factor) < Explaining.FAINT)

    def with_line(self, finding: Finding, factor: float | None = None) -> Finding:
        """Look through the phases in which this tensor is stepped, in order."""
        torch_step = self.step.jax.torch
        if self.step.jax.program.jaxpr is None:
            return explain.unknown(finding, explain.UNTRACEABLE)
        is_parameter = finding.name in self.pairing.parameters
        for index, phase in zip(torch_step.span, torch_step.phases, strict=True):
            positions = [i for i, names in enumerate(phase.optimizers) if finding.name in names]
            keys: list[int | tuple[int, int]] = [*((index + 1, i) for i in positions), index + 1]
            key = next((key for key in keys if key in self.torch_traces), None)
            if key is None or (is_parameter and not positions):
                continue
            earlier = torch_step.phases[: index - torch_step.span.start]
            symptom = Symptom(
                has_factor=functools.partial(self._has_factor, phase, factor),
                is_cut_off=self._is_cut_off(finding, factor),
                torch_norm=math.hypot(*(phase.norms.get(name, 0.0) for name in phase.grads)),
                is_stepped_before=any(finding.name in x.grads for x in earlier),
            )
            with searching() as attempt:
                attempt.note_limits_of(self.step.jax.program)
                torch_trace = Trace.from_stored(self.torch_traces[key])
                stored = filter(
                    None, (self.torch_traces.get(x + 1) for x in range(torch_step.span.start, index))
                )
                earlier_traces = list(map(Trace.from_stored, stored))
                jax_trace, arguments = self.step.trace(torch_trace)
                if located := line_in_phase(
                    finding, torch_trace, earlier_traces, jax_trace, arguments, symptom
                ):
                    return located
            if attempt.failure:
                return explain.unknown(finding, attempt.failure)
        return finding
