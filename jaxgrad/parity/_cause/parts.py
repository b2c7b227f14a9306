"""Recognising a value of torch's that no single value of JAX's equals, though the port is right.

There are two such cases. A port may run a sequence in chunks, with a cache, so that several of its values
together are one of torch's. And it may run every expert on all tokens, where torch runs each expert only on
the tokens that are routed to it, so that torch's value is a part of JAX's.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.trace import ROUTED, WEIGHTS, Trace, ValueId
from jaxgrad.parity._judge.tolerances import Locating

Chunks = tuple[ValueId, ...]
"""Values of JAX's that may together be one of torch's."""


class RoutedValues:
    """The values that torch has computed from rows which the data chose."""

    def __init__(self, torch_trace: Trace) -> None:
        ids = []
        sizes = []
        rows = []
        for value_id, value in enumerate(torch_trace.values):
            if value.sources & ROUTED and value.sketch and value.is_distinctive:
                ids.append(value_id)
                sizes.append(value.size)
                rows.append(value.sketch.statistics)
        self._ids = np.array(ids, int)
        self._sizes = np.array(sizes)
        self._rows = np.array(rows)

    def __len__(self) -> int:
        return len(self._ids)

    def inside(self, ordered: np.ndarray, size: int) -> Iterator[tuple[ValueId, float]]:
        """Yield those that are a part of an array, with their distance. `ordered` is `in_order` of it."""
        is_smaller = self._sizes < size
        if not is_smaller.any():
            return
        distances = sketches.distances_into(self._rows[is_smaller], ordered)
        for i in np.flatnonzero(np.isfinite(distances)):
            yield int(self._ids[is_smaller][i]), float(distances[i])


def _weights_behind(trace: Trace) -> list[int]:
    """Return for each value the set of weights that it comes from, as the bits of an integer."""
    weights: list[int] = []
    for value_id, value in enumerate(trace.values):
        is_weight = value.action == "leaf" and value.sources == WEIGHTS
        bits = 1 << value_id if is_weight else 0
        for parent in value.parents:
            bits |= weights[parent]
        weights.append(bits)
    return weights


def find_chunks(
    jax_trace: Trace, among: Iterable[ValueId], origin: Callable[[ValueId], Hashable], torch_sizes: set[int]
) -> dict[ValueId, Chunks]:
    """Return for each value that may be a chunk all the chunks that it belongs with.

    Those are made by the same code from the same weights, and together have the size of a value of torch's.
    """
    weights = _weights_behind(jax_trace)
    groups: dict[Hashable, list[ValueId]] = {}
    for value_id in sorted(among):
        if jax_trace.values[value_id].is_activation and (code := origin(value_id)):
            groups.setdefault((code, weights[value_id]), []).append(value_id)
    chunks = {}
    for group in groups.values():
        size = sum(jax_trace.values[value_id].size for value_id in group)
        if len(group) > 1 and size in torch_sizes and size <= Locating.LARGEST_IN_PIECES:
            chunks.update(dict.fromkeys(group, tuple(group)))
    return chunks
