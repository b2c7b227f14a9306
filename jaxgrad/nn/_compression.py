"""The layers of learned compression (Ballé et al. 2016, 2018)."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import NON_NEGATIVE, check_count
from jaxgrad.nn import _layer_math as F
from jaxgrad.ops._bounds import BoundGradient


class LowerBound(nnx.Module):
    """`jaxgrad.lower_bound` with a fixed bound, as a layer.

    Args:
        bound: The least value of the output.
        gradient: Which gradients pass below the bound, as in `lower_bound`.
    """

    def __init__(self, bound: float, *, gradient: BoundGradient = "identity_if_towards") -> None:
        self.bound, self.gradient = float(bound), gradient

    def __call__(self, x: Any) -> Any:
        """Raise `x` to the bound.

        Returns:
            `max(x, bound)`, in the shape and float dtype of `x`. Below the bound, gradients pass as
                `gradient` says.
        """
        return F.lower_bound(x, self.bound, self.gradient)


class NonNegative(nnx.Module):
    """Maps a free parameter to a value of at least `minimum`, without trapping it at that edge.

    The value is `lower_bound(raw, sqrt(minimum + reparam_offset**2))**2 - reparam_offset**2`.

    Args:
        minimum: The least value of the result.
        reparam_offset: Keeps the slope from vanishing at that value.

    Examples:
        >>> layer = jaxgrad.nn.NonNegative(minimum=0.25)
        >>> [round(float(layer(raw)), 6) for raw in (-3.0, layer.inverse(4.0))]
        [0.25, 4.0]
    """

    def __init__(self, minimum: float = 0.0, reparam_offset: float = F.REPARAM_OFFSET) -> None:
        NON_NEGATIVE.check("minimum", minimum)
        self.minimum, self.reparam_offset = minimum, reparam_offset

    def __call__(self, raw: Array) -> Array:
        """Map the free parameter `raw` to its value.

        Returns:
            Values of at least `minimum`, in the shape and dtype of `raw`. At that edge, only a gradient that
                would raise `raw` passes.
        """
        return F.non_negative(raw, self.minimum, self.reparam_offset)

    def inverse(self, value: Array) -> Array:
        """The raw parameter that stands for `value`.

        Returns:
            The raw values, shaped like `value`, for which the layer gives `value` back if that is at least
                `minimum`.
        """
        return F.non_negative_inverse(value, self.reparam_offset)


class GDN(nnx.Module):
    """Generalized divisive normalization of the last axis: `x[i] / sqrt(beta[i] + gamma[i] @ x**2)`.

    `inverse=True` multiplies by the root instead. `beta` and `gamma` are stored through `NonNegative`, and
    `gamma` is (out, in) as in torch. `dtype` is that of the computation. `rngs` is not needed.

    Args:
        num_features: The number of features.
        inverse: Multiply by the root instead of dividing.
        beta_min: The least value of `beta`.
        gamma_init: `gamma` starts as this times the identity.
        dtype: The dtype of the computation. None follows the input and the parameters.
        param_dtype: The dtype of the parameters.
        rngs: Not needed. It is taken so that the layer is built as Flax's are.
    """

    def __init__(
        self,
        num_features: int,
        inverse: bool = False,
        beta_min: float = 1e-6,
        gamma_init: float = 0.1,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_count("num_features", num_features)
        NON_NEGATIVE.check("beta_min", beta_min)
        self.inverse, self.beta_min, self.dtype = inverse, beta_min, dtype
        self.beta, self.gamma = map(nnx.Param, F.gdn_parameters(num_features, gamma_init, param_dtype))

    def __call__(self, x: Array) -> Array:
        """Normalize `x`, which has its features on the last axis.

        Returns:
            The normalized values, shaped like `x`. `x` gets its true gradient, and so do `beta` and `gamma`
                while they are above their bounds.
        """
        return F.gdn(x, self.beta[...], self.gamma[...], self.beta_min, self.inverse, self.dtype)
