"""Averaged stochastic gradient descent (Polyak and Juditsky 1992)."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE, Interval
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked, checked_all
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values, shrinkage


def _prepare(h: Numbers) -> Values:
    # torch works out each step's rates at the end of the step before.
    rate = jnp.where(h.step == 1, h.lr, h.eta)
    return {
        "rate": rate,
        "shrinkage": shrinkage(h.lambd * rate, h.dtype),
        "weight": h.mu,
        "eta": h.lr / (1 + h.lambd * h.lr * h.step) ** h.alpha,
        "mu": 1 / jnp.maximum(1, h.step - h.t0),
    }


def _step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
    update = h.shrinkage * leaf.param - h.rate * leaf.grad
    moved = leaf.param + update
    return update, {"ax": jnp.where(h.weight == 1, moved, leaf.lerp("ax", moved, h.weight))}


_RULE = Rule(
    "asgd", _step, {"ax": Slot()}, {"eta": lambda h: h.lr, "mu": lambda h: 1.0}, _prepare, reads_params=True
)


def asgd(
    lr: Scalar = 1e-2,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: Scalar = 0,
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

    Examples:
        >>> tx, p = optim.asgd(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    hyper = checked_all(lr=lr, weight_decay=weight_decay) | checked_all(FINITE, lambd=lambd, alpha=alpha)
    hyper["t0"] = checked("t0", t0, Interval(-math.inf, math.inf, "[]"))
    return build(_RULE, hyper, maximize=maximize, foreach=foreach, state_dtype=state_dtype)
