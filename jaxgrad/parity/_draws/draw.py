"""One random draw of torch's. Its fields are a stored format: see docs/formats.md."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgrad.parity._judge.finding import Location

UNKNOWN = "unknown"
"""The distribution of randomness that cannot be replayed."""
UNREPEATABLE = "unrepeatable"
"""The same, where even two runs of torch differ."""
COMPILED = "a compiled kernel"
"""The source of numbers that moved torch's generator without any operation that could be seen."""
_SAMPLES = 64

Parameters = dict[str, np.ndarray]
StoredDraw = dict[str, Any]


def samples_of(x: np.ndarray) -> np.ndarray:
    """Return a few elements, from positions that depend only on how many there are."""
    positions = np.random.default_rng(0).choice(x.size, min(x.size, _SAMPLES), replace=False)
    return np.asarray(x.flat[positions], np.float32)


@dataclasses.dataclass(eq=False)
class Draw:
    """What one random operation gave.

    Attributes:
        distribution: Such as "bernoulli" or "normal".
        values: Those of the standard distribution, without any shift or scale.
        parameters: What the values do not show, and so is compared directly. A uniform draw that is compared
            with a threshold has the `probability` of being below it.
        scaling: The shift and the scale that the operation itself applied.
        operand: `samples_of` the first tensor of its size that the draw meets, such as dropout's input.
        source: What drew the numbers, if they cannot be replayed.
        is_branch: Python code has read the value, and may have branched on it.
        is_data: A training loop drew it outside the model, so the port may get it with its batch.
    """

    distribution: str
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    parameters: Parameters = dataclasses.field(default_factory=dict)
    scaling: tuple[float, float] | None = None
    operand: np.ndarray | None = None
    location: Location | None = None
    source: str = ""
    is_branch: bool = False
    is_data: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_replayable(self) -> bool:
        return self.distribution not in (UNKNOWN, UNREPEATABLE)

    def stored(self, keep: Callable[[np.ndarray], object] = np.asarray) -> StoredDraw:
        """`keep` may put the values on disk. A mask takes one bit for each element."""
        is_mask = self.values.dtype == bool
        at = self.location
        return {
            "distribution": self.distribution,
            "shape": self.shape,
            "bits" if is_mask else "values": keep(np.packbits(self.values) if is_mask else self.values),
            "parameters": self.parameters,
            "scaling": self.scaling,
            "operand": self.operand,
            "at": at and (at.file, at.line, at.function, at.operation, at.code, at.layer),
            "source": self.source,
            "is_branch": self.is_branch,
            "is_data": self.is_data,
        }


UNREPEATABLE_DRAW = Draw(
    UNREPEATABLE, source="a generator of its own, or a state that changes with each call"
)


def _from_stored(stored: StoredDraw) -> Draw:
    if "bits" in stored:
        bits = np.unpackbits(np.asarray(stored["bits"]), count=math.prod(stored["shape"]))
        values = bits.view(bool).reshape(stored["shape"])
    else:
        values = np.asarray(stored["values"])
    location = None
    if stored["at"] is not None:
        file, line, function, operation, code, layer = stored["at"]
        location = Location(file, line, function, operation, code, layer=layer)
    return Draw(
        distribution=stored["distribution"],
        values=values,
        parameters={name: np.asarray(x) for name, x in stored["parameters"].items()},
        scaling=stored["scaling"],
        operand=stored["operand"],
        location=location,
        source=stored["source"],
        is_branch=stored["is_branch"],
        is_data=stored["is_data"],
    )


def draws_from(stored: Iterable[StoredDraw]) -> list[Draw]:
    return list(map(_from_stored, stored))


def is_certain(distribution: str, parameters: Parameters, size: int) -> bool:
    """Return whether the draw has only one possible outcome, as dropout at a rate of 0 has."""
    if "probability" in parameters:
        probability = parameters["probability"]
        return bool((probability <= 0).all() or (probability >= 1).all())
    if distribution == "integer":
        return bool((parameters["high"] - parameters["low"] <= 1).all())
    if distribution == "permutation":
        return size <= 1
    return size == 0


def outcomes(distribution: str, parameters: Parameters, values: np.ndarray) -> np.ndarray | None:
    """Return the discrete outcomes that the code goes on with, or None for a continuous draw."""
    if distribution == "uniform" and "probability" in parameters:
        return values < parameters["probability"]
    return values if values.dtype.kind in "biu" else None


def unseen_sides(draws: Iterable[Draw]) -> dict[bool, list[Location]]:
    """Return the lines that were never below their threshold, under True, and those never above it.

    Code that a draw such as LayerDrop's switches on or off has to be seen both ways.
    """
    unseen: dict[bool, list[Location]] = {}
    for draw in draws:
        if draw.distribution not in ("bernoulli", "uniform") or draw.location is None or draw.is_data:
            continue
        below = outcomes(draw.distribution, draw.parameters, draw.values)
        for side in (True, False):
            # Where Python has the threshold, only the two extremes are surely on its two sides.
            is_seen = not draw.is_branch if below is None else (below == side).any()
            if not is_seen:
                unseen.setdefault(side, []).append(draw.location)
    return unseen


def one_sided(draws: list[Draw]) -> list[Location]:
    """Return the places at which all of these draws, taken together, were on one side of their threshold."""
    draws_at = collections.Counter(draw.location for draw in draws)
    places = []
    for unseen in unseen_sides(draws).values():
        places += [at for at in set(unseen) if unseen.count(at) == draws_at[at]]
    return places
