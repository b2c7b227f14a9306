"""Copying a running loop's tensors, with their float64 values, into a `WatchedStep`. It imports torch."""

import contextlib
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from jaxgrad._bridge.disk import Disk, as_bytes
from jaxgrad._bridge.tensors import named_tensors, to_numpy
from jaxgrad.parity._io.fields import AVERAGE, Arrays, Float64Step, Seen, WatchedStep
from jaxgrad.parity._judge.numbers import distance, folded, is_float
from jaxgrad.parity._loop.shadows import PERTURBED, PLAIN, LoopShadows
from jaxgrad.parity._modules import with_names


def plain_copy(value: object) -> Any:
    """Copy tensors into arrays and containers into plain ones. The rest, such as a cache, becomes None."""
    if torch.is_tensor(value):
        return np.array(to_numpy(value))
    if isinstance(value, Mapping):
        return {key: plain_copy(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(plain_copy, value))
    if isinstance(value, tuple):
        return tuple(map(plain_copy, value))
    return value if isinstance(value, int | float | str | np.ndarray) else None


def parameters_of(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return those of the model's parameters that the optimizer holds."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) in held}


class Copier:
    """Takes the copies. Large ones wait on disk.

    Args:
        model: The watched model.
        shadows: Its float64 runs, if the user wants any.
        averages: The running average of each trained parameter, if that is watched.
        scaler: The loop's loss scaler, likewise.

    Attributes:
        unchecked: What could not be copied, in words for the report.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        shadows: LoopShadows | None,
        averages: dict[str, torch.Tensor],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.model = model
        self.shadows = shadows
        self.averages = averages
        self.scaler = scaler
        self.disk = Disk()
        self.unchecked: list[str] = []
        self._checksums: dict[int, object] = {}
        """Of each copy of a weight, by its `id`."""

    @property
    def float64(self) -> LoopShadows | None:
        """The float64 runs, unless there are none or they have been given up."""
        if self.shadows is None or self.shadows.lost:
            return None
        return self.shadows

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for work that is no part of the loop, and so is not repeated in float64."""
        return contextlib.nullcontext() if self.shadows is None else self.shadows.paused()

    def seen(self, tensor: torch.Tensor) -> Seen:
        with self.aside():
            real = np.array(folded(to_numpy(tensor)))
            if self.float64 is None:
                return Seen(real)
            exact = np.array(folded(self.float64.read(tensor, PLAIN)))
            perturbed = folded(self.float64.read(tensor, PERTURBED))
            return Seen(real, exact, np.asarray(distance(exact, perturbed)))

    def weights(self, latest: Arrays) -> Arrays:
        """A tensor that has not changed since `latest` shares its copy with that, so a frozen one has one."""
        found: Arrays = {}
        for tensor, names in with_names(named_tensors(self.model)):
            now = to_numpy(tensor)
            checksum = now.shape, now.dtype, zlib.crc32(as_bytes(now))
            kept = latest.get(names[0])
            if kept is None or self._checksums[id(kept)] != checksum:
                kept = self.disk.keep(now)
                self._checksums[id(kept)] = checksum
            found |= dict.fromkeys(names, kept)
        return found

    def take_weights(self, step: WatchedStep, only: Collection[str] | None = None) -> set[str]:
        """Make the model's tensors, or `only` some, the step's result. Return all that have changed."""
        latest = step.after or step.before
        now = self.weights(latest)
        changed = {name for name in now if now[name] is not latest.get(name)}
        tensors = named_tensors(self.model)
        if only is not None:
            tensors = {name: x for name, x in tensors.items() if name in only}
        step.after = latest | {name: now[name] for name in tensors}
        if step.float64 is not None:
            for tensor, names in with_names(tensors):
                self._take_exact_weight(step.float64, tensor, names, has_changed=names[0] in changed)
        return changed

    def _take_exact_weight(
        self, into: Float64Step, tensor: torch.Tensor, names: list[str], has_changed: bool
    ) -> None:
        """Keep the float64 value of a weight, unless the real one says it all."""
        shadows = self.float64
        if shadows is None:
            return
        for name in names:
            into.after.pop(name, None)
        if shadows.is_untouched(tensor):
            return
        exact = shadows.read(tensor, PLAIN)
        # In a loop that runs in float64 the two are equal, and the perturbed run still shows the noise.
        is_stepped_in_float64 = has_changed and tensor.dtype == torch.float64
        if is_float(exact) and (is_stepped_in_float64 or not np.array_equal(exact, to_numpy(tensor))):
            error = distance(folded(exact), folded(shadows.read(tensor, PERTURBED)))
            into.after |= dict.fromkeys(names, self.disk.keep(exact))
            into.after_error |= dict.fromkeys(names, self.disk.keep(error))

    def take_optimizer(self, step: WatchedStep, optimizer: torch.optim.Optimizer) -> None:
        """Keep the options, the state and the gradients of an optimizer that has just stepped."""
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        for param, names in with_names(parameters_of(optimizer, self.model)):
            options = {key: x for key, x in groups[id(param)].items() if key not in ("params", "param_names")}
            step.groups |= dict.fromkeys(names, plain_copy(options))
            self._take_state(step, names, optimizer.state.get(param, {}))
            if param.grad is not None:
                step.grads |= dict.fromkeys(names, self.disk.keep(to_numpy(param.grad)))

    def take_average_and_scale(self, step: WatchedStep) -> None:
        for tensor, names in with_names(self.averages):
            self._take_state(step, names, {AVERAGE: tensor})
        if self.scaler is not None:
            step.loss_scale = self.scaler.get_scale()

    def _tensors_of(self, state: Mapping[str, object]) -> dict[str, torch.Tensor]:
        tensors = {}
        for slot, value in state.items():
            if isinstance(value, int | float):
                tensors[slot] = torch.tensor(float(value), dtype=torch.float64)
            elif torch.is_tensor(value):
                tensors[slot] = value
            elif value is not None:
                self.unchecked.append(f"the optimizer's {slot}, which is no tensor")
        return tensors

    def _take_state(self, step: WatchedStep, names: list[str], state: Mapping[str, object]) -> None:
        real: Arrays = {}
        exact: Arrays = {}
        errors: Arrays = {}
        for slot, tensor in self._tensors_of(state).items():
            real[slot] = self.disk.keep(to_numpy(tensor))
            if self.float64 is not None:
                plain = folded(self.float64.read(tensor, PLAIN))
                exact[slot] = self.disk.keep(plain)
                errors[slot] = self.disk.keep(distance(plain, folded(self.float64.read(tensor, PERTURBED))))
        for name in names:
            step.state.setdefault(name, {}).update(real)
            if exact and step.float64 is not None:
                step.float64.state.setdefault(name, {}).update(exact)
                step.float64.state_error.setdefault(name, {}).update(errors)
