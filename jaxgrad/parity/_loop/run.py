"""A few steps of a torch training loop, joined from the phases that `watch` has seen.

A *phase* lasts from a forward pass, over the optimizers' steps that follow it, up to the next forward pass.
In a *round* every optimizer steps, and some may do so several times. A JAX step is mostly one round.

With one optimizer, each phase is a round. A GAN that trains its critic twice for each step of its generator
has three phases in a round:

    phases:  critic  critic  generator  critic  critic  generator
    rounds:  [           1           ]  [           2           ]
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad.parity._io.fields import Arrays, Call, Float64Step, WatchedStep, phases_from, stored_step
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._model.stored import stored_pairing

Optimizer = frozenset[str]
"""The names of its parameters."""


def optimizers_of(*phases: WatchedStep) -> list[Optimizer]:
    """Return each one once, in the order in which they first step."""
    optimizers = []
    for phase in phases:
        optimizers += [frozenset(names) for names in phase.optimizers]
    return list(dict.fromkeys(optimizers))


def rate_of(step: WatchedStep, parameter: str) -> float:
    """Return torch's learning rate for it, or 0 if its optimizer has none."""
    return float(step.groups[parameter].get("lr") or 0)


def _joined_float64(first: Float64Step | None, second: Float64Step | None) -> Float64Step | None:
    if first is None or second is None:
        return None
    after_error = dict(first.after_error)
    for name, error in second.after_error.items():
        after_error[name] = np.asarray(np.add(after_error.get(name, 0), error))
    return Float64Step(
        after=second.after,
        after_error=after_error,
        state=first.state | second.state,
        state_error=first.state_error | second.state_error,
    )


def _joined(first: WatchedStep, second: WatchedStep) -> WatchedStep:
    return WatchedStep(
        before=first.before,
        after=second.after,
        calls=first.calls + second.calls,
        grads=first.grads | second.grads,
        norms=first.norms | second.norms,
        state=first.state | second.state,
        groups=first.groups | second.groups,
        optimizers=first.optimizers + second.optimizers,
        draws=first.draws + second.draws,
        losses=first.losses + second.losses,
        clipped_from=first.clipped_from + second.clipped_from,
        autocast=first.autocast or second.autocast,
        float64=_joined_float64(first.float64, second.float64),
        loss_scale=second.loss_scale,
    )


def joined(phases: Sequence[WatchedStep]) -> WatchedStep:
    return functools.reduce(_joined, phases)


def _begins_a_round(phase: WatchedStep, current: Sequence[WatchedStep], everyone: frozenset[str]) -> bool:
    """`current` are the phases of the round so far, and `everyone` the parameters of all optimizers."""
    if phase.skipped or current[0].skipped or len(current) == Watching.LONGEST_ROUND:
        return True
    stepped = optimizers_of(*current)
    return everyone <= frozenset().union(*stepped) and stepped[0] in optimizers_of(phase)


def rounds(phases: Sequence[WatchedStep], awaited: Collection[str] = ()) -> list[range]:
    """Return the phases of each round. `awaited` are the parameters of optimizers that have yet to step.

    A round ends when all have stepped and its first steps again. A phase that was skipped is one by itself.
    """
    everyone = frozenset(awaited).union(*optimizers_of(*phases))
    found = []
    start = 0
    for stop in range(1, len(phases) + 1):
        if stop == len(phases) or _begins_a_round(phases[stop], phases[start:stop], everyone):
            found.append(range(start, stop))
            start = stop
    return found


def stepped_twice(phases: Sequence[WatchedStep]) -> set[str]:
    """Return the parameters that have a state in several optimizers."""
    counts = collections.Counter(name for optimizer in optimizers_of(*phases) for name in optimizer)
    return {name for name, count in counts.items() if count > 1}


@dataclasses.dataclass(frozen=True)
class TorchStep:
    """The stretch of torch's loop that corresponds to one call of the JAX step.

    Attributes:
        number: Which call that is, from 1.
        span: The indices of its phases in the whole loop.
        phases: Those phases.
        whole: The same, joined.
        exact_before: The weights that the float64 run began it with, or else the real ones.
    """

    number: int
    span: range
    phases: list[WatchedStep]
    whole: WatchedStep
    exact_before: Arrays

    @classmethod
    def of(cls, loop: list[WatchedStep], number: int, start: int, stop: int) -> TorchStep:
        phases = loop[start:stop]
        exact_before = loop[start - 1].exact_after if start else loop[0].before
        return cls(number, range(start, stop), phases, joined(phases), exact_before)


class Run(Recording):
    """What `watch` saw. `check_run` takes it, or the path that it was saved to."""

    def _rounds(self) -> list[WatchedStep]:
        phases = phases_from(self.given)
        return [joined(phases[span.start : span.stop]) for span in rounds(phases)]

    @property
    def steps(self) -> list[dict[str, Any]]:
        """What was seen in each round of the loop's optimizers, with the fields that a file has."""
        return list(map(stored_step, self._rounds()))

    @property
    def inputs(self) -> list[list[Call]]:
        """For each step the model's calls, as `(args, kwargs)` in NumPy. Accumulation makes several."""
        return [step.calls for step in self._rounds()]

    def save(self, path: PathLike, mapping: Mapping | None = None) -> None:
        """Write the file atomically. With `mapping`, `check_run` needs only the JAX model, and no torch.

        Args:
            path: The file to write.
            mapping: From `port.match`, for the watched model.

        Raises:
            OSError: The file cannot be written. One that was there is left as it was.
        """
        if mapping is not None:
            self.given["pairing"] = stored_pairing(pairing_of(mapping))
        super().save(path)

    def __repr__(self) -> str:
        return f"Run({len(self.steps)} steps, from {self.source})"
