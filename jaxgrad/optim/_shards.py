"""Inside `shard_map` a leaf may be one shard of an array, and a norm or a mean has to be of the whole."""

import dataclasses
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad.optim._rule import Leaf, Rule, Slots

AxisNames = tuple[Hashable, ...]


def names_of(axis_name: Any) -> AxisNames:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _varies_over(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def split_over(x: Any, axis_name: Any) -> AxisNames:
    """Those of the axes along which `x` is a shard. Where JAX does not track that, it is taken to be all."""
    return tuple(
        name
        for name in names_of(axis_name)
        if name in _varies_over(x) or name not in _varies_over(lax.axis_index(name))
    )


def any_device(flag: Array) -> Array:
    """Whether it is true on any of the devices that it differs between."""
    axes = tuple(sorted(_varies_over(flag), key=str))
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag


def device_key(key: Array, x: Array) -> Array:
    """A key of its own for each shard of `x`. Copies of one array get the same, so that they stay copies."""
    axes = tuple(sorted(_varies_over(x), key=str))
    return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key


def warn_of_shards(name: str, leaves: Sequence[Any], axis_name: Any) -> None:
    varying = set().union(*(_varies_over(x) for x in leaves if isinstance(x, Array)))
    if axis_name is None and varying:
        axes = sorted(varying, key=str)
        advised = axes[0] if len(axes) == 1 else tuple(axes)
        warnings.warn(
            f"{name} is given arrays that differ along {axes} inside shard_map, and it sees only the local "
            f"shard. Pass axis_name={advised!r} if they are shards of one array, or axis_name=() if each "
            "device's own is meant",
            stacklevel=4,
        )


def on_whole_arrays(rule: Rule[Any], h: Any, leaf: Leaf, axis_name: Any, axis: int) -> tuple[Array, Slots]:
    """`rule.step` on the gathered leaf, of which this device keeps its own part."""
    names = split_over(leaf.grad, axis_name)
    if not names:
        return rule.step(h, leaf)
    local = leaf.grad.shape
    if not -len(local) <= axis < len(local):
        raise ValueError(f"shard_axis is {axis}, but a shard along {names} has the shape {local}")
    count = lax.axis_size(names)
    whole = list(local)
    whole[axis] *= count

    def split_axis(name: str) -> int | None:
        """A slot that has lost the axis which is split is the same on every device."""
        slot = rule.slots[name]
        sizes = zip(slot.shape_for(local), slot.shape_for(tuple(whole)), strict=True)
        return next((i for i, (own, of_all) in enumerate(sizes) if own != of_all), None)

    def gathered(x: Array, at: int | None) -> Array:
        if at is None:
            return x
        # A state that was made from the shapes alone does not yet vary.
        x = x + jnp.zeros_like(leaf.grad, shape=())
        return lax.all_gather(x, names, axis=at % x.ndim, tiled=True, to="invarying")

    def own_part(x: Array, at: int | None) -> Array:
        if at is None:
            return x
        size = x.shape[at] // count
        return lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, at % x.ndim)

    state = {name: gathered(x, split_axis(name)) for name, x in leaf.state.items() if name in rule.slots}
    param = gathered(leaf.param, axis) if rule.reads_params else None
    update, new = rule.step(
        h, dataclasses.replace(leaf, grad=gathered(leaf.grad, axis), state=state, _param=param)
    )
    # A slot that came in varying has to leave so, or it could not be a loop's carry.
    new = {name: x + jnp.zeros_like(leaf.state[name], shape=()) for name, x in new.items()}
    return own_part(update, axis), {name: own_part(x, split_axis(name)) for name, x in new.items()}
