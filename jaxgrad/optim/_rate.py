"""Reading the learning rate off a state."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax import Array

from jaxgrad.optim._named import bare
from jaxgrad.optim._state import OptimizerState
from jaxgrad.schedules import PlateauState


def _rates(state: optax.OptState) -> list[Any]:
    """What sets a rate in `state`, in the order of a chain."""
    kinds = (OptimizerState, PlateauState, optax.PartitionState)
    found: list[Any] = []
    for node in jax.tree.leaves(state, lambda node: isinstance(node, kinds)):
        if isinstance(node, OptimizerState):
            found.append(node.lr)
        elif isinstance(node, PlateauState):
            if found and not jax.tree.leaves(node.inner_state):
                found.pop()  # Without an optimizer of its own, it replaces the rate of the one before it.
            found.append(node.lr)
        elif isinstance(node, optax.PartitionState):
            groups = {label: _rates(inner) for label, inner in node.inner_states.items()}
            groups = {label: rates for label, rates in groups.items() if rates}
            if len(groups) == 1:
                found += groups.popitem()[1]
            elif groups:
                found.append({label: _one(rates) for label, rates in groups.items()})
    return found


def _one(rates: list[Any]) -> Any:
    return rates[0] if len(rates) == 1 else rates


def current_lr(state: optax.OptState) -> Array | dict[Any, Array] | list[Array]:
    """The rate of the latest update; before the first, that of the first. It works under `jit`.

    `state` may be a chain's, a partition's or an `nnx.Optimizer`. A partition with several optimizers gives a
    dict by label, and several side by side give a list. Of rates per leaf it gives the largest. Under
    `reduce_lr_on_plateau` it gives the rate that the latest metric has left, as torch's groups do. A factor
    that another transformation applies, such as `optax.scale`, is not included.

    Args:
        state: The optimizer's state, alone or inside that of a wrapper.

    Returns:
        A scalar, or for several optimizers a dict or a list of scalars.

    Raises:
        ValueError: If `state` holds no optimizer from `jaxgrad.optim`.

    Examples:
        >>> tx = optax.chain(optim.clip_grad_norm(1.0), optim.adam(schedules.linear_lr(1.0, 0.25)))
        >>> float(optim.current_lr(tx.init(jnp.ones(2))))
        0.25
    """
    rates = _rates(bare(state))
    if not rates:
        raise ValueError("state holds no optimizer from jaxgrad.optim")
    return _one(rates)
