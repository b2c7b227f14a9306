"""The layers of `jaxgrad.nn` for Flax Linen. They infer their input's size, and are otherwise the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jaxgrad import ops
from jaxgrad.nn import _layer_math as F
from jaxgrad.nn import unit_scaled
from jaxgrad.nn._learned_step import learned_quantize, step_size, unset_step
from jaxgrad.nn._scales import Constraint
from jaxgrad.nn._transposed import Geometry
from jaxgrad.nn._windows import Sizes
from jaxgrad.ops._bounds import BoundGradient

__all__ = [
    "GDN",
    "BatchNorm",
    "ConvTranspose",
    "FakeQuantize",
    "GradientReversal",
    "LowerBound",
    "NonNegative",
    "ScaledGradient",
    "UnitScaledLinear",
]


class ScaledGradient(linen.Module):
    """`jaxgrad.scaled_gradient`. A `scale` passed to the call may be traced.

    Attributes:
        scale: The strength, which the gradient is multiplied by.
    """

    scale: ArrayLike = 1.0

    def __call__(self, x: Any, scale: ArrayLike | None = None) -> Any:
        """Scale the gradient of `x` by `scale`, or by the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times the scale.
        """
        return ops.scaled_gradient(x, self.scale if scale is None else scale, forward_mode=True)


class GradientReversal(ScaledGradient):
    """`jaxgrad.reverse_gradient`. A `scale` passed to the call may be traced.

    Attributes:
        scale: The strength, which the gradient is multiplied by.
    """

    def __call__(self, x: Any, scale: ArrayLike | None = None) -> Any:
        """Reverse the gradient of `x`, with the strength `scale`, or the layer's own if that is None.

        Returns:
            `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times minus the
                scale.
        """
        return ops.reverse_gradient(x, self.scale if scale is None else scale, forward_mode=True)


class LowerBound(linen.Module):
    """See `jaxgrad.nn.LowerBound`.

    Attributes:
        bound: The least value of the output.
        gradient: Which gradients pass below the bound, as in `lower_bound`.
    """

    bound: float
    gradient: BoundGradient = "identity_if_towards"

    def __call__(self, x: Any) -> Any:
        """Raise `x` to the bound.

        Returns:
            `max(x, bound)`, in the shape and float dtype of `x`. Below the bound, gradients pass as
                `gradient` says.
        """
        return F.lower_bound(x, self.bound, self.gradient)


class NonNegative(linen.Module):
    """See `jaxgrad.nn.NonNegative`.

    Attributes:
        minimum: The least value of the result.
        reparam_offset: Keeps the slope from vanishing at that value.
    """

    minimum: float = 0.0
    reparam_offset: float = F.REPARAM_OFFSET

    def __call__(self, raw: Array) -> Array:
        """Map the free parameter `raw` to its value.

        Returns:
            Values of at least `minimum`, in the shape and dtype of `raw`. At that edge, only a gradient that
                would raise `raw` passes.
        """
        return F.non_negative(raw, self.minimum, self.reparam_offset)

    @linen.nowrap
    def inverse(self, value: Array) -> Array:
        """The raw parameter that stands for `value`.

        Returns:
            The raw values, shaped like `value`, for which the layer gives `value` back if that is at least
                `minimum`.
        """
        return F.non_negative_inverse(value, self.reparam_offset)


class GDN(linen.Module):
    """See `jaxgrad.nn.GDN`.

    Attributes:
        inverse: Multiply by the root instead of dividing.
        beta_min: The least value of `beta`.
        gamma_init: `gamma` starts as this times the identity.
        param_dtype: The dtype of the parameters.
        dtype: The dtype of the computation. None follows the input and the parameters.
    """

    inverse: bool = False
    beta_min: float = 1e-6
    gamma_init: float = 0.1
    param_dtype: DTypeLike = jnp.float32
    dtype: DTypeLike | None = None

    @linen.compact
    def __call__(self, x: Array) -> Array:
        """Normalize `x`, which has its features on the last axis.

        Returns:
            The normalized values, shaped like `x`. `x` gets its true gradient, and so do `beta` and `gamma`
                while they are above their bounds.
        """

        def initial(_: Array, which: int) -> Array:
            return F.gdn_parameters(x.shape[-1], self.gamma_init, self.param_dtype)[which]

        beta, gamma = self.param("beta", initial, 0), self.param("gamma", initial, 1)
        return F.gdn(x, beta, gamma, self.beta_min, self.inverse, self.dtype)


class FakeQuantize(linen.Module):
    """See `jaxgrad.nn.FakeQuantize`. With an `axis` there is one step per channel.

    The first batch is the first that is applied with a mutable "batch_stats", not the one given to `init`.

    Attributes:
        quant_min: The lowest level.
        quant_max: The highest level.
        axis: The axis of the channels.
        param_dtype: The dtype of the parameters.
        dtype: The dtype of the result.
        forward_mode: Allow `jax.jvp` with respect to the step size, and not only to the input.
        axis_name: The axis of a `vmap`, `pmap` or `shard_map` that the input's batch is split over.
    """

    quant_min: int = -128
    quant_max: int = 127
    axis: int | None = None
    param_dtype: DTypeLike = jnp.float32
    dtype: DTypeLike | None = None
    forward_mode: bool = False
    axis_name: Any = None

    @property
    def step(self) -> Array:
        """The step size of a bound layer, as in `layer.bind(variables).step`.

        Returns:
            A scalar, or one number for each channel, in float32 or wider. It is 0 until a batch has set it.
        """
        initial_step: Array = self.get_variable("batch_stats", "initial_step")
        return step_size(initial_step, self.get_variable("params", "step_change"))

    @linen.compact
    def __call__(self, x: Array) -> Array:
        """Quantize `x`. In training, this also sets a step size that is not set yet.

        Returns:
            Multiples of the step size, shaped like `x`. `x` gets the gradient that arrives where it is within
                the levels, and 0 elsewhere. `step_change` gets the step size's gradient, divided by the root
                of `quant_max` times the number of elements that share the step size.

        Raises:
            ValueError: Unless `quant_min <= 0 < quant_max`, or if `x` has another number of channels than the
                layer.
        """
        shape = () if self.axis is None else (x.shape[self.axis],)
        initial = self.variable("batch_stats", "initial_step", unset_step, shape, self.param_dtype)
        change = self.param("step_change", linen.initializers.zeros, shape, self.param_dtype)
        is_training = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        y, initial_step = learned_quantize(
            x,
            initial.value,
            change,
            quant_min=self.quant_min,
            quant_max=self.quant_max,
            axis=self.axis,
            axis_name=self.axis_name,
            is_training=is_training,
            dtype=self.dtype,
            forward_mode=self.forward_mode,
        )
        if is_training:
            initial.value = initial_step
        return y


class UnitScaledLinear(linen.Module):
    """See `jaxgrad.nn.UnitScaledLinear`.

    Attributes:
        features: The number of output features.
        use_bias: Whether the layer has biases.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        param_dtype: The dtype of the parameters.
        dtype: The dtype of the computation. None follows the input and the parameters.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.
    """

    features: int
    use_bias: bool = False
    constraint: Constraint = "to_output_scale"
    param_dtype: DTypeLike = jnp.float32
    dtype: DTypeLike | None = None
    batch_size: int | None = None

    @linen.compact
    def __call__(self, x: Array, *, batch_size: int | None = None) -> Array:
        """Apply the layer to the last axis of `x`. `batch_size` replaces the layer's own.

        Returns:
            The scaled product, shaped like `x` with the output features last. The parameters' gradients are
                divided by the root of the number of rows.

        Raises:
            ValueError: When the parameters' gradient is summed over a `vmap` or `shard_map` without
                `batch_size`.
        """
        kernel = self.param("kernel", jax.random.normal, (x.shape[-1], self.features), self.param_dtype)
        zeros = linen.initializers.zeros
        bias = self.param("bias", zeros, (self.features,), self.param_dtype) if self.use_bias else None
        x, kernel, bias = F.cast(self.dtype, x, kernel, bias)
        rows = self.batch_size if batch_size is None else batch_size
        return unit_scaled.linear(x, kernel, bias, self.constraint, batch_size=rows)


class ConvTranspose(linen.Module):
    """See `jaxgrad.nn.ConvTranspose`.

    Variables do not say which layer they are from, so the kernel is called `flipped_kernel`. That tells
    `port.match` its layout even where it is square.

    Attributes:
        out_channels: The number of output channels.
        kernel_size: The window, with one number for each spatial axis.
        stride: How far apart the inputs land in the output.
        padding: How much is cut off both ends of the output.
        output_padding: How much is added back at the far end.
        groups: The number of groups of channels that are kept apart.
        bias: Whether the layer has a bias.
        dilation: The spacing within the window.
        kernel_init: In place of torch's default.
        bias_init: Likewise.
        dtype: The dtype of the computation. None follows the input and the parameters.
        param_dtype: The dtype of the parameters.
    """

    out_channels: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Sizes = 0
    output_padding: Sizes = 0
    groups: int = 1
    bias: bool = True
    dilation: Sizes = 1
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @linen.compact
    def __call__(self, x: Array, output_size: Sequence[int] | None = None) -> Array:
        """Apply the layer. `output_size` is the spatial shape to reach, in place of `output_padding`.

        Returns:
            An array of shape (batch, *spatial, out_channels), without the batch if `x` has none. Each spatial
                length is
                `(length - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.

        Raises:
            ValueError: If `x` does not have the layer's spatial axes and channels, or `output_size` is out of
                reach.
        """
        window = self.kernel_size, self.stride, self.padding, self.output_padding, self.dilation
        geometry = Geometry.of(x.shape[-1], self.out_channels, self.groups, *window)
        default = geometry.default_init()
        kernel = self.param(
            "flipped_kernel", self.kernel_init or default, geometry.kernel_shape, self.param_dtype
        )
        bias = None
        if self.bias:
            bias = self.param("bias", self.bias_init or default, (self.out_channels,), self.param_dtype)
        x, kernel, bias = F.cast(self.dtype, jnp.asarray(x), kernel, bias)
        return geometry.apply(x, kernel, bias, output_size)


class BatchNorm(linen.Module):
    """See `jaxgrad.nn.BatchNorm`. Give `use_running_average` either here or to the call.

    Attributes:
        use_running_average: Use the stored statistics, and leave them as they are.
        eps: Is added under the root.
        momentum: The weight of the new batch in the running statistics. None keeps a plain average.
        affine: Learn a scale and a bias.
        track_running_stats: Keep running statistics for evaluation.
        axis: The axis of the features.
        axis_name: A `vmap` or `shard_map` axis to pool the statistics over.
        param_dtype: The dtype of the parameters.
        dtype: The dtype of the result.
    """

    use_running_average: bool | None = None
    eps: float = 1e-5
    momentum: float | None = 0.1
    affine: bool = True
    track_running_stats: bool = True
    axis: int = -1
    axis_name: Any = None
    param_dtype: DTypeLike = jnp.float32
    dtype: DTypeLike | None = None

    @linen.compact
    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalize `x`. In training, this also updates the running statistics.

        Returns:
            The normalized values, shaped like `x`, in `dtype` or else the float dtype of `x`. The gradient
                flows through the batch's statistics, and not through the running ones.

        Raises:
            ValueError: If the batch's statistics are used and it has only one value for each feature.
        """
        running = linen.merge_param("use_running_average", self.use_running_average, use_running_average)
        features, dtype = x.shape[self.axis], self.param_dtype
        affine, variables = None, []
        if self.affine:
            scale = self.param("scale", linen.initializers.ones, (features,), dtype)
            affine = scale, self.param("bias", linen.initializers.zeros, (features,), dtype)
        if self.track_running_stats:
            initial = F.RunningStats.initial(features, dtype)._asdict()
            variables = [
                self.variable("batch_stats", name, jnp.asarray, value) for name, value in initial.items()
            ]
        stats = F.RunningStats(*(variable.value for variable in variables)) if variables else None
        if self.is_initializing():
            # Only the shape matters, and the example batch may be a single row.
            running, stats = True, F.RunningStats.initial(features, dtype)
        y, new = F.batch_norm(
            x,
            affine,
            stats,
            use_running_average=running,
            eps=self.eps,
            momentum=self.momentum,
            axis=self.axis,
            axis_name=self.axis_name,
            dtype=self.dtype,
        )
        for variable, value in zip(variables, new or (), strict=False):
            variable.value = value
        return y
