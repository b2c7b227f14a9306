"""Separating the user's own lines from the frameworks', in a stack of calls.

From the innermost frame outwards, the stack of an operation in a model looks like this:

    jax/_src/lax/lax.py      dot_general       a framework
    flax/nnx/nn/linear.py    Linear.__call__   a framework: its outermost frame names the operation
    model.py                 Block.__call__    the user's line, which a report shows
    model.py                 Model.__call__    the user's too: a caller
    jaxgrad/parity/...                         the check, which has started the model
    test_port.py             test_port         the user's, but outside the model
"""

import functools
import importlib.util
import inspect
import linecache
import os
import pathlib
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxgrad._bridge.torch_internals import ENGINE
from jaxgrad.parity._jax_internals import Equation, source_instructions, source_lines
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
# A frame in these has called the user's model, unless it is also in `_TRACERS`.
_STARTERS = _CHECKS, str(pathlib.Path(__file__).parents[2] / "_bridge" / "models.py")
# These are called from inside the model, by hooks and dispatch modes.
_TRACERS = tuple(
    os.path.join(_CHECKS, *name)
    for name in (
        ["_cause"],
        ["_float64"],
        ["_draws"],
        ["_loop", "shadows.py"],
        ["_loop", "step_tracer.py"],
        ["_loop", "torch_side.py"],
    )
)


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str
    """With its class."""


def current_frames() -> Iterator[StackFrame]:
    """Yield the stack, the innermost frame first, and up to autograd's engine if that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != ENGINE:
        yield StackFrame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
        frame = frame.f_back


def frames_of(*eqns: Equation | None) -> Iterator[StackFrame]:
    """Yield the frames of a JAX equation and of its callers. Each ends at the `jit` or `scan` around it."""
    for eqn in filter(None, eqns):
        for file, line, function in source_lines(eqn):
            yield StackFrame(file, line, function)


@functools.cache
def _folder_of(package: str) -> str | None:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # The program has blocked its import.
        return None
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else None


def is_in_packages(file: str, packages: Iterable[str]) -> bool:
    return file.startswith(tuple(filter(None, map(_folder_of, packages))))


@functools.cache
def is_users(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen ")) and "-packages" not in file
    return not is_standard and not is_in_packages(file, _FRAMEWORKS)


def _source_line(file: str, line: int) -> str:
    linecache.checkcache(file)  # The user may have edited the file since an earlier check.
    return linecache.getline(file, line).strip()


class Stack(NamedTuple):
    """A stack of calls, cut at the innermost line of the user's."""

    user: StackFrame | None
    called: list[StackFrame]
    """The frameworks' frames inside the model, the outermost first."""
    is_outside: bool
    """The line only started the check: the model has none of the user's here."""

    @classmethod
    def of(cls, frames: Iterable[StackFrame]) -> "Stack":
        """`frames` has the innermost first."""
        called: list[StackFrame] = []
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
        code = "" if self.is_outside else _source_line(file, line)
        return Location(file, line, function.rpartition(".")[2], operation, code)


def callers_in(frames: Iterable[StackFrame]) -> list[Location]:
    """Return the user's lines around their innermost one, up to where the check calls their code."""
    own = []
    for frame in frames:
        if frame.file.startswith(_STARTERS) and not frame.file.startswith(_TRACERS):
            break
        if is_users(frame.file):
            own.append(frame)
    return [
        Location(file, line, function.rpartition(".")[2], "call", _source_line(file, line))
        for file, line, function in own[1:]
    ]


def code_of(*eqns: Equation) -> tuple[tuple[types.CodeType, int], ...]:
    """Return the instructions of Python that made a JAX equation, out to the user's innermost one."""
    instructions = []
    for eqn in eqns:
        for code, offset in source_instructions(eqn):
            instructions.append((code, offset))
            if is_users(code.co_filename):
                return tuple(instructions)
    return tuple(instructions)
