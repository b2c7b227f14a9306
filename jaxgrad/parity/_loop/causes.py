"""What the difference in a watched step looks like: another rate, another `eps`, a factor, and so on.

Each candidate is fitted to the *gap*, which is JAX's result minus torch's. If the port has twice torch's
learning rate, the gap is a multiple of torch's own step. If it lacks weight decay, the gap is a multiple of
the weight. A cause is stated only where applying it removes the difference.

A `Cause` keeps only the digits that a report shows. So two tensors that are wrong in the same way have equal
causes, and the report names it once.
"""

import dataclasses
import math

import numpy as np

from jaxgrad.parity._io.fields import Seen, WatchedStep
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import FLOOR, RESOLUTION, Explaining
from jaxgrad.parity._judge.wording import factor_between
from jaxgrad.parity._loop.scalars import Estimate, torch_estimate

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")


@dataclasses.dataclass(frozen=True)
class GradientFactor:
    """JAX's gradients are a multiple of torch's.

    Attributes:
        factor: That multiple.
        clipping: Their norm before and after torch's clipping, or None if torch did not clip.
        undoes_clipping: The factor takes them back to the first of those.
    """

    factor: float
    clipping: tuple[float, float] | None = None
    undoes_clipping: bool = False

    def __str__(self) -> str:
        if self.clipping is None:
            return "torch did not clip here. Look for a factor on the loss, or for clipping in the port."
        if self.undoes_clipping:
            return "That is their size before torch's clipping, which the port lacks."
        before, after = self.clipping
        return (
            f"torch has clipped their norm from {before:.4g} to {after:.4g}. Compare the loss, and the limit."
        )


@dataclasses.dataclass(frozen=True)
class NoGradient:
    """The parameter has changed without a gradient. `factor` is JAX's change over torch's, if it has one."""

    factor: float | None

    def __str__(self) -> str:
        pattern = "" if self.factor is None else f"The change is torch's times {self.factor:.4g}. "
        return f"{pattern}torch's optimizer had no gradient for it: look for an average or the like."


@dataclasses.dataclass(frozen=True)
class OtherRate:
    factor: float
    torch_rate: float
    jax_rate: float

    def __str__(self) -> str:
        return (
            f"The step is torch's times {self.factor:.4g}: another learning rate. "
            f"It is {self.torch_rate:.6g} in torch, and {self.jax_rate:.6g} in JAX."
        )


@dataclasses.dataclass(frozen=True)
class OtherEps:
    torch_eps: float
    jax_eps: float

    def __str__(self) -> str:
        return f"That is Adam's step with eps={self.jax_eps:.2g}, where torch has {self.torch_eps:g}."


@dataclasses.dataclass(frozen=True)
class OtherWeightDecay:
    share_of_weight: float

    def __str__(self) -> str:
        more = "less" if self.share_of_weight > 0 else "more"
        share = self.share_of_weight
        return f"The difference is {share:.3g} times the weight: the port has {more} weight decay."


@dataclasses.dataclass(frozen=True)
class StepFactor:
    """JAX's step is a multiple of torch's, for a reason that the step alone does not show."""

    factor: float
    may_be_rate: bool
    may_be_weight_decay: bool

    def __str__(self) -> str:
        candidates = []
        if self.may_be_rate:
            candidates.append("the learning rate")
        if self.may_be_weight_decay:
            candidates.append("the weight decay")
        candidates += ["a factor on the gradients or on the step", "clipping"]
        return f"The step is torch's times {self.factor:.4g}. Candidates: {', '.join(candidates)}."


Cause = GradientFactor | NoGradient | OtherRate | OtherEps | OtherWeightDecay | StepFactor


def _rounded(x: float, digits: int) -> float:
    return float(f"{x:.{digits}g}")


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Return the norm of all gradients as the backward pass left them, and as the optimizer got them."""
    names = step.norms.keys() & step.grads.keys()
    stepped = [np.linalg.norm(wide(step.grads[name])) for name in names]
    return float(np.linalg.norm([step.norms[name] for name in names])), float(np.linalg.norm(stepped))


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


def norms_of_own_clipping(step: WatchedStep, coarsest: str) -> list[Estimate]:
    """Return the total norm, if the loop's own code has scaled all gradients down to a limit."""
    raw, norm = _norms(step)
    for name in step.norms.keys() & step.grads.keys():
        own = float(np.linalg.norm(wide(step.grads[name])))
        if not math.isclose(own * raw, step.norms[name] * norm, rel_tol=RESOLUTION, abs_tol=FLOOR * raw):
            return []
    # A limit is a short decimal. A division by the number of micro-batches or tokens ends anywhere.
    is_at_a_limit = math.isclose(norm, _rounded(norm, 2), rel_tol=16 * FLOOR)
    return [torch_estimate(Seen(np.array(raw)), False, coarsest)] if is_at_a_limit else []


