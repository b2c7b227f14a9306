"""Adafactor (Shazeer and Stern 2018), in the variant that transformers has and that T5 is trained with."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FRACTION, POSITIVE, Interval
from jaxgrad._numerics import guarded_sqrt
from jaxgrad._params import PyTree
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked, unpack
from jaxgrad.optim._kernels import in_torchs_layout
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots

_LARGEST_RELATIVE_STEP = 1e-2
_WARMUP = 1e-6


class _Hyper(NamedTuple):
    lr: Number
    eps1: Number
    eps2: Number
    clip_threshold: Number
    decay_rate: Number
    beta1: Number
    shrinkage: Number
    """The weight decay. It follows the rate of each parameter, so the rule applies it itself."""


_SLOTS = {
    "exp_avg_sq_row": Slot(shape=lambda shape: shape[:-1], wanted=lambda ndim: ndim > 1),
    "exp_avg_sq_col": Slot(shape=lambda shape: shape[:-2] + shape[-1:], wanted=lambda ndim: ndim > 1),
    "exp_avg_sq": Slot(wanted=lambda ndim: ndim < 2),
    "RMS": Slot(shape=lambda shape: ()),
}


def _rms(x: Array) -> Array:
    return guarded_sqrt(jnp.mean(x * x))


def _direction(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
    weight = leaf.step**h.decay_rate
    square = leaf.grad * leaf.grad + h.eps1
    if square.ndim < 2:
        variance = leaf.decay_and_add("exp_avg_sq", 1 - weight, weight * square)
        return leaf.grad / jnp.sqrt(variance), {"exp_avg_sq": variance}
    rows = leaf.decay_and_add("exp_avg_sq_row", 1 - weight, weight * square.mean(-1))
    columns = leaf.decay_and_add("exp_avg_sq_col", 1 - weight, weight * square.mean(-2))
    # The roots come first: the product of two moments near `eps[0]` would be 0 in float32.
    by_row = jnp.sqrt(rows.mean(-1, keepdims=True)) / jnp.sqrt(rows)
    direction = by_row[..., None] * (leaf.grad / jnp.sqrt(columns)[..., None, :])
    return direction, {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}


def transformers_adafactor(
    lr: Setting | None = None,
    eps: tuple[Setting, Setting] = (1e-30, 1e-3),
    clip_threshold: Setting = 1.0,
    decay_rate: Setting = -0.8,
    beta1: Setting | None = None,
    weight_decay: Setting = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
    *,
    transposed: bool | None = None,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    shard_axis: PyTree = 0,
) -> Optimizer:
    """`transformers.Adafactor`. The Trainer's has a rate, and neither `scale_parameter` nor `relative_step`.

    ```
    v += t**decay_rate * (g**2 + eps[0] - v)      # kept as means over each of the last two axes
    u = g / sqrt(v);  u /= max(1, rms(u) / clip_threshold)
    r = (min(0.01, 1 / sqrt(t)) if relative_step else lr) * (max(eps[1], rms(p)) if scale_parameter else 1)
    p -= r * (u + weight_decay * p)
    ```

    Args:
        lr: The learning rate. It has to be None with `relative_step`.
        eps: Is added to the squared gradient, and the least size that a parameter is taken to have.
        clip_threshold: The root mean square that the update is clipped to.
        decay_rate: The power of the step count that weights the new squared gradient.
        beta1: The decay of a running mean of the steps. None keeps none.
        weight_decay: Each step shrinks the parameter by this times its rate.
        scale_parameter: Multiply the rate by the parameter's size.
        relative_step: Take the rate from the step count.
        warmup_init: With `relative_step`, let the rate rise by 1e-6 a step in place of the 0.01.
        transposed: As in `adafactor`.
        foreach: Has no effect on this rule.
        state_dtype: The precision of the state. The default is float32 or wider, as in transformers.
        axis_name: Inside `shard_map`, the mesh axis that the parameters are shards along: see `from_rule`.
        shard_axis: Their own axis that is split.

    Returns:
        An optax transformation. Its `update` needs `params`. Its state has the second moment, which for a
            matrix is factored into rows and columns, for each parameter, which `named_state` reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.transformers_adafactor(), 2 * jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.02
    """
    if relative_step != (lr is None):
        raise ValueError(f"give either lr or relative_step=True, got {lr=} and {relative_step=}")
    if warmup_init and not relative_step:
        raise ValueError("warmup_init needs relative_step=True")
    eps1, eps2 = unpack("eps", eps)
    hyper: dict[str, Any] = {
        "lr": checked("lr", _LARGEST_RELATIVE_STEP if lr is None else lr),
        "eps1": checked("eps[0]", eps1),
        "eps2": checked("eps[1]", eps2),
        "clip_threshold": checked("clip_threshold", clip_threshold, POSITIVE),
        "decay_rate": checked("decay_rate", decay_rate, Interval(-math.inf, 0, "(]")),
        "beta1": checked("beta1", 0.0 if beta1 is None else beta1, FRACTION),
        "shrinkage": checked("weight_decay", weight_decay),
    }

    def step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
        direction, new = _direction(h, leaf)
        new["RMS"] = _rms(leaf.param)
        rate = h.lr
        if relative_step:
            rate = jnp.minimum(_WARMUP * leaf.step if warmup_init else rate, 1 / jnp.sqrt(leaf.step))
        if scale_parameter:
            rate = rate * jnp.maximum(h.eps2, new["RMS"])
        change = rate * direction / jnp.maximum(1, _rms(direction) / h.clip_threshold)
        if beta1 is not None:
            change = new["exp_avg"] = leaf.decay_and_add("exp_avg", h.beta1, (1 - h.beta1) * change)
        return -change - rate * h.shrinkage * leaf.param, new

    rule = Rule(
        "transformers_adafactor",
        _Hyper,
        step,
        _SLOTS if beta1 is None else _SLOTS | {"exp_avg": Slot()},
        reads_params=True,
        elementwise=False,
        whole=("decay_rate", "clip_threshold"),
        complex=False,
        torch_step="int",
        wide_state=True,
        linear_in_lr=beta1 is None,
    )
    options = {
        "foreach": foreach,
        "state_dtype": state_dtype,
        "axis_name": axis_name,
        "shard_axis": shard_axis,
    }
    return in_torchs_layout(from_rule(rule, **options, **hyper), transposed, axis_name)
