"""The rate of stochastic weight averaging (Izmailov et al. 2018)."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxgrad._checks import check_choice, check_count
from jaxgrad.schedules._core import Schedule, checked_rate, half_cosine


def swa_lr(
    lr: Any, swa_lr: Any, anneal_epochs: int = 10, anneal_strategy: Literal["cos", "linear"] = "cos"
) -> Schedule:
    """`torch.optim.swa_utils.SWALR`: from `lr` to `swa_lr` in `anneal_epochs` steps, where it stays.

    As a later part of `sequential_lr`, it starts from the rate that the part before it has reached.

    Args:
        lr: The base rate.
        swa_lr: The rate to end at.
        anneal_epochs: The number of steps to get there.
        anneal_strategy: The shape of the change: "cos" or "linear".

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Examples:
        >>> [float(schedules.swa_lr(1.0, 0.5, 2, "linear")(t)) for t in range(4)]
        [1.0, 0.75, 0.5, 0.5]
    """
    checked_rate("lr", lr)
    checked_rate("swa_lr", swa_lr)
    check_count("anneal_epochs", anneal_epochs, 0)
    check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    length = max(anneal_epochs, 1)

    def left(t: Array) -> Array:
        """The share of the way that is still to go."""
        done = jnp.clip(t, 0, length).astype(float)
        return half_cosine(done, length) if anneal_strategy == "cos" else (length - done) / length

    def position(t: Array) -> Array:
        return t if anneal_epochs else jnp.maximum(t, 1)

    def advance(t: Array, rate: Any) -> Array:
        before = left(position(t) - 1)
        return swa_lr + (rate - swa_lr) * left(position(t)) / jnp.where(before == 0, 1, before)

    def starting_at(first: Any) -> Schedule:
        return Schedule(lr, lambda t: swa_lr + (first - swa_lr) * left(position(t)), advance)

    return dataclasses.replace(starting_at(lr), _take_over=starting_at)
