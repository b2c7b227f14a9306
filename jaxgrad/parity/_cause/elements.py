"""Comparing values element by element, where torch's trace has kept its small arrays.

A sketch cannot be put into a program, and does not show which element is where. The arrays can do both, once
they are laid out as JAX has them. That may take a transpose. It may also take a mask, since a port cannot
drop rows under `jit`:

    torch                                JAX
    errors = errors[valid]               errors = errors * valid
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import Trace, Value, ValueId
from jaxgrad.parity._draws.partners import rearrangements
from jaxgrad.parity._judge.tolerances import FLOOR, Locating

_LAYOUTS = 2  # So many orders of the axes are tried, and so many masks.


class Counterpart(NamedTuple):
    """A value of torch's that could stand for one of JAX's.

    Attributes:
        torch_id: The value.
        array: Its elements, in JAX's shape and dtype.
        rows: Selects the rows that torch has, if it has dropped some. The others are JAX's own.
    """

    torch_id: ValueId
    array: np.ndarray
    rows: np.ndarray | None = None

    def beside(self, jax_array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the elements that both sides have, torch's first."""
        rows = ... if self.rows is None else self.rows
        return self.array[rows].astype(float).ravel(), jax_array[rows].astype(float).ravel()

    def distance_to(self, jax_array: np.ndarray) -> float:
        """Return the largest difference, as a share of the largest element on either side."""
        in_torch, in_jax = np.nan_to_num(self.beside(jax_array), nan=Locating.MASKED).clip(
            -Locating.MASKED, Locating.MASKED
        )
        return float(np.abs(in_torch - in_jax).max() / (np.abs([in_torch, in_jax]).max() or 1))


def _is_small_forward_value(value: Value) -> bool:
    # A value that is all NaN has no sketch.
    has_numbers = value.sketch is not None or (value.has_call and value.is_float)
    return has_numbers and not value.order and 0 < value.size <= Locating.LARGEST_KEPT


class Elements:
    """The small arrays of both sides' forward passes. `jax_trace` has been evaluated."""

    def __init__(self, torch_trace: Trace, jax_trace: JaxTrace) -> None:
        self._torch_trace = torch_trace
        self._jax_trace = jax_trace
        self._torch_ids_by_size: dict[int, list[ValueId]] = collections.defaultdict(list)
        for torch_id, array in sorted(torch_trace.kept.items()):
            self._torch_ids_by_size[array.size].append(torch_id)
        small = [jax_id for jax_id, value in enumerate(jax_trace.values) if _is_small_forward_value(value)]
        arrays = jax_trace.arrays(small, {}) if torch_trace.kept else {}
        self.jax_arrays = {jax_id: np.asarray(x) for jax_id, x in arrays.items() if not np.iscomplexobj(x)}
        self._masks = self._distinct_masks()

    def _distinct_masks(self) -> list[np.ndarray]:
        masks: dict[bytes, np.ndarray] = {}
        for jax_id, array in sorted(self.jax_arrays.items()):
            value = self._jax_trace.values[jax_id]
            if value.sources and value.sketch is not None and value.sketch.is_mask:
                mask = array.astype(bool).ravel()
                masks.setdefault(mask.tobytes(), mask)
        return list(masks.values())

    def _with_all_rows(self, jax_array: np.ndarray) -> Iterator[Counterpart]:
        for torch_id in self._torch_ids_by_size.get(jax_array.size, ()):
            array = self._torch_trace.kept[torch_id]
            for way in rearrangements(array.shape, jax_array.shape)[:_LAYOUTS]:
                yield Counterpart(torch_id, way.for_jax(array, jax_array.shape).astype(jax_array.dtype))

    def _with_fewer_rows(self, jax_array: np.ndarray) -> Iterator[Counterpart]:
        leading_sizes = list(np.cumprod(jax_array.shape))
        fitting = (mask for mask in self._masks if mask.size in leading_sizes)
        for mask in itertools.islice(fitting, _LAYOUTS):
            rows = mask.reshape(jax_array.shape[: leading_sizes.index(mask.size) + 1])
            kept = jax_array[rows]
            for torch_id in self._torch_ids_by_size.get(kept.size, ()):
                array = jax_array.copy()
                array[rows] = self._torch_trace.kept[torch_id].reshape(kept.shape)
                yield Counterpart(torch_id, array, rows)

    def counterparts(self, jax_id: ValueId) -> list[Counterpart]:
        """Return the values of torch's that fit into its place."""
        jax_array = self.jax_arrays[jax_id]
        with np.errstate(invalid="ignore"):  # A float that is no number does not fit an integer.
            return [*self._with_all_rows(jax_array), *self._with_fewer_rows(jax_array)]

    def origin_of_nan(self, jax_id: ValueId) -> ValueId | None:
        """Return the operation that has made the NaN in this value, or None if there is none to be found.

        An infinity before it is not followed, since a mask may have put that in on purpose.
        """
        values = self._jax_trace.values
        if jax_id not in self.jax_arrays or not np.isnan(self.jax_arrays[jax_id]).any():
            return None
        while True:
            computed = [x for x in values[jax_id].parents if values[x].has_call and values[x].is_float]
            with_nan = [x for x in computed if x in self.jax_arrays and np.isnan(self.jax_arrays[x]).any()]
            if not with_nan:
                return jax_id if all(x in self.jax_arrays for x in computed) else None
            jax_id = with_nan[0]

    def matches_in_rows(self) -> Iterator[tuple[ValueId, ValueId, float]]:
        """Yield `(torch_id, jax_id, distance)` where torch's value equals the selected rows of JAX's."""
        for jax_id, jax_array in self.jax_arrays.items():
            if not self._jax_trace.values[jax_id].is_distinctive:
                continue
            for counterpart in self._with_fewer_rows(jax_array):
                is_distinctive = self._torch_trace.values[counterpart.torch_id].is_distinctive
                if is_distinctive and counterpart.distance_to(jax_array) <= FLOOR:
                    yield counterpart.torch_id, jax_id, 0.0
