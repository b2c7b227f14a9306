"""Copies of the state of the user's own torch objects, to go back to.

Working on copies of the objects would not do: those lose hooks on tensors and optimizers, and `weight_norm`
cannot be copied at all.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgrad._bridge.disk import Disk, OnDisk
from jaxgrad._bridge.tensors import named_tensors, require, shared_tensor, to_numpy
from jaxgrad._bridge.torch_internals import attribute_tables, scheduler_parts

if TYPE_CHECKING:
    import torch


_LARGE = 1 << 16  # Bytes.


class _Tables:
    """Dicts, with their entries as they are now."""

    def __init__(self, tables: list[dict[Any, Any]]) -> None:
        self._tables = [(table, dict(table)) for table in tables]

    def restore(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)


def _is_worth_moving_to_disk(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == require().strided and not tensor.is_quantized
    return is_plain and tensor.nbytes >= _LARGE


class _Saved(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor
    """What `tensor.data` was, which code may replace."""
    values: torch.Tensor | OnDisk | None
    grad: torch.Tensor | None
    requires_grad: bool


class TensorState:
    """The values and gradients of some tensors. Restoring them twice does no harm.

    The values of large ones go to `disk`, if there is one. Those of the `unchanging` are not kept.
    """

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        disk: Disk | None = None,
        unchanging: Iterable[torch.Tensor] = (),
    ) -> None:
        left_out = set(map(id, unchanging))
        self._tensors = []
        for x in {id(x): x for x in tensors}.values():
            grad = x.grad if x.is_leaf else None
            if id(x) in left_out:
                values = None
            elif disk is not None and _is_worth_moving_to_disk(x):
                values = disk.keep(to_numpy(x))
            else:
                values = x.detach().clone()
            self._tensors.append(_Saved(x, x.data, values, grad, x.requires_grad))

    def restore(self) -> None:
        for saved in self._tensors:
            if isinstance(saved.values, OnDisk):
                saved.memory.copy_(shared_tensor(np.asarray(saved.values)))
            elif saved.values is not None:
                saved.memory.copy_(saved.values)
            saved.tensor.data = saved.memory
            if saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad)
                saved.tensor.grad = saved.grad


class ModelState(TensorState):
    """A model's modes and attributes too."""

    def __init__(
        self, model: torch.nn.Module, disk: Disk | None = None, unchanging: Iterable[torch.Tensor] = ()
    ) -> None:
        super().__init__(named_tensors(model).values(), disk, unchanging)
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
