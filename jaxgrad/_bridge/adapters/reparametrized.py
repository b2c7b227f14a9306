"""Layers under `weight_norm` or `spectral_norm`, as hooks or as parametrizations.

Such a layer computes its weight from other tensors. One of them, here called the direction, has the weight's
shape. This is where a `Conv1d(4, 6, 5)` under `weight_norm` may be in JAX:

    the hook    the parametrization                  hand-written, as in torch   or as in Flax
    weight_g    parametrizations.weight.original0    weight_g (6, 1, 1)          (1, 1, 6) or (6,)
    weight_v    parametrizations.weight.original1    weight_v (6, 4, 5)          (5, 4, 6)

The names of a hand-written layer do not say which layout it has, so its shapes decide. Flax's own wrappers
keep the direction as the kernel of the layer that they wrap.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, TypeAlias

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import (
    Adapter,
    Along,
    Axes,
    Convention,
    JaxSite,
    LayerSetting,
    Shape,
    single,
)
from jaxgrad._bridge.adapters.standard import Conv, Linear
from jaxgrad._bridge.layouts import SAME, Layout, shape_in
from jaxgrad._bridge.names import join
from jaxgrad._bridge.tensors import require

# torch's stubs type every attribute of a module as `Tensor | Module`, so the layers are untyped here.
TorchLayer: TypeAlias = Any
# The parametrizations' names for their tensors, and the hooks' names for the same.
_HOOK_NAMES = {
    "_WeightNorm": {"original0": "weight_g", "original1": "weight_v"},
    "_SpectralNorm": {"original": "weight_orig", "0._u": "weight_u", "0._v": "weight_v"},
}
_INNER = "layer_instance"  # Flax's wrappers keep the layer under this name.


def _hook_names(layer: TorchLayer) -> dict[str, str]:
    """For each tensor that may stand in for the weight, the name that the hooks give it."""
    chain: Any = getattr(getattr(layer, "parametrizations", None), "weight", ())
    if len(chain) == 1 and (names := _HOOK_NAMES.get(type(chain[0]).__name__)):
        return {f"parametrizations.weight.{new}": old for new, old in names.items()}
    own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: name for name, _ in own if name.startswith("weight_")}


def wrapped(layer: TorchLayer, adapter: Adapter) -> Adapter:
    names = _hook_names(layer)
    if {"weight_orig", "weight_u"} <= set(names.values()):
        return _SpectralNorm(adapter, names)
    if {"weight_g", "weight_v"} <= set(names.values()):
        return _WeightNorm(adapter, names)
    return adapter


class _Wrapper(Adapter):
    """What the two norms have in common.

    Attributes:
        inner: The adapter of the layer without the norm.
        names: The hook's name for each of the tensors that stand for the weight.
    """

    direction: str
    """The hook's name for the tensor that has the weight's shape."""

    def __init__(self, inner: Adapter, names: dict[str, str]) -> None:
        self.inner = inner
        self.names = names
        self.is_isolated = inner.is_isolated

    def stands_for_weight(self, name: str) -> bool:
        return name in self.names

    def conventions(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        if name not in self.names:
            return self._as_without_the_norm(layer, name, site)
        if self.names[name] != self.direction:
            return self._of_vector(layer, name, site)
        choices = self._layouts_of_direction(layer, site)
        by_hand = [single(leaf, None)._replace(choices=choices) for leaf in self._leaf_names(name)]
        return by_hand + self._as_without_the_norm(layer, "weight", site)

    def _as_without_the_norm(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        inside = JaxSite(
            lambda leaf: site.shape(join(_INNER, leaf)), lambda leaf: site.holder(join(_INNER, leaf))
        )
        in_wrapper = [option.under(_INNER) for option in self.inner.conventions(layer, name, inside)]
        return in_wrapper + self.inner.conventions(layer, name, site)

    def _leaf_names(self, name: str) -> list[str]:
        """Return what a hand-written layer may call the tensor: for example `weight_g`, or just `g`."""
        hooks_name = self.names[name]
        return list(dict.fromkeys([name, hooks_name, hooks_name.removeprefix("weight_")]))

    def _by_hand(self, name: str, shape: Shape) -> list[Convention]:
        """Return where a hand-written layer may keep a vector that broadcasts in this shape."""
        along = Along(self._name_of(self.direction), shape)
        return [single(leaf)._replace(along=along) for leaf in self._leaf_names(name)]

    def _name_of(self, hooks_name: str) -> str:
        return next(name for name in self.names if self.names[name] == hooks_name)

    def _shape_in_torch(self, layer: TorchLayer, hooks_name: str) -> Shape:
        return tuple(attrgetter(self._name_of(hooks_name))(layer).shape)

    def _shape_in_jax(self, site: JaxSite, leaves: list[str]) -> Shape | None:
        """Return the shape of the first of these leaves that the JAX layer has."""
        for leaf in leaves:
            if (shape := site.shape(leaf)) is not None:
                return shape
        return None

    def _layouts_of_direction(self, layer: TorchLayer, site: JaxSite) -> tuple[Layout, ...]:
        """Return Flax's layouts of the weight, and then torch's."""
        if isinstance(self.inner, Linear):
            return layouts.TRANSPOSE, SAME
        if not isinstance(self.inner, Conv):
            return (SAME,)
        if layer.transposed:
            return layouts.flipped_conv(layer.groups), layouts.CONV, SAME
        return layouts.CONV, SAME

    def _of_vector(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        """Return the conventions for a tensor that is not the direction."""
        raise NotImplementedError

    def settings(self, layer: TorchLayer, counterpart: object) -> Iterator[LayerSetting]:
        return self.inner.settings(layer, getattr(counterpart, "layer_instance", counterpart))

    def suspects(self, layer: TorchLayer, counterpart: object) -> Iterator[str]:
        return self.inner.suspects(layer, getattr(counterpart, "layer_instance", counterpart))

    def axes(self, layer: TorchLayer) -> tuple[Axes, ...] | None:
        return self.inner.axes(layer)


class _WeightNorm(_Wrapper):
    """The weight is `weight_g * weight_v / norm(weight_v)`. Only the axis `dim` of `weight_g` is long."""

    direction = "weight_v"

    def _leaf_names(self, name: str) -> list[str]:
        names = super()._leaf_names(name)
        return [*names, "scale"] if self.names[name] == "weight_g" else names

    def _layouts_of_direction(self, layer: TorchLayer, site: JaxSite) -> tuple[Layout, ...]:
        """A square direction fits several layouts. The magnitude broadcasts against it, and so may tell."""
        choices = super()._layouts_of_direction(layer, site)
        in_torch = self._shape_in_torch(layer, "weight_g")
        in_jax = self._shape_in_jax(site, self._leaf_names(self._name_of("weight_g")))
        direction = self._shape_in_torch(layer, "weight_v")
        is_square = len({shape_in(layout, direction) for layout in choices}) < len(choices)
        if not is_square or not in_torch or in_jax is None:
            return choices
        shown = [layout for layout in choices if shape_in(layout, in_torch) == in_jax[-len(in_torch) :]]
        return tuple(shown) or choices

    def _of_vector(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        shape = self._shape_in_torch(layer, "weight_g")
        return self._by_hand(name, shape) + self._in_flaxs_wrapper(shape, site)

    def _in_flaxs_wrapper(self, shape: Shape, site: JaxSite) -> list[Convention]:
        layout = layouts.reshaped(shape, (-1,) if shape else ())
        options = [
            single(leaf, layout) for leaf in ("scales.kernel", f"{_INNER}.kernel.scale", "kernel.scale")
        ]
        is_default = getattr(site.holder(_INNER), "feature_axes", None) == -1
        if is_default and shape and shape[0] == 1 and max(shape) > 1:
            refusal = "torch does not normalise over dim=0, so Flax's WeightNorm needs other feature_axes"
            return [option._replace(refusal=refusal) for option in options]
        return options


class _SpectralNorm(_Wrapper):
    """The weight is `weight_orig` divided by its largest singular value.

    `weight_u` and `weight_v` are the singular vectors. Flax's wrapper keeps only the first of them, and the
    singular value beside it.
    """

    direction = "weight_orig"
    _PLACES = ("batch_stats.kernel", f"{_INNER}.kernel", "kernel")

    def _of_vector(self, layer: TorchLayer, name: str, site: JaxSite) -> list[Convention]:
        direction = self._shape_in_torch(layer, "weight_orig")
        outputs = self.inner.output_axis(layer, "weight")
        if self.names[name] == "weight_v":
            return self._by_hand(name, (*direction[:outputs], 1, *direction[outputs + 1 :]))
        along_outputs = tuple(length if axis == outputs else 1 for axis, length in enumerate(direction))
        as_row = layouts.reshaped(self._shape_in_torch(layer, "weight_u"), (1, -1))
        return self._by_hand(name, along_outputs) + [single(f"{place}.u", as_row) for place in self._PLACES]

    def is_derived(self, name: str) -> bool:
        return self.names.get(name) == "weight_v"

    def spares(self) -> tuple[str, ...]:
        return tuple(f"{place}.sigma" for place in self._PLACES)

    def restore_derived(self, layer: TorchLayer, missing: list[str]) -> None:
        if not any(map(self.is_derived, missing)):
            return
        tensors = {plain: attrgetter(name)(layer) for name, plain in self.names.items()}
        matrix = tensors["weight_orig"].movedim(self.inner.output_axis(layer, "weight"), 0).flatten(1)
        tensors["weight_v"].copy_(require().nn.functional.normalize(matrix.T @ tensors["weight_u"], dim=0))

    def suspects(self, layer: TorchLayer, counterpart: object) -> Iterator[str]:
        yield from super().suspects(layer, counterpart)
        if hasattr(counterpart, "layer_instance"):
            yield (
                "Flax's SpectralNorm iterates on every call, also in eval mode, and torch only in train mode."
            )
