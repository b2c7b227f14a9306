"""A JAX program as one flat list of instructions, with its calls inlined and its scans unrolled.

A variable of a jaxpr has another value in each iteration of a scan, and in each call of a jitted function.
Here each of those values has a *register* of its own, which is an integer. A scan of `carry * x` over two
layers becomes

    r2 = layer 0 of r1
    r3 = mul r0 r2
    r4 = layer 1 of r1
    r5 = mul r3 r4

A `cond` or a `while` stays one instruction, since its course is not known before it runs. Once a run has
shown which branch a `cond` takes, the program can be unrolled again, with that branch in its place.
"""

import dataclasses
import functools
import itertools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence, Sized
from typing import NamedTuple

from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jaxgrad.parity._float64.host import Host
from jaxgrad.parity._float64.jaxprs import is_ref, reads_only_high_bits, scan_order
from jaxgrad.parity._jax_internals import (
    CALLS,
    AnyJaxpr,
    Atom,
    Equation,
    body_and_constants,
    body_of,
    inner_programs,
    scan_operands,
)

Register = int


class Context(NamedTuple):
    """Where in the nested program an operation is."""

    callers: tuple[Equation, ...] = ()
    """The innermost first."""
    iteration: tuple[int, ...] = ()
    """For each scan around it, the outermost first."""

    def site_of(self, eqn: Equation) -> Hashable:
        """Return what stands for this one run of the equation, in any unrolling of its program."""
        return id(eqn), tuple(map(id, self.callers)), self.iteration


@dataclasses.dataclass(eq=False)
class Instruction:
    """One operation.

    Attributes:
        eqn: None for the two that stand in for a scan: taking one layer of an array, and stacking layers.
        truncates: The equation `reads_only_high_bits`.
        layer: The one to take. None for stacking.
    """

    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    context: Context
    eqn: Equation | None = None
    truncates: bool = False
    layer: int | None = None

    @property
    def equation(self) -> Equation:
        """`eqn`, where it is known that there is one."""
        assert self.eqn is not None
        return self.eqn


class Unrolled:
    """The flat program. Its arguments are in the first registers.

    Args:
        jaxpr: The nested program.
        host: It knows the draws, which stay whole.
        branches: The index of the branch that a `cond` takes, by its `Context.site_of`, where that is known.

    Attributes:
        constants: For each constant, its literal or variable, and its value.
        stacks: For each stacked result of a scan, its layers.
        shown: The variables that the host is to see.
        results: The program's results.
    """

    def __init__(self, jaxpr: AnyJaxpr, host: Host, branches: Mapping[Hashable, int] | None = None) -> None:
        self._host = host
        self._branches = branches or {}
        self.shown: dict[Register, Var] = {}
        self.instructions: list[Instruction] = []
        self.constants: dict[Register, tuple[Atom, ArrayLike]] = {}
        self.stacks: dict[Register, tuple[Register, ...]] = {}
        self._unused = itertools.count()
        self.results = self._inline(jaxpr, self._registers_for(body_of(jaxpr).invars), Context())

    def _registers_for(self, variables: Sized) -> tuple[Register, ...]:
        return tuple(itertools.islice(self._unused, len(variables)))

    def _constant(self, atom: Atom, value: ArrayLike) -> Register:
        register = next(self._unused)
        self.constants[register] = atom, value
        return register

    def _read(self, registers: dict[Var, Register], atoms: Sequence[Atom]) -> tuple[Register, ...]:
        return tuple(self._constant(x, x.val) if isinstance(x, Literal) else registers[x] for x in atoms)

    def _inline(
        self, jaxpr: AnyJaxpr, arguments: Sequence[Register], context: Context
    ) -> tuple[Register, ...]:
        """Add the instructions of one run of this program, and return its results."""
        body, consts = body_and_constants(jaxpr)
        registers = {var: self._constant(var, x) for var, x in zip(body.constvars, consts, strict=True)}
        registers.update(zip(body.invars, arguments, strict=True))
        for eqn in body.eqns:
            inputs = self._read(registers, eqn.invars)
            inside = context._replace(callers=(eqn, *context.callers))
            if eqn.primitive.name == "copy":
                outputs = inputs
            elif eqn.primitive.name in CALLS and not self._host.replayed_call(eqn):
                outputs = self._inline(inner_programs(eqn)[0], inputs, inside)
            elif eqn.primitive.name == "scan" and eqn.params["length"]:
                outputs = self._unroll(eqn, inputs, inside)
            elif eqn.primitive.name == "cond" and context.site_of(eqn) in self._branches:
                branch = eqn.params["branches"][self._branches[context.site_of(eqn)]]
                outputs = self._inline(branch, inputs[1:], inside)
            else:
                outputs = self._registers_for(eqn.outvars)
                truncates = reads_only_high_bits(eqn, body)
                self.instructions.append(Instruction(inputs, outputs, context, eqn, truncates))
            for var, register in zip(eqn.outvars, outputs, strict=True):
                registers[var] = register
                if var in self._host.shown:
                    self.shown[register] = var
        return self._read(registers, body.outvars)

    def _layer(self, array: Register, index: int, context: Context) -> Register:
        if array in self.stacks:  # What the forward pass kept for the backward pass is never joined.
            return self.stacks[array][index]
        register = next(self._unused)
        self.instructions.append(Instruction((array,), (register,), context, layer=index))
        return register

    def _unroll(self, scan: Equation, inputs: tuple[Register, ...], context: Context) -> tuple[Register, ...]:
        fixed, carried = scan_operands(scan)
        carry = inputs[fixed : fixed + carried]
        ys = {}
        for i in scan_order(scan):
            inside = context._replace(iteration=(*context.iteration, i))
            xs = [self._layer(x, i, inside) for x in inputs[fixed + carried :]]
            results = self._inline(scan.params["jaxpr"], (*inputs[:fixed], *carry, *xs), inside)
            carry = results[:carried]
            ys[i] = results[carried:]
        stacked = self._registers_for(scan.outvars[carried:])
        for position, register in enumerate(stacked):
            self.stacks[register] = tuple(ys[i][position] for i in sorted(ys))
            self.instructions.append(Instruction(self.stacks[register], (register,), context))
        return carry + stacked

    def needed_for(self, wanted: Iterable[Register], known: Container[Register] = ()) -> list[Instruction]:
        """Return the instructions that lead from the known values to the wanted ones, in order."""
        needed = {register for register in wanted if register not in known}
        chosen = []
        for instruction in reversed(self.instructions):
            if not needed.isdisjoint(instruction.outputs):
                needed.update(register for register in instruction.inputs if register not in known)
                chosen.append(instruction)
        return chosen[::-1]

    @functools.cached_property
    def has_refs(self) -> bool:
        return any(x.eqn is not None and any(map(is_ref, x.eqn.invars)) for x in self.instructions)
