"""Copies that autograd follows through a step, in spite of its `no_grad`, `.data` and in-place operations.

The optimizer holds handles, which need no gradient. Anything that would take a value out of the graph is
either kept inside it or refused, so a derivative is never incomplete.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ref._preview.copies import Copies, name_of, tensors_in
from torch_ref._preview.foreach import guarded_sqrt
from torch_ref.ops._core import is_inexact

_LEAKS = {"__float__", "__complex__", "tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
_RAW_MEMORY = {"data_ptr", "untyped_storage", "storage"}
# These take only a shape, dtype or device from one of their arguments.
_SHAPE_ONLY = {
    "to",
    "type_as",
    "expand_as",
    "view_as",
    "reshape_as",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
}


def _is_tracked(value: Any) -> bool:
    return any(x.requires_grad for x in tensors_in(value))


def _is_root(name: str, args: tuple[Any, ...]) -> bool:
    if name.rstrip("_") == "sqrt":
        return True
    is_power = name in ("pow", "pow_", "__pow__", "__ipow__") and len(args) == 2
    return is_power and isinstance(args[1], float) and args[1] == 0.5


def _one_by_one(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """A `_foreach_` function through its namesake for one tensor, so that the same care applies."""
    results = []
    for i in range(len(args[0])):
        own = [arg[i] if isinstance(arg, list | tuple) else arg for arg in args]
        options = dict(kwargs)
        if name.startswith("addc") and len(own) == 4:
            # The foreach form takes its factors last, as a list or as one tensor.
            value = own.pop()
            options["value"] = value[i] if isinstance(args[3], Tensor) else value
        if name == "norm":
            results.append(_tracked(torch.linalg.vector_norm, tuple(own), options))
        else:
            single = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
            results.append(_tracked(getattr(Tensor, single), tuple(own), options))
    return results


def _tracked(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in ("data", "detach", "detach_", "requires_grad_"):  # These would cut the graph.
        return args[0].view_as(args[0]) if args[0].layout == torch.strided else args[0]
    if not _is_tracked((args, kwargs)):
        return func(*args, **kwargs)
    is_bit_cast = name == "view" and any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    is_opaque = name.startswith("_fused") or type(func).__name__.startswith("OpOverload")
    if name in _LEAKS | _RAW_MEMORY or is_bit_cast or is_opaque:
        raise NotImplementedError(f"its step takes a value out of autograd's graph, with {name}")
    if name == "item":
        return args[0].reshape(()).to(torch.float64, copy=True)  # Arithmetic on it acts as on a float.
    if name == "__deepcopy__":
        return args[0].clone()
    if name.startswith("_foreach_"):
        return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
    if isinstance(kwargs.get("out"), Tensor):
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        return kwargs["out"].copy_(_tracked(func, args, rest))
    if _is_root(name, args):
        is_in_place = name in ("sqrt_", "pow_", "__ipow__")
        return args[0].copy_(guarded_sqrt(args[0])) if is_in_place else guarded_sqrt(args[0])
    if name == "full_like" and len(args) == 2 and _is_tracked(args[1]):
        return torch.ones_like(args[0], **kwargs).mul_(args[1])
    for key in ("alpha", "value"):
        # These take only constants, so the factor moves into the second argument.
        if name.rstrip("_") in ("add", "sub", "addcmul", "addcdiv") and _is_tracked(kwargs.get(key)):
            rest = {other: value for other, value in kwargs.items() if other != key}
            scaled = args[1].to(torch.result_type(args[0], args[1])) * kwargs[key]
            return _tracked(func, (args[0], scaled, *args[2:]), rest)
    result = func(*args, **kwargs)
    is_lost = any(is_inexact(x) and not x.requires_grad for x in tensors_in(result))
    if is_lost and name not in _SHAPE_ONLY and not name.endswith("_like"):
        raise NotImplementedError(f"its step takes a value out of autograd's graph, with {name}")
    return result


def _poisoned(x: Tensor) -> Tensor:
    """Compiled code reads and writes this, and not the copy. That spoils the result, and so is noticed."""
    if is_inexact(x) and x.layout == torch.strided:
        return torch.full_like(x, torch.nan)
    return x.detach().clone()


class TrackedCopies(Copies):
    def copy(self, x: Tensor) -> Tensor:
        with torch.enable_grad():
            return x.clone()

    def decoy(self, x: Tensor) -> Tensor:
        self.copy_of(x)
        return _poisoned(x)

    def handle(self, result: Tensor) -> Tensor:
        handle = _poisoned(result)
        self._copies[handle] = result
        return handle

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Saving copies lets the step go on to overwrite what the backward pass needs.
        saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
        with torch.enable_grad(), saving:
            return _tracked(func, args, kwargs)

    def differentiate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError("its step calls autograd itself")
