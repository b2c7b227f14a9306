"""Floating-point arrays in NumPy: widening them, and moving them in their last bits."""

import itertools
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_PART = 1 << 16
_POWERS_OF_TEN = np.array([float(10**n) for n in range(23)])  # Those that float64 holds exactly.


def is_float_dtype(dtype: np.dtype) -> bool:
    """Real or complex. NumPy does not count bfloat16 and the float8s among its floats."""
    return dtype.kind in "fc" or "float" in dtype.name.removeprefix("float0")


def is_float(x: object) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and is_float_dtype(dtype)


def epsilon(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def bits(dtype: DTypeLike) -> int:
    """Per real number."""
    return ml_dtypes.finfo(dtype).bits


def wide(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


def _in_parts(fn: Callable[..., np.ndarray], dtype: DTypeLike, *arrays: np.ndarray) -> np.ndarray:
    """An elementwise `fn` of flat arrays, applied so that its temporaries stay small."""
    flat = [x.reshape(-1) for x in arrays]
    result = np.empty(flat[0].size, dtype)
    with np.errstate(all="ignore"):
        for start in range(0, result.size, _PART):
            result[start : start + _PART] = fn(*(x[start : start + _PART] for x in flat))
    return result.reshape(arrays[0].shape)


def distance(a: ArrayLike, b: ArrayLike, dtype: DTypeLike = float) -> np.ndarray:
    """Zero where both have the same NaN or infinity, and infinite where only one has."""

    def gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = wide(a), wide(b)
        found = np.abs(a - b)
        if np.isfinite(found).all():
            return found
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.where(np.isnan(found), np.inf, found))

    return _in_parts(gap, dtype, np.asarray(a), np.asarray(b))


def carried_over(a: np.ndarray, b: np.ndarray, *sources: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """`b - a`, in each element cut off at the largest share by which a pair of `sources` differs there."""

    def share(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x, y = wide(x), wide(y)
        return np.nan_to_num(abs(y - x) / np.maximum(abs(x), abs(y)))

    def cut_off(x: np.ndarray, y: np.ndarray, *flat: np.ndarray) -> np.ndarray:
        # `flat` holds the two sides of each source in turn.
        limit = np.max(list(map(share, flat[::2], flat[1::2])), axis=0)
        return np.nan_to_num((wide(y) - wide(x)) * np.minimum(limit / share(x, y), 1))

    return _in_parts(cut_off, np.result_type(a, np.float32), a, b, *itertools.chain(*sources))


def largest(x: ArrayLike) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(x if np.asarray(x).dtype == np.float32 else wide(x))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def as_written(x: np.ndarray, digits: int = 3) -> np.ndarray:
    """`x` in float64, with the elements that are roundings of short decimals as those decimals.

    A float32 input of 0.1 then still lies on a threshold that the code spells `0.1`.
    """

    def restored(part: np.ndarray) -> np.ndarray:
        exact = part.astype(float)
        places = np.nan_to_num(digits - 1 - np.floor(np.log10(np.abs(exact))))
        shift = _POWERS_OF_TEN[places.clip(0, len(_POWERS_OF_TEN) - 1).astype(int)]
        decimal = np.round(exact * shift) / shift
        return np.where((decimal.astype(x.dtype) == part) & ~is_plain(exact, 4), decimal, exact)

    return _in_parts(restored, float, x)


def widen_input(x: np.ndarray) -> np.ndarray:
    return as_written(x) if x.dtype == np.float32 else wide(x)


def is_plain(x: np.ndarray, significant_bits: int) -> np.ndarray:
    """Where a float64 has so few bits that it is hardly the result of rounding: 0, 6, 2.5, 1/64."""
    unused = np.uint64((1 << (53 - significant_bits)) - 1)
    return ((x.view(np.uint64) & unused) == 0) | ~np.isfinite(x)


def moved(x: np.ndarray, share: float, keep: np.ndarray | None = None, salt: int = 0) -> np.ndarray:
    """`x` in float64, each element changed by a half to a whole of `share`, up or down.

    The change is a hash of the magnitude, so ties stay ties. Where `keep` is true nothing changes. By default
    that is at the small multiples of 1/2, where functions have their kinks.
    """
    if np.iscomplexobj(x):
        result = np.empty(x.shape, complex)
        result.real, result.imag = moved(x.real, share, keep, salt), moved(x.imag, share, keep, salt)
        return result

    def move(part: np.ndarray, stays: np.ndarray | None = None) -> np.ndarray:
        part = wide(part)
        hashed = np.abs(part).view(np.uint64) + np.uint64(salt)
        for _ in range(2):
            hashed ^= hashed >> np.uint64(32)
            hashed *= np.uint64(0x9E3779B97F4A7C15)
        change = hashed.view(np.int64) * 2.0**-64
        change += np.copysign(0.5, change)
        change[(np.abs(part) < 64) & (np.rint(2 * part) == 2 * part) if stays is None else stays] = 0
        return part * (1 + share * change)

    return _in_parts(move, float, x) if keep is None else _in_parts(move, float, x, np.asarray(keep))


def constant(x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """A constant of a program in float64 and, if it may have been rounded, a value that it may have had."""
    if bits(x.dtype) == 64:
        return x, None
    value = widen_input(x) if x.size <= 1024 else wide(x)
    certain = is_plain(np.array(value.real), ml_dtypes.finfo(x.dtype).nmant // 2 + 1) | (value != wide(x))
    if np.all(certain & (value.imag == 0)):
        return value, None
    return value, moved(value, epsilon(x.dtype) / 2, keep=certain & (value.imag == 0))


FOLDED = 16381  # A prime, so that no stride of a tensor lines up with it.


def folded(x: np.ndarray) -> np.ndarray:
    """A large tensor as `FOLDED` weighted sums. Each element is in one, so none escapes comparison."""
    if x.size <= 4 * FOLDED or not is_float(x):
        return np.array(x)
    flat, starts = x.reshape(-1), range(0, x.size, FOLDED)
    rng, sums = np.random.default_rng(0), wide(np.zeros(FOLDED, x.dtype))
    weights = rng.uniform(0.5, 1.5, len(starts)) * rng.choice([-1, 1], len(starts)) / np.sqrt(len(starts))
    with np.errstate(invalid="ignore", over="ignore"):
        for start, weight in zip(starts, weights, strict=True):
            part = flat[start : start + FOLDED]
            sums[: part.size] += weight * wide(part)
    return sums


def folded_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(wide(folded(np.asarray(after))) - wide(folded(np.asarray(before))))
