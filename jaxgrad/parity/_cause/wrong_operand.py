"""Testing whether an operation goes wrong only because of one operand. `search.py` explains the terms.

A sketch ignores the order of the elements. So it cannot tell a square array from its transpose, and knows
only how many ones a mask has. In

    mask = rows <= columns               # torch has >= here
    scores = jnp.where(mask, scores, -jnp.inf)

the values therefore seem to differ first in the second line. A trial shows more: with torch's `mask` in the
place of JAX's, the second line gives torch's result.

That alone does not say which line to change. A port may keep an array transposed on purpose and then use the
wrong axis, or it may pick the wrong one of two right masks. So the line that makes the operand comes first
only for a mask or a table, and only in two cases: torch never computes it, or just its order is wrong and the
line that uses it does not rearrange it. `ranking.py` says what a table is.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause.search import Divergence, OperandFault
from jaxgrad.parity._cause.trace import Value, ValueId
from jaxgrad.parity._cause.trials import Repair, Trials
from jaxgrad.parity._draws.partners import rearrangements
from jaxgrad.parity._judge.tolerances import FLOOR, Locating


class WrongOperand(NamedTuple):
    """`is_inverted` says that JAX has torch's mask, and that the repair is its opposite."""

    repair: Repair
    is_inverted: bool


def _is_mask_or_table(value: Value) -> bool:
    return not value.is_activation or (value.sketch is not None and value.sketch.is_mask)


def _is_varied(value: Value) -> bool:
    return value.size > 1 and value.sketch is not None and not value.sketch.is_constant


def _could_stand_for(trials: Trials, torch_id: ValueId, jax_id: ValueId) -> bool:
    """Return whether both are masks or tables, or else are activations with the same elements."""
    jax_value = trials.jax_trace.values[jax_id]
    if not jax_value.has_call or jax_value.sketch is None or jax_value.size <= 1:
        return False
    if _is_mask_or_table(jax_value) and _is_mask_or_table(trials.torch_trace.values[torch_id]):
        return True
    return torch_id in trials.search.jax_graph.partners.get(jax_id, ())


def _is_plain_reshape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether the one shape is the other with some neighbouring axes merged."""
    return any(way.axes == tuple(sorted(way.axes)) for way in rearrangements(first, second))


def _in_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Merge, split or broadcast its axes, or undo a broadcast by taking the first slice of an axis."""
    if array.ndim != len(shape) and _is_plain_reshape(array.shape, shape):
        return array.reshape(shape)
    padded = (1,) * (array.ndim - len(shape)) + shape
    own = (1,) * (len(shape) - array.ndim) + array.shape
    if any(1 not in lengths and lengths[0] != lengths[1] for lengths in zip(own, padded, strict=True)):
        return None
    cut = array.reshape(own)[tuple(map(slice, padded))]
    return np.broadcast_to(cut, padded).reshape(shape)


def _two_values_of(array: np.ndarray) -> np.ndarray | None:
    """Return its lowest and its highest element, if it has no others."""
    if array.dtype == bool:
        return np.array([False, True])
    ends = np.array([array.min(), array.max()])
    return ends if ends[0] < ends[1] and np.isin(array, ends).all() else None


def _in_form_of(model: np.ndarray, array: np.ndarray) -> list[np.ndarray]:
    """Return `array` with the shape and the dtype of `model`. A mask comes both ways round."""
    shaped = _in_shape(array, model.shape)
    if shaped is None:
        return []
    own_values = _two_values_of(shaped)
    model_values = _two_values_of(model)
    if own_values is None or model_values is None:
        return [shaped.astype(model.dtype)] if shaped.dtype.kind == model.dtype.kind else []
    # A mask may say what to keep or what to hide, and may be added, multiplied or selected by.
    is_low = shaped == own_values[0]
    return [np.where(is_low, *model_values), np.where(~is_low, *model_values)]


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Each side masks with a huge number of its own."""
    if first.dtype == float:
        first = np.clip(first, -Locating.MASKED, Locating.MASKED)
        second = np.clip(second, -Locating.MASKED, Locating.MASKED)
    return np.allclose(first, second, rtol=FLOOR, atol=Locating.EQUAL)


def _proposals(trials: Trials) -> Iterator[WrongOperand]:
    """JAX may take several operations for torch's call, so the first few after the root count too."""
    operations = trials.window[: Locating.CANDIDATES]
    read = trials.search.jax_graph.parents_of(operations)
    # A norm first subtracts the mean, so torch's operand may stand for a value further back.
    jax_operands = sorted((read | trials.jax_operands).difference(trials.window))
    for jax_id, torch_id in itertools.product(jax_operands, trials.torch_operands):
        if not _could_stand_for(trials, torch_id, jax_id):
            continue
        jax_array = trials.jax_array(jax_id)
        forms = _in_form_of(jax_array, np.asarray(trials.torch_operands[torch_id]))
        different = [array for array in forms if not _is_close(array, jax_array)]
        for array in different:
            repair = Repair(torch_id, jax_id, array, correlation=0, rearrangement=None, is_order_certain=True)
            yield WrongOperand(repair, is_inverted=len(different) < len(forms))


