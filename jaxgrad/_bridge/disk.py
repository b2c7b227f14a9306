"""Arrays that wait in a temporary file, so that a check of a large model fits in memory."""

import collections
import math
import mmap
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from jaxgrad._bridge.devices import aligned_zeros

_SMALL = 1 << 12  # Bytes. The handle of such an array would take about as much memory.


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class DiskError(OSError):
    """The temporary file could not be written."""


class Disk:
    """One file with no name, which the system removes once nothing uses it, even if the process is killed."""

    def __init__(self) -> None:
        self._file: Any = None
        self._lock = threading.Lock()
        self._end = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        """The places that can be used again, by their size. A model has few different sizes."""

    def _write(self, data: memoryview, offset: int) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def keep(self, array: np.ndarray) -> Any:
        """A copy: an `OnDisk`, or an array if it is small. `np.asarray` reads either."""
        if array.nbytes < _SMALL:
            return np.array(array)
        room = -(-array.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        with self._lock:
            offset = self._free[room].pop() if self._free[room] else self._end
            self._end = max(self._end, offset + room)
            try:
                self._write(as_bytes(array), offset)
            except OSError as error:
                raise DiskError(
                    error.errno,
                    f"{error.strerror}, after {offset / 2**30:.1f} GiB of a check's temporary data in "
                    f"{tempfile.gettempdir()}: make room there, or set TMPDIR to a folder on a larger disk",
                ) from error
        kept = OnDisk(self, offset, array.shape, array.dtype)
        weakref.finalize(kept, self._free[room].append, offset)
        return kept

    def read(self, offset: int, into: np.ndarray) -> np.ndarray:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(as_bytes(into))
        return into

    def mapped(self, offset: int, size: int) -> mmap.mmap:
        """Writing to it does not change the file."""
        return mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)


class OnDisk:
    """Each `np.asarray` of it reads it anew."""

    def __init__(self, disk: Disk, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.disk = disk
        self.offset = offset
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.disk.read(self.offset, aligned_zeros(self.shape, self.dtype)), dtype)

    def __getitem__(self, layer: int) -> np.ndarray:
        """One layer of a stack, without reading the others."""
        part = aligned_zeros(self.shape[1:], self.dtype)
        return self.disk.read(self.offset + range(self.shape[0])[layer] * part.nbytes, part)

    def __reduce__(self) -> Any:
        return np.array, (np.asarray(self),)


def loaded(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, OnDisk) else x
