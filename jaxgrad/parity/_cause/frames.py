"""Telling the user's own lines from the frameworks', in a stack of calls."""

import functools
import importlib.util
import inspect
import linecache
import os
import pathlib
import sysconfig
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxgrad._bridge.torch_internals import ENGINE
from jaxgrad.parity._judge.finding import Location

# Libraries of models, such as transformers, are not among them: their lines are what is being ported.
_FRAMEWORKS = (
    "torch",
    "jax",
    "jaxlib",
    "flax",
    "equinox",
    "optax",
    "numpy",
    "einops",
    "jaxgrad",
    "torch_ref",
)
_CHECKS = str(pathlib.Path(__file__).parents[1]) + os.sep
_STARTERS = _CHECKS, str(pathlib.Path(__file__).parents[2] / "_bridge" / "models.py")
_TRACERS = tuple(
    os.path.join(_CHECKS, *name)
    for name in (
        ["_cause"],
        ["_float64"],
        ["_draws"],
        ["_loop", "shadows.py"],
        ["_loop", "torch_side.py"],
    )
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    """With its class."""


def current_frames() -> Iterator[Frame]:
    """Yield the stack, the innermost frame first, and up to autograd's engine if that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != ENGINE:
        yield Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
        frame = frame.f_back


def frames_of(*eqns: Any) -> Iterator[Frame]:
    """Yield the frames of a JAX equation and of its callers. Each ends at the `jit` or `scan` around it."""
    for eqn in filter(None, eqns):
        for frame in getattr(eqn.source_info.traceback, "frames", ()):
            yield Frame(frame.file_name, frame.line_num, frame.function_name)


@functools.cache
def folder_of(package: str) -> str | None:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # The program has blocked its import.
        return None
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else None


@functools.cache
def is_users(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen ")) and "-packages" not in file
    return not (is_standard or file.startswith(tuple(filter(None, map(folder_of, _FRAMEWORKS)))))


class Stack(NamedTuple):
    """A stack of calls, cut at the innermost line of the user's."""

    user: Frame | None
    called: list[Frame]
    """The frameworks' frames inside the model, the outermost first."""
    is_outside: bool
    """The line only started the check: the model has none of the user's here."""

    @classmethod
    def of(cls, frames: Iterable[Frame]) -> "Stack":
        """`frames` has the innermost first."""
        called: list[Frame] = []
        is_outside = False
        for frame in frames:
            if is_users(frame.file):
                return cls(frame, called, is_outside)
            if frame.file.startswith(_STARTERS):
                is_outside |= not frame.file.startswith(_TRACERS)
            elif not is_outside:
                called.insert(0, frame)
        return cls(None, called, is_outside)

    def location(self, operation: str) -> Location | None:
        if self.user is None:
            return None
        file, line, function = self.user
        code = "" if self.is_outside else linecache.getline(file, line).strip()
        return Location(file, line, function.rpartition(".")[2], operation, code)


def callers_in(frames: Iterable[Frame]) -> list[Location]:
    """Return the user's lines around their innermost one, up to where the check calls their code."""
    own = []
    for frame in frames:
        if frame.file.startswith(_STARTERS) and not frame.file.startswith(_TRACERS):
            break
        if is_users(frame.file):
            own.append(frame)
    return [
        Location(file, line, function.rpartition(".")[2], "call", linecache.getline(file, line).strip())
        for file, line, function in own[1:]
    ]


def code_of(*eqns: Any) -> tuple[tuple[Any, int], ...]:
    """Return the instructions of Python that made a JAX equation, out to the user's innermost one."""
    code = []
    for eqn in eqns:
        if eqn.source_info.traceback is not None:
            for function, offset in zip(*eqn.source_info.traceback.raw_frames(), strict=True):
                code.append((function, offset))
                if is_users(function.co_filename):
                    return tuple(code)
    return tuple(code)
