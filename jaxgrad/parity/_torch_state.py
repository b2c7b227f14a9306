"""Working on the user's own torch objects, and leaving them as they were. This module imports torch.

A copy would not do: it loses hooks on tensors and optimizers, and `weight_norm` cannot be copied at all.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxgrad._bridge.tensors import named_tensors
from jaxgrad.parity._draws import PINNED, Draw, Kind

_aten = torch.ops.aten
_KINDS: dict[Any, Kind] = {
    _aten.bernoulli: "bernoulli",
    _aten.bernoulli_: "bernoulli",
    _aten.rand: "uniform",
    _aten.rand_like: "uniform",
    _aten.randn: "normal",
    _aten.randn_like: "normal",
}


class ModelState:
    """A model's modes, attributes, gradients and values, to go back to."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [(m, dict(vars(m)), dict(m._buffers), dict(m._parameters)) for m in model.modules()]
        tensors = {id(x): x for x in named_tensors(model).values()}.values()
        self._tensors = [
            (x, x.data, x.detach().clone(), x.grad if x.is_leaf else None, x.requires_grad) for x in tensors
        ]

    def restore(self) -> None:
        for module, attributes, buffers, parameters in self._modules:
            for current, before in (
                (vars(module), attributes),
                (module._buffers, buffers),
                (module._parameters, parameters),
            ):
                current.clear()
                current.update(before)  # type: ignore[arg-type]
        for tensor, data, values, grad, requires_grad in self._tensors:
            tensor.data = data.copy_(values)
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad


def _copied(value: Any) -> Any:
    """Tensors and containers anew, and all else as it is."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        found = copy.copy(value)
        found.update((key, _copied(x)) for key, x in value.items())
        return found
    return list(map(_copied, value)) if type(value) is list else value


def _schedulers(scheduler: Any) -> Iterator[Any]:
    if scheduler is not None:
        yield scheduler
        for part in getattr(scheduler, "_schedulers", ()):
            yield from _schedulers(part)


@contextlib.contextmanager
def scratch_state(optimizer: torch.optim.Optimizer, scheduler: Any = None) -> Iterator[None]:
    """Inside, the optimizer and the scheduler work on copies of their state."""
    holders: list[Any] = [vars(optimizer), *optimizer.param_groups, *map(vars, _schedulers(scheduler))]
    before = [dict(holder) for holder in holders]
    for holder in holders:
        holder.update((k, _copied(x)) for k, x in holder.items() if k not in ("params", "param_groups"))
    try:
        yield
    finally:
        for holder, old in zip(holders, before, strict=True):
            holder.clear()
            holder.update(old)


class Pins(TorchDispatchMode):
    """While it is active, random draws are listed and get fixed values."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self.layers = [""]
        """The stack of modules that are running."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket is _aten.native_dropout and args[2]:  # On a GPU.
            self.draws.append(Draw("bernoulli", tuple(args[0].shape), 1 - args[1], self.layers[-1]))
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        kind = _KINDS.get(func.overloadpacket)
        if func.overloadpacket in (_aten.uniform_, _aten.normal_) and len(args) == 1:
            kind = "uniform" if func.overloadpacket is _aten.uniform_ else "normal"
        if kind is None:
            before = torch.get_rng_state()
            result = func(*args, **kwargs)
            if not before.equal(torch.get_rng_state()):
                self.draws.append(Draw("other", (), layer=self.layers[-1]))
            return result
        if func._schema.is_mutable:
            result = args[0]
        else:
            options = {key: kwargs[key] for key in ("dtype", "device") if key in kwargs}
            result = (torch.empty_like if torch.is_tensor(args[0]) else torch.empty)(args[0], **options)
        keep = None
        if kind == "bernoulli" and func is not _aten.bernoulli.default:
            keep = (*args, kwargs.get("p", 0.5))[1]
        self.draws.append(
            Draw(kind, tuple(result.shape), keep if isinstance(keep, float) else None, self.layers[-1])
        )
        return result.fill_(PINNED[kind])
