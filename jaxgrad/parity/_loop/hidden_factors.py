"""The assumption that the port's gradients have the size of torch's.

Equal updates do not show that. Clipping removes any factor from the gradients, and so does Adam. Nor does an
equal loss, since the port may scale its gradients afterwards. So the size is assumed at the two places
that can hide it, and one step in which it shows there confirms that:

| Place         | Shown by                                                                    |
|---------------|-----------------------------------------------------------------------------|
| the clipping  | the norm that torch has clipped, or a step in which it has clipped nothing  |
| the optimizer | a slot of its state that has taken in the gradient, or by the step of SGD   |

A norm or a slot that differs is a fault like any other. If neither can be read, the assumption stays open.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxgrad.parity._float64.jaxprs import walk
from jaxgrad.parity._io.fields import AVERAGE, Seen, WatchedStep
from jaxgrad.parity._jax_internals import AnyJaxpr
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.numbers import wide
from jaxgrad.parity._judge.report import listed
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._loop.causes import is_loss_scale
from jaxgrad.parity._loop.run import Optimizer, TorchStep, optimizers_of, stepped_twice
from jaxgrad.parity._loop.whole_step import StepScalars
from jaxgrad.parity._pipeline import Ledger

# The slots of torch's optimizers that a factor on the gradients leaves as they are, or that only count.
_WITHOUT_SIZE = ("step", "step_size", "prev", "eta", "mu", "mu_product", "ax", "acc_delta", AVERAGE)
_BELOW_THE_LIMIT = "watch a step in which torch's limit is so high that it clips nothing"
_ON_UNUSED_STATE = "Nothing in the port's optimizer equals it, and no update has used it. Watch more steps."
_ON_THE_AVERAGE = (
    "Nothing that the step returns as its optimizer equals torch's average. Keep the port's there, as "
    "`optim.ema` and `optim.swa` do, or leave `average=` out of `watch`."
)


def _stepped_norms(phase: WatchedStep) -> dict[str, float]:
    return {
        name: float(np.linalg.norm(wide(phase.grads[name]))) for name in phase.grads if name in phase.norms
    }


def clipped_parameters(phase: WatchedStep) -> list[str]:
    """Return those whose gradient has shrunk, other than by a loss scaler."""
    clipped = []
    for name, after in _stepped_norms(phase).items():
        before = phase.norms[name]
        if 0 < after < (1 - Watching.SAME_NORM) * before < math.inf and not is_loss_scale(before / after):
            clipped.append(name)
    return clipped


def _is_saturated(phase: WatchedStep) -> bool:
    """Return whether clipping by value has left only the signs of the gradients."""
    limits: set[float] = set()
    count = 0
    for grad in phase.grads.values():
        sizes = np.abs(np.asarray(grad)[np.asarray(grad) != 0])
        if sizes.size:
            limits |= {float(sizes.min()), float(sizes.max())}
            count += sizes.size
        if len(limits) > 1:
            return False
    # The gradient of a plain sum has one size too, but clipping leaves both signs.
    return count > 2 and all(
        any((np.asarray(x) * sign > 0).any() for x in phase.grads.values()) for sign in (1, -1)
    )


def _why_scalars_are_hidden(jaxpr: AnyJaxpr) -> str:
    """Return why the port's norms may not be among the scalars that it has shown, or nothing."""
    if jaxpr is None:
        return "cannot be traced. Make it work under jax.jit"
    if any(visit.eqn.primitive.name == "shard_map" for visit in walk(jaxpr)):
        return "may take it inside a shard_map or a pmap. Clip outside of that"
    return ""


def _size_key(parameters: Iterable[str], place: str) -> Key:
    return Key(listed(parameters), f"the size of the gradients before {place}")


