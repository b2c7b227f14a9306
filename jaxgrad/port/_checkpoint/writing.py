"""Writing a run back in the form that it was read from."""

from __future__ import annotations

import copy
import os
import pathlib
import shutil
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._atomic import replacing
from jaxgrad._bridge.loops import Scheduler, recall, unwrapped
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad.port._checkpoint import counters
from jaxgrad.port._checkpoint.files import CheckpointError, save_file
from jaxgrad.port._checkpoint.fit import fitted_optimizer, fitted_scheduler
from jaxgrad.port._checkpoint.forms import STATE_FILE, WEIGHT_FILE, Form, Place, is_weights
from jaxgrad.port._checkpoint.reading import Checkpoint, Origin, only
from jaxgrad.port._checkpoint.weights import saved_names

if TYPE_CHECKING:
    import torch


def _with(node: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    changed = list(node) if isinstance(node, tuple) else copy.copy(node)
    changed[place[0]] = _with(node[place[0]], place[1:], value)
    return tuple(changed) if isinstance(node, tuple) else changed


def _weights(model: torch.nn.Module, origin: Origin, place: Place) -> dict[str, Any]:
    """The model's weights under the file's names, beside those that were left out in reading."""
    own = model.state_dict(keep_vars=True)
    saved = origin.form.at(place)
    by_name = {plain: own[name] for name, plain in saved_names(model, origin.is_adapter).items()}
    if missing := [name for name in origin.names if name not in by_name]:
        raise CheckpointError(f"the model has no {missing[0]}, which the checkpoint has")
    written = {id(by_name[name]) for name in origin.names}
    for name, tensor in model.named_parameters():
        if id(tensor) not in written and (tensor.requires_grad or not origin.is_adapter):
            raise CheckpointError(f"the checkpoint has no place for {name}, which would be lost")
    new = {old: by_name[name] for name, old in origin.names.items()}
    new = {name: x.detach() if require().is_tensor(x) else x for name, x in new.items()}
    result: Any = (
        copy.copy(saved) if isinstance(saved, dict) else {n: saved[n] for n in saved if n not in new}
    )
    result.update(new)
    return result


def _steps_since(saved: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> int:
    def count(states: Mapping[Any, Any]) -> int:
        return max((int(state.get("step", 0)) for state in states.values()), default=0)

    if count(optimizer.state):
        return count(optimizer.state) - count(saved["state"])
    if (loop := recall(optimizer)) is None:
        raise ValueError(
            f"{type(optimizer).__name__} counts no steps: pass steps=, the number since the checkpoint"
        )
    return loop.count - loop.first_count


def _content(
    like: Checkpoint,
    origin: Origin,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    scheduler: Scheduler,
    steps: int | None,
    steps_per_epoch: int | None,
) -> Any:
    content = origin.form.content
    problems = list[str]()
    if origin.trained is not None:
        content = _with(content, origin.trained, _weights(model, origin, origin.trained))
        if others := [
            origin.form.key(p) for p in origin.form.find(is_weights) if p != origin.trained and len(p) == 1
        ]:
            warnings.warn(
                f"the other weights in the checkpoint stay as they were: {', '.join(others)}", stacklevel=3
            )
    parts = (
        ("optimizer", optimizer, like.optimizers, origin.optimizers),
        ("scheduler", scheduler, like.schedulers, origin.schedulers),
    )
    for kind, given, states, places in parts:
        if given is None and states:
            raise ValueError(
                f"the checkpoint has {kind} state, which would be stale beside new weights: pass the {kind}"
            )
        if given is None:
            continue
        if kind == "optimizer":
            fitted_optimizer(given, only(kind, states), model, problems)
        else:
            fitted_scheduler(given, only(kind, states), problems)
        content = _with(content, places[next(iter(states))], given.state_dict())
    if problems:
        raise CheckpointError("the checkpoint does not fit:\n  " + "\n  ".join(problems))
    if not counters.has_counters(content):
        return content
    if steps is None and optimizer is not None:
        steps = _steps_since(only("optimizer", like.optimizers), optimizer)
    if steps is not None and steps < 0:
        raise ValueError(
            f"the optimizer is {-steps} steps behind the checkpoint: was it restored and handed back?"
        )
    loop = recall(optimizer)
    if steps_per_epoch is None and loop is not None and (loop.steps_per_epoch or 1) > 1:
        steps_per_epoch = loop.steps_per_epoch
    return counters.moved_on(content, steps, steps_per_epoch) if steps else content


def _save(form: Form, name: str, path: pathlib.Path, content: Any) -> None:
    """One of the form's files, and its shards if it is an index."""
    if (shards := form.shards.get(name)) is None:
        save_file(path, form.files[name], content)
        return
    for shard, like in shards.forms.items():
        (path.parent / shard).parent.mkdir(exist_ok=True, parents=True)
        save_file(
            path.parent / shard, like, {n: content[n] for n, file in shards.files.items() if file == shard}
        )
    save_file(path, shards.index, shards.index.content)


def _copy_the_rest(source: pathlib.Path, target: pathlib.Path) -> None:
    """Configurations, tokenizers and random states, but no weights or state of another step."""
    for child in source.iterdir():
        if (
            WEIGHT_FILE.fullmatch(child.name)
            or STATE_FILE.fullmatch(child.name)
            or (target / child.name).exists()
        ):
            continue
        (shutil.copytree if child.is_dir() else shutil.copyfile)(child, target / child.name)


def write_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Scheduler = None,
    *,
    like: Checkpoint | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> None:
    """Save torch objects, usually after `hand_back`. `path` ends up whole, or as it was.

    Args:
        path: The file or folder to write. It may be the one that was read. Shards need a folder.
        model: The weights.
        optimizer: Its state. It is needed if `like` has one.
        scheduler: Likewise.
        like: What `read_checkpoint` returned. The result has the same files, names and other content, with
            the step counters moved on. Without it, one file has the keys "model", "optimizer" and
            "scheduler".
        steps: The optimizer steps since `like`, where neither the optimizer nor `hand_back` has counted them.
        steps_per_epoch: For moving an epoch counter on, where neither `resume` nor the checkpoint tells.
    """
    path = pathlib.Path(path)
    optimizer = unwrapped(optimizer)
    scheduler = unwrapped(scheduler)
    if not isinstance(model, require().nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, number, least in (("steps", steps, 0), ("steps_per_epoch", steps_per_epoch, 1)):
        if number is not None:
            check_count(name, number, least)
    if like is None:
        given = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with replacing(path) as temporary, temporary.open("xb") as file:
            require().save({name: x.state_dict() for name, x in given.items() if x is not None}, file)
        return
    if not isinstance(like, Checkpoint) or like.origin is None:
        raise TypeError("like must come from read_checkpoint")
    form = like.origin.form
    content = _content(like, like.origin, model, optimizer, scheduler, steps, steps_per_epoch)
    if not form.is_folder and not form.shards:
        with replacing(path) as temporary:
            _save(form, "", temporary, content)
        return
    if path.is_file() or path.suffix == ".json":
        raise ValueError(f"path must be a folder, since the checkpoint has several files, got {path}")
    for child in path.iterdir() if path.is_dir() else ():
        if STATE_FILE.fullmatch(child.name) and child.name not in form.files:
            raise ValueError(
                f"{path} has {child.name}, which would be stale beside new weights: write to another folder"
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.mkdir()
        for name in form.files:
            _save(form, name, temporary / (name or form.path.name), content[name] if name else content)
        for folder in (form.path, path):
            if folder.is_dir():
                _copy_the_rest(folder, temporary)
