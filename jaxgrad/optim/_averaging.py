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
from jaxgrad._params import Params, without_untrained
from jaxgrad.optim._in_place import after_update
from jaxgrad.optim._init import checked_dtype, storage_dtype
from jaxgrad.optim._named import bare, outermost


class AverageState(NamedTuple):
    count: Array  # type: ignore[assignment]
    n_averaged: Array
    params: optax.Params


class MicroBatchAverageState(AverageState):
    """The same fields. The type tells `averaged_params` that counting micro-batches was asked for."""

    __slots__ = ()


def _moved_towards(old: Array, weight: Array, share: Any, is_copy: Any) -> Array:
    """Return torch's `old.lerp(weight, share)`, or else a copy. An infinite average stays so."""
    start, end = widen(old), widen(weight)
    mixed = start + jnp.asarray(share, start.dtype) * (end - start)
    return jnp.where(is_copy | jnp.isinf(start), end, mixed).astype(old.dtype)


def _averaging(
    share_of_new: Callable[[Array], Any],
    start: int,
    every: int,
    from_init: bool,
    state_dtype: DTypeLike | None,
    count_empty: bool,
) -> optax.GradientTransformationExtraArgs:
    """`share_of_new` gives the share of the new weights, from the number of those that came before."""
    check_count("start", start, 0)
    check_count("every", every)
    storage = checked_dtype(state_dtype)

    def init(params: optax.Params) -> AverageState:
        flat = Params(params)
        copies = [jnp.array(param, storage_dtype(param, storage)) for param in flat.leaves]
        kind = MicroBatchAverageState if count_empty else AverageState
        return kind(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), flat.treedef.unflatten(copies))

    @standard_promotion
    def update(
        updates: optax.Updates,
        state: AverageState,
        params: optax.Params | None = None,
        *,
        step_is_skipped: Array | None = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, AverageState]:
        """A `grad_scaler` around this passes `step_is_skipped` if it is going to throw the updates away."""
        if params is None:
            raise ValueError("averaging needs params: call update(updates, state, params)")
        flat = Params(without_untrained(params, updates, len(jax.tree.leaves(state.params))))
        count = optax.safe_increment(state.count)
        is_due = (count > start) & ((count - start) % every == 0)
        is_copy = False if from_init else state.n_averaged == 0
        share = share_of_new(state.n_averaged)
        averages = []
        olds = flat.line_up("state.params", state.params)
        for param, change, old in zip(flat.leaves, flat.gradients(updates), olds, strict=True):
            weight = param
            if change is not None:
                weight = after_update(param, change)
            if step_is_skipped is not None:
                weight = jnp.where(step_is_skipped, param, weight)
            averages.append(jnp.where(is_due, _moved_towards(old, weight, share, is_copy), old))
        return updates, type(state)(count, state.n_averaged + is_due, flat.treedef.unflatten(averages))

    return optax.GradientTransformationExtraArgs(init, update)


def ema(
    decay: ArrayLike | Callable[[Array], ArrayLike] = 0.999,
    *,
    start: int = 0,
    every: int = 1,
    from_init: bool = False,
    state_dtype: DTypeLike | None = None,
    count_empty: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`AveragedModel` with `get_ema_multi_avg_fn(decay)`. It leaves the updates as they are.

    ```
    a = decay * a + (1 - decay) * p               # a = p the first time; p is taken after its update
    ```

    Chain it after the optimizer, and put that chain inside `optax.MultiSteps` if you accumulate. As in torch,
    every step counts, also one at a rate of 0 and one that a loss scaler skips.

    Args:
        decay: The weight of the old average, or a schedule that gives it from the number of weights taken so
            far.
        start: The number of updates to leave out at first.
        every: After those, take the weights once in so many updates.
        from_init: Start the average at the initial weights, as DiT's and a Polyak target do, and not at the
            first weights that are taken.
        state_dtype: The precision of the average. In bfloat16 a slow average stalls, as it does in torch.
        count_empty: Allow it to be chained after `optax.MultiSteps`. There it also counts the empty updates
            of the micro-batches, so `start` and `every` are numbers of micro-batches.

    Returns:
        A transformation to chain last, whose `update` needs `params`. `averaged_params` reads the average
            from its state.

    Examples:
        >>> tx, p = optax.chain(optim.sgd(1.0), optim.ema(0.75)), jnp.zeros(())
        >>> _, state, _ = jaxgrad.unroll(tx, lambda p, _: -p, p, tx.init(p), None, steps=2)  # to 1, then to 2
        >>> float(optim.averaged_params(state))
        1.25
    """
    if callable(decay):
        return _averaging(lambda n: 1 - decay(n), start, every, from_init, state_dtype, count_empty)
    FRACTION.check("decay", decay)
    check_scalar("decay", decay)
    return _averaging(lambda n: 1 - decay, start, every, from_init, state_dtype, count_empty)


def swa(
    *,
    start: int = 0,
    every: int = 1,
    from_init: bool = False,
    state_dtype: DTypeLike | None = None,
    count_empty: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`AveragedModel` by default: the plain mean (Izmailov et al. 2018). It is used as `ema` is.

    Args:
        start: The number of updates to leave out at first.
        every: After those, take the weights once in so many updates.
        from_init: Count the initial weights as the first term of the mean.
        state_dtype: The precision of the state. The default is each parameter's own.
        count_empty: As in `ema`.

    Returns:
        A transformation to chain last, whose `update` needs `params`. `averaged_params` reads the average
            from its state.
    """

    def share_of_new(taken: Array) -> Array:
        return 1 / (taken.astype(float) + (2 if from_init else 1))

    return _averaging(share_of_new, start, every, from_init, state_dtype, count_empty)


def _may_count_micro_batches(average: AverageState, accumulation: optax.MultiStepsState) -> bool:
    if isinstance(average.count, jax.core.Tracer) or isinstance(accumulation.gradient_step, jax.core.Tracer):
        return True
    return bool(jnp.any(average.count > accumulation.gradient_step))


def averaged_params(state: optax.OptState) -> optax.Params:
    """Return the average that `ema` or `swa` keeps in `state`, which may be a chain's or an `nnx.Optimizer`.

    Until the first weights are taken, it is the initial parameters.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.

    Returns:
        A tree like the parameters.

    Raises:
        ValueError: If `state` does not hold exactly one average, or if that is chained after
            `optax.MultiSteps` without `count_empty=True`.
    """
    state = bare(state)
    found = outermost(state, AverageState)
    if len(found) != 1:
        raise ValueError(f"state must hold one average from optim.ema or optim.swa, but holds {len(found)}")
    (average,) = found
    side_by_side = outermost(state, AverageState | optax.MultiStepsState)
    is_outside = any(isinstance(node, AverageState) for node in side_by_side)
    if is_outside and not isinstance(average, MicroBatchAverageState):
        for node in side_by_side:
            if isinstance(node, optax.MultiStepsState) and _may_count_micro_batches(average, node):
                raise ValueError(
                    "the average is chained after optax.MultiSteps, where it takes each micro-batch for a "
                    "step. Put it inside: optax.MultiSteps(optax.chain(optimizer, optim.ema(...)), k). To "
                    "keep it outside, give it count_empty=True, and multiply its start= and every= by k"
                )
    return average.params
