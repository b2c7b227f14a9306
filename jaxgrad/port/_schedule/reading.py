"""Reading a live scheduler as schedules, which are verified against what it really does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgrad import schedules
from jaxgrad._bridge.loops import (
    Loop,
    Scheduler,
    detached_copy,
    milestones,
    position,
    quiet_schedulers,
)
from jaxgrad._bridge.torch_internals import last_rates
from jaxgrad.port._schedule.closed_forms import Untranslatable, translate
from jaxgrad.schedules import Schedule

# Without total_steps a schedule is verified past its milestones, but within these many steps.
_LEAST_AHEAD = 1000
_MOST_AHEAD = 100_000
_TABULATE = "Pass total_steps= to have torch's own rates tabulated up to that step."
_SAY_HOW = (
    "Say how the loop steps it, with total_steps= and step_scheduler=lambda scheduler, step: "
    "..., where step is the number of optimizer steps so far."
)


def _momentum_of(group: dict[str, Any]) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum", 0))


def _others(group: dict[str, Any]) -> dict[str, Any]:
    """The options that no schedule is made for."""
    options = {key: value for key, value in group.items() if isinstance(value, int | float)}
    return options | {"lr": None, "momentum": None, "betas": tuple(group.get("betas", ()))[1:]}


def _simulated(
    scheduler: Scheduler, loop: Loop, start: int, stop: int, *, may_end: bool = False
) -> np.ndarray:
    """The rate and the momentum of each group at each count from `start` on, by stepping a copy."""
    clone = detached_copy(scheduler)
    groups = clone.optimizer.param_groups
    before = list(map(_others, groups))

    def row() -> list[tuple[float, float]]:
        return [(float(group["lr"]), _momentum_of(group)) for group in groups]

    rows = [row()]
    try:
        with quiet_schedulers():
            for _ in loop.advance(clone, start, stop):
                rows.append(row())
    except (ValueError, IndexError, ArithmeticError):  # OneCycleLR raises after its end, and so may a lambda.
        if not may_end:
            raise
    for old, group in zip(before, groups, strict=True):
        now = _others(group)
        for key, value in old.items():
            if now.get(key) != value:
                raise NotImplementedError(
                    f"the scheduler also changes {key!r}, and only the rate and momentum are carried"
                )
    return np.array(rows)


def _table(rows: np.ndarray, start: int) -> Schedule:
    def column(values: np.ndarray) -> Callable[[Any], Any]:
        return lambda t: (
            jnp.asarray(values).at[jnp.maximum(t - start, 0)].get(mode="fill", fill_value=jnp.nan)
        )

    rates, momenta = rows.T
    momentum = Schedule(None, column(momenta)) if np.ptp(momenta) else None
    return Schedule(rates[0], column(rates), momentum=momentum)


def _in_strides(schedule: Schedule, stride: int) -> Schedule:
    if stride == 1:
        return schedule
    momentum = schedule.momentum and _in_strides(schedule.momentum, stride)
    return Schedule(schedule.base, lambda t: schedule(t * stride), momentum=momentum)


def _first_difference(schedule: Schedule, rows: np.ndarray, start: int) -> int | None:
    steps = jnp.arange(start, start + len(rows), dtype=jnp.int32)
    (rates, momenta) = rows.T
    ours = np.broadcast_to(schedule(steps), rates.shape)
    same = np.isclose(ours, rates, rtol=1e-4, atol=1e-6 * max(rates.max(), schedule.base))
    # A table ends in NaN, which no run survives, so that is no silent difference.
    is_past_the_end = np.logical_and.accumulate(np.isnan(ours[::-1]))[::-1]
    same |= is_past_the_end
    if schedule.momentum is not None:
        same &= np.isclose(schedule.momentum(steps), momenta, rtol=1e-4)
    return None if same.all() else int(same.argmin())


def _check_in_step(scheduler: Scheduler, index: int, expected: float) -> None:
    now = float(scheduler.optimizer.param_groups[index]["lr"])
    base = float(scheduler.optimizer.param_groups[index].get("initial_lr", now))
    if not math.isclose(expected, now, rel_tol=1e-4, abs_tol=1e-7 * base):
        raise ValueError(
            f"group {index} has the rate {now:g}, but its scheduler alone gives {expected:g} at step "
            f"{position(scheduler)}. Was only one of the two restored from a checkpoint, or the "
            "scheduler built with other arguments? If the rate was set by hand, or the scheduler is "
            f"given its epoch: {_SAY_HOW}"
        )


def schedules_for(scheduler: Scheduler, loop: Loop, total_steps: int | None) -> list[Schedule]:
    """One for each group, as a function of the number of updates."""
    indices = range(len(scheduler.optimizer.param_groups))
    start = position(scheduler) if loop.step_scheduler is None else loop.count
    if not isinstance(start, int | np.integer):
        raise ValueError(f"this {type(scheduler).__name__} does not count whole steps of its own. {_SAY_HOW}")
    if total_steps is not None and total_steps < start:
        raise ValueError(f"total_steps is {total_steps}, but the scheduler is at step {start}")
    if loop.step_scheduler is not None:
        if total_steps is None:
            raise ValueError(
                "step_scheduler needs total_steps=, the number of optimizer steps of the whole run"
            )
        rows = _simulated(scheduler, loop, loop.count, total_steps)
        return [_table(rows[:, index], loop.count) for index in indices]

    ahead = min(max([_LEAST_AHEAD, *(2 * step - start for step in milestones(scheduler))]), _MOST_AHEAD)
    stop = start + ahead if total_steps is None else total_steps
    simulate = functools.cache(
        lambda may_end: _simulated(scheduler, Loop(), int(start), int(stop), may_end=may_end)
    )
    found = []
    tables = dict[Any, Any]()
    for index in indices:
        try:
            schedule = translate(scheduler, index, tables)
            _check_in_step(scheduler, index, float(schedule(jnp.int32(start))))
            if (step := _first_difference(schedule, simulate(True)[:, index], int(start))) is not None:
                raise Untranslatable(
                    f"the schedule of group {index} would leave torch's at step {start + step}"
                )
        except Untranslatable as error:
            if total_steps is None:
                raise ValueError(f"{error}. {_TABULATE}") from error
            if rates := last_rates(scheduler):
                _check_in_step(scheduler, index, float(rates[index]))
            schedule = _table(simulate(False)[:, index], int(start))
        found.append(
            schedules.per_epoch(_in_strides(schedule, loop.scheduler_steps), loop.steps_per_epoch or 1)
        )
    return found
