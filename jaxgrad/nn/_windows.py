"""Reading, for each output position along one axis, a few positions of the input.

Resizing and pooling are all of that kind, one axis after another. Only the tables of those positions grow
with the output, and never a matrix of inputs by outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import check_count

Sizes = int | Sequence[int]
_UNROLLED = 32  # Up to so many taps are written out, which XLA fuses into one loop.


def per_axis(name: str, value: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    """One number for all axes, or one for each."""
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(sizes) not in (1, count):
        raise ValueError(f"{name} must be one number or {count}, got {value!r}")
    for size in sizes:
        check_count(name, size, least)
    return tuple(map(int, sizes)) * (count // len(sizes))


def check_floats(name: str, x: Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype, got {x.dtype}")


def spatial_axes(x: Array, count: int) -> range:
    """Those before the channels. A batch axis may come before them."""
    if x.ndim not in (count + 1, count + 2):
        raise ValueError(
            f"x must have {count} spatial axes, the channels, and perhaps a batch axis, got shape {x.shape}"
        )
    if 0 in x.shape[-count - 1 :]:
        raise ValueError(f"only the batch axis of x may be empty, got shape {x.shape}")
    return range(x.ndim - 1 - count, x.ndim - 1)


def along(table: Any, axis: int, x: Array) -> Any:
    """The table's first axis lined up with that of `x`, and any further one right after it."""
    return table.reshape(table.shape + (1,) * (x.ndim - axis - 1))


def take(x: Array, positions: Any, axis: int) -> Array:
    return x.at[(slice(None),) * axis + (positions,)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _terms(x: Array, axis: int, tables: tuple[Any, Any, Any], tap: int | slice) -> Array:
    positions, weights, counts = tables
    values = take(x, positions[:, tap], axis)
    if counts is not None:  # A weight of 0 would not keep an infinity out.
        is_read = jnp.arange(positions.shape[1]) < counts[:, None]
        values = jnp.where(along(is_read[:, tap], axis, x), values, 0)
    return values * along(weights[:, tap], axis, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def weighted_sum(x: Array, axis: int, positions: Any, weights: Any, counts: Any = None) -> Array:
    """`positions` and `weights` are (outputs, taps). Only the first `counts` taps of each output are read."""
    taps = positions.shape[1]
    terms = functools.partial(_terms, x, axis, (positions, weights, counts))
    if taps > _UNROLLED:
        return terms(slice(None)).sum(axis + 1)
    return functools.reduce(jnp.add, map(terms, range(taps)))


@weighted_sum.defjvp
def _with_one_gather(axis: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The gradient is then one scatter, and not one for each tap. The tables are constants."""
    x, *tables = primals
    return weighted_sum(x, axis, *tables), _terms(tangents[0], axis, tuple(tables), slice(None)).sum(axis + 1)


class Windows(NamedTuple):
    """For each output, the first position and the number of positions, which are `step` apart."""

    starts: np.ndarray
    counts: np.ndarray
    step: int = 1

    def positions(self) -> np.ndarray:
        """A short window repeats its last position."""
        taps = np.minimum(np.arange(max(self.counts.max(), 1)), np.maximum(self.counts[:, None] - 1, 0))
        return (self.starts[:, None] + self.step * taps).astype(np.int32)


def adaptive_windows(length: int, outputs: int) -> Windows:
    edges = np.arange(outputs + 1) * length
    starts = edges[:-1] // outputs
    stops = -(-edges[1:] // outputs)
    return Windows(starts, stops - starts)


def first_largest(arrays: list[Array], axis: int, windows: Windows) -> list[Array]:
    """Each array's element where the first array is largest in each window.

    As in torch, the first one wins a tie and gets the whole gradient, and the last NaN wins over all.
    """
    positions = windows.positions()
    taps = positions.shape[1]
    if taps > _UNROLLED:
        values = [take(x, positions, axis) for x in arrays]
        is_nan = jnp.isnan(values[0])
        last_nan = taps - 1 - jnp.argmax(jnp.flip(is_nan, axis + 1), axis + 1, keepdims=True)
        best = jnp.where(
            is_nan.any(axis + 1, keepdims=True), last_nan, jnp.argmax(values[0], axis + 1, keepdims=True)
        )
        is_best = best == along(np.arange(taps), axis + 1, values[0])
        return [jnp.where(is_best, x, 0).sum(axis + 1, dtype=x.dtype) for x in values]
    chosen = [take(x, positions[:, 0], axis) for x in arrays]
    for tap in range(1, taps):
        values = [take(x, positions[:, tap], axis) for x in arrays]
        wins = (values[0] > chosen[0]) | jnp.isnan(values[0])
        chosen = [jnp.where(wins, new, old) for new, old in zip(values, chosen, strict=True)]
    return chosen
