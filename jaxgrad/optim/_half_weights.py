"""Letting weights in half precision take steps that are smaller than their rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgrad._mesh_axes import device_key
from jaxgrad._numerics import is_half, narrow_value, rounded_at_random, standard_promotion, widen
from jaxgrad._params import Params, without_untrained
from jaxgrad.optim._in_place import after_update, stored_as_offset, uniform_noise
from jaxgrad.optim._update_dtype import cast_update, update_dtype


class KahanState(NamedTuple):
    compensation: optax.Params
    """What rounding has left out of each weight so far. None for a weight that is not in half precision."""


class StochasticRoundingState(NamedTuple):
    key: Array
    """As raw data, which every checkpointer can save."""


def _way_to(new_weight: Array, weight: Array) -> Array:
    """Return the update that takes `weight` to `new_weight`. An infinite weight needs none to stay so."""
    return jnp.where(jnp.isinf(weight), 0, new_weight - weight)


@jax.jit
def _compensated(update: Array, owed: Array, param: Array) -> tuple[Array, Array]:
    """Return the part of `owed + update` that the weight can take, and the part that is still owed."""
    dtype = update_dtype(update, param.dtype)
    weight = widen(param)
    wanted = narrow_value(widen(owed) + widen(update), dtype, is_stored=True)
    taken = narrow_value(_way_to(narrow_value(weight + wanted, param.dtype), weight), dtype)
    if dtype == jnp.bfloat16:
        # The new weight and what is still owed both need this, and each overwrites one of its inputs.
        taken = stored_as_offset(taken, wanted)
    update = taken.astype(dtype)
    is_infinite = jnp.isinf(after_update(param, update))
    return update, jnp.where(is_infinite, 0, wanted - taken).astype(param.dtype)


@jax.jit
def _rounded_at_random(update: Array, param: Array, key: Array) -> Array:
    """Return an update that takes the weight to one of the two numbers around `param + update`."""
    weight = widen(param)
    exact = weight + update.astype(jnp.float32)
    noise = uniform_noise(device_key(key, exact), param.shape)
    taken = _way_to(rounded_at_random(exact, param.dtype, noise), weight)
    return cast_update(taken, update_dtype(update, param.dtype), None)


def _changes(name: str, updates: optax.Updates, params: optax.Params | None) -> tuple[Params, list[Any]]:
    if params is None:
        raise ValueError(f"{name} needs params: call update(updates, state, params)")
    flat = Params(without_untrained(params, updates))
    return flat, flat.gradients(updates)


def kahan_sum() -> optax.GradientTransformationExtraArgs:
    """Carry what rounding drops from a half-precision weight over to its next step (Kahan 1965).

    Chain it after the optimizer. It keeps one more array for each such weight, in that weight's dtype.

    Returns:
        A transformation whose `update` needs `params`. The updates keep their dtype.

    Examples:
        >>> tx, p = optax.chain(optim.sgd(1e-3), optim.kahan_sum()), jnp.ones((), jnp.bfloat16)
        >>> p, _, _ = jaxgrad.unroll(tx, lambda p, _: p, p, tx.init(p), None, steps=125)
        >>> float(p)
        0.875
    """

    def init(params: optax.Params) -> KahanState:
        flat = Params(params)
        return KahanState(
            flat.treedef.unflatten(jnp.zeros_like(x) if is_half(x.dtype) else None for x in flat.leaves)
        )

    @standard_promotion
    def update(
        updates: optax.Updates, state: KahanState, params: optax.Params | None = None, **ignored: Any
    ) -> tuple[optax.Updates, KahanState]:
        flat, changes = _changes("kahan_sum", updates, params)
        owed = flat.line_up("state.compensation", state.compensation)
        for i, param in enumerate(flat.leaves):
            if owed[i] is not None and changes[i] is not None:
                changes[i], owed[i] = _compensated(changes[i], owed[i], param)
        return flat.treedef.unflatten(changes), KahanState(flat.treedef.unflatten(owed))

    return optax.GradientTransformationExtraArgs(init, update)


def round_stochastically(key: Array) -> optax.GradientTransformationExtraArgs:
    """Round each new half-precision weight up or down at random, so that it is right on average.

    Chain it after the optimizer. It needs no memory for each weight, but adds noise.

    Args:
        key: A PRNG key. Each step and each leaf gets its own stream.

    Returns:
        A transformation whose `update` needs `params`. The updates keep their dtype.

    Examples:
        >>> tx = optax.chain(optim.sgd(1e-3), optim.round_stochastically(jax.random.key(0)))
        >>> p = jnp.ones(10_000, jnp.bfloat16)
        >>> p = optax.apply_updates(p, tx.update(p, tx.init(p), p)[0])
        >>> round(float(p.mean(dtype="float32")), 3)
        0.999
    """
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must come from jax.random.key, got {type(key).__name__}")
    kind = jax.random.key_impl(key)

    def init(params: optax.Params) -> StochasticRoundingState:
        return StochasticRoundingState(jnp.array(jax.random.key_data(key)))

    @standard_promotion
    def update(
        updates: optax.Updates,
        state: StochasticRoundingState,
        params: optax.Params | None = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, StochasticRoundingState]:
        flat, changes = _changes("round_stochastically", updates, params)
        later, now = jax.random.split(jax.random.wrap_key_data(state.key, impl=kind))
        for i, param in enumerate(flat.leaves):
            if is_half(param.dtype) and changes[i] is not None:
                changes[i] = _rounded_at_random(changes[i], param, jax.random.fold_in(now, i))
        return flat.treedef.unflatten(changes), StochasticRoundingState(jax.random.key_data(later))

    return optax.GradientTransformationExtraArgs(init, update)
