"""Reading a traced JAX program: walking through its equations, and what it does with each dtype."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var

from jaxgrad._params import PyTree
from jaxgrad.parity._jax_internals import (
    AnyJaxpr,
    Atom,
    Equation,
    body_of,
    inner_programs,
    type_of,
    with_visible_programs,
)
from jaxgrad.parity._judge.numbers import DtypeUse, is_float

MOVES = frozenset(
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
"""The operations that do no arithmetic."""
STEPS = ("sign", "floor", "ceil", "round")
"""The operations whose float results jump."""
_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
# By the bits of the exponent and of the mantissa.
_FORMATS = {(8, 23): np.dtype(np.float32), (8, 7): np.dtype(jnp.bfloat16), (5, 10): np.dtype(np.float16)}


@contextlib.contextmanager
def _without_logging_errors() -> Iterator[None]:
    """A step may log its loss. `logging` cannot format a tracer, and would print a traceback."""
    before = logging.raiseExceptions
    logging.raiseExceptions = False
    try:
        yield
    finally:
        logging.raiseExceptions = before


def traced(fn: Callable[..., PyTree], *example: PyTree) -> tuple[AnyJaxpr, PyTree]:
    """Return the program, and the shapes of its results."""
    # JAX caches traces by function. A new lambda makes it see what has changed in `fn` since an earlier one.
    with _without_logging_errors():
        jaxpr, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*example)
    return with_visible_programs(jaxpr, jax.tree.leaves(example)), shapes


class Visit(NamedTuple):
    """An equation, with its place in the nested program.

    Attributes:
        body: The program that has the equation.
        callers: The equations around that program, such as a `jit` or a `scan`, the innermost first.
    """

    eqn: Equation
    body: Jaxpr
    callers: tuple[Equation, ...]


def walk(
    jaxpr: AnyJaxpr,
    *,
    select: Callable[[Jaxpr], Iterable[Equation]] = lambda body: body.eqns,
    enters: Callable[[Equation], bool] = lambda eqn: True,
) -> Iterator[Visit]:
    """Yield the equations in order. Each is followed by those of the programs inside it.

    Args:
        jaxpr: The outermost program.
        select: Gives those equations of a program that are to be visited.
        enters: Says whether to go into the programs of an equation that has been visited.
    """

    def visit(body: Jaxpr, callers: tuple[Equation, ...]) -> Iterator[Visit]:
        for eqn in select(body):
            yield Visit(eqn, body, callers)
            programs = inner_programs(eqn)
            if programs and enters(eqn):
                for program in programs:
                    yield from visit(body_of(program), (eqn, *callers))

    return visit(body_of(jaxpr), ())


def equations_inside(eqn: Equation) -> Iterator[Equation]:
    """Yield the equations of the programs inside this one, at any depth."""
    for program in inner_programs(eqn):
        for visit in walk(program):
            yield visit.eqn


def _operations(jaxpr: AnyJaxpr) -> Iterator[Equation]:
    """Yield the equations that compute something themselves."""
    return (visit.eqn for visit in walk(jaxpr) if not inner_programs(visit.eqn))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def reads(eqn: Equation, var: Var) -> bool:
    return any(atom is var for atom in eqn.invars)


def is_ref(atom: Atom) -> bool:
    """Return whether it is a mutable array."""
    return isinstance(atom.aval, jax.ref.AbstractRef)


def needed_for(atoms: Sequence[Atom], eqns: Sequence[Equation]) -> list[Equation]:
    """Return those of `eqns` that the atoms are computed by, or that have side effects, in order."""
    wanted = set(variables(atoms))
    needed = []
    for eqn in reversed(eqns):
        if not wanted.isdisjoint(eqn.outvars) or eqn.effects:
            wanted.update(variables(eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def scan_order(eqn: Equation) -> range:
    """Return the indices of a scan's iterations, in the order in which it takes them."""
    indices = range(eqn.params["length"])
    return indices[::-1] if eqn.params["reverse"] else indices


def rounds_to(eqn: Equation) -> np.dtype | None:
    """Return the dtype that a `reduce_precision` imitates, if any."""
    return _FORMATS.get((eqn.params["exponent_bits"], eqn.params["mantissa_bits"]))


def _drops_lowest_bit(eqn: Equation) -> bool:
    operand = eqn.invars[-1]
    if not isinstance(operand, Literal):
        return False
    if eqn.primitive.name == "and":
        return int(operand.val) % 2 == 0
    return eqn.primitive.name.startswith("shift_right") and int(operand.val) > 0


def reads_only_high_bits(eqn: Equation, body: Jaxpr) -> bool:
    """Return whether this reads a float's bits only to drop the lowest, which float64 can do too.

    `signbit` does that. From jax 0.12 on so does the derivative of `erf`, and with it every exact GELU's.
    """
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    (operand,) = eqn.invars
    (bits,) = eqn.outvars
    if not is_float(operand.aval) or type_of(operand).shape != type_of(bits).shape:
        return False
    if any(atom is bits for atom in body.outvars):
        return False
    return all(_drops_lowest_bit(other) for other in body.eqns if reads(other, bits))


def _float_dtypes(atoms: Iterable[Atom]) -> set[np.dtype]:
    return {type_of(atom).dtype for atom in atoms if is_float(atom.aval)}


def has_jumps(jaxpr: AnyJaxpr) -> bool:
    """Return whether a rounding could change a result by much, as by turning a comparison round."""
    for eqn in _operations(jaxpr):
        is_discrete = eqn.primitive.name in STEPS or not all(is_float(var.aval) for var in eqn.outvars)
        if is_discrete and _float_dtypes(eqn.invars):
            return True
    return False


def float32_products(jaxpr: AnyJaxpr) -> list[bool]:
    """Return for each product and convolution of float32 whether it asks for all the digits."""
    highest = lax.Precision.HIGHEST
    found = []
    for eqn in _operations(jaxpr):
        if eqn.primitive.name in _PRODUCTS and type_of(eqn.invars[0]).dtype in (np.float32, np.complex64):
            found.append(eqn.params["precision"] in (highest, (highest, highest)))
    return found


def dtype_use(jaxpr: AnyJaxpr) -> DtypeUse:
    """Return which float dtypes the program takes or returns, computes in, and casts to."""
    body = body_of(jaxpr)
    use = DtypeUse(given=_float_dtypes([*body.invars, *body.outvars]))
    for eqn in _operations(body):
        operand_dtypes = _float_dtypes(eqn.invars)
        if eqn.primitive.name == "reduce_precision":
            use.cast.update(filter(None, [rounds_to(eqn)]))
        elif eqn.primitive.name not in MOVES:
            use.computed |= operand_dtypes
        elif operand_dtypes:
            use.cast |= _float_dtypes(eqn.outvars) - operand_dtypes
    return use
