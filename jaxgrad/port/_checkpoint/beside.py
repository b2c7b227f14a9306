"""The other files of a checkpoint's folder: which to copy along, and which would spoil the new checkpoint.

A configuration, a tokenizer or a random state is as right after training in JAX as before, and is copied. An
average in `ema.pt` is not: beside the new weights, a loop would resume from a mix of two steps. Such a file
is refused until the user names it in `keep=` or `leave_out=`. Older weights that no loader would prefer to
the new ones only get a warning.
"""

import enum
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
    """Return the formats in which this file's set of weights is being written, if it is such a file."""
    own = WEIGHT_FILE.fullmatch(name)
    if own is None:
        return set()
    others = filter(None, map(WEIGHT_FILE.fullmatch, written))
    return {other["format"] for other in others if other["key"] == own["key"]}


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


def _is_passed_over(name: str, written: Collection[str]) -> bool:
    """Return whether the file has older weights, which a loader ignores beside those that are written."""
    found = WEIGHT_FILE.fullmatch(name)
    formats = _rival_formats(name, written)
    if found is None or not formats:
        return False
    # Loaders take only the shards that the index lists, and prefer safetensors.
    return bool(found["shard"]) or (found["format"] == "bin" and formats == {"safetensors"})


def _check_may_stay(folder: pathlib.Path, name: str, written: Collection[str], choices: Choices) -> None:
    is_sharded_state = _SHARDED_STATE.fullmatch(name)
    if is_sharded_state or STATE_FILE.fullmatch(name) or _rival_formats(name, written):
        whose = " from FSDP or DeepSpeed" if is_sharded_state else ""
        raise CheckpointError(
            f"{folder} has {name}{whose}, which would be stale beside new weights: write to another folder"
        )
    if not _is_kept(name, choices) and _may_be_the_runs_state(folder / name, written, choices):
        otherwise = "" if _UNMOVABLE.fullmatch(name) else f", or pass keep=[{name!r}] if it is still right"
        raise CheckpointError(
            f"{folder} has {name}, which may be stale beside new weights: write to another folder{otherwise}"
        )


def check_target(folder: pathlib.Path, written: Collection[str], choices: Choices) -> list[str]:
    """Refuse a folder from which a loader would take older state. Return warnings for what only looks so."""
    passed_over = []
    for name in _children(folder, written):
        if _is_passed_over(name, written):
            passed_over.append(name)
        else:
            _check_may_stay(folder, name, written, choices)
    if not passed_over:
        return []
    return [f"{folder} still has older weights in {', '.join(passed_over)}, which loaders pass over"]


class _Fate(enum.Enum):
    """What becomes of one of the source's other files."""

    COPIED = enum.auto()
    NOT_NEEDED = enum.auto()
    STALE = enum.auto()
    TARGET_HAS_ANOTHER = enum.auto()


def _fate(
    source: pathlib.Path, target: pathlib.Path, name: str, written: Collection[str], choices: Choices
) -> _Fate:
    in_source = source / name
    holds_the_target = target.resolve().is_relative_to(in_source.resolve())
    if holds_the_target or _rival_formats(name, written) or name in choices.leave_out:
        return _Fate.NOT_NEEDED
    if _is_kept(name, choices):
        return _Fate.COPIED
    if _may_be_the_runs_state(in_source, written, choices):
        otherwise = "" if _UNMOVABLE.fullmatch(name) else f" If it is still right, pass keep=[{name!r}]."
        raise CheckpointError(
            f"{source} has {name}, whose state cannot be moved on to the new step. Pass "
            f"leave_out=[{name!r}], and save its new state yourself.{otherwise}"
        )
    if _holds_state(in_source) or STATE_FILE.fullmatch(in_source.name):
        return _Fate.STALE
    return _fate_of_unchanged(in_source, target / name)


def _fate_of_unchanged(in_source: pathlib.Path, in_target: pathlib.Path) -> _Fate:
    """A file of the target's own, such as a log, is replaced only if it is a part of the checkpoint."""
    is_part_of_checkpoint = _SETTINGS.fullmatch(in_source.name) or _UNCHANGED.fullmatch(in_source.name)
    if is_part_of_checkpoint or not in_target.exists():
        return _Fate.COPIED
    if in_source.is_dir() or not filecmp.cmp(in_source, in_target, shallow=False):
        return _Fate.TARGET_HAS_ANOTHER
    return _Fate.NOT_NEEDED


def files_to_copy(
    source: pathlib.Path, target: pathlib.Path, written: Collection[str], choices: Choices
) -> tuple[list[str], list[str]]:
    """Return the source's configurations, tokenizers and random states, and warnings about the rest."""
    if not source.is_dir() or source.resolve() == target.resolve():
        return [], []
    names: dict[_Fate, list[str]] = {fate: [] for fate in _Fate}
    for name in _children(source, written):
        names[_fate(source, target, name, written, choices)].append(name)
    messages = []
    if names[_Fate.STALE]:
        stale = ", ".join(names[_Fate.STALE])
        messages.append(f"not copied from {source}, since they may hold the state of the older step: {stale}")
    if names[_Fate.TARGET_HAS_ANOTHER]:
        kept = ", ".join(names[_Fate.TARGET_HAS_ANOTHER])
        messages.append(f"{target} keeps its own {kept}, and does not get those of {source}")
    return names[_Fate.COPIED], messages


def copy_files(source: pathlib.Path, target: pathlib.Path, names: list[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, target / name)
