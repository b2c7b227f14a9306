"""On a mesh with explicit axes, JAX asks how each ambiguous result is sharded. These give the answer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def keeping_shards(fn: Callable[..., Any], spec: Sequence[Any], *arrays: Any) -> Any:
    """`fn(*arrays)`, with results that are sharded as `spec` says, on a mesh with explicit axes.

    JAX asks for the sharding of every gather there. This leaves the inner ones to the compiler.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(arrays)]
    sharded = [sharding for sharding in shardings if any(sharding.spec)]
    if not sharded:
        return fn(*arrays)
    mesh = sharded[0].mesh
    result = jax.sharding.NamedSharding(mesh, jax.P(*spec))
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=result)(*arrays)


def spec_without(x: Array, axes: Sequence[int]) -> list[Any]:
    """How `x` is sharded, but for these axes, whose lengths change."""
    spec = [*jax.typeof(x).sharding.spec, *[None] * x.ndim][: x.ndim]
    return [None if axis in axes else name for axis, name in enumerate(spec)]


def _mesh_axes(entry: Any) -> set[Any]:
    return set(entry) if isinstance(entry, tuple) else {entry} - {None}


def spec_with_features(rows: Sequence[Any], table: Array) -> list[Any]:
    """Return the spec of these rows with the last axis of `table`. The rows win a mesh axis that both use."""
    features = spec_without(table, ())[-1]
    is_taken = any(_mesh_axes(features) & _mesh_axes(entry) for entry in rows)
    return [*rows, None if is_taken else features]


def project(x: Array, kernel: Array) -> Array:
    """Return `x @ kernel`, however the two are sharded."""
    return keeping_shards(jnp.matmul, spec_with_features(spec_without(x, ())[:-1], kernel), x, kernel)


def gathered(x: Array, axes: Sequence[int]) -> Array:
    """Return `x` with these axes whole on every device."""
    spec = spec_without(x, [axis % x.ndim for axis in axes])
    if spec == spec_without(x, ()):
        return x
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P(*spec)))
