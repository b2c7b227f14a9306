"""Testing where a fault lies by putting torch's value in place of JAX's, and going on past it.

The search only finds where the values begin to differ. Suppose that a port has the wrong GELU, and further on
the wrong `eps` in a norm:

    g = jax.nn.gelu(h)      the search ends somewhere in here
    y = g @ w
    z = norm(y)

A *repair* gives JAX torch's `g`. If `y` then agrees with torch's, the repair works: the fault lies before
`g`, and nowhere between `g` and `y`. With the repair left in place, here and in every layer that runs the
same line, the next search finds the norm.
"""

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import operands, remedies
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import Trace, Value, ValueId
from jaxgrad.parity._cause.trials import Arrays, Repair, TorchActivations, Trials, best_fit, results_agree
from jaxgrad.parity._cause.wrong_operand import at_operand, wrong_operand
from jaxgrad.parity._draws.partners import Rearrangement
from jaxgrad.parity._float64.stepwise import Stored
from jaxgrad.parity._judge.tolerances import Locating

_LEEWAY = 100  # A fault may make its value so many times less like torch's when it recurs.


def _later_runs(trace: Trace, first: ValueId) -> list[ValueId]:
    """Return `first`, and the value in its place from each later time that its line of torch code runs."""
    origins: list[Hashable] = []
    made_by_call: collections.Counter[int] = collections.Counter()
    for value in trace.values:
        made_by_call[value.call_index] += 1
        at = trace.calls[value.call_index].location if value.has_call else None
        origins.append(at and (at.file, at.line, at.operation, made_by_call[value.call_index]))
    return [value_id for value_id in range(first, len(origins)) if origins[value_id] == origins[first]]


def _depth(value: Value, depths: Mapping[ValueId, int]) -> int:
    """Return how many operations lie between a value and the last ones that agree, whose depth is 0."""
    if not value.is_activation:
        return 0
    return 1 + max((depths.get(parent, 0) for parent in value.parents), default=0)


def _blames_the_root(trials: Trials, place: Divergence) -> bool:
    """Return False if the sketches have already shown a value before the root to be wrong."""
    return place.jax_id in trials.window and not place.is_reordered


def _to_go_on_with(place: Divergence, repair: Repair | None) -> Repair | None:
    if repair is None:
        return None
    # Once the order of the elements is wrong, likeness no longer shows how to lay torch's value out.
    is_alike = repair.correlation > Locating.CORRELATED and not place.is_reordered
    return repair if is_alike or repair.is_order_certain else None


class _Recurrence(NamedTuple):
    """A repair that has been made, and is to be made again wherever its fault recurs, as in each layer.

    Attributes:
        start: The `JaxTrace.origin` of JAX's root.
        end: That of the value that is replaced.
        depth: That value's `_depth`. A deeper one has another fault before it.
        unused: The values of torch's that may still replace one.
        rearrangement: That with which the repair has worked.
        correlation: That of its two values. The same fault changes later values about as much.
    """

    start: Hashable
    end: Hashable
    depth: int
    unused: Arrays
    rearrangement: Rearrangement | None
    correlation: float

    def take_replacement(self, jax_array: np.ndarray) -> np.ndarray | None:
        """Return the unused value that is most like this one, if any is like it. It then counts as used."""
        fits = {}
        for torch_id, torch_array in self.unused.items():
            if torch_array.size == jax_array.size:
                fits[torch_id] = best_fit(torch_array, jax_array, self.rearrangement)
        best = max(fits, key=lambda torch_id: fits[torch_id].correlation, default=None)
        leeway = max(_LEEWAY * (1 - self.correlation), 1 - Locating.NEARLY_EQUAL)
        if best is None or fits[best].correlation <= max(1 - leeway, Locating.CORRELATED):
            return None
        del self.unused[best]
        return fits[best].view.reshape(jax_array.shape)


class _RepairedRun:
    """Sees JAX's values as they are computed again, and replaces those that a known fault has spoiled."""

    def __init__(self, repairs: "Repairs", search: Search) -> None:
        self._repairs = repairs
        self._trace = repairs.jax_trace
        self._within = search.within
        self._reconverges = search.jax_graph.reconverges_at(search.jax_graph.partners)
        # These two have only the values that are wrong.
        self._depths: dict[ValueId, int] = {}
        self._paths: dict[ValueId, set[Hashable]] = {}
        """The origins of a value, and of all that it has come from since the sides last agreed."""

    def _is_wrong(self, value_id: ValueId) -> bool:
        value = self._trace.values[value_id]
        # A value that has reconverged is right, even if torch has none like it.
        if not value.is_activation or self._reconverges(value_id):
            return False
        return not self._repairs.torch_activations.include(value.sketch, self._within)

    def replacement(self, value_id: ValueId, array: Stored) -> np.ndarray | None:
        replaced = self._repairs.replaced
        if value_id in replaced:
            return np.asarray(replaced[value_id])
        if not self._is_wrong(value_id):
            return None
        value = self._trace.values[value_id]
        origin = self._trace.origin(value_id)
        depth = _depth(value, self._depths)
        path = {origin}.union(*(self._paths.get(parent, ()) for parent in value.parents))
        for known in self._repairs.recurrences:
            if known.end == origin and known.start in path and depth <= known.depth:
                repaired = known.take_replacement(np.asarray(array))
                if repaired is not None:
                    replaced[value_id] = self._trace.program.stepwise().disk.keep(repaired)
                    self._repairs.recurred.add(value_id)
                    return repaired
        self._depths[value_id] = depth
        self._paths[value_id] = path
        return None