class Assumptions:
    """Enters into the ledger what the steps of one loop leave unseen, and what they then show."""

    def __init__(self, ledger: Ledger, loop: Sequence[WatchedStep]) -> None:
        self._ledger = ledger
        self._shared = stepped_twice(loop)
        """Their states have not been kept."""
        self._mapped: set[str] = set()
        self._is_shown: dict[str, bool] = {}
        """For each parameter, whether any step has shown the size of what its optimizer gets."""
        self._is_read: dict[tuple[str, str], bool] = {}
        """For each parameter and slot of torch's, whether the port's has been found in any step."""
        self._update_counts = collections.Counter[str]()

    # Clipping

    def of_clipping(self, phase: WatchedStep, scalars: StepScalars, jaxpr: AnyJaxpr) -> list[Finding]:
        """Return the findings on the norms that torch has clipped in this phase."""
        findings = [scalars.norm(seen) for seen in phase.clipped_from if np.isfinite(wide(seen.real))]
        advice = ""
        if any(finding.status == "fault" for finding in findings):
            if not _has_changed_size(phase):  # An earlier release has noted norms below the limit too.
                findings = []
            elif reason := _why_scalars_are_hidden(jaxpr):
                findings = []
                advice = f"The port's norm cannot be seen, since its step {reason}, or {_BELOW_THE_LIMIT}."
        elif not findings and (_is_saturated(phase) or not _is_seen_through(phase, scalars)):
            advice = (
                "torch has clipped them in a way that the check cannot follow. Clip with `clip_grad_norm_`, "
                f"or {_BELOW_THE_LIMIT}."
            )
        for parameters in phase.optimizers:
            key = _size_key(parameters, "clipping")
            if advice and phase.gradients is None:  # Otherwise those have been compared before clipping.
                self._ledger.assume(key, f"Clipping would hide a factor on them. {advice}")
            else:
                self._ledger.confirm(key)
        return findings

    # The optimizers

    def of_optimizers(
        self, step: TorchStep, torch_results: Iterable[Key], findings: Mapping[Key, Finding]
    ) -> None:
        """`findings` are on those of torch's results that the port has too."""
        watched = step.whole
        if watched.gradients is not None:  # They have been compared themselves.
            return
        self._update_counts.update(name for phase in step.phases for name in phase.grads)
        shown = set()
        for key in torch_results:
            is_read = key in findings
            if key.kind is Kind.UPDATE:
                self._mapped.add(key.name)
            elif key.kind in (Kind.STATE, Kind.AVERAGE):
                entry = key.name, key.slot or AVERAGE
                self._is_read[entry] = self._is_read.get(entry, False) or is_read
                if is_read and entry[1] not in _WITHOUT_SIZE:
                    shown.add(key.name)
        for optimizer in optimizers_of(watched):
            self._of_optimizer(watched, optimizer, shown & optimizer)

    def _of_optimizer(self, watched: WatchedStep, optimizer: Optimizer, shown: set[str]) -> None:
        """`shown` are those of its parameters whose state has been compared."""
        for name in watched.grads:
            if name not in optimizer or name not in self._mapped:
                continue
            # Some states can never be read. The others of the same optimizer stand in for those.
            has_witness = bool(shown) and self._is_unreadable(watched, name)
            is_shown = name in shown or has_witness or self._does_update_show_size(watched, name)
            self._is_shown[name] = self._is_shown.get(name, False) or is_shown

    def _is_unreadable(self, watched: WatchedStep, name: str) -> bool:
        """A factored state has other axes in another layout."""
        shapes = [x.shape for slot, x in watched.state.get(name, {}).items() if slot not in _WITHOUT_SIZE]
        return watched.before[name].shape not in shapes

    def _does_update_show_size(self, watched: WatchedStep, name: str) -> bool:
        """SGD's does. A rule that remembers no size either shows a factor at once, or ignores it."""
        is_sgd = "dampening" in watched.groups[name]
        remembers = name in self._shared or any(x not in _WITHOUT_SIZE for x in watched.state.get(name, {}))
        return is_sgd or not remembers

    def close(self) -> None:
        """Enter what no step has shown. That takes one line for each reason, and not one for each tensor."""
        unread: dict[str, list[str]] = collections.defaultdict(list)
        for (name, slot), is_read in self._is_read.items():
            if not is_read and (slot == AVERAGE or slot not in _WITHOUT_SIZE):
                unread[slot].append(name)
        if averaged := unread.pop(AVERAGE, None):
            self._ledger.assume(Key(listed(averaged), "the average"), _ON_THE_AVERAGE)
        if hidden := [name for name, is_shown in self._is_shown.items() if not is_shown]:
            self._ledger.assume(_size_key(hidden, "the optimizer"), _advice_on_state(list(unread)))
        else:
            self._of_unused_state(unread)

    def _of_unused_state(self, unread: Mapping[str, list[str]]) -> None:
        """Two updates show whether a state that could not be read works as torch's does, and one does not."""
        for slot, names in unread.items():
            if unused := [name for name in names if self._update_counts[name] == 1]:
                self._ledger.assume(Key(listed(unused), f"the optimizer's {slot}"), _ON_UNUSED_STATE)


def _advice_on_state(slots: Sequence[str]) -> str:
    if slots:
        reason = f"nothing in the port's optimizer equals torch's {listed(slots)}"
    else:
        reason = "the state of a parameter that several optimizers step is not compared"
    return (
        f"The optimizer may hide a factor on them, as Adam does, and {reason}. If the port keeps its "
        "optimizer's state elsewhere, as on `self`, pass that state as `optimizer` and return it from the "
        "step. Otherwise check one run with SGD on "
        "both sides, whose steps show that size, and the optimizer with `check_optimizer`. Or give each "
        "parameter one optimizer from `jaxgrad.optim`."
    )


def _has_changed_size(phase: WatchedStep) -> bool:
    norms = _stepped_norms(phase).items()
    return any(not math.isclose(x, phase.norms[name], rel_tol=Watching.SAME_NORM) for name, x in norms)


def _is_seen_through(phase: WatchedStep, scalars: StepScalars) -> bool:
    """Return whether a factor would show, although `watch` has seen no norm that was clipped."""
    clipped = clipped_parameters(phase)
    if not clipped or any(np.any(grad) for name, grad in phase.grads.items() if name not in clipped):
        return True
    total = math.hypot(*(phase.norms[name] for name in clipped))
    shrinking = math.hypot(*_stepped_norms(phase).values()) / total
    # A division by a count is no clipping. `watch` knows that, but a run of an earlier release does not say.
    is_division = math.isclose(1 / shrinking, len(phase.losses), rel_tol=Watching.SAME_NORM)
    return is_division or scalars.norm(Seen(np.array(total))).status == "ok"
