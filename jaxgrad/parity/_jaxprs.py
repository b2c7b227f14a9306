"""Reading a traced JAX program: its constants, and what it does with each dtype."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxgrad.parity import _numbers
from jaxgrad.parity._dtypes import DtypeUse

# A `Jaxpr` or a `ClosedJaxpr`. Newer versions of JAX have one class for both.
AnyJaxpr = Any
Equation = Any
_MOVES = frozenset(
    [
        "convert_element_type",
        "optimization_barrier",
        "reshape",
        "transpose",
        "broadcast_in_dim",
        "squeeze",
        "slice",
        "concatenate",
        "copy",
        "stop_gradient",
        "gather",
        "dynamic_slice",
        "rev",
    ]
)
_FORMATS = {(8, 23): np.dtype(np.float32), (8, 7): np.dtype(jnp.bfloat16), (5, 10): np.dtype(np.float16)}
# What jax.nn's activations multiply by, for programs that cast to half precision before they call one.
_WELL_KNOWN = np.array(
    [math.sqrt(0.5), math.sqrt(2), math.sqrt(2 / math.pi), 2 / math.sqrt(math.pi), 0.044715, 1 / 6]
)


def opened(jaxpr: AnyJaxpr) -> tuple[AnyJaxpr, list[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def inner_programs(eqn: Equation) -> list[AnyJaxpr]:
    values = [x for param in eqn.params.values() for x in (param if isinstance(param, tuple) else (param,))]
    return [x for x in values if hasattr(x, "eqns")]


def rounds_to(eqn: Equation) -> np.dtype | None:
    """The dtype that a `reduce_precision` imitates, if any."""
    return _FORMATS.get((eqn.params["exponent_bits"], eqn.params["mantissa_bits"]))


def reads_only_high_bits(eqn: Equation, body: AnyJaxpr) -> bool:
    """Whether this takes a float's bits only to mask or shift the lowest away, which float64 can do too.

    `signbit` does that. From jax 0.12 on so does the derivative of `erf`, and with it every exact GELU's.
    """
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    (number,), (bits,) = eqn.invars, eqn.outvars
    if not _numbers.is_float(number.aval) or number.aval.shape != bits.aval.shape:
        return False

    def drops_lowest_bit(user: Equation) -> bool:
        operand = user.invars[-1]
        if not isinstance(operand, Literal):
            return False
        if user.primitive.name == "and":
            return int(operand.val) % 2 == 0
        return user.primitive.name.startswith("shift_right") and int(operand.val) > 0

    users = [other for other in body.eqns if any(atom is bits for atom in other.invars)]
    return not any(atom is bits for atom in body.outvars) and all(map(drops_lowest_bit, users))


def scan_operands(eqn: Equation) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many carried. Its parameters differ by version."""
    body, _ = opened(eqn.params["jaxpr"])
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars, strict=True))
    unsliced = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars, strict=True))
    return unsliced - carried, carried


def _equations(jaxpr: AnyJaxpr) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        if not (inner := inner_programs(eqn)):
            yield eqn
        for program in inner:
            yield from _equations(program)


def dtype_use(jaxpr: AnyJaxpr) -> DtypeUse:
    def floats(atoms: Any) -> set[np.dtype]:
        return {atom.aval.dtype for atom in atoms if _numbers.is_float(atom.aval)}

    body, _ = opened(jaxpr)
    use = DtypeUse(given=floats([*body.invars, *body.outvars]))
    for eqn in _equations(body):
        if eqn.primitive.name == "reduce_precision":
            use.cast.update(filter(None, [rounds_to(eqn)]))
        elif eqn.primitive.name not in _MOVES:
            use.computed |= floats(eqn.invars)
        elif floats(eqn.invars):
            use.cast |= floats(eqn.outvars) - floats(eqn.invars)
    return use


def float_constants(jaxpr: AnyJaxpr) -> Iterator[tuple[int, np.ndarray]]:
    """In order of use, each with the `id` of its literal or variable."""
    body, consts = opened(jaxpr)

    def literals(atoms: Any) -> Iterator[tuple[int, np.ndarray]]:
        for atom in atoms:
            if isinstance(atom, Literal) and _numbers.is_float(atom.aval):
                yield id(atom), np.asarray(atom.val, getattr(atom.aval, "dtype", None))

    for var, value in zip(body.constvars, consts, strict=False):
        if _numbers.is_float(var.aval):
            yield id(var), np.asarray(value, var.aval.dtype)
    for eqn in body.eqns:
        yield from literals(eqn.invars)
        for program in inner_programs(eqn):
            yield from float_constants(program)
    yield from literals(body.outvars)


class Constant(NamedTuple):
    value: np.ndarray
    """In float64."""
    shaken: np.ndarray | None = None
    """Another value that it may have had before it was rounded, unless that is known."""


def _guessed(rounded: np.ndarray) -> Constant:
    """A guess rounds to the same number and keeps its doubt, so it can only spare an inconclusive verdict."""
    value, shaken = _numbers.constant(rounded)
    if rounded.ndim or _numbers.bits(rounded.dtype) != 16:
        return Constant(value, shaken)
    known = _WELL_KNOWN[_WELL_KNOWN.astype(rounded.dtype) == abs(rounded)]
    if not known.size and shaken is None:
        return Constant(value)
    guess = np.asarray(np.copysign(known[0], value)) if known.size else _numbers.as_written(rounded, 2)
    return Constant(guess, guess * (1 + _numbers.epsilon(rounded.dtype) / 2))


def unrounded_constants(jaxpr: AnyJaxpr, in_float64: AnyJaxpr | None) -> dict[int, Constant]:
    """Tracing has rounded the constants to the real dtype. A trace on float64 inputs shows their digits.

    One that follows the dtype, such as `finfo(x.dtype).eps`, has no counterpart there, and stays as it is.
    """

    def identity(x: np.ndarray) -> tuple[Any, ...]:
        return x.dtype, x.shape, x.tobytes()

    def rounded_as(x: np.ndarray, dtype: np.dtype) -> tuple[Any, ...] | None:
        if _numbers.bits(x.dtype) < 64 or np.iscomplexobj(x) != (dtype.kind == "c"):
            return None
        with np.errstate(over="ignore"):
            return identity(x.astype(dtype))

    own = list(float_constants(jaxpr))
    precise = [x for _, x in float_constants(in_float64)] if in_float64 else []
    found: dict[int, Constant] = {}
    if len(own) == len(precise):  # The two traces are one program, so the constants pair by their places.
        for (key, x), twin in zip(own, precise, strict=True):
            if rounded_as(twin, x.dtype) == identity(x):
                found[key] = Constant(twin)
    uses, originals = collections.defaultdict(list), collections.defaultdict(list)
    for key, x in own:
        uses[identity(x)].append((key, x))
    for dtype in {dtype for dtype, _, _ in uses if _numbers.bits(dtype) < 64}:
        for x in precise:
            originals[rounded_as(x, dtype)].append(x)
    for rounded, places in uses.items():
        values = originals[rounded]
        if values and all(np.array_equal(x, values[0], equal_nan=True) for x in values):
            values = values[:1] * len(places)
        if len(values) == len(places):
            constants = list(map(Constant, values))
        elif values:  # Several constants round to this one, as 0.999 and 1 do in bfloat16.
            value = _numbers.wide(places[0][1])
            furthest = values[int(np.argmax([_numbers.distance(x, value).max() for x in values]))]
            constants = [Constant(value, furthest)] * len(places)
        else:
            constants = [_guessed(places[0][1])] * len(places)
        for (key, _), constant in zip(places, constants, strict=True):
            found.setdefault(key, constant)
    return found
