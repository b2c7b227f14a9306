"""Arithmetic that the ops and the optimizers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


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


def guarded_sqrt(x: Array) -> Array:
    """The exact square root, with derivatives of 0 instead of inf and NaN at 0."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def magnitude(x: Array) -> Array:
    """`abs(x)` with torch's slope of 0 at 0, where `jnp.abs` has 1."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def squared_magnitude(x: Array) -> Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def total_norm(leaves: Sequence[Array], norm_type: Any = 2.0) -> Array:
    """The norm of all elements of `leaves`, in float32 or wider, with finite derivatives at 0."""
    wide = [widen(leaf) for leaf in leaves if leaf.size]
    if not wide:
        return jnp.zeros(())

    def largest() -> Array:
        return jnp.stack([jnp.max(magnitude(leaf)) for leaf in wide]).max()

    def of_order(p: Any) -> Array:
        total = jnp.stack([jnp.sum(magnitude(leaf) ** p) for leaf in wide]).sum()
        return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))

    if isinstance(norm_type, Array):
        is_max = jnp.isinf(norm_type)
        return jnp.where(is_max, largest(), of_order(jnp.where(is_max, 1, norm_type)))
    if norm_type == 2:
        return guarded_sqrt(jnp.stack([jnp.sum(squared_magnitude(leaf)) for leaf in wide]).sum())
    return largest() if norm_type == np.inf else of_order(norm_type)


def clipping_factor(leaves: Sequence[Array], max_norm: Any, norm_type: Any = 2.0) -> Array:
    """What `torch.nn.utils.clip_grad_norm_` multiplies the gradients `leaves` by."""
    if not any(leaf.size for leaf in leaves):
        return jnp.ones(())
    norm = total_norm(leaves, norm_type)
    factor = jnp.asarray(max_norm, norm.dtype) / (norm + 1e-6)
    return jnp.where(factor > 1, 1, factor)


def rescale(x: Array, factor: Array) -> Array:
    """`x * factor` in `x`'s dtype, rounded once."""
    return (widen(x) * factor.astype(working_dtype(x.dtype))).astype(x.dtype)
