"""Testing where a fault lies by putting torch's value in place of JAX's, and going on past it.

The search only finds where the values begin to differ. Suppose that a port has the wrong GELU, and further on
the wrong `eps` in a norm:

    g = jax.nn.gelu(h)      the search ends somewhere in here
    y = g @ w
    z = norm(y)

A *repair* gives JAX torch's `g`. If `y` then agrees with torch's, the repair works: the fault lies before
`g`, and nowhere between `g` and `y`. With the repair left in place, here and in every layer that runs the
same line, the next search finds the norm.

Neither trace says which value of torch's stands for which of JAX's once they differ, nor how its axes are
ordered. So the pairs that correlate best are tried first.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import Trace, Value, ValueId
from jaxgrad.parity._draws.partners import Rearrangement, rearrangements
from jaxgrad.parity._float64.stepwise import Stored
from jaxgrad.parity._judge.tolerances import Locating

_SAMPLES = 4096  # So many elements are enough for a correlation.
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
    """

    torch_id: ValueId
    jax_id: ValueId
    array: np.ndarray
    correlation: float
    rearrangement: Rearrangement | None


class _Fit(NamedTuple):
    """A `view` of torch's array that has JAX's order of elements, but not yet its shape."""

    correlation: float
    view: np.ndarray
    rearrangement: Rearrangement | None


def _best_fit(torch_array: Stored, jax_array: Stored, proven: Rearrangement | None = None) -> _Fit:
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
    best = _Fit(0.0, in_torch, None)
    for way in ways:
        view = in_torch.reshape(way.shape).transpose(way.axes)
        with np.errstate(all="ignore"):
            correlation = abs(np.corrcoef(jax_samples, sampled(view))[0, 1])
        if correlation > best.correlation:
            best = _Fit(correlation, view, way)
    return best


def _candidates(graph: Graph, root: ValueId) -> list[ValueId]:
    """Return the first float arrays from the root on. A rearranged value would only repeat its operand."""
    found = []
    for value_id in graph.descendants(root):
        value = graph.values[value_id]
        is_new = value_id == root or value.action != "move"
        if is_new and value.is_float and value.size > 1 and graph.is_candidate(value_id):
            found.append(value_id)
    return found[: Locating.CANDIDATES]


class _TorchActivations:
    """Tells whether torch has computed a value."""

    def __init__(self, trace: Trace) -> None:
        rows = [
            x.sketch.statistics for x in trace.values if x.is_activation and x.sketch and x.is_distinctive
        ]
        self._rows = np.reshape(rows, (-1, sketches.LENGTH))

    def include(self, sketch: sketches.Sketch | None, within: float) -> bool:
        if sketch is None or not sketch.is_distinctive:
            return False
        return bool((sketches.distances(self._rows, sketch.statistics) <= within).any())


