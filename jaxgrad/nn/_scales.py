"""Choosing and applying the constant factors of unit scaling."""

import math
import statistics
from typing import Literal

from jax import Array

from jaxgrad import ops
from jaxgrad._checks import check_choice, check_count
from jaxgrad.nn._shared_rows import require_all_rows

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
    """The number of rows in all slices of a `vmap` or `shard_map`, where one has rows of `shape`."""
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


def shared_by_rows(param: Array, factor: float, x: Array, batch_size: int | None) -> Array:
    """Scale the gradient of a parameter by a factor that comes from the number of rows of `x`."""
    if batch_size is None:
        param = require_all_rows(param, x)
    return backward(param, factor)
