"""Tracing JAX's float64 twin."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.devices import on_host
from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.frames import Frame, Stack, current_frames, folder_of, frames_of
from jaxgrad.parity._cause.trace import COTANGENTS, ROUTED, WEIGHTS, Action, Trace, Value, rounding_error
from jaxgrad.parity._float64.interpreter import Pair
from jaxgrad.parity._float64.jaxprs import MOVES
from jaxgrad.parity._float64.program import Program, in_float64_mode
from jaxgrad.parity._float64.unrolled import Instruction
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import epsilon, is_float

_ACTIONS: dict[str, Action] = dict.fromkeys([*MOVES, "split", "stack", "unstack", "tile", "pad"], "move")
_ACTIONS |= dict.fromkeys(["mul", "div", "dot_general", "conv_general_dilated"], "product")
_ACTIONS |= {"gather": "other", "add": "sum", "add_any": "sum"}
_LIBRARIES = ("flax", "equinox", "optax", "jaxgrad")
_CONTAINERS = ("Sequential",)


def _public_name(frame: Frame) -> str:
    """Of the function or the layer, if users can call it."""
    name = frame.function.removesuffix(".__call__")
    if name.startswith("_") or name in _CONTAINERS or not name.isidentifier():
        return ""
    if frame.file.startswith(tuple(filter(None, map(folder_of, _LIBRARIES)))):
        return name
    modules = jax.numpy, jax.numpy.linalg, jax.numpy.fft, jax.nn, jax.lax, jax.image, jax.scipy.special
    return name if name == frame.function and any(name in vars(module) for module in modules) else ""


def _stack_of(instruction: Instruction) -> Stack:
    return Stack.of(
        itertools.chain(frames_of(instruction.eqn, *instruction.context.callers), current_frames())
    )


def _operation(instruction: Instruction) -> str:
    primitive = instruction.eqn.primitive.name if instruction.eqn else "scan"
    return next(filter(None, map(_public_name, _stack_of(instruction).called)), primitive)


def _is_backward(instruction: Instruction) -> bool:
    """`remat` repeats the forward pass inside the backward pass."""
    for eqn in filter(None, (instruction.eqn, *instruction.context.callers)):
        names = str(eqn.source_info.name_stack)
        if "rematted_computation" in names or "transpose(" in names:
            return "rematted_computation" not in names
    return False


class JaxTrace(Trace):
    """The graph is known at once. `evaluate` adds the sketches.

    Args:
        program: A traceable one.
        sources: Of each of its arguments.
        theirs: torch's trace.

    Attributes:
        numbers: The number here of each value of the unrolled program.
        contained: Each routed value of torch's that lies within one of these, with that, and their distance.
        in_backward_pass: The values that JAX's differentiation has made.
    """

    def __init__(self, program: Program, sources: Sequence[int], theirs: Trace) -> None:
        super().__init__(weight_sizes=theirs.weight_sizes)
        self.program = program
        self.instructions = program.unrolled.instructions
        self.numbers: dict[int, int] = {}
        self.contained: list[tuple[int, int, float]] = []
        self.in_backward_pass: list[int] = []
        routed = {
            i: x
            for i, x in enumerate(theirs.values)
            if x.sources & ROUTED and x.sketch and x.sketch.is_telling
        }
        self._routed = np.array(list(routed), int)
        self._routed_sizes = np.array([math.prod(x.shape) for x in routed.values()])
        self._routed_rows = np.array([x.sketch.numbers for x in routed.values() if x.sketch])
        for i, aval in enumerate(program.jaxpr.in_avals):
            self.numbers[i] = self.add(Value((), sources[i], "leaf", -1, aval.shape, str(aval.dtype)))
        for i, (atom, _) in program.unrolled.constants.items():
            value = Value((), 0, "leaf", -1, atom.aval.shape, str(atom.aval.dtype))
            if id(atom) in program.constants and program.constants[id(atom)].perturbed is not None:
                value.constant_error = epsilon(atom.aval.dtype)
            self.numbers[i] = self.add(value)
        for site, instruction in enumerate(self.instructions):
            self._add_outputs(site, instruction)
        self._in_program = {number: i for i, number in self.numbers.items()}

    def _add_outputs(self, site: int, instruction: Instruction) -> None:
        parents = tuple(dict.fromkeys(self.numbers[i] for i in instruction.inputs))
        if instruction.eqn is None:
            first = self.values[parents[0]]
            shape = (len(instruction.inputs), *first.shape) if instruction.layer is None else first.shape[1:]
            self.numbers[instruction.outputs[0]] = self.add(
                Value(parents, 0, "move", site, shape, first.dtype)
            )
            return
        action = _ACTIONS.get(instruction.eqn.primitive.name, "other")
        if instruction.eqn.primitive.name == "stop_gradient" and _operation(instruction) == "stop_gradient":
            action = "stop"  # And not one inside a function of JAX's, as in `softmax`.
        sources = COTANGENTS if _is_backward(instruction) else 0
        for i, var in zip(instruction.outputs, instruction.eqn.outvars, strict=True):
            self.numbers[i] = self.add(
                Value(parents, sources, action, site, var.aval.shape, str(var.aval.dtype))
            )
            if sources:
                self.in_backward_pass.append(self.numbers[i])

    def result_numbers(self) -> Any:
        """As the function's outputs."""
        return self.program.unflatten([self.numbers[i] for i in self.program.unrolled.results])

    def _is_sketched(self, number: int, largest: float) -> bool:
        value = self.values[number]
        is_weight = value.sources == WEIGHTS and value.action in ("leaf", "move")
        is_numeric = not value.dtype.startswith(("key", "float0", "[("))
        if value.order and math.prod(value.shape) in self.weight_sizes:
            return False
        if self._in_program[number] in self.program.unrolled.stacks:  # Its layers stand for it.
            return False
        return is_numeric and not is_weight and math.prod(value.shape) <= largest

    def _sketch(self, number: int, pair: Pair, masked: Callable[[np.ndarray], np.ndarray]) -> None:
        value = self.values[number]
        exact = on_host(pair.wide)
        if pair.real is not None and is_float(exact):
            value.error = rounding_error(on_host(pair.real), exact)
        if value.is_activation:
            exact = masked(exact)
        ordered = sketches.in_order(exact)
        value.sketch = sketches.sketch(exact, ordered)
        if not (value.is_activation and value.sketch and value.sketch.is_telling):
            return
        # A port may run every expert on all tokens, where torch runs each on its own.
        if (smaller := self._routed_sizes < exact.size).any():
            distances = sketches.distances_into(self._routed_rows[smaller], ordered)
            for i in np.flatnonzero(np.isfinite(distances)):
                self.contained.append((int(self._routed[smaller][i]), number, float(distances[i])))

    def evaluate(
        self,
        arguments: list[Pair],
        wanted: Collection[int],
        masked: Callable[[np.ndarray], np.ndarray] = lambda x: x,
        largest: float = math.inf,
    ) -> None:
        """Sketch these values and all that they come from. With real arguments too, measure their errors."""
        stepwise = self.program.stepwise(follow=any(pair.real is not None for pair in arguments))
        instructions = self.program.unrolled.needed_for(self._in_program[number] for number in wanted)
        touched = {i for instruction in instructions for i in (*instruction.inputs, *instruction.outputs)}
        shown = {i for i in touched if self._is_sketched(self.numbers[i], largest)}
        with in_float64_mode():
            for i, pair in (dict(enumerate(arguments)) | stepwise.constants()).items():
                if i in shown:
                    self._sketch(self.numbers[i], pair, masked)
            for i, pair in stepwise.run(instructions, arguments, shown):
                self._sketch(self.numbers[i], pair, masked)

    def location(self, number: int) -> Location | None:
        if (site := self.values[number].site) < 0:
            return None
        instruction = self.instructions[site]
        found = _stack_of(instruction).location(_operation(instruction))
        return found and dataclasses.replace(found, iteration=instruction.context.iteration)
