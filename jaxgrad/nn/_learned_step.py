"""What the `FakeQuantize` layers compute: a step size that the first batch sets, and that is then learned.

A layer has two variables. `initial_step` is a batch statistic, which is zero until a batch sets it.
`step_change` is the parameter, which starts at zero. So no forward pass has to write to a parameter.

Adam moves a parameter by about its learning rate, whatever the parameter's size. An 8-bit step size is often
no larger than that, so a change that was added to it would soon take it through zero. The change therefore
goes into an exponent: see `step_size`.

Stored layers of the first format have the same two variables, but their step size is the plain sum. A
checkpoint has no other place that could say which is meant, so the sign of `initial_step` does: it is stored
negated, and as -0.0 before it is set, unless the layer is of the first format. Evaluation leaves such a
layer as it is, and training migrates it: see `_migrated`.
"""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad import ops
from jaxgrad._mesh_axes import AxisNames, may_differ_along, names_of, split_over
from jaxgrad._numerics import sharded_like, standard_promotion, widen
from jaxgrad.nn._layer_math import cast, check_features, lower_bound, other_axes
from jaxgrad.ops._bounds import BoundGradient

# An update of 0.001, which is Adam's by default, changes a step size by 1% at the most.
_LEAST_UNIT = 0.1
_LARGEST_EXPONENT = 30.0


def unset_step(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The `initial_step` of a new layer."""
    return jnp.full(shape, -0.0, dtype)


@standard_promotion
def step_size(initial_step: Array, step_change: Array) -> Array:
    """`first * exp(step_change / max(first, 0.1))`, where `first` is `abs(initial_step)`.

    `step_change` gets the step size's own gradient. So from 0.1 upwards, a step size starts to move just as
    it would if it were the parameter itself.
    """
    initial_step = sharded_like(initial_step, step_change)
    first = jnp.abs(widen(initial_step))
    exponent = widen(step_change) / jnp.maximum(first, _LEAST_UNIT)
    multiplied = first * jnp.exp(jnp.clip(exponent, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
    added = widen(initial_step + step_change)
    step = jnp.where(jnp.signbit(initial_step), multiplied, added)
    return ops.straight_through(step, step_change, forward_mode=True)


def _is_bound(name: Hashable) -> bool:
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


def _pooled_axes(x: Array, variables: list[Array], axis_name: Any, is_training: bool) -> AxisNames:
    """The mapped axes along which `x` is only a part of the batch."""
    if axis_name is None:
        # The types in a `shard_map` show where one layer serves different inputs.
        with_own_layer = may_differ_along(variables)
        return tuple(name for name in may_differ_along([x]) if name not in with_own_layer)
    names = names_of(axis_name)
    if not is_training:  # As with `BatchNorm`, a model may be evaluated outside the map that trains it.
        names = tuple(filter(_is_bound, names))
    return split_over(x, names)


def _migrated(initial_step: Array, step_change: Array, from_batch: Array) -> Array:
    """The `initial_step` that gives a layer of the first format its step size in the present one.

    A step size that has already collapsed starts again at `from_batch`. A large one that has been trained
    stays in the first format, since the formula has no closed inverse there and Adam is no danger to it.
    """
    step = widen(initial_step + step_change)
    exponent = widen(step_change) / _LEAST_UNIT
    first = jnp.where(step > 0, step, from_batch) * jnp.exp(-exponent)
    is_small = (first <= _LEAST_UNIT) & (jnp.abs(exponent) <= _LARGEST_EXPONENT)
    migrates = ~jnp.signbit(initial_step) & (is_small | (step_change == 0))
    return jnp.where(migrates, -first, initial_step).astype(initial_step.dtype)


@standard_promotion
def learned_quantize(
    x: Array,
    initial_step: Array,
    step_change: Array,
    *,
    quant_min: int,
    quant_max: int,
    axis: int | None,
    axis_name: Any,
    is_training: bool,
    dtype: DTypeLike | None,
    forward_mode: bool,
) -> tuple[Array, Array]:
    """The quantized `x`, and the `initial_step` to store in training, with its zeros set from `x`."""
    if not quant_min <= 0 < quant_max:
        raise ValueError(f"the levels need quant_min <= 0 < quant_max, got {quant_min} and {quant_max}")
    if axis is not None:
        check_features(x, axis, initial_step.size)
    typical = jnp.abs(widen(jax.lax.stop_gradient(x))).mean(other_axes(x, axis))
    elements_per_step = max(x.size, 1) / initial_step.size
    if pooled := _pooled_axes(x, [initial_step, step_change], axis_name, is_training):
        typical = jax.lax.pmean(typical, pooled)
        elements_per_step *= jax.lax.axis_size(pooled)
    from_batch = sharded_like(2 * typical / math.sqrt(quant_max), initial_step)
    from_batch = jnp.where(jnp.isfinite(from_batch), from_batch, 0)
    first = jnp.copysign(from_batch, initial_step).astype(initial_step.dtype)
    initial_step = jnp.where(initial_step == 0, first, initial_step)

    gradient_below: BoundGradient = "disconnected" if forward_mode else "identity_if_towards"
    step = lower_bound(step_size(initial_step, step_change), 1e-12, gradient_below)
    factor = (elements_per_step * quant_max) ** -0.5
    quantized = ops.fake_quantize(
        x, step, 0, quant_min, quant_max, axis=axis, learnable=True, grad_factor=factor, forward_mode=True
    )
    change = sharded_like(jax.lax.stop_gradient(step_change), initial_step)
    return cast(dtype, quantized)[0], _migrated(initial_step, change, from_batch)