def _other_eps(step: WatchedStep, name: str, gap: np.ndarray) -> float | None:
    """Return the `eps` with which torch's own moments give the port's step, if there is one."""
    state = (step.float64 or step).state.get(name, {})
    group = step.groups[name]
    if not {"step", "exp_avg", "exp_avg_sq"} <= state.keys() or not {"betas", "eps"} <= group.keys():
        return None
    if state["exp_avg"].shape != step.before[name].shape or gap.size < 2:
        return None
    count = float(np.asarray(state["step"]))
    beta1, beta2 = map(float, group["betas"])
    with np.errstate(all="ignore"):
        numerator = -float(group["lr"]) * wide(np.asarray(state["exp_avg"])) / (1 - beta1**count)
        root = np.sqrt(wide(np.asarray(state["exp_avg_sq"])) / (1 - beta2**count))
        torch_change = numerator / (root + group["eps"])
        estimates = (numerator / (torch_change + gap) - root)[np.abs(gap) >= np.abs(gap).max() / 2]
        eps = float(np.median(estimates)) if estimates.size else math.nan
        left = np.linalg.norm(np.nan_to_num(numerator / (root + eps) - torch_change) - gap)
    return eps if eps >= 0 and left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def gradient_factor(step: WatchedStep, key: Key, expected: np.ndarray, gap: np.ndarray) -> float | None:
    """Return JAX's gradient over torch's, if this result shows that it is a multiple.

    The first moment takes in the gradient, so it shows a factor that Adam hides. Plain SGD's step does too.
    """
    name = key.name
    # Of several updates, only the last one's gradient is known.
    update_count = sum(name in names for names in step.optimizers)
    if name not in step.grads or update_count != 1:
        return None
    excess = None
    if key.slot in FIRST_MOMENTS:
        beta, *_ = step.groups[name].get("betas", (0,))
        excess = _fit(gap, (1 - float(beta)) * folded(step.grads[name]))
    elif key.kind is Kind.UPDATE and not step.state.get(name):
        excess = _fit(gap, expected)
    return None if excess is None else 1 + excess


def of_gradients(step: WatchedStep, factor: float) -> GradientFactor:
    """Return what torch's clipping says about a factor on all gradients."""
    raw, norm = _norms(step)
    if not raw or _is_unchanged(raw, norm):
        return GradientFactor(_rounded(factor, 5))
    return GradientFactor(_rounded(factor, 5), (raw, norm), undoes_clipping=_is_unchanged(raw, factor * norm))


def of_update(
    step: WatchedStep, name: str, change: np.ndarray, gap: np.ndarray, jax_rate: float | None
) -> Cause | None:
    """Return why a parameter's update differs from torch's `change`. `jax_rate` is None if it is unknown."""
    by_step = _fit(gap, change)
    factor = None if by_step is None else _rounded(1 + by_step, 4)
    if name not in step.grads:
        return NoGradient(factor)

    torch_rate = float(step.groups[name].get("lr") or 0)
    rate_ratio = math.nan
    if jax_rate is not None and torch_rate > 0:
        rate_ratio = jax_rate / torch_rate
        if by_step is not None and math.isclose(by_step, rate_ratio - 1, rel_tol=Explaining.SAME_FACTOR):
            return OtherRate(_rounded(1 + by_step, 4), _rounded(torch_rate, 6), _rounded(jax_rate, 6))
    if (eps := _other_eps(step, name, gap)) is not None:
        return OtherEps(float(step.groups[name]["eps"]), _rounded(eps, 2))

    is_same_rate = math.isclose(rate_ratio, 1, rel_tol=FLOOR)
    by_weight = _fit(gap, folded(step.before[name]))
    if by_weight is not None and (factor is None or is_same_rate):
        return OtherWeightDecay(_rounded(by_weight, 3))
    if factor is None:
        return None
    return StepFactor(factor, may_be_rate=not is_same_rate, may_be_weight_decay=by_weight is not None)
