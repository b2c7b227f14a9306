"""Rounding, to integers or to a smaller float, that gradients pass through."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_ref.ops._core import Op, StraightThrough, check_same_shape, real, traceable, wide


class _Round(Op):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _RoundToDtype(Op):
    @staticmethod
    def forward(
        x: Tensor, forward: torch.dtype | None, backward: torch.dtype | None, noise: Tensor | None
    ) -> Tensor:
        return _saturate(x, forward, None if noise is None else noise[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.dtype = inputs[2]
        ctx.save_for_backward(inputs[3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (noise,) = ctx.saved_tensors
        rounded = _saturate(grad.detach(), ctx.dtype, None if noise is None else noise[1])
        # The rounding counts as the identity in a double backward.
        return StraightThrough.apply(rounded, grad), None, None, None


def _at_random(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """The nearest value, or its neighbour on the other side of `x`, by the bits of the narrow type."""
    nearest = x.abs().to(dtype)
    bits = nearest.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    gap = x.abs() - nearest.float()
    other = (bits.int() + gap.sign().nan_to_num().int()).to(bits.dtype).view(dtype).float()
    goes_over = noise * (other - nearest.float()).abs() < gap.abs()
    return torch.where(goes_over, other, nearest.float()).copysign(x)


def _saturate(x: Tensor, dtype: torch.dtype | None, noise: Tensor | None) -> Tensor:
    if dtype is None or dtype == torch.float64:
        return x.clone()
    limit = torch.finfo(dtype).max
    clamped = wide(x).clamp(-limit, limit).float()
    if noise is None or dtype == torch.float32:
        return clamped.to(dtype).to(x.dtype)
    return _at_random(clamped, dtype, noise).to(x.dtype)


@traceable
def quantize(x: Tensor) -> Tensor:
    """Round to the nearest integer, halves to the even one, and pass the gradient through.

    Args:
        x: A tensor.

    Returns:
        Whole numbers in the shape and dtype of `x`. The gradient of `x` is the one that arrives.
    """
    return _Round.apply(real("x", x))


@traceable
def stochastic_round(
    x: Tensor, generator: torch.Generator | None = None, *, noise: Tensor | None = None
) -> Tensor:
    """Round up where uniform noise is below `x - floor(x)`, and pass the gradient through.

    Args:
        x: A tensor.
        generator: The source of the noise. The default is torch's own.
        noise: In place of drawing, samples from [0, 1) shaped like `x`.

    Returns:
        `floor(x)` or `floor(x) + 1` for each element, in the shape and dtype of `x`. The gradient of `x` is
            the one that arrives.

    Raises:
        ValueError: If both `generator` and `noise` are given.
    """
    if generator is not None and noise is not None:
        raise ValueError("give at most one of generator and noise")
    exact = wide(real("x", x).detach())
    if noise is None:
        noise = torch.rand(x.shape, generator=generator, dtype=exact.dtype, device=x.device)
    check_same_shape("x", x, "noise", noise)
    if not x.is_floating_point():
        return x.clone()
    below = exact.floor()
    return StraightThrough.apply((below + (exact - below > noise)).to(x.dtype), x)


def _float_dtype(name: str, dtype: Any) -> torch.dtype | None:
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found is not None and not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise TypeError(f"{name} must be a floating-point dtype or None, got {dtype!r}")
    if found is not None and (not found.is_signed or str(found).endswith("_x2")):
        raise ValueError(
            f"{name} is {found}, which has no sign or packs two numbers, so torch cannot round to it"
        )
    return found


@traceable
def round_to_dtype(
    x: Tensor,
    *,
    forward: torch.dtype | str | None = None,
    backward: torch.dtype | str | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Round `x` to the values of the dtype `forward` and its gradient to those of `backward`, saturating.

    Args:
        x: A tensor.
        forward: The dtype to round the value to. None leaves it alone.
        backward: Likewise for the gradient.
        generator: The source of noise, to round up or down at random and so without bias. By default it
            rounds to the nearest.

    Returns:
        The rounded values, in the shape and dtype of `x`. The gradient of `x` is the one that arrives,
            rounded to `backward`. It passes where the value has saturated too.

    Raises:
        TypeError: If `forward` or `backward` is no floating-point dtype.
        ValueError: If one of them has no sign.
    """
    dtypes = _float_dtype("forward", forward), _float_dtype("backward", backward)
    if not real("x", x).is_floating_point():
        return x.clone()
    noise = None  # For each direction.
    if generator is not None:
        noise = torch.rand(2, *x.shape, generator=generator, dtype=torch.float32, device=x.device)
    return _RoundToDtype.apply(x, *dtypes, noise)
