"""Several optimizer steps as one differentiable function."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad._checks import check_count, check_transformation


def _length(batches: Any, steps: int | None) -> int:
    if steps is not None:
        check_count("steps", steps, 0)
    source = "steps"
    for path, leaf in jax.tree.leaves_with_path(batches):
        name = "batches" + jax.tree_util.keystr(path)
        if not jnp.ndim(leaf):
            raise ValueError(f"{name} is a scalar, but needs a leading axis with one entry per step")
        if steps is None:
            steps, source = len(leaf), name
        if len(leaf) != steps:
            raise ValueError(f"{name} has {len(leaf)} steps, but {source} has {steps}")
    if steps is None:
        raise ValueError("batches holds no arrays, so steps must be given")
    return steps


def _scan_in_blocks(step: Callable[..., Any], carry: Any, batches: Any, steps: int) -> tuple[Any, Any]:
    """`lax.scan` that keeps one carry per block of about sqrt(steps) steps, and recomputes the rest."""
    size = max(math.isqrt(steps), 1)
    blocks, rest = divmod(steps, size)
    step = jax.checkpoint(step, prevent_cse=False)
    block = jax.checkpoint(lambda carry, xs: jax.lax.scan(step, carry, xs, length=size), prevent_cse=False)
    head = jax.tree.map(lambda x: x[: blocks * size].reshape(blocks, size, *x.shape[1:]), batches)
    carry, outputs = jax.lax.scan(block, carry, head, length=blocks)
    outputs = jax.tree.map(lambda y: y.reshape(blocks * size, *y.shape[2:]), outputs)
    if rest:
        carry, tail = jax.lax.scan(step, carry, jax.tree.map(lambda x: x[-rest:], batches), length=rest)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, tail)
    return carry, outputs


def unroll(
    tx: optax.GradientTransformation,
    loss_fn: Callable[[Any, Any], Any],
    params: optax.Params,
    state: optax.OptState,
    batches: Any,
    *,
    steps: int | None = None,
    first_order: bool = False,
    remat: bool = False,
    has_aux: bool = False,
) -> tuple[optax.Params, optax.OptState, Any]:
    """Take one optimizer step per batch, in a `scan`, and return `(params, state, losses)`.

    The results are differentiable in `params`, `state`, `batches`, the hyperparameters of `tx` and whatever
    `loss_fn` closes over. Each loss is the one before its step.

    Args:
        tx: Any optax transformation.
        loss_fn: `loss_fn(params, batch)` returns a scalar.
        params: The initial parameters.
        state: The initial state, from `tx.init`.
        batches: A pytree whose leaves have one entry per step on their first axis, or None.
        steps: The number of steps, needed if `batches` is None.
        first_order: Treat each step's gradients as constants, as first-order MAML does.
        remat: Recompute steps in the backward pass, so that memory grows as the square root of their number.
        has_aux: `loss_fn` returns `(loss, aux)`, and `losses` is that pair, stacked.

    Examples:
        >>> def final(lr):
        ...     tx, p = optim.sgd(lr), jnp.ones(())
        ...     return jaxgrad.unroll(tx, lambda p, _: p**2 / 2, p, tx.init(p), None, steps=2)[0]
        >>> float(jax.grad(final)(0.25))  # of (1 - lr)**2
        -1.5
    """
    check_transformation("tx", tx)
    length = _length(batches, steps)

    def step(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], Any]:
        params, state = carry
        loss, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, batch)
        updates, state = tx.update(jax.lax.stop_gradient(grads) if first_order else grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    if remat:
        (params, state), losses = _scan_in_blocks(step, (params, state), batches, length)
    else:
        (params, state), losses = jax.lax.scan(step, (params, state), batches, length=length)
    return params, state, losses
