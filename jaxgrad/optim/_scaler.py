"""Dynamic loss scaling for float16, as `torch.amp.GradScaler` does it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental.sparse import BCOO

from jaxgrad._checks import Interval, check_count, check_transformation
from jaxgrad._numerics import standard_promotion, widen
from jaxgrad._params import Params
from jaxgrad.optim._named import bare
from jaxgrad.optim._shards import any_device, names_of
from jaxgrad.optim._state import OptimizerState


class GradScalerState(NamedTuple):
    """The state of `grad_scaler`.

    Attributes:
        scale: What the next loss is to be multiplied by.
        growth_tracker: The number of steps in a row that were not skipped, since the scale last changed.
        found_inf: Whether a micro-batch of the step that is being accumulated has overflowed.
        inner_state: That of the transformation inside.
    """

    scale: Array
    growth_tracker: Array
    found_inf: Array
    inner_state: optax.OptState


def _nodes(state: optax.OptState, kind: type) -> list[Any]:
    """The outermost ones."""
    return [node for node in jax.tree.leaves(state, lambda x: isinstance(x, kind)) if isinstance(node, kind)]


_SCHEDULED = (OptimizerState, optax.ScaleByScheduleState, optax.InjectStatefulHyperparamsState)


def _after_a_skip(old: optax.OptState, new: optax.OptState, advance_schedule: bool) -> optax.OptState:
    """`old`, but with its accumulated gradients thrown away, and perhaps with its schedules moved on."""

    def kept(old: Any, new: Any) -> Any:
        if isinstance(old, optax.MultiStepsState):
            inner = _after_a_skip(old.inner_opt_state, new.inner_opt_state, advance_schedule)
            cleared = jax.tree.map(jnp.zeros_like, new.acc_grads)
            return new._replace(inner_opt_state=inner, acc_grads=cleared)
        if not advance_schedule or not isinstance(old, _SCHEDULED):
            return old
        if isinstance(old, optax.InjectStatefulHyperparamsState):
            return new._replace(inner_state=_after_a_skip(old.inner_state, new.inner_state, True))
        return old._replace(count=new.count, lr=new.lr) if isinstance(old, OptimizerState) else new

    return jax.tree.map(kept, old, new, is_leaf=lambda x: isinstance(x, (*_SCHEDULED, optax.MultiStepsState)))


def _unscaled(grads: optax.Updates, scale: Array, active: Any) -> tuple[optax.Updates, Array]:
    """The gradients in float32 or wider, with 0 for what is not finite, and whether anything was not."""
    flat = Params(grads, "grads")
    inverse = 1 / scale
    found = [jnp.array(False)]
    leaves = []
    for grad, flag in zip(flat.leaves, flat.flags(active), strict=True):
        values = widen(grad.data if isinstance(grad, BCOO) else grad)
        is_finite = jnp.isfinite(values)
        found.append(flag & ~is_finite.all())
        values = jnp.where(is_finite, values * inverse, 0)
        leaves.append(BCOO((values, grad.indices), shape=grad.shape) if isinstance(grad, BCOO) else values)
    return flat.treedef.unflatten(leaves), jnp.stack(found).any()


def _times(scale: Array, factor: float) -> Array:
    """torch does not round the factor to float32 first. The product of two 12-bit halves is exact."""
    high = jax.lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=11)
    mantissa, exponent = math.frexp(factor)
    leading = math.ldexp(math.floor(mantissa * 2**12), exponent - 12)
    return high * leading + ((scale - high) * leading + scale * (factor - leading))


def grad_scaler(
    inner: optax.GradientTransformation,
    init_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    enabled: bool = True,
    *,
    advance_schedule: bool = True,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.amp.GradScaler` around `inner`. `update` takes the gradients of `loss * loss_scale(state)`.

    It unscales them, so clipping belongs in `inner`. If one is not finite, the step is skipped and the scale
    falls. To accumulate, make `inner` an `optax.MultiSteps`: the scale then holds for all its micro-batches,
    and an overflow in one skips their whole step.

    Args:
        inner: Any transformation.
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by after `growth_interval` steps without an overflow.
        backoff_factor: What it is multiplied by after one with an overflow.
        growth_interval: That number of steps.
        enabled: If False, the scale is 1 and no step is skipped.
        advance_schedule: Whether the schedules move on in a skipped step. They do in a plain torch loop,
            which calls `scheduler.step()` regardless. They do not under transformers' Trainer or accelerate.
        axis_name: Under `pmap`, or `shard_map` with `check_vma=False`: the axis whose devices skip together.

    Examples:
        >>> tx, p = optim.grad_scaler(optim.sgd(0.5), init_scale=8.0), jnp.ones(())
        >>> update, state = tx.update(jnp.array(jnp.inf), tx.init(p), p)
        >>> float(update), float(optim.loss_scale(state))
        (0.0, 4.0)
        >>> float(tx.update(1.0 * optim.loss_scale(state), state, p)[0])
        -0.5
    """
    check_transformation("inner", inner)
    Interval(0, math.inf, "()").check("init_scale", init_scale)
    Interval(1, math.inf, "()").check("growth_factor", growth_factor)
    Interval(0, 1, "()").check("backoff_factor", backoff_factor)
    check_count("growth_interval", growth_interval)
    stepper = inner if isinstance(inner, optax.MultiSteps) else optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> GradScalerState:
        scale = jnp.array(init_scale if enabled else 1, jnp.float32)
        return GradScalerState(scale, jnp.zeros((), jnp.int32), jnp.array(False), inner.init(params))

    def next_scale(state: GradScalerState, has_overflowed: Array) -> tuple[Array, Array]:
        good_steps = jnp.where(has_overflowed, 0, state.growth_tracker + 1)
        is_due = good_steps == growth_interval
        grown = _times(state.scale, growth_factor)
        scale = jnp.where(is_due & jnp.isfinite(grown), grown, state.scale)
        scale = jnp.where(has_overflowed, _times(state.scale, backoff_factor), scale)
        return scale, jnp.where(is_due, 0, good_steps)

    @standard_promotion
    def update(
        updates: optax.Updates, state: GradScalerState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, GradScalerState]:
        if not enabled:
            updates, inner_state = stepper.update(updates, state.inner_state, params, **extra)
            return updates, state._replace(inner_state=inner_state)
        grads, found_inf = _unscaled(updates, state.scale, extra.get("active"))
        if axis_name is not None:
            found_inf = jax.lax.psum(found_inf.astype(jnp.int32), names_of(axis_name)) > 0
        found_inf = any_device(found_inf) | state.found_inf
        updates, stepped = stepper.update(grads, state.inner_state, params, **extra)
        is_last = jnp.array([True, *(x.mini_step == 0 for x in _nodes(stepped, optax.MultiStepsState))]).all()
        is_skipped = is_last & found_inf

        def chosen(if_skipped: Array, otherwise: Array) -> Array:
            return jnp.where(is_skipped, if_skipped, otherwise).astype(if_skipped.dtype)

        inner_state = jax.tree.map(
            chosen, _after_a_skip(state.inner_state, stepped, advance_schedule), stepped
        )
        scale, growth_tracker = next_scale(state, found_inf)
        return jax.tree.map(lambda x: chosen(jnp.zeros_like(x), x), updates), GradScalerState(
            jnp.where(is_last, scale, state.scale),
            jnp.where(is_last, growth_tracker, state.growth_tracker),
            found_inf & ~is_last,
            inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def loss_scale(state: optax.OptState) -> Array:
    """What the loss has to be multiplied by, for the `grad_scaler` in `state`. It works under `jit`.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper, or an `nnx.Optimizer`.
    """
    found = _nodes(bare(state), GradScalerState)
    if len(found) != 1:
        raise ValueError(f"state must hold one optim.grad_scaler, but holds {len(found)}")
    outermost = _nodes(bare(state), GradScalerState | optax.MultiStepsState)
    if not any(isinstance(node, GradScalerState) for node in outermost):
        raise ValueError(
            "optax.MultiSteps never forgets an overflow, so it cannot be around grad_scaler: "
            "write grad_scaler(optax.MultiSteps(...))"
        )
    return found[0].scale
