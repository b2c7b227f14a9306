"""The state under torch's keys, parameter by parameter, whatever its layout and whatever wraps it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad._params import Params, by_path, is_box
from jaxgrad.optim._state import OptimizerState, read_layout, stack, write_slots


def _is_state(node: Any) -> bool:
    return isinstance(node, OptimizerState)


def _content(node: Any) -> Any:
    """A variable's one child, which under `optax.partition` may be a hole."""
    return jax.tree.leaves(node, lambda x: x is not node)[0] if is_box(node) else node


def bare(state: optax.OptState) -> optax.OptState:
    """`state`, or that of an `nnx.Optimizer`, with its arrays taken out of their variables."""
    state = getattr(state, "opt_state", state)
    return jax.tree.map(_content, state, is_leaf=is_box)


def outermost(state: optax.OptState, kind: Any) -> list[Any]:
    """Return the nodes of `state` that have this type, and are not inside another such node."""
    return [node for node in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(node, kind)]


def find_states(state: optax.OptState) -> list[OptimizerState]:
    """The states of this package's optimizers inside a chain, a partition or any other wrapper."""
    return [_unboxed(node) for node in outermost(state, OptimizerState)]


def _unboxed(state: OptimizerState) -> OptimizerState:
    return jax.tree.map(jnp.asarray, bare(state._replace(slots={})))._replace(slots=state.slots)


def _share(state: OptimizerState, states: list[OptimizerState], params: Params) -> tuple[Params, list[int]]:
    """The parameters that `state` is for, and their positions among all. `states` are it and its siblings."""

    def owned(state: OptimizerState) -> set[int]:
        entries = by_path(next(iter(state.slots.values())))
        holes = {path for path, entry in entries.items() if isinstance(entry, optax.MaskedNode)}
        return {
            i
            for i, path in enumerate(params.paths)
            if not any(path[:n] in holes for n in range(len(path) + 1))
        }

    if state.slots:
        kept = owned(state)
    else:
        # Plain SGD keeps no tree, so in a partition it gets what the others leave.
        kept = set(range(len(params))).difference(*(owned(other) for other in states if other.slots))
        if len(state.step) != max(len(kept), 1):
            raise ValueError(
                "cannot tell which parameters the state of an sgd without momentum is for: "
                "pass that state alone, with its own parameters"
            )
    leaves = [leaf if i in kept else optax.MaskedNode() for i, leaf in enumerate(params.leaves)]
    return Params(params.treedef.unflatten(leaves)), sorted(kept)


def _placed_like(value: Any, old: jax.Array) -> jax.Array:
    """`value` with the dtype and sharding of `old`. From the host, each device gets only its shard."""
    if (
        isinstance(old, jax.core.Tracer)
        or isinstance(value, jax.core.Tracer)
        or not getattr(old, "committed", False)
    ):
        return jnp.array(value, old.dtype)
    if isinstance(value, jax.Array):
        return jax.device_put(jnp.array(value, old.dtype), old.sharding)
    return jax.make_array_from_callback(
        old.shape, old.sharding, lambda index: np.array(np.asarray(value)[index], old.dtype)
    )


def _started(step: jax.Array, old: Any) -> Any:
    """SGD's buffer is in use once its parameter has taken a step."""
    if isinstance(old, tuple):
        return tuple(jnp.full_like(x, count > 0) for count, x in zip(step, old, strict=True))
    return (step > 0).astype(old.dtype)


