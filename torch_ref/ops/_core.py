"""What the torch ops share: the base class of their functions, argument checks and `torch.fx` support."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Number = Tensor | float | complex
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Op(torch.autograd.Function):
    """A function that `torch.func` can transform. It saves nothing unless a subclass says so."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass


class StraightThrough(Op):
    """`value` forward; the gradient goes to `surrogate`."""

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        return copy_of(value, surrogate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class Weighted(Op):
    """`value` forward; `x` gets the gradient times `weight`, which may be a mask."""

    @staticmethod
    def forward(value: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return copy_of(value, x, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (weight,) = ctx.saved_tensors
        return None, (wide(grad) * weight).to(grad.dtype), None


def copy_of(value: Tensor, *others: Tensor | None) -> Tensor:
    """A copy of `value`, which an in-place op may overwrite, and which `vmap` batches if any of `others` is.

    Without that, the gradients of a shared input would be summed over the batch before the rule met them.
    """
    anchor = torch.zeros((), dtype=torch.bool, device=value.device)
    for other in others:
        if other is not None:
            anchor = anchor | other.new_zeros((), dtype=torch.bool)
    return torch.where(anchor, value, value)


def traceable(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `torch.fx` record `op` as one call. Tracing into it would lose its backward rule."""

    @functools.wraps(op)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for arg in (*args, *kwargs.values()):
            for item in arg if isinstance(arg, list | tuple) else (arg,):
                if isinstance(item, torch.fx.Proxy):
                    return item.tracer.create_proxy("call_function", wrapped, args, kwargs)  # type: ignore[return-value]
        return op(*args, **kwargs)

    return wrapped


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic on it runs in: at least float32."""
    if not is_inexact(x):
        return x.to(torch.get_default_dtype())
    return x if x.dtype.itemsize >= 4 else x.float()


def clamp(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    """`x.clamp(low, high)` with a slope of 1 at the bounds. torch's own depends on its version."""
    if low is not None:
        x = torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


def tensor(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    return x


def real(name: str, x: Any) -> Tensor:
    if tensor(name, x).is_complex():
        raise TypeError(f"{name} must be real, got {x.dtype}")
    return x


def floating(name: str, x: Any) -> Tensor:
    return x if real(name, x).is_floating_point() else wide(x)


def factor(name: str, value: Any, x: Tensor) -> Tensor:
    """`value` as a tensor that broadcasts to `x`, precise enough for arithmetic on `x`."""
    if not isinstance(value, Tensor | int | float | complex):
        raise TypeError(f"{name} must be a tensor or a number, got {type(value).__name__}")
    is_complex = value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)
    if is_complex and not tensor("x", x).is_complex():
        raise TypeError(f"{name} is complex, but x is {x.dtype}")
    probe = wide(tensor("x", x).new_zeros(()))
    dtype = probe.dtype if is_complex else probe.real.dtype
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=x.device)
    check_broadcast(name, value, x, may_grow=False)
    return value.to(x.device, torch.promote_types(dtype, value.dtype) if value.ndim else dtype)


def check_broadcast(name: str, value: Tensor, x: Tensor, *, may_grow: bool) -> None:
    fits = may_grow or value.ndim <= x.ndim
    for theirs, ours in zip(value.shape[::-1], x.shape[::-1], strict=False):
        fits = fits and (theirs == ours or theirs == 1 or (may_grow and ours == 1))
    if not fits:
        raise ValueError(
            f"{name} of shape {tuple(value.shape)} does not broadcast to x of shape {tuple(x.shape)}"
        )


def check_same_shape(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if tensor(name, x).shape != tensor(other_name, other).shape:
        raise ValueError(
            f"{other_name} has shape {tuple(other.shape)}, but {name} has shape {tuple(x.shape)}"
        )


def check_scalar(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {tuple(value.shape)}")


def check_sign(name: str, value: Any, *, zero: bool) -> None:
    """Check a Python number. Reading a tensor would stall the device and break `vmap`."""
    if isinstance(value, int | float) and not (value > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'non-negative' if zero else 'positive'}, got {value}")


def one_dim(name: str, axis: int, x: Tensor) -> int:
    if not isinstance(axis, int):
        raise TypeError(f"{name} must be one integer, got {axis!r}")
    return dims(name, axis, x)[0]


def dims(name: str, axis: int | Sequence[int], x: Tensor) -> tuple[int, ...]:
    axes = tuple(axis) if isinstance(axis, list | tuple) else (axis,)
    found: list[int] = []
    for one in axes:
        if not isinstance(one, int):
            raise TypeError(f"{name} must be an integer or several, got {axis!r}")
        if not -x.ndim <= one < x.ndim:
            raise ValueError(f"{name}={axis} is out of range for x of shape {tuple(x.shape)}")
        if one % x.ndim in found:
            raise ValueError(f"{name}={axis} names an axis of x twice")
        found.append(one % x.ndim)
    if not found:
        raise TypeError(f"{name} must be an integer or several, got {axis!r}")
    return tuple(found)
