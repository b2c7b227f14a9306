"""Working out how a torch loop steps its scheduler. What the counts do not show is asked for.

The schedules in JAX need the number of updates so far. The optimizer's own count will not do, since a loss
scaler may have skipped steps that the scheduler has not. So that number comes from the scheduler's position:

    updates = position // scheduler_steps * steps_per_epoch + steps_into_epoch

The optimizer's count then checks it. If Adam has taken 1,000 steps and its scheduler 10, the scheduler cannot
be stepped with every update, and `resume` asks for `steps_per_epoch=`.
"""

from __future__ import annotations

from jaxgrad._bridge.loops import Loop, Scheduler, is_given_its_epochs, is_plateau, position
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.options import ResumeOptions
from jaxgrad.port._optimizer.saved_loop import SavedLoop

_SAY_HOW_OFTEN = (
    "pass steps_per_epoch=, the number of updates for each scheduler.step() (1 if it is stepped with every "
    "update), or scheduler_steps= if it takes several steps for each update"
)


def steps_so_far(groups: Groups, options: ResumeOptions) -> int | None:
    """Return the optimizer's number of steps, or None if it keeps no count and may have taken some."""
    if options.get("steps_taken") is not None:
        return options["steps_taken"]
    if groups.counts_steps:
        return max(groups.steps(0).values(), default=0)
    saved = SavedLoop.of(groups.optimizer).counts.steps
    if saved is not None:
        return saved
    is_fresh = all(rule.slots for rule in groups.rules) and not any(groups.steps(1).values())
    return 0 if is_fresh else None


def _check_is_stepped_with_every_update(groups: Groups, stepped: int, taken: int | None) -> None:
    if taken is None:
        # Without momentum there is no state, and then a scheduler at 0 is the sign of a new run.
        if stepped or any(rule.slots for rule in groups.rules):
            raise ValueError(
                f"{type(groups.optimizer).__name__} counts no steps, so nothing shows how often its "
                f"scheduler is stepped: {_SAY_HOW_OFTEN}"
            )
    # A scheduler may be somewhat ahead, since a loss scaler skips the optimizer's steps and not its own.
    elif taken > stepped or 0 < 2 * taken <= stepped:
        raise ValueError(
            f"the optimizer has taken {taken} steps and its scheduler {stepped}: {_SAY_HOW_OFTEN}"
        )


def _steps_into_epoch(loop: Loop, stepped: int, taken: int | None, options: ResumeOptions) -> int:
    length = loop.steps_per_epoch or 1
    told = options.get("steps_into_epoch")
    if told is not None or length == 1:
        return told or 0
    advice = "pass steps_into_epoch=, the number of the loop's steps since the last scheduler.step()"
    if taken is None:
        raise ValueError(
            f"the optimizer counts no steps, so nothing shows where in its epoch the run is: {advice}"
        )
    scaler = options.get("scaler")
    if scaler is not None and scaler.state_dict().get("_growth_tracker", taken) < taken:
        raise ValueError(
            f"the loss scaler may have skipped steps, which the optimizer has not counted: {advice}"
        )
    into_epoch = taken - loop.count_at(stepped) if taken else 0
    if not 0 <= into_epoch < length:
        raise ValueError(
            f"the optimizer has taken {taken} steps, which do not end in epoch {stepped} of its scheduler, "
            f"at {length} steps each. If a loss scaler has skipped some, {advice}"
        )
    return into_epoch


def _count_by_scheduler(groups: Groups, scheduler: Scheduler, loop: Loop, options: ResumeOptions) -> int:
    if is_given_its_epochs(scheduler):
        raise ValueError(
            f"this {type(scheduler).__name__} is given its epochs, which may be fractions of an epoch. Say "
            "how the loop steps it, with total_steps= and step_scheduler=lambda scheduler, step: ..., where "
            "step is the number of optimizer steps so far"
        )
    taken = steps_so_far(groups, options)
    if loop.has_stopped(scheduler):
        # Its count says nothing any more, and every later update has its last rate.
        return max(taken or 0, loop.count_at(position(scheduler) + loop.scheduler_steps - 1))
    stepped, rest = divmod(position(scheduler), loop.scheduler_steps)
    if rest:
        raise ValueError(
            f"the scheduler is at step {position(scheduler)}, which it does not reach in strides of "
            f"{loop.scheduler_steps}: pass scheduler_steps=, the number of processes that the run had"
        )
    is_behind = taken is not None and taken > stepped
    if loop.steps_per_epoch is None and (is_behind or options.get("scheduler_steps") is None):
        _check_is_stepped_with_every_update(groups, stepped, taken)
    return loop.count_at(position(scheduler)) + _steps_into_epoch(loop, position(scheduler), taken, options)


def loop_of(groups: Groups, scheduler: Scheduler, options: ResumeOptions, stops_at_total_steps: bool) -> Loop:
    """Return the loop, with the number of updates so far as the schedules have to see it."""
    loop = Loop(
        steps_per_epoch=options.get("steps_per_epoch"),
        scheduler_steps=options.get("scheduler_steps") or 1,
        step_scheduler=options.get("step_scheduler"),
        stops_at_total_steps=stops_at_total_steps,
    )
    count = steps_so_far(groups, options)
    if scheduler is None and groups.has_scheduler():
        raise ValueError(
            "the optimizer has a scheduler, which would be left behind: pass it as scheduler=. If the rate "
            "is to stay as it is from now on, delete 'initial_lr' from the optimizer's param_groups"
        )
    if loop.step_scheduler is not None:
        if not callable(loop.step_scheduler) or scheduler is None or is_plateau(scheduler):
            raise TypeError("step_scheduler must be a function, and needs a scheduler that takes no metric")
        if count is None:
            raise ValueError(
                f"{type(groups.optimizer).__name__} counts no steps: pass steps_taken= beside step_scheduler="
            )
    elif isinstance(position(scheduler), int) and not is_plateau(scheduler):
        count = _count_by_scheduler(groups, scheduler, loop, options)
    loop.count = count or 0
    return loop
