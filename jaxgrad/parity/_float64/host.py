"""Where a running JAX program talks to the host: to get torch's draws, and to show some of its numbers."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad.parity._draws.jax_side import Site, sites_in
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.jaxprs import AnyJaxpr, Equation, inner_programs

Shown = Callable[[AnyJaxpr], Iterable[tuple[Any, str]]]
"""Picks variables of a program, each with what it may be."""


class Host:
    """The compiled programs call this, so that they serve any draws.

    Attributes:
        sites: Where the program draws.
        replay: The draws that it gets at present.
        shown: The kind and the number of each variable that it shows.
    """

    def __init__(self, jaxpr: AnyJaxpr, shown: Shown | None = None) -> None:
        self.sites = list(sites_in(jaxpr))
        self.replay = Replay()
        self.shown = {var: (kind, i) for i, (var, kind) in enumerate(shown(jaxpr) if shown else ())}
        self._by_equation = {id(site.eqn): site for site in self.sites if site.distribution}
        self._numbers: dict[Any, list[np.ndarray]] = collections.defaultdict(list)

    @property
    def is_needed(self) -> bool:
        return bool(self._by_equation or self.shown)

    def site_of(self, eqn: Equation) -> Site | None:
        return self._by_equation.get(id(eqn))

    def is_needed_in(self, eqn: Equation) -> bool:
        """Return whether an equation has to be interpreted, where it could otherwise run as it is."""
        inside = [inner for program in inner_programs(eqn) for inner in program.eqns]
        return any(
            self.site_of(x) or any(var in self.shown for var in x.outvars) or self.is_needed_in(x)
            for x in inside
        )

    def answer(self, site: Site, key: np.ndarray, seen: dict[str, np.ndarray]) -> np.ndarray:
        return self.replay.answer(site, key, seen)

    def note(self, var: Any, value: Any) -> None:
        self._numbers[var].append(np.array(value))

    def _receive(self, variables: Sequence[Any], is_wide: Sequence[bool], *values: Any) -> None:
        for var, has_bits, value in zip(variables, is_wide, values, strict=True):
            self.note(var, np.array(value).view(float)[..., 0] if has_bits else value)

    def show(self, values: dict[Any, Any]) -> None:
        """Send these variables to the host, from inside a program."""
        # A callback may run in a thread without x64, so float64 travels as its bits.
        is_wide = [x.dtype == np.float64 for x in values.values()]
        sent = [
            lax.bitcast_convert_type(x, jnp.uint32) if has_bits else x
            for x, has_bits in zip(values.values(), is_wide, strict=True)
        ]
        jax.debug.callback(functools.partial(self._receive, list(values), is_wide), *sent)

    def take_numbers(self) -> dict[tuple[str, int], np.ndarray]:
        """Return what each variable has been since the last call, with one entry for each time."""
        jax.effects_barrier()
        numbers = {self.shown[var]: np.ravel(values) for var, values in self._numbers.items()}
        self._numbers.clear()
        return numbers
