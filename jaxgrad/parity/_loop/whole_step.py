"""What a step's result can hide: its loss, its gradients before clipping, and its optimizer's settings.

Adam takes nearly the same step for a loss that is twice as large, clipping removes any factor from the
gradients, and a wrong `eps` shows only once the gradients are small. So these are compared directly.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from jaxgrad.parity._float64.jaxprs import walk
from jaxgrad.parity._io.fields import Seen, WatchedStep
from jaxgrad.parity._jax_internals import AnyJaxpr, scope_path
from jaxgrad.parity._judge.finding import Finding, with_advice
from jaxgrad.parity._judge.keys import Key, Kind, loss_key, step_key
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.rules import is_same_setting
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN, Watching
from jaxgrad.parity._loop.scalars import (
    OPTIMIZER_SCOPE,
    Estimate,
    ScalarRole,
    distinct_norms,
    jax_estimates,
    torch_estimate,
    whole_factor,
)

# A link of an optax chain can stand in for a rate or a weight decay, but for none of these.
_SETTINGS = ("eps", "beta1", "beta2", "alpha", "rho")
# Sums of two losses are tried only among the first so many.
_MOST_TERMS = 64


def _jax_settings(jaxpr: AnyJaxpr) -> dict[str, set[str]]:
    """Return the values that the port's optimizers have, for each setting of which all are known."""
    values = collections.defaultdict(set)
    for path in {scope_path(visit.eqn) for visit in walk(jaxpr)}:
        for settings in OPTIMIZER_SCOPE.findall(path):
            for setting in settings.split(","):
                name, _, value = setting.partition("=")
                values[name].add(value)
    return {name: known for name, known in values.items() if all(known)}


