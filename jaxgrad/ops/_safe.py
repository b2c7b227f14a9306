"""Roots and norms with exact values, and a gradient of 0 where the true one is infinite or undefined."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._numerics import guarded_sqrt, squared_magnitude, widen
from jaxgrad.ops._core import linear_rule
from jaxgrad.ops._operands import Axis, Operand, Tree, map_leaves
from jaxgrad.ops._primitive import Term


def safe_sqrt(x: Tree, *, forward_mode: bool = False) -> Tree:
    """`sqrt(x)`, whose derivatives are 0 at 0. A negative `x` still gives NaN.

    Args:
        x: An array or a pytree.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The roots, in the shape and float dtype of `x`. The derivative is `0.5 / sqrt(x)`, and 0 where `x` is
            0.

    Examples:
        >>> jax.grad(lambda x: jaxgrad.safe_sqrt(x).sum())(jnp.array([0.0, 4.0])).tolist()
        [0.0, 0.25]
    """

    def rule(leaf: Operand) -> Array:
        x = leaf.floating()
        return linear_rule(jnp.sqrt(x), Term(guarded_sqrt(widen(x))), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def safe_norm(
    x: Tree, axis: Axis | None = None, *, keepdims: bool = False, forward_mode: bool = False
) -> Tree:
    """The Euclidean norm of each leaf over `axis`, whose derivatives are 0 at 0.

    The squares neither overflow nor underflow.

    Args:
        x: An array or a pytree.
        axis: The axis or axes to sum over. None is all of them.
        keepdims: Keep those axes, with length 1.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The norms, shaped like `x` without the summed axes unless `keepdims` is set, in the real float dtype
            of `x`. The derivative is `x / norm`, and 0 where the norm is 0.

    Raises:
        ValueError: If `axis` is out of range or names an axis twice.

    Examples:
        >>> float(jaxgrad.safe_norm(jnp.array([3.0, 4.0])))
        5.0
        >>> jax.grad(jaxgrad.safe_norm)(jnp.zeros(2)).tolist()
        [0.0, 0.0]
    """

    def rule(leaf: Operand) -> Array:
        x = leaf.x if jnp.iscomplexobj(leaf.x) else leaf.floating()
        axes = None if axis is None else leaf.axes("axis", axis)
        peak = jnp.max(jnp.abs(jax.lax.stop_gradient(widen(x))), axes, keepdims=True, initial=0)
        # Powers of two rescale without rounding.
        edge = 2.0 ** (jnp.finfo(peak.dtype).maxexp // 4)
        unit = jnp.where(peak > edge, edge**3, jnp.where(peak < 1 / edge, edge**-3, jnp.ones_like(peak)))
        scaled = widen(x) * (1 / unit)
        norm = guarded_sqrt(jnp.sum(squared_magnitude(scaled), axes, keepdims=True)) * unit
        norm = norm if keepdims else jnp.squeeze(norm, axes)
        return linear_rule(norm.astype(jnp.finfo(x.dtype).dtype), Term(norm), forward_mode=forward_mode)

    return map_leaves(rule, x=x)
