"""Constants that only one side rounds to half precision.

The float64 runs have all their digits, so the formula is the same, and one rounding is too little to fail the
question of precision. Yet it shifts every result the same way, so it is reported.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import TypeVar

import ml_dtypes
import numpy as np

from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_half
from jaxgrad.parity._judge.tolerances import FLOOR

K = TypeVar("K", bound=Hashable)


@dataclasses.dataclass
class Scalars:
    """The magnitudes of the single numbers that a program computes with.

    Attributes:
        kept: Those that it has in float32 or wider.
        rounded: Those that it has in half precision, with the name of that dtype.
    """

    kept: set[float] = dataclasses.field(default_factory=set)
    rounded: set[tuple[float, str]] = dataclasses.field(default_factory=set)

    def add_rounded(self, number: np.ndarray) -> None:
        self.rounded.add((abs(float(number.astype(float).item())), number.dtype.name))


def with_scalars(
    results: dict[K, Measured], scalars: Scalars, coarsest: str, to_all: bool = False
) -> dict[K, Measured]:
    """They belong to the whole program. To keep a recording small, only its first result carries them."""
    if not is_half(coarsest):
        return results
    kept = tuple(sorted(filter(math.isfinite, scalars.kept)))
    rounded = tuple(sorted(scalars.rounded))
    carriers = list(results) if to_all else list(results)[:1]
    return results | {key: dataclasses.replace(results[key], kept=kept, rounded=rounded) for key in carriers}


def _is_changed_into(number: float, rounded: float, dtype: str) -> bool:
    if (
        not rounded
        or number > float(ml_dtypes.finfo(dtype).max)
        or math.isclose(number, rounded, rel_tol=FLOOR)
    ):
        return False
    return float(np.array(number).astype(dtype)) == rounded


def _rounded_only_by(side: Measured, other: Measured) -> Iterator[tuple[float, float, str]]:
    """Yield each number that `other` keeps, with what `side` has made of it, and in which dtype."""
    for rounded, dtype in set(side.rounded) - set(other.rounded):
        if any(math.isclose(rounded, number, rel_tol=FLOOR) for number in other.kept):
            continue  # Both have this very number.
        for number in filter(None, other.kept):
            if any(math.isclose(number, own, rel_tol=FLOOR) for own in side.kept):
                continue
            for meant in (number, 1 / number):  # One side may divide where the other multiplies.
                if _is_changed_into(meant, rounded, dtype):
                    yield meant, rounded, dtype


def one_sided_roundings(reference: Measured, port: Measured) -> list[str]:
    notes = []
    for name, other_name, side, other in (
        ("JAX", "torch", port, reference),
        ("torch", "JAX", reference, port),
    ):
        for meant, rounded, dtype in sorted(_rounded_only_by(side, other)):
            notes.append(
                f"{name} has the constant {rounded:.6g} in {dtype}, where {other_name} computes with "
                f"{meant:.6g}. "
                "For the same results, round it on both sides or on neither"
            )
    return notes
