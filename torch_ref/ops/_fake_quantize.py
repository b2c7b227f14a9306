"""Affine quantization, simulated in floating point. Unlike torch's own operators it has every derivative."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_ref.ops._core import Op, Weighted, check_sign, copy_of, factor, floating, one_dim, traceable, wide


class _Learned(Op):
    """`value` forward; `x`, `scale` and `zero_point` each get the gradient times their own weight."""

    @staticmethod
    def forward(
        value: Tensor, x: Tensor, scale: Tensor, zero: Tensor, to_x: Tensor, to_scale: Tensor, to_zero: Tensor
    ) -> Tensor:
        return copy_of(value, to_scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        to_x, to_scale, to_zero = ctx.saved_tensors
        return None, grad * to_x, wide(grad) * to_scale, wide(grad) * to_zero, None, None, None


def _along(name: str, value: Tensor | float, x: Tensor, dim: int | None) -> Tensor:
    if not isinstance(value, Tensor):
        return factor(name, value, x)
    if value.numel() == 1:
        return factor(name, value.reshape(()), x)
    if dim is None:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}: give one number, or an axis for one per channel"
        )
    if value.shape != (x.shape[dim],):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but x has {x.shape[dim]} channels on axis {dim}"
        )
    return value.to(x.dtype).reshape(-1, *[1] * (x.ndim - dim - 1))


@traceable
def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    *,
    axis: int | None = None,
    learnable: bool = False,
    grad_factor: Tensor | float = 1.0,
) -> Tensor:
    """Quantize `x` to the levels `quant_min..quant_max` and back. See `jaxgrad.fake_quantize`.

    Args:
        x: A tensor.
        scale: The step size: one positive number, or one per channel.
        zero_point: The level that stands for 0, likewise.
        quant_min: The lowest level.
        quant_max: The highest level.
        axis: The axis of the channels.
        learnable: Give `scale` and `zero_point` the gradients of learned step size quantization.
        grad_factor: A factor on those two gradients.

    Returns:
        The quantized values, in the shape and float dtype of `x`. The gradient of `x` is the one that arrives
            where the level is within the range, and 0 elsewhere. `scale` and `zero_point` get a gradient only
            with `learnable`.

    Raises:
        ValueError: If `scale` is not positive, if `quant_min` exceeds `quant_max`, or if `scale` or
            `zero_point` has several numbers but not one for each index of `axis`.
    """
    if not isinstance(quant_min, int) or not isinstance(quant_max, int):
        raise TypeError(f"quant_min and quant_max must be integers, got {quant_min!r} and {quant_max!r}")
    if quant_min > quant_max:
        raise ValueError(f"quant_min must not exceed quant_max, got {quant_min} and {quant_max}")
    if not learnable and not isinstance(zero_point, Tensor) and not quant_min <= zero_point <= quant_max:
        raise ValueError(f"zero_point must be in [{quant_min}, {quant_max}], got {zero_point}")
    check_sign("scale", scale, zero=False)
    x = floating("x", x)
    exact = wide(x)
    dim = None if axis is None else one_dim("axis", axis, x)
    scale, zero_point = _along("scale", scale, exact, dim), _along("zero_point", zero_point, exact, dim)
    zero = zero_point.detach().round().clamp(quant_min, quant_max)
    ratio = exact * scale.reciprocal()
    code = ratio.detach().round() + zero
    value = ((code.clamp(quant_min, quant_max) - zero) * scale.detach()).to(x.dtype)
    if not learnable:
        return Weighted.apply(value, x, code == code.clamp(quant_min, quant_max))
    code = (ratio.detach() + zero).round()
    kept = code.clamp(quant_min, quant_max)
    inside = code == kept
    gain = factor("grad_factor", grad_factor, x)
    to_scale = (kept - zero - ratio.masked_fill(~inside, 0)) * gain
    to_zero = -scale * ~inside * gain
    return _Learned.apply(value, x, scale.expand_as(x), zero_point.expand_as(x), inside, to_scale, to_zero)
