"""Finding which layer, or which gap between two layers, a difference of the whole model comes from."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgrad._bridge.adapters.base import Axes, is_equinox
from jaxgrad._bridge.models import Values
from jaxgrad.parity._findings import Pattern, as_consequence, compare, pattern_of, with_hint
from jaxgrad.parity._jax_float64 import Pair, widened
from jaxgrad.parity._measured import Key, Measured
from jaxgrad.parity._pairing import Layer
from jaxgrad.parity._pass_jax import JaxPass
from jaxgrad.parity._passes import Activation, Activations, Part, Parts
from jaxgrad.parity._program import QUICK_TO_COMPILE, Program, in_float64_mode
from jaxgrad.parity._report import Finding
from jaxgrad.parity._substitution import LIVE, Substitution
from jaxgrad.parity._taps import OUTPUT, SEEN, Site, Visit, visits

Shape = tuple[int, ...]
View = Callable[[np.ndarray], np.ndarray]
_VIEWS: dict[Axes, View] = {
    Axes.SAME: lambda x: x,
    Axes.CHANNELS_LAST: lambda x: np.moveaxis(x, 1, -1) if x.ndim > 2 else x,
    Axes.BATCH_FIRST: lambda x: x.swapaxes(0, 1) if x.ndim > 2 else x,
}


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
    site: Site | None = None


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
        self.assumed: dict[Axes, None] = {}

    def _twin(self, layer: Layer) -> Any:
        return self.whole.runner.flax.objects.get(layer.twin)

    def _view(self, layer: Layer, position: int, theirs: np.ndarray, shape: Shape) -> View | None:
        """The first arrangement that the layer's type allows and that has JAX's shape."""
        if layer.features is not None:
            order = layer.features[position == OUTPUT]
            return (lambda x: x[..., order]) if theirs.shape == shape else None
        options = list(layer.axes or Axes)
        if is_equinox(self._twin(layer)):
            options = [Axes.SAME]
        elif layer.axes is None and self.whole.images is Axes.CHANNELS_LAST and theirs.ndim > 3:
            options.insert(0, Axes.CHANNELS_LAST)
        for axes in options:
            if _VIEWS[axes](theirs).shape == shape:
                self.assumed[axes if theirs.ndim > 2 else Axes.SAME] = None
                return _VIEWS[axes]
        first = _VIEWS[options[0]]
        if theirs.size == np.prod(shape) and first(theirs).shape[-1:] == shape[-1:]:
            return lambda x: first(x).reshape(shape)  # Batch axes that are merged, split or squeezed.
        return None

    def _gap(self, index: int) -> str:
        """The code before the call at `index`."""
        names = ["the input", *self.order, "the output"]
        return f"between {names[index]} and {names[index + 1]}" if self.order else "the model"

    def _cuts(self, found: Iterable[tuple[Visit, Shape]], is_complete: bool) -> dict[Visit, _Cut]:
        """Pair the marks with torch's calls, for each layer that both sides call equally often."""
        shapes, theirs = dict(found), collections.defaultdict(list)
        for index, name in enumerate(self.whole.given.calls):
            theirs[self.layers[name].twin].append(index)
        ours = collections.defaultdict(list)
        calls = dict.fromkeys(
            (v.site.twin, v.site.serial, v.iteration) for v in shapes if not v.site.is_gradient
        )
        for call in calls:
            ours[call[0]].append(call)
        paired: dict[Any, int] = {}
        for twin, own in ours.items():
            if len(own) == len(theirs[twin]) or not is_complete:
                paired.update(zip(own, theirs[twin], strict=False))
        places = {call: i for i, call in enumerate(call for call in calls if call in paired)}
        self.order = [self.whole.given.calls[paired[call]] for call in places]
        cuts = {}
        for visit, shape in shapes.items():
            call = visit.site.twin, visit.site.serial, visit.iteration
            activation = Activation(paired.get(call, -1), visit.site.position, visit.site.is_gradient)
            if activation in self.activations:
                name, value = self.order[places[call]], self.activations[activation].value
                view = self._view(self.layers[name], activation.position, value, shape)
                cuts[visit] = _Cut(activation, self._key(activation, places[call]), view, shape)
        return cuts

    def _key(self, activation: Activation, place: int) -> Key:
        name = self.order[place]
        if activation.position == OUTPUT and activation.is_gradient:
            where, what = self._gap(place + 1), f"the gradient that reaches {name}"
        elif activation.position == OUTPUT:
            where, what = name, "output"
        elif activation.is_gradient:
            where, what = name, "the gradient of its input"
        else:
            where, what = self._gap(place), f"the input of {name}"
        return Key(where, f"{what} in {self.mode} mode")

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

    def why_it_raises(self) -> tuple[int, Finding | None]:
        """How many marks the model gets past, and the first wrong shape among them."""
        seen: list[tuple[Site, Shape]] = []
        token = SEEN.set(seen)
        try:
            jax.eval_shape(self.marked.forward, *self.marked.arguments(self.leaves)[:2])
        except Exception:  # The caller has this error already.
            pass
        finally:
            SEEN.reset(token)
        return len(seen), self._wrong_shape(
            self._cuts(((Visit(s), shape) for s, shape in seen), False).values()
        )

    def _run(
        self, program: Program, cuts: dict[Visit, _Cut], follow: bool
    ) -> tuple[list[Pair], Any, list[int], Any]:
        """What arrives at the cuts and what the model returns, each with its cone."""
        constants = {key: found.value for key, found in program.constants.items()}
        arguments = self.marked.arguments(self.leaves)
        cones: list[Any] = []

        def run(pairs: list[Pair], values: list[Pair]) -> tuple[list[Pair], list[Pair]]:
            options = {
                "follow": follow,
                "pin": program.is_random,
                "torch_values": dict(zip(cuts, values, strict=True)),
            }
            interpreter = Substitution(constants, program.use.deliberate(), **options)  # type: ignore[arg-type]
            pairs = [pair._replace(wide=widened(pair.wide)) for pair in pairs]
            interpreter.set_cone((x for x in pairs if x.wide.dtype.kind in "fc"), LIVE)
            results, arrived = interpreter(program.jaxpr, pairs), [interpreter.seen[visit] for visit in cuts]
            cones.extend([interpreter.cone(x.wide) for x in group] for group in (arrived, results))
            return arrived, results

        values = []
        for cut in cuts.values():
            assert cut.view is not None
            theirs = self.activations[cut.activation].map(cut.view)
            values.append(Pair(theirs.exact, theirs.value if follow else None))
        with in_float64_mode():
            arrived, results = jax.tree.map(
                np.asarray,
                jax.jit(run, compiler_options=QUICK_TO_COMPILE)(
                    program.pairs(arguments, follow=follow), values
                ),
            )
        return arrived, results, cones[0], program.unflatten(cones[1])

    def _compared(self, key: Key, reference: Measured, ours: Pair, coarsest: str) -> Finding:
        if ours.real is None:
            reference = dataclasses.replace(reference, formula_only=True)
        value = ours.wide if ours.real is None else ours.real
        return compare(
            key,
            reference,
            Measured(value.astype(reference.value.dtype), ours.wide, coarsest=coarsest),
            self.tolerance,
        )

    def _located(self, program: Program, cuts: dict[Visit, _Cut], follow: bool) -> Iterator[_Located]:
        """In the order of the run: forward, the results, backward, and the gradients of the weights."""
        arrived, results, cones, result_cones = self._run(program, cuts, follow)
        masked, at_cuts = self.whole.given.masked, []
        for (visit, cut), ours, cone in zip(cuts.items(), arrived, cones, strict=True):
            assert cut.view is not None
            reference, ours = (
                self.activations[cut.activation].map(cut.view).map(masked),
                jax.tree.map(masked, ours),
            )
            finding, hint = self._compared(cut.key, reference, ours, program.coarsest), self._hint(cut)
            is_input = visit.site.position != OUTPUT and not visit.site.is_gradient
            if (
                finding.status == "fault"
                and is_input
                and pattern_of(np.asarray(reference.exact), ours.wide) is Pattern.REORDERED
            ):
                hint = (
                    "After flattening a feature map, match with layouts={...: port.after_flatten(channels)}."
                )
            at_cuts.append(_Located(with_hint(finding, hint), cone, visit.site))
        exact = self.marked.results(program.unflatten([x.wide for x in results]))
        real = self.marked.results(program.unflatten([x.real for x in results])) if follow else {}
        part_cones = {part: found for part, found, _ in self.marked.parts(result_cones)}

        def of_role(*roles: str) -> Iterator[_Located]:
            for part, reference in self.parts.items():
                if part.role in roles and part in exact and exact[part].shape == reference.value.shape:
                    gaps = {"output": self._gap(len(self.order)), "input gradient": self._gap(0)}
                    key = self.key_of(part)
                    key = key._replace(name=gaps.get(part.role, key.name))
                    finding = self._compared(
                        key, reference, Pair(exact[part], real.get(part)), program.coarsest
                    )
                    yield _Located(finding, int(np.bitwise_or.reduce(np.array(part_cones[part], object))))

        yield from (x for x in at_cuts if x.site and not x.site.is_gradient)
        yield from of_role("output", "statistic")
        yield from (x for x in at_cuts if x.site and x.site.is_gradient)
        yield from of_role("input gradient", "gradient")

    def findings(self, follow: bool) -> list[Finding]:
        """With `follow` the precision is compared, and otherwise the formula."""
        program = self.marked.program(self.leaves)
        if program.jaxpr is None:
            return []
        cuts = self._cuts(visits(program.jaxpr), is_complete=True)
        if wrong_shape := self._wrong_shape(cuts.values()):
            return [wrong_shape]
        found, blamed, faulty_cones, faulty_sites = [], set(), 0, set()
        for finding, cone, site in self._located(program, {v: c for v, c in cuts.items() if c.view}, follow):
            if finding.status == "fault":
                # The same code in a later iteration of a scan, or a result that flows from faulty operations.
                is_inherited = site in faulty_sites or (cone & faulty_cones) > LIVE
                faulty_cones |= cone
                faulty_sites |= {site} - {None}
                if is_inherited or finding.name in blamed:
                    finding = as_consequence(finding)
                else:
                    blamed.add(finding.name)
            found.append(finding)
        return found
