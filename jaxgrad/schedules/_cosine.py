"""Cosine annealing (Loshchilov and Hutter 2017)."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import POSITIVE, check_count, is_number
from jaxgrad.schedules._core import Schedule, checked_rate, half_cosine, periodic


def cosine_annealing_lr(lr: Any, T_max: int, eta_min: Any = 0.0) -> Schedule:
    """`CosineAnnealingLR`: from `lr` down to `eta_min` in `T_max` steps. As in torch, it then rises again.

    Args:
        lr: The base rate.
        T_max: The number of steps down to the least rate.
        eta_min: The least rate.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Examples:
        >>> [round(float(schedules.cosine_annealing_lr(1.0, 2)(t)), 6) for t in range(5)]
        [1.0, 0.5, 0.0, 0.5, 1.0]
    """
    checked_rate("lr", lr)
    checked_rate("eta_min", eta_min)
    POSITIVE.check("T_max", T_max)

    factor = periodic(lambda t, period: half_cosine((t % period).astype(float), T_max), 2 * T_max)

    def advance(t: Array, rate: Any) -> Array:
        turning = (t - 1 - T_max) % (2 * T_max) == 0
        scaled = factor(t) / jnp.where(turning, 1, factor(t - 1)) * (rate - eta_min) + eta_min
        rise = (lr - eta_min) * math.sin(math.pi / T_max / 2) ** 2
        return jnp.where(t == 0, rate, jnp.where(turning, rate + rise, scaled))

    multiplies = is_number(eta_min) and eta_min == 0
    return Schedule(
        lr, lambda t: eta_min + (lr - eta_min) * factor(t), advance, factor if multiplies else None, T_max
    )


def cosine_annealing_warm_restarts(lr: Any, T_0: int, T_mult: int = 1, eta_min: Any = 0.0) -> Schedule:
    """`CosineAnnealingWarmRestarts`: anneal for `T_0` steps, then start again, each time `T_mult` as long.

    Like torch's `step(epoch + fraction)`, the schedule also takes fractional steps.

    Args:
        lr: The base rate.
        T_0: The length of the first cycle.
        T_mult: How many times longer each cycle is than the one before.
        eta_min: The least rate.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.
    """
    checked_rate("lr", lr)
    checked_rate("eta_min", eta_min)
    check_count("T_0", T_0)
    check_count("T_mult", T_mult)
    starts = [0]
    while T_mult > 1 and (start := starts[-1] * T_mult + T_0) < 2**31:
        starts.append(start)

    def rate(t: Array) -> Array:
        length: Any
        if T_mult == 1:
            done, length = t % T_0, T_0
        else:
            start = jnp.max(
                jnp.where(np.array(starts, np.int32) <= t[..., None], np.array(starts, np.int32), 0), -1
            )
            done, length = t - start, start.astype(float) * (T_mult - 1) + T_0
        return eta_min + (lr - eta_min) * half_cosine(done.astype(float), length)

    return Schedule(lr, rate)
