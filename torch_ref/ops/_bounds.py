"""Clamps whose gradient does not die outside the allowed range."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_ref.ops._core import Op, StraightThrough, Weighted, check_broadcast, real, traceable


class _Towards(Op):
    """A bound that passes the gradients whose descent step leads back inside."""

    @staticmethod
    def forward(x: Tensor, bound: Tensor, inside: Tensor, lower: bool) -> Tensor:
        return torch.maximum(x, bound) if lower else torch.minimum(x, bound)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.lower = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (inside,) = ctx.saved_tensors
        towards = grad < 0 if ctx.lower else grad > 0
        return grad * (inside | towards), None, None, None


def _meet(x: Tensor, name: str, bound: Any) -> tuple[Tensor, Tensor]:
    """`x` and `bound` in their common dtype."""
    real("x", x)
    if isinstance(bound, Tensor):
        if real(name, bound).requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but it gets no gradient: detach it")
        check_broadcast(name, bound, x, may_grow=True)
    elif not isinstance(bound, int | float):
        raise TypeError(f"{name} must be a real tensor or number, got {type(bound).__name__}")
    dtype = (
        x.new_empty(0) + (bound.new_zeros([0] if bound.ndim else []) if isinstance(bound, Tensor) else bound)
    ).dtype
    if isinstance(bound, Tensor):
        return x.to(dtype), bound.to(x.device, dtype)
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    return x.to(dtype), torch.full((), bound, dtype=exact).to(x.device, dtype)


@traceable
def clip(x: Tensor, minval: Tensor | float | None, maxval: Tensor | float | None) -> Tensor:
    """Clamp `x` to `[minval, maxval]`, and pass the gradient through everywhere. One side may be None.

    Args:
        x: A tensor.
        minval: The lower limit, or None for none.
        maxval: The upper limit, or None for none.

    Returns:
        The clamped `x`, broadcast against the limits. A scalar limit does not widen a float dtype. The
            gradient of `x` is the one that arrives, also where the clamp acted.

    Raises:
        ValueError: If both limits are None, or if one is being differentiated.
    """
    if minval is None and maxval is None:
        raise ValueError("minval and maxval are both None: give at least one")
    value = real("x", x).detach()
    if minval is not None:
        value = torch.maximum(*_meet(value, "minval", minval))
    if maxval is not None:
        value = torch.minimum(*_meet(value, "maxval", maxval))
    return StraightThrough.apply(value, x.expand_as(value))


def _bound(x: Tensor, bound: Any, lower: bool, gradient: str) -> Tensor:
    if gradient not in ("identity_if_towards", "identity", "disconnected"):
        raise ValueError(
            f"gradient must be one of 'identity_if_towards', 'identity', 'disconnected', got {gradient!r}"
        )
    x, bound = _meet(x, "bound", bound)
    inside = x >= bound if lower else x <= bound
    x = x.expand_as(inside)
    if gradient == "identity_if_towards":
        return _Towards.apply(x, bound, inside, lower)
    value = torch.maximum(x.detach(), bound) if lower else torch.minimum(x.detach(), bound)
    return StraightThrough.apply(value, x) if gradient == "identity" else Weighted.apply(value, x, inside)


@traceable
def lower_bound(x: Tensor, bound: Tensor | float, *, gradient: str = "identity_if_towards") -> Tensor:
    """Return `max(x, bound)`, with a gradient that can still raise an `x` that is below the bound.

    Args:
        x: A tensor.
        bound: A number, or a tensor that broadcasts against `x`. It cannot be differentiated.
        gradient: Which gradients pass where `x` is out of bounds: those whose descent step moves `x` towards
            the bound ("identity_if_towards"), all ("identity") or none ("disconnected").

    Returns:
        The elementwise maximum, in the shape that `x` and `bound` broadcast to. A scalar bound does not widen
            a float dtype. Where `x >= bound` the gradient passes unchanged, and elsewhere as `gradient` says.

    Raises:
        ValueError: If `bound` is being differentiated, since it would get no gradient.
    """
    return _bound(x, bound, True, gradient)


@traceable
def upper_bound(x: Tensor, bound: Tensor | float, *, gradient: str = "identity_if_towards") -> Tensor:
    """Return `min(x, bound)`, with a gradient that can still lower an `x` that is above the bound.

    Args:
        x: A tensor.
        bound: A number, or a tensor that broadcasts against `x`. It cannot be differentiated.
        gradient: Which gradients pass where `x` is out of bounds: those whose descent step moves `x` towards
            the bound ("identity_if_towards"), all ("identity") or none ("disconnected").

    Returns:
        The elementwise minimum, in the shape that `x` and `bound` broadcast to. A scalar bound does not widen
            a float dtype. Where `x <= bound` the gradient passes unchanged, and elsewhere as `gradient` says.

    Raises:
        ValueError: If `bound` is being differentiated, since it would get no gradient.
    """
    return _bound(x, bound, False, gradient)
