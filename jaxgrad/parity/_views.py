"""Finding how the activations at a layer are laid out in Flax, which the mapping does not say."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgrad._bridge.tensors import require
from jaxgrad.parity._arrays import is_conv
from jaxgrad.parity._noise import wide
from jaxgrad.port import Mapping

View = Callable[[np.ndarray], np.ndarray]


def as_is(x: np.ndarray) -> np.ndarray:
    return x


def channels_last(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 1, -1) if x.ndim > 2 else x


def _batch_first(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(0, 1) if x.ndim > 2 else x


def candidates(mapping: Mapping, name: str, *, output: bool) -> list[View]:
    """The likeliest first."""
    nn = require().nn
    layer: Any = mapping.torch_model.get_submodule(name)
    link = next((link for link in mapping.links if link.name == f"{name}.weight"), None)
    if isinstance(layer, nn.Linear) and link is not None and link.layout.name == "custom":
        # The layout reorders the weight's rows and columns, and the features with them.
        (order,) = link.to_flax(np.arange(layer.weight.numel()).reshape(layer.weight.shape))
        if order.shape == (layer.in_features, layer.out_features):
            features = order[0] // layer.in_features if output else order[:, 0] % layer.in_features
            return [lambda x: x[..., features]]
    if is_conv(layer):
        return [lambda x: np.moveaxis(x, -1 - len(layer.kernel_size), -1), as_is]
    if isinstance(layer, nn.modules.batchnorm._NormBase | nn.GroupNorm):
        return [channels_last, as_is]
    if isinstance(layer, nn.MultiheadAttention) and not layer.batch_first:
        return [_batch_first, as_is]
    return [as_is, channels_last, _batch_first]


def best_view(views: Sequence[View], theirs: np.ndarray, ours: Any) -> View | None:
    """The first view that gives Flax's shape, unless a later one is far closer to Flax's values."""
    best, best_error = None, np.inf
    for view in views:
        if view(theirs).shape == ours.shape:
            with np.errstate(invalid="ignore"):
                error = np.nan_to_num(np.abs(wide(view(theirs)) - wide(ours))).max(initial=0)
            if best is None or error < best_error / 4:
                best, best_error = view, error
    if best is None and theirs.size == ours.size:  # Batch axes that are merged, split or squeezed.
        shape = ours.shape
        return lambda x: views[0](x).reshape(shape)
    return best
