"""What torch's objects do not say about a training loop, and seeing through their wrappers."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.lightning_internals import INNER_OPTIMIZER
from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.torch_internals import handovers, scheduler_parts

if TYPE_CHECKING:
    import torch

# torch's, timm's, or anything else with an `optimizer` whose rates it sets.
Scheduler = Any
Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""
_WRAPPERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": INNER_OPTIMIZER,
}
DISABLED_SCALER = (
    "the scaler is disabled, as torch disables one for CUDA on a machine without it. Pass a "
    "torch.amp.GradScaler('cpu') as scaler="
)
_MILESTONES = ("step_size", "milestones", "T_max", "T_0", "total_iters", "total_steps", "total_size")


def unwrapped(thing: Any) -> Any:
    """The optimizer or scheduler inside accelerate's and Lightning's wrappers."""
    for cls in type(thing).__mro__:
        if cls.__name__ in _WRAPPERS:
            return unwrapped(getattr(thing, _WRAPPERS[cls.__name__]))
    return thing


def torch_pair(optimizer: Any, scheduler: Scheduler) -> tuple[torch.optim.Optimizer, Scheduler]:
    """Both unwrapped, and known to belong together."""
    optimizer = unwrapped(optimizer)
    scheduler = unwrapped(scheduler)
    if not isinstance(optimizer, require().optim.Optimizer):
        raise TypeError(f"torch_optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if scheduler is not None and unwrapped(getattr(scheduler, "optimizer", None)) is not optimizer:
        raise ValueError(
            "scheduler must be one scheduler of this optimizer; join several with ChainedScheduler"
        )
    return optimizer, scheduler


def is_plateau(scheduler: Scheduler) -> bool:
    return isinstance(scheduler, require().optim.lr_scheduler.ReduceLROnPlateau)


def position(scheduler: Scheduler) -> Any:
    """How often the scheduler has been stepped. None if it keeps no count, as timm's do not."""
    parts = scheduler_parts(scheduler)
    if parts and not hasattr(scheduler, "last_epoch"):  # A ChainedScheduler steps all its parts.
        return position(parts[0])
    return getattr(scheduler, "last_epoch", None)


def is_given_its_epochs(scheduler: Scheduler) -> bool:
    """Whether the loop may call `step(epoch + fraction)` on warm restarts, whose `position` is rounded down.

    Once its cycles have grown, torch makes a float of a whole epoch too, so the two cannot be told apart.
    """
    restarts = require().optim.lr_scheduler.CosineAnnealingWarmRestarts
    return isinstance(scheduler, restarts) and isinstance(scheduler.T_cur, float)


def milestones(scheduler: Scheduler) -> Iterator[int]:
    """The steps at which one of torch's schedulers changes its course."""
    for name in _MILESTONES:
        found = getattr(scheduler, name, None)
        if isinstance(found, Iterable):
            yield from map(int, found)
        elif found is not None:
            yield int(found)
    yield from map(int, handovers(scheduler))
    # The parts of a SequentialLR count from their handover, and those of a ChainedScheduler from 0.
    starts = itertools.chain([0], handovers(scheduler), itertools.repeat(0))
    for part, start in zip(scheduler_parts(scheduler), starts, strict=False):
        for step in milestones(part):
            yield start + step


def detached_copy(scheduler: Scheduler) -> Scheduler:
    """A copy that steps copies of the optimizer's groups, without copying any parameters."""
    optimizer = scheduler.optimizer
    groups = [copy.deepcopy({**group, "params": []}) for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=None)
    return copy.deepcopy(scheduler, {id(optimizer): stand_in, id(unwrapped(optimizer)): stand_in})


@dataclasses.dataclass
class Loop:
    """What the user told `resume`, which `hand_back`, `write_checkpoint` and the checks then know.

    Attributes:
        count: The number of updates when the two sides were last in step.
        first_count: The number when the run came over from torch.
        fingerprint: Of the JAX weights at `count`.
        counts_skipped_steps: Whether `count` includes any steps that a loss scaler has skipped.
        first_steps: The largest step count of a parameter when the run came over.
        taken_in_jax: How many steps the parameters have taken since, as of the last `hand_back`.
        steps_in_jax: The same with the skipped steps, or None if nothing has counted those.
        steps_since_average: The number of steps since the average last took the weights, likewise.
        steps_taken: By all parameters together, at `count`.
        stops_at_total_steps: The scheduler is left at its end, as accelerate leaves a `OneCycleLR`.
    """

    steps_per_epoch: int | None = None
    scheduler_steps: int = 1
    step_scheduler: Callable[[Scheduler, int], object] | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    clip_value: float | None = None
    count: int = 0
    first_count: int = 0
    fingerprint: int | None = None
    counts_skipped_steps: bool = True
    first_steps: int = 0
    taken_in_jax: int = 0
    steps_in_jax: int | None = 0
    average_every: int = 1
    steps_since_average: int = 0
    steps_taken: int = 0
    stops_at_total_steps: bool = False

    def count_at(self, position: int) -> int:
        """The number of updates after which the scheduler gets to this position."""
        return position // self.scheduler_steps * (self.steps_per_epoch or 1)

    def advance(self, scheduler: Scheduler, start: int, stop: int) -> Iterator[int]:
        """Step the scheduler as the loop does after updates `start + 1` to `stop`, and yield each number."""
        for count in range(start + 1, stop + 1):
            if self.step_scheduler is not None:
                self.step_scheduler(scheduler, count)
            elif count % (self.steps_per_epoch or 1) == 0:
                for _ in range(self.scheduler_steps):
                    if not self.has_stopped(scheduler):
                        scheduler.step()
            yield count

    def has_stopped(self, scheduler: Scheduler) -> bool:
        """Return whether the loop steps the scheduler no further."""
        return self.stops_at_total_steps and position(scheduler) >= scheduler.total_steps

    def move(self, scheduler: Scheduler, start: int, stop: int) -> None:
        with quiet_schedulers():
            for _ in self.advance(scheduler, start, stop):
                pass


def quiet_schedulers() -> warnings.catch_warnings[None]:
    """Without torch's warning that `optimizer.step()` was not called in between."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


_ATTRIBUTE = "_jaxgrad_loop"


def remember(loop: Loop, *holders: object) -> None:
    """A holder is one side of an optimizer: a transformation's `update`, or the torch object.

    torch leaves the attribute out of its `state_dict`, its pickles and its copies.
    """
    for holder in holders:
        setattr(holder, _ATTRIBUTE, loop)


def recall(holder: object) -> Loop | None:
    # Not `getattr`: a wrapper may pass unknown names on, to an optimizer that steps otherwise.
    return getattr(holder, "__dict__", {}).get(_ATTRIBUTE)


def largest_step(states: Iterable[Any]) -> int:
    """Return the largest count in the parameters' states, which is 0 for an optimizer that keeps none."""
    return max((int(state.get("step", 0)) for state in states), default=0)


def is_accelerates(scheduler: Scheduler) -> bool:
    """Whether this is accelerate's wrapper, and it follows the optimizer."""
    return bool(getattr(scheduler, "step_with_optimizer", False))


def steps_of_wrapper(scheduler: Scheduler) -> int:
    """How often accelerate's wrapper steps its scheduler for each `step()`. Anything else does it once."""
    is_per_process = is_accelerates(scheduler) and not scheduler.split_batches
    return require("accelerate.state").PartialState().num_processes if is_per_process else 1
