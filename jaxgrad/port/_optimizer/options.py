"""What the user tells `resume` about the torch loop, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from jaxgrad._bridge.loops import Loop, Scheduler, is_plateau, position, steps_of_wrapper
from jaxgrad._bridge.names import is_under
from jaxgrad._checks import check_count
from jaxgrad.port._optimizer.groups import Groups


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `resume` and `from_torch`.

    Attributes:
        max_norm: Clip as `clip_grad_norm_` before each step. Frozen and missing gradients do not count.
        norm_type: The order of that norm.
        clip_value: Clip as `clip_grad_value_` before each step, after the norm.
        steps_per_epoch: The number of optimizer steps per `scheduler.step()`, if that is not 1.
        steps_into_epoch: The number of the loop's steps since the last `scheduler.step()`. It follows from
            the optimizer's step counts, unless a loss scaler has skipped steps, or it keeps none, as SGD and
            Muon do.
        scheduler_steps: The number of `scheduler.step()`s after each optimizer step, if that is more than 1.
            accelerate takes one for each process. It follows from its wrapper, or else from the two counts.
        step_scheduler: What the loop does to its scheduler after each update, if that is not a plain
            `step()`: `lambda scheduler, step: scheduler.step_update(step)` for timm's, where `step` is the
            number of updates so far. The rates are then tabulated, and `total_steps` counts updates.
        steps_taken: The number of updates so far, for `step_scheduler` with SGD or Muon.
        total_steps: For a scheduler that has no closed form here, such as a `LambdaLR` with Python branches
            or your own subclass: its rates are tabulated for so many `scheduler.step()`s, and are NaN after.
        zero_is_missing: JAX gives an unused parameter a zero gradient where torch gives None. These
            parameters, by torch name, or all if True, are skipped when their gradient is all zero. The
            default is those that have missed a step in torch. An `active=` passed to `update` overrides it.
        compact: Keep the state in a layout whose cost stays linear with hundreds of groups.
            `optim.named_state` cannot read it, and a state that was stored in the default layout does not
            load into it.
        scaler: The loop's `torch.amp.GradScaler`. The result is then an `optim.grad_scaler`.
        advance_schedule: As in `optim.grad_scaler`: True for a plain loop, and False for transformers'
            Trainer.
        shared_scaler: The scaler serves several optimizers, and the JAX loop calls `optim.share_loss_scale`.
        average: The loop's average of the weights: an `AveragedModel`, timm's `ModelEma` in any version,
            diffusers' `EMAModel`, or a plain copy of the model. Give it to the optimizer that steps last.
            `optim.averaged_params` then reads it.
        average_every: The number of steps for each update of the average, if that is not 1.
        average_decay: Its decay as in `optim.ema`, if the object does not show it, like a plain copy.
        average_buffers: Whether the loop averages the buffers of a plain copy too.
        axis_name: Inside `shard_map` or `pmap`, as in `optim.clip_grad_norm`.
        foreach: As in `jaxgrad.optim`.
        state_dtype: As in `jaxgrad.optim`.
    """

    max_norm: float | None
    norm_type: float
    clip_value: float | None
    steps_per_epoch: int | None
    steps_into_epoch: int | None
    scheduler_steps: int | None
    step_scheduler: Callable[[Any, int], object] | None
    steps_taken: int | None
    total_steps: int | None
    zero_is_missing: bool | Iterable[str] | None
    compact: bool
    scaler: Any
    advance_schedule: bool
    shared_scaler: bool
    average: Any
    average_every: int | None
    average_decay: Any
    average_buffers: bool | None
    axis_name: Any
    foreach: bool | None
    state_dtype: Any


_LEAST = {
    "steps_per_epoch": 1,
    "steps_into_epoch": 0,
    "scheduler_steps": 1,
    "steps_taken": 0,
    "total_steps": 1,
    "average_every": 1,
}


