"""The next step of an `nnx.Optimizer`."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from jaxgrad._lookahead import calc_delta_theta


def lookahead(
    optimizer: nnx.Optimizer, model: nnx.Module, grads: Any, detach: bool = True, **extra: Any
) -> nnx.State:
    """The change that `optimizer.update(model, grads, **extra)` would make. Nothing is mutated.

    The result is laid out like `nnx.state(model, optimizer.wrt)`. See `jaxgrad.lookahead` for `detach`.

    Args:
        optimizer: An `nnx.Optimizer`. It is not changed.
        model: The model that it trains. It is not changed.
        grads: The gradients that the step would get.
        detach: Make the result a constant. If False, it is differentiable.
        **extra: Further keywords for `update`, such as `active=`.

    Returns:
        An `nnx.State` with what would be added to each trained variable. It has no gradient unless `detach`
            is False.

    Examples:
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optim.sgd(0.5), wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: model(jnp.ones(1)).sum())(model)
        >>> jaxgrad.nn.lookahead(optimizer, model, grads)["bias"][...].tolist()
        [-0.5]
    """
    params = nnx.state(model, optimizer.wrt)
    arrays = nnx.as_pure((nnx.state(grads, optimizer.wrt), optimizer.opt_state, params))
    delta = calc_delta_theta(optimizer.tx, *arrays, detach_dt=detach, **nnx.as_pure(extra))
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(delta))
