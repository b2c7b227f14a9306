"""The options of `resume` that the user need not give, since a checkpoint or a wrapper shows them.

An option that the user does give always wins. For example, after `load_into` from a checkpoint of
transformers' Trainer, `resume(mapping, optimizer, scheduler)` acts as if it had been given `max_norm=1.0` and
`steps_per_epoch=1`, and `resume(..., max_norm=None)` does not clip.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxgrad._bridge.loops import (
    Scheduler,
    is_accelerates,
    largest_step,
    position,
    steps_of_wrapper,
    unwrapped,
)
from jaxgrad._bridge.torch_internals import skips_overflows_itself
from jaxgrad.port._optimizer.options import ResumeOptions, check_options
from jaxgrad.port._optimizer.saved_loop import Clipping, SavedLoop, Writer

if TYPE_CHECKING:
    import torch


def _add_clipping(options: ResumeOptions, saved: Clipping) -> None:
    if saved.why_unknown and "max_norm" not in options and "clip_value" not in options:
        raise ValueError(
            f"{saved.why_unknown}. Pass the norm that the run clips to as max_norm=, or max_norm=None if it "
            "does not clip or the JAX step does that itself"
        )
    options.setdefault("max_norm", saved.max_norm)
    options.setdefault("clip_value", saved.clip_value)
    # The Trainer's and Lightning's settings have a 0 for no clipping, and users pass those on.
    if options["max_norm"] == 0:
        options["max_norm"] = None
    if options["clip_value"] == 0:
        options["clip_value"] = None


def _stepping_of_lightning(saved: SavedLoop, stepped: int) -> ResumeOptions:
    """The scheduler's count shows its interval: it equals the number of steps, or else that of epochs."""
    counts = saved.counts
    if stepped and stepped == counts.steps:
        return {"steps_per_epoch": 1}
    if stepped == counts.epochs and saved.steps_per_epoch is not None:
        into_epoch = counts.steps_into_epoch or 0
        if into_epoch < saved.steps_per_epoch:
            return {"steps_per_epoch": saved.steps_per_epoch, "steps_into_epoch": into_epoch}
    return {}


def _stepping_of_accelerate(saved: SavedLoop, stepped: int, taken: int) -> ResumeOptions:
    """accelerate steps once for each process, unless it splits batches. The counts show which it did."""
    rounds, rest = divmod(stepped, saved.processes)
    # With a fused optimizer the scheduler is ahead by the steps that a loss scaler has skipped.
    if saved.processes > 1 and not rest and taken <= rounds < 2 * taken:
        return {"scheduler_steps": saved.processes}
    return {}


def _stepping(optimizer: torch.optim.Optimizer, scheduler: Scheduler, saved: SavedLoop) -> ResumeOptions:
    """Return the options that say how often the scheduler is stepped, as far as anything shows them."""
    if steps_of_wrapper(scheduler) > 1:
        return {"scheduler_steps": steps_of_wrapper(scheduler)}
    if saved.writer is Writer.TRAINER:
        return {"steps_per_epoch": 1}
    stepped = position(unwrapped(scheduler))
    if not isinstance(stepped, int):
        return {}
    if saved.writer is Writer.LIGHTNING:
        return _stepping_of_lightning(saved, stepped)
    if saved.writer is Writer.ACCELERATE:
        return _stepping_of_accelerate(saved, stepped, largest_step(optimizer.state.values()))
    return {}


def _add_stepping(options: ResumeOptions, shown: ResumeOptions) -> None:
    if options.get("step_scheduler") or options.get("scheduler_steps"):
        return
    if "scheduler_steps" in shown:
        options["scheduler_steps"] = shown["scheduler_steps"]
    if options.get("steps_per_epoch") is None:
        options["steps_per_epoch"] = shown.get("steps_per_epoch")
    is_same_epoch = options["steps_per_epoch"] == shown.get("steps_per_epoch")
    is_placed = options.get("steps_into_epoch") is not None or options.get("steps_taken") is not None
    if is_same_epoch and not is_placed:
        options["steps_into_epoch"] = shown.get("steps_into_epoch")


def _is_fused(optimizer: torch.optim.Optimizer) -> bool:
    """Loading a state restores the groups' `fused`, but not the attribute that the constructor sets."""
    if "fused" in optimizer.defaults:
        return any(group.get("fused") for group in optimizer.param_groups)
    return skips_overflows_itself(optimizer)


def with_defaults(
    options: ResumeOptions, optimizer: torch.optim.Optimizer, scheduler: Scheduler
) -> ResumeOptions:
    """Return the options with what is known of the loop. `scheduler` is still inside its wrapper."""
    check_options(options)
    options = options.copy()
    saved = SavedLoop.of(optimizer)
    _add_clipping(options, saved.clipping)
    _add_stepping(options, _stepping(optimizer, scheduler, saved))
    is_under_accelerate = saved.writer in (Writer.TRAINER, Writer.ACCELERATE) or is_accelerates(scheduler)
    if options.get("advance_schedule") is None and scheduler is not None and is_under_accelerate:
        # accelerate holds the scheduler back if the scaler has not called the optimizer's `step`. A fused
        # optimizer is always called, and skips the step by itself.
        options["advance_schedule"] = _is_fused(optimizer)
    return options


def stops_at_total_steps(optimizer: torch.optim.Optimizer, scheduler: Scheduler) -> bool:
    """Return whether accelerate leaves this scheduler at its end, where stepping it further would raise."""
    is_wrapped = is_accelerates(scheduler) or SavedLoop.of(optimizer).writer is Writer.ACCELERATE
    return is_wrapped and hasattr(unwrapped(scheduler), "total_steps")
