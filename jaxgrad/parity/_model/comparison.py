"""The JAX side of `check_model`: the forward pass first, and the gradients only if that agrees."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.disk import as_bytes
from jaxgrad._bridge.models import JaxModel
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad.parity._cause import explain
from jaxgrad.parity._draws.draw import UNREPEATABLE_DRAW
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.replay import Replay, agreement
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.finding import Finding, absent, as_consequence, with_hint
from jaxgrad.parity._judge.measured import Key, Measured, Results
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import is_close, is_roughly
from jaxgrad.parity._memory import raise_if_fatal
from jaxgrad.parity._model.jax_side import Channels, JaxPass, assumptions, has_channels
from jaxgrad.parity._model.passes import Part, Parts, Reference, stored_key
from jaxgrad.parity._model.places import Places, until_the_error
from jaxgrad.parity._model.settings import with_advice, wrong_settings, wrong_weights
from jaxgrad.parity._pipeline import Ledger, Show

_NO_GRADIENTS = (
    "torch has taken none of them, so none was compared. To check only the forward pass, pass order=0."
)


def _key(pairing: Pairing, mode: str, part: Part) -> Key:
    if part.role in ("output", "input gradient"):
        name = "the model"
        what = part.name
    else:
        name, what = pairing.owners[part.name]
    if part.is_gradient:
        what = f"the gradient of {what}"
    return Key(name, f"{what} in {mode} mode")


def _absent(part: Part, key: Key, side: str) -> Finding:
    hint = "To compare only what both have, pick it out with torch_fn= or flax_fn=."
    return with_hint(absent(key, side), hint if part.role == "output" else "")


def compare_parts(
    theirs: Parts,
    ours: Parts,
    key_of: Callable[[Part], Key],
    pairing: Pairing,
    ledger: Ledger,
) -> list[Finding]:
    findings = [
        _absent(part, key_of(part), "JAX") for part in ours if part.role == "output" and part not in theirs
    ]
    for part, reference in theirs.items():
        if part not in ours:
            # After a fault in the outputs, it is no news that gradients are missing.
            if part.role == "output" or not any(f.status == "fault" for f in findings):
                findings.append(_absent(part, key_of(part), "torch"))
            continue
        key = key_of(part)
        subject = key._replace(step=None)
        finding = ledger.compare(key, reference, ours[part], subject, is_output=part.role == "output")
        if part.role == "statistic":
            finding = with_advice(finding, pairing, part.name)
        findings.append(finding)
    return findings


class _Forward(NamedTuple):
    """The port's forward pass, with its real results."""

    whole: JaxPass
    program: Program
    replay: Replay
    real: dict[Part, np.ndarray]


