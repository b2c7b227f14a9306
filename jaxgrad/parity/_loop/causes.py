"""The likely cause of a difference in a watched step, where a simple relation accounts for most of it."""

import math

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.findings import factor_between
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import Explaining

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")


def _fit(gap: np.ndarray, direction: np.ndarray) -> float | None:
    """The multiple of `direction` that `gap` is, if it is one."""
    gap = wide(gap).ravel()
    direction = wide(direction).ravel()
    if gap.size < 2 or not (np.isfinite(gap).all() and np.isfinite(direction).all() and direction.any()):
        return None
    factor = factor_between(direction, gap)
    left = np.linalg.norm(gap - factor * direction)
    return factor if left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Of all gradients: as the backward pass left them, and as the optimizer got them."""
    names = step["norms"].keys() & step["grads"].keys()
    stepped = [np.linalg.norm(wide(step["grads"][name])) for name in names]
    return float(np.linalg.norm([step["norms"][name] for name in names])), float(np.linalg.norm(stepped))


def _is_unchanged(ratio: float) -> bool:
    """But for a loss scaler, which divides by a large power of two."""
    if not ratio > 0:
        return False
    power = round(math.log2(ratio))
    is_power_of_two = abs(math.log2(ratio) - power) < Explaining.SAME_POWER
    return is_power_of_two and (power == 0 or ratio < 1 / Explaining.LEAST_LOSS_SCALE)


def of_state(step: WatchedStep, name: str, key: str, gap: np.ndarray) -> str:
    """`gap` is folded. The first moment takes in the gradient, so it shows a factor that Adam hides."""
    if key not in FIRST_MOMENTS or name not in step["grads"]:
        return ""
    beta, *_ = step["groups"][name].get("betas", (0,))
    excess = _fit(gap, (1 - float(beta)) * folded(step["grads"][name]))
    if excess is None:
        return ""
    factor = 1 + excess
    raw, norm = _norms(step)
    calls = len(step["calls"])
    text = f"The gradients are torch's times {factor:.4g}."
    if calls > 1 and np.isclose(factor, [calls, 1 / calls], rtol=Explaining.SAME_FACTOR).any():
        return (
            f"{text} The step has {calls} micro-batches: one side sums them, and the other takes their mean."
        )
    if not raw or _is_unchanged(norm / raw):
        return f"{text} torch did not clip here: look for a factor on the loss, or for clipping in the port."
    if _is_unchanged(factor * norm / raw):
        return f"{text} That undoes torch's clipping, which the port lacks."
    return f"{text} Their norm is {norm:.4g} after torch's clipping, and {factor * norm:.4g} in the port."


def of_update(change: np.ndarray, weight: np.ndarray, gap: np.ndarray, gradients_agree: bool) -> str:
    by_step = _fit(gap, change)
    if by_step is not None:
        others = "" if gradients_agree else ", a factor on the gradients, or other clipping"
        return f"The step is torch's times {1 + by_step:.4g}: another learning rate{others}."
    by_weight = _fit(gap, weight)
    if by_weight is not None:
        more = "less" if by_weight > 0 else "more"
        return f"The difference is {by_weight:.3g} times the weight: the port has {more} weight decay."
    return ""
