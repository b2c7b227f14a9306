"""Dynamic loss scaling for float16, as `torch.amp.GradScaler` does it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental.sparse import BCOO

from jaxgrad._checks import Interval, check_count, check_transformation
from jaxgrad._mesh_axes import any_device, names_of
from jaxgrad._numerics import is_half, standard_promotion, widen
from jaxgrad._params import Params, without_untrained
from jaxgrad.optim._averaging import AverageState
from jaxgrad.optim._named import bare, outermost
from jaxgrad.optim._state import OptimizerState
from jaxgrad.optim._update_dtype import cast_update, update_dtype
from jaxgrad.schedules import PlateauState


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


class DisabledScalerState(GradScalerState):
    """The same fields. The type says that no step is ever skipped."""

    __slots__ = ()


_LARGEST_HALF = (2 - 2.0**-11) * 2.0**127
_SCHEDULED = (OptimizerState, optax.ScaleByScheduleState, optax.InjectStatefulHyperparamsState)
# A torch loop updates its average, and gives its scheduler the metric, whether or not the step was taken.
_ALWAYS_MOVING = (AverageState, optax.contrib.ReduceLROnPlateauState)
_WRAPPERS = (optax.MultiStepsState, PlateauState)


def _after_a_skip(old: optax.OptState, new: optax.OptState, advance_schedule: bool) -> optax.OptState:
    """Return `old` with its accumulated gradients thrown away, and with what moves on in a skipped step."""

    def kept(old: Any, new: Any) -> Any:
        if isinstance(old, optax.MultiStepsState):
            inner = _after_a_skip(old.inner_opt_state, new.inner_opt_state, advance_schedule)
            cleared = jax.tree.map(jnp.zeros_like, new.acc_grads)
            return new._replace(inner_opt_state=inner, acc_grads=cleared)
        if isinstance(old, _ALWAYS_MOVING):
            return new
        if isinstance(old, PlateauState | optax.InjectStatefulHyperparamsState):
            outer = new if advance_schedule or isinstance(old, PlateauState) else old
            return outer._replace(
                inner_state=_after_a_skip(old.inner_state, new.inner_state, advance_schedule)
            )
        if not advance_schedule or not isinstance(old, _SCHEDULED):
            return old
        return old._replace(count=new.count, lr=new.lr) if isinstance(old, OptimizerState) else new

    kinds = (*_SCHEDULED, *_ALWAYS_MOVING, *_WRAPPERS)
    return jax.tree.map(kept, old, new, is_leaf=lambda node: isinstance(node, kinds))


def _unscaled(grads: optax.Updates, scale: Array, active: Any) -> tuple[optax.Updates, Array]:
    """The gradients in float32 or wider, with 0 for what is not finite, and whether anything was not."""
    flat = Params(grads, "grads")
    # XLA flushes the reciprocal of a scale above 2**126 to zero, so a huge one is divided out in two steps.
    first = jnp.where(scale > 2.0**64, 2.0**-64, 1).astype(scale.dtype)
    first, inverse = jax.lax.optimization_barrier((first, 1 / (scale * first)))
    found = [jnp.array(False)]
    leaves = []
    for grad, flag in zip(flat.leaves, flat.flags(active), strict=True):
        # The test comes after the division, which a scale of 0 in a stored state would spoil.
        values = widen(grad.data if isinstance(grad, BCOO) else grad) * first * inverse
        is_finite = jnp.isfinite(values)
        found.append(flag & ~is_finite.all())
        values = jnp.where(is_finite, values, 0)
        leaves.append(BCOO((values, grad.indices), shape=grad.shape) if isinstance(grad, BCOO) else values)
    return flat.treedef.unflatten(leaves), jnp.stack(found).any()


def _in_dtype_of(grads: optax.Updates, changes: optax.Updates, params: optax.Params | None) -> optax.Updates:
    """Return `changes`, which were computed from float32 copies of `grads`, in the dtypes that suit those."""
    flat = Params(grads, "grads")
    if not any(is_half(grad.dtype) for grad in flat.leaves):
        return changes
    if params is not None:
        flat = Params(without_untrained(params, changes))
    cast = []
    for change, grad, leaf in zip(flat.gradients(changes), flat.gradients(grads), flat.leaves, strict=True):
        if isinstance(change, Array):
            weight = None if params is None else leaf
            change = cast_update(change, update_dtype(grad, leaf.dtype), weight)
        cast.append(change)
    return flat.treedef.unflatten(cast)


def _times(scale: Array, factor: float) -> Array:
    """torch does not round the factor to float32 first. The product of two 12-bit halves is exact."""
    # The largest scales would round up to infinity.
    high = jnp.minimum(jax.lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=11), _LARGEST_HALF)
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
    min_scale: float = 2.0**-24,
    advance_schedule: bool = True,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.amp.GradScaler` around `inner`. `update` takes the gradients of `loss * loss_scale(state)`.

    It unscales them, so clipping belongs in `inner`. If one is not finite, the step is skipped and the scale
    falls. To accumulate, make `inner` an `optax.MultiSteps`: the scale then holds for all its micro-batches,
    and an overflow in one skips their whole step. For several optimizers with one scale, give each its own
    `grad_scaler` and call `share_loss_scale`.

    Args:
        inner: Any transformation.
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by after `growth_interval` steps without an overflow.
        backoff_factor: What it is multiplied by after one with an overflow.
        growth_interval: That number of steps.
        enabled: If False, the scale is 1 and no step is skipped.
        min_scale: The scale does not fall below this, or below `init_scale` if that is lower. torch has no
            such floor, and after many overflows in a row its scale becomes 0. The default is the smallest
            float16 number, so a run that still learns does not reach it.
        advance_schedule: Whether the schedules move on in a skipped step. They do in a plain torch loop,
            which calls `scheduler.step()` regardless. Under accelerate and transformers' Trainer they do only
            if the optimizer is fused, as the Trainer's default one is.
        axis_name: Under `pmap`, or `shard_map` with `check_vma=False`: the axis whose devices skip together.

    Returns:
        A transformation whose state is a `GradScalerState`. In a skipped step its updates are 0.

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
    Interval(2.0**-126, math.inf, "[)").check("min_scale", min_scale)
    stepper = inner if isinstance(inner, optax.MultiSteps) else optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> GradScalerState:
        scale = jnp.array(init_scale if enabled else 1, jnp.float32)
        kind = GradScalerState if enabled else DisabledScalerState
        return kind(scale, jnp.zeros((), jnp.int32), jnp.array(False), inner.init(params))

    def next_scale(state: GradScalerState, has_overflowed: Array) -> tuple[Array, Array]:
        good_steps = jnp.where(has_overflowed, 0, state.growth_tracker + 1)
        is_due = good_steps == growth_interval
        grown = _times(state.scale, growth_factor)
        scale = jnp.where(is_due & jnp.isfinite(grown), grown, state.scale)
        floor = jnp.minimum(min_scale, init_scale).astype(scale.dtype)
        scale = jnp.where(has_overflowed, jnp.maximum(_times(state.scale, backoff_factor), floor), scale)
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
        if outermost(state.inner_state, AverageState):
            extra["step_is_skipped"] = found_inf
        changes, stepped = stepper.update(grads, state.inner_state, params, **extra)
        changes = _in_dtype_of(updates, changes, params)
        is_last = jnp.array(
            [True, *(x.mini_step == 0 for x in outermost(stepped, optax.MultiStepsState))]
        ).all()
        is_skipped = is_last & found_inf

        def chosen(if_skipped: Array, otherwise: Array) -> Array:
            return jnp.where(is_skipped, if_skipped, otherwise).astype(if_skipped.dtype)

        inner_state = jax.tree.map(
            chosen, _after_a_skip(state.inner_state, stepped, advance_schedule), stepped
        )
        scale, growth_tracker = next_scale(state, found_inf)
        return jax.tree.map(lambda x: chosen(jnp.zeros_like(x), x), changes), GradScalerState(
            jnp.where(is_last, scale, state.scale),
            jnp.where(is_last, growth_tracker, state.growth_tracker),
            found_inf & ~is_last,
            inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _only_scaler(name: str, state: optax.OptState) -> GradScalerState:
    found = outermost(state, GradScalerState)
    if len(found) != 1:
        raise ValueError(f"{name} must hold one optim.grad_scaler, but holds {len(found)}")
    around = outermost(state, GradScalerState | optax.MultiStepsState)
    is_inside = not any(isinstance(node, GradScalerState) for node in around)
    if is_inside and not isinstance(found[0], DisabledScalerState):
        raise ValueError(
            "optax.MultiSteps never forgets an overflow, so it cannot be around grad_scaler: "
            "write grad_scaler(optax.MultiSteps(...))"
        )
    return found[0]


def loss_scale(state: optax.OptState) -> Array:
    """Return what the loss has to be multiplied by, for the `grad_scaler` in `state`. It works under `jit`.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper, or an `nnx.Optimizer`.

    Returns:
        A float32 scalar.

    Raises:
        ValueError: If `state` does not hold exactly one scaler, or if an `optax.MultiSteps` is around it.
    """
    return _only_scaler("state", bare(state)).scale


def share_loss_scale(*states: optax.OptState, idle: Sequence[optax.OptState] = ()) -> tuple[Any, ...]:
    """Give several optimizers one scale again. Call it where the torch loop calls `scaler.update()`.

    As in torch, each optimizer skips only its own overflows, and an overflow in any lowers the scale of all.
    Their `grad_scaler`s need the same settings, and each may step once between two calls.

    Args:
        *states: The states of the optimizers that have stepped since the last call, or `nnx.Optimizer`s.
        idle: Those of the optimizers that have not.

    Returns:
        The new `states`, followed by the new `idle` ones. An `nnx.Optimizer` is changed in place.

    Examples:
        >>> tx, p = optim.grad_scaler(optim.sgd(0.5), init_scale=8.0), jnp.ones(())
        >>> _, critic = tx.update(jnp.array(jnp.inf), tx.init(p), p)
        >>> _, actor = tx.update(8 * p, tx.init(p), p)
        >>> critic, actor = optim.share_loss_scale(critic, actor)
        >>> float(optim.loss_scale(actor))
        4.0
    """
    if not states:
        raise ValueError("share_loss_scale needs the state of at least one optimizer that has stepped")
    if hasattr(idle, "_fields") or not isinstance(idle, Sequence):
        raise TypeError("idle must be a list of states")
    for i, state in enumerate(idle):
        _only_scaler(f"idle[{i}]", bare(state))
    stepped = [_only_scaler(f"states[{i}]", bare(state)) for i, state in enumerate(states)]
    # All began alike, and one that has overflowed has both the lowest scale and the lowest count.
    shared = {
        name: jnp.stack([getattr(one, name) for one in stepped]) for name in ("scale", "growth_tracker")
    }

    def with_shared(node: Any) -> Any:
        if not isinstance(node, GradScalerState):
            return node
        return node._replace(**{name: values.min(0) for name, values in shared.items()})

    def updated(state: Any) -> Any:
        if not hasattr(state, "opt_state"):
            return jax.tree.map(with_shared, state, is_leaf=lambda node: isinstance(node, GradScalerState))
        for name, values in shared.items():
            getattr(_only_scaler("state", state.opt_state), name)[...] = values.min(0)
        return state

    return tuple(map(updated, (*states, *idle)))
