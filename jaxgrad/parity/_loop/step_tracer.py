"""Tracing one phase of a loop that is running for real. This module imports torch.

A phase begins when the model is called. But by then the loop may have computed a target, with another network
or with none. So the trace begins earlier, where the previous phase has ended.

A further optimizer may step with no call of the model in between, as that of SAC's temperature does. Its loss
comes from the values of the phase before, so the trace of that phase goes on until the next one begins.
"""

import heapq
from typing import Any

import numpy as np
import torch

from jaxgrad._bridge.torch_internals import running_node
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._cause.torch_side import Tracer
from jaxgrad.parity._cause.trace import COTANGENTS, INDICES, INPUTS, WEIGHTS, Value
from jaxgrad.parity._float64.operators import is_inexact
from jaxgrad.parity._float64.shadows import Operation, Shadows
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._loop.shadows import begins_backward

_MOST_VALUES_BEFORE_PHASE = 1000  # More than these are an evaluation, or the building of a model.


class StepTracer(Tracer):
    """From the end of one phase to the last backward pass of the next. Its results are the losses."""

    def __init__(self, shadows: Shadows, model: torch.nn.Module) -> None:
        super().__init__(shadows)
        self.largest = Locating.LARGEST_WATCHED
        self._model = model
        self._is_in_phase = False
        self._has_failed = False

    def start_anew(self) -> None:
        super().start_anew()
        self._largest_first: list[tuple[int, int]] = []
        """A heap of the kept arrays, each as its negative size and its index."""
        self._kept_elements = 0

    def _add(self, value: Value, exact: np.ndarray, original: Value | None = None) -> int:
        """The loop cannot be run again for a trial, so its small values are kept."""
        index = super()._add(value, exact, original)
        if not value.order and not value.is_complex and 0 < value.size <= Locating.LARGEST_KEPT:
            self.trace.kept[index] = exact.copy()
            heapq.heappush(self._largest_first, (-value.size, index))
            self._kept_elements += value.size
        while self._kept_elements > Locating.MOST_KEPT:
            _, largest = heapq.heappop(self._largest_first)
            self._kept_elements -= self.trace.kept.pop(largest).size
        return index

    @property
    def is_whole(self) -> bool:
        """Whether the trace has all of a phase."""
        return self._is_in_phase and not self._has_failed

    @property
    def has_given_up(self) -> bool:
        is_too_long = not self._is_in_phase and len(self.trace.values) > _MOST_VALUES_BEFORE_PHASE
        return self._has_failed or is_too_long

    def begin_phase(self) -> None:
        if self.has_given_up:
            self.start_anew()
            self._has_failed = False
        self._is_in_phase = True
        for weight in self._model.parameters():
            self.declare(weight, WEIGHTS)

    def await_further_loss(self) -> None:
        """Forget the losses and the gradients so far, whose optimizer has stepped."""
        self.trace.results = {}
        for value in self.trace.values:
            if value.order:
                value.sketch = None

    def index_of(self, tensor: torch.Tensor) -> int:
        index = super().index_of(tensor)
        value = self.trace.values[index]
        is_data = value.action == "leaf" and value.sources != WEIGHTS and not value.order
        if is_data and tensor not in self._by_tensor and running_node() is None:
            return self.declare(tensor, 0)  # It is another part of an array that was cut up before the trace.
        return index

    def take_inputs(self, tensors: list[torch.Tensor]) -> None:
        """Take them for the model's inputs. They keep their history, in which a fault may lie too."""
        for tensor in tensors:
            value = self.trace.values[self.index_of(tensor)]
            if value.is_activation:
                continue
            if value.sketch is None or value.size != tensor.numel():
                self.declare_input(tensor)
            else:
                value.sources |= INPUTS if is_inexact(tensor.dtype) else INDICES

    def _note(self, operation: Operation, args: Any, kwargs: Any) -> None:
        inputs = list(map(self.index_of, operation.inputs))
        if running_node() is not None:
            super().__call__(operation, args, kwargs)
        elif begins_backward(operation.operator, args):
            self.trace.results[len(self.trace.results)] = inputs[0]
            self.declare(operation.outputs[0], COTANGENTS)
        elif not any(self.trace.values[index].order for index in inputs):  # Clipping is no part of a pass.
            super().__call__(operation, args, kwargs)

    def __call__(self, operation: Operation, args: Any, kwargs: Any) -> None:
        """Whatever happens to the trace, the real run goes on."""
        if self.has_given_up:
            return
        self._has_failed = True
        with searching():
            self._note(operation, args, kwargs)
            self._has_failed = False
