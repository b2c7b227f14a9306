"""Pairing the layers of two trees by their structure.

Subtrees that hold the same kinds of layers are candidates for each other, the largest first. One that has no
like is opened, so the two models need not nest their layers alike. Among several candidates the layers' forms
decide, then equal names, and then the order of declaration. What none of those decides stays open.

For example, torch has `enc.0` and `enc.2`, both a `Linear(8, 8)`, and `fc`, a `Linear(8, 3)`. JAX has
`first`, `second` and `head`. Nothing in JAX is like `enc`, so that is opened. `fc` and `head` are then the
only layers of their size, and the order of declaration pairs `enc.0` with `first` and `enc.2` with `second`.
"""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxgrad._bridge.names import join, loose
from jaxgrad.port._match.trees import Node, Signature, key_under, torch_tree, tree_of

Pair = tuple[Node, Node]
"""A subtree in torch, and its counterpart in JAX."""
Key = TypeVar("Key")
_SHOWN = 4  # An open layer lists so many of its candidates.
# Layers of one shape that models declare in any order, by the words that they are named with.
_WORDS = {
    "query": ("q", "query", "queries", "wq"),
    "key": ("k", "key", "keys", "wk"),
    "value": ("v", "value", "values", "wv"),
    "out": ("o", "out", "output", "wo"),
    "encoder": ("enc", "encoder"),
    "decoder": ("dec", "decoder"),
    "gate": ("gate",),
    "up": ("up",),
    "down": ("down",),
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words}
_ATTENTION = ("query", "key", "value", "out")


class Candidates(NamedTuple):
    """Subtrees of which any in torch could be the counterpart of any in JAX."""

    in_torch: list[Node]
    in_jax: list[Node]


def _last_part(node: Node) -> str:
    return re.split("[./]", node.name)[-1].lower()


def _meaning(node: Node) -> str | None:
    meanings = {_MEANINGS[word] for word in _last_part(node).split("_") if word in _MEANINGS}
    return meanings.pop() if len(meanings) == 1 else None


def _grouped(group: Candidates, key: Callable[[Node], Key]) -> dict[Key, Candidates]:
    found: dict[Key, Candidates] = collections.defaultdict(lambda: Candidates([], []))
    for side, nodes in enumerate(group):
        for node in nodes:
            found[key(node)][side].append(node)
    return found


def _by_form(group: Candidates) -> list[Candidates]:
    parts = _grouped(group, lambda node: node.form)
    return [group] if None in parts else list(parts.values())


def _by_name(group: Candidates, name_of: Callable[[Node], str | None]) -> list[Candidates]:
    """Split off those that have one name, where both sides have equally many of them."""
    parts = _grouped(group, name_of)
    agreeing = []
    for name, part in parts.items():
        if name and len(part.in_torch) == len(part.in_jax):
            agreeing.append(name)
    if len(agreeing) < len(parts):  # One side may count from 1, or may count its activations too.
        agreeing = [name for name in agreeing if not re.search(r"\d", name)]
    split_off = set(agreeing)
    rest = Candidates(
        [node for node in group.in_torch if name_of(node) not in split_off],
        [node for node in group.in_jax if name_of(node) not in split_off],
    )
    return [*(parts[name] for name in agreeing), rest]


def _narrowed(group: Candidates) -> list[Candidates]:
    groups = _by_form(group)
    for name_of in (lambda node: loose(node.name), _last_part, _meaning):
        groups = [part for one in groups for part in _by_name(one, name_of)]
    return [one for one in groups if one.in_torch and one.in_jax]


def _fit(torch_node: Node, jax_node: Node) -> bool:
    return None in (torch_node.form, jax_node.form) or torch_node.form == jax_node.form


def _has_a_reliable_order(nodes: list[Node]) -> bool:
    if not all(first.precedes(second) for first, second in itertools.pairwise(nodes)):
        return False
    # BART declares its key before its query, and a port of it seldom does.
    projections = [meaning for meaning in map(_meaning, nodes) if meaning in _ATTENTION]
    are_distinct = len(set(projections)) == len(projections)
    return not are_distinct or projections == sorted(projections, key=_ATTENTION.index)


def _in_order(group: Candidates) -> list[Pair] | None:
    """Return the pairs by the order of declaration, or None if that cannot be relied on."""
    if len(group.in_torch) != len(group.in_jax):
        return None
    torch_nodes, jax_nodes = (sorted(nodes, key=lambda node: node.ranks) for nodes in group)
    if not _has_a_reliable_order(torch_nodes) or not _has_a_reliable_order(jax_nodes):
        return None
    pairs = list(zip(torch_nodes, jax_nodes, strict=True))
    for torch_node, jax_node in pairs:
        names_disagree = len({_meaning(torch_node), _meaning(jax_node)} - {None}) > 1
        if not _fit(torch_node, jax_node) or (names_disagree and len(pairs) > 1):
            return None
    return pairs


def _cross(pairs: list[Pair]) -> bool:
    """Return whether the two sides declare any of these in another order."""
    # torch lists a module's own tensors before its layers, so the two kinds are compared separately.
    lone_tensors = []
    layers = []
    for torch_node, jax_node in sorted(pairs, key=lambda pair: pair[1].ranks):
        if torch_node.children or torch_node.tensors[0].role:
            layers.append((torch_node, jax_node))
        else:
            lone_tensors.append((torch_node, jax_node))
    for kind in (lone_tensors, layers):
        for (torch_first, jax_first), (torch_second, jax_second) in itertools.pairwise(kind):
            if jax_first.precedes(jax_second) and torch_second.precedes(torch_first):
                return True
    return False


