"""Adam (Kingma and Ba 2015) and its closest relatives."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import POSITIVE
from jaxgrad.optim._arithmetic import adam_moments, bias_correction, root_plus_eps
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, SettingPair, adam_family, checked
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


class AdamHyper(NamedTuple):
    lr: Number
    beta1: Number
    beta2: Number
    eps: Number


class _Coefficients(NamedTuple):
    step_size: Number
    correction: Number | None
    """The factor on the root of the second moment. The legacy formula has it in the step size instead."""
    beta1: Number
    beta2: Number
    eps: Number


def _rule(name: str, amsgrad: bool, *, decoupled: bool = False, legacy: bool = False) -> Rule[AdamHyper]:
    def prepare(h: AdamHyper, counters: Counters) -> tuple[_Coefficients, Slots]:
        root = jnp.sqrt(bias_correction(h.beta2, counters.step))
        step_size = -h.lr / bias_correction(h.beta1, counters.step)
        if legacy:
            return _Coefficients(step_size * root, None, h.beta1, h.beta2, h.eps), {}
        return _Coefficients(step_size, 1 / root, h.beta1, h.beta2, h.eps), {}

    def step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
        mean, square = adam_moments(leaf, h.beta1, h.beta2)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if amsgrad:
            square = new["max_exp_avg_sq"] = jnp.maximum(leaf.state["max_exp_avg_sq"], square)
        return h.step_size * mean / root_plus_eps(leaf, square, h.eps, h.correction), new

    slots = {"exp_avg": Slot(), "exp_avg_sq": Slot()}
    if amsgrad:
        slots["max_exp_avg_sq"] = Slot()
    return Rule(name, AdamHyper, step, slots, decay="decoupled" if decoupled else "coupled", prepare=prepare)


def _sparse_step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
    """torch has no fused operations for sparse tensors, so this rounds more often than Adam does."""

    def moved(name: str, target: Array, weight: Number) -> Array:
        return leaf.stored(leaf.state[name] + leaf.rounded(leaf.rounded(target - leaf.state[name]) * weight))

    mean = moved("exp_avg", leaf.grad, 1 - h.beta1)
    square = moved("exp_avg_sq", leaf.rounded(leaf.grad * leaf.grad), 1 - h.beta2)
    direction = leaf.rounded(mean / root_plus_eps(leaf, square, h.eps))
    return leaf.rounded(h.step_size * direction), {"exp_avg": mean, "exp_avg_sq": square}


def adam(
    lr: Setting = 1e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adam`. The weight decay is added to the gradient, unless it is decoupled.

    ```
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2            # amsgrad divides by the largest v so far
    p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
    ```

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        weight_decay: The factor on the parameter that is added to its gradient.
        amsgrad: Divide by the largest second moment so far.
        maximize: Climb the gradient instead of descending it.
        decoupled_weight_decay: Shrink the parameter directly, as `adamw` does.
        foreach: Pack the state of small leaves, which is faster where there are many.
        fused: Take torch's fused step, which rounds half precision once, and not after each operation.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `exp_avg`, `exp_avg_sq` and, with `amsgrad`, `max_exp_avg_sq`
            for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(1e-8), tx.init(p), p)
        >>> round(float(update), 4)
        -0.05
    """
    hyper = adam_family(lr, betas, eps, weight_decay)
    rule = _rule("adam", amsgrad, decoupled=decoupled_weight_decay)
    return from_rule(rule, maximize=maximize, foreach=foreach, fused=fused, state_dtype=state_dtype, **hyper)


def adamw(
    lr: Setting = 1e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`: `p *= 1 - lr * weight_decay`, then `adam`'s step.

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        weight_decay: Each step shrinks the parameter by this times the rate.
        amsgrad: Divide by the largest second moment so far.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        fused: Take torch's fused step, which rounds half precision once, and not after each operation.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its `update` needs `params` unless `weight_decay` is 0. Its state has
            `adam`'s moments for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adamw(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.101
    """
    rule, hyper = _rule("adamw", amsgrad, decoupled=True), adam_family(lr, betas, eps, weight_decay)
    return from_rule(rule, maximize=maximize, foreach=foreach, fused=fused, state_dtype=state_dtype, **hyper)


def legacy_adam(
    lr: Setting = 1e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """Adam as hypnettorch previews it, for reproducing published work. It runs on `adam`'s state.

    ```
    p -= lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)
    ```

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        amsgrad: Divide by the largest second moment so far.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `adam`'s moments for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.legacy_adam(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.array(1e-8), tx.init(p), p)
        >>> round(float(update), 4)
        -0.0031
    """
    rule = _rule("legacy_adam", amsgrad, legacy=True)
    return from_rule(
        rule, maximize=False, foreach=foreach, state_dtype=state_dtype, **adam_family(lr, betas, eps, 0)
    )


def sparse_adam(
    lr: Setting = 1e-3,
    betas: SettingPair = (0.9, 0.999),
    eps: Setting = 1e-8,
    maximize: bool = False,
    *,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.SparseAdam`: `legacy_adam`'s step, for the elements that the gradient touches.

    A `BCOO` gradient touches the elements that it stores. A dense one, which is what `jax.grad` gives for an
    embedding table, touches the rows that are not all zero.

    Args:
        lr: The learning rate.
        betas: The decay of the running mean of the gradients, and that of their squares.
        eps: Is added to the denominator.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its updates are dense. Its state has `adam`'s moments for each parameter,
            which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, table = optim.sparse_adam(0.1), jnp.ones((2, 1))
        >>> update, _ = tx.update(jnp.array([[0.0], [3.0]]), tx.init(table))
        >>> [round(u, 4) for u in update.ravel().tolist()]
        [0.0, -0.1]
    """
    dense = _rule("sparse_adam", False, legacy=True)
    rule = dataclasses.replace(dense, step=_sparse_step, sparse="rows", complex=False, torch_step="int")
    hyper = adam_family(lr, betas, checked("eps", eps, POSITIVE), 0)
    return from_rule(rule, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
