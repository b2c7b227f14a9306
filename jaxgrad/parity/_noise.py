"""Measuring how much of a result is rounding noise, and the tolerance that follows from it.

The reference is run again on inputs that are moved by a rounding error or two. Whatever that changes, another
framework's rounding can change too. So can whatever separates it from float64.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Key = TypeVar("Key")
Result = TypeVar("Result")

# bytes per real number: (the move in machine epsilons, the factor on the change it makes, the least
# tolerance in machine epsilons). Float64 can afford to allow for special functions that differ by library.
_MARGINS = {2: (1, 2, 1), 4: (2, 4, 8), 8: (2, 16, 1024)}


def is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def wide(x: Any) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


def at_least_32(x: Any) -> np.ndarray:
    """Enough for a difference or a maximum, and for a large float32 tensor far cheaper than `wide`."""
    return np.asarray(x) if np.asarray(x).dtype in (np.float32, np.complex64) else wide(x)


def _largest(sizes: np.ndarray) -> float:
    """Of the finite ones."""
    largest = float(sizes.max(initial=0))
    return largest if np.isfinite(largest) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


def scale_of(x: np.ndarray) -> float:
    return _largest(np.abs(at_least_32(x)))


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.abs(at_least_32(a) - at_least_32(b)))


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
    exact = at_least_32(x).reshape(-1)
    size = exact.itemsize
    # A hash of each element's bits, as a signed integer, says how far it moves.
    odd = np.random.default_rng(trial).integers(2 ** (8 * size - 1), dtype=f"u{size}") * 2 + 1
    bits = exact.view(f"u{size}")
    move = ((bits ^ (bits >> 4 * size)) * odd).view(f"i{size}").astype(exact.dtype)
    move *= strength * _margins(x.dtype)[0] * epsilon(x.dtype) / 2.0 ** (8 * size - 1)
    with np.errstate(invalid="ignore", over="ignore"):
        fixed = ~np.isfinite(exact) | ((np.abs(exact) < 64) & (exact * 2 == np.round(exact * 2)))
        return np.where(fixed, exact, exact + exact * move).astype(x.dtype, copy=False).reshape(x.shape)


def change(reference: np.ndarray, other: np.ndarray | None, *, jumps: bool = False) -> float:
    """The largest difference. Unless `jumps`, a few elements that crossed a discontinuity do not count."""
    if other is None or other.shape != reference.shape or not is_inexact(reference):
        return 0.0
    difference = distance(reference, other).reshape(-1)
    largest, sample = _largest(difference), difference[:: 1 + difference.size // 100_000]
    if jumps or not largest:
        return largest
    typical = float(np.median(np.nan_to_num(sample, posinf=0)))
    return min(largest, 100 * max(typical, epsilon(reference.dtype) * scale_of(reference)))


def allowance(reference: np.ndarray, noise: float = 0.0) -> float:
    """The absolute tolerance for a tensor that jitter changes by `noise`."""
    if not is_inexact(reference):
        return 0.0
    _, factor, floor = _margins(reference.dtype)
    flushed = np.finfo(np.float64 if jnp.finfo(reference.dtype).bits == 64 else np.float32).tiny  # By XLA.
    return factor * noise + floor * epsilon(reference.dtype) * scale_of(reference) + float(flushed)


def in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda x: wide(x) if is_inexact(x) else x, tree)


def widened(
    reference: Mapping[Key, np.ndarray], exact: Callable[[], Mapping[Key, np.ndarray]]
) -> Mapping[Key, np.ndarray]:
    """The results of `exact`, which runs in float64. Empty if it cannot, or if the reference already does."""
    if not any(is_inexact(x) and jnp.finfo(x.dtype).bits < 64 for x in reference.values()):
        return {}
    try:
        return exact()
    except (RuntimeError, TypeError):  # The reference has float32 tensors of its own.
        return {}


def growing_allowances(
    reference: Mapping[Key, np.ndarray],
    reruns: Iterable[Mapping[Key, np.ndarray]],
    exact: Callable[[], Mapping[Key, np.ndarray]] = dict,
    *,
    jumps: bool = False,
) -> Iterator[dict[Key, float]]:
    """The tolerances after each of `reruns` and then `exact`, for a caller that can stop once they suffice.

    `exact` runs in float64. It shows errors that jitter does not stir, such as the bias of a long sum.
    """
    allowed = {key: allowance(value) for key, value in reference.items()}

    def measured(rerun: Mapping[Key, np.ndarray], jumps: bool) -> dict[Key, float]:
        return {key: allowance(x, change(x, rerun.get(key), jumps=jumps)) for key, x in reference.items()}

    for rerun in reruns:
        allowed = {key: max(allowed[key], new) for key, new in measured(rerun, jumps).items()}
        yield allowed
    if in_full := widened(reference, exact):
        gaps = measured(in_full, jumps=True)
        # A far larger gap may be no rounding, but a reference that depends on its dtype.
        yield {key: gaps[key] if old < gaps[key] < 300 * old else old for key, old in allowed.items()}


def allowances(
    reference: Mapping[Key, np.ndarray],
    reruns: Iterable[Mapping[Key, np.ndarray]],
    exact: Callable[[], Mapping[Key, np.ndarray]],
) -> dict[Key, float]:
    return list(growing_allowances(reference, reruns, exact))[-1]


def repeatable(
    run: Callable[[], Result], values: Callable[[Result], Mapping[Any, np.ndarray]]
) -> Result | None:
    """A result that `run` gives twice in a row, up to the order of a parallel sum. None if it is random.

    The third try allows for a very first run that differs from all later ones.
    """
    result = run()
    for _ in range(2):
        before, result = values(result), run()
        after = values(result)
        if before.keys() == after.keys() and all(
            change(x, after[key], jumps=True) <= 64 * allowance(x) for key, x in before.items()
        ):
            return result
    return None
