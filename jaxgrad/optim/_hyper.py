"""Hyperparameters: Python numbers, traced scalars or schedules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import BELOW_ONE, NON_NEGATIVE, Interval, check_scalar, is_array_like, is_number

Scalar = ArrayLike | Callable[[Array], ArrayLike]
Pair = tuple[Scalar, Scalar] | Sequence[Scalar] | Array


def checked(name: str, value: Any, interval: Interval = NON_NEGATIVE) -> Any:
    """`value`, once it is known to be a schedule or a scalar that is not outside `interval`."""
    if callable(value):
        return value
    interval.check(name, value)
    check_scalar(name, value)
    return float(np.real(value)) if is_number(value) or isinstance(value, np.generic) else value


def checked_all(interval: Interval = NON_NEGATIVE, /, **values: Any) -> dict[str, Any]:
    return {name: checked(name, value, interval) for name, value in values.items()}


def adam_family(lr: Any, betas: Any, eps: Any, weight_decay: Any) -> dict[str, Any]:
    """The hyperparameters that Adam and its variants share."""
    hyper = checked_all(lr=lr, eps=eps, weight_decay=weight_decay)
    for i, beta in enumerate(unpack("betas", betas)):
        hyper[f"beta{i + 1}"] = checked(f"betas[{i}]", beta, BELOW_ONE)
    return hyper


def unpack(name: str, values: Any, length: int = 2) -> tuple[Any, ...]:
    if not isinstance(values, Sequence | Array | np.ndarray) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be {length} numbers, got {values!r}")
    if len(values) != length:
        raise ValueError(f"{name} must be {length} numbers, got {len(values)}")
    return tuple(values)


def is_zero(value: Any) -> bool:
    """Whether `value` is a Python 0. Only that may shape the state: an array can be traced next time."""
    return is_number(value) and value == 0


def evaluate(hyper: Mapping[str, Any], count: Array) -> dict[str, Any]:
    """The values after `count` updates: Python floats where they are known, else default-float scalars."""
    values = {}
    for name, value in hyper.items():
        if callable(value):
            value = value(count)
            if not is_array_like(value) or np.ndim(value):
                raise ValueError(f"the schedule for {name} must return a scalar, got {value!r}")
        # optax.inject_hyperparams casts numbers to the parameters' dtype, a complex one too.
        values[name] = float(value) if is_number(value) else jnp.real(value).astype(float)
    return values
