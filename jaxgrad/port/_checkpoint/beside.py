"""The other files of a checkpoint's folder: which to copy along, and which would spoil the new checkpoint."""

import filecmp
import pathlib
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint.files import CheckpointError, load_file
from jaxgrad.port._checkpoint.forms import STATE_FILE, WEIGHT_FILE

_TORCH_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
# A model is exported to the others, and no torch loop resumes from one of those.
_TENSOR_SUFFIXES = (*_TORCH_SUFFIXES, ".h5", ".msgpack", ".onnx", ".gguf")
# These files of tensors hold nothing that training in JAX has changed.
_UNCHANGED = re.compile(r"rng_state(_\d+)?\.pth|training_args\.bin")
# accelerate saves these for its data loaders and for registered objects. Only their owners can move them on.
_UNMOVABLE = re.compile(r"(dl_state_dict|sampler)(_\d+)?\.bin|custom_checkpoint_\d+\.pkl")
# What FSDP and DeepSpeed save. A trainer that finds one of them resumes from that.
_SHARDED_STATE = re.compile(
    r"pytorch_model_fsdp.*|global_step\d+|latest|zero_to_fp32\.py|(pytorch_model|optimizer)(_\d+)?"
    r"|rank\d+-of-\d+-optimizer\.pt|optimizer(_\d+)?_rank\d+\.bin"
)
# These are part of a checkpoint, so the target's own would not fit the new one.
_SETTINGS = re.compile(r"(adapter_)?config\.json|random_states_\d+\.pkl")
_DEEPEST = 6  # How many keys deep a file is searched for tensors. A pickle may contain itself.


class Choices(NamedTuple):
    """What decides about the other files: the user's `keep=` and `leave_out=`, and the weights' shapes."""

    keep: set[str]
    leave_out: set[str]
    shapes: set[tuple[int, ...]]


def _holds_state(path: pathlib.Path) -> bool:
    if _SHARDED_STATE.fullmatch(path.name):
        return True
    if path.is_dir():
        return any(file.name.endswith(_TENSOR_SUFFIXES) for file in path.rglob("*"))
    return path.name.endswith(_TENSOR_SUFFIXES) and not _UNCHANGED.fullmatch(path.name)


def _children(folder: pathlib.Path, written: Collection[str], inside: str = "") -> Iterator[str]:
    """The names of all else in the folder. It looks into the folders that something is written to."""
    if not (folder / inside).is_dir():
        return
    folders = {str(parent) for other in written for parent in pathlib.PurePosixPath(other).parents}
    for child in sorted((folder / inside).iterdir()):
        name = inside + child.name
        if name in folders:
            yield from _children(folder, written, f"{name}/")
        elif name not in written and not child.name.startswith(".jaxgrad-"):
            yield name


def _rival_formats(name: str, written: Collection[str]) -> set[str]:
    """The formats in which the weights that this file is of are being written."""
    own = WEIGHT_FILE.fullmatch(name)
    others = filter(None, map(WEIGHT_FILE.fullmatch, written if own else ()))
    return {other["format"] for other in others if own and other["key"] == own["key"]}


def _tensor_shapes(node: object, depth: int = 0) -> Iterator[tuple[int, ...]]:
    if isinstance(node, require().Tensor):
        yield tuple(node.shape)
    elif isinstance(node, Mapping | list | tuple) and depth < _DEEPEST:
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _tensor_shapes(child, depth + 1)


def _may_follow_the_weights(path: pathlib.Path, shapes: set[tuple[int, ...]]) -> bool:
    """Return whether the file, or one in the folder, has a tensor of a weight's shape or cannot be read."""
    if path.is_dir():
        return any(_may_follow_the_weights(child, shapes) for child in path.iterdir())
    if not path.name.endswith(_TORCH_SUFFIXES):
        return False
    try:
        file = load_file(path)
    except CheckpointError:
        return True
    has_unknown_objects = any(file.stand_ins.found_in(file.content))
    return has_unknown_objects or not shapes.isdisjoint(_tensor_shapes(file.content))


