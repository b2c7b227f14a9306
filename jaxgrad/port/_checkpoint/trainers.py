"""What the checkpoints of transformers' Trainer, accelerate and Lightning say about their loops."""

import pathlib
from typing import Any

from jaxgrad._bridge import lightning_internals
from jaxgrad._bridge.loops import SavedLoop, largest_step
from jaxgrad.port._checkpoint.counters import TRAINER_STATE
from jaxgrad.port._checkpoint.files import CheckpointError
from jaxgrad.port._checkpoint.forms import Form


def saved_loop(form: Form, optimizer_state: dict[str, Any]) -> SavedLoop:
    if lightning_internals.is_lightnings(form.content):
        since = lightning_internals.steps_since_average(form.content)
        return SavedLoop(
            steps_since_average=since, optimizer_steps=largest_step(optimizer_state["state"].values())
        )
    is_trainers = TRAINER_STATE in form.files
    # accelerate saves under this name only a scheduler that it has wrapped.
    return SavedLoop(is_accelerates=is_trainers or "scheduler.bin" in form.files, is_trainers=is_trainers)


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
