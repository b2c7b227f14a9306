"""What one side computed, value by value. torch's trace is a stored format: see docs/formats.md.

A trace is a graph. Each tensor is a `Value`, which names the values that it was computed from by their ids,
and has a sketch in place of its elements. For `y = relu(x @ w)` it is

    id  parents  sources  action
    0            INPUTS   leaf      x
    1            WEIGHTS  leaf      w
    2   0, 1     INPUTS   product   x @ w
    3   2        INPUTS   other     y
"""

import dataclasses
import functools
import json
import math
import pathlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxgrad._bridge.disk import Disk
from jaxgrad.parity._cause.sketches import LENGTH, Sketch
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._judge.numbers import distance, largest
from jaxgrad.parity._judge.tolerances import Locating

ValueId = int
"""The index of a value in its trace. The two sides' ids have nothing to do with each other."""
NO_CALL = -1

# What a value depends on, as bits.
INDICES = 1
"""An input that is an integer."""
WEIGHTS = 2
INPUTS = INDICES | WEIGHTS
"""A float input, or else both of the above."""
COTANGENTS = 4
DIRECTIONS = 8
"""Those of a second derivative."""
ROUTED = 16
"""Rows that the data chose, as for an expert."""

Action = Literal["leaf", "move", "stop", "product", "sum", "other"]
"""What made a value. A "stop" cuts off its gradient."""


class TorchCall(NamedTuple):
    """One call of torch. Its tensors stand as their shapes, in lists."""

    location: Location | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    position: int = 0
    """`2 * i + 1` inside the i-th of `Trace.layers`, `2 * i` before it, and -1 in a weight's hook."""


@dataclasses.dataclass(slots=True)
class Value:
    """One tensor.

    Attributes:
        parents: The values that it is computed from.
        sources: The bits of all that it depends on, such as `WEIGHTS`.
        call_index: The index of the call that made it. An input, a weight or a constant has `NO_CALL`.
        sketch: None for a weight, and for what is too large.
        constant_error: The share by which the constants that went into it may have been rounded.
        error: The real value's distance from its float64 run, as a share of its size.
    """

    parents: tuple[ValueId, ...]
    sources: int
    action: Action
    call_index: int
    shape: tuple[int, ...]
    dtype: str
    sketch: Sketch | None = None
    constant_error: float = 0.0
    error: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_call(self) -> bool:
        return self.call_index != NO_CALL

    @property
    def is_distinctive(self) -> bool:
        """Whether a match of it would be no coincidence."""
        return self.sketch is not None and self.sketch.is_distinctive

    # The dtype is a name, since NumPy lacks some of torch's.

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_complex(self) -> bool:
        return "complex" in self.dtype

    @property
    def order(self) -> int:
        """The order of the derivative that this value is a part of."""
        if self.sources & DIRECTIONS:
            return 2
        return 1 if self.sources & COTANGENTS else 0

    @property
    def is_activation(self) -> bool:
        """Whether this is an activation or its gradient. All else is made of weights and constants."""
        return self.sources & INPUTS == INPUTS or self.order > 0


def rounding_error(real: np.ndarray, exact: np.ndarray) -> float:
    """Return the largest distance between the two, as a share of the largest element."""
    if real.dtype == np.float32 and real.size and exact.dtype == float:
        with np.errstate(invalid="ignore"):
            difference = np.asarray(real - exact)
        gap = max(difference.max(), -difference.min())
        if math.isfinite(gap):  # This is the usual case, and takes a quarter of the time.
            return float(gap) / (float(max(exact.max(), -exact.min())) or 1)
    gaps = np.where(np.isfinite(exact), distance(real, exact), 0)
    return float(np.max(gaps, initial=0)) / (largest(exact) or 1)