@dataclasses.dataclass
class ModelCheck:
    pairing: Pairing
    weights: Weights
    flax: JaxModel
    flax_fn: Callable[..., Any] | None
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
        self._layout: Channels | None = None
        self._is_output_wrong = False
        self._is_left_for_later = False
        self._gradient_passes: dict[str, tuple[Program, bytes]] = {}
        """For each mode that has been taken, the port's program and a digest of torch's results."""

    def _forward_run(self, whole: JaxPass, reference: Reference) -> _Forward:
        program = whole.program(self.leaves)
        theirs = {part: Measured(x) for part, x in reference.real(0).items()}
        replay = Replay(reference.given.draws)
        program.play(replay)
        ours = replay.settle(
            lambda: whole.results(program.real(*whole.arguments(self.leaves))),
            functools.partial(agreement, theirs),
        )
        return _Forward(whole, program, replay, ours)

    def _in_its_layout(self, reference: Reference) -> _Forward | Finding:
        """Run the model in the layout that it takes, or else return the wrong shape that breaks it."""
        how = self.flax, self.flax.function(self.flax_fn), reference.mode.endswith("train")
        outputs = {part: y for part, y in reference.real(0).items() if part.role == "output"}
        shapes = {part.name: y.shape for part, y in outputs.items()}
        failed = []
        accepted = []
        layouts = assumptions(self.pairing, self.flax, reference.given.inputs, self.channels_last)
        if self._layout is not None:
            layouts = [self._layout]
        # Without a layer that has channels, agreeing only on moved axes is a fault and not a convention.
        has_choice = len(layouts) > 1 and has_channels(self.pairing)
        for channels in layouts:
            whole = JaxPass(*how, self.pairing, reference.given, shapes, channels, order=0)
            try:
                forward = self._forward_run(whole, reference)
            except Exception as error:  # The user's model can raise anything.
                raise_if_fatal(error)
                failed.append((whole, error))
                continue
            # In a wrong layout the outputs are nowhere near torch's.
            if not has_choice or all(
                x in forward.real and is_roughly(y, forward.real[x]) for x, y in outputs.items()
            ):
                # The next mode keeps this layout, since a port has only one.
                self._layout = channels if has_choice else None
                return forward
            accepted.append(forward)
        if accepted:
            return accepted[0]
        # The layout with which the model gets furthest is most likely the one that was meant.
        best: tuple[int, Finding | Exception] = -1, failed[0][1]
        for whole, raised in failed:
            with contextlib.suppress(Exception):  # The model's own error says more than one from the search.
                if theirs := reference.trace(0):
                    places = Places(whole, until_the_error(whole, self.leaves), self.leaves, theirs)
                    matched, wrong_shape = places.before_the_error(reference.mode)
                    best = max(best, (matched, wrong_shape or raised), key=lambda attempt: attempt[0])
        if isinstance(best[1], Exception):
            raise best[1]
        return best[1]

    def _blamed(
        self, findings: list[Finding], parts: Parts, whole: JaxPass, program: Program, reference: Reference
    ) -> list[Finding]:
        """Return the faults with their places. One from the same place as another is its consequence."""
        by_key = {_key(self.pairing, reference.mode, part): part for part in parts}
        faults = {}
        others = []
        for finding in findings:
            if finding.status == "fault" and Key(finding.name, finding.what) in by_key:
                faults[by_key[Key(finding.name, finding.what)]] = finding
            else:
                others.append(finding)
        if not faults:
            return findings
        self.show(f"{reference.mode} mode, looking for the line")
        reason: str | Exception = explain.UNTRACEABLE if program.jaxpr is None else explain.NOT_RECORDED
        order = int(not any(part.role == "output" for part in faults) and any(x.is_gradient for x in faults))
        try:
            if program.jaxpr is not None and (theirs := reference.trace(order)):
                return [*Places(whole, program, self.leaves, theirs).blamed(faults), *others]
        except Exception as error:  # The verdict stands without it.
            reason = error
        return [*(explain.unknown(fault, reason) for fault in faults.values()), *others]

    def _wrong_draws(
        self, program: Program, replay: Replay, mode: str, findings: list[Finding]
    ) -> tuple[list[Finding], list[Finding]]:
        wrong, findings = judge_draws(replay, program.sites, findings, self.report, where=f" in {mode} mode")
        if any(finding.status == "fault" for finding in wrong):
            # Where the layers have the same name, their settings say it more exactly.
            wrong = [*wrong_settings(self.pairing, self.flax, random=True), *wrong]
        return wrong, findings

    def _compared(
        self, reference: Reference, whole: JaxPass, program: Program, replay: Replay
    ) -> list[Finding]:
        self.show(f"{reference.mode} mode, {'the gradients' if whole.order else 'the forward pass'}")
        parts, add_noise = reference.measured(whole.order)
        ours = program.measure(
            whole.arguments(self.leaves),
            parts,
            whole.results,
            real_only=self.tolerance is not None,
            is_kept=self.keeps_results,
            replay=replay,
            refine=add_noise,
        )
        if self.keeps_results:
            self.results |= {stored_key(part, reference.mode): x for part, x in ours.items()}
        key_of = functools.partial(_key, self.pairing, reference.mode)
        findings = compare_parts(parts, ours, key_of, self.pairing, self.ledger)
        if any(finding.status in ("fault", "noise") for finding in findings) and reference.is_unrepeatable():
            replay.unknown.append(UNREPEATABLE_DRAW)
        wrong, findings = self._wrong_draws(program, replay, reference.mode, findings)
        return wrong + self._blamed(findings, parts, whole, program, reference)

    def _only_the_draws(self, reference: Reference) -> list[Finding]:
        """Behind a fault in another mode's outputs, a mode's draws are all that can be judged cheaply."""
        self.report.unchecked.append(f"{reference.mode} mode, until the outputs agree")
        with contextlib.suppress(Exception):  # The error will come again once the fault is mended.
            if reference.given.draws and isinstance(forward := self._in_its_layout(reference), _Forward):
                # The results are known to differ, so any draw without a partner counts.
                differs = Finding("the model", "output", "fault")
                wrong, _ = self._wrong_draws(forward.program, forward.replay, reference.mode, [differs])
                return [finding for finding in wrong if finding.status == "fault"]
        return []

    def _forward_stage(self, reference: Reference) -> tuple[list[Finding], JaxPass | None]:
        """Return the findings if the forward pass settles the mode, or else the pass with gradients."""
        self.show(f"{reference.mode} mode, the forward pass")
        forward = self._in_its_layout(reference)
        if isinstance(forward, Finding):
            self.report.unchecked.append(
                f"the rest of {reference.mode} mode, since the JAX model raised an error"
            )
            return [forward], None
        self.report.notes += forward.whole.channels.notes_on_model()
        self.report.unchecked += [f"{name}, which is no tensor" for name in reference.given.left_out]
        whole = dataclasses.replace(forward.whole, order=1)
        theirs = reference.real(0)
        # What is too small to show here is still found with the gradients, whose pass has the outputs too.
        is_near = theirs.keys() == forward.real.keys() and all(
            is_close(x, forward.real[part]) for part, x in theirs.items()
        )
        if reference.order and (is_near or self.keeps_results):
            return [], whole
        findings = self._compared(reference, *forward[:3])
        is_settled = any(x.status == "fault" or x.what.startswith("randomness") for x in findings)
        if reference.order and not is_settled:
            return [], whole
        if reference.order:
            self._is_left_for_later = True
        self._is_output_wrong |= any(
            x.role == "output" and (x not in forward.real or not is_close(y, forward.real[x]))
            for x, y in theirs.items()
        ) and any(finding.status == "fault" for finding in findings)
        return findings, None

    def _gradient_stage(self, reference: Reference, whole: JaxPass) -> list[Finding]:
        program = whole.program(self.leaves)
        has_gradients = any(part.is_gradient for part in reference.real(1))
        if self.pairing.parameters and reference.given.cotangents and not has_gradients:
            self.ledger.require(Key("the model", f"its gradients in {reference.mode} mode"), _NO_GRADIENTS)
        # A model without dropout or batch norm does the same in both modes.
        if not (reference.given.draws or self.keeps_results) and program.jaxpr is not None:
            digest = hashlib.sha256()
            for x in reference.real(1).values():
                digest.update(as_bytes(x))
            for mode, (earlier, theirs) in self._gradient_passes.items():
                if theirs == digest.digest() and earlier.fingerprint == program.fingerprint:
                    self.report.notes.append(f"{reference.mode} mode computes the same as {mode} mode")
                    return []
            self._gradient_passes[reference.mode] = program, digest.digest()
        return self._compared(reference, whole, program, Replay(reference.given.draws))

    def _weights(self, may_be_fresh: bool) -> list[Finding]:
        """In a replay the model may be abstract or freshly made, since it runs on torch's weights."""
        wrong = []
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in self.flax.values().values()):
            if not may_be_fresh:
                raise ValueError("the JAX model is abstract: call mapping.copy_weights() first")
            is_fresh = True
        else:
            wrong = list(wrong_weights(self.pairing, self.weights, self.leaves, self.flax))
            # Biases and scales may well start equal on both sides. Matrices do not.
            matrices = {self.pairing.owners[name] for name, x in self.weights.items() if x.ndim > 1}
            is_fresh = bool(matrices) and matrices <= {(f.name, f.what) for f in wrong}
        if may_be_fresh and is_fresh:
            self.report.unchecked.append("the JAX model's own weights, none of which are the recorded ones")
            return [finding for finding in wrong if finding.question == "form"]
        return wrong

    def run(self, references: list[Reference], *, may_be_fresh: bool = False) -> Report:
        """Ask the cheap questions first: the weights and settings, the forward passes, and the gradients.

        The model runs on torch's weights, so a wrong one is a fault of its own and of nothing else.
        """
        report = self.report
        report.findings += self._weights(may_be_fresh)
        report.findings += wrong_settings(self.pairing, self.flax, random=False)
        modes = [reference.mode for reference in references]
        if not any(reference.order for reference in references):
            report.unchecked.append("the gradients")
        inputs = references[0].given.inputs
        with real_precision(self.leaves, inputs), mesh_of(list(self.leaves.values())):
            waiting = []
            while references:
                reference = references.pop(0)
                if self._is_output_wrong:
                    report.findings += self._only_the_draws(reference)
                    continue
                findings, whole = self._forward_stage(reference)
                report.findings += findings
                if whole is not None:
                    waiting.append((reference, whole))
            while waiting:
                reference, whole = waiting.pop(0)  # Each is as large as the gradients, once it has run.
                report.findings += self._gradient_stage(reference, whole)
        if self._is_left_for_later:
            report.unchecked.insert(0, "the gradients of a forward pass that differs")
        report.findings = _each_place_once(report.findings)
        report.unchecked += [f"{mode} mode" for mode in ("eval", "train") if mode not in modes]
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        return self.ledger.close()


def _with_lines_of(other: Finding | None, finding: Finding) -> Finding:
    if other is None or finding.torch_at or finding.jax_at:
        return finding
    return dataclasses.replace(
        finding, torch_at=other.torch_at, jax_at=other.jax_at, fix=other.fix, suspects=other.suspects
    )


def _each_place_once(findings: list[Finding]) -> list[Finding]:
    """A place that is at fault shows it in its settings, in both modes and in several of its results."""
    blamed: dict[str, int] = {}
    result: list[Finding] = []
    for finding in findings:
        first = result[blamed[finding.name]] if finding.name in blamed else None
        # One gap between two layers can hold several faults.
        is_further = first is not None and bool(first.lines) and explain.is_behind(finding)
        if finding.status == "fault" and (first is None or is_further):
            blamed.setdefault(finding.name, len(result))
        elif first is not None:
            if finding.status == "fault" and finding.name != "the model":
                result[blamed[finding.name]] = _with_lines_of(finding, first)
            finding = as_consequence(finding)
        result.append(finding)
    return result
