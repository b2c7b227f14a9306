"""Finding where two traces first differ.

The two sides never take the same operations, so their traces cannot be compared line by line. Values are
compared instead, wherever in the traces they are:

    torch                          JAX
    h = linear(x)                  a = x @ w          no match, but it leads to one
                                   h = a + b          matched
    g = gelu(h)                    c = h ** 3         the root: neither it nor anything after it has a match
                                   g = ... tanh(...)
    y = linear(g)                  y = g @ v + d

- A value is *matched* if the other side has one with the same elements, which is its *partner*.
- It *reconverges* if it is matched, or anything that is computed from it is. The port has then only taken
  another route to the same result.
- A *root* is a value that does not reconverge, though all its parents do. Here they are torch's `g` and
  JAX's `c`.
- The fault lies in the root's *region*: all that it is computed from, back to the values that the other side
  has in the same order and at the same scale.

`matching.py` finds the matches, `graph.py` the roots and regions, and `ranking.py` orders a region. That also
says what a *table* is. This file picks a root on each side, and says how the two differ.
"""

import enum
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxgrad.parity._cause import matching
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.ranking import ranked, ranked_from_a_table
from jaxgrad.parity._cause.stops import GradientFlow
from jaxgrad.parity._cause.trace import Trace, Value, ValueId
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import epsilon
from jaxgrad.parity._judge.tolerances import FLOOR, IMPRECISION_COARSER, MARGIN, Locating

_REORDERING = ("transpose", "reshape", "rev", "concatenate", "gather", "stack", "tile")


class OperandFault(enum.Enum):
    """What is known of an operand that makes an operation go wrong."""

    WHERE_MADE = enum.auto()
    """It is a mask or a table that is wrong before the line that uses it."""
    AT_ITS_USE = enum.auto()
    """It differs from torch's where it is used, for whichever reason."""
    INVERTED = enum.auto()
    """It is a mask that keeps what it should hide."""


class Divergence(NamedTuple):
    """A place where the two sides begin to differ.

    Attributes:
        torch_id: The value of torch's that is likeliest to be at fault.
        jax_id: That of JAX's. If only one side has an operation there, the other's value is the nearest.
        roots: torch's and JAX's, of those sides that have one.
        suspects: torch's and JAX's other values that could be at fault, the likeliest first.
        border: JAX's last values that agree.
        operand_lines: The lines that make the operands of JAX's root.
        likelier_line: One that is to be named in place of that of JAX's value.
        only_in: The side that has something which the other lacks.
        factor: JAX's values are torch's times this, from there on.
        is_reordered: JAX's value has torch's elements, in another order.
        is_broadcast: JAX's value is a square that has been made of a row and a column.
        operand: A value of JAX's whose replacement makes the operation there give torch's result.
        operand_fault: What is known of that operand.
        is_nan: JAX's value is where the NaN in a result comes from.
        is_moved: Both sides have the operation, in different places.
        is_at_a_stop: The side `only_in` cuts a gradient off there.
        is_tested: The fault has been shown to lie in the one operation, or line, of JAX's value.
        fix: The code or the setting that has been shown to settle it.
        flattened_channels: It is settled by flattening a feature map with its so many channels first.
        may_hide_more: The search could not get past this place, so there may be further faults.
    """

    torch_id: ValueId | None
    jax_id: ValueId | None
    roots: tuple[ValueId | None, ValueId | None] = (None, None)
    suspects: tuple[Sequence[ValueId], Sequence[ValueId]] = ((), ())
    border: Sequence[ValueId] = ()
    operand_lines: Sequence[Location] = ()
    likelier_line: Location | None = None
    only_in: Literal["", "torch", "JAX"] = ""
    factor: float | None = None
    is_reordered: bool = False
    is_broadcast: bool = False
    operand: ValueId | None = None
    operand_fault: OperandFault | None = None
    is_nan: bool = False
    is_moved: bool = False
    is_at_a_stop: bool = False
    is_tested: bool = False
    fix: str = ""
    flattened_channels: int | None = None
    may_hide_more: bool = False

    def suspecting_first(self, jax_ids: Sequence[ValueId]) -> "Divergence":
        """Return it with these values at the head of JAX's suspects."""
        torch_suspects, jax_suspects = self.suspects
        return self._replace(suspects=(torch_suspects, [*jax_ids, *jax_suspects]))


