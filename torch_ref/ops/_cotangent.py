"""Identity functions that edit the gradient on its way back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref.ops._core import (
    Op,
    check_same_shape,
    check_scalar,
    check_sign,
    clamp,
    copy_of,
    factor,
    is_inexact,
    real,
    tensor,
    traceable,
    wide,
)


class _Map(Op):
    @staticmethod
    def forward(x: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.fn = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result = ctx.fn(grad)
        check_same_shape("x", grad, "what fn returned", result)
        return result.to(grad.dtype), None


class _Clamp(Op):
    @staticmethod
    def forward(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return copy_of(x, low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1], inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        low, high = ctx.saved_tensors
        return clamp(wide(grad), low, high).to(grad.dtype), None, None


class _ClipNorm(Op):
    """On one flat tensor, since `torch.compile` cannot trace a function of any number of them."""

    @staticmethod
    def forward(flat: Tensor, max_norm: Tensor) -> Tensor:
        return copy_of(flat, max_norm)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (max_norm,) = ctx.saved_tensors
        return grad * clamp(max_norm / (torch.linalg.vector_norm(grad) + 1e-6), high=1), None


@traceable
def map_gradient(x: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `x`, and replace its gradient `g` by `fn(g)`.

    Args:
        x: A tensor.
        fn: From the gradient to the one that replaces it.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `fn(g)`, cast to the dtype of `x`, where
            `g` is the gradient that arrives.

    Raises:
        ValueError: If `fn` changes the shape.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    return _Map.apply(tensor("x", x), fn)


@traceable
def clip_gradient(x: Tensor, minval: Tensor | float | None, maxval: Tensor | float | None) -> Tensor:
    """Return `x`, and clamp each element of its gradient to `[minval, maxval]`. One side may be None.

    Args:
        x: A tensor.
        minval: The lower limit, or None for none.
        maxval: The upper limit, or None for none.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, clamped. A NaN in it
            stays NaN.

    Raises:
        ValueError: If both limits are None.
    """
    if minval is None and maxval is None:
        raise ValueError("minval and maxval are both None: give at least one")
    low = factor("minval", -torch.inf if minval is None else minval, real("x", x))
    return _Clamp.apply(x, low, factor("maxval", torch.inf if maxval is None else maxval, x))


@traceable
def clip_gradient_norm(x: Tensor | Sequence[Tensor], max_norm: Tensor | float) -> Any:
    """Return `x`, and scale its gradient as `clip_grad_norm_` does. Several tensors share one norm.

    Args:
        x: A tensor, or several that share the norm.
        max_norm: The largest Euclidean norm that the gradient may have.

    Returns:
        `x`, with its values and dtypes unchanged. All its gradients are multiplied by one factor, which is 1
            if their joint norm is below `max_norm`.

    Raises:
        ValueError: If `max_norm` is negative or not a scalar.
    """
    check_sign("max_norm", max_norm, zero=True)
    check_scalar("max_norm", max_norm)
    if isinstance(x, Tensor):
        return clip_gradient_norm([x], max_norm)[0]
    results = [tensor(f"x[{i}]", item) for i, item in enumerate(x)]
    chosen = [i for i, item in enumerate(results) if is_inexact(item)]
    if chosen:
        flat = torch.cat([wide(results[i]).flatten() for i in chosen])
        parts = _ClipNorm.apply(flat, factor("max_norm", max_norm, flat)).split(
            [x[i].numel() for i in chosen]
        )
        for i, part in zip(chosen, parts, strict=True):
            results[i] = (part if x[i].is_complex() else part.real).to(x[i].dtype, copy=True).view_as(x[i])
    return tuple(results)


def _finite_part(grad: Tensor) -> Tensor:
    return grad.masked_fill(~grad.isfinite(), 0)


@traceable
def sanitize_gradient(x: Tensor) -> Tensor:
    """Return `x`, and set the NaN and infinite elements of its gradient to 0.

    Args:
        x: A tensor.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives where that is finite,
            and 0 elsewhere.
    """
    return map_gradient(x, _finite_part)