class _Experiment:
    """The arrays around one pair of roots, on which repairs are tried without changing either trace."""

    def __init__(self, repairs: "Repairs", search: Search, torch_root: ValueId, jax_root: ValueId) -> None:
        assert repairs.torch_trace.fetch is not None
        self._jax_trace = repairs.jax_trace
        self._torch_activations = repairs.torch_activations
        self._search = search
        self._jax_root = jax_root
        self._torch_inputs = search.torch_graph.matched_inputs(torch_root)
        self._jax_inputs = sorted(search.jax_graph.matched_inputs(jax_root))
        self._candidates = _candidates(search.jax_graph, jax_root)

        # A trial runs only the window of values after the root, from the activations that flow into it.
        self._window = search.jax_graph.descendants(jax_root)[: Locating.WINDOW]
        into_window = search.jax_graph.activations_into(self._window)
        wanted = {*into_window, *self._candidates, *self._jax_inputs}
        self._jax_arrays = self._jax_trace.arrays(wanted, repairs.replaced)
        self._known = repairs.replaced | {x: self._jax_arrays[x] for x in into_window}

        fetched = repairs.torch_trace.fetch(
            [*self._torch_inputs, *_candidates(search.torch_graph, torch_root)]
        )
        self._torch_arrays: Arrays = {value_id: x for value_id, x in fetched.items() if x.dtype == float}

    def _proposals(self, torch_ids: Sequence[ValueId], jax_ids: Sequence[ValueId]) -> Iterator[Repair]:
        """Yield the repairs among these values. The smallest changes, nearest to the fault, come first."""
        correlations = {}
        for jax_id in jax_ids:
            jax_array = np.asarray(self._jax_arrays[jax_id])
            for torch_id in torch_ids:
                if self._torch_arrays[torch_id].size == jax_array.size:
                    fit = _best_fit(self._torch_arrays[torch_id], jax_array)
                    correlations[torch_id, jax_id] = round(fit.correlation, 9)
        for torch_id, jax_id in sorted(correlations, key=lambda ids: (-correlations[ids], ids)):
            # Keeping each fit from above would keep all the arrays in memory.
            fit = _best_fit(self._torch_arrays[torch_id], self._jax_arrays[jax_id])
            array = fit.view.reshape(self._jax_arrays[jax_id].shape)
            yield Repair(torch_id, jax_id, array, fit.correlation, fit.rearrangement)

    def _could_come_to_agree(self, jax_id: ValueId) -> bool:
        graph = self._search.jax_graph
        is_computed = graph.is_candidate(jax_id) and graph.values[jax_id].action != "move"
        return is_computed and jax_id not in graph.partners

    def _works(self, repair: Repair) -> bool:
        """Return whether one of the next values comes to agree with torch's through this repair."""
        within = self._search.within
        affected = set(self._search.jax_graph.descendants(repair.jax_id)) - {repair.jax_id}
        watched = [x for x in self._window if x in affected and self._could_come_to_agree(x)]
        given = {value_id: x for value_id, x in self._known.items() if value_id not in affected}
        given[repair.jax_id] = repair.array
        put_in = self._jax_trace.sketch_of(repair.array)
        for _, array in self._jax_trace.continued(given, watched[: Locating.CANDIDATES]):
            sketch = self._jax_trace.sketch_of(array)
            if put_in is None or sketch is None:
                continue
            # Adding a bias of zeros, or dropping nothing, only repeats the value that was put in.
            is_new = sketches.distance(put_in, sketch) > within
            if is_new and self._torch_activations.include(sketch, within):
                return True
        return False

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
        return best

    def slightest(self) -> Repair | None:
        """Return a repair that hardly changes its value. None is seen to work if a fault follows at once."""
        repair = next(self._proposals(list(self._torch_arrays), self._candidates), None)
        if repair is None or repair.correlation < Locating.NEARLY_EQUAL:
            return None
        in_torch = self._search.torch_graph.values[repair.torch_id].sketch
        in_jax = self._jax_trace.values[repair.jax_id].sketch
        if in_torch is None or in_jax is None:
            return None
        return repair if sketches.distance(in_torch, in_jax) < Locating.UNRELATED else None

    def has_same_inputs(self) -> bool:
        """Return whether the two roots are computed from the same values."""
        is_same_count = len(self._jax_inputs) == len(self._torch_inputs)
        return is_same_count and self._search.jax_graph.partners_of(self._jax_inputs) >= self._torch_inputs

    def _first_working(self, torch_ids: Sequence[ValueId], jax_ids: Sequence[ValueId]) -> Repair | None:
        likeliest = itertools.islice(self._proposals(torch_ids, jax_ids), _TRIALS_FOR_ONE_SIDE)
        return next(filter(self._works, likeliest), None)

    def has_extra_operation(self) -> bool:
        """Only JAX has the operation, if the sides agree again once torch's input stands for its result."""
        inputs = [x for x in self._torch_arrays if x in self._torch_inputs]
        return self._first_working(inputs, self._candidates) is not None

    def missing_operation(self) -> Repair | None:
        """Only torch has an operation, if JAX's next one is right once it is given that one's result."""
        # A mask that hides too little would pass this test too.
        if any(map(_is_table, self._search.jax_graph.operands(self._jax_root))):
            return None
        results = [x for x in self._torch_arrays if x not in self._torch_inputs]
        inputs = [x for x in self._jax_inputs if self._jax_arrays[x].dtype == float]
        return self._first_working(results, inputs)


def _is_table(value: Value) -> bool:
    return value.sketch is not None and value.size > 1 and not value.is_activation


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


