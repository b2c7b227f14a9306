"""Trying a change of one JAX value, to see whether the values after it then agree with torch's.

This is how a report earns what it says. A line, a fix or a setting is named as the cause only after a trial
in which changing it has made the difference go away. No trial changes either trace.

Neither trace says which value of torch's stands for which of JAX's once they differ, nor how its axes are
ordered. So the pairs that correlate best are tried first.
"""

import itertools
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.rebuilding import Rebuilder
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import WEIGHTS, Trace, Value, ValueId
from jaxgrad.parity._draws.partners import Rearrangement, rearrangements
from jaxgrad.parity._float64.stepwise import Stored
from jaxgrad.parity._judge.tolerances import FLOOR, Locating

_SAMPLES = 4096  # So many elements are enough for a correlation.
_PARTNERS_OF_AN_OPERAND = 3
_TRIALS_FOR_ONE_SIDE = 2  # So many repairs are tried, to see whether only one side has an operation.

Arrays = dict[ValueId, Stored]


class Repair(NamedTuple):
    """A value of torch's that replaces one of JAX's.

    Attributes:
        torch_id: The value that is put in.
        jax_id: The one that it replaces.
        array: torch's elements, in JAX's shape and order.
        correlation: That of the two values, without its sign.
        rearrangement: How `array` was made from torch's.
        is_order_certain: The shapes, or the layout of the operation's input, leave only that way.
    """

    torch_id: ValueId
    jax_id: ValueId
    array: np.ndarray
    correlation: float
    rearrangement: Rearrangement | None
    is_order_certain: bool


class Fit(NamedTuple):
    """A `view` of torch's array that has JAX's order of elements, but not yet its shape."""

    correlation: float
    view: np.ndarray
    rearrangement: Rearrangement | None


def best_fit(torch_array: Stored, jax_array: Stored, proven: Rearrangement | None = None) -> Fit:
    """Return the order of torch's axes in which it correlates best with JAX's array.

    A `proven` one is taken if it is possible, since a wrong one can correlate better by chance.
    """
    in_torch = np.asarray(torch_array)
    in_jax = np.asarray(jax_array)
    positions = np.random.default_rng(0).integers(in_jax.size, size=_SAMPLES)

    def sampled(x: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(x.flat[positions]), -Locating.MASKED, Locating.MASKED)

    ways = rearrangements(in_torch.shape, in_jax.shape)
    if proven is not None and proven in ways:
        ways = [proven]
    jax_samples = sampled(in_jax)
    best = Fit(0.0, in_torch, None)
    for way in ways if in_jax.size > 1 else ():
        view = in_torch.reshape(way.shape).transpose(way.axes)
        with np.errstate(all="ignore"):
            correlation = abs(np.corrcoef(jax_samples, sampled(view))[0, 1])
        if correlation > best.correlation:
            best = Fit(correlation, view, way)
    return best


def _candidates(graph: Graph, root: ValueId) -> list[ValueId]:
    """Return the first floats from the root on. A rearranged value would only repeat its operand."""
    found = []
    for value_id in graph.descendants(root):
        value = graph.values[value_id]
        is_new = value_id == root or value.action != "move"
        if is_new and value.is_float and graph.is_candidate(value_id):
            found.append(value_id)
    return found[: Locating.CANDIDATES]


def _is_table(value: Value) -> bool:
    return value.sketch is not None and value.size > 1 and not value.is_activation


def _operands_of_call(graph: Graph, value_id: ValueId) -> set[ValueId]:
    call = graph.of_same_call(value_id)
    read = graph.parents_of(call).difference(call)
    return {x for x in read if graph.values[x].sketch is not None and graph.values[x].size > 1}


def _latest_partners(search: Search, torch_ids: Iterable[ValueId], jax_root: ValueId) -> set[ValueId]:
    before_root = search.jax_graph.ancestors([jax_root], lambda value_id: True)
    latest = set()
    for torch_id in filter(search.torch_graph.is_surely_matched, torch_ids):
        partners = before_root.intersection(search.torch_graph.partners[torch_id])
        latest.update(sorted(partners)[-_PARTNERS_OF_AN_OPERAND:])
    return latest


def _count_of_weights(graph: Graph, value_id: ValueId) -> int:
    return sum(operand.sources == WEIGHTS for operand in graph.operands(value_id))


