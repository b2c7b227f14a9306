"""Layers that scale the gradient."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxgrad import ops


class Strength(nnx.Variable):
    """A number that is not trained. Unlike a float attribute, it can change without a new compilation."""


class ScaledGradient(nnx.Module):
    """`jaxgrad.scaled_gradient` as a layer. Set `layer.scale[...]`, or pass `scale` to the call.

    Args:
        scale: The strength, which the gradient is multiplied by.
    """

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = Strength(jnp.array(scale, float))

    def __call__(self, x: Any, scale: ArrayLike | None = None) -> Any:
        """Scale the gradient of `x` by `scale`, or by the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times the scale.
        """
        return ops.scaled_gradient(x, self.scale[...] if scale is None else scale, forward_mode=True)


class GradientReversal(ScaledGradient):
    """`jaxgrad.reverse_gradient` as a layer. Set `layer.scale[...]`, or pass `scale` to the call.

    Args:
        scale: The strength, which the gradient is multiplied by.

    Examples:
        >>> layer = jaxgrad.nn.GradientReversal()
        >>> layer.scale[...] = schedules.dann_ramp(100)(10)
        >>> round(float(jax.grad(layer)(1.0)), 3)
        -0.462
    """

    def __call__(self, x: Any, scale: ArrayLike | None = None) -> Any:
        """Reverse the gradient of `x`, with the strength `scale`, or the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times minus the
                scale.
        """
        return ops.reverse_gradient(x, self.scale[...] if scale is None else scale, forward_mode=True)
