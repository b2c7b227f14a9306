"""Putting back the Python side of an optimizer after a step: its containers, attributes and random state."""

import collections
import contextlib
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

Undo = Callable[[], object]
# How many objects away from an optimizer or a hook to look. A hook may lead to a whole trainer.
_REACH = 3


def _refill(container: Any, items: list[Any]) -> None:
    now = list(container)
    if len(now) != len(items) or any(map(operator.is_not, now, items)):
        container.clear()
        if isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)


def _restore(mapping: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if len(mapping) != len(keys) or any(map(operator.is_not, (*mapping, *mapping.values()), keys + values)):
        mapping.clear()
        for key, value in zip(keys, values, strict=True):
            mapping[key] = value


def _reset(cls: type, name: str, value: Any) -> None:
    if vars(cls).get(name) is not value:
        setattr(cls, name, value)


def _captured(fn: types.FunctionType) -> tuple[list[Undo], list[Any]]:
    """The variables that a hook can change: those of its closure, and the globals that it names."""
    undos = list[Undo]()
    values = list(fn.__defaults__ or ())
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
            undos.append(functools.partial(setattr, cell, "cell_contents", values[-1]))
    named = {name: fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__}
    return [*undos, functools.partial(fn.__globals__.update, named)], [*values, *named.values()]


def _record(thing: Any) -> tuple[list[Undo], Iterable[Any]]:
    """How to put `thing` back as it is now, and what it leads to."""
    if isinstance(thing, dict):
        values = list(thing.values())
        return [functools.partial(_restore, thing, list(thing), values)], values
    if isinstance(thing, list | set | collections.deque):
        return [functools.partial(_refill, thing, list(thing))], list(thing)
    if isinstance(thing, tuple):
        return [], thing
    if isinstance(thing, torch.Generator):
        return [functools.partial(thing.set_state, thing.get_state())], ()
    if isinstance(thing, np.random.RandomState):
        return [functools.partial(thing.set_state, thing.get_state())], ()
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return [functools.partial(thing.setstate, thing.getstate())], ()
    if isinstance(thing, np.random.Generator):
        return [functools.partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)], ()
    if isinstance(thing, np.ndarray) and thing.flags.writeable and not isinstance(thing, np.memmap):
        return [functools.partial(np.copyto, thing, thing.copy())], ()
    if isinstance(thing, types.FunctionType):
        return _captured(thing)
    if isinstance(thing, types.MethodType):
        return [], [thing.__self__]
    if isinstance(thing, functools.partial):
        return [], [thing.func, thing.args, thing.keywords]
    if isinstance(thing, torch.optim.Optimizer):
        # A subclass may keep state in its class attributes.
        subclasses = [cls for cls in type(thing).__mro__ if not cls.__module__.startswith("torch.")]
        return [], [vars(thing), *subclasses]
    if isinstance(thing, type) and issubclass(thing, torch.optim.Optimizer):
        shared = {name: value for name, value in vars(thing).items() if not name.startswith("__")}
        return [functools.partial(_reset, thing, *item) for item in shared.items()], shared.values()
    # The standard library's objects, such as queues and loggers, may be in use by other threads.
    is_theirs = type(thing).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    if isinstance(thing, type) or (is_theirs and not isinstance(thing, types.SimpleNamespace)):
        return [], ()
    return [], [getattr(thing, "__dict__", None)]


@contextlib.contextmanager
def random_states_undone() -> Iterator[None]:
    """On leaving, the global generators of Python, NumPy and torch are as they were."""
    with contextlib.ExitStack() as undos:
        undos.callback(random.setstate, random.getstate())
        undos.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undos.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undos.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextlib.contextmanager
def objects_undone(*roots: Any) -> Iterator[None]:
    """On leaving, what can be reached from `roots` is as it was, except for the contents of tensors."""
    undos: list[Undo] = []
    seen = dict[int, Any]()
    waiting = collections.deque((root, 0) for root in roots)
    while waiting:
        thing, distance = waiting.popleft()
        if id(thing) in seen or isinstance(thing, str | int | float | None):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, torch.optim.Optimizer):
            distance = 0
        elif not isinstance(thing, dict | list | tuple | set | collections.deque):  # Containers cost no step.
            distance += 1
        if distance <= _REACH:
            own, others = _record(thing)
            undos += own
            waiting.extend((other, distance) for other in others)
    try:
        yield
    finally:
        for undo in undos:
            undo()
