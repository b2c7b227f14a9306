"""Measuring how much of a result is rounding noise, and the tolerance that follows from it.

The reference is run again on inputs that are moved by a rounding error or two. Whatever that changes, another
framework's rounding can change too.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

Key = TypeVar("Key")

# bytes per real number: (the move in machine epsilons, the factor on the change it makes, the least
# tolerance in machine epsilons). Float64 can afford to allow for special functions that differ by library.
_MARGINS = {2: (1, 2, 1), 4: (2, 4, 8), 8: (2, 16, 1024)}


def is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def wide(x: Any) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


def scale_of(x: np.ndarray) -> float:
    size = np.abs(wide(x))
    return float(size.max(initial=0, where=np.isfinite(size)))


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _margins(dtype: Any) -> tuple[int, int, int]:
    return _MARGINS[max(jnp.finfo(dtype).bits // 8, 2)]


def jitter(x: Any, trial: int, strength: float = 1) -> Any:
    """`x`, moved in its last bits. Equal elements stay equal and multiples of 1/2 stay put, to keep kinks."""
    if not isinstance(x, np.ndarray) or not is_inexact(x):
        return x
    if np.iscomplexobj(x):
        moved = np.empty_like(x)
        moved.real, moved.imag = jitter(x.real, trial, strength), jitter(x.imag, trial, strength)
        return moved
    exact = x.astype(float).reshape(-1)
    mixed = exact.view(np.uint64) + np.uint64(trial + 1) * np.uint64(0x1234567)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    move = mixed.view(np.int64) * (strength * _margins(x.dtype)[0] * epsilon(x.dtype) / 2.0**63)
    with np.errstate(invalid="ignore", over="ignore"):
        fixed = ~np.isfinite(exact) | ((np.abs(exact) < 64) & (exact * 2 == np.round(exact * 2)))
        return np.where(fixed, exact, exact + exact * move).astype(x.dtype).reshape(x.shape)


def change(reference: np.ndarray, other: np.ndarray | None, *, jumps: bool = False) -> float:
    """The largest difference. Unless `jumps`, a few elements that crossed a discontinuity do not count."""
    if other is None or other.shape != reference.shape or not is_inexact(reference):
        return 0.0
    with np.errstate(invalid="ignore"):
        difference = np.abs(wide(reference) - wide(other)).reshape(-1)
    difference = difference[np.isfinite(difference)]
    if jumps or not difference.size:
        return float(difference.max(initial=0))
    typical = float(np.median(difference[:: 1 + difference.size // 100_000]))
    return min(float(difference.max()), 100 * max(typical, epsilon(reference.dtype) * scale_of(reference)))


def allowance(reference: np.ndarray, noise: float = 0.0) -> float:
    """The absolute tolerance for a tensor that jitter changes by `noise`."""
    if not is_inexact(reference):
        return 0.0
    _, factor, floor = _margins(reference.dtype)
    flushed = np.finfo(np.float64 if jnp.finfo(reference.dtype).bits == 64 else np.float32).tiny  # By XLA.
    return factor * noise + floor * epsilon(reference.dtype) * scale_of(reference) + float(flushed)


def allowances(
    reference: Mapping[Key, np.ndarray], reruns: Iterable[Mapping[Key, np.ndarray]], *, jumps: bool = False
) -> dict[Key, float]:
    noise = dict.fromkeys(reference, 0.0)
    for rerun in reruns:
        noise = {
            key: max(old, change(reference[key], rerun.get(key), jumps=jumps)) for key, old in noise.items()
        }
    return {key: allowance(value, noise[key]) for key, value in reference.items()}


def same_results(first: Mapping[Key, np.ndarray], second: Mapping[Key, np.ndarray]) -> bool:
    """Whether two runs on the same input agree, up to the order of a parallel sum."""
    return first.keys() == second.keys() and all(
        change(value, second[key], jumps=True) <= 64 * allowance(value) for key, value in first.items()
    )
