"""Which device each input of torch's side goes to. This module imports torch.

A check keeps its inputs as NumPy arrays, and makes new tensors of them for each run. Those go to the device
of the user's model. But torch wants a few inputs on the CPU even then, such as the lengths that
`pack_padded_sequence` takes.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
import torch

from jaxgrad._bridge.tensors import named_tensors
from jaxgrad._params import PyTree
from jaxgrad.parity._memory import raise_if_fatal
from jaxgrad.parity._trees import leaves_by_path

Result = TypeVar("Result")
_CPU = torch.device("cpu")


def device_of(model: torch.nn.Module) -> torch.device:
    """Return the device of the model's first tensor."""
    return next((x.device for x in named_tensors(model).values()), _CPU)


def device_for(fn: Callable[..., PyTree], inputs: PyTree) -> torch.device:
    """Return the accelerator that an input or a weight of `fn` is on, or else the CPU."""
    tensors = [x for x in jax.tree.leaves(inputs) if torch.is_tensor(x)]
    owner = getattr(fn, "__self__", fn)  # `fn` may be a module's method.
    if isinstance(owner, torch.nn.Module):
        tensors += named_tensors(owner).values()
    return next((x.device for x in tensors if not x.is_cpu), _CPU)


def _may_be_lengths(x: object) -> bool:
    if torch.is_tensor(x):
        return x.ndim <= 1 and not x.is_floating_point()
    return (
        isinstance(x, np.ndarray | jax.Array) and x.ndim <= 1 and jax.dtypes.issubdtype(x.dtype, np.integer)
    )


@dataclasses.dataclass(frozen=True)
class Placement:
    """All inputs go to `device`, but for those whose paths are in `on_cpu`."""

    device: torch.device
    on_cpu: frozenset[str] = frozenset()

    def device_at(self, path: str) -> torch.device:
        return _CPU if path in self.on_cpu else self.device

    def moved(self, inputs: PyTree) -> PyTree:
        """Return the inputs with each tensor on its device. Gradients flow back through the move."""

        def move(path: jax.tree_util.KeyPath, x: object) -> object:
            return x.to(self.device_at(jax.tree_util.keystr(path))) if torch.is_tensor(x) else x

        return jax.tree.map_with_path(move, inputs)


def _placements(inputs: PyTree, device: torch.device) -> list[Placement]:
    """Return the placements that the user may have meant, the likeliest first."""
    if device.type == "cpu":
        return [Placement(device)]
    leaves = leaves_by_path(inputs)
    tensors = {path: x for path, x in leaves.items() if torch.is_tensor(x)}
    on_cpu = frozenset(path for path, x in tensors.items() if x.is_cpu)
    if on_cpu and len(on_cpu) < len(tensors):  # The user has moved the others, and has left these.
        return [Placement(device, on_cpu), Placement(device)]
    lengths = [path for path, x in leaves.items() if _may_be_lengths(x)]
    choices = [[], *([path] for path in lengths), lengths]
    return list(dict.fromkeys(Placement(device, frozenset(paths)) for paths in choices))


def with_placement(run: Callable[[Placement], Result], inputs: PyTree, device: torch.device | str) -> Result:
    """Return `run(placement)` for the first placement that torch accepts.

    `inputs` are as the user gave them. If torch accepts none, the first one's error is raised.
    """
    device = torch.device(device)
    torch.empty(0, device=device)  # CUDA has no generator to seed or to put back until it has started.
    errors = []
    for placement in _placements(inputs, device):
        try:
            return run(placement)
        except (RuntimeError, TypeError) as error:
            raise_if_fatal(error)
            errors.append(error)
    raise errors[0]
