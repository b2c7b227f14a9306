"""Stand-ins for the objects that cannot be put back, such as a generator. A call is given those."""

import copy
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxgrad.parity._outside.places import ABSENT, LONGEST, State

_COPYABLE_ITERATORS = tuple(map(type, (iter([]), iter(()), iter(range(0)), itertools.tee((), 1)[0])))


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
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    if (kind is tuple or is_named_tuple) and len(value) <= LONGEST:
        entries = tuple(_swapped(x, swaps) for x in value)
        if not all(map(operator.is_, entries, value)):
            return value._make(entries) if is_named_tuple else entries
    return value


def write_all(state: State, swaps: Mapping[int, object]) -> None:
    for place, content in state.values():
        if swaps and len(content.values) <= LONGEST:
            content = content._replace(values=[_swapped(x, swaps) for x in content.values])
        if not place.read().is_same(content):
            place.write(content)


def rewindable(iterator: Iterator[Any], successors: dict[int, object]) -> Iterator[Any]:
    """Return a stand-in for the call to take its values from.

    A generator cannot be rewound. So once the call has moved it, `successors` gets an iterator that gives the
    same values again and then goes on. The user's variable is left with that one.
    """
    if isinstance(iterator, _COPYABLE_ITERATORS):
        return copy.copy(iterator)

    def untraced() -> Iterator[Any]:
        successors[id(iterator)] = successor
        while True:
            with jax.ensure_compile_time_eval():  # Its own variables must get no tracer.
                value = next(iterator, ABSENT)
            if value is ABSENT:
                return
            yield value

    successor, stand_in = itertools.tee(untraced())
    return stand_in


class UntracedCache:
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
