"""Moving a torch scheduler on to where the JAX run has got."""

import math

from jaxgrad._bridge.loops import Loop, Scheduler, detached_copy, position


def _next_rate(scheduler: Scheduler, loop: Loop, count: int, group: int) -> float:
    """Return the rate of the update after `count`. A state that is fresh from `resume` holds that one."""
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
    ahead = position(scheduler) - loop.position_at(count)
    if ahead > 0:
        raise ValueError(f"the scheduler is {ahead} steps ahead of the state: pass a new one")
    return loop.count_at(position(scheduler))


def catch_up_from(scheduler: Scheduler, loop: Loop, count: int, rates: list[float], is_known: bool) -> int:
    """Return the count from which the scheduler has to be moved on to `count`, after trying that on a copy.

    Args:
        rates: The rate of each group's latest update in JAX. They show whether the stepping is right.
        is_known: The scheduler is the one that was resumed, and not a new one built alike.
    """
    start = _first_count(scheduler, loop, count, is_known)
    trial = detached_copy(scheduler)
    if start >= count or count <= loop.history.first_count:
        loop.move(trial, start, count)  # OneCycleLR raises after its end.
        return start
    loop.move(trial, start, count - 1)
    for g, (group, jax_rate) in enumerate(zip(trial.optimizer.param_groups, rates, strict=True)):
        torch_rate = float(group["lr"])
        if math.isclose(torch_rate, jax_rate, rel_tol=1e-3, abs_tol=1e-5 * float(group.get("initial_lr", 0))):
            continue
        if is_known or not math.isclose(jax_rate, _next_rate(trial, loop, count, g), rel_tol=1e-3):
            raise ValueError(
                f"the scheduler would give group {g} the rate {torch_rate:g} at step {count}, where JAX used "
                f"{jax_rate:g}. Build it as for resume, and pass the same steps_per_epoch=, "
                "scheduler_steps= or step_scheduler="
            )
    loop.move(trial, count - 1, count)
    return start
