"""One random draw of torch's. Its fields are a stored format: see docs/formats.md."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.parity._judge.finding import Location

UNKNOWN = "unknown"
"""The distribution of randomness that cannot be replayed."""
UNREPEATABLE = "unrepeatable"
"""The same, where even two runs of torch differ."""
COMPILED = "a compiled kernel"
"""The source of numbers that moved torch's generator without any operation that could be seen."""
NUMPY = "NumPy's generator"
PYTHON = "Python's `random`"
HALF_UNDERFLOW = 2.0**-14
"""The smallest normal number in float16."""
SINGLE_UNDERFLOW = 1e-30
"""The same in float32 and bfloat16, with room for a division by a sum."""
_SAMPLES = 64

Parameters = dict[str, np.ndarray]
StoredDraw = dict[str, Any]


@functools.lru_cache(maxsize=256)
def _sampled_positions(size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False)


def samples_of(x: np.ndarray) -> np.ndarray:
    """Return a few elements, from positions that depend only on how many there are."""
    return np.asarray(x.flat[_sampled_positions(x.size)], np.float32)


class Site(NamedTuple):
    """What identifies a draw in another run of the same code.

    Attributes:
        kind: Its distribution, or the generator that is not torch's.
        ordinal: How many such draws the run has made before it. None stands for all of them.
    """

    file: str
    line: int
    kind: str
    is_scalar: bool = True
    ordinal: int | None = None

    def whole_line(self) -> "Site":
        return self._replace(ordinal=None)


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
        is_clipped: It goes through `clamp`, `abs` or the like, so that rare values take another path.
        has_crossed_clips: Its values have fallen on both sides of each bound of those.
        is_data: A training loop drew it outside the model, so the port may get it with its batch.
        cuts: Where the code tells its values apart by a comparison or by rounding. Each is the lowest value
            on the upper side.
        spread: The size of the result in which it first meets the data. A larger one has broadcast it.
        origin: A digest of the generator's state before it. Two draws from one state are no coincidence.
        is_seeded: The code seeds its generator itself, so that each call draws the same.
        is_unused: No result of the function is computed from it.
        is_forced: The check has chosen its values, to see an outcome that was rare.
        is_trusted: Its recording does not have what would verify it, and cannot be asked for that.
        underflow: A category's probability that is below this may have been rounded to 0.
        site: It is known only in the process that has run torch.
        is_condition: It is a mask that is joined with another, or that selects. This is not stored either.
        parts: The draws that the check has stacked to make this one.
    """

    distribution: str
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    parameters: Parameters = dataclasses.field(default_factory=dict)
    scaling: tuple[float, float] | None = None
    operand: np.ndarray | None = None
    location: Location | None = None
    source: str = ""
    is_branch: bool = False
    is_clipped: bool = False
    has_crossed_clips: bool = False
    is_data: bool = False
    cuts: tuple[float, ...] = ()
    spread: int | None = None
    origin: str = ""
    is_seeded: bool = False
    is_unused: bool = False
    is_forced: bool = False
    is_trusted: bool = False
    underflow: float = HALF_UNDERFLOW
    site: Site | None = None
    is_condition: bool = False
    parts: tuple["Draw", ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_replayable(self) -> bool:
        return self.distribution not in (UNKNOWN, UNREPEATABLE)

    @property
    def has_telling_operand(self) -> bool:
        """Whether that has too many different values to correlate with another tensor by chance."""
        return self.operand is not None and len(set(self.operand.tolist())) >= 4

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
            "is_clipped": self.is_clipped,
            "has_crossed_clips": self.has_crossed_clips,
            "is_data": self.is_data,
            "cuts": self.cuts,
            "spread": self.spread,
            "origin": self.origin,
            "is_seeded": self.is_seeded,
            "is_unused": self.is_unused,
            "is_forced": self.is_forced,
            "is_trusted": self.is_trusted,
            "underflow": self.underflow,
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
        cuts=tuple(stored["cuts"]),
        spread=stored["spread"],
        origin=stored["origin"],
        is_seeded=stored["is_seeded"],
        is_unused=stored["is_unused"],
        is_forced=stored["is_forced"],
        is_trusted=stored["is_trusted"],
        # A recording need not have these.
        has_crossed_clips=stored.get("has_crossed_clips", False),
        is_clipped=stored.get("is_clipped", False),
        underflow=stored.get("underflow", HALF_UNDERFLOW),
    )


def draws_from(stored: Iterable[StoredDraw]) -> list[Draw]:
    return list(map(_from_stored, stored))


def integer_cuts(comparison: str, threshold: float) -> set[int]:
    """Return the `Draw.cuts` of comparing integers with a threshold on their right, such as by "lt"."""
    cuts = set()
    if comparison not in ("le", "gt"):
        cuts.add(math.ceil(threshold))
    if comparison not in ("lt", "ge"):
        cuts.add(math.floor(threshold) + 1)
    return cuts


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
