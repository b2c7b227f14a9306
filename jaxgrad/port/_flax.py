"""An NNX module or Linen variables, seen as leaves with paths."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx

Path = tuple[Any, ...]


def keys(path: Path) -> Path:
    """A JAX key path as plain keys, without the step into a variable's box."""
    return tuple(key.key if hasattr(key, "key") else key.idx for key in path if not hasattr(key, "name"))


def by_keys(tree: Any) -> dict[Path, Any]:
    return {keys(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class FlaxLeaf(NamedTuple):
    names: list[str]
    """More than one if the variable is shared."""
    kind: Literal["parameter", "statistic", "other"]


def walk(node: Any, prefix: Path = (), ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in an NNX module, under each of its names. NNX's own iterators give shared objects once."""
    yield dotted(prefix), node
    if id(node) in ancestors or isinstance(node, nnx.Variable):
        return
    children: Any = ()
    if isinstance(node, nnx.Pytree):
        children = [(key, value) for key, value in vars(node).items() if not str(key).startswith("_pytree")]
    elif isinstance(node, Mapping | list | tuple):
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
    for key, child in children:
        yield from walk(child, (*prefix, key), (*ancestors, id(node)))


class FlaxModel:
    """For Linen, a path starts with its collection and a name does not."""

    def __init__(self, model: Any) -> None:
        self.model, self.is_nnx = model, isinstance(model, nnx.Module)
        if not self.is_nnx and not (isinstance(model, Mapping) and "params" in model):
            raise TypeError(
                "flax_model must be an nnx.Module, or Linen variables with their 'params' collection, "
                f"got {type(model).__name__}"
            )
        self.objects = dict(walk(model)) if self.is_nnx else {}
        names: dict[int, list[str]] = {}
        for name, node in self.objects.items():
            names.setdefault(id(node), []).append(name)
        self.leaves: dict[Path, FlaxLeaf] = {}
        for path in self.values():
            if not self.is_nnx:
                kind: Any = {"params": "parameter", "batch_stats": "statistic"}.get(path[0], "other")
                self.leaves[path] = FlaxLeaf([dotted(path[1:])], kind)
            elif not isinstance(node := self.objects.get(dotted(path)), nnx.RngState):
                kind = (
                    "parameter"
                    if isinstance(node, nnx.Param)
                    else "statistic"
                    if isinstance(node, nnx.BatchStat)
                    else "other"
                )
                self.leaves[path] = FlaxLeaf(
                    names[id(node)] if isinstance(node, nnx.Variable) else [dotted(path)], kind
                )

    def tree(self) -> Any:
        return nnx.state(self.model) if self.is_nnx else self.model

    def values(self) -> dict[Path, Any]:
        return by_keys(self.tree())

    def params(self) -> Any:
        """The tree that an optimizer sees."""
        return nnx.as_pure(nnx.state(self.model, nnx.Param)) if self.is_nnx else self.model["params"]

    def param_path(self, path: Path) -> Path:
        return path if self.is_nnx else path[1:]

    def write(self, values: Iterator[tuple[Path, np.ndarray]]) -> None:
        """Each value takes the dtype and sharding of the one that it replaces, which is freed at once."""
        old, new = self.values(), {}
        for path, value in values:
            like = old.pop(path)
            sharding = getattr(like, "sharding", None)
            keep = isinstance(sharding, jax.sharding.NamedSharding) or getattr(like, "committed", False)
            # The copy keeps JAX from sharing memory that torch goes on writing to.
            array = jax.device_put(np.array(value, like.dtype, order="C"), sharding if keep else None)
            if self.is_nnx:
                nnx.update(self.model, nnx.from_flat_state([(path, array)]))
            else:
                new[path] = array
        if not self.is_nnx:
            self.model = jax.tree.map_with_path(lambda path, leaf: new.get(keys(path), leaf), self.model)