@dataclasses.dataclass
class Trace:
    """Parents come before their children.

    Attributes:
        calls: torch's, by the `call_index` of the values.
        layers: The layers that have a counterpart, in the order in which torch called them.
        results: The id of each value that the check compares, by its key there.
        kept: The elements of a loop's small forward values, in the float64 run.
        weight_sizes: Of the large weights. Their gradients get no sketch, since that would take long.
        has_input_gradients: The float inputs get gradients too, unlike those of a training step.
        rounded: The values that are known only to the digits of their real dtype.
        fetch: For a live torch model, runs it again and returns the float64 arrays of some values.
    """

    values: list[Value] = dataclasses.field(default_factory=list)
    calls: list[TorchCall] = dataclasses.field(default_factory=list)
    layers: list[str] = dataclasses.field(default_factory=list)
    results: dict[Hashable, ValueId] = dataclasses.field(default_factory=dict)
    kept: dict[ValueId, np.ndarray] = dataclasses.field(default_factory=dict)

    weight_sizes: set[int] = dataclasses.field(default_factory=set)
    has_input_gradients: bool = True
    rounded: set[ValueId] = dataclasses.field(default_factory=set)
    fetch: Callable[[Collection[ValueId]], dict[ValueId, Any]] | None = None

    def location(self, value_id: ValueId) -> Location | None:
        """Return the user's line that made a value."""
        value = self.values[value_id]
        return self.calls[value.call_index].location if value.has_call else None

    def is_same_line(self, first: ValueId, second: ValueId) -> bool:
        places = self.location(first), self.location(second)
        return len({at and (at.file, at.line) for at in places}) == 1

    def note_weight(self, value: Value) -> None:
        if value.size >= Locating.LARGE_WEIGHT:
            self.weight_sizes.add(value.size)

    def is_weight(self, parents: Iterable[ValueId], sources: int, action: Action) -> bool:
        """Return whether such a value is a weight, perhaps rearranged. Rows that were looked up are none."""
        if sources != WEIGHTS or action not in ("leaf", "move"):
            return False
        operands = (self.values[parent] for parent in parents)
        return all(self.is_weight(x.parents, x.sources, x.action) for x in operands if x.sources)

    def add(self, value: Value) -> ValueId:
        """Add a value, which inherits its parents' sources and constant error, and return its id."""
        parents = [self.values[parent] for parent in value.parents]
        for parent in parents:
            value.sources |= parent.sources
            if not parent.is_activation:
                value.constant_error = max(value.constant_error, parent.constant_error)
        self.values.append(value)
        return len(self.values) - 1

    def with_values_of(self, others: Iterable["Trace"]) -> "Trace":
        """Return a trace that has their forward values too. None of its own is computed from those."""
        joined = dataclasses.replace(self, values=list(self.values), calls=list(self.calls))
        joined.kept = dict(self.kept)
        joined.rounded = set(self.rounded)
        for other in others:
            first_value = len(joined.values)
            first_call = len(joined.calls)
            joined.calls += other.calls
            joined.kept |= {first_value + x: array for x, array in other.kept.items()}
            joined.rounded.update(first_value + x for x in other.rounded)
            for value in other.values:
                parents = tuple(first_value + x for x in value.parents)
                call_index = first_call + value.call_index if value.has_call else NO_CALL
                sketch = None if value.order else value.sketch
                joined.values.append(
                    dataclasses.replace(value, parents=parents, call_index=call_index, sketch=sketch)
                )
        return joined

    def inherit_sources(self) -> None:
        """Pass on to its descendants whatever has been added to the sources of a value."""
        for value in self.values:
            for parent in value.parents:
                value.sources |= self.values[parent].sources

    def stored(self, disk: Disk) -> dict[str, Any]:
        """It has thousands of small records, which take far less room as one text."""
        values = []
        statistics = np.full((len(self.values), LENGTH), np.nan)
        for row, x in zip(statistics, self.values, strict=True):
            sketch = None
            if x.sketch is not None:
                row[:] = x.sketch.statistics
                sketch = x.sketch.arrangement, x.sketch.is_distinctive, x.sketch.is_plain
            values.append(
                (
                    x.parents,
                    x.sources,
                    x.action,
                    x.call_index,
                    x.shape,
                    x.dtype,
                    sketch,
                    x.constant_error,
                    x.error,
                )
            )
        calls = []
        for at, args, kwargs, position in self.calls:
            location = at and (at.file, at.line, at.function, at.operation, at.code, at.layer)
            calls.append((location, args, kwargs, position))
        text = json.dumps(values).encode()
        results = {_as_tuple(key): value_id for key, value_id in self.results.items()}
        stored = {
            "values": disk.keep(np.frombuffer(text, np.uint8)),
            "numbers": disk.keep(statistics),
            "calls": calls,
            "layers": self.layers,
            "results": results,
        }
        if self.kept:
            elements = np.concatenate([x.ravel() for x in self.kept.values()], dtype=float)
            stored |= {"kept": list(self.kept), "elements": disk.keep(elements)}
        return stored

    def _unpack_kept(self, value_ids: Iterable[ValueId], elements: np.ndarray) -> None:
        start = 0
        for value_id in value_ids:
            value = self.values[value_id]
            array = elements[start : start + value.size].reshape(value.shape)
            self.kept[value_id] = array if value.is_float else array.astype(value.dtype)
            start += value.size

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Trace":
        trace = cls(layers=stored["layers"], results=stored["results"])
        values = json.loads(np.asarray(stored["values"]).tobytes())
        for row, fields in zip(np.asarray(stored["numbers"]), values, strict=True):
            parents, sources, action, call_index, shape, dtype, sketch, constant_error, error = fields
            sketch = sketch and Sketch(row, *sketch)
            trace.values.append(
                Value(
                    tuple(parents),
                    sources,
                    action,
                    call_index,
                    tuple(shape),
                    dtype,
                    sketch,
                    constant_error,
                    error,
                )
            )
            if sources == WEIGHTS and action == "leaf":
                trace.note_weight(trace.values[-1])
        for location, args, kwargs, position in stored["calls"]:
            if location is not None:
                file, line, function, operation, code, layer = location
                location = Location(file, line, function, operation, code, layer=layer)
            trace.calls.append(TorchCall(location, args, kwargs, position))
        if "kept" in stored:
            trace._unpack_kept(stored["kept"], np.asarray(stored["elements"]))
        return trace


@functools.cache
def as_imported(file: str) -> str:
    """Return the path from the nearest folder on `sys.path`, or else only the file's name."""
    path = pathlib.Path(file)
    if not pathlib.PureWindowsPath(file).root:  # This reads the paths of both systems.
        return file
    inside = [path.relative_to(folder) for folder in sys.path if folder and path.is_relative_to(folder)]
    nearest = min(inside, key=lambda relative: len(relative.parts), default=None)
    return pathlib.PureWindowsPath(file).name if nearest is None else nearest.as_posix()


def without_folders(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored trace that does not tell where its files were on this machine."""
    if not stored:
        return stored
    calls = []
    for location, *rest in stored["calls"]:
        calls.append((location and (as_imported(location[0]), *location[1:]), *rest))
    return stored | {"calls": calls}


def _as_tuple(key: Hashable) -> Hashable:
    """A named tuple equals the plain one, which is what a file can hold."""
    return tuple(key) if isinstance(key, tuple) else key
