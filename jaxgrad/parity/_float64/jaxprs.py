"""Reading a traced JAX program: its inner programs, and what it does with each dtype."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from jaxgrad.parity._judge.numbers import DtypeUse, is_float

# A `Jaxpr` or a `ClosedJaxpr`. Newer versions of JAX have one class for both.
AnyJaxpr = Any
Equation = Any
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
STEPS = ("sign", "floor", "ceil", "round")
"""The operations whose float results jump."""
_FORMATS = {(8, 23): np.dtype(np.float32), (8, 7): np.dtype(jnp.bfloat16), (5, 10): np.dtype(np.float16)}


def traced(fn: Callable[..., Any], *example: Any) -> tuple[AnyJaxpr, Any]:
    """Return the program, and the shapes of its results."""
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(
        *example
    )  # JAX caches by function.
    if body_and_constants(jaxpr)[0].is_high:
        # The newer forms of `remat` and `custom_vjp` hide their programs in objects, until they are lowered.
        jaxpr = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jax.tree.leaves(example)).lojax.jaxpr
    return jaxpr, shapes


def body_and_constants(jaxpr: AnyJaxpr) -> tuple[AnyJaxpr, list[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def inner_programs(eqn: Equation) -> list[AnyJaxpr]:
    programs = []
    for param in eqn.params.values():
        candidates = param if isinstance(param, tuple) else (param,)
        programs += [x for x in candidates if hasattr(x, "eqns")]
    return programs


def rounds_to(eqn: Equation) -> np.dtype | None:
    """Return the dtype that a `reduce_precision` imitates, if any."""
    return _FORMATS.get((eqn.params["exponent_bits"], eqn.params["mantissa_bits"]))


def reads_only_high_bits(eqn: Equation, body: AnyJaxpr) -> bool:
    """Return whether this reads a float's bits only to drop the lowest, which float64 can do too.

    `signbit` does that. From jax 0.12 on so does the derivative of `erf`, and with it every exact GELU's.
    """
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    (number,) = eqn.invars
    (bits,) = eqn.outvars
    if not is_float(number.aval) or number.aval.shape != bits.aval.shape:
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
    """Return how many operands of a scan are fixed, and how many carried.

    Its parameters differ by version.
    """
    body, _ = body_and_constants(eqn.params["jaxpr"])
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars, strict=True))
    unsliced = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars, strict=True))
    return unsliced - carried, carried


def scan_order(eqn: Equation) -> range:
    """Return the indices of a scan's iterations, in the order in which it takes them."""
    indices = range(eqn.params["length"])
    return indices[::-1] if eqn.params["reverse"] else indices


def equations(jaxpr: AnyJaxpr) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        if not (inner := inner_programs(eqn)):
            yield eqn
        for program in inner:
            yield from equations(program)


def has_jumps(jaxpr: AnyJaxpr) -> bool:
    """Return whether a rounding could change a result by much, as by turning a comparison round."""
    for eqn in equations(body_and_constants(jaxpr)[0]):
        reads_floats = any(is_float(atom.aval) for atom in eqn.invars)
        is_discrete = eqn.primitive.name in STEPS or not all(is_float(var.aval) for var in eqn.outvars)
        if reads_floats and is_discrete:
            return True
    return False


def float32_products(jaxpr: AnyJaxpr) -> list[bool]:
    """Return for each product and convolution of float32 whether it asks for all the digits."""
    highest = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
    found = []
    for eqn in equations(body_and_constants(jaxpr)[0]):
        is_product = eqn.primitive.name in ("dot_general", "ragged_dot_general", "conv_general_dilated")
        if is_product and eqn.invars[0].aval.dtype in (np.float32, np.complex64):
            found.append(eqn.params["precision"] in (highest, lax.Precision.HIGHEST))
    return found


def dtype_use(jaxpr: AnyJaxpr) -> DtypeUse:
    def floats(atoms: Any) -> set[np.dtype]:
        return {atom.aval.dtype for atom in atoms if is_float(atom.aval)}

    body, _ = body_and_constants(jaxpr)
    use = DtypeUse(given=floats([*body.invars, *body.outvars]))
    for eqn in equations(body):
        if eqn.primitive.name == "reduce_precision":
            use.cast.update(filter(None, [rounds_to(eqn)]))
        elif eqn.primitive.name not in MOVES:
            use.computed |= floats(eqn.invars)
        elif floats(eqn.invars):
            use.cast |= floats(eqn.outvars) - floats(eqn.invars)
    return use
