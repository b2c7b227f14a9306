"""The JAX side of `check_model`: the whole model first, and its layers one by one only if that differs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxgrad._bridge.adapters.base import Axes, is_equinox
from jaxgrad._bridge.models import JaxModel
from jaxgrad.parity._draws import compare_draws, is_comparable
from jaxgrad.parity._findings import absent, as_consequence, compare, fallback_note
from jaxgrad.parity._isolation import Isolation
from jaxgrad.parity._measured import Key, Results
from jaxgrad.parity._pairing import Pairing, Weights
from jaxgrad.parity._pass_jax import JaxPass
from jaxgrad.parity._passes import Activations, Part, Parts, Pass
from jaxgrad.parity._program import Program, real_precision
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._runners import runner_for
from jaxgrad.parity._settings import with_advice, wrong_settings, wrong_weights
from jaxgrad.parity._trees import float_leaves


@dataclasses.dataclass
class Reference:
    """torch's side of one mode. The activations may be measured only when they are asked for."""

    mode: str
    given: Pass
    parts: Parts
    activations: Callable[[], Activations]


def stored_key(part: Part, mode: str) -> Key:
    return Key(part.name, f"{part.role} in {mode} mode")


def _key(pairing: Pairing, mode: str, part: Part) -> Key:
    if part.role in ("output", "input gradient"):
        name, what = "the model", part.name
    else:
        name, what = pairing.owners[part.name]
    return Key(
        name, f"{what if part.role in ('output', 'statistic') else f'the gradient of {what}'} in {mode} mode"
    )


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
        if part in ours:
            findings.append(compare(key_of(part), reference, ours[part], tolerance))
            if part.role == "statistic":
                findings[-1] = with_advice(findings[-1], pairing, part.name)
            if tolerance is None and findings[-1].question == "value":
                report.notes += filter(None, [fallback_note(reference, ours[part])])
        elif part.role == "output" or not any(f.status == "fault" for f in findings):
            findings.append(absent(key_of(part), "torch"))
    return findings


