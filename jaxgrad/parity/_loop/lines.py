"""The line at which the gradients of a watched step part: in the loss, or else in its backward pass."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxgrad.parity._cause import explain, sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._float64.interpreter import Pair
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import with_hint
from jaxgrad.parity._judge.tolerances import FLOOR, Explaining, Locating
from jaxgrad.parity._loop.causes import is_loss_scale


def _number(trace: Trace, number: int) -> float:
    sketch = trace.values[number].sketch
    return math.nan if sketch is None else float(sketch.numbers[-1])


def _last_of(trace: Trace, numbers: Iterable[int]) -> list[int]:
    """Those that none of the others is computed from."""
    chosen = set(numbers)
    used: set[int] = set()
    for number in reversed(range(len(trace.values))):
        if number in chosen or number in used:
            used.update(trace.values[number].parents)
    return sorted(chosen - used)


def _unscaled(trace: Trace, loss: int) -> int:
    """The loss before a loss scaler multiplied it."""
    value = trace.values[loss]
    for parent in value.parents:
        before = _number(trace, parent)
        if trace.values[parent].is_activation and before and is_loss_scale(_number(trace, loss) / before):
            return parent
    return loss


def _total(trace: Trace, losses: list[int]) -> int:
    """One value for the sum of the losses, which accumulation never computes."""
    total = np.array(sum(_number(trace, loss) for loss in losses))
    sketch = sketches.sketch(total, sketches.in_order(total))
    return trace.add(
        dataclasses.replace(trace.values[losses[-1]], parents=tuple(losses), action="sum", sketch=sketch)
    )


def with_line(
    finding: Finding, theirs: Trace, ours: JaxTrace, arguments: list[Pair], factor: float | None
) -> Finding | None:
    """`factor` is the one between the two sides' gradients, if there is one. None if nothing was learned."""
    scalars = [n for n, x in enumerate(ours.values) if x.is_activation and not x.order and not x.shape]
    our_losses = _last_of(ours, (n for n in scalars if "float" in ours.values[n].dtype))
    our_gradients = _last_of(ours, ours.in_backward_pass)
    if not theirs.results or not our_losses:
        return None
    ours.evaluate(arguments, our_losses + our_gradients, largest=Locating.LARGEST_WATCHED)
    losses = [_unscaled(theirs, loss) for loss in theirs.results.values()]
    total = _total(theirs, losses)
    expected = _number(theirs, total)
    # A step may compute other numbers too, such as an accuracy. The nearest one counts.
    totals = [*(_number(ours, n) for n in our_losses), sum(_number(ours, n) for n in our_losses)]
    actual = min(totals, key=lambda x: abs(x - expected))
    is_scaled = losses != list(theirs.results.values())
    if not math.isclose(actual, expected, rel_tol=FLOOR / 64):
        is_clear = len(our_losses) in (1, len(losses))
        actual = totals[-1] if is_clear else math.nan
        finding = with_hint(
            finding, f"The loss is {expected:.9g} in torch, and {actual:.9g} in JAX." * is_clear
        )
        parting = Search(theirs, ours, [total], our_losses, 0).formula()
        count = len(losses)
        is_by_count = count > 1 and np.isclose(actual, [expected * count, expected / count], FLOOR, 0).any()
        sides = ((theirs, parting.theirs), (ours, parting.ours)) if parting else ()
        is_in_the_total = all(n is None or not trace.values[n].shape for trace, n in sides)
        if parting and is_in_the_total and is_by_count:
            if factor is None or not math.isclose(factor, actual / expected, rel_tol=Explaining.SAME_FACTOR):
                return with_hint(
                    finding, "A later factor on the gradients, or clipping, may make up for that."
                )
            finding = with_hint(
                finding,
                f"The losses of the {count} micro-batches agree: one side sums them, and the other "
                "takes their mean.",
            )
        if parting is not None:
            return explain.located(finding, theirs, ours, parting)
    their_gradients = _last_of(theirs, (n for n, x in enumerate(theirs.values) if x.order))
    search = Search(theirs, ours, their_gradients, our_gradients, 1)
    parting = search.formula(has_wrong_results=False, but_for_a_factor=is_scaled)
    return parting and explain.located(finding, theirs, ours, parting)
