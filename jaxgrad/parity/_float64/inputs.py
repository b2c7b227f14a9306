"""The inputs of a float64 run: widening numbers to what they stood for, and moving them in their last bits."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxgrad.parity._judge.numbers import bits, epsilon, in_parts, wide
from jaxgrad.parity._judge.tolerances import Measuring

_POWERS_OF_TEN = np.array([float(10**n) for n in range(23)])  # Those that float64 holds exactly.


def as_written(x: np.ndarray, digits: int = Measuring.INPUT_DIGITS) -> np.ndarray:
    """`x` in float64, with the elements that are roundings of short decimals as those decimals.

    A float32 input of 0.1 then still lies on a threshold that the code spells `0.1`.
    """

    def restored(part: np.ndarray) -> np.ndarray:
        exact = part.astype(float)
        places = np.nan_to_num(digits - 1 - np.floor(np.log10(np.abs(exact))))
        shift = _POWERS_OF_TEN[places.clip(0, len(_POWERS_OF_TEN) - 1).astype(int)]
        decimal = np.round(exact * shift) / shift
        is_decimal = (decimal.astype(x.dtype) == part) & ~is_plain(exact, Measuring.PLAIN_BITS)
        return np.where(is_decimal, decimal, exact)

    return in_parts(restored, float, x)


def widen_input(x: np.ndarray) -> np.ndarray:
    return as_written(x) if x.dtype == np.float32 else wide(x)


def is_plain(x: np.ndarray, significant_bits: int) -> np.ndarray:
    """Return where a float64 has so few bits that it is hardly the result of rounding: 0, 6, 2.5, 1/64."""
    unused = np.uint64((1 << (53 - significant_bits)) - 1)
    return ((x.view(np.uint64) & unused) == 0) | ~np.isfinite(x)


def _hashed_change(x: np.ndarray, salt: int) -> np.ndarray:
    """Return for each magnitude a number between 0.5 and 1, with either sign."""
    hashed = np.abs(x).view(np.uint64) + np.uint64(salt)
    for _ in range(2):
        hashed ^= hashed >> np.uint64(32)
        hashed *= np.uint64(0x9E3779B97F4A7C15)
    change = hashed.view(np.int64) * 2.0**-64
    return change + np.copysign(0.5, change)


def moved(x: np.ndarray, share: float, keep: np.ndarray | None = None, salt: int = 0) -> np.ndarray:
    """`x` in float64, each element changed by a half to a whole of `share`, up or down.

    The change is a hash of the magnitude, so ties stay ties. Where `keep` is true nothing changes. By default
    that is at the small multiples of 1/2, where functions have their kinks.
    """
    if np.iscomplexobj(x):
        result = np.empty(x.shape, complex)
        result.real = moved(x.real, share, keep, salt)
        result.imag = moved(x.imag, share, keep, salt)
        return result

    def move(part: np.ndarray, stays: np.ndarray | None = None) -> np.ndarray:
        part = wide(part)
        if stays is None:
            stays = (np.abs(part) < Measuring.KINKS_BELOW) & (np.rint(2 * part) == 2 * part)
        change = _hashed_change(part, salt)
        change[stays] = 0
        return part * (1 + share * change)

    if keep is None:
        return in_parts(move, float, x)
    return in_parts(move, float, x, np.asarray(keep))


class Constant(NamedTuple):
    """A constant of a program."""

    value: np.ndarray
    """In float64."""
    perturbed: np.ndarray | None = None
    """Another value that it may have had before it was rounded, unless that is known."""

    def chosen(self, perturb_constants: bool) -> np.ndarray:
        return self.perturbed if perturb_constants and self.perturbed is not None else self.value


def constant(x: np.ndarray) -> Constant:
    """Return what can be said of a constant from its own digits."""
    if bits(x.dtype) == 64:
        return Constant(x)
    value = widen_input(x) if x.size <= Measuring.WRITTEN_SIZE else wide(x)
    is_decimal = value != wide(x)
    # Rounding rarely leaves the last half of the digits zero.
    is_short = is_plain(np.array(value.real), ml_dtypes.finfo(x.dtype).nmant // 2 + 1)
    is_certain = (is_decimal | is_short) & (value.imag == 0)
    if np.all(is_certain):
        return Constant(value)
    return Constant(value, moved(value, Measuring.CONSTANT_ROUNDING * epsilon(x.dtype), keep=is_certain))


def jittered(x: np.ndarray) -> np.ndarray:
    """Other values that a result in the real dtype may have had.

    Its error follows the larger elements too.
    """
    exact = wide(x)
    finite = np.abs(exact[np.isfinite(exact)])
    typical = float(finite.mean()) if finite.size else 0.0
    sizes = np.nan_to_num(np.abs(exact), posinf=0) + typical
    with np.errstate(over="ignore", invalid="ignore"):
        change = moved(sizes, Measuring.JITTER * epsilon(x.dtype), keep=exact == 0) - sizes
    return exact + np.nan_to_num(change, posinf=0, neginf=0)


def as_if_rounded(x: np.ndarray, dtype: np.dtype, salt: int) -> np.ndarray:
    """`x`, moved as far as rounding to `dtype` could move it. Real rounding may leave it in place by luck."""
    with np.errstate(over="ignore"):
        is_held = x.astype(dtype) == x
    return moved(x, Measuring.CONSTANT_ROUNDING * epsilon(dtype), keep=is_held, salt=salt)
