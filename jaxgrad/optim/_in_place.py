"""Ways to write a step so that XLA can overwrite donated arrays, and needs no copies of them.

On a GPU, one kernel writes all the results of a step. On a CPU each loop writes a single array, so a value
that two results need is kept in a temporary array, and XLA keeps those of all leaves at once. The functions
here choose which value that is. `make bench` measures the outcome.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._numerics import narrow_value, widen

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def after_update(param: Array, update: Array) -> Array:
    """Return the weight that the caller is about to compute from `update`, in float32 or wider.

    What is computed from the result reads the new weight, so the old one can be overwritten.
    """
    # This is the very expression of `optax.apply_updates`, so XLA computes the two once. Without the barrier,
    # it would merge the cast with the next one, and they would no longer be the same.
    weight = (param + update).astype(param.dtype)
    weight = lax.platform_dependent(weight, cpu=lax.optimization_barrier, default=lambda weight: weight)
    return narrow_value(widen(weight), param.dtype)


@jax.custom_jvp
def stored_as_offset(x: Array, near: Array) -> Array:
    """Return `x`, of which a CPU keeps only one byte for each element.

    `kahan_sum` calls this with the step that a weight takes as `x`, and the step that it was meant to take as
    `near`. Both are bfloat16 numbers in float32 arrays. `x` is either 0 or within a factor of two of `near`,
    so a byte can count the bfloat16 numbers between them. Only if `x` is within 2% of half of `near` is the
    byte too small, and `x` then changes by that much.
    """

    def through_a_byte(x: Array, near: Array) -> Array:
        base = lax.bitcast_convert_type(near, jnp.int32) >> 16
        offset = (lax.bitcast_convert_type(x, jnp.int32) >> 16) - base
        # The offsets from -126 to 128 become the bytes from 1 to 255, and the byte 0 stands for 0.
        byte = jnp.where(x == 0, 0, jnp.clip(offset, -126, 128) + 127).astype(jnp.uint8)
        # XLA repeats cheap operations for each of their users, but it stores the result of a division.
        byte = lax.div(byte, lax.optimization_barrier(jnp.uint8(1)))
        bits = jnp.where(byte == 0, 0, base + byte.astype(jnp.int32) - 127)
        return jnp.where(jnp.isfinite(near), lax.bitcast_convert_type(bits << 16, jnp.float32), near)

    return lax.platform_dependent(x, near, cpu=through_a_byte, default=lambda x, near: x)


stored_as_offset.defjvp(lambda primals, tangents: (stored_as_offset(*primals), tangents[0]))


def uniform_noise(key: Array, shape: tuple[int, ...]) -> Array:
    """Return the float32 numbers of `jax.random.uniform`.

    On a CPU, JAX runs the rounds of its default generator in a loop, which takes four times the memory of
    bfloat16 weights. Written out, they fuse with their use. The cipher is Threefry-2x32 (Salmon et al. 2011).
    """
    if jax.random.key_impl(key) != "threefry2x32" or not jax.threefry_partitionable.value:
        return jax.random.uniform(key, shape, jnp.float32)
    words = jax.random.key_data(key)
    keys = words[0], words[1], words[0] ^ words[1] ^ jnp.uint32(_KEY_PARITY)
    position = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = math.prod(shape[axis + 1 :]) % 2**32
        position += lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.uint32(stride)

    left, right = keys[0], position + keys[1]
    for block in range(5):
        for distance in _ROTATIONS[block % 2]:
            left += right
            right = left ^ ((right << distance) | (right >> (32 - distance)))
        left += keys[(block + 1) % 3]
        right += keys[(block + 2) % 3] + (block + 1)
    # The upper 23 of the 32 random bits fill the mantissa of a float32.
    return ((left ^ right) >> 9).astype(jnp.float32) * 2.0**-23
