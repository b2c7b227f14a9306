"""What a check needs of memory, and what it says when there is too little."""

import contextlib
import ctypes
import errno
import math
import pathlib
import platform
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxgrad._bridge.disk import DiskError

_ADVICE = (
    "Check a model that is cut to its first layers, give it a smaller batch, or run the two sides in "
    "separate processes with record_model and replay, or with run.save"
)
_SHARING = (
    "JAX takes most of a GPU's memory unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set before it starts"
)
# torch on a CPU and XLA raise a plain RuntimeError.
_EXHAUSTED = re.compile(r"can't allocate memory|[Oo]ut of memory|RESOURCE_EXHAUSTED|std::bad_alloc")
_COMPILER = 300 << 20  # What XLA takes to compile a large model.


def _number(path: str, label: str = "") -> float:
    """Return the number after `label` in a file of Linux's, or infinity if there is none."""
    file = pathlib.Path(path)
    match = re.search(rf"^{label}\s*(\d+)( kB)?", file.read_text(), re.MULTILINE) if file.exists() else None
    return int(match[1]) * (1024 if match[2] else 1) if match else math.inf


def free_memory() -> float:
    """Return the least of what the machine has, what the container may take, and what the process may."""
    limits = [
        (_number("/proc/meminfo", "MemAvailable:"), 0.0),
        (_number("/sys/fs/cgroup/memory.max"), _number("/sys/fs/cgroup/memory.stat", "anon")),
        (_number("/proc/self/limits", "Max address space"), _number("/proc/self/status", "VmSize:")),
        (_number("/proc/self/limits", "Max data size"), _number("/proc/self/status", "VmData:")),
    ]
    return min((limit - used for limit, used in limits if limit < math.inf), default=math.inf)


class Sizes(NamedTuple):
    """Of some tensors, in bytes as float32."""

    total: int
    largest: int

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> "Sizes":
        sizes = [4 * math.prod(x.shape) for x in {id(x): x for x in tensors}.values()]
        return cls(sum(sizes), max(sizes, default=0))

    @property
    def working_room(self) -> int:
        """How much of a float64 run stays in memory. The rest waits on disk."""
        return max(self.total // 4, 32 << 20)


def trim_heap() -> None:
    """glibc keeps what is freed for the thread that had it, so each stage would add to the last."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def reserve(name: str, memory: float, disk: float) -> str:
    """Refuse a check that cannot fit. Return the title for its progress."""
    memory += min(memory, _COMPILER)
    if memory > (free := free_memory()):
        raise MemoryError(f"{name} needs about {_gib(memory)} of memory, and {_gib(free)} is free. {_ADVICE}")
    if disk > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise DiskError(
            errno.ENOSPC,
            f"{name} needs about {_gib(disk)} in {tempfile.gettempdir()}, and {_gib(free)} is free: make "
            "room there, or set TMPDIR to a folder on a larger disk",
        )
    return f"{name}, in about {_gib(memory)}"


def is_exhaustion(error: BaseException) -> bool:
    is_system_error = isinstance(error, OSError) and error.errno == errno.ENOMEM
    is_framework_error = isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))
    is_on_a_gpu = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError | DiskError) or is_system_error or is_framework_error or is_on_a_gpu


def raise_if_exhausted(error: BaseException) -> None:
    """Raise a lack of memory again, since going on without float64 would make the verdict vaguer."""
    if is_exhaustion(error):
        raise error


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's own, for a GPU, which programs may catch.
            if _SHARING not in getattr(error, "__notes__", ()):
                error.add_note(_SHARING)
        elif is_exhaustion(error) and not isinstance(error, DiskError) and _ADVICE not in str(error):
            raise MemoryError(f"the check ran out of memory. {_ADVICE}") from error
        raise
