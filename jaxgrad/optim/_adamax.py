"""Adamax: Adam with the infinity norm (Kingma and Ba 2015)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._numerics import magnitude
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Pair, Scalar, adam_family
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values, bias_correction


def _prepare(h: Numbers) -> Values:
    return {"step_size": h.lr / bias_correction(h.beta1, h.step)}


def _step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
    mean = leaf.lerp("exp_avg", leaf.grad, 1 - h.beta1)
    peak = leaf.stored(jnp.maximum(h.beta2 * leaf.state["exp_inf"], magnitude(leaf.grad) + h.eps))
    return -h.step_size * mean / peak, {"exp_avg": mean, "exp_inf": peak}


_RULE = Rule("adamax", _step, {"exp_avg": Slot(), "exp_inf": Slot()}, prepare=_prepare)


def adamax(
    lr: Scalar = 2e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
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

    Examples:
        >>> tx, p = optim.adamax(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    return build(
        _RULE,
        adam_family(lr, betas, eps, weight_decay),
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )
