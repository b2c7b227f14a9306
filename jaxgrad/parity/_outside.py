"""What the user's JAX code keeps outside its arguments, such as a key in a global variable.

    def train_step(model, optimizer, batch):
        global key
        key, subkey = jax.random.split(key)
        update(model, optimizer, batch, subkey)

This is right as the user runs it. But a check calls it many times, and traces all of it, which would leave a
tracer in `key`. So `Isolated` notes all that the function can reach before each call, and puts it back
afterwards. Every call then starts from the same state, and the check leaves no trace.

A loop has to go on from where its last step has left that state. So what a call has changed is kept, and its
tracers become further results of the program. Once that has run, `advanced` gives the function that starts
from there.
"""

import abc
import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._bridge.models import is_array, walk
from jaxgrad.parity._cause.frames import is_users
from jaxgrad.parity._jax_internals import is_of_current_trace

_DEEPEST = 10  # How many references are followed from a function that the user has written.
_LONGEST = 256  # A longer container holds data. It is put back too, but its entries are not looked into.
_ABSENT = object()
_CONTAINERS = (dict, list, set, collections.deque)
# NNX refuses to change these under a trace that they were not made in, so each call is given copies.
_NNX_OBJECTS = (nnx.Module, nnx.Optimizer, nnx.Variable, nnx.Rngs, nnx.RngStream, nnx.Metric)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CACHED_FUNCTION = type(functools.cache(len))
_LEAKED_TRACER = (
    "The port has used an array from an earlier trace. A check traces the port, and puts back what that "
    "assigns to variables, containers and objects of your own classes, but not to objects of other "
    "libraries. Keep the array in one of the former or pass it as an argument, and make a cached array "
    "before the check. If the port raises this without a check too, it assigns the array inside a `jit` or "
    "a `grad`, and has to return it instead."
)
_COPYABLE_ITERATORS = tuple(map(type, (iter([]), iter(()), iter(range(0)), itertools.tee((), 1)[0])))


# The places that hold state


class _Content(NamedTuple):
    """What a place holds. Only a dict has `keys`, and a variable that is not set has no `values`."""

    values: Sequence[Any]
    keys: Sequence[Hashable] = ()

    def is_same(self, other: "_Content") -> bool:
        if len(self.values) != len(other.values):
            return False
        return all(map(operator.is_, self.values, other.values)) and self.keys == other.keys


@dataclasses.dataclass(frozen=True, eq=False)
class _Place(abc.ABC):
    owner: Any
    name: str = ""

    @property
    def identity(self) -> tuple[int, str]:
        return id(self.owner), self.name

    @abc.abstractmethod
    def read(self) -> _Content: ...

    @abc.abstractmethod
    def write(self, content: _Content) -> None: ...


class _Container(_Place):
    """All entries of a dict, a list, a set or a deque. An object's attributes are those of its dict."""

    def read(self) -> _Content:
        if isinstance(self.owner, dict):
            return _Content(list(self.owner.values()), list(self.owner))
        return _Content(list(self.owner))

    def write(self, content: _Content) -> None:
        self.owner.clear()
        if isinstance(self.owner, dict):
            for key, value in zip(content.keys, content.values, strict=True):
                self.owner[key] = value
        elif isinstance(self.owner, set):
            self.owner.update(content.values)
        else:
            self.owner.extend(content.values)


class _Global(_Place):
    """One variable in the dict of a module."""

    def read(self) -> _Content:
        return _Content([self.owner[self.name]] if self.name in self.owner else [])

    def write(self, content: _Content) -> None:
        if content.values:
            self.owner[self.name] = content.values[0]
        else:
            self.owner.pop(self.name, None)


class _Attribute(_Place):
    """One that is in no dict that can be written: of a closure's cell, of a class, or in a slot."""

    def read(self) -> _Content:
        with contextlib.suppress(AttributeError, ValueError):  # The slot or the cell is empty.
            return _Content([getattr(self.owner, self.name)])
        return _Content([])

    def write(self, content: _Content) -> None:
        if content.values:
            setattr(self.owner, self.name, content.values[0])
        else:
            delattr(self.owner, self.name)


