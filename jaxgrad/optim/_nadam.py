"""Adam with Nesterov momentum (Dozat 2016)."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgrad.optim._arithmetic import adam_moments, bias_correction, root_plus_eps
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, SettingPair, adam_family, checked_all
from jaxgrad.optim._rule import Change, Counters, Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    beta1: Number
    beta2: Number
    eps: Number
    momentum_decay: Number


class _Coefficients(NamedTuple):
    on_grad: Number
    on_mean: Number
    correction: Number
    beta1: Number
    beta2: Number
    eps: Number


def _prepare(h: _Hyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    step = counters.step
    mu, mu_next = (h.beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (step, step + 1))
    product = counters.scalars["mu_product"] * mu
    correction = 1 / jnp.sqrt(bias_correction(h.beta2, step))
    on_grad = -h.lr * (1 - mu) / (1 - product)
    on_mean = -h.lr * mu_next / (1 - product * mu_next)
    return _Coefficients(on_grad, on_mean, correction, h.beta1, h.beta2, h.eps), {"mu_product": product}


def _step(h: _Coefficients, leaf: Leaf) -> tuple[Change, Slots]:
    mean, square = adam_moments(leaf, h.beta1, h.beta2)
    denominator = root_plus_eps(leaf, square, h.eps, h.correction)
    terms = h.on_grad * leaf.grad / denominator, h.on_mean * mean / denominator
    return terms, {"exp_avg": mean, "exp_avg_sq": square}


def nadam(
    lr: Setting = 2e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    momentum_decay: Setting = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.NAdam`. `m` and `v` are `adam`'s.

    ```
    mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2);  P(t) = mu(1) * ... * mu(t)
    d = (1 - mu(t)) / (1 - P(t)) * g + mu(t + 1) / (1 - P(t + 1)) * m
    p -= lr * d / (sqrt(v / (1 - beta2**t)) + eps)
    ```

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        weight_decay: The factor on the parameter that is added to its gradient.
        momentum_decay: How fast the momentum rises towards `betas[0]`.
        decoupled_weight_decay: Shrink the parameter directly, as `adamw` does.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `adam`'s moments and `mu_product` for each parameter, which
            `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.nadam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1056
    """
    hyper = adam_family(lr, betas, eps, weight_decay) | checked_all(momentum_decay=momentum_decay)
    rule = Rule(
        "nadam",
        _Hyper,
        _step,
        {"exp_avg": Slot(), "exp_avg_sq": Slot()},
        decay="decoupled" if decoupled_weight_decay else "coupled",
        prepare=_prepare,
        scalars={"mu_product": 1.0},
    )
    return from_rule(rule, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
