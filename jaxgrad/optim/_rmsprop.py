"""RMSprop (Hinton 2012; centered as in Graves 2013)."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array
from jax.typing import DTypeLike

from jaxgrad.optim._arithmetic import root_plus_eps, with_momentum
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked_all, cycled, is_zero
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    alpha: Number
    eps: Number
    momentum: Number


def rmsprop(
    lr: Setting = 1e-2,
    alpha: Setting = 0.99,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    momentum: Setting = 0,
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

    Args:
        lr: The learning rate.
        alpha: The decay of the running mean of the squared gradients.
        eps: Is added to the denominator.
        weight_decay: The factor on the parameter that is added to its gradient.
        momentum: The decay of the momentum buffer. A Python 0 keeps none.
        centered: Divide by the gradients' spread instead of their size.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `square_avg` and, where the options need them,
            `momentum_buffer` and `grad_avg` for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.rmsprop(0.1, eps=0.01), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(0.1), tx.init(p), p)
        >>> round(float(update), 4)
        -0.5
    """
    hyper = checked_all(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=cycled(lr, momentum))
    buffered = not is_zero(hyper["momentum"])

    def step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
        variance = leaf.decay_and_add("square_avg", h.alpha, (1 - h.alpha) * leaf.grad * leaf.grad)
        new = {"square_avg": variance}
        if centered:
            mean = new["grad_avg"] = leaf.lerp("grad_avg", leaf.grad, 1 - h.alpha)
            variance = leaf.rounded(variance - mean * mean)
        direction = leaf.grad / root_plus_eps(leaf, variance, h.eps)
        if buffered:
            direction, new["momentum_buffer"] = with_momentum(leaf, h.momentum, direction)
        return -h.lr * direction, new

    slots = {"square_avg": Slot()}
    if centered:
        slots["grad_avg"] = Slot()
    if buffered:
        slots["momentum_buffer"] = Slot()
    rule = Rule("rmsprop", _Hyper, step, slots)
    return from_rule(rule, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
