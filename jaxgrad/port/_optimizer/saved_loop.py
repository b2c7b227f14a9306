"""What a checkpoint says about the loop that wrote it, on its way from `load_into` to `resume`."""

from __future__ import annotations

import dataclasses
import enum
from typing import TYPE_CHECKING, NamedTuple

from jaxgrad._bridge.loops import largest_step

if TYPE_CHECKING:
    import torch

# torch leaves unknown attributes out of an optimizer's `state_dict`, its pickles and its copies.
_ATTRIBUTE = "_jaxgrad_saved_loop"


class Writer(enum.Enum):
    """The library whose loop wrote a checkpoint."""

    TRAINER = enum.auto()
    ACCELERATE = enum.auto()
    LIGHTNING = enum.auto()
    OTHER = enum.auto()


class Clipping(NamedTuple):
    """How a loop clips its gradients, in the terms of `resume`'s options.

    Attributes:
        why_unknown: If the loop may clip in a way that these numbers do not describe, the reason.
    """

    max_norm: float | None = None
    clip_value: float | None = None
    why_unknown: str = ""


class Counts(NamedTuple):
    """How far the run was when it was saved. None stands for what the checkpoint does not say.

    Attributes:
        steps: The loop's steps, including those that a loss scaler has skipped.
        epochs: The epochs whose last batch has been seen.
        steps_into_epoch: The steps since the last of those.
        steps_since_average: The steps since the average last took the weights.
    """

    steps: int | None = None
    epochs: int | None = None
    steps_into_epoch: int | None = None
    steps_since_average: int | None = None


def _mark_of_progress(optimizer: torch.optim.Optimizer) -> object:
    """Return something that changes when the optimizer takes a step."""
    if steps := largest_step(optimizer.state.values()):
        return steps
    # SGD and Muon count no steps, so the first few weights of each tensor stand in for a count.
    weights = []
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if not tensor.is_meta:
                weights.append(tensor.detach().flatten()[:16].tolist())
    return weights


@dataclasses.dataclass(frozen=True)
class SavedLoop:
    """The defaults describe an optimizer that was not loaded from a checkpoint.

    Attributes:
        planned_steps: The number of steps that the whole run was to take.
        steps_per_epoch: The number of steps in an epoch.
        processes: The number of processes that the run had.
        mark_of_progress: Shows whether the optimizer has taken steps since it was loaded.
    """

    writer: Writer = Writer.OTHER
    clipping: Clipping = dataclasses.field(default_factory=Clipping)
    counts: Counts = dataclasses.field(default_factory=Counts)
    planned_steps: int | None = None
    steps_per_epoch: int | None = None
    processes: int = 1
    mark_of_progress: object = None

    def leave_on(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep this with an optimizer that has just been loaded."""
        marked = dataclasses.replace(self, mark_of_progress=_mark_of_progress(optimizer))
        vars(optimizer)[_ATTRIBUTE] = marked

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> SavedLoop:
        """Return what was left with the optimizer, without the counts if it has taken steps since."""
        saved = vars(optimizer).get(_ATTRIBUTE)
        if saved is None:
            return cls()
        if saved.mark_of_progress != _mark_of_progress(optimizer):
            return dataclasses.replace(saved, counts=Counts())
        return saved
