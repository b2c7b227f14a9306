"""Adamax: Adam with the infinity norm (Kingma and Ba 2015)."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._numerics import magnitude
from jaxgrad.optim._adam import AdamHyper
from jaxgrad.optim._arithmetic import bias_correction
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, SettingPair, adam_family
from jaxgrad.optim._rule import Counters, Leaf, Rule, Slot, Slots


def _prepare(h: AdamHyper, counters: Counters) -> tuple[AdamHyper, Slots]:
    return h._replace(lr=h.lr / bias_correction(h.beta1, counters.step)), {}


def _step(h: AdamHyper, leaf: Leaf) -> tuple[Array, Slots]:
    mean = leaf.lerp("exp_avg", leaf.grad, 1 - h.beta1)
    peak = leaf.stored(jnp.maximum(h.beta2 * leaf.state["exp_inf"], magnitude(leaf.grad) + h.eps))
    return -h.lr * mean / peak, {"exp_avg": mean, "exp_inf": peak}


_RULE = Rule("adamax", AdamHyper, _step, {"exp_avg": Slot(), "exp_inf": Slot()}, prepare=_prepare)


def adamax(
    lr: Setting = 2e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adamax`.

    ```
    m = beta1 * m + (1 - beta1) * g
    u = max(beta2 * u, abs(g) + eps)
    p -= lr * m / (1 - beta1**t) / u
    ```

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their running maximum.
        eps: Is added to the gradient's magnitude.
        weight_decay: The factor on the parameter that is added to its gradient.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `exp_avg` and `exp_inf` for each parameter, which `named_state`
            reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adamax(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    hyper = adam_family(lr, betas, eps, weight_decay)
    return from_rule(_RULE, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
