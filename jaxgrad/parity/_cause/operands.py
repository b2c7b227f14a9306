"""Finding the line of a fault that lies before the root, in a value which torch has too.

A match shows that torch computes a value somewhere, and not that it uses it at this place. In

    worth = net(params, next_state)       # torch takes the target network here
    target = reward + 0.99 * worth

the first line is wrong, though torch has its result too, since it picks the action by it. The values first
differ in the second line. So the lines that make a root's operands are always listed, and each function
below looks for one kind of evidence that puts one of them first. Only `_outer_product` states a cause,
which it tests.
"""

import collections
import dataclasses
import functools

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import Trace, ValueId
from jaxgrad.parity._cause.trials import TorchActivations
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.tolerances import FLOOR

_JOINING = ("stack", "concatenate")
_SELECTING_IN_JAX = ("select_n", "max", "min", "clamp")
_SELECTING_IN_TORCH = ("where", "masked_fill", "clamp", "clip", "max", "min", "relu")


def line_in(jax_trace: JaxTrace, value_id: ValueId, user: ValueId) -> Location | None:
    """Return the line that makes a value for its `user`, and not the line of a helper that it calls."""
    callers = jax_trace.callers(value_id)
    functions = {(at.file, at.function) for at in jax_trace.callers(user)}
    shared = [at for at in callers if (at.file, at.function) in functions]
    return next(iter(shared or callers), None)


def idle_selection(
    torch_trace: Trace, jax_trace: JaxTrace, search: Search, roots: tuple[int, int]
) -> ValueId | None:
    """Return a `where` or a `clip` of JAX's that has left its input as it was, where torch's changes it."""
    torch_root, jax_root = roots
    at = torch_trace.location(torch_root)
    if at is None or not at.operation.startswith(_SELECTING_IN_TORCH):
        return None
    for value_id in sorted(search.jax_graph.with_origins(search.jax_graph.matched_inputs(jax_root))):
        selects = jax_trace.primitive(value_id) in _SELECTING_IN_JAX
        if selects and search.is_input_of(torch_root, value_id) and _equals_an_operand(jax_trace, value_id):
            return value_id
    return None


def _equals_an_operand(trace: Trace, value_id: ValueId) -> bool:
    own = trace.values[value_id].sketch
    others = (trace.values[parent].sketch for parent in trace.values[value_id].parents)
    return own is not None and any(x is not None and sketches.distance(own, x) <= FLOOR for x in others)


@dataclasses.dataclass
class _Evidence:
    """Around one pair of roots."""

    torch_trace: Trace
    jax_trace: JaxTrace
    search: Search
    torch_root: ValueId
    jax_root: ValueId

    def __post_init__(self) -> None:
        self.jax_graph = self.search.jax_graph
        self.torch_graph = self.search.torch_graph
        self.torch_inputs = self.torch_graph.matched_inputs(self.torch_root)
        self.jax_inputs = sorted(self.jax_graph.matched_inputs(self.jax_root), reverse=True)

    def _is_repeated(self, jax_id: ValueId) -> bool:
        """Return whether JAX computes it from more places than torch does."""
        in_torch = self.jax_graph.partners.get(jax_id, [])
        alike = [x for x in self.torch_graph.partners_of(in_torch) if self.jax_trace.is_same_line(x, jax_id)]
        calls = {self.torch_trace.values[x].call_index: self.torch_trace.location(x) for x in in_torch}
        most_in_torch = max(collections.Counter(calls.values()).values(), default=0)
        places = {tuple(self.jax_trace.callers(x)[1:]) for x in alike}
        return len(places) > most_in_torch

    def repeated_computation(self, suspect: ValueId) -> Location | None:
        """JAX computes one value twice and lacks another, as if it called the wrong network."""
        is_same_count = len(self.jax_inputs) == len(self.torch_inputs)
        if is_same_count and all(self.search.is_input_of(self.torch_root, x) for x in self.jax_inputs):
            return None
        nearest = self.jax_graph.matched_inputs(suspect)
        # `minimum(q1, q2)` hides that the two are the same, so its operands count too.
        nearest |= self.jax_graph.parents_of(x for x in nearest if _equals_an_operand(self.jax_trace, x))
        for jax_id in sorted(nearest, reverse=True):
            if self.jax_graph.is_surely_matched(jax_id) and self._is_repeated(jax_id):
                return line_in(self.jax_trace, jax_id, self.jax_root)
        return None

    def unfinished_line(self, torch_id: ValueId, is_only_in_torch: bool) -> Location | None:
        """A line stops one operation short, as `y = f(x)` does of torch's `y = f(x) * m`."""
        read = [
            x for x in self.torch_graph.values[torch_id].parents if self.torch_graph.values[x].is_distinctive
        ]
        if len(read) != 1 or not self.torch_trace.is_same_line(read[0], torch_id):
            return None
        if self.torch_graph.values[read[0]].action == "stop":  # The line has not computed it.
            return None
        operands = [
            x for x in self.jax_graph.values[self.jax_root].parents if self.jax_graph.values[x].is_distinctive
        ]
        unfinished = [x for x in operands if x in self.torch_graph.partners.get(read[0], ())]
        takes_more = any(self.jax_graph.values[x].is_activation for x in operands if x not in unfinished)
        if not unfinished or not (takes_more or is_only_in_torch):
            return None
        # If torch's line takes in more too, the port may only have spread it over two lines.
        on_the_line = functools.partial(self.torch_trace.is_same_line, torch_id)
        later = list(filter(on_the_line, self.torch_graph.descendants(torch_id)))
        if self.torch_graph.activations_into(later) - set(read):
            return None
        return self.jax_trace.location(unfinished[0])

    def after_stacking(self) -> Location | None:
        """The root only stacks values that agree, where torch computes with them one by one.

        The other way round, it is one row of an array that a `scan` goes through.
        """
        if not self.jax_trace.primitive(self.jax_root) and len(self.jax_graph.operands(self.jax_root)) == 1:
            return self.jax_trace.location(self.jax_graph.values[self.jax_root].parents[0])
        is_stacking = self.jax_trace.primitive(self.jax_root) in _JOINING and len(self.jax_inputs) > 1
        if not is_stacking or self.torch_graph.values[self.torch_root].action == "move":
            return None
        for jax_id in self.jax_graph.descendants(self.jax_root):
            if not self.jax_trace.is_same_line(jax_id, self.jax_root):
                return self.jax_trace.location(jax_id)
        return None

    def call_of_proven_helper(self) -> Location | None:
        """The root's line reads a weight, and is right in other calls. So a caller picks another weight."""
        if all(x.is_activation or x.size == 1 for x in self.jax_graph.operands(self.jax_root)):
            return None
        proven = set()
        for jax_id in filter(self.jax_graph.is_surely_matched, self.jax_graph.partners):
            if self.jax_trace.values[jax_id].is_activation and self.jax_trace.is_same_line(
                jax_id, self.jax_root
            ):
                proven |= {(at.file, at.line) for at in self.jax_trace.callers(jax_id)}
        unproven = [at for at in self.jax_trace.callers(self.jax_root) if (at.file, at.line) not in proven]
        return unproven[-1] if proven and unproven else None


