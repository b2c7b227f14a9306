"""Clamps whose gradient does not die outside the allowed range."""

from __future__ import annotations

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import check_choice
from jaxgrad.ops._core import linear_rule, nonlinear_rule
from jaxgrad.ops._operands import Operand, Tree, map_leaves
from jaxgrad.ops._primitive import Term, apply_slope

BoundGradient = Literal["identity_if_towards", "identity", "disconnected"]


def require_a_side(minval: Any, maxval: Any) -> None:
    if minval is None and maxval is None:
        raise ValueError("minval and maxval are both None: give at least one")


def clip(x: Tree, minval: ArrayLike | None, maxval: ArrayLike | None, *, forward_mode: bool = False) -> Tree:
    """Clamp `x` to `[minval, maxval]`, and pass the gradient through everywhere.

    One side may be None. Where `minval > maxval` the result is `maxval`. The limits broadcast against each
    leaf, and raise `ValueError` if they are being differentiated.

    Args:
        x: An array or a pytree.
        minval: The lower limit, or None for none.
        maxval: The upper limit, or None for none.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The clamped `x`, broadcast against the limits. A scalar limit does not widen a float dtype. The
            gradient of `x` is the one that arrives, also where the clamp acted.

    Raises:
        ValueError: If both limits are None, or if one is being differentiated.

    Examples:
        >>> [float(v) for v in jax.value_and_grad(jaxgrad.clip)(1e8, -1.0, 1.0)]
        [1.0, 1.0]
    """
    require_a_side(minval, maxval)

    def rule(leaf: Operand) -> Array:
        x, low, high = leaf.bounds(minval=minval, maxval=maxval)
        return linear_rule(jnp.clip(x, low, high), Term(x), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def _bound(x: Tree, bound: ArrayLike, lower: bool, gradient: str, forward_mode: bool) -> Tree:
    check_choice("gradient", gradient, get_args(BoundGradient))
    if bound is None:
        raise TypeError("bound must be an array or a number, got None")
    if forward_mode and gradient == "identity_if_towards":
        raise ValueError(
            "forward_mode=True needs a rule that is linear in the cotangent: "
            "gradient='identity' or 'disconnected'"
        )

    def backward(g: Array, inside: Array) -> Array:
        return apply_slope(g, inside | (g < 0 if lower else g > 0), g.dtype)

    def rule(leaf: Operand) -> Array:
        x, limit = leaf.bounds(bound=bound)
        value, inside = (jnp.maximum(x, limit), x >= limit) if lower else (jnp.minimum(x, limit), x <= limit)
        if gradient == "identity_if_towards":
            return nonlinear_rule(value, x, backward, inside)
        slope = inside if gradient == "disconnected" else None
        return linear_rule(value, Term(x, slope), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def lower_bound(
    x: Tree, bound: ArrayLike, *, gradient: BoundGradient = "identity_if_towards", forward_mode: bool = False
) -> Tree:
    """Return `max(x, bound)`, with a gradient that can still raise an `x` that is below the bound.

    Args:
        x: An array or a pytree. NaN stays NaN and counts as out of bounds.
        bound: Broadcasts against each leaf. It raises `ValueError` if it is being differentiated.
        gradient: Which gradients pass where `x < bound`: those whose descent step moves `x` towards the
            bound ("identity_if_towards"), all ("identity") or none ("disconnected"). The others are
            multiplied by 0.
        forward_mode: Use a form that `jax.jvp` accepts. Not for "identity_if_towards".

    Returns:
        The elementwise maximum, in the shape that `x` and `bound` broadcast to. A scalar bound does not widen
            a float dtype. Where `x >= bound` the gradient passes unchanged, and elsewhere as `gradient` says.

    Raises:
        ValueError: If `bound` is being differentiated, since it would get no gradient, or if `forward_mode`
            is set with a rule that is not linear in the gradient.

    Examples:
        >>> _, pullback = jax.vjp(lambda x: jaxgrad.lower_bound(x, 0.0), jnp.array([-1.0, -1.0, 1.0]))
        >>> pullback(jnp.array([-2.0, 2.0, 2.0]))[0].tolist()
        [-2.0, 0.0, 2.0]
    """
    return _bound(x, bound, True, gradient, forward_mode)


def upper_bound(
    x: Tree, bound: ArrayLike, *, gradient: BoundGradient = "identity_if_towards", forward_mode: bool = False
) -> Tree:
    """Return `min(x, bound)`. This is the mirror image of `lower_bound`.

    Args:
        x: An array or a pytree.
        bound: A number, or an array that broadcasts against `x`. It cannot be differentiated.
        gradient: Which gradients pass where `x` is out of bounds: those whose descent step moves `x` towards
            the bound ("identity_if_towards"), all ("identity") or none ("disconnected").
        forward_mode: Use a form that `jax.jvp` accepts. Not for "identity_if_towards".

    Returns:
        The elementwise minimum, in the shape that `x` and `bound` broadcast to. A scalar bound does not widen
            a float dtype. Where `x <= bound` the gradient passes unchanged, and elsewhere as `gradient` says.

    Raises:
        ValueError: If `bound` is being differentiated, since it would get no gradient, or if `forward_mode`
            is set with a rule that is not linear in the gradient.

    Examples:
        >>> float(jax.grad(lambda x: jaxgrad.upper_bound(x, 1.0))(5.0))
        1.0
    """
    return _bound(x, bound, False, gradient, forward_mode)