def _inside(nodes: list[Node]) -> list[Node]:
    children = []
    for node in nodes:
        if not node.is_whole:
            children += node.children
    return children


class _BySize:
    """The subtrees that wait to be paired. Those of the largest size come out first."""

    def __init__(self) -> None:
        self._waiting: dict[int, Candidates] = {}
        self._negated_sizes: list[int] = []  # A heap.

    def add(self, nodes: Candidates) -> None:
        for size, new in _grouped(nodes, lambda node: node.size).items():
            if size not in self._waiting:
                heapq.heappush(self._negated_sizes, -size)
                self._waiting[size] = Candidates([], [])
            self._waiting[size].in_torch.extend(new.in_torch)
            self._waiting[size].in_jax.extend(new.in_jax)

    def __iter__(self) -> Iterator[Candidates]:
        while self._negated_sizes:
            yield self._waiting.pop(-heapq.heappop(self._negated_sizes))


def _candidates(nodes: Candidates) -> Iterator[Candidates]:
    """Yield the subtrees that hold the same layers. Larger ones go first, so no like is still hidden."""
    waiting = _BySize()
    waiting.add(nodes)
    for same_size in waiting:
        signature = functools.partial(_signature_among, {node.signature for node in same_size.in_jax})
        for group in _grouped(same_size, signature).values():
            is_even = len(group.in_torch) == len(group.in_jax)
            if is_even or not any(node.children for node in group.in_torch + group.in_jax):
                yield group
            else:
                waiting.add(Candidates(_inside(group.in_torch), _inside(group.in_jax)))


def _stacked(signature: Signature, count: int) -> Signature:
    return frozenset((frozenset((role, size * count) for role, size in kind), n) for kind, n in signature)


class Alignment:
    """What the structure of two trees says about their layers.

    Attributes:
        pairs: The JAX name of each torch layer that is decided. A `*` in torch's name alone is a stack.
        open: For each that is not, some of the JAX layers that would fit.
    """

    def __init__(
        self, torch_node: Node, jax_node: Node, declared: Callable[[str], Sequence[str] | None]
    ) -> None:
        self.pairs: dict[str, str] = {}
        self.open: dict[str, list[str]] = {}
        self._declared = declared
        self._align([torch_node], [jax_node])

    def _unstacked(self, torch_node: Node, jax_node: Node) -> Pair:
        """Return one layer of torch's list, and one slice of JAX's stack."""
        first = key_under(torch_node.name, torch_node.children[0].name)
        prefix, star = join(torch_node.name, first), join(torch_node.name, "*")
        one = [x._replace(layer=star + x.layer[len(prefix) :]) for x in torch_node.children[0].tensors]
        sliced = [x._replace(shape=x.shape[1:]) for x in jax_node.tensors]
        return torch_tree(one, star), tree_of(sliced, self._declared, jax_node.name)

    def _align(self, torch_nodes: list[Node], jax_nodes: list[Node]) -> None:
        sure: list[Pair] = []
        ordered: list[tuple[Candidates, list[Pair]]] = []
        undecided: list[Candidates] = []
        for candidates in _candidates(Candidates(torch_nodes, jax_nodes)):
            for group in _narrowed(candidates):
                pairs = _in_order(group)
                if pairs is None:
                    undecided.append(group)
                elif len(pairs) == 1:
                    sure += pairs
                else:
                    ordered.append((group, pairs))
        by_order = [pair for _, pairs in ordered for pair in pairs]
        if _cross(sure + by_order):  # Then the port does not follow torch's order.
            by_order = []
            undecided += [group for group, _ in ordered]
        for pair in sure + by_order:
            self._descend(*pair)
        for group in undecided:
            shown = [node.name for node in group.in_jax[:_SHOWN]]
            self.open |= {node.name: shown for node in group.in_torch}

    def _descend(self, torch_node: Node, jax_node: Node) -> None:
        """Go on inside two subtrees that are counterparts, or note the pair if they are single layers."""
        if torch_node.signature != jax_node.signature:  # JAX has torch's list as a stack.
            if all(x.shape[:1] == (len(torch_node.children),) for x in jax_node.tensors):
                self._descend(*self._unstacked(torch_node, jax_node))
        elif torch_node.is_whole:
            if {_last_part(child).split("_")[0] for child in jax_node.children} >= set(_ATTENTION[:3]):
                self.pairs[torch_node.name] = jax_node.name
        elif torch_node.children:
            self._align(torch_node.children, jax_node.children)
        else:
            self.pairs[torch_node.name] = jax_node.name


def _signature_among(in_jax: set[Signature], node: Node) -> Signature:
    """A list of like layers counts as their stack, if JAX has that and not the list."""
    is_list = bool(node.children) and all(key_under(node.name, x.name).isdecimal() for x in node.children)
    if node.signature in in_jax or not is_list or len({child.signature for child in node.children}) > 1:
        return node.signature
    stacked = _stacked(node.children[0].signature, len(node.children))
    return stacked if stacked in in_jax else node.signature
