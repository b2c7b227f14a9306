"""What a difference in a watched step looks like. A cause is stated only where applying it removes that."""

import math

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.findings import factor_between
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import FLOOR, Explaining

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Of all gradients: as the backward pass left them, and as the optimizer got them."""
    names = step["norms"].keys() & step["grads"].keys()
    stepped = [np.linalg.norm(wide(step["grads"][name])) for name in names]
    return float(np.linalg.norm([step["norms"][name] for name in names])), float(np.linalg.norm(stepped))


def _fit(gap: np.ndarray, direction: np.ndarray) -> float | None:
    """The multiple of `direction` that `gap` is, if it is one."""
    gap = wide(gap).ravel()
    direction = wide(direction).ravel()
    if gap.size < 2 or not (np.isfinite(gap).all() and np.isfinite(direction).all() and direction.any()):
        return None
    factor = factor_between(direction, gap)
    left = np.linalg.norm(gap - factor * direction)
    return factor if left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def is_loss_scale(factor: float) -> bool:
    """A large power of two."""
    if not Explaining.LEAST_LOSS_SCALE < factor < math.inf:
        return False
    return abs(math.log2(factor) - round(math.log2(factor))) < Explaining.SAME_POWER


def _is_unchanged(before: float, after: float) -> bool:
    """But for a loss scaler."""
    return math.isclose(before, after, rel_tol=Explaining.SAME_POWER) or (
        after > 0 and is_loss_scale(before / after)
    )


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
    """The candidates for a factor on all gradients."""
    raw, norm = _norms(step)
    if not raw or _is_unchanged(raw, norm):
        return "torch did not clip here. Look for a factor on the loss, or for clipping in the port."
    if _is_unchanged(raw, factor * norm):
        return "That is their size before torch's clipping, which the port lacks."
    return f"Their norm is {norm:.4g} after torch's clipping, and {factor * norm:.4g} in the port."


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
