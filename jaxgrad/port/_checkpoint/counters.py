"""Moving a checkpoint's own counters on, so that its trainer carries on from the right batch.

That takes two things. The first is the number of steps since the checkpoint, which the optimizer and
`hand_back` have counted. The second is the length of an epoch, which no trainer saves, but which its counters
often show. For example, a Lightning checkpoint at step 25 that is 5 steps into epoch 2 has epochs of 10
steps. What the counters do not show is asked for, and never guessed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxgrad._bridge import lightning_internals
from jaxgrad._bridge.history import History
from jaxgrad._bridge.lightning_internals import Progress
from jaxgrad._bridge.loops import largest_step

if TYPE_CHECKING:
    import torch

Content = dict[Any, Any]
ScalerState = Mapping[str, Any]
TRAINER_STATE = "trainer_state.json"
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num")
_ASK_FOR_STEPS = "pass steps=, the number of the loop's steps since the checkpoint"


class Epoch(NamedTuple):
    """What is known of the loop's epochs. An epoch's last step may have fewer batches than the others."""

    steps: int | None
    batches: int | None
    batches_per_step: int | None

    def completed(self, **shown: int | None) -> Epoch:
        """Return this with what the checkpoint shows, and with whatever follows from two of the three."""
        epoch = self
        for name, value in shown.items():
            if value is None:
                continue
            told = getattr(self, name)
            if told not in (None, value):
                argument = name if name == "batches_per_step" else f"{name}_per_epoch"
                raise ValueError(f"{argument} is {told}, but the checkpoint shows {value}")
            epoch = epoch._replace(**{name: value})
        return epoch._with_what_follows()

    def _with_what_follows(self) -> Epoch:
        steps, batches, batches_per_step = self
        if steps is None and batches and batches_per_step:
            steps = math.ceil(batches / batches_per_step)
        if batches is None and batches_per_step == 1:
            batches = steps
        if batches_per_step is None and steps and batches:
            fewest = math.ceil(batches / steps)
            # That is the only answer if one more batch in each step would leave a step too few.
            if math.ceil(batches / (fewest + 1)) < steps:
                batches_per_step = fewest
        return Epoch(steps, batches, batches_per_step)


def step_counters(content: object) -> dict[str, int]:
    """Return the counters of a file that no known trainer has written."""
    if not isinstance(content, dict) or lightning_internals.is_lightnings(content):
        return {}
    return {key: content[key] for key in _STEP_KEYS if type(content.get(key)) is int}


def has_counters(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return TRAINER_STATE in content or bool(step_counters(content)) or type(content.get("epoch")) is int


def _skipped_steps(old: ScalerState, new: ScalerState, taken: int) -> int | None:
    """Return how many steps a scaler has skipped between two of its states, if they leave only one answer.

    The scale has been multiplied by `growth_factor` for each growth and by `backoff_factor` for each skip. So
    each possible number of growths gives a number of skips, which has to be whole and fit the steps `taken`.
    """
    if not new["scale"] or not old["scale"]:
        return None
    interval = old["growth_interval"]
    # These steps have each gone into a growth of the scale, or were in a row that an overflow has ended.
    counted = old["_growth_tracker"] + taken - new["_growth_tracker"]
    answers = set()
    for growths in range(counted // interval + 1):
        fall = math.log(new["scale"] / old["scale"]) - growths * math.log(old["growth_factor"])
        exact_skips = fall / math.log(old["backoff_factor"])
        skips = round(exact_skips)
        in_ended_rows = counted - growths * interval
        if abs(exact_skips - skips) < 1e-3 and 0 <= in_ended_rows <= skips * (interval - 1):
            answers.add(skips)
    if len(answers) == 1 and min(answers) >= 0:
        return min(answers)
    return None


def _optimizer_steps_since(
    saved: Mapping[str, Any], optimizer: torch.optim.Optimizer, history: History | None
) -> int:
    now = largest_step(optimizer.state.values())
    if now:
        taken = now - largest_step(saved["state"].values())
    elif history is not None:
        taken = history.optimizer_steps
    else:
        raise ValueError(f"{type(optimizer).__name__} counts no steps: {_ASK_FOR_STEPS}")
    if taken < 0:
        raise ValueError(
            f"the optimizer is {-taken} steps behind the checkpoint: was it restored and handed back?"
        )
    return taken


def steps_since(
    saved: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    history: History | None,
    scalers: list[tuple[ScalerState, ScalerState]],
) -> int:
    """Return the number of the loop's steps since the optimizer's state was `saved`, with the skipped ones.

    `scalers` has the saved and the present state of each loss scaler.
    """
    taken = _optimizer_steps_since(saved, optimizer, history)
    if history is None:
        history = History()
    elif history.optimizer_steps == taken and history.loop_steps is not None:
        return history.loop_steps  # All the steps were taken in JAX, which has counted the skipped ones.
    if not scalers and history.counts_skipped_steps:
        skipped_in_jax = (history.loop_steps or 0) - history.optimizer_steps
        return taken + skipped_in_jax
    if len(scalers) == 1:
        skipped = _skipped_steps(*scalers[0], taken)
        if skipped is not None:
            return taken + skipped
    raise ValueError(
        f"the loss scaler may have skipped steps, which {type(optimizer).__name__} has not counted: "
        f"{_ASK_FOR_STEPS}"
    )


def _trainers_epoch(step: int, epoch: float, batches_per_step: int | None) -> dict[str, int]:
    """Return the length of an epoch, as far as the Trainer's two counters show it.

    Its `epoch` is the number of whole ones, plus the share of the next one's batches. Each length that
    `step` allows is tried, until one makes that share a whole number of batches.
    """
    if not step or not epoch:
        return {}
    whole = math.floor(epoch + 1e-9)
    share = epoch - whole
    if share < 1e-9:
        return {"steps": step // whole}
    each = batches_per_step or 1
    # In the first epoch any length is possible.
    lengths = range(step // (whole + 1), step // whole + 1) if whole else [None]
    for length in lengths:
        steps_into_epoch = step - whole * (length or 0)
        exact_batches = steps_into_epoch * each / share
        batches = round(exact_batches)
        steps = math.ceil(batches / each)
        if exact_batches and abs(exact_batches - batches) < 1e-4 and length in (None, steps):
            return {"steps": steps, "batches": batches}
    return {}


def training_arguments(content: Content) -> dict[str, Any]:
    """Return the attributes of the Trainer's pickled `TrainingArguments`, which its stand-in has kept."""
    attributes = getattr(content.get("training_args.bin"), "state", None)
    return attributes if isinstance(attributes, dict) else {}


