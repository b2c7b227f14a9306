"""Finding which layer, or which gap between two layers, a difference of the whole model comes from."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad._bridge.adapters.base import Shape
from jaxgrad._bridge.models import Values
from jaxgrad.parity._float64.interpreter import Pair, widened
from jaxgrad.parity._float64.program import QUICK_TO_COMPILE, Program, in_float64_mode
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import Pattern, as_consequence, compare, pattern_of, with_hint
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._model.channels import View
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.pairing import Layer
from jaxgrad.parity._model.passes import Activation, Activations, Part, Parts
from jaxgrad.parity._model.substitution import LIVE, Substitution
from jaxgrad.parity._model.taps import OUTPUT, SEEN, Tap, Visit, visits


class _Cut(NamedTuple):
    """A mark, with torch's activation there."""

    activation: Activation
    key: Key
    view: View | None
    """From torch's arrangement to JAX's. None if no arrangement has JAX's shape."""
    shape: Shape


class _Located(NamedTuple):
    finding: Finding
    cone: int
    site: Tap | None = None


class _Outcome(NamedTuple):
    """Of a run with torch's activations put in."""

    arrived: list[Pair]
    """At each cut, before it was replaced."""
    arrived_cones: list[int]
    results: list[Pair]
    result_cones: list[int]


class Attempt(NamedTuple):
    """Of a model that raises."""

    taps_passed: int
    wrong_shape: Finding | None


_Call = tuple[str, int, tuple[int, ...]]


def _call_of(visit: Visit) -> _Call:
    return visit.site.twin, visit.site.serial, visit.iteration


