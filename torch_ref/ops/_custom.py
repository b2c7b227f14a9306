"""Ops of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ref.ops._core import Op, check_same_shape, copy_of, is_inexact, tensor, traceable


class _Custom(Op):
    @staticmethod
    def forward(value: Tensor, x: Tensor, backward: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor:
        return copy_of(value, x, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, x, ctx.rule, tensors = inputs
        ctx.save_for_backward(x, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, *tensors = ctx.saved_tensors
        result = ctx.rule(grad, x, tensors)
        check_same_shape("x", x, "what backward returned", result)
        return None, result.to(x.dtype), None, None


def gradient_op(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make `op(x, *args)`: its value is `forward(x, *args)`, and its gradient `backward(g, x, *args)`.

    The further arguments get no gradient, so one that requires it raises. An integer or boolean result takes
    the dtype of a floating-point `x`.

    Args:
        forward: `forward(x, *args)` gives the value.
        backward: `backward(g, x, *args)` gives the gradient of `x`, where `g` is that of the value.

    Returns:
        The function `op(x, *args)`. It returns what `forward` does, and raises `ValueError` if `backward`
            does not give the shape of `x`, or if anything but `x` is being differentiated.

    Raises:
        TypeError: If `forward` or `backward` is not a function.
    """
    for name, fn in {"forward": forward, "backward": backward}.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {type(fn).__name__}")

    @traceable
    def op(x: Tensor, *args: Any) -> Tensor:
        value = tensor("what forward returned", forward(tensor("x", x).detach(), *args))
        places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        if torch.is_grad_enabled() and (value.requires_grad or any(args[i].requires_grad for i in places)):
            raise ValueError(
                "an argument after x, or a tensor that forward closes over, requires a gradient but gets "
                "none: detach it"
            )
        if not is_inexact(x):
            return value

        def rule(grad: Tensor, x: Tensor, tensors: list[Tensor]) -> Tensor:
            given = list(args)
            for k, i in enumerate(places):
                given[i] = tensors[k]
            return backward(grad, x, *given)

        return _Custom.apply(
            value if is_inexact(value) else value.to(x.dtype), x, rule, [args[i] for i in places]
        )

    return op
