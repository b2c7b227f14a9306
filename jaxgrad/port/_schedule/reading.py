"""Reading a live scheduler as schedules, which are verified against what it really does.

There are two ways to a group's schedule. The first is a formula from `jaxgrad.schedules`, such as
`exponential_lr(0.1, 0.9)` for an `ExponentialLR`. It is used only if it gives the same rates as a copy of the
scheduler that is stepped ahead. The second is a table of that copy's rates, which works for any scheduler.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad import schedules
from jaxgrad._bridge.loops import Loop, Scheduler, milestones, position
from jaxgrad._bridge.torch_internals import last_rates
from jaxgrad.port._schedule.closed_forms import Translator, Untranslatable
from jaxgrad.port._schedule.simulation import Simulation
from jaxgrad.schedules import Schedule

# Without total_steps a schedule is verified past its milestones, but within these many steps.
_LEAST_AHEAD = 1000
_MOST_AHEAD = 100_000
_TABULATE = "Pass total_steps= to have torch's own rates tabulated up to that step."
_SAY_HOW = (
    "Say how the loop steps it, with total_steps= and step_scheduler=lambda scheduler, step: "
    "..., where step is the number of optimizer steps so far."
)


def _at_steps(schedule: Schedule, step_at: Callable[[jax.Array], jax.Array]) -> Schedule:
    """Return the schedule that has at each count what `schedule` has at `step_at(count)`."""
    momentum = None if schedule.momentum is None else _at_steps(schedule.momentum, step_at)
    return Schedule(schedule.base, lambda count: schedule(step_at(count)), momentum=momentum)


def _check_follows_torch(schedule: Schedule, simulation: Simulation, stop: int, group: int) -> None:
    torch_rates, torch_momenta = simulation.until(stop, group)
    steps = jnp.arange(simulation.start, simulation.start + len(torch_rates), dtype=jnp.int32)
    jax_rates = np.broadcast_to(schedule(steps), torch_rates.shape)
    same = np.isclose(jax_rates, torch_rates, rtol=1e-4, atol=1e-6 * max(torch_rates.max(), schedule.base))
    if schedule.momentum is not None:
        same &= np.isclose(schedule.momentum(steps), torch_momenta, rtol=1e-4)
    if not same.all():
        raise Untranslatable(
            f"the schedule of group {group} would leave torch's at step {simulation.start + same.argmin()}"
        )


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


def _verified_until(scheduler: Scheduler, start: int, total_steps: int | None) -> int:
    if total_steps is not None:
        return total_steps
    past_milestones = [2 * step - start for step in milestones(scheduler)]
    return start + min(max([_LEAST_AHEAD, *past_milestones]), _MOST_AHEAD)


def _of_scheduler_steps(
    scheduler: Scheduler, simulation: Simulation, verified_until: int, table_end: int | None
) -> list[Schedule]:
    """Return a schedule for each group, as a function of the number of `scheduler.step()`s."""
    translator = Translator()
    found = []
    for group in range(len(scheduler.optimizer.param_groups)):
        try:
            schedule = translator.translate(scheduler, group)
            if simulation.loop.stops_at_total_steps:
                schedule = _at_steps(schedule, lambda step: jnp.minimum(step, scheduler.total_steps))
            _check_in_step(scheduler, group, float(schedule(jnp.int32(simulation.start))))
            _check_follows_torch(schedule, simulation, verified_until, group)
        except Untranslatable as error:
            if table_end is None:
                raise ValueError(f"{error}. {_TABULATE}") from error
            if rates := last_rates(scheduler):
                _check_in_step(scheduler, group, float(rates[group]))
            schedule = simulation.tabulated(table_end, group)
        found.append(schedule)
    return found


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
        simulation = Simulation(scheduler, loop, loop.count)
        return [simulation.tabulated(table_end, group) for group in groups]

    # This loop steps the scheduler once for each count, whatever the real one does for each update.
    single_steps = Loop(stops_at_total_steps=loop.stops_at_total_steps)
    simulation = Simulation(scheduler, single_steps, int(start))
    verified_until = _verified_until(scheduler, int(start), total_steps)
    found = []
    for schedule in _of_scheduler_steps(scheduler, simulation, verified_until, table_end):
        in_strides = _at_steps(schedule, lambda count: count * loop.scheduler_steps)
        found.append(schedules.per_epoch(in_strides, loop.steps_per_epoch or 1))
    return found
