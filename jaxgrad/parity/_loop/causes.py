"""What the difference in a watched step looks like: another rate, another `eps`, a factor, and so on.

Each candidate is fitted to the *gap*, which is JAX's result minus torch's. If the port has twice torch's
learning rate, the gap is a multiple of torch's own step. If it lacks weight decay, the gap is a multiple of
the weight. A cause is stated only where applying it removes the difference.

Two tensors that are wrong in the same way have causes that `are_alike`, and the report names it once.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import Explaining, Watching
from jaxgrad.parity._judge.wording import factor_between
from jaxgrad.parity._loop.run import rate_of

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
ADAMS_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class GradientFactor:
    """JAX's gradients are a multiple of torch's.

    Attributes:
        factor: That multiple.
        clipping: Their norm before and after torch's clipping, or None if torch did not clip.
        undoes_clipping: The factor takes them back to the first of those.
    """

    factor: float
    clipping: tuple[float, float] | None = dataclasses.field(default=None, compare=False)
    undoes_clipping: bool = False

    @property
    def advice(self) -> str:
        if self.undoes_clipping:
            return "Clip the gradients as torch does."
        return "Compare how the two loops scale their losses, and how they clip their gradients."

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
    """The port's optimizer is as it would be after a gradient of zeros, or after no step at all."""

    advice = (
        "Make the step apply its gradients and keep the optimizer's new state, and look for a stop_gradient."
    )

    def __str__(self) -> str:
        return "The state of the port's optimizer shows no gradient for this parameter."


@dataclasses.dataclass(frozen=True)
class NotStepped:
    """No optimizer of torch's had a gradient for it. `factor` is JAX's change over torch's, if it has one."""

    factor: float | None = dataclasses.field(compare=False)
    advice = "Compare how the two loops change this tensor outside their optimizers."

    def __str__(self) -> str:
        pattern = "" if self.factor is None else f"The change is torch's times {self.factor:.4g}. "
        return f"{pattern}No optimizer has stepped it in torch."


@dataclasses.dataclass(frozen=True)
class Skipped:
    """The parameter was not used in this step, and only one side's optimizer has left it out."""

    is_by_torch: bool

    @property
    def advice(self) -> str:
        if self.is_by_torch:
            return "Do not step a parameter that the loss does not use."
        return "Step this parameter even if its gradient is zero."

    def __str__(self) -> str:
        if self.is_by_torch:
            return (
                "torch has skipped this parameter, since it had no gradient, and JAX has stepped it with a "
                "gradient of zeros. Pass `zero_is_missing=True` to `port.resume`, or `active=` to the update "
                "of an optimizer from `jaxgrad.optim`. If no step uses it, `optax.set_to_zero` does too."
            )
        return (
            "torch has stepped this parameter with a gradient of zeros, and JAX has left it as it was. Leave "
            "it out of `zero_is_missing=`, and keep it `active`."
        )


@dataclasses.dataclass(frozen=True)
class OtherRate:
    """JAX's step is a multiple of torch's.

    Attributes:
        factor: That multiple. It is infinite if torch's rate is 0.
        torch_rate: As its optimizer has it.
        jax_rate: Likewise, or None if it cannot be read.
        may_be_gradient: Nothing has shown that the gradients agree.
    """

    factor: float
    torch_rate: float = dataclasses.field(compare=False)
    jax_rate: float | None = dataclasses.field(compare=False)
    may_be_gradient: bool = dataclasses.field(default=False, compare=False)

    @property
    def advice(self) -> str:
        if self.may_be_gradient:
            return "Compare the learning rates, and how the two loops scale and add up their gradients."
        return "Compare the learning rates."

    def __str__(self) -> str:
        if self.factor == math.inf:
            return "torch's learning rate is 0 in this step, and the port has moved. Compare the schedules."
        times = f"The step is torch's times {self.factor:.4g}"
        if self.jax_rate is not None:
            rates = f"It is {self.torch_rate:.6g} in torch, and {self.jax_rate:.6g} in JAX."
            return f"{times}: another learning rate. {rates}"
        text = (
            f"{times}, which a learning rate of {self.factor * self.torch_rate:.4g} would give. torch has "
            f"{self.torch_rate:.6g}."
        )
        if self.may_be_gradient:
            text += " No state shows the gradients' size, which may differ instead, as by clipping."
        return text


