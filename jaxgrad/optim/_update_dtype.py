"""The dtype of an update, and how to round an update to it.

As in optax, an update has the dtype of its gradient, so that `p + u` keeps half-precision weights as they
are. torch rounds only the new weight, while we have to round the update before that. Rounding twice can end
at another weight. With three significant digits:

    weight 1.01, update 0.004996    torch: 1.014996 becomes 1.01
    nearest update 0.00500          1.015 becomes 1.02, which is wrong
    other neighbour 0.00499         1.01499 becomes 1.01

So of the update's two neighbours in half precision, `cast_update` takes one that leads to torch's weight. If
neither does, no number does. That can happen only where a step is about as large as the new weight.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO

from jaxgrad._numerics import is_half, narrow


def update_dtype(grad: Array | BCOO | None, weight_dtype: np.dtype) -> np.dtype:
    """Return the gradient's dtype, or the weight's if that is wider.

    Float32 master weights would otherwise lose their small steps to half-precision gradients.
    """
    if grad is None or grad.dtype.itemsize < weight_dtype.itemsize:
        return weight_dtype
    if isinstance(grad, BCOO):
        grad = grad.data
    # The array and not its dtype, so that a Python number does not count as a float64.
    return jnp.result_type(grad, weight_dtype)


def cast_update(update: Array, dtype: np.dtype, weight: Array | None) -> Array:
    """Return `update` in `dtype`, rounded so that it takes `weight` where the unrounded one would."""
    if not is_half(dtype) or update.dtype == dtype:
        return update.astype(dtype)
    update = update.astype(jnp.float32)
    if weight is not None:
        weight = weight.astype(jnp.float32)
    return _rounded(update, weight, dtype).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rounded(update: Array, weight: Array | None, dtype: np.dtype) -> Array:
    nearest = narrow(update, dtype)
    if weight is None:
        return nearest
    # `abs(nearest) * eps` is one to two times the gap to the next number. So 0.625 of that is more than
    # half a gap and less than one and a half, and rounds to that neighbour.
    info = jnp.finfo(dtype)
    distance = jnp.maximum(jnp.abs(nearest) * (0.625 * float(info.eps)), float(info.smallest_subnormal))
    other = narrow(jnp.where(update > nearest, nearest + distance, nearest - distance), dtype)
    target = narrow(weight + update, dtype)
    is_other_better = (narrow(weight + nearest, dtype) != target) & (narrow(weight + other, dtype) == target)
    return jnp.where(is_other_better, other, nearest)


@_rounded.defjvp
def _derivative_of_identity(
    dtype: np.dtype, primals: tuple[Array, Array | None], tangents: tuple[Array, Array | None]
) -> tuple[Array, Array]:
    return _rounded(*primals, dtype), tangents[0]
