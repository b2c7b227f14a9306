"""RMSprop (Hinton 2012; centered as in Graves 2013)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import is_number
from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked_all, is_zero
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def rmsprop(
    lr: Scalar = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    momentum: Scalar = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.RMSprop`.

    ```
    v = alpha * v + (1 - alpha) * g**2            # centered divides by v - (running mean of g)**2
    b = momentum * b + g / (sqrt(v) + eps)
    p -= lr * b
    ```

    Examples:
        >>> tx, p = optim.rmsprop(0.1, eps=0.01), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(0.1), tx.init(p), p)
        >>> round(float(update), 4)
        -0.5
    """
    hyper = checked_all(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
    buffered = not is_zero(hyper["momentum"])

    def step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
        variance = leaf.decay_and_add("square_avg", h.alpha, (1 - h.alpha) * leaf.grad * leaf.grad)
        new = {"square_avg": variance}
        if centered:
            mean = new["grad_avg"] = leaf.lerp("grad_avg", leaf.grad, 1 - h.alpha)
            variance = variance - mean * mean
        direction = leaf.grad / (guarded_sqrt(variance) + h.eps)
        if buffered:
            direction = leaf.decay_and_add("momentum_buffer", h.momentum, direction)
            new["momentum_buffer"] = direction
            if not is_number(h.momentum) or h.momentum == 0:  # torch then leaves the buffer alone.
                new["momentum_buffer"] = jnp.where(h.momentum > 0, direction, leaf.state["momentum_buffer"])
        return -h.lr * direction, new

    names = ["square_avg"] + ["grad_avg"] * bool(centered) + ["momentum_buffer"] * buffered
    return build(
        Rule("rmsprop", step, dict.fromkeys(names, Slot())),
        hyper,
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )
