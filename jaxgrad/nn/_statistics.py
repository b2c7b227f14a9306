"""Layers that keep statistics of their input, and so follow `model.train()` and `model.eval()`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FRACTION, check_count
from jaxgrad.nn import _layer_math as F
from jaxgrad.nn._learned_step import learned_quantize, step_size, unset_step


class _WithStatistics(nnx.Module):
    use_running_average: bool

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: Use the stored statistics, and leave them as they are.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class BatchNorm(_WithStatistics):
    """`torch.nn.BatchNorm1d`, `2d` and `3d`, with the features on `axis`.

    Unlike Flax's, `momentum` is the weight of the new batch (None for a plain average), and the running
    variance is unbiased. `axis_name` pools the statistics over a `vmap` or `shard_map` axis, as
    `SyncBatchNorm` does. `dtype` is that of the result; the statistics are float32 or wider. `rngs` is not
    needed.

    Args:
        num_features: The number of features.
        eps: Is added under the root.
        momentum: The weight of the new batch in the running statistics. None keeps a plain average.
        affine: Learn a scale and a bias.
        track_running_stats: Keep running statistics for evaluation.
        axis: The axis of the features.
        axis_name: A `vmap` or `shard_map` axis to pool the statistics over.
        use_running_average: Use the stored statistics, and leave them as they are.
        dtype: The dtype of the result.
        param_dtype: The dtype of the parameters.
        rngs: Not needed. It is taken so that the layer is built as Flax's are.

    Examples:
        >>> layer = jaxgrad.nn.BatchNorm(1)
        >>> _ = layer(jnp.array([[0.0], [2.0]]))
        >>> round(float(layer.mean[0]), 6), round(float(layer.var[0]), 6)
        (0.1, 1.1)
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        axis: int = -1,
        axis_name: Any = None,
        use_running_average: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_count("num_features", num_features)
        if momentum is not None:
            FRACTION.check("momentum", momentum)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.axis, self.axis_name, self.use_running_average = axis, axis_name, use_running_average
        self.dtype = dtype
        if affine:
            self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
            self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))
        if track_running_stats:
            initial = F.RunningStats.initial(num_features, param_dtype)
            self.mean, self.var, self.num_batches_tracked = map(nnx.BatchStat, initial)

    def __call__(self, x: Array, use_running_average: bool | None = None) -> Array:
        """Normalize `x`. In training, this also updates the running statistics.

        Returns:
            The normalized values, shaped like `x`, in `dtype` or else the float dtype of `x`. The gradient
                flows through the batch's statistics, and not through the running ones.

        Raises:
            ValueError: If the batch's statistics are used and it has only one value for each feature.
        """
        F.check_features(x, self.axis, self.num_features)
        variables = [self.mean, self.var, self.num_batches_tracked] if self.track_running_stats else []
        y, new = F.batch_norm(
            x,
            (self.scale[...], self.bias[...]) if self.affine else None,
            F.RunningStats(*(variable[...] for variable in variables)) if variables else None,
            use_running_average=self.use_running_average
            if use_running_average is None
            else use_running_average,
            eps=self.eps,
            momentum=self.momentum,
            axis=self.axis,
            axis_name=self.axis_name,
            dtype=self.dtype,
        )
        for variable, value in zip(variables, new or (), strict=False):
            variable.set_value(value)  # A restored variable may hold a read-only NumPy array.
        return y


class FakeQuantize(_WithStatistics):
    """Learned step size quantization (Esser et al. 2020) to the levels `quant_min..quant_max`.

    The first training batch that is not all zero sets the step size to `2 * mean(abs(x)) / sqrt(quant_max)`,
    which the batch statistic `initial_step` keeps. From then on it is learned through the parameter
    `step_change`, which multiplies it, so that no optimizer can take it to zero. Read it as `layer.step`.

    Args:
        quant_min: The lowest level.
        quant_max: The highest level.
        num_channels: The number of channels, each with a step of its own. None is one step for all.
        axis: The axis of the channels.
        axis_name: The axis of a `vmap`, `pmap` or `shard_map` that the input's batch is split over. The step
            size and its gradient are then those of the whole batch. Leave it out for a layer that quantizes
            weights, which are not split.
        use_running_average: Use the stored statistics, and leave them as they are.
        forward_mode: Allow `jax.jvp` with respect to the step size, and not only to the input.
        dtype: The dtype of the result.
        param_dtype: The dtype of the parameters.
        rngs: Not needed. It is taken so that the layer is built as Flax's are.
    """

    # A pickled layer may be from before these options.
    axis_name: Any = None
    forward_mode: bool = False
    dtype: DTypeLike | None = None

    def __init__(
        self,
        quant_min: int = -128,
        quant_max: int = 127,
        *,
        num_channels: int | None = None,
        axis: int = -1,
        axis_name: Any = None,
        use_running_average: bool = False,
        forward_mode: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.quant_min, self.quant_max, self.use_running_average = quant_min, quant_max, use_running_average
        self.dtype, self.forward_mode = dtype, forward_mode
        self.axis = None if num_channels is None else axis
        self.axis_name = axis_name
        shape = () if num_channels is None else (num_channels,)
        self.initial_step = nnx.BatchStat(unset_step(shape, param_dtype))
        self.step_change = nnx.Param(jnp.zeros(shape, param_dtype))

    @property
    def step(self) -> Array:
        """The step size.

        Returns:
            A scalar, or one number for each channel, in float32 or wider. It is 0 until a batch has set it.
        """
        return step_size(self.initial_step[...], self.step_change[...])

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
        y, initial_step = learned_quantize(
            x,
            self.initial_step[...],
            self.step_change[...],
            quant_min=self.quant_min,
            quant_max=self.quant_max,
            axis=self.axis,
            axis_name=self.axis_name,
            is_training=not self.use_running_average,
            dtype=self.dtype,
            forward_mode=self.forward_mode,
        )
        if not self.use_running_average:
            self.initial_step.set_value(initial_step)
        return y
