"""Running a JAX program in float64 piece by piece, so that its values can be seen and let go.

It is first made one flat list of operations, with its calls inlined and its scans unrolled. Compiling each
operation alone would be slow. So a stretch of small operations is compiled as one piece, and equal pieces,
such as those of a model's layers or of an earlier check, are compiled once.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxgrad._bridge.devices import aligned_zeros, on_host, stays_on_devices
from jaxgrad._bridge.disk import Disk, OnDisk, loaded
from jaxgrad.parity._float64.compiling import remembered
from jaxgrad.parity._float64.host import Host
from jaxgrad.parity._float64.interpreter import CALLS, QUICK_TO_COMPILE, Interpreter, Pair, is_ref, widened
from jaxgrad.parity._float64.jaxprs import (
    AnyJaxpr,
    Equation,
    body_and_constants,
    inner_programs,
    reads_only_high_bits,
    scan_operands,
    scan_order,
)
from jaxgrad.parity._memory import trim_heap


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


_LARGE = 1 << 18  # An operation on so many elements is a piece by itself.
_OPAQUE = re.compile(r" at 0x|\.\.\.|<function|[Cc]allback")


def _is_large(instruction: Instruction) -> bool:
    eqn: Any = instruction.eqn
    return any(getattr(atom.aval, "size", 0) >= _LARGE for atom in (*eqn.invars, *eqn.outvars))


def _gains_from_optimizing(instruction: Instruction) -> bool:
    """XLA calls a library for products and for most convolutions, and writes its own loops for the rest."""
    eqn: Any = instruction.eqn
    if eqn.primitive.name == "conv_general_dilated":
        groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
        return bool(groups > 1 or len(eqn.params["padding"]) > 2)
    return eqn.primitive.name != "dot_general" and _is_large(instruction)


def _pieces(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    piece: list[Instruction] = []
    for instruction in instructions:
        if piece and (
            instruction.eqn is None
            or piece[-1].eqn is None
            or instruction.context.iteration != piece[-1].context.iteration
            or any(_is_large(x) or _gains_from_optimizing(x) for x in (instruction, piece[-1]))
        ):
            yield piece
            piece = []
        piece.append(instruction)
    if piece:
        yield piece


def _layer_of(stack: Any, index: int | None) -> Any:
    is_on_host = not stays_on_devices(stack) and not isinstance(stack, OnDisk)
    return np.asarray(stack)[index] if is_on_host else stack[index]


def _stacked(*layers: Any) -> Any:
    if any(map(stays_on_devices, layers)):
        return jnp.stack(list(map(loaded, layers)))
    # A layer that is an argument, passed on as it is, has not been widened.
    stack = aligned_zeros(
        (len(layers), *layers[0].shape), max((x.dtype for x in layers), key=lambda d: d.itemsize)
    )
    for i, layer in enumerate(layers):
        stack[i] = layer
    return stack


def _size_in_memory(pair: Pair) -> int:
    arrays = [x for x in pair if x is not None and not isinstance(x, OnDisk) and not stays_on_devices(x)]
    return sum(x.nbytes for x in arrays if x.size >= _LARGE // 16)


def _without_equation(instruction: Instruction, inputs: list[Pair]) -> Pair:
    if instruction.layer is not None:
        return jax.tree.map(lambda x: _layer_of(x, instruction.layer), inputs[0])
    return jax.tree.map(_stacked, *inputs)


class _Piece:
    """Some operations, compiled. It holds nothing else of their program, since it may outlive that."""

    def __init__(
        self, piece: list[Instruction], local: Mapping[int, int], wanted: list[int], interpreter: Interpreter
    ) -> None:
        self.interpreter = interpreter
        steps = [
            (x.eqn, [local[n] for n in x.inputs], [local[n] for n in x.outputs], _truncates(x)) for x in piece
        ]
        results = [local[number] for number in wanted]

        def compute(inputs: list[Pair]) -> list[Pair]:
            values = {i: x._replace(wide=widened(x.wide)) for i, x in enumerate(inputs)}
            for eqn, operands, outputs, truncates in steps:
                computed = interpreter.equation(eqn, [values[i] for i in operands], truncates)
                values.update(zip(outputs, computed, strict=True))
            return [values[i] for i in results]

        options = None if any(map(_gains_from_optimizing, piece)) else QUICK_TO_COMPILE
        self.run = jax.jit(compute, compiler_options=options)


def _truncates(instruction: Instruction) -> bool:
    return reads_only_high_bits(instruction.eqn, instruction.body)


Edit = Callable[[int, Pair], Pair]
"""Sees a value as it is computed, and returns the one to go on with."""


@dataclasses.dataclass
class Stepwise:
    """`interpreter` has the constants, and says which sides are computed.

    Between two pieces, `room` bytes of values stay in memory. The oldest others wait on `disk`.
    """

    unrolled: Unrolled
    interpreter: Interpreter
    room: float
    disk: Disk = dataclasses.field(default_factory=Disk)
    _own: dict[Hashable, "_Piece"] = dataclasses.field(default_factory=dict)
    """The pieces that depend on more than their key says, and so are not shared with other programs."""

    @functools.cached_property
    def constants(self) -> dict[int, Pair]:
        return {
            number: self.interpreter.constant(*literal) for number, literal in self.unrolled.constants.items()
        }

    def _run_piece(
        self, piece: list[Instruction], values: Mapping[int, Pair], wanted: list[int]
    ) -> list[Pair]:
        made = [number for instruction in piece for number in instruction.outputs]
        read = dict.fromkeys(number for instruction in piece for number in instruction.inputs)
        given = [number for number in read if number in values and number not in made]

        # With the values numbered afresh, equal pieces have equal keys.
        local = {number: i for i, number in enumerate(given + made)}
        interpreter = self.interpreter
        key: list[Hashable] = [tuple(map(local.get, wanted)), interpreter.deliberate, interpreter.follow]
        is_own = False
        for instruction in piece:
            eqn: Any = instruction.eqn
            params: Hashable = str(eqn.params)
            # The text of an inner program, a function or a long array does not say all that is in it.
            if (inner_programs(eqn) and "scatter" not in eqn.primitive.name) or _OPAQUE.search(str(params)):
                params = id(eqn)
                is_own = True
            types = tuple(atom.aval for atom in eqn.invars)
            operands = tuple(map(local.get, instruction.inputs))
            key.append((eqn.primitive, params, str(eqn.ctx), _truncates(instruction), types, operands))
        if not is_own:
            interpreter = Interpreter({}, interpreter.deliberate, follow=interpreter.follow)
        make = functools.partial(_Piece, piece, local, wanted, interpreter)
        if is_own:
            compiled = self._own[tuple(key)] = self._own.get(tuple(key)) or make()
        else:
            compiled = remembered(tuple(key), make)
        # Without waiting, JAX would run ahead and hold the operands of many pieces at once.
        results = jax.block_until_ready(compiled.run(jax.tree.map(loaded, [values[n] for n in given])))
        host = self.interpreter.host
        if host is not None and any(host.site_of(instruction.eqn) for instruction in piece):
            # Beside sharded arrays, a callback's result gets a sharding that JAX takes for no argument.
            results = jax.tree.map(lambda x: x if stays_on_devices(x) else on_host(x), results)
        reason = compiled.interpreter.fallback_reason
        self.interpreter.fallback_reason = self.interpreter.fallback_reason or reason
        return results

    def run(
        self,
        instructions: Sequence[Instruction],
        known: Mapping[int, Pair],
        shown: Collection[int],
        edit: Edit | None = None,
    ) -> Iterator[tuple[int, Pair]]:
        """Yield the values that are to be `shown`, as they are computed. Use it in `in_float64_mode`.

        With `edit`, each operation is a piece by itself, so that any value can be replaced.
        """
        values = self.constants | dict(known)
        pieces = list(_pieces(instructions)) if edit is None else [[x] for x in instructions]
        last_use = {
            n: i for i, piece in enumerate(pieces) for instruction in piece for n in instruction.inputs
        }
        allocated = 0
        sizes: dict[int, int] = {}  # Of the large values in memory, the oldest first.
        for i, piece in enumerate(pieces):
            made = [number for instruction in piece for number in instruction.outputs]
            wanted = [number for number in made if number in shown or last_use.get(number, i) > i]
            if piece[0].eqn is None:
                values[made[0]] = _without_equation(piece[0], [values[n] for n in piece[0].inputs])
            else:
                values |= dict(zip(wanted, self._run_piece(piece, values, wanted), strict=True))
                values |= {number: known[number] for number in wanted if number in known}
            if edit is not None:
                values |= {number: edit(number, values[number]) for number in wanted if number in shown}
            yield from ((number, values[number]) for number in wanted if number in shown)
            sizes |= {number: size for number in wanted if (size := _size_in_memory(values[number]))}
            allocated += sum(sizes.get(number, 0) for number in wanted)
            if allocated > 2 * self.room:
                allocated = 0
                trim_heap()
            for number in (*wanted, *(n for instruction in piece for n in instruction.inputs)):
                if last_use.get(number, i) <= i:
                    values.pop(number, None)
                    sizes.pop(number, None)
            while len(sizes) > 1 and sum(sizes.values()) > self.room:
                oldest = next(iter(sizes))
                values[oldest] = self._put_away(values[oldest])
                del sizes[oldest]

    def _put_away(self, pair: Pair) -> Pair:
        def put_away(x: Any) -> Any:
            return x if isinstance(x, OnDisk) or stays_on_devices(x) else self.disk.keep(np.asarray(x))

        return jax.tree.map(put_away, pair)

    def results(self, arguments: Sequence[Pair]) -> list[Pair]:
        """Return the program's results, on disk. An argument or a constant is returned as it is."""
        wanted = self.unrolled.results
        values = dict(enumerate(arguments)) | self.constants
        shown = self.unrolled.shown
        given = dict(enumerate(arguments))
        for number, pair in self.run(self.unrolled.needed_for([*wanted, *shown]), given, {*wanted, *shown}):
            values[number] = self._put_away(pair)
            if number in shown and self.interpreter.host is not None:
                self.interpreter.host.note(shown[number], pair.lead)
        return [values[number] for number in wanted]
