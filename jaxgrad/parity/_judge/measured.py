"""One tensor as one side has computed it, with the evidence that the judge needs.

That includes the constants which only one side rounds to half precision. The float64 runs have all their
digits, so the formula is the same, and one rounding is too little to fail the question of precision. Yet it
shifts every result the same way, so it is reported.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, TypeVar

import ml_dtypes
import numpy as np

from jaxgrad.parity._judge.keys import Key
from jaxgrad.parity._judge.numbers import is_half, largest, typical_rounding
from jaxgrad.parity._judge.tolerances import FLOOR

Products = Literal["float32", "cudnn_tf32", "matmul_tf32", "global_tf32"]
"""How an accelerator has multiplied float32: with all its digits, or in TF32 under a setting of torch's."""


@dataclasses.dataclass(frozen=True)
class Measured:
    """One result of one side. All arrays have its shape.

    Attributes:
        value: As the user's code computes it.
        exact: From the same program with all arithmetic in float64.
        noise: How far `exact` moves when the inputs move by `NUDGE`. Only the reference measures it.
        constant_error: How far `exact` moves when the program's rounded constants move by their rounding.
        error: `value`'s distance from a float64 run that takes the same branches. Without it, the distance
            from `exact` serves, which also counts a ReLU input that rounds across 0. For the reference it is
            how far rounding could have moved a result with few elements, whose own error may be tiny by luck.
        fallback_reason: Why `exact` is missing or was not computed wholly in float64. Empty if it was.
        coarsest: The least precise dtype that the program computes in.
        dtype: The dtype that the result is kept in, if `value` is a difference that was taken in float64.
        unit: The size of what the result was computed from, against which it may have cancelled.
        weight_rounding: The rounding of a larger number that the result is a difference of.
        formula_only: The inputs are made up and too extreme for the dtype, so precision is not asked.
        allowed: The absolute tolerance that a version 1 recording has in place of all the above.
        kept: The program's `Scalars.kept`, if it computes in half precision.
        rounded: Its `Scalars.rounded`, likewise.
        is_trained: The result comes out of a training loop, whose optimizer may scale the rounding of a tiny
            gradient up to a whole step.
        is_frozen: The result is the gradient of a weight that torch does not train, so the port's may be 0.
        is_traced: False for a port that JAX cannot trace.
        products: Each way in which an accelerator has multiplied float32 in the program.
        may_have_jumped: `error` may count a ReLU input that rounds across 0 after all, since the device has
            no float64 to take its branches in.
        leeway: What each element may differ by, since the port is allowed a slightly different formula.
    """

    value: np.ndarray
    exact: np.ndarray | None = None
    noise: np.ndarray | None = None
    constant_error: np.ndarray | None = None
    error: np.ndarray | None = None
    fallback_reason: str = ""
    coarsest: str = "float64"
    dtype: str | None = None
    unit: float = 1.0
    weight_rounding: float = 0.0
    formula_only: bool = False
    allowed: float = 0.0
    kept: tuple[float, ...] = ()
    rounded: tuple[tuple[float, str], ...] = ()
    is_trained: bool = False
    is_frozen: bool = False
    is_traced: bool = True
    products: tuple[Products, ...] = ()
    may_have_jumped: bool = False
    leeway: np.ndarray | None = None

    @property
    def has_tf32(self) -> bool:
        return any(kind != "float32" for kind in self.products)

    @property
    def fewest_digits(self) -> str:
        """`coarsest`, but with TF32 counted as float16, which has as many digits."""
        if self.has_tf32 and not is_half(self.coarsest):
            return "float16"
        return self.coarsest

    @property
    def kept_in(self) -> np.dtype:
        """The dtype that the user's code keeps the result in."""
        return np.dtype(self.dtype or self.value.dtype)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: field for name, field in vars(self).items() if isinstance(field, np.ndarray)}

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Measured":
        """Return a copy in which `fn` has rearranged or cut every array."""
        changed: dict = {name: fn(array) for name, array in self.arrays().items()}
        return dataclasses.replace(self, **changed)


def as_update(change: Measured, dtype: np.dtype, weight_size: float) -> Measured:
    """`change` is a difference of two weights of this dtype and size."""
    weight_rounding = max(weight_size, largest(change.value)) * typical_rounding(dtype)
    best = change.value if change.exact is None else change.exact
    return dataclasses.replace(
        change,
        dtype=dtype.name,
        weight_rounding=weight_rounding,
        unit=largest(best) or weight_rounding or 1.0,
    )


Results = dict[Key, Measured]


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
