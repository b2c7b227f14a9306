"""torch's `interpolate`. `jax.image.resize` has other kernels, edges and pixel centres."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import FINITE, POSITIVE, check_choice
from jaxgrad._numerics import is_inexact, standard_promotion, widen
from jaxgrad.nn._pooling import adaptive_average
from jaxgrad.nn._sharding import keeping_shards, spec_without
from jaxgrad.nn._windows import (
    Sizes,
    check_floats,
    per_axis,
    spatial_axes,
    take,
    weighted_sum,
)

Mode = Literal["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"]
# The modes that interpolate, with the number of axes that each is for.
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


class _Axis(NamedTuple):
    """`step` is the distance between two outputs, in input pixels."""

    length: int
    outputs: int
    step: float


def _nearest(axis: _Axis, is_exact: bool) -> np.ndarray:
    """torch multiplies in float32, and its rounding decides at the edge between two pixels."""
    indices = np.arange(axis.outputs, dtype=np.float32)
    if is_exact:
        indices += 0.5
    step = np.float32(axis.step)
    return np.minimum(np.floor(indices * step), axis.length - 1).astype(np.int32)


def _triangle(distance: Array) -> Array:
    return jnp.maximum(1 - distance, 0)


def cubic(distance: Array, a: float) -> Array:
    """Keys' kernel, whose slope at 1 is `a`."""
    inner = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * a
    return jnp.where(distance <= 1, inner, jnp.where(distance < 2, outer, 0))


def _interpolated(x: Array, number: int, axis: _Axis, is_cubic: bool, align_corners: bool) -> Array:
    indices = jnp.arange(axis.outputs, dtype=x.dtype)
    centres = axis.step * indices if align_corners else axis.step * (indices + 0.5) - 0.5
    if not is_cubic:
        centres = jnp.maximum(centres, 0)
    left = jnp.minimum(jnp.floor(centres), axis.length - 1)
    fraction = jnp.minimum(centres - left, 1)
    offsets = np.arange(-1, 3) if is_cubic else np.arange(2)
    distances = jnp.abs(fraction[:, None] - offsets.astype(x.dtype))
    weights = cubic(distances, -0.75) if is_cubic else 1 - distances
    # Past the edge, the last pixel repeats.
    positions = jnp.clip(left.astype(jnp.int32)[:, None] + offsets.astype(np.int32), 0, axis.length - 1)
    return weighted_sum(x, number, *jax.lax.optimization_barrier((positions, weights)))


def _antialiased(x: Array, number: int, axis: _Axis, is_cubic: bool) -> Array:
    """As Pillow does it: the kernel widens with the step, and is cut off and normalised at the edges."""
    width = max(axis.step, 1.0)
    reach = width * (2 if is_cubic else 1)
    centres = axis.step * (jnp.arange(axis.outputs, dtype=x.dtype) + 0.5)
    starts = jnp.maximum(jnp.floor(centres - reach + 0.5), 0).astype(jnp.int32)
    stops = jnp.minimum(jnp.floor(centres + reach + 0.5), axis.length).astype(jnp.int32)
    positions = starts[:, None] + jnp.arange(min(math.ceil(2 * reach) + 1, axis.length), dtype=jnp.int32)
    distances = jnp.abs(positions.astype(x.dtype) - centres[:, None] + 0.5) / width
    weights = cubic(distances, -0.5) if is_cubic else _triangle(distances)
    weights = jnp.where(positions < stops[:, None], weights, 0)
    total = weights.sum(1, keepdims=True)
    weights /= jnp.where(total == 0, 1, total)
    tables = jnp.minimum(positions, axis.length - 1), weights, stops - starts
    return weighted_sum(x, number, *jax.lax.optimization_barrier(tables))


