"""What the user tells `resume` about the torch loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from jaxgrad._bridge.names import is_under
from jaxgrad._checks import check_count
from jaxgrad.port._optimizer.groups import Groups


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `resume` and `from_torch`.

    Attributes:
        max_norm: Clip as `clip_grad_norm_` before each step. Frozen and missing gradients do not count.
            The default is the checkpoint's, if it has one as the Trainer's does. None means no clipping.
        norm_type: The order of that norm.
        clip_value: Clip as `clip_grad_value_` before each step, after the norm.
        steps_per_epoch: The number of optimizer steps per `scheduler.step()`, if that is not 1.
        steps_into_epoch: The number of the loop's steps since the last `scheduler.step()`. It follows from
            the optimizer's step count, unless a loss scaler may have skipped steps.
        scheduler_steps: The number of `scheduler.step()`s after each optimizer step, if that is more than 1.
            accelerate takes one for each process. It follows from its wrapper or its checkpoint.
        step_scheduler: What the loop does to its scheduler after each update, if that is not a plain
            `step()`: `lambda scheduler, step: scheduler.step_update(step)` for timm's, where `step` is the
            number of updates so far. The rates are then tabulated, and `total_steps` counts updates.
        steps_taken: The number of updates so far, for SGD and Muon, which count none.
        total_steps: For a scheduler that has no closed form here, such as a `LambdaLR` with Python branches
            or your own subclass: its rates are tabulated for so many `scheduler.step()`s, and each later one
            takes a call into Python. The default is the `max_steps` in a checkpoint of the Trainer.
        zero_is_missing: JAX gives an unused parameter a zero gradient where torch gives None. These
            parameters, by torch name, or all if True, are skipped when their gradient is all zero. The
            default is those that have missed a step in torch. An `active=` passed to `update` overrides it.
        compact: Keep the state in a layout whose cost stays linear with hundreds of groups.
            `optim.named_state` cannot read it, and a state that was stored in the default layout does not
            load into it.
        scaler: The loop's `torch.amp.GradScaler`. The result is then an `optim.grad_scaler`.
        advance_schedule: As in `optim.grad_scaler`: whether the scheduler is stepped after a skipped step.
            That follows from accelerate's wrapper, or from a checkpoint of accelerate or transformers'
            Trainer. Otherwise the default is True, as in a plain loop.
        shared_scaler: The scaler serves several optimizers, and the JAX loop calls `optim.share_loss_scale`.
        average: The loop's average of the weights: an `AveragedModel`, timm's `ModelEma` in any version,
            diffusers' `EMAModel`, or a plain copy of the model. Give it to the optimizer that steps last.
            `optim.averaged_params` then reads it.
        average_every: The average is updated after the steps whose numbers are multiples of this.
        steps_since_average: The number of steps since its last update, if it is updated after other steps.
        average_decay: Its decay as in `optim.ema`, if the object does not show it, like a plain copy.
        average_buffers: Whether the loop averages the buffers of a plain copy too.
        ignore_hooks: The hooks on torch's parameters, modules and optimizer are written into the JAX step.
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
    advance_schedule: bool | None
    shared_scaler: bool
    average: Any
    average_every: int | None
    steps_since_average: int | None
    average_decay: Any
    average_buffers: bool | None
    ignore_hooks: bool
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
    "steps_since_average": 0,
}


def check_options(options: ResumeOptions) -> None:
    known = ResumeOptions.__annotations__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"unknown argument {min(unknown)!r}: the options are {', '.join(known)}")
    for name, least in _LEAST.items():
        if options.get(name) is not None:
            check_count(name, options.get(name), least)
    for part, whole in (("steps_into_epoch", "steps_per_epoch"), ("steps_since_average", "average_every")):
        done: Any = options.get(part) or 0
        if done >= (length := options.get(whole) or 1):
            raise ValueError(f"{part} must be below {whole}={length}, got {done}")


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
