"""Adam with Nesterov momentum (Dozat 2016)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._adam import adam_moments
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Pair, Scalar, adam_family, checked_all
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values, bias_correction


def _prepare(h: Numbers) -> Values:
    mu, mu_next = (h.beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.step, h.step + 1))
    product = h.mu_product * mu
    root = jnp.sqrt(bias_correction(h.beta2, h.step))
    return {
        "mu_product": product,
        "on_grad": h.lr * root * (1 - mu) / (1 - product),
        "on_mean": h.lr * root * mu_next / (1 - product * mu_next),
        "scaled_eps": h.eps * root,
    }


def _step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
    mean, square = adam_moments(h, leaf)
    update = -(h.on_grad * leaf.grad + h.on_mean * mean) / (guarded_sqrt(square) + h.scaled_eps)
    return update, {"exp_avg": mean, "exp_avg_sq": square}


_RULE = Rule(
    "nadam", _step, {"exp_avg": Slot(), "exp_avg_sq": Slot()}, {"mu_product": lambda h: 1.0}, _prepare
)


def nadam(
    lr: Scalar = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    momentum_decay: Scalar = 4e-3,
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

    Examples:
        >>> tx, p = optim.nadam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1056
    """
    hyper = adam_family(lr, betas, eps, weight_decay) | checked_all(momentum_decay=momentum_decay)
    return build(
        _RULE,
        hyper,
        decoupled=decoupled_weight_decay,
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )
