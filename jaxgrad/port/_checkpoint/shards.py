"""Weights in several files with an index. A tensor, or its shard, is read only when it is asked for."""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad.port._checkpoint.files import (
    CheckpointError,
    File,
    TensorReader,
    is_safetensors,
    load_file,
    opened_safetensors,
)
from jaxgrad.port._checkpoint.stand_ins import StandIns

if TYPE_CHECKING:
    import torch


def _stamp(path: pathlib.Path) -> tuple[int, ...] | None:
    if not path.is_file():
        return None
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ino


class Shards:
    """The files of one index.

    Attributes:
        files: For each tensor's name, its shard's.
        forms: Each shard, without its content.
    """

    def __init__(self, path: pathlib.Path, index: File) -> None:
        self.path = path.absolute()
        self.index = index
        files = index.content.get("weight_map") if isinstance(index.content, dict) else None
        if not isinstance(files, dict) or not files or not all(isinstance(x, str) for x in files.values()):
            raise CheckpointError(
                f"{path} is a JSON file, but not an index of shards: it needs a 'weight_map' of file names"
            )
        self.files: dict[str, str] = files
        self.dtypes: dict[str, torch.dtype | None] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.forms: dict[str, File] = {}
        self._stamps = {shard: self._checked_stamp(shard) for shard in self.names_in}
        self._latest: tuple[str, Any] = ("", None)
        for shard in self._stamps:
            self._survey(shard)

    @functools.cached_property
    def names_in(self) -> dict[str, list[str]]:
        """For each shard, the names of its tensors."""
        found: dict[str, list[str]] = {}
        for name, shard in self.files.items():
            found.setdefault(shard, []).append(name)
        return found

    def _checked_stamp(self, shard: str) -> tuple[int, ...]:
        # By the name, since the Hugging Face cache links each file to another folder.
        as_written = pathlib.PureWindowsPath(shard)
        if as_written.anchor or ".." in as_written.parts:
            raise CheckpointError(
                f"{self.path} points to {shard!r}, outside its folder: put the shards beside it, "
                "and list their bare names"
            )
        if "\0" in shard or (stamp := _stamp(self.path.parent / shard)) is None:
            raise CheckpointError(
                f"{self.path} lists the shard {shard!r}, which is missing: download or copy it "
                "into that folder"
            )
        return stamp

    def _survey(self, shard: str) -> None:
        path = self.path.parent / shard
        if is_safetensors(path):
            with opened_safetensors(path) as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
                # An empty slice shows the dtype without reading anything.
                dtypes = {name: file.get_slice(name)[:0].dtype for name, shape in shapes.items() if shape}
                self.forms[shard] = File(None, "safetensors", StandIns(), file.metadata())
        else:
            loaded = load_file(path)
            content = loaded.content if isinstance(loaded.content, dict) else {}
            shapes = {name: tuple(getattr(x, "shape", ())) for name, x in content.items()}
            dtypes = {name: getattr(x, "dtype", None) for name, x in content.items()}
            self.forms[shard] = loaded._replace(content=None)
        if disputed := set(self.names_in[shard]) ^ shapes.keys():
            raise CheckpointError(
                f"{self.path} and its shard {shard} disagree on whether that has {min(disputed)}: they "
                "come from different saves, so get the whole folder again"
            )
        self.shapes |= shapes
        self.dtypes |= dtypes

    def check_unchanged(self, *shards: str) -> None:
        for shard in shards or self._stamps:
            if _stamp(self.path.parent / shard) != self._stamps[shard]:
                raise CheckpointError(
                    f"{self.path.parent / shard} has changed or gone since it was opened: read "
                    "the checkpoint again, or take dict(checkpoint.state_dict) while it is there"
                )

    def read(self, name: str) -> torch.Tensor:
        shard = self.files[name]
        self.check_unchanged(shard)
        if self._latest[0] != shard:
            self._latest = ("", None)  # The last one is freed first.
            path = self.path.parent / shard
            is_lazy = self.forms[shard].format == "safetensors"
            self._latest = (shard, TensorReader(path) if is_lazy else load_file(path).content)
        return self._latest[1][name]


class ShardedWeights(Mapping[str, "torch.Tensor"]):
    """A read-only `state_dict`. `names` has the name in the files for each of its own."""

    def __init__(self, shards: Shards, names: Mapping[str, str]) -> None:
        self._shards = shards
        self._names = names

    def shapes(self) -> dict[str, tuple[int, ...]]:
        self._shards.check_unchanged()
        return {name: self._shards.shapes[saved] for name, saved in self._names.items()}

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._shards.dtypes.get(self._names[name])

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._shards.read(self._names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
