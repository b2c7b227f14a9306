"""A mode in which torch works on copies of the tensors that it is given, and leaves the originals alone.

An optimizer's hooks often close over the real parameters, which is why a copy of the optimizer would not do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, dict):
        return {key: map_tensors(fn, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [map_tensors(fn, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def name_of(func: Any) -> str:
    """Such as "add_", or "grad" for reading that attribute and "grad=" for assigning to it."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attribute if name == "__get__" else f"{attribute}="
    return name


class Copies(TorchFunctionMode):
    """A tensor gets its copy when it is first used. What is computed from copies is its own copy."""

    def __init__(self) -> None:
        super().__init__()
        self._copies = WeakTensorKeyDictionary()
        self._grads = WeakTensorKeyDictionary()
        self._storages: dict[tuple[torch.device, int], tuple[torch.UntypedStorage, Any]] = {}

    def copy_of(self, x: Tensor) -> Tensor:
        if x not in self._copies:
            self._copies[x] = self.copy(x)
        copy = self._copies[x]
        return x if copy is None else copy

    def assign(self, x: Tensor, copy: Tensor) -> None:
        """Let `copy` stand for `x` from now on."""
        self._copies[x] = copy

    def set_grad(self, param: Tensor, grad: Tensor | None) -> None:
        """Let the optimizer find `grad` as `param.grad`."""
        self._grads[param] = None if grad is None else self.handle(grad)

    def copy(self, x: Tensor) -> Tensor:
        """Tensors that share memory, as views of one flat buffer do, get copies that share theirs."""
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if not is_plain or not x.numel() or x.is_conj() or x.is_neg():
            return x.detach().clone()
        storage = x.untyped_storage()
        key = x.device, storage.data_ptr()
        if key not in self._storages:
            self._storages[key] = storage, storage.clone()
        return x.new_empty(0).set_(self._storages[key][1], x.storage_offset(), x.shape, x.stride())

    def decoy(self, x: Tensor) -> Tensor:
        """What `x` is to hold meanwhile, for a compiled extension that writes past this mode."""
        return self.copy_of(x)

    def handle(self, result: Tensor) -> Tensor:
        """What the optimizer gets for a tensor that was computed from copies."""
        self._copies[result] = None
        return result

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `func`, whose arguments are copies."""
        return func(*args, **kwargs)

    def differentiate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The optimizer calls `torch.autograd.grad`, as AdaHessian does. The graph has the originals."""
        kwargs["retain_graph"] = True
        return torch.autograd.grad(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        if name in ("requires_grad", "is_leaf", "grad_fn", "__hash__") or not tensors_in((args, kwargs)):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return self.differentiate(args, kwargs)
        if name == "backward":
            raise NotImplementedError("its step calls backward(), which a preview could not take back")
        if name == "grad":
            return self._grads[args[0]] if args[0] in self._grads else args[0].grad
        if name == "grad=":
            self._grads[args[0]] = args[1]
            return None
        if name == "data=":
            self._copies[args[0]] = self.copy_of(args[1])
            return None
        given = {id(self.copy_of(x)): x for x in tensors_in((args, kwargs))}
        result = self.call(func, *map_tensors(self.copy_of, (args, kwargs)))
        # An in-place operation returns its argument, which may be a key of the optimizer's state.
        return map_tensors(lambda x: given[id(x)] if id(x) in given else self.handle(x), result)
