"""The file format of recordings (see docs/formats.md): a zip of one JSON document and raw arrays."""

import json
import math
import os
import pathlib
import uuid
import zipfile
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

VERSION = 1
MAX_BYTES = 2 << 30
_MAX_HEADER_BYTES = 64 << 20
_FORMAT, _HEADER = "jaxgrad recording", "recording.json"


class RecordingError(ValueError):
    """A file cannot be read as a recording."""


def _encode(node: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(node, np.ndarray) and (jnp.issubdtype(node.dtype, jnp.number) or node.dtype.kind == "b"):
        arrays.append(node.astype(node.dtype.newbyteorder("="), copy=False))
        return {"array": len(arrays) - 1, "dtype": node.dtype.name, "shape": node.shape}
    if type(node) is dict:
        return {"dict": [[_encode(key, arrays), _encode(value, arrays)] for key, value in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(child, arrays) for child in node]}
    if isinstance(node, float | complex):  # As text, which has room for inf and NaN.
        return {"complex": repr(complex(node))} if isinstance(node, complex) else {"float": repr(float(node))}
    if node is None or isinstance(node, int | str):
        return node
    raise TypeError(
        "a recording can hold arrays, numbers, strings, dicts, lists and tuples, but no "
        f"{type(node).__name__}"
    )


def write(path: str | os.PathLike[str], content: Any) -> None:
    path, arrays = pathlib.Path(path), list[np.ndarray]()
    header = json.dumps({"format": _FORMAT, "version": VERSION, "content": _encode(content, arrays)})
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_HEADER), header)
                for i, array in enumerate(arrays):
                    archive.writestr(zipfile.ZipInfo(f"arrays/{i}"), array.tobytes())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class _Reader:
    def __init__(self, path: Any, archive: zipfile.ZipFile, max_bytes: int) -> None:
        self.path, self.archive, self.max_bytes, self.spent = path, archive, max_bytes, 0
        self.check_size(sum(member.file_size for member in archive.infolist()), max_bytes)

    def check_size(self, size: int, limit: int) -> None:
        if size > limit:
            raise RecordingError(f"{self.path} declares {size:,} bytes, which is over the limit of {limit:,}")

    def member(self, name: str, size: int) -> bytes:
        """Never unpacks more than `size` bytes, whatever the archive claims."""
        self.spent += size
        self.check_size(self.spent, self.max_bytes)
        if self.archive.getinfo(name).file_size != size:
            raise ValueError(f"{name} does not have the {size} bytes that its shape needs")
        if self.archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} has an unknown compression")
        with self.archive.open(name) as stream:
            return stream.read(size)

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            dtype, shape = jnp.dtype(str(node["dtype"])), [int(n) for n in node["shape"]]
            if not (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b") or min(shape, default=0) < 0:
                raise ValueError(f"an array has the dtype {dtype} and the shape {shape}")
            data = self.member(f"arrays/{node['array']}", math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape).copy()
        ((kind, body),) = node.items()
        if kind == "dict":
            return {self.decode(key): self.decode(value) for key, value in body}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self.decode, body))
        return {"float": float, "complex": complex}[kind](body)

    def content(self) -> Any:
        header = None
        if _HEADER in self.archive.namelist():
            size = self.archive.getinfo(_HEADER).file_size
            self.check_size(size, _MAX_HEADER_BYTES)
            header = json.loads(self.member(_HEADER, size))
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise RecordingError(f"{self.path} is a zip archive, but not a jaxgrad recording")
        if header["version"] != VERSION:
            raise RecordingError(
                f"{self.path} has format version {header['version']}, and this jaxgrad reads {VERSION}: "
                "upgrade it"
            )
        return self.decode(header["content"])


def read(path: str | os.PathLike[str], max_bytes: int) -> Any:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _Reader(path, archive, max_bytes).content()
        except RecordingError:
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
            raise RecordingError(f"{path} is truncated, damaged or no recording ({error})") from error
