"""The file format of recordings (see docs/formats.md): a zip of one JSON document and raw arrays."""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
import zlib
from typing import Any

import ml_dtypes
import numpy as np

from jaxgrad._atomic import replacing
from jaxgrad._bridge.disk import Disk, DiskError, OnDisk, as_bytes

VERSIONS = (1, 2, 3, 4, 5)
MAX_BYTES = 2 << 30
# Upper bounds on the memory that Python takes: per byte of the zip's directory, per byte of JSON, and per
# JSON value.
_DIRECTORY_COST = 16
_TEXT_COST = 9
_VALUE_COST = 128
_NUMPY_CODES = "?bhiqBHIQefdFD"  # Booleans, integers, floats and complex numbers. No objects.
_NARROW_FLOATS = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if "float" in name]
_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, [*_NUMPY_CODES, *_NARROW_FLOATS])}
_ON_DISK = (
    ("given", "weights"),
    ("given", "steps"),
)  # The arrays under these keys are as large as the model.
_FORMAT = "jaxgrad recording"
_HEADER = "recording.json"


class RecordingError(ValueError):
    """A file cannot be read as a recording."""


def _encode(node: Any, arrays: dict[object, tuple[int, Any]]) -> Any:
    """`arrays` gets each array with its index.

    One on disk that comes again, as a frozen weight does, has one.
    """
    if isinstance(node, np.ndarray | OnDisk) and node.dtype.name in _DTYPES:
        index, _ = arrays.setdefault(node if isinstance(node, OnDisk) else object(), (len(arrays), node))
        return {"array": index, "dtype": node.dtype.name, "shape": node.shape}
    if type(node) is dict:
        return {"dict": [[_encode(key, arrays), _encode(value, arrays)] for key, value in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(child, arrays) for child in node]}
    if isinstance(node, float):  # As text, which has room for inf and NaN.
        return {"float": repr(float(node))}
    if isinstance(node, complex):
        return {"complex": repr(complex(node))}
    if node is None or isinstance(node, int | str):
        return node
    raise TypeError(
        "a recording can hold arrays, numbers, strings, dicts, lists and tuples, but no "
        f"{type(node).__name__}"
    )


def write(path: str | os.PathLike[str], content: Any) -> None:
    arrays: dict[object, tuple[int, Any]] = {}
    header = json.dumps({"format": _FORMAT, "version": VERSIONS[-1], "content": _encode(content, arrays)})
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "x") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), header)
        for i, array in arrays.values():
            native = np.asarray(array, array.dtype.newbyteorder("="))
            archive.writestr(zipfile.ZipInfo(f"arrays/{i}"), as_bytes(native))


class _Budget:
    """The memory that reading one file may still take. It is asked before the memory is taken."""

    def __init__(self, path: str | os.PathLike[str], limit: int) -> None:
        self.path = path
        self.limit = limit
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise RecordingError(
                f"{self.path} needs at least {self.spent:,} bytes of memory, which is over the limit of "
                f"{self.limit:,}: raise max_bytes if you trust it"
            )


class _Directory(io.FileIO):
    """A file whose reads are charged to `budget` while there is one. `ZipFile` lists all members at once."""

    budget: _Budget | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        if self.budget is not None and size is not None and size > 0:
            self.budget.spend(_DIRECTORY_COST * size)
        return super().read(size)


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, budget: _Budget) -> None:
        self.path = budget.path
        self.archive = archive
        self.budget = budget
        self._disk = Disk()
        self._on_disk: dict[str, Any] = {}

    def member(self, name: str, size: int) -> bytearray:
        """Never unpacks more than `size` bytes, whatever the archive claims."""
        self.budget.spend(size)
        if self.archive.getinfo(name).file_size != size:
            raise ValueError(f"{name} does not have the {size} bytes that its shape needs")
        if self.archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} has an unknown compression")
        data = bytearray(size)
        with self.archive.open(name) as stream:
            for start in range(0, size, 1 << 18):
                part = memoryview(data)[start : start + (1 << 18)]
                part[:] = stream.read(len(part))
        return data

    def _array(self, name: str, shape: list[int], dtype: np.dtype, may_use_disk: bool) -> Any:
        size = math.prod(shape) * dtype.itemsize
        key = f"{name}, {shape}, {dtype}"
        if key in self._on_disk:
            return self._on_disk[key]
        array = np.frombuffer(self.member(name, size), dtype).reshape(shape)
        # Only what is not compressed, so that it takes no more room on disk than the file does.
        if not may_use_disk or self.archive.getinfo(name).compress_size < size:
            return array
        kept = self._disk.keep(array)
        if isinstance(kept, OnDisk):
            self._on_disk[key] = kept
            self.budget.spent -= size
        return kept

    def decode(self, node: Any, keys: tuple[Any, ...] = ()) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            dtype = _DTYPES[node["dtype"]]
            shape = [int(n) for n in node["shape"]]
            if min(shape, default=0) < 0:
                raise ValueError(f"an array has the shape {shape}")
            may_use_disk = keys[:2] in _ON_DISK and "calls" not in keys
            return self._array(f"arrays/{node['array']}", shape, dtype, may_use_disk)
        ((kind, body),) = node.items()
        if kind == "dict":
            return {self.decode(key): self.decode(value, (*keys, key)) for key, value in body}
        if kind == "list":
            return [self.decode(child, keys) for child in body]
        if kind == "tuple":
            return tuple(self.decode(child, keys) for child in body)
        return {"float": float, "complex": complex}[kind](body)

    def content(self) -> tuple[Any, int]:
        header = None
        if _HEADER in self.archive.namelist():
            size = self.archive.getinfo(_HEADER).file_size
            self.budget.spend((_TEXT_COST - 1) * size)
            text = self.member(_HEADER, size)
            self.budget.spend(_VALUE_COST * sum(map(text.count, b"[{,:")))
            header = json.loads(text)
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise RecordingError(f"{self.path} is a zip archive, but not a jaxgrad recording")
        if header["version"] not in VERSIONS:
            raise RecordingError(
                f"{self.path} has format version {header['version']}, and this jaxgrad reads up "
                f"to {VERSIONS[-1]}: upgrade it"
            )
        return self.decode(header["content"]), header["version"]


def read(path: str | os.PathLike[str], max_bytes: int) -> tuple[Any, int]:
    """Return the content, and the version of the format."""
    with _Directory(path) as file:
        file.budget = budget = _Budget(path, max_bytes)
        try:
            with zipfile.ZipFile(file) as archive:
                file.budget = None
                return _Reader(archive, budget).content()
        except (RecordingError, DiskError):
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            ArithmeticError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise RecordingError(f"{path} is truncated, damaged or no recording") from error
