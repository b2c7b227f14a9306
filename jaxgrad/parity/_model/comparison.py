"""The JAX side of `check_model`. It asks the cheap questions first, and stops where an answer is no.

1. The weights and the layers' settings, without running anything.
2. The forward pass of each mode, in the real dtypes. Only one that is not close is measured in float64.
3. The gradients of each mode whose forward pass agrees, with the outputs again, in float64.
4. The gradients for a large cotangent, if one side's backward pass is not linear (see `passes.py`).

Each stage returns what it has found, and `run` alone decides what comes next.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.disk import as_bytes
from jaxgrad._bridge.models import JaxModel
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad._params import PyTree
from jaxgrad.parity import _blame
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._draws.draw import UNREPEATABLE_DRAW, Draw
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._draws.undefined import Undefined, has_nan
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.finding import Finding, absent, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import is_close, may_be_rounding
from jaxgrad.parity._judge.wording import compared_arrays
from jaxgrad.parity._model.forward import Forward, ForwardRunner, Traced
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.keys import draws_that_repeat
from jaxgrad.parity._model.passes import Mode, Part, Parts, Reference, are_linear, outputs_among, part_key
from jaxgrad.parity._model.places import Places
from jaxgrad.parity._model.settings import tested_advice_on, wrong_settings, wrong_weights
from jaxgrad.parity._model.stored import stored_key
from jaxgrad.parity._pipeline import Ledger, Show

_NO_GRADIENTS = (
    "torch has taken none of them, so none was compared. To check only the forward pass, pass order=0."
)
_PICK_OUTPUTS = "To compare only what both have, pick it out with torch_fn= or flax_fn=."
_LARGE_NOT_RECORDED = "the recording has no trace for this cotangent (use check_model)"


def _has_fault(findings: list[Finding]) -> bool:
    return any(finding.status == "fault" for finding in findings)


def _do_all_agree(findings: list[Finding]) -> bool:
    return not any(finding.status in ("fault", "noise") for finding in findings)


def _has_repeated(torch_parts: Parts, jax_parts: Parts) -> bool:
    """Return whether torch's float64 run has shown that chance cannot make the outputs differ so much.

    That run is a second one. If it is far nearer to the first than JAX is, no third is needed.
    """
    wrong = 0
    for part, in_torch in outputs_among(torch_parts).items():
        if in_torch.exact is None or in_torch.fallback_reason or part not in jax_parts:
            return False
        if not is_float(in_torch.value) or jax_parts[part].value.shape != in_torch.value.shape:
            return False
        if not is_close(in_torch.value, in_torch.exact.astype(in_torch.value.dtype)):
            return False
        wrong += not is_close(in_torch.value, jax_parts[part].value)
    return wrong > 0


class _ForwardOutcome(NamedTuple):
    """What the forward stage has found in one mode.

    Attributes:
        findings: Empty if the gradient stage is to follow, since that compares the outputs too.
        with_gradients: The pass for the gradient stage, or None if this mode is settled.
        has_wrong_output: An output is at fault by more than rounding, and would be in every other mode.
        skips_gradients: torch has gradients, which there is no use in comparing.
    """

    findings: list[Finding]
    with_gradients: JaxPass | None = None
    has_wrong_output: bool = False
    skips_gradients: bool = False


class _ComparedMode(NamedTuple):
    """A mode whose gradients have been compared, so that another need not be if it computes the same.

    Attributes:
        torch_digest: Of torch's results.
        is_linear: Both sides' gradients were shown to be linear in the cotangents.
    """

    mode: Mode
    program: Program
    torch_digest: bytes
    is_linear: bool


def _digest(reference: Reference) -> bytes:
    digest = hashlib.sha256()
    for x in reference.real(1).values():
        digest.update(as_bytes(x))
    return digest.digest()


@dataclasses.dataclass
class ModelCheck:
    """One check of a JAX model, which runs on torch's `weights`.

    Attributes:
        keeps_results: All of the port's results are measured and kept in `results`, to be saved.
    """

    pairing: Pairing
    weights: Weights
    flax: JaxModel
    flax_fn: Callable[..., PyTree] | None
    channels_last: bool | None
    tolerance: float | None
    show: Show
    keeps_results: bool = False

    def __post_init__(self) -> None:
        self.ledger = Ledger("model in Flax against torch", self.tolerance)
        self.report = self.ledger.report
        own = self.flax.values()
        self.leaves = {
            path: self.pairing.leaf_like(path, self.weights, own[path], self.flax.name(path))
            for path in self.pairing.by_leaf
        }
        self.results: Results = {}
        self._undefined = Undefined()
        self._coins: list[Draw] = []
        fn = self.flax.function(self.flax_fn)
        self._forward = ForwardRunner(self.flax, fn, self.pairing, self.leaves, self.channels_last)

    def run(self, references: list[Reference], *, may_be_fresh: bool = False) -> Report:
        """Return the report. `references` is emptied, so that each mode's results can be freed in turn.

        The model runs on torch's weights, so a wrong one is a fault of its own and of nothing else.
        """
        report = self.report
        report.findings += self._wrong_weights(may_be_fresh)
        report.findings += wrong_settings(self.pairing, self.flax, random=False)
        modes = [reference.mode for reference in references]
        self._coins = [x for reference in references for x in reference.given.draws if x.is_branch]
        if not any(reference.order for reference in references):
            report.unchecked.append("the gradients")
        with real_precision(self.leaves, references[0].given.inputs), mesh_of(list(self.leaves.values())):
            self._all_gradients(self._all_forward_passes(references))
        report.findings = _blame.each_layer_once(report.findings)
        for mode in (Mode(is_train=False), Mode(is_train=True)):
            if mode not in modes:
                report.unchecked.append(mode.name)
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        self._undefined.enter(self.ledger)
        return self.ledger.close()

    # 1. The weights

    def _wrong_weights(self, may_be_fresh: bool) -> list[Finding]:
        """In a replay the model may be abstract or freshly made, since it runs on torch's weights."""
        wrong: dict[str, Finding] = {}
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in self.flax.values().values()):
            if not may_be_fresh:
                raise ValueError("the JAX model is abstract: call mapping.copy_weights() first")
        else:
            wrong = wrong_weights(self.pairing, self.weights, self.leaves, self.flax)
            if not may_be_fresh or not self._are_all_matrices(wrong.keys()):
                return list(wrong.values())
        self.report.unchecked.append("the JAX model's own weights, none of which are the recorded ones")
        return [finding for finding in wrong.values() if finding.question == "form"]

    def _are_all_matrices(self, names: Collection[str]) -> bool:
        """Biases and scales may well start equal on both sides. Matrices do not."""
        matrices = [name for name, x in self.weights.items() if x.ndim > 1]
        return bool(matrices) and all(name in names for name in matrices)

    # 2. The forward passes

    def _all_forward_passes(self, references: list[Reference]) -> list[tuple[Reference, JaxPass]]:
        """Return the modes whose gradients are to be compared."""
        waiting = []
        while references:
            reference = references.pop(0)
            outcome = self._forward_stage(reference)
            self.report.findings += outcome.findings
            if outcome.with_gradients is not None:
                waiting.append((reference, outcome.with_gradients))
            if outcome.skips_gradients:
                self.report.unchecked.insert(0, "the gradients of a forward pass that differs")
            if outcome.has_wrong_output:
                break
        while references:  # A wrong output would show again in every later mode.
            self.report.findings += self._only_the_draws(references.pop(0))
        return waiting

    def _forward_stage(self, reference: Reference) -> _ForwardOutcome:
        mode = reference.mode.name
        self.show(f"{mode}, the forward pass")
        forward = self._forward.run(reference)
        if isinstance(forward, Finding):
            self.report.unchecked.append(f"the rest of {mode}, since the JAX model raised an error")
            return _ForwardOutcome([forward])
        self.report.notes += forward.traced.jax_pass.channels.notes_on_model()
        self.report.unchecked += [f"{name}, which is no tensor" for name in reference.given.left_out]

        go_on = _ForwardOutcome([], with_gradients=dataclasses.replace(forward.traced.jax_pass, order=1))
        expected = reference.real(0)
        # What is too small to show here is still found with the gradients, whose pass has the outputs too.
        is_near = expected.keys() == forward.real.keys() and forward.has(expected, is_close)
        if reference.order and (is_near or self.keeps_results):
            return go_on
        is_far_off = not forward.has(expected, may_be_rounding)
        findings, _ = self._compared(reference, forward.traced, is_far_off)
        if reference.order and not _blame.has_diverged(findings):
            return go_on
        has_wrong_output = _has_fault(findings) and not forward.has(outputs_among(expected), is_close)
        return _ForwardOutcome(findings, None, has_wrong_output, skips_gradients=bool(reference.order))

    def _only_the_draws(self, reference: Reference) -> list[Finding]:
        """Behind a fault in another mode's outputs, a mode's draws are all that can be judged cheaply."""
        name = reference.mode.name
        if not reference.given.draws:
            self.report.unchecked.append(f"{name}, until the outputs agree")
            return []
        self.report.unchecked.append(f"the results of {name} (only its random draws were compared)")
        forward = None
        with contextlib.suppress(Exception):  # The model's error will come again once the fault is mended.
            forward = self._forward.run(reference)
        if not isinstance(forward, Forward):
            return []
        # The results are known to differ, so any draw without a partner counts.
        differs = Finding(WHOLE_MODEL, "output", "fault", kind=Kind.OUTPUT)
        wrong, _ = self._wrong_draws(forward.traced, reference, [differs])
        return [finding for finding in wrong if finding.status == "fault"]

    # 3. The gradients

    def _all_gradients(self, waiting: list[tuple[Reference, JaxPass]]) -> None:
        compared: list[_ComparedMode] = []
        while waiting:
            reference, jax_pass = waiting.pop(0)  # Each is as large as the gradients, once it has run.
            has_gradients = any(part.is_gradient for part in reference.real(1))
            if self.pairing.parameters and reference.given.cotangents and not has_gradients:
                subject = Key(WHOLE_MODEL, f"its gradients {reference.mode.conditions}")
                self.ledger.require(subject, _NO_GRADIENTS)
            traced = Traced(jax_pass, jax_pass.program(self.leaves), Replay(reference.given.draws))
            self.report.findings += self._gradient_stage(reference, traced, compared)

    def _gradient_stage(
        self, reference: Reference, traced: Traced, compared: list[_ComparedMode]
    ) -> list[Finding]:
        """Return the findings of one mode, and add it to `compared` if another could be the same."""
        # A model without dropout or batch norm does the same in both modes.
        may_repeat = not reference.given.draws and not self.keeps_results and traced.program.jaxpr is not None
        digest = _digest(reference) if may_repeat else None
        for earlier in compared:
            if earlier.torch_digest == digest and earlier.program.fingerprint == traced.program.fingerprint:
                return self._as_in(earlier, reference, traced)

        findings, jax_parts = self._compared(reference, traced)
        is_linear = False
        if self._can_try_large_cotangents(reference, findings):
            is_linear = bool(reference.is_linear()) and self._is_port_linear(traced, jax_parts)
            if not is_linear:
                findings += self._for_large_cotangents(reference, traced)
        if digest is not None:
            compared.append(_ComparedMode(reference.mode, traced.program, digest, is_linear))
        return findings

    def _as_in(self, earlier: _ComparedMode, reference: Reference, traced: Traced) -> list[Finding]:
        """The port is the same program as in an earlier mode, and torch has given the same results.

        Yet torch may clip in only one of the two, which those results are too small to show.
        """
        findings = []
        may_differ = self._can_try_large_cotangents(reference, self.report.findings)
        if may_differ and not (earlier.is_linear and reference.is_linear()):
            findings = self._for_large_cotangents(reference, traced._replace(program=earlier.program))
        if _do_all_agree(findings):
            self.report.notes.append(f"{reference.mode.name} computes the same as {earlier.mode.name}")
        return findings

    # 4. The gradients for a large cotangent

    def _can_try_large_cotangents(self, reference: Reference, findings: list[Finding]) -> bool:
        """After `findings` with a difference they show nothing new. But saved results need all of torch's."""
        if self.keeps_results and reference.is_linear() is False:
            return True
        return _do_all_agree(findings) and reference.is_linear() is not None

    def _is_port_linear(self, traced: Traced, plain: Parts) -> bool:
        """This takes one more run of a program that has been compiled already, in the real dtypes."""
        jax_pass = dataclasses.replace(traced.jax_pass, given=traced.jax_pass.given.with_large_cotangents())
        large = jax_pass.results(traced.program.real(*jax_pass.arguments(self.leaves)))
        return are_linear({part: x.value for part, x in plain.items()}, large)

    def _for_large_cotangents(self, plain: Reference, traced: Traced) -> list[Finding]:
        reference = plain.with_large_cotangents()
        traced = traced._replace(jax_pass=dataclasses.replace(traced.jax_pass, given=reference.given))
        torch_parts, jax_parts = self._measured(reference, traced)
        if self.keeps_results and plain.is_linear() is False:
            self._keep(reference.mode, {part: x for part, x in jax_parts.items() if part in torch_parts})
        findings = {}
        for part, expected in torch_parts.items():
            if part.is_gradient and part in jax_parts:
                # The plain cotangents have to cover each gradient by themselves, so this counts for nothing.
                key = part_key(self.pairing, reference.mode, part)
                findings[part] = self.ledger.compare(key, expected, jax_parts[part], subject=None)
        return self._blamed(findings, torch_parts, reference, traced)

    # Comparing one pass

    def _keep(self, mode: Mode, jax_parts: Parts) -> None:
        self.results |= {stored_key(part, mode): x for part, x in jax_parts.items()}

    def _measured(
        self, reference: Reference, traced: Traced, is_far_off: bool = False
    ) -> tuple[Parts, Parts]:
        """Return torch's results and the port's, with their float64 runs."""
        jax_pass = traced.jax_pass
        self.show(f"{reference.mode.name}, {'the gradients' if jax_pass.order else 'the forward pass'}")
        torch_parts, add_noise = reference.measured(jax_pass.order, is_far_off)
        # Measuring torch's noise takes more float64 runs, and only a close call needs it. So it is left to
        # `measure`, which sees both sides, to call `add_noise`. That changes `torch_parts` in place.
        jax_parts = traced.program.measure(
            jax_pass.arguments(self.leaves),
            torch_parts,
            jax_pass.results,
            real_only=self.tolerance is not None,
            is_kept=self.keeps_results,
            replay=traced.replay,
            refine=add_noise,
        )
        if reference.mode.forced_draws:
            for part in torch_parts.keys() & jax_parts.keys():
                jax_parts[part] = self._undefined.left_out(torch_parts[part], jax_parts[part])
        return torch_parts, jax_parts

    def _compared(
        self, reference: Reference, traced: Traced, is_far_off: bool = False
    ) -> tuple[list[Finding], Parts]:
        """Return the findings of a pass, with their causes first, and the port's results."""
        torch_parts, jax_parts = self._measured(reference, traced, is_far_off)
        if self.keeps_results:
            self._keep(reference.mode, jax_parts)
        by_part = self._judged(reference.mode, torch_parts, jax_parts)
        findings = list(by_part.values())
        if (
            not _do_all_agree(findings)
            and not _has_repeated(torch_parts, jax_parts)
            and reference.is_unrepeatable()
        ):
            traced.replay.unknown.append(UNREPEATABLE_DRAW)
        wrong_draws, findings = self._wrong_draws(traced, reference, findings)
        if wrong_draws:
            return _blame.after_unequal_conditions(wrong_draws, findings), jax_parts
        by_part = dict(zip(by_part, findings, strict=True))
        return self._blamed(by_part, torch_parts, reference, traced), jax_parts

    def _judged(self, mode: Mode, torch_parts: Parts, jax_parts: Parts) -> dict[Part, Finding]:
        findings = {}
        for part in outputs_among(jax_parts):
            if part not in torch_parts:
                findings[part] = with_hint(absent(part_key(self.pairing, mode, part), "JAX"), _PICK_OUTPUTS)
        for part, expected in torch_parts.items():
            key = part_key(self.pairing, mode, part)
            if part in jax_parts:
                subject = None if mode.forced_draws and has_nan(expected) else key
                findings[part] = self.ledger.compare(key, expected, jax_parts[part], subject)
                if key.kind is Kind.STATISTIC and findings[part].status == "fault":
                    arrays = compared_arrays(findings[part].question, expected, jax_parts[part])
                    before = np.asarray(self.weights[part.name])
                    advice = tested_advice_on(self.pairing, part.name, before, *arrays)
                    findings[part] = with_hint(findings[part], advice)
            elif key.kind is Kind.OUTPUT:
                findings[part] = with_hint(absent(key, "torch"), _PICK_OUTPUTS)
            elif not _has_fault(list(findings.values())):
                # After a fault it is no news that gradients are missing.
                findings[part] = absent(key, "torch")
        return findings

    def _wrong_draws(
        self, traced: Traced, reference: Reference, findings: list[Finding]
    ) -> tuple[list[Finding], list[Finding]]:
        calls = traced.program.random_calls
        fixed = []
        if calls:
            fixed = draws_that_repeat(
                traced.jax_pass,
                self.leaves,
                traced.replay,
                self.ledger,
                has_own_caller=self.flax_fn is not None,
            )
        if fixed:
            reference.note_seeded_draws(traced.replay.torch_draws)
        wrong, findings = judge_draws(
            traced.replay,
            calls,
            findings,
            self.ledger,
            where=f" {reference.mode.conditions}",
            fixed=fixed,
            of_all_passes=self._coins,
        )
        if _has_fault(wrong):
            # Where the layers have the same name, their settings say it more exactly.
            wrong = [*wrong_settings(self.pairing, self.flax, random=True), *wrong]
        return wrong, findings

    def _blamed(
        self, findings: dict[Part, Finding], torch_parts: Parts, reference: Reference, traced: Traced
    ) -> list[Finding]:
        """Return the faults with their places, and then all other findings."""
        faults = {}
        others = []
        for part, finding in findings.items():
            if finding.status == "fault" and part in torch_parts:
                faults[part] = finding
            else:
                others.append(finding)
        if not faults:
            return others
        self.show(f"{reference.mode.name}, looking for the line")
        return [*self._located(faults, reference, traced), *others]

    def _located(self, faults: dict[Part, Finding], reference: Reference, traced: Traced) -> list[Finding]:
        if traced.program.jaxpr is None:
            return [explain.unknown(fault, explain.UNTRACEABLE) for fault in faults.values()]
        searched = {part: faults[part] for part in _blame.possible_causes(faults)}
        order = int(any(part.is_gradient for part in searched))
        with searching() as attempt:
            attempt.note_limits_of(traced.program)
            if torch_trace := reference.trace(order):
                places = Places(traced.jax_pass, traced.program, self.leaves, torch_trace, reference.mode)
                places.evaluate_for(searched)
                return _blame.in_model_pass(faults, places.locate)
        no_trace = _LARGE_NOT_RECORDED if reference.mode.has_large_cotangents else explain.NOT_RECORDED
        return [explain.unknown(fault, attempt.failure or no_trace) for fault in faults.values()]
