"""Why a watched step differs: what the difference looks like, and the line at which the gradients part.

A cause is stated only where applying it removes the difference.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxgrad.parity._cause import explain, sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import WEIGHTS, Trace
from jaxgrad.parity._float64.interpreter import Pair
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.finding import Finding, factor_between, with_hint
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN, RESOLUTION, Explaining, Locating
from jaxgrad.parity._loop.scalars import Number, their_number

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Return the norm of all gradients as the backward pass left them, and as the optimizer got them."""
    names = step["norms"].keys() & step["grads"].keys()
    stepped = [np.linalg.norm(wide(step["grads"][name])) for name in names]
    return float(np.linalg.norm([step["norms"][name] for name in names])), float(np.linalg.norm(stepped))


def _fit(gap: np.ndarray, direction: np.ndarray) -> float | None:
    """Return the multiple of `direction` that `gap` is, if it is one."""
    gap = wide(gap).ravel()
    direction = wide(direction).ravel()
    if gap.size < 2 or not (np.isfinite(gap).all() and np.isfinite(direction).all() and direction.any()):
        return None
    factor = factor_between(direction, gap)
    left = np.linalg.norm(gap - factor * direction)
    return factor if left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def is_loss_scale(factor: float) -> bool:
    """Return whether the factor is a large power of two."""
    if not Explaining.LEAST_LOSS_SCALE < factor < math.inf:
        return False
    return abs(math.log2(factor) - round(math.log2(factor))) < Explaining.SAME_POWER


def _is_unchanged(before: float, after: float) -> bool:
    """But for a loss scaler."""
    return math.isclose(before, after, rel_tol=Explaining.SAME_POWER) or (
        after > 0 and is_loss_scale(before / after)
    )


def has_clipped(step: WatchedStep) -> bool:
    """Return whether the gradients have shrunk between the backward pass and the optimizer's step."""
    raw, norm = _norms(step)
    return math.isfinite(raw) and raw > norm > 0 and not _is_unchanged(raw, norm)


def norms_of_own_clipping(step: WatchedStep, coarsest: str) -> list[Number]:
    """Return the total norm, if the loop's own code has scaled all gradients down to a limit."""
    raw, norm = _norms(step)
    for name in step["norms"].keys() & step["grads"].keys():
        own = float(np.linalg.norm(wide(step["grads"][name])))
        if not math.isclose(own * raw, step["norms"][name] * norm, rel_tol=RESOLUTION, abs_tol=FLOOR * raw):
            return []
    # A limit is a short decimal. A division by the number of micro-batches or tokens ends anywhere.
    is_at_a_limit = math.isclose(norm, float(f"{norm:.2g}"), rel_tol=16 * FLOOR)
    return [their_number((np.array(raw), None, None), False, coarsest)] if is_at_a_limit else []


def _other_eps(step: WatchedStep, name: str, gap: np.ndarray) -> float | None:
    """Return the `eps` with which torch's own moments give the port's step, if there is one."""
    state = step["twin"]["state"].get(name, {}) if "twin" in step else step["state"].get(name, {})
    group = step["groups"][name]
    if not {"step", "exp_avg", "exp_avg_sq"} <= state.keys() or not {"betas", "eps"} <= group.keys():
        return None
    if state["exp_avg"].shape != step["before"][name].shape or gap.size < 2:
        return None
    count = float(np.asarray(state["step"]))
    beta1, beta2 = map(float, group["betas"])
    with np.errstate(all="ignore"):
        numerator = -float(group["lr"]) * wide(np.asarray(state["exp_avg"])) / (1 - beta1**count)
        root = np.sqrt(wide(np.asarray(state["exp_avg_sq"])) / (1 - beta2**count))
        theirs = numerator / (root + group["eps"])
        estimates = (numerator / (theirs + gap) - root)[np.abs(gap) >= np.abs(gap).max() / 2]
        eps = float(np.median(estimates)) if estimates.size else math.nan
        left = np.linalg.norm(np.nan_to_num(numerator / (root + eps) - theirs) - gap)
    return eps if eps >= 0 and left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def gradient_factor(
    step: WatchedStep, name: str, key: str, expected: np.ndarray, gap: np.ndarray
) -> float | None:
    """The first moment takes in the gradient, so it shows a factor that Adam hides.

    Plain SGD's step does too.
    """
    if name not in step["grads"]:
        return None
    if key in FIRST_MOMENTS:
        beta, *_ = step["groups"][name].get("betas", (0,))
        excess = _fit(gap, (1 - float(beta)) * folded(step["grads"][name]))
    else:
        excess = _fit(gap, expected) if key == "update" and not step["state"].get(name) else None
    return None if excess is None else 1 + excess


def of_gradients(step: WatchedStep, factor: float) -> str:
    """Return the candidates for a factor on all gradients."""
    raw, norm = _norms(step)
    if not raw or _is_unchanged(raw, norm):
        return "torch did not clip here. Look for a factor on the loss, or for clipping in the port."
    if _is_unchanged(raw, factor * norm):
        return "That is their size before torch's clipping, which the port lacks."
    return f"torch has clipped their norm from {raw:.4g} to {norm:.4g}. Compare the loss, and the limit."


def of_update(
    step: WatchedStep, name: str, change: np.ndarray, gap: np.ndarray, our_rate: float | None
) -> str:
    by_step = _fit(gap, change)
    by_weight = _fit(gap, folded(step["before"][name]))
    if name not in step["grads"]:
        pattern = "" if by_step is None else f"The change is torch's times {1 + by_step:.4g}. "
        return f"{pattern}torch's optimizer had no gradient for it: look for an average or the like."
    their_rate = float(step["groups"][name].get("lr") or 0)
    is_known = our_rate is not None and their_rate > 0
    ratio = (our_rate or 0) / their_rate if is_known else math.nan
    if by_step is not None and math.isclose(by_step, ratio - 1, rel_tol=Explaining.SAME_FACTOR):
        return (
            f"The step is torch's times {1 + by_step:.4g}: another learning rate. "
            f"It is {their_rate:.6g} in torch, and {our_rate:.6g} in JAX."
        )
    if (eps := _other_eps(step, name, gap)) is not None:
        return f"That is Adam's step with eps={eps:.2g}, where torch has {step['groups'][name]['eps']:g}."
    if by_weight is not None and (by_step is None or math.isclose(ratio, 1, rel_tol=FLOOR)):
        more = "less" if by_weight > 0 else "more"
        return f"The difference is {by_weight:.3g} times the weight: the port has {more} weight decay."
    if by_step is None:
        return ""
    candidates = ["a factor on the gradients or on the step", "clipping"]
    if by_weight is not None:
        candidates.insert(0, "the weight decay")
    if not math.isclose(ratio, 1, rel_tol=FLOOR):
        candidates.insert(0, "the learning rate")
    return f"The step is torch's times {1 + by_step:.4g}. Candidates: {', '.join(candidates)}."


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
