"""Finding the places that a function can reach."""

import argparse
import collections
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxgrad._bridge.models import walk
from jaxgrad.parity._cause.frames import is_users
from jaxgrad.parity._outside.places import (
    CONTAINERS,
    LONGEST,
    ArrayElements,
    Attribute,
    ClassAttributes,
    Container,
    Global,
    Place,
    RandomState,
    State,
)

_DEEPEST = 10  # How many references are followed from a function that the user has written.
# An installed function uses up this much of that depth, or one class would lead to all of transformers.
_THROUGH_INSTALLED = 4
# NNX refuses to change these under a trace that they were not made in, so each call is given copies.
_NNX_OBJECTS = (nnx.Module, nnx.Optimizer, nnx.Variable, nnx.Rngs, nnx.RngStream, nnx.Metric)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CACHED_FUNCTION = type(functools.cache(len))


def _global_names(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _global_names(constant)
    return names


def _is_users(module: types.ModuleType | None) -> bool:
    """A script or a notebook may have no module, or one without a file."""
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return file is not None and is_users(file)


def _is_users_class(kind: type) -> bool:
    return _is_users(sys.modules.get(kind.__module__))


def _is_users_function(value: object) -> bool:
    """An installed library of models counts as the user's code too."""
    return type(value) is types.FunctionType and is_users(value.__code__.co_filename)


def _is_layer(value: object) -> bool:
    """Return whether it is a module of Flax, Equinox or Haiku, or the class of one."""
    kind: Any = value if issubclass(type(value), type) else type(value)
    return any(base.__name__ == "Module" for base in kind.__mro__)


def parts_of_model(model: object) -> list[Any]:
    """Return the classes of its layers and the objects that they hold, which each copy of it shares."""
    if not isinstance(model, _NNX_OBJECTS):
        return [type(model)]
    parts = []
    for _, node in walk(model):
        is_copied = isinstance(node, (*_NNX_OBJECTS, nnx.Pytree, Mapping, list, tuple))
        parts.append(type(node) if is_copied else node)
    return parts


class Reachable:
    """The state that some objects lead to, through closures, globals, attributes and containers.

    Attributes:
        state: As it was found.
        nnx_objects: The outermost ones.
        iterators: Such as a generator of keys.
        caches: The functions under `functools.lru_cache`.
        seen: All that has been reached, by its `id`.
    """

    def __init__(self, roots: list[Any], skips: Callable[[object], bool] = lambda value: False) -> None:
        self.state: State = {}
        self.nnx_objects: list[Any] = []
        self.iterators: list[Iterator[Any]] = []
        self.caches: list[Callable[..., Any]] = []
        self.seen: dict[int, object] = {}
        self._names: set[str] = set()
        """All that the functions so far look up, as globals or as attributes."""
        self._skips = skips
        self._follow(roots)
        # A later function may look up further names in a module, so those are searched until none is new.
        while in_modules := self._new_in_modules():
            self._follow(in_modules)

    def _new_in_modules(self) -> list[Any]:
        modules = [x for x in self.seen.values() if type(x) is types.ModuleType]
        children = [child for module in modules for child in self._of_module(module)]
        return [x for x in children if id(x) not in self.seen and not self._skips(x)]

    def _follow(self, roots: list[Any]) -> None:
        waiting = collections.deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            if id(value) in self.seen or self._skips(value):
                continue
            is_installed = _is_users_function(value) and "-packages" in value.__code__.co_filename
            if _is_users_function(value) and not is_installed:
                depth = 0
            if depth < _DEEPEST:
                self.seen[id(value)] = value
                depth += _THROUGH_INSTALLED if is_installed else 1
                waiting.extend((child, depth) for child in self._children(value))

    def _noted(self, places: Iterable[Place]) -> list[Any]:
        """Return what they hold."""
        children: list[Any] = []
        for place in places:
            if place.identity not in self.state:
                content = place.read()
                self.state[place.identity] = place, content
                children += content.values if len(content.values) <= LONGEST else ()
        return children

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        places: list[Place] = [Attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        places += [Attribute(function, "__defaults__"), Attribute(function, "__kwdefaults__")]
        if is_users(function.__code__.co_filename):
            names = _global_names(function.__code__)
            self._names |= names
            places += [Global(function.__globals__, name) for name in names]
        return [vars(function), *self._noted(places)]

    def _of_class(self, kind: type) -> list[Any]:
        children: list[Any] = []
        for base in filter(_is_users_class, kind.__mro__):
            children += self._noted([ClassAttributes(base)])
            for name, value in vars(base).items():
                if inspect.isfunction(value):
                    children.append(value)
                elif isinstance(value, staticmethod | classmethod):
                    children.append(value.__func__)
                elif isinstance(value, property):
                    children.append(value.fget)
                elif type(value) is _CACHED_FUNCTION:
                    children += self._noted([Attribute(base, name)])
        return children

    def _of_module(self, module: types.ModuleType) -> list[Any]:
        if module is np.random or module is random:
            return self._noted([RandomState(module)])
        if module is np:
            return [np.random] if "random" in self._names else []
        names = self._names & vars(module).keys() if _is_users(module) else set()
        return self._noted(Global(vars(module), name) for name in names)

    def _of_object(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, _NNX_OBJECTS):
            self.nnx_objects.append(value)
            return parts_of_model(value)
        if kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self.iterators.append(value)
            return []
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            return self._noted([RandomState(value)])
        if kind is _CACHED_FUNCTION and _is_users(sys.modules.get(getattr(value, "__module__", ""))):
            self.caches.append(value)
        if not issubclass(kind, _NAMESPACES) and not _is_users_class(kind):
            # `jax.jit` and its like have the user's function here.
            return [getattr(value, "__dict__", {}).get("__wrapped__")] if callable(value) else []
        slots = (
            inspect.getmembers_static(kind, inspect.ismemberdescriptor) if hasattr(kind, "__slots__") else []
        )
        in_slots = self._noted(Attribute(value, name) for name, _ in slots if not name.startswith("__"))
        return [kind, getattr(value, "__dict__", None), *in_slots]

    def _children(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value)
        if kind in CONTAINERS:
            return self._noted([Container(value)])
        if issubclass(kind, CONTAINERS):  # It may have attributes too.
            return self._noted([Container(value)]) + self._of_object(value)
        if issubclass(kind, tuple):
            return list(value[:LONGEST])
        if kind is np.ndarray:
            may_be_state = value.flags.writeable and value.size <= LONGEST and not value.dtype.hasobject
            return self._noted([ArrayElements(value)] if may_be_state else [])
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is types.BuiltinMethodType:  # Such as the `append` of a list.
            return [value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is types.ModuleType:
            return self._of_module(value)
        if issubclass(kind, type):
            return self._of_class(value)
        return self._of_object(value)


def reached_outside_layers(function: object) -> list[object]:
    """Return all that the function can reach without going through a layer."""
    return list(Reachable([function], skips=_is_layer).seen.values())


def reached_with_model(function: object, model: object) -> list[object]:
    """Return all that the function or the model can reach."""
    return list(Reachable([function, *parts_of_model(model)]).seen.values())
