"""Arithmetic that the ops and the optimizers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import is_number

_P = ParamSpec("_P")
_R = TypeVar("_R")


def standard_promotion(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `fn` under JAX's default dtype and rank promotion, also where the caller's are strict."""

    @functools.wraps(fn)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return fn(*args, **kwargs)

    return wrapped


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype that arithmetic on `dtype` runs in. As in torch, it is never less than float32."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.result_type(float)
    return np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.float32)


def widen(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype))


def narrow(x: Array, dtype: Any) -> Array:
    """Round `x` to the values of `dtype`, but keep its own dtype.

    XLA is free to drop a pair of casts in favour of the extra precision, so a plain round trip does not do.
    """
    if np.dtype(dtype).itemsize >= x.dtype.itemsize and np.dtype(dtype).itemsize >= 4:
        return x
    if dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    if dtype == jnp.float16 and x.dtype == jnp.float32:
        # `reduce_precision` would flush the subnormal numbers, and a barrier would split the kernel. A
        # selection between the two casts keeps them apart at no cost.
        return jnp.where(x == x, x.astype(dtype), jnp.nan).astype(x.dtype)
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _narrow_value(x: Array, dtype: np.dtype, is_stored: bool) -> Array:
    rounded = narrow(x, dtype)
    return rounded.astype(dtype).astype(x.dtype) if is_stored else rounded


@_narrow_value.defjvp
def _unrounded(
    dtype: np.dtype, is_stored: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _narrow_value(primals[0], dtype, is_stored), tangents[0]


def narrow_value(x: Any, dtype: Any, *, is_stored: bool = False) -> Any:
    """Round as `narrow` does, but leave the derivatives unrounded. In float16 they would overflow.

    If the result will be stored in `dtype`, `is_stored` lets XLA read it from there. Otherwise XLA would
    compute it again from the old state, and would have to keep a copy of that.
    """
    dtype = np.dtype(dtype)
    if dtype.itemsize >= max(jnp.result_type(x).itemsize, 4) or (dtype.itemsize >= 4 and is_number(x)):
        return x
    return _narrow_value(jnp.asarray(x, jnp.float32) if is_number(x) else x, dtype, is_stored)


def is_half(dtype: Any) -> bool:
    return np.dtype(dtype).itemsize < 4


def sharded_like(x: Array, other: Array) -> Array:
    """`x` with the explicit sharding of `other`, to which it broadcasts. Automatic mesh axes need nothing."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(other).sharding
    if not any(ours.spec) and not any(theirs.spec):
        return x
    aligned = zip(
        x.shape, other.shape[other.ndim - x.ndim :], theirs.spec[other.ndim - x.ndim :], strict=True
    )
    spec = jax.P(*(axis if size == other_size else None for size, other_size, axis in aligned))
    if spec == ours.spec:
        return x
    return jax.sharding.reshard(x, (ours if theirs.mesh.empty else theirs).update(spec=spec))


@jax.custom_jvp
def guarded_sqrt(x: Array) -> Array:
    """The exact square root, with derivatives of 0 instead of inf and NaN at 0."""
    return jnp.sqrt(x)


@guarded_sqrt.defjvp
def _without_the_pole(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def away_from_zero(x: Array) -> Array:
        zero = x == 0
        return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))

    return jax.jvp(away_from_zero, primals, tangents)


def magnitude(x: Array) -> Array:
    """`abs(x)` with torch's slope of 0 at 0, where `jnp.abs` has 1."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def squared_magnitude(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def total_norm(
    leaves: Sequence[Array], norm_type: Any = 2.0, shards: Sequence[tuple[Any, ...]] = ()
) -> Array:
    """The norm of all elements of `leaves`, in float32 or wider, with finite derivatives at 0.

    `shards` has for each leaf the mesh axes that it is a shard along.
    """
    groups: dict[tuple[Any, ...], list[Array]] = {}
    for leaf, axes in zip(leaves, shards or [()] * len(leaves), strict=True):
        if leaf.size:
            groups.setdefault(axes, []).append(widen(leaf))
    if not groups:
        return jnp.zeros(())

    def total(term: Callable[[Array], Array]) -> Array:
        local = {
            axes: jnp.stack([jnp.sum(term(leaf)) for leaf in group]).sum() for axes, group in groups.items()
        }
        return functools.reduce(jnp.add, [jax.lax.psum(x, axes) if axes else x for axes, x in local.items()])

    def largest() -> Array:
        found = []
        for axes, group in groups.items():
            local = jnp.stack([jnp.max(magnitude(leaf)) for leaf in group]).max()
            found.append(jax.lax.all_gather(local, axes, to="invarying").max() if axes else local)
        return functools.reduce(jnp.maximum, found)

    def of_order(p: Any) -> Array:
        powers = total(lambda leaf: magnitude(leaf) ** p)
        return jnp.where(powers == 0, 0, jnp.where(powers == 0, 1, powers) ** (1 / p))

    if isinstance(norm_type, Array):
        is_max = jnp.isinf(norm_type)
        return jnp.where(is_max, largest(), of_order(jnp.where(is_max, 1, norm_type)))
    if norm_type == 2:
        return guarded_sqrt(total(squared_magnitude))
    return largest() if norm_type == np.inf else of_order(norm_type)


def clipping_factor(
    leaves: Sequence[Array], max_norm: Any, norm_type: Any = 2.0, shards: Sequence[tuple[Any, ...]] = ()
) -> Array:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients `leaves` by."""
    if not any(leaf.size for leaf in leaves):
        return jnp.ones(())
    norm = total_norm(leaves, norm_type, shards)
    factor = jnp.asarray(max_norm, norm.dtype) / (norm + 1e-6)
    return jnp.where(factor > 1, 1, factor)


def spacing(x: Array, dtype: Any) -> Array:
    """The distance between the two values of `dtype` that lie around each float32, by exact arithmetic."""
    info = jnp.finfo(dtype)
    exponent_bits = jax.lax.bitcast_convert_type(x, jnp.int32) & 0x7F800000
    binade = jnp.maximum(
        jax.lax.bitcast_convert_type(exponent_bits, jnp.float32), float(info.smallest_normal)
    )
    # XLA would flush a subnormal spacing to zero.
    return jnp.maximum(binade * 2.0**-info.nmant, float(jnp.finfo(jnp.float32).tiny))


def rounded_at_random(x: Array, dtype: Any, noise: Array) -> Array:
    """A float32 as a neighbour in `dtype`: the upper one if `noise` is below its share of the way there."""
    step = spacing(x, dtype)
    # XLA would store the result of a division. The reciprocal of a power of two has the opposite exponent.
    exponent_bits = jax.lax.bitcast_convert_type(step, jnp.int32)
    steps = x * jax.lax.bitcast_convert_type(0x7F000000 - exponent_bits, jnp.float32)
    below = jnp.floor(steps)
    is_moved = jnp.isfinite(x) & (steps != below)
    return jnp.where(is_moved, (below + (noise < steps - below).astype(x.dtype)) * step, x)


def rescale(x: Array, factor: Array) -> Array:
    """`x * factor` in `x`'s dtype, rounded once."""
    return narrow_value(widen(x) * factor.astype(working_dtype(x.dtype)), x.dtype).astype(x.dtype)
