"""Moving a torch scheduler on to where the JAX run has got."""

import math

from jaxgrad._bridge.loops import Loop, Scheduler, detached_copy, position


def _next_rate(scheduler: Scheduler, loop: Loop, count: int, group: int) -> float:
    """A state that has not been updated since `resume` has the rate of its next update instead."""
    trial = detached_copy(scheduler)
    loop.move(trial, count - 1, count)
    return float(trial.optimizer.param_groups[group]["lr"])


def _first_count(scheduler: Scheduler, loop: Loop, count: int, is_known: bool) -> int:
    if loop.step_scheduler is not None:
        return loop.count if is_known else 0
    if position(scheduler) is None:
        raise ValueError(
            f"this {type(scheduler).__name__} counts no steps: pass step_scheduler= as to resume"
        )
    if (ahead := position(scheduler) - count // (loop.steps_per_epoch or 1) * loop.scheduler_steps) > 0:
        raise ValueError(f"the scheduler is {ahead} steps ahead of the state: pass a new one")
    return loop.count_at(position(scheduler))


def catch_up_from(scheduler: Scheduler, loop: Loop, count: int, rates: list[float], is_known: bool) -> int:
    """The count from which the scheduler has to be moved on to `count`, after trying that on a copy.

    Args:
        rates: Of each group's latest update in JAX. They show whether the scheduler is stepped rightly.
        is_known: The scheduler is the one that was resumed, and not a new one built alike.
    """
    start = _first_count(scheduler, loop, count, is_known)
    trial = detached_copy(scheduler)
    if start >= count or count <= loop.first_count:
        loop.move(trial, start, count)  # OneCycleLR raises after its end.
        return start
    loop.move(trial, start, count - 1)
    for g, (group, ours) in enumerate(zip(trial.optimizer.param_groups, rates, strict=True)):
        theirs = float(group["lr"])
        if math.isclose(theirs, ours, rel_tol=1e-3, abs_tol=1e-5 * float(group.get("initial_lr", 0))):
            continue
        if is_known or not math.isclose(ours, _next_rate(trial, loop, count, g), rel_tol=1e-3):
            raise ValueError(
                f"the scheduler would give group {g} the rate {theirs:g} at step {count}, where JAX used "
                f"{ours:g}. Build it as for resume, and pass the same steps_per_epoch=, "
                "scheduler_steps= or step_scheduler="
            )
    loop.move(trial, count - 1, count)
    return start
