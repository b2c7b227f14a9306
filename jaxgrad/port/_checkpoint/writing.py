"""Writing a run back in the form that it was read from."""

from __future__ import annotations

import os
import pathlib
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._atomic import ChangedSinceError, adding_to, replacing, take_back_unfinished_write
from jaxgrad._bridge.lightning_internals import LOADER_STATE
from jaxgrad._bridge.loops import Scheduler, unwrapped
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad.port._checkpoint.beside import Choices, check_target, copy_files, files_to_copy
from jaxgrad.port._checkpoint.content import Content
from jaxgrad.port._checkpoint.counters import Epoch
from jaxgrad.port._checkpoint.files import CheckpointError, File, save_file
from jaxgrad.port._checkpoint.forms import WEIGHT_FILE, Form, unfinished_write_at
from jaxgrad.port._checkpoint.reading import Checkpoint
from jaxgrad.port._checkpoint.stand_ins import StandIns
from jaxgrad.port._checkpoint.trainers import check_is_not_the_best

if TYPE_CHECKING:
    import torch


def _states(kind: str, given: Any) -> dict[str, Any]:
    """For a file of our own form."""
    named = given if isinstance(given, Mapping) else {kind: given}
    return {name: unwrapped(x).state_dict() for name, x in named.items() if x is not None}


def _save(form: Form, name: str, path: pathlib.Path, content: Any) -> None:
    """Write one of the form's files, and its shards if it is an index."""
    path.parent.mkdir(exist_ok=True, parents=True)
    if (shards := form.shards.get(name)) is None:
        save_file(path, form.files[name], content)
        return
    for shard, like in shards.forms.items():
        (path.parent / shard).parent.mkdir(exist_ok=True, parents=True)
        save_file(path.parent / shard, like, {name: content[name] for name in shards.names_in[shard]})
    save_file(path, shards.index, shards.index.content)


def _is_entry(name: str) -> bool:
    """Whether a loader starts from this file: it is a whole set of weights, or the index of one."""
    found = WEIGHT_FILE.fullmatch(name.rpartition("/")[2])
    return name.endswith(".index.json") or bool(found and not found["shard"])


def _write_folder(path: pathlib.Path, form: Form, value: Any, choices: Choices) -> None:
    if path.is_file() or path.suffix == ".json":
        raise ValueError(f"path must be a folder, since the checkpoint has several files, got {path}")
    # An index that was read by itself goes by the name "".
    file_names = {name: name or form.path.name for name in form.files}
    written = {*file_names.values(), *(shard for shards in form.shards.values() for shard in shards.forms)}
    copied, messages = files_to_copy(form.path, path, written, choices)
    for message in check_target(path, written, choices) + messages:
        warnings.warn(message, stacklevel=3)
    with adding_to(path, _is_entry) as new:
        for name, file_name in file_names.items():
            _save(form, name, new / file_name, value[name] if name else value)
        copy_files(form.path, new, copied)


def _take_back_unfinished_write(path: pathlib.Path) -> None:
    write = unfinished_write_at(path)
    if write is None:
        return
    try:
        take_back_unfinished_write(write.folder, _is_entry)
    except ChangedSinceError as error:
        raise CheckpointError(str(error)) from None


def _names(argument: str, names: Iterable[str]) -> set[str]:
    found = {names} if isinstance(names, str) else set(names)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{argument} must be a list of names, got {names!r}")
    return found


def write_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Scheduler = None,
    *,
    like: Checkpoint | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    batches_per_epoch: int | None = None,
    batches_per_step: int | None = None,
    scaler: Any = None,
    average: torch.nn.Module | None = None,
    keep: Iterable[str] = (),
    leave_out: Iterable[str] = (),
) -> None:
    """Save torch objects, usually after `hand_back`. An error leaves `path` as it was.

    In a folder it replaces only the checkpoint's own files. It refuses to leave any state of the older
    step beside the new weights. If an earlier write to `path` was cut short, it first takes that back,
    unless something else has saved there since.

    Args:
        path: The file or folder to write. It may be the one that was read. Shards need a folder.
        model: The weights.
        optimizer: Its state. It is needed if `like` has one. Several go in a dict, under their saved names.
        scheduler: Likewise.
        like: What `read_checkpoint` returned. The result has the same files, names and other content, with
            the step counters moved on. Without it, one file has the keys "model", "optimizer", "scheduler",
            "scaler" and "average", or the names in a dict.
        steps: The loop's steps since `like`, with those that a loss scaler has skipped. It is needed where
            neither the optimizer nor `hand_back` has counted them.
        steps_per_epoch: For moving an epoch counter on, where neither `resume` nor the checkpoint tells.
        batches_per_epoch: Likewise, for a trainer that counts batches.
        batches_per_step: Likewise. It is the number of batches whose gradients are accumulated.
        scaler: The run's `GradScaler`.
        average: The run's average of the weights, as in `load_into`.
        keep: The other parts and files of `like` that are still right, such as a frozen teacher's weights.
        leave_out: Its files that are not to be copied, such as the state of accelerate's data loader.
    """
    path = pathlib.Path(path)
    if not isinstance(model, require().nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    numbers = {
        "steps": steps,
        "steps_per_epoch": steps_per_epoch,
        "batches_per_epoch": batches_per_epoch,
        "batches_per_step": batches_per_step,
    }
    for name, number in numbers.items():
        if number is not None:
            check_count(name, number, 0 if name == "steps" else 1)
    _take_back_unfinished_write(path)
    if like is None:
        given = {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "scaler": scaler,
            "average": average,
        }
        states = [pair for kind, x in given.items() for pair in _states(kind, x).items()]
        if len(dict(states)) < len(states):
            raise ValueError(f"two of the objects have one name, among {[name for name, _ in states]}")
        with replacing(path) as temporary:
            save_file(temporary, File(None, "torch", StandIns()), dict(states))
        return
    if not isinstance(like, Checkpoint) or like.origin is None:
        raise TypeError("like must come from read_checkpoint")
    form = like.origin.form
    shapes = {tuple(tensor.shape) for tensor in model.parameters()}
    choices = Choices(_names("keep", keep), _names("leave_out", leave_out), shapes)
    content = Content(like, like.origin, form.content, choices.keep)
    check_is_not_the_best(form, path)
    content.put_weights(model)
    content.put_states(model, optimizer, scheduler)
    content.put_scaler(scaler)
    if average is not None:
        content.put_average(average)
    parts = content.check_nothing_is_stale()
    for name in sorted(choices.keep - parts) + sorted(choices.leave_out - {LOADER_STATE}):
        if not any(folder.is_dir() and (folder / name).exists() for folder in (form.path, path)):
            raise ValueError(f"keep or leave_out has {name!r}, which the checkpoint does not have")
    content.leave_out_loader_state(choices.leave_out)
    content.move_counters(optimizer, steps, Epoch(steps_per_epoch, batches_per_epoch, batches_per_step))
    if form.is_folder or form.shards:
        _write_folder(path, form, content.value, choices)
        return
    with replacing(path) as temporary:
        save_file(temporary, form.files[""], content.value)
