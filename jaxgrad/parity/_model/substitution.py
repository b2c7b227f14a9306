"""Running a marked JAX program with torch's own activations put in at every mark.

Each layer, and each stretch of code between two layers, then starts from right inputs. So a fault shows where
it is. The backward pass is cut in the same places.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad.parity._float64.interpreter import CALLS, Interpreter, Pair
from jaxgrad.parity._float64.jaxprs import Equation, scan_operands, scan_order
from jaxgrad.parity._model.taps import Visit, tap_p, visits

LIVE = 1
"""The cone of an input. A cone is a set of bits: this one, and one for each operation since the last mark."""


@dataclasses.dataclass
class Substitution(Interpreter):
    """It puts in `torch_values`, and keeps what arrived at each mark in `seen`. It unrolls scans for that."""

    torch_values: Mapping[Visit, Pair] = dataclasses.field(default_factory=dict)
    seen: dict[Visit, Pair] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._iteration: tuple[int, ...] = ()
        self._cones: dict[int, tuple[Any, int]] = {}
        self._layers: dict[int, tuple[Pair, ...]] = {}
        self._next_bit = LIVE << 1
        self._is_nested = False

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
        # Inside a loop or a branch, values belong to an inner trace. The whole counts as one operation.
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

    def _slice(self, stacked: Pair, index: int) -> Pair:
        # What an earlier scan stacked is taken apart again, so that each layer keeps its own cone.
        if layers := self._layers.get(id(stacked.wide)):
            return layers[index]
        one = jax.tree.map(lambda x: jax.lax.index_in_dim(x, index, keepdims=False), stacked)
        self.set_cone([one], self.cone(stacked.wide))
        return one

    def _stack(self, layers: tuple[Pair, ...]) -> Pair:
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *layers)
        self.set_cone([stacked], self.cone(*(x.wide for x in layers)))
        self._layers[id(stacked.wide)] = layers
        return stacked

    def _unrolled(self, eqn: Equation, inputs: list[Pair]) -> list[Pair]:
        fixed, carried = scan_operands(eqn)
        carry = inputs[fixed : fixed + carried]
        outer = self._iteration
        ys = {}
        for i in scan_order(eqn):
            self._iteration = (*outer, i)
            sliced = [self._slice(x, i) for x in inputs[fixed + carried :]]
            results = self(eqn.params["jaxpr"], inputs[:fixed] + carry + sliced)
            carry = results[:carried]
            ys[i] = results[carried:]
        self._iteration = outer
        columns = zip(*(ys[i] for i in sorted(ys)), strict=True)
        return carry + [self._stack(column) for column in columns]
