"""From the results of a model that differ to their causes: the lines, and the layers that those are in."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxgrad._bridge.models import Values
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.frames import frames_of
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Parting, Search
from jaxgrad.parity._cause.trace import COTANGENTS, INDICES, INPUTS, WEIGHTS, Trace
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.finding import Finding, as_consequence, with_hint
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._model.jax_side import JaxPass
from jaxgrad.parity._model.passes import Part

_FLATTENED = "After flattening a feature map, match with layouts={...: port.after_flatten(channels)}."


@dataclasses.dataclass
class Places:
    """The two traces of one pass."""

    whole: JaxPass
    program: Program
    leaves: Values
    theirs: Trace

    def __post_init__(self) -> None:
        self.arguments = self.whole.arguments(self.leaves)
        weights, arrays, cotangents = self.arguments
        sources = [WEIGHTS] * len(weights)
        sources += [INPUTS if is_float(x) else INDICES for x in jax.tree.leaves(arrays)]
        self.ours = JaxTrace(self.program, sources + [COTANGENTS] * len(cotangents), self.theirs)

    def _evaluate(self, wanted: list[int], follow: bool = False) -> None:
        masked = None if self.whole.given.mask is None else self.whole.given.masked_inside
        self.ours.evaluate(
            self.program.pairs(self.arguments, follow=follow), wanted, masked, Locating.LARGEST_SKETCHED
        )

    def _counterpart(self, layer: str) -> Any:
        return self.whole.flax.objects.get(self.whole.pairing.layers[layer].counterpart)

    def _is_layer(self, name: str) -> bool:
        """In a `Sequential`, the counterpart of an activation may be a plain function."""
        counterpart = self._counterpart(name)
        return (
            not callable(counterpart)
            or isinstance(counterpart, nnx.Module)
            or dataclasses.is_dataclass(counterpart)
        )

    def _is_inside(self, layer: str, number: int | None) -> bool:
        """Return whether JAX made this value in that layer's counterpart, and not in code beside it."""
        if number is None or self.ours.values[number].site < 0:
            return True
        value = self.ours.values[number]
        counterpart = self._counterpart(layer)
        if not callable(counterpart):  # There are only arrays, so it is by their use that the layer shows.
            location = self.ours.location(number)
            reads_weights = any(self.ours.values[parent].sources == WEIGHTS for parent in value.parents)
            return reads_weights or (location is not None and location.operation[0].isupper())
        instruction = self.ours.instructions[value.site]
        functions = {frame.function for frame in frames_of(instruction.eqn, *instruction.context.callers)}
        return any(f"{cls.__qualname__}.__call__" in functions for cls in type(counterpart).__mro__)

    def _is_flattened_image(self, number: int) -> bool:
        value = self.theirs.values[number]
        return len(value.shape) == 2 and any(len(self.theirs.values[p].shape) > 2 for p in value.parents)

    def _named(self, finding: Finding, parting: Parting | None) -> Finding:
        """Name the finding after the layer where the sides part, or after the gap between two."""
        finding = explain.located(finding, self.theirs, self.ours, parting)
        if parting is None or parting.theirs is None or (site := self.theirs.values[parting.theirs].site) < 0:
            return finding
        if self.theirs.calls[site].position < 0:
            return finding
        layers = self.theirs.layers
        index, is_in_call = divmod(self.theirs.calls[site].position, 2)
        if is_in_call and self._is_layer(layers[index]):
            name = layers[index]
            if self._is_inside(name, parting.ours):
                layer = self.whole.pairing.layers[name]
                if callable(self._counterpart(name)) and not self.theirs.values[parting.theirs].order:
                    finding = with_hint(
                        finding, " ".join(layer.adapter.suspects(layer.module, self._counterpart(name)))
                    )
                return dataclasses.replace(finding, name=name)
            # JAX has an operation more. torch's value is the one before that, or else the one after it.
            index += (self.theirs.values[parting.theirs].order > 0) != (parting.only_in == "JAX")
            finding = dataclasses.replace(finding, fix="")
        if parting.is_reordered and self._is_flattened_image(parting.theirs):
            finding = with_hint(finding, _FLATTENED)
        before = ["the input", *filter(self._is_layer, layers[:index])]
        after = [*filter(self._is_layer, layers[index:]), "the output"]
        if len(before) == len(after) == 1:
            return finding
        return dataclasses.replace(finding, name=f"between {before[-1]} and {after[0]}")

    def _below(self, number: int | None) -> set[int]:
        """Return torch's values that come from the call which made this one."""
        site = None if number is None else self.theirs.values[number].site
        below: set[int] = set()
        for i, value in enumerate(self.theirs.values):
            is_start = number is None or (
                value.site == site and value.order == self.theirs.values[number].order
            )
            if is_start or not below.isdisjoint(value.parents):
                below.add(i)
        return below

    def blamed(self, faults: dict[Part, Finding]) -> Iterator[Finding]:
        """Yield one fault for each place, and the results that come from such a place as its consequences."""
        numbers = {part: own for part, own, _ in self.whole.parts(self.ours.result_numbers())}
        known = [part for part in faults if part in numbers and part in self.theirs.results]
        has_wrong_output = any(part.role == "output" for part in faults)
        searched = [part for part in known if not (part.is_gradient and has_wrong_output)]
        follow = any(explain.needs_real_values(faults[part]) for part in searched)
        # A gradient that the port cuts off is a plain zero, so the others have to show how far it got.
        others = list(numbers) if any(part.is_gradient for part in searched) else []
        self._evaluate([number for part in (*searched, *others) for number in numbers[part]], follow)
        explained: set[int] = set()
        for part, finding in faults.items():
            if part.is_gradient and has_wrong_output:
                yield as_consequence(finding)
            elif part not in known:
                yield finding
            elif (result := self.theirs.results[part]) in explained:
                yield as_consequence(finding)
            else:
                parting, *later = explain.partings(finding, self.theirs, self.ours, result, numbers[part])
                explained |= self._below(parting and parting.theirs)
                named = self._named(finding, parting)
                if part.role in ("gradient", "statistic") and named.name != finding.name:
                    named = dataclasses.replace(
                        named, what=finding.what.replace(part.name.split(".")[-1], part.name)
                    )
                elif part.role == "output" and named.name != finding.name:
                    finding = dataclasses.replace(finding, what=f"the model's {finding.what}")
                    named = dataclasses.replace(named, what=finding.what)
                yield named
                yield from (self._named(explain.behind(finding), other) for other in later)

    def before_the_error(self, mode: str) -> tuple[int, Finding | None]:
        """Return how many values are torch's before the model raises, and where it has parted from them."""
        computed = [number for number, x in enumerate(self.ours.values) if x.site >= 0 and x.is_activation]
        self._evaluate(computed)
        outputs = [number for key, number in self.theirs.results.items() if Part(*key).role == "output"]  # type: ignore[misc]
        search = Search(self.theirs, self.ours, outputs, computed, 0)
        parting = search.formula()
        matched = sum(number in search.ours.partners for number in computed)
        if (
            parting is None
            or parting.ours is None
            or parting.theirs is None
            or parting.ours in search.ours.partners
        ):
            return matched, None
        shapes = self.ours.values[parting.ours].shape, self.theirs.values[parting.theirs].shape
        if np.prod(shapes[0]) == np.prod(shapes[1]):
            return matched, None
        detail = "The shape is {}, and {} in torch. Further on, the JAX model raises an error.".format(
            *shapes
        )
        return matched, self._named(
            Finding("the model", f"a shape in {mode} mode", "fault", detail=detail, question="form"), parting
        )


def until_the_error(whole: JaxPass, leaves: Values) -> Program:
    """Return the operations of a model that raises, as far as it gets."""

    def forward(weights: Any, arrays: Any, cotangents: Any) -> None:
        # An inner `jit` or `scan` would take its operations with it. The caller has the error already.
        with jax.disable_jit(), contextlib.suppress(Exception):
            whole.forward(weights, arrays)

    return Program(forward, *whole.arguments(leaves))
