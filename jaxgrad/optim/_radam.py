"""Rectified Adam (Liu et al. 2020)."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad.optim._adam import AdamHyper
from jaxgrad.optim._arithmetic import adam_moments, bias_correction, log, root_plus_eps
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, SettingPair, adam_family
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


def _excess(x: Array) -> Array:
    """`1 - x / expm1(x)`, without the cancellation near 0."""
    small, large = jnp.minimum(x, 0.5), jnp.clip(x, 0.5, 40)
    series = small / 2 - small**2 / 12 + small**4 / 720 - small**6 / 30240
    return jnp.where(x < 0.5, series, 1 - large / jnp.expm1(large))


class _Coefficients(NamedTuple):
    step_size: Number
    adaptive: Number
    beta1: Number
    beta2: Number
    eps: Number


def _prepare(h: AdamHyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    step = counters.step
    limit = 2 / (1 - h.beta2) - 1
    correction = bias_correction(h.beta2, step)
    if step.dtype == jnp.float64:
        rho = limit - 2 * step * h.beta2**step / correction
    else:
        # The same number. torch's difference of two large terms would take the wrong branch in float32.
        rate = -jnp.asarray(log(h.beta2))
        rho = 1 + 2 / rate * (_excess(rate * step) - _excess(rate))
    adaptive = (rho > 5) & (step > 5)
    rho, limit = jnp.where(adaptive, rho, 6), jnp.where(adaptive, limit, 6)
    rectifier = jnp.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * correction)
    step_size = -h.lr / bias_correction(h.beta1, step) * jnp.where(adaptive, rectifier, 1)
    return _Coefficients(step_size, adaptive, h.beta1, h.beta2, h.eps), {}


def _step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
    mean, square = adam_moments(leaf, h.beta1, h.beta2)
    # torch divides by the step size and takes the reciprocal. The divisor is a constant other than 0, so
    # that the derivative by the rate is right at a rate of 0 too.
    divisor = jax.lax.stop_gradient(jnp.where(h.step_size == 0, 1, h.step_size))
    denominator = jnp.where(h.adaptive, root_plus_eps(leaf, square, h.eps), 1)
    adapted = leaf.rounded(1 / leaf.rounded(denominator / divisor))
    factor = jnp.where(h.adaptive, h.step_size / divisor * adapted, leaf.rounded(h.step_size))
    return factor * mean, {"exp_avg": mean, "exp_avg_sq": square}


def radam(
    lr: Setting = 1e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.RAdam`. `m` and `v` are `adam`'s.

    ```
    R = 2 / (1 - beta2) - 1;  rho = R - 2 * t * beta2**t / (1 - beta2**t)
    r = sqrt((rho - 4) * (rho - 2) * R / ((R - 4) * (R - 2) * rho))
    p -= lr * m / (1 - beta1**t) * (r * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else 1)
    ```

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        weight_decay: The factor on the parameter that is added to its gradient.
        decoupled_weight_decay: Shrink the parameter directly, as `adamw` does.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `adam`'s moments for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.radam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    rule = Rule(
        "radam",
        AdamHyper,
        _step,
        {"exp_avg": Slot(), "exp_avg_sq": Slot()},
        decay="decoupled" if decoupled_weight_decay else "coupled",
        prepare=_prepare,
    )
    hyper = adam_family(lr, betas, eps, weight_decay)
    return from_rule(rule, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
