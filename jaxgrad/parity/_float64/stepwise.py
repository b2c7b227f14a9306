"""Running an unrolled program in float64 piece by piece, so that its values can be seen and let go.

Compiling each operation alone would be slow. So a stretch of small operations is compiled as one piece, and
equal pieces, such as those of a model's layers, are compiled once.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad.parity._float64.interpreter import QUICK_TO_COMPILE, Interpreter, Pair, widened
from jaxgrad.parity._float64.jaxprs import inner_programs
from jaxgrad.parity._float64.unrolled import Instruction, Unrolled

_LARGE = 1 << 18  # An operation on so many elements begins a new piece.


def _is_large(instruction: Instruction) -> bool:
    eqn: Any = instruction.eqn
    return any(getattr(atom.aval, "size", 0) >= _LARGE for atom in (*eqn.invars, *eqn.outvars))


def _pieces(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    piece: list[Instruction] = []
    for instruction in instructions:
        if piece and (
            instruction.eqn is None
            or piece[-1].eqn is None
            or instruction.context.iteration != piece[-1].context.iteration
            or _is_large(instruction)
        ):
            yield piece
            piece = []
        piece.append(instruction)
    if piece:
        yield piece


def _without_equation(instruction: Instruction, inputs: list[Pair]) -> Pair:
    if instruction.layer is not None:
        return jax.tree.map(lambda x: x[instruction.layer], inputs[0])
    return jax.tree.map(lambda *layers: jnp.stack(layers), *inputs)


@dataclasses.dataclass
class Stepwise:
    """`interpreter` has the constants, and says which sides are computed."""

    unrolled: Unrolled
    interpreter: Interpreter
    _compiled: dict[Hashable, Callable[[list[Pair]], list[Pair]]] = dataclasses.field(default_factory=dict)

    def constants(self) -> dict[int, Pair]:
        return {
            number: self.interpreter.constant(*found) for number, found in self.unrolled.constants.items()
        }

    def _run_piece(
        self, piece: list[Instruction], values: Mapping[int, Pair], wanted: list[int]
    ) -> list[Pair]:
        made = [number for instruction in piece for number in instruction.outputs]
        read = dict.fromkeys(number for instruction in piece for number in instruction.inputs)
        given = [number for number in read if number in values]

        def compute(inputs: list[Pair]) -> list[Pair]:
            own = {n: x._replace(wide=widened(x.wide)) for n, x in zip(given, inputs, strict=True)}
            for instruction in piece:
                operands = [own[number] for number in instruction.inputs]
                results = self.interpreter.equation(instruction.eqn, operands, instruction.body)
                own.update(zip(instruction.outputs, results, strict=True))
            return [own[number] for number in wanted]

        # With the values numbered afresh, equal pieces have equal keys.
        local = {number: i for i, number in enumerate(given + made)}
        key: list[Hashable] = [tuple(map(local.get, wanted))]
        for instruction in piece:
            eqn: Any = instruction.eqn
            types = tuple(atom.aval for atom in eqn.invars)
            options = (
                id(eqn) if inner_programs(eqn) and "scatter" not in eqn.primitive.name else str(eqn.params)
            )
            key.append((eqn.primitive, options, types, tuple(map(local.get, instruction.inputs))))
        compiled = self._compiled.setdefault(tuple(key), jax.jit(compute, compiler_options=QUICK_TO_COMPILE))
        # Without waiting, JAX would run ahead and hold the operands of many pieces at once.
        return jax.block_until_ready(compiled([values[number] for number in given]))

    def run(
        self, instructions: Sequence[Instruction], arguments: Sequence[Pair], shown: Collection[int]
    ) -> Iterator[tuple[int, Pair]]:
        """Yield the values that are to be `shown`, as they are computed. Use it in `in_float64_mode`."""
        values = dict(enumerate(arguments)) | self.constants()
        pieces = list(_pieces(instructions))
        last_use = {
            n: i for i, piece in enumerate(pieces) for instruction in piece for n in instruction.inputs
        }
        for i, piece in enumerate(pieces):
            made = [number for instruction in piece for number in instruction.outputs]
            wanted = [number for number in made if number in shown or last_use.get(number, i) > i]
            if piece[0].eqn is None:
                values[made[0]] = _without_equation(piece[0], [values[n] for n in piece[0].inputs])
            else:
                values.update(zip(wanted, self._run_piece(piece, values, wanted), strict=True))
            yield from ((number, values[number]) for number in wanted if number in shown)
            for number in (*wanted, *(n for instruction in piece for n in instruction.inputs)):
                if last_use.get(number, i) <= i:
                    values.pop(number, None)
