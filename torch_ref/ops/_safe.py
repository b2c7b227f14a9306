"""Roots and norms with exact values, and a gradient of 0 where the true one is infinite or undefined."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ref.ops._core import StraightThrough, dims, floating, tensor, traceable, wide


@traceable
def safe_sqrt(x: Tensor) -> Tensor:
    """`sqrt(x)`, whose derivatives are 0 at 0.

    Args:
        x: A tensor.

    Returns:
        The roots, in the shape and float dtype of `x`. The derivative is `0.5 / sqrt(x)`, and 0 where `x` is
            0.
    """
    x = floating("x", x)
    return StraightThrough.apply(x.detach().sqrt(), wide(x).masked_fill(x == 0, 1).sqrt())


@traceable
def safe_norm(x: Tensor, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Tensor:
    """The Euclidean norm over `axis`, whose derivatives are 0 at 0. It neither overflows nor underflows.

    Args:
        x: A tensor.
        axis: The axis or axes to sum over. None is all of them.
        keepdims: Keep those axes, with length 1.

    Returns:
        The norms, shaped like `x` without the summed axes unless `keepdims` is set, in the real float dtype
            of `x`. The derivative is `x / norm`, and 0 where the norm is 0.

    Raises:
        ValueError: If `axis` is out of range or names an axis twice.
    """
    x = x if tensor("x", x).is_complex() else floating("x", x)
    over = tuple(range(x.ndim)) if axis is None else dims("axis", axis, x)
    exact = wide(x)
    peak = exact.detach().abs().amax(over, keepdim=True) if x.numel() else exact.real.sum(over, keepdim=True)
    unit = torch.where((peak > 0) & peak.isfinite(), peak.log2().floor().exp2(), 1)
    scaled = exact / unit
    norm = safe_sqrt((scaled * scaled.conj()).real.sum(over, keepdim=True)) * unit
    return (norm if keepdims else norm.squeeze(over)).to(x.real.dtype)