class _Lineage(NamedTuple):
    """What a root is computed from, in torch's ids, so that the two sides' can be compared.

    Attributes:
        inputs: The nearest matched activations.
        origins: Those, and what they were cut from or rearranged from.
    """

    inputs: set[ValueId]
    origins: set[ValueId]


def _roots(graph: Graph, up_to_a_factor: bool) -> list[ValueId]:
    """Return one side's roots, with the sums of gradients last."""
    roots = graph.roots(graph.reconverges_at([*graph.partners, *graph.multiples]))
    # Where gradients first differ in a sum, one of its terms has been a multiple of the other side's.
    if all(map(graph.is_gradient_sum, roots)) and not up_to_a_factor:
        roots = graph.roots(graph.reconverges_at(graph.partners)) or roots
    return sorted(roots, key=graph.is_gradient_sum)


def _rounding(value: Value) -> float:
    """Return the share by which its dtype rounds it."""
    return epsilon(value.dtype) / 2 if value.is_float or value.is_complex else 0.0


class Search:
    """The search for the cause of some results that differ. Call `formula` or `precision` once.

    Args:
        torch_trace: torch's values.
        jax_trace: JAX's, which have been evaluated up to `jax_results`.
        torch_results: The results that differ, in torch's trace.
        jax_results: The same in JAX's.
        order: The order of the derivative that they are.

    Attributes:
        within: The distance up to which `formula` has taken two values to be equal.
    """

    def __init__(
        self,
        torch_trace: Trace,
        jax_trace: JaxTrace,
        torch_results: Collection[ValueId],
        jax_results: Collection[ValueId],
        order: int,
    ) -> None:
        self.torch_graph = Graph(torch_trace.values, jax_trace.values, torch_results, order)
        self.jax_graph = Graph(jax_trace.values, torch_trace.values, jax_results, order)
        self.order = order
        self.within = Locating.EQUAL
        self._traces = torch_trace, jax_trace
        self._matches = matching.possible_matches(torch_trace, jax_trace)

    def has_same_results(self) -> bool:
        """Return whether the two sides' results are the same in float64."""
        results = set(itertools.product(self.torch_graph.targets, self.jax_graph.targets))
        return any((x.torch_id, x.jax_id) in results and x.distance <= FLOOR for x in self._matches)

    def _pair_up(self, within: float) -> None:
        near = [match for match in self._matches if match.distance <= within]
        self.torch_graph.partners, self.jax_graph.partners = matching.partners_by_side(near)

    # A wrong formula

    def formula(
        self, *, is_same_dtype: bool = False, up_to_a_factor: bool = False, has_wrong_results: bool = True
    ) -> Divergence | None:
        """Return where the sides first compute other values, or None if there is no single such place.

        Args:
            is_same_dtype: Values in different dtypes do not match.
            up_to_a_factor: Multiples of a value count as matches, as under a loss scaler.
            has_wrong_results: The judge has found the targets to differ.
        """
        if not self._find_partners(is_same_dtype, up_to_a_factor):
            return None
        torch_roots = _roots(self.torch_graph, up_to_a_factor)
        jax_roots = _roots(self.jax_graph, up_to_a_factor)
        if not self.order:
            in_torch, in_jax = self._past_other_signs_and_counts(torch_roots, jax_roots)
            # Signs and counts are ignored only if one of the roots remains. Otherwise they are the fault.
            if set(in_torch).intersection(torch_roots) or set(in_jax).intersection(jax_roots):
                torch_roots, jax_roots = in_torch, in_jax
        if self.order and (at_a_stop := self._at_a_stop(torch_roots, jax_roots)) is not None:
            return at_a_stop._replace(is_at_a_stop=True)
        # JAX's backward pass has many values that torch's lacks, so a root there alone proves nothing.
        has_evidence = bool(torch_roots) or (bool(jax_roots) and not self.order)
        if not has_wrong_results and not has_evidence:
            return None
        if not torch_roots and not jax_roots:
            # The results have the same elements, in another order or shape.
            torch_roots = list(self.torch_graph.targets)[:1]
            jax_roots = list(self.jax_graph.targets)[:1]
        torch_root, jax_root = self._best_pair(torch_roots, jax_roots)
        other_roots = [] if self.order else [root for root in jax_roots if root != jax_root]
        return self._at_roots(torch_root, jax_root, other_roots)

    def up_to(
        self, torch_id: ValueId, jax_id: ValueId, tried: Collection[ValueId]
    ) -> tuple["Search", Divergence]:
        """Search again, given that all is right once this value of torch's replaces that of JAX's.

        Call it after `formula`. It returns the new search too, whose targets are those two.
        `tried` has the earlier values of JAX's whose replacement was not enough.
        """
        search = Search(*self._traces, [torch_id], [jax_id], self.order)
        search._pair_up_within(self.within, has_multiples=True)
        roots = [_roots(graph, up_to_a_factor=False) for graph in (search.torch_graph, search.jax_graph)]
        torch_roots, jax_roots = search._past_other_signs_and_counts(*roots)
        # If the sign or the count of such a value were the fault, replacing it would have been enough.
        search.jax_graph.cleared = search.jax_graph.rescaled.keys() & tried
        was_all_tried = all(root in tried or root in jax_roots for root in roots[1])
        if not jax_roots or not was_all_tried:
            torch_roots, jax_roots = roots
        torch_root, jax_root = search._best_pair(torch_roots or [torch_id], jax_roots or [jax_id])
        return search, search._at_roots(torch_root, jax_root, [x for x in jax_roots if x != jax_root])

    def _find_partners(self, is_same_dtype: bool, up_to_a_factor: bool) -> bool:
        """Fill in the graphs' partners and multiples. Return False if no distance tells which are equal."""
        if is_same_dtype:
            self._matches = list(filter(self._has_same_dtype, self._matches))
        within = (
            FLOOR if up_to_a_factor else matching.threshold(self.torch_graph, self.jax_graph, self._matches)
        )
        if within is None:
            return False
        self._pair_up_within(within, has_multiples=not is_same_dtype)
        return True

    def _pair_up_within(self, within: float, has_multiples: bool) -> None:
        self.within = within
        self._pair_up(within)
        if has_multiples:
            multiples = matching.multiples(*self._traces, min(within, FLOOR))
            self.torch_graph.multiples, self.jax_graph.multiples = matching.partners_by_side(multiples)

    def _past_other_signs_and_counts(
        self, torch_roots: list[ValueId], jax_roots: list[ValueId]
    ) -> tuple[list[ValueId], list[ValueId]]:
        """Return the roots that there are if values with another sign or count are taken to match.

        A port may well subtract a gain where torch adds a loss, or take a mean where torch divides a sum
        later.
        """
        pair = self.torch_graph, self.jax_graph, min(self.within, FLOOR)
        rescaled = [
            *matching.opposites(*pair),
            *matching.sums_and_means(*pair),
            *matching.partial_sums(*pair),
        ]
        self.torch_graph.rescaled, self.jax_graph.rescaled = matching.partners_by_side(rescaled)
        later = []
        for graph, roots in ((self.torch_graph, torch_roots), (self.jax_graph, jax_roots)):
            found = graph.roots(graph.reconverges_at([*graph.partners, *graph.multiples, *graph.rescaled]))
            later.append([x for x in found if x in roots] + [x for x in found if x not in roots])
        in_torch, in_jax = later
        return in_torch, in_jax

    def _has_same_dtype(self, match: matching.Match) -> bool:
        return self.torch_graph.values[match.torch_id].dtype == self.jax_graph.values[match.jax_id].dtype

    def _torch_lineage(self, root: ValueId) -> _Lineage:
        inputs = self.torch_graph.matched_inputs(root)
        return _Lineage(inputs, self.torch_graph.with_origins(inputs))

    def _jax_lineage(self, root: ValueId) -> _Lineage:
        inputs = self.jax_graph.matched_inputs(root)
        return _Lineage(
            self.jax_graph.partners_of(inputs),
            self.jax_graph.partners_of(self.jax_graph.with_origins(inputs)),
        )

    def _best_pair(
        self, torch_roots: list[ValueId], jax_roots: list[ValueId]
    ) -> tuple[ValueId | None, ValueId | None]:
        """Return the two roots that are likeliest to stand for the same operation.

        Best are two that come from the same value and have the same size, or else that come from its parts.
        """
        if not torch_roots or not jax_roots:
            return next(iter(torch_roots), None), next(iter(jax_roots), None)
        torch_lineages = {root: self._torch_lineage(root) for root in torch_roots}
        jax_lineages = {root: self._jax_lineage(root) for root in jax_roots}

        def score(roots: tuple[ValueId, ValueId]) -> tuple[bool, bool, bool]:
            jax_root, torch_root = roots
            in_torch = torch_lineages[torch_root]
            in_jax = jax_lineages[jax_root]
            share_an_input = not in_jax.inputs.isdisjoint(in_torch.inputs)
            share_an_origin = not in_jax.origins.isdisjoint(in_torch.origins)
            is_same_size = self.torch_graph.values[torch_root].size == self.jax_graph.values[jax_root].size
            is_sum = self.jax_graph.is_gradient_sum(jax_root)
            return (
                share_an_input and not is_sum,
                share_an_input and is_same_size,
                share_an_origin and not is_sum,
            )

        jax_root, torch_root = max(itertools.product(jax_roots, torch_roots), key=score)
        return torch_root, jax_root

    @property
    def _order_tolerance(self) -> float:
        return max(self.within, FLOOR)

    def _suspects(self, graph: Graph, root: ValueId, end: ValueId) -> list[ValueId]:
        return ranked(graph, root, end, self._order_tolerance) or [root]

    def _at_roots(
        self, torch_root: ValueId | None, jax_root: ValueId | None, other_roots: Sequence[ValueId]
    ) -> Divergence:
        """`other_roots` are JAX's further ones."""
        if jax_root is None:
            assert torch_root is not None
            divergence = self._only_in_torch(torch_root)
        else:
            suspects = self._suspects(self.jax_graph, jax_root, self._end_of_the_fault(torch_root, jax_root))
            if torch_root is not None and self.torch_graph.is_in_a_loss(torch_root):
                suspects = self._around_a_loss(torch_root, suspects)
            # The wrong root may have been picked, or this one may be only another way to write things.
            following = list(filter(self.jax_graph.is_candidate, self.jax_graph.descendants(jax_root)))
            suspects = [suspects[0], *other_roots[:2], *suspects[1:], *following[: Locating.CANDIDATES]]
            divergence = self._with_jax_suspects(torch_root, jax_root, suspects)
        if self.order:
            torch_flow, jax_flow = self._flows
            divergence = divergence.suspecting_first(jax_flow.lone_stops(torch_flow))
        return divergence

    def is_input_of(self, torch_root: ValueId, jax_id: ValueId) -> bool:
        """Return whether this value of JAX's is one of those that torch's root is computed from."""
        return not self.torch_graph.matched_inputs(torch_root).isdisjoint(
            self.jax_graph.partners.get(jax_id, ())
        )

    def tables_of(self, jax_id: ValueId) -> list[ValueId]:
        """Return the masks and other tables that it is computed from, the likeliest to be wrong first."""
        suspects = self._suspects(self.jax_graph, jax_id, jax_id)
        return [x for x in suspects if not self.jax_graph.values[x].is_activation]

    def narrowed(self, torch_root: ValueId, jax_root: ValueId, end: ValueId) -> Divergence:
        """Return the place in a forward pass again, now that the fault is known to lie before JAX's `end`."""
        return self._with_jax_suspects(torch_root, jax_root, self._suspects(self.jax_graph, jax_root, end))

    def _end_of_the_fault(self, torch_root: ValueId | None, jax_root: ValueId) -> ValueId:
        """JAX may take several operations for torch's call. They end with the first value of its size."""
        if torch_root is None:
            return jax_root
        is_loss = self.torch_graph.is_in_a_loss(torch_root)
        size = 1 if is_loss else self.torch_graph.values[torch_root].size
        following = self.jax_graph.descendants(jax_root)[
            : Locating.WINDOW if is_loss else Locating.CANDIDATES
        ]
        sized = [x for x in following if self.jax_graph.values[x].size == size]
        if is_loss:  # A sum and a division make a mean.
            sized = [x for x in sized if self.jax_graph.values[x].action == "product"] or sized
        return sized[0] if sized else jax_root

    def _around_a_loss(self, torch_root: ValueId, suspects: list[ValueId]) -> list[ValueId]:
        """Return the suspects in a better order, where torch masks and averages a loss in one call.

        No value inside a library's loss need match then, so the root says little. But torch's mask shows
        whether the port has the same one, and whether it divides by its count.
        """
        in_torch = filter(self.torch_graph.is_mask, self.torch_graph.of_same_call(torch_root))
        mask = next((self.torch_graph.values[x] for x in in_torch), None)
        if mask is None or mask.sketch is None:
            return suspects
        count = round(mask.sketch.mean * mask.size)
        graph = self.jax_graph
        sums = {
            x: round(sketch.mean * graph.values[x].size, 6)
            for x in suspects
            if (sketch := graph.values[x].sketch)
        }
        masks = [x for x in suspects if graph.is_mask(x) and graph.values[x].size == mask.size]
        if masks and all(sums[x] not in (count, mask.size - count) for x in masks):
            return [min(masks), *suspects]
        scalars = [x for x in sums if graph.values[x].size == 1]
        if masks and any(sums[x] == count for x in scalars):
            return suspects
        return [*sorted(filter(graph.is_candidate, scalars))[:1], *suspects]

    def _only_in_torch(self, torch_root: ValueId) -> Divergence:
        torch_suspects = self._suspects(self.torch_graph, torch_root, torch_root)
        nearest = self.torch_graph.counterpart(torch_suspects[0])
        jax_suspects = [] if nearest is None else self.jax_graph.children(nearest)
        return Divergence(
            torch_suspects[0],
            nearest,
            roots=(torch_root, None),
            suspects=(torch_suspects, jax_suspects),
            border=self.jax_graph.border(jax_suspects),
            only_in="torch",
        )

    def _with_jax_suspects(
        self, torch_root: ValueId | None, jax_root: ValueId, jax_suspects: list[ValueId]
    ) -> Divergence:
        is_reordered = bool(self.jax_graph.is_reordered(jax_suspects[0], self._order_tolerance))
        if is_reordered:
            jax_suspects = [self._last_to_reorder(jax_suspects[0]), *jax_suspects]
        likeliest = jax_suspects[0]
        torch_suspects = []
        if torch_root is not None:
            is_table = not self.jax_graph.values[likeliest].is_activation
            if is_table:  # Then torch's suspect is one too.
                torch_suspects = ranked_from_a_table(self.torch_graph, torch_root, self._order_tolerance)
            torch_suspects = torch_suspects or self._suspects(self.torch_graph, torch_root, torch_root)
        return Divergence(
            torch_suspects[0] if torch_suspects else self.jax_graph.counterpart(likeliest),
            likeliest,
            roots=(torch_root, jax_root),
            suspects=(torch_suspects, jax_suspects),
            border=self.jax_graph.border(jax_suspects),
            only_in="JAX" if torch_root is None else "",
            factor=self._lasting_factor(likeliest) if self.jax_graph.is_scaling(likeliest) else None,
            is_reordered=is_reordered,
        )

    def _last_to_reorder(self, jax_id: ValueId) -> ValueId:
        """Return the last operation up to this value that rearranges. Its order may show only in a slice."""
        _, jax_trace = self._traces
        region = self.jax_graph.region(jax_id, self._order_tolerance)
        is_activation = self.jax_graph.values[jax_id].is_activation
        alike = (x for x in region if self.jax_graph.values[x].is_activation == is_activation)
        return max((x for x in alike if jax_trace.primitive(x) in _REORDERING), default=jax_id)

    def _lasting_factor(self, start: ValueId) -> float | None:
        """Return the factor by which JAX's value ends up differing from torch's, after all their products."""
        graph = self.jax_graph

        def is_only_a_multiple(value_id: ValueId) -> bool:
            return value_id in graph.multiples and value_id not in graph.partners

        latest = start
        for value_id in graph.relevant:
            if is_only_a_multiple(value_id) and latest in graph.values[value_id].parents:
                latest = value_id
        if not is_only_a_multiple(latest):
            return None
        # A trial will test it in a forward pass. Elsewhere it has to last beyond its own operation.
        if self.order and latest == start and not graph.is_last(start):
            return None
        in_jax = graph.values[latest].sketch
        in_torch = self.torch_graph.values[graph.multiples[latest][-1]].sketch
        if in_jax is None or in_torch is None:
            return None
        return float(in_jax.rms / in_torch.rms)

    def close_partners(self, within: float) -> set[ValueId]:
        """Return JAX's values that torch has too, to within this distance."""
        close = {match.jax_id for match in self._matches if match.distance <= within}
        return {jax_id for jax_id in close if self.jax_graph.values[jax_id].is_distinctive}

    # A gradient that one side cuts off. It shows on the other, as one that has no match.

    @functools.cached_property
    def _flows(self) -> tuple[GradientFlow, GradientFlow]:
        torch_trace, jax_trace = self._traces
        torch_flow = GradientFlow(torch_trace, self.torch_graph)
        torch_flow.leave_out_what_has_no_gradient()
        return torch_flow, GradientFlow(jax_trace, self.jax_graph)

    def _at_a_stop(self, torch_roots: list[ValueId], jax_roots: list[ValueId]) -> Divergence | None:
        torch_flow, jax_flow = self._flows
        if (found := jax_flow.stop_of(torch_flow, torch_roots[: Locating.CANDIDATES])) is not None:
            stop, gradient = found
            return Divergence(gradient, stop, suspects=((), jax_flow.lone_stops(torch_flow)), only_in="JAX")
        if (found := torch_flow.stop_of(jax_flow, jax_roots[: Locating.CANDIDATES])) is not None:
            stop, gradient = found
            lines = [*self._where_jax_lacks(stop), gradient]
            return Divergence(
                stop, lines[0], suspects=(torch_flow.lone_stops(jax_flow), lines), only_in="torch"
            )
        if torch_roots and not jax_roots and (stops := jax_flow.lone_stops(torch_flow)):
            # JAX has no wrong gradient, and only lacks some.
            return Divergence(torch_roots[0], stops[-1], suspects=((), stops), only_in="JAX")
        return None

    def _where_jax_lacks(self, stop: ValueId) -> list[ValueId]:
        """Return JAX's value for a stop of torch's, and its uses, the likeliest place first."""
        torch_trace, _ = self._traces
        torch_flow, jax_flow = self._flows
        partners = self.torch_graph.partners.get(stop, [])
        computed = [x for x in partners if self.jax_graph.values[x].has_call][:1]
        same_users = self.torch_graph.partners_of(torch_flow.users_of([stop]))
        users = sorted(jax_flow.users_of(partners), key=lambda x: x not in same_users)
        users = [x for x in users if x not in partners]
        (source,) = torch_trace.values[stop].parents
        while (at := torch_trace.location(source)) is not None and at.operation == "detach":
            (source,) = torch_trace.values[source].parents
        is_cut_where_computed = torch_trace.is_same_line(stop, source)
        return computed + users if is_cut_where_computed else users + computed

    # A right formula that is computed with too few digits

    def precision(self) -> Divergence | None:
        """Return where JAX first is less precise than torch, or None if no value is."""
        constant_errors = [x.constant_error for x in (*self.jax_graph.values, *self.torch_graph.values)]
        self._pair_up(max(FLOOR, MARGIN * max(constant_errors)))
        return self._at_a_narrow_dtype() or self._at_the_first_imprecise_value()

    def _is_matched_operation(self, jax_id: ValueId) -> bool:
        """A cast has the elements of its operand, so torch's line is that of the next true operation."""
        return jax_id in self.jax_graph.partners and self.jax_graph.values[jax_id].action != "move"

    def _at_a_narrow_dtype(self) -> Divergence | None:
        """Later values may hide the rounding of a dtype that torch has nowhere, and yet carry it on."""
        graph = self.jax_graph
        coarsest_in_torch = max(map(_rounding, self.torch_graph.values))
        narrow = []
        for value_id in graph.relevant:
            value = graph.values[value_id]
            if value.has_call and value.is_distinctive and _rounding(value) > coarsest_in_torch:
                narrow.append(value_id)
        if not narrow:
            return None
        first = narrow[0]
        operation = next(filter(self._is_matched_operation, graph.descendants(first)), first)
        return Divergence(graph.counterpart(operation), first, suspects=((), narrow))

    def _is_as_precise_as_torch(self, jax_id: ValueId) -> bool:
        partners = [self.torch_graph.values[torch_id] for torch_id in self.jax_graph.partners[jax_id]]
        torch_error = min(max(x.error, _rounding(x)) for x in partners)
        return self.jax_graph.values[jax_id].error <= IMPRECISION_COARSER * torch_error

    def _growth_of_error(self, jax_id: ValueId) -> float:
        before = [operand.error for operand in self.jax_graph.operands(jax_id)]
        return self.jax_graph.values[jax_id].error / max([*before, epsilon(np.float32)])

    def _at_the_first_imprecise_value(self) -> Divergence | None:
        """Blame the operation on the way to that value which adds most to its error."""
        graph = self.jax_graph
        matched = [x for x in graph.relevant if x in graph.partners and graph.is_candidate(x)]
        recovers = graph.reconverges_at(filter(self._is_as_precise_as_torch, matched))
        imprecise = list(itertools.filterfalse(recovers, matched))
        if not imprecise:
            return None
        first = imprecise[0]
        region = sorted(graph.ancestors([first], lambda value_id: not recovers(value_id)))
        region.sort(key=self._growth_of_error, reverse=True)
        operation = next(filter(self._is_matched_operation, imprecise), first)
        return Divergence(graph.counterpart(operation), region[0], suspects=((), region))
