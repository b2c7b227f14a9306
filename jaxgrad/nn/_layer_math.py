"""What the layers compute. The NNX and Linen classes only hold the variables."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad import ops
from jaxgrad._checks import NON_NEGATIVE
from jaxgrad._numerics import sharded_like, standard_promotion, widen
from jaxgrad.nn._sharding import project
from jaxgrad.ops._bounds import BoundGradient

REPARAM_OFFSET = 2.0**-18


def check_features(x: Array, axis: int, expected: int) -> None:
    if not -x.ndim <= axis < x.ndim or x.shape[axis] != expected:
        raise ValueError(f"x must have {expected} features on axis {axis}, but has shape {x.shape}")


def cast(dtype: DTypeLike | None, *arrays: Any) -> tuple[Any, ...]:
    """The inputs and parameters of a layer in its compute `dtype`. With None they promote as usual."""
    return arrays if dtype is None else jax.tree.map(lambda x: jnp.asarray(x, dtype), arrays)


def lower_bound(x: Any, bound: float, gradient: BoundGradient) -> Any:
    return ops.lower_bound(x, bound, gradient=gradient, forward_mode=gradient != "identity_if_towards")


def other_axes(x: Array, axis: int | None) -> tuple[int, ...]:
    return tuple(i for i in range(x.ndim) if axis is None or i != axis % x.ndim)


def non_negative(raw: Array, minimum: float, offset: float = REPARAM_OFFSET) -> Array:
    NON_NEGATIVE.check("minimum", minimum)
    return ops.lower_bound(raw, math.sqrt(minimum + offset**2)) ** 2 - offset**2


def non_negative_inverse(value: Array, offset: float = REPARAM_OFFSET) -> Array:
    return jnp.sqrt(jnp.maximum(value, 0) + offset**2)


def gdn_parameters(features: int, gamma_init: float, dtype: Any) -> tuple[Array, Array]:
    NON_NEGATIVE.check("gamma_init", gamma_init)
    beta, gamma = jnp.ones(features, dtype), gamma_init * jnp.eye(features, dtype=dtype)
    return non_negative_inverse(beta), non_negative_inverse(gamma)


@standard_promotion
def gdn(
    x: Array, beta: Array, gamma: Array, beta_min: float, inverse: bool, dtype: DTypeLike | None
) -> Array:
    check_features(x, -1, len(beta))
    # The raw parameters would lose their offset in half precision, so the cast comes after.
    x, beta, gamma = cast(dtype, x, non_negative(beta, beta_min), non_negative(gamma, 0.0))
    pool = sharded_like(beta, x) + sharded_like(project(x * x, gamma.T), x)
    return x * jnp.sqrt(pool) if inverse else x / jnp.sqrt(pool)


class RunningStats(NamedTuple):
    mean: Array
    var: Array
    num_batches_tracked: Array

    @classmethod
    def initial(cls, features: int, dtype: Any) -> "RunningStats":
        return cls(jnp.zeros(features, dtype), jnp.ones(features, dtype), jnp.zeros((), jnp.int32))


@standard_promotion
def batch_norm(
    x: Array,
    affine: tuple[Array, Array] | None,
    stats: RunningStats | None,
    *,
    use_running_average: bool,
    eps: float,
    momentum: float | None,
    axis: int,
    axis_name: Any,
    dtype: DTypeLike | None,
) -> tuple[Array, RunningStats | None]:
    """The normalised `x`, and the new running statistics if they change."""
    NON_NEGATIVE.check("eps", eps)
    axes, exact, new = other_axes(x, axis), widen(x), None

    def average(values: Array) -> Array:
        return values.mean(axes) if axis_name is None else jax.lax.pmean(values.mean(axes), axis_name)

    def per_feature(values: Array) -> Array:
        return sharded_like(jnp.expand_dims(values, axes), x)

    if stats is not None and use_running_average:
        mean, var = stats.mean, stats.var
    else:
        count = x.size // x.shape[axis] * (1 if axis_name is None else jax.lax.axis_size(axis_name))
        if count < 2:
            raise ValueError(
                f"batch statistics need more than one value per feature, but x has shape {x.shape}"
            )
        mean = average(exact)
        var = average((exact - per_feature(mean)) ** 2)
        if stats is not None:
            batches = stats.num_batches_tracked + 1
            weight = 1 / batches.astype(exact.dtype) if momentum is None else momentum
            pairs = zip(stats, jax.lax.stop_gradient((mean, var * count / (count - 1))), strict=False)
            new_mean, new_var = (
                ((1 - weight) * old + weight * sharded_like(now, old)).astype(old.dtype) for old, now in pairs
            )
            new = RunningStats(new_mean, new_var, batches)
    y = (exact - per_feature(mean)) / jnp.sqrt(per_feature(var) + eps)
    if affine is not None:
        y = y * per_feature(affine[0]) + per_feature(affine[1])
    if dtype is None:
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else y.dtype
    return y.astype(dtype), new