class Repairs:
    """The repairs of one pair of traces. Call `tested` and `go_on` in turn, with a new search each time.

    Attributes:
        jax_trace: `go_on` changes its sketches. If others need it as it is, pass a `copy` of it.
        replaced: The values of JAX's that have been replaced, each with its new array.
        recurred: Those of them that were replaced without a trial, since a known fault seemed to recur.
    """

    def __init__(self, torch_trace: Trace, jax_trace: JaxTrace) -> None:
        self.torch_trace = torch_trace
        self.jax_trace = jax_trace
        self.torch_activations = TorchActivations(torch_trace)
        self.recurrences: list[_Recurrence] = []
        self.replaced: Arrays = {}
        self.recurred: set[ValueId] = set()

    def tested(self, search: Search, place: Divergence) -> tuple[Divergence, Repair | None]:
        """Return the place with what the trials have shown, and the repair after which to go on, if any."""
        place, repair = self._tried(search, place)
        return operands.with_operands(self.torch_trace, self.jax_trace, search, place), repair

    def _on_one_side(self, trials: Trials, search: Search, place: Divergence) -> Divergence:
        """Say so in the place, if only one side has an operation there."""
        if trials.has_extra_operation():
            return place._replace(only_in="JAX", factor=None)
        idle = operands.idle_selection(self.torch_trace, self.jax_trace, search, trials.roots)
        if idle is not None:
            place = place.suspecting_first([idle, *search.tables_of(idle), trials.roots[1]])
            return place._replace(jax_id=idle, is_tested=False)
        if (missing := trials.missing_operation()) is not None:
            place = place.suspecting_first([missing.jax_id])
            return place._replace(torch_id=missing.torch_id, only_in="torch", is_tested=False)
        return place

    def _tried(self, search: Search, place: Divergence) -> tuple[Divergence, Repair | None]:
        torch_root, jax_root = place.roots
        if place.is_at_a_stop:
            return place, None
        if search.order:  # A backward pass is never repaired.
            return remedies.with_call_of_gradient(self.torch_trace, self.jax_trace, search, place), None
        if jax_root is None:
            return remedies.with_last_call(self.torch_trace, search, place), None
        if torch_root is None:
            return place, None
        trials = Trials(self.torch_trace, self.jax_trace, search, (torch_root, jax_root), self.replaced)

        working = trials.earliest_working()
        if working is not None and not search.torch_graph.is_in_a_loss(torch_root):
            place = search.narrowed(torch_root, jax_root, end=working.jax_id)
            place = place._replace(is_tested=trials.has_same_inputs())
        place = self._on_one_side(trials, search, place)
        if not trials.is_settled_by_dividing(place.jax_id, place.factor):
            place = place._replace(factor=None)
        if _blames_the_root(trials, place) and (operand := wrong_operand(trials, working)) is not None:
            return at_operand(trials, place, operand), _to_go_on_with(place, working) or operand.repair
        repair = working or trials.slightest()
        return remedies.with_remedy(trials, place, repair), _to_go_on_with(place, repair)

    def _recurrence(self, search: Search, jax_root: ValueId, repair: Repair) -> _Recurrence:
        depths: dict[ValueId, int] = {}
        for value_id in search.jax_graph.relevant:
            is_matched = value_id in search.jax_graph.partners
            depths[value_id] = 0 if is_matched else _depth(self.jax_trace.values[value_id], depths)
        runs = _later_runs(self.torch_trace, repair.torch_id)
        fetch = self.torch_trace.fetch
        unused = fetch(runs) if fetch is not None and len(runs) > 1 else {}
        unused.pop(repair.torch_id, None)
        start = self.jax_trace.origin(jax_root)
        end = self.jax_trace.origin(repair.jax_id)
        return _Recurrence(
            start, end, depths[repair.jax_id], unused, repair.rearrangement, repair.correlation
        )

    def go_on(self, search: Search, jax_root: ValueId, repair: Repair) -> bool:
        """Make the repair, and the same one wherever the fault recurs.

        Returns:
            False if the results then agree. Otherwise JAX's values have been sketched anew.
        """
        self.recurrences.append(self._recurrence(search, jax_root, repair))
        self.replaced[repair.jax_id] = repair.array
        may_recur = any(known.unused for known in self.recurrences)
        if not may_recur and results_agree(self.jax_trace, search, self.replaced):
            return False
        self.jax_trace.sketch_again(_RepairedRun(self, search).replacement)
        return True