def _trainer(content: Content, steps: int, told: Epoch) -> Content:
    """The Trainer resumes from `global_step` alone. `epoch` is only for its logs, until the next step."""
    state = content[TRAINER_STATE]
    each = training_arguments(content).get("gradient_accumulation_steps") or told.batches_per_step
    shown = _trainers_epoch(state["global_step"], state.get("epoch") or 0, each)
    epoch = told.completed(batches_per_step=each, **shown)
    total = state["global_step"] + steps
    moved: Content = {"global_step": total}
    if epoch.steps:
        whole, into = divmod(total, epoch.steps)
        if each and epoch.batches:
            moved["epoch"] = whole + into * each / epoch.batches
        else:
            moved["epoch"] = whole + into / epoch.steps
    return content | {TRAINER_STATE: state | moved}


def lightnings_epoch(old: Progress, told: Epoch) -> Epoch:
    shown: dict[str, int] = {}
    if old.is_end and old.steps_in_epoch:
        shown = {"steps": old.steps_in_epoch, "batches": old.batches_in_epoch}
    elif old.epoch > 0 and old.steps > old.steps_in_epoch:
        shown["steps"] = (old.steps - old.steps_in_epoch) // old.epoch
        shown["batches"] = (old.batches - old.batches_in_epoch) // old.epoch
    if not old.is_end and old.steps_in_epoch:
        shown["batches_per_step"] = old.batches_in_epoch // old.steps_in_epoch
    return told.completed(**shown)


def _lightning(old: Progress, steps: int, told: Epoch) -> Progress:
    epoch = lightnings_epoch(old, told)
    if epoch.steps is None:
        raise ValueError(
            "the checkpoint is from the first epoch, so it does not show where that ends: pass "
            "steps_per_epoch=, the number of optimizer steps in an epoch"
        )
    # An epoch's last step counts as its end, and not as the start of the next.
    total = old.steps + steps
    whole, before = divmod(total - 1, epoch.steps)
    is_end = before + 1 == epoch.steps
    if epoch.batches is None and (whole or is_end):
        raise ValueError(
            "the checkpoint does not show how many batches an epoch has: pass batches_per_epoch="
        )
    if epoch.batches_per_step is None and not is_end:
        raise ValueError(
            "the checkpoint does not show how many batches a step takes: pass batches_per_step=, which is "
            "Lightning's accumulate_grad_batches"
        )
    length = epoch.batches or 0
    batches = length if is_end else (before + 1) * (epoch.batches_per_step or 0)
    return Progress(whole, total, whole * length + batches, before + 1, batches, is_end)


def _plain(content: Content, steps: int, steps_per_epoch: int | None, keep: Collection[str]) -> Content:
    counters = {key: value for key, value in step_counters(content).items() if key not in keep}
    moved = {key: value + steps for key, value in counters.items()}
    if type(content.get("epoch")) is not int or "epoch" in keep:
        return content | moved
    if steps_per_epoch is None:
        raise ValueError(
            "the checkpoint counts epochs: pass steps_per_epoch=, or keep=['epoch'] to leave that count as "
            "it is"
        )
    if not counters and steps % steps_per_epoch:
        raise ValueError(
            f"the checkpoint counts only epochs, and {steps} steps are no whole number of them: stop at the "
            "end of an epoch, or pass keep=['epoch'] to leave that count as it is"
        )
    into_epoch = next(iter(counters.values()), 0) % steps_per_epoch
    return content | moved | {"epoch": content["epoch"] + (into_epoch + steps) // steps_per_epoch}


def moved_on(
    content: Content, steps: int, told: Epoch, steps_since_average: int, keep: Collection[str]
) -> Content:
    if TRAINER_STATE in content:
        return _trainer(content, steps, told)
    if lightning_internals.is_lightnings(content):
        progress = _lightning(lightning_internals.progress_of(content), steps, told)
        return lightning_internals.with_progress(content, progress, steps_since_average)
    return _plain(content, steps, told.completed().steps, keep)
