"""The layers of learned compression."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torch_ref import ops


class LowerBound(nn.Module):
    """`lower_bound` with a fixed bound, as a layer.

    Args:
        bound: The least value of the output.
        gradient: Which gradients pass below the bound, as in `lower_bound`.
    """

    def __init__(self, bound: float, *, gradient: str = "identity_if_towards") -> None:
        super().__init__()
        self.bound, self.gradient = float(bound), gradient

    def forward(self, x: Tensor) -> Tensor:
        """Raise `x` to the bound.

        Returns:
            `max(x, bound)`, in the shape and float dtype of `x`. Below the bound, gradients pass as
                `gradient` says.
        """
        return ops.lower_bound(x, self.bound, gradient=self.gradient)


class NonNegative(nn.Module):
    """Maps a free parameter to a value of at least `minimum`. `inverse` goes the other way.

    Args:
        minimum: The least value of the result.
        reparam_offset: Keeps the slope from vanishing at that value.
    """

    def __init__(self, minimum: float = 0.0, reparam_offset: float = 2.0**-18) -> None:
        super().__init__()
        if not minimum >= 0:
            raise ValueError(f"minimum must be non-negative, got {minimum}")
        self.pedestal = reparam_offset * reparam_offset
        self.floor = (minimum + self.pedestal) ** 0.5

    def forward(self, raw: Tensor) -> Tensor:
        """Map the free parameter `raw` to its value.

        Returns:
            Values of at least `minimum`, in the shape and dtype of `raw`. At that edge, only a gradient that
                would raise `raw` passes.
        """
        return ops.lower_bound(raw, self.floor).square() - self.pedestal

    def inverse(self, value: Tensor) -> Tensor:
        """The raw parameter that stands for `value`.

        Returns:
            The raw values, shaped like `value`, for which the layer gives `value` back if that is at least
                `minimum`.
        """
        return (value.relu() + self.pedestal).sqrt()


class GDN(nn.Module):
    """Generalized divisive normalization of dimension 1, or its inverse.

    Args:
        num_features: The number of features.
        inverse: Multiply by the root instead of dividing.
        beta_min: The least value of `beta`.
        gamma_init: `gamma` starts as this times the identity.
    """

    def __init__(
        self, num_features: int, inverse: bool = False, beta_min: float = 1e-6, gamma_init: float = 0.1
    ) -> None:
        super().__init__()
        self.inverse = inverse
        self.beta_map, self.gamma_map = NonNegative(beta_min), NonNegative()
        self.beta = nn.Parameter(self.beta_map.inverse(torch.ones(num_features)))
        self.gamma = nn.Parameter(self.gamma_map.inverse(torch.eye(num_features) * gamma_init))

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, which has its features on dimension 1.

        Returns:
            The normalized values, shaped like `x`. `x` gets its true gradient, and so do `beta` and `gamma`
                while they are above their bounds.
        """
        pool = nn.functional.linear(
            x.square().movedim(1, -1), self.gamma_map(self.gamma), self.beta_map(self.beta)
        )
        return x * pool.movedim(-1, 1).pow(0.5 if self.inverse else -0.5)
