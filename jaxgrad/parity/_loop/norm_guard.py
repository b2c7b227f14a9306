"""What follows from the 1e-6 that torch's clipping adds to the norm, and that optax's does not.

    torch:  gradient * limit / (norm + 1e-6)
    optax:  gradient * limit / norm

So the port's clipped gradients may be larger than torch's, by the *share* `1e-6 / norm`. Where that share is
negligible, it is followed into the optimizer's moments and from there into the update. What it makes of each
element is that element's *leeway*, which the judge allows on top of its own rule.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxgrad.parity._io.fields import Arrays, WatchedStep
from jaxgrad.parity._judge.elementwise import magnitudes, ordinary
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import FLOOR, Clipping
from jaxgrad.parity._loop.causes import FIRST_MOMENTS
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.gradient_factors import SQUARES, factor_in_any, grouped, weight_in
from jaxgrad.parity._loop.run import TorchStep


def _shares_in(phase: WatchedStep) -> dict[str, float]:
    """Return the guard's share of the norm, for each gradient that torch has clipped in this phase."""
    norms = [float(wide(seen.real)) for seen in phase.clipped_from]
    norms = [norm for norm in norms if 0 < norm < math.inf]
    if not norms and phase.losses:
        return {}
    shrinking = {}
    for name, grad in phase.grads.items():
        if 0 < phase.norms.get(name, 0) < math.inf:
            shrinking[name] = float(np.linalg.norm(wide(grad))) / phase.norms[name]
    groups = grouped({name: x for name, x in shrinking.items() if abs(x - 1) > FLOOR})
    shares: dict[str, float] = {}
    for group in groups:
        own_norms = norms  # One group may have been clipped several times, as after each micro-batch.
        total = math.hypot(*(phase.norms[name] for name in group))
        if not norms:  # A recording of version 3 or less has neither the losses nor the clipped norms.
            own_norms = [total]
        elif len(groups) >= len(norms):
            own_norms = [norms[np.abs(np.log(np.divide(norms, total))).argmin()]]
        shares |= dict.fromkeys(group, sum(Clipping.GUARD / norm for norm in own_norms))
    return shares


def _with_weight_decay(phase: WatchedStep, name: str) -> np.ndarray:
    """Return the gradient as the optimizer's moments take it in."""
    group = phase.groups[name]
    gradient = wide(phase.grads[name])
    if group.get("decoupled_weight_decay"):
        return gradient
    decay = float(group.get("weight_decay") or 0) * wide(phase.before[name])
    return gradient - decay if group.get("maximize") else gradient + decay


def _shifted_moments(earlier: Arrays, phase: WatchedStep, name: str, share: float) -> Arrays:
    """Return how far each known moment is from torch's after this phase, given how far it was before."""
    group = phase.groups[name]
    shift = share * wide(phase.grads[name])
    shifts = {}
    for slot, moment in phase.state.get(name, {}).items():
        weight = weight_in(phase, name, slot)
        if weight is None or moment.shape != shift.shape or np.iscomplexobj(shift):
            continue
        taken_in = 2 * shift * _with_weight_decay(phase, name) if slot in SQUARES else shift
        decay = {"sum": 1.0, "momentum_buffer": group.get("momentum", 0)}.get(slot, 1 - weight)
        shifts[slot] = decay * earlier.get(slot, 0) + weight * taken_in
    return shifts


def _shift_of_update(moments: Arrays, phase: WatchedStep, name: str, share: float) -> np.ndarray:
    """An update is a first moment, or else the gradient, over the root of a second moment if there is one."""
    update = wide(phase.after[name]) - wide(phase.before[name])
    factors = []
    for slot, shift in moments.items():
        factors.append((shift / 2 if slot in SQUARES else shift, wide(phase.state[name][slot])))
    if moments.keys().isdisjoint(FIRST_MOMENTS) or phase.groups[name].get("nesterov"):
        factors.append((share * wide(phase.grads[name]), _with_weight_decay(phase, name)))
    with np.errstate(all="ignore"):
        parts = [np.nan_to_num(update * shift / value, posinf=0, neginf=0) for shift, value in factors]
    return np.sum([magnitudes(folded(part)) for part in parts], axis=0)


