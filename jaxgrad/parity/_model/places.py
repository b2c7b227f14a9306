"""From a wrong result of a model to its place: the lines, and the layer or the gap that those are in.

`_cause` finds the first value on each side that the other lacks. torch's trace also says which layer was
running when its value was made. If JAX made its own in that layer's counterpart, the finding is named after
the layer, such as "encoder.norm". Otherwise it is named after a gap, such as "between fc1 and fc2".
"""

import contextlib
import dataclasses
import functools

import jax
from flax import nnx

from jaxgrad._bridge.models import Values
from jaxgrad.parity._blame import Located
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.frames import frames_of
from jaxgrad.parity._cause.jax_side import JaxTrace, along_taken_branches
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import COTANGENTS, INDICES, INPUTS, WEIGHTS, Trace
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.finding import Finding, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Kind, model_key
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._model.jax_side import Arrays, Indexed, JaxPass
from jaxgrad.parity._model.passes import Mode, Part


@dataclasses.dataclass
class Places:
    """The two traces of one pass. A value goes by its index in its trace."""

    jax_pass: JaxPass
    program: Program
    leaves: Values
    torch_trace: Trace
    mode: Mode

    def __post_init__(self) -> None:
        self.arguments = self.jax_pass.arguments(self.leaves)
        weights, arrays, cotangents = self.arguments
        sources = [WEIGHTS] * len(weights)
        sources += [INPUTS if is_float(x) else INDICES for x in jax.tree.leaves(arrays)]
        sources += [COTANGENTS] * len(cotangents)
        unrolled = along_taken_branches(self.program, self.program.pairs(self.arguments))
        self.jax_trace = JaxTrace(self.program, sources, self.torch_trace, unrolled)

    def _evaluate(self, wanted: list[int], follow: bool = False) -> None:
        masked = None if self.jax_pass.given.mask is None else self.jax_pass.given.masked_inside
        self.jax_trace.evaluate(
            self.program.pairs(self.arguments, follow=follow), wanted, masked, Locating.LARGEST_SKETCHED
        )

    def _counterpart(self, layer: str) -> object:
        return self.jax_pass.flax.objects.get(self.jax_pass.pairing.layers[layer].counterpart)

    def _is_layer(self, name: str) -> bool:
        """In a `Sequential`, the counterpart of an activation may be a plain function."""
        counterpart = self._counterpart(name)
        return (
            not callable(counterpart)
            or isinstance(counterpart, nnx.Module)
            or dataclasses.is_dataclass(counterpart)
        )

    def _is_inside(self, layer: str, index: int | None) -> bool:
        """Return whether JAX made this value in that layer's counterpart, and not in code beside it."""
        if index is None or not self.jax_trace.values[index].has_call:
            return True
        value = self.jax_trace.values[index]
        counterpart = self._counterpart(layer)
        if not callable(counterpart):  # There are only arrays, so it is by their use that the layer shows.
            location = self.jax_trace.location(index)
            reads_weights = any(self.jax_trace.values[parent].sources == WEIGHTS for parent in value.parents)
            return reads_weights or (location is not None and location.operation[0].isupper())
        instruction = self.jax_trace.instructions[value.call_index]
        functions = {frame.function for frame in frames_of(instruction.eqn, *instruction.context.callers)}
        return any(f"{cls.__qualname__}.__call__" in functions for cls in type(counterpart).__mro__)

    def _with_layout(self, finding: Finding, place: Divergence) -> Finding:
        """If JAX flattens with the channels last, the next layer's weight can be put into that order."""
        torch_root, _ = place.roots
        if place.flattened_channels is None or torch_root is None:
            return finding
        at = self.torch_trace.calls[self.torch_trace.values[torch_root].call_index].location
        finding = with_hint(finding, "torch flattens this feature map with its channels first.")
        weight = f"{at.layer}.weight" if at is not None else ""
        if weight not in self.jax_pass.pairing.parameters:
            return finding
        layouts = f'layouts={{"{weight}": port.after_flatten({place.flattened_channels})}}'
        return dataclasses.replace(finding, fix=f"{layouts}  # in port.match")

    def _named(self, finding: Finding, place: Divergence | None) -> Finding:
        """Return the finding with its lines, named after the layer or the gap that they are in."""
        finding = explain.located(finding, self.torch_trace, self.jax_trace, place)
        if place is None or place.torch_id is None:
            return finding
        torch_value = self.torch_trace.values[place.torch_id]
        if not torch_value.has_call or self.torch_trace.calls[torch_value.call_index].position < 0:
            return finding  # No call has made it, or one in a weight's hook has.
        layers_before, is_in_next_layer = divmod(self.torch_trace.calls[torch_value.call_index].position, 2)
        if is_in_next_layer and self._is_layer(self.torch_trace.layers[layers_before]):
            layer = self.torch_trace.layers[layers_before]
            if self._is_inside(layer, place.jax_id):
                # Unless the layer has been seen to get the same input, its settings may be innocent.
                is_cause = place.is_tested or bool(place.fix) or finding.question == "form"
                return self._in_layer(finding, layer, is_cause and not torch_value.order)
            # JAX has an operation more, beside the layer. torch's value is the one before that operation, or
            # else the one after it. The backward pass meets the two in the other order.
            is_after_the_layer = (torch_value.order > 0) != (place.only_in == "JAX")
            if is_after_the_layer:
                layers_before += 1
            finding = dataclasses.replace(finding, fix="")
        return self._in_gap(self._with_layout(finding, place), layers_before)

    def _in_layer(self, finding: Finding, name: str, with_settings: bool) -> Finding:
        counterpart = self._counterpart(name)
        if callable(counterpart) and with_settings:
            layer = self.jax_pass.pairing.layers[name]
            finding = with_hint(finding, " ".join(layer.adapter.suspects(layer.module, counterpart)))
        return dataclasses.replace(finding, name=name)

    def _in_gap(self, finding: Finding, layers_before: int) -> Finding:
        before = list(filter(self._is_layer, self.torch_trace.layers[:layers_before]))
        after = list(filter(self._is_layer, self.torch_trace.layers[layers_before:]))
        if not before and not after:
            return finding
        start = before[-1] if before else "the input"
        end = after[0] if after else "the output"
        return dataclasses.replace(finding, name=f"between {start} and {end}")

    def _downstream(self, place: Divergence | None) -> set[int]:
        """Return torch's values that come from the call at this place. Without a place, any may."""
        values = self.torch_trace.values
        if place is None or place.torch_id is None:
            return set(range(len(values)))
        start = values[place.torch_id]
        downstream: set[int] = set()
        for index, value in enumerate(values):
            is_of_that_call = value.call_index == start.call_index and value.order == start.order
            if is_of_that_call or not downstream.isdisjoint(value.parents):
                downstream.add(index)
        return downstream

    @functools.cached_property
    def _jax_results(self) -> dict[Part, list[int]]:
        """The values that hold each result. A tensor that JAX splits is in several."""
        return {part: indices for part, indices, _ in self.jax_pass.parts(self.jax_trace.result_ids())}

    def _is_traced(self, part: Part) -> bool:
        return part in self._jax_results and part in self.torch_trace.results

    def evaluate_for(self, faults: dict[Part, Finding]) -> None:
        """Compute JAX's values as far as the search for these faults needs them."""
        parts = list(filter(self._is_traced, faults))
        follow = any(explain.needs_real_values(faults[part]) for part in parts)
        if any(part.is_gradient for part in parts):
            # A gradient that the port cuts off is a plain zero, so the others have to show how far it got.
            parts += self._jax_results
        self._evaluate([index for part in parts for index in self._jax_results[part]], follow)

    def locate(self, part: Part, fault: Finding) -> Located[Part]:
        """Return the causes of one of the faults that `evaluate_for` was given."""
        if not self._is_traced(part):
            return Located([fault], set())
        first, *later = explain.divergences(
            fault, self.torch_trace, self.jax_trace, self.torch_trace.results[part], self._jax_results[part]
        )
        cause = self._named(fault, first)
        if cause.name != fault.name:  # Under another layer's name, the label has to say whose result it is.
            cause = dataclasses.replace(cause, what=self._in_full(part))
            if part.kind is Kind.OUTPUT:
                fault = dataclasses.replace(fault, what=cause.what)
        further = [self._named(explain.further_fault(fault), place) for place in later]
        values = self._downstream(first)
        downstream = {other for other in self._jax_results if self.torch_trace.results.get(other) in values}
        return Located([cause, *further], downstream)

    def _in_full(self, part: Part) -> str:
        tensor = f"the model's {part.name}" if part.kind is Kind.OUTPUT else part.name
        return model_key(part.kind, WHOLE_MODEL, tensor, self.mode.conditions).what

    def before_the_error(self) -> tuple[int, Finding | None]:
        """Return how many values are torch's before the model raises, and its first wrong shape."""
        computed = [
            i for i, value in enumerate(self.jax_trace.values) if value.has_call and value.is_activation
        ]
        self._evaluate(computed)
        outputs = [i for key, i in self.torch_trace.results.items() if Part(*key).kind is Kind.OUTPUT]  # type: ignore[misc]
        search = Search(self.torch_trace, self.jax_trace, outputs, computed, 0)
        place = search.formula()
        matched_values = search.jax_graph.partners
        matched = sum(index in matched_values for index in computed)
        if place is None or place.jax_id in matched_values:
            return matched, None
        return matched, self._wrong_shape(place)

    def _wrong_shape(self, place: Divergence) -> Finding | None:
        if place.jax_id is None or place.torch_id is None:
            return None
        in_jax = self.jax_trace.values[place.jax_id]
        in_torch = self.torch_trace.values[place.torch_id]
        if in_jax.size == in_torch.size:
            return None
        detail = (
            f"The shape is {in_jax.shape}, and {in_torch.shape} in torch. Further on, the JAX model raises "
            "an error."
        )
        what = f"a shape {self.mode.conditions}"
        return self._named(Finding(WHOLE_MODEL, what, "fault", detail=detail, question="form"), place)


def until_the_error(jax_pass: JaxPass, leaves: Values) -> Program:
    """Return the operations of a model that raises, as far as it gets."""

    def forward(weights: Indexed, arrays: Arrays, cotangents: Arrays) -> None:
        # An inner `jit` or `scan` would take its operations with it. The caller has the error already.
        with jax.disable_jit(), contextlib.suppress(Exception):
            jax_pass.forward(weights, arrays)

    return Program(forward, *jax_pass.arguments(leaves))
