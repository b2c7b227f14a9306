"""Choosing and applying the constant factors of unit scaling."""

import functools
import math
import statistics
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxgrad import ops
from jaxgrad._checks import check_choice, check_count
from jaxgrad._mesh_axes import may_differ_along

Constraint = Literal[
    "to_output_scale",
    "to_grad_input_scale",
    "to_left_grad_scale",
    "to_right_grad_scale",
    "gmean",
    "hmean",
    "amean",
    None,
]


def forward(x: Array, factor: float) -> Array:
    return ops.scale_fwd(x, factor, forward_mode=True)


def backward(x: Array, factor: float) -> Array:
    return ops.scale_bwd(x, factor, forward_mode=True)


def between(first: float, last: float, share: float) -> float:
    """So far from `first` to `last` on a logarithmic axis."""
    return first * (last / first) ** share


def constrained(constraint: Constraint, *wanted: float) -> tuple[float, ...]:
    """The factors to use, from those that the output and then each input's gradient want."""
    inputs = ["to_grad_input_scale"] if len(wanted) == 2 else ["to_left_grad_scale", "to_right_grad_scale"]
    shared = dict(zip(["to_output_scale", *inputs], wanted, strict=True)) | {
        "gmean": math.prod(wanted) ** (1 / len(wanted)),
        "hmean": statistics.harmonic_mean(wanted),
        "amean": statistics.fmean(wanted),
    }
    check_choice("constraint", constraint, [*shared, None])
    return wanted if constraint is None else (shared[constraint],) * len(wanted)


def rows(batch_size: int | None, shape: tuple[int, ...]) -> int:
    """The number of rows over all lanes, where one lane has rows of `shape`."""
    local = max(math.prod(shape), 1)
    if batch_size is None:
        return local
    check_count("batch_size", batch_size)
    if batch_size < local:
        raise ValueError(
            f"batch_size is {batch_size}, but the input alone has {local} rows: count every position of "
            "every sequence"
        )
    return batch_size


_ONE_LANE = (
    "a parameter's gradient is scaled by the number of rows that share it, but under {} only one lane's rows "
    "can be counted. Pass batch_size=, the number of rows over all lanes that share the parameter"
)


@jax.custom_batching.custom_vmap
def _true_outside_vmap(of_input: Array) -> Array:
    return jnp.array(True)


@_true_outside_vmap.def_vmap
def _refuse_vmap(size: int, is_batched: list[bool], of_input: Array) -> tuple[Array, bool]:
    if any(is_batched):
        raise ValueError(_ONE_LANE.format("vmap"))
    return _true_outside_vmap(of_input), False


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _seeing_all_rows(is_shard: bool, param: Array, of_input: Array) -> Array:
    """Return `param`. Only its gradient needs the number of rows, so only differentiating it can raise."""
    return param


def _refuse_lanes(
    is_shard: bool, primals: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Any]:
    (param, of_input), (tangent, _) = primals, tangents
    if isinstance(tangent, SymbolicZero):
        return _seeing_all_rows(is_shard, param, of_input), tangent
    if is_shard:
        raise ValueError(_ONE_LANE.format("shard_map"))
    # A `vmap` may come after this is traced, as around `jit`. Using the result keeps the test in the program.
    return param, tangent * jnp.asarray(_true_outside_vmap(of_input), tangent.dtype)


_seeing_all_rows.defjvp(_refuse_lanes, symbolic_zeros=True)


def shared_by_rows(param: Array, factor: float, x: Array, batch_size: int | None) -> Array:
    """Scale the gradient of a parameter by a factor that comes from the number of rows of `x`."""
    if batch_size is None:
        # This number is never computed. It is batched wherever `x` is, and has no derivative.
        of_input = jnp.any(x != 0)
        param = _seeing_all_rows(bool(may_differ_along([x])), jnp.asarray(param), of_input)
    return backward(param, factor)
