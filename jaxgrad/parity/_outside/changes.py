"""What one call has changed, with its tracers taken out so that a program can return them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._bridge.models import is_array
from jaxgrad.parity._jax_internals import is_of_current_trace
from jaxgrad.parity._outside.places import ABSENT, Content, Place, State
from jaxgrad.parity._outside.reachable import Reachable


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


class Changes:
    """The places that one call has changed.

    Attributes:
        state: Their new contents, with a `_Traced` for each value that has tracers.
        tracers: Those of all `_Traced`, in order.
        new_arrays: The shape and dtype of each array that they did not hold before.
    """

    def __init__(self, before: Reachable) -> None:
        self.state: State = {}
        self.tracers: list[jax.Array] = []
        self.new_arrays: list[jax.ShapeDtypeStruct] = []
        self._traced: dict[int, _Traced] = {}
        new_values = []
        for place, content in before.state.values():
            if not (now := place.read()).is_same(content):
                new_values += self._note(place, now, content)
        # An object that the call has made, such as a meter, has places that were not there before.
        made = Reachable(new_values, skips=lambda value: id(value) in before.seen)
        for identity, (place, content) in made.state.items():
            if identity not in before.state and any(map(_arrays_in, content.values)):
                self._note(place, content, Content([]))

    def _note(self, place: Place, now: Content, before: Content) -> list[Any]:
        """Return the values that are new in this place."""
        self.state[place.identity] = place, self._without_tracers(now, before)
        old = set(map(id, before.values))
        new_values = [x for x in now.values if id(x) not in old]
        # Each call is given copies of the NNX objects, whose arrays are the same as before.
        old_arrays = set(map(id, _arrays_in(list(before.values))))
        arrays = [x for x in _arrays_in(new_values) if id(x) not in old_arrays]
        self.new_arrays += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return new_values

    def _without_tracers(self, now: Content, before: Content) -> Content:
        old = set(map(id, before.values))
        values = [x if id(x) in old or not _has_tracer(x) else self._taken_apart(x) for x in now.values]
        if all(x is not ABSENT for x in values):
            return now._replace(values=values)
        # What was assigned inside a `jit` or a `grad` is lost, as it is when the user runs the code.
        if not now.keys:
            return before
        entries = dict(zip(before.keys, before.values, strict=True))
        entries |= {key: x for key, x in zip(now.keys, values, strict=True) if x is not ABSENT}
        return Content(list(entries.values()), list(entries))

    def _taken_apart(self, value: object) -> object:
        """Return its `_Traced`, or `ABSENT` if it is no pytree or its trace has ended."""
        if id(value) not in self._traced:
            try:
                leaves, structure = jax.tree.flatten(value)
            except (TypeError, ValueError):
                return ABSENT
            positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
            if not all(is_of_current_trace(leaves[i]) for i in positions):
                return ABSENT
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
