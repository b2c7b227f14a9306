"""Telling a wrong learning rate from a wrong schedule, by following it through the later steps.

An optimizer's state does not depend on its rate, and each step starts from torch's weights. So each later
update is still a multiple of torch's, which gives the rate that the port has had in that step.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxgrad.parity._judge.finding import Finding, key_of, with_hint
from jaxgrad.parity._judge.keys import Key, Kind, step_key
from jaxgrad.parity._judge.tolerances import Explaining
from jaxgrad.parity._judge.wording import compared_arrays
from jaxgrad.parity._loop.causes import fit
from jaxgrad.parity._loop.float64_run import MeasuredStep
from jaxgrad.parity._loop.run import rate_of

_NO_RATE = "But a later update of the port's is no multiple of torch's, so the rate does not explain it all."
_OTHER_RULE = "Compare the two optimizers and all their options."


def _are_equal(first: Sequence[float], second: Sequence[float]) -> bool:
    """A rate that is not known is NaN. At least two have to be known."""
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if not math.isnan(a + b)]
    return len(pairs) > 1 and all(math.isclose(a, b, rel_tol=Explaining.SAME_RATE) for a, b in pairs)


def _in_words(rates: Sequence[float]) -> str:
    return ", ".join("unknown" if math.isnan(rate) else f"{rate:.4g}" for rate in rates)


def _advice(in_torch: list[float], in_jax: list[float]) -> str:
    """Return what to change, given the rates of each step."""
    factors = [b / a if a else math.nan for a, b in zip(in_torch, in_jax, strict=True)]
    known = [factor for factor in factors if not math.isnan(factor)]
    if len(in_torch) < 2 or not known:
        return ""
    shift = ""
    if _are_equal(in_torch[1:], in_jax):
        shift = (
            "The port's schedule is one step ahead of torch's: evaluate it at the count of the steps before."
        )
    elif _are_equal(in_torch, in_jax[1:]):
        shift = "The port's schedule is one step behind torch's: evaluate it one step later."
    if known[0] and _are_equal(factors, [known[0]] * len(factors)):
        if shift:  # Over a few steps, a shift of a smooth schedule is a factor too.
            return (
                f"{shift} Or, as fits these steps just as well, it has a factor of {known[0]:.4g} throughout."
            )
        return f"That factor is the same in every step, so divide the port's rate by {known[0]:.4g}."
    if shift:
        return shift
    return (
        f"Compare the schedules: torch's rates are {_in_words(in_torch)}, and the port's steps are those of "
        f"{_in_words(in_jax)}."
    )


def _factor(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the multiple of torch's update that the port's is, or NaN if it is none."""
    if not actual.any() and expected.any():
        return 0.0
    factor = fit(actual, expected)
    return math.nan if factor is None else factor


class Rates:
    """Both sides' learning rates in each step, for the first update that a rate has explained."""

    def __init__(self) -> None:
        self._blamed: Key | None = None
        self._reported_in: Key | None = None
        self._in_torch: list[dict[str, float]] = []
        self._in_jax: dict[int, float] = {}
        """By the step's position, from the blamed step on. Until then they were torch's."""
        self._is_refuted = False
        """Whether the port's rate was only inferred, and a later update is no multiple of torch's."""

    def follow(self, explained: Sequence[Key], findings: Sequence[Finding]) -> None:
        """Take the first of the `explained` updates, preferably one that is a fault of its own."""
        faults = [key_of(finding) for finding in findings if finding.status == "fault"]
        self._blamed = self._reported_in = next((key for key in explained if key in faults), None)
        if self._blamed is None and explained and len(faults) == 1:  # It has explained that fault.
            self._blamed = explained[0]
            self._reported_in = faults[0]

    def add_step(self, step: MeasuredStep) -> None:
        watched = step.jax.torch.whole
        if self._blamed is not None and self._blamed.name in watched.grads:
            key = step_key(Kind.UPDATE, self._blamed.name, step.jax.torch.number)
            expected, actual = compared_arrays("formula", step.torch_results[key], step.jax_results[key])
            factor = _factor(expected, actual)
            is_rate_read = step_key(Kind.RATE, key.name, step.jax.torch.number) in step.jax_results
            could_fit = expected.size > 1 and bool(expected.any())
            self._is_refuted |= math.isnan(factor) and could_fit and not is_rate_read
            self._in_jax[len(self._in_torch)] = factor * rate_of(watched, self._blamed.name)
        self._in_torch.append({name: rate_of(watched, name) for name in watched.grads})

    def with_advice(self, findings: list[Finding]) -> list[Finding]:
        if self._blamed is None:
            return findings
        name = self._blamed.name
        in_torch = {index: rates[name] for index, rates in enumerate(self._in_torch) if name in rates}
        in_jax = in_torch | self._in_jax

        def advised(finding: Finding) -> Finding:
            if self._is_refuted:
                return dataclasses.replace(with_hint(finding, _NO_RATE), advice=_OTHER_RULE)
            return with_hint(finding, _advice(list(in_torch.values()), list(in_jax.values())))

        return [advised(x) if key_of(x) == self._reported_in else x for x in findings]
