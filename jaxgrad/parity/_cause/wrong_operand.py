"""Testing whether the root's operation is right, and is only given a wrong operand.

A sketch cannot tell a square array from its transpose, and says little about a mask. So in

    mask = rows <= columns               # torch has >= here
    scores = jnp.where(mask, scores, -jnp.inf)

the values seem to differ first in the second line, and torch's attention seems to be the fix. The elements of
the operands decide it: with torch's `mask` in the place of JAX's, the second line gives torch's result.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxgrad.parity._cause.search import Divergence
from jaxgrad.parity._cause.trace import Value, ValueId
from jaxgrad.parity._cause.trials import Repair, Trials
from jaxgrad.parity._judge.tolerances import FLOOR, Locating

_TRIALS = 4


def _is_mask_or_table(value: Value) -> bool:
    return not value.is_activation or (value.sketch is not None and value.sketch.is_mask)


def _could_stand_for(trials: Trials, torch_id: ValueId, jax_id: ValueId) -> bool:
    """An activation of JAX's that is not even a partner would be a root itself."""
    jax_value = trials.jax_trace.values[jax_id]
    if not jax_value.has_call or jax_value.sketch is None or jax_value.size <= 1:
        return False
    if _is_mask_or_table(jax_value) and _is_mask_or_table(trials.torch_trace.values[torch_id]):
        return True
    return torch_id in trials.search.jax_graph.partners.get(jax_id, ())


def _broadcast_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the array in this shape, without transposing it. Each side broadcasts at its own time."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    own = (1,) * (len(shape) - array.ndim) + array.shape
    if any(1 not in lengths and lengths[0] != lengths[1] for lengths in zip(own, padded, strict=True)):
        return None
    cut = array.reshape(own)[tuple(map(slice, padded))]
    return np.broadcast_to(cut, padded).reshape(shape)


def _two_values_of(array: np.ndarray) -> np.ndarray | None:
    """Return the lower and the higher one, if it has no others."""
    if array.dtype == bool:
        return np.array([False, True])
    ends = np.array([array.min(), array.max()])
    return ends if ends[0] < ends[1] and np.isin(array, ends).all() else None


def _meanings(torch_array: np.ndarray, jax_array: np.ndarray) -> list[np.ndarray]:
    """Return the arrays that could stand for torch's in the port."""
    in_torch = _broadcast_to(torch_array, jax_array.shape)
    if in_torch is None:
        return []
    torch_values = _two_values_of(in_torch)
    jax_values = _two_values_of(jax_array)
    if torch_values is None or jax_values is None:
        return [in_torch.astype(jax_array.dtype)] if in_torch.dtype.kind == jax_array.dtype.kind else []
    # A mask may say what to keep or what to hide, and may be added, multiplied or selected by.
    is_lower = in_torch == torch_values[0]
    return [np.where(is_lower, *jax_values), np.where(~is_lower, *jax_values)]


def _proposals(trials: Trials) -> Iterator[Repair]:
    operation = trials.window[: Locating.CANDIDATES]
    jax_operands = sorted(trials.search.jax_graph.parents_of(operation) - set(trials.window))
    for jax_id, torch_id in itertools.product(jax_operands, trials.torch_operands):
        if not _could_stand_for(trials, torch_id, jax_id):
            continue
        jax_array = trials.jax_array(jax_id)
        meanings = _meanings(np.asarray(trials.torch_operands[torch_id]), jax_array)
        if not any(np.allclose(array, jax_array, FLOOR, 0) for array in meanings):
            for array in meanings:
                yield Repair(torch_id, jax_id, array, 0.0, None, is_order_certain=True)


def wrong_operand(trials: Trials, working: Repair | None) -> Repair | None:
    """Return the repair of an operand, if it does all that `working` does by replacing a later value."""
    for repair in itertools.islice(_proposals(trials), _TRIALS):
        if trials.does_as_well(repair, working):
            return repair
    return None


def _makers(trials: Trials, operand: ValueId) -> list[ValueId]:
    """Return the values that the operand is made of, the likeliest to be at fault first."""
    values = trials.jax_trace.values
    graph = trials.search.jax_graph
    if _is_mask_or_table(values[operand]):
        made_of = graph.ancestors([operand], lambda x: _is_mask_or_table(values[x]))
    else:
        made_of = graph.with_origins({operand})
    nearest_first = sorted((x for x in made_of if values[x].has_call), reverse=True)
    # The line that uses the operand may also broadcast it, or turn a mask into numbers.
    _, jax_root = trials.roots
    on_other_lines = [x for x in nearest_first if not trials.jax_trace.is_same_line(x, jax_root)]
    # The two axes of a table are most easily mixed up where a row and a column first meet.
    matrices = [x for x in nearest_first if values[x].size > max(values[x].shape, default=1)]
    return [*on_other_lines[:1], *matrices[-1:], *nearest_first]


def at_operand(trials: Trials, place: Divergence, repair: Repair) -> Divergence:
    """Return the place, moved to the line that makes this operand."""
    makers = _makers(trials, repair.jax_id)
    has_torch_line = trials.torch_trace.values[repair.torch_id].has_call
    return place.suspecting_first(makers)._replace(
        torch_id=repair.torch_id if has_torch_line else place.torch_id,
        jax_id=makers[0],
        is_wrong_operand=True,
        is_tested=False,
        only_in="",
        factor=None,
    )
