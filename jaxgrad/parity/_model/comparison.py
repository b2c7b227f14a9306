"""The JAX side of `check_model`: the whole model first, and the search for a line only if that differs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.models import JaxModel
from jaxgrad.parity._cause import explain
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.program import Program, real_precision
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import absent, as_consequence, with_hint
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import is_roughly
from jaxgrad.parity._memory import raise_if_exhausted
from jaxgrad.parity._model.channels import Channels, assumptions, has_channels
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.pairing import Pairing, Weights
from jaxgrad.parity._model.passes import Part, Parts, Reference
from jaxgrad.parity._model.places import Places, until_the_error
from jaxgrad.parity._model.runners import runner_for
from jaxgrad.parity._model.settings import with_advice, wrong_settings, wrong_weights
from jaxgrad.parity._model.stored import stored_key
from jaxgrad.parity._pipeline import Ledger, Show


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

    def _agrees(self, whole: JaxPass, program: Program, reference: Reference) -> bool:
        """Return whether the outputs are roughly torch's. In a wrong layout they are nowhere near."""
        program.play(Replay(reference.given.draws))
        ours = whole.results(program.real(*whole.arguments(self.leaves)))
        for part, theirs in reference.parts.items():
            if part.role == "output" and (part not in ours or not is_roughly(theirs.value, ours[part])):
                return False
        return True

    def _traced(self, reference: Reference) -> tuple[JaxPass, Program] | Finding:
        """Trace the model in the layout that it takes, or else return the wrong shape that breaks it."""
        runner = runner_for(self.flax, self.flax_fn, reference.mode.endswith("train"))
        outputs = {part.name: x.value.shape for part, x in reference.parts.items() if part.role == "output"}
        failed = []
        accepted = []
        layouts = assumptions(self.pairing, self.flax, reference.given.inputs, self.channels_last)
        if self._layout is not None:
            layouts = [self._layout]
        # Without a layer that has channels, agreeing only on moved axes is a fault and not a convention.
        has_choice = len(layouts) > 1 and has_channels(self.pairing)
        for channels in layouts:
            whole = JaxPass(runner, self.pairing, reference.given, outputs, channels)
            try:
                program = whole.program(self.leaves)
                if not has_choice or self._agrees(whole, program, reference):
                    # The next mode keeps this layout, since a port has only one.
                    self._layout = channels if has_choice else None
                    return whole, program
                accepted.append((whole, program))
            except Exception as error:  # The user's model can raise anything.
                raise_if_exhausted(error)
                failed.append((whole, error))
        if accepted:
            return accepted[0]
        # The layout with which the model gets furthest is most likely the one that was meant.
        best: tuple[int, Finding | Exception] = -1, failed[0][1]
        for whole, raised in failed:
            with contextlib.suppress(Exception):  # The model's own error says more than one from the search.
                if theirs := reference.trace(True):
                    places = Places(whole, until_the_error(whole, self.leaves), self.leaves, theirs)
                    matched, wrong_shape = places.before_the_error(reference.mode)
                    best = max(best, (matched, wrong_shape or raised), key=lambda attempt: attempt[0])
        if isinstance(best[1], Exception):
            raise best[1]
        return best[1]

    def _blamed(
        self, findings: list[Finding], whole: JaxPass, program: Program, reference: Reference
    ) -> list[Finding]:
        """The faults, with their places. One that comes from the same place as another is its consequence."""
        parts = {_key(self.pairing, reference.mode, part): part for part in reference.parts}
        faults = {}
        others = []
        for finding in findings:
            if finding.status == "fault" and Key(finding.name, finding.what) in parts:
                faults[parts[Key(finding.name, finding.what)]] = finding
            else:
                others.append(finding)
        if not faults:
            return findings
        has_wrong_output = any(part.role == "output" for part in faults)
        self.show(f"{reference.mode} mode, looking for the line")
        reason: str | Exception = explain.UNTRACEABLE if program.jaxpr is None else explain.NOT_RECORDED
        try:
            if program.jaxpr is not None and (theirs := reference.trace(has_wrong_output)):
                return [*Places(whole, program, self.leaves, theirs).blamed(faults), *others]
        except Exception as error:  # The verdict stands without it.
            reason = error
        return [*(explain.unknown(fault, reason) for fault in faults.values()), *others]

    def _one_mode(self, reference: Reference) -> list[Finding]:
        self.show(f"{reference.mode} mode in JAX")
        report = self.report
        traced = self._traced(reference)
        if isinstance(traced, Finding):
            report.unchecked.append(f"the rest of {reference.mode} mode, since the JAX model raised an error")
            return [traced]
        whole, program = traced
        replay = Replay(reference.given.draws)
        ours = program.measure(
            whole.arguments(self.leaves),
            reference.parts,
            whole.results,
            real_only=self.tolerance is not None,
            replay=replay,
        )
        if self.keeps_results:
            self.results |= {stored_key(part, reference.mode): x for part, x in ours.items()}
        key_of = functools.partial(_key, self.pairing, reference.mode)
        findings = compare_parts(reference.parts, ours, key_of, self.pairing, self.ledger)
        report.notes += whole.channels.notes_on_model()
        report.unchecked += [f"{name}, which is no tensor" for name in reference.given.left_out]
        where = f" in {reference.mode} mode"
        wrong, findings = judge_draws(replay, program.sites, findings, report, where=where)
        if any(finding.status == "fault" for finding in wrong):
            # Where the layers have the same name, their settings say it more exactly.
            wrong = [*wrong_settings(self.pairing, self.flax, random=True), *wrong]
        return wrong + self._blamed(findings, whole, program, reference)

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

    def run(self, references: Iterable[Reference], *, may_be_fresh: bool = False) -> Report:
        """The model runs on torch's weights, so a wrong one is a fault of its own and of nothing else."""
        report = self.report
        report.findings += self._weights(may_be_fresh)
        report.findings += wrong_settings(self.pairing, self.flax, random=False)
        modes = []
        for reference in references:
            with real_precision(self.leaves, reference.given.inputs), mesh_of(list(self.leaves.values())):
                findings = self._one_mode(reference)
            report.findings += findings
            modes.append(reference.mode)
            del reference  # Before torch makes the next.
        report.findings = _each_place_once(report.findings)
        report.unchecked += [f"{mode} mode" for mode in ("eval", "train") if mode not in modes]
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        return self.ledger.close()


def _with_lines_of(other: Finding | None, finding: Finding) -> Finding:
    if other is None or finding.torch_at or finding.jax_at:
        return finding
    return dataclasses.replace(finding, torch_at=other.torch_at, jax_at=other.jax_at, fix=other.fix)


def _each_place_once(findings: list[Finding]) -> list[Finding]:
    """A place that is at fault shows it in its settings, in both modes and in several of its results."""
    blamed: dict[str, int] = {}
    result: list[Finding] = []
    for finding in findings:
        if finding.status == "fault" and finding.name not in blamed:
            blamed[finding.name] = len(result)
        elif finding.name in blamed:
            if finding.status == "fault":
                result[blamed[finding.name]] = _with_lines_of(finding, result[blamed[finding.name]])
            finding = as_consequence(finding)
        result.append(finding)
    return result
