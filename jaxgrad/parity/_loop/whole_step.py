"""What a step's result can hide: its loss, its gradients before clipping, and its optimizer's settings."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from jaxgrad.parity._float64.jaxprs import AnyJaxpr, inner_programs
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.measured import Key, Results
from jaxgrad.parity._judge.rules import is_same_setting
from jaxgrad.parity._loop import causes
from jaxgrad.parity._loop.scalars import LOSS, NORM, PART, Number, our_numbers, their_number, whole_factor

# A link of an optax chain can stand in for a rate or a weight decay, but for none of these.
_SETTINGS = ("eps", "beta1", "beta2", "alpha", "rho")
_ANNOUNCED = re.compile(r"jaxgrad\.\w+\[(.*?)\]")


def _announced(jaxpr: AnyJaxpr) -> set[str]:
    """Return the settings that the optimizers of `jaxgrad.optim` have put in the names of their scopes."""
    stacks = {str(eqn.source_info.name_stack) for eqn in jaxpr.eqns}
    settings = {x for stack in stacks for text in _ANNOUNCED.findall(stack) for x in text.split(",")}
    return settings.union(*(_announced(program) for eqn in jaxpr.eqns for program in inner_programs(eqn)))


def wrong_settings(step: WatchedStep, jaxpr: AnyJaxpr, ours: Results, number: int) -> Iterator[Finding]:
    """Yield each setting of torch's that none of the port's optimizers has, if all of theirs are known."""
    known: dict[str, set[str]] = {}
    for setting in _announced(jaxpr):
        name, _, value = setting.partition("=")
        known.setdefault(name, set()).add(value)
    said = set()
    for parameter, group in step["groups"].items():
        if Key(parameter, "lr", number) not in ours:  # Another library's optimizer steps it.
            continue
        group = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        for name in _SETTINGS:
            theirs = group.get(name)
            values = known.get(name, {""})
            if not isinstance(theirs, float) or "" in values or (name, theirs) in said:
                continue
            if not any(is_same_setting(theirs, float(value)) for value in values):
                said.add((name, theirs))
                detail = f"It is {theirs:g} in torch, but {' or '.join(sorted(values))} in JAX."
                name = f"the optimizer's {name}"
                yield Finding(parameter, name, "fault", step=number, detail=detail, question="form")


@dataclasses.dataclass
class StepNumbers:
    """Looks for the losses and the norms of one step among the port's numbers.

    Attributes:
        is_exact: Both sides have their float64 results.
        is_factor_visible: The optimizers' states or steps would show a factor on the gradients.
    """

    phases: Sequence[WatchedStep]
    ours: Results
    number: int
    is_exact: bool
    coarsest: str
    is_factor_visible: bool

    def _finding(self, name: str, what: str, theirs: Number, ours: Number | None, detail: str) -> Finding:
        error = math.nan if ours is None else abs(ours.value - theirs.value) / (abs(theirs.value) or 1)
        question = "formula" if self.is_exact else "value"
        if not detail:
            return Finding(name, what, "ok", error, max(error, 0.0), self.number, question=question)  # type: ignore[arg-type]
        return Finding(name, what, "fault", step=self.number, detail=detail, question=question)  # type: ignore[arg-type]

    def _losses(self, phase: WatchedStep) -> list[Number]:
        return [their_number(seen, self.is_exact, self.coarsest) for seen in phase["losses"]]

    def loss(self, phase: WatchedStep) -> Finding | None:
        """Return None if there is no loss to compare."""
        losses = our_numbers(self.ours, LOSS, self.is_exact)
        # The port may go on to scale its loss, or to compute a metric from it.
        ours = our_numbers(self.ours, PART, self.is_exact) + losses
        parts = self._losses(phase)
        total = sum(parts, Number(0.0, 0.0))
        if not parts or not losses or not math.isfinite(total.value):
            return None
        # The port may add up the losses of several phases, or take the terms of one apart.
        whole = sum((x for other in self.phases for x in self._losses(other)), Number(0.0, 0.0))
        pairs = [first + second for first, second in itertools.combinations(losses[:64], 2)]
        for theirs, candidates in ((total, ours), (whole, ours), (total, pairs)):
            if match := next((x for x in candidates if theirs.equals(x)), None):
                return self._finding("loss", "value", theirs, match, "")
        for candidate in losses:
            for theirs in (total, parts[0]):
                factor = whole_factor(theirs, candidate)
                # The port may divide its gradients where torch divides the loss, and then those decide.
                if factor is not None and (self.is_factor_visible or causes.is_loss_scale(factor)):
                    return self._finding("loss", "value", theirs, None, "")
        nearest = min(losses, key=lambda x: abs(x.value - total.value))
        subject = "it is" if len(losses) == 1 else "the nearest that is differentiated is"
        detail = f"It is {total.value:.9g} in torch. In JAX {subject} {nearest.value:.9g}."
        return self._finding("loss", "value", total, nearest, detail)

    def norms(self, phase: WatchedStep) -> Iterator[Finding]:
        """Yield a finding for each norm that torch has clipped, since clipping hides any factor."""
        if not causes.has_clipped(phase):
            return
        ours = our_numbers(self.ours, NORM, self.is_exact)
        squares = [Number(math.sqrt(x.value), 0.0) for x in ours if x.value > 0]
        norms = [their_number(seen, self.is_exact, self.coarsest) for seen in phase["clipped_from"]]
        for theirs in norms or causes.norms_of_own_clipping(phase, self.coarsest):
            match = next((x for x in (*ours, *squares) if theirs.equals(x)), None)
            # The norm that the backward pass leaves still has any loss scale in it.
            is_scaled = not norms and any(causes.is_loss_scale(whole_factor(theirs, x) or 1) for x in ours)
            detail = ""
            if match is None and not is_scaled:
                detail = (
                    f"It is {theirs.value:.7g} in torch, and the port computes no such number. Clipping "
                    f"hides "
                    "that until the norm falls below the limit."
                )
            yield self._finding("the gradients", "their norm before clipping", theirs, match, detail)
