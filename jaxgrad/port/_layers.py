"""What each kind of torch layer calls its tensors in Flax, and how it lays them out."""

from typing import Any, NamedTuple

from jaxgrad._bridge.tensors import require
from jaxgrad.port import _layouts as layouts
from jaxgrad.port._layouts import Layout

_NORM_NAMES = {"weight": "scale", "running_mean": "mean", "running_var": "var"}


class Convention(NamedTuple):
    """The Flax names, relative to the layer, that share a tensor's first axis. No layout means unknown."""

    names: tuple[str, ...]
    layout: Layout | None


def is_conv(layer: Any) -> bool:
    return isinstance(layer, require().nn.modules.conv._ConvNd)


def _transposed_conv(layer: Any, twin: Any, shape: tuple[int, ...] | None) -> Layout | None:
    """Linen variables do not say whether `transpose_kernel` is set. Their shape does, unless it is square."""
    if twin is not None:
        plain = getattr(twin, "transpose_kernel", False)
    elif layer.groups == 1 and layer.in_channels == layer.out_channels:
        return None
    else:
        plain = layer.groups == 1 and shape is not None and shape[-1] == layer.in_channels
    return layouts.CONV if plain else layouts.flipped_conv(layer.groups)


def _attention(layer: Any, name: str) -> Convention:
    into = layouts.heads(layer.num_heads)
    known = {
        "in_proj_weight": Convention(("query.kernel", "key.kernel", "value.kernel"), into),
        "in_proj_bias": Convention(("query.bias", "key.bias", "value.bias"), into),
        "out_proj.weight": Convention(("out.kernel",), layouts.heads(layer.num_heads, output=True)),
        "out_proj.bias": Convention(("out.bias",), layouts.SAME),
        **{
            f"{part[0]}_proj_weight": Convention((f"{part}.kernel",), into)
            for part in ("query", "key", "value")
        },
    }
    return known.get(name, Convention((name,), layouts.SAME))


def conventions(layer: Any, name: str, twin: Any, kernel_shape: tuple[int, ...] | None) -> list[Convention]:
    """Where the tensor `name` of `layer` may be in Flax, best first. `twin` is the NNX layer, if known."""
    nn = require().nn
    if isinstance(layer, nn.MultiheadAttention):
        return [_attention(layer, name)]
    own = Convention((name,), layouts.SAME)
    if name != "weight":
        return [Convention((_NORM_NAMES[name],), layouts.SAME), own] if name in _NORM_NAMES else [own]
    if isinstance(layer, nn.Linear):
        layout: Layout | None = layouts.TRANSPOSE
    elif is_conv(layer):
        layout = _transposed_conv(layer, twin, kernel_shape) if layer.transposed else layouts.CONV
    elif type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):
        layout = layouts.SAME  # GPT-2's linear layer, which is (in, out) already.
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return [Convention(("embedding",), layouts.SAME), own]
    else:  # The norms, and layers that we do not know.
        return [
            own,
            *(Convention((n,), layouts.SAME) for n in ("scale", "embedding")),
            Convention(("kernel",), None),
        ]
    return [Convention(("kernel",), layout), Convention((name,), None)]


def owner(model: Any, name: str) -> tuple[str, str]:
    """Split a tensor's name into its layer's name and the rest. Attention owns its output projection."""
    layer, _, rest = name.rpartition(".")
    parent, _, child = layer.rpartition(".")
    if child == "out_proj" and isinstance(model.get_submodule(parent), require().nn.MultiheadAttention):
        return parent, f"{child}.{rest}"
    return layer, rest
