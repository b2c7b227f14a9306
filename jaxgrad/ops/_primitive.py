"""A primitive that returns a given value and has a given derivative, at every order.

torch applies a false gradient again on each further backward pass. A `custom_vjp` does not, since its
forward rule is differentiated like any other code, and `lax.scan` drops a `custom_jvp` after one pass. A
primitive's JVP rule survives every transformation. This one lowers to nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgrad._numerics import standard_promotion
from jaxgrad.ops._pallas import allow_in_kernels


class Blocked(NamedTuple):
    """The slope that turns everything into zero, inf and NaN too."""


Slope = Array | Blocked | None


class Term(NamedTuple):
    """One input of an elementwise op, and the derivative of the output by it.

    A slope of None is 1. A boolean one is a mask.
    """

    input: Array
    slope: Slope = None


@standard_promotion
def apply_slope(g: Array, slope: Slope, dtype: Any) -> Array:
    """Multiply a tangent or cotangent by `slope`, and round once to `dtype`."""
    if slope is None:
        return g.astype(dtype)
    if isinstance(slope, Blocked):
        return jnp.zeros_like(g, dtype)
    if slope.dtype == bool:
        # Not `slope * g`: XLA makes that a select, which hides a blocked inf or NaN under jit only.
        return jnp.where(slope, g, g * 0).astype(dtype)
    return (g * slope).astype(dtype)


_linearized_p = Primitive("jaxgrad_linearized")


def linearized(value: Array, terms: Sequence[Term]) -> Array:
    """`value`, whose tangent is the sum over `terms` of the slope times the input's tangent."""
    allow_in_kernels(_linearized_p)
    operands, tree = jax.tree.flatten(tuple(terms))
    return _linearized_p.bind(value, *operands, tree=tree)


def batched_with(values: Sequence[Array], others: Any) -> list[Array]:
    """`values`, which `vmap` now batches as soon as it batches a leaf of `others`. It costs nothing."""
    anchor = linearized(jnp.zeros(()), [Term(other, Blocked()) for other in jax.tree.leaves(others)])
    return [linearized(value, [Term(anchor, Blocked())]) for value in values]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, tree: Any) -> tuple[Array, Any]:
    out = _linearized_p.bind(*primals, tree=tree)
    pairs = zip(tree.unflatten(primals[1:]), tree.unflatten(tangents[1:]), strict=True)
    parts = [
        apply_slope(tangent.input, term.slope, out.dtype)
        for term, tangent in pairs
        if not isinstance(tangent.input, ad.Zero) and not isinstance(term.slope, Blocked)
    ]
    return out, sum(parts[1:], parts[0]) if parts else ad.Zero(jax.typeof(out).to_tangent_aval())


def _transpose(g: Any, value: Any, *operands: Any, tree: Any) -> list[Any]:
    """For `jax.linear_transpose`, which then gives what `jax.vjp` gives."""
    cotangents = []
    for term in tree.unflatten(operands):
        flows = ad.is_undefined_primal(term.input) and not isinstance(g, ad.Zero)
        if ad.is_undefined_primal(term.slope):
            raise TypeError("this op's slope depends on its input, so it has no linear transpose")
        cotangents.append(apply_slope(jnp.asarray(g), term.slope, term.input.aval.dtype) if flows else None)
        cotangents += [None for _ in jax.tree.leaves(term.slope)]
    return [None, *cotangents]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], *, tree: Any) -> tuple[Array, int]:
    # The output is batched even if only a slope is. Otherwise the cotangents of a shared input would be
    # summed over the batch before they met their slopes.
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    batched = next(x for x, dim in zip(moved, dims, strict=True) if dim is not None)
    rank = moved[0].ndim - (dims[0] is not None)

    def align(x: Array, dim: int | None) -> Array:
        return x if dim is None else jax.lax.expand_dims(x, range(1, rank + 2 - x.ndim))

    def spread(x: Array) -> Array:
        return x if x.ndim > rank else jax.vmap(lambda _: x)(batched)

    value, *rest = map(align, moved, dims)
    terms = [Term(spread(term.input), term.slope) for term in tree.unflatten(rest)]
    return linearized(spread(value), terms), 0


_linearized_p.def_impl(lambda value, *_, tree: value)
_linearized_p.def_abstract_eval(lambda value, *_, tree: value)
mlir.register_lowering(_linearized_p, lambda context, value, *_, tree: [value])
ad.primitive_jvps[_linearized_p] = _jvp
ad.primitive_transposes[_linearized_p] = _transpose
batching.primitive_batchers[_linearized_p] = _batch
