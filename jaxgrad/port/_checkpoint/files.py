"""Loading a checkpoint file without running code from it, and saying why if that fails.

`torch.load(weights_only=True)` is safe, but refuses a whole file for one object that it does not know, such
as the Trainer's `TrainingArguments`. So a pickle is read twice. The first reading only learns which classes
and functions it names. The second is torch's, with an inert stand-in admitted under each of those names.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import pathlib
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from jaxgrad._atomic import PLACEHOLDER
from jaxgrad._bridge.devices import aligned_zeros
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint.stand_ins import StandIns

if TYPE_CHECKING:
    import torch

_MOST_MAPPED = 4 << 20
_FOREIGN = {
    PLACEHOLDER[:32]: "a placeholder from a write that was cut short",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to get the real file",
    b"<": "an HTML or XML page, perhaps from a failed download",
    b"\x89HDF": "an HDF5 file, as Keras saves them",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"GGUF": "a GGUF file",
}


class CheckpointError(ValueError):
    """A file is damaged, is no PyTorch checkpoint, or is ambiguous."""


Format = Literal["torch", "safetensors", "json"]


class File(NamedTuple):
    content: Any
    format: Format
    stand_ins: StandIns
    metadata: dict[str, str] | None = None
    """A safetensors file's."""


def _damaged(path: pathlib.Path, sign: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: copy or download it again. {sign}")


def _survey_archive(path: pathlib.Path, stand_ins: StandIns) -> int:
    """Return the pickle's protocol, after verifying the checksums.

    torch verifies none, so a flipped bit would become a wrong weight.
    """
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.rpartition("/")[2]: member for member in archive.infolist()}
        if "constants.pkl" in members:
            raise CheckpointError(f"{path} is a TorchScript program: save its state_dict() instead")
        if "data.pkl" not in members:
            raise CheckpointError(f"{path} is a zip archive (a NumPy .npz?), but not one from torch.save")
        for member in archive.infolist():
            if member.external_attr & 0x10 and member.file_size:  # torch would leave the tensor unfilled.
                raise _damaged(path, f"Its part {member.filename} is marked as a folder")
            with archive.open(member) as stream:
                # torch can be told to write none, and zipfile has no way to skip the test.
                if not member.CRC:
                    vars(stream)["_expected_crc"] = None
                try:
                    if member is members["data.pkl"]:
                        pickled = stream.read()
                    while stream.read(1 << 22):
                        pass
                except zipfile.BadZipFile as error:
                    raise _damaged(path, f"Bad CRC checksum in its part {member.filename}") from error
    stand_ins.survey(io.BytesIO(pickled), 1)
    return pickled[1]


def _plain_data() -> dict[str, Any]:
    """Beyond torch's own list: the arguments and NumPy values that training scripts save beside weights."""
    scalar: Any = np.float64(0).__reduce__()[0]
    rebuild: Any = np.zeros(0).__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"]
    things: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, scalar, rebuild, *dtypes]
    found = {f"{thing.__module__}.{thing.__qualname__}": thing for thing in things}
    for function in (scalar, rebuild):
        found[f"numpy.core.multiarray.{function.__name__}"] = function  # As NumPy 1 named it.
    return found


def _reads_old_format() -> bool:
    """Newer versions of torch still write it, but refuse it with `weights_only=True`."""
    torch = require()
    file = io.BytesIO()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _survey_old_format(path: pathlib.Path, stand_ins: StandIns) -> int:
    """Return the pickle's protocol."""
    with path.open("rb") as file:
        stand_ins.survey(file, 4)  # The content follows a magic number, a version and a description.
    if not _reads_old_format():
        raise CheckpointError(
            f"{path} is in the format from before torch 1.6, which torch {require().__version__} cannot read "
            "without running code. If you trust it, load it with weights_only=False and save it again"
        )
    return _head(path)[1]


def _check_torch_can_read(path: pathlib.Path, protocol: int, stand_ins: StandIns) -> None:
    if protocol > 3:
        raise CheckpointError(
            f"{path} was saved with pickle_protocol={protocol}, which torch cannot read without running "
            "code. If you trust it, load it with weights_only=False and save it again with the default "
            "protocol"
        )
    for name in stand_ins.classes:
        if name.partition(".")[0] in ("sys", "os", "posix", "nt"):  # torch admits no stand-in for these.
            raise CheckpointError(f"{path} holds a pickled {name}, and loading that would run code")


