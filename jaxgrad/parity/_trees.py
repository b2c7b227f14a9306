"""Nests of arrays: naming their leaves, and handing the same values to both frameworks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.tensors import to_numpy
from jaxgrad._params import PyTree
from jaxgrad.parity._judge.numbers import is_float

# Users draw their inputs from default_rng(seed). With this beside the seed, ours are other numbers.
_OWN_STREAM = 0x6A617867


def is_tensor(x: object) -> bool:
    return hasattr(x, "requires_grad") and hasattr(x, "dtype")


def as_numpy(tree: PyTree) -> PyTree:
    """Arrays and tensors become NumPy arrays of their own. Python values stay as they are."""

    def convert(x: Any) -> Any:
        if is_tensor(x):
            return np.array(to_numpy(x))
        return np.array(x) if hasattr(x, "shape") else x

    return jax.tree.map(convert, tree)


def named_leaves(tree: PyTree, name: str) -> dict[str, Any]:
    """The leaves under names that two frameworks agree on: a tuple is a list, and a record is a dict."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping | type):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        children = sorted(tree.items(), key=lambda item: repr(item[0]))
    elif isinstance(tree, list | tuple):
        children = list(enumerate(tree))
    else:
        return {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    found: dict[str, Any] = {}
    for key, child in children:
        found |= named_leaves(child, f"{name}[{key!r}]")
    return found


def float_leaves(tree: PyTree, name: str) -> dict[str, Any]:
    """The leaves that have a gradient."""
    leaves = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): x for path, x in leaves if is_float(x)}


def with_leaves(tree: PyTree, name: str, new: Mapping[str, Any]) -> PyTree:
    """`tree` with other values for the leaves that `float_leaves` named."""
    return jax.tree.map_with_path(lambda path, x: new.get(name + jax.tree_util.keystr(path), x), tree)


def own_generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_OWN_STREAM,)))


def random_like(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(x.shape)
    if np.iscomplexobj(x):
        values = values + 1j * rng.standard_normal(x.shape)
    return np.asarray(values).astype(x.dtype)
