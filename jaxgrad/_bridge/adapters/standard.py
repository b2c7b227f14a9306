"""The adapters of the feed-forward layers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import linen, nnx

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import (
    Adapter,
    Axes,
    Convention,
    InputAxes,
    JaxSite,
    LayerSetting,
    equal_parts,
    first_attribute,
    is_equinox,
    single,
)
from jaxgrad._bridge.layouts import SAME, TRANSPOSE, Layout

# torch's stubs type every attribute of a module as `Tensor | Module`, so the layers are untyped here.
TorchLayer = Any


def _input_axes(counterpart: Any) -> InputAxes | None:
    """An `Einsum` says which they are. None if it does not compute what a linear layer does."""
    if not hasattr(counterpart, "einsum_str"):
        return InputAxes()
    given, kernel, result = re.split(",|->", counterpart.einsum_str.replace(" ", ""))
    inputs = [kernel.index(axis) for axis in given if axis in kernel and axis not in result]
    outputs = [kernel.index(axis) for axis in result if axis in kernel and axis not in given]
    return InputAxes((*inputs, *outputs), len(inputs)) if len(inputs + outputs) == len(kernel) else None


class Linear(Adapter):
    kernel_layout = TRANSPOSE

    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        if name != "weight":
            return [single(name)._replace(input_axes=InputAxes()), *site.in_haiku("b")]
        # Outside Equinox, the name `weight` does not say which way round the matrix is.
        layout = SAME if site.is_equinox(name) else None
        kernel = single("kernel", self.kernel_layout)
        if self.kernel_layout is TRANSPOSE:
            kernel = kernel._replace(input_axes=_input_axes(site.holder("kernel")))
        # A matrix called `w` that is not square shows its own layout, and need not be Haiku's.
        is_square = len(set((site.shape("w") or ())[-2:])) == 1
        in_haiku = site.in_haiku("w", layout=self.kernel_layout if is_square else None)
        return [kernel, single(name, layout), *in_haiku]

    def is_matrix(self, layer: TorchLayer, name: str) -> bool:
        return name == "weight"

    def axes(self, layer: TorchLayer) -> tuple[Axes, ...]:
        return Axes.SAME, Axes.BATCH_FIRST


class Conv1D(Linear):
    """GPT-2's linear layer, which is (in, out) already."""

    kernel_layout = SAME

    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        if name == "weight" and site.is_equinox(name):
            return [single(name, TRANSPOSE)]
        return super().conventions(layer, name, site)

    def output_axis(self, layer: TorchLayer, name: str) -> int:
        return int(name == "weight")


def _is_same_window_setting(in_torch: Any, in_jax: Any) -> bool:
    """Each side has a name such as "same", one number for all axes, or numbers for each."""
    if isinstance(in_torch, str) or isinstance(in_jax, str):
        return str(in_torch).upper() == str(in_jax).upper() or (in_jax == "VALID" and not any(in_torch))
    if isinstance(in_jax, int):
        in_jax = [in_jax] * len(in_torch)
    return all(np.all(np.equal(a, b)) for a, b in zip(in_torch, in_jax, strict=False))


def _pads_like_same(layer: TorchLayer, in_jax: Any) -> bool:
    """Without a stride, "SAME" is half a window on each side."""
    if in_jax != "SAME" or isinstance(layer.padding, str):
        return False
    axes = zip(layer.padding, layer.kernel_size, layer.dilation, layer.stride, strict=True)
    return all(stride == 1 and 2 * pad == dilation * (size - 1) for pad, size, dilation, stride in axes)


class Conv(Adapter):
    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        if name == "bias" and site.is_equinox(name):
            # Equinox's bias has an axis of length 1 for each axis of the window.
            return [single(name, layouts.reshaped((-1,), (-1, *[1] * len(layer.kernel_size))))]
        if name != "weight":
            return [single(name), *site.in_haiku("b")]
        if site.is_equinox(name) and layer.transposed:
            return [single(name, layouts.flipped_conv(layer.groups, SAME))]
        if site.is_equinox(name):
            return [single(name)]
        if not layer.transposed:
            return [
                single("kernel", layouts.CONV),
                single(name, None),
                *site.in_haiku("w", layout=layouts.CONV),
            ]
        in_our_linen_layer = single("flipped_kernel", layouts.flipped_conv(layer.groups))
        return [
            single("kernel", self._transposed(layer, site)),
            in_our_linen_layer,
            single(name, None),
            *site.in_haiku("w", layout=None),
        ]

    def _transposed(self, layer: TorchLayer, site: JaxSite) -> Layout | None:
        """Linen variables do not say whether `transpose_kernel` is set. A shape that is not square does."""
        counterpart = site.holder("kernel")
        shape = site.shape("kernel")
        if isinstance(counterpart, nnx.Module):
            is_plain = getattr(counterpart, "transpose_kernel", False)
        elif layer.groups == 1 and layer.in_channels == layer.out_channels:
            return None
        else:
            is_plain = layer.groups == 1 and shape is not None and shape[-1] == layer.in_channels
        return layouts.CONV if is_plain else layouts.flipped_conv(layer.groups)

    def output_axis(self, layer: TorchLayer, name: str) -> int:
        return int(layer.transposed and name == "weight")

    def suspects(self, layer: TorchLayer, counterpart: Any) -> Iterator[str]:
        # `jaxgrad.nn.ConvTranspose` keeps its settings in an object of their own.
        counterpart = getattr(counterpart, "geometry", counterpart)
        padding = first_attribute(counterpart, "padding")
        if padding is None:  # It is a layer of the user's own, whose settings cannot be read.
            return
        windows = {"stride": ("strides", "stride"), "dilation": ("kernel_dilation", "dilation")}
        is_same_window = True
        for setting, names in windows.items():
            in_torch = getattr(layer, setting)
            in_jax = first_attribute(counterpart, *names) or 1
            if any(hasattr(counterpart, name) for name in names) and not _is_same_window_setting(
                in_torch, in_jax
            ):
                is_same_window = False
                yield f"Its {setting} is {in_torch!r} in torch and {in_jax!r} in Flax."
        # A name such as "SAME" can stand for torch's numbers. It does not if nothing else differs.
        if isinstance(padding, str) and not is_same_window:
            return
        if layer.padding_mode != "zeros":
            if str(padding).lower() != layer.padding_mode and not hasattr(counterpart, "padding_mode"):
                yield f"Its padding is {layer.padding_mode!r} in torch and {padding!r} in Flax."
        elif not _is_same_window_setting(layer.padding, padding) and not _pads_like_same(layer, padding):
            yield f"Its padding is {layer.padding!r} in torch and {padding!r} in Flax."

    def axes(self, layer: TorchLayer) -> tuple[Axes, ...]:
        return Axes.CHANNELS_LAST, Axes.SAME


