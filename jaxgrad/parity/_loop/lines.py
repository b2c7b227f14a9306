"""The line at which the gradients of a watched step part: in the loss, or else in its backward pass."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxgrad.parity._cause import explain, sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import WEIGHTS, Trace
from jaxgrad.parity._float64.interpreter import Pair
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import with_hint
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN, Explaining, Locating
from jaxgrad.parity._loop.causes import is_loss_scale


def _number(trace: Trace, number: int) -> float:
    sketch = trace.values[number].sketch
    return math.nan if sketch is None else float(sketch.numbers[-1])


def _last_of(trace: Trace, numbers: Iterable[int]) -> list[int]:
    """Return the values that none of the others is computed from."""
    chosen = set(numbers)
    used: set[int] = set()
    for number in reversed(range(len(trace.values))):
        if number in chosen or number in used:
            used.update(trace.values[number].parents)
    return sorted(chosen - used)


def _unscaled(trace: Trace, loss: int) -> int:
    """Return the loss before a loss scaler multiplied it."""
    value = trace.values[loss]
    for parent in value.parents:
        before = _number(trace, parent)
        if trace.values[parent].is_activation and before and is_loss_scale(_number(trace, loss) / before):
            return parent
    return loss


def _total(trace: Trace, losses: list[int]) -> int:
    """Return one value for the sum of the losses, which accumulation never computes."""
    total = np.array(sum(_number(trace, loss) for loss in losses))
    sketch = sketches.sketch(total, sketches.in_order(total))
    return trace.add(
        dataclasses.replace(trace.values[losses[-1]], parents=tuple(losses), action="sum", sketch=sketch)
    )


def _at_the_loss(
    finding: Finding,
    theirs: Trace,
    ours: JaxTrace,
    losses: list[int],
    our_losses: list[int],
    factor: float | None,
) -> Finding | None:
    """Return the finding with its line, or None if the two sides compute the same loss."""
    total = _total(theirs, losses)
    parting = Search(theirs, ours, [total], our_losses, 0).formula(has_wrong_results=False)
    expected = _number(theirs, total)
    # A step may compute other numbers too, such as an accuracy.
    numbers = [_number(ours, n) for n in our_losses]
    actual = sum(numbers) if len(numbers) in (1, len(losses)) else math.nan
    if parting is None or any(math.isclose(x, expected, rel_tol=FLOOR / MARGIN) for x in (actual, *numbers)):
        return None
    if not math.isnan(actual):
        finding = with_hint(finding, f"The loss is {expected:.9g} in torch, and {actual:.9g} in JAX.")
    count = len(losses)
    is_by_count = count > 1 and np.isclose(actual, [expected * count, expected / count], FLOOR, 0).any()
    sides = (theirs, parting.theirs), (ours, parting.ours)
    if is_by_count and all(n is None or not trace.values[n].shape for trace, n in sides):
        if factor is None or not math.isclose(factor, actual / expected, rel_tol=Explaining.SAME_FACTOR):
            return with_hint(finding, "A later factor on the gradients, or clipping, may make up for that.")
        cause = (
            f"The losses of the {count} micro-batches agree: one side sums them, and the other takes "
            "their mean."
        )
        finding = with_hint(finding, cause)
    return explain.located(finding, theirs, ours, parting)


def with_line(
    finding: Finding, theirs: Trace, ours: JaxTrace, arguments: list[Pair], factor: float | None
) -> Finding | None:
    """`factor` is the one between the two sides' gradients, if there is one. None if nothing was learned."""
    scalars = [n for n, x in enumerate(ours.values) if x.is_activation and not x.order and not x.shape]
    computed = (n for n in scalars if ours.values[n].parents)  # A batch may hold numbers too.
    our_losses = _last_of(ours, (n for n in computed if "float" in ours.values[n].dtype))
    our_gradients = _last_of(ours, ours.in_backward_pass)
    if not theirs.results or not our_losses:
        return None
    ours.evaluate(arguments, our_losses + our_gradients, largest=Locating.LARGEST_WATCHED)
    losses = [_unscaled(theirs, loss) for loss in theirs.results.values()]
    if located := _at_the_loss(finding, theirs, ours, losses, our_losses, factor):
        return located
    their_gradients = _last_of(theirs, (n for n, x in enumerate(theirs.values) if x.order))
    is_scaled = losses != list(theirs.results.values())
    parting = Search(theirs, ours, their_gradients, our_gradients, 1).formula(
        has_wrong_results=False, but_for_a_factor=is_scaled
    )
    if parting is None or parting.theirs is None or parting.only_in == "torch":
        return None
    # It is no fault that the sides add up their micro-batches in different places, or fuse their weights.
    their_value = theirs.values[parting.theirs]
    size = their_value.size
    is_of_a_weight = any(x.sources == WEIGHTS and x.size == size for x in theirs.values)
    is_fused = is_of_a_weight and (parting.ours is None or ours.values[parting.ours].size != size)
    if their_value.action == "sum" or is_fused:
        return None
    return explain.located(finding, theirs, ours, parting)