class _RandomState(_Place):
    """That of a generator of NumPy's or Python's, or of a module that has a global one.

    Each reading makes a new object, so it is pickled and kept as a key, which is compared by value.
    """

    def read(self) -> _Content:
        if isinstance(self.owner, np.random.Generator):
            state = self.owner.bit_generator.state
        elif hasattr(self.owner, "get_state"):
            state = self.owner.get_state(legacy=False)
        else:
            state = self.owner.getstate()
        return _Content([], [pickle.dumps(state)])

    def write(self, content: _Content) -> None:
        (pickled,) = content.keys
        assert isinstance(pickled, bytes)
        state = pickle.loads(pickled)
        if isinstance(self.owner, np.random.Generator):
            self.owner.bit_generator.state = state
        elif hasattr(self.owner, "set_state"):
            self.owner.set_state(state)
        else:
            self.owner.setstate(state)


State = dict[tuple[int, str], tuple[_Place, _Content]]
"""Some places, by their identities, each with a content."""


# Finding them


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


def _is_own_function(value: object) -> bool:
    """An installed library of models counts as the user's code too, but is too large to follow to its end."""
    if type(value) is not types.FunctionType:
        return False
    file = value.__code__.co_filename
    return is_users(file) and "-packages" not in file


def _is_plain_attribute(name: str, value: object) -> bool:
    return not name.startswith("__") and not hasattr(type(value), "__get__")


def _is_layer(value: object) -> bool:
    """Return whether it is a module of Flax, Equinox or Haiku, or the class of one."""
    kind: Any = value if issubclass(type(value), type) else type(value)
    return any(base.__name__ == "Module" for base in kind.__mro__)


def _parts_of_model(model: object) -> list[Any]:
    """Return the classes of its layers and the objects that they hold, which each copy of it shares."""
    if not isinstance(model, _NNX_OBJECTS):
        return [type(model)]
    parts = []
    for _, node in walk(model):
        is_copied = isinstance(node, (*_NNX_OBJECTS, nnx.Pytree, Mapping, list, tuple))
        parts.append(type(node) if is_copied else node)
    return parts


