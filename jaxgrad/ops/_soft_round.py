"""Soft rounding (Agustsson and Theis 2020) and its inverse, with their true derivatives."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import NON_NEGATIVE
from jaxgrad._numerics import widen
from jaxgrad.ops._core import linear_rule
from jaxgrad.ops._operands import Operand, Tree, map_leaves
from jaxgrad.ops._primitive import Term


def _periodic(
    leaf: Operand, alpha: ArrayLike, curve: Callable[[Array, Array], Array], sign: int, forward_mode: bool
) -> Array:
    """Apply `curve`, which maps the distance from the nearest integer, [0, 1/2], onto itself."""
    x = leaf.floating()
    wide = jnp.where(jnp.isfinite(x), widen(x), 0)
    info = jnp.finfo(wide.dtype)
    sharpness = jnp.minimum(leaf.operand("alpha", alpha), info.max)
    nearest = jnp.round(wide)
    side = jnp.where(wide < nearest, -1, 1)
    distance = side * (wide - nearest)
    # The closed forms are 0/0 at alpha = 0. Below this limit their series is exact to rounding.
    faint = sharpness < float(info.eps) ** 0.25
    series = (
        distance
        - sign * jnp.where(faint, sharpness, 0) ** 2 * distance * (1 - distance) * (1 - 2 * distance) / 6
    )
    smooth = nearest + side * jnp.where(faint, series, curve(distance, jnp.where(faint, 1, sharpness)))
    value = jnp.where(distance == 0, x, smooth.astype(x.dtype))
    return linear_rule(value, Term(smooth), forward_mode=forward_mode)


def _soften(distance: Array, alpha: Array) -> Array:
    return 0.5 + jnp.tanh(alpha * (distance - 0.5)) / (2 * jnp.tanh(alpha / 2))


def _unsoften(distance: Array, alpha: Array) -> Array:
    # arctanh loses every digit as tanh(alpha / 2) nears 1, and the logarithms cancel as alpha nears 0.
    gentle, steep = jnp.where(alpha < 1, alpha, 1), jnp.where(alpha < 1, 1, alpha)
    by_arctanh = jnp.arctanh((2 * distance - 1) * jnp.tanh(gentle / 2)) / gentle
    tail = jnp.maximum(jnp.exp(-steep), 4 * jnp.finfo(distance.dtype).tiny)
    near, far = distance + tail * (1 - distance), 1 - distance + tail * distance
    return 0.5 + jnp.where(alpha < 1, by_arctanh, (jnp.log(near) - jnp.log(far)) / steep / 2)


def soft_round(x: Tree, alpha: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """A smooth staircase: the identity at `alpha = 0`, and `round` as `alpha` grows.

    With `m = floor(x) + 1/2` it is `m + tanh(alpha * (x - m)) / (2 * tanh(alpha / 2))`. Integers are exact.

    Args:
        x: An array or a pytree.
        alpha: The steepness of the stairs.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The softly rounded values, in the shape and float dtype of `x`. Both `x` and `alpha` get their true
            gradients.

    Raises:
        ValueError: If `alpha` is negative.

    Examples:
        >>> [round(float(jaxgrad.soft_round(1.25, alpha)), 3) for alpha in (0.0, 5.0, 1e9)]
        [1.25, 1.07, 1.0]
    """
    NON_NEGATIVE.check("alpha", alpha)
    return map_leaves(lambda leaf: _periodic(leaf, alpha, _soften, 1, forward_mode), x=x)


def soft_round_inverse(y: Tree, alpha: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """The `x` for which `soft_round(x, alpha)` is `y`.

    Args:
        y: A result of `soft_round`.
        alpha: The steepness of the stairs.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        That `x`, in the shape and float dtype of `y`. Both `y` and `alpha` get their true gradients.

    Raises:
        ValueError: If `alpha` is negative.

    Examples:
        >>> round(float(jaxgrad.soft_round_inverse(jaxgrad.soft_round(1.25, 5.0), 5.0)), 4)
        1.25
    """
    NON_NEGATIVE.check("alpha", alpha)
    return map_leaves(lambda leaf: _periodic(leaf, alpha, _unsoften, -1, forward_mode), y=y)
