"""Limits of clipping that a step has not reached, so that its results say nothing about them.

One of torch's is compared with one of the port's if both have been set against the same norm. A port that
takes no norm at all lacks torch's clipping, and would take other steps as soon as its gradients grew.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxgrad.parity._judge.finding import Finding, finding_on
from jaxgrad.parity._judge.keys import Key, Kind
from jaxgrad.parity._judge.rules import is_same_setting
from jaxgrad.parity._pipeline import Ledger

Clip = tuple[float, float]
"""A limit, and the norm that it was set against."""
_SAME_NORM = 1e-3
_OUT_OF_REACH = 1e6  # Loops pass such a limit to `clip_grad_norm_` only to log the norm that it returns.


def unreached(limit: float) -> str:
    """Return the end of the line in `unchecked`."""
    return (
        f"to a norm of {limit:g}, which no watched step has reached: watch a step with larger gradients, or "
        "lower the limit on both sides"
    )


def _limits_on(norm: float, clips: Iterable[Clip]) -> list[float]:
    return [
        limit for limit, other in clips if limit >= other and math.isclose(norm, other, rel_tol=_SAME_NORM)
    ]


class IdleLimits:
    """Compares the port's with `in_torch`, step by step."""

    def __init__(self, in_torch: Sequence[Clip]) -> None:
        self._in_torch = in_torch
        self._in_jax: list[Clip] = []
        self._compared: list[float] = []
        """The norms at which both sides' limits are known."""

    def require_clipping(self, ledger: Ledger) -> None:
        """Leave the check open for a port that has no clipping, unless torch could never reach a limit."""
        limit = min((limit for limit, _ in self._in_torch), default=math.inf)
        if limit < _OUT_OF_REACH:
            ledger.require(
                Key("the gradients", "their clipping"),
                f"Clip the port's gradients too, as `optim.clip_grad_norm({limit:g})` does. torch clips to "
                "that norm, which no watched step has reached, and the port takes no norm. If torch's call "
                "is only there to log the norm, give it `max_norm=math.inf`.",
            )

    def wrong_in_step(self, in_jax: Sequence[Clip], number: int) -> list[Finding]:
        self._in_jax += in_jax
        for _, norm in self._in_torch:
            if not (ports := _limits_on(norm, in_jax)):
                continue
            torchs = _limits_on(norm, self._in_torch)
            self._compared.append(norm)
            if any(is_same_setting(x, y) for x in torchs for y in ports):
                continue
            key = Key("the gradients", "the limit of their clipping", number, Kind.SETTING)
            detail = f"It is {min(torchs):g} in torch, but {min(ports):g} in JAX."
            return [finding_on(key, "fault", "form", detail)]
        return []

    def _open_limits(self, clips: Sequence[Clip]) -> set[float]:
        """Return those that were not compared each time. Two networks may well have the same limit."""
        return {limit for limit, norm in clips if not np.isclose(norm, self._compared, _SAME_NORM, 0).any()}

    def unchecked(self, lines: Iterable[str]) -> list[str]:
        """Return the lines without the limits that were compared, and with those that only the port has."""
        settled = {limit for limit, _ in self._in_torch} - self._open_limits(self._in_torch)
        kept = [line for line in lines if not line.endswith(tuple(map(unreached, settled)))]
        reached = {limit for limit, norm in self._in_jax if not norm < limit}
        for limit in sorted(self._open_limits(self._in_jax) - reached):
            kept.append(f"the port's clipping {unreached(limit)}")
        return kept
