"""torch's `grid_sample` and `affine_grid`, which make a spatial transformer (Jaderberg et al. 2015)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import check_choice, check_count
from jaxgrad._numerics import standard_promotion, widen
from jaxgrad.nn._resizing import cubic
from jaxgrad.nn._sharding import keeping_shards, spec_without
from jaxgrad.nn._windows import check_floats

SamplingMode = Literal["bilinear", "nearest", "bicubic"]
PaddingMode = Literal["zeros", "border", "reflection"]
Taps = list[tuple[Array, Array]]
"""For one axis, the pixels that each sample reads, each with its weight."""


def _in_pixels(coordinate: Array, length: int, align_corners: bool) -> Array:
    if align_corners:
        return (coordinate + 1) / 2 * (length - 1)
    return ((coordinate + 1) * length - 1) / 2


def _reflected(position: Array, low: float, span: float) -> Array:
    """Fold a position into the interval of this start and length, by mirroring it at the ends."""
    if not span:
        return jnp.zeros_like(position)
    distance = jnp.where(position < low, low - position, position - low)
    rest = jnp.fmod(distance, span)
    is_mirrored = jnp.floor(distance / span) % 2 == 1
    return low + jnp.where(is_mirrored, span - rest, rest)


def _padded(position: Array, length: int, padding_mode: PaddingMode, align_corners: bool) -> Array:
    """Return the position that is read for this one. With "zeros" it may lie outside."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        position = (
            _reflected(position, 0, length - 1) if align_corners else _reflected(position, -0.5, length)
        )
    # torch's slope is 0 on the border itself, where that of `jnp.clip` is a half.
    return jnp.where(position <= 0, 0, jnp.where(position >= length - 1, length - 1, position))


def _taps(
    coordinate: Array, length: int, mode: SamplingMode, padding_mode: PaddingMode, align_corners: bool
) -> Taps:
    position = _in_pixels(coordinate, length, align_corners)
    if mode == "bicubic":  # It pads each of its taps, and the other modes pad the position.
        left = jnp.floor(position)
        fraction = position - left
        distances = fraction + 1, fraction, 1 - fraction, 2 - fraction
        pixels = [_padded(left + offset, length, padding_mode, align_corners) for offset in range(-1, 3)]
        return [(pixel, cubic(distance, -0.75)) for pixel, distance in zip(pixels, distances, strict=True)]
    position = _padded(position, length, padding_mode, align_corners)
    if mode == "nearest":
        return [(jnp.round(position), jnp.ones_like(position))]
    left = jnp.floor(position)
    return [(left, left + 1 - position), (left + 1, position - left)]


