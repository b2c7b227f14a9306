"""What the checkpoints of transformers' Trainer, accelerate, Lightning and timm say about their loops."""

import argparse
import pathlib

from jaxgrad._bridge import lightning_internals
from jaxgrad.port._checkpoint import counters
from jaxgrad.port._checkpoint.counters import TRAINER_STATE
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.forms import Form
from jaxgrad.port._optimizer.saved_loop import Clipping, Counts, SavedLoop, Writer


def _loop_of_trainer(content: counters.Content) -> SavedLoop:
    arguments = counters.training_arguments(content)
    if "max_grad_norm" in arguments:
        max_norm = arguments["max_grad_norm"] or 0
        clipping = Clipping(max_norm=max_norm if max_norm > 0 else None)
    else:
        clipping = Clipping(
            why_unknown="the checkpoint is from transformers' Trainer, which clips the gradients by default, "
            "but it has no training_args.bin with their max_grad_norm"
        )
    state = content.get(TRAINER_STATE, {})
    counts = Counts(steps=state.get("global_step"))
    return SavedLoop(Writer.TRAINER, clipping, counts, planned_steps=state.get("max_steps") or None)


def _loop_of_lightning(content: counters.Content) -> SavedLoop:
    """Lightning saves neither its clipping nor its schedulers' intervals."""
    since_average = lightning_internals.steps_since_average(content)
    if not lightning_internals.has_progress(content):
        return SavedLoop(Writer.LIGHTNING, counts=Counts(steps_since_average=since_average))
    progress = lightning_internals.progress_of(content)
    counts = Counts(
        steps=progress.steps,
        epochs=progress.epoch + progress.is_end,
        steps_into_epoch=0 if progress.is_end else progress.steps_in_epoch,
        steps_since_average=since_average,
    )
    steps_per_epoch = counters.lightnings_epoch(progress, counters.Epoch(None, None, None)).steps
    return SavedLoop(Writer.LIGHTNING, counts=counts, steps_per_epoch=steps_per_epoch or None)


def _clipping_of_timm(content: object) -> Clipping:
    """timm's training script saves its command line. Any other file says nothing about clipping."""
    if not isinstance(content, dict) or "arch" not in content:
        return Clipping()
    arguments = content.get("args")
    if not isinstance(arguments, argparse.Namespace):
        return Clipping()
    limit = getattr(arguments, "clip_grad", None)
    mode = getattr(arguments, "clip_mode", None)
    if limit is None or mode is None:
        return Clipping()
    if mode == "norm":
        return Clipping(max_norm=limit)
    if mode == "value":
        return Clipping(clip_value=limit)
    return Clipping(why_unknown=f"the run had timm's clip_mode={mode!r}, which cannot be carried over")


def _has_trainers_clipping(form: Form) -> bool:
    """A checkpoint that was copied in part, as to a model hub, may have this without the Trainer's state."""
    return "training_args.bin" in form.files and "max_grad_norm" in counters.training_arguments(form.content)


def saved_loop(form: Form) -> SavedLoop:
    """Return all that the checkpoint says about its loop."""
    if TRAINER_STATE in form.files or _has_trainers_clipping(form):
        return _loop_of_trainer(form.content)
    # accelerate saves under this name only a scheduler that it has wrapped.
    if "scheduler.bin" in form.files:
        processes = len(list(form.path.glob("random_states_*.pkl")))
        return SavedLoop(Writer.ACCELERATE, processes=max(processes, 1))
    if lightning_internals.is_lightnings(form.content):
        return _loop_of_lightning(form.content)
    return SavedLoop(clipping=_clipping_of_timm(form.content))


def _best_paths(form: Form) -> list[str]:
    if lightning_internals.is_lightnings(form.content):
        return list(lightning_internals.best_checkpoints(form.content))
    if TRAINER_STATE not in form.files:
        return []
    state = form.content[TRAINER_STATE]
    step = state.get("best_global_step")
    return [*filter(None, [state.get("best_model_checkpoint"), step and f"checkpoint-{step}"])]


def check_is_not_the_best(form: Form, path: pathlib.Path) -> None:
    """A trainer would take the new weights for those that it has scored."""
    for best in map(pathlib.Path, _best_paths(form)):
        # The run may have been moved since, so its own folder counts as well.
        if path.exists() and path.resolve() in (best.resolve(), (form.path.parent / best.name).resolve()):
            raise CheckpointError(
                f"{path} is the run's best checkpoint so far, and the new weights have not been scored: "
                "write to another path"
            )
