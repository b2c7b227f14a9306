"""Where each torch tensor lies among the JAX leaves. The functions work on NumPy and on JAX arrays.

A leaf is made in three moves: rows of torch tensors are joined along their output axis, the result is
rearranged by a layout, and several of those are stacked. Each move can be trivial, and each can be undone.

For example, the `q`, `k` and `v` of 12 blocks may be one JAX kernel of shape (12, 64, 192). The weight
`blocks.3.k.weight`, of shape (64, 64), then has one piece: its rows go `into` 64:128 of the joined matrix,
the `layout` transposes that, and the result lies `at` (3,) in the stack.
"""

import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.devices import aligned_zeros, on_host
from jaxgrad._bridge.layouts import SAME, Array, Layout
from jaxgrad._bridge.models import Path

Rows = tuple[range, ...] | None
"""Runs of positions along the output axis. None is all of it."""


def count(rows: tuple[range, ...]) -> int:
    return sum(map(len, rows))


def _library(x: Array) -> types.ModuleType:
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def _index(rows: tuple[range, ...], axis: int) -> tuple[slice | np.ndarray, ...]:
    before = [slice(None)] * axis
    if len(rows) == 1:  # A slice needs no copy.
        return *before, slice(rows[0].start, rows[0].stop)
    return *before, np.concatenate([np.array(run) for run in rows])


def _take(x: Array, rows: Rows, axis: int) -> Array:
    return x if rows is None else x[_index(rows, axis)]


def _joined(parts: Sequence[tuple[Rows, Array]], axis: int) -> Array:
    """The parts in their rows, and summed where they overlap."""
    whole = [x for rows, x in parts if rows is None]
    placed = [(rows, x) for rows, x in parts if rows is not None]
    if not placed:
        return sum(whole[1:], whole[0])
    _, first = placed[0]
    shape = list(first.shape)
    if whole:
        shape[axis] = whole[0].shape[axis]
    else:
        shape[axis] = max(run.stop for rows, _ in placed for run in rows)
    result = sum(whole, _library(first).zeros(shape, first.dtype))
    for rows, x in placed:
        if isinstance(result, np.ndarray):
            result[_index(rows, axis)] += x
        else:
            result = result.at[_index(rows, axis)].add(x)
    return result


@dataclasses.dataclass(frozen=True)
class Piece:
    """The part of a torch tensor that lies in one leaf.

    Attributes:
        path: The leaf.
        layout: How the joined rows are rearranged.
        rows: Which of the tensor's rows these are.
        into: Where they are among the joined rows.
        at: The place in the stack.
        is_added: The leaf holds the sum of these rows and another tensor's, as with an LSTM's two biases.
    """

    path: Path
    layout: Layout = SAME
    rows: Rows = None
    into: Rows = None
    at: tuple[int, ...] = ()
    is_added: bool = False


@dataclasses.dataclass(frozen=True)
class Link:
    """One torch tensor and its pieces. Several links can share a leaf."""

    names: tuple[str, ...]
    """More than one if the tensor is tied. The first is the one that JAX has a counterpart of."""
    pieces: tuple[Piece, ...]
    axis: int = 0
    """The tensor's output axis."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(piece.path for piece in self.pieces)

    @property
    def layout(self) -> Layout:
        return self.pieces[0].layout

    @property
    def is_added(self) -> bool:
        """Whether JAX keeps a part of this tensor only as a term of a sum."""
        return any(piece.is_added for piece in self.pieces)

    def to_flax(self, array: Array) -> list[Array]:
        """The pieces of `array`, each in its leaf's layout."""
        return [piece.layout.to_flax(_take(array, piece.rows, self.axis)) for piece in self.pieces]

    def to_torch(self, arrays: Sequence[Array], *, is_weight: bool = False) -> Array:
        """The tensor, from the leaves at `paths`.

        Two weights that JAX has only the sum of come back as that sum and zero. Both have its gradient.
        """
        parts = []
        for piece, leaf in zip(self.pieces, arrays, strict=True):
            if piece.at:
                leaf = leaf[piece.at]
            part = _take(piece.layout.to_torch(leaf), piece.into, self.axis)
            if is_weight and piece.is_added:
                part = _library(part).zeros_like(part)
            parts.append((piece.rows, part))
        return _joined(parts, self.axis)

    def read(self, values: Mapping[Path, Array], *, is_weight: bool = False) -> Array:
        return self.to_torch([values[path] for path in self.paths], is_weight=is_weight)

    def moved(self, to: Callable[[Path], Path]) -> "Link":
        pieces = tuple(dataclasses.replace(piece, path=to(piece.path)) for piece in self.pieces)
        return dataclasses.replace(self, pieces=pieces)


def flat_link(names: tuple[str, ...]) -> Link:
    """To a dict under torch's names, in torch's layout."""
    return Link(names, (Piece((names[0],)),))


def by_leaf(links: Iterable[Link]) -> dict[Path, list[Link]]:
    found: dict[Path, list[Link]] = {}
    for link in links:
        for path in dict.fromkeys(link.paths):
            found.setdefault(path, []).append(link)
    return found


def read_on_host(
    links: Iterable[Link], leaves: Mapping[Path, Array], *, is_weight: bool = False
) -> Iterator[tuple[Link, np.ndarray]]:
    """Each link's tensor, in some order. A leaf is on the host only while its links are read."""
    sharing: dict[tuple[Path, ...], list[Link]] = {}
    for link in links:
        sharing.setdefault(link.paths, []).append(link)
    for paths, group in sharing.items():
        arrays = [on_host(leaves[path]) for path in paths]
        for link in group:
            yield link, np.asarray(link.to_torch(arrays, is_weight=is_weight))


def _layers(
    path: Path, links: Sequence[Link], tensor: Callable[[Link], Array]
) -> Iterable[tuple[tuple[int, ...], Array]]:
    """Each place in the leaf's stack, with what belongs there."""
    places: dict[tuple[int, ...], list[tuple[Link, Piece]]] = {}
    for link in links:
        for piece in link.pieces:
            if piece.path == path:
                places.setdefault(piece.at, []).append((link, piece))
    for at, members in sorted(places.items()):
        parts = [(piece.into, _take(tensor(link), piece.rows, link.axis)) for link, piece in members]
        link, piece = members[0]
        yield at, piece.layout.to_flax(_joined(parts, link.axis))


def host_leaf(
    path: Path, links: Sequence[Link], tensor: Callable[[Link], np.ndarray], like: Array
) -> np.ndarray:
    """The leaf in memory of its own, shaped and typed as `like`. Tensors are asked for one by one."""
    leaf = aligned_zeros(like.shape, like.dtype)
    for at, part in _layers(path, links, lambda link: np.asarray(tensor(link), like.dtype)):
        leaf[at] = part
    return leaf


def traced_leaf(path: Path, links: Sequence[Link], tensor: Callable[[Link], Array], like: Array) -> Array:
    """`host_leaf` for JAX arrays."""
    parts = [part for _, part in _layers(path, links, tensor)]
    if len(parts) == 1:
        return parts[0].reshape(like.shape)
    return jnp.stack(parts).reshape(like.shape)
