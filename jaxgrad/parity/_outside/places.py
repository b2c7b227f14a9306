"""The places that hold state, such as a global variable or a list. Each can be read and written back."""

import abc
import collections
import contextlib
import dataclasses
import operator
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

LONGEST = 256  # A longer container holds data. It is put back too, but its entries are not looked into.
ABSENT = object()
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)


class Content(NamedTuple):
    """What a place holds. Only a dict has `keys`, and a variable that is not set has no `values`."""

    values: Sequence[Any]
    keys: Sequence[Hashable] = ()

    def is_same(self, other: "Content") -> bool:
        if len(self.values) != len(other.values):
            return False
        return all(map(operator.is_, self.values, other.values)) and self.keys == other.keys


@dataclasses.dataclass(frozen=True, eq=False)
class Place(abc.ABC):
    owner: Any
    name: str = ""

    @property
    def identity(self) -> tuple[int, str]:
        return id(self.owner), self.name

    @abc.abstractmethod
    def read(self) -> Content: ...

    @abc.abstractmethod
    def write(self, content: Content) -> None: ...


class Container(Place):
    """All entries of a dict, a list, a set or a deque. An object's attributes are those of its dict.

    Only the methods of the standard type are called. Those of a subclass may do anything: in transformers,
    asking one dict for its values imports every model.
    """

    @property
    def _standard_type(self) -> Any:
        return next(kind for kind in CONTAINERS if issubclass(type(self.owner), kind))

    def read(self) -> Content:
        kind = self._standard_type
        entries = list(kind.__iter__(self.owner))
        if issubclass(kind, dict):
            return Content(list(kind.values(self.owner)), entries)
        return Content(entries)

    def write(self, content: Content) -> None:
        kind = self._standard_type
        kind.clear(self.owner)
        if issubclass(kind, dict):
            for key, value in zip(content.keys, content.values, strict=True):
                kind.__setitem__(self.owner, key, value)
        elif kind is set:
            set.update(self.owner, content.values)
        else:
            kind.extend(self.owner, content.values)


class Global(Place):
    """One variable in the dict of a module."""

    def read(self) -> Content:
        return Content([self.owner[self.name]] if self.name in self.owner else [])

    def write(self, content: Content) -> None:
        if content.values:
            self.owner[self.name] = content.values[0]
        else:
            self.owner.pop(self.name, None)


class Attribute(Place):
    """One that is in no dict that can be written: of a closure's cell, of a class, or in a slot."""

    def read(self) -> Content:
        with contextlib.suppress(AttributeError, ValueError):  # The slot or the cell is empty.
            return Content([getattr(self.owner, self.name)])
        return Content([])

    def write(self, content: Content) -> None:
        if content.values:
            setattr(self.owner, self.name, content.values[0])
        else:
            delattr(self.owner, self.name)


class ClassAttributes(Place):
    """Those of a class that are no methods. Code may use a class as a namespace, and add some."""

    def read(self) -> Content:
        plain = {name: x for name, x in vars(self.owner).items() if _is_plain_attribute(name, x)}
        return Content(list(plain.values()), list(plain))

    def write(self, content: Content) -> None:
        now = self.read()
        before = dict(zip(now.keys, now.values, strict=True))
        for name in before.keys() - set(content.keys):
            delattr(self.owner, str(name))
        for name, value in zip(content.keys, content.values, strict=True):
            if before.get(name, ABSENT) is not value:
                setattr(self.owner, str(name), value)


def _is_plain_attribute(name: str, value: object) -> bool:
    return not name.startswith("__") and not hasattr(type(value), "__get__")


class ArrayElements(Place):
    """Those of a NumPy array, which a step may count or log in. They stand in `keys` as bytes."""

    def read(self) -> Content:
        return Content([], [self.owner.tobytes()])

    def write(self, content: Content) -> None:
        (elements,) = content.keys
        assert isinstance(elements, bytes)
        self.owner[...] = np.frombuffer(elements, self.owner.dtype).reshape(self.owner.shape)


class RandomState(Place):
    """That of a generator of NumPy's or Python's, or of a module that has a global one.

    Each reading makes a new object, so it is pickled into `keys`, which are compared with `==`.
    """

    def read(self) -> Content:
        if isinstance(self.owner, np.random.Generator):
            state = self.owner.bit_generator.state
        elif hasattr(self.owner, "get_state"):
            state = self.owner.get_state(legacy=False)
        else:
            state = self.owner.getstate()
        return Content([], [pickle.dumps(state)])

    def write(self, content: Content) -> None:
        (pickled,) = content.keys
        assert isinstance(pickled, bytes)
        state = pickle.loads(pickled)
        if isinstance(self.owner, np.random.Generator):
            self.owner.bit_generator.state = state
        elif hasattr(self.owner, "set_state"):
            self.owner.set_state(state)
        else:
            self.owner.setstate(state)


State = dict[tuple[int, str], tuple[Place, Content]]
"""Some places, by their identities, each with a content."""
