"""All that jaxgrad knows of Lightning without a public way to it. Look here first after a new version.

Most of it is the layout of the counters in a checkpoint, which Lightning resumes its loops from.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

Content = dict[Any, Any]
INNER_OPTIMIZER = "_optimizer"
"""The attribute under which a `LightningOptimizer` keeps torch's."""
LOADER_STATE = "combined_loader"
_LATEST_AVERAGE = "latest_update_step"


class Progress(NamedTuple):
    """How far a run is. With several optimizers, a step is one round of them all.

    Attributes:
        epoch: The number of whole epochs before the one in which it was saved.
        is_end: Whether that epoch's last batch has been seen.
    """

    epoch: int
    steps: int
    batches: int
    steps_in_epoch: int
    batches_in_epoch: int
    is_end: bool


def is_lightnings(content: Any) -> bool:
    is_marked = isinstance(content, dict) and "pytorch-lightning_version" in content
    return is_marked and "fit_loop" in content.get("loops", ())


def _step_trackers(fit: Content) -> list[Content]:
    if (manual := fit["epoch_loop.manual_optimization.optim_step_progress"])["total"]["completed"]:
        return [manual]
    return list(fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values())


def _optimizer_count(content: Content) -> int:
    """Lightning counts the steps of all its optimizers together."""
    return max(len(content.get("optimizer_states", ())), 1)


def has_progress(content: Content) -> bool:
    """Return whether the counters are laid out as they have been since Lightning 2."""
    return "epoch_loop.automatic_optimization.optim_progress" in content["loops"]["fit_loop"]


def progress_of(content: Content) -> Progress:
    fit = content["loops"]["fit_loop"]
    steps, batches = _step_trackers(fit)[0], fit["epoch_loop.batch_progress"]
    return Progress(
        epoch=fit["epoch_progress"]["total"]["started"] - 1,
        steps=steps["total"]["completed"] // _optimizer_count(content),
        batches=batches["total"]["processed"],
        steps_in_epoch=steps["current"]["completed"] // _optimizer_count(content),
        batches_in_epoch=batches["current"]["processed"],
        is_end=batches["is_last_batch"],
    )


def _set(tracker: Content, total: int, current: int) -> None:
    tracker["total"] = dict.fromkeys(tracker["total"], total)
    tracker["current"] = dict.fromkeys(tracker["total"], current)


def with_progress(content: Content, new: Progress, steps_since_average: int) -> Content:
    each = _optimizer_count(content)
    global_step = content["global_step"] + each * (new.steps - progress_of(content).steps)
    loops = copy.deepcopy(content["loops"])
    fit = loops["fit_loop"]
    batches, epochs = fit["epoch_loop.batch_progress"], fit["epoch_progress"]
    for tracker in _step_trackers(fit):
        _set(tracker, each * new.steps, each * new.steps_in_epoch)
    _set(batches, new.batches, new.batches_in_epoch)
    batches["is_last_batch"] = new.is_end
    _set(epochs, new.epoch + 1, new.epoch + 1)
    for span in ("total", "current"):
        epochs[span] |= {"processed": new.epoch + new.is_end, "completed": new.epoch}
        batches[span]["completed"] -= not new.is_end  # Lightning saves before it counts a batch as complete.
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = new.steps - (not new.is_end)
    moved: Content = content | {"loops": loops, "global_step": global_step, "epoch": new.epoch}
    for name, state in content.get("callbacks", {}).items():
        if isinstance(state, dict) and _LATEST_AVERAGE in state:
            # With an older step here, the next micro-batch would update the average a second time.
            latest = {_LATEST_AVERAGE: global_step - steps_since_average}
            moved["callbacks"] = moved["callbacks"] | {name: state | latest}
    return moved


def _callback_states(content: Content) -> list[Content]:
    return [state for state in content.get("callbacks", {}).values() if isinstance(state, dict)]


def steps_since_average(content: Content) -> int | None:
    """Return the number of steps since `WeightAveraging` last took the weights, if it ever has."""
    for state in _callback_states(content):
        if state.get(_LATEST_AVERAGE):
            return content["global_step"] - state[_LATEST_AVERAGE]
    return None


def best_checkpoints(content: Content) -> Iterator[str]:
    """Yield the paths that a `ModelCheckpoint` holds a score for."""
    for state in _callback_states(content):
        if state.get("monitor") is not None:
            yield from map(str, state.get("best_k_models", ()))


def has_loader_state(content: Content) -> bool:
    return LOADER_STATE in content["loops"]["fit_loop"].get("state_dict", ())


def without_loader_state(content: Content) -> Content:
    fit = content["loops"]["fit_loop"]
    own = {key: value for key, value in fit["state_dict"].items() if key != LOADER_STATE}
    return content | {"loops": content["loops"] | {"fit_loop": fit | {"state_dict": own}}}
