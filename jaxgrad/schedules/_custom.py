"""Schedulers made from a function of the step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._checks import POSITIVE, check_count
from jaxgrad.schedules._core import Schedule, checked_rate, multiplier, recurrence
from jaxgrad.schedules._table import Table


def _of_step(fn: Callable[[Any], Any], total_steps: int | None) -> Callable[[Array], Any]:
    """`fn` in a form that takes a traced step."""
    if not callable(fn):
        raise TypeError(f"lr_lambda must be a function, got {type(fn).__name__}")
    if total_steps is not None:
        return Table(fn, total_steps)
    try:
        jaxpr = jax.make_jaxpr(lambda t: fn(t))(jax.ShapeDtypeStruct((), jnp.result_type(int)))
    except TypeError as error:
        raise TypeError(
            "lr_lambda cannot be traced: write it with jax.numpy, or pass total_steps to have it tabulated"
        ) from error
    if _multiplies_integers(jaxpr):
        # Python's integers never overflow, and `2 ** -1` is a half. A float acts like that, and an int32 does
        # not.
        with contextlib.suppress(TypeError, IndexError):  # It indexes with the step.
            jax.eval_shape(lambda t: fn(t), jax.ShapeDtypeStruct((), jnp.result_type(float)))
            return lambda t: fn(t.astype(float))
    # The default integer, since JAX divides an int32 in float32 also where float64 is enabled.
    return lambda t: fn(t.astype(int))


def _multiplies_integers(jaxpr: Any) -> bool:
    for eqn in jaxpr.eqns:
        if (
            eqn.primitive.name in ("mul", "pow", "integer_pow", "square")
            and eqn.outvars[0].aval.dtype.kind in "iu"
        ):
            return True
        if any(_multiplies_integers(inner) for inner in eqn.params.values() if hasattr(inner, "eqns")):
            return True
    return False


def lambda_lr(lr: Any, lr_lambda: Callable[[Any], Any], *, total_steps: int | None = None) -> Schedule:
    """`LambdaLR`: `lr * lr_lambda(t)`.

    `lr_lambda` must be traceable, unless `total_steps` is given. Then it may be any Python function: it is
    called at once for the steps up to `total_steps`. If the run goes on for longer, each later step calls
    back into Python for its rate. A compiled step contains that callback from the start, so JAX can neither
    export it nor keep it in its persistent compilation cache. A traceable `lr_lambda` has no such limits.

    Args:
        lr: The base rate.
        lr_lambda: From the step to a factor.
        total_steps: The last step to tabulate, for a function that JAX cannot trace.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Raises:
        TypeError: If JAX cannot trace `lr_lambda`, and `total_steps` is not given.

    Examples:
        >>> schedule = schedules.lambda_lr(1.0, lambda t: t / 4 if t < 4 else 1.0, total_steps=100)
        >>> float(jax.jit(schedule)(1))
        0.25
    """
    checked_rate("lr", lr)
    factor = _of_step(lr_lambda, total_steps)
    return Schedule(lr, lambda t: lr * factor(t))


def _running_product(ratio: Callable[[int], float]) -> Callable[[int], float]:
    """Return a function that gives `ratio(1) * ... * ratio(step)`, and computes each product once."""
    products = {0: 1.0}

    def up_to(step: int) -> float:
        for later in range(len(products), step + 1):
            products[later] = products[later - 1] * float(ratio(later))
        return products[step]

    return up_to


def multiplicative_lr(
    lr: Any, lr_lambda: Callable[[Any], Any], *, total_steps: int | None = None
) -> Schedule:
    """`MultiplicativeLR`: multiply by `lr_lambda(t)` at each step `t > 0`.

    `total_steps` is as in `lambda_lr`. Without it, the rate at step `t` takes a loop of `t` iterations.

    Args:
        lr: The base rate.
        lr_lambda: From the step to a factor.
        total_steps: The last step to tabulate, for a function that JAX cannot trace.

    Returns:
        A schedule: a function from the number of earlier updates to the learning rate.

    Raises:
        TypeError: If JAX cannot trace `lr_lambda`, and `total_steps` is not given.
    """
    ratio = _of_step(lr_lambda, total_steps)
    if total_steps is None:
        factor = recurrence(lambda t: 1.0, 0, lambda t, so_far: so_far * ratio(t))
    else:
        factor = Table(_running_product(lr_lambda), total_steps)

    def take_over(last: Any) -> Schedule:
        return multiplier(last * ratio(jnp.array(0)), factor, ratio)

    return multiplier(lr, factor, ratio, _take_over=take_over)


def dann_ramp(total_steps: int, gamma: Any = 10.0, scale: Any = 1.0) -> Schedule:
    """The strength of gradient reversal in Ganin and Lempitsky (2015), which rises from 0 towards `scale`.

    It is `scale * (2 / (1 + exp(-gamma * p)) - 1)`, with `p = min(t / total_steps, 1)`.

    Args:
        total_steps: The length of the run.
        gamma: The steepness of the rise.
        scale: The strength that it approaches.

    Returns:
        A function from the number of earlier updates to the strength.

    Examples:
        >>> [round(float(schedules.dann_ramp(100)(t)), 4) for t in (0, 10, 100)]
        [0.0, 0.4621, 0.9999]
    """
    check_count("total_steps", total_steps)
    POSITIVE.check("gamma", gamma)
    return Schedule(
        scale, lambda t: scale * jnp.tanh(gamma / 2 * jnp.minimum(t.astype(float) / total_steps, 1))
    )
