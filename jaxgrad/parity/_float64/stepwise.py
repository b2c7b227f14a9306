"""Running an unrolled program in float64 one segment at a time.

This has two uses. The search for a line has to see every value, and to replace some. And a large model fits
in memory only if each value is dropped after its last use, and those that wait for the backward pass are put
on disk.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.devices import aligned_zeros, stays_on_devices
from jaxgrad._bridge.disk import Disk, OnDisk, loaded
from jaxgrad.parity._float64.interpreter import Interpreter, WideAndReal
from jaxgrad.parity._float64.segments import (
    LARGE,
    Segment,
    SegmentRunner,
    cut_into_segments,
    inputs_of,
    outputs_of,
)
from jaxgrad.parity._float64.unrolled import Instruction, Register, Unrolled
from jaxgrad.parity._memory import trim_heap

_WORTH_PAGING = LARGE // 16  # Elements. A smaller array always stays in memory.

Stored = jax.Array | np.ndarray | OnDisk
"""An array, wherever it is."""
Edit = Callable[[Register, WideAndReal], WideAndReal]
"""Sees a value as it is computed, and returns the one to go on with."""


def _can_go_to_disk(x: Stored) -> bool:
    return not isinstance(x, OnDisk) and not stays_on_devices(x)


def _on_disk(value: WideAndReal, disk: Disk) -> WideAndReal:
    return jax.tree.map(lambda x: disk.keep(np.asarray(x)) if _can_go_to_disk(x) else x, value)


def _pageable_bytes(value: WideAndReal) -> int:
    return sum(x.nbytes for x in value if x is not None and _can_go_to_disk(x) and x.size >= _WORTH_PAGING)


def _layer_of(index: int, stack: Stored) -> Stored:
    return np.asarray(stack)[index] if _can_go_to_disk(stack) else stack[index]


def _stacked(*layers: Stored) -> Stored:
    if any(map(stays_on_devices, layers)):
        return jnp.stack(list(map(loaded, layers)))
    # A layer that is an argument, passed on as it is, has not been widened.
    widest = max((x.dtype for x in layers), key=lambda dtype: dtype.itemsize)
    stack = aligned_zeros((len(layers), *layers[0].shape), widest)
    for i, layer in enumerate(layers):
        stack[i] = layer
    return stack


def _sliced_or_stacked(instruction: Instruction, inputs: list[WideAndReal]) -> WideAndReal:
    """Run one of the two instructions that stand in for a scan."""
    if instruction.layer is None:
        return jax.tree.map(_stacked, *inputs)
    return jax.tree.map(functools.partial(_layer_of, instruction.layer), inputs[0])


class _Memory:
    """The values that a run still needs. Large ones stay in memory up to `room` bytes, the newest first."""

    def __init__(self, given: dict[Register, WideAndReal], room: float, disk: Disk) -> None:
        self.values = given
        self._room = room
        self._disk = disk
        self._resident: dict[Register, int] = {}
        """The bytes of each large value in memory, the oldest first."""
        self._allocated_since_trim = 0

    def count(self, new: Iterable[Register]) -> None:
        """Take note of the room that these values take."""
        for register in new:
            if size := _pageable_bytes(self.values[register]):
                self._resident[register] = size
                self._allocated_since_trim += size
        if self._allocated_since_trim > 2 * self._room:
            self._allocated_since_trim = 0
            trim_heap()

    def drop(self, dead: Iterable[Register]) -> None:
        for register in dead:
            self.values.pop(register, None)
            self._resident.pop(register, None)

    def make_room(self) -> None:
        # The newest value stays, however large it is, since the next segment is likely to read it.
        while len(self._resident) > 1 and sum(self._resident.values()) > self._room:
            oldest = next(iter(self._resident))
            self.values[oldest] = _on_disk(self.values[oldest], self._disk)
            del self._resident[oldest]


def _lifetimes(
    segments: Sequence[Segment], shown: Collection[Register]
) -> Iterator[tuple[Segment, list[Register], list[Register]]]:
    """Yield each segment, those of its results that are wanted, and the values that are dead after it."""
    last_use = {}
    for position, segment in enumerate(segments):
        last_use.update(dict.fromkeys(inputs_of(segment), position))
    for position, segment in enumerate(segments):
        wanted = [x for x in outputs_of(segment) if x in shown or last_use.get(x, position) > position]
        dead = [x for x in wanted + inputs_of(segment) if last_use.get(x, position) <= position]
        yield segment, wanted, dead


class Stepwise:
    """Runs one program, or parts of it. Use it in `in_float64_mode`.

    Args:
        unrolled: The program.
        interpreter: It has the constants, and says which precisions are computed.
        room: How many bytes of values stay in memory between two segments. The others wait on `disk`.
    """

    def __init__(self, unrolled: Unrolled, interpreter: Interpreter, room: float) -> None:
        self.unrolled = unrolled
        self.interpreter = interpreter
        self.room = room
        self.disk = Disk()
        self._runner = SegmentRunner(interpreter)

    @functools.cached_property
    def constants(self) -> dict[Register, WideAndReal]:
        constants = {}
        for register, (atom, value) in self.unrolled.constants.items():
            constants[register] = self.interpreter.constant(atom, value)
        return constants

    def _compute(
        self, segment: Segment, values: Mapping[Register, WideAndReal], wanted: list[Register]
    ) -> dict[Register, WideAndReal]:
        first = segment[0]
        if first.eqn is None:
            return {first.outputs[0]: _sliced_or_stacked(first, [values[x] for x in first.inputs])}
        return dict(zip(wanted, self._runner.run(segment, values, wanted), strict=True))

    def run(
        self,
        instructions: Sequence[Instruction],
        known: Mapping[Register, WideAndReal],
        shown: Collection[Register],
        edit: Edit | None = None,
    ) -> Iterator[tuple[Register, WideAndReal]]:
        """Yield the values that are to be `shown`, as they are computed.

        Args:
            instructions: Those to run, in order.
            known: The values to start from. They hold even where an instruction computes them again.
            shown: The values to yield.
            edit: May replace each of those. Every instruction is then a segment by itself.
        """
        segments = cut_into_segments(instructions) if edit is None else [[x] for x in instructions]
        memory = _Memory(self.constants | dict(known), self.room, self.disk)
        values = memory.values  # No other name may hold a value, or dropping it would free nothing.
        for segment, wanted, dead in _lifetimes(segments, shown):
            values.update(self._compute(segment, values, wanted))
            for register in wanted:
                if register in known:
                    values[register] = known[register]
                if register in shown:
                    if edit is not None:
                        values[register] = edit(register, values[register])
                    yield register, values[register]
            memory.count(wanted)
            memory.drop(dead)
            memory.make_room()

    def results(self, arguments: Sequence[WideAndReal]) -> list[WideAndReal]:
        """Return the program's results, on disk. An argument or a constant is returned as it is."""
        for_the_host = self.unrolled.shown
        wanted = {*self.unrolled.results, *for_the_host}
        given = dict(enumerate(arguments))
        values = given | self.constants
        for register, value in self.run(self.unrolled.needed_for(wanted), given, wanted):
            values[register] = _on_disk(value, self.disk)
            if register in for_the_host and self.interpreter.host is not None:
                self.interpreter.host.note(for_the_host[register], value.lead)
        return [values[register] for register in self.unrolled.results]
