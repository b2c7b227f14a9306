"""Adam (Kingma and Ba 2015) and its closest relatives."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import POSITIVE
from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Pair, Scalar, adam_family, checked
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values, bias_correction


def _prepare(h: Numbers) -> Values:
    root = jnp.sqrt(bias_correction(h.beta2, h.step))
    return {"step_size": h.lr * root / bias_correction(h.beta1, h.step), "scaled_eps": h.eps * root}


def _rule(name: str, amsgrad: bool, *, legacy: bool = False) -> Rule:
    def step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
        mean, square = adam_moments(h, leaf)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if amsgrad:
            square = new["max_exp_avg_sq"] = jnp.maximum(leaf.state["max_exp_avg_sq"], square)
        return -h.step_size * mean / (guarded_sqrt(square) + (h.eps if legacy else h.scaled_eps)), new

    names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(amsgrad)
    return Rule(name, step, dict.fromkeys(names, Slot()), prepare=_prepare)


def adam_moments(h: Numbers, leaf: Leaf) -> tuple[Array, Array]:
    mean = leaf.lerp("exp_avg", leaf.grad, 1 - h.beta1)
    return mean, leaf.decay_and_add("exp_avg_sq", h.beta2, (1 - h.beta2) * leaf.grad * leaf.grad)


def adam(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adam`. The weight decay is added to the gradient, unless it is decoupled.

    ```
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2            # amsgrad divides by the largest v so far
    p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    ```

    Examples:
        >>> tx, p = optim.adam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(1e-8), tx.init(p), p)
        >>> round(float(update), 4)
        -0.05
    """
    hyper = adam_family(lr, betas, eps, weight_decay)
    return build(
        _rule("adam", amsgrad),
        hyper,
        decoupled=decoupled_weight_decay,
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )


def adamw(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`: `p *= 1 - lr * weight_decay`, then `adam`'s step.

    Examples:
        >>> tx, p = optim.adamw(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.101
    """
    return build(
        _rule("adamw", amsgrad),
        adam_family(lr, betas, eps, weight_decay),
        decoupled=True,
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )


def legacy_adam(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """Adam as hypnettorch previews it, for reproducing published work. It runs on `adam`'s state.

    ```
    p -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)
    ```

    Examples:
        >>> tx, p = optim.legacy_adam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(1e-8), tx.init(p), p)
        >>> round(float(update), 4)
        -0.0031
    """
    rule = _rule("legacy_adam", amsgrad, legacy=True)
    return build(
        rule, adam_family(lr, betas, eps, 0), maximize=False, foreach=foreach, state_dtype=state_dtype
    )


def sparse_adam(
    lr: Scalar = 1e-3,
    betas: Pair = (0.9, 0.999),
    eps: Scalar = 1e-8,
    maximize: bool = False,
    *,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.SparseAdam`: `legacy_adam`'s step, for the elements that the gradient touches.

    A `BCOO` gradient touches the elements that it stores. A dense one, which is what `jax.grad` gives for an
    embedding table, touches the rows that are not all zero.

    Examples:
        >>> tx, table = optim.sparse_adam(0.1), jnp.ones((2, 1))
        >>> update, _ = tx.update(jnp.array([[0.0], [3.0]]), tx.init(table))
        >>> [round(u, 4) for u in update.ravel().tolist()]
        [0.0, -0.1]
    """
    rule = dataclasses.replace(_rule("sparse_adam", False, legacy=True), sparse="rows", complex=False)
    return build(
        rule,
        adam_family(lr, betas, checked("eps", eps, POSITIVE), 0),
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
    )
