"""Finding a value whose gradient only one side cuts off.

A *stop* is a `detach`, a `no_grad` block or a `stop_gradient`. Where it stands means little, since these two
lines have the same gradient:

    target = (reward + 0.99 * q).detach()
    target = reward + 0.99 * stop_gradient(q)

So a stop counts only if a gradient flows through the same value on the other side. And it is the cause only
if that side's first gradient without a match is one that the stop would have cut off.
"""

from collections.abc import Collection, Iterable

from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.trace import WEIGHTS, Trace, Value, ValueId

_SLOPE_DEPTH = 3  # JAX computes the slope of an operation in up to so many steps from its forward values.


class GradientFlow:
    """Where gradients can flow in one side's forward pass."""

    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.graph = graph
        self._forward = [x for x, value in enumerate(graph.values) if not value.order]
        self._children: dict[ValueId, list[ValueId]] = {}
        self._has_slope: set[ValueId] = set()
        """The values that depend on something that gets a gradient, with no stop in between."""
        for value_id in self._forward:
            value = graph.values[value_id]
            for parent in value.parents:
                self._children.setdefault(parent, []).append(value_id)
            if self._has_own_slope(value, trace.has_input_gradients):
                self._has_slope.add(value_id)

        self._flowing: set[ValueId] = set()
        """Those of them that are not only used through stops."""
        for value_id in sorted(self._has_slope, reverse=True):
            children = self._children.get(value_id)
            if not children or not self._flowing.isdisjoint(children):
                self._flowing.add(value_id)

    def _has_own_slope(self, value: Value, has_input_gradients: bool) -> bool:
        if not (value.is_float or value.is_complex):
            return False
        if value.action == "leaf":
            return value.sources == WEIGHTS or (has_input_gradients and bool(value.sources & WEIGHTS))
        return value.action != "stop" and not self._has_slope.isdisjoint(value.parents)

    def leave_out_what_has_no_gradient(self) -> None:
        """Under torch's `no_grad` nothing flows, though there is no stop. Its trace shows that otherwise.

        There each gradient belongs to the call that it is of.
        """
        differentiated_calls = {value.call_index for value in self.graph.values if value.order}
        differentiated: set[ValueId] = set()
        passed_on: set[ValueId] = set()  # A leaf, or a sum of leaves, needs nothing in the backward pass.
        for value_id in sorted(self._has_slope):
            value = self.graph.values[value_id]
            sloped = self._has_slope.intersection(value.parents)
            if value.action in ("leaf", "move", "sum") and sloped <= passed_on:
                passed_on.add(value_id)
            elif value.call_index in differentiated_calls or not differentiated.isdisjoint(sloped):
                differentiated.add(value_id)
        self._flowing &= differentiated | passed_on

    def lone_stops(self, other: "GradientFlow") -> list[ValueId]:
        """Return the stops that cut off a gradient which flows on the `other` side."""
        stops = []
        for value_id in self._forward:
            value = self.graph.values[value_id]
            if value.action != "stop" or self._has_slope.isdisjoint(value.parents):
                continue
            partners = self.graph.partners.get(value_id, ())
            if any(other.graph.values[x].action == "stop" for x in partners):
                # Both sides stop it somewhere. But one may stop all its uses, and the other only some.
                is_lone = self._flowing.isdisjoint(value.parents) and other._flows_on_from(partners)
            else:
                is_lone = not partners or not other._flowing.isdisjoint(partners)
            if is_lone:
                stops.append(value_id)
        return stops

    def _flows_on_from(self, value_ids: Collection[ValueId]) -> bool:
        """Return whether a gradient flows to them from a value that both sides compute."""
        later = self.users_of(self._flowing.intersection(value_ids))
        later = [x for x in (*later, *self.users_of(later)) if x in self._flowing and x not in value_ids]
        return any(map(self.graph.is_surely_matched, later))

    def users_of(self, value_ids: Iterable[ValueId]) -> list[ValueId]:
        return sorted({child for value_id in value_ids for child in self._children.get(value_id, ())})

    def _affected_by(self, stop: ValueId) -> set[ValueId]:
        """Return the values that have no gradient because of the stop, and the first ones that use them."""
        affected = {stop}
        waiting = [stop]
        while waiting:
            for child in self.users_of([waiting.pop()]):
                if child not in affected and child not in self._has_slope:
                    waiting.append(child)
                affected.add(child)
        return affected

    def _forward_values_near(self, gradient: ValueId) -> set[ValueId]:
        """A gradient is computed from the forward values of its call, which JAX's trace has as operands."""
        if of_the_call := self.graph.forward_values(gradient):
            inputs = self.graph.matched_inputs(of_the_call[-1])
            return {*of_the_call, *self.graph.parents_of(of_the_call), *inputs}
        near = set(self.graph.descendants(gradient)[:_SLOPE_DEPTH])
        for _ in range(_SLOPE_DEPTH):
            unmatched = [x for x in near if not self.graph.is_surely_matched(x) or self.graph.values[x].order]
            near |= {x for x in self.graph.parents_of(unmatched) if not self.graph.values[x].order}
        return near

    def stop_of(self, other: "GradientFlow", gradients: Iterable[ValueId]) -> tuple[ValueId, ValueId] | None:
        """Return a lone stop, and the one of the `other` side's gradients that it cuts off."""
        reach = {}
        for stop in reversed(self.lone_stops(other)):
            around = self._affected_by(stop) | self.graph.matched_inputs(stop)
            reach[stop] = self.graph.recent_partners(stop) | self.graph.partners_of(around)
        for gradient in gradients if reach else ():
            near = other._forward_values_near(gradient)
            for stop, values in reach.items():
                if not near.isdisjoint(values):
                    return stop, gradient
        return None
