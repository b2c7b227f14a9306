"""torch's pooling, in any number of dimensions. `functional` has the named forms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._numerics import is_inexact, standard_promotion, widen
from jaxgrad.nn._sharding import keeping_shards, spec_without
from jaxgrad.nn._windows import (
    Sizes,
    Windows,
    adaptive_windows,
    along,
    check_floats,
    first_largest,
    per_axis,
    spatial_axes,
    weighted_sum,
)

OutputSize = int | Sequence[int | None] | None
Pooled = Array | tuple[Array, Array]
"""With `return_indices`, the values and their indices."""


class _Sliding(NamedTuple):
    """A window that slides along one axis."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    outputs: int

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.outputs) * self.stride - self.padding

    @property
    def ends(self) -> tuple[int, int]:
        """The padding at both ends that gives this many outputs."""
        reach = int(self.starts[-1]) + self.dilation * (self.kernel - 1) + 1
        return self.padding, max(reach - self.length, 0)

    def windows(self) -> Windows:
        """Without the positions in the padding."""
        skipped = np.maximum(-(self.starts // self.dilation), 0)
        reached = np.minimum(-((self.starts - self.length) // self.dilation), self.kernel)
        first = np.minimum(self.starts + skipped * self.dilation, self.length - 1)
        return Windows(first, np.maximum(reached - skipped, 0), self.dilation)


def _slidings(
    x: Array,
    count: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Sliding]:
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = kernel_size
    found = []
    for axis, kernel, step, pad, spacing in zip(
        spatial_axes(x, count),
        per_axis("kernel_size", kernel_size, count),
        per_axis("stride", stride, count),
        per_axis("padding", padding, count, least=0),
        per_axis("dilation", dilation, count),
        strict=True,
    ):
        if pad > kernel // 2:
            raise ValueError(f"padding must be at most half of kernel_size {kernel_size}, got {padding}")
        length = x.shape[axis]
        room = length + 2 * pad - spacing * (kernel - 1) - 1
        outputs = room // step + 1
        # With `ceil_mode` a last window may hang over the end, unless it would start in the padding.
        if ceil_mode and room % step and outputs * step < length + pad:
            outputs += 1
        if outputs < 1:
            raise ValueError(f"kernel_size {kernel_size} does not fit into x of shape {x.shape}")
        found.append(_Sliding(length, kernel, step, pad, spacing, outputs))
    return found


def _reduce_windows(x: Array, start: float, join: Callable[..., Array], slidings: list[_Sliding]) -> Array:
    def for_all_axes(field: str, neutral: Any) -> list[Any]:
        return [
            *[neutral] * (x.ndim - len(slidings) - 1),
            *(getattr(one, field) for one in slidings),
            neutral,
        ]

    window = for_all_axes("kernel", 1), for_all_axes("stride", 1), for_all_axes("ends", (0, 0))
    dilation = for_all_axes("dilation", 1)
    return jax.lax.reduce_window(x, np.array(start, x.dtype), join, *window, window_dilation=dilation)


@standard_promotion
def average(
    x: Array,
    count: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    x = jnp.asarray(x)
    check_floats("x", x)
    slidings = _slidings(x, count, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is not None and (
        not isinstance(divisor_override, int | np.integer) or not divisor_override
    ):
        raise ValueError(f"divisor_override must be an integer other than 0, got {divisor_override!r}")
    axes = spatial_axes(x, count)

    def pooled(x: Array) -> Array:
        y = _reduce_windows(widen(x), 0, jax.lax.add, slidings)
        if divisor_override is not None:
            return (y / divisor_override).astype(x.dtype)
        divisor = jnp.ones((), y.dtype)
        for axis, one in zip(axes, slidings, strict=True):
            counts = one.windows().counts
            if count_include_pad:  # What hangs over the padding never counts.
                counts = np.minimum(one.length + one.padding - one.starts, one.kernel)
            divisor *= along(jnp.asarray(counts).astype(y.dtype), axis, y)
        return (y / divisor).astype(x.dtype)

    return keeping_shards(pooled, spec_without(x, axes), x)


def _largest(x: Array, all_windows: list[Windows], return_indices: bool) -> Pooled:
    if not jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"x must have a float or an integer dtype, got {x.dtype}")
    axes = spatial_axes(x, len(all_windows))
    lowest = -jnp.inf if is_inexact(x) else jnp.iinfo(x.dtype).min

    def pooled(x: Array) -> list[Array]:
        # Where windows overlap, an element's gradient is a sum, which is taken in float32.
        arrays = [widen(x) if is_inexact(x) else x]
        if return_indices:
            shape = x.shape[axes[0] : -1]
            arrays.append(jnp.broadcast_to(jnp.arange(math.prod(shape)).reshape(*shape, 1), x.shape))
        # The last axis goes first, so that a tie is won by the first element in torch's order.
        for axis, windows in reversed(list(zip(axes, all_windows, strict=True))):
            arrays = first_largest(arrays, axis, windows)
            if not windows.counts.all():  # A dilated window can straddle the whole input.
                arrays[0] = jnp.where(along(windows.counts > 0, axis, x), arrays[0], lowest)
        return [arrays[0].astype(x.dtype), *arrays[1:]]

    values, *indices = keeping_shards(pooled, spec_without(x, axes), x)
    return (values, indices[0]) if return_indices else values


@standard_promotion
def maximum(
    x: Array,
    count: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Pooled:
    x = jnp.asarray(x)
    slidings = _slidings(x, count, kernel_size, stride, padding, dilation, ceil_mode)
    chosen = functools.partial(_largest, all_windows=[one.windows() for one in slidings])
    if return_indices or not jnp.issubdtype(x.dtype, jnp.floating):
        return chosen(x, return_indices=return_indices)

    # JAX's own has the same values, and is quicker. Its derivatives lack dilation and the higher orders.
    @jax.custom_jvp
    def pooled(x: Array) -> Array:
        spec = spec_without(x, spatial_axes(x, count))
        return keeping_shards(lambda x: _reduce_windows(x, -np.inf, jax.lax.max, slidings), spec, x)

    pooled.defjvp(lambda x, dx: jax.jvp(lambda x: chosen(x, return_indices=False), x, dx))
    return pooled(x)


def _output_sizes(x: Array, output_size: OutputSize, count: int) -> tuple[int, ...]:
    """None keeps an axis as it is."""
    if not isinstance(output_size, Sequence):
        output_size = [output_size] * count
    if len(output_size) != count:
        raise ValueError(f"output_size must be one number or {count}, got {output_size!r}")
    lengths = [x.shape[axis] for axis in spatial_axes(x, count)]
    sizes = [length if size is None else size for length, size in zip(lengths, output_size, strict=True)]
    return per_axis("output_size", sizes, count, least=0)


def _emptied(x: Array, sizes: tuple[int, ...]) -> Array:
    return jnp.zeros((*x.shape[: -len(sizes) - 1], *sizes, x.shape[-1]), x.dtype)


@standard_promotion
def adaptive_average(x: Array, output_size: OutputSize, count: int) -> Array:
    x = jnp.asarray(x)
    check_floats("x", x)
    axes = spatial_axes(x, count)
    sizes = _output_sizes(x, output_size, count)
    if 0 in sizes:
        return _emptied(x, sizes)

    def pooled(x: Array) -> Array:
        y = widen(x)
        for axis, size in zip(axes, sizes, strict=True):
            length = y.shape[axis]
            if length % size == 0:  # The windows are all alike, and do not overlap.
                y = y.reshape(*y.shape[:axis], size, length // size, *y.shape[axis + 1 :]).mean(axis + 1)
                continue
            windows = adaptive_windows(length, size)
            counts = jnp.asarray(windows.counts)
            positions = windows.positions()
            weights = jnp.broadcast_to(1 / counts[:, None].astype(y.dtype), positions.shape)
            y = weighted_sum(y, axis, positions, weights, counts)
        return y.astype(x.dtype)

    return keeping_shards(pooled, spec_without(x, axes), x)


@standard_promotion
def adaptive_maximum(x: Array, output_size: OutputSize, count: int, return_indices: bool) -> Pooled:
    x = jnp.asarray(x)
    sizes = _output_sizes(x, output_size, count)
    if 0 in sizes:
        empty = _emptied(x, sizes)
        return (empty, empty.astype(int)) if return_indices else empty
    windows = [
        adaptive_windows(x.shape[axis], size)
        for axis, size in zip(spatial_axes(x, count), sizes, strict=True)
    ]
    return _largest(x, windows, return_indices)
