"""A linear layer with unit scaling (Blake et al. 2023)."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import check_count
from jaxgrad.nn import _layer_math as F
from jaxgrad.nn import unit_scaled
from jaxgrad.nn._scales import Constraint


class UnitScaledLinear(nnx.Module):
    """unit-scaling's `Linear`: weights, outputs and gradients all start near unit variance.

    The output wants a factor of `in_features**-0.5` and the input's gradient one of `out_features**-0.5`.
    Unless `constraint` is None, both get the one that it names, so that the gradient stays a true one.

    If a batch is split by `vmap` or `shard_map`, give the layer or the call `batch_size`, as
    `jaxgrad.nn.unit_scaled` explains. `dtype` is that of the computation.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        use_bias: Whether the layer has biases.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.
        dtype: The dtype of the computation. None follows the input and the parameters.
        param_dtype: The dtype of the parameters.
        rngs: The random streams for the first weights.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = False,
        constraint: Constraint = "to_output_scale",
        batch_size: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        self.constraint = constraint
        self.batch_size = batch_size
        self.dtype = dtype
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), (in_features, out_features), param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else None

    def __call__(self, x: Array, *, batch_size: int | None = None) -> Array:
        """Apply the layer to the last axis of `x`. `batch_size` replaces the layer's own.

        Returns:
            The scaled product, shaped like `x` with the output features last. The parameters' gradients are
                divided by the root of the number of rows.

        Raises:
            ValueError: When the parameters' gradient is summed over a `vmap` or `shard_map` without
                `batch_size`.
        """
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = F.cast(self.dtype, x, self.kernel[...], bias)
        rows = self.batch_size if batch_size is None else batch_size
        return unit_scaled.linear(x, kernel, bias, self.constraint, batch_size=rows)
