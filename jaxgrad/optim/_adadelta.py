"""Adadelta (Zeiler 2012)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FRACTION
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked, checked_all
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def _step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
    square = leaf.decay_and_add("square_avg", h.rho, (1 - h.rho) * leaf.grad * leaf.grad)
    delta = jnp.sqrt((leaf.state["acc_delta"] + h.eps) / (square + h.eps)) * leaf.grad
    moved = leaf.decay_and_add("acc_delta", h.rho, (1 - h.rho) * delta * delta)
    return -h.lr * delta, {"square_avg": square, "acc_delta": moved}


_RULE = Rule("adadelta", _step, {"square_avg": Slot(), "acc_delta": Slot()})


def adadelta(
    lr: Scalar = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0,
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

    Examples:
        >>> tx, p = optim.adadelta(), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.0032
    """
    hyper = checked_all(lr=lr, eps=eps, weight_decay=weight_decay) | {"rho": checked("rho", rho, FRACTION)}
    return build(_RULE, hyper, maximize=maximize, foreach=foreach, state_dtype=state_dtype)
