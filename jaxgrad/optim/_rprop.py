"""Resilient backpropagation (Riedmiller and Braun 1993)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxgrad._checks import Interval
from jaxgrad.optim._core import Optimizer, from_rule
from jaxgrad.optim._hyper import Setting, SettingPair, checked, unpack
from jaxgrad.optim._rule import Leaf, Number, Rule, Slot, Slots


class _Hyper(NamedTuple):
    lr: Number
    eta_minus: Number
    eta_plus: Number
    smallest: Number
    largest: Number


def _sign(x: Array) -> Array:
    """torch's sign, which is 0 at NaN."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _step(h: _Hyper, leaf: Leaf) -> tuple[Array, Slots]:
    agreement = leaf.rounded(leaf.grad * leaf.state["prev"])
    # torch reads lr once, at a parameter's first step.
    size = jnp.where(leaf.step == 1, leaf.rounded(h.lr), leaf.state["step_size"])
    # The choice comes last, or XLA would compute size again for the update, from copies of the old state.
    grown, shrunk, kept = (
        jnp.clip(size * leaf.rounded(eta), h.smallest, h.largest) for eta in (h.eta_plus, h.eta_minus, 1)
    )
    size = leaf.stored(jnp.where(agreement > 0, grown, jnp.where(agreement < 0, shrunk, kept)))
    # size is never negative. Reading it has XLA compute it first, and then overwrite prev without a copy.
    grad = jnp.where((agreement < 0) | (size < 0), 0, leaf.grad)
    return -_sign(grad) * size, {"prev": grad, "step_size": size}


_RULE = Rule("rprop", _Hyper, _step, {"prev": Slot(), "step_size": Slot(lambda h: h.lr)}, linear_in_lr=False)


def rprop(
    lr: Setting = 1e-2,
    etas: SettingPair = (0.5, 1.2),
    step_sizes: SettingPair = (1e-6, 50),
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`torch.optim.Rprop`. Each element has a step size `s`, which starts at `lr`.

    ```
    s *= etas[1] if g * prev > 0 else etas[0] if g * prev < 0 else 1      # clamped to step_sizes
    prev = 0 if g * prev < 0 else g
    p -= s * sign(prev)
    ```

    Args:
        lr: The first step size.
        etas: The factors on the step size when the gradient changes its sign, and when it keeps it.
        step_sizes: The least and the largest step size.
        maximize: Climb the gradient instead of descending it.
        foreach: Pack the state of small leaves, which is faster where there are many.
        state_dtype: The precision of the state. The default is each parameter's own.

    Returns:
        An optax transformation. Its state has `prev` and `step_size` for each parameter, which `named_state`
            reads.

    Raises:
        ValueError: If a hyperparameter is outside the range that torch allows.

    Examples:
        >>> tx, p = optim.rprop(0.1), jnp.ones(())
        >>> update, _ = tx.update(jnp.ones(()), tx.init(p), p)
        >>> round(float(update), 4)
        -0.1
    """
    (minus, plus), (smallest, largest) = unpack("etas", etas), unpack("step_sizes", step_sizes)
    hyper: dict[str, Any] = {
        "lr": checked("lr", lr),
        "eta_minus": checked("etas[0]", minus, Interval(0, 1, "()")),
        "eta_plus": checked("etas[1]", plus, Interval(1, math.inf, "()")),
        "smallest": checked("step_sizes[0]", smallest),
        "largest": checked("step_sizes[1]", largest),
    }
    return from_rule(_RULE, maximize=maximize, foreach=foreach, state_dtype=state_dtype, **hyper)