class _Reachable:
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
        waiting = collections.deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            # A later function may look up other names in a module.
            if (id(value) in self.seen and type(value) is not types.ModuleType) or skips(value):
                continue
            if _is_own_function(value):
                depth = 0
            if depth < _DEEPEST:
                self.seen[id(value)] = value
                waiting.extend((child, depth + 1) for child in self._children(value))

    def _noted(self, places: Iterable[_Place]) -> list[Any]:
        """Return what they hold."""
        children: list[Any] = []
        for place in places:
            if place.identity not in self.state:
                content = place.read()
                self.state[place.identity] = place, content
                children += content.values if len(content.values) <= _LONGEST else ()
        return children

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        places: list[_Place] = [_Attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        places += [_Attribute(function, "__defaults__"), _Attribute(function, "__kwdefaults__")]
        if is_users(function.__code__.co_filename):
            names = _global_names(function.__code__)
            self._names |= names
            places += [_Global(function.__globals__, name) for name in names]
        return [vars(function), *self._noted(places)]

    def _of_class(self, kind: type) -> list[Any]:
        children: list[Any] = []
        for base in filter(_is_users_class, kind.__mro__):
            for name, value in vars(base).items():
                if inspect.isfunction(value):
                    children.append(value)
                elif isinstance(value, staticmethod | classmethod):
                    children.append(value.__func__)
                elif isinstance(value, property):
                    children.append(value.fget)
                elif type(value) is _CACHED_FUNCTION or _is_plain_attribute(name, value):
                    children += self._noted([_Attribute(base, name)])
        return children

    def _of_module(self, module: types.ModuleType) -> list[Any]:
        if module is np.random or module is random:
            return self._noted([_RandomState(module)])
        if module is np:
            return [np.random] if "random" in self._names else []
        names = self._names & vars(module).keys() if _is_users(module) else set()
        return self._noted(_Global(vars(module), name) for name in names)

    def _of_object(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, _NNX_OBJECTS):
            self.nnx_objects.append(value)
            return _parts_of_model(value)
        if kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self.iterators.append(value)
            return []
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            return self._noted([_RandomState(value)])
        if kind is _CACHED_FUNCTION and _is_users(sys.modules.get(getattr(value, "__module__", ""))):
            self.caches.append(value)
        if not issubclass(kind, _NAMESPACES) and not _is_users_class(kind):
            # `jax.jit` and its like have the user's function here.
            return [getattr(value, "__dict__", {}).get("__wrapped__")] if callable(value) else []
        slots = (
            inspect.getmembers_static(kind, inspect.ismemberdescriptor) if hasattr(kind, "__slots__") else []
        )
        in_slots = self._noted(_Attribute(value, name) for name, _ in slots if not name.startswith("__"))
        return [kind, getattr(value, "__dict__", None), *in_slots]

    def _children(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            return self._of_function(value)
        if issubclass(kind, _CONTAINERS):
            return self._noted([_Container(value)])
        if issubclass(kind, tuple):
            return list(value[:_LONGEST])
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


def reached_by(function: object) -> list[object]:
    """Return all that the function can reach without going through a layer."""
    return list(_Reachable([function], skips=_is_layer).seen.values())


def reached_with(function: object, model: object) -> list[object]:
    """Return all that the function or the model can reach."""
    return list(_Reachable([function, *_parts_of_model(model)]).seen.values())


# Stand-ins, for objects that cannot be put back


def _swapped(value: Any, swaps: Mapping[int, object]) -> Any:
    """Return the value with stand-ins, which go by the `id` of what they replace."""
    if id(value) in swaps:
        return swaps[id(value)]
    kind = type(value)
    if kind is types.MethodType and id(value.__self__) in swaps:
        return types.MethodType(value.__func__, swaps[id(value.__self__)])
    if kind is functools.partial:
        parts = value.func, value.args, tuple(value.keywords.values())
        if (new := _swapped(parts, swaps)) is not parts:
            return functools.partial(new[0], *new[1], **dict(zip(value.keywords, new[2], strict=True)))
    if kind is tuple and len(value) <= _LONGEST:
        entries = tuple(_swapped(x, swaps) for x in value)
        return value if all(map(operator.is_, entries, value)) else entries
    return value


def _write_all(state: State, swaps: Mapping[int, object]) -> None:
    for place, content in state.values():
        if swaps and len(content.values) <= _LONGEST:
            content = content._replace(values=[_swapped(x, swaps) for x in content.values])
        if not place.read().is_same(content):
            place.write(content)


def _rewindable(iterator: Iterator[Any], successors: dict[int, object]) -> Iterator[Any]:
    """Return a stand-in. A generator cannot be rewound, so once it has moved, it gets a successor.

    That takes its place for good, and gives what the call has taken out before it gives the rest.
    """
    if isinstance(iterator, _COPYABLE_ITERATORS):
        return copy.copy(iterator)

    def untraced() -> Iterator[Any]:
        successors[id(iterator)] = successor
        while True:
            with jax.ensure_compile_time_eval():  # Its own variables must get no tracer.
                value = next(iterator, _ABSENT)
            if value is _ABSENT:
                return
            yield value

    successor, stand_in = itertools.tee(untraced())
    return stand_in


class _UntracedCache:
    """Stands in for a cached function. A cache cannot be put back, so it must get arrays and no tracers."""

    def __init__(self, cached: Any) -> None:
        self._cached = cached
        self.__wrapped__ = cached.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return self._cached(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_cached"), name)


# What a call has changed


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    """A pytree that had tracers at these `positions` among its leaves."""

    structure: Any
    leaves: list[Any]
    positions: list[int]

    def filled(self, arrays: Iterator[Any]) -> Any:
        leaves = list(self.leaves)
        for position in self.positions:
            leaves[position] = jnp.asarray(next(arrays))
        return self.structure.unflatten(leaves)


def _has_tracer(value: object) -> bool:
    if isinstance(value, dict):  # JAX would sort its keys, which need not be possible.
        return any(map(_has_tracer, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_tracer, value))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _arrays_in(value: object) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [x for entry in value for x in _arrays_in(entry)]
    return [x for x in jax.tree.leaves(value) if is_array(x) and x.dtype != object]


class _Changes:
    """The places that one call has changed.

    Attributes:
        state: Their new contents, with a `_Traced` for each value that has tracers.
        tracers: Those of all `_Traced`, in order.
        new_arrays: The shape and dtype of each array that they did not hold before.
    """

    def __init__(self, before: _Reachable) -> None:
        self.state: State = {}
        self.tracers: list[jax.Array] = []
        self.new_arrays: list[jax.ShapeDtypeStruct] = []
        self._traced: dict[int, _Traced] = {}
        new_values = []
        for place, content in before.state.values():
            if not (now := place.read()).is_same(content):
                new_values += self._note(place, now, content)
        # An object that the call has made, such as a meter, has places that were not there before.
        made = _Reachable(new_values, skips=lambda value: id(value) in before.seen)
        for identity, (place, content) in made.state.items():
            if identity not in before.state and any(map(_arrays_in, content.values)):
                self._note(place, content, _Content([]))

    def _note(self, place: _Place, now: _Content, before: _Content) -> list[Any]:
        """Return the values that are new in this place."""
        self.state[place.identity] = place, self._without_tracers(now, before)
        old = set(map(id, before.values))
        new_values = [x for x in now.values if id(x) not in old]
        # Each call is given copies of the NNX objects, whose arrays are the same as before.
        old_arrays = set(map(id, _arrays_in(list(before.values))))
        arrays = [x for x in _arrays_in(new_values) if id(x) not in old_arrays]
        self.new_arrays += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return new_values

    def _without_tracers(self, now: _Content, before: _Content) -> _Content:
        old = set(map(id, before.values))
        values = [x if id(x) in old or not _has_tracer(x) else self._taken_apart(x) for x in now.values]
        if all(x is not _ABSENT for x in values):
            return now._replace(values=values)
        # What was assigned inside a `jit` or a `grad` is lost, as it is when the user runs the code.
        if not now.keys:
            return before
        entries = dict(zip(before.keys, before.values, strict=True))
        entries |= {key: x for key, x in zip(now.keys, values, strict=True) if x is not _ABSENT}
        return _Content(list(entries.values()), list(entries))

    def _taken_apart(self, value: object) -> object:
        """Return its `_Traced`, or `_ABSENT` if it is no pytree or its trace has ended."""
        if id(value) not in self._traced:
            try:
                leaves, structure = jax.tree.flatten(value)
            except (TypeError, ValueError):
                return _ABSENT
            positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
            if not all(is_of_current_trace(leaves[i]) for i in positions):
                return _ABSENT
            self.tracers += [leaves[i] for i in positions]
            others = [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
            self._traced[id(value)] = _Traced(structure, others, positions)
        return self._traced[id(value)]

    def filled(self, arrays: Iterable[Any]) -> State:
        """Return the new contents, given what the tracers have turned out to be."""
        remaining = iter(arrays)
        values = {id(traced): traced.filled(remaining) for traced in self._traced.values()}
        state = {}
        for identity, (place, content) in self.state.items():
            state[identity] = place, content._replace(values=[values.get(id(x), x) for x in content.values])
        return state


_NO_CHANGES = _Changes(_Reachable([]))


@contextlib.contextmanager
def explaining_leaks() -> Iterator[None]:
    """JAX may notice a tracer of an earlier call only once the program runs."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise RuntimeError(_LEAKED_TRACER) from error


class Isolated:
    """The user's function, which starts from the same outside state in each call and leaves it as it was."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = [function]  # It is in a place, since it may need a stand-in itself.
        self._start: State = {}
        """How that state differs from the user's own."""
        self._changes = _NO_CHANGES

    @property
    def has_changed_anything(self) -> bool:
        """Whether the latest call may have."""
        return bool(self._changes.state)

    @property
    def new_arrays(self) -> list[jax.ShapeDtypeStruct]:
        """Those that the latest call has stored, whether it was traced or not."""
        return self._changes.new_arrays

    @property
    def assigned(self) -> list[jax.Array]:
        """The tracers that the latest call has assigned. A program has to return them, for `advanced`."""
        return self._changes.tracers

    @contextlib.contextmanager
    def entered(self, *models: object) -> Iterator[Callable[..., Any]]:
        """Give the function, and take the block for one call. What `models` can reach is put back too."""
        own: State = {identity: (place, place.read()) for identity, (place, _) in self._start.items()}
        successors: dict[int, object] = {}
        try:
            _write_all(self._start, {})
            found = _Reachable([self._function, *itertools.chain(*map(_parts_of_model, models))])
            own = found.state | own
            swaps: dict[int, object] = {id(x): _rewindable(x, successors) for x in found.iterators}
            swaps |= {id(x): _UntracedCache(x) for x in found.caches}
            if found.nnx_objects:  # They are copied together, since they may share their `Rngs`.
                swaps.update(zip(map(id, found.nnx_objects), nnx.clone(found.nnx_objects), strict=True))
            _write_all(found.state, swaps)
            yield self._function[0]
            self._changes = _Changes(found)
        finally:
            _write_all(own, successors)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.entered() as function:
            return function(*args, **kwargs)

    def advanced(self, assigned: Iterable[Any] = ()) -> "Isolated":
        """Return the function that starts where the latest call has ended, given the values of `assigned`."""
        later = copy.copy(self)
        later._start = self._start | self._changes.filled(assigned)
        later._changes = _NO_CHANGES
        return later
