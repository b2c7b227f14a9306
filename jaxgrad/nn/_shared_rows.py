"""Noticing that a parameter is shared by more rows than a unit-scaled function can count.

Unit scaling divides a parameter's gradient by the root of the number of rows that add to it. Inside `vmap` or
`shard_map` a function sees only its own slice of the rows. That is too few if the gradient is then summed
over the slices:

    jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, xs).sum())  # One gradient for all slices: refused.
    jax.vmap(jax.grad(loss), (None, 0))(w, xs)  # Each slice has its own gradient: right.
    jax.grad(lambda ws: jax.vmap(loss)(ws, xs).sum())  # Each slice has its own weights: right.

Only a primitive can tell the first two apart, by the order in which its rules are called. This one returns
the parameter. Its batching rule notes that the rows are mapped and the parameter is not, and its JVP rule
raises if it finds that note.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgrad._mesh_axes import may_differ_along
from jaxgrad.ops._pallas import allow_in_kernels

_counted_p = Primitive("jaxgrad_rows_are_counted")


def require_all_rows(param: Array, x: Array) -> Array:
    """Return `param`. Differentiating it raises if its gradient is a sum over more rows than `x` has."""
    param = jnp.asarray(param)
    is_shared = set(may_differ_along([x])) - set(may_differ_along([param]))
    # This number is never computed. It is mapped wherever `x` is, and has no derivative.
    of_input = jnp.any(x != 0)
    allow_in_kernels(_counted_p)
    return _counted_p.bind(param, of_input, shared_under="shard_map" if is_shared else None)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, shared_under: str | None
) -> tuple[Array, int | None]:
    param_dim, input_dim = dims
    if param_dim is None and input_dim is not None:
        shared_under = "vmap"
    return _counted_p.bind(*operands, shared_under=shared_under), param_dim


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, shared_under: str | None) -> tuple[Array, Any]:
    if isinstance(tangents[0], ad.Zero):
        return _counted_p.bind(*primals, shared_under=shared_under), tangents[0]
    if shared_under is not None:
        raise ValueError(
            "a parameter's gradient is scaled by the number of rows that share it. This parameter is shared "
            f"by all slices of a {shared_under}, but only one slice's rows can be counted. Pass batch_size=, "
            "the number of rows in all slices together"
        )
    return primals[0], tangents[0]


_counted_p.def_impl(lambda param, of_input, *, shared_under: param)
_counted_p.def_abstract_eval(lambda param, of_input, *, shared_under: param)
mlir.register_lowering(_counted_p, lambda context, param, of_input, *, shared_under: [param])
ad.primitive_jvps[_counted_p] = _jvp
ad.primitive_transposes[_counted_p] = lambda g, param, of_input, *, shared_under: [g, None]
batching.primitive_batchers[_counted_p] = _batch
