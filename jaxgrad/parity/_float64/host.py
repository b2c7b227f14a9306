"""Where a running JAX program talks to the host: to get torch's draws, and to show some of its scalars."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var
from numpy.typing import ArrayLike

from jaxgrad.parity._draws.jax_side import RandomCall, Surroundings, random_calls_in
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.jaxprs import equations_inside
from jaxgrad.parity._jax_internals import AnyJaxpr, Equation

Shown = Callable[[AnyJaxpr], Iterable[tuple[Var, str]]]
"""Picks variables of a program, each with the role that it may have, such as that of the loss."""


class Host:
    """The compiled programs call this, so that they serve any draws.

    Attributes:
        random_calls: Where the program draws.
        replay: The draws that it gets at present.
        shown: The role and the index of each variable that it shows.
    """

    def __init__(self, jaxpr: AnyJaxpr, shown: Shown | None = None) -> None:
        self.random_calls = list(random_calls_in(jaxpr))
        self.replay = Replay()
        self.shown: dict[Var, tuple[str, int]] = {}
        if shown is not None:
            for index, (var, role) in enumerate(shown(jaxpr)):
                self.shown[var] = role, index
        self._replayed = {id(call.eqn): call for call in self.random_calls if call.distribution}
        self._received: dict[Var, list[np.ndarray]] = collections.defaultdict(list)

    @property
    def is_needed(self) -> bool:
        return bool(self._replayed or self.shown)

    def replayed_call(self, eqn: Equation) -> RandomCall | None:
        """Return the random call that this equation is, if the host gives it its values."""
        return self._replayed.get(id(eqn))

    def is_needed_in(self, eqn: Equation) -> bool:
        """Return whether an equation has to be interpreted, where it could otherwise run as it is."""
        for inner in equations_inside(eqn):
            if id(inner) in self._replayed or any(var in self.shown for var in inner.outvars):
                return True
        return False

    def answer(self, call: RandomCall, key: np.ndarray, around: Surroundings) -> np.ndarray:
        return self.replay.answer(call, key, around)

    def note(self, var: Var, value: ArrayLike) -> None:
        self._received[var].append(np.array(value))

    def _receive(self, variables: Sequence[Var], are_bits: Sequence[bool], *values: ArrayLike) -> None:
        for var, is_bits, value in zip(variables, are_bits, values, strict=True):
            self.note(var, np.array(value).view(float)[..., 0] if is_bits else value)

    def show(self, values: Mapping[Var, Array]) -> None:
        """Send these variables to the host, from inside a program."""
        # A callback may run in a thread without x64, so float64 travels as its bits.
        are_bits = [x.dtype == np.float64 for x in values.values()]
        sent = []
        for x, is_bits in zip(values.values(), are_bits, strict=True):
            sent.append(lax.bitcast_convert_type(x, jnp.uint32) if is_bits else x)
        jax.debug.callback(functools.partial(self._receive, list(values), are_bits), *sent)

    def take_scalars(self) -> dict[tuple[str, int], np.ndarray]:
        """Return what each variable has been since the last call, with one entry for each time."""
        jax.effects_barrier()
        scalars = {self.shown[var]: np.ravel(values) for var, values in self._received.items()}
        self._received.clear()
        return scalars
