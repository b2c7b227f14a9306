"""Stochastic gradient descent with momentum."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE, concrete, is_number
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked, is_zero
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def _prepare(h: Numbers) -> Values:
    # torch starts the buffer at the first gradient, undamped, and leaves it alone while the momentum is 0.
    started = h._started > 0
    return {
        "gain": jnp.where(started, 1 - h.dampening, 1.0),
        "_started": jnp.where(h.momentum != 0, 1.0, h._started),
    }


def sgd(
    lr: Scalar = 1e-3,
    momentum: Scalar = 0,
    dampening: Scalar = 0,
    weight_decay: Scalar = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.SGD`.

    ```
    b = momentum * b + (1 - dampening) * g        # b = g at first
    p -= lr * (g + momentum * b if nesterov else b)
    ```

    Examples:
        >>> tx, p = optim.sgd(0.1, momentum=0.9, nesterov=True), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.19
    """
    hyper = {
        "lr": checked("lr", lr),
        "momentum": checked("momentum", momentum),
        "dampening": checked("dampening", dampening, FINITE),
        "weight_decay": checked("weight_decay", weight_decay),
    }
    if nesterov:
        known_momentum, known_dampening = (
            None if callable(v) else concrete(v) for v in (momentum, dampening)
        )
        if known_momentum == 0 or (known_dampening is not None and known_dampening != 0):
            raise ValueError(
                f"nesterov needs momentum > 0 and dampening = 0, got {momentum=} and {dampening=}"
            )

    def step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
        gain = 1 if is_zero(h.dampening) else h.gain
        buffer = leaf.decay_and_add("momentum_buffer", h.momentum, gain * leaf.grad)
        direction = leaf.grad + h.momentum * buffer if nesterov else buffer
        if not is_number(h.momentum) or h.momentum == 0:
            direction = jnp.where(h.momentum == 0, leaf.grad, direction)
            buffer = jnp.where(h.momentum == 0, leaf.state["momentum_buffer"], buffer)
        return -h.lr * direction, {"momentum_buffer": buffer}

    if is_zero(hyper["momentum"]):
        rule = Rule("sgd", lambda h, leaf: (-h.lr * leaf.grad, {}), {}, sparse="dense")
    else:
        rule = Rule(
            "sgd", step, {"momentum_buffer": Slot()}, {"_started": lambda h: 0.0}, _prepare, sparse="dense"
        )
    return build(rule, hyper, maximize=maximize, foreach=foreach, state_dtype=state_dtype)
