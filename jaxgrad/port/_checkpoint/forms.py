"""How a checkpoint lies on disk: which files it has, and where in them the weights and the states are."""

import dataclasses
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxgrad._atomic import UNFINISHED, ChangedSinceError, UnfinishedWrite
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint.files import CheckpointError, File, load_file
from jaxgrad.port._checkpoint.shards import ShardedWeights, Shards

Place = tuple[Any, ...]
"""The keys that lead to something. In a folder, the first is the file's name."""

# As transformers, diffusers, peft and accelerate name their files.
WEIGHT_FILE = re.compile(
    r"(?:diffusion_)?(?:pytorch_)?(?P<key>(?:adapter_)?model(?:_\d+)?)(?P<shard>-\d+-of-\d+)?"
    r"\.(?P<format>safetensors|bin)(?:\.index\.json)?"
)
STATE_FILE = re.compile(
    r"(optimizer|scheduler)(_\d+)?\.(pt|bin)|scaler\.pt|trainer_state\.json|training_args\.bin"
)
ADAPTER_FILE = "adapter_model"
_DEEPEST = 3  # How many keys deep a file is searched.
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_DISTRIBUTED = (
    "{} is from torch.distributed.checkpoint. Make one file of it with `python -m "
    "torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE`, and read that"
)


