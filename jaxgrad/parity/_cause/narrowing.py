"""Finding the first value at which torch's elements make a wrong loss right.

Two ports of one loss differ in many harmless ways, and a fault keeps those from reconverging. So a search
from the loss may end at a right line:

    errors = ((predicted - noise) ** 2).mean(-1)    # torch takes this mean later, so it has no match.
    weights = 1.1 * snr                             # This is the fault.
    loss = (weights * errors).mean()

With torch's `weights` in place of JAX's, the loss agrees. That shows that every fault lies on the way to
`weights`, so the search starts from there, and never sees `errors`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause.elements import Counterpart, Elements
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import ValueId
from jaxgrad.parity._judge.tolerances import FLOOR

_TRIALS_OF_ONE_VALUE = 4
# The work of a trial is counted in elements. Starting an operation takes about as long as so many of them.
_WORK_OF_AN_OPERATION = 20_000
_MOST_WORK = 10_000 * _WORK_OF_AN_OPERATION
_MOST_WORK_OF_ONE_TRIAL = _MOST_WORK // 20


def _unlikeness(counterpart: Counterpart, jax_array: np.ndarray) -> float:
    """Return a number from 0 to 1. Most faults leave a value correlated with torch's, or only reorder it."""
    in_torch, in_jax = counterpart.beside(jax_array)
    if in_jax.size <= 2:
        return counterpart._replace(array=np.abs(counterpart.array)).distance_to(np.abs(jax_array))
    if np.allclose(np.sort(in_torch), np.sort(in_jax), FLOOR, 0):
        return 0.0
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(in_torch, in_jax)[0, 1]
    return 1 - abs(np.nan_to_num(correlation))


def _likeliest(elements: Elements, search: Search, jax_id: ValueId) -> list[Counterpart]:
    """Return the different arrays of torch's that are worth a trial in the place of this value."""
    jax_array = elements.jax_arrays[jax_id]
    jax_graph = search.jax_graph
    unmatched = jax_graph.ancestors([jax_id], lambda x: not jax_graph.is_surely_matched(x))
    # If JAX has one operation too many, torch's value is one that JAX's has come from.
    earlier = jax_graph.partners_of(unmatched | jax_graph.parents_of(unmatched))
    different: dict[bytes, Counterpart] = {}
    for counterpart in elements.counterparts(jax_id):
        if counterpart.distance_to(jax_array) <= FLOOR:
            return []
        torch_id = counterpart.torch_id
        is_lacking = not search.torch_graph.is_surely_matched(torch_id)
        if torch_id in search.torch_graph.results_of_calls and (is_lacking or torch_id in earlier):
            different.setdefault(counterpart.array.tobytes(), counterpart)
    ranked = sorted(different.values(), key=lambda x: _unlikeness(x, jax_array))
    unlike_but_near = [x for x in ranked[_TRIALS_OF_ONE_VALUE:] if x.torch_id in earlier]
    return ranked[:_TRIALS_OF_ONE_VALUE] + unlike_but_near[:_TRIALS_OF_ONE_VALUE]


class Narrowing(NamedTuple):
    """The losses agree once `torch_id` replaces `jax_id`. Replacing any of `tried` was not enough."""

    torch_id: ValueId
    jax_id: ValueId
    tried: Collection[ValueId]


def narrowed(
    jax_trace: JaxTrace, elements: Elements, search: Search, is_right: Callable[[Sequence[float]], bool]
) -> Narrowing | None:
    """Find the earliest JAX value whose replacement makes the losses agree. That may be the loss itself.

    It returns None if that takes too much work, or if it ends at a loss that is not finite or is one of
    several wrong ones.

    Args:
        jax_trace: It has been evaluated.
        elements: Of both traces.
        search: It has searched from the losses, which are its targets.
        is_right: Says whether these values of JAX's losses agree with torch's.
    """
    graph = search.jax_graph
    losses = list(graph.targets)
    suspects = set().union(*(graph.region(loss, FLOOR) for loss in losses))
    affected_by: dict[ValueId, set[ValueId]] = {}
    work_of: dict[ValueId, int] = {}
    for jax_id in sorted(suspects.intersection(elements.jax_arrays).difference(losses)):
        affected = set(graph.descendants(jax_id))
        work = sum(_WORK_OF_AN_OPERATION + graph.values[x].size for x in affected)
        if work <= _MOST_WORK_OF_ONE_TRIAL:
            affected_by[jax_id] = affected
            work_of[jax_id] = work
    known = jax_trace.arrays(graph.parents_of(set().union(*affected_by.values())).union(losses), {})

    work_left = _MOST_WORK
    for jax_id, affected in affected_by.items():
        unaffected = {x: array for x, array in known.items() if x not in affected}
        for counterpart in _likeliest(elements, search, jax_id):
            work_left -= work_of[jax_id]
            if work_left < 0:
                return None
            given = unaffected | {jax_id: counterpart.array}
            results = given | dict(jax_trace.continued(given, affected.intersection(losses)))
            if is_right([float(np.asarray(results[loss])) for loss in losses]):
                return Narrowing(counterpart.torch_id, jax_id, [x for x in affected_by if x < jax_id])
    (torch_loss,) = search.torch_graph.targets
    wrong_losses = [loss for loss in losses if not graph.is_surely_matched(loss)]
    if len(wrong_losses) != 1 or not affected_by or not np.isfinite(known[wrong_losses[0]]):
        return None
    return Narrowing(torch_loss, wrong_losses[0], list(affected_by))
