"""What a step keeps outside its arguments, such as a key in a global variable.

    def train_step(model, optimizer, batch):
        global key
        key, subkey = jax.random.split(key)
        update(model, optimizer, batch, subkey)

This is right as the user runs it. But the check traces all of `train_step`, which would leave a tracer in
`key`. So the variables that the step can reach are noted before it is traced, and any with a tracer
is put back afterwards. The tracers become further results of the program. Once that has run, their values
are written to the variables, so that the next step gets the next key. In the end, all get their first values
back.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._params import PyTree
from jaxgrad.parity._cause.frames import is_users

_DEEPEST = 8
_LONGEST = 256  # A longer container holds data. Only what is added to it is looked at.
_ABSENT = object()
# NNX refuses to change these under a trace that they were not made in, so the step is given copies.
_NNX_COUNTERS = (nnx.Rngs, nnx.RngStream, nnx.Metric)


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An entry of a dict or of a list, or the content of a closure's cell."""

    holder: Any
    name: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, types.CellType):
            with contextlib.suppress(ValueError):  # It is empty.
                return self.holder.cell_contents
            return _ABSENT
        with contextlib.suppress(LookupError):
            return self.holder[self.name]
        return _ABSENT

    def set(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif value is _ABSENT:
            del self.holder[self.name]
        else:
            self.holder[self.name] = value


def _global_names(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _global_names(constant)
    return names


def _has_tracer(value: object) -> bool:
    if isinstance(value, jax.core.Tracer):
        return True
    if isinstance(value, dict):  # JAX would sort its keys, which need not be possible.
        return any(map(_has_tracer, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_tracer, value))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


class _Reachable:
    """The variables that a function can reach through its closure, its globals and its objects.

    Attributes:
        values: Of each variable, when it was found.
        lengths: Each list and dict, with how many entries it had.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.values: dict[Variable, Any] = {}
        self.lengths: list[tuple[Any, int]] = []
        self._seen: set[object] = set()
        self._names: set[str] = set()
        """All that the functions so far look up, as globals or as attributes."""
        level: list[Any] = [function]
        for _ in range(_DEEPEST):
            level = [child for value in level if self._is_new(id(value)) for child in self._children(value)]

    def _is_new(self, identity: object) -> bool:
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new

    def _noted(self, holder: Any, names: Any) -> list[Any]:
        variables = [Variable(holder, name) for name in names if self._is_new((id(holder), name))]
        self.values |= {variable: variable.get() for variable in variables}
        return [self.values[variable] for variable in variables]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        children = [*(function.__defaults__ or ()), vars(function)]
        for cell in function.__closure__ or ():
            children += self._noted(cell, [None])
        if is_users(function.__code__.co_filename):
            names = _global_names(function.__code__)
            self._names |= names
            children += self._noted(function.__globals__, names)
        return children

    def _of_container(self, container: dict[Any, Any] | list[Any]) -> list[Any]:
        self.lengths.append((container, len(container)))
        if len(container) > _LONGEST:
            return []
        return self._noted(
            container, list(container if isinstance(container, dict) else range(len(container)))
        )

    def _children(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value)
        if issubclass(kind, dict | list):
            return self._of_container(value)
        if issubclass(kind, tuple):
            return list(value[:_LONGEST])
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is types.ModuleType:
            return self._noted(vars(value), self._names & vars(value).keys()) if _is_users(value) else []
        return _parts_of_object(value)

    def drop_added_tracers(self) -> None:
        """A step may log its loss to a list or a dict."""
        for container, length in self.lengths:
            if isinstance(container, list):
                container[length:] = [x for x in container[length:] if not _has_tracer(x)]
            elif len(container) > length:
                for name in list(container)[length:]:
                    if _has_tracer(container[name]):
                        del container[name]


def _parts_of_object(value: object) -> list[Any]:
    """Return the attributes and the methods of an object, if its class is the user's and not a model."""
    kind = type(value)
    is_users_own = kind is types.SimpleNamespace or _is_users(sys.modules.get(kind.__module__))
    if not is_users_own or issubclass(kind, nnx.Module) or not hasattr(value, "__dict__"):
        return []
    methods = [x for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    return [vars(value), *methods]


def _is_users(module: types.ModuleType | None) -> bool:
    """A script or a notebook may have no module, or one without a file."""
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return file is not None and is_users(file)


def _untraced(generator: Iterator[Any]) -> Iterator[Any]:
    """A generator's own variables cannot be put back, so it computes real values even under a trace."""
    while True:
        with jax.ensure_compile_time_eval():
            value = next(generator, _ABSENT)
        if value is _ABSENT:
            return
        yield value


def _stand_in(value: Any) -> Any:
    if isinstance(value, _NNX_COUNTERS):
        return nnx.clone(value)
    return _untraced(value) if isinstance(value, types.GeneratorType) else value


def _still_valid(value: PyTree) -> PyTree | None:
    """Return a copy, or None if it has other things than arrays, or a tracer of a trace that has ended."""
    with contextlib.suppress(jax.errors.UnexpectedTracerError, TypeError, ValueError):
        return jax.tree.map(jnp.copy, value)
    return None


@contextlib.contextmanager
def catching_tracers(function: Callable[..., object]) -> Iterator[dict[Variable, PyTree]]:
    """Undo each assignment of a tracer that `function` makes in the block.

    Returns:
        A context manager that gives a dict. After the block it has what those variables had been given.
    """
    reachable = _Reachable(function)
    stand_ins = {id(value): _stand_in(value) for value in reachable.values.values()}
    for variable, value in reachable.values.items():
        if stand_ins[id(value)] is not value:
            variable.set(stand_ins[id(value)])
    caught: dict[Variable, PyTree] = {}
    try:
        yield caught
    finally:
        reachable.drop_added_tracers()
        for variable, before in reachable.values.items():
            now = variable.get()
            if now is before:
                continue
            has_tracer = _has_tracer(now)
            if has_tracer and (valid := _still_valid(now)) is not None:
                caught[variable] = valid
            if has_tracer or now is stand_ins[id(before)]:
                variable.set(before)


Lend = Callable[[Variable, PyTree], None]


@contextlib.contextmanager
def lending() -> Iterator[Lend]:
    """Give a function that sets a variable until the block ends."""
    with contextlib.ExitStack() as stack:

        def lend(variable: Variable, value: PyTree) -> None:
            stack.callback(variable.set, variable.get())
            variable.set(jax.tree.map(jnp.asarray, value))

        yield lend