def wrong_operand(trials: Trials, later: Repair | None) -> WrongOperand | None:
    """Return an operand whose replacement helps as much as `later`, which replaces the operation's result.

    If there is no such repair, replacing the operand has to make the final results agree.
    """
    for proposal in itertools.islice(_proposals(trials), Locating.TRIALS):
        if trials.does_as_well(proposal.repair, later):
            return proposal
    return None


def _made_of(trials: Trials, operand: ValueId) -> list[ValueId]:
    """Return the operand, and the values from which it may have its fault. The latest comes first."""
    values = trials.jax_trace.values
    graph = trials.search.jax_graph
    sizes = {values[x].size for x in graph.with_origins({operand})}
    found = graph.ancestors([operand], lambda x: _is_mask_or_table(values[x]) or values[x].size in sizes)
    return sorted((x for x in found if values[x].has_call), reverse=True)


def _first_with_same_pattern(trials: Trials, operand: ValueId, made_of: list[ValueId]) -> ValueId:
    """Return the earliest table with the operand's pattern, however it is broadcast or encoded."""
    values = trials.jax_trace.values
    tables = [x for x in made_of[: Locating.WINDOW] if _is_mask_or_table(values[x]) and _is_varied(values[x])]
    operand_array = trials.jax_array(operand)
    for jax_id, array in trials.jax_arrays(sorted(tables)).items():
        if any(_is_close(form, operand_array) for form in _in_form_of(operand_array, array)):
            return jax_id
    return operand


def _where_patterns_begin(trials: Trials, made_of: list[ValueId]) -> list[ValueId]:
    """Return the matrices that come from no other, as where a row and a column of positions meet."""
    values = trials.jax_trace.values
    matrices = [x for x in made_of if _is_varied(values[x]) and values[x].size > max(values[x].shape)]
    return [x for x in matrices if set(values[x].parents).isdisjoint(matrices)]


def _is_made_wrong(trials: Trials, repair: Repair, maker: ValueId, is_used_as_it_is: bool) -> bool:
    """Return whether `maker`, the value from an earlier line that becomes the operand, is at fault."""
    value = trials.jax_trace.values[maker]
    if value.sketch is None or not _is_mask_or_table(value):
        return False
    operand = trials.jax_array(repair.jax_id)
    if _is_close(np.sort(operand, axis=None), np.sort(repair.array, axis=None)):
        return is_used_as_it_is  # Only the order is wrong, which either line could have caused.
    # The sketch of a mask that is added has only its zeros, so its partners mean nothing.
    return value.sketch.is_constant or maker not in trials.search.jax_graph.partners


def at_operand(trials: Trials, place: Divergence, wrong: WrongOperand) -> Divergence:
    """Return the place at the line that uses this operand, or at the one that makes it."""
    repair = wrong.repair
    following = trials.search.jax_graph.descendants(repair.jax_id)
    user = next(x for x in following if x in trials.window)
    made_of = _made_of(trials, repair.jax_id)
    makers = [x for x in made_of if not trials.jax_trace.is_same_line(x, user)]
    origin = _first_with_same_pattern(trials, repair.jax_id, made_of)
    nearest = [origin] if origin in makers else makers[:1]
    place = place.suspecting_first([user, *nearest, *_where_patterns_begin(trials, made_of), *makers])
    place = place._replace(jax_id=user, operand=repair.jax_id, is_tested=False, only_in="", factor=None)

    if wrong.is_inverted:
        return place._replace(operand_fault=OperandFault.INVERTED)
    if not nearest or not _is_made_wrong(trials, repair, nearest[0], origin in makers):
        return place._replace(operand_fault=OperandFault.AT_ITS_USE)
    if trials.torch_trace.values[repair.torch_id].has_call:
        place = place._replace(torch_id=repair.torch_id)
    return place._replace(jax_id=nearest[0], operand_fault=OperandFault.WHERE_MADE)
