"""Averages of the weights over a run, as `torch.optim.swa_utils.AveragedModel` keeps them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxgrad._checks import FRACTION, check_count, check_scalar
from jaxgrad._numerics import standard_promotion, widen
from jaxgrad._params import Params
from jaxgrad.optim._init import checked_dtype, storage_dtype
from jaxgrad.optim._named import bare
from jaxgrad.optim._shards import any_device


class AverageState(NamedTuple):
    count: Array  # type: ignore[assignment]
    n_averaged: Array
    params: optax.Params


def _is_any_nonzero(changes: list[Array | None]) -> Array:
    """On any device, inside `shard_map`."""
    found = jnp.stack([jnp.array(False), *(jnp.any(x != 0) for x in changes if x is not None)]).any()
    return any_device(found)


def _averaging(
    weight: Callable[[Array], Any], start: int, every: int, state_dtype: DTypeLike | None, count_empty: bool
) -> optax.GradientTransformationExtraArgs:
    """`weight` gives the share of the new weights, from the number of those that came before."""
    check_count("start", start, 0)
    check_count("every", every)
    storage = checked_dtype(state_dtype)

    def init(params: optax.Params) -> AverageState:
        flat = Params(params)
        copies = [jnp.array(param, storage_dtype(param, storage)) for param in flat.leaves]
        return AverageState(
            jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), flat.treedef.unflatten(copies)
        )

    @standard_promotion
    def update(
        updates: optax.Updates, state: AverageState, params: optax.Params | None = None, **ignored: Any
    ) -> tuple[optax.Updates, AverageState]:
        if params is None:
            raise ValueError("averaging needs params: call update(updates, state, params)")
        flat = Params(params)
        changes = flat.gradients(updates)
        is_step = True if count_empty else _is_any_nonzero(changes)
        count = jnp.where(is_step, optax.safe_increment(state.count), state.count)
        is_due = is_step & (count > start) & ((count - start) % every == 0)
        share = weight(state.n_averaged)
        averages = []
        olds = flat.line_up("state.params", state.params)
        for param, change, old in zip(flat.leaves, changes, olds, strict=True):
            moved = param if change is None else (param + change).astype(param.dtype)
            mixed = widen(old) + jnp.asarray(share, widen(old).dtype) * (widen(moved) - widen(old))
            new = jnp.where(state.n_averaged == 0, moved, mixed).astype(old.dtype)
            averages.append(jnp.where(is_due, new, old))
        return updates, AverageState(count, state.n_averaged + is_due, flat.treedef.unflatten(averages))

    return optax.GradientTransformationExtraArgs(init, update)


def ema(
    decay: ArrayLike | Callable[[Array], ArrayLike] = 0.999,
    *,
    start: int = 0,
    every: int = 1,
    state_dtype: DTypeLike | None = None,
    count_empty: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`AveragedModel` with `get_ema_multi_avg_fn(decay)`. Chain it last; it leaves the updates as they are.

    ```
    a = decay * a + (1 - decay) * p               # a = p the first time; p is taken after its update
    ```

    Args:
        decay: The weight of the old average, or a schedule that gives it from the number of weights taken so
            far.
        start: The number of updates to leave out at first.
        every: After those, take the weights once in so many updates.
        state_dtype: The precision of the average. In bfloat16 a slow average stalls, as it does in torch.
        count_empty: Count an update that is all zeros too. By default it is taken for a micro-batch, which is
            what `optax.MultiSteps` gives zeros for. A torch loop does count a step at a rate of 0, and one
            that its loss scaler has skipped.

    Examples:
        >>> tx, p = optax.chain(optim.sgd(1.0), optim.ema(0.75)), jnp.zeros(())
        >>> _, state, _ = jaxgrad.unroll(tx, lambda p, _: -p, p, tx.init(p), None, steps=2)  # to 1, then to 2
        >>> float(optim.averaged_params(state))
        1.25
    """
    if callable(decay):
        return _averaging(lambda n: 1 - decay(n), start, every, state_dtype, count_empty)
    FRACTION.check("decay", decay)
    check_scalar("decay", decay)
    return _averaging(lambda n: 1 - decay, start, every, state_dtype, count_empty)


def swa(
    *, start: int = 0, every: int = 1, state_dtype: DTypeLike | None = None, count_empty: bool = False
) -> optax.GradientTransformationExtraArgs:
    """`AveragedModel` by default: the plain mean (Izmailov et al. 2018). It is used as `ema` is.

    Args:
        start: The number of updates to leave out at first.
        every: After those, take the weights once in so many updates.
        state_dtype: The precision of the state. The default is each parameter's own.
        count_empty: As in `ema`.
    """
    return _averaging(lambda n: 1 / (n.astype(float) + 1), start, every, state_dtype, count_empty)


def averaged_params(state: optax.OptState) -> optax.Params:
    """The average that `ema` or `swa` keeps in `state`, which may be a chain's or an `nnx.Optimizer`.

    Until the first weights are taken, it is the initial parameters.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.
    """
    nodes = jax.tree.leaves(bare(state), lambda node: isinstance(node, AverageState))
    found = [node for node in nodes if isinstance(node, AverageState)]
    if len(found) != 1:
        raise ValueError(f"state must hold one average from optim.ema or optim.swa, but holds {len(found)}")
    return found[0].params
