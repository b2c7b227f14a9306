"""Copies of the state of the user's own torch objects, to go back to.

Working on copies of the objects would not do: those lose hooks on tensors and optimizers, and `weight_norm`
cannot be copied at all.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxgrad._bridge.tensors import named_tensors, require
from jaxgrad._bridge.torch_internals import attribute_tables, scheduler_parts

if TYPE_CHECKING:
    import torch


class _Tables:
    """Dicts, with their entries as they are now."""

    def __init__(self, tables: list[dict[Any, Any]]) -> None:
        self._tables = [(table, dict(table)) for table in tables]

    def restore(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)


class _Saved(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor
    """What `tensor.data` was, which code may replace."""
    values: torch.Tensor
    grad: torch.Tensor | None
    requires_grad: bool


class TensorState:
    """The values and gradients of some tensors. Restoring them twice does no harm."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = []
        for x in {id(x): x for x in tensors}.values():
            grad = x.grad if x.is_leaf else None
            self._tensors.append(_Saved(x, x.data, x.detach().clone(), grad, x.requires_grad))

    def restore(self) -> None:
        for saved in self._tensors:
            saved.tensor.data = saved.memory.copy_(saved.values)
            if saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad)
                saved.tensor.grad = saved.grad


class ModelState(TensorState):
    """A model's modes and attributes too."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(named_tensors(model).values())
        self._attributes = _Tables(
            [table for module in model.modules() for table in attribute_tables(module)]
        )

    def restore(self) -> None:
        self._attributes.restore()
        super().restore()


def _copied(value: Any) -> Any:
    """Tensors and containers anew, and all else as it is."""
    if require().is_tensor(value):
        return value.detach().clone()
    if isinstance(value, dict):
        found = copy.copy(value)
        found.update((key, _copied(x)) for key, x in value.items())
        return found
    if type(value) is list:
        return list(map(_copied, value))
    return value


def _schedulers(scheduler: Any) -> Iterator[Any]:
    if scheduler is not None:
        yield scheduler
        for part in scheduler_parts(scheduler):
            yield from _schedulers(part)


class OptimizerSnapshot(_Tables):
    """The attributes of an optimizer, its groups and its scheduler. What those hold is not copied."""

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Any = None) -> None:
        self._holders: list[Any] = [
            vars(optimizer),
            *optimizer.param_groups,
            *map(vars, _schedulers(scheduler)),
        ]
        super().__init__([*self._holders, optimizer.state])
        # A scheduler changes a rate that is a tensor in place.
        rates = [group.get("lr") for group in optimizer.param_groups]
        self._rates = TensorState(filter(require().is_tensor, rates))

    def restore(self) -> None:
        super().restore()
        self._rates.restore()

    def work_on_copies(self) -> None:
        """Give the objects copies of their state, so that a step leaves the originals for `restore`."""
        for holder in self._holders:
            holder.update(
                (key, _copied(x)) for key, x in holder.items() if key not in ("params", "param_groups")
            )


@contextlib.contextmanager
def all_or_nothing(*snapshots: TensorState | OptimizerSnapshot) -> Iterator[None]:
    """Go back to the snapshots if the block is cut short, by an error or by Ctrl-C."""
    try:
        yield
    except BaseException:
        for snapshot in snapshots:
            snapshot.restore()
        raise
