"""How u-muP (Blake et al. 2024) makes learning rates and residual weights follow a model's size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jaxgrad._checks import POSITIVE, check_choice, check_count
from jaxgrad._params import Params, PyTree

# For each kind of parameter, the width that divides its rate, from its shape.
_WIDTHS: dict[str, Callable[[tuple[int, ...]], int]] = {
    "weight": lambda shape: shape[-2],
    "convolution": lambda shape: math.prod(shape[:-1]),
    "embedding": lambda shape: shape[-1],
    "output": lambda shape: 1,
    "norm": lambda shape: 1,
    "bias": lambda shape: 1,
}


def learning_rates(params: PyTree, kinds: PyTree, lr: Any = 1.0, *, depth: PyTree = None) -> PyTree:
    """u-muP's rate for each parameter, as a tree for the `lr` of `optim.adam`, `adamw` or `sgd`.

    It is `lr / sqrt(width * depth)`. The original also divides each parameter's weight decay by its rate:
    pass `jax.tree.map(lambda rate: decay / rate, rates)` for that.

    Args:
        params: The parameters.
        kinds: A prefix of `params` that says what each one is. The width of a "weight" of shape (in, out) is
            `in`; further axes in front are stacked layers. That of a "convolution" is all but its last axis,
            and that of an "embedding" its features. "output" (the readout), "norm" and "bias" have a width of
            1.
        lr: The base rate.
        depth: A prefix of `params`, with the number of layers for the parameters in the stack of residual
            layers, and None for the others.

    Examples:
        >>> params = {"block": jnp.ones((16, 8)), "head": jnp.ones((8, 2))}
        >>> kinds, depth = {"block": "weight", "head": "output"}, {"block": 4, "head": None}
        >>> jaxgrad.nn.unit_scaled.learning_rates(params, kinds, depth=depth)
        {'block': 0.125, 'head': 1.0}
    """
    flat, rates = Params(params), []
    depths = flat.line_up("depth", depth, prefix=True)
    for i, kind in enumerate(flat.line_up("kinds", kinds, prefix=True)):
        check_choice(flat.where(i, "kinds"), kind, _WIDTHS)
        shape, layers = flat.leaves[i].shape, 1 if depths[i] is None else depths[i]
        check_count(flat.where(i, "depth"), layers)
        if kind in ("weight", "convolution", "embedding") and len(shape) < 2:
            raise ValueError(f"{flat.where(i)} has shape {shape}, so its kind is not {kind!r}")
        rates.append(lr / math.sqrt(_WIDTHS[kind](shape) * layers))
    return flat.treedef.unflatten(rates)


def transformer_residual_scaling_rule(
    residual_mult: float = 1.0, residual_attn_ratio: float = 1.0
) -> Callable[[int, int], float]:
    """Return `tau(index, layers)`: the weight of each of a transformer's `layers` residual branches.

    Attention and the MLP count as one branch each, and attention comes first.

    Args:
        residual_mult: The size of the branches' sum, against that of the embedding.
        residual_attn_ratio: The size of an attention branch, against that of an MLP's.
    """
    POSITIVE.check("residual_mult", residual_mult)
    POSITIVE.check("residual_attn_ratio", residual_attn_ratio)
    of_mlp = 2 * residual_mult**2 / (1 + residual_attn_ratio**2)
    variances = residual_attn_ratio**2 * of_mlp, of_mlp

    def tau(index: int, layers: int) -> float:
        check_count("index", index, 0)
        check_count("layers", layers, index + 1)
        so_far = layers / 2 + sum(variances[earlier % 2] for earlier in range(index))
        return math.sqrt(variances[index % 2] / so_far)

    return tau
