"""Cutting an unrolled program into segments, and compiling those.

Compiling each instruction alone would be slow, and compiling all as one would keep too many values in memory.
So a stretch of small operations is one segment, and a large operation is one by itself. Equal segments, such
as those of a model's layers or of an earlier check, are compiled once.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax

from jaxgrad._bridge.devices import on_host, stays_on_devices
from jaxgrad._bridge.disk import loaded
from jaxgrad.parity._float64.compiling import remembered
from jaxgrad.parity._float64.interpreter import Interpreter, WideAndReal, widened
from jaxgrad.parity._float64.unrolled import Instruction, Register
from jaxgrad.parity._jax_internals import QUICK_TO_COMPILE, Equation, parameters_as_text

LARGE = 1 << 18
"""An operation on so many elements is a segment by itself."""

Segment = list[Instruction]


def inputs_of(segment: Segment) -> list[Register]:
    return [register for instruction in segment for register in instruction.inputs]


def outputs_of(segment: Segment) -> list[Register]:
    return [register for instruction in segment for register in instruction.outputs]


def _is_large(eqn: Equation) -> bool:
    return any(getattr(atom.aval, "size", 0) >= LARGE for atom in (*eqn.invars, *eqn.outvars))


def _gains_from_optimizing(eqn: Equation) -> bool:
    """XLA calls a library for products and for most convolutions, and writes its own loops for the rest."""
    if eqn.primitive.name == "conv_general_dilated":
        groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
        return bool(groups > 1 or len(eqn.params["padding"]) > 2)
    return eqn.primitive.name != "dot_general" and _is_large(eqn)


def _stands_alone(instruction: Instruction) -> bool:
    eqn = instruction.eqn
    return eqn is None or _is_large(eqn) or _gains_from_optimizing(eqn)


def _can_join(first: Instruction, second: Instruction) -> bool:
    # With a cut after each iteration of a scan, all iterations have equal segments.
    is_same_iteration = first.context.iteration == second.context.iteration
    return is_same_iteration and not _stands_alone(first) and not _stands_alone(second)


def cut_into_segments(instructions: Iterable[Instruction]) -> list[Segment]:
    segments: list[Segment] = []
    for instruction in instructions:
        if segments and _can_join(segments[-1][-1], instruction):
            segments[-1].append(instruction)
        else:
            segments.append([instruction])
    return segments


class _Compiled:
    """A segment as a jitted function. It holds nothing else of the program, since it may outlive that.

    Args:
        segment: Each of its instructions has an equation.
        local: The segment's own index for each register. Its inputs come first.
        wanted: The values to return.
        interpreter: Evaluates the equations.
    """

    def __init__(
        self,
        segment: Segment,
        local: Mapping[Register, int],
        wanted: Sequence[Register],
        interpreter: Interpreter,
    ) -> None:
        self.interpreter = interpreter
        steps = []
        for instruction in segment:
            operands = [local[register] for register in instruction.inputs]
            outputs = [local[register] for register in instruction.outputs]
            steps.append((instruction.equation, operands, outputs, instruction.truncates))
        results = [local[register] for register in wanted]

        def compute(inputs: list[WideAndReal]) -> list[WideAndReal]:
            values = {i: x._replace(wide=widened(x.wide)) for i, x in enumerate(inputs)}
            for eqn, operands, outputs, truncates in steps:
                computed = interpreter.equation(eqn, [values[i] for i in operands], truncates)
                values.update(zip(outputs, computed, strict=True))
            return [values[i] for i in results]

        is_optimized = any(_gains_from_optimizing(instruction.equation) for instruction in segment)
        self.run = jax.jit(compute, compiler_options=None if is_optimized else QUICK_TO_COMPILE)


class SegmentRunner:
    """Runs the segments of one program, and compiles those that it has not met before."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._unshared: dict[Hashable, _Compiled] = {}
        """The segments that have no description by which another program could recognise them."""

    def run(
        self, segment: Segment, values: Mapping[Register, WideAndReal], wanted: Sequence[Register]
    ) -> list[WideAndReal]:
        """Return the `wanted` results of the segment. `values` has its inputs."""
        made = outputs_of(segment)
        given = [register for register in dict.fromkeys(inputs_of(segment)) if register not in made]
        local = {register: i for i, register in enumerate(given + made)}
        compiled = self._compiled(segment, local, wanted)
        arguments = jax.tree.map(loaded, [values[register] for register in given])
        # Without waiting, JAX would run ahead and hold the operands of many segments at once.
        results = jax.block_until_ready(compiled.run(arguments))
        if self._has_draws(segment):
            # Beside sharded arrays, a callback's result gets a sharding that JAX takes for no argument.
            results = jax.tree.map(lambda x: x if stays_on_devices(x) else on_host(x), results)
        if not self._interpreter.fallback_reason:
            self._interpreter.fallback_reason = compiled.interpreter.fallback_reason
        return results

    def _has_draws(self, segment: Segment) -> bool:
        host = self._interpreter.host
        return host is not None and any(host.replayed_call(x.equation) for x in segment)

    def _compiled(
        self, segment: Segment, local: Mapping[Register, int], wanted: Sequence[Register]
    ) -> _Compiled:
        """Look the segment up by its description. With `local` indices, equal segments have equal ones."""
        interpreter = self._interpreter
        parts: list[Hashable] = [tuple(map(local.get, wanted)), interpreter.deliberate, interpreter.follow]
        can_be_shared = True
        for instruction in segment:
            eqn = instruction.equation
            params: Hashable = parameters_as_text(eqn)
            if params is None:
                params = id(eqn)
                can_be_shared = False
            types = tuple(atom.aval for atom in eqn.invars)
            operands = tuple(map(local.get, instruction.inputs))
            parts.append((eqn.primitive, params, str(eqn.ctx), instruction.truncates, types, operands))
        key = tuple(parts)

        if can_be_shared:
            # It must not keep this program's constants and host alive, and has no use for them.
            bare = Interpreter({}, interpreter.deliberate, follow=interpreter.follow)
            return remembered(key, functools.partial(_Compiled, segment, local, wanted, bare), len(segment))
        if key not in self._unshared:
            self._unshared[key] = _Compiled(segment, local, wanted, interpreter)
        return self._unshared[key]