class Leeways:
    """Works out the leeway of a result of this loop. That takes a while, so ask only if it differs."""

    def __init__(self, loop: Sequence[WatchedStep]) -> None:
        self._loop = loop
        self._shares: dict[int, dict[str, float]] = {}

    def _negligible_shares(self, index: int) -> dict[str, float]:
        if index not in self._shares:
            shares = _shares_in(self._loop[index]).items()
            self._shares[index] = {name: share for name, share in shares if share <= Clipping.NEGLIGIBLE}
        return self._shares[index]

    def _largest_share(self, name: str, step: TorchStep) -> float:
        shares = [self._negligible_shares(index) for index in range(step.span.stop)]
        if any(name in phase.groups for phase in self._loop):
            return max(one.get(name, 0.0) for one in shares)
        # No optimizer steps a target network, but it follows one that is stepped.
        return max((share for one in shares[step.span.start :] for share in one.values()), default=0.0)

    def _followed(self, name: str, step: TorchStep) -> tuple[Arrays, list[np.ndarray]]:
        """Return the shifts of the known moments at the end of the step, and those of its updates."""
        moments: Arrays = {}
        updates = []
        for index, phase in enumerate(self._loop[: step.span.stop]):
            if name not in phase.grads or phase.skipped:
                continue
            share = self._negligible_shares(index).get(name, 0.0)
            moments = _shifted_moments(moments, phase, name, share)
            if index in step.span:
                updates.append(_shift_of_update(moments, phase, name, share))
        return moments, updates

    def of(self, key: Key, reference: Measured, step: TorchStep) -> np.ndarray | None:
        """Return the leeway of each element, or None if no negligible guard has reached this result."""
        if key.kind not in (Kind.STATE, Kind.UPDATE, Kind.AVERAGE) or key.slot == "step":
            return None
        share = self._largest_share(key.name, step)
        if not share or not reference.value.size:
            return None
        moments, updates = self._followed(key.name, step)
        if key.slot in moments:
            return magnitudes(folded(moments[key.slot]))
        sizes = magnitudes(reference.value)
        # An element may be what is left of terms that cancel, and those have the typical size.
        typical = float(np.median(ordinary(reference, sizes)))
        if key.kind is not Kind.UPDATE:  # Its formula is unknown, and it may hold squares.
            return np.asarray(2 * share * (sizes + typical))
        has_unknown_slots = step.whole.state.get(key.name, {}).keys() - {"step", *moments}
        if has_unknown_slots or not updates:
            updates.append(share * sizes)
        return np.asarray(np.sum(updates, axis=0) + share * typical)


@dataclasses.dataclass(frozen=True)
class MissingGuard:
    """The port lacks the guard, and torch has clipped so small a norm that this matters."""

    share: float = dataclasses.field(compare=False)
    advice = "Clip with `optim.clip_grad_norm`."

    def __str__(self) -> str:
        return (
            f"The clipped gradient is torch's times {1 + self.share:.6g}, since torch adds 1e-6 to the norm "
            f"that it divides by, which is only {Clipping.GUARD / self.share:.3g} here. "
            "`optim.clip_grad_norm` adds it too."
        )


def missing_guard(step: MeasuredStep, key: Key) -> MissingGuard | None:
    """Return the cause, if it accounts for the factor between the two sides' gradients."""
    if key.kind not in (Kind.STATE, Kind.UPDATE):
        return None
    share = _shares_in(step.jax.torch.whole).get(key.name, 0.0)
    if share <= Clipping.NEGLIGIBLE or (factor := factor_in_any(step, key.name)) is None:
        return None
    return MissingGuard(share) if math.isclose(factor - 1, share, rel_tol=Clipping.SAME_SHARE) else None
