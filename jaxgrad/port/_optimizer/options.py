"""What the user tells `resume` about the torch loop, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from jaxgrad._bridge.loops import Loop, Scheduler, is_plateau, position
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
        steps_into_epoch: The number of optimizer steps since the last `scheduler.step()`. It follows from
            the step counts, except for SGD and Muon, which keep none.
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
        foreach: As in `jaxgrad.optim`.
        state_dtype: As in `jaxgrad.optim`.
    """

    max_norm: float | None
    norm_type: float
    clip_value: float | None
    steps_per_epoch: int | None
    steps_into_epoch: int | None
    step_scheduler: Callable[[Any, int], object] | None
    steps_taken: int | None
    total_steps: int | None
    zero_is_missing: bool | Iterable[str] | None
    compact: bool
    foreach: bool | None
    state_dtype: Any


_LEAST = {"steps_per_epoch": 1, "steps_into_epoch": 0, "steps_taken": 0, "total_steps": 1}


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


def _count(groups: Groups, scheduler: Scheduler, options: ResumeOptions) -> int:
    """The number of updates so far, as the schedules have to see it."""
    taken = options.get("steps_taken")
    if taken is None:
        taken = max(groups.steps(0).values(), default=0)
    if options.get("step_scheduler") or is_plateau(scheduler) or not isinstance(position(scheduler), int):
        return taken
    length = options.get("steps_per_epoch") or 1
    into_epoch = options.get("steps_into_epoch")
    if into_epoch is None:
        into_epoch = taken % length
    return position(scheduler) * length + into_epoch


def loop_of(groups: Groups, scheduler: Scheduler, options: ResumeOptions) -> Loop:
    _check(groups, scheduler, options)
    count = _count(groups, scheduler, options)
    return Loop(
        steps_per_epoch=options.get("steps_per_epoch"),
        step_scheduler=options.get("step_scheduler"),
        max_norm=options.get("max_norm"),
        norm_type=options.get("norm_type", 2.0),
        clip_value=options.get("clip_value"),
        count=count,
        first_count=count,
    )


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
