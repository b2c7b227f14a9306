"""Working on the user's own torch objects, and leaving them as they were. This module imports torch.

A copy would not do: it loses hooks on tensors and optimizers, and `weight_norm` cannot be copied at all.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from jaxgrad._bridge.tensors import named_tensors
from jaxgrad._bridge.torch_internals import attribute_tables, scheduler_parts


class _Saved(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor
    """What `tensor.data` was, which code may replace."""
    values: torch.Tensor
    grad: torch.Tensor | None
    requires_grad: bool


class ModelState:
    """A model's modes, attributes, gradients and values, to go back to."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = []
        for module in model.modules():
            self._tables += [(table, dict(table)) for table in attribute_tables(module)]
        self._tensors = []
        for x in {id(x): x for x in named_tensors(model).values()}.values():
            grad = x.grad if x.is_leaf else None
            self._tensors.append(_Saved(x, x.data, x.detach().clone(), grad, x.requires_grad))

    def restore(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for saved in self._tensors:
            saved.tensor.data = saved.memory.copy_(saved.values)
            if saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad)
                saved.tensor.grad = saved.grad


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
        for part in scheduler_parts(scheduler):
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
