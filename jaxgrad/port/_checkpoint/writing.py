"""Writing a run back in the form that it was read from.

The new checkpoint starts as the content of the old one. `Content` replaces the weights and the states in it,
and moves its counters on. Whatever else could belong to the older step is refused, unless the user says what
to do with it. `beside` does the same for the other files of a folder. Only then is anything written.
"""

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
from jaxgrad.port._checkpoint.parts import Optimizers, Scalers
from jaxgrad.port._checkpoint.reading import Checkpoint
from jaxgrad.port._checkpoint.stand_ins import StandIns
from jaxgrad.port._checkpoint.trainers import check_is_not_the_best

if TYPE_CHECKING:
    import torch


def _write_new_form(path: pathlib.Path, objects: dict[str, object]) -> None:
    """Write one file with each object's `state_dict` under its key. A dict of objects has its own keys."""
    names = []
    states = {}
    for kind, given in objects.items():
        named = given if isinstance(given, Mapping) else {kind: given}
        for name, one in named.items():
            if one is not None:
                names.append(name)
                states[name] = unwrapped(one).state_dict()
    if len(states) < len(names):
        raise ValueError(f"two of the objects have one name, among {names}")
    with replacing(path) as temporary:
        save_file(temporary, File(None, "torch", StandIns()), states)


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


def _check_counts(steps: int | None, **lengths: int | None) -> None:
    if steps is not None:
        check_count("steps", steps, 0)
    for name, length in lengths.items():
        if length is not None:
            check_count(name, length, 1)


def _check_names_exist(choices: Choices, parts: set[str], folders: list[pathlib.Path]) -> None:
    """Each name has to be a part of the content, or a file in the old or the new folder."""
    file_names = sorted(choices.keep - parts) + sorted(choices.leave_out - {LOADER_STATE})
    for name in file_names:
        if not any(folder.is_dir() and (folder / name).exists() for folder in folders):
            raise ValueError(f"keep or leave_out has {name!r}, which the checkpoint does not have")


def write_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    scheduler: Scheduler = None,
    *,
    like: Checkpoint | None = None,
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    batches_per_epoch: int | None = None,
    batches_per_step: int | None = None,
    scaler: Scalers = None,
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
        scheduler: Its state. It is needed if `like` has one, and several go in a dict too.
        like: What `read_checkpoint` returned. The result has the same files, names and other content, with
            the step counters moved on. Without it, one file has the keys "model", "optimizer", "scheduler",
            "scaler" and "average", or the names in a dict.
        steps: The loop's steps since `like`, with those that a loss scaler has skipped. It is needed where
            neither the optimizer nor `hand_back` has counted them.
        steps_per_epoch: For moving an epoch counter on, where neither `resume` nor the checkpoint tells.
        batches_per_epoch: For the same, if the trainer counts batches too.
        batches_per_step: For the same: the number of batches whose gradients are accumulated.
        scaler: The run's `GradScaler`.
        average: The run's average of the weights, as in `load_into`.
        keep: The other parts and files of `like` that are still right, such as a frozen teacher's weights.
        leave_out: Its files that are not to be copied, such as the state of accelerate's data loader.

    Returns:
        Nothing. The files are complete and flushed to the disk.

    Raises:
        CheckpointError: If the objects do not fit `like`, if something of the older step would be left beside
            the new weights, or if the write would replace files that are not its own.
        ValueError: If an object that `like` has is not given, or a counter cannot be worked out. The message
            says what to pass.
        OSError: If the files cannot be written, as on a full disk.
    """
    path = pathlib.Path(path)
    if not isinstance(model, require().nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    _check_counts(
        steps,
        steps_per_epoch=steps_per_epoch,
        batches_per_epoch=batches_per_epoch,
        batches_per_step=batches_per_step,
    )
    _take_back_unfinished_write(path)
    if like is None:
        objects = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "average": average}
        _write_new_form(path, {"model": model, **objects})
        return
    if not isinstance(like, Checkpoint) or like.origin is None:
        raise TypeError("like must come from read_checkpoint")

    form = like.origin.form
    shapes = {tuple(tensor.shape) for tensor in model.parameters()}
    choices = Choices(_names("keep", keep), _names("leave_out", leave_out), shapes)
    check_is_not_the_best(form, path)

    content = Content(like, like.origin, form.content, choices.keep)
    content.put_weights(model)
    content.put_states(model, optimizer, scheduler)
    content.put_scaler(scaler)
    if average is not None:
        content.put_average(average)
    content.check_nothing_is_stale()
    _check_names_exist(choices, content.names_of_parts(), [form.path, path])
    content.leave_out_loader_state(choices.leave_out)
    content.move_counters(optimizer, steps, Epoch(steps_per_epoch, batches_per_epoch, batches_per_step))

    if form.is_folder or form.shards:
        _write_folder(path, form, content.value, choices)
    else:
        with replacing(path) as temporary:
            save_file(temporary, form.files[""], content.value)
