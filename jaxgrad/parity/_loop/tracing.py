"""Tracing the passes of a loop that is running for real. This module imports torch."""

import contextlib
from typing import Any

import torch

from jaxgrad._bridge.torch_internals import running_node
from jaxgrad.parity._cause.torch_side import Tracer
from jaxgrad.parity._cause.trace import COTANGENTS, WEIGHTS
from jaxgrad.parity._float64.shadows import Operation, Shadows
from jaxgrad.parity._judge.tolerances import Locating


class StepTracer(Tracer):
    """From a step's first forward pass to its last backward pass. The results are the losses, by number."""

    def __init__(self, shadows: Shadows, model: torch.nn.Module) -> None:
        super().__init__(shadows)
        self.largest = Locating.LARGEST_WATCHED
        self.is_whole = True
        for weight in model.parameters():
            self.declare(weight, WEIGHTS)

    def take_inputs(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if not self.trace.values[self.number_of(tensor)].is_activation:
                self.declare_input(tensor)

    def _note(self, operation: Operation, args: Any, kwargs: Any) -> None:
        inputs = list(map(self.number_of, operation.inputs))
        if running_node() is not None:
            super().__call__(operation, args, kwargs)
        elif operation.operator.name == "ones_like" and args[0].requires_grad and args[0].numel() == 1:
            # That is how `loss.backward()` begins.
            self.trace.results[len(self.trace.results)] = inputs[0]
            self.declare(operation.outputs[0], COTANGENTS)
        elif not any(self.trace.values[number].order for number in inputs):  # Clipping is no part of a pass.
            super().__call__(operation, args, kwargs)

    def __call__(self, operation: Operation, args: Any, kwargs: Any) -> None:
        """Whatever happens to the trace, the real run goes on."""
        was_whole = self.is_whole
        self.is_whole = False
        if was_whole:
            with contextlib.suppress(Exception):
                self._note(operation, args, kwargs)
                self.is_whole = True