def _axes(
    lengths: Sequence[int],
    size: Sizes | None,
    scale_factor: float | Sequence[float] | None,
    align_corners: bool,
    recompute: bool,
) -> list[_Axis]:
    if (size is None) == (scale_factor is None):
        raise ValueError("give exactly one of size and scale_factor")
    name = "size" if scale_factor is None else "scale_factor"
    given = size if scale_factor is None else scale_factor
    if isinstance(given, Sequence) and len(given) != len(lengths):
        raise ValueError(
            f"{name} must have one number for each of the {len(lengths)} spatial axes of x, got {given!r}"
        )
    if size is not None:
        if recompute:
            raise ValueError("recompute_scale_factor needs scale_factor, and not size")
        outputs = list(per_axis("size", size, len(lengths)))
    else:
        factors = np.broadcast_to(np.asarray(scale_factor, float), len(lengths)).tolist()
        for interval in (POSITIVE, FINITE):
            interval.check("scale_factor", np.array(factors))
        outputs = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True)]
        if 0 in outputs:
            raise ValueError(
                f"scale_factor {scale_factor} leaves nothing of the spatial shape {tuple(lengths)}"
            )
    axes = []
    for i, (length, count) in enumerate(zip(lengths, outputs, strict=True)):
        if align_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0.0
        elif size is None and not recompute:
            step = 1 / factors[i]  # The rounded size is not quite this factor, and torch goes by the factor.
        else:
            step = length / count
        axes.append(_Axis(length, count, step))
    return axes


def _check_mode(x: Array, mode: Mode, align_corners: bool | None, antialias: bool) -> None:
    check_choice("mode", mode, get_args(Mode))
    if x.ndim not in (3, 4, 5):
        raise ValueError(
            f"x must have a batch axis, 1 to 3 spatial axes and the channels, got shape {x.shape}"
        )
    if align_corners is not None and mode not in _SMOOTH:
        raise ValueError(f"align_corners is only for the modes {', '.join(_SMOOTH)}, and not for {mode!r}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"antialias is only for the modes bilinear and bicubic, and not for {mode!r}")
    if _SMOOTH.get(mode, x.ndim - 2) != x.ndim - 2:
        raise ValueError(f"mode {mode!r} is for {_SMOOTH[mode]} spatial axes, but x has shape {x.shape}")
    if not mode.startswith("nearest"):
        check_floats("x", x)


@standard_promotion
def interpolate(
    x: Array,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """`torch.nn.functional.interpolate`, with the channels last.

    Args:
        x: Of shape (batch, *spatial, channels), with 1 to 3 spatial axes.
        size: The new spatial shape.
        scale_factor: In place of `size`, the factor on each spatial length. The product is rounded down.
        mode: "nearest", "nearest-exact" or "area" for any number of axes; else "linear", "bilinear",
            "bicubic" or "trilinear".
        align_corners: Line up the centres of the corner pixels, and not their outer edges.
        recompute_scale_factor: Place the pixels by the rounded size, and not by `scale_factor` itself.
        antialias: Widen the kernel when shrinking, as Pillow does.

    Returns:
        The resized array, of shape (batch, *new spatial shape, channels), in the dtype of `x`. It is linear
            in `x`, and has the true gradient.

    Raises:
        ValueError: Unless exactly one of `size` and `scale_factor` is given, or if `mode` does not go with
            the number of spatial axes, `align_corners` or `antialias`.

    Examples:
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
        >>> jaxgrad.nn.functional.interpolate(x, scale_factor=2, mode="linear").ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    x = jnp.asarray(x)
    _check_mode(x, mode, align_corners, antialias)
    numbers = spatial_axes(x, x.ndim - 2)
    axes = _axes(x.shape[1:-1], size, scale_factor, bool(align_corners), bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_average(x, [axis.outputs for axis in axes], len(axes))

    def order(numbered: tuple[int, _Axis]) -> tuple[float, int]:
        """What is in between stays small, and the larger of two steps reads whole rows."""
        number, axis = numbered
        growth = axis.outputs / axis.length
        return growth, number if growth < 1 else -number

    def resized(y: Array) -> Array:
        if is_inexact(y):  # Copying needs no precision, but its gradient is a sum.
            y = widen(y)
        for number, axis in sorted(zip(numbers, axes, strict=True), key=order):
            if mode not in _SMOOTH:
                y = take(y, _nearest(axis, mode == "nearest-exact"), number)
            elif axis.outputs == axis.length and (antialias or mode != "bicubic"):
                continue  # torch copies, whatever the factor was.
            elif antialias:
                y = _antialiased(y, number, axis, mode == "bicubic")
            else:
                y = _interpolated(y, number, axis, mode == "bicubic", bool(align_corners))
        return y.astype(x.dtype)

    return keeping_shards(resized, spec_without(x, numbers), x)
