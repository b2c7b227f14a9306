"""torch's resizing, sampling, pooling, losses and embedding, where JAX has no equal.

The names, arguments and defaults are those of `torch.nn.functional`. The channels, or the classes, are on the
last axis. Gradients are torch's, at ties too. Half precision is computed in float32 and rounded once.
Where torch has an argument that is not here, those after it are keyword-only.
"""

from __future__ import annotations

from jax import Array

from jaxgrad.nn import _pooling
from jaxgrad.nn._losses import cross_entropy, embedding, nll_loss
from jaxgrad.nn._pooling import OutputSize, Pooled
from jaxgrad.nn._resizing import interpolate
from jaxgrad.nn._sampling import affine_grid, grid_sample
from jaxgrad.nn._windows import Sizes

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "cross_entropy",
    "embedding",
    "grid_sample",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "nll_loss",
]


def avg_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, as `torch.nn.functional.avg_pool1d` gives it.

    Args:
        x: Of shape (batch, length, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        ceil_mode: Keep a last window that hangs over the end.
        count_include_pad: Count the zeros of the padding in the mean.
        divisor_override: Divide each sum by this, in place of the count.

    Returns:
        The means, with the dtype, batch and channels of `x`. Each spatial length is
            `(length + 2 * padding - kernel_size) / stride + 1`, rounded down unless `ceil_mode` is set. A
            window's gradient is spread evenly over its elements.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.
    """
    return _pooling.average(
        x, 1, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def max_pool1d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    """The maximum of each window, as `torch.nn.functional.max_pool1d` gives it.

    Args:
        x: Of shape (batch, length, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        dilation: The spacing within the window.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and one position for each window. The first of
            equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.
    """
    return _pooling.maximum(x, 1, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def adaptive_avg_pool1d(x: Array, output_size: OutputSize) -> Array:
    """The means of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, length, channels), or the same without the batch.
        output_size: The new length.

    Returns:
        The means, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. A window's
            gradient is spread evenly over its elements.
    """
    return _pooling.adaptive_average(x, output_size, 1)


def adaptive_max_pool1d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Pooled:
    """The maxima of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, length, channels), or the same without the batch.
        output_size: The new length.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. The first
            of equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.
    """
    return _pooling.adaptive_maximum(x, output_size, 1, return_indices)


def avg_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, as `torch.nn.functional.avg_pool2d` gives it.

    Args:
        x: Of shape (batch, height, width, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        ceil_mode: Keep a last window that hangs over the end.
        count_include_pad: Count the zeros of the padding in the mean.
        divisor_override: Divide each sum by this, in place of the count.

    Returns:
        The means, with the dtype, batch and channels of `x`. Each spatial length is
            `(length + 2 * padding - kernel_size) / stride + 1`, rounded down unless `ceil_mode` is set. A
            window's gradient is spread evenly over its elements.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.
    """
    return _pooling.average(
        x, 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def max_pool2d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    """The maximum of each window, as `torch.nn.functional.max_pool2d` gives it.

    Args:
        x: Of shape (batch, height, width, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        dilation: The spacing within the window.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and one position for each window. The first of
            equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.

    Examples:
        >>> jaxgrad.nn.functional.max_pool2d(jnp.ones((1, 5, 5, 3)), 2, ceil_mode=True).shape
        (1, 3, 3, 3)
    """
    return _pooling.maximum(x, 2, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def adaptive_avg_pool2d(x: Array, output_size: OutputSize) -> Array:
    """The means of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, height, width, channels), or the same without the batch.
        output_size: The new spatial shape. None keeps an axis as it is.

    Returns:
        The means, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. A window's
            gradient is spread evenly over its elements.
    """
    return _pooling.adaptive_average(x, output_size, 2)


def adaptive_max_pool2d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Pooled:
    """The maxima of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, height, width, channels), or the same without the batch.
        output_size: The new spatial shape. None keeps an axis as it is.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. The first
            of equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.
    """
    return _pooling.adaptive_maximum(x, output_size, 2, return_indices)


def avg_pool3d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, as `torch.nn.functional.avg_pool3d` gives it.

    Args:
        x: Of shape (batch, depth, height, width, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        ceil_mode: Keep a last window that hangs over the end.
        count_include_pad: Count the zeros of the padding in the mean.
        divisor_override: Divide each sum by this, in place of the count.

    Returns:
        The means, with the dtype, batch and channels of `x`. Each spatial length is
            `(length + 2 * padding - kernel_size) / stride + 1`, rounded down unless `ceil_mode` is set. A
            window's gradient is spread evenly over its elements.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.
    """
    return _pooling.average(
        x, 3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def max_pool3d(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    """The maximum of each window, as `torch.nn.functional.max_pool3d` gives it.

    Args:
        x: Of shape (batch, depth, height, width, channels), or the same without the batch.
        kernel_size: The size of the window.
        stride: How far it moves. The default is its size.
        padding: How far it may reach past both ends.
        dilation: The spacing within the window.
        ceil_mode: Keep a last window that hangs over the end.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and one position for each window. The first of
            equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.

    Raises:
        ValueError: If the window does not fit into `x`, or `padding` is more than half of `kernel_size`.
    """
    return _pooling.maximum(x, 3, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def adaptive_avg_pool3d(x: Array, output_size: OutputSize) -> Array:
    """The means of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, depth, height, width, channels), or the same without the batch.
        output_size: The new spatial shape. None keeps an axis as it is.

    Returns:
        The means, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. A window's
            gradient is spread evenly over its elements.
    """
    return _pooling.adaptive_average(x, output_size, 3)


def adaptive_max_pool3d(x: Array, output_size: OutputSize, return_indices: bool = False) -> Pooled:
    """The maxima of windows that are placed to give any size, as in torch. They may overlap.

    Args:
        x: Of shape (batch, depth, height, width, channels), or the same without the batch.
        output_size: The new spatial shape. None keeps an axis as it is.
        return_indices: Also return where each maximum is, as a flat index into the spatial axes.

    Returns:
        The maxima, with the dtype, batch and channels of `x`, and the spatial shape `output_size`. The first
            of equal maxima gets the window's whole gradient. With `return_indices` the result is
            `(maxima, indices)`, whose integer indices have the same shape.
    """
    return _pooling.adaptive_maximum(x, output_size, 3, return_indices)
