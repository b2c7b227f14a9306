"""Muon: momentum, orthogonalised by Newton-Schulz iterations (Jordan et al. 2024)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE, Interval, check_choice, check_count
from jaxgrad._numerics import guarded_sqrt, narrow, sharded_like
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, checked, checked_all, unpack
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots

# The square of the factor on the rate, from the rows and columns of torch's weight.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: max(1, rows / columns),
    "original": lambda rows, columns: max(1, rows / columns),
    "match_rms_adamw": lambda rows, columns: 0.04 * max(rows, columns),
    "spectral_unclamped": lambda rows, columns: rows / columns,
}


class _Hyper(NamedTuple):
    lr: Number
    momentum: Number
    a: Number
    b: Number
    c: Number
    eps: Number


def _orthogonalise(h: _Hyper, matrix: Array, steps: Any) -> Array:
    """In bfloat16 with float32 sums, rounded at the same points as torch's `addmm`."""

    def product(x: Array, y: Array) -> Array:
        return jnp.matmul(x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), preferred_element_type=jnp.float32)

    def rounded(x: Array) -> Array:
        return narrow(x.astype(jnp.float32), jnp.bfloat16)

    def iterate(_: Any, x: Array) -> Array:
        gram = rounded(product(x, x.T))
        return rounded(h.a * x + product(rounded(h.b * gram + h.c * product(gram, gram)), x))

    tall = matrix.shape[0] > matrix.shape[1]
    whole = sharded_like(matrix, jnp.zeros(matrix.shape))  # The products contract over both axes.
    x = rounded(whole.T if tall else whole)
    x = rounded(x / rounded(jnp.maximum(guarded_sqrt(jnp.sum(x * x)), h.eps)))
    x = jax.lax.fori_loop(0, steps, iterate, x)
    return sharded_like((x.T if tall else x).astype(matrix.dtype), matrix)


def muon(
    lr: Setting = 1e-3,
    weight_decay: Setting = 0.1,
    momentum: Setting = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Setting, Setting, Setting] = (3.4445, -4.775, 2.0315),
    eps: Setting = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
    *,
    transposed: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Muon`, for 2-D parameters only.

    ```
    b = momentum * b + (1 - momentum) * g
    o = newton_schulz(momentum * b + (1 - momentum) * g if nesterov else b)
    p = (1 - lr * weight_decay) * p - lr * sqrt(max(1, rows / columns)) * o
    ```

    With `adjust_lr_fn="match_rms_adamw"` the factor on the rate is `0.2 * sqrt(max(rows, columns))`, and with
    `"spectral_unclamped"` it is `sqrt(rows / columns)`. torch's weights are (out, in): pass `transposed=True`
    for Flax's (in, out) kernels to get the same rate. `foreach` has no effect here.

    Args:
        lr: The learning rate.
        weight_decay: Each step shrinks the parameter by this times the rate.
        momentum: The decay of the momentum buffer.
        nesterov: Look one step of momentum ahead.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        eps: The least norm that the matrix is divided by before that iteration.
        ns_steps: The number of its iterations.
        adjust_lr_fn: How the rate follows the matrix's shape. None is "original".
        transposed: The parameters are (in, out), as Flax's kernels are.
        foreach: Has no effect on this rule.
        state_dtype: The precision of the state. The default is each parameter's own.

    Examples:
        >>> tx, p = optim.muon(0.1, weight_decay=0), jnp.eye(2)
        >>> update, _ = tx.update(100 * p, tx.init(p))
        >>> round(float(update[0, 0]), 1)
        -0.1
    """
    check_choice("adjust_lr_fn", adjust_lr_fn, _ADJUSTMENTS)
    Interval(0, 100).check("ns_steps", ns_steps)
    if not isinstance(ns_steps, Array):
        check_count("ns_steps", ns_steps, 0)
    hyper = checked_all(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    for i, value in enumerate(unpack("ns_coefficients", ns_coefficients, 3)):
        hyper["abc"[i]] = checked(f"ns_coefficients[{i}]", value, FINITE)

    def step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
        buffer = leaf.lerp("momentum_buffer", leaf.grad, 1 - h.momentum)
        direction = leaf.grad + h.momentum * (buffer - leaf.grad) if nesterov else buffer
        rows, columns = buffer.shape[::-1] if transposed else buffer.shape
        ratio = _ADJUSTMENTS[adjust_lr_fn](rows, columns)
        return -h.lr * math.sqrt(ratio) * _orthogonalise(h, direction, ns_steps), {"momentum_buffer": buffer}

    rule = Rule(
        "muon",
        _Hyper,
        step,
        {"momentum_buffer": Slot()},
        decay="decoupled",
        elementwise=False,
        whole=("a", "b", "c", "eps"),
        complex=False,
        ndim=2,
        torch_step=None,
    )
    return from_rule(rule, maximize=False, foreach=foreach, state_dtype=state_dtype, **hyper)
