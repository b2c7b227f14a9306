"""Reading a live scheduler as schedules, which are verified against what it really does."""

import functools
import math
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
from jaxgrad.port._schedule.closed_forms import Translator, Untranslatable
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


def _others(group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the optimizer's options that no schedule is made for."""
    options = {key: group[key] for key in defaults if isinstance(group.get(key), int | float)}
    return options | {"lr": None, "momentum": None, "betas": tuple(group.get("betas", ()))[1:]}


def _simulated(
    scheduler: Scheduler, loop: Loop, start: int, stop: int, *, may_end: bool = False
) -> np.ndarray:
    """The rate and the momentum of each group at each count from `start` on, by stepping a copy."""
    clone = detached_copy(scheduler)
    groups = clone.optimizer.param_groups
    defaults = clone.optimizer.defaults
    before = [_others(group, defaults) for group in groups]

    def row() -> list[tuple[float, float]]:
        return [(float(group["lr"]), _momentum_of(group)) for group in groups]

    rows = [row()]
    try:
        with quiet_schedulers():
            for _ in loop.advance(clone, start, stop):
                rows.append(row())
    except (ValueError, IndexError, ArithmeticError, TypeError):
        # OneCycleLR raises after its end. So may a lambda, or its rate becomes a complex number.
        if not may_end:
            raise
    for old, group in zip(before, groups, strict=True):
        now = _others(group, defaults)
        for key, value in old.items():
            if now.get(key) != value:
                raise NotImplementedError(
                    f"the scheduler also changes {key!r}, and only the rate and momentum are carried"
                )
    return np.array(rows)


def _lookup(values: np.ndarray, start: int) -> Schedule:
    """Return the schedule that has these values from step `start` on, and stops the run after the last."""
    last = len(values) - 1
    return schedules.lambda_lr(
        1.0, lambda t: values[min(max(t - start, 0), last)], total_steps=max(start + last, 1)
    )


def _table(rows: np.ndarray, start: int) -> Schedule:
    rates, momenta = rows.T
    momentum = _lookup(momenta, start) if np.ptp(momenta) else None
    return Schedule(rates[0], _lookup(rates, start), momentum=momentum)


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


class _Reader:
    """Makes the schedule of each group, as a function of the number of `scheduler.step()`s."""

    def __init__(
        self, scheduler: Scheduler, loop: Loop, start: int, total_steps: int | None, table_end: int | None
    ) -> None:
        self._scheduler = scheduler
        self._start = start
        self._table_end = table_end
        self._translator = Translator(table_end)
        self._plain_loop = Loop(stops_at_total_steps=loop.stops_at_total_steps)
        if total_steps is not None:
            self._verified_until = total_steps
        else:
            past_milestones = [2 * step - start for step in milestones(scheduler)]
            self._verified_until = start + min(max([_LEAST_AHEAD, *past_milestones]), _MOST_AHEAD)

    @functools.cached_property
    def _rows_to_compare(self) -> np.ndarray:
        return _simulated(self._scheduler, self._plain_loop, self._start, self._verified_until, may_end=True)

    @functools.cached_property
    def _rows_to_tabulate(self) -> np.ndarray:
        assert self._table_end is not None
        return _simulated(self._scheduler, self._plain_loop, self._start, self._table_end)

    def _translated(self, group: int) -> Schedule:
        schedule = self._translator.translate(self._scheduler, group)
        last_step = self._translator.last_step
        if last_step is not None and last_step < self._start:
            raise Untranslatable(f"the scheduler's function has no formula here after step {last_step}")
        _check_in_step(self._scheduler, group, float(schedule(jnp.int32(self._start))))
        rows = self._rows_to_compare[:, group]
        if last_step is not None:
            rows = rows[: last_step - self._start + 1]
        step = _first_difference(schedule, rows, self._start)
        if step is not None:
            raise Untranslatable(
                f"the schedule of group {group} would leave torch's at step {self._start + step}"
            )
        return schedule

    def schedule(self, group: int) -> Schedule:
        try:
            return self._translated(group)
        except Untranslatable as error:
            if self._table_end is None:
                raise ValueError(f"{error}. {_TABULATE}") from error
        if rates := last_rates(self._scheduler):
            _check_in_step(self._scheduler, group, float(rates[group]))
        return _table(self._rows_to_tabulate[:, group], self._start)


def schedules_for(
    scheduler: Scheduler, loop: Loop, total_steps: int | None, planned_steps: int | None
) -> list[Schedule]:
    """Return a schedule for each group, as a function of the number of updates.

    `total_steps` is the user's. Without it, a table ends at the `planned_steps` of the checkpoint.
    """
    groups = range(len(scheduler.optimizer.param_groups))
    start = position(scheduler) if loop.step_scheduler is None else loop.count
    if not isinstance(start, int | np.integer):
        raise ValueError(f"this {type(scheduler).__name__} does not count whole steps of its own. {_SAY_HOW}")
    if total_steps is not None and total_steps < start:
        raise ValueError(f"total_steps is {total_steps}, but the scheduler is at step {start}")
    table_end = total_steps
    if total_steps is None and planned_steps is not None and planned_steps > start:
        table_end = planned_steps

    if loop.step_scheduler is not None:
        if table_end is None:
            raise ValueError(
                "step_scheduler needs total_steps=, the number of optimizer steps of the whole run"
            )
        rows = _simulated(scheduler, loop, loop.count, table_end)
        return [_table(rows[:, group], loop.count) for group in groups]

    reader = _Reader(scheduler, loop, int(start), total_steps, table_end)
    found = []
    for group in groups:
        of_updates = _in_strides(reader.schedule(group), loop.scheduler_steps)
        found.append(schedules.per_epoch(of_updates, loop.steps_per_epoch or 1))
    return found
