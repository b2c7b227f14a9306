"""Checks of arguments. A traced value is unknown while tracing, so only concrete ones are checked."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeGuard

import jax
import numpy as np


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a Python number, which stays known inside `jit`."""
    return isinstance(value, int | float | complex)


def is_array_like(value: object) -> bool:
    return is_number(value) or isinstance(value, jax.Array | np.ndarray | np.generic)


def concrete(value: Any) -> np.ndarray | None:
    """`value` on the host, or None if it is traced."""
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


@dataclass(frozen=True)
class Interval:
    """The values that an argument may take. `ends` says which of the two ends belong to it."""

    low: float
    high: float
    ends: str = "[)"

    def check(self, name: str, value: Any) -> None:
        if not is_array_like(value):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        known = concrete(value)
        if known is None:
            return
        if np.iscomplexobj(known) and np.any(known.imag != 0):
            raise TypeError(f"{name} must be real, got {value}")
        known = np.real(known).astype(np.float64)
        above = known >= self.low if self.ends[0] == "[" else known > self.low
        below = known <= self.high if self.ends[1] == "]" else known < self.high
        if not np.all(above & below):
            span = f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
            raise ValueError(f"{name} must be in {span}, got {value}")


class _Learnable(Interval):
    """An interval for the numbers that people type. An array may have been learned, and may lie outside it.

    Meta-SGD learns negative learning rates, for example. They work under `jit`, and so have to without it.
    """

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, jax.Array | np.ndarray):
            ANY_NUMBER.check(name, value)
        else:
            super().check(name, value)


ANY_NUMBER = Interval(-np.inf, np.inf, "[]")
LEARNABLE = _Learnable(0, np.inf, "[]")
FINITE = Interval(-np.inf, np.inf, "()")
NON_NEGATIVE = Interval(0, np.inf, "[]")
POSITIVE = Interval(0, np.inf, "(]")
FRACTION = Interval(0, 1, "[]")
BELOW_ONE = Interval(0, 1, "[)")


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_scalar(name: str, value: Any) -> None:
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")


def check_transformation(name: str, value: object) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"{name} must be an optax transformation, got {type(value).__name__}")
