"""Lowering the rate when a metric stops improving."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import BELOW_ONE, NON_NEGATIVE, POSITIVE, check_choice, check_count, check_scalar
from jaxgrad._notes import NOT_LINEAR_IN_LR
from jaxgrad._numerics import rescale, standard_promotion


class PlateauState(NamedTuple):
    """The state of `reduce_lr_on_plateau`, under torch's names. `lr` is the rate of the next update."""

    lr: Array
    best: Array
    num_bad_epochs: Array
    cooldown_counter: Array
    last_epoch: Array
    inner_state: optax.OptState


def _check_rescalable(updates: optax.Updates) -> None:
    for update in jax.tree.leaves(updates):
        if name := NOT_LINEAR_IN_LR.read(update):
            raise ValueError(
                f"reduce_lr_on_plateau is chained after {name}, whose step is not proportional to its "
                "learning rate, so scaling the updates would not lower that rate. Write "
                f"reduce_lr_on_plateau(lr, optimizer=optim.{name}) in place of both."
            )


def reduce_lr_on_plateau(
    lr: Any,
    mode: Literal["min", "max"] = "min",
    factor: Any = 0.1,
    patience: int = 10,
    threshold: Any = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: int = 0,
    min_lr: Any = 0,
    eps: Any = 1e-8,
    *,
    optimizer: Callable[[Array], optax.GradientTransformation] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`ReduceLROnPlateau`, as a transformation whose `update` takes the metric as `value=` or `metrics=`.

    `update(..., value=metric)` is torch's `optimizer.step()` followed by `scheduler.step(metric)`. Without
    `value`, or where the traced flag `observe=` is false, it is the first alone. `unroll` passes each
    step's loss as `value`.

    Chained after an optimizer with the rate `lr`, it scales that one's updates. Given `optimizer`, a
    function from the rate to a transformation, it is the whole optimizer. `rprop`, `asgd` and `adafactor`
    refuse the first form, since their steps are not proportional to the rate.

    Args:
        lr: The base rate.
        mode: Whether the metric is better at its "min" or its "max".
        factor: The factor on the rate at each reduction.
        patience: The number of metrics without improvement that are let pass.
        threshold: How much better a metric has to be to count.
        threshold_mode: Whether that is a share of the best metric ("rel") or a difference ("abs").
        cooldown: The number of metrics after a reduction that do not count as bad.
        min_lr: The least rate.
        eps: A smaller reduction than this is not made.
        optimizer: A function from the rate to a transformation, such as `optim.adam`.

    Returns:
        An optax transformation whose state is a `PlateauState`.

    Examples:
        >>> tx, p = schedules.reduce_lr_on_plateau(1.0, factor=0.5, patience=0, optimizer=optim.sgd), 1.0
        >>> state = tx.init(p)
        >>> for metric in (3.0, 2.0, 2.0):
        ...     _, state = tx.update(1.0, state, p, value=metric)
        >>> float(state.lr)
        0.5
    """
    POSITIVE.check("lr", lr)
    BELOW_ONE.check("factor", factor)
    for name, number in {"threshold": threshold, "min_lr": min_lr, "eps": eps}.items():
        NON_NEGATIVE.check(name, number)
    check_choice("mode", mode, ("min", "max"))
    check_choice("threshold_mode", threshold_mode, ("rel", "abs"))
    check_count("patience", patience, 0)
    check_count("cooldown", cooldown, 0)
    sign = 1 if mode == "min" else -1

    def inner(rate: Array) -> optax.GradientTransformationExtraArgs:
        if optimizer is not None:
            return optax.with_extra_args_support(optimizer(rate))
        return optax.with_extra_args_support(
            optax.stateless_with_tree_map(lambda u, _: rescale(u, rate / lr))
        )

    def init(params: optax.Params) -> PlateauState:
        counters = (jnp.zeros((), jnp.int32) for _ in range(3))
        rate = jnp.array(lr, float)
        return PlateauState(rate, jnp.array(sign * jnp.inf, float), *counters, inner(rate).init(params))  # type: ignore[call-arg]

    def observed(state: PlateauState, value: Array) -> PlateauState:
        bar = (
            state.best * (1 - sign * threshold) if threshold_mode == "rel" else state.best - sign * threshold
        )
        better = sign * value < sign * bar
        cooling = state.cooldown_counter > 0
        bad = jnp.where(better | cooling, 0, state.num_bad_epochs + 1)
        stuck = bad > patience
        lower = jnp.maximum(state.lr * factor, min_lr)
        return state._replace(
            lr=jnp.where(stuck & (state.lr - lower > eps), lower, state.lr),
            best=jnp.where(better, value, state.best),
            num_bad_epochs=jnp.where(stuck, 0, bad),
            cooldown_counter=jnp.where(stuck, cooldown, state.cooldown_counter - cooling),
            last_epoch=state.last_epoch + 1,
        )

    @standard_promotion
    def update(
        updates: optax.Updates,
        state: PlateauState,
        params: optax.Params | None = None,
        *,
        value: ArrayLike | None = None,
        metrics: ArrayLike | None = None,
        observe: ArrayLike = True,
        **extra: Any,
    ) -> tuple[optax.Updates, PlateauState]:
        if value is not None:
            extra["value"] = value
        value = value if metrics is None else metrics
        if optimizer is None and value is not None:
            _check_rescalable(updates)
        updates, inner_state = inner(state.lr).update(updates, state.inner_state, params, **extra)
        own = state._replace(inner_state=None)
        if value is not None:
            check_scalar("value", value)
            new = observed(own, jnp.asarray(value, own.best.dtype))
            own = jax.tree.map(lambda new, old: jnp.where(observe, new, old).astype(old.dtype), new, own)
        return updates, own._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