def _may_be_the_runs_state(path: pathlib.Path, written: Collection[str], choices: Choices) -> bool:
    """Whether it holds tensors that a loop may have saved beside its optimizer, such as an average."""
    if _UNMOVABLE.fullmatch(path.name):
        return True
    is_known = _SHARDED_STATE.fullmatch(path.name) or WEIGHT_FILE.fullmatch(path.name)
    is_other_checkpoint = path.is_dir() and any(STATE_FILE.fullmatch(file.name) for file in path.iterdir())
    has_optimizer = any(name.startswith("optimizer") for name in written)
    if not has_optimizer or is_known or is_other_checkpoint or not _holds_state(path):
        return False
    return _may_follow_the_weights(path, choices.shapes)


def _is_kept(name: str, choices: Choices) -> bool:
    if name in choices.keep and _UNMOVABLE.fullmatch(name):
        raise ValueError(f"keep has {name}, whose state is that of the older step: put it in leave_out=")
    return name in choices.keep


def check_target(folder: pathlib.Path, written: Collection[str], choices: Choices) -> list[str]:
    """Refuse a folder from which a loader would take older state. Return warnings for what only looks so."""
    stale = []
    for name in _children(folder, written):
        formats = _rival_formats(name, written)
        own = WEIGHT_FILE.fullmatch(name)
        # Loaders prefer safetensors, and take only the shards that the index lists.
        is_passed_over = own and (own["shard"] or (own["format"] == "bin" and formats == {"safetensors"}))
        if formats and is_passed_over:
            stale.append(name)
        elif formats or STATE_FILE.fullmatch(name) or _SHARDED_STATE.fullmatch(name):
            whose = " from FSDP or DeepSpeed" if _SHARDED_STATE.fullmatch(name) else ""
            raise CheckpointError(
                f"{folder} has {name}{whose}, which would be stale beside new weights: write to "
                "another folder"
            )
        elif not _is_kept(name, choices) and _may_be_the_runs_state(folder / name, written, choices):
            otherwise = (
                "" if _UNMOVABLE.fullmatch(name) else f", or pass keep=[{name!r}] if it is still right"
            )
            raise CheckpointError(
                f"{folder} has {name}, which may be stale beside new weights: write to another "
                f"folder{otherwise}"
            )
    return (
        [f"{folder} still has older weights in {', '.join(stale)}, which loaders pass over"] if stale else []
    )


def files_to_copy(
    source: pathlib.Path, target: pathlib.Path, written: Collection[str], choices: Choices
) -> tuple[list[str], list[str]]:
    """The source's configurations, tokenizers and random states, and warnings about what is not copied."""
    if not source.is_dir() or source.resolve() == target.resolve():
        return [], []
    copied = []
    stale = []
    kept = []
    for name in _children(source, written):
        theirs = source / name
        ours = target / name
        if target.resolve().is_relative_to(theirs.resolve()) or _rival_formats(name, written):
            continue
        if name in choices.leave_out:
            continue
        if _is_kept(name, choices):
            copied.append(name)
        elif _may_be_the_runs_state(theirs, written, choices):
            otherwise = "" if _UNMOVABLE.fullmatch(name) else f" If it is still right, pass keep=[{name!r}]."
            raise CheckpointError(
                f"{source} has {name}, whose state cannot be moved on to the new step. Pass "
                f"leave_out=[{name!r}], and save its new state yourself.{otherwise}"
            )
        elif _holds_state(theirs) or STATE_FILE.fullmatch(theirs.name):
            stale.append(name)
        elif not ours.exists() or _SETTINGS.fullmatch(theirs.name) or _UNCHANGED.fullmatch(theirs.name):
            copied.append(name)
        elif theirs.is_dir() or not filecmp.cmp(theirs, ours, shallow=False):
            kept.append(name)
    messages = []
    if stale:
        messages.append(
            f"not copied from {source}, since they may hold the state of the older step: {', '.join(stale)}"
        )
    if kept:
        messages.append(f"{target} keeps its own {', '.join(kept)}, and does not get those of {source}")
    return copied, messages


def copy_files(source: pathlib.Path, target: pathlib.Path, names: list[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, target / name)