def _load_with_stand_ins(path: pathlib.Path, stand_ins: StandIns) -> object:
    torch = require()
    # torch's own list comes first, so its tensors and containers are real.
    admitted = [(thing, name) for name, thing in (stand_ins.classes | _plain_data()).items()]
    already = torch.serialization.get_safe_globals()
    with (
        torch.serialization.safe_globals([pair for pair in admitted if pair not in already]),
        warnings.catch_warnings(),
        path.open("rb") as file,
    ):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


def _load_pickle(path: pathlib.Path, is_archive: bool) -> File:
    require()  # A missing torch must not be reported as a damaged file below.
    stand_ins = StandIns()
    survey = _survey_archive if is_archive else _survey_old_format
    try:
        _check_torch_can_read(path, survey(path, stand_ins), stand_ins)
        return File(_load_with_stand_ins(path, stand_ins), "torch", stand_ins)
    except (CheckpointError, MemoryError):
        raise
    except (zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointError(f"{path} is truncated or damaged: copy or download it again") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if is_archive and stand_ins.classes:
            raise CheckpointError(
                f"{path} has an object, such as a tensor subclass, and loading that would run code. "
                "Save state_dict()s and plain values instead"
            ) from error
        raise CheckpointError(
            f"{path} is truncated or damaged, or is a pickle that torch.save did not write"
        ) from error


@contextlib.contextmanager
def _naming_damage(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except require("safetensors").SafetensorError as error:
        raise CheckpointError(
            f"{path} is a truncated or damaged safetensors file, or one from a newer safetensors: copy or "
            "download it again, or upgrade that package"
        ) from error


@contextlib.contextmanager
def opened_safetensors(path: pathlib.Path) -> Iterator[Any]:
    with _naming_damage(path), require("safetensors").safe_open(path, "pt", device="cpu") as file:
        yield file


class TensorReader:
    """Reads tensors from one safetensors file.

    safetensors maps the file, and only closing it gives the pages back. But opening it reads the names of all
    its tensors, so it stays open for as long as little has been read.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._file: Any = None
        self._bytes_read = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorReader, (self.path,)

    def __getitem__(self, name: str) -> torch.Tensor:
        """Return a copy, which does not change with the file."""
        with _naming_damage(self.path):
            if self._file is None:
                self._file = require("safetensors").safe_open(self.path, "pt", device="cpu")
                self._bytes_read = 0
            mapped = self._file.get_tensor(name)
        self._bytes_read += mapped.nbytes
        if self._bytes_read > _MOST_MAPPED:
            self._file = None
        if not mapped.numel():
            return mapped.clone()
        memory = require().from_numpy(aligned_zeros((mapped.nbytes,), np.uint8))
        return memory.view(mapped.dtype).reshape(mapped.shape).copy_(mapped)


def _head(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def is_safetensors(path: pathlib.Path) -> bool:
    """Such a file starts with the length of its header, in 8 bytes, and then that header in JSON."""
    head = _head(path)
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def load_file(path: pathlib.Path) -> File:
    """The first bytes decide the format. Only JSON is known by its name."""
    if not (head := _head(path)):
        raise CheckpointError(f"{path} is empty")
    if is_safetensors(path):
        with opened_safetensors(path) as file:
            names = file.offset_keys()
            metadata = file.metadata()
        reader = TensorReader(path)
        return File({name: reader[name] for name in names}, "safetensors", StandIns(), metadata)
    if head.startswith((b"PK", b"\x80")):
        return _load_pickle(path, is_archive=head.startswith(b"PK"))
    kind = next((kind for magic, kind in _FOREIGN.items() if head.lstrip().startswith(magic)), None)
    if kind is None and path.suffix == ".json":
        try:
            return File(json.loads(path.read_bytes()), "json", StandIns())
        except json.JSONDecodeError as error:
            raise CheckpointError(f"{path} is not valid JSON from line {error.lineno} on") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON") from error
    raise CheckpointError(f"{path} is {kind or 'neither from torch.save nor a safetensors file'}")


def _write(path: pathlib.Path, like: File, content: Any) -> None:
    if like.format == "json":
        path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    elif like.format == "safetensors":
        # It refuses tensors that share memory.
        tensors = {name: x.detach().cpu().contiguous().clone() for name, x in content.items()}
        require("safetensors.torch").save_file(tensors, path, like.metadata)
    else:
        with path.open("xb") as file:
            require().save(content, file, pickle_module=like.stand_ins.pickle_module())


def save_file(path: pathlib.Path, like: File, content: Any) -> None:
    """Write `content` in the format of `like`. A full disk is an `OSError`."""
    try:
        _write(path, like, content)
    except Exception as error:
        # torch's writer fails again as it closes, which hides the system's error.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        # safetensors has no type or attribute for the system's error, and gives its number only as text.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise
