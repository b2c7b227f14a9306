"""What a check needs of memory, and what it says when there is too little or a device fails."""

import contextlib
import ctypes
import errno
import gc
import math
import pathlib
import platform
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jaxgrad._bridge.disk import DiskError

_ADVICE = (
    "Check a model that is cut to its first layers, give it a smaller batch, or run the two sides in "
    "separate processes with record_model and replay, or with run.save"
)
_SHARING = (
    "JAX takes most of a GPU's memory unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set before it starts"
)
# XLA, torch on a CPU, and the libraries that torch calls on a GPU all raise a plain RuntimeError. So only
# its text says what has happened.
_EXHAUSTED = re.compile(
    r"can't allocate memory|[Oo]ut of memory|RESOURCE_EXHAUSTED|std::bad_alloc"
    r"|ALLOC(ATION)?_FAILED|OUT_OF_MEMORY"
)
_OF_A_DEVICE = re.compile(
    r"\b(CUDA|HIP|cuDNN|cuBLAS|cuFFT|cuSOLVER|cuSPARSE|MIOpen|NCCL|Triton)( \w+)? error"
    r"|\b(CU|HIP)[A-Z]+_(STATUS|ERROR)_|unable to find (an engine|a valid cuDNN)",
    re.IGNORECASE,
)
_NO_KERNEL = re.compile(r"NOT_SUPPORTED|unable to find an engine")
_MOST_COPIES = 12  # No check needs more than so many times the weights.
_COMPILER = 300 << 20  # What XLA takes to compile a large model.


def _read_bytes(path: str, label: str = "") -> float:
    """Return the number after `label` in a file of Linux's, or infinity if there is none."""
    file = pathlib.Path(path)
    match = re.search(rf"^{label}\s*(\d+)( kB)?", file.read_text(), re.MULTILINE) if file.exists() else None
    return int(match[1]) * (1024 if match[2] else 1) if match else math.inf


def free_memory() -> float:
    """Return the least of what the machine has, what the container may take, and what the process may."""
    limits = [
        (_read_bytes("/proc/meminfo", "MemAvailable:"), 0.0),
        (_read_bytes("/sys/fs/cgroup/memory.max"), _read_bytes("/sys/fs/cgroup/memory.stat", "anon")),
        (_read_bytes("/proc/self/limits", "Max address space"), _read_bytes("/proc/self/status", "VmSize:")),
        (_read_bytes("/proc/self/limits", "Max data size"), _read_bytes("/proc/self/status", "VmData:")),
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
    def least_room(self) -> int:
        """How much of a float64 run stays in memory even if that is short. The rest waits on disk."""
        return max(self.total // 4, 32 << 20)

    @property
    def working_room(self) -> int:
        """How much stays in memory now: a quarter of what the rest of a check could not need."""
        spare = free_memory() - _MOST_COPIES * self.total
        if not math.isfinite(spare):  # Only Linux says what is free.
            return self.least_room
        return max(self.least_room, int(spare / 4))


def trim_heap() -> None:
    """glibc keeps what is freed for the thread that had it, so each stage would add to the last."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def _with_advice(problem: str, advice: str) -> MemoryError:
    """The error is marked, so that an enclosing `explaining_memory` leaves it as it is."""
    error = MemoryError(f"{problem}. {advice}")
    vars(error)["has_advice"] = True
    return error


def reserve(name: str, memory: float, disk: float) -> str:
    """Refuse a check that cannot fit. Return the title for its progress."""
    memory += min(memory, _COMPILER)
    if memory > free_memory():  # Much may only be left over, as from the loop that was watched.
        gc.collect()
        trim_heap()
    if memory > (free := free_memory()):
        raise _with_advice(f"{name} needs about {_gib(memory)} of memory, and {_gib(free)} is free", _ADVICE)
    if disk > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise DiskError(
            errno.ENOSPC,
            f"{name} needs about {_gib(disk)} in {tempfile.gettempdir()}, and {_gib(free)} is free: make "
            "room there, or set TMPDIR to a folder on a larger disk",
        )
    return f"{name}, in about {_gib(memory)}"


def _is_of_class(error: BaseException, name: str) -> bool:
    """torch is optional, so its classes go by their names."""
    return any(cls.__name__ == name for cls in type(error).__mro__)


def is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, MemoryError | DiskError) or _is_of_class(error, "OutOfMemoryError"):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))


def is_device_error(error: BaseException) -> bool:
    """Return whether an accelerator or one of its libraries has raised this, and not the user's program."""
    if _is_of_class(error, "AcceleratorError"):
        return True
    return isinstance(error, RuntimeError) and bool(_OF_A_DEVICE.search(str(error)))


def is_fatal(error: BaseException) -> bool:
    """Return whether the machine has failed. A library that only lacks a kernel, as for float64, has not."""
    return is_exhaustion(error) or (is_device_error(error) and not _NO_KERNEL.search(str(error)))


def raise_if_fatal(error: BaseException) -> None:
    """Raise a failure of the machine again. A check that went on would cover less than it seems to."""
    if is_fatal(error):
        raise error


def _add_note_once(error: Exception, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskError) or getattr(error, "has_advice", False):
            raise
        if _is_of_class(error, "OutOfMemoryError"):  # torch's own, for a GPU, which programs may catch.
            _add_note_once(error, _SHARING)
        elif is_exhaustion(error):
            is_on_a_gpu = is_device_error(error) or (
                isinstance(error, jax.errors.JaxRuntimeError) and jax.default_backend() == "gpu"
            )
            advice = f"{_SHARING}. {_ADVICE}" if is_on_a_gpu else _ADVICE
            raise _with_advice("the check ran out of memory", advice) from error
        elif is_device_error(error):
            # cuBLAS and cuDNN also report a lack of memory as an internal error, or as a missing algorithm.
            _add_note_once(error, f"If the GPU is full: {_SHARING}")
        raise
