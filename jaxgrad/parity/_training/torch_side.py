"""The torch side of `check_training`. This module imports torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from jaxgrad._bridge.loops import Loop, Scheduler, is_plateau
from jaxgrad._bridge.snapshots import ModelState, OptimizerSnapshot
from jaxgrad._bridge.tensors import dtype_of, named_tensors, to_numpy
from jaxgrad.parity._float64.reference import Lens, measure
from jaxgrad.parity._float64.settings import grad_mode, same_random_state
from jaxgrad.parity._judge.measured import Measured, as_update
from jaxgrad.parity._judge.numbers import folded, folded_change, is_half, largest, wide
from jaxgrad.parity._judge.rules import state_nudge
from jaxgrad.parity._model.pairing import Pairing
from jaxgrad.parity._model.passes import Parts, Pass
from jaxgrad.parity._model.torch_side import TorchPass
from jaxgrad.parity._process import undone_by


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
        snapshot = OptimizerSnapshot(self.optimizer, self.scheduler)
        with undone_by(ModelState(self.model).restore), undone_by(snapshot.restore), same_random_state():
            snapshot.work_on_copies()
            yield

    def backward(self, given: Pass) -> Parts:
        """Measure the pass, and then take it, which leaves the gradients and the statistics in the model."""
        one = TorchPass(self.model, self.pairing, self.loss, given)
        parts = one.measure(ModelState(self.model))
        with grad_mode(True):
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
        tensors = named_tensors(self.model)
        precise = dict[tuple[int, str], np.ndarray]()
        params = {name: tensors[name] for name in self.pairing.parameters}
        before = {name: folded(to_numpy(x)) for name, x in params.items()}
        grads = {param: param.grad for param in self.model.parameters() if param.grad is not None}

        nudge = state_nudge(dtype_of(x) for _, x in self._state() if x.ndim)

        def run(lens: Lens) -> dict[str, np.ndarray]:
            with contextlib.ExitStack() as stack:
                with lens.aside():
                    snapshot = OptimizerSnapshot(self.optimizer)
                    stack.enter_context(undone_by(snapshot.restore))
                    snapshot.work_on_copies()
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
                    halves = ((key, x) for key, x in self._state() if is_half(dtype_of(x)))
                    precise.update((key, lens.read(x).astype(np.float32)) for key, x in halves)
                return {
                    name: folded_change(before[name], lens.read(x, copy=False)) for name, x in params.items()
                }

        def restore(lens: Lens, state: ModelState) -> None:
            with lens.aside():
                state.restore()

        changes = measure(run, wide, nudge=nudge)
        # That nudge is as large as the state's real uncertainty, so it counts as a constant's error.
        changes = {
            name: dataclasses.replace(x, noise=None, constant_error=x.noise) for name, x in changes.items()
        }
        self._precise = precise
        return {
            name: as_update(x, dtype_of(params[name]), largest(before[name])) for name, x in changes.items()
        }

    def step(self) -> None:
        self._step()
        if self.scheduler is not None and not is_plateau(self.scheduler):
            self.loop.move(self.scheduler, self.count, self.count + 1)
        self.count += 1
