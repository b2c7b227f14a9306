"""The inputs and constants of a float64 run.

Each is widened to the number that it stood for before it was rounded, or is moved in its last bits.

A port that multiplies by `0.1` has the float32 0.100000001490116 in its jaxpr, where torch keeps the Python
number. Left so, the two float64 runs would differ in the eighth digit. The digits are restored from a second
trace in float64, or else by taking a short decimal for what it looks like. A constant of which neither tells
is `perturbed` in a further run, which shows how much its rounding matters.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jax.extend.core import Literal

from jaxgrad.parity._float64.jaxprs import walk
from jaxgrad.parity._jax_internals import AnyJaxpr, Atom, body_and_constants, inner_programs, type_of
from jaxgrad.parity._judge.numbers import bits, distance, epsilon, in_parts, is_float, is_half, wide
from jaxgrad.parity._judge.tolerances import Measuring

_POWERS_OF_TEN = np.array([float(10**n) for n in range(23)])  # Those that float64 holds exactly.


def as_written(x: np.ndarray, digits: int = Measuring.INPUT_DIGITS) -> np.ndarray:
    """Return `x` in float64. An element that is the rounding of a short decimal becomes that decimal.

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
    """Return `x` in float64, with each element changed by a half to a whole of `share`, up or down.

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
    """Move `x` as far as rounding to `dtype` could. Real rounding may leave it in place by luck."""
    with np.errstate(over="ignore"):
        is_held = x.astype(dtype) == x
    return moved(x, Measuring.CONSTANT_ROUNDING * epsilon(dtype), keep=is_held, salt=salt)


# What jax.nn's activations multiply by, for programs that cast to a fixed dtype before they call one.
_WELL_KNOWN = np.array(
    [math.sqrt(0.5), math.sqrt(2), math.sqrt(2 / math.pi), 2 / math.sqrt(math.pi), 0.044715, 1 / 6]
)


def _float_literals(atoms: Iterable[Atom]) -> Iterator[tuple[int, np.ndarray]]:
    for atom in atoms:
        if isinstance(atom, Literal) and is_float(atom.aval):
            yield id(atom), np.asarray(atom.val, type_of(atom).dtype)


def _outside_equations(jaxpr: AnyJaxpr) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the float arrays that a program closes over, and the literals that it returns."""
    body, consts = body_and_constants(jaxpr)
    for var, value in zip(body.constvars, consts, strict=False):
        if is_float(var.aval):
            yield id(var), np.asarray(value, type_of(var).dtype)
    yield from _float_literals(body.outvars)


def float_constants(jaxpr: AnyJaxpr) -> Iterator[tuple[int, np.ndarray]]:
    """Yield them in the program's order, each with the `id` of its literal or variable."""
    yield from _outside_equations(jaxpr)
    for visit in walk(jaxpr):
        yield from _float_literals(visit.eqn.invars)
        for program in inner_programs(visit.eqn):
            yield from _outside_equations(program)


def _guessed(rounded: np.ndarray) -> Constant:
    """A guess rounds to the same number and keeps its error, so it can only spare an inconclusive verdict."""
    as_given = constant(rounded)
    if rounded.ndim or bits(rounded.dtype) not in (16, 32) or np.iscomplexobj(rounded):
        return as_given
    known = _WELL_KNOWN[_WELL_KNOWN.astype(rounded.dtype) == abs(rounded)]
    if known.size:
        guess = np.asarray(np.copysign(known[0], as_given.value))
    elif as_given.perturbed is not None and is_half(rounded.dtype):
        guess = as_written(rounded, Measuring.HALF_DIGITS)
    else:
        return as_given
    return Constant(guess, guess * (1 + Measuring.CONSTANT_ROUNDING * epsilon(rounded.dtype)))


_Identity = tuple[np.dtype, tuple[int, ...], bytes]


def _identity(x: np.ndarray) -> _Identity:
    return x.dtype, x.shape, x.tobytes()


def _rounded_as(x: np.ndarray, dtype: np.dtype) -> _Identity | None:
    """Return what tracing in `dtype` makes of a constant of the float64 trace.

    None if that is no float64 itself.
    """
    if bits(x.dtype) < 64 or np.iscomplexobj(x) != (dtype.kind == "c"):
        return None
    with np.errstate(over="ignore"):
        return _identity(x.astype(dtype))


def _for_each_use(rounded: np.ndarray, uses: int, originals: list[np.ndarray]) -> list[Constant]:
    """`originals` are the constants of the float64 trace that round to this one."""
    if not originals:
        return [_guessed(rounded)] * uses
    if all(np.array_equal(x, originals[0], equal_nan=True) for x in originals):
        return [Constant(originals[0])] * uses
    if len(originals) == uses:
        return [Constant(x) for x in originals]
    # Several constants round to this one, as 0.999 and 1 do in bfloat16, and nothing says which is which.
    value = wide(rounded)
    furthest = originals[int(np.argmax([distance(x, value).max() for x in originals]))]
    return [Constant(value, furthest)] * uses


_Constants = list[tuple[int, np.ndarray]]


def _paired_by_place(rounded: _Constants, precise: list[np.ndarray]) -> dict[int, Constant]:
    """If the two traces have equally many constants, they are taken to be one program."""
    paired = {}
    if len(rounded) == len(precise):
        for (key, x), digits in zip(rounded, precise, strict=True):
            if _rounded_as(digits, x.dtype) == _identity(x):
                paired[key] = Constant(digits)
    return paired


def _paired_by_value(rounded: _Constants, precise: list[np.ndarray]) -> dict[int, Constant]:
    uses = collections.defaultdict(list)
    for key, x in rounded:
        uses[_identity(x)].append((key, x))
    originals = collections.defaultdict(list)
    for dtype in {x.dtype for _, x in rounded if bits(x.dtype) < 64}:
        for x in precise:
            originals[_rounded_as(x, dtype)].append(x)
    paired: dict[int, Constant] = {}
    for identity, places in uses.items():
        _, value = places[0]
        constants = _for_each_use(value, len(places), originals[identity])
        for (key, _), unrounded in zip(places, constants, strict=True):
            paired.setdefault(key, unrounded)
    return paired


def unrounded_constants(jaxpr: AnyJaxpr, in_float64: AnyJaxpr | None) -> dict[int, Constant]:
    """Return the float constants by the `id` of their literals or variables, with their digits restored.

    Tracing has rounded them to the real dtype. A trace on float64 inputs shows their digits. One that follows
    the dtype, such as `finfo(x.dtype).eps`, has no counterpart there, and stays as it is.
    """
    rounded = list(float_constants(jaxpr))
    precise = [x for _, x in float_constants(in_float64)] if in_float64 else []
    return _paired_by_value(rounded, precise) | _paired_by_place(rounded, precise)
