"""Layers that scale the gradient."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor, nn

from torch_ref import ops


class ScaledGradient(nn.Module):
    """`scaled_gradient` as a layer. Set `layer.scale`, or pass `scale` to the call.

    Args:
        scale: The strength, which the gradient is multiplied by.
    """

    def __init__(self, scale: Tensor | float = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor, scale: Tensor | float | None = None) -> Tensor:
        """Scale the gradient of `x` by `scale`, or by the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times the scale.
        """
        return ops.scaled_gradient(x, self.scale if scale is None else scale)


class GradientReversal(ScaledGradient):
    """`reverse_gradient` as a layer.

    Args:
        scale: The strength, which the gradient is multiplied by.
    """

    def forward(self, x: Tensor, scale: Tensor | float | None = None) -> Tensor:
        """Reverse the gradient of `x`, with the strength `scale`, or the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times minus the
                scale.
        """
        return ops.reverse_gradient(x, self.scale if scale is None else scale)


def dann_ramp(total_steps: int, gamma: float = 10.0, scale: float = 1.0) -> Callable[[int], float]:
    """The strength of gradient reversal at each step, as in Ganin and Lempitsky (2015).

    Args:
        total_steps: The length of the run.
        gamma: The steepness of the rise.
        scale: The strength that it approaches.

    Returns:
        A function from the number of steps taken to a Python float, which rises from 0 towards `scale` and
            stays constant after `total_steps`.

    Raises:
        ValueError: If `total_steps` is below 1.
    """
    if total_steps < 1:
        raise ValueError(f"total_steps must be at least 1, got {total_steps}")
    return lambda step: scale * (2 / (1 + math.exp(-gamma * min(step / total_steps, 1))) - 1)
