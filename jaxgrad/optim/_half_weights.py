"""Letting weights in half precision take steps that are smaller than their rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgrad._mesh_axes import device_key
from jaxgrad._numerics import is_half, narrow, rounded_at_random, standard_promotion, widen
from jaxgrad._params import Params, without_untrained


class KahanState(NamedTuple):
    compensation: optax.Params
    """What rounding has left out of each weight so far. None for a weight that is not in half precision."""


class StochasticRoundingState(NamedTuple):
    key: Array
    """As raw data, which every checkpointer can save."""


def _way_to(weight: Array, param: Array) -> Array:
    """The update that takes `param` to `weight`. An infinite weight needs none to stay as it is."""
    return jnp.where(jnp.isinf(param), 0, weight - widen(param))


def _changes(name: str, updates: optax.Updates, params: optax.Params | None) -> tuple[Params, list[Any]]:
    if params is None:
        raise ValueError(f"{name} needs params: call update(updates, state, params)")
    flat = Params(without_untrained(params, updates))
    return flat, flat.gradients(updates)


def kahan_sum() -> optax.GradientTransformationExtraArgs:
    """Carry what rounding drops from a half-precision weight over to its next step (Kahan 1965).

    Chain it after the optimizer. It keeps one more array for each such weight, in that weight's dtype. Their
    updates come out in float32, so that `optax.apply_updates` lands on the intended value.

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
                wanted = widen(owed[i]) + widen(changes[i])
                changes[i] = _way_to(narrow(widen(param) + wanted, param.dtype), param)
                owed[i] = jnp.where(jnp.isinf(param), 0, wanted - changes[i]).astype(param.dtype)
        return flat.treedef.unflatten(changes), KahanState(flat.treedef.unflatten(owed))

    return optax.GradientTransformationExtraArgs(init, update)


def round_stochastically(key: Array) -> optax.GradientTransformationExtraArgs:
    """Round each new half-precision weight up or down at random, so that it is right on average.

    Chain it after the optimizer. It needs no memory for each weight, but adds noise. Those weights' updates
    come out in float32, so that `optax.apply_updates` lands on the intended value.

    Args:
        key: A PRNG key. Each step and each leaf gets its own stream.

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
                exact = widen(param) + changes[i].astype(jnp.float32)
                noise = jax.random.uniform(
                    device_key(jax.random.fold_in(now, i), exact), param.shape, jnp.float32
                )
                changes[i] = _way_to(rounded_at_random(exact, param.dtype, noise), param)
        return flat.treedef.unflatten(changes), StochasticRoundingState(jax.random.key_data(later))

    return optax.GradientTransformationExtraArgs(init, update)