def with_randomness(
    findings: list[Finding], whole: JaxPass, program: Program, leaves: Any, where: str, report: Report
) -> list[Finding]:
    """`findings`, after what the two sides' draws say about them."""
    theirs, ours = whole.given.draws, whole.draws(program, leaves)
    differs = any(finding.status == "fault" for finding in findings)
    if differs and (bool(theirs) if ours is None else not is_comparable(theirs, ours)):
        detail = (
            "The two sides draw their random numbers in ways that cannot be made equal. Draw them with "
            "bernoulli on both, in a model that can be traced, or check with the randomness turned off."
        )
        return [Finding("the model", f"randomness{where}", "noise", detail=detail)]
    wrong = list(compare_draws(theirs, ours, where, report.notes)) if ours is not None else []
    if wrong:
        # Where the layers have the same name, their settings say it more exactly.
        wrong = list(wrong_settings(whole.pairing, whole.runner.flax, random=True)) or wrong
        return wrong + list(map(as_consequence, findings))
    if theirs:
        report.notes.append(
            "dropout was compared by its rate, its mask's shape and its place, with nothing dropped"
        )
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
        self._has_feature_maps = any(
            layer.axes and layer.axes[0] is Axes.CHANNELS_LAST and hasattr(layer.module, "kernel_size")
            for layer in self.pairing.layers.values()
            if not is_equinox(self.flax.objects.get(layer.twin))
        )

    def _passes(self, reference: Reference) -> list[JaxPass]:
        """One for each layout that the inputs may have, the usual one first."""
        layouts = [Axes.CHANNELS_LAST if self.channels_last else Axes.SAME]
        has_images = any(x.ndim > 2 for x in float_leaves(reference.given.inputs, "").values())
        if self.channels_last is None and has_images:
            layouts.insert(0 if self._has_feature_maps else 1, Axes.CHANNELS_LAST)
        runner = runner_for(self.flax, self.flax_fn, reference.mode == "train")
        outputs = {part.name: x.value.shape for part, x in reference.parts.items() if part.role == "output"}
        may_move = self.channels_last is None and self._has_feature_maps
        return [JaxPass(runner, self.pairing, reference.given, outputs, axes, may_move) for axes in layouts]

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
        errors = []
        for whole in (passes := self._passes(reference)):
            try:
                return whole, whole.program(self.leaves)
            except Exception as error:  # The user's model can raise anything.
                errors.append(error)
        attempts = [self._isolation(whole, reference).why_it_raises() for whole in passes]
        furthest = max(range(len(passes)), key=lambda i: attempts[i][0])
        if (finding := attempts[furthest][1]) is None:
            raise errors[furthest]
        return finding

    def _blamed(self, findings: list[Finding], whole: JaxPass, reference: Reference) -> list[Finding]:
        """The whole model's differences become consequences of those of its parts."""
        faults = [finding for finding in findings if finding.status == "fault"]
        if not faults:
            return findings
        isolation = self._isolation(whole, reference)
        try:
            located = isolation.findings(follow=all(fault.question == "precision" for fault in faults))
        except Exception as error:  # The verdict stands without it.
            self.report.unchecked.append(
                f"the layers one by one, which raised {type(error).__name__}: {error}"
            )
            return findings
        for axes in isolation.assumed.keys() - {Axes.SAME}:
            self.report.notes.append(
                f"the activations at some layers were taken to be {axes.value}, as their types and shapes say"
            )
        if not any(finding.status == "fault" for finding in located):
            return findings
        by_key = {(f.name, f.what): f for f in findings if f.status == "fault"}
        for part in (part for part in reference.parts if part.role == "statistic"):
            key = _key(self.pairing, reference.mode, part)[:2]
            located = [
                by_key.get(key, f) if (f.name, f.what) == key and f.status == "fault" else f for f in located
            ]
        return [f for f in located if f.status != "noise"] + [as_consequence(f) for f in by_key.values()]

    def _one_mode(self, reference: Reference) -> list[Finding]:
        self.show(f"{reference.mode} mode in JAX")
        if isinstance(traced := self._traced(reference), Finding):
            self.report.unchecked.append(
                f"the rest of {reference.mode} mode, since the JAX model raised an error"
            )
            return [traced]
        whole, program = traced
        ours = program.measure(
            whole.arguments(self.leaves), reference.parts, whole.results, real_only=self.tolerance is not None
        )
        self.results |= {stored_key(part, reference.mode): x for part, x in ours.items()}
        key_of = functools.partial(_key, self.pairing, reference.mode)
        findings = compare_parts(reference.parts, ours, key_of, self.pairing, self.report, self.tolerance)
        if whole.images is Axes.CHANNELS_LAST:
            self.report.notes.append("the JAX model was given its inputs with the channels last")
        self.report.notes += whole.notes
        self.report.unchecked += [f"{name}, which is no tensor" for name in reference.given.left_out]
        weighed = with_randomness(
            findings, whole, program, self.leaves, f" in {reference.mode} mode", self.report
        )
        return self._blamed(findings, whole, reference) if weighed is findings else weighed

    def _weights(self, may_be_fresh: bool) -> list[Finding]:
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in self.flax.values().values())
        if is_abstract and not may_be_fresh:
            raise ValueError("the JAX model is abstract: call mapping.copy_weights() first")
        wrong = [] if is_abstract else list(wrong_weights(self.pairing, self.weights, self.leaves, self.flax))
        matrices = {self.pairing.owners[name] for name, x in self.weights.items() if x.ndim > 1}
        if may_be_fresh and (is_abstract or (matrices and matrices <= {(f.name, f.what) for f in wrong})):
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
        report.notes, report.unchecked = (
            list(dict.fromkeys(report.notes)),
            list(dict.fromkeys(report.unchecked)),
        )
        return report


def _each_place_once(findings: list[Finding]) -> list[Finding]:
    """A place that is at fault shows it in both modes and in several of its results."""
    blamed, result = set(), []
    for finding in findings:
        result.append(as_consequence(finding) if finding.name in blamed else finding)
        if finding.status == "fault":
            blamed.add(finding.name)
    return result
