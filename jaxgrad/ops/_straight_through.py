"""Step functions with a stand-in for their gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import POSITIVE, check_choice
from jaxgrad._numerics import is_inexact, magnitude, widen
from jaxgrad.ops._core import linear_rule
from jaxgrad.ops._operands import Operand, Tree, map_leaves
from jaxgrad.ops._primitive import Blocked, Term


def straight_through(value: Tree, surrogate: Tree, *, forward_mode: bool = False) -> Tree:
    """Return exactly `value`, and send its gradient to `surrogate`.

    The two must agree in structure and shapes. An integer or boolean `value` takes `surrogate`'s dtype.

    Args:
        value: What the forward pass returns.
        surrogate: What gets the gradient.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        `value`, bit for bit. `surrogate` gets the gradient that arrives, in its own dtype, and `value` gets
            none.

    Raises:
        ValueError: If the two differ in shape.
        TypeError: If only one of them is complex.

    Examples:
        >>> [float(v) for v in jax.value_and_grad(lambda x: jaxgrad.straight_through(1.0, x * x))(1e8)]
        [1.0, 200000000.0]
    """

    def rule(value: Operand, surrogate: Operand) -> Array:
        out = value.x if is_inexact(value.x) else value.x.astype(surrogate.x.dtype)
        if jnp.iscomplexobj(out) != jnp.iscomplexobj(surrogate.x):
            raise TypeError(f"{value.name} is {out.dtype}, but {surrogate.name} is {surrogate.x.dtype}")
        return linear_rule(out, Term(surrogate.x), forward_mode=forward_mode)

    return map_leaves(rule, value=value, surrogate=surrogate)


def _sign(x: Array) -> Array:
    return jnp.where(x < 0, -1, x >= 0).astype(x.dtype)


def signum(x: Tree, *, forward_mode: bool = False) -> Tree:
    """The sign of `x`, with 1 at either zero and 0 at NaN. The gradient is zero, whatever arrives.

    Args:
        x: An array or a pytree.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        -1, 1 or 0 for each element, in the shape and dtype of `x`. The gradient of `x` is 0, even if an
            infinity or a NaN arrives.

    Examples:
        >>> jaxgrad.signum(jnp.array([-2.0, -0.0, jnp.nan])).tolist()
        [-1.0, 1.0, 0.0]
    """
    return map_leaves(
        lambda leaf: linear_rule(_sign(leaf.real()), Term(leaf.x, Blocked()), forward_mode=forward_mode), x=x
    )


def binarize(x: Tree, *, forward_mode: bool = False) -> Tree:
    """`signum(x)`, with a gradient that passes where `abs(x) <= 1` (Courbariaux et al. 2016).

    Args:
        x: An array or a pytree.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        -1 or 1 for each element, and 0 for a NaN, in the shape and dtype of `x`. The gradient of `x` is the
            one that arrives where `abs(x) <= 1`, and that times 0 elsewhere.

    Examples:
        >>> jax.grad(lambda x: jaxgrad.binarize(x).sum())(jnp.array([0.5, 1.5])).tolist()
        [1.0, 0.0]
    """

    def rule(leaf: Operand) -> Array:
        x = leaf.real()
        return linear_rule(_sign(x), Term(x, jnp.abs(x) <= 1), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def hard_softmax(
    logits: Tree, *, temperature: ArrayLike = 1.0, axis: int = -1, forward_mode: bool = False
) -> Tree:
    """A one-hot vector at the first largest logit, with the gradient of `softmax(logits / temperature)`.

    Args:
        logits: An array or a pytree of scores.
        temperature: Divides the logits in the backward pass.
        axis: The axis of the classes.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        Zeros with a single 1 along `axis`, in the shape and float dtype of `logits`. `logits` and
            `temperature` get the gradients that the softmax would give them.

    Raises:
        ValueError: If `temperature` is not positive, or `axis` is out of range.

    Examples:
        >>> jaxgrad.hard_softmax(jnp.array([1.0, 3.0, 3.0])).tolist()
        [0.0, 1.0, 0.0]
    """
    POSITIVE.check("temperature", temperature)

    def rule(leaf: Operand) -> Array:
        x, along = leaf.floating(), leaf.axis("axis", axis)
        soft = jax.nn.softmax(widen(x) / leaf.operand("temperature", temperature), along)
        hard = jax.nn.one_hot(jnp.argmax(x, along), x.shape[along], dtype=x.dtype, axis=along)
        return linear_rule(hard, Term(soft), forward_mode=forward_mode)

    return map_leaves(rule, logits=logits)


# name: (the derivative as a function of slope * abs(x), the default slope)
_SURROGATES: dict[Any, tuple[Callable[[Array], Array], float]] = {
    "superspike": (lambda u: 1 / (1 + u) ** 2, 25.0),
    "arctan": (lambda u: 1 / (1 + u * u), math.pi),
    "triangular": (lambda u: jnp.where(u >= 1, 0, 1 - u), 1.0),
    "boxcar": (lambda u: (u <= 0.5).astype(u.dtype), 1.0),
}


def spike(
    x: Tree,
    *,
    surrogate: Literal["superspike", "arctan", "triangular", "boxcar"]
    | Callable[[Array], Array] = "superspike",
    slope: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Tree:
    """The Heaviside step `x > 0`, with a surrogate derivative that is 1 at `x = 0`.

    With `u = slope * abs(x)`:

    | `surrogate` | derivative | default `slope` |
    |---|---|---|
    | "superspike" | `1 / (1 + u)**2` | 25 |
    | "arctan" | `1 / (1 + u**2)` | pi |
    | "triangular" | `max(1 - u, 0)` | 1 |
    | "boxcar" | `u <= 0.5` | 1 |
    | a function `f` | `f(slope * x)` | 1 |

    Args:
        x: An array or a pytree.
        surrogate: The name of the derivative's shape, or a function that gives it.
        slope: How narrow the derivative's bump is. None takes the surrogate's default.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        1 where `x > 0` and 0 elsewhere, in the shape and float dtype of `x`. The gradient of `x` is the one
            that arrives, times the surrogate derivative.

    Raises:
        ValueError: If `surrogate` is an unknown name, or `slope` is not positive.

    Examples:
        >>> [float(v) for v in jax.value_and_grad(lambda x: jaxgrad.spike(x, slope=2.0))(0.5)]
        [1.0, 0.25]
    """
    if not callable(surrogate):
        check_choice("surrogate", surrogate, _SURROGATES)
    shape, default = (surrogate, 1.0) if callable(surrogate) else _SURROGATES[surrogate]
    slope = default if slope is None else slope
    POSITIVE.check("slope", slope)

    def rule(leaf: Operand) -> Array:
        x = leaf.floating()
        u = leaf.operand("slope", slope) * widen(x)
        derivative = jnp.asarray(shape(u if callable(surrogate) else magnitude(u)), u.dtype)
        if derivative.shape not in (x.shape, ()):
            raise ValueError(
                f"surrogate returned shape {derivative.shape} for {leaf.name} of shape {x.shape}"
            )
        return linear_rule((x > 0).astype(x.dtype), Term(x, derivative), forward_mode=forward_mode)

    return map_leaves(rule, x=x)
