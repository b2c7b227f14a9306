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
    def forward(x: Tensor, forward: torch.dtype | None, backward: torch.dtype | None) -> Tensor:
        return _saturate(x, forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.dtype = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # The rounding counts as the identity in a double backward.
        return StraightThrough.apply(_saturate(grad.detach(), ctx.dtype), grad), None, None


def _saturate(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or dtype == torch.float64:
        return x.clone()
    limit = torch.finfo(dtype).max
    return wide(x).clamp(-limit, limit).float().to(dtype).to(x.dtype)


@traceable
def quantize(x: Tensor) -> Tensor:
    """Round to the nearest integer, halves to the even one, and pass the gradient through.

    Args:
        x: A tensor.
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
    return found


@traceable
def round_to_dtype(
    x: Tensor, *, forward: torch.dtype | str | None = None, backward: torch.dtype | str | None = None
) -> Tensor:
    """Round `x` to the values of the dtype `forward` and its gradient to those of `backward`, saturating.

    Args:
        x: A tensor.
        forward: The dtype to round the value to. None leaves it alone.
        backward: Likewise for the gradient.
    """
    dtypes = _float_dtype("forward", forward), _float_dtype("backward", backward)
    return _RoundToDtype.apply(x, *dtypes) if real("x", x).is_floating_point() else x.clone()
