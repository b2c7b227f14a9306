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

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from flax import nnx

from jaxgrad.parity._outside.changes import Changes
from jaxgrad.parity._outside.places import (
    State,
)
from jaxgrad.parity._outside.reachable import Reachable, parts_of_model
from jaxgrad.parity._outside.stand_ins import UntracedCache, rewindable, write_all

_LEAKED_TRACER = (
    "The port has used an array from an earlier trace. A check traces the port, and puts back what that "
    "assigns to variables, containers and objects of your own classes, but not to every library's "
    "objects. Keep the array in one of the former or pass it as an argument, and make a cached array "
    "before the check. If the port raises this without a check too, it assigns the array inside a `jit` or "
    "a `grad`, and has to return it instead."
)


_NO_CHANGES = Changes(Reachable([]))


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
            write_all(self._start, {})
            found = Reachable([self._function, *itertools.chain(*map(parts_of_model, models))])
            own = found.state | own
            swaps: dict[int, object] = {id(x): rewindable(x, successors) for x in found.iterators}
            swaps |= {id(x): UntracedCache(x) for x in found.caches}
            if found.nnx_objects:  # They are copied together, since they may share their `Rngs`.
                swaps.update(zip(map(id, found.nnx_objects), nnx.clone(found.nnx_objects), strict=True))
            write_all(found.state, swaps)
            yield self._function[0]
            self._changes = Changes(found)
        finally:
            write_all(own, successors)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.entered() as function:
            return function(*args, **kwargs)

    def advanced(self, assigned: Iterable[Any] = ()) -> "Isolated":
        """Return the function that starts where the latest call has ended, given the values of `assigned`."""
        later = copy.copy(self)
        later._start = self._start | self._changes.filled(assigned)
        later._changes = _NO_CHANGES
        return later
