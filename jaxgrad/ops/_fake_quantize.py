"""Affine quantization, simulated in floating point as torch's fake-quantize operators do it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import FINITE, POSITIVE, Interval
from jaxgrad._numerics import sharded_like, widen
from jaxgrad.ops._core import linear_rule
from jaxgrad.ops._operands import Operand, Tree, as_array, map_leaves
from jaxgrad.ops._primitive import Term


def _per_channel(leaf: Operand, name: str, value: Any, axis: int | None) -> Array:
    array = as_array(name, value)
    if array.size == 1:
        return leaf.operand(name, array.reshape(()))
    if axis is None:
        raise ValueError(f"{name} has shape {array.shape}: give one number, or an axis for one per channel")
    if array.shape != (leaf.x.shape[axis],):
        raise ValueError(
            f"{name} has shape {array.shape}, but {leaf.name} has {leaf.x.shape[axis]} on axis {axis}"
        )
    shape = [-1 if i == axis else 1 for i in range(leaf.x.ndim)]
    return sharded_like(array.reshape(shape), leaf.x).astype(widen(leaf.x).dtype)


def _reciprocal(step: Array) -> Array:
    """`1 / step`, correctly rounded as torch's is, since its last bit decides ties.

    XLA divides float32 on a GPU only to about two bits, but float64 exactly.
    """
    plain = 1 / step
    if jax.default_backend() != "gpu" or step.dtype != jnp.float32:
        return plain
    known = jax.lax.stop_gradient(step)
    with jax.enable_x64(True):
        # The barrier keeps XLA from seeing through the casts.
        exact = (1 / jax.lax.optimization_barrier(known.astype(jnp.float64))).astype(jnp.float32)
    return linear_rule(exact, Term(plain), forward_mode=True)


def fake_quantize(
    x: Tree,
    scale: ArrayLike,
    zero_point: ArrayLike,
    quant_min: int,
    quant_max: int,
    *,
    axis: int | None = None,
    learnable: bool = False,
    grad_factor: ArrayLike = 1.0,
    forward_mode: bool = False,
) -> Tree:
    """Return `(clamp(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) * scale`.

    The gradient reaches `x` where the clamp did nothing. NaN stays NaN.

    Args:
        x: An array or a pytree.
        scale: The step size: one positive number, or one per channel.
        zero_point: The level that stands for 0, likewise. It is rounded to an integer.
        quant_min: The lowest level.
        quant_max: The highest level.
        axis: The axis of the channels.
        learnable: Give `scale` and `zero_point` the gradients of learned step size quantization (Esser et
            al. 2020), and clamp `zero_point` to the levels. Otherwise they get none.
        grad_factor: A factor on those two gradients.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The quantized values, in the shape and float dtype of `x`. The gradient of `x` is the one that arrives
            where the level is within the range, and 0 elsewhere. `scale` and `zero_point` get a gradient only
            with `learnable`.

    Raises:
        ValueError: If `scale` is not positive, if `quant_min` exceeds `quant_max`, or if `scale` or
            `zero_point` has several numbers but not one for each index of `axis`.

    Examples:
        >>> jaxgrad.fake_quantize(jnp.array([-1.0, 0.3, 9.0]), 0.25, 0, 0, 15).tolist()
        [0.0, 0.25, 3.75]
    """
    if not all(isinstance(level, int | np.integer) for level in (quant_min, quant_max)):
        raise TypeError(f"quant_min and quant_max must be integers, got {quant_min!r} and {quant_max!r}")
    if quant_min > quant_max:
        raise ValueError(f"quant_min must not exceed quant_max, got {quant_min} and {quant_max}")
    POSITIVE.check("scale", scale)
    FINITE.check("grad_factor", grad_factor)
    if not learnable:
        Interval(quant_min, quant_max, "[]").check("zero_point", zero_point)

    def rule(leaf: Operand) -> Array:
        x = leaf.floating()
        channels = None if axis is None else leaf.axis("axis", axis)
        step = _per_channel(leaf, "scale", scale, channels)
        offset = _per_channel(leaf, "zero_point", zero_point, channels)
        zero = jnp.clip(jnp.round(offset), quant_min, quant_max)
        steps = widen(x) * _reciprocal(step)
        level = jnp.round(steps) + zero
        value = ((jnp.clip(level, quant_min, quant_max) - zero) * step).astype(x.dtype)
        if learnable:
            # torch's backward pass adds the zero point before it rounds, so it breaks ties differently.
            level = jnp.round(steps + zero)
        inside = (quant_min <= level) & (level <= quant_max)
        terms = [Term(x, inside)]
        if learnable:
            factor = leaf.operand("grad_factor", grad_factor)
            clamped = jax.lax.stop_gradient(jnp.clip(level, quant_min, quant_max) - zero)
            terms.append(Term(step, jnp.where(inside, clamped - steps, clamped) * factor))
            terms.append(Term(offset, jnp.where(inside, 0, -step) * factor))
        return linear_rule(value, *terms, forward_mode=forward_mode)

    return map_leaves(rule, x=x)