@dataclasses.dataclass(frozen=True)
class OtherBeta:
    """`index` is 1 for the first moment, and 2 for the second."""

    index: int
    torch_beta: float
    jax_beta: float

    @property
    def advice(self) -> str:
        return f"Give the port's optimizer torch's beta{self.index}, which is {self.torch_beta:g}."

    def __str__(self) -> str:
        setting = f"beta{self.index}={self.jax_beta:g}"
        return f"That is Adam's moment with {setting}, where torch has {self.torch_beta:g}."


@dataclasses.dataclass(frozen=True)
class OtherEps:
    torch_eps: float
    jax_eps: float

    @property
    def advice(self) -> str:
        return f"Give the port's optimizer torch's eps, which is {self.torch_eps:g}."

    def __str__(self) -> str:
        return f"That is Adam's step with eps={self.jax_eps:.2g}, where torch has {self.torch_eps:g}."


@dataclasses.dataclass(frozen=True)
class OtherWeightDecay:
    share_of_weight: float
    advice = "Compare the weight decay, and which parameters have it."

    def __str__(self) -> str:
        more = "less" if self.share_of_weight > 0 else "more"
        share = self.share_of_weight
        return f"The difference is {share:.3g} times the weight: the port has {more} weight decay."


@dataclasses.dataclass(frozen=True)
class DecayInGradient:
    """JAX's gradient is torch's plus `share_of_weight` times the weight."""

    share_of_weight: float
    advice = "Compare the weight decay: Adam and SGD add theirs to the gradient, and AdamW does not."

    def __str__(self) -> str:
        sign = "plus" if self.share_of_weight > 0 else "minus"
        share = abs(self.share_of_weight)
        return f"The port's moments have taken in torch's gradient {sign} {share:.3g} times the weight."


OfGradient = GradientFactor | NoGradient | DecayInGradient
Cause = OfGradient | NotStepped | Skipped | OtherRate | OtherBeta | OtherEps | OtherWeightDecay


def are_alike(first: Cause, second: Cause) -> bool:
    """Return whether they differ by no more than a fit may leave, as over several updates in one step."""
    if type(first) is not type(second):
        return False
    for field in dataclasses.fields(first):
        a, b = getattr(first, field.name), getattr(second, field.name)
        if field.compare and not math.isclose(a, b, rel_tol=Explaining.UNEXPLAINED):
            return False
    return True


def _rounded(x: float, digits: int) -> float:
    return float(f"{x:.{digits}g}")


def _norms(step: WatchedStep) -> tuple[float, float]:
    """Return the norm of all gradients before clipping, and as the optimizer got them."""
    names = step.norms.keys() & step.grads.keys()
    stepped = [np.linalg.norm(wide(step.grads[name])) for name in names]
    return float(np.linalg.norm([step.norms[name] for name in names])), float(np.linalg.norm(stepped))


def shrinking_by_clipping(step: WatchedStep) -> float:
    before, after = _norms(step)
    return after / before if before else 1.0


def fit(gap: np.ndarray, direction: np.ndarray) -> float | None:
    """Return the multiple of `direction` that `gap` is, if it is one."""
    gap = wide(gap).ravel()
    direction = wide(direction).ravel()
    if gap.size < 2 or not (np.isfinite(gap).all() and np.isfinite(direction).all() and direction.any()):
        return None
    factor = factor_between(direction, gap)
    left = np.linalg.norm(gap - factor * direction)
    return factor if left < Explaining.UNEXPLAINED * np.linalg.norm(gap) else None


def _is_combination(gap: np.ndarray, directions: Sequence[np.ndarray]) -> bool:
    """Return whether `gap` is a sum of multiples of those directions that have its shape."""
    columns = np.stack([wide(x).ravel() for x in directions if x.shape == gap.shape], axis=1)
    if not (np.isfinite(gap).all() and np.isfinite(columns).all()):
        return False
    columns = columns / np.maximum(np.abs(columns).max(axis=0), np.finfo(float).tiny)
    factors, *_ = np.linalg.lstsq(columns, gap.ravel(), rcond=None)
    return bool(
        np.linalg.norm(gap.ravel() - columns @ factors) < Explaining.UNEXPLAINED * np.linalg.norm(gap)
    )


def is_loss_scale(factor: float) -> bool:
    """Return whether the factor is a large power of two."""
    if not Explaining.LEAST_LOSS_SCALE < factor < math.inf:
        return False
    return abs(math.log2(factor) - round(math.log2(factor))) < Explaining.SAME_POWER


def _is_unchanged(before: float, after: float) -> bool:
    return math.isclose(before, after, rel_tol=Watching.SAME_NORM)


