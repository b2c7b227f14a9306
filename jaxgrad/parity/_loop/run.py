"""A few steps of a torch training loop, joined from the phases that `watch` has seen.

A *phase* lasts from a forward pass, over the optimizers' steps that follow it, up to the next forward pass.
In a *round* every optimizer steps, and some may do so several times. A JAX step is mostly one round.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad.parity._io.fields import Call, Float64Facts, Float64Step, WatchedStep
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._judge.measured import Products
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._model.passes import stored_pairing

Optimizer = frozenset[str]
"""The names of its parameters."""


def optimizers_of(*phases: WatchedStep) -> list[Optimizer]:
    """Return each one once, in the order in which they first step."""
    return list(dict.fromkeys(frozenset(names) for phase in phases for names in phase["optimizers"]))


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
        optimizers=first["optimizers"] + second["optimizers"],
        draws=first["draws"] + second["draws"],
        losses=first["losses"] + second["losses"],
        clipped_from=first["clipped_from"] + second["clipped_from"],
        autocast=first["autocast"] or second["autocast"],
    )
    if "scale" in second:
        step["scale"] = second["scale"]
    if "twin" in first and "twin" in second:
        constant_error = dict(first["twin"]["doubt"])
        for name, x in second["twin"]["doubt"].items():
            constant_error[name] = np.asarray(np.add(constant_error.get(name, 0), x))
        step["twin"] = Float64Step(
            after=second["twin"]["after"],
            doubt=constant_error,
            state=first["twin"]["state"] | second["twin"]["state"],
            state_doubt=first["twin"]["state_doubt"] | second["twin"]["state_doubt"],
        )
    return step


def joined(phases: Sequence[WatchedStep]) -> WatchedStep:
    return functools.reduce(_joined, phases)


def rounds(phases: Sequence[WatchedStep], awaited: Collection[str] = ()) -> list[range]:
    """Return the phases of each round. `awaited` are the parameters of optimizers that have yet to step.

    A round ends when all have stepped and its first steps again. A phase that was skipped is one by itself.
    """
    everyone = frozenset(awaited).union(*optimizers_of(*phases))
    starts: list[int] = []
    for i, phase in enumerate(phases):
        current = phases[starts[-1] : i] if starts else []
        if not current or phase["skipped"] or current[0]["skipped"] or len(current) == Watching.LONGEST_ROUND:
            starts.append(i)
            continue
        stepped = optimizers_of(*current)
        if everyone <= frozenset().union(*stepped) and stepped[0] in optimizers_of(phase):
            starts.append(i)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(phases)], strict=False)]


def stepped_twice(phases: Sequence[WatchedStep]) -> set[str]:
    """Return the parameters that have a state in several optimizers."""
    counts = collections.Counter(name for optimizer in optimizers_of(*phases) for name in optimizer)
    return {name for name, count in counts.items() if count > 1}


@dataclasses.dataclass
class Cut:
    """A watched loop, cut into the steps that the port takes.

    Attributes:
        products: How its float32 products were computed.
        ranges: The phases of each step so far.
        steps: The same, joined.
    """

    phases: list[WatchedStep]
    float64: Float64Facts | str
    products: tuple[Products, ...]
    ranges: list[range] = dataclasses.field(default_factory=list)
    steps: list[WatchedStep] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> int:
        return self.ranges[-1].stop if self.ranges else 0

    def push(self, stop: int) -> None:
        """Add the step that ends before this phase."""
        self.steps.append(joined(self.phases[self.position : stop]))
        self.ranges.append(range(self.position, stop))

    def pop(self) -> None:
        del self.steps[-1], self.ranges[-1]

    def end_of_round(self) -> int:
        return next(phases.stop for phases in rounds(self.phases) if phases.stop > self.position)

    def _moved(self, stop: int) -> set[Optimizer]:
        """Return the optimizers that change a weight between the present position and `stop`."""
        before = self.phases[self.position]["before"]
        after = self.phases[stop - 1]["after"]
        return {
            optimizer
            for optimizer in optimizers_of(*self.phases[self.position : stop])
            if any(not np.array_equal(before[name], after[name]) for name in optimizer)
        }

    def fitting_end(
        self, changed: Collection[str], updates: int, distance: Callable[[int], float]
    ) -> tuple[int, bool]:
        """Return where the port's step ends, and whether it moves the same optimizers as torch does by then.

        Args:
            changed: The parameters that the step has changed.
            updates: How often its busiest optimizer has stepped, or 0 if none counts.
            distance: Of its result from torch's, for a step that ends at a given phase.
        """
        default = self.end_of_round()
        everyone = optimizers_of(*self.phases)
        if self.phases[self.position]["skipped"] or (len(everyone) == 1 and updates <= 1):
            return default, True
        ours = {optimizer for optimizer in everyone if not optimizer.isdisjoint(changed)}
        stops = []
        for stop in range(self.position + 1, len(self.phases) + 1):
            if self.phases[stop - 1]["skipped"]:
                break
            # A target network that an optimizer does not step is in none of these.
            if self._moved(stop) == ours:
                stops.append(stop)
        if not stops:
            return default, False

        def miscount(stop: int) -> int:
            counts = collections.Counter(
                frozenset(names)
                for phase in self.phases[self.position : stop]
                for names in phase["optimizers"]
            )
            return abs(max(counts.values(), default=0) - updates) if updates else 0

        likeliest = default if default in stops else min(stops, key=miscount)
        distances = {stop: distance(stop) for stop in stops} if len(stops) > 1 else {likeliest: 0.0}
        nearest = min(distances, key=distances.__getitem__)
        is_clearly_nearer = distances[nearest] < Watching.CLEARLY_NEARER * distances[likeliest]
        return nearest if is_clearly_nearer else likeliest, True

    def left_out(self) -> list[Optimizer]:
        """Return the optimizers that step only after the last step."""
        covered = optimizers_of(*self.phases[: self.position])
        return [optimizer for optimizer in optimizers_of(*self.phases) if optimizer not in covered]


class Run(Recording):
    """What `watch` saw. `check_run` takes it, or the path that it was saved to."""

    @property
    def steps(self) -> list[WatchedStep]:
        """What was seen in each round of the loop's optimizers."""
        phases = self.given["steps"]
        return [joined(phases[one.start : one.stop]) for one in rounds(phases)]

    @property
    def inputs(self) -> list[list[Call]]:
        """For each step the model's calls, as `(args, kwargs)` in NumPy. Accumulation makes several."""
        return [step["calls"] for step in self.steps]

    def save(self, path: PathLike, mapping: Mapping | None = None) -> None:
        """Write the file atomically. With `mapping`, `check_run` needs only the JAX model, and no torch.

        Args:
            path: The file to write.
            mapping: From `port.match`, for the watched model.
        """
        if mapping is not None:
            self.given["pairing"] = stored_pairing(pairing_of(mapping))
        super().save(path)

    @property
    def twin(self) -> Float64Facts | str:
        """What holds for its float64 run, or why it has none."""
        return self.given["twin"]

    def __repr__(self) -> str:
        return f"Run({len(self.steps)} steps, from {self.source})"
