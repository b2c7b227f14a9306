"""Muon: momentum, orthogonalised by Newton-Schulz iterations (Jordan et al. 2024)."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import FINITE, Interval, check_choice, check_count
from jaxgrad._numerics import guarded_sqrt, narrow, sharded_like
from jaxgrad.optim._core import Optimizer, build
from jaxgrad.optim._hyper import Scalar, checked, checked_all, unpack
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Slot, Values


def _orthogonalise(h: Numbers, matrix: Array, steps: Any) -> Array:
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
    lr: Scalar = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Scalar, Scalar, Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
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

    With `adjust_lr_fn="match_rms_adamw"` the last factor is `0.2 * sqrt(max(rows, columns))`. torch's weights
    are (out, in): pass `transposed=True` for Flax's (in, out) kernels to get the same rate. `foreach` has no
    effect here.

    Examples:
        >>> tx, p = optim.muon(0.1, weight_decay=0), jnp.eye(2)
        >>> update, _ = tx.update(100 * p, tx.init(p))
        >>> round(float(update[0, 0]), 1)
        -0.1
    """
    check_choice("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
    Interval(0, 100).check("ns_steps", ns_steps)
    if not isinstance(ns_steps, Array):
        check_count("ns_steps", ns_steps, 0)
    hyper = checked_all(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    for i, value in enumerate(unpack("ns_coefficients", ns_coefficients, 3)):
        hyper["abc"[i]] = checked(f"ns_coefficients[{i}]", value, FINITE)

    def step(h: Numbers, leaf: Leaf) -> tuple[Array, Values]:
        buffer = leaf.lerp("momentum_buffer", leaf.grad, 1 - h.momentum)
        direction = leaf.grad + h.momentum * (buffer - leaf.grad) if nesterov else buffer
        rows, columns = buffer.shape[::-1] if transposed else buffer.shape
        ratio = 0.04 * max(rows, columns) if adjust_lr_fn == "match_rms_adamw" else max(1, rows / columns)
        return -h.lr * math.sqrt(ratio) * _orthogonalise(h, direction, ns_steps), {"momentum_buffer": buffer}

    rule = Rule("muon", step, {"momentum_buffer": Slot()}, elementwise=False, complex=False, ndim=2)
    return build(rule, hyper, decoupled=True, maximize=False, foreach=foreach, state_dtype=state_dtype)
