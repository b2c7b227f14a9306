"""Finding which of torch's values JAX has too, by the distance between their sketches.

No fixed distance separates equal values from different ones. Two float64 runs of the same formula agree to
some 15 digits, but only to 7 after a constant that one side has rounded to float32, and a wrong `eps` may
show only in the sixth. So all pairs that are at all near are collected, and `threshold` looks for a gap among
their distances.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import Trace, Value, ValueId
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN, Locating

Partners = dict[ValueId, list[ValueId]]


class Match(NamedTuple):
    """A value of torch's and one of JAX's that may have the same elements."""

    torch_id: ValueId
    jax_id: ValueId
    distance: float


def _table(trace: Trace, is_normalized: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of the values that have a sketch, and a row of statistics for each.

    With `is_normalized`, all multiples of a value have the same row.
    """
    rows = {}
    for value_id, value in enumerate(trace.values):
        if value.sketch is None:
            continue
        if not is_normalized:
            rows[value_id] = value.sketch.statistics
        elif value.is_distinctive and value.size > 1:  # Any scalar is a multiple of any other.
            rows[value_id] = value.sketch.statistics / (value.sketch.rms or 1)
    return np.array(list(rows), int), np.reshape(list(rows.values()), (-1, sketches.LENGTH))


def _can_be_partners(in_torch: Value, in_jax: Value, is_normalized: bool) -> bool:
    # A fused call of torch's also gives values that come from its weights alone, and prove nothing.
    if in_torch.is_activation != in_jax.is_activation:
        return False
    # JAX takes slopes in the forward pass. Those of a `maximum` are 0, 1/2 and 1, whatever went into it.
    has_few_digits = in_jax.sketch is not None and in_jax.sketch.is_plain
    return in_torch.order == in_jax.order or not (is_normalized or has_few_digits)


def _near_pairs(torch_trace: Trace, jax_trace: Trace, within: float, is_normalized: bool) -> Iterator[Match]:
    # Sorted by their mean magnitude, only a short stretch of torch's rows can be near one of JAX's.
    torch_ids, torch_rows = _table(torch_trace, is_normalized)
    order = np.argsort(torch_rows[:, sketches.MEAN_MAGNITUDE])
    torch_ids = torch_ids[order]
    torch_rows = torch_rows[order]
    magnitudes = torch_rows[:, sketches.MEAN_MAGNITUDE].copy()
    for jax_id, row in zip(*_table(jax_trace, is_normalized), strict=True):
        magnitude = row[sketches.MEAN_MAGNITUDE]
        start = np.searchsorted(magnitudes, magnitude * (1 - 2 * within))
        stop = np.searchsorted(magnitudes, magnitude * (1 + 2 * within), "right")
        distances = sketches.distances(torch_rows[start:stop], row)
        for i in np.flatnonzero(distances <= within):
            torch_id = int(torch_ids[start + i])
            if _can_be_partners(torch_trace.values[torch_id], jax_trace.values[jax_id], is_normalized):
                yield Match(torch_id, int(jax_id), float(distances[i]))


def _matches_in_chunks(torch_trace: Trace, jax_trace: JaxTrace) -> Iterator[Match]:
    """Where some of JAX's values together are one of torch's, each of them matches that."""
    torch_ids, torch_rows = _table(torch_trace, is_normalized=False)
    for chunks, whole in jax_trace.wholes.items():
        if whole is None:
            continue
        distances = sketches.distances(torch_rows, whole.statistics)
        for i in np.flatnonzero(distances <= Locating.UNRELATED):
            for jax_id in chunks:
                yield Match(int(torch_ids[i]), jax_id, float(distances[i]))


def possible_matches(torch_trace: Trace, jax_trace: JaxTrace) -> list[Match]:
    """Return all pairs of values that are not plainly unrelated."""
    matches = [
        *itertools.starmap(Match, jax_trace.contained),
        *_matches_in_chunks(torch_trace, jax_trace),
        *_near_pairs(torch_trace, jax_trace, Locating.UNRELATED, is_normalized=False),
    ]
    for i, match in enumerate(matches):
        # In a single number, such as the loss, a real difference may have cancelled to as little.
        is_array = torch_trace.values[match.torch_id].size > 1
        if is_array and match.torch_id in torch_trace.rounded and match.distance <= FLOOR:
            matches[i] = match._replace(distance=0.0)
    return matches


def multiples(torch_trace: Trace, jax_trace: JaxTrace, within: float) -> Iterator[Match]:
    """Yield the pairs of values that are equal but for a positive factor."""
    return _near_pairs(torch_trace, jax_trace, within, is_normalized=True)


