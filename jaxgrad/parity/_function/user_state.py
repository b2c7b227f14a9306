"""Putting back what the user's function changes, such as running statistics. This module imports torch.

A check calls the function many times, and is not told which modules it uses. So some of those calls are
watched, for the modules that run and for writes to tensors that the call has not made itself.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import named_tensors
from jaxgrad.parity._draws.uses import Aside
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, OperatorMode, tensors_in
from jaxgrad.parity._pipeline import undone_by


class UserState(OperatorMode):
    """What `fn` has been seen to change, as it was before the check."""

    def __init__(self, fn: Callable[..., object]) -> None:
        super().__init__()
        self._modules: set[torch.nn.Module] = set()
        self._attributes: list[ModelState] = []
        self._values: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._is_own = WeakIdKeyDictionary()
        """The memory that a watched call has allocated."""
        self._thread = threading.get_ident()
        owner = getattr(fn, "__self__", fn)  # `fn` may be a module's method, which runs no hook.
        if isinstance(owner, torch.nn.Module):
            self._keep_module(owner, ())

    def _keep_module(self, module: torch.nn.Module, args: object) -> None:
        if module in self._modules or threading.get_ident() != self._thread:
            return
        tensors = named_tensors(module).values()
        if not any(map(is_lazy, tensors)):  # A lazy module has to keep what its first call makes.
            self._modules.update(module.modules())
            # `handle` keeps the values, of only those tensors that are written.
            self._attributes.append(ModelState(module, unchanging=tensors))

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        for x in filter(is_dense, operator.written(args, kwargs)):
            place = x.device, x.data_ptr(), x.shape, x.stride(), x.dtype
            if x.untyped_storage() not in self._is_own and place not in self._values and not operator.is_view:
                self._values[place] = x.data, x.detach().clone()
        result = operator.func(*args, **kwargs)
        given = {id(x.untyped_storage()) for x in filter(is_dense, tensors_in((args, kwargs)))}
        for y in filter(is_dense, tensors_in(result)):
            if id(y.untyped_storage()) not in given or operator.name == "lift_fresh":
                self._is_own[y.untyped_storage()] = True
        return result

    def _restore(self, aside: Aside) -> None:
        with aside():
            for memory, values in reversed(self._values.values()):
                memory.copy_(values)
            for attributes in reversed(self._attributes):
                attributes.restore()

    def restored(self, aside: Aside) -> contextlib.AbstractContextManager[None]:
        """After this block, all that has been seen to change is as it was."""
        return undone_by(lambda: self._restore(aside))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """The same, and also look for further changes."""
        hook = register_module_forward_pre_hook(self._keep_module)
        with undone_by(hook.remove), self.restored(contextlib.nullcontext), self.active():
            yield
