"""All that jaxgrad reads of Flax without a public way to it. Look here first when a new Flax comes out."""

from typing import Any

from flax import nnx

NORM_STATISTICS = "_compute_stats"
"""The function in which the norm layers of NNX and of Linen take the mean and the variance."""


def attributes_of(node: nnx.Pytree) -> dict[Any, Any]:
    """Return what the user's code has set on an NNX object, without Flax's own bookkeeping."""
    return {key: value for key, value in vars(node).items() if not str(key).startswith("_pytree")}
