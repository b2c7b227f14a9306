"""torch's initializers, as Flax takes them: each returns a function of `(key, shape, dtype)`.

Kernels have Flax's layout, (*window, in, out). The numbers are drawn from torch's distributions, and are not
those that torch's generator would give.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from jaxgrad._checks import FINITE, Interval, check_choice, check_count
from jaxgrad._numerics import working_dtype

__all__ = [
    "default_bias",
    "default_embedding",
    "default_kernel",
    "kaiming_normal",
    "kaiming_uniform",
    "trunc_normal",
]

Fan = Literal["fan_in", "fan_out"]
_LINEAR = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_GAINS = dict.fromkeys((*_LINEAR, "sigmoid"), 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _initializer(draw: Callable[..., Array]) -> Initializer:
    """It draws in float32 or wider: JAX's draws in bfloat16 have too few values, and a mean below zero."""

    def init(key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None) -> Array:
        dtype = jnp.result_type(float if dtype is None else dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a float dtype, got {dtype}")
        if not math.prod(shape):
            return jnp.zeros(shape, dtype, out_sharding=out_sharding)
        return draw(key, tuple(shape), working_dtype(dtype), out_sharding=out_sharding).astype(dtype)

    return init


def _kaiming(
    a: float, mode: Fan, nonlinearity: str, distribution: Literal["uniform", "normal"]
) -> Initializer:
    FINITE.check("a", a)
    check_choice("mode", mode, ("fan_in", "fan_out"))
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + a**2))}
    check_choice("nonlinearity", nonlinearity, gains)
    return _initializer(jax.nn.initializers.variance_scaling(gains[nonlinearity] ** 2, mode, distribution))


def kaiming_uniform(a: float = 0, mode: Fan = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """`torch.nn.init.kaiming_uniform_`: uniform, with a standard deviation of `gain / sqrt(fan)`.

    Args:
        a: The negative slope of "leaky_relu".
        mode: Whether the fan is that of the inputs or that of the outputs.
        nonlinearity: The name that torch's `calculate_gain` takes.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype within
            `±gain * sqrt(3 / fan)`.

    Raises:
        ValueError: If `mode` or `nonlinearity` is unknown.
    """
    return _kaiming(a, mode, nonlinearity, "uniform")


def kaiming_normal(a: float = 0, mode: Fan = "fan_in", nonlinearity: str = "leaky_relu") -> Initializer:
    """`torch.nn.init.kaiming_normal_`. Unlike JAX's function of this name, it is not truncated.

    Args:
        a: The negative slope of "leaky_relu".
        mode: Whether the fan is that of the inputs or that of the outputs.
        nonlinearity: The name that torch's `calculate_gain` takes.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype with a
            mean of 0 and a standard deviation of `gain / sqrt(fan)`.

    Raises:
        ValueError: If `mode` or `nonlinearity` is unknown.
    """
    return _kaiming(a, mode, nonlinearity, "normal")


def trunc_normal(mean: float = 0, std: float = 1, a: float = -2, b: float = 2) -> Initializer:
    """`torch.nn.init.trunc_normal_`: a normal distribution, cut off at `a` and `b`.

    Unlike in JAX, the bounds are absolute, and not multiples of `std`. So `std=0.02` cuts off nothing. And
    the spread is not corrected for what is cut off.

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        a: The least value.
        b: The largest value.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype between
            `a` and `b`.

    Raises:
        ValueError: If `std` is not positive, if `a` is not below `b`, or if both are too far out in one tail
            to draw between them.

    Examples:
        >>> weights = jaxgrad.nn.init.trunc_normal(std=0.02)(jax.random.key(0), (100, 100))
        >>> round(float(weights.std()), 3), bool(weights.max() > 0.06)
        (0.02, True)
    """
    FINITE.check("mean", mean)
    Interval(0, math.inf, "()").check("std", std)
    if not a < b:
        raise ValueError(f"a must be below b, got {a} and {b}")
    # Small probabilities keep their digits, so an interval in the upper tail is drawn as its mirror image.
    sign = -1 if a - mean > mean - b else 1
    low, high = sorted(math.erfc(-sign * (bound - mean) / std / math.sqrt(2)) / 2 for bound in (a, b))
    if high < float(jnp.finfo(jnp.float32).tiny / jnp.finfo(jnp.float32).eps):
        raise ValueError(f"a and b are too far from mean to draw between them, at {a} and {b} with std {std}")

    def draw(key: Array, shape: tuple[int, ...], dtype: Any, out_sharding: Any) -> Array:
        # The middle of each of the generator's steps: a probability of 0 would land on a distant bound.
        shares = jax.random.uniform(key, shape, dtype, out_sharding=out_sharding) + jnp.finfo(dtype).eps / 2
        probabilities = jnp.minimum(low + (high - low) * shares, 1 - jnp.finfo(dtype).epsneg)
        return jnp.clip(mean + sign * std * jax.scipy.special.ndtri(probabilities), a, b)

    return _initializer(draw)


def default_kernel() -> Initializer:
    """What torch's `Linear` and `Conv` start their weights with: uniform within `±1 / sqrt(fan_in)`.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype. It takes
            `fan_in` to be the product of all axes but the last.

    Examples:
        >>> init = jaxgrad.nn.init
        >>> like_torch = {"kernel_init": init.default_kernel(), "bias_init": init.default_bias(16)}
        >>> layer = nnx.Linear(16, 4, **like_torch, rngs=nnx.Rngs(0))
        >>> bool(abs(layer.kernel[...]).max() <= 0.25)
        True
    """
    return kaiming_uniform(a=math.sqrt(5))


def default_bias(fan_in: int) -> Initializer:
    """What torch's `Linear` and `Conv` start their biases with: uniform within `±1 / sqrt(fan_in)`.

    Args:
        fan_in: The number of inputs of one output: for a convolution, its channels per group times its
            window.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype. With a
            `fan_in` of 0 it gives zeros.
    """
    check_count("fan_in", fan_in, 0)
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return _initializer(functools.partial(jax.random.uniform, minval=-bound, maxval=bound))


def default_embedding() -> Initializer:
    """What torch's `Embedding` starts with: a standard normal.

    torch also sets the row `padding_idx` to zero.

    Returns:
        An initializer `init(key, shape, dtype)`, which draws an array of that shape and float dtype with a
            mean of 0 and a variance of 1.
    """
    return _initializer(jax.random.normal)
