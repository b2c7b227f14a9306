"""Ops that scale a value, its gradient, or both."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref._internals import foreach_copy_
from torch_ref.ops._core import (
    Number,
    Op,
    StraightThrough,
    Weighted,
    check_same_shape,
    check_scalar,
    copy_of,
    dims,
    factor,
    is_inexact,
    tensor,
    traceable,
    wide,
)


class _ScaleAndShift(Op):
    @staticmethod
    def forward(x: Tensor, scale: Tensor, shift: Tensor, axes: tuple[int, ...] | None) -> Tensor:
        return copy_of(x, scale, shift)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1], inputs[2])
        ctx.axes = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        scale, shift = ctx.saved_tensors
        if ctx.axes is not None:
            shift = shift * wide(grad.abs().sum(ctx.axes, keepdim=True))
        return (wide(grad) * scale).to(grad.dtype) + shift.to(grad.dtype), None, None, None


class _Product(Op):
    """`x * scale` in `x`'s dtype, with its true derivatives."""

    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        # On torch 2.11, `torch.compile` loses the gradient if the last step here is a cast that does nothing.
        return (wide(x) * scale).to(x.dtype, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, scale = inputs
        ctx.save_for_backward(x if scale.requires_grad else None, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, scale = ctx.saved_tensors
        to_x = (wide(grad) * scale.conj()).to(grad.dtype)
        if x is None:
            return to_x, None
        to_scale = (wide(grad) * wide(x).conj()).sum()
        return to_x, to_scale if scale.is_complex() else to_scale.real


@traceable
def scaled_gradient(x: Tensor, scale: Number) -> Tensor:
    """Return `x`, and multiply its gradient by `scale`.

    Args:
        x: A tensor.
        scale: A number, or a tensor that broadcasts to `x`. It gets no gradient.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `g * scale` in the dtype of `x`, where `g`
            is the gradient that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.
    """
    weight = factor("scale", scale, x)
    return Weighted.apply(x.detach(), x, weight)


@traceable
def reverse_gradient(x: Tensor, scale: Number = 1.0) -> Tensor:
    """Return `x`, and multiply its gradient by `-scale`.

    Args:
        x: A tensor.
        scale: A number, or a tensor that broadcasts to `x`. It gets no gradient.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `-g * scale` in the dtype of `x`, where `g`
            is the gradient that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.
    """
    return scaled_gradient(x, -factor("scale", scale, x))


@traceable
def scaled_gradient_ext(
    x: Tensor,
    *,
    scale: Number = 1.0,
    shift: Number | None = None,
    scale_shift_by_sum_over_axis: int | Sequence[int] | None = None,
) -> Tensor:
    """Return `x`, and turn its gradient `g` into `g * scale + shift`.

    With an axis, `shift` is first multiplied by the sum of `abs(g)` over it.

    Args:
        x: A tensor.
        scale: A number, or a tensor that broadcasts to `x`. It gets no gradient.
        shift: Is added to the gradient, after the scale.
        scale_shift_by_sum_over_axis: Multiply `shift` by the sum of the unscaled `abs(g)` over this axis.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `g * scale + shift` in the dtype of `x`, so
            with a shift it is not 0 even where `g` is.

    Raises:
        ValueError: If `scale` or `shift` does not broadcast to the shape of `x`.
    """
    axis = scale_shift_by_sum_over_axis
    axes = None if axis is None else dims("scale_shift_by_sum_over_axis", axis, tensor("x", x))
    if shift is None or (not isinstance(shift, Tensor) and shift == 0):
        return scaled_gradient(x, scale)
    return _ScaleAndShift.apply(x, factor("scale", scale, x), factor("shift", shift, x), axes)


@traceable
def scale_fwd(x: Tensor, scale: Number) -> Tensor:
    """Return `x * scale`, and pass the gradient through unscaled.

    Args:
        x: A tensor.
        scale: A number, or a tensor that broadcasts to `x`. It gets no gradient.

    Returns:
        The product, shaped like `x`. A scalar `scale` does not widen a float dtype. The gradient of `x` is
            the one that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.
    """
    weight = factor("scale", scale, x)
    if not is_inexact(x):
        return (x * scale).detach()
    dtype = torch.promote_types(x.dtype, scale.dtype) if isinstance(scale, Tensor) and scale.ndim else x.dtype
    return StraightThrough.apply((wide(x) * weight).detach().to(dtype), x)


@traceable
def scale_bwd(x: Tensor, scale: Number) -> Tensor:
    """Return `x`, and multiply its gradient by `scale`, first rounded to `x`'s dtype.

    Args:
        x: A tensor.
        scale: A number, or a tensor that broadcasts to `x`. It gets no gradient.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times the rounded
            `scale`.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.
    """
    weight = factor("scale", scale, x)
    return scaled_gradient(x, weight.to(x.dtype) if is_inexact(x) else weight)


def _scaled(name: str, x: Tensor, scale: Number) -> Tensor:
    weight = factor("scale", scale, tensor(name, x))
    return _Product.apply(x, weight) if is_inexact(x) else (x * scale).to(x.dtype)


@traceable
def multi_tensor_scale(tensors: Iterable[Tensor], scale: Number) -> tuple[Tensor, ...]:
    """Multiply each tensor by the scalar `scale`, with true derivatives in both. Each keeps its dtype.

    Args:
        tensors: The tensors to multiply.
        scale: One number for all of them.

    Returns:
        The products, in a tuple, each in the shape and dtype of its input. The inputs and `scale` get their
            true gradients.

    Raises:
        ValueError: If `scale` is not a scalar.
    """
    check_scalar("scale", scale)
    if isinstance(tensors, Tensor):
        raise TypeError("tensors must be a list or tuple of tensors, got one tensor")
    return tuple(_scaled(f"tensors[{i}]", x, scale) for i, x in enumerate(tensors))


@torch.no_grad()
def multi_tensor_scale_into(src: Sequence[Tensor], dst: Sequence[Tensor], scale: Number) -> None:
    """Write `src[i] * scale` into `dst[i]`, outside autograd. On an error nothing is written.

    The two lists may share tensors, in any order: every product is taken before the first is written.

    Args:
        src: The tensors to multiply.
        dst: The tensors that get the products, with the same shapes.
        scale: One number for all of them.

    Returns:
        None. The products are in `dst`, and have no gradient.

    Raises:
        ValueError: If the lists differ in length or in a shape, or a tensor in `dst` is an expanded view.
        TypeError: If a pair differs in dtype.
    """
    if len(src) != len(dst):
        raise ValueError(f"src has {len(src)} tensors, but dst has {len(dst)}")
    for i, (source, target) in enumerate(zip(src, dst, strict=True)):
        check_same_shape(f"src[{i}]", source, f"dst[{i}]", target)
        if source.dtype != target.dtype:
            raise TypeError(f"dst[{i}] is {target.dtype}, but src[{i}] is {source.dtype}")
        if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
            raise ValueError(f"dst[{i}] is an expanded view, whose elements share memory")
    products = multi_tensor_scale(src, scale)
    if products:
        foreach_copy_(list(dst), products)