def _torch_settings(group: Mapping[str, Any]) -> dict[str, float]:
    """Return those of `_SETTINGS` that a parameter group has as plain numbers."""
    named = {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
    return {name: named[name] for name in _SETTINGS if isinstance(named.get(name), float)}


def wrong_settings(
    step: WatchedStep, jaxpr: AnyJaxpr, jax_results: Results, step_number: int
) -> Iterator[Finding]:
    """Yield each setting of torch's that none of the port's optimizers has, if all of theirs are known."""
    jax_settings = _jax_settings(jaxpr)
    reported = set()
    for parameter, group in step.groups.items():
        if step_key(Kind.RATE, parameter, step_number) not in jax_results:
            continue  # Another library's optimizer steps it.
        for name, in_torch in _torch_settings(group).items():
            if name not in jax_settings or (name, in_torch) in reported:
                continue
            in_jax = sorted(jax_settings[name])
            if not any(is_same_setting(in_torch, float(value)) for value in in_jax):
                reported.add((name, in_torch))
                detail = f"It is {in_torch:g} in torch, but {' or '.join(in_jax)} in JAX."
                what = f"the optimizer's {name}"
                yield Finding(
                    parameter,
                    what,
                    "fault",
                    step=step_number,
                    detail=detail,
                    question="form",
                    kind=Kind.SETTING,
                    advice=f"Give the port's optimizer torch's {name}.",
                )


def _total(terms: Iterable[Estimate]) -> Estimate:
    return sum(terms, Estimate(0.0, 0.0))


def _first_equal(in_torch: Estimate, candidates: Iterable[Estimate]) -> Estimate | None:
    return next(filter(in_torch.equals, candidates), None)


def _relative_error(in_torch: Estimate, in_jax: Estimate) -> float:
    return abs(in_jax.value - in_torch.value) / (abs(in_torch.value) or 1)


@dataclasses.dataclass
class StepScalars:
    """Looks for the losses and the norms of one step among the port's scalars.

    Attributes:
        phases: The parts of torch's step, each of which ends with the step of an optimizer.
        is_exact: Both sides have their float64 results.
        coarsest: The narrowest dtype that the step computes in.
        given_numbers: The single numbers among the port's constants and in its batch.
    """

    phases: Sequence[WatchedStep]
    jax_results: Results
    step_number: int
    is_exact: bool
    coarsest: str
    given_numbers: list[float]

    @property
    def _question(self) -> Literal["formula", "value"]:
        return "formula" if self.is_exact else "value"

    def _passed(self, key: Key, error: float = math.nan) -> Finding:
        """The `error` is unknown if the two sides agree only but for a factor."""
        return Finding(
            key.name, key.what, "ok", error, error, key.step, question=self._question, kind=key.kind
        )

    def _failed(self, key: Key, detail: str) -> Finding:
        return Finding(
            key.name, key.what, "fault", step=key.step, detail=detail, question=self._question, kind=key.kind
        )

    def _in_jax(self, role: ScalarRole) -> list[Estimate]:
        return jax_estimates(self.jax_results, role, self.is_exact)

    def _torch_losses(self, phase: WatchedStep) -> list[Estimate]:
        """Return one loss for each backward pass."""
        return [torch_estimate(seen, self.is_exact, self.coarsest) for seen in phase.losses]

    def _equal_loss(self, total: Estimate, jax_losses: list[Estimate]) -> tuple[Estimate, Estimate] | None:
        """Return a loss of torch's, and the scalar of the port's that equals it."""
        # The port may go on to scale its loss, or to compute a metric from it.
        scalars = self._in_jax(ScalarRole.BEFORE_LOSS) + jax_losses
        # It may add up the losses of several phases, or take the terms of one apart.
        of_all_phases = _total(loss for phase in self.phases for loss in self._torch_losses(phase))
        sums_of_two = [a + b for a, b in itertools.combinations(jax_losses[:_MOST_TERMS], 2)]
        for in_torch, candidates in ((total, scalars), (of_all_phases, scalars), (total, sums_of_two)):
            if (in_jax := _first_equal(in_torch, candidates)) is not None:
                return in_torch, in_jax
        return None

    def _has_number_for(self, in_torch: Estimate, in_jax: Estimate, micro_batches: int) -> bool:
        """Return whether the two losses differ by a number that the port has, and so may divide by."""
        doubt = FLOOR * abs(in_torch.value) + MARGIN * in_torch.error
        if doubt >= Watching.SHARP * abs(in_torch.value):  # Some number would fit by chance.
            return False
        numbers = [x for role in ScalarRole for x in self._in_jax(role)]
        numbers += [Estimate(x, 0.0) for x in self.given_numbers]
        for number, count in itertools.product(numbers, {1, micro_batches}):
            if not 0 < abs(number.value) < math.inf or number.error > Watching.SHARP * abs(number.value):
                continue
            blurred = Estimate(in_jax.value, in_jax.error + abs(in_jax.value * number.error / number.value))
            if any(in_torch.equals(blurred, x / count) for x in (number.value, 1 / number.value)):
                return True
        return False

    def _before_scaling(self, jax_losses: list[Estimate]) -> list[Estimate]:
        """Return the scalars that the port has multiplied by a number of its own, to make a loss of them."""
        scales = self.given_numbers + [x.value for x in self._in_jax(ScalarRole.OTHER)]
        pairs = list(itertools.product(jax_losses[:_MOST_TERMS], scales))
        scalars = self._in_jax(ScalarRole.BEFORE_LOSS)[-_MOST_TERMS:]
        return [x for x in scalars if any(loss.equals(x, scale) for loss, scale in pairs)]

    def _differs_by_a_factor(self, torch_losses: list[Estimate], jax_losses: list[Estimate]) -> bool:
        """The port may divide its gradients where torch divides the loss. Then their size has to be shown."""
        candidates = jax_losses + self._before_scaling(jax_losses)
        pairs = list(itertools.product((_total(torch_losses), torch_losses[0]), candidates))
        if any(whole_factor(in_torch, in_jax) for in_torch, in_jax in pairs):
            return True
        return any(self._has_number_for(*pair, len(torch_losses)) for pair in pairs)

    def loss(self, phase: WatchedStep) -> Finding | None:
        """Return the finding on the loss of this phase, or None if there is no loss to compare."""
        key = loss_key(self.step_number)
        jax_losses = self._in_jax(ScalarRole.LOSS)
        torch_losses = self._torch_losses(phase)
        total = _total(torch_losses)
        has_loss = any(
            x.name == ScalarRole.LOSS and result.value.size for x, result in self.jax_results.items()
        )
        if not torch_losses or not has_loss or not math.isfinite(total.value):
            return None
        if (equal := self._equal_loss(total, jax_losses)) is not None:
            return self._passed(key, _relative_error(*equal))
        if not jax_losses:
            return self._failed(key, f"It is {total.value:.9g} in torch, and NaN or infinite in JAX.")
        if self._differs_by_a_factor(torch_losses, jax_losses):
            return self._passed(key)
        nearest = min(jax_losses, key=lambda x: abs(x.value - total.value))
        subject = "it is" if len(jax_losses) == 1 else "the nearest that is differentiated is"
        return self._failed(key, f"It is {total.value:.9g} in torch. In JAX {subject} {nearest.value:.9g}.")

    def norm(self, seen: Seen) -> Finding:
        """Return the finding on a norm that torch has clipped. The port has to clip the same."""
        key = Key("the gradients", "their norm before clipping", self.step_number, Kind.GRADIENT_NORM)
        in_torch = torch_estimate(seen, self.is_exact, self.coarsest)
        scalars = self._in_jax(ScalarRole.ROOT) + self._in_jax(ScalarRole.OTHER)
        # The port may compare the square of the norm with that of the limit.
        roots = [Estimate(math.sqrt(x.value), 0.0) for x in scalars if x.value > 0]
        if (in_jax := _first_equal(in_torch, scalars + roots)) is not None:
            return self._passed(key, _relative_error(in_torch, in_jax))
        in_the_port = "the port's update is computed from no such number"
        if (factor := self.factor_on_norm(seen)) is not None:
            in_the_port = f"{factor * in_torch.value:.7g} in JAX, which is torch's times {factor:.7g}"
        detail = (
            f"It is {in_torch.value:.7g} in torch, and {in_the_port}. "
            "Clipping hides that until the norm falls below the limit. Scale the loss and the gradients as "
            "torch does before they are clipped, and take the norm of the same ones."
        )
        return with_advice(self._failed(key, detail), "Compare the gradients that each loop clips.")

    def factor_on_norm(self, seen: Seen) -> float | None:
        """Return the port's norm over this one of torch's, if it is clear which of the port's that is."""
        in_torch = torch_estimate(seen, self.is_exact, self.coarsest)
        for root in self._in_jax(ScalarRole.ROOT):
            # Among very large whole factors, one fits any number.
            if (factor := whole_factor(root, in_torch)) and max(factor, 1 / factor) < 1 / Watching.SHARP:
                return factor
        norms = distinct_norms(self.jax_results)
        if len(norms) == sum(len(phase.clipped_from) for phase in self.phases) == 1 and in_torch.value:
            return norms.pop() / in_torch.value
        return None

    def on_clipped_micro_batches(self, phase: WatchedStep) -> str:
        """Return what to change, if one side clips once for each micro-batch and the other once for all."""
        count = len(phase.losses)
        counts = len(phase.clipped_from), len(distinct_norms(self.jax_results))
        if count < 2 or len(self.phases) > 1:
            return ""
        if counts == (1, count) and self.factor_on_norm(phase.clipped_from[0]) is None:
            return (
                f"torch clips once, after all {count} micro-batches. The port takes {count} norms, and none "
                "is torch's. Add up the micro-batches' gradients first, and clip their sum."
            )
        if counts == (count, 1):
            return (
                f"torch clips after each of its {count} micro-batches, and the port takes only one norm. "
                "Clip the gradients so far after each micro-batch."
            )
        return ""
