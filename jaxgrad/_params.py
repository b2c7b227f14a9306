"""Lining up gradients, flags and state with the parameters, by path.

Paths and not treedefs, because `nnx.Optimizer` wraps the leaves for `init` and unwraps them for `update`,
and because an error should name the leaf.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse import BCOO

from jaxgrad._checks import is_array_like

PyTree: TypeAlias = Any
KeyPath = tuple[Any, ...]
_BOX = jax.tree_util.GetAttrKey("value")


def plain_key(key: Any) -> Any:
    """The name or the number in one step of a path."""
    return next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field))


def is_gradient(x: Any) -> bool:
    """The `is_leaf` of a tree of gradients, where None and sparse arrays are leaves."""
    return x is None or isinstance(x, BCOO)


def is_box(node: Any) -> bool:
    """Whether Flax wraps an array in `node`. By name, so that Flax need not be imported."""
    return any(
        cls.__name__ in ("Variable", "AxisMetadata") and cls.__module__.startswith("flax.")
        for cls in type(node).__mro__
    )


def unboxed(tree: PyTree, paths: list[KeyPath]) -> list[KeyPath]:
    """`paths` into `tree` without their step into a box. A user's field may be called `value` too."""
    if not any(path and path[-1] == _BOX for path in paths):
        return paths
    boxes = {path for path, node in jax.tree.leaves_with_path(tree, is_box) if is_box(node)}
    return [path[:-1] if path and path[-1] == _BOX and path[:-1] in boxes else path for path in paths]


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] = lambda node: False) -> dict[KeyPath, Any]:
    """The leaves of `tree`, with None and the holes that `optax.partition` leaves."""
    pairs = jax.tree.leaves_with_path(
        tree, lambda x: is_gradient(x) or isinstance(x, optax.MaskedNode) or (is_leaf(x) and not is_box(x))
    )
    paths = unboxed(tree, [path for path, _ in pairs])
    return {path: leaf for path, (_, leaf) in zip(paths, pairs, strict=True)}


def _longest_prefix(path: KeyPath, among: Collection[KeyPath]) -> KeyPath | None:
    """Return `path` or its nearest ancestor that is `among` those paths, or None."""
    for length in range(len(path), -1, -1):
        if path[:length] in among:
            return path[:length]
    return None


def is_float_array(leaf: Any) -> bool:
    has_dtype = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    return has_dtype and jnp.issubdtype(leaf.dtype, jnp.inexact)


def without_untrained(params: PyTree, grads: PyTree, count: int | None = None) -> PyTree:
    """Put None for the leaves that are no parameters, such as the activations in an Equinox model.

    Those have None for a gradient, and are no float arrays. If the state is known to be for `count`
    parameters and more are left, then the arrays without a gradient were frozen when the state was made.
    """
    pairs, treedef = jax.tree.flatten_with_path(params)
    if len(pairs) == count:
        return params
    absent = {path for path, grad in jax.tree.leaves_with_path(grads, is_gradient) if grad is None}
    if not absent:
        return params
    has_gradient = [_longest_prefix(path, absent) is None for path, _ in pairs]
    kept = [has or is_float_array(leaf) for has, (_, leaf) in zip(has_gradient, pairs, strict=True)]
    if sum(has_gradient) == count:
        kept = has_gradient
    leaves = [leaf if keep else None for keep, (_, leaf) in zip(kept, pairs, strict=True)]
    return jax.tree.unflatten(treedef, leaves)


