"""The arithmetic that several rules have in common."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxgrad._checks import is_number
from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._rule import Leaf, Number


def log(beta: Number) -> Number:
    """The logarithm of a decay rate, floored so that it stays finite. A Python number gets float64."""
    return math.log(max(beta, 1e-30)) if is_number(beta) else jnp.log(jnp.maximum(beta, 1e-30))


def bias_correction(beta: Number, step: Array) -> Array:
    """`1 - beta**step`. In float64 it is torch's own expression; float32 would lose half its digits to it."""
    plain = 1 - beta**step
    if step.dtype == jnp.float64:
        return plain
    return jnp.where(beta > 0.5, -jnp.expm1(step * log(beta)), plain)


def shrinkage(amount: Number, dtype: DTypeLike) -> Array:
    """The relative change that torch's `param.mul_(1 - amount)` makes, with its rounding of the factor."""
    if is_number(amount):
        # In the program and not in Python, so that a float64 evaluation of it sees the factor unrounded.
        return jnp.subtract(jnp.asarray(1 - amount, dtype), 1)
    return jax.lax.optimization_barrier(jnp.asarray(1 - amount, dtype)) - 1


def adam_moments(leaf: Leaf, beta1: Number, beta2: Number) -> tuple[Array, Array]:
    mean = leaf.lerp("exp_avg", leaf.grad, 1 - beta1)
    return mean, leaf.decay_and_add("exp_avg_sq", beta2, (1 - beta2) * leaf.grad * leaf.grad)


def root_plus_eps(leaf: Leaf, square: Array, eps: Number, correction: Number | None = None) -> Array:
    """Return torch's `square.sqrt().mul_(correction).add_(eps)`, the denominator of the adaptive rules."""
    root = leaf.rounded(guarded_sqrt(square))
    if correction is not None:
        root = leaf.rounded(root * correction)
    return leaf.rounded(root + eps)


@jax.custom_jvp
def _is_differentiated(x: Array) -> Array:
    return jnp.zeros_like(x)


def _while_differentiated(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Array]:
    zeros = jnp.zeros_like(primals[0])
    if isinstance(tangents[0], SymbolicZero):
        return _is_differentiated(primals[0]), zeros
    return zeros + 1, zeros


_is_differentiated.defjvp(_while_differentiated, symbolic_zeros=True)


def with_momentum(leaf: Leaf, momentum: Number, term: Array) -> tuple[Array, Array]:
    """Add `term` to the decayed momentum buffer. Return the direction of the step, and the buffer to keep.

    torch leaves the buffer alone while the momentum is 0. A momentum that is learned from 0 would then never
    move. So while it is being differentiated, the buffer is kept up, as it is for any momentum above 0.
    """
    old = leaf.state["momentum_buffer"]
    new = leaf.decay_and_add("momentum_buffer", momentum, term)
    if is_number(momentum):
        return (new, new) if momentum else (term, old)
    # Without momentum, the term is not rounded to the state's precision. The product gives the derivative.
    direction = jnp.where(momentum == 0, term + momentum * old, new)
    return direction, jnp.where((momentum != 0) | (_is_differentiated(momentum) > 0), new, old)
