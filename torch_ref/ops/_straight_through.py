"""Step functions with a stand-in for their gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ref.ops._core import (
    Op,
    StraightThrough,
    Weighted,
    check_same_shape,
    check_sign,
    factor,
    floating,
    is_inexact,
    one_dim,
    real,
    traceable,
    wide,
)


class _Signum(Op):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.where(x.isnan(), 0, torch.where(x < 0, -1, 1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Zeros that stay in the graph, so that a double backward finds them.
        return grad.masked_fill(torch.ones_like(grad, dtype=torch.bool), 0)


@traceable
def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `value`, and send its gradient to `surrogate`.

    Args:
        value: What the forward pass returns.
        surrogate: What gets the gradient.

    Returns:
        `value`, bit for bit. `surrogate` gets the gradient that arrives, in its own dtype, and `value` gets
            none.

    Raises:
        ValueError: If the two differ in shape.
        TypeError: If only one of them is complex.
    """
    check_same_shape("value", value, "surrogate", surrogate)
    if not is_inexact(value):
        value = value.to(surrogate.dtype)
    if value.is_complex() != surrogate.is_complex():
        raise TypeError(f"value is {value.dtype}, but surrogate is {surrogate.dtype}")
    return StraightThrough.apply(value.detach(), surrogate)


@traceable
def signum(x: Tensor) -> Tensor:
    """The sign of `x`, with 1 at either zero and 0 at NaN. The gradient is zero, whatever arrives.

    Args:
        x: A tensor.

    Returns:
        -1, 1 or 0 for each element, in the shape and dtype of `x`. The gradient of `x` is 0, even if an
            infinity or a NaN arrives.
    """
    return _Signum.apply(real("x", x))


@traceable
def binarize(x: Tensor) -> Tensor:
    """`signum(x)`, with a gradient that passes where `abs(x) <= 1`.

    Args:
        x: A tensor.

    Returns:
        -1 or 1 for each element, and 0 for a NaN, in the shape and dtype of `x`. The gradient of `x` is the
            one that arrives where `abs(x) <= 1`, and that times 0 elsewhere.
    """
    return Weighted.apply(signum(x).detach(), x, x.abs() <= 1)


@traceable
def hard_softmax(logits: Tensor, *, temperature: Tensor | float = 1.0, axis: int = -1) -> Tensor:
    """A one-hot vector at the first largest logit, with the gradient of `softmax(logits / temperature)`.

    Args:
        logits: The scores.
        temperature: Divides the logits in the backward pass.
        axis: The axis of the classes.

    Returns:
        Zeros with a single 1 along `axis`, in the shape and float dtype of `logits`. `logits` and
            `temperature` get the gradients that the softmax would give them.

    Raises:
        ValueError: If `temperature` is not positive, or `axis` is out of range.
    """
    check_sign("temperature", temperature, zero=False)
    logits = floating("logits", logits)
    dim = one_dim("axis", axis, logits)
    soft = (wide(logits) / factor("temperature", temperature, logits)).softmax(dim)
    hard = torch.zeros_like(logits).scatter(dim, logits.argmax(dim, keepdim=True), 1.0)
    return StraightThrough.apply(hard, soft)


@traceable
def spike(
    x: Tensor,
    *,
    surrogate: str | Callable[[Tensor], Tensor] = "superspike",
    slope: Tensor | float | None = None,
) -> Tensor:
    """The Heaviside step `x > 0`, with a surrogate derivative. See `jaxgrad.spike` for the formulas.

    Args:
        x: A tensor.
        surrogate: The name of the derivative's shape, or a function that gives it.
        slope: How narrow the derivative's bump is. None takes the surrogate's default.

    Returns:
        1 where `x > 0` and 0 elsewhere, in the shape and float dtype of `x`. The gradient of `x` is the one
            that arrives, times the surrogate derivative.

    Raises:
        ValueError: If `surrogate` is an unknown name, or `slope` is not positive.
    """
    if slope is None:
        slope = 25.0 if surrogate == "superspike" else math.pi if surrogate == "arctan" else 1.0
    check_sign("slope", slope, zero=False)
    x = floating("x", x)
    u = wide(x) * factor("slope", slope, x)
    if callable(surrogate):
        derivative = torch.as_tensor(surrogate(u), dtype=u.dtype, device=u.device)
        if derivative.ndim:
            check_same_shape("x", x, "what surrogate returned", derivative)
    elif surrogate == "superspike":
        derivative = (u.abs() + 1).pow(-2)
    elif surrogate == "arctan":
        derivative = (u.square() + 1).reciprocal()
    elif surrogate == "triangular":
        derivative = (1 - u.abs()).relu()
    elif surrogate == "boxcar":
        derivative = u.abs() <= 0.5
    else:
        raise ValueError(
            f"surrogate must be one of 'superspike', 'arctan', 'triangular', 'boxcar', got {surrogate!r}"
        )
    return Weighted.apply((x > 0).to(x.dtype), x, derivative)
