"""Several steps of an `nnx.Optimizer` as one differentiable function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import errors, nnx

from jaxgrad import _unroll

Model = TypeVar("Model", bound=nnx.Module)


def _advance_streams(model: nnx.Module, adapted: nnx.Module) -> None:
    """Move the random streams of `model` on to where those of its copy `adapted` are."""
    streams = nnx.to_flat_state(nnx.state(model, nnx.RngState))
    advanced = nnx.to_flat_state(nnx.state(adapted, nnx.RngState))
    for stream, new in zip(streams.leaves, advanced.leaves, strict=True):
        # NNX forbids changing a model that a transformed function only closes over.
        with contextlib.suppress(errors.TraceContextError):
            stream.set_value(new.get_value())


def unroll(
    optimizer: nnx.Optimizer,
    model: Model,
    loss_fn: Callable[[Model, Any], Any],
    batches: Any,
    *,
    steps: int | None = None,
    first_order: bool = False,
    remat: bool = False,
    has_aux: bool = False,
) -> tuple[Model, nnx.Optimizer, Any]:
    """`jaxgrad.unroll` for NNX. It returns new copies, as `(model, optimizer, losses)`.

    `loss_fn(model, batch)` may change the model's other variables, such as batch statistics and random
    streams. Each step sees those of the step before, and the returned model has the last.

    The random streams of the given model move on too, as if it had been called, so that the next `unroll`
    draws new dropout masks. NNX allows that unless the model is closed over by a transformed function, so
    pass it as an argument of `nnx.jit`, `nnx.grad` or `nnx.vmap`.

    Args:
        optimizer: An `nnx.Optimizer`. It is not changed.
        model: The model that it trains. Only its random streams change.
        loss_fn: `loss_fn(model, batch)` returns a scalar.
        batches: A pytree whose first axis has one batch for each step.
        steps: The number of steps, where there are no batches.
        first_order: Treat each step's gradients as constants.
        remat: Keep fewer states for the backward pass, and compute the others again. The model's own
            `nnx.remat`s then hold for that pass too.
        has_aux: `loss_fn` returns `(loss, aux)`.

    Returns:
        `(model, optimizer, losses)`. The first two are new objects, as after the last step. `losses` has the
            loss before each step, in the shape (steps,). All are differentiable with respect to the given
            model's parameters, the batches and the optimizer's hyperparameters.

    Raises:
        TypeError: If `optimizer` is no `nnx.Optimizer`.
        ValueError: If the leaves of `batches` and `steps` disagree on the number of steps, if neither gives
            it, or if an `optax.MultiSteps` is around an `optim.grad_scaler`.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optim.sgd(0.5), wrt=nnx.Param)
        >>> adapted, _, _ = jaxgrad.nn.unroll(optimizer, model, lambda m, x: m(x).sum(), jnp.ones((3, 1)))
        >>> float(adapted.bias[0]), float(model.bias[0])
        (-1.5, 0.0)
    """
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer must be an nnx.Optimizer, got {type(optimizer).__name__}")
    graph, (trained, others) = nnx.graphdef(model), nnx.state(model, optimizer.wrt, ...)

    def merged(params: Any, others: Any) -> Model:
        boxed = jax.tree.unflatten(jax.tree.structure(trained), jax.tree.leaves(params))
        return nnx.merge(graph, boxed, others, copy=True)

    def loss(params: Any, others: Any, batch: Any) -> tuple[Any, Any]:
        current = merged(params, others)
        result = loss_fn(current, batch)
        return result, nnx.state(current, optimizer.wrt, ...)[1]

    params, state, others, losses = _unroll.unroll(
        optimizer.tx,
        loss,
        nnx.as_pure(trained),
        nnx.as_pure(optimizer.opt_state),
        batches,
        carry=others,
        steps=steps,
        first_order=first_order,
        remat=remat,
        has_aux=has_aux,
    )
    stepped = nnx.clone(optimizer)
    nnx.update(stepped.opt_state, nnx.state(state))
    stepped.step[...] += _unroll.number_of_steps(batches, steps)
    adapted = merged(params, others)
    _advance_streams(model, adapted)
    return adapted, stepped, losses
