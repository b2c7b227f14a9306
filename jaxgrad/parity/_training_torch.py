"""The torch side of `check_training`. This module imports torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from jaxgrad._bridge.loops import Loop, Scheduler, is_plateau
from jaxgrad._bridge.tensors import dtype_of, named_tensors, to_numpy
from jaxgrad.parity._measured import Measured, as_update
from jaxgrad.parity._numbers import bits, epsilon, folded, folded_change, largest, wide
from jaxgrad.parity._pairing import Pairing
from jaxgrad.parity._pass_torch import TorchPass
from jaxgrad.parity._passes import Parts, Pass
from jaxgrad.parity._reference import Lens, measure, same_random_state
from jaxgrad.parity._torch_state import ModelState, scratch_state


@dataclasses.dataclass
class TorchTraining:
    """Inside `running`, it trains the user's own objects."""

    model: torch.nn.Module
    pairing: Pairing
    optimizer: torch.optim.Optimizer
    scheduler: Scheduler
    loop: Loop
    loss: Callable[[Any, Any], Any]
    before_step: Callable[[Any], object] | None

    def __post_init__(self) -> None:
        self.count = self.loop.count
        self._precise: dict[tuple[int, str], np.ndarray] = {}
        """More digits of the state that is in half precision, whose rounding would otherwise build up."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = ModelState(self.model)
        try:
            with same_random_state(), scratch_state(self.optimizer, self.scheduler):
                yield
        finally:
            start.restore()

    def backward(self, given: Pass) -> Parts:
        """Measure the pass, and then take it, which leaves the gradients and the statistics in the model."""
        one = TorchPass(self.model, self.pairing, self.loss, given)
        parts = one.measure(ModelState(self.model))
        with torch.enable_grad():
            one.run(Lens())
        return parts

    def gradients(self) -> dict[str, np.ndarray]:
        tensors = named_tensors(self.model)
        grads = {name: tensors[name].grad for name in self.pairing.parameters}
        return {name: to_numpy(grad) for name, grad in grads.items() if grad is not None}

    def _state(self) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
        for param, state in self.optimizer.state.items():
            for key, value in state.items():
                if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
                    yield (id(param), key), value

    def _step(self) -> None:
        if self.before_step is not None:
            self.before_step(self.model)
        self.optimizer.step()

    def measure_step(self) -> dict[str, Measured]:
        """Each parameter's change. The step is not kept."""
        tensors, precise = named_tensors(self.model), dict[tuple[int, str], np.ndarray]()
        params = {name: tensors[name] for name in self.pairing.parameters}
        before = {name: folded(to_numpy(x)) for name, x in params.items()}
        grads = {param: param.grad for param in self.model.parameters() if param.grad is not None}

        is_narrow = any(bits(dtype_of(x)) < 64 for _, x in self._state() if x.ndim)

        def run(lens: Lens) -> dict[str, np.ndarray]:
            with contextlib.ExitStack() as stack:
                with lens.aside():
                    stack.enter_context(scratch_state(self.optimizer))
                    stack.callback(restore, lens, ModelState(self.model))
                    for param, grad in grads.items():
                        param.grad = grad.clone()  # Clipping changes it in place.
                for param in self.model.parameters():
                    for tensor in (param, param.grad):
                        if tensor is not None and not tensor.is_sparse:
                            lens.operand(tensor, is_nudged=False)
                for key, tensor in self._state():
                    lens.operand(tensor, self._precise.get(key))
                self._step()
                if lens.is_exact and not precise:
                    halves = ((key, x) for key, x in self._state() if bits(dtype_of(x)) == 16)
                    precise.update((key, lens.read(x).astype(np.float32)) for key, x in halves)
                return {
                    name: folded_change(before[name], lens.read(x, copy=False)) for name, x in params.items()
                }

        def restore(lens: Lens, state: ModelState) -> None:
            with lens.aside():
                state.restore()

        # Each side has rounded its own state in the earlier steps, so that is known only to a rounding.
        changes = measure(run, wide, nudge=epsilon(np.float32 if is_narrow else float))
        changes = {name: dataclasses.replace(x, noise=None, doubt=x.noise) for name, x in changes.items()}
        self._precise = precise
        return {
            name: as_update(x, dtype_of(params[name]), largest(before[name])) for name, x in changes.items()
        }

    def step(self) -> None:
        self._step()
        if self.scheduler is not None and not is_plateau(self.scheduler):
            self.loop.move(self.scheduler, self.count, self.count + 1)
        self.count += 1
