"""Adafactor (Shazeer and Stern 2018), in torch's variant."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import Interval
from jaxgrad._numerics import guarded_sqrt
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked, checked_all, unpack
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def _prepare(h: Numbers) -> Values:
    return {"weight": h.step**h.beta2_decay, "rate": jnp.minimum(h.lr, 1 / jnp.sqrt(h.step))}


def _rms(x: Array) -> Array:
    return guarded_sqrt(jnp.mean(x * x))


_SLOTS = {
    "row_var": Slot(axis=-1, wanted=lambda ndim: ndim > 1),
    "col_var": Slot(axis=-2, wanted=lambda ndim: ndim > 1),
    "variance": Slot(wanted=lambda ndim: ndim < 2),
}


def adafactor(
    lr: Scalar = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Adafactor`. `eps[0]=None` stands for the machine epsilon of each parameter's dtype.

    ```
    v += t**beta2_decay * (g**2 - v)              # kept as means over each of the last two axes
    u = g / max(sqrt(v), eps[0])
    p = (1 - lr * weight_decay) * p - max(eps[1], rms(p)) * min(lr, 1 / sqrt(t)) * u / max(1, rms(u) / d)
    ```

    The factors follow the last two axes, so a kernel in another layout takes other steps. `foreach` has no
    effect here.

    Examples:
        >>> tx, p = optim.adafactor(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    eps1, eps2 = unpack("eps", eps)
    hyper = checked_all(lr=lr, weight_decay=weight_decay) | {
        "beta2_decay": checked("beta2_decay", beta2_decay, Interval(-math.inf, 0, "(]")),
        "eps2": checked("eps[1]", eps2),
        "d": checked("d", d, Interval(1, math.inf, "[]")),
    }
    if eps1 is not None:
        hyper["eps1"] = checked("eps[0]", eps1)

    def step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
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
        "adafactor", step, _SLOTS, prepare=_prepare, reads_params=True, elementwise=False, complex=False
    )
    return build(rule, hyper, decoupled=True, maximize=maximize, foreach=foreach, state_dtype=state_dtype)
