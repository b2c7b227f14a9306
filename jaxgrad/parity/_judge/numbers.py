"""Floating-point arrays in NumPy: their dtypes, their distances, and large ones in little memory."""

import dataclasses
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxgrad.parity._judge.tolerances import Measuring

_PART = 1 << 16


def is_float_dtype(dtype: np.dtype) -> bool:
    """Return whether it is a real or complex float. NumPy does not count bfloat16 and the float8s."""
    return dtype.kind in "fc" or "float" in dtype.name.removeprefix("float0")


def is_float(x: object) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and is_float_dtype(dtype)


def epsilon(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def typical_rounding(dtype: DTypeLike) -> float:
    """Return the relative error that rounding to `dtype` makes on average."""
    return epsilon(dtype) / 4


def bits(dtype: DTypeLike) -> int:
    """Return the number of bits that one real number takes."""
    return ml_dtypes.finfo(dtype).bits


def wide(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


def scaled(x: np.ndarray, factor: float) -> np.ndarray:
    """Return the product in the dtype of `x`."""
    return x if factor == 1 else np.asarray(x * x.dtype.type(factor))


def in_parts(fn: Callable[..., np.ndarray], dtype: DTypeLike, *arrays: np.ndarray) -> np.ndarray:
    """Return an elementwise `fn` of flat arrays, applied so that its temporaries stay small."""
    flat = [x.reshape(-1) for x in arrays]
    result = np.empty(flat[0].size, dtype)
    with np.errstate(all="ignore"):
        for start in range(0, result.size, _PART):
            result[start : start + _PART] = fn(*(x[start : start + _PART] for x in flat))
    return result.reshape(arrays[0].shape)


def distance(a: ArrayLike, b: ArrayLike, dtype: DTypeLike = float) -> np.ndarray:
    """Return the gaps. One is zero where both have the same NaN or infinity, and infinite if only one has."""

    def gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a = wide(a)
        b = wide(b)
        gaps = np.abs(a - b)
        if np.isfinite(gaps).all():
            return gaps
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))

    return in_parts(gap, dtype, np.asarray(a), np.asarray(b))


def is_half(dtype: DTypeLike) -> bool:
    """Return whether the dtype has half precision, or less."""
    return bits(dtype) <= Measuring.HALF_BITS


def largest(x: ArrayLike) -> float:
    """Return the largest finite magnitude."""
    x = np.asarray(x)
    if x.dtype != np.float32:  # A float32 tensor is often large, and needs no wider copy.
        x = wide(x)
    sizes = np.abs(x)
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


FOLDED = 16381  # A prime, so that no stride of a tensor lines up with it.
UNFOLDED = 4 * FOLDED


def folded(x: np.ndarray) -> np.ndarray:
    """Return a large tensor as `FOLDED` weighted sums. Each element is in one, so none escapes comparison."""
    if x.size <= UNFOLDED or not is_float(x):
        return np.array(x)
    flat = np.asarray(x).reshape(-1)
    starts = range(0, x.size, FOLDED)
    rng = np.random.default_rng(0)
    sums = wide(np.zeros(FOLDED, x.dtype))
    weights = rng.uniform(0.5, 1.5, len(starts)) * rng.choice([-1, 1], len(starts)) / np.sqrt(len(starts))
    with np.errstate(invalid="ignore", over="ignore"):
        for start, weight in zip(starts, weights, strict=True):
            part = flat[start : start + FOLDED]
            sums[: part.size] += weight * wide(part)
    return sums


def folded_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    new = wide(folded(np.asarray(after)))
    with np.errstate(invalid="ignore"):
        return np.asarray(new - (new if before is after else wide(folded(np.asarray(before)))))


@dataclasses.dataclass
class DtypeUse:
    given: set[np.dtype] = dataclasses.field(default_factory=set)
    """Of the inputs and the results."""
    cast: set[np.dtype] = dataclasses.field(default_factory=set)
    """That other floats are cast to."""
    computed: set[np.dtype] = dataclasses.field(default_factory=set)
    """That arithmetic is done on."""

    def deliberate(self) -> frozenset[np.dtype]:
        """A program that casts to a narrow dtype only to cast back is quantising, and so is any float8."""
        used = [dtype for dtype in self.given | self.computed if is_float_dtype(dtype)]
        finest = min(map(epsilon, used), default=0)
        deliberate = set()
        for dtype in self.cast:
            is_round_trip = is_half(dtype) and dtype not in used and epsilon(dtype) > finest
            if is_round_trip or bits(dtype) < Measuring.HALF_BITS:
                deliberate.add(dtype)
        return frozenset(deliberate)

    def coarsest(self) -> str:
        used = (self.given | self.computed) - self.deliberate()
        return max([np.dtype(float), *filter(is_float_dtype, used)], key=epsilon).name
