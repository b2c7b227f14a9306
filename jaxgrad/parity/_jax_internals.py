"""What the checks rely on in JAX, and JAX does not document.

A new release of JAX can change any of this without an error: a draw or a loss would just no longer be found.
So it is all in this file, and `parity_tests/parity/test_jax_internals.py` has a test for each part.

The names and parameters of the primitives of `jax.lax`, such as "add" and "scan", are used in other files
too. `_float64/interpreter.py` needs them for its rules, which `test_float64.py` runs on each version.
"""

import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, take_current_trace

# The structure of a jaxpr

AnyJaxpr: TypeAlias = Any
"""A `Jaxpr` or a `ClosedJaxpr`. Newer versions of JAX have one class for both."""
Equation: TypeAlias = JaxprEqn
Atom: TypeAlias = Var | Literal
"""An operand of an equation."""

CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "remat2",
    "checkpoint",
    "remat",
    "custom_jvp_call",
    "custom_vjp_call",
)
"""The primitives that only run their inner program once, under the names that they have in any version."""
PLACEMENTS = ("sharding_constraint", "reshard", "device_put")
"""The primitives that only say on which devices an array is."""
FOREIGN_CALLS = ("ffi_call", "pure_callback", "io_callback")
"""The primitives that run code which JAX has not traced."""
GRADIENT_SUM = "add_any"
"""The primitive with which a backward pass adds up the gradients of a value that is used twice."""


def type_of(atom: Atom) -> ShapedArray:
    """Return the shape and the dtype of a variable or a literal."""
    return cast(ShapedArray, atom.aval)


def body_and_constants(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """Return the program itself, and the values of its `constvars`."""
    return body_of(jaxpr), list(getattr(jaxpr, "consts", ()))


def body_of(jaxpr: AnyJaxpr) -> Jaxpr:
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def inner_programs(eqn: Equation) -> list[AnyJaxpr]:
    """Return the programs among the equation's parameters, such as the branches of a `cond`."""
    programs = []
    for param in eqn.params.values():
        candidates = param if isinstance(param, tuple) else (param,)
        programs += [x for x in candidates if hasattr(x, "eqns")]
    return programs


def with_visible_programs(jaxpr: AnyJaxpr, arguments: Sequence[object]) -> AnyJaxpr:
    """Return an equal program in which `inner_programs` finds everything.

    The newer forms of `remat` and `custom_vjp` hide their programs in objects, until they are lowered.
    """
    if not body_of(jaxpr).is_high:
        return jaxpr
    return jax.jit(jaxpr_as_fun(jaxpr)).trace(*arguments).lojax.jaxpr


def scan_operands(eqn: Equation) -> tuple[int, int]:
    """Return how many operands of a scan are fixed, and how many are carried.

    The parameters that say so differ by version. But only what is scanned over loses an axis in the body.
    """

    def count_unsliced(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outside, inside, strict=True))

    body = body_of(eqn.params["jaxpr"])
    carried = count_unsliced(eqn.outvars, body.outvars)
    return count_unsliced(eqn.invars, body.invars) - carried, carried


def holds_numbers(dtype_name: str) -> bool:
    """Return False for random keys, and for `float0`, the empty gradient of an integer."""
    return not dtype_name.startswith(("key", "float0", "[("))


# Where an equation comes from


class Transformations(NamedTuple):
    """What JAX has applied to an equation, within the program that the equation is in.

    Attributes:
        is_differentiated: It has been traced under `grad`, `vjp` or `jvp`.
        is_transposed: It is in a backward pass.
        is_recomputed: It belongs to the forward pass, and `remat` repeats it in the backward pass.
        outer_vmaps: How many `vmap`s are around it, without those inside the differentiated function.
    """

    is_differentiated: bool
    is_transposed: bool
    is_recomputed: bool
    outer_vmaps: int


def scope_path(eqn: Equation) -> str:
    """Return the transformations and named scopes around the equation, as in "vmap(jvp(attention))"."""
    return str(eqn.source_info.name_stack)


def transformations_of(eqn: Equation) -> Transformations:
    path = scope_path(eqn)
    outside, _, _ = path.partition("jvp(")
    return Transformations(
        is_differentiated="jvp(" in path,
        is_transposed="transpose(" in path,
        is_recomputed="rematted_computation" in path,
        outer_vmaps=outside.count("vmap("),
    )


def source_lines(eqn: Equation) -> Iterator[tuple[str, int, str]]:
    """Yield the file, the line and the function of each call behind the equation, the innermost first."""
    if eqn.source_info.traceback is not None:
        for frame in eqn.source_info.traceback.frames:
            yield frame.file_name, frame.line_num, frame.function_name


def source_instructions(eqn: Equation) -> Iterator[tuple[types.CodeType, int]]:
    """Yield the same calls as code and an offset in it, which tells two calls on one line apart."""
    if eqn.source_info.traceback is not None:
        yield from zip(*eqn.source_info.traceback.raw_frames(), strict=True)