def _other_eps(step: WatchedStep, name: str, gap: np.ndarray) -> float | None:
    """Return the `eps` with which the moments, which both sides share, give the port's step."""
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


def of_skipping(step: WatchedStep, name: str, change: np.ndarray, gap: np.ndarray) -> Skipped | None:
    """`change` is JAX's update of the parameter, and `gap` that of its first result that differs."""
    if name not in step.groups:
        return None
    if name in step.grads:
        return Skipped(is_by_torch=False) if not np.any(step.grads[name]) and not change.any() else None
    # A step without a gradient is made of nothing but the state so far and the weight's decay.
    weight = wide(step.before[name])
    directions = [folded(x) for x in (weight, np.sign(weight), *step.state.get(name, {}).values())]
    is_still = np.array_equal(step.before[name], step.after[name])
    if is_still and gap.shape == directions[0].shape and _is_combination(gap, directions):
        return Skipped(is_by_torch=True)
    return None


def of_moment(
    step: WatchedStep, name: str, slot: str, moment: np.ndarray, gap: np.ndarray
) -> OtherBeta | None:
    """Return the other beta, for one of Adam's moments that differs while the other agrees.

    A moment is `beta * previous + (1 - beta) * sample`. So a change of beta moves it along `sample - moment`.
    """
    index = ADAMS_MOMENTS.index(slot) + 1
    if "betas" not in step.groups[name]:
        return None
    beta = float(step.groups[name]["betas"][index - 1])
    share = fit(gap, folded(wide(step.grads[name]) ** index) - moment)
    if share is None or not 0 <= (jax_beta := _rounded(beta * (1 - share), 5)) < 1 or jax_beta == beta:
        return None
    return OtherBeta(index, beta, jax_beta)


def of_gradients(step: WatchedStep, factor: float) -> GradientFactor | NoGradient:
    """Return what torch's clipping says about a factor on all gradients."""
    if abs(factor) < Explaining.NO_GRADIENT:
        return NoGradient()
    raw, norm = _norms(step)
    if not raw or _is_unchanged(raw, norm):
        return GradientFactor(_rounded(factor, 3))
    return GradientFactor(_rounded(factor, 3), (raw, norm), undoes_clipping=_is_unchanged(raw, factor * norm))


class Known(NamedTuple):
    """What is known of the port's update of one parameter, beside its result.

    Attributes:
        rate: Its learning rate, or None if that cannot be read.
        has_same_gradient: A slot that has taken in the gradient agrees with torch's.
        has_other_moment: Such a slot differs from torch's.
        has_same_moments: Both of Adam's do.
    """

    rate: float | None
    has_same_gradient: bool
    has_other_moment: bool
    has_same_moments: bool


def _other_rate(step: WatchedStep, name: str, by_step: float | None, known: Known) -> OtherRate | None:
    """The gap is `by_step` times torch's update. A rate that can be read has to account for that."""
    torch_rate = rate_of(step, name)
    if by_step is None or not torch_rate:
        return None
    factor = _rounded(1 + by_step, 4)
    if known.rate is None:
        return OtherRate(factor, torch_rate, None, may_be_gradient=not known.has_same_gradient)
    if math.isclose(by_step, known.rate / torch_rate - 1, rel_tol=Explaining.SAME_FACTOR):
        return OtherRate(factor, torch_rate, known.rate)
    return None


def of_update(
    step: WatchedStep, name: str, change: np.ndarray, gap: np.ndarray, known: Known
) -> Cause | None:
    """Return why a parameter's update differs from torch's `change`."""
    by_step = fit(gap, change)
    if name not in step.grads:
        return NotStepped(None if by_step is None else _rounded(1 + by_step, 4))
    if step.groups[name].get("lr") == 0 and not change.any():
        return OtherRate(math.inf, 0.0, known.rate)
    # Any update that is far smaller than torch's leaves a gap that fits, so it has to fit itself too.
    jax_change = change + gap
    is_multiple = not jax_change.any() or fit(jax_change, change) is not None
    if is_multiple and (rate := _other_rate(step, name, by_step, known)) is not None:
        return rate
    if known.has_same_moments and (eps := _other_eps(step, name, gap)) is not None:
        return OtherEps(float(step.groups[name]["eps"]), _rounded(eps, 2))
    if not known.has_other_moment and (by_weight := fit(gap, folded(step.before[name]))) is not None:
        return OtherWeightDecay(_rounded(by_weight, 3))
    return None
