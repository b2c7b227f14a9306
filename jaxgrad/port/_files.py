"""Loading a checkpoint file without running code from it, and saying why if that fails."""

import argparse
import pathlib
import pickle
import re
import warnings
import zipfile
import zlib
from typing import Any

import numpy as np

from jaxgrad._bridge.tensors import require

_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to get the real file",
    b"<": "an HTML or XML page, perhaps from a failed download",
    b"{": "a JSON file; for a sharded model, read each shard that its index lists",
    b"\x89HDF": "an HDF5 file, as Keras saves them",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"GGUF": "a GGUF file",
}


class CheckpointError(ValueError):
    """A file is damaged, is no PyTorch checkpoint, or is ambiguous."""


def _check_archive(path: pathlib.Path) -> None:
    """torch does not verify its archive's checksums, so a flipped bit would become a wrong weight."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/")[2] for name in archive.namelist()]
            if "constants.pkl" in names:
                raise CheckpointError(f"{path} is a TorchScript program: save its state_dict() instead")
            if "data.pkl" not in names:
                raise CheckpointError(f"{path} is a zip archive (a NumPy .npz?), but not one from torch.save")
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none.
                    with archive.open(member) as stream:
                        while stream.read(1 << 22):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error})") from error


def _plain_data() -> list[Any]:
    """Beyond torch's own list: the arguments and NumPy numbers that training scripts save beside weights."""
    scalar, rebuild = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    aliases = [(fn, f"numpy.core.multiarray.{fn.__name__}") for fn in (scalar, rebuild)]  # type: ignore[union-attr]
    dtypes = [type(np.dtype(code)) for code in "?bhilBHILefdFD"]
    return [argparse.Namespace, np.dtype, np.ndarray, scalar, rebuild, *aliases, *dtypes]


def _load_pickle(path: pathlib.Path) -> Any:
    torch = require()
    already = torch.serialization.get_safe_globals()
    try:
        with (
            torch.serialization.safe_globals([x for x in _plain_data() if x not in already]),
            warnings.catch_warnings(),
            path.open("rb") as file,
        ):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found:
            raise CheckpointError(
                f"{path} holds a pickled {found[1]}, and loading that would run code. "
                "Save state_dict()s and plain values instead of whole objects."
            ) from None
        raise CheckpointError(
            f"{path} is truncated or damaged, or is a pickle that torch.save did not write"
        ) from error


def load_file(path: pathlib.Path) -> Any:
    """The file's content. Its first bytes decide the format, not its name."""
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder: name the checkpoint file in it")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise CheckpointError(f"{path} is empty")
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        try:
            return require("safetensors.torch").load_file(path, device="cpu")
        except require("safetensors").SafetensorError as error:
            raise CheckpointError(f"{path} is a truncated or damaged safetensors file ({error})") from error
    if head.startswith(b"PK"):
        _check_archive(path)
    elif not head.startswith(b"\x80"):
        kind = next((kind for magic, kind in _FOREIGN.items() if head.lstrip().startswith(magic)), None)
        raise CheckpointError(f"{path} is {kind or 'neither from torch.save nor a safetensors file'}")
    return _load_pickle(path)
