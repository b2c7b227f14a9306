"""Notes that travel with an array through optax's wrappers, which pass on nothing but the array.

`optax.inject_hyperparams` hands an optimizer the value of a schedule, and not the schedule. A link of
`optax.chain` gets the updates of the link before it, and cannot see who made them. In both cases the receiver
gets the very object that the sender returned, so the sender can leave a note under that object's identity.

A note lasts as long as its array. Anything that is computed from the array has none.
"""

import weakref
from typing import Generic, TypeVar

from jax import Array

_T = TypeVar("_T")


class Notes(Generic[_T]):
    """The notes of one kind, on arrays or tracers."""

    def __init__(self) -> None:
        self._by_identity: dict[int, _T] = {}

    def attach(self, array: Array, note: _T) -> None:
        self._by_identity[id(array)] = note
        # Python may give the identity to another object once this one is gone.
        weakref.finalize(array, self._by_identity.pop, id(array), None)

    def read(self, value: object) -> _T | None:
        return self._by_identity.get(id(value))


MOMENTUM_OF_RATE: Notes[Array] = Notes()
"""On the learning rate that a cyclic schedule gave to `inject_hyperparams`: the momentum of that step."""

NOT_LINEAR_IN_LR: Notes[str] = Notes()
"""On an update that is not proportional to the learning rate: the name of the optimizer that made it."""