class Params:
    """A flattened tree of parameters. `name` is the argument that it came from."""

    def __init__(self, tree: Any, name: str = "params") -> None:
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(tree, lambda x: isinstance(x, BCOO))
        self.name = name
        self.paths = unboxed(tree, [path for path, _ in pairs])
        self.leaves: list[Any] = []
        self._tree = tree
        for i, (_, leaf) in enumerate(pairs):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                leaf = jnp.zeros(leaf.shape, leaf.dtype)
            elif is_array_like(leaf):
                leaf = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
            elif not isinstance(leaf, BCOO) or name == "params":
                raise TypeError(f"{self.where(i)} must be a dense array, got {type(leaf).__name__}")
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"{self.where(i)} must be floating-point or complex, got {leaf.dtype}")
            self.leaves.append(leaf)

    def __len__(self) -> int:
        return len(self.leaves)

    def where(self, index: int, name: str | None = None) -> str:
        return (name or self.name) + jax.tree_util.keystr(self.paths[index])

    def node_types(self) -> set[type]:
        """The types of the containers in the tree."""
        found, waiting = set(), [self.treedef]
        while waiting:
            treedef = waiting.pop()
            if node := treedef.node_data():
                found.add(node[0])
                waiting += treedef.children()
        return found

    def line_up(
        self,
        name: str,
        tree: Any,
        *,
        prefix: bool = False,
        optional: Collection[int] = (),
        is_leaf: Callable[[Any], bool] = lambda node: False,
    ) -> list[Any]:
        """One entry of `tree` per parameter. None, or with `prefix` any leaf, may stand for a subtree.

        The parameters at the positions `optional` get None if they have no entry.
        """
        entries = by_path(tree, is_leaf)
        used, found = set(), list[Any]()
        for i, path in enumerate(self.paths):
            key = _longest_prefix(path, entries)
            if key is None and i in optional:
                found.append(None)
                continue
            if key is None or not (key == path or entries[key] is None or prefix):
                raise ValueError(f"{name} has no entry for {self.where(i)}")
            used.add(key)
            found.append(entries[key])
        for path, leaf in entries.items():
            if path in used or not is_entry(leaf):
                continue
            # All flags reach each part of an `optax.partition`, which has holes for the other parts.
            if not (prefix and self._has_place_for(path)):
                raise ValueError(f"{name}{jax.tree_util.keystr(path)} has no counterpart in {self.name}")
        return found

    def _has_place_for(self, path: KeyPath) -> bool:
        """Whether `path` leads to a node of the tree, or into a hole that `optax.partition` has left."""
        nodes, holes = self._nodes_and_holes
        return path in nodes or _longest_prefix(path, holes) is not None

    @functools.cached_property
    def _nodes_and_holes(self) -> tuple[set[KeyPath], set[KeyPath]]:
        nodes: set[KeyPath] = {()}
        holes = set()
        for path, leaf in by_path(self._tree).items():
            nodes.update(path[:n] for n in range(len(path) + 1))
            if isinstance(leaf, optax.MaskedNode):
                holes.add(path)
        return nodes, holes

    def gradients(self, grads: Any, optional: Collection[int] = ()) -> list[Any]:
        found = self.line_up("grads", grads, optional=optional)
        for i, (grad, param) in enumerate(zip(found, self.leaves, strict=True)):
            if grad is None:
                continue
            if not isinstance(grad, jax.Array | BCOO):
                if not is_array_like(grad):
                    raise TypeError(f"{self.where(i, 'grads')} must be an array, got {type(grad).__name__}")
                grad = found[i] = jnp.asarray(grad)
            if grad.shape != param.shape:
                raise ValueError(
                    f"{self.where(i, 'grads')} has shape {grad.shape}, but {self.where(i)} has {param.shape}"
                )
            if grad.dtype.kind == "c" and param.dtype.kind != "c":
                raise TypeError(f"{self.where(i, 'grads')} is complex, but {self.where(i)} is {param.dtype}")
        return found

    def flags(self, active: Any) -> list[Any]:
        """`active` as one Python or traced boolean per parameter."""
        if active is None:
            return [True] * len(self)
        found = self.line_up("active", active, prefix=True)
        for i, flag in enumerate(found):
            if not is_array_like(flag) or np.ndim(flag) or jnp.result_type(flag).kind != "b":
                raise TypeError(f"{self.where(i, 'active')} must be one boolean, got {flag!r}")
        return [flag if isinstance(flag, jax.Array) else bool(flag) for flag in found]


def is_entry(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, optax.MaskedNode)
