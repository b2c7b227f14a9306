"""Rounding, to integers or to a smaller float, that gradients pass through."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._numerics import is_inexact, narrow, rounded_at_random, spacing, widen, working_dtype
from jaxgrad.ops._core import linear_rule, nonlinear_rule
from jaxgrad.ops._operands import Operand, Tree, flatten, map_leaves
from jaxgrad.ops._primitive import Term


def quantize(x: Tree, *, forward_mode: bool = False) -> Tree:
    """Round to the nearest integer, halves to the even one, and pass the gradient through.

    Args:
        x: An array or a pytree.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        Whole numbers in the shape and dtype of `x`. The gradient of `x` is the one that arrives.

    Examples:
        >>> jaxgrad.quantize(jnp.array([0.5, 1.5, 2.5])).tolist()
        [0.0, 2.0, 2.0]
    """
    return map_leaves(
        lambda leaf: linear_rule(jnp.round(leaf.real()), Term(leaf.x), forward_mode=forward_mode), x=x
    )


def stochastic_round(
    x: Tree, key: Array | None = None, *, noise: Tree | None = None, forward_mode: bool = False
) -> Tree:
    """Round up with probability `x - floor(x)`, so without bias, and pass the gradient through.

    Args:
        x: An array or a pytree.
        key: A PRNG key. Each leaf gets its own stream.
        noise: In place of `key`, samples from [0, 1) shaped like `x`. An element is rounded up where
            `noise < x - floor(x)`.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        `floor(x)` or `floor(x) + 1` for each element, in the shape and dtype of `x`. The gradient of `x` is
            the one that arrives.

    Raises:
        ValueError: Unless exactly one of `key` and `noise` is given.

    Examples:
        >>> jaxgrad.stochastic_round(jnp.array([1.25, 1.25]), noise=jnp.array([0.2, 0.3])).tolist()
        [2.0, 1.0]
    """
    if (key is None) == (noise is None):
        raise ValueError("give exactly one of key and noise")
    if key is not None:
        leaves, treedef = flatten("x", x)
        noise = treedef.unflatten(
            jax.random.uniform(k, leaf.x.shape, working_dtype(leaf.real().dtype))
            for k, leaf in zip(_keys_for(x, key), leaves, strict=True)
        )

    def rule(leaf: Operand, noise: Operand) -> Array:
        x = leaf.real()
        if not is_inexact(x):
            return x
        floor = jnp.floor(widen(x))
        value = jnp.where(noise.real() < widen(x) - floor, floor + 1, floor).astype(x.dtype)
        return linear_rule(value, Term(x), forward_mode=forward_mode)

    return map_leaves(rule, x=x, noise=noise)


def _float_dtype(name: str, dtype: Any) -> Any:
    if dtype is None:
        return None
    try:
        is_float = jnp.issubdtype(np.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"{name} must be a floating-point dtype or None, got {dtype!r}")
    if float(jnp.finfo(dtype).min) >= 0:
        raise ValueError(
            f"{name} is {np.dtype(dtype)}, which has no sign and is only for scales. Each format "
            "rounds its scale in its own way: see the recipes in the manual's page on low precision"
        )
    return np.dtype(dtype)


def _rounded(x: Array, dtype: Any, noise: Array | None) -> Array:
    """A float32, within the range of `dtype`."""
    if noise is not None and dtype.itemsize < 4:
        return rounded_at_random(x, dtype, noise)
    if dtype.itemsize > 1:
        return narrow(x, dtype)
    # By exact arithmetic. Not every backend has the casts, or has them right for -0.
    step = spacing(x, dtype)
    return jnp.round(x / step) * step


def _saturating_cast(x: Array, dtype: Any, forward_mode: bool, noise: Array | None = None) -> Array:
    value = x
    if dtype is not None and dtype.itemsize < 8:
        # torch's casts from float64 pass through float32 too.
        largest = float(jnp.finfo(dtype).max)
        wide = narrow(jnp.clip(widen(x), -largest, largest), np.float32).astype(np.float32)
        value = _rounded(wide, dtype, noise).astype(x.dtype)
    return linear_rule(value, Term(x), forward_mode=forward_mode)


def _keys_for(x: Tree, key: Array) -> list[Array]:
    """One for each leaf."""
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must come from jax.random.key, got {type(key).__name__}")
    leaves, _ = flatten("x", x)
    return list(jax.random.split(key, len(leaves)))


def round_to_dtype(
    x: Tree,
    *,
    forward: DTypeLike | None = None,
    backward: DTypeLike | None = None,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Tree:
    """Round `x` to the values of the dtype `forward`, and its gradient to those of `backward`.

    The arrays keep their own dtype. What is out of range, infinity too, becomes the largest finite value.

    Args:
        x: An array or a pytree. Integer leaves pass through.
        forward: A dtype with a sign, such as `jnp.float8_e4m3fn`, or its name. None leaves the value alone.
        backward: Likewise for the gradient.
        key: A PRNG key, to round up or down at random and so without bias. Each leaf and each direction gets
            its own stream. By default it rounds to the nearest.
        forward_mode: Use a form that `jax.jvp` accepts. Only without `backward`.

    Returns:
        The rounded values, in the shape and dtype of `x`. The gradient of `x` is the one that arrives,
            rounded to `backward`. It passes where the value has saturated too.

    Raises:
        TypeError: If `forward` or `backward` is no floating-point dtype.
        ValueError: If one of them has no sign, or if `forward_mode` is set with `backward`.

    Examples:
        >>> jaxgrad.round_to_dtype(jnp.array([1.1, 1e6]), forward=jnp.float8_e4m3fn).tolist()
        [1.125, 448.0]
    """
    value_dtype = _float_dtype("forward", forward)
    gradient_dtype = _float_dtype("backward", backward)
    if forward_mode and gradient_dtype is not None:
        raise ValueError("forward_mode=True needs a rule that is linear in the cotangent, so backward=None")
    keys = [] if key is None else _keys_for(x, key)

    def rounded_gradient(g: Array, *noise: Array) -> Array:
        return _saturating_cast(g, gradient_dtype, False, *noise)

    def rule(leaf: Operand) -> Array:
        noise = []  # One for each direction, or none.
        if keys:
            noise = [jax.random.uniform(k, leaf.x.shape, jnp.float32) for k in jax.random.split(keys.pop(0))]
        if not is_inexact(leaf.real()):
            return leaf.x
        value = _saturating_cast(leaf.x, value_dtype, forward_mode, *noise[:1])
        if gradient_dtype is None:
            return value
        return nonlinear_rule(value, leaf.x, rounded_gradient, *noise[1:])

    return map_leaves(rule, x=x)
