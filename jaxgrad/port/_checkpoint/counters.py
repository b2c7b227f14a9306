"""Moving a checkpoint's own counters on, so that its trainer carries on from the right batch."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxgrad._bridge import lightning_internals
from jaxgrad._bridge.lightning_internals import Progress
from jaxgrad._bridge.loops import Loop, largest_step

Content = dict[Any, Any]
TRAINER_STATE = "trainer_state.json"
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num")
_ASK_FOR_STEPS = "pass steps=, the number of the loop's steps since the checkpoint"


class Epoch(NamedTuple):
    """What is known of the loop's epochs. An epoch's last step may have fewer batches than the others."""

    steps: int | None
    batches: int | None
    batches_per_step: int | None

    def completed(self, **known: int | None) -> "Epoch":
        """Return this with what the checkpoint shows, and with whatever follows from two of the three."""
        for name, value in known.items():
            if value is not None and getattr(self, name) not in (None, value):
                argument = name if name == "batches_per_step" else f"{name}_per_epoch"
                raise ValueError(f"{argument} is {getattr(self, name)}, but the checkpoint shows {value}")
        steps, batches, each = self._replace(**{name: x for name, x in known.items() if x is not None})
        if steps is None and batches and each:
            steps = math.ceil(batches / each)
        if batches is None and each == 1:
            batches = steps
        # One more batch in each step would leave a step too few.
        if (
            each is None
            and steps
            and batches
            and math.ceil(batches / (math.ceil(batches / steps) + 1)) < steps
        ):
            each = math.ceil(batches / steps)
        return Epoch(steps, batches, each)


def step_counters(content: Any) -> dict[str, int]:
    """Return the counters of a file that no known trainer has written."""
    if not isinstance(content, dict) or lightning_internals.is_lightnings(content):
        return {}
    return {key: content[key] for key in _STEP_KEYS if type(content.get(key)) is int}


def has_counters(content: Any) -> bool:
    return isinstance(content, dict) and bool(
        TRAINER_STATE in content or step_counters(content) or type(content.get("epoch")) is int
    )


def _skipped_steps(old: Mapping[str, Any], new: Mapping[str, Any], taken: int) -> int | None:
    """Return how many steps a scaler has skipped between two of its states, if they leave only one answer."""
    interval = old["growth_interval"]
    # These steps have each gone into a growth of the scale, or were in a row that an overflow has ended.
    counted = old["_growth_tracker"] + taken - new["_growth_tracker"]
    if not new["scale"] or not old["scale"]:
        return None
    answers = set()
    for growths in range(counted // interval + 1):
        fall = math.log(new["scale"] / old["scale"]) - growths * math.log(old["growth_factor"])
        skips = fall / math.log(old["backoff_factor"])
        if abs(skips - round(skips)) < 1e-3 and 0 <= counted - growths * interval <= round(skips) * (
            interval - 1
        ):
            answers.add(round(skips))
    return min(answers) if len(answers) == 1 and min(answers) >= 0 else None


def steps_since(saved: Mapping[str, Any], optimizer: Any, loop: Loop | None, scalers: list[Any]) -> int:
    """Return the number of the loop's steps since the optimizer's state was `saved`, with the skipped ones.

    `scalers` has the saved and the present state of each loss scaler.
    """
    kind = type(optimizer).__name__
    if now := largest_step(optimizer.state.values()):
        taken = now - largest_step(saved["state"].values())
    elif loop is not None:
        taken = loop.taken_in_jax
    else:
        raise ValueError(f"{kind} counts no steps: {_ASK_FOR_STEPS}")
    if taken < 0:
        raise ValueError(
            f"the optimizer is {-taken} steps behind the checkpoint: was it restored and handed back?"
        )
    if loop is not None and loop.taken_in_jax == taken and loop.steps_in_jax is not None:
        return loop.steps_in_jax
    if not scalers and (loop is None or loop.counts_skipped_steps):
        return taken + (0 if loop is None else (loop.steps_in_jax or 0) - loop.taken_in_jax)
    skipped = _skipped_steps(scalers[0][0], scalers[0][1], taken) if len(scalers) == 1 else None
    if skipped is None:
        raise ValueError(
            f"the loss scaler may have skipped steps, which {kind} has not counted: {_ASK_FOR_STEPS}"
        )
    return taken + skipped


def _trainers_epoch(step: int, epoch: float, batches_per_step: int | None) -> dict[str, int]:
    """The Trainer's epoch is the number of whole ones, plus the share of the next one's batches."""
    whole = math.floor(epoch + 1e-9)
    share = epoch - whole
    if not step or not epoch:
        return {}
    if share < 1e-9:
        return {"steps": step // whole}
    each = batches_per_step or 1
    for steps in range(step // (whole + 1), step // whole + 1) if whole else [None]:
        batches = (step - whole * (steps or 0)) * each / share
        fits = abs(batches - round(batches)) < 1e-4 and steps in (None, math.ceil(round(batches) / each))
        if fits and batches:
            return {"steps": math.ceil(round(batches) / each), "batches": round(batches)}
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
        moved["epoch"] = whole + (
            into * each / epoch.batches if each and epoch.batches else into / epoch.steps
        )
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
    into_epoch = next(iter(counters.values()), 0) % steps_per_epoch if steps % steps_per_epoch else 0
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
