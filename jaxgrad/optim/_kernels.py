"""Flax's kernels, for the rules whose step depends on a weight's layout."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxgrad._params import Params, PyTree, plain_key, without_untrained
from jaxgrad.optim._core import Optimizer, noted

_PROJECTIONS = ("query", "key", "value", "out")


def _keys(params: Params) -> list[tuple[Any, ...]]:
    return [tuple(map(plain_key, path)) for path in params.paths]


def flax_kernels(params: Params) -> list[int]:
    """Return the positions of the leaves that Flax's names show to have their outputs on the last axis."""
    return _named(params, lambda path: path[-1:] in (("kernel",), ("lora_a",), ("lora_b",)))


def possible_haiku_kernels(params: Params) -> list[int]:
    """Return the positions of the leaves that are named as Haiku's kernels are, and as anyone's might be."""
    return _named(params, lambda path: len(path) == 2 and path[-1] == "w" and isinstance(path[0], str))


def _named(params: Params, has_the_name: Callable[[tuple[Any, ...]], bool]) -> list[int]:
    paths = _keys(params)
    # A container that has a `weight` follows torch's naming, whatever else is in it.
    like_torch = {path[:-1] for path in paths if path[-1:] == ("weight",)}
    return [i for i, path in enumerate(paths) if has_the_name(path) and path[:-1] not in like_torch]


def _convolutions(name: str, params: Params, transposed: bool | None) -> list[int]:
    """Return the positions of the leaves that have to be stepped in torch's layout."""
    named = flax_kernels(params) + possible_haiku_kernels(params)
    candidates = named or (range(len(params)) if transposed else ())
    found = [i for i in candidates if params.leaves[i].ndim > 2]
    paths = _keys(params)
    for i in found:
        shape = params.leaves[i].shape
        has_heads = len(shape) == 3 and len(paths[i]) > 1 and paths[i][-2] in _PROJECTIONS
        if transposed is None or has_heads:
            raise ValueError(
                f"{name} factors the last two axes of torch's weights, and the shape {shape} of "
                f"{params.where(i)} does not show which axes those are. If all kernels with more than two "
                "axes are convolutions' in Flax's layout, pass transposed=True. To factor the last two axes "
                "as they are, which suits stacked layers, pass transposed=False. For torch's steps on "
                "kernels with heads, get the optimizer from port.resume."
            )
    return found


def in_torchs_layout(inner: Optimizer, transposed: bool | None, axis_name: Any) -> Optimizer:
    """Wrap an Adafactor so that it factors the axes of a convolution that torch's would.

    A matrix needs nothing, since its rows and its columns are treated alike.
    """
    if transposed is False:
        return inner

    def turned(flat: Params, leaves: list[Any], back: bool = False) -> PyTree:
        leaves = list(leaves)
        for i in _convolutions(inner.rule.name, flat, transposed):
            if axis_name:
                raise ValueError(
                    f"transposed=True cannot turn {flat.where(i)}, which may be a shard: gather it"
                )
            *window, inputs, outputs = range(flat.leaves[i].ndim)
            order = np.argsort([outputs, inputs, *window]) if back else [outputs, inputs, *window]
            leaves[i] = None if leaves[i] is None else leaves[i].transpose(tuple(order))
        return flat.treedef.unflatten(leaves)

    def init(params: optax.Params) -> optax.OptState:
        flat = Params(params)
        return inner.init(turned(flat, flat.leaves))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if params is None or not transposed:
            return inner.update(updates, state, params, **extra)
        flat = Params(without_untrained(params, updates, len(state.step)))
        grads = turned(flat, flat.gradients(updates))
        changes, state = inner.update(grads, state, turned(flat, flat.leaves), **extra)
        return noted(inner.rule, turned(flat, jax.tree.leaves(changes), back=True)), state

    optimizer = Optimizer(init, update)
    optimizer.rule = inner.rule
    return optimizer
