"""The JAX side of `check_model`: the whole model first, and its layers one by one only if that differs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxgrad._bridge.models import JaxModel
from jaxgrad.parity._float64.program import Program, real_precision
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import absent, as_consequence, compare, notes_on
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._model.channels import assumptions
from jaxgrad.parity._model.isolation import Isolation
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.pairing import Pairing, Weights
from jaxgrad.parity._model.passes import Part, Parts, Reference
from jaxgrad.parity._model.randomness import weigh_randomness
from jaxgrad.parity._model.runners import runner_for
from jaxgrad.parity._model.settings import with_advice, wrong_settings, wrong_weights
from jaxgrad.parity._model.stored import stored_key


def _key(pairing: Pairing, mode: str, part: Part) -> Key:
    if part.role in ("output", "input gradient"):
        name = "the model"
        what = part.name
    else:
        name, what = pairing.owners[part.name]
    if part.is_gradient:
        what = f"the gradient of {what}"
    return Key(name, f"{what} in {mode} mode")


def compare_parts(
    theirs: Parts,
    ours: Parts,
    key_of: Callable[[Part], Key],
    pairing: Pairing,
    report: Report,
    tolerance: float | None,
) -> list[Finding]:
    findings = [absent(key_of(part), "JAX") for part in ours if part.role == "output" and part not in theirs]
    for part, reference in theirs.items():
        if part not in ours:
            # After a fault in the outputs, it is no news that gradients are missing.
            if part.role == "output" or not any(f.status == "fault" for f in findings):
                findings.append(absent(key_of(part), "torch"))
            continue
        finding = compare(key_of(part), reference, ours[part], tolerance)
        if part.role == "statistic":
            finding = with_advice(finding, pairing, part.name)
        if tolerance is None:
            report.notes += notes_on(finding, reference, ours[part])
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
    show: Callable[[str], None]

    def __post_init__(self) -> None:
        self.report = Report("model in Flax against torch")
        self.leaves = self.pairing.leaves(self.weights, self.flax.values())
        self.results: Results = {}

    def _isolation(self, whole: JaxPass, reference: Reference) -> Isolation:
        self.show(f"{reference.mode} mode, layer by layer")
        key_of = functools.partial(_key, self.pairing, reference.mode)
        return Isolation(
            whole,
            self.leaves,
            reference.parts,
            reference.activations(),
            reference.mode,
            key_of,
            self.tolerance,
        )

    def _traced(self, reference: Reference) -> tuple[JaxPass, Program] | Finding:
        """The first layout of the inputs that the model accepts, or else the wrong shape that breaks it."""
        runner = runner_for(self.flax, self.flax_fn, reference.mode == "train")
        outputs = {part.name: x.value.shape for part, x in reference.parts.items() if part.role == "output"}
        failed = []
        for channels in assumptions(self.pairing, self.flax, reference.given.inputs, self.channels_last):
            whole = JaxPass(runner, self.pairing, reference.given, outputs, channels)
            try:
                return whole, whole.program(self.leaves)
            except Exception as error:  # The user's model can raise anything.
                failed.append((whole, error))
        # The layout with which the model gets furthest is most likely the one that was meant.
        attempts = [self._isolation(whole, reference).why_it_raises() for whole, _ in failed]
        furthest = max(range(len(attempts)), key=lambda i: attempts[i].taps_passed)
        wrong_shape = attempts[furthest].wrong_shape
        if wrong_shape is None:
            raise failed[furthest][1]
        return wrong_shape

    def _blamed(self, findings: list[Finding], whole: JaxPass, reference: Reference) -> list[Finding]:
        """The whole model's differences become consequences of those of its parts."""
        faults = {Key(f.name, f.what): f for f in findings if f.status == "fault"}
        if not faults:
            return findings
        isolation = self._isolation(whole, reference)
        try:
            located = isolation.findings(follow=all(f.question == "precision" for f in faults.values()))
        except Exception as error:  # The verdict stands without it.
            self.report.unchecked.append(
                f"the layers one by one, which raised {type(error).__name__}: {error}"
            )
            return findings
        self.report.notes += whole.channels.notes_on_layers()
        if not any(finding.status == "fault" for finding in located):
            return findings
        statistics = {_key(self.pairing, reference.mode, p) for p in reference.parts if p.role == "statistic"}
        causes = []
        for finding in located:
            key = Key(finding.name, finding.what)
            if finding.status == "fault" and key in statistics:
                causes.append(faults.get(key, finding))  # The whole model's finding has the adapter's advice.
            elif finding.status != "noise":
                causes.append(finding)
        return causes + [as_consequence(fault) for fault in faults.values()]

    def _one_mode(self, reference: Reference) -> list[Finding]:
        self.show(f"{reference.mode} mode in JAX")
        report = self.report
        traced = self._traced(reference)
        if isinstance(traced, Finding):
            report.unchecked.append(f"the rest of {reference.mode} mode, since the JAX model raised an error")
            return [traced]
        whole, program = traced
        ours = program.measure(
            whole.arguments(self.leaves), reference.parts, whole.results, real_only=self.tolerance is not None
        )
        self.results |= {stored_key(part, reference.mode): x for part, x in ours.items()}
        key_of = functools.partial(_key, self.pairing, reference.mode)
        findings = compare_parts(reference.parts, ours, key_of, self.pairing, report, self.tolerance)
        report.notes += whole.channels.notes_on_model()
        report.unchecked += [f"{name}, which is no tensor" for name in reference.given.left_out]
        draws = whole.draws(program, self.leaves)
        by_randomness = weigh_randomness(findings, whole, draws, f" in {reference.mode} mode", report.notes)
        return by_randomness or self._blamed(findings, whole, reference)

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
            with real_precision(self.leaves, reference.given.inputs):
                findings = self._one_mode(reference)
            report.findings += findings
            modes.append(reference.mode)
        report.findings = _each_place_once(report.findings)
        report.unchecked += [f"{mode} mode" for mode in ("eval", "train") if mode not in modes]
        report.unchecked += [f"{name}, which the mapping ignores" for name in self.pairing.ignored]
        report.notes = list(dict.fromkeys(report.notes))
        report.unchecked = list(dict.fromkeys(report.unchecked))
        return report


def _each_place_once(findings: list[Finding]) -> list[Finding]:
    """A place that is at fault shows it in both modes and in several of its results."""
    blamed = set()
    result = []
    for finding in findings:
        result.append(as_consequence(finding) if finding.name in blamed else finding)
        if finding.status == "fault":
            blamed.add(finding.name)
    return result
