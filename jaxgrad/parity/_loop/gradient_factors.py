"""The factor between the two sides' gradients, parameter by parameter, and the clipping that it shows.

The user's step does not return its gradients. But an optimizer's state takes them in, and so does the step of
plain SGD. If all was equal before, the gap in such a result is a known multiple of the gap in the gradient.

Suppose that torch clips two networks together, and the port clips each alone. Then each network has its own
factor. That is stated only if clipping torch's gradients in those groups, to torch's limit, gives them.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.keys import Kind, state_key, step_key
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._judge.tolerances import Explaining
from jaxgrad.parity._judge.wording import factor_between
from jaxgrad.parity._loop.causes import ADAMS_MOMENTS, DecayInGradient, fit
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.run import rate_of

SQUARES = ("exp_avg_sq", "square_avg", "sum")
Groups = tuple[tuple[str, ...], ...]


def weight_in(watched: WatchedStep, name: str, slot: str | None) -> float | None:
    """Return the weight with which the slot takes in the gradient, or its square. None is the update."""
    group = watched.groups[name]
    is_sgd = group.get("dampening") == 0
    if slot is None:
        return -rate_of(watched, name) if is_sgd and not group.get("momentum") else None
    if slot == "sum" or (slot == "momentum_buffer" and is_sgd):
        return 1.0
    decays = dict(zip(ADAMS_MOMENTS, group.get("betas", ()), strict=False))
    decays["square_avg"] = group.get("alpha", group.get("rho"))
    decay = decays.get(slot)
    return None if decay is None else 1 - float(decay)


def _gap(step: MeasuredStep, name: str, slot: str | None) -> np.ndarray | None:
    """Return JAX's result minus torch's, or None if one side lacks it."""
    watched = step.jax.torch.whole
    number = step.jax.torch.number
    key = step_key(Kind.UPDATE, name, number) if slot is None else state_key(name, slot, number)
    if (in_jax := step.jax_results.get(key)) is None:
        return None
    if slot is None:
        real, exact = step.torch_results[key].value, step.torch_results[key].exact
    else:
        real = folded(watched.state[name][slot])
        exact = None if watched.float64 is None else watched.float64.state[name][slot]
    if in_jax.value.shape != real.shape:
        return None
    if exact is None or in_jax.exact is None:
        return in_jax.value - wide(real)
    return in_jax.exact - wide(exact)


def _is_stepped_once(watched: WatchedStep, name: str) -> bool:
    """Of several updates, only the last one's gradient is known."""
    return name in watched.grads and sum(name in names for names in watched.optimizers) == 1


def decay_in_gradient(step: MeasuredStep, name: str, slot: str) -> DecayInGradient | None:
    """Return the multiple of the weight that this slot shows only one side to add to its gradient."""
    watched = step.jax.torch.whole
    share = weight_in(watched, name, slot) if _is_stepped_once(watched, name) else None
    gap = _gap(step, name, slot) if share else None
    weight = folded(wide(watched.before[name]))
    if not share or gap is None or gap.shape != weight.shape:
        return None
    multiple = fit(gap, weight)
    return None if multiple is None else DecayInGradient(multiple / share)


def factor_in(step: MeasuredStep, name: str, slot: str | None) -> float | None:
    """Return JAX's gradient over torch's, if this slot, or else the update, shows that it is a multiple."""
    watched = step.jax.torch.whole
    if not _is_stepped_once(watched, name):
        return None
    share = weight_in(watched, name, slot)
    gap = _gap(step, name, slot) if share else None
    if share is None or gap is None or not np.isfinite(gap).all():
        return None
    power = 2 if slot in SQUARES else 1
    taken_in = share * folded(wide(watched.grads[name]) ** power)
    if gap.shape != taken_in.shape or not taken_in.any():
        return None
    excess = factor_between(taken_in, gap)
    # A gap that is only rounding has no direction.
    allowed = Explaining.UNEXPLAINED * np.linalg.norm(gap) + Explaining.SAME_GRADIENT * np.linalg.norm(
        taken_in
    )
    if np.linalg.norm(gap - excess * taken_in) > allowed:
        return None
    return 1 + excess if power == 1 else math.sqrt(max(1 + excess, 0))


def factor_in_any(step: MeasuredStep, name: str) -> float | None:
    for slot in (*step.jax.torch.whole.state.get(name, {}), None):
        if (factor := factor_in(step, name, slot)) is not None:
            return factor
    return None


def _in_words(groups: Groups) -> str:
    if len(groups) == 1:
        return "all of these gradients together"
    if all(len(group) == 1 for group in groups):
        return "each gradient by its own norm"
    return f"{len(groups)} groups apart ({listed(map(listed, groups), '; ')})"


@dataclasses.dataclass(frozen=True)
class OtherClipping:
    """Both sides clip to one limit, but they take the norms of other groups of gradients."""

    torch_groups: Groups
    jax_groups: Groups
    limit: float

    @property
    def advice(self) -> str:
        return (
            "Clip the gradients together."
            if len(self.torch_groups) == 1
            else "Clip the gradients in torch's groups."
        )

    def __str__(self) -> str:
        if len(self.torch_groups) == 1:
            how = "Clip the gradients of all networks as one tree, before you hand them to the optimizers."
        else:
            how = "Clip each of torch's groups by itself, as with one clipping chain for each."
        return (
            f"The clipping differs: torch clips {_in_words(self.torch_groups)}, and the port's are those of "
            f"clipping {_in_words(self.jax_groups)}, to the same norm of {self.limit:.4g}. {how}"
        )


def grouped(shrinking: Mapping[str, float]) -> Groups:
    """Return the parameters whose gradients have shrunk by the same factor, in the model's order."""
    groups: dict[float, list[str]] = {}
    for name, factor in shrinking.items():
        alike = (x for x in groups if math.isclose(x, factor, rel_tol=Explaining.SAME_CLIPPING))
        groups.setdefault(next(alike, factor), []).append(name)
    return tuple(map(tuple, groups.values()))


def _is_clipped_to(limit: float, norms: list[float], shrinking: float) -> bool:
    """Gradients that have kept their size may be several groups, each of which is below the limit."""
    if math.isclose(shrinking, 1, rel_tol=Explaining.SAME_CLIPPING):
        return max(norms) <= limit * (1 + Explaining.SAME_FACTOR)
    return shrinking < 1 and math.isclose(
        shrinking * math.hypot(*norms), limit, rel_tol=Explaining.SAME_FACTOR
    )


def other_clipping(step: MeasuredStep, phase: WatchedStep) -> OtherClipping | None:
    """Return how the port has grouped this phase's gradients, if that accounts for all of their factors."""
    if not phase.clipped_from:
        return None
    faint = Explaining.FAINT * math.hypot(*phase.norms.values())
    names = [name for name in phase.grads if phase.norms.get(name, 0) > faint]
    in_torch = {}
    in_jax = {}
    for name in names:
        if (factor := factor_in_any(step, name)) is None:
            return None
        in_torch[name] = float(np.linalg.norm(wide(phase.grads[name]))) / phase.norms[name]
        in_jax[name] = factor * in_torch[name]
    torch_groups = grouped(in_torch)
    jax_groups = grouped(in_jax)
    if torch_groups == jax_groups:
        return None
    clipped = min(torch_groups, key=lambda group: in_torch[group[0]])
    limit = in_torch[clipped[0]] * math.hypot(*(phase.norms[name] for name in clipped))
    for group in jax_groups:
        if not _is_clipped_to(limit, [phase.norms[name] for name in group], in_jax[group[0]]):
            return None
    return OtherClipping(torch_groups, jax_groups, limit)
