"""Soft rounding and its inverse. They are computed in float64, which keeps the paper's formulas usable."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_ref.ops._core import StraightThrough, check_sign, clamp, factor, floating, traceable

_FAINT = 1e-4  # Below this alpha, the series up to alpha**2 is exact in float64.


def _prepare(name: str, x: Tensor, alpha: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zeros in place of what is not finite, `alpha`, and an `alpha` safe for the closed form."""
    check_sign("alpha", alpha, zero=True)
    exact = floating(name, x).double()
    sharpness = clamp(factor("alpha", alpha, exact), high=1e300)
    return exact.masked_fill(~exact.isfinite(), 0), sharpness, sharpness.masked_fill(sharpness < _FAINT, 1)


def _finish(x: Tensor, exact: Tensor, alpha: Tensor, closed: Tensor, sign: int) -> Tensor:
    r = exact - exact.floor() - 0.5
    series = exact + sign * clamp(alpha, high=1).square() * r * (0.25 - r * r) / 3
    smooth = torch.where(alpha < _FAINT, series, closed)
    x = floating("x", x)
    return StraightThrough.apply(torch.where(exact == exact.floor(), x, smooth.to(x.dtype)).detach(), smooth)


@traceable
def soft_round(x: Tensor, alpha: Tensor | float) -> Tensor:
    """A smooth staircase: the identity at `alpha = 0`, and `round` as `alpha` grows.

    Args:
        x: A tensor.
        alpha: The steepness of the stairs.

    Returns:
        The softly rounded values, in the shape and float dtype of `x`. Both `x` and `alpha` get their true
            gradients.

    Raises:
        ValueError: If `alpha` is negative.
    """
    exact, alpha, safe = _prepare("x", x, alpha)
    r = exact - exact.floor() - 0.5
    return _finish(x, exact, alpha, exact.floor() + (0.5 + (safe * r).tanh() / (safe / 2).tanh() / 2), 1)


@traceable
def soft_round_inverse(y: Tensor, alpha: Tensor | float) -> Tensor:
    """The `x` for which `soft_round(x, alpha)` is `y`.

    Args:
        y: A result of `soft_round`.
        alpha: The steepness of the stairs.

    Returns:
        That `x`, in the shape and float dtype of `y`. Both `y` and `alpha` get their true gradients.

    Raises:
        ValueError: If `alpha` is negative.
    """
    exact, alpha, safe = _prepare("y", y, alpha)
    up, down = exact - exact.floor(), exact.floor() + 1 - exact
    small, large = clamp(safe, high=1), clamp(safe, low=1)
    least = 4 * torch.finfo(torch.promote_types(floating("y", y).dtype, torch.float32)).tiny
    tail = clamp((-large).exp(), low=least)
    r = torch.where(
        safe < 1,
        ((up - down) * (small / 2).tanh()).atanh() / small,
        ((up + tail * down).log() - (down + tail * up).log()) / (2 * large),
    )
    return _finish(y, exact, alpha, exact.floor() + (0.5 + r), -1)
