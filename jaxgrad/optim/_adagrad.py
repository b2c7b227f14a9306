"""Adagrad (Duchi et al. 2011)."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array
from jax.typing import DTypeLike

from jaxgrad.optim._arithmetic import root_plus_eps
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked_all, is_zero
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    lr_decay: Number
    initial_accumulator_value: Number
    eps: Number


class _Coefficients(NamedTuple):
    rate: Number
    eps: Number


def _prepare(h: _Hyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    rate = h.lr if is_zero(h.lr_decay) else h.lr / (1 + (counters.step - 1) * h.lr_decay)
    return _Coefficients(rate, h.eps), {}


def _step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
    total = leaf.stored(leaf.state["sum"] + leaf.grad * leaf.grad)
    return leaf.rounded(-h.rate * leaf.grad) / root_plus_eps(leaf, total, h.eps), {"sum": total}


_RULE = Rule(
    "adagrad",
    _Hyper,
    _step,
    {"sum": Slot(lambda h: h.initial_accumulator_value)},
    prepare=_prepare,
    sparse="stored",
    torch_starts_empty=False,
)


def adagrad(
    lr: Setting = 1e-2,
    lr_decay: Setting = 0,
    weight_decay: Setting = 0,
    initial_accumulator_value: Setting = 0,
    eps: Setting = 1e-10,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adagrad`. It takes `BCOO` gradients, if there is no weight decay.

    ```
    s += g**2
    p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    ```

    Args:
        lr: The learning rate.
        lr_decay: How fast the rate falls with the step count.
        weight_decay: The factor on the parameter that is added to its gradient.
        initial_accumulator_value: The first value of the sum of squares.
        eps: Is added to the denominator.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        fused: Take torch's fused step, which rounds half precision once, and not after each operation.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has the `sum` of squared gradients for each parameter, which
            `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adagrad(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    hyper = checked_all(
        lr=lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
    )
    return from_rule(_RULE, maximize=maximize, foreach=foreach, fused=fused, state_dtype=state_dtype, **hyper)
