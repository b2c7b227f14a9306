"""A model's unmatched tensors as a tree of layers, in terms that mean the same in torch and in JAX.

A layer is described by the roles and the sizes of its tensors, which no layout changes. A `Linear(4, 6)` is
`{("weight", 24), ("bias", 6)}` whether JAX calls its matrix "kernel" or "w". A container's signature counts
how often it holds each such kind of layer. Only subtrees with equal signatures can be counterparts.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxgrad._bridge.adapters.base import Shape
from jaxgrad._bridge.names import join

# torch's name for each of the tensors that the adapters translate.
ROLES = {
    **dict.fromkeys(
        ["weight", "kernel", "flipped_kernel", "w", "scale", "embedding", "embeddings"], "weight"
    ),
    **dict.fromkeys(["bias", "b", "offset"], "bias"),
    **dict.fromkeys(["running_mean", "mean"], "running_mean"),
    **dict.fromkeys(["running_var", "var"], "running_var"),
}
PART_OF_ATTENTION = "<"
"""The made-up names of the four projections in torch's `MultiheadAttention` begin with this."""
_NUMBERED = re.compile(r"(?P<stem>.*?)_?(?P<number>\d*)")
_AUTOMATIC = re.compile(r"[A-Z]\w*_\d+")

Form = tuple[object, ...] | None
"""A layer's type and direction, such as ("dense", inputs, outputs). None is unknown, and fits any."""
Signature = frozenset[tuple[frozenset[tuple[str, int]], int]]
"""How often a tree has each kind of layer. A kind is the roles of a layer's tensors, with their sizes."""


class Tensor(NamedTuple):
    """A tensor or a leaf.

    Attributes:
        layer: The name that a rule of `rename=` would have for it. That is its own if it has no role.
        role: One of `ROLES`' values, or "" for a tensor that stands alone.
        form: Gives its layer's `Form` from its shape.
    """

    layer: str
    role: str
    shape: Shape
    form: Callable[[Shape], Form]


class Rank(NamedTuple):
    """A place among siblings. Only places in the same series say which comes first."""

    series: str
    number: int


@dataclasses.dataclass(eq=False)
class Node:
    """A layer if it has no children, and else a container of several.

    Attributes:
        ranks: Its place, and that of each container that it is in, from the outside in.
    """

    name: str
    tensors: list[Tensor]
    ranks: tuple[Rank, ...]
    children: list[Node]
    signature: Signature

    @property
    def is_whole(self) -> bool:
        """Whether it is torch's `MultiheadAttention`, whose parts have no names that a rule could use."""
        return bool(self.children) and key_under(self.name, self.children[0].name).startswith(
            PART_OF_ATTENTION
        )

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def form(self) -> Form:
        if self.children:
            return None
        return next((x.form(x.shape) for x in self.tensors if x.role in ("weight", "")), None)

    def precedes(self, other: Node) -> bool | None:
        """Whether it was declared first, or None if nothing shows that."""
        for rank, other_rank in zip(self.ranks, other.ranks, strict=False):
            if rank.series != other_rank.series:
                return None
            if rank.number != other_rank.number:
                return rank.number < other_rank.number
        return None


def key_under(container: str, name: str) -> str:
    """Return the part of `name` that follows the container's."""
    return name[len(container) :].removeprefix(".").partition(".")[0]


def _by_number(keys: Sequence[str]) -> list[Rank]:
    """Linen's `Dense_0` and `Dense_1`, and Haiku's `linear` and `linear_1`, are each a series."""
    found = [_NUMBERED.fullmatch(key) for key in keys]
    ranks = [Rank(one["stem"], int(one["number"] or 0)) for one in found if one]
    numbers = collections.defaultdict(list)
    for rank in ranks:
        numbers[rank.series].append(rank.number)
    # Numbers with gaps, as in `size_64` and `size_128`, need not be an order. A list's indices always are.
    counting = {""}
    for series, own in numbers.items():
        if sorted(own) == list(range(min(own), min(own) + len(own))):
            counting.add(series)
    for i, key in enumerate(keys):
        if ranks[i].series not in counting:
            ranks[i] = Rank(f".{key}", 0)  # A series of its own.
    return ranks


def _ranks(keys: Sequence[str], declared: Sequence[str] | None) -> list[Rank]:
    # Linen numbers its layers by type as they are called, which is seldom how torch's were declared.
    if declared is None or all(map(_AUTOMATIC.fullmatch, keys)):
        return _by_number(keys)
    places = {key: i for i, key in enumerate(declared)}
    return [Rank("", places.get(key, -1)) for key in keys]


def _summed(signatures: Iterable[Signature]) -> Signature:
    total = collections.Counter[frozenset[tuple[str, int]]]()
    for signature in signatures:
        total.update(dict(signature))
    return frozenset(total.items())


def tree_of(
    tensors: list[Tensor],
    declared: Callable[[str], Sequence[str] | None],
    name: str = "",
    ranks: tuple[Rank, ...] = (),
) -> Node:
    """Return the tree of the tensors under `name`. A container of one child is left out.

    `declared` gives the keys of a container in the order of their declaration, or None if that is lost.
    """
    groups: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(key_under(name, tensor.layer), []).append(tensor)

    def layer(own: list[Tensor], ranks: tuple[Rank, ...]) -> Node:
        kind = frozenset((tensor.role, math.prod(tensor.shape)) for tensor in own)
        return Node(name, own, ranks, [], frozenset([(kind, 1)]))

    children = []
    for (key, own), rank in zip(groups.items(), _ranks(list(groups), declared(name)), strict=True):
        place = (*ranks, rank)
        children.append(tree_of(own, declared, join(name, key), place) if key else layer(own, place))
    if len(children) == 1:
        return children[0]
    return Node(name, tensors, ranks, children, _summed(child.signature for child in children))


def torch_tree(tensors: list[Tensor], name: str = "") -> Node:
    """torch lists its tensors in the order of their declaration."""
    keys: dict[str, dict[str, None]] = {}
    for tensor in tensors:
        parts = tensor.layer.split(".")
        for i, key in enumerate(parts):
            keys.setdefault(join(*parts[:i]), {})[key] = None
    return tree_of(tensors, lambda container: list(keys.get(container, ())), name)