def _outer_product(torch_trace: Trace, jax_trace: JaxTrace, search: Search, root: ValueId) -> ValueId | None:
    """Return where JAX first makes a square of a row and a column, of which torch has only the diagonal."""
    graph = search.jax_graph
    torch_sizes = {value.size for value in torch_trace.values}
    for value_id in sorted(graph.ancestors([root], lambda x: True)):
        value = graph.values[value_id]
        if len(value.shape) != 2 or not value.is_float or value.size in torch_sizes:
            continue
        rows, columns = value.shape
        if rows != columns or {x.shape for x in graph.operands(value_id)} != {(rows, 1), (1, columns)}:
            continue
        diagonal = np.diagonal(jax_trace.arrays([value_id], {})[value_id])
        if TorchActivations(torch_trace).include(jax_trace.sketch_of(diagonal), max(search.within, FLOOR)):
            return value_id
    return None


def _operand_lines(jax_trace: JaxTrace, search: Search, jax_root: ValueId) -> list[Location | None]:
    graph = search.jax_graph
    on_the_line = graph.ancestors([jax_root], functools.partial(jax_trace.is_same_line, jax_root))
    operands = {x for x in graph.parents_of(on_the_line) - on_the_line if graph.values[x].has_call}
    operands |= set(graph.border(graph.ancestors([jax_root], lambda x: not graph.is_surely_matched(x))))
    return [line_in(jax_trace, x, jax_root) for x in sorted(operands, reverse=True)]


def with_operands(torch_trace: Trace, jax_trace: JaxTrace, search: Search, place: Divergence) -> Divergence:
    """Return a place in a forward pass with the lines of its operands, and perhaps a likelier line."""
    torch_root, jax_root = place.roots
    if search.order or jax_root is None or place.fix:
        return place
    if (square := _outer_product(torch_trace, jax_trace, search, jax_root)) is not None:
        lines = _operand_lines(jax_trace, search, square)
        place = place._replace(jax_id=square, is_broadcast=True, is_tested=False, only_in="", factor=None)
        return place._replace(operand_lines=[*filter(None, lines)])
    place = place._replace(operand_lines=[*filter(None, _operand_lines(jax_trace, search, jax_root))])
    if place.operand_fault is not None:
        return place
    if torch_root is None or place.torch_id is None or place.jax_id is None or place.only_in == "JAX":
        return place
    evidence = _Evidence(torch_trace, jax_trace, search, torch_root, jax_root)
    line = None if place.is_tested else evidence.repeated_computation(place.jax_id)
    if line is None and place.jax_id == jax_root:  # Otherwise a table or a factor is known to be wrong.
        line = evidence.unfinished_line(place.torch_id, place.only_in == "torch")
        line = line or evidence.after_stacking() or evidence.call_of_proven_helper()
    return place._replace(likelier_line=line)
