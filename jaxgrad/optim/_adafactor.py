"""Adafactor (Shazeer and Stern 2018), in torch's variant."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import Interval
from jaxgrad._numerics import guarded_sqrt
from jaxgrad._params import PyTree
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked, checked_all, unpack
from jaxgrad.optim._kernels import in_torchs_layout
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    beta2_decay: Number
    eps1: Number
    eps2: Number
    d: Number


class _Coefficients(NamedTuple):
    rate: Number
    weight: Number
    eps1: Number
    eps2: Number
    d: Number


def _prepare(h: _Hyper, counters: Counters) -> tuple[_Coefficients, Slots]:
    rate = jnp.minimum(h.lr, 1 / jnp.sqrt(counters.step))
    return _Coefficients(rate, counters.step**h.beta2_decay, h.eps1, h.eps2, h.d), {}


def _rms(x: Array) -> Array:
    return guarded_sqrt(jnp.mean(x * x))


_SLOTS = {
    "row_var": Slot(axis=-1, wanted=lambda ndim: ndim > 1),
    "col_var": Slot(axis=-2, wanted=lambda ndim: ndim > 1),
    "variance": Slot(wanted=lambda ndim: ndim < 2),
}


def adafactor(
    lr: Setting = 1e-2,
    beta2_decay: Setting = -0.8,
    eps: tuple[Setting | None, Setting] = (None, 1e-3),
    d: Setting = 1.0,
    weight_decay: Setting = 0.0,
    *,
    maximize: bool = False,
    transposed: bool | None = None,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    shard_axis: PyTree = 0,
) -> Optimizer:
    """`torch.optim.Adafactor`. `eps[0]=None` stands for the machine epsilon of each parameter's dtype.

    ```
    v += t**beta2_decay * (g**2 - v)              # kept as means over each of the last two axes
    u = g / max(sqrt(v), eps[0])
    p = (1 - lr * weight_decay) * p - max(eps[1], rms(p)) * min(lr, 1 / sqrt(t)) * u / max(1, rms(u) / d)
    ```

    Args:
        lr: The learning rate.
        beta2_decay: The power of the step count that weights the new squared gradient.
        eps: The least root of the second moment, and the least size that a parameter is taken to have.
        d: The root mean square that the update is clipped to.
        weight_decay: Each step shrinks the parameter by this times the rate.
        maximize: Climb the gradient instead of descending it.
        transposed: Whether the kernels with more than two axes are convolutions' in Flax's layout. They are
            then factored as in torch. With None, such a leaf is refused if it has the name of a kernel.
        foreach: Has no effect on this rule.
        state_dtype: The precision of the state. The default is each parameter's own.
        axis_name: Inside `shard_map`, the mesh axis that the parameters are shards along: see `from_rule`.
        shard_axis: Their own axis that is split.

    Returns:
        An optax transformation. Its `update` needs `params`. Its state has `row_var` and `col_var`, or below
            two axes `variance`, for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.adafactor(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    eps1, eps2 = unpack("eps", eps)
    hyper: dict[str, Any] = checked_all(lr=lr, weight_decay=weight_decay) | {
        "beta2_decay": checked("beta2_decay", beta2_decay, Interval(-math.inf, 0, "(]")),
        "eps2": checked("eps[1]", eps2),
        "d": checked("d", d, Interval(1, math.inf, "[]")),
        "eps1": 0.0 if eps1 is None else checked("eps[0]", eps1),
    }

    def step(h: _Coefficients, leaf: Leaf) -> tuple[Array, Slots]:
        floor = float(jnp.finfo(leaf.dtype).eps) if eps1 is None else h.eps1
        square = leaf.grad * leaf.grad
        if square.ndim > 1:
            rows = leaf.lerp("row_var", square.mean(-1, keepdims=True), h.weight)
            columns = leaf.lerp("col_var", square.mean(-2, keepdims=True), h.weight)
            variance = rows * columns / jnp.maximum(rows.mean(-2, keepdims=True), floor)
            new = {"row_var": rows, "col_var": columns}
        else:
            variance = leaf.lerp("variance", square, h.weight)
            new = {"variance": variance}
        direction = leaf.grad / jnp.sqrt(jnp.maximum(variance, floor * floor))
        size = jnp.maximum(h.eps2, _rms(leaf.param)) * h.rate / jnp.maximum(1, _rms(direction) / h.d)
        return -size * direction, new

    rule = Rule(
        "adafactor",
        _Hyper,
        step,
        _SLOTS,
        decay="decoupled",
        reads_params=True,
        elementwise=False,
        prepare=_prepare,
        whole=("beta2_decay", "eps1"),
        complex=False,
        linear_in_lr=False,
    )
    inner = from_rule(
        rule,
        maximize=maximize,
        foreach=foreach,
        state_dtype=state_dtype,
        axis_name=axis_name,
        shard_axis=shard_axis,
        **hyper,
    )
    return in_torchs_layout(inner, transposed, axis_name)