def results_agree(jax_trace: JaxTrace, search: Search, replaced: Mapping[ValueId, Stored]) -> bool:
    """Return whether the search's targets agree with these values replaced. It takes no other sketches."""
    expected = [search.torch_graph.values[x].sketch for x in search.torch_graph.targets]
    arrays = jax_trace.arrays(search.jax_graph.targets, replaced).values()
    for sketch in filter(None, map(jax_trace.sketch_of, arrays)):
        if any(sketches.distance(x, sketch) <= FLOOR for x in filter(None, expected)):
            return True
    return False


class TorchActivations:
    """Tells whether torch has computed a value, other than those that are `left_out`."""

    def __init__(self, trace: Trace, left_out: Container[ValueId] = ()) -> None:
        rows = []
        for value_id, value in enumerate(trace.values):
            if value.is_activation and value.sketch and value.is_distinctive and value_id not in left_out:
                rows.append(value.sketch.statistics)
        self._rows = np.reshape(rows, (-1, sketches.LENGTH))

    def include(self, sketch: sketches.Sketch | None, within: float) -> bool:
        if sketch is None or not sketch.is_distinctive:
            return False
        return bool((sketches.distances(self._rows, sketch.statistics) <= within).any())


class Trials:
    """The arrays around one pair of roots, and the trials that can be made with them.

    Args:
        torch_trace: If it cannot fetch its arrays, the trials have only those that can be rebuilt.
        jax_trace: It has been evaluated.
        search: It has found the roots.
        roots: torch's and JAX's.
        replaced: The repairs that have been made so far.

    Attributes:
        torch_operands: The matched inputs of torch's root, and the other arrays that its call reads.
        jax_operands: JAX's last few values that have the elements of one of those.
    """

    def __init__(
        self,
        torch_trace: Trace,
        jax_trace: JaxTrace,
        search: Search,
        roots: tuple[ValueId, ValueId],
        replaced: Mapping[ValueId, Stored],
    ) -> None:
        torch_root, jax_root = roots
        self.torch_trace = torch_trace
        self.jax_trace = jax_trace
        self.search = search
        self.roots = roots
        self._replaced = replaced
        self._torch_root = torch_root
        self._jax_root = jax_root
        # It proves nothing to get again what torch had before the fault, as an earlier norm's result.
        earlier = [x for x in range(torch_root) if not self._is_in_call_of_root(x)]
        self._torch_activations = TorchActivations(torch_trace, {*earlier, *search.torch_graph.partners})
        self._torch_inputs = search.torch_graph.matched_inputs(torch_root)
        self._jax_inputs = sorted(search.jax_graph.matched_inputs(jax_root))
        self._candidates = _candidates(search.jax_graph, jax_root)

        # A trial runs only the window of values after the root, from the activations that flow into it.
        self.window = search.jax_graph.descendants(jax_root)[: Locating.WINDOW]
        into_window = search.jax_graph.activations_into(self.window)
        operands = _operands_of_call(search.torch_graph, torch_root) | self._torch_inputs
        self.jax_operands = _latest_partners(search, operands, jax_root)
        needed = {*into_window, *self._candidates, *self._jax_inputs, *self.jax_operands}
        self._jax_arrays = jax_trace.arrays(needed, replaced)
        self._known = {**replaced, **{x: self._jax_arrays[x] for x in into_window}}

        self._rebuilder = Rebuilder(torch_trace, jax_trace, search, self.window, replaced)
        self._fetch = torch_trace.fetch or self._rebuilder.fetch
        for_repairs = {*self._torch_inputs, *_candidates(search.torch_graph, torch_root)}
        fetched = self._fetch(for_repairs | operands)  # Each fetch runs torch again.
        self._torch_arrays = {x: a for x, a in fetched.items() if x in for_repairs and a.dtype == float}
        self.torch_operands = {x: a for x, a in fetched.items() if x in operands}
        self._axes_of_inputs = self._how_inputs_are_transposed()

    def _fetched(self, torch_ids: Collection[ValueId]) -> Arrays:
        return {torch_id: x for torch_id, x in self._fetch(torch_ids).items() if x.dtype == float}

    def jax_arrays(self, jax_ids: Collection[ValueId]) -> dict[ValueId, np.ndarray]:
        if missing := set(jax_ids).difference(self._jax_arrays):
            self._jax_arrays |= self.jax_trace.arrays(missing, self._replaced)
        return {jax_id: np.asarray(self._jax_arrays[jax_id]) for jax_id in jax_ids}

    def jax_array(self, jax_id: ValueId) -> np.ndarray:
        return self.jax_arrays([jax_id])[jax_id]

    # One trial

    def _could_come_to_agree(self, jax_id: ValueId) -> bool:
        graph = self.search.jax_graph
        is_computed = graph.is_candidate(jax_id) and graph.values[jax_id].action != "move"
        return is_computed and jax_id not in graph.partners

    def _computed_with(
        self, jax_id: ValueId, array: np.ndarray, wanted: Collection[ValueId]
    ) -> Iterator[Stored]:
        """Yield the `wanted` values of the window, as they are if this one is `array`."""
        affected = set(self.search.jax_graph.descendants(jax_id))
        given = {value_id: x for value_id, x in self._known.items() if value_id not in affected}
        for _, computed in self.jax_trace.continued(given | {jax_id: array}, wanted):
            yield computed

    def agrees_with(self, jax_id: ValueId, array: np.ndarray) -> bool:
        """Return whether one of the next values comes to agree with torch's, if this one is `array`."""
        within = self.search.within
        affected = self.search.jax_graph.descendants(jax_id)[1:]
        watched = [x for x in affected if x in self.window and self._could_come_to_agree(x)]
        put_in = self.jax_trace.sketch_of(array)
        for computed in self._computed_with(jax_id, array, watched[: Locating.CANDIDATES]):
            sketch = self.jax_trace.sketch_of(computed)
            if put_in is None or sketch is None:
                continue
            # Adding a bias of zeros, or dropping nothing, only repeats the value that was put in.
            is_new = sketches.distance(put_in, sketch) > within
            if is_new and self._torch_activations.include(sketch, within):
                return True
        return False

    def _works(self, repair: Repair) -> bool:
        return self.agrees_with(repair.jax_id, repair.array)

    def _settles(self, repair: Repair) -> bool:
        return results_agree(self.jax_trace, self.search, {**self._replaced, repair.jax_id: repair.array})

    def does_as_well(self, repair: Repair, later: Repair | None) -> bool:
        """Return whether it leads to the value that `later` puts in, or without that, to torch's results."""
        if later is None:
            return self._settles(repair)
        expected = self.torch_trace.values[later.torch_id].sketch
        (computed,) = self._computed_with(repair.jax_id, repair.array, [later.jax_id])
        sketch = self.jax_trace.sketch_of(computed)
        return bool(expected and sketch and sketches.distance(expected, sketch) <= self.search.within)

    def is_at_the_end(self, repair: Repair) -> bool:
        """Return whether it puts torch's result in the place of JAX's, which leaves nothing to differ."""
        return self.search.torch_graph.is_last(repair.torch_id) and self.search.jax_graph.is_last(
            repair.jax_id
        )

    # Which repairs to try

    def _how_inputs_are_transposed(self) -> set[tuple[int, ...]]:
        """Return the orders of axes that turn torch's inputs into JAX's. A result likely has the same."""
        orders = set()
        for torch_id in self._torch_inputs & self._torch_arrays.keys():
            for jax_id in self.search.torch_graph.partners_of([torch_id]).intersection(self._jax_inputs):
                fit = best_fit(self._torch_arrays[torch_id], self._jax_arrays[jax_id])
                if fit.rearrangement is not None and fit.correlation >= Locating.NEARLY_EQUAL:
                    orders.add(fit.rearrangement.axes)
        return orders

    def _repair(self, torch_id: ValueId, jax_id: ValueId) -> Repair:
        in_torch = self._torch_arrays[torch_id]
        in_jax = self._jax_arrays[jax_id]
        fit = best_fit(in_torch, in_jax)
        ways = rearrangements(in_torch.shape, in_jax.shape)
        if len(ways) > 1 and fit.correlation <= Locating.CORRELATED:
            # Values that are hardly alike do not show how to order torch's axes.
            ways = [way for way in ways if way.axes in self._axes_of_inputs]
            if len(ways) == 1:
                fit = best_fit(in_torch, in_jax, ways[0])
        array = fit.view.reshape(in_jax.shape)
        return Repair(torch_id, jax_id, array, fit.correlation, fit.rearrangement, len(ways) == 1)

    def _is_before_its_bias(self, jax_id: ValueId) -> bool:
        graph = self.search.jax_graph

        def adds_a_weight(value_id: ValueId) -> bool:
            return graph.values[value_id].action == "sum" and _count_of_weights(graph, value_id) > 0

        is_product = graph.values[jax_id].action == "product" and _count_of_weights(graph, jax_id) > 0
        return is_product and any(map(adds_a_weight, graph.children(jax_id)))

    def _proposals(self, torch_ids: Sequence[ValueId], jax_ids: Sequence[ValueId]) -> Iterator[Repair]:
        """Yield the repairs among these values. The smallest changes, nearest to the fault, come first."""
        ranks = {}
        for jax_place, jax_id in enumerate(jax_ids):
            jax_array = np.asarray(self._jax_arrays[jax_id])
            fitting = [x for x in torch_ids if self._torch_arrays[x].size == jax_array.size]
            if self._is_before_its_bias(jax_id):
                # A bias that is added twice would go unseen in a spread, and show as a fault after it.
                fitting = [x for x in fitting if _count_of_weights(self.search.torch_graph, x) < 2]
            for torch_place, torch_id in enumerate(fitting):
                correlation = round(best_fit(self._torch_arrays[torch_id], jax_array).correlation, 9)
                if correlation > Locating.CORRELATED:
                    ranks[torch_id, jax_id] = -correlation
                else:  # That is chance, so only their nearness to the roots counts.
                    ranks[torch_id, jax_id] = torch_place + jax_place
        for torch_id, jax_id in sorted(ranks, key=lambda ids: (ranks[ids], ids)):
            # Keeping each fit from above would keep all the arrays in memory.
            yield self._repair(torch_id, jax_id)

    def _first_working(self, torch_ids: Sequence[ValueId], jax_ids: Sequence[ValueId]) -> Repair | None:
        likeliest = itertools.islice(self._proposals(torch_ids, jax_ids), _TRIALS_FOR_ONE_SIDE)
        working = filter(self._works, likeliest)
        # A loss may take torch's operations in another order, which passes `_works` too. So in a loop, whose
        # trace has kept its arrays, the results have to agree as well.
        return next(filter(self._settles, working) if self.torch_trace.kept else working, None)

    # Where the fault ends

    def earliest_working(self) -> Repair | None:
        """Return the earliest repair that works. Once one does, only earlier ones are tried."""
        torch_ids = list(self._torch_arrays)
        jax_ids = self._candidates
        best = None
        tried = set()
        for _ in range(Locating.TRIALS):
            untried = (x for x in self._proposals(torch_ids, jax_ids) if (x.torch_id, x.jax_id) not in tried)
            if (repair := next(untried, None)) is None:
                break
            tried.add((repair.torch_id, repair.jax_id))
            if self._works(repair):
                best = repair
                torch_ids = [x for x in torch_ids if x <= repair.torch_id]
                jax_ids = [x for x in jax_ids if x < repair.jax_id]
            elif best is not None:
                break
        if best is not None and self._is_in_call_of_root(best.torch_id):
            return best
        # A later repair works as well, but it would cover up any fault that lies between the two.
        return self._working_in_call_of_root(jax_ids, tried) or best

    def _working_in_call_of_root(
        self, jax_ids: Sequence[ValueId], tried: Container[tuple[ValueId, ValueId]]
    ) -> Repair | None:
        in_first_call = [x for x in self._torch_arrays if self._is_in_call_of_root(x)]
        untried = (x for x in self._proposals(in_first_call, jax_ids) if (x.torch_id, x.jax_id) not in tried)
        return next(filter(self._works, itertools.islice(untried, Locating.TRIALS // 2)), None)

    def _is_in_call_of_root(self, torch_id: ValueId) -> bool:
        values = self.torch_trace.values
        return values[torch_id].call_index == values[self._torch_root].call_index

    def slightest(self) -> Repair | None:
        """Return a repair that hardly changes its value. None is seen to work if a fault follows at once."""
        repair = next(self._proposals(list(self._torch_arrays), self._candidates), None)
        if repair is None or repair.correlation < Locating.NEARLY_EQUAL:
            return None
        in_torch = self.torch_trace.values[repair.torch_id].sketch
        in_jax = self.jax_trace.values[repair.jax_id].sketch
        if in_torch is None or in_jax is None:
            return None
        return repair if sketches.distance(in_torch, in_jax) < Locating.UNRELATED else None

    # What the fault is

    def input_shapes(self) -> set[tuple[int, ...]]:
        """Return the shapes in which JAX's root gets its activations."""
        inputs = self.search.jax_graph.with_origins(set(self._jax_inputs))
        return {self.jax_trace.values[x].shape for x in inputs}

    def has_same_inputs(self) -> bool:
        """Return whether the two roots are computed from the same values."""
        is_same_count = len(self._jax_inputs) == len(self._torch_inputs)
        return is_same_count and self.search.jax_graph.partners_of(self._jax_inputs) >= self._torch_inputs

    def starts_from_same_values(self, repair: Repair) -> bool:
        """Return whether JAX's value comes from all that torch's does. If not, it has a wrong operand."""
        jax_graph = self.search.jax_graph
        call_index = self.torch_trace.values[repair.torch_id].call_index

        def is_part_of_the_operation(jax_id: ValueId) -> bool:
            if not jax_graph.is_surely_matched(jax_id) or self.jax_trace.is_same_line(jax_id, repair.jax_id):
                return True
            return any(
                self.torch_trace.values[x].call_index == call_index for x in jax_graph.partners[jax_id]
            )

        operation = jax_graph.ancestors([repair.jax_id], is_part_of_the_operation)
        in_jax = jax_graph.partners_of(jax_graph.parents_of(operation))
        torch_graph = self.search.torch_graph
        read = torch_graph.parents_of(torch_graph.of_same_call(repair.torch_id))
        masks = [x for x in read if torch_graph.values[x].call_index != call_index and torch_graph.is_mask(x)]
        has_same_masks = all(x in torch_graph.partners for x in masks)
        return has_same_masks and in_jax >= torch_graph.matched_inputs(repair.torch_id)

    def has_extra_operation(self) -> bool:
        """Only JAX has the operation, if the sides agree again once its input stands for its result."""
        if self.search.torch_graph.masks_its_terms(self._torch_root):  # Such a call sums its input too.
            return False
        inputs = []
        for torch_id in self._torch_inputs & self._torch_arrays.keys():
            # Repeating a value keeps its match, and is an operation of torch's all the same.
            same = self.search.torch_graph.partners_of([torch_id]).intersection(self._jax_inputs)
            if any(self._jax_arrays[x].size == self._torch_arrays[torch_id].size for x in same):
                inputs.append(torch_id)
        return self._first_working(sorted(inputs), self._candidates) is not None

    def is_settled_by_dividing(self, jax_id: ValueId | None, factor: float | None) -> bool:
        """Return whether the sides agree again without this factor on the value."""
        if jax_id is None or factor is None:
            return False
        return self.search.jax_graph.is_last(jax_id) or self.agrees_with(
            jax_id, self.jax_array(jax_id) / factor
        )

    def missing_operation(self) -> Repair | None:
        """Only torch has an operation, if JAX's next one is right once it is given that one's result."""
        # A mask that hides too little would pass this test too.
        if any(map(_is_table, self.search.jax_graph.operands(self._jax_root))):
            return None
        results = [x for x in self._torch_arrays if x not in self._torch_inputs]
        inputs = [x for x in self._jax_inputs if self._jax_arrays[x].dtype == float]
        return self._first_working(results, inputs)

    def does_fix_give_torchs_result(self, call_index: int) -> bool:
        """Run the fix for torch's call on JAX's own values."""
        graph = self.search.torch_graph
        result = max(x for x in graph.relevant if graph.values[x].call_index == call_index)
        return bool(self._rebuilder.results_of_fix(call_index, [result]))

    def works_with_result_of(self, call_index: int, jax_ids: Iterable[ValueId]) -> bool:
        """Return whether the sides agree once a result of torch's call replaces one of these values."""
        graph = self.search.torch_graph
        of_the_call = {x for x in graph.relevant if graph.values[x].call_index == call_index}
        results = [
            x for x in of_the_call if x in graph.targets or not of_the_call.issuperset(graph.children(x))
        ]
        arrays = {x: self._torch_arrays[x] for x in results if x in self._torch_arrays}
        arrays = arrays or self._fetched(results)
        repairs = itertools.islice(self._in_each_order(arrays, list(jax_ids)), Locating.TRIALS)
        return any(self.is_at_the_end(repair) or self._works(repair) for repair in repairs)

    def _in_each_order(self, torch_arrays: Arrays, jax_ids: Sequence[ValueId]) -> Iterator[Repair]:
        for jax_id, (torch_id, array) in itertools.product(jax_ids, torch_arrays.items()):
            shape = self.jax_trace.values[jax_id].shape
            for way in rearrangements(array.shape, shape):
                repair = Repair(torch_id, jax_id, way.for_jax(np.asarray(array), shape), 0.0, way, False)
                if self.starts_from_same_values(repair):
                    yield repair