@dataclasses.dataclass
class Form:
    """A file or a folder, as it was read.

    Attributes:
        content: The file's. For a folder, each file's by its name.
        files: A single file goes by the name "".
        shards: By the name of their index.
    """

    path: pathlib.Path
    content: Any = None
    files: dict[str, File] = dataclasses.field(default_factory=dict)
    shards: dict[str, Shards] = dataclasses.field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return "" not in self.files

    def load(self, name: str) -> Any:
        path = self.path / name
        file = self.files[name] = load_file(path)
        if file.format != "json" or name == "trainer_state.json":
            return file.content
        shards = self.shards[name] = Shards(path, file)
        return ShardedWeights(shards, {name: name for name in shards.files})

    def at(self, place: Place) -> Any:
        node = self.content
        for key in place:
            node = node[key]
        return node

    def key(self, place: Place) -> str:
        """The dotted name that users know a place by."""
        if self.is_folder and place:
            found = WEIGHT_FILE.fullmatch(place[0])
            place = (found["key"] if found else place[0].partition(".")[0], *place[1:])
        return ".".join(map(str, place))

    def find(self, wanted: Callable[[object], bool], place: Place = ()) -> Iterator[Place]:
        node = self.at(place)
        if wanted(node):
            yield place
        elif isinstance(node, dict | list | tuple) and len(place) < _DEEPEST and not is_optimizer(node):
            keys = node.keys() if isinstance(node, dict) else range(len(node))
            for key in keys:
                yield from self.find(wanted, (*place, key))

    def foreign(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, file in self.files.items():
            prefix = (self.key((name,)),) if self.is_folder else ()
            found.update(file.stand_ins.found_in(file.content, prefix))
        return found

    def places(self, wanted: Callable[[object], bool]) -> dict[str, Place]:
        """By the dotted names that users know them by."""
        return {self.key(place): place for place in self.find(wanted)}


def is_weights(node: object) -> bool:
    if isinstance(node, ShardedWeights):
        return True
    if not isinstance(node, Mapping) or not all(isinstance(name, str) for name in node):
        return False
    values = [
        value
        for name, value in node.items()
        if not name.endswith("_extra_state") and "._packed_params" not in name
    ]
    return bool(values) and all(isinstance(value, require().Tensor) for value in values)


def has_tensors(node: object) -> bool:
    """Whether it could be weights with something else among them, such as a version number."""
    if not isinstance(node, dict) or is_optimizer(node) or not all(isinstance(name, str) for name in node):
        return False
    return any(map(require().is_tensor, node.values())) and not any(map(is_weights, node.values()))


def is_optimizer(node: object) -> bool:
    return isinstance(node, dict) and {"state", "param_groups"} <= node.keys()


def is_scheduler(node: object) -> bool:
    marks = (
        {"_last_lr"},
        {"last_epoch", "base_lrs"},
        {"last_epoch", "num_bad_epochs"},
        {"param_group_field", "base_values"},
    )
    return isinstance(node, dict) and any(mark <= node.keys() for mark in marks)


def is_adapter_file(name: object) -> bool:
    return str(name).rpartition("/")[2].startswith(ADAPTER_FILE)


def _weight_files(folder: pathlib.Path, names: list[str]) -> list[str]:
    """One for each set of weights. Of two formats safetensors wins, as it does in transformers."""
    sets: dict[str, dict[str, list[str]]] = {}
    matches = list(filter(None, map(WEIGHT_FILE.fullmatch, names)))
    for found in matches:
        if not found["shard"]:
            sets.setdefault(found["key"], {}).setdefault(found["format"], []).append(found[0])
    if matches and not sets:
        raise CheckpointError(
            f"{folder} has shards, but not their index, model.safetensors.index.json: copy that too"
        )
    chosen = []
    for formats in sets.values():
        files = formats.get("safetensors") or formats["bin"]
        if len(files) > 1:
            raise CheckpointError(
                f"{folder} is ambiguous: it has {' and '.join(files)}. Remove the older, or name one of them"
            )
        chosen += files
    return chosen


def _further_adapters(folder: pathlib.Path) -> list[str]:
    """Those that peft has put into folders of their own. A Trainer's earlier checkpoints are none of them."""
    found = []
    for child in sorted(folder.iterdir()):
        if not child.is_dir() or child.name.startswith((".", "checkpoint-")):
            continue
        names = [file.name for file in child.glob(f"{ADAPTER_FILE}.*")]
        if names and not any(STATE_FILE.fullmatch(file.name) for file in child.iterdir()):
            found += [f"{child.name}/{name}" for name in _weight_files(child, names)]
    return found


def _explain_folder(folder: pathlib.Path, names: list[str]) -> CheckpointError:
    if any(name.endswith(".distcp") for name in names) or any(folder.glob("*/*.distcp")):
        return CheckpointError(_DISTRIBUTED.format(folder))
    if "zero_to_fp32.py" in names:
        return CheckpointError(
            f"{folder} is from DeepSpeed: run the zero_to_fp32.py in it, and read what that writes"
        )
    inside = [name for name in names if name.endswith(_SUFFIXES) or (folder / name).is_dir()]
    advice = f"name one of {', '.join(inside[:8])}" if inside else "it has no weights"
    return CheckpointError(f"{folder} is a folder, but not one checkpoint: {advice}")


def _only_file(folder: pathlib.Path, names: list[str]) -> pathlib.Path:
    """Return the checkpoint in a folder that has none of the usual names, if there is just one."""
    # macOS leaves a "._" file beside each one that it copies.
    candidates = [name for name in names if name.endswith(_SUFFIXES) and not name.startswith("._")]
    if len(candidates) != 1 or any(map(STATE_FILE.fullmatch, names)):
        raise _explain_folder(folder, names)
    return folder / candidates[0]


def unfinished_write_at(path: pathlib.Path) -> UnfinishedWrite | None:
    """Return the write that was cut short in this folder, or while it was replacing this file."""
    folder = path if path.is_dir() else path.parent
    if not (folder / UNFINISHED).is_dir():
        return None
    write = UnfinishedWrite(folder)
    return write if write.involves(path) else None


def _check_is_whole(path: pathlib.Path) -> None:
    write = unfinished_write_at(path)
    if write is None:
        return
    try:
        write.check_is_untouched()
    except ChangedSinceError as error:
        raise CheckpointError(str(error)) from None
    raise CheckpointError(
        f"{write.folder} has a mix of old and new files, since writing it was cut short. The next "
        "write_checkpoint to it sets that right. To get the old checkpoint back by hand, "
        f"{write.how_to_restore()}"
    )


def read_form(path: pathlib.Path) -> Form:
    if path.suffix == ".distcp" or path.name == ".metadata":
        raise CheckpointError(_DISTRIBUTED.format(path))
    _check_is_whole(path)
    form = Form(path.absolute())
    if not path.is_dir():
        form.content = form.load("")
        return form
    names = sorted(child.name for child in path.iterdir())
    states = list(filter(STATE_FILE.fullmatch, names))
    weights = _weight_files(path, names)
    # peft puts every adapter but "default" into a folder of its own.
    if not weights or any(map(is_adapter_file, weights)):
        weights += _further_adapters(path)
    if not weights:
        return read_form(_only_file(path, names))
    form.content = {name: form.load(name) for name in weights + states}
    return form
