"""Putting the values of a region in order, the likeliest to be at fault first.

The root is only where a fault first shows. A sketch does not see the order of the elements, and a multiple of
torch's value counts as reconverging. So a value may have lost its order or its scale well before the root,
and a table may be wrong long before it is used. A *table* is any array that is no activation or weight, such
as a mask or the angles of a rotary embedding.
"""

import enum

from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.trace import ValueId
from jaxgrad.parity._judge.tolerances import Locating


class SuspectRank(enum.IntEnum):
    """Why a value is a suspect. A lower rank comes first."""

    WRONG_TABLE = enum.auto()
    """A table that the other side lacks, or has in another order. No wrong activation can cause that."""
    REORDERED = enum.auto()
    """An activation with the other side's elements in another order, which makes the root wrong by itself."""
    SCALED = enum.auto()
    """An unmatched multiple of its operand. That is weaker evidence, since the factor may only have moved."""
    WRONG_MASK = enum.auto()
    """A mask or an index that comes from the data, and that the other side lacks. It cannot be a root."""
    ROOT = enum.auto()
    """Without any evidence of an earlier cause, the fault is where it first shows."""
    AFTER_ROOT = enum.auto()
    """The root may be only another way to write things, and the fault in one of the next activations."""
    BEFORE_ROOT = enum.auto()
    """An activation before the root. It has reconverged or cannot be compared, so it is likely right."""
    BUILT_TABLE = enum.auto()
    """A table against which nothing is known. Masks are here, since their sketches prove nothing."""
    MOVED_TABLE = enum.auto()
    """What cuts or broadcasts a mask is less often wrong than what builds it."""
    LATER_TABLE = enum.auto()
    """A table or a weight that is used only after the root, and so cannot have made the root differ."""
    WEIGHT = enum.auto()
    """A rearranged weight comes last, since it is mostly just transposed."""


# A fault spreads forwards, so where there is evidence, the earliest value with it is the cause. Among the
# others, the one that is nearest to the root comes first.
_EARLIEST_FIRST = (
    SuspectRank.WRONG_TABLE,
    SuspectRank.REORDERED,
    SuspectRank.SCALED,
    SuspectRank.WRONG_MASK,
    SuspectRank.ROOT,
    SuspectRank.AFTER_ROOT,
)


class _Ranking:
    """Gives the ranks around one root."""

    def __init__(self, graph: Graph, root: ValueId, within: float) -> None:
        self._graph = graph
        self._root = root
        self._within = within
        self._reconverges = graph.reconverges_at(graph.partners)
        self.up_to_root = graph.region(root, within)

    def _is_unmatched(self, value_id: ValueId) -> bool:
        value = self._graph.values[value_id]
        return value_id not in self._graph.partners and value.is_distinctive and value.size > 1

    def _can_a_factor_explain_the_root(self) -> bool:
        """A factor passes through a product. So one that is no multiple of torch's has another fault."""
        graph = self._graph
        factors = sum(x.is_activation and x.order == graph.order for x in graph.operands(self._root))
        is_product = graph.values[self._root].action == "product" and factors >= 2
        return not is_product or self._root in graph.multiples or self._root in graph.rescaled

    def _of_table(self, value_id: ValueId, is_reordered: bool) -> SuspectRank:
        value = self._graph.values[value_id]
        if value.sketch is None:
            return SuspectRank.WEIGHT
        # Each side counts positions in its own way, so those need no match.
        is_missing = self._is_unmatched(value_id) and not value.sketch.is_plain
        if is_reordered or (is_missing and not self._reconverges(value_id)):
            return SuspectRank.WRONG_TABLE
        return SuspectRank.MOVED_TABLE if value.action == "move" else SuspectRank.BUILT_TABLE

    def _is_wrong_scalar(self, value_id: ValueId) -> bool:
        """What is divided by a wrong spread is still a multiple of torch's, so the root comes much later."""
        value = self._graph.values[value_id]
        is_scalar = value.size == 1 and value.is_distinctive and not value.order
        return is_scalar and value_id != self._root and not self._reconverges(value_id)

    def _is_wrong_mask(self, value_id: ValueId) -> bool:
        """Booleans do not count, since many of JAX's functions make their own."""
        value = self._graph.values[value_id]
        if value.sketch is None or value.is_distinctive or value.sketch.is_constant or value.order:
            return False
        is_computed = value.action != "move" and value.dtype != "bool"
        return is_computed and value_id not in self._graph.partners and not self._reconverges(value_id)

    def _of_activation(self, value_id: ValueId, is_reordered: bool) -> SuspectRank:
        if self._is_wrong_mask(value_id):
            return SuspectRank.WRONG_MASK
        if is_reordered:
            return SuspectRank.REORDERED
        is_lone_factor = self._is_unmatched(value_id) and self._graph.is_scaling(value_id)
        is_scaled = self._is_wrong_scalar(value_id) or (
            is_lone_factor and self._can_a_factor_explain_the_root()
        )
        if is_scaled and value_id not in self._graph.cleared:
            return SuspectRank.SCALED
        return SuspectRank.ROOT if value_id == self._root else SuspectRank.BEFORE_ROOT

    def rank(self, value_id: ValueId) -> SuspectRank:
        is_activation = self._graph.values[value_id].is_activation
        is_reordered = bool(self._graph.is_reordered(value_id, self._within))
        if value_id not in self.up_to_root and not is_reordered:
            return SuspectRank.AFTER_ROOT if is_activation else SuspectRank.LATER_TABLE
        if is_activation:
            return self._of_activation(value_id, is_reordered)
        return self._of_table(value_id, is_reordered)

    def sort_key(self, value_id: ValueId) -> tuple[SuspectRank, int]:
        rank = self.rank(value_id)
        return rank, value_id if rank in _EARLIEST_FIRST else -value_id


def ranked(graph: Graph, root: ValueId, end: ValueId, within: float) -> list[ValueId]:
    """Return the suspects in the regions of `root` and of `end`, the likeliest first.

    `end` is the root or a later value, by which the fault has surely happened.
    """
    ranking = _Ranking(graph, root, within)
    region = ranking.up_to_root | graph.region(end, within)
    return sorted((x for x in region if graph.values[x].has_call), key=ranking.sort_key)


def ranked_from_a_table(graph: Graph, root: ValueId, within: float) -> list[ValueId]:
    """Return the suspects of the first value from `root` on that uses a wrong table, if one does.

    The root itself may be another way to write things, which that table keeps from reconverging.
    """
    for value_id in graph.descendants(root)[: Locating.CANDIDATES]:
        suspects = ranked(graph, value_id, value_id, within)
        if suspects and not graph.values[suspects[0]].is_activation:
            return suspects
    return []
