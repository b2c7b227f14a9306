"""Averaged stochastic gradient descent (Polyak and Juditsky 1992)."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE, Interval
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked, checked_all
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    lambd: Number
    alpha: Number
    t0: Number


class _Coefficients(NamedTuple):
    rate: Number
    lambd: Number
    weight: Number


def _prepare(h: _Hyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    # torch works out each step's rates at the end of the step before.
    step, old = counters.step, counters.scalars
    rate = jnp.where(step == 1, h.lr, old["eta"])
    new = {"eta": h.lr / (1 + h.lambd * h.lr * step) ** h.alpha, "mu": 1 / jnp.maximum(1, step - h.t0)}
    return _Coefficients(rate, h.lambd, old["mu"]), new


def _step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
    # torch keeps the rate and the weight as tensors, so they are rounded too.
    update = -leaf.rounded(h.rate) * leaf.rounded(leaf.grad + h.lambd * leaf.param)
    gap = leaf.rounded(leaf.rounded(leaf.param + update) - leaf.state["ax"])
    return update, {"ax": leaf.stored(leaf.state["ax"] + leaf.rounded(h.weight) * gap)}


_RULE = Rule(
    "asgd",
    _Hyper,
    _step,
    {"ax": Slot()},
    reads_params=True,
    prepare=_prepare,
    scalars={"eta": lambda h: h.lr, "mu": 1.0},
    linear_in_lr=False,
)


def asgd(
    lr: Setting = 1e-2,
    lambd: Setting = 1e-4,
    alpha: Setting = 0.75,
    t0: Setting = 1e6,
    weight_decay: Setting = 0,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.ASGD`. The averaged parameters are `named_state(state, params)["ax"]`.

    ```
    p = (1 - lambd * eta) * p - eta * g           # eta = lr and mu = 1 at first
    ax += mu * (p - ax)
    eta = lr / (1 + lambd * lr * t)**alpha;  mu = 1 / max(1, t - t0)
    ```

    Args:
        lr: The learning rate.
        lambd: The decay of the parameter, and of the rate.
        alpha: The power with which the rate falls.
        t0: The step at which averaging starts.
        weight_decay: The factor on the parameter that is added to its gradient.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its `update` needs `params`. Its state has `ax`, `eta` and `mu` for each
            parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.asgd(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    hyper = checked_all(lr=lr, weight_decay=weight_decay) | checked_all(FINITE, lambd=lambd, alpha=alpha)
    hyper["t0"] = checked("t0", t0, Interval(-math.inf, math.inf, "[]"))
    return from_rule(_RULE, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
