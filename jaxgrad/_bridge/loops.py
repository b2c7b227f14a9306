"""What torch's objects do not say about a training loop, and seeing through their wrappers.

A torch scheduler counts its own `step()`s, and a JAX schedule counts the optimizer's updates. A `Loop`
converts between the two. For example, with `Loop(steps_per_epoch=100)` a scheduler at position 3 has seen 300
updates, and `move(scheduler, 300, 520)` steps it twice more.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.history import History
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


def torch_pair(optimizer: object, scheduler: Scheduler) -> tuple[torch.optim.Optimizer, Scheduler]:
    """Both unwrapped, and known to belong together."""
    inner = unwrapped(optimizer)
    scheduler = unwrapped(scheduler)
    if not isinstance(inner, require().optim.Optimizer):
        raise TypeError(f"torch_optimizer must be a torch.optim.Optimizer, got {type(inner).__name__}")
    if scheduler is not None and unwrapped(getattr(scheduler, "optimizer", None)) is not inner:
        raise ValueError(
            "scheduler must be one scheduler of this optimizer; join several with ChainedScheduler"
        )
    return inner, scheduler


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
    """How a training loop steps its scheduler, and how far it has got.

    Attributes:
        steps_per_epoch: The number of updates for each `scheduler.step()`. None means 1, but not for certain.
        scheduler_steps: How many `scheduler.step()`s it takes at once.
        step_scheduler: What it does to the scheduler after each update instead, if those two cannot say it.
        stops_at_total_steps: The scheduler is left at its end, as accelerate leaves a `OneCycleLR`.
        count: The number of updates when torch and JAX last had the same state.
        history: What has happened since `resume`.
    """

    steps_per_epoch: int | None = None
    scheduler_steps: int = 1
    step_scheduler: Callable[[Scheduler, int], object] | None = None
    stops_at_total_steps: bool = False
    count: int = 0
    history: History = dataclasses.field(default_factory=History)

    def count_at(self, position: int) -> int:
        """Return the number of updates after which the scheduler gets to this position."""
        return position // self.scheduler_steps * (self.steps_per_epoch or 1)

    def position_at(self, count: int) -> int:
        """Return where the scheduler is after so many updates."""
        return count // (self.steps_per_epoch or 1) * self.scheduler_steps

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
    """Keep the loop with an optimizer, so that the user need not repeat `resume`'s arguments later.

    A holder is the torch optimizer, or the `update` function of its counterpart. The loop cannot be in the
    JAX state, which holds only arrays. torch leaves the attribute out of its `state_dict` and its copies.
    """
    for holder in holders:
        setattr(holder, _ATTRIBUTE, loop)


def recall(holder: object) -> Loop | None:
    # Not `getattr`: a wrapper may pass unknown names on, to an optimizer that steps otherwise.
    return getattr(holder, "__dict__", {}).get(_ATTRIBUTE)


def largest_step(states: Iterable[dict[str, Any]]) -> int:
    """Return the largest count in the parameters' states, which is 0 for an optimizer that keeps none."""
    return max((int(state.get("step", 0)) for state in states), default=0)


def is_accelerates(scheduler: Scheduler) -> bool:
    """Whether this is accelerate's wrapper, and it follows the optimizer."""
    return bool(getattr(scheduler, "step_with_optimizer", False))


def steps_of_wrapper(scheduler: Scheduler) -> int:
    """How often accelerate's wrapper steps its scheduler for each `step()`. Anything else does it once."""
    if is_accelerates(scheduler) and not scheduler.split_batches:
        return require("accelerate.state").PartialState().num_processes
    return 1
