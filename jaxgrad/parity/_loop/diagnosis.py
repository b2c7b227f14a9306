"""What is behind one wrong result of a training step: its line, or else what the difference looks like."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._blame import Diagnosis
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._judge.finding import Finding, with_hint
from jaxgrad.parity._judge.keys import Key, Kind, state_key, step_key
from jaxgrad.parity._judge.wording import compared_arrays
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.lines import line_in_phase
from jaxgrad.parity._model.settings import advice_on


@dataclasses.dataclass(frozen=True)
class Diagnoser:
    """For one step.

    Attributes:
        findings: The comparison of each of its results.
        torch_traces: The stored trace of each phase of the loop, by its number from 1.
    """

    step: MeasuredStep
    findings: Mapping[Key, Finding]
    pairing: Pairing
    torch_traces: Mapping[int, dict[str, Any]]

    def diagnose(self, key: Key, is_first: bool) -> Diagnosis:
        """Explain a fault. The line is looked for only if it is the first of the step."""
        finding = self.findings[key]
        if key.kind is Kind.STATISTIC:
            advice = advice_on(self.pairing, key.name)
            return Diagnosis(with_hint(finding, advice), advice or None)
        # No line of the model computes an average or a loss scale.
        if finding.question not in ("formula", "value") or key.kind in (Kind.AVERAGE, Kind.LOSS_SCALE):
            return Diagnosis(finding)

        torch_result = self.step.torch_results[key]
        expected, actual = compared_arrays(finding.question, torch_result, self.step.jax_results[key])
        gap = actual - expected
        factor = causes.gradient_factor(self.step.jax.torch.whole, key, expected, gap)
        if factor is not None and key.kind is not Kind.UPDATE:
            finding = with_hint(finding, f"This gradient is torch's times {factor:.5g}.")
        searched = finding
        if is_first and not self._do_gradients_agree(key):
            searched = self.with_line(finding, factor)
        if searched.lines:
            return Diagnosis(searched)
        cause = self._cause(key, expected, gap, factor)
        if cause is None:
            return Diagnosis(searched)
        # What the search has added holds for this tensor alone, so no other has the same explanation.
        return Diagnosis(with_hint(searched, str(cause)), cause if searched is finding else None)

    def _cause(
        self, key: Key, expected: np.ndarray, gap: np.ndarray, factor: float | None
    ) -> causes.Cause | None:
        torch_step = self.step.jax.torch
        if key.kind is Kind.UPDATE:
            rate = self.step.jax_results.get(step_key(Kind.RATE, key.name, torch_step.number))
            jax_rate = None if rate is None else float(rate.value)
            return causes.of_update(torch_step.whole, key.name, expected, gap, jax_rate)
        if factor is not None:
            return causes.of_gradients(torch_step.whole, factor)
        return None

    def _do_gradients_agree(self, key: Key) -> bool:
        """If they do, the fault is the optimizer's, and no line of the model is worth looking for."""
        for slot in causes.FIRST_MOMENTS:
            moment = self.findings.get(state_key(key.name, slot, self.step.jax.torch.number))
            if moment is not None and moment.status == "ok":
                return True
        if key.kind is not Kind.UPDATE:
            return False
        return any(x.kind is Kind.GRADIENT and x.status == "ok" for x in self.findings.values())

    def with_line(self, finding: Finding, factor: float | None = None) -> Finding:
        """Look through the phases in which this tensor is stepped, in order."""
        torch_step = self.step.jax.torch
        is_parameter = finding.name in self.pairing.parameters
        for index, phase in zip(torch_step.span, torch_step.phases, strict=True):
            is_stepped = any(finding.name in names for names in phase.optimizers)
            if index + 1 not in self.torch_traces or (is_parameter and not is_stepped):
                continue
            with searching() as attempt:
                attempt.note_limits_of(self.step.jax.program)
                torch_trace = Trace.from_stored(self.torch_traces[index + 1])
                jax_trace, arguments = self.step.trace(torch_trace)
                if located := line_in_phase(finding, torch_trace, jax_trace, arguments, factor):
                    return located
            if attempt.failure:
                return explain.unknown(finding, attempt.failure)
        return finding