class _Recurrence(NamedTuple):
    """A repair that has been made, and is to be made again wherever its fault recurs, as in each layer.

    Attributes:
        start: The `JaxTrace.origin` of JAX's root.
        end: That of the value that is replaced.
        depth: That value's `_depth`. A deeper one has another fault before it.
        unused: The values of torch's that may still replace one.
        rearrangement: That with which the repair has worked.
    """

    start: Hashable
    end: Hashable
    depth: int
    unused: Arrays
    rearrangement: Rearrangement | None

    def take_replacement(self, jax_array: np.ndarray) -> np.ndarray | None:
        """Return the unused value that is most like this one, if any is like it. It then counts as used."""
        fits = {}
        for torch_id, torch_array in self.unused.items():
            if torch_array.size == jax_array.size:
                fits[torch_id] = _best_fit(torch_array, jax_array, self.rearrangement)
        best = max(fits, key=lambda torch_id: fits[torch_id].correlation, default=None)
        if best is None or fits[best].correlation <= Locating.CORRELATED:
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
                    return repaired
        self._depths[value_id] = depth
        self._paths[value_id] = path
        return None


class Repairs:
    """The repairs of one pair of traces. Call `tested` and `go_on` in turn, with a new search each time.

    Attributes:
        jax_trace: `go_on` changes its sketches. If others need it as it is, pass a `copy` of it.
        replaced: The values of JAX's that have been replaced, each with its new array.
    """

    def __init__(self, torch_trace: Trace, jax_trace: JaxTrace) -> None:
        self.torch_trace = torch_trace
        self.jax_trace = jax_trace
        self.torch_activations = _TorchActivations(torch_trace)
        self.recurrences: list[_Recurrence] = []
        self.replaced: Arrays = {}

    def tested(self, search: Search, divergence: Divergence) -> tuple[Divergence, Repair | None]:
        """Return the place with what the trials have shown, and the repair after which to go on, if any."""
        torch_root, jax_root = divergence.roots
        # A recording has only the sketches of torch's values, and a backward pass is never repaired.
        if self.torch_trace.fetch is None or search.order or torch_root is None or jax_root is None:
            return divergence, None
        experiment = _Experiment(self, search, torch_root, jax_root)

        repair = experiment.earliest_working()
        if repair is None:
            repair = experiment.slightest()
        else:
            divergence = search.narrowed(torch_root, jax_root, end=repair.jax_id)
            divergence = divergence._replace(is_tested=experiment.has_same_inputs())
            if repair.correlation <= Locating.CORRELATED:
                repair = None  # Values that are hardly alike do not show how to order torch's axes.

        if experiment.has_extra_operation():
            divergence = divergence._replace(only_in="JAX", factor=None)
        elif (missing := experiment.missing_operation()) is not None:
            divergence = divergence.suspecting_first([missing.jax_id])
            divergence = divergence._replace(torch_id=missing.torch_id, only_in="torch", is_tested=False)
        return divergence, repair

    def _recurrence(self, search: Search, jax_root: ValueId, repair: Repair) -> _Recurrence:
        assert self.torch_trace.fetch is not None
        depths: dict[ValueId, int] = {}
        for value_id in search.jax_graph.relevant:
            is_matched = value_id in search.jax_graph.partners
            depths[value_id] = 0 if is_matched else _depth(self.jax_trace.values[value_id], depths)
        runs = _later_runs(self.torch_trace, repair.torch_id)
        unused = self.torch_trace.fetch(runs) if len(runs) > 1 else {}
        unused.pop(repair.torch_id, None)
        start = self.jax_trace.origin(jax_root)
        end = self.jax_trace.origin(repair.jax_id)
        return _Recurrence(start, end, depths[repair.jax_id], unused, repair.rearrangement)

    def go_on(self, search: Search, jax_root: ValueId, repair: Repair) -> None:
        """Make the repair, and the same one wherever the fault recurs. JAX's values are sketched anew."""
        self.recurrences.append(self._recurrence(search, jax_root, repair))
        self.replaced[repair.jax_id] = repair.array
        self.jax_trace.sketch_again(_RepairedRun(self, search).replacement)
