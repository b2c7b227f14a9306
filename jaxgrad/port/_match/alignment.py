"""Pairing the layers of two trees by their structure.

Subtrees that hold the same kinds of layers are candidates for each other, the largest first. One that has no
like is opened, so the two models need not nest their layers alike. Among several candidates the layers' forms
decide, then equal names, and then the order of declaration. What none of those decides stays open.
"""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxgrad._bridge.names import join, loose
from jaxgrad.port._match.trees import Node, Signature, key_under, torch_tree, tree_of

Pair = tuple[Node, Node]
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
    theirs: list[Node]
    ours: list[Node]


def _last_part(node: Node) -> str:
    return re.split("[./]", node.name)[-1].lower()


def _meaning(node: Node) -> str | None:
    meanings = {_MEANINGS[word] for word in _last_part(node).split("_") if word in _MEANINGS}
    return meanings.pop() if len(meanings) == 1 else None


def _grouped(group: Candidates, key: Callable[[Node], Any]) -> dict[Any, Candidates]:
    found: dict[Any, Candidates] = collections.defaultdict(lambda: Candidates([], []))
    for side, nodes in enumerate(group):
        for node in nodes:
            found[key(node)][side].append(node)
    return found


def _by_form(group: Candidates) -> list[Candidates]:
    parts = _grouped(group, lambda node: node.form)
    return [group] if None in parts else list(parts.values())


def _by_name(group: Candidates, name_of: Callable[[Node], str | None]) -> list[Candidates]:
    parts = _grouped(group, name_of)
    even = {name for name, part in parts.items() if name and len(part.theirs) == len(part.ours)}
    if len(even) < len(parts):  # One side may count from 1, or may count its activations too.
        even = {name for name in even if not re.search(r"\d", name)}
    rest = Candidates(*([node for node in nodes if name_of(node) not in even] for nodes in group))
    return [*(part for name, part in parts.items() if name in even), rest]


def _narrowed(group: Candidates) -> list[Candidates]:
    groups = _by_form(group)
    for name_of in (lambda node: loose(node.name), _last_part, _meaning):
        groups = [part for one in groups for part in _by_name(one, name_of)]
    return [one for one in groups if one.theirs and one.ours]


def _fit(theirs: Node, ours: Node) -> bool:
    return None in (theirs.form, ours.form) or theirs.form == ours.form


def _in_order(group: Candidates) -> list[Pair] | None:
    """Return the pairs by the order of declaration, or None if that cannot be relied on."""
    if len(group.theirs) != len(group.ours):
        return None
    sides = [sorted(nodes, key=lambda node: node.ranks) for nodes in group]
    for nodes in sides:
        if not all(first.precedes(second) for first, second in itertools.pairwise(nodes)):
            return None
        # BART declares its key before its query, and a port of it seldom does.
        parts = [meaning for meaning in map(_meaning, nodes) if meaning in _ATTENTION]
        if len(set(parts)) == len(parts) and parts != sorted(parts, key=_ATTENTION.index):
            return None
    pairs = list(zip(*sides, strict=True))
    for theirs, ours in pairs:
        meanings = {_meaning(theirs), _meaning(ours)} - {None}
        if not _fit(theirs, ours) or (len(meanings) > 1 and len(pairs) > 1):
            return None
    return pairs


def _cross(pairs: list[Pair]) -> bool:
    """Whether the two sides declare any of these in another order. torch lists lone tensors before layers."""
    lone = [pair for pair in pairs if not pair[0].children and not pair[0].tensors[0].role]
    layers = [pair for pair in pairs if pair[0].children or pair[0].tensors[0].role]
    for kind in (lone, layers):
        for first, second in itertools.pairwise(sorted(kind, key=lambda pair: pair[1].ranks)):
            if first[1].precedes(second[1]) and second[0].precedes(first[0]):
                return True
    return False


def _stacked(signature: Signature, count: int) -> Signature:
    return frozenset((frozenset((role, size * count) for role, size in kind), n) for kind, n in signature)


class Alignment:
    """What the structure of two trees says about their layers.

    Attributes:
        pairs: The JAX name of each torch layer that is decided. A `*` in torch's name alone is a stack.
        open: For each that is not, some of the JAX layers that would fit.
    """

    def __init__(self, theirs: Node, ours: Node, declared: Callable[[str], Sequence[str] | None]) -> None:
        self.pairs: dict[str, str] = {}
        self.open: dict[str, list[str]] = {}
        self._declared = declared
        self._align([theirs], [ours])

    def _unstacked(self, theirs: Node, ours: Node) -> Pair:
        """Return one layer of torch's list, and one slice of JAX's stack."""
        first = key_under(theirs.name, theirs.children[0].name)
        prefix, star = join(theirs.name, first), join(theirs.name, "*")
        one = [x._replace(layer=star + x.layer[len(prefix) :]) for x in theirs.children[0].tensors]
        sliced = [x._replace(shape=x.shape[1:]) for x in ours.tensors]
        return torch_tree(one, star), tree_of(sliced, self._declared, ours.name)

    def _candidates(self, theirs: list[Node], ours: list[Node]) -> Iterator[Candidates]:
        """Yield the subtrees that hold the same layers. Larger ones go first, so no like is still hidden."""
        waiting: dict[int, Candidates] = {}
        sizes: list[int] = []

        def add(side: int, nodes: list[Node]) -> None:
            for node in nodes:
                if (size := node.size) not in waiting:
                    heapq.heappush(sizes, -size)
                waiting.setdefault(size, Candidates([], []))[side].append(node)

        add(0, theirs)
        add(1, ours)
        while sizes:
            level = waiting.pop(-heapq.heappop(sizes))
            signature = functools.partial(_signature_among, {node.signature for node in level.ours})
            for group in _grouped(level, signature).values():
                is_even = len(group.theirs) == len(group.ours)
                if is_even or not any(node.children for nodes in group for node in nodes):
                    yield group
                    continue
                for side, nodes in enumerate(group):
                    add(side, [child for node in nodes if not node.is_whole for child in node.children])

    def _align(self, theirs: list[Node], ours: list[Node]) -> None:
        sure: list[Pair] = []
        ordered: list[tuple[Candidates, list[Pair]]] = []
        undecided: list[Candidates] = []
        for candidates in self._candidates(theirs, ours):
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
            shown = [node.name for node in group.ours[:_SHOWN]]
            self.open |= {node.name: shown for node in group.theirs}

    def _descend(self, theirs: Node, ours: Node) -> None:
        if theirs.signature != ours.signature:
            if all(x.shape[:1] == (len(theirs.children),) for x in ours.tensors):
                self._descend(*self._unstacked(theirs, ours))
        elif theirs.is_whole:
            if {_last_part(child).split("_")[0] for child in ours.children} >= set(_ATTENTION[:3]):
                self.pairs[theirs.name] = ours.name
        elif theirs.children:
            self._align(theirs.children, ours.children)
        else:
            self.pairs[theirs.name] = ours.name


def _signature_among(in_jax: set[Signature], node: Node) -> Signature:
    """A list of like layers counts as their stack, if JAX has that and not the list."""
    is_list = bool(node.children) and all(key_under(node.name, x.name).isdecimal() for x in node.children)
    if node.signature in in_jax or not is_list or len({child.signature for child in node.children}) > 1:
        return node.signature
    stacked = _stacked(node.children[0].signature, len(node.children))
    return stacked if stacked in in_jax else node.signature