def named_state(state: optax.OptState, params: optax.Params) -> dict[str, Any]:
    """Return `{torch's state key: a pytree like params}`, with `"step"` among the keys.

    `state` may be packed, or inside a chain, a partition or another wrapper. A parameter that does not have
    some piece of state gets None there.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.
        params: The parameters that the state is for.

    Examples:
        >>> params = {"w": jnp.ones(2)}
        >>> sorted(optim.named_state(optim.adam().init(params), params))
        ['exp_avg', 'exp_avg_sq', 'step']
    """
    flat = Params(params)
    states = find_states(state)
    if not states:
        raise ValueError("state holds no optimizer from jaxgrad.optim")
    named: dict[str, list[Any]] = {}
    for one in states:
        share, indices = _share(one, states, flat)
        layout = read_layout(one, share)
        columns = {name: list(vector) for name, vector in {"step": one.step, **one.scalars}.items()}
        columns |= layout.slots
        for name, arrays in one.packed.items():
            for group, array in zip(layout.stacks, arrays, strict=True):
                for i, row in zip(group, array, strict=True):
                    columns[name][i] = row
        for name, column in columns.items():
            merged = named.setdefault(name, [None] * len(flat))
            for i, value in zip(indices, column, strict=False):
                if merged[i] is not None:
                    raise ValueError(f"state holds two optimizers for {flat.where(i)}: pass the state of one")
                merged[i] = (
                    jnp.zeros_like(flat.leaves[i]) if value is None and not flat.leaves[i].size else value
                )
    return {name: flat.treedef.unflatten(column) for name, column in named.items() if name[0] != "_"}


def with_named_state(
    state: optax.OptState, params: optax.Params, named: Mapping[str, Any], *, count: int | None = None
) -> optax.OptState:
    """Return `state` with the values in `named`, which is laid out as `named_state` returns it.

    Keys that `named` lacks and leaves that are None keep their value. `count` replaces the number of updates
    that schedules see. This also moves a run between `foreach=False` and `foreach=True`.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.
        params: The parameters that the state is for.
        named: The new values, by torch's state keys.
        count: The new number of updates. None keeps it.

    Examples:
        >>> params = [jnp.ones(2), jnp.ones(2)]
        >>> _, plain = optim.adam().update(params, optim.adam().init(params))
        >>> packed = optim.adam(foreach=True).init(params)
        >>> packed = optim.with_named_state(packed, params, optim.named_state(plain, params), count=1)
        >>> packed.step.tolist()
        [1, 1]
    """
    flat = Params(params)
    states = find_states(state)
    known = {name for one in states for name in ("step", *one.scalars, *one.slots)}
    for name in named.keys() - known:
        raise ValueError(f"named has the key {name!r}, but the state has only {sorted(known)}")
    given = {name: flat.line_up(f"named[{name!r}]", tree) for name, tree in named.items()}

    def fill(boxed: Any) -> Any:
        if not _is_state(boxed):
            return boxed
        one = _unboxed(boxed)
        share, indices = _share(one, states, flat)
        layout = read_layout(one, share)

        def new(name: str, i: int, old: Any) -> Any:
            value = given[name][indices[i]] if name in given and i < len(indices) else None
            if value is None or old is None:
                return old
            if jnp.shape(value) != old.shape:
                where = share.where(i, f"named[{name!r}]")
                raise ValueError(f"{where} has shape {jnp.shape(value)}, but the state needs {old.shape}")
            return _placed_like(value, old)

        def vector(name: str, old: Any) -> Any:
            column = [new(name, i, value) for i, value in enumerate(old)]
            return tuple(column) if isinstance(old, tuple) else jnp.stack(column)

        step = vector("step", one.step)
        scalars = {name: vector(name, old) for name, old in one.scalars.items()}
        if "_started" in scalars and "step" in given:
            scalars["_started"] = _started(step, scalars["_started"])
        slots = {
            name: [new(name, i, old) for i, old in enumerate(olds)] for name, olds in layout.slots.items()
        }
        packed = {
            name: [
                stack([new(name, i, row) for i, row in zip(group, array, strict=True)])
                for group, array in zip(layout.stacks, arrays, strict=True)
            ]
            for name, arrays in one.packed.items()
        }
        filled = one._replace(step=step, scalars=scalars, **write_slots(share, slots, packed))
        if count is not None:
            filled = filled._replace(count=jnp.array(count, one.count.dtype))
        return jax.tree.unflatten(jax.tree.structure(boxed), jax.tree.leaves(filled))

    return jax.tree.map(fill, state, is_leaf=_is_state)
