"""Joining what `watch` sees into the iterations of the loop, which may step several optimizers in turn."""

import collections
import dataclasses
from typing import Any

import numpy as np

from jaxgrad.parity._io.fields import TwinStep, WatchedStep


@dataclasses.dataclass
class Phase:
    """From a forward pass, over the optimizers' steps that follow it, up to the next forward pass.

    Attributes:
        optimizers: Each one that stepped, as the names of its parameters.
        trace: Of its passes, as it is stored. An iteration of several phases has none.
    """

    step: WatchedStep
    optimizers: list[frozenset[str]] = dataclasses.field(default_factory=list)
    trace: dict[str, Any] | None = None


def _joined(first: WatchedStep, second: WatchedStep) -> WatchedStep:
    step = WatchedStep(
        calls=first["calls"] + second["calls"],
        before=first["before"],
        after=second["after"],
        grads=first["grads"] | second["grads"],
        norms=first["norms"] | second["norms"],
        state=first["state"] | second["state"],
        groups=first["groups"] | second["groups"],
        skipped=False,
        is_random=first["is_random"] or second["is_random"],
        autocast=first["autocast"] or second["autocast"],
    )
    if "scale" in second:
        step["scale"] = second["scale"]
    if "twin" in first and "twin" in second:
        constant_error = dict(first["twin"]["doubt"])
        for name, x in second["twin"]["doubt"].items():
            constant_error[name] = np.asarray(np.add(constant_error.get(name, 0), x))
        step["twin"] = TwinStep(
            after=second["twin"]["after"],
            doubt=constant_error,
            state=first["twin"]["state"] | second["twin"]["state"],
            state_doubt=first["twin"]["state_doubt"] | second["twin"]["state_doubt"],
        )
    return step


def iterations(phases: list[Phase]) -> list[Phase]:
    """A new iteration begins when an optimizer steps again. A step that was skipped is one by itself."""
    found: list[Phase] = []
    for phase in phases:
        latest = found[-1] if found else None
        if (
            latest is None
            or latest.step["skipped"]
            or phase.step["skipped"]
            or set(latest.optimizers) & set(phase.optimizers)
        ):
            found.append(phase)
        else:
            found[-1] = Phase(_joined(latest.step, phase.step), latest.optimizers + phase.optimizers)
    return found


def stepped_twice(iteration: Phase) -> set[str]:
    """The parameters that have a state in several optimizers."""
    counts = collections.Counter(name for optimizer in set(iteration.optimizers) for name in optimizer)
    return {name for name, count in counts.items() if count > 1}