def _sampled(image: Array, taps_by_axis: list[Taps]) -> Array:
    """Sample one image. All its corners are read in one gather, so that its gradient is one scatter."""
    corners = list(itertools.product(*taps_by_axis))
    weights = jnp.stack([math.prod(weight for _, weight in corner) for corner in corners])
    is_inside: Array | bool = True
    indices = []
    for axis, length in enumerate(image.shape[:-1]):
        pixels = jnp.stack([corner[axis][0] for corner in corners])
        fits = (pixels >= 0) & (pixels < length)
        indices.append(jnp.where(fits, pixels, 0).astype(jnp.int32))
        is_inside &= fits
    values = image.at[tuple(indices)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # A weight of 0 would not keep an infinite pixel out.
    return jnp.sum(jnp.where(jnp.expand_dims(is_inside, -1), values, 0) * weights[..., None], 0)


@standard_promotion
def grid_sample(
    x: Array,
    grid: Array,
    mode: SamplingMode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """`torch.nn.functional.grid_sample`, with the channels last.

    Args:
        x: Of shape (batch, height, width, channels), or with a depth before the height.
        grid: Where to read, of shape (batch, *new spatial shape, 2 or 3). As in torch, its last axis has the
            coordinate along the width first, and -1 and 1 are the edges of `x`.
        mode: "bilinear", "nearest", or for two spatial axes "bicubic".
        padding_mode: What lies beyond the edges: "zeros", the "border" pixel, or a "reflection".
        align_corners: Take -1 and 1 for the centres of the corner pixels, and not for their outer edges. None
            is False.

    Returns:
        The samples, of shape (batch, *new spatial shape, channels), in the dtype of `x`. Both `x` and `grid`
            get torch's gradients. That of `grid` is 0 in the mode "nearest".

    Raises:
        ValueError: If the shapes of `x` and `grid` do not fit each other or `mode`.

    Examples:
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 1, 2, 1)
        >>> jaxgrad.nn.functional.grid_sample(x, jnp.array([[[[0.25, 0.0]]]])).item()
        3.0
    """
    x, grid = jnp.asarray(x), jnp.asarray(grid)
    check_floats("x", x)
    check_floats("grid", grid)
    check_choice("mode", mode, get_args(SamplingMode))
    check_choice("padding_mode", padding_mode, get_args(PaddingMode))
    count = x.ndim - 2
    if count not in (2, 3) or 0 in x.shape[1:-1]:
        raise ValueError(
            f"x must have a batch axis, 2 or 3 spatial axes and the channels, got shape {x.shape}"
        )
    if grid.ndim != x.ndim or grid.shape[0] != x.shape[0] or grid.shape[-1] != count:
        raise ValueError(
            f"grid must have x's batch, {count} spatial axes and {count} coordinates, since x has shape "
            f"{x.shape}, but it has shape {grid.shape}"
        )
    if mode == "bicubic" and count != 2:
        raise ValueError(f"mode 'bicubic' is for 2 spatial axes, but x has shape {x.shape}")

    def one_image(image: Array, points: Array) -> Array:
        taps = []
        for axis, length in enumerate(image.shape[:-1]):
            taps.append(_taps(points[..., count - 1 - axis], length, mode, padding_mode, bool(align_corners)))
        return _sampled(image, taps)

    def all_images(x: Array, grid: Array) -> Array:
        return jax.vmap(one_image)(widen(x), widen(grid)).astype(x.dtype)

    return keeping_shards(all_images, spec_without(x, range(1, count + 1)), x, grid)


def _centres(length: int, align_corners: bool) -> np.ndarray:
    if length == 1:
        return np.zeros(1)
    return np.linspace(-1, 1, length) * (1 if align_corners else (length - 1) / length)


@standard_promotion
def affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = None) -> Array:
    """`torch.nn.functional.affine_grid`: the grid with which `grid_sample` applies affine maps.

    Args:
        theta: The maps from output to input coordinates, of shape (batch, 2, 3) or (batch, 3, 4).
        size: The shape of the output image, with the channels last: (batch, height, width, channels), or the
            same with a depth before the height.
        align_corners: As in `grid_sample`, which has to get the same. None is False.

    Returns:
        The coordinates, of shape (batch, *spatial shape, 2 or 3), with the one along the width first. They
            have the dtype of `theta`, and are differentiable with respect to it.

    Raises:
        ValueError: If the shape of `theta` does not fit `size`.

    Examples:
        >>> jaxgrad.nn.functional.affine_grid(jnp.eye(2, 3)[None], (1, 1, 2, 3)).tolist()
        [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    theta = jnp.asarray(theta)
    check_floats("theta", theta)
    if len(size) not in (4, 5):
        raise ValueError(f"size must be a batch, 2 or 3 spatial lengths and the channels, got {size}")
    for length in size[1:]:
        check_count("size", length)
    count = len(size) - 2
    if theta.shape != (size[0], count, count + 1):
        raise ValueError(
            f"theta must have shape {(size[0], count, count + 1)} for size {size}, got {theta.shape}"
        )
    maps = jnp.expand_dims(widen(theta), range(1, count + 1))
    grid = maps[..., count]
    # A sum of products, since a matrix product on a GPU or a TPU would round the coordinates.
    for axis, length in enumerate(size[1:-1]):
        centres = jnp.asarray(_centres(length, bool(align_corners)), maps.dtype)
        grid = grid + maps[..., count - 1 - axis] * centres.reshape(-1, *[1] * (count - axis))
    return grid.astype(theta.dtype)
