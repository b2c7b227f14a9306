"""Stochastic gradient descent with momentum."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE
from jaxgrad.optim._arithmetic import with_momentum
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked, cycled, is_zero, known_entries
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    momentum: Number
    dampening: Number


class _Coefficients(NamedTuple):
    lr: Number
    momentum: Number
    gain: Number


def _prepare(h: _Hyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    # torch starts the buffer at the first gradient, undamped, and knows no dampening while the momentum is 0.
    started, is_on = counters.scalars["_started"], h.momentum != 0
    gain = 1.0 if is_zero(h.dampening) else jnp.where((started > 0) & is_on, 1 - h.dampening, 1.0)
    return _Coefficients(h.lr, h.momentum, gain), {"_started": jnp.where(is_on, 1.0, started)}


_PLAIN = Rule("sgd", _Hyper, lambda h, leaf: (-h.lr * leaf.grad, {}), sparse="dense", torch_step=None)


def sgd(
    lr: Setting = 1e-3,
    momentum: Setting = 0,
    dampening: Setting = 0,
    weight_decay: Setting = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.SGD`.

    ```
    b = momentum * b + (1 - dampening) * g        # b = g at first
    p -= lr * (g + momentum * b if nesterov else b)
    ```

    Args:
        lr: The learning rate.
        momentum: The decay of the momentum buffer. A Python 0 keeps none.
        dampening: The share of the gradient that is left out of the buffer.
        weight_decay: The factor on the parameter that is added to its gradient.
        nesterov: Look one step of momentum ahead.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        fused: Take torch's fused step, which rounds half precision once, and not after each operation.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has, with momentum, a `momentum_buffer` for each parameter, which
            `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.sgd(0.1, momentum=0.9, nesterov=True), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.19
    """
    hyper = {
        "lr": checked("lr", lr),
        "momentum": checked("momentum", cycled(lr, momentum)),
        "dampening": checked("dampening", dampening, FINITE),
        "weight_decay": checked("weight_decay", weight_decay),
    }
    if nesterov:
        lacks_momentum = any(np.any(x == 0) for x in known_entries(hyper["momentum"]))
        if lacks_momentum or any(x.any() for x in known_entries(hyper["dampening"])):
            raise ValueError(
                f"nesterov needs momentum > 0 and dampening = 0, got {momentum=} and {dampening=}"
            )

    def step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
        direction, buffer = with_momentum(leaf, h.momentum, h.gain * leaf.grad)
        if nesterov:
            direction = leaf.rounded(leaf.grad + h.momentum * direction)
        return -h.lr * direction, {"momentum_buffer": buffer}

    rule = _PLAIN
    if not is_zero(hyper["momentum"]):
        slots = {"momentum_buffer": Slot()}
        rule = dataclasses.replace(rule, step=step, slots=slots, prepare=_prepare, scalars={"_started": 0.0})
    return from_rule(rule, maximize=maximize, foreach=foreach, fused=fused, state_dtype=state_dtype, **hyper)
