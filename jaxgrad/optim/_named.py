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


def _columns(state: OptimizerState, params: Params) -> dict[str, list[Any]]:
    """Return, for each key of the state, a list with one entry for each parameter."""
    layout = read_layout(state, params)
    columns: dict[str, list[Any]] = {"step": list(state.step)}
    for name, vector in state.scalars.items():
        columns[name] = list(vector)
    columns |= layout.slots
    for name, arrays in state.packed.items():
        for group, array in zip(layout.stacks, arrays, strict=True):
            for i, row in zip(group, array, strict=True):
                columns[name][i] = row
    return columns


def _from_columns(like: OptimizerState, params: Params, columns: dict[str, list[Any]]) -> OptimizerState:
    """The inverse of `_columns`: return a state with these entries, in the layout of `like`."""
    stacks = read_layout(like, params).stacks
    scalars = {}
    for name, old in like.scalars.items():
        scalars[name] = tuple(columns[name]) if isinstance(old, tuple) else jnp.stack(columns[name])
    slots = {name: list(columns[name]) for name in like.slots}
    packed: dict[str, list[jax.Array]] = {name: [] for name in like.packed}
    for name in like.packed:
        for group in stacks:
            packed[name].append(stack([columns[name][i] for i in group]))
            for i in group:
                slots[name][i] = None
    return like._replace(
        step=jnp.stack(columns["step"]), scalars=scalars, **write_slots(params, slots, packed)
    )


def _overwritten(state: OptimizerState, params: Params, given: dict[str, list[Any]]) -> OptimizerState:
    """Return `state` with the values in `given`, which has one entry or None for each of `params`."""
    columns = _columns(state, params)
    for name in given.keys() & columns.keys():
        for i, value in enumerate(given[name]):
            old = columns[name][i]
            if value is None or old is None:
                continue
            if jnp.shape(value) != old.shape:
                where = params.where(i, f"named[{name!r}]")
                raise ValueError(f"{where} has shape {jnp.shape(value)}, but the state needs {old.shape}")
            columns[name][i] = _placed_like(value, old)
    state = _from_columns(state, params, columns)
    if "_started" in state.scalars and "step" in given:
        started = _started(state.step, state.scalars["_started"])
        state = state._replace(scalars=state.scalars | {"_started": started})
    return state


def named_state(state: optax.OptState, params: optax.Params) -> dict[str, Any]:
    """Return `{torch's state key: a pytree like params}`, with `"step"` among the keys.

    `state` may be packed, or inside a chain, a partition or another wrapper. A parameter that does not have
    some piece of state gets None there.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.
        params: The parameters that the state is for.

    Returns:
        A dict from torch's state keys to trees like `params`.

    Raises:
        ValueError: If `state` holds no optimizer from `jaxgrad.optim`, or two for one parameter.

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
        for name, column in _columns(one, share).items():
            merged = named.setdefault(name, [None] * len(flat))
            # The vectors of a state without parameters still have one entry.
            for i, value in zip(indices, column, strict=False):
                if merged[i] is not None:
                    raise ValueError(f"state holds two optimizers for {flat.where(i)}: pass the state of one")
                if value is None and not flat.leaves[i].size:
                    value = jnp.zeros_like(flat.leaves[i])
                merged[i] = value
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

    Returns:
        A new state with the layout, dtypes and shardings of `state`.

    Raises:
        ValueError: If `named` has a key that the state lacks, or an array of another shape.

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
    known: set[str] = set()
    for one in states:
        known.update(["step"], one.scalars, one.slots)
    for name in named.keys() - known:
        raise ValueError(f"named has the key {name!r}, but the state has only {sorted(known)}")
    given = {name: flat.line_up(f"named[{name!r}]", tree) for name, tree in named.items()}

    def fill(boxed: Any) -> Any:
        if not _is_state(boxed):
            return boxed
        one = _unboxed(boxed)
        share, indices = _share(one, states, flat)
        own = {name: [column[i] for i in indices] for name, column in given.items()}
        filled = _overwritten(one, share, own)
        if count is not None:
            filled = filled._replace(count=jnp.array(count, one.count.dtype))
        return jax.tree.unflatten(jax.tree.structure(boxed), jax.tree.leaves(filled))

    return jax.tree.map(fill, state, is_leaf=_is_state)
