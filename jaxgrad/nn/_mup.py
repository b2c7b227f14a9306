"""How u-muP (Blake et al. 2024) makes learning rates and residual weights follow a model's size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jaxgrad._checks import POSITIVE, check_choice, check_count
from jaxgrad._matrix_axes import MatrixAxes, check_axes, numbered
from jaxgrad._params import Params, PyTree, plain_key

# For each kind of parameter, the width that divides its rate, from its shape.
_WIDTHS: dict[str, Callable[[tuple[int, ...]], int]] = {
    "weight": lambda shape: shape[-2],
    "convolution": lambda shape: math.prod(shape[:-1]),
    "embedding": lambda shape: shape[-1],
    "output": lambda shape: 1,
    "norm": lambda shape: 1,
    "bias": lambda shape: 1,
}


def _axes_in_attention(flat: Params, index: int) -> MatrixAxes | None:
    """For the kernels of Flax's attention. Their shapes show the heads: those of a stack begin alike."""
    shapes = {
        tuple(map(plain_key, path)): leaf.shape for path, leaf in zip(flat.paths, flat.leaves, strict=True)
    }
    path = tuple(map(plain_key, flat.paths[index]))
    query, out = (shapes.get((*path[:-2], name, "kernel"), ()) for name in ("query", "out"))
    if len(path) < 2 or len(query) < 3 or query[-2:] != out[-3:-1] or query[-3] == out[-3]:
        return None
    if path[-2] == "out":
        return (-3, -2), (-1,)
    return ((-3,), (-2, -1)) if path[-2] in ("query", "key", "value") else None


def _divided(lr: Any, divisor: float) -> Any:
    return (lambda count: lr(count) / divisor) if callable(lr) else lr / divisor


def learning_rates(
    params: PyTree, kinds: PyTree, lr: Any = 1.0, *, depth: PyTree = None, matrix_axes: PyTree = None
) -> PyTree:
    """u-muP's rate for each parameter, as a tree for the `lr` of `optim.adam`, `adamw` or `sgd`.

    It is `lr / sqrt(width * depth)`. The original also divides each parameter's weight decay by its rate:
    pass `jax.tree.map(lambda rate: decay / rate, rates)` for that.

    Args:
        params: The parameters.
        kinds: A prefix of `params` that says what each one is. The width of a "weight" of shape (in, out) is
            `in`. That of a "convolution" is all but its last axis,
            and that of an "embedding" its features. "output" (the readout), "norm" and "bias" have a width of
            1.
        lr: The base rate, or a schedule, which makes each rate a schedule.
        depth: A prefix of `params`, with the number of layers for the parameters in the stack of residual
            layers, and None for the others.
        matrix_axes: A prefix of `params`, with `(input axes, output axes)` for a "weight" with more than
            two axes, as in `optim.muon`. It is `(-2, -1)` for stacked layers. Flax's own attention needs
            none, nor does a scanned block that has a norm and whose `depth` is given.

    Returns:
        A pytree like `params`, with one rate for each leaf, or one schedule if `lr` is a schedule.

    Raises:
        ValueError: If a kind is unknown or does not fit its leaf's shape, or if a "weight" has more than two
            axes and nothing shows which are its inputs.

    Examples:
        >>> params = {"block": jnp.ones((16, 8)), "head": jnp.ones((8, 2))}
        >>> kinds, depth = {"block": "weight", "head": "output"}, {"block": 4, "head": None}
        >>> jaxgrad.nn.unit_scaled.learning_rates(params, kinds, depth=depth)
        {'block': 0.125, 'head': 1.0}
    """
    flat = Params(params)
    rates = []
    entries, numbers = numbered(matrix_axes)
    given_axes = [entries[number] for number in flat.line_up("matrix_axes", numbers, prefix=True)]
    given_kinds = flat.line_up("kinds", kinds, prefix=True)
    depths = flat.line_up("depth", depth, prefix=True)

    def is_stacked(layers: int) -> bool:
        """All leaves of a scanned block begin with its layers. A stacked norm rules out a coincidence."""
        shapes = [
            leaf.shape for leaf, its_depth in zip(flat.leaves, depths, strict=True) if its_depth == layers
        ]
        norms = [i for i, kind in enumerate(given_kinds) if kind == "norm" and depths[i] == layers]
        return bool(norms) and all(len(shape) in (2, 3) and shape[0] == layers for shape in shapes)

    for i, kind in enumerate(given_kinds):
        check_choice(flat.where(i, "kinds"), kind, _WIDTHS)
        shape, layers = flat.leaves[i].shape, 1 if depths[i] is None else depths[i]
        check_count(flat.where(i, "depth"), layers)
        if kind in ("weight", "convolution", "embedding") and len(shape) < 2:
            raise ValueError(f"{flat.where(i)} has shape {shape}, so its kind is not {kind!r}")
        width = _WIDTHS[kind](shape)
        if kind == "weight" and (axes := given_axes[i] or (len(shape) > 2 and _axes_in_attention(flat, i))):
            check_axes(axes, shape, flat.where(i))
            width = math.prod(shape[axis] for axis in axes[0])
        elif kind == "weight" and len(shape) > 2 and not is_stacked(layers):
            raise ValueError(
                f"{flat.where(i)} has shape {shape}, which does not show its inputs. Pass matrix_axes=, with "
                "(-2, -1) for stacked layers, or (0, (1, 2)) for a kernel with heads on its outputs"
            )
        rates.append(_divided(lr, math.sqrt(width * layers)))
    return flat.treedef.unflatten(rates)


def transformer_residual_scaling_rule(
    residual_mult: float = 1.0, residual_attn_ratio: float = 1.0
) -> Callable[[int, int], float]:
    """Return `tau(index, layers)`: the weight of each of a transformer's `layers` residual branches.

    Attention and the MLP count as one branch each, and attention comes first.

    Args:
        residual_mult: The size of the branches' sum, against that of the embedding.
        residual_attn_ratio: The size of an attention branch, against that of an MLP's.

    Returns:
        The function `tau(index, layers)`, which gives a Python float for `residual_apply`. `index` counts the
            branches from 0.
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
