"""The rearrangements between a torch weight and its Flax counterpart. They work on NumPy and JAX arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgrad._checks import check_count

Array = Any
"""A NumPy or a JAX array. A function that takes one returns the same kind."""


class Layout(NamedTuple):
    """A rearrangement of a tensor's elements, and its inverse."""

    name: str
    to_flax: Callable[[Array], Array]
    to_torch: Callable[[Array], Array]
    arguments: tuple[Any, ...] = ()
    """What `rebuilt` needs beside the name."""


SAME = Layout("same", lambda x: x, lambda x: x)
TRANSPOSE = Layout("transpose", lambda x: x.T, lambda x: x.T)
# (out, in, *window) and (*window, in, out). Also a transposed convolution's with transpose_kernel=True.
CONV = Layout(
    "conv",
    lambda x: x.transpose(*range(2, x.ndim), 1, 0),
    lambda x: x.transpose(x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)),
)


def flipped_conv(groups: int, then: Layout = CONV) -> Layout:
    """A transposed convolution, (in, out / groups, *window), as a plain one over a dilated input."""

    def swap(x: Array) -> Array:
        grouped = x.reshape(groups, -1, *x.shape[1:]).swapaxes(1, 2)
        swapped = grouped.reshape(-1, *grouped.shape[2:])
        reversed_window = (slice(None, None, -1),) * (x.ndim - 2)
        return swapped[:, :, *reversed_window]

    return Layout(
        "flipped_conv", lambda x: then.to_flax(swap(x)), lambda x: swap(then.to_torch(x)), (groups, then.name)
    )


NAMED = {layout.name: layout for layout in (SAME, TRANSPOSE, CONV, flipped_conv(1))}


def reshaped(in_torch: tuple[int, ...], in_jax: tuple[int, ...]) -> Layout:
    """For tensors that differ only in axes of length 1."""
    return Layout("reshape", lambda x: x.reshape(in_jax), lambda x: x.reshape(in_torch), (in_torch, in_jax))


def shape_in(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape that a torch tensor gets in this layout, or None if it cannot be put into it."""
    try:
        return layout.to_flax(np.empty(shape, "V0")).shape  # Elements of no bytes take no memory.
    except (ValueError, IndexError):
        return None


def order_along(layout: Layout, shape: tuple[int, ...], vector: tuple[int, ...]) -> np.ndarray:
    """Return the order in which a vector's elements come, once the tensor beside it is in this layout.

    The tensor has `shape` in torch, and the vector broadcasts against it in the shape `vector`. For example,
    a vector along a window that the layout reverses is reversed too.
    """
    size = math.prod(vector)
    indices = np.arange(size, dtype=np.min_scalar_type(size)).reshape(vector)
    rearranged = layout.to_flax(np.broadcast_to(indices, shape)).ravel()
    _, first_places = np.unique(rearranged, return_index=True)
    return np.argsort(first_places)


def given(layout: str | Callable[[Array], Array], shape: tuple[int, ...]) -> Layout:
    """What a user passed for a tensor of this shape."""
    if callable(layout):
        return from_function(layout, shape)
    if layout not in NAMED:
        raise ValueError(f"it must be a function or one of {', '.join(map(repr, NAMED))}")
    return NAMED[layout]


def heads(count: int, output: bool = False) -> Layout:
    """An attention projection or its bias, with the heads on an axis of their own."""
    if output:
        return Layout(
            "heads",
            lambda x: x.T.reshape(count, -1, len(x)),
            lambda x: x.reshape(-1, x.shape[-1]).T,
            (count, True),
        )
    return Layout(
        "heads",
        lambda x: x.T.reshape(*x.shape[1:], count, -1),
        lambda x: x.reshape(*x.shape[:-2], -1).T,
        (count, False),
    )


def split_axes(in_torch: tuple[int, ...], split: tuple[int, ...], order: tuple[int, ...]) -> Layout:
    """A linear layer's weight or bias, with its inputs and outputs `split` into axes, in some `order`."""
    back = tuple(np.argsort(order).tolist())
    return Layout(
        "split",
        lambda x: x.T.reshape(split).transpose(order),
        lambda x: x.transpose(back).reshape(in_torch[::-1]).T,
        (in_torch, split, order),
    )


def from_function(fn: Callable[[Array], Array], shape: tuple[int, ...]) -> Layout:
    """The layout that `fn` produces. Applying it to the elements' indices checks it and gives its inverse."""
    size = math.prod(shape)
    # The smallest signed dtype that holds the indices, since the weight may be large.
    indices = np.arange(size, dtype=np.min_scalar_type(-size - 1))
    try:
        order = np.asarray(fn(indices.reshape(shape)))
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError("it must take a NumPy array of that shape, and it fails on one") from error
    inverse = np.argsort(order, axis=None).astype(np.min_scalar_type(size))
    if order.dtype.kind != "i" or not np.array_equal(order.ravel()[inverse], np.arange(size)):
        raise ValueError("it must only rearrange the elements")
    return Layout(
        "custom",
        lambda x: x.reshape(-1)[order],
        lambda x: x.reshape(-1)[inverse].reshape(shape),
        (order, shape),
    )


def rebuilt(name: str, arguments: tuple[Any, ...]) -> Layout:
    """A layout that was stored as its name and arguments."""
    if name == "flipped_conv":
        groups, then = arguments
        return flipped_conv(groups, NAMED[then])
    if name == "custom":
        order, shape = arguments
        return from_function(lambda _: order, shape)
    if name == "heads":
        return heads(*arguments)
    if name == "split":
        return split_axes(*arguments)
    if name == "reshape":
        return reshaped(*arguments)
    return NAMED[name]


def after_flatten(channels: int) -> Callable[[Array], Array]:
    """For `layouts=`: the weight of a `Linear` that reads a flattened feature map with so many channels.

    torch flattens channel by channel (NCHW) and Flax pixel by pixel (NHWC), so the inputs change order.

    Args:
        channels: The number of channels of the feature map.

    Returns:
        A function from torch's weight, of shape (outputs, channels * pixels), to Flax's kernel, of shape
            (pixels * channels, outputs).

    Raises:
        ValueError: If `channels` is not positive.
        TypeError: If it is not an integer.
    """
    check_count("channels", channels)
    return lambda weight: (
        weight.reshape(len(weight), channels, -1).transpose(2, 1, 0).reshape(-1, len(weight))
    )
