"""How `unroll` steps with an optimizer that has an `optim.grad_scaler` somewhere in it.

A hand-written loop multiplies the loss by the scale and gives the optimizer the scaled gradients. That is
right only if one scaler gets all of them first. Here the scaled gradients are divided by the scale at once,
in float32, and the scalers are told that there is nothing left to divide out. Every link of the optimizer
then sees true gradients, wherever it stands, and the scalers still skip an overflow and move their scales.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgrad import ops, optim
from jaxgrad._numerics import standard_promotion, widen

Objective = Callable[[optax.Params], tuple[Array, Any]]
Update = Callable[[optax.OptState], tuple[optax.Updates, optax.OptState]]


def _is_scaler(node: object) -> bool:
    return isinstance(node, optim.GradScalerState)


def _is_scaler_or_accumulator(node: object) -> bool:
    return isinstance(node, optim.GradScalerState | optax.MultiStepsState)


def lowest_scale(state: optax.OptState) -> Array | None:
    """The scale for the loss, which suits every scaler in `state`. It is None if there is no scaler."""
    scales = []
    # `optim.loss_scale` gets to see an `optax.MultiSteps` around a scaler, and explains why that cannot work.
    for node in jax.tree.leaves(state, _is_scaler_or_accumulator):
        if any(map(_is_scaler, jax.tree.leaves(node, _is_scaler))):
            scales.append(optim.loss_scale(node))
    if not scales:
        return None
    return jax.lax.stop_gradient(jnp.stack(scales).min())


def _all_finite(grads: optax.Updates) -> Array:
    return jnp.array([jnp.isfinite(grad).all() for grad in jax.tree.leaves(grads)], bool).all()


@standard_promotion
def _scale_for_derivatives(grads: optax.Updates, scale: Array) -> Array:
    """The loss scale at which to differentiate `grads`: a power of two near `1 / sqrt(max(abs(grads)))`.

    What multiplies the loss divides the cotangent that comes back to the gradients. The full scale would make
    that underflow in float16, and no scale would lose small gradients, so each gets half of the room.
    """
    peaks = [jnp.abs(grad).max(initial=0) for grad in jax.tree.leaves(grads)]
    peak = jnp.array(peaks, jnp.float32).max(initial=0)
    _, exponent = jnp.frexp(jnp.where(peak < 1, peak, 1))  # An overflow counts as 1 too.
    return jnp.minimum(jnp.ldexp(jnp.float32(1), -(exponent // 2)), scale)


def value_and_scaled_grad(
    objective: Objective, params: optax.Params, scale: Array
) -> tuple[tuple[Array, Any], optax.Updates]:
    """`jax.value_and_grad(objective, has_aux=True)(params)`, with a backward pass that runs at `scale`.

    The gradients are the true ones, in float32 or wider, with NaN where the backward pass has overflowed.
    """

    def at_scale(factor: Array) -> tuple[tuple[Array, Any], optax.Updates]:
        def scaled(params: optax.Params) -> tuple[Array, tuple[Array, Any]]:
            loss, aux = objective(params)
            return widen(loss) * factor.astype(widen(loss).dtype), (loss, aux)

        grads, result = jax.grad(scaled, has_aux=True)(params)
        return result, jax.tree.map(lambda grad: widen(grad) / factor.astype(widen(grad).dtype), grads)

    result, grads = at_scale(scale)
    # Clipping in front of the scaler could hide an infinity from it, but not a NaN.
    grads = jax.tree.map(lambda grad: jnp.where(jnp.isfinite(grad), grad, jnp.nan), grads)
    grads = jax.lax.stop_gradient(grads)

    # The rest only gives `grads` their derivatives, and XLA drops it unless those are taken. It leaves out a
    # pass that is not finite, which would turn even the zero cotangent of a skipped step into NaN.
    gentle = _scale_for_derivatives(grads, scale)
    is_usable = _all_finite(at_scale(gentle)[1])
    surrogate = jax.lax.cond(is_usable, lambda: at_scale(gentle)[1], lambda: grads)
    return result, ops.straight_through(grads, surrogate, forward_mode=True)


def update_unscaled(update: Update, state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
    """`update(state)`, where `update` gives the optimizer gradients that are no longer scaled."""

    def with_unit_scale(node: Any) -> Any:
        return node._replace(scale=jnp.ones_like(node.scale)) if _is_scaler(node) else node

    def with_scale_of(node: Any, other: Any) -> Any:
        return node._replace(scale=jax.lax.stop_gradient(other.scale)) if _is_scaler(node) else node

    updates, stepped = update(jax.tree.map(with_unit_scale, state, is_leaf=_is_scaler))
    # Only a scaler knows how its real scale moves on. XLA drops all else of this second update.
    _, rescaled = update(state)
    stepped = jax.tree.map(with_scale_of, stepped, rescaled, is_leaf=_is_scaler)
    # The float32 gradients must not widen a half-precision state outside the scalers.
    return updates, optax.tree.cast_like(stepped, state)
