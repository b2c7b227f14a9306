"""Moving a checkpoint's own step counters on, so that its trainer carries on from the right batch."""

import copy
import math
import warnings
from typing import Any

Content = dict[Any, Any]
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num")


def has_counters(content: Any) -> bool:
    keys = (*_STEP_KEYS, "epoch")
    return isinstance(content, dict) and (
        "trainer_state.json" in content or any(type(content.get(k)) is int for k in keys)
    )


def _trainer(state: Content, steps: int, steps_per_epoch: int | None) -> Content:
    """transformers works out the epoch and the batch from `global_step`."""
    before = state["global_step"]
    per_epoch: float | None = steps_per_epoch
    if before and state.get("epoch"):
        per_epoch = before / state["epoch"]
    epoch = (before + steps) / per_epoch if per_epoch else 0
    return state | {"global_step": before + steps, "epoch": epoch}


def _set(tracker: Content, total: int, current: int) -> None:
    tracker["total"] = dict.fromkeys(tracker["total"], total)
    tracker["current"] = dict.fromkeys(tracker["total"], current)


def _lightning(content: Content, steps: int, steps_per_epoch: int | None) -> Content:
    loops = copy.deepcopy(content["loops"])
    fit = loops["fit_loop"]
    batches = fit["epoch_loop.batch_progress"]
    epochs = fit["epoch_progress"]
    trackers = list(fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values())
    if (manual := fit["epoch_loop.manual_optimization.optim_step_progress"])["total"]["completed"]:
        trackers = [manual]
    # Lightning counts the steps of all its optimizers together. These count rounds of them.
    each = max(len(content.get("optimizer_states", ())), 1)
    # Optimizer steps are done, and batches are seen: in the whole run, and now, in this epoch.
    done = trackers[0]["total"]["completed"] // each
    done_now = trackers[0]["current"]["completed"] // each
    seen = batches["total"]["processed"]
    seen_now = batches["current"]["processed"]
    earlier = epochs["total"]["started"] - 1  # The whole epochs before the one in which it was saved.

    # The counters show how long an epoch is, once one has ended.
    if batches["is_last_batch"] and done_now:
        per_epoch = done_now
        batches_per_epoch = seen_now
    elif earlier > 0 and done > done_now:
        per_epoch = (done - done_now) // earlier
        batches_per_epoch = (seen - seen_now) // earlier
    else:
        if steps_per_epoch is None:
            warnings.warn(
                "the checkpoint is from the first epoch, so it does not show where that ends, "
                "and the run is taken to be still in it: pass steps_per_epoch=",
                stacklevel=5,
            )
        per_epoch = steps_per_epoch or done + steps + 1
        batches_per_epoch = per_epoch * max(seen // max(done, 1), 1)
    accumulated = math.ceil(batches_per_epoch / per_epoch)
    if not batches["is_last_batch"] and done_now:
        accumulated = seen_now // done_now

    # An epoch's last step counts as its end, and not as the start of the next.
    total = done + steps
    epoch, into = divmod(total - 1, per_epoch)
    into += 1
    is_end = into == per_epoch
    batches_now = batches_per_epoch if is_end else into * accumulated
    for tracker in trackers:
        _set(tracker, each * total, each * into)
    _set(batches, epoch * batches_per_epoch + batches_now, batches_now)
    batches["is_last_batch"] = is_end
    _set(epochs, epoch + 1, epoch + 1)
    for span in ("total", "current"):
        epochs[span] |= {"processed": epoch + is_end, "completed": epoch}
        batches[span]["completed"] -= not is_end  # As Lightning saves at the end of a batch.
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = total - (not is_end)
    return content | {"loops": loops, "global_step": content["global_step"] + each * steps, "epoch": epoch}


def moved_on(content: Content, steps: int, steps_per_epoch: int | None) -> Content:
    if "trainer_state.json" in content:
        return content | {
            "trainer_state.json": _trainer(content["trainer_state.json"], steps, steps_per_epoch)
        }
    if "pytorch-lightning_version" in content and "fit_loop" in content.get("loops", ()):
        return _lightning(content, steps, steps_per_epoch)
    moved = {key: content[key] + steps for key in _STEP_KEYS if type(content.get(key)) is int}
    if type(content.get("epoch")) is int:
        if steps_per_epoch is None or steps % steps_per_epoch:
            warnings.warn(
                f"the checkpoint counts epochs, and {steps} steps are not known to be a whole "
                "number of them: pass steps_per_epoch=, and stop at the end of an epoch",
                stacklevel=4,
            )
        moved["epoch"] = content["epoch"] + (steps // steps_per_epoch if steps_per_epoch else 0)
    return content | moved
