"""Whether JAX keeps the channels last: in a model's inputs, and in its outputs."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxgrad._bridge.adapters.base import Axes, Shape, is_equinox
from jaxgrad._bridge.models import JaxModel
from jaxgrad._bridge.pairing import Pairing
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._trees import float_leaves


def _may_be_image(x: Any) -> bool:
    """With only a batch and a channel axis, all arrangements are the same."""
    return x.ndim > 2


@dataclasses.dataclass
class Channels:
    """One assumption about a JAX model, with a record of what it has been used for.

    Attributes:
        are_last: The model takes its images with the channels last.
        may_end_last: Even if it does not, it may return them so, since it has Flax's convolutions.
    """

    are_last: bool = False
    may_end_last: bool = False
    moved_outputs: dict[str, None] = dataclasses.field(default_factory=dict)

    def input_for_jax(self, x: Any) -> Any:
        if self.are_last and is_float(x) and _may_be_image(x):
            return jnp.moveaxis(x, 1, -1)
        return x

    def output_for_torch(self, name: str, y: Any, in_torch: Shape | None) -> Any:
        if not _may_be_image(y) or (y.shape[0], y.shape[-1], *y.shape[1:-1]) != in_torch:
            return y
        if not (self.are_last or (self.may_end_last and y.shape != in_torch)):
            return y
        self.moved_outputs[name] = None
        return jnp.moveaxis(y, -1, 1)

    def notes_on_model(self) -> list[str]:
        notes = [f"the JAX model's {name} was taken to have its channels last" for name in self.moved_outputs]
        if self.are_last:
            notes.insert(0, "the JAX model was given its inputs with the channels last")
        return notes


def has_channels(pairing: Pairing) -> bool:
    """Return whether any layer, such as a convolution or a batch norm, may keep its channels last in JAX."""
    return any(Axes.CHANNELS_LAST in (layer.axes or ()) for layer in pairing.layers.values())


def _has_flax_convolutions(pairing: Pairing, flax: JaxModel) -> bool:
    for layer in pairing.layers.values():
        is_usually_last = bool(layer.axes and layer.axes[0] is Axes.CHANNELS_LAST)
        has_window = hasattr(layer.module, "kernel_size")
        if is_usually_last and has_window and not is_equinox(flax.objects.get(layer.counterpart)):
            return True
    return False


def assumptions(pairing: Pairing, flax: JaxModel, inputs: Any, channels_last: bool | None) -> list[Channels]:
    """Those that are worth trying, the likeliest first. `channels_last` is what the user said."""
    if channels_last is not None:
        return [Channels(are_last=channels_last)]
    has_convolutions = _has_flax_convolutions(pairing, flax)
    first = Channels(are_last=False, may_end_last=has_convolutions)
    last = Channels(are_last=True, may_end_last=has_convolutions)
    if not any(map(_may_be_image, float_leaves(inputs, "").values())):
        return [first]
    return [last, first] if has_convolutions else [first, last]
