"""Sparse gradients. optax's updates are dense, so these become dense too, with a mask of what they touch."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import BCOO

from jaxgrad._checks import concrete
from jaxgrad.optim._rule import Rule


def densify(rule: Rule[Any], grad: Array | BCOO, weight_decay: Any, where: str) -> tuple[Array, Array | None]:
    """The dense gradient, with duplicate indices summed, and the elements to step (None for all)."""
    if not isinstance(grad, BCOO):
        if rule.sparse == "rows":
            return grad, jnp.any(grad != 0, tuple(range(1, grad.ndim)), keepdims=True)
        return grad, None
    if rule.sparse == "refused":
        raise TypeError(
            f"{rule.name} takes no sparse gradients, but {where} is a BCOO array: "
            "use sparse_adam, adagrad or sgd, or call todense()"
        )
    dense = grad.todense()
    decay = concrete(weight_decay)
    if decay is None:
        # Too late to raise, and a step with the decay left out would be silently wrong.
        dense = jnp.where(weight_decay == 0, dense, jnp.nan)
    elif decay.any():
        raise ValueError(f"weight_decay must be 0 with sparse gradients, but {where} is a BCOO array")
    if rule.sparse == "dense":
        return dense, None
    return dense, BCOO((jnp.ones(grad.data.shape, jnp.int32), grad.indices), shape=grad.shape).todense() > 0
