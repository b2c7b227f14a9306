"""Schedulers that multiply the rate by a known factor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import FRACTION, NON_NEGATIVE, Interval, check_count, is_number
from jaxgrad.schedules._core import Schedule, multiplier


def powers(gamma: Any, exponent: Array) -> Array:
    """`gamma**exponent`. Rounding a Python `gamma` to float32 first would cost a digit per factor of ten."""
    if is_number(gamma) and 0.5 < gamma < 2:
        return jnp.exp(math.log(gamma) * exponent.astype(float))
    return gamma ** exponent.astype(float)


def step_lr(lr: ArrayLike, step_size: int, gamma: ArrayLike = 0.1) -> Schedule:
    """`StepLR`: multiply by `gamma` every `step_size` steps.

    Args:
        lr: The base rate.
        step_size: The number of steps between two changes.
        gamma: The factor on the rate.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Examples:
        >>> [float(schedules.step_lr(1.0, 2, gamma=0.5)(t)) for t in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    check_count("step_size", step_size)
    NON_NEGATIVE.check("gamma", gamma)
    return multiplier(
        lr, lambda t: powers(gamma, t // step_size), lambda t: jnp.where(t % step_size == 0, gamma, 1)
    )


def multi_step_lr(lr: ArrayLike, milestones: Iterable[int], gamma: ArrayLike = 0.1) -> Schedule:
    """`MultiStepLR`: multiply by `gamma` at each of `milestones`, twice at one that is listed twice.

    Args:
        lr: The base rate.
        milestones: The steps at which the rate changes.
        gamma: The factor on the rate.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    listed = list(milestones)
    for i, milestone in enumerate(listed):
        check_count(f"milestones[{i}]", milestone, 0)
    NON_NEGATIVE.check("gamma", gamma)
    steps = np.array(listed, np.int32)
    return multiplier(
        lr,
        lambda t: powers(gamma, jnp.sum(steps <= t[..., None], -1)),
        lambda t: powers(gamma, jnp.sum(steps == t[..., None], -1)),
    )


def exponential_lr(lr: ArrayLike, gamma: ArrayLike) -> Schedule:
    """`ExponentialLR`: multiply by `gamma` at every step.

    Args:
        lr: The base rate.
        gamma: The factor on the rate.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    NON_NEGATIVE.check("gamma", gamma)
    return multiplier(lr, lambda t: powers(gamma, t), lambda t: gamma)


def constant_lr(lr: ArrayLike, factor: Any = 1 / 3, total_iters: int = 5) -> Schedule:
    """`ConstantLR`: `lr * factor` for `total_iters` steps, then `lr`. As in torch, 0 steps mean for ever.

    Args:
        lr: The base rate.
        factor: The factor on the rate at first.
        total_iters: The number of steps that the factor holds for.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    FRACTION.check("factor", factor)
    check_count("total_iters", total_iters, 0)
    return multiplier(
        lr,
        lambda t: jnp.where((t < total_iters) | (total_iters == 0), factor, 1.0),
        lambda t: jnp.where(t == total_iters, 1 / jnp.asarray(factor), 1),
        _take_over=None if total_iters else lambda last: exponential_lr(lr, 1.0),
    )


def linear_lr(
    lr: ArrayLike, start_factor: Any = 1 / 3, end_factor: Any = 1.0, total_iters: int = 5
) -> Schedule:
    """`LinearLR`: from `lr * start_factor` to `lr * end_factor` in `total_iters` steps.

    Args:
        lr: The base rate.
        start_factor: The factor on the rate at step 0.
        end_factor: The factor that it ends at.
        total_iters: The number of steps that the change takes.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    Interval(0, 1, "(]").check("start_factor", start_factor)
    FRACTION.check("end_factor", end_factor)
    check_count("total_iters", total_iters, 0)
    length = max(total_iters, 1)

    def factor(t: Array) -> Array:
        done = jnp.minimum(t, total_iters).astype(float)
        return (start_factor * (length - done) + end_factor * done) / length

    return multiplier(lr, factor, lambda t: jnp.where(t > total_iters, 1, factor(t) / factor(t - 1)))


def polynomial_lr(lr: ArrayLike, total_iters: int = 5, power: Any = 1.0) -> Schedule:
    """`PolynomialLR`: `lr * (1 - t / total_iters)**power`, and 0 from `total_iters` on.

    Args:
        lr: The base rate.
        total_iters: The number of steps that the change takes.
        power: The power of the decay.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    check_count("total_iters", total_iters)
    NON_NEGATIVE.check("power", power)

    def factor(t: Array) -> Array:
        return (jnp.maximum(total_iters - t, 0).astype(float) / total_iters) ** power

    return multiplier(lr, factor, lambda t: jnp.where(t > total_iters, 1, factor(t) / factor(t - 1)))
