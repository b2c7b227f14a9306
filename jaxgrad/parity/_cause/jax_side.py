"""Tracing JAX's float64 run."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.devices import on_host, stays_on_devices
from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.frames import (
    Frame,
    Stack,
    callers_in,
    code_of,
    current_frames,
    folder_of,
    frames_of,
)
from jaxgrad.parity._cause.trace import COTANGENTS, ROUTED, WEIGHTS, Action, Trace, Value, rounding_error
from jaxgrad.parity._float64.interpreter import Pair
from jaxgrad.parity._float64.jax_settings import in_float64_mode
from jaxgrad.parity._float64.jaxprs import MOVES
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._float64.stepwise import Instruction
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import epsilon, is_float
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._memory import trim_heap

_ACTIONS: dict[str, Action] = dict.fromkeys([*MOVES, "split", "stack", "unstack", "tile", "pad"], "move")
_ACTIONS |= dict.fromkeys(["mul", "div", "dot_general", "conv_general_dilated"], "product")
_ACTIONS |= {"gather": "other", "add": "sum", "add_any": "sum"}
_RESHAPES = ("reshape", "transpose", "squeeze", "broadcast_in_dim")
_LIBRARIES = ("flax", "equinox", "optax", "jaxgrad")
_CONTAINERS = ("Sequential",)


def _public_name(frame: Frame) -> str:
    """Return the name of the function or the layer, if users can call it."""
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
    """Return whether it is in the backward pass, and is no forward value that `remat` repeats there."""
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
        wholes: The sketches of some groups of values, taken together.
        in_backward_pass: The values that JAX's differentiation has made.
    """

    def __init__(self, program: Program, sources: Sequence[int], theirs: Trace) -> None:
        super().__init__(weight_sizes=theirs.weight_sizes)
        self.program = program
        self.instructions = program.unrolled.instructions
        self.numbers: dict[int, int] = {}
        self.contained: list[tuple[int, int, float]] = []
        self.in_backward_pass: list[int] = []
        self.wholes: dict[tuple[int, ...], sketches.Sketch | None] = {}
        self._their_sizes = {value.size for value in theirs.values}
        self._gathered: dict[int, np.ndarray] = {}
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
        self.in_program = {number: i for i, number in self.numbers.items()}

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
        """Return the numbers of the results, nested as the function's outputs are."""
        return self.program.unflatten([self.numbers[i] for i in self.program.unrolled.results])

    def _is_sketched(self, number: int, largest: float) -> bool:
        value = self.values[number]
        is_weight = self.is_weight(value.parents, value.sources, value.action)
        is_numeric = not value.dtype.startswith(("key", "float0", "[("))
        if value.order and math.prod(value.shape) in self.weight_sizes:
            return False
        if self.in_program[number] in self.program.unrolled.stacks:  # Its layers stand for it.
            return False
        return is_numeric and not is_weight and math.prod(value.shape) <= largest

    def origin(self, number: int) -> Hashable:
        """Return what is equal for the values that one piece of the user's code makes each time it runs."""
        if (site := self.values[number].site) < 0 or (eqn := self.instructions[site].eqn) is None:
            return None
        instruction = self.instructions[site]
        return (
            eqn.primitive,
            instruction.outputs.index(self.in_program[number]),
            code_of(eqn, *instruction.context.callers),
        )

    def _pieces(self, numbers: Iterable[int]) -> dict[int, list[int]]:
        """Return the groups of values that may together be one of torch's, by each of their members.

        A port that runs a sequence in pieces, with a cache, runs the same code on the same weights for each.
        """
        weights: list[int] = []  # For each value, a bit for each weight that it comes from.
        for number, value in enumerate(self.values):
            own = 1 << number if value.action == "leaf" and value.sources == WEIGHTS else 0
            weights.append(functools.reduce(operator.or_, (weights[n] for n in value.parents), own))
        groups: dict[Hashable, list[int]] = {}
        for number in sorted(numbers):
            if self.values[number].is_activation and (origin := self.origin(number)):
                groups.setdefault((origin, weights[number]), []).append(number)
        sizes = {size for size in self._their_sizes if size <= Locating.LARGEST_IN_PIECES}
        return {
            number: group
            for group in groups.values()
            if len(group) > 1 and sum(self.values[n].size for n in group) in sizes
            for number in group
        }

    def _sketch(self, number: int, pair: Pair) -> None:
        value = self.values[number]
        exact = on_host(pair.wide)
        if pair.real is not None and is_float(exact):
            value.error = rounding_error(on_host(pair.real), exact)
        if value.is_activation and self._masked is not None:
            exact = self._masked(exact)
        elif (
            value.site >= 0 and (eqn := self.instructions[value.site].eqn) and eqn.primitive.name in _RESHAPES
        ):
            original = self.values[value.parents[0]]
            if (
                original.sketch
                and original.size == value.size
                and not (self._routed.size or number in self._groups)
            ):
                value.sketch = sketches.rearranged(original.sketch, exact)
                return
        ordered = sketches.in_order(exact)
        value.sketch = sketches.sketch(exact, ordered)
        if group := self._groups.get(number):
            self._gathered[number] = ordered
            if all(n in self._gathered for n in group):
                whole = np.sort(np.concatenate([self._gathered.pop(n) for n in group]))
                self.wholes[tuple(group)] = sketches.sketch(whole, whole)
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
        masked: Callable[[np.ndarray], np.ndarray] | None = None,
        largest: float = math.inf,
    ) -> None:
        """Sketch these values and all that they come from. With real arguments too, measure their errors."""
        trim_heap()
        self._arguments = dict(enumerate(arguments))
        self._masked = masked
        self._stepwise = self.program.stepwise(follow=any(pair.real is not None for pair in arguments))
        self._needed = self.program.unrolled.needed_for(self.in_program[number] for number in wanted)
        touched = {i for instruction in self._needed for i in (*instruction.inputs, *instruction.outputs)}
        self._shown = {i for i in touched if self._is_sketched(self.numbers[i], largest)}
        self._groups = self._pieces(self.numbers[i] for i in self._shown)
        with in_float64_mode():
            for i, pair in (self._arguments | self._stepwise.constants).items():
                if i in self._shown:
                    self._sketch(self.numbers[i], pair)
        self.sketch_again(lambda number, exact: None)

    def sketch_again(self, replace: Callable[[int, np.ndarray], np.ndarray | None]) -> None:
        """Evaluate as before. `replace` sees each value once it is sketched, and may give another."""
        self.contained = []
        self.wholes = {}
        self._gathered = {}

        def edit(i: int, pair: Pair) -> Pair:
            self._sketch(self.numbers[i], pair)
            other = replace(self.numbers[i], pair.wide)
            if other is None:
                return pair
            self.values[self.numbers[i]].sketch = self.sketch_of(other)
            return Pair(other)

        with in_float64_mode():
            collections.deque(self._stepwise.run(self._needed, self._arguments, self._shown, edit), maxlen=0)

    def sketch_of(self, activation: np.ndarray) -> sketches.Sketch | None:
        exact = np.asarray(activation) if self._masked is None else self._masked(np.asarray(activation))
        return sketches.sketch(exact, sketches.in_order(exact))

    def arrays(self, numbers: Collection[int], replaced: Mapping[int, Any]) -> dict[int, Any]:
        """Return these values in float64, on disk, given that some earlier ones are `replaced`."""
        known = (
            self._arguments
            | self._stepwise.constants
            | {self.in_program[n]: Pair(x) for n, x in replaced.items()}
        )
        wanted = {self.in_program[number] for number in numbers}
        arrays = {self.numbers[i]: known[i].wide for i in wanted & known.keys()}
        instructions = self.program.unrolled.needed_for(wanted, known)
        with in_float64_mode():
            for i, pair in self._stepwise.run(instructions, known, wanted, lambda i, pair: pair):
                is_plain = not stays_on_devices(pair.wide)
                arrays[self.numbers[i]] = (
                    self._stepwise.disk.keep(np.asarray(pair.wide)) if is_plain else pair.wide
                )
        return arrays

    def continued(
        self, known: Mapping[int, Any], numbers: Collection[int]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield these values, as they follow from the known ones."""
        given = {self.in_program[number]: Pair(x) for number, x in known.items()}
        wanted = {self.in_program[number] for number in numbers}
        instructions = self.program.unrolled.needed_for(wanted, given)
        with in_float64_mode():
            for i, pair in self._stepwise.run(
                instructions, self._arguments | given, wanted, lambda i, pair: pair
            ):
                yield self.numbers[i], pair.wide

    def location(self, number: int) -> Location | None:
        return next(iter(self.callers(number)), None)

    def callers(self, number: int) -> list[Location]:
        """Return the user's line that made a value, and then the lines that called it."""
        if (site := self.values[number].site) < 0:
            return []
        instruction = self.instructions[site]
        frames = list(frames_of(instruction.eqn, *instruction.context.callers))
        own = _stack_of(instruction).location(_operation(instruction))
        if own is None:
            return []
        locations = [dataclasses.replace(own, iteration=instruction.context.iteration), *callers_in(frames)]
        return [dataclasses.replace(at, side="JAX") for at in locations]