@dataclasses.dataclass
class Isolation:
    """`whole` is the pass that differs. `key_of` names its results."""

    whole: JaxPass
    leaves: Values
    parts: Parts
    activations: Activations
    mode: str
    key_of: Callable[[Part], Key]
    tolerance: float | None

    def __post_init__(self) -> None:
        self.layers = {name: layer for name, layer in self.whole.pairing.layers.items() if layer.is_isolated}
        runner = dataclasses.replace(self.whole.runner, marked={layer.twin for layer in self.layers.values()})
        self.marked = dataclasses.replace(self.whole, runner=runner)
        self.order: list[str] = []
        """The isolated calls, in JAX's order."""

    def _twin(self, layer: Layer) -> Any:
        return self.whole.runner.flax.objects.get(layer.twin)

    def _view(self, layer: Layer, position: int, theirs: np.ndarray, shape: Shape) -> View | None:
        if layer.features is None:
            return self.whole.channels.view(layer, self._twin(layer), theirs, shape)
        if theirs.shape != shape:
            return None
        inputs, outputs = layer.features
        order = outputs if position == OUTPUT else inputs
        return lambda x: x[..., order]

    def _gap(self, index: int) -> str:
        """The code before the call at `index`."""
        if not self.order:
            return "the model"
        names = ["the input", *self.order, "the output"]
        return f"between {names[index]} and {names[index + 1]}"

    def _paired_calls(self, marks: Iterable[Visit], is_complete: bool) -> dict[_Call, int]:
        """For JAX's calls, in order, the number of torch's. Both have to call the layer equally often."""
        theirs = collections.defaultdict(list)
        for index, name in enumerate(self.whole.given.calls):
            theirs[self.layers[name].twin].append(index)
        calls = {_call_of(visit): visit.site.twin for visit in marks if not visit.site.is_gradient}
        ours = collections.defaultdict(list)
        for call, twin in calls.items():
            ours[twin].append(call)
        paired: dict[_Call, int] = {}
        for twin, own in ours.items():
            if len(own) == len(theirs[twin]) or not is_complete:
                paired.update(zip(own, theirs[twin], strict=False))
        return {call: paired[call] for call in calls if call in paired}

    def _cuts(self, shapes: dict[Visit, Shape], is_complete: bool) -> dict[Visit, _Cut]:
        """The marks at which torch has an activation."""
        paired = self._paired_calls(shapes, is_complete)
        places = {call: i for i, call in enumerate(paired)}
        self.order = [self.whole.given.calls[index] for index in paired.values()]
        cuts = {}
        for visit, shape in shapes.items():
            call = _call_of(visit)
            if call not in paired:
                continue
            activation = Activation(paired[call], visit.site.position, visit.site.is_gradient)
            if activation in self.activations:
                layer = self.layers[self.order[places[call]]]
                view = self._view(layer, activation.position, self.activations[activation].value, shape)
                cuts[visit] = _Cut(activation, self._key(activation, places[call]), view, shape)
        return cuts

    def _key(self, activation: Activation, place: int) -> Key:
        """A difference is blamed on what made the value: the layer, or the gap on its other side."""
        name = self.order[place]
        mode = f"in {self.mode} mode"
        if activation.position == OUTPUT and activation.is_gradient:
            return Key(self._gap(place + 1), f"the gradient that reaches {name} {mode}")
        if activation.position == OUTPUT:
            return Key(name, f"output {mode}")
        if activation.is_gradient:
            return Key(name, f"the gradient of its input {mode}")
        return Key(self._gap(place), f"the input of {name} {mode}")

    def _hint(self, cut: _Cut) -> str:
        layer = self.layers[self.whole.given.calls[cut.activation.call]]
        if cut.activation.position != OUTPUT or cut.activation.is_gradient or self._twin(layer) is None:
            return ""
        return " ".join(layer.adapter.suspects(layer.module, self._twin(layer)))

    def _wrong_shape(self, cuts: Iterable[_Cut]) -> Finding | None:
        for cut in cuts:
            theirs = self.activations[cut.activation].value
            if cut.view is None and theirs.size != np.prod(cut.shape):
                detail = f"The shape is {cut.shape}, and {theirs.shape} in torch."
                return with_hint(
                    Finding(*cut.key[:2], "fault", detail=detail, question="form"), self._hint(cut)
                )
        return None

    def why_it_raises(self) -> Attempt:
        seen: list[tuple[Tap, Shape]] = []
        weights, arrays, _ = self.marked.arguments(self.leaves)
        token = SEEN.set(seen)
        try:
            with contextlib.suppress(Exception):  # The caller has this error already.
                jax.eval_shape(self.marked.forward, weights, arrays)
        finally:
            SEEN.reset(token)
        cuts = self._cuts({Visit(site): shape for site, shape in seen}, is_complete=False)
        return Attempt(len(seen), self._wrong_shape(cuts.values()))

    def _torchs(self, cut: _Cut) -> Measured:
        assert cut.view is not None
        return self.activations[cut.activation].map(cut.view)

    def _run(self, program: Program, cuts: dict[Visit, _Cut], follow: bool) -> _Outcome:
        constants = {key: found.value for key, found in program.constants.items()}
        # Cones are Python numbers, which are known as soon as `run` is traced.
        arrived_cones: list[int] = []
        result_cones: list[int] = []

        def run(arguments: list[Pair], values: list[Pair]) -> tuple[list[Pair], list[Pair]]:
            interpreter = Substitution(
                constants,
                program.use.deliberate(),
                follow=follow,
                pin=program.is_random,
                torch_values=dict(zip(cuts, values, strict=True)),
            )
            arguments = [pair._replace(wide=widened(pair.wide)) for pair in arguments]
            interpreter.set_cone([pair for pair in arguments if is_float(pair.wide)], LIVE)
            results = interpreter(program.jaxpr, arguments)
            arrived = [interpreter.seen[visit] for visit in cuts]
            arrived_cones.extend(interpreter.cone(pair.wide) for pair in arrived)
            result_cones.extend(interpreter.cone(pair.wide) for pair in results)
            return arrived, results

        values = [Pair(x.exact, x.value if follow else None) for x in map(self._torchs, cuts.values())]
        arguments = program.pairs(self.marked.arguments(self.leaves), follow=follow)
        with in_float64_mode():
            compiled = jax.jit(run, compiler_options=QUICK_TO_COMPILE)
            arrived, results = jax.tree.map(np.asarray, compiled(arguments, values))
        return _Outcome(arrived, arrived_cones, results, result_cones)

    def _compared(self, key: Key, reference: Measured, ours: Pair, coarsest: str) -> Finding:
        if ours.real is None:
            reference = dataclasses.replace(reference, formula_only=True)
        value = ours.wide if ours.real is None else ours.real
        port = Measured(value.astype(reference.value.dtype), ours.wide, coarsest=coarsest)
        return compare(key, reference, port, self.tolerance)

    def _at_cut(self, visit: Visit, cut: _Cut, ours: Pair, coarsest: str) -> Finding:
        reference = self._torchs(cut).map(self.whole.given.masked)
        ours = jax.tree.map(self.whole.given.masked, ours)
        finding = self._compared(cut.key, reference, ours, coarsest)
        is_wrong_input = (
            finding.status == "fault" and visit.site.position != OUTPUT and not visit.site.is_gradient
        )
        if is_wrong_input and pattern_of(np.asarray(reference.exact), ours.wide) is Pattern.REORDERED:
            return with_hint(
                finding,
                "After flattening a feature map, match with layouts={...: port.after_flatten(channels)}.",
            )
        return with_hint(finding, self._hint(cut))

    def _located(self, program: Program, cuts: dict[Visit, _Cut], follow: bool) -> Iterator[_Located]:
        """In the order of the run: forward, the results, backward, and the gradients of the weights."""
        outcome = self._run(program, cuts, follow)
        exact = self.marked.results(program.unflatten([pair.wide for pair in outcome.results]))
        real = {}
        if follow:
            real = self.marked.results(program.unflatten([pair.real for pair in outcome.results]))
        part_cones = {
            part: cones for part, cones, _ in self.marked.parts(program.unflatten(outcome.result_cones))
        }
        gaps = {"output": self._gap(len(self.order)), "input gradient": self._gap(0)}
        for is_gradient in (False, True):
            for (visit, cut), ours, cone in zip(
                cuts.items(), outcome.arrived, outcome.arrived_cones, strict=True
            ):
                if visit.site.is_gradient == is_gradient:
                    yield _Located(self._at_cut(visit, cut, ours, program.coarsest), cone, visit.site)
            for part, reference in self.parts.items():
                is_comparable = part in exact and exact[part].shape == reference.value.shape
                if part.is_gradient == is_gradient and is_comparable:
                    key = self.key_of(part)
                    key = key._replace(name=gaps.get(part.role, key.name))
                    finding = self._compared(
                        key, reference, Pair(exact[part], real.get(part)), program.coarsest
                    )
                    yield _Located(finding, functools.reduce(operator.or_, part_cones[part]))

    def findings(self, follow: bool) -> list[Finding]:
        """With `follow` the precision is compared, and otherwise the formula."""
        program = self.marked.program(self.leaves)
        if program.jaxpr is None:
            return []
        cuts = self._cuts(dict(visits(program.jaxpr)), is_complete=True)
        if wrong_shape := self._wrong_shape(cuts.values()):
            return [wrong_shape]
        found = []
        blamed = set()
        faulty_cones = 0
        faulty_sites = set()
        usable = {visit: cut for visit, cut in cuts.items() if cut.view}
        for finding, cone, site in self._located(program, usable, follow):
            if finding.status == "fault":
                # The same code in a later iteration of a scan, or a result that flows from faulty operations.
                is_inherited = site in faulty_sites or (cone & faulty_cones) > LIVE
                faulty_cones |= cone
                if site is not None:
                    faulty_sites.add(site)
                if is_inherited or finding.name in blamed:
                    finding = as_consequence(finding)
                else:
                    blamed.add(finding.name)
            found.append(finding)
        return found
