"""The likely cause of a difference in a watched step, where a simple relation accounts for most of it."""

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import Explaining


def _fit(gap: np.ndarray, *directions: np.ndarray) -> np.ndarray | None:
    """The multiples of `directions` that add up to `gap`."""
    basis = np.stack([wide(x).ravel() for x in directions], 1)
    gap = wide(gap).ravel()
    sizes = np.linalg.norm(basis, axis=0)
    if (
        gap.size <= len(directions)
        or not np.isfinite(gap).all()
        or not np.all((sizes > 0) & np.isfinite(sizes))
    ):
        return None
    found = np.linalg.lstsq(basis / sizes, gap)[0] / sizes
    return (
        found.real
        if np.linalg.norm(gap - basis @ found) < Explaining.UNEXPLAINED * np.linalg.norm(gap)
        else None
    )


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Of all gradients: as the backward pass left them, and as the optimizer got them."""
    names = step["norms"].keys() & step["grads"].keys()
    stepped = [np.linalg.norm(wide(step["grads"][name])) for name in names]
    return float(np.linalg.norm([step["norms"][name] for name in names])), float(np.linalg.norm(stepped))


def _is_unchanged(ratio: float) -> bool:
    """But for a loss scaler, which divides by a large power of two."""
    power = np.log2(ratio) if ratio > 0 else np.nan
    return bool(abs(power - np.rint(power)) < 1e-3 and (abs(power) < 1e-3 or power < -7))


def of_state(step: WatchedStep, name: str, key: str, gap: np.ndarray) -> str:
    """`gap` is folded. The first moment takes in the gradient, so it shows a factor that Adam hides."""
    if key not in ("exp_avg", "momentum_buffer") or name not in step["grads"]:
        return ""
    gain = 1 - float(step["groups"][name].get("betas", (0,))[0])
    if (found := _fit(gap, gain * folded(step["grads"][name]))) is None:
        return ""
    factor = 1 + found[0]
    (raw, norm) = _norms(step)
    calls = len(step["calls"])
    text = f"The gradients are torch's times {factor:.4g}."
    if calls > 1 and (np.isclose(factor, calls, rtol=0.01) or np.isclose(factor * calls, 1, rtol=0.01)):
        return (
            f"{text} The step has {calls} micro-batches: one side sums them, and the other takes their mean."
        )
    if not raw or _is_unchanged(norm / raw):
        return f"{text} torch did not clip here: look for a factor on the loss, or for clipping in the port."
    if _is_unchanged(factor * norm / raw):
        return f"{text} That undoes torch's clipping, which the port lacks."
    return f"{text} Their norm is {norm:.4g} after torch's clipping, and {factor * norm:.4g} in the port."


def of_update(change: np.ndarray, weight: np.ndarray, gap: np.ndarray, gradients_agree: bool) -> str:
    if (found := _fit(gap, weight)) is not None and _fit(gap, change) is None:
        more = "less" if found[0] > 0 else "more"
        return f"The difference is {found[0]:.3g} times the weight: the port has {more} weight decay."
    if (found := _fit(gap, change)) is not None:
        others = "" if gradients_agree else ", a factor on the gradients, or other clipping"
        return f"The step is torch's times {1 + found[0]:.4g}: another learning rate{others}."
    return ""