def _check(groups: Groups, scheduler: Scheduler, options: ResumeOptions) -> None:
    known = ResumeOptions.__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"unknown argument {min(unknown)!r}: the options are {', '.join(known)}")
    for name, least in _LEAST.items():
        if options.get(name) is not None:
            check_count(name, options.get(name), least)
    length = options.get("steps_per_epoch") or 1
    into_epoch = options.get("steps_into_epoch")
    if into_epoch is not None and into_epoch >= length:
        raise ValueError(f"steps_into_epoch must be below steps_per_epoch={length}, got {into_epoch}")
    if options.get("step_scheduler") is None:
        return
    if not callable(options["step_scheduler"]) or scheduler is None or is_plateau(scheduler):
        raise TypeError("step_scheduler must be a function, and needs a scheduler that takes no metric")
    if options.get("steps_taken") is None and not groups.counts_steps:
        raise ValueError(
            f"{type(groups.optimizer).__name__} counts no steps: pass steps_taken= beside step_scheduler="
        )


def _scheduler_steps(scheduler: Scheduler, taken: int, options: ResumeOptions) -> int:
    if told := options.get("scheduler_steps"):
        return told
    # The run may have had more processes than this one has. A caveat says what was made of the counts.
    is_multiple = taken > 0 and position(scheduler) > taken and position(scheduler) % taken == 0
    if is_multiple and options.get("steps_per_epoch") is None and options.get("scaler") is None:
        return position(scheduler) // taken
    return 1


def _into_epoch(scheduler: Scheduler, loop: Loop, taken: int, told: int | None) -> int:
    length = loop.steps_per_epoch or 1
    if told is not None:
        return told
    into_epoch = taken - loop.count_at(position(scheduler))
    if length == 1 or not taken:  # Nothing is counted, or there is nothing to count.
        return 0
    if not 0 <= into_epoch < length:
        raise ValueError(
            f"the optimizer has taken {taken} steps, which do not end in epoch {position(scheduler)} of its "
            f"scheduler, at {length} steps each. If a loss scaler has skipped some, pass steps_into_epoch=, "
            "the number of the loop's steps since the last scheduler.step()"
        )
    return into_epoch


def loop_of(groups: Groups, scheduler: Scheduler, options: ResumeOptions) -> Loop:
    """With the number of updates so far, as the schedules have to see it."""
    _check(groups, scheduler, options)
    loop = Loop(
        steps_per_epoch=options.get("steps_per_epoch"),
        step_scheduler=options.get("step_scheduler"),
        max_norm=options.get("max_norm"),
        norm_type=options.get("norm_type", 2.0),
        clip_value=options.get("clip_value"),
    )
    count = options.get("steps_taken")
    if count is None:
        count = max(groups.steps(0).values(), default=0)
    counts_by_itself = isinstance(position(scheduler), int) and not is_plateau(scheduler)
    if counts_by_itself and loop.step_scheduler is None:
        loop.scheduler_steps = _scheduler_steps(scheduler, count, options)
        if position(scheduler) % loop.scheduler_steps:
            raise ValueError(
                f"the scheduler is at step {position(scheduler)}, which it does not reach in strides of "
                f"{loop.scheduler_steps}: pass scheduler_steps=, the number of processes that the run had"
            )
        into_epoch = _into_epoch(scheduler, loop, count, options.get("steps_into_epoch"))
        count = loop.count_at(position(scheduler)) + into_epoch
    loop.count = loop.first_count = count
    return loop


def with_wrappers_steps(scheduler: Scheduler, options: ResumeOptions) -> ResumeOptions:
    """What the scheduler's wrapper knows, before it is taken off."""
    steps = steps_of_wrapper(scheduler)
    if steps == 1 or options.get("scheduler_steps") or options.get("step_scheduler"):
        return options
    return {**options, "scheduler_steps": steps}


def sometimes_unused(groups: Groups, asked: bool | Iterable[str] | None) -> set[str]:
    """The parameters that are skipped when their gradient is all zero. `asked` is `zero_is_missing`."""
    steps = groups.steps(1)
    found = set()
    if asked is None:
        has_gradients = any(tensor.grad is not None for _, tensor in groups.all_members())
        most = max(steps.values(), default=0)
        for link, tensor in groups.all_members():
            if steps[link.name] < most or (has_gradients and tensor.grad is None):
                found.add(link.name)
        return found
    if isinstance(asked, bool):
        return set(steps) if asked else set()
    if isinstance(asked, str):
        asked = [asked]
    for prefix in asked:
        names = {link.name for link in groups.links if any(is_under(name, prefix) for name in link.names)}
        if not names:
            raise ValueError(f"zero_is_missing has {prefix!r}, which names no layer or parameter in torch")
        found |= names
    return found
