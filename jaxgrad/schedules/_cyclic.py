"""Schedulers that cycle the rate, and the momentum against it (Smith 2017; Smith and Topin 2019)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxgrad._checks import FRACTION, NON_NEGATIVE, POSITIVE, check_choice, check_count
from jaxgrad.schedules._core import Schedule, checked_rate, half_cosine, periodic, with_momentum
from jaxgrad.schedules._decay import powers


def cyclic_lr(
    base_lr: Any,
    max_lr: Any,
    step_size_up: float = 2000,
    step_size_down: float | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: Any = 1.0,
    scale_fn: Callable[[Array], Any] | None = None,
    scale_mode: Literal["cycle", "iterations"] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: Any = 0.8,
    max_momentum: Any = 0.9,
) -> Schedule:
    """`CyclicLR`. As in torch, it also overwrites the momentum of the optimizer that gets it as `lr`.

    `scale_fn` must be traceable.

    Args:
        base_lr: The rate at the bottom of a cycle.
        max_lr: The rate at the top.
        step_size_up: The number of steps in which the rate rises.
        step_size_down: The number in which it falls. None is the same number.
        mode: The height stays ("triangular"), halves with each cycle ("triangular2"), or decays by `gamma`
            with each step ("exp_range").
        gamma: The decay of "exp_range".
        scale_fn: A function that gives the factor on the height, in place of `mode`.
        scale_mode: Whether `scale_fn` gets the number of the "cycle" or of the "iterations".
        cycle_momentum: Also cycle the momentum, which falls while the rate rises. That schedule is
            `schedule.momentum`.
        base_momentum: The momentum at the top of the rate.
        max_momentum: The momentum at its bottom.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate. Its attribute
            `momentum` is the momentum's schedule, or None without `cycle_momentum`.

    Examples:
        >>> schedule = schedules.cyclic_lr(0.1, 0.5, step_size_up=2)
        >>> tx = optim.sgd(schedule)
        >>> round(float(schedule(2)), 6), round(float(schedule.momentum(2)), 6)
        (0.5, 0.8)
    """
    checked_rate("base_lr", base_lr)
    checked_rate("max_lr", max_lr)
    up, down = step_size_up, step_size_up if step_size_down is None else step_size_down
    POSITIVE.check("step_size_up", up)
    NON_NEGATIVE.check("step_size_down", down)
    check_choice("scale_mode", scale_mode, ("cycle", "iterations"))
    if scale_fn is None:
        check_choice("mode", mode, ("triangular", "triangular2", "exp_range"))

    def at(t: Array, period: Any) -> Array:
        cycle, done = jnp.divmod(t, period)
        cycle, rest, done = (x.astype(float) for x in (cycle, period - done, done))
        triangle = jnp.minimum(done / up, rest / down) if down else done / up
        if scale_fn is not None:
            return triangle * scale_fn(cycle + 1 if scale_mode == "cycle" else t.astype(float))
        if mode == "exp_range":
            return triangle * powers(gamma, t)
        return triangle * 0.5**cycle if mode == "triangular2" else triangle

    height = periodic(at, up + down)
    momentum = Schedule(max_momentum, lambda t: max_momentum - (max_momentum - base_momentum) * height(t))
    rate = Schedule(base_lr, lambda t: base_lr + (max_lr - base_lr) * height(t))
    return with_momentum(rate, momentum if cycle_momentum else None)


def _since(t: Array, edge: float) -> Array:
    """`t - edge`, with the whole steps taken off first, while they are still exact."""
    return (t - math.floor(edge)).astype(float) - (edge - math.floor(edge))


def one_cycle_lr(
    max_lr: Any,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    pct_start: float = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: Any = 0.85,
    max_momentum: Any = 0.95,
    div_factor: Any = 25.0,
    final_div_factor: Any = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """`OneCycleLR`. As in torch, it also overwrites the momentum or `betas[0]` of the optimizer that gets it.

    After `total_steps`, where torch raises, it stays at the rate and the momentum that the cycle ends with.

    Args:
        max_lr: The rate at the top.
        total_steps: The length of the run.
        epochs: With `steps_per_epoch`, another way to give that length.
        steps_per_epoch: The number of updates in an epoch.
        pct_start: The share of the run in which the rate rises.
        anneal_strategy: The shape of the change: "cos" or "linear".
        cycle_momentum: Also cycle the momentum, which falls while the rate rises. That schedule is
            `schedule.momentum`.
        base_momentum: The momentum at the top of the rate.
        max_momentum: The momentum at its bottom.
        div_factor: `max_lr` over the first rate.
        final_div_factor: The first rate over the last.
        three_phase: Fall back to the first rate as fast as it rose, and only then to the last.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate. Its attribute
            `momentum` is the momentum's schedule, or None without `cycle_momentum`.

    Examples:
        >>> schedule = schedules.one_cycle_lr(1.0, 10)
        >>> tx = optim.adamw(schedule)
        >>> [round(float(schedule(t)), 6) for t in (0, 1, 2, 9)]
        [0.04, 0.52, 1.0, 4e-06]
    """
    checked_rate("max_lr", max_lr)
    if total_steps is None:
        if epochs is None or steps_per_epoch is None:
            raise ValueError("give total_steps, or both epochs and steps_per_epoch")
        check_count("epochs", epochs)
        check_count("steps_per_epoch", steps_per_epoch)
        total_steps = epochs * steps_per_epoch
    check_count("total_steps", total_steps)
    FRACTION.check("pct_start", pct_start)
    POSITIVE.check("div_factor", div_factor)
    POSITIVE.check("final_div_factor", final_div_factor)
    check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    peak = pct_start * total_steps - 1
    edges = [0.0, peak, *[2 * pct_start * total_steps - 2] * three_phase, total_steps - 1]

    def through(start: Any, middle: Any, end: Any) -> Callable[[Array], Array]:
        levels = [start, middle, *[start] * three_phase, end]

        def value(count: Array) -> Array:
            # torch's step `total_steps` overshoots the end of the last phase, which can make it negative.
            t = jnp.where(count > total_steps, total_steps - 1, count)
            result = None
            for i in reversed(range(len(edges) - 1)):
                done, length = _since(t, edges[i]), edges[i + 1] - edges[i]
                if length == 0:  # torch divides by zero here.
                    left = jnp.zeros_like(done)
                else:
                    left = half_cosine(done, length) if anneal_strategy == "cos" else (length - done) / length
                phase = levels[i + 1] + (levels[i] - levels[i + 1]) * left
                result = phase if result is None else jnp.where(_since(t, edges[i + 1]) <= 0, phase, result)
            return jnp.asarray(result)

        return value

    first = max_lr / div_factor
    momentum = Schedule(max_momentum, through(max_momentum, base_momentum, max_momentum))
    rate = Schedule(first, through(first, max_lr, first / final_div_factor))
    return with_momentum(rate, momentum if cycle_momentum else None)
