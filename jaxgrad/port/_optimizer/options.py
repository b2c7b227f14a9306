"""What the user tells `resume` about the torch loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxgrad._bridge.loops import Scheduler
from jaxgrad._bridge.names import is_under
from jaxgrad._checks import check_count
from jaxgrad.port._optimizer.groups import Groups

if TYPE_CHECKING:
    import torch


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `resume` and `from_torch`, for type annotations. `resume` describes each."""

    max_norm: float | None
    norm_type: float
    clip_value: float | None
    steps_per_epoch: int | None
    steps_into_epoch: int | None
    scheduler_steps: int | None
    step_scheduler: Callable[[Scheduler, int], object] | None
    steps_taken: int | None
    total_steps: int | None
    zero_is_missing: bool | Iterable[str] | None
    compact: bool
    scaler: torch.amp.GradScaler | None
    advance_schedule: bool | None
    shared_scaler: bool
    average: object
    average_every: int | None
    steps_since_average: int | None
    average_decay: float | Callable[[jax.Array], ArrayLike] | None
    average_buffers: bool | None
    ignore_hooks: bool
    axis_name: Hashable
    foreach: bool | None
    state_dtype: DTypeLike | None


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
        length = options.get(whole) or 1
        if done >= length:
            raise ValueError(f"{part} must be below {whole}={length}, got {done}")


def _have_missed_a_step(groups: Groups) -> set[str]:
    """Return the parameters whose step count is behind, or that alone have no gradient now."""
    steps = groups.steps(1)
    most = max(steps.values(), default=0)
    has_gradients = any(tensor.grad is not None for _, tensor in groups.all_members())
    found = set()
    for link, tensor in groups.all_members():
        if steps[link.name] < most or (has_gradients and tensor.grad is None):
            found.add(link.name)
    return found


def _under(groups: Groups, prefix: str) -> set[str]:
    found = set()
    for link in groups.links:
        if any(is_under(name, prefix) for name in link.names):
            found.add(link.name)
    if not found:
        raise ValueError(f"zero_is_missing has {prefix!r}, which names no layer or parameter in torch")
    return found


def sometimes_unused(groups: Groups, zero_is_missing: bool | Iterable[str] | None) -> set[str]:
    """Return the names of the parameters that are skipped when their gradient is all zero."""
    if zero_is_missing is None:
        return _have_missed_a_step(groups)
    if zero_is_missing is True:
        return set(groups.names())
    if zero_is_missing is False:
        return set()
    if isinstance(zero_is_missing, str):
        return _under(groups, zero_is_missing)
    found = set()
    for prefix in zero_is_missing:
        found |= _under(groups, prefix)
    return found
