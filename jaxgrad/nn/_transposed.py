"""torch's transposed convolution. Flax's has other padding, no `output_padding` and no groups."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxgrad._checks import check_count
from jaxgrad._numerics import sharded_like, standard_promotion
from jaxgrad.nn import init
from jaxgrad.nn._layer_math import cast, check_features
from jaxgrad.nn._sharding import keeping_shards, spec_without
from jaxgrad.nn._windows import Sizes, per_axis, spatial_axes


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The arguments that NNX and Linen share, with one number for each spatial axis."""

    in_channels: int
    out_channels: int
    groups: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(
        cls,
        in_channels: int,
        out_channels: int,
        groups: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        output_padding: Sizes,
        dilation: Sizes,
    ) -> Geometry:
        check_count("groups", groups)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            check_count(name, channels)
            if channels % groups:
                raise ValueError(f"{name} must be a multiple of groups={groups}, got {channels}")
        count = len(kernel_size) if isinstance(kernel_size, Sequence) else 1
        if count not in (1, 2, 3):
            raise ValueError(f"kernel_size must have a number for each of 1 to 3 axes, got {kernel_size!r}")
        found = cls(
            in_channels,
            out_channels,
            groups,
            per_axis("kernel_size", kernel_size, count),
            per_axis("stride", stride, count),
            per_axis("padding", padding, count, least=0),
            per_axis("output_padding", output_padding, count, least=0),
            per_axis("dilation", dilation, count),
        )
        if any(
            extra >= max(pair)
            for extra, *pair in zip(found.output_padding, found.stride, found.dilation, strict=True)
        ):
            raise ValueError(f"output_padding must be below stride or dilation, got {output_padding}")
        return found

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """That of the plain convolution, over a dilated input, that this one is."""
        return *self.kernel_size, self.in_channels // self.groups, self.out_channels

    def default_init(self) -> Initializer:
        """For both tensors. torch takes the fan from its weight's second axis, which has the outputs here."""
        return init.default_bias(self.out_channels // self.groups * math.prod(self.kernel_size))

    def _extras(self, least: list[int], output_size: Sequence[int] | None) -> Sequence[int]:
        if output_size is None:
            return self.output_padding
        most = [size + stride - 1 for size, stride in zip(least, self.stride, strict=True)]
        is_reachable = len(output_size) == len(least) and all(
            a <= size <= b for a, size, b in zip(least, output_size, most, strict=True)
        )
        if not is_reachable:
            raise ValueError(
                f"output_size must be the spatial shape, from {least} to {most}, got {output_size}"
            )
        return [size - low for size, low in zip(output_size, least, strict=True)]

    @standard_promotion
    def apply(self, x: Array, kernel: Array, bias: Array | None, output_size: Sequence[int] | None) -> Array:
        count = len(self.kernel_size)
        if x.ndim > count + 2:
            raise ValueError(
                f"x has shape {x.shape}, but kernel_size is for {count} spatial axes: give it one "
                "number for each"
            )
        axes = spatial_axes(x, count)
        check_features(x, -1, self.in_channels)
        reaches = [
            spacing * (size - 1) for size, spacing in zip(self.kernel_size, self.dilation, strict=True)
        ]
        least = []
        for axis, stride, pad, reach in zip(axes, self.stride, self.padding, reaches, strict=True):
            least.append((x.shape[axis] - 1) * stride + reach + 1 - 2 * pad)
        extras = self._extras(least, output_size)
        if any(size + extra < 1 for size, extra in zip(least, extras, strict=True)):
            raise ValueError(f"padding {self.padding} leaves nothing of x of shape {x.shape}")
        ends = [
            (reach - pad, reach - pad + extra)
            for reach, pad, extra in zip(reaches, self.padding, extras, strict=True)
        ]
        spatial = "DHW"[:count]
        dtype = jnp.result_type(x, kernel)

        def convolved(x: Array, kernel: Array) -> Array:
            y = jax.lax.conv_general_dilated(
                x.reshape(math.prod(x.shape[: axes[0]]), *x.shape[axes[0] :]).astype(dtype),
                kernel.astype(dtype),
                window_strides=(1,) * count,
                padding=ends,
                lhs_dilation=self.stride,
                rhs_dilation=self.dilation,
                dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
                feature_group_count=self.groups,
            )
            return y.reshape(*x.shape[: axes[0]], *y.shape[1:])

        y = keeping_shards(convolved, spec_without(x, [*axes, x.ndim - 1]), x, kernel)
        return y if bias is None else y + sharded_like(bias, y)


class ConvTranspose(nnx.Module):
    """`torch.nn.ConvTranspose1d`, `2d` and `3d`, with the channels last, and with torch's first weights.

    `kernel` is (*window, in_channels / groups, out_channels), with the window reversed against torch's.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window, with one number for each spatial axis. As in Flax, a single number is for one
            axis.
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
        rngs: The random streams for the first weights.

    Examples:
        >>> layer = jaxgrad.nn.ConvTranspose(4, 2, (3, 3), 2, padding=1, output_padding=1, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 5, 5, 4))).shape
        (1, 10, 10, 2)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        geometry = Geometry.of(
            in_channels, out_channels, groups, kernel_size, stride, padding, output_padding, dilation
        )
        self.geometry = geometry
        self.dtype = dtype
        kernel_init = kernel_init or geometry.default_init()
        bias_init = bias_init or geometry.default_init()
        self.kernel = nnx.Param(kernel_init(rngs.params(), geometry.kernel_shape, param_dtype))
        self.bias = nnx.Param(bias_init(rngs.params(), (out_channels,), param_dtype)) if bias else None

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
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = cast(self.dtype, jnp.asarray(x), self.kernel[...], bias)
        return self.geometry.apply(x, kernel, bias, output_size)
