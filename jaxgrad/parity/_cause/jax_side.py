"""Tracing JAX's float64 run.

The unrolled program already is the graph: each of its registers becomes a value of the trace, and each
instruction a call. Running it one instruction at a time then gives the sketches. No array is kept, so
whatever is needed again later is computed again.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxgrad._bridge.devices import on_host, stays_on_devices
from jaxgrad._params import PyTree
from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.frames import (
    Stack,
    StackFrame,
    callers_in,
    code_of,
    current_frames,
    frames_of,
    is_in_packages,
)
from jaxgrad.parity._cause.parts import Chunks, RoutedValues, find_chunks
from jaxgrad.parity._cause.trace import (
    COTANGENTS,
    NO_CALL,
    WEIGHTS,
    Action,
    Trace,
    Value,
    ValueId,
    rounding_error,
)
from jaxgrad.parity._float64.interpreter import WideAndReal
from jaxgrad.parity._float64.jax_settings import in_float64_mode
from jaxgrad.parity._float64.jaxprs import MOVES
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._float64.stepwise import Stepwise, Stored
from jaxgrad.parity._float64.unrolled import Instruction, Register, Unrolled
from jaxgrad.parity._jax_internals import GRADIENT_SUM, Atom, holds_numbers, transformations_of, type_of
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import epsilon, is_float
from jaxgrad.parity._memory import trim_heap

_ACTIONS: dict[str, Action] = dict.fromkeys([*MOVES, "split", "stack", "unstack", "tile", "pad"], "move")
_ACTIONS |= dict.fromkeys(["mul", "div", "dot_general", "conv_general_dilated"], "product")
_ACTIONS |= {"gather": "other", "add": "sum", GRADIENT_SUM: "sum"}
_RESHAPES = ("reshape", "transpose", "squeeze", "broadcast_in_dim")
_LIBRARIES = ("flax", "equinox", "optax", "jaxgrad")
_CONTAINERS = ("Sequential",)


def _public_name(frame: StackFrame) -> str:
    """Return the name of the function or the layer, if users can call it."""
    name = frame.function.removesuffix(".__call__")
    if name.startswith("_") or name in _CONTAINERS or not name.isidentifier():
        return ""
    if is_in_packages(frame.file, _LIBRARIES):
        return name
    modules = jax.numpy, jax.numpy.linalg, jax.numpy.fft, jax.nn, jax.lax, jax.image, jax.scipy.special
    is_function_of_jax = name == frame.function and any(name in vars(module) for module in modules)
    return name if is_function_of_jax else ""


def _frames(instruction: Instruction) -> Iterator[StackFrame]:
    return frames_of(instruction.eqn, *instruction.context.callers)


def _stack_of(instruction: Instruction) -> Stack:
    return Stack.of(itertools.chain(_frames(instruction), current_frames()))


def _operation(instruction: Instruction) -> str:
    """Return the name of what the user has called, or else of the primitive."""
    for frame in _stack_of(instruction).called:
        if name := _public_name(frame):
            return name
    return "scan" if instruction.eqn is None else instruction.eqn.primitive.name


def _action(instruction: Instruction) -> Action:
    primitive = instruction.equation.primitive.name
    # One inside a function of JAX's, as in `softmax`, does not change the gradient.
    if primitive == "stop_gradient" and _operation(instruction) == "stop_gradient":
        return "stop"
    return _ACTIONS.get(primitive, "other")


def _is_backward(instruction: Instruction) -> bool:
    """Return whether it is in the backward pass, and is no forward value that `remat` repeats there."""
    for eqn in (instruction.equation, *instruction.context.callers):
        applied = transformations_of(eqn)
        if applied.is_recomputed:
            return False
        if applied.is_transposed:
            return True
    return False


def _unchanged(register: Register, value: WideAndReal) -> WideAndReal:
    """With an edit, a run takes the instructions one by one, and those have been compiled already."""
    return value


def _stepwise_for(unrolled: Unrolled, program: Program, arguments: list[WideAndReal]) -> Stepwise:
    own = program.stepwise(follow=any(x.real is not None for x in arguments))
    return own if unrolled is own.unrolled else Stepwise(unrolled, own.interpreter, own.room)


def along_taken_branches(program: Program, arguments: list[WideAndReal]) -> Unrolled:
    """Return the program with each `cond` replaced by the branch that it takes for these arguments."""
    unrolled = program.unrolled
    branches: dict[Hashable, int] = {}
    # Each round lays open the conds that are inside those of the last one.
    while conds := [x for x in unrolled.instructions if x.eqn is not None and x.eqn.primitive.name == "cond"]:
        stepwise = _stepwise_for(unrolled, program, arguments)
        wanted = {cond.inputs[0] for cond in conds}
        with in_float64_mode():
            values = dict(enumerate(arguments)) | stepwise.constants
            values |= dict(stepwise.run(unrolled.needed_for(wanted), values, wanted))
        for cond in conds:
            index = int(on_host(values[cond.inputs[0]].wide))
            branches[cond.context.site_of(cond.equation)] = index
        unrolled = Unrolled(program.jaxpr, program.host, branches)
    return unrolled


class JaxTrace(Trace):
    """The graph is known at once. `evaluate` adds the sketches, and has to come before any other run.

    Args:
        program: A traceable one.
        sources: Of each of its arguments.
        torch_trace: It says which parts and wholes of values are worth looking for.
        unrolled: The program `along_taken_branches`. By default each `cond` is one operation.

    Attributes:
        instructions: The calls that made the values.
        contained: Each routed value of torch's that lies within one of these, with that, and their distance.
        wholes: The sketches of some chunks, taken together.
        in_backward_pass: The values that JAX's differentiation has made.
        updated: Those that an optimizer has computed, once `take_updates_for_weights` has found them.
    """

    def __init__(
        self, program: Program, sources: Sequence[int], torch_trace: Trace, unrolled: Unrolled | None = None
    ) -> None:
        super().__init__(weight_sizes=torch_trace.weight_sizes)
        self.program = program
        self._sources = sources
        self._unrolled = unrolled or program.unrolled
        self.instructions = self._unrolled.instructions
        self.contained: list[tuple[ValueId, ValueId, float]] = []
        self.wholes: dict[Chunks, sketches.Sketch | None] = {}
        self.in_backward_pass: list[ValueId] = []
        self.updated: set[ValueId] = set()
        self._torch_sizes = {value.size for value in torch_trace.values}
        self._routed = RoutedValues(torch_trace)
        self._waiting_chunks: dict[ValueId, np.ndarray] = {}

        self._ids: dict[Register, ValueId] = {}
        for register, aval in enumerate(program.jaxpr.in_avals):
            argument = Value((), sources[register], "leaf", NO_CALL, aval.shape, str(aval.dtype))
            self._ids[register] = self.add(argument)
        for register, (atom, _) in self._unrolled.constants.items():
            self._ids[register] = self.add(self._constant(atom))
        for call_index, instruction in enumerate(self.instructions):
            self._add_outputs(call_index, instruction)
        self._registers = {value_id: register for register, value_id in self._ids.items()}

    def copy(self) -> "JaxTrace":
        """Return an equal trace that can be sketched again without changing this one."""
        other = copy.copy(self)
        other.values = list(map(copy.copy, self.values))
        return other

    def along_taken_branches(self, arguments: list[WideAndReal], torch_trace: Trace) -> "JaxTrace":
        """Return the trace with the values inside each `cond` too. Call this before `evaluate`."""
        unrolled = along_taken_branches(self.program, arguments)
        if unrolled is self._unrolled:
            return self
        return JaxTrace(self.program, self._sources, torch_trace, unrolled)

    # The graph

    def _constant(self, atom: Atom) -> Value:
        aval = type_of(atom)
        value = Value((), 0, "leaf", NO_CALL, aval.shape, str(aval.dtype))
        known = self.program.constants.get(id(atom))
        if known is not None and known.perturbed is not None:
            value.constant_error = epsilon(aval.dtype)
        return value

    def _add_outputs(self, call_index: int, instruction: Instruction) -> None:
        parents = tuple(dict.fromkeys(self._ids[register] for register in instruction.inputs))
        if instruction.eqn is None:
            first = self.values[parents[0]]
            is_stacking = instruction.layer is None
            shape = (len(instruction.inputs), *first.shape) if is_stacking else first.shape[1:]
            value = Value(parents, 0, "move", call_index, shape, first.dtype)
            self._ids[instruction.outputs[0]] = self.add(value)
            return
        action = _action(instruction)
        sources = COTANGENTS if _is_backward(instruction) else 0
        for register, var in zip(instruction.outputs, instruction.eqn.outvars, strict=True):
            value = Value(parents, sources, action, call_index, type_of(var).shape, str(type_of(var).dtype))
            self._ids[register] = self.add(value)
            if sources:
                self.in_backward_pass.append(self._ids[register])

    def result_ids(self) -> PyTree:
        """Return the ids of the results, nested as the function's outputs are."""
        return self.program.unflatten([self._ids[register] for register in self._unrolled.results])

    def _instruction_of(self, value_id: ValueId) -> Instruction | None:
        value = self.values[value_id]
        return self.instructions[value.call_index] if value.has_call else None

    def is_differentiated(self, value_id: ValueId) -> bool:
        """Return whether it is computed inside a `grad`, in the forward or in the backward pass."""
        instruction = self._instruction_of(value_id)
        if instruction is None:
            return False
        eqns = filter(None, (instruction.eqn, *instruction.context.callers))
        return any(transformations_of(eqn).is_differentiated for eqn in eqns)

    def take_updates_for_weights(self) -> None:
        """Make a leaf of all that an optimizer computes. To a later pass, its results are weights."""
        backward = set(self.in_backward_pass)
        updated = self.updated
        for value_id, value in enumerate(self.values):
            if not value.has_call:
                continue
            operands = [self.values[parent] for parent in value.parents]
            is_from_update = not updated.isdisjoint(value.parents) and not any(
                x.is_activation for x in operands
            )
            is_from_gradient = any(x.order for x in operands) and value.action != "move"
            if (is_from_update or is_from_gradient) and not self.is_differentiated(value_id):
                updated.add(value_id)
                self.values[value_id] = dataclasses.replace(value, parents=(), sources=WEIGHTS, action="leaf")
                continue
            value.sources = COTANGENTS if value_id in backward else 0
            for operand in operands:
                value.sources |= operand.sources

    # Where a value comes from

    def primitive(self, value_id: ValueId) -> str:
        """Return the name of the operation that made it, or nothing for a leaf or a layer of a scan."""
        instruction = self._instruction_of(value_id)
        return "" if instruction is None or instruction.eqn is None else instruction.eqn.primitive.name

    def expression(self, value_id: ValueId) -> Hashable:
        """Return what is equal for all that one call in the user's code makes, its gradient included."""
        instruction = self._instruction_of(value_id)
        if instruction is None or instruction.eqn is None:
            return None
        return code_of(instruction.eqn, *instruction.context.callers)[-1:]

    def made_by(self, primitive: str) -> list[ValueId]:
        """Return the first result of each operation of this kind."""
        found = (x for x in self.instructions if x.eqn is not None and x.eqn.primitive.name == primitive)
        return [self._ids[instruction.outputs[0]] for instruction in found]

    def is_made_in(self, value_id: ValueId, package: str, function: str | None = None) -> bool:
        """Return whether the user's line has called this library for it, and that the given function."""
        instruction = self._instruction_of(value_id)
        frames = [] if instruction is None else _stack_of(instruction).called
        return any(is_in_packages(x.file, [package]) and function in (None, x.function) for x in frames)

    def origin(self, value_id: ValueId) -> Hashable:
        """Return what is equal for the values that one piece of the user's code makes each time it runs."""
        instruction = self._instruction_of(value_id)
        if instruction is None or instruction.eqn is None:
            return None
        position = instruction.outputs.index(self._registers[value_id])
        return instruction.eqn.primitive, position, code_of(instruction.eqn, *instruction.context.callers)

    def location(self, value_id: ValueId) -> Location | None:
        return next(iter(self.callers(value_id)), None)

    def callers(self, value_id: ValueId) -> list[Location]:
        """Return the user's line that made a value, and then the lines that called it."""
        instruction = self._instruction_of(value_id)
        if instruction is None:
            return []
        own = _stack_of(instruction).location(_operation(instruction))
        if own is None:
            return []
        own = dataclasses.replace(own, iteration=instruction.context.iteration)
        return [dataclasses.replace(at, side="JAX") for at in (own, *callers_in(_frames(instruction)))]

    # Sketching

    def evaluate(
        self,
        arguments: list[WideAndReal],
        wanted: Collection[ValueId],
        masked: Callable[[np.ndarray], np.ndarray] | None = None,
        largest: float = math.inf,
    ) -> None:
        """Sketch the forward pass, the `wanted` values, and all that they come from.

        Args:
            arguments: The program's. If they have their real dtypes too, each value's error is measured.
            wanted: The last values to sketch.
            masked: Gives an activation without the positions that are not compared.
            largest: A value with more elements gets no sketch.
        """
        trim_heap()
        self._arguments = dict(enumerate(arguments))
        self._masked = masked
        self._stepwise = _stepwise_for(self._unrolled, self.program, arguments)
        # A right value that the port forgets to use still shows that the fault comes after it.
        forward = [x for x, value in enumerate(self.values) if value.is_activation and not value.order]
        self._needed = self._unrolled.needed_for(self._registers[x] for x in (*wanted, *forward))
        touched: set[Register] = set()
        for instruction in self._needed:
            touched.update(instruction.inputs, instruction.outputs)
        self._sketched = {register for register in touched if self._is_worth_a_sketch(register, largest)}
        sketched_ids = [self._ids[register] for register in self._sketched]
        self._chunks = find_chunks(self, sketched_ids, self.origin, self._torch_sizes)
        with in_float64_mode():
            for register, leaf in (self._arguments | self._stepwise.constants).items():
                if register in self._sketched:
                    self._sketch(self._ids[register], leaf)
        self.sketch_again(lambda value_id, array: None)

    def sketch_again(self, replace: Callable[[ValueId, Stored], np.ndarray | None]) -> None:
        """Evaluate as before. `replace` sees each value once it is sketched, and may give another."""
        self.contained = []
        self.wholes = {}
        self._waiting_chunks = {}

        def edit(register: Register, computed: WideAndReal) -> WideAndReal:
            value_id = self._ids[register]
            self._sketch(value_id, computed)
            replacement = replace(value_id, computed.wide)
            if replacement is None:
                return computed
            self.values[value_id].sketch = self.sketch_of(replacement, is_arranged=True)
            return WideAndReal(replacement)

        with in_float64_mode():
            for _ in self._stepwise.run(self._needed, self._arguments, self._sketched, edit):
                pass

    def sketch_of(self, activation: Stored, is_arranged: bool = False) -> sketches.Sketch | None:
        exact = np.asarray(activation)
        if self._masked is not None:
            exact = self._masked(exact)
        return sketches.sketch(exact, sketches.in_order(exact), is_arranged)

    def _is_worth_a_sketch(self, register: Register, largest: float) -> bool:
        value = self.values[self._ids[register]]
        if value.size > largest or not holds_numbers(value.dtype):
            return False
        if value.order and value.size in self.weight_sizes:  # It is the gradient of a large weight.
            return False
        if register in self._unrolled.stacks:  # Its layers stand for it.
            return False
        return not self.is_weight(value.parents, value.sources, value.action)

    def _sketch_with_same_elements(self, value_id: ValueId) -> sketches.Sketch | None:
        """Return the sketch of the value that this one is reshaped from, which saves sorting it."""
        if len(self._routed) or value_id in self._chunks:  # These need the sorted elements anyway.
            return None
        instruction = self._instruction_of(value_id)
        if instruction is None or instruction.eqn is None or instruction.eqn.primitive.name not in _RESHAPES:
            return None
        value = self.values[value_id]
        original = self.values[value.parents[0]]
        return original.sketch if original.size == value.size else None

    def _sketch(self, value_id: ValueId, computed: WideAndReal) -> None:
        value = self.values[value_id]
        exact = on_host(computed.wide)
        if computed.real is not None and is_float(exact):
            value.error = rounding_error(on_host(computed.real), exact)
        if value.is_activation and self._masked is not None:
            exact = self._masked(exact)
        elif (original := self._sketch_with_same_elements(value_id)) is not None:
            is_transposed = self.instructions[value.call_index].equation.primitive.name == "transpose"
            value.sketch = original if is_transposed else sketches.rearranged(original, exact)
            return
        ordered = sketches.in_order(exact)
        value.sketch = sketches.sketch(exact, ordered)
        if value_id in self._chunks:
            self._add_chunk(value_id, ordered)
        if value.is_activation and value.is_distinctive:
            for torch_id, distance in self._routed.inside(ordered, exact.size):
                self.contained.append((torch_id, value_id, distance))

    def _add_chunk(self, value_id: ValueId, ordered: np.ndarray) -> None:
        """Keep its elements until the last chunk of its group has come, and then sketch them as one."""
        self._waiting_chunks[value_id] = ordered
        chunks = self._chunks[value_id]
        if all(chunk in self._waiting_chunks for chunk in chunks):
            whole = np.sort(np.concatenate([self._waiting_chunks.pop(chunk) for chunk in chunks]))
            self.wholes[chunks] = sketches.sketch(whole, whole)

    # Computing some values again

    def _by_register(self, arrays: Mapping[ValueId, Stored]) -> dict[Register, WideAndReal]:
        return {self._registers[value_id]: WideAndReal(x) for value_id, x in arrays.items()}

    def arrays(
        self, value_ids: Collection[ValueId], replaced: Mapping[ValueId, Stored]
    ) -> dict[ValueId, Stored]:
        """Return these values in float64, on disk, given that some earlier ones are `replaced`."""
        known = self._arguments | self._stepwise.constants | self._by_register(replaced)
        wanted = {self._registers[value_id] for value_id in value_ids}
        arrays = {self._ids[register]: known[register].wide for register in wanted & known.keys()}
        instructions = self._unrolled.needed_for(wanted, known)
        with in_float64_mode():
            for register, computed in self._stepwise.run(instructions, known, wanted, _unchanged):
                array = computed.wide
                if not stays_on_devices(array):
                    array = self._stepwise.disk.keep(np.asarray(array))
                arrays[self._ids[register]] = array
        return arrays

    def with_exact(
        self, exact_ids: Collection[ValueId], value_ids: Collection[ValueId]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return these values in float64 and in their real dtypes, if `exact_ids` lose no digits."""
        exact = {self._registers[value_id] for value_id in exact_ids}
        wanted = {self._registers[value_id] for value_id in value_ids}

        def edit(register: Register, value: WideAndReal) -> WideAndReal:
            if register not in exact:
                return value
            return value._replace(real=on_host(value.wide).astype(value.real.dtype))

        with in_float64_mode():
            run = self._stepwise.run(self._unrolled.needed_for(wanted), self._arguments, wanted | exact, edit)
            return [(on_host(x.wide), on_host(x.real)) for register, x in run if register in wanted]

    def continued(
        self, known: Mapping[ValueId, Stored], value_ids: Collection[ValueId]
    ) -> Iterator[tuple[ValueId, Stored]]:
        """Yield these values, as they follow from the known ones."""
        given = self._by_register(known)
        wanted = {self._registers[value_id] for value_id in value_ids}
        instructions = self._unrolled.needed_for(wanted, given)
        with in_float64_mode():
            run = self._stepwise.run(instructions, self._arguments | given, wanted, _unchanged)
            for register, computed in run:
                yield self._ids[register], computed.wide
