"""Inside `shard_map` an array may be one shard, and a norm or a count has to be of the whole."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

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


def may_differ_along(arrays: Sequence[Any]) -> AxisNames:
    """The mesh axes along which the types of the arrays say that they differ between devices.

    Only `shard_map` tracks that. Under `pmap` or `check_vma=False` the types say nothing, and there are none.
    """
    mesh = jax.sharding.get_abstract_mesh()
    varying: set[Hashable] = set()
    for array in arrays:
        if isinstance(array, Array):
            varying |= _varies_over(array)
    return tuple(name for name in mesh.manual_axes if name in varying and mesh.shape[name] > 1)


def require_axis_name(name: str, arrays: Sequence[Any], axis_name: Any) -> None:
    """Refuse to guess whether arrays that differ between devices are shards of one array."""
    if axis_name is None and (axes := may_differ_along(arrays)):
        advised = axes[0] if len(axes) == 1 else axes
        raise ValueError(
            f"{name} is given arrays that differ between the devices along {list(axes)}, and it sees only "
            f"the local one. If they are shards of one array, pass axis_name={advised!r}. If they are the "
            "gradients of each device's own batch, average them with jax.lax.pmean first. To treat each "
            "device's array as a whole one, pass axis_name=()."
        )
