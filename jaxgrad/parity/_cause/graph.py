"""One side's trace as a graph, with what is known of the other side. `search.py` explains the terms."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.trace import NO_CALL, Value, ValueId
from jaxgrad.parity._judge.tolerances import CANCELLED, FLOOR, Locating

Predicate = Callable[[ValueId], bool]


def _axes(value: Value) -> collections.Counter[int]:
    return collections.Counter(length for length in value.shape if length > 1)


def _has_same_order(value: Value, partner: Value, within: float) -> bool | None:
    """Return whether two values with the same elements have them in the same order, but for a transpose.

    None means that it cannot be told, as when one side has merged or split some axes.
    """
    smaller, larger = sorted((value, partner), key=lambda x: x.size)
    if smaller.sketch is None or larger.sketch is None or value.is_integer != partner.is_integer:
        return None
    # Only a table is broadcast on one side alone.
    if not _axes(smaller) <= _axes(larger) or (value.is_activation and smaller.size != larger.size):
        return None
    if not smaller.sketch.arrangement or not larger.sketch.arrangement:
        return None
    # Each axis of the smaller one has to be like some axis of the larger one.
    column = np.array(smaller.sketch.arrangement)[:, None]
    return bool(np.isclose(column, larger.sketch.arrangement, within, within).any(1).all())


@dataclasses.dataclass
class Graph:
    """One trace, as far as the results that differ come from it.

    Attributes:
        values: This side's. An id is an index into them, unless it is said to be the other side's.
        other: The other side's values.
        targets: The results that differ.
        order: The order of the derivative that those are.
        partners: For each matched value, the other side's.
        multiples: Likewise, where the other side's are multiples of it.
        rescaled: Likewise, where the factor is negative, or is a count between two single numbers.
        cleared: Those of `rescaled` whose other sign or count has been shown to do no harm.
        relevant: The targets and all that they are computed from, in order.
    """

    values: list[Value]
    other: list[Value]
    targets: Collection[ValueId]
    order: int
    partners: dict[ValueId, list[ValueId]] = dataclasses.field(default_factory=dict)
    multiples: dict[ValueId, list[ValueId]] = dataclasses.field(default_factory=dict)
    rescaled: dict[ValueId, list[ValueId]] = dataclasses.field(default_factory=dict)
    cleared: Collection[ValueId] = ()

    def __post_init__(self) -> None:
        self.relevant = sorted(self.ancestors(self.targets, lambda value_id: True))

    # The structure

    def ancestors(self, start: Iterable[ValueId], goes_on: Predicate) -> set[ValueId]:
        """Return `start`, and its ancestors as far as `goes_on` holds of them."""
        reached = set(start)
        waiting = list(reached)
        while waiting:
            for parent in self.values[waiting.pop()].parents:
                if parent not in reached and goes_on(parent):
                    reached.add(parent)
                    waiting.append(parent)
        return reached

    def descendants(self, start: ValueId) -> list[ValueId]:
        """Return `start`, and the relevant values that are computed from it, in order."""
        reached = {start}
        for value_id in self.relevant:
            if not reached.isdisjoint(self.values[value_id].parents):
                reached.add(value_id)
        return sorted(reached)

    def children(self, parent: ValueId) -> list[ValueId]:
        return [value_id for value_id in self.relevant if parent in self.values[value_id].parents]

    def is_last(self, value_id: ValueId) -> bool:
        """Return whether it is a result that differs, but for rearranging."""
        own = self.values[value_id].sketch
        for later in self.descendants(value_id)[1:]:
            value = self.values[later]
            is_same = own and value.sketch and sketches.distance(own, value.sketch) <= Locating.EQUAL
            if value.action != "move" and not is_same:
                return False
        return True

    def is_in_last_call(self, value_id: ValueId) -> bool:
        """Return whether its call makes a result that differs, so that no other fault can follow it."""
        call_index = self.values[value_id].call_index
        of_the_call = [x for x in self.descendants(value_id) if self.values[x].call_index == call_index]
        return self.is_last(of_the_call[-1])

    def of_same_call(self, value_id: ValueId) -> list[ValueId]:
        """Return all values that its call makes in the same pass, those inside a fused operation included."""
        own = self.values[value_id]
        return [
            x
            for x, value in enumerate(self.values)
            if (value.call_index, value.order) == (own.call_index, own.order)
        ]

    @functools.cached_property
    def results_of_calls(self) -> set[ValueId]:
        """The values that one call makes and another reads."""
        results: set[ValueId] = set()
        for value in self.values:
            results.update(
                x for x in value.parents if self.values[x].call_index not in (NO_CALL, value.call_index)
            )
        return results

    def masks_its_terms(self, value_id: ValueId) -> bool:
        """Return whether it is a value of torch's, in a fused call that makes a mask, as a loss does."""
        inside = [self.values[x] for x in self.of_same_call(value_id)[:-1]]
        return not self.order and any(x.dtype == "bool" and x.size > 1 for x in inside)

    def is_in_a_loss(self, value_id: ValueId) -> bool:
        """Return whether such a call also adds its terms up."""
        return self.masks_its_terms(value_id) and self.values[self.of_same_call(value_id)[-1]].size == 1

    def parents_of(self, value_ids: Iterable[ValueId]) -> set[ValueId]:
        return {parent for value_id in value_ids for parent in self.values[value_id].parents}

    def operands(self, value_id: ValueId) -> list[Value]:
        return [self.values[parent] for parent in self.values[value_id].parents]

    def activations_into(self, region: Collection[ValueId]) -> set[ValueId]:
        """Return the activations outside the region that it reads."""
        return {x for x in self.parents_of(region) if self.values[x].is_activation} - set(region)

    def border(self, region: Collection[ValueId]) -> list[ValueId]:
        """Return the computed activations that the region starts from, the latest first."""
        return sorted((x for x in self.activations_into(region) if self.values[x].has_call), reverse=True)

    def with_origins(self, value_ids: set[ValueId]) -> set[ValueId]:
        """Return these values, and the activations that they were cut from or rearranged from."""

        def is_move(value_id: ValueId) -> bool:
            return self.values[value_id].action == "move"

        moves = self.ancestors(value_ids, is_move)
        origins = moves | self.parents_of(filter(is_move, moves))
        return {value_id for value_id in origins if self.values[value_id].is_activation}

    def forward_values(self, gradient: ValueId) -> list[ValueId]:
        """Return the activations that the call which this gradient belongs to has made on the way forward."""
        call_index = self.values[gradient].call_index
        return [
            value_id
            for value_id, value in enumerate(self.values)
            if value.call_index == call_index and not value.order and value.is_activation
        ]

    # Single values

    def is_gradient_sum(self, value_id: ValueId) -> bool:
        """The two sides may add up gradients in any order, so it means little if such a sum has no match."""
        return self.order > 0 and self.values[value_id].action == "sum"

    def is_candidate(self, value_id: ValueId) -> bool:
        """Return whether it would be a sign of a fault if this value had no match."""
        value = self.values[value_id]
        if not value.is_activation or value.action == "leaf" or value.order != self.order:
            return False
        # A backward pass rearranges the weights too.
        if value.action == "move" and not any(x.is_activation for x in self.operands(value_id)):
            return False
        return value.is_distinctive and value_id not in self._cancelled

    @functools.cached_property
    def _cancelled(self) -> set[ValueId]:
        """Gradients such as that of a bias before batch norm. What is left is each side's own rounding."""
        cancelled = set()
        sizes: dict[ValueId, float] = {}  # For one that has cancelled, that of what it came from.
        for value_id, value in enumerate(self.values):
            if value.order and value.sketch:
                sizes[value_id] = value.sketch.rms
                before = max((sizes.get(parent, 0) for parent in value.parents), default=0)
                if sizes[value_id] < CANCELLED * before:
                    cancelled.add(value_id)
                    sizes[value_id] = before
        return cancelled

    def is_mask(self, value_id: ValueId) -> bool:
        """Return whether it is zeros and ones that come from the data."""
        value = self.values[value_id]
        return bool(value.sources and value.sketch and value.sketch.is_mask)

    def is_scaling(self, value_id: ValueId) -> bool:
        """Return whether this value is one of its operands times a constant other than 1."""
        own = self.values[value_id].sketch
        operands = self.operands(value_id)
        # A scalar that is computed from the data is no constant.
        if own is None or any(x.is_activation and x.size == 1 for x in operands):
            return False
        for operand in operands:
            if operand.sketch is None or not operand.is_distinctive or operand.size <= 1:
                continue
            factor = own.rms / operand.sketch.rms
            is_multiple = sketches.distances(factor * operand.sketch.statistics, own.statistics) < FLOOR
            if is_multiple and abs(factor - 1) > FLOOR:
                return True
        return False

    # Against the other side

    def reconvergence(self, distances: Iterable[tuple[ValueId, float]]) -> list[float]:
        """Given the distance of each match, return for each value the least one at which it reconverges."""
        least = [math.inf] * len(self.values)
        for value_id, distance in distances:
            value = self.values[value_id]
            if value.is_distinctive and value.order == self.order:
                least[value_id] = min(least[value_id], distance)
        for value_id in reversed(range(len(least))):
            for parent in self.values[value_id].parents:
                least[parent] = min(least[parent], least[value_id])
        return least

    def reconverges_at(self, matched: Iterable[ValueId]) -> Predicate:
        """Return a test of whether a value is one of these, or leads to one."""
        least = self.reconvergence((value_id, 0.0) for value_id in matched)
        return lambda value_id: least[value_id] == 0

    def roots(self, reconverges: Predicate) -> list[ValueId]:
        """Return the first candidates that do not reconverge, in order."""
        roots = []
        diverged: set[ValueId] = set()
        for value_id in self.relevant:
            if not diverged.isdisjoint(self.values[value_id].parents):
                diverged.add(value_id)
            elif self.is_candidate(value_id) and not reconverges(value_id):
                diverged.add(value_id)
                roots.append(value_id)
        return roots

    def partners_of(self, value_ids: Iterable[ValueId]) -> set[ValueId]:
        """Return the other side's ids of these values."""
        return {partner for value_id in value_ids for partner in self.partners.get(value_id, ())}

    def is_surely_matched(self, value_id: ValueId) -> bool:
        return value_id in self.partners and self.values[value_id].is_distinctive

    def matched_inputs(self, root: ValueId) -> set[ValueId]:
        """Return the nearest matched activations that it comes from."""
        unmatched = self.ancestors([root], lambda value_id: not self.is_surely_matched(value_id))
        return self.activations_into(unmatched)

    def counterpart(self, value_id: ValueId) -> ValueId | None:
        """Return the other side's id for the result of this value's call, or else for what went into it."""
        results = self.forward_values(value_id)[::-1] if self.order else [value_id]
        for candidate in (*results, *sorted(self.matched_inputs(value_id), reverse=True)):
            partners = [x for x in self.partners.get(candidate, ()) if self.other[x].has_call]
            if partners and self.values[candidate].is_distinctive:
                # Rearranging a value keeps its match, but it is the line that computes it which is of use.
                return max((x for x in partners if self.other[x].action != "move"), default=partners[0])
        return None

    def is_reordered(self, value_id: ValueId, within: float) -> bool | None:
        """Return whether the other side has its elements only in another order. None if that is unknown."""
        value = self.values[value_id]
        if not (value.is_distinctive or value.is_integer):
            return None
        answers = {_has_same_order(value, self.other[x], within) for x in self.partners.get(value_id, ())}
        if True in answers:
            return False
        return True if False in answers else None

    def _agrees(self, value_id: ValueId, within: float) -> bool:
        """Return whether the other side is known to have this value, in the same order."""
        is_reordered = self.is_reordered(value_id, within)
        if is_reordered is None:  # Then only a move could have spoiled the order.
            return self.is_surely_matched(value_id) and self.values[value_id].action != "move"
        return not is_reordered

    def region(self, end: ValueId, within: float) -> set[ValueId]:
        """Return all that `end` is computed from since the sides last agreed, masks and tables included."""

        def may_be_wrong(value_id: ValueId) -> bool:
            value = self.values[value_id]
            # In a backward pass the forward values are known to be right.
            return value.action != "leaf" and value.order >= self.order and not self._agrees(value_id, within)

        return self.ancestors([end], may_be_wrong)

    def recent_partners(self, value_id: ValueId) -> set[ValueId]:
        """Return the other side's ids of this value, and of those that it has just come from."""
        return self.partners_of(self.ancestors([value_id], lambda x: x > value_id - Locating.WINDOW // 2))
