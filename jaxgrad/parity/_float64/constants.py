"""The constants of a traced JAX program, with the digits that tracing has rounded away."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxgrad.parity._float64.inputs import Constant, as_written, constant
from jaxgrad.parity._float64.jaxprs import AnyJaxpr, body_and_constants, inner_programs
from jaxgrad.parity._judge.numbers import bits, distance, epsilon, is_float, is_half, wide
from jaxgrad.parity._judge.tolerances import Measuring

# What jax.nn's activations multiply by, for programs that cast to a fixed dtype before they call one.
_WELL_KNOWN = np.array(
    [math.sqrt(0.5), math.sqrt(2), math.sqrt(2 / math.pi), 2 / math.sqrt(math.pi), 0.044715, 1 / 6]
)


def float_constants(jaxpr: AnyJaxpr) -> Iterator[tuple[int, np.ndarray]]:
    """Yield them in order of use, each with the `id` of its literal or variable."""
    body, consts = body_and_constants(jaxpr)

    def literals(atoms: Any) -> Iterator[tuple[int, np.ndarray]]:
        for atom in atoms:
            if isinstance(atom, Literal) and is_float(atom.aval):
                yield id(atom), np.asarray(atom.val, getattr(atom.aval, "dtype", None))

    for var, value in zip(body.constvars, consts, strict=False):
        if is_float(var.aval):
            yield id(var), np.asarray(value, var.aval.dtype)
    for eqn in body.eqns:
        yield from literals(eqn.invars)
        for program in inner_programs(eqn):
            yield from float_constants(program)
    yield from literals(body.outvars)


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


def unrounded_constants(jaxpr: AnyJaxpr, in_float64: AnyJaxpr | None) -> dict[int, Constant]:
    """Tracing has rounded the constants to the real dtype. A trace on float64 inputs shows their digits.

    One that follows the dtype, such as `finfo(x.dtype).eps`, has no counterpart there, and stays as it is.
    """
    own = list(float_constants(jaxpr))
    precise = [x for _, x in float_constants(in_float64)] if in_float64 else []
    unrounded_by_id: dict[int, Constant] = {}
    if len(own) == len(precise):  # The two traces are one program, so the constants pair by their places.
        for (key, x), digits in zip(own, precise, strict=True):
            if _rounded_as(digits, x.dtype) == _identity(x):
                unrounded_by_id[key] = Constant(digits)
    # The rest pair by their values.
    uses = collections.defaultdict(list)
    for key, x in own:
        uses[_identity(x)].append((key, x))
    originals = collections.defaultdict(list)
    for dtype in {x.dtype for _, x in own if bits(x.dtype) < 64}:
        for x in precise:
            originals[_rounded_as(x, dtype)].append(x)
    for identity, places in uses.items():
        _, rounded = places[0]
        constants = _for_each_use(rounded, len(places), originals[identity])
        for (key, _), unrounded in zip(places, constants, strict=True):
            unrounded_by_id.setdefault(key, unrounded)
    return unrounded_by_id
