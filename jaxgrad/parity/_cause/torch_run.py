"""Taking a float64 run of torch's with its trace. This module imports torch."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from jaxgrad.parity._cause.torch_side import Enough, Tracer, UserCalls
from jaxgrad.parity._cause.trace import COTANGENTS, DIRECTIONS, INDICES, INPUTS, WEIGHTS, Trace, ValueId
from jaxgrad.parity._float64.reference import Float64IO, TensorIO, Widen, in_float64
from jaxgrad.parity._float64.shadows import Shadows
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._modules import hookable_modules
from jaxgrad.parity._pipeline import undone_by


class _TracingIO(Float64IO):
    """It reads a tensor as its index in the trace.

    Attributes:
        exact: The float64 values of what it has read. They are listed only if `keeps_values`.
    """

    def __init__(self, shadows: Shadows, widen: Widen, keeps_values: bool) -> None:
        super().__init__(shadows, widen)
        self.tracer = shadows.on_operation = Tracer(shadows)
        self.keeps_values = keeps_values
        self.exact: list[np.ndarray] = []

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu", order: int = 0) -> torch.Tensor:
        tensor = super().tensor(array, device)
        sources = (INPUTS if is_float(array) else INDICES, COTANGENTS, DIRECTIONS)[order]
        with self.aside():
            self.tracer.declare(tensor, sources)
        return tensor

    def weight(self, tensor: torch.Tensor) -> None:
        super().weight(tensor)
        self.tracer.declare(tensor, WEIGHTS)

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        if self.keeps_values:
            self.exact.append(super().read(tensor))
        with self.aside():
            return np.array(self.tracer.index_of(tensor))


@dataclasses.dataclass
class TracedRun:
    """`run`, `widen` and `room` are as for `Measurement`.

    Attributes:
        paired: The layers of `model` that have a counterpart.
        masked: Gives a value without the positions that are not compared.
        latest: The trace of the latest whole run, if there was one.
    """

    run: Callable[[TensorIO], Mapping[Any, np.ndarray]]
    widen: Widen
    model: torch.nn.Module | None = None
    paired: Collection[str] = ()
    masked: Callable[[np.ndarray], np.ndarray] | None = None
    room: float = math.inf
    latest: Trace | None = None

    def _once(self, io: _TracingIO) -> Mapping[Hashable, np.ndarray]:
        tracer = io.tracer
        tracer.masked = self.masked
        tracer.calls.paired_layers = self.paired
        modules = tracer.calls.modules
        with undone_by(modules.detach):
            if self.model is not None:
                tracer.largest = Locating.LARGEST_SKETCHED
                # The user's own hooks belong to the gaps between the layers.
                modules.attach(hookable_modules(self.model), includes_hooks=False)
            with UserCalls(tracer):
                return in_float64(self.run, io)

    def _fetch(self, deliberate: frozenset[np.dtype], wanted: Collection[ValueId]) -> dict[ValueId, Any]:
        io = _TracingIO(Shadows(deliberate=deliberate, room=self.room), self.widen, keeps_values=False)
        io.tracer.wanted = set(wanted)
        with contextlib.suppress(Enough):
            self._once(io)
        return io.tracer.kept

    def _traced(self, shadows: Shadows, keeps_values: bool) -> dict[Any, np.ndarray]:
        self.latest = None
        io = _TracingIO(shadows, self.widen, keeps_values)
        indices = self._once(io)
        trace = io.tracer.trace
        trace.results = {key: int(x) for key, x in indices.items() if x.dtype == int and not x.ndim}
        trace.fetch = functools.partial(self._fetch, shadows.deliberate)
        exact = dict(zip(indices, io.exact, strict=True)) if keeps_values else {}
        self.latest = trace
        return exact

    def with_values(self, shadows: Shadows) -> dict[Any, np.ndarray]:
        """Trace it, and return its float64 results too. `run` has to return what it reads, in order."""
        return self._traced(shadows, keeps_values=True)

    def trace(self) -> Trace:
        """Return the trace, and take the run for it unless that has been done."""
        if self.latest is None:
            first = Shadows(room=self.room)
            self._traced(first, keeps_values=False)
            # Only the first run shows which casts are meant to round.
            if deliberate := first.use.deliberate():
                self._traced(Shadows(deliberate=deliberate, room=self.room), keeps_values=False)
        assert self.latest is not None
        return self.latest
