"""Schedules made of other schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxgrad._checks import check_count, concrete
from jaxgrad.schedules._core import Schedule, recurrence, with_momentum


def _wrapped(name: str, schedule: Any) -> Schedule:
    if not callable(schedule):
        raise TypeError(f"{name} must be a schedule, got {type(schedule).__name__}")
    return schedule if isinstance(schedule, Schedule) else Schedule(None, schedule)


def _parts(schedulers: Sequence[optax.Schedule]) -> list[Schedule]:
    if not isinstance(schedulers, Sequence) or not schedulers:
        raise ValueError(f"schedulers must be a list of at least one schedule, got {schedulers!r}")
    return [_wrapped(f"schedulers[{i}]", part) for i, part in enumerate(schedulers)]


def sequential_lr(schedulers: Sequence[optax.Schedule], milestones: Sequence[int]) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule takes over, from its own step 0.

    `momentum` is set if any of them cycles it. It follows those that do, and keeps its value during others.

    Args:
        schedulers: The schedules, in order.
        milestones: The step at which each schedule but the first takes over.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Raises:
        ValueError: If there is not one milestone fewer than there are schedules, or if they fall.

    Examples:
        >>> warm_up, decay = schedules.linear_lr(1.0, 0.5, total_iters=2), schedules.exponential_lr(1.0, 0.5)
        >>> [float(schedules.sequential_lr([warm_up, decay], [2])(t)) for t in range(4)]
        [0.5, 0.75, 1.0, 0.5]
    """
    parts = _parts(schedulers)
    if len(milestones) != len(parts) - 1:
        raise ValueError(f"{len(parts)} schedulers need {len(parts) - 1} milestones, got {len(milestones)}")
    starts = [0, *milestones]
    for i in range(1, len(parts)):
        check_count(f"milestones[{i - 1}]", starts[i], starts[i - 1])
        if (take_over := parts[i]._take_over) and starts[i]:
            parts[i] = take_over(parts[i - 1](starts[i] - starts[i - 1] - 1))

    def own_step(i: int, t: Array) -> Array:
        """Every part is evaluated at every step, and need not have a rate outside its own span."""
        if i + 1 < len(parts):
            t = jnp.minimum(t, starts[i + 1] - 1)
        return jnp.maximum(t - starts[i], 0)

    def pick(t: Array, value: Callable[[int, Array], Any]) -> Any:
        result = value(0, own_step(0, t))
        for i in range(1, len(parts)):
            result = jnp.where(t >= starts[i], value(i, own_step(i, t)), result)
        return result

    def advance(t: Array, rate: Any) -> Any:
        return pick(t, lambda i, own: jnp.where(own == 0, parts[i](own), parts[i].advance(own, rate)))

    cycled = [(i, part.momentum) for i, part in enumerate(parts) if part.momentum is not None]

    def momentum(t: Array) -> Any:
        result = cycled[-1][1](0)  # What constructing the last of them leaves in torch's optimizer.
        for i, part in cycled:
            end = t if i == len(parts) - 1 else jnp.minimum(t, starts[i + 1] - 1)
            result = jnp.where(end >= starts[i], part(jnp.maximum(end - starts[i], 0)), result)
        return result

    rate = Schedule(parts[0].base, lambda t: pick(t, lambda i, own: parts[i](own)), advance)
    return with_momentum(rate, Schedule(None, momentum) if cycled else None)


def _check_one_base(parts: list[Schedule]) -> None:
    known = set()
    for part in parts:
        if part.base is not None and concrete(part.base) is not None:
            known.add(float(part.base))
    if len(known) > 1:
        raise ValueError(f"schedulers must all have the same base rate, got {[part.base for part in parts]}")


def _rate_of_chain(parts: list[Schedule], advance: Callable[[Array, Any], Array]) -> Callable[[Array], Array]:
    """Return the rate as a product of factors for as long as that holds, and from there on by recursion."""
    base = parts[0].base
    factors = [part._factor for part in parts if part._factor is not None]
    if len(factors) < len(parts):
        return recurrence(lambda t: advance(jnp.zeros((), t.dtype), base), 0, advance)

    def product(t: Array) -> Array:
        return jnp.asarray(math.prod(factor(t) for factor in factors) * base, float)

    until = min(part._factor_until for part in parts)
    if until == math.inf:
        return product
    return recurrence(product, int(min(until, 2**31 - 2)), advance)


def chained_scheduler(schedulers: Sequence[Schedule]) -> Schedule:
    """`ChainedScheduler`: at every step each scheduler in turn acts on the rate. They share one base rate.

    Most chains have a closed form. One with `sequential_lr`, or with `cosine_annealing_lr` that has an
    `eta_min` or is past `T_max`, follows torch's recursion, which takes a loop of `t` iterations at step `t`.

    Args:
        schedulers: The schedules, in order.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Raises:
        TypeError: If a schedule is not from `jaxgrad.schedules`.
        ValueError: If their base rates differ.

    Examples:
        >>> parts = [schedules.constant_lr(1.0, 0.5, total_iters=2), schedules.exponential_lr(1.0, 0.5)]
        >>> [float(schedules.chained_scheduler(parts)(t)) for t in range(3)]
        [0.5, 0.25, 0.25]
    """
    parts = _parts(schedulers)
    for i, part in enumerate(schedulers):
        if not isinstance(part, Schedule):
            raise TypeError(f"schedulers[{i}] must come from jaxgrad.schedules, to say how it acts on a rate")
    base = parts[0].base

    def advance(t: Array, rate: Any) -> Array:
        for part in parts:
            rate = part.advance(t, rate)
        return jnp.asarray(rate, float)

    if any(part._advance is None for part in parts):
        # One of them overwrites the rate, so no step depends on the one before it.
        chained = Schedule(base, jnp.vectorize(lambda t: advance(t, 0.0)))
    else:
        _check_one_base(parts)
        chained = Schedule(base, _rate_of_chain(parts, advance), advance)
    momentum = None
    for part in parts:
        momentum = part.momentum or momentum  # The last one that cycles it has the last word.
    return with_momentum(chained, momentum)


def per_epoch(schedule: optax.Schedule, steps_per_epoch: int) -> Schedule:
    """`schedule`, stepped once per epoch, as when `scheduler.step()` stands outside torch's inner loop.

    Args:
        schedule: A schedule that counts epochs.
        steps_per_epoch: The number of updates in an epoch.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Examples:
        >>> [float(schedules.per_epoch(schedules.exponential_lr(1.0, 0.5), 2)(t)) for t in range(4)]
        [1.0, 1.0, 0.5, 0.5]
    """
    check_count("steps_per_epoch", steps_per_epoch)
    inner = _wrapped("schedule", schedule)
    momentum = None if inner.momentum is None else per_epoch(inner.momentum, steps_per_epoch)
    return with_momentum(Schedule(inner.base, lambda t: inner(t // steps_per_epoch)), momentum)
