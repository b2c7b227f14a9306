"""Running a marked JAX program with torch's own activations put in at every mark.

Each layer, and each stretch of code between two layers, then starts from right inputs. So a fault shows where
it is. The backward pass is cut in the same places.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad.parity._jax_float64 import CALLS, Interpreter, Pair
from jaxgrad.parity._jaxprs import Equation, scan_operands
from jaxgrad.parity._taps import Visit, tap_p, visits

LIVE = 1
"""The cone of an input. A cone is a set of bits: this one, and one for each operation since the last mark."""


@dataclasses.dataclass
class Substitution(Interpreter):
    """It puts in `torch_values`, and keeps what arrived at each mark in `seen`. Scans with marks are
    unrolled.
    """

    torch_values: Mapping[Visit, Pair] = dataclasses.field(default_factory=dict)
    seen: dict[Visit, Pair] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._iteration: tuple[int, ...] = ()
        self._cones: dict[int, tuple[Any, int]] = {}
        self._layers: dict[int, tuple[Pair, ...]] = {}
        self._next_bit, self._is_nested = LIVE << 1, False

    def cone(self, *values: Any) -> int:
        """The operations that the values came from. Two results that share one can share a fault."""
        total = 0
        for value in values:
            total |= self._cones.get(id(value), (None, 0))[1]
        return total

    def set_cone(self, pairs: Iterable[Pair], cone: int) -> None:
        for pair in pairs:
            self._cones[id(pair.wide)] = pair.wide, cone  # The value is kept, so that its id stays its own.

    def _equation(self, eqn: Equation, inputs: list[Pair]) -> list[Pair]:
        name = eqn.primitive.name
        if self._is_nested:
            return super()._equation(eqn, inputs)
        if eqn.primitive is tap_p:
            return self._tap(Visit(eqn.params["site"], self._iteration), inputs[0])
        if name == "scan" and next(visits(eqn.params["jaxpr"]), None):
            return self._unrolled(eqn, inputs)
        self._is_nested = name not in CALLS
        results = super()._equation(eqn, inputs)
        self._is_nested = False
        if name not in CALLS and (cone := self.cone(*(x.wide for x in inputs))):
            self.set_cone(results, cone | self._next_bit)
            self._next_bit <<= 1
        return results

    def _tap(self, visit: Visit, arrived: Pair) -> list[Pair]:
        if visit not in self.torch_values:
            return [arrived]
        self.seen.setdefault(visit, arrived)  # A checkpointed backward pass comes by again.
        theirs = self.torch_values[visit]
        replaced = self._pair(theirs.wide, self.follow and theirs.real.astype(arrived.real.dtype))
        self.set_cone([replaced], LIVE)
        return [replaced]

    def _unrolled(self, eqn: Equation, inputs: list[Pair]) -> list[Pair]:
        fixed, carried = scan_operands(eqn)
        carry, stacked, outer = inputs[fixed : fixed + carried], inputs[fixed + carried :], self._iteration
        ys = {}
        for i in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
            self._iteration, sliced = (*outer, i), []
            for x in stacked:
                # What an earlier scan stacked is taken apart again, so that each layer keeps its own cone.
                layers = self._layers.get(id(x.wide))
                sliced.append(
                    layers[i]
                    if layers
                    else jax.tree.map(lambda a, i=i: jax.lax.index_in_dim(a, i, 0, False), x)
                )
                if not layers:
                    self.set_cone(sliced[-1:], self.cone(x.wide))
            results = self(eqn.params["jaxpr"], inputs[:fixed] + carry + sliced)
            carry, ys[i] = results[:carried], results[carried:]
        self._iteration, outputs = outer, []
        for column in zip(*(ys[i] for i in sorted(ys)), strict=True):
            outputs.append(jax.tree.map(lambda *xs: jnp.stack(xs), *column))
            self.set_cone(outputs[-1:], self.cone(*(x.wide for x in column)))
            self._layers[id(outputs[-1].wide)] = column
        return carry + outputs