# The functions of `jax.random`. Each calls a jitted helper, whose name and body a jaxpr shows.

DISTRIBUTIONS = {
    "_bernoulli": "bernoulli",
    "_beta": "beta",
    "_dirichlet": "dirichlet",
    "_exponential": "exponential",
    "_gamma": "gamma",
    "_gumbel": "gumbel",
    "_laplace": "laplace",
    "_normal": "normal",
    "_poisson": "poisson",
    "_randint": "integer",
    "_shuffle": "permutation",
    "_uniform": "uniform",
}
"""For each helper whose result torch's draw can replace, the distribution as `Draw` calls it."""
SEEDING = "random_seed"
"""The primitive that makes a key from an integer."""
RANDOM_SOURCES = ("random_bits", "random_gamma", "random_poisson")
"""The primitives that turn a key into numbers."""


def jitted_name(eqn: Equation) -> str:
    """Return the name of the function that a `jit` equation calls. Most other equations have none."""
    return eqn.params.get("name", "")


def is_in_jax_random(file: str) -> bool:
    """Return whether this file of a framework's is a part of `jax.random`."""
    return "random" in file


def _last(helper: Jaxpr, primitive: str) -> Equation:
    return next(eqn for eqn in reversed(helper.eqns) if eqn.primitive.name == primitive)


def bernoulli_probability(helper: Jaxpr) -> tuple[Atom, bool]:
    """Return `p` in `_bernoulli`, and whether it is compared with twice the digits of its dtype.

    That function ends with `uniform < p`, or in the mode "high" with `low_digits < p - high_digits`.
    """
    threshold = helper.eqns[-1].invars[-1]
    for eqn in helper.eqns:
        if eqn.primitive.name == "sub" and eqn.outvars[0] is threshold:
            return eqn.invars[0], True
    return threshold, False


def is_in_log_space(eqn: Equation) -> bool:
    """Return whether this equation inside `_gamma` gives logarithms, as it does for `loggamma`."""
    return bool(eqn.params.get("log_space"))


def integer_range(helper: Jaxpr) -> tuple[Atom, Atom]:
    """Return `low` and `count` in `_randint`, which ends with `low + bits % count`."""
    return _last(helper, "add").invars[0], _last(helper, "rem").invars[1]


def standard_uniform(helper: Jaxpr) -> Var:
    """Return the variable of `_uniform` that lies between 0 and 1.

    That function reads random bits as a float between 1 and 2, subtracts 1, and scales the result.
    """
    (between_1_and_2,) = _last(helper, "bitcast_convert_type").outvars
    subtraction = next(eqn for eqn in helper.eqns if any(x is between_1_and_2 for x in eqn.invars))
    (standard,) = subtraction.outvars
    return standard


def searched_sums(eqn: Equation) -> Atom | None:
    """Return the running sums in which `choice` looks up a uniform number, if this equation does that."""
    return eqn.invars[0] if "searchsorted" in jitted_name(eqn) else None


def summed_probabilities(eqn: Equation) -> Atom | None:
    """Return what this equation makes running sums of, if it does that along the last axis."""
    for program in inner_programs(eqn):
        for inner in body_of(program).eqns:
            if inner.primitive.name == "cumsum" and inner.params["axis"] == type_of(eqn.invars[0]).ndim - 1:
                return eqn.invars[0]
    return None


def shuffled_axis(helper: Jaxpr) -> int:
    """Return the axis that `_shuffle` permutes, which it does by sorting random numbers."""
    return _last(helper, "sort").params["dimension"]


# Compiling

QUICK_TO_COMPILE: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
"""XLA's options for a program that runs only a few times."""
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False

_ABBREVIATION = re.compile(r" at 0x|\.\.\.|<function|[Cc]allback")


def is_self_contained(lowered_text: str) -> bool:
    """Return whether all programs that are lowered to this text can share one executable.

    The text does not say what a callback does, what a constant that is passed on the side holds, or which
    devices a program that is spread over several has.
    """
    has_callback = "callback" in lowered_text
    has_hidden_constant = "jax.const" in lowered_text
    is_on_one_device = "mhlo.num_partitions = 1 " in lowered_text
    return is_on_one_device and not has_callback and not has_hidden_constant


def parameters_as_text(eqn: Equation) -> str | None:
    """Return a text that is equal only for equal parameters, or None if there is none.

    The text of an inner program, a function or a long array does not say all that is in it. The inner program
    of a scatter does no harm, since the primitive determines it.
    """
    if inner_programs(eqn) and "scatter" not in eqn.primitive.name:
        return None
    text = str(eqn.params)
    return None if _ABBREVIATION.search(text) else text


def is_of_current_trace(tracer: jax.core.Tracer) -> bool:
    """Return False for one that has leaked out of a `jit` or a `grad`."""
    with take_current_trace() as trace:
        return tracer._trace is trace