class Embedding(Adapter):
    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        return (
            [single("embedding"), single(name), *site.in_haiku("embeddings")]
            if name == "weight"
            else [single(name)]
        )


class ChannelNorm(Adapter):
    """Batch, instance and group norm."""

    def settings(self, layer: TorchLayer, counterpart: Any) -> Iterator[LayerSetting]:
        yield from super().settings(layer, counterpart)
        if not getattr(layer, "track_running_stats", False):
            return
        if isinstance(counterpart, nnx.BatchNorm | linen.BatchNorm) or (
            is_equinox(counterpart) and hasattr(counterpart, "momentum")
        ):
            library = "Equinox" if is_equinox(counterpart) else "Flax"
            hint = f"That is 1 minus {library}'s momentum, which is the weight of the old value."
            if layer.momentum is not None:
                hint += f" So torch's is `momentum={1 - layer.momentum:g}` there."
            yield LayerSetting("momentum", layer.momentum, 1 - counterpart.momentum, hint)
        else:
            yield LayerSetting("momentum", layer.momentum, first_attribute(counterpart, "momentum"))

    def axes(self, layer: TorchLayer) -> tuple[Axes, ...]:
        return Axes.CHANNELS_LAST, Axes.SAME

    def advice(self, name: str) -> str:
        if name != "running_var":
            return ""
        return "Flax and Equinox keep a biased variance, and jaxgrad.nn.BatchNorm torch's unbiased one."


class Dropout(Adapter):
    is_isolated = False

    def settings(self, layer: TorchLayer, counterpart: Any) -> Iterator[LayerSetting]:
        yield LayerSetting("dropout rate", layer.p, first_attribute(counterpart, "rate", "p"), is_random=True)


class Attention(Adapter):
    children = ("out_proj",)

    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        parts = ("query", "key", "value")
        by_head = layouts.heads(layer.num_heads)
        if name in ("in_proj_weight", "in_proj_bias"):
            flax, equinox = ("kernel", "weight") if name == "in_proj_weight" else ("bias", "bias")
            return [
                equal_parts([f"{part}.{flax}" for part in parts], 3 * layer.embed_dim, by_head),
                equal_parts([f"{part}_proj.{equinox}" for part in parts], 3 * layer.embed_dim, SAME),
            ]
        for part in parts:
            if name == f"{part[0]}_proj_weight":
                return [single(f"{part}.kernel", by_head), single(f"{part}_proj.weight")]
        if name == "out_proj.weight":
            return [
                single("out.kernel", layouts.heads(layer.num_heads, output=True)),
                single("output_proj.weight"),
            ]
        if name == "out_proj.bias":
            return [single("out.bias"), single("output_proj.bias")]
        return [single(name)]

    def is_matrix(self, layer: TorchLayer, name: str) -> bool:
        return name.endswith("weight")

    def settings(self, layer: TorchLayer, counterpart: Any) -> Iterator[LayerSetting]:
        yield LayerSetting(
            "dropout rate", layer.dropout, first_attribute(counterpart, "dropout_rate"), is_random=True
        )
        yield LayerSetting("number of heads", layer.num_heads, first_attribute(counterpart, "num_heads"))

    def axes(self, layer: TorchLayer) -> tuple[Axes, ...]:
        return (Axes.SAME,) if layer.batch_first else (Axes.BATCH_FIRST, Axes.SAME)


# By the package and the name of the class.
ADAPTERS: dict[tuple[str, str], Adapter] = {
    ("torch", "Linear"): Linear(),
    ("torch", "_ConvNd"): Conv(),
    ("torch", "Embedding"): Embedding(),
    ("torch", "EmbeddingBag"): Embedding(),
    ("torch", "_NormBase"): ChannelNorm(),
    ("torch", "GroupNorm"): ChannelNorm(),
    ("torch", "_DropoutNd"): Dropout(),
    ("torch", "MultiheadAttention"): Attention(),
}
