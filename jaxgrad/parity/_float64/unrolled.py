"""A traced JAX program as one flat list of operations, with its calls inlined and its scans unrolled."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxgrad.parity._float64.host import Host
from jaxgrad.parity._float64.interpreter import CALLS, is_ref
from jaxgrad.parity._float64.jaxprs import (
    AnyJaxpr,
    Equation,
    body_and_constants,
    inner_programs,
    scan_operands,
    scan_order,
)


class Context(NamedTuple):
    """Where in the nested program an operation is."""

    callers: tuple[Equation, ...] = ()
    """The innermost first."""
    iteration: tuple[int, ...] = ()
    """For each scan around it, the outermost first."""


@dataclasses.dataclass(eq=False)
class Instruction:
    """One operation, on values that go by number.

    Attributes:
        eqn: None for what stands in for a scan: taking one layer of an array, or stacking layers.
        body: The program that the equation is in.
        layer: The one to take. None for stacking.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    context: Context
    eqn: Equation | None = None
    body: AnyJaxpr = None
    layer: int | None = None


class Unrolled:
    """The arguments have the first numbers.

    Attributes:
        constants: For each constant's number, its literal or variable, and its value.
        stacks: For each stacked result of a scan, the numbers of its layers.
        shown: The variables that the host is to see, by their numbers.
        results: The numbers of the program's results.
    """

    def __init__(self, jaxpr: AnyJaxpr, host: Host) -> None:
        self._host = host
        self.shown: dict[int, Any] = {}
        self.instructions: list[Instruction] = []
        self.constants: dict[int, tuple[Any, Any]] = {}
        self.stacks: dict[int, tuple[int, ...]] = {}
        self._numbers = itertools.count()
        self.results = self._inline(jaxpr, self._fresh(body_and_constants(jaxpr)[0].invars), Context())

    def _fresh(self, variables: Iterable[Any]) -> tuple[int, ...]:
        return tuple(next(self._numbers) for _ in variables)

    def _constant(self, atom: Any, value: Any) -> int:
        number = next(self._numbers)
        self.constants[number] = atom, value
        return number

    def _inline(self, jaxpr: AnyJaxpr, arguments: Sequence[int], context: Context) -> tuple[int, ...]:
        body, consts = body_and_constants(jaxpr)
        numbers = {var: self._constant(var, x) for var, x in zip(body.constvars, consts, strict=True)}
        numbers.update(zip(body.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else numbers[atom]

        for eqn in body.eqns:
            inputs = tuple(map(read, eqn.invars))
            inside = context._replace(callers=(eqn, *context.callers))
            if eqn.primitive.name == "copy":
                outputs = inputs
            elif eqn.primitive.name in CALLS and not self._host.site_of(eqn):
                outputs = self._inline(inner_programs(eqn)[0], inputs, inside)
            elif eqn.primitive.name == "scan" and eqn.params["length"]:
                outputs = self._unroll(eqn, inputs, inside)
            else:
                outputs = self._fresh(eqn.outvars)
                self.instructions.append(Instruction(inputs, outputs, context, eqn, body))
            numbers.update(zip(eqn.outvars, outputs, strict=True))
            self.shown |= {numbers[var]: var for var in eqn.outvars if var in self._host.shown}
        return tuple(map(read, body.outvars))

    def _layer(self, array: int, index: int, context: Context) -> int:
        if array in self.stacks:  # What the forward pass kept for the backward pass is never joined.
            return self.stacks[array][index]
        number = next(self._numbers)
        self.instructions.append(Instruction((array,), (number,), context, layer=index))
        return number

    def _unroll(self, eqn: Equation, inputs: tuple[int, ...], context: Context) -> tuple[int, ...]:
        fixed, carried = scan_operands(eqn)
        carry = inputs[fixed : fixed + carried]
        ys = {}
        for i in scan_order(eqn):
            inside = context._replace(iteration=(*context.iteration, i))
            xs = [self._layer(x, i, inside) for x in inputs[fixed + carried :]]
            results = self._inline(eqn.params["jaxpr"], (*inputs[:fixed], *carry, *xs), inside)
            carry = results[:carried]
            ys[i] = results[carried:]
        stacked = self._fresh(eqn.outvars[carried:])
        for place, number in enumerate(stacked):
            self.stacks[number] = tuple(ys[i][place] for i in sorted(ys))
            self.instructions.append(Instruction(self.stacks[number], (number,), context))
        return carry + stacked

    def needed_for(self, wanted: Iterable[int], known: Container[int] = ()) -> list[Instruction]:
        """Return the instructions that lead from the known values to the wanted ones, in order."""
        needed = {number for number in wanted if number not in known}
        chosen = []
        for instruction in reversed(self.instructions):
            if not needed.isdisjoint(instruction.outputs):
                needed.update(number for number in instruction.inputs if number not in known)
                chosen.append(instruction)
        return chosen[::-1]

    @functools.cached_property
    def has_refs(self) -> bool:
        equations = [instruction.eqn for instruction in self.instructions if instruction.eqn]
        return any(is_ref(atom) for eqn in equations for atom in eqn.invars)