def opposites(torch_graph: Graph, jax_graph: Graph, within: float) -> Iterator[Match]:
    """Yield the pairs of values that are equal but for a negative factor, as a gain and a loss are."""
    by_size: dict[int, dict[ValueId, np.ndarray]] = {}
    for torch_id in filter(torch_graph.is_candidate, torch_graph.relevant):
        value = torch_graph.values[torch_id]
        if value.sketch is not None:
            by_size.setdefault(value.size, {})[torch_id] = sketches.outline(value.sketch, value.size, sign=-1)
    tables = {size: (list(rows), np.array(list(rows.values()))) for size, rows in by_size.items()}
    for jax_id in filter(jax_graph.is_candidate, jax_graph.relevant):
        value = jax_graph.values[jax_id]
        if value.sketch is not None and value.size in tables and value.size != 2:  # Two fit too easily.
            torch_ids, rows = tables[value.size]
            distances = sketches.distances(rows, sketches.outline(value.sketch, value.size))
            for i in np.flatnonzero(distances <= within):
                yield Match(torch_ids[i], jax_id, float(distances[i]))


def sums_and_means(torch_graph: Graph, jax_graph: Graph, within: float) -> Iterator[Match]:
    """Yield the pairs of single numbers of which one is the other times a count, with either sign."""

    def magnitudes(graph: Graph) -> dict[ValueId, float]:
        scalars = [x for x in graph.relevant if graph.values[x].size == 1 and graph.is_candidate(x)]
        return {x: sketch.rms for x in scalars if (sketch := graph.values[x].sketch) and sketch.rms}

    pairs = itertools.product(magnitudes(torch_graph).items(), magnitudes(jax_graph).items())
    for (torch_id, in_torch), (jax_id, in_jax) in pairs:
        ratio = max(in_torch, in_jax) / min(in_torch, in_jax)
        if ratio < Locating.LARGEST_COUNT and abs(ratio - round(ratio)) <= within * ratio:
            yield Match(torch_id, jax_id, 0.0)


def partial_sums(torch_graph: Graph, jax_graph: Graph, within: float) -> Iterator[Match]:
    """Match each JAX array, such as the losses under `vmap`, to a torch scalar that is its sum or mean."""
    scalars = [
        x for x in filter(torch_graph.is_candidate, torch_graph.relevant) if torch_graph.values[x].size == 1
    ]
    in_torch = np.array([sketch.rms for x in scalars if (sketch := torch_graph.values[x].sketch)])
    for jax_id in filter(jax_graph.is_candidate, jax_graph.relevant):
        value = jax_graph.values[jax_id]
        if value.sketch is not None and value.size > 1:
            totals = np.abs(value.sketch.mean) * np.array([[1], [value.size]])
            for i in np.flatnonzero(np.isclose(in_torch, totals, within, 0).any(axis=0)):
                yield Match(scalars[i], jax_id, 0.0)


def partners_by_side(matches: Iterable[Match]) -> tuple[Partners, Partners]:
    """Return JAX's values for each of torch's, and torch's for each of JAX's."""
    of_torch: Partners = {}
    of_jax: Partners = {}
    for match in sorted(matches):
        of_torch.setdefault(match.torch_id, []).append(match.jax_id)
        of_jax.setdefault(match.jax_id, []).append(match.torch_id)
    return of_torch, of_jax


class _Distances(NamedTuple):
    """One side, with the least distance at which each of its values reconverges."""

    graph: Graph
    least: list[float]

    def of_candidates(self) -> Iterator[float]:
        for value_id in self.graph.relevant:
            if self.graph.is_candidate(value_id):
                yield min(max(self.least[value_id], Locating.EQUAL), 1.0)

    def constant_error_beyond(self, distance: float) -> float:
        """Return how far the constants may be rounded, in the first values that are further off than this."""
        roots = self.graph.roots(lambda value_id: self.least[value_id] <= distance)
        return max((self.graph.values[root].constant_error for root in roots), default=0.0)


def threshold(torch_graph: Graph, jax_graph: Graph, matches: Sequence[Match]) -> float | None:
    """Return the distance up to which two values count as equal.

    It lies in the first gap among the distances that rounded constants do not account for. None means that
    the distance only grows little by little, so that no single operation is at fault.
    """
    sides = [
        _Distances(torch_graph, torch_graph.reconvergence((x.torch_id, x.distance) for x in matches)),
        _Distances(jax_graph, jax_graph.reconvergence((x.jax_id, x.distance) for x in matches)),
    ]
    distances = sorted({Locating.EQUAL, *sides[0].of_candidates(), *sides[1].of_candidates()})
    if len(distances) == 1:
        return Locating.EQUAL
    gaps = [(low, high) for low, high in itertools.pairwise(distances) if high >= Locating.JUMP * low]
    if not gaps:
        return None
    for low, high in gaps:
        constant_error = max(side.constant_error_beyond(low) for side in sides)
        if high > max(FLOOR, MARGIN * constant_error):
            return math.sqrt(low * high)
    # Rounding could account for each gap. The last is still the cause if little is added after it.
    low, high = gaps[-1]
    return math.sqrt(low * high) if Locating.AMPLIFIED * high >= distances[-1] else None
