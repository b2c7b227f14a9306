"""Adadelta (Zeiler 2012)."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FRACTION, is_number
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked_all
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    rho: Number
    eps: Number


def _step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
    grad, before = leaf.grad, leaf.state["acc_delta"]
    square = leaf.decay_and_add("square_avg", h.rho, (1 - h.rho) * grad * grad)
    above, below = (leaf.rounded(jnp.sqrt(leaf.rounded(x + h.eps))) for x in (before, square))
    delta = leaf.rounded(leaf.rounded(above / below) * grad)
    moved = leaf.decay_and_add("acc_delta", h.rho, (1 - h.rho) * delta * delta)
    if is_number(h.rho) and h.rho > 0.01 and leaf.stored(before) is before:
        # The same number, from the new state alone. XLA can then overwrite the old without keeping a copy.
        # That needs a state which is not rounded, and which remembers the old one.
        ratio = (moved / h.rho + h.eps) / (square + h.eps + (1 - h.rho) / h.rho * grad * grad)
        delta = jnp.sqrt(ratio) * grad
    return -h.lr * delta, {"square_avg": square, "acc_delta": moved}


_RULE = Rule("adadelta", _Hyper, _step, {"square_avg": Slot(), "acc_delta": Slot()})


def adadelta(
    lr: Setting = 1.0,
    rho: Setting = 0.9,
    eps: Setting = 1e-6,
    weight_decay: Setting = 0,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adadelta`.

    ```
    v = rho * v + (1 - rho) * g**2
    d = sqrt(u + eps) / sqrt(v + eps) * g
    u = rho * u + (1 - rho) * d**2
    p -= lr * d
    ```

    Args:
        lr: The learning rate.
        rho: The decay of both running means.
        eps: Is added under both roots.
        weight_decay: The factor on the parameter that is added to its gradient.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `square_avg` and `acc_delta` for each parameter, which
            `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adadelta(), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.0032
    """
    hyper = checked_all(lr=lr, eps=eps, weight_decay=weight_decay) | checked_all(FRACTION, rho=rho)
    return from_rule(_RULE, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
