"""Several optimizer steps as one differentiable function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad._checks import check_count, check_transformation, is_number
from jaxgrad._loss_scaling import Objective, lowest_scale, update_unscaled, value_and_scaled_grad
from jaxgrad._params import is_float_array
from jaxgrad._remat import scan_with_few_states, with_lasting_checkpoints

_NO_CARRY = object()  # None is a pytree, and so may be a carry.


def number_of_steps(batches: Any, steps: int | None) -> int:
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


def _is_equinox(node: Any) -> bool:
    return any(
        cls.__name__ == "Module" and cls.__module__.startswith("equinox") for cls in type(node).__mro__
    )


def _trained_part(params: optax.Params) -> tuple[optax.Params, Callable[[optax.Params], optax.Params]]:
    """Return the parameters with None for the other leaves, and a function that puts those leaves back.

    A Python float is a parameter, except in an Equinox model, where it is a setting such as a dropout rate.
    """
    treedef: Any
    leaves, treedef = jax.tree.flatten(params)
    is_trained = []
    for node in jax.tree.leaves(params, _is_equinox):
        takes_numbers = not _is_equinox(node)
        for leaf in jax.tree.leaves(node):
            is_trained.append(is_float_array(leaf) or (takes_numbers and is_number(leaf)))

    def whole(trained: optax.Params) -> optax.Params:
        new = iter(jax.tree.leaves(trained))
        return treedef.unflatten(next(new) if flag else x for flag, x in zip(is_trained, leaves, strict=True))

    return treedef.unflatten(x if flag else None for flag, x in zip(is_trained, leaves, strict=True)), whole


def _pair(result: Any, when: str, expected: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{when}, loss_fn must return {expected}, got {type(result).__name__}")
    return result[0], result[1]


def _understood(tx: optax.GradientTransformation, extra: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments `extra` that `tx.update` takes."""
    accepted = inspect.signature(tx.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    if takes_any and isinstance(tx, optax.GradientTransformationExtraArgs | optax.MultiSteps):
        return extra
    return {name: extra[name] for name in list(accepted)[3:] if name in extra}


def unroll(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    params: optax.Params,
    state: optax.OptState,
    batches: Any,
    *,
    carry: Any = _NO_CARRY,
    steps: int | None = None,
    first_order: bool = False,
    remat: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Take one optimizer step per batch, in a `scan`, and return `(params, state, losses)`.

    The results are differentiable in `params`, `state`, `batches`, the hyperparameters of `tx` and whatever
    `loss_fn` closes over. Each loss is the one before its step.

    If `tx` has an `optim.grad_scaler` in it, `unroll` scales the loss itself. So `loss_fn` returns the plain
    loss, and the returned losses are not scaled either.

    Args:
        tx: Any optax transformation. Its `update` also gets the step's `value`, `grad` and `value_fn`, which
            line searches and `reduce_lr_on_plateau` need.
        loss_fn: `loss_fn(params, batch)` returns a scalar.
        params: The initial parameters. In an Equinox model, the leaves that are no float arrays stay as
            they are.
        state: The initial state, from `tx.init`.
        batches: A pytree whose leaves have one entry per step on their first axis, or None.
        carry: What else goes from step to step, such as batch statistics or a random key. With it,
            `loss_fn(params, carry, batch)` returns `(loss, carry)`, and the result is
            `(params, state, carry, losses)`.
        steps: The number of steps, needed if `batches` is None.
        first_order: Treat each step's gradients as constants, as first-order MAML does.
        remat: Recompute steps in the backward pass, so that the number of saved states grows with the
            logarithm of the number of steps. The checkpoints inside `loss_fn` then hold for that pass too.
        has_aux: `loss_fn` returns `(loss, aux)` in place of `loss`, and `losses` is that pair, stacked.

    Returns:
        `(params, state, losses)`, or with `carry` `(params, state, carry, losses)`. All but `losses` are as
            after the last step, with the structure and dtypes that they came with. `losses` has the shape
            (steps,).

    Raises:
        ValueError: If the leaves of `batches` and `steps` disagree on the number of steps, if neither gives
            it, or if an `optax.MultiSteps` is around an `optim.grad_scaler`.
        TypeError: If `loss_fn` does not return the pair that `carry` or `has_aux` calls for.

    Examples:
        >>> def final(lr):
        ...     tx, p = optim.sgd(lr), jnp.ones(())
        ...     return jaxgrad.unroll(tx, lambda p, _: p**2 / 2, p, tx.init(p), None, steps=2)[0]
        >>> float(jax.grad(final)(0.25))  # of (1 - lr)**2
        -1.5
    """
    check_transformation("tx", tx)
    length = number_of_steps(batches, steps)
    params, whole = _trained_part(params)

    def objective(params: optax.Params, carried: Any, batch: Any) -> tuple[Any, tuple[Any, Any]]:
        if carry is _NO_CARRY:
            output = loss_fn(whole(params), batch)
        else:
            output, carried = _pair(loss_fn(whole(params), carried, batch), "with carry=", "(loss, carry)")
        loss = _pair(output, "with has_aux=True", "(loss, aux)")[0] if has_aux else output
        return loss, (output, carried)

    def step(now: tuple[Any, Any, Any], batch: Any) -> tuple[tuple[Any, Any, Any], Any]:
        params, state, before = now
        on_batch: Objective = functools.partial(objective, carried=before, batch=batch)
        if remat:
            on_batch = with_lasting_checkpoints(on_batch, params)
        scale = lowest_scale(state)
        if scale is None:
            (loss, (output, after)), grads = jax.value_and_grad(on_batch, has_aux=True)(params)
        else:
            (loss, (output, after)), grads = value_and_scaled_grad(on_batch, params, scale)
        if first_order:
            loss, grads = jax.lax.stop_gradient((loss, grads))
        extra = {"value": loss, "grad": grads, "value_fn": lambda params: on_batch(params)[0]}

        def update(state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return tx.update(grads, state, params, **_understood(tx, extra))

        updates, state = update(state) if scale is None else update_unscaled(update, state)
        return (optax.apply_updates(params, updates), state, after), output

    first = params, state, None if carry is _NO_CARRY else carry
    if remat:
        last, losses = scan_with_few_states(step, first, batches, length)
    else:
        last, losses = jax.lax.scan(step, first, batches, length=length)
    params, state, carried = last
    if carry is _NO_CARRY:
        return whole(params), state, losses
    return whole(params), state, carried, losses
