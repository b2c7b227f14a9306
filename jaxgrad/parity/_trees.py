"""Nests of arrays: naming their leaves, and handing the same values to both frameworks."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.devices import is_key
from jaxgrad._bridge.tensors import to_numpy
from jaxgrad._params import PyTree
from jaxgrad.parity._judge.numbers import is_float

# Users draw their inputs from default_rng(seed). With this beside the seed, the check draws other numbers.
_OWN_STREAM = 0x6A617867
_KEY = "jax.random.key "
"""NumPy has no random keys, so one that is an input is kept as a text that starts with this."""


def is_tensor(x: object) -> bool:
    return hasattr(x, "requires_grad") and hasattr(x, "dtype")


def as_numpy(tree: PyTree) -> PyTree:
    """Arrays and tensors become NumPy arrays of their own. Python values stay as they are."""

    def convert(x: Any) -> Any:
        if isinstance(x, jax.Array) and is_key(x):
            return _KEY + json.dumps([str(jax.random.key_impl(x)), jax.random.key_data(x).tolist()])
        if is_tensor(x):
            return np.array(to_numpy(x))
        return np.array(x) if hasattr(x, "shape") else x

    return jax.tree.map(convert, tree)


def _is_key_text(x: object) -> bool:
    return isinstance(x, str) and x.startswith(_KEY)


def with_keys(tree: PyTree) -> PyTree:
    """Return the inputs with the random keys that `as_numpy` has turned into text."""

    def restored(x: Any) -> Any:
        if not _is_key_text(x):
            return x
        implementation, data = json.loads(x.removeprefix(_KEY))
        return jax.random.wrap_key_data(jax.numpy.array(data, np.uint32), impl=implementation)

    return jax.tree.map(restored, tree)


def key_inputs(tree: PyTree, name: str = "inputs") -> dict[str, Any]:
    """Return the random keys among inputs that `as_numpy` has converted, named as by `float_leaves`.

    `jax.random.PRNGKey` makes a key as two plain integers, so any such pair counts.
    """
    keys = {}
    for path, x in leaves_by_path(tree).items():
        is_pair = isinstance(x, np.ndarray) and x.dtype == np.uint32 and x.shape[-1:] == (2,)
        if is_pair or _is_key_text(x):
            keys[name + path] = x
    return keys


def _is_plain_key(x: Any) -> bool:
    """Return whether this tensor may be what `jax.random.PRNGKey` has made."""
    return is_tensor(x) and str(x.dtype) == "torch.uint32" and x.shape[-1:] == (2,)


def _signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(fn, "forward", fn))
    except ValueError:  # A function that is written in C has no signature.
        return None


def call_without_keys(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call torch's side, which is given a JAX key only where its signature insists on an argument."""
    if not any(_is_key_text(x) or _is_plain_key(x) for x in (*args, *kwargs.values())):
        return fn(*args, **kwargs)
    signature = _signature(fn)
    # Plain integers may be data, so they are kept from a function only if it says what it takes.
    is_explicit = signature is not None and all(
        parameter.kind is not parameter.VAR_POSITIONAL for parameter in signature.parameters.values()
    )

    def is_for_torch(x: object) -> bool:
        return not _is_key_text(x) and not (is_explicit and _is_plain_key(x))

    own_args = list(filter(is_for_torch, args))
    own_kwargs = {name: x for name, x in kwargs.items() if is_for_torch(x)}
    if signature is not None:
        try:
            signature.bind(*own_args, **own_kwargs)
        except TypeError:
            return fn(*args, **kwargs)
    return fn(*own_args, **own_kwargs)


def named_leaves(tree: PyTree, name: str) -> dict[str, Any]:
    """Name the leaves as both frameworks would: a tuple counts as a list, and a record as a dict."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping | type):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        children = sorted(tree.items(), key=lambda item: repr(item[0]))
    elif isinstance(tree, list | tuple):
        children = list(enumerate(tree))
    else:
        return {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    leaves: dict[str, Any] = {}
    for key, child in children:
        leaves |= named_leaves(child, f"{name}[{key!r}]")
    return leaves


def leaves_by_path(tree: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def float_leaves(tree: PyTree, name: str) -> dict[str, Any]:
    """Return the leaves that have a gradient."""
    return {name + path: x for path, x in leaves_by_path(tree).items() if is_float(x)}


def with_leaves(tree: PyTree, name: str, new: Mapping[str, Any]) -> PyTree:
    """Return `tree` with other values for the leaves that `float_leaves` has named."""
    return jax.tree.map_with_path(lambda path, x: new.get(name + jax.tree_util.keystr(path), x), tree)


def own_generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_OWN_STREAM,)))


def random_like(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(x.shape)
    if np.iscomplexobj(x):
        values = values + 1j * rng.standard_normal(x.shape)
    return np.asarray(values).astype(x.dtype)
