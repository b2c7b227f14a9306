"""Layers under `weight_norm` or `spectral_norm`, as hooks or as parametrizations."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import Adapter, Axes, Convention, JaxSite, LayerSetting, single
from jaxgrad._bridge.names import join
from jaxgrad._bridge.tensors import require

# The parametrizations' names for their tensors, and the hooks' names for the same.
_HOOK_NAMES = {
    "_WeightNorm": {"original0": "weight_g", "original1": "weight_v"},
    "_SpectralNorm": {"original": "weight_orig", "0._u": "weight_u", "0._v": "weight_v"},
}
_INNER = "layer_instance"  # Flax's wrappers keep the layer under this name.


def _hook_names(layer: Any) -> dict[str, str]:
    """For each tensor that may stand in for the weight, the name that the hooks give it."""
    chain: Any = getattr(getattr(layer, "parametrizations", None), "weight", ())
    if len(chain) == 1 and (names := _HOOK_NAMES.get(type(chain[0]).__name__)):
        return {f"parametrizations.weight.{new}": old for new, old in names.items()}
    own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: name for name, _ in own if name.startswith("weight_")}


def wrapped(layer: Any, adapter: Adapter) -> Adapter:
    names = _hook_names(layer)
    if {"weight_orig", "weight_u"} <= set(names.values()):
        return _SpectralNorm(adapter, names)
    if {"weight_g", "weight_v"} <= set(names.values()):
        return _WeightNorm(adapter, names)
    return adapter


class _Wrapper(Adapter):
    """The JAX layer has the hooks' names, or it is Flax's wrapper of the same name."""

    direction: str
    """The tensor that has the weight's shape."""

    def __init__(self, inner: Adapter, names: dict[str, str]) -> None:
        self.inner = inner
        self.names = names
        self.is_isolated = inner.is_isolated

    def conventions(self, layer: Any, name: str, site: JaxSite) -> list[Convention]:
        options = []
        if name in self.names:
            options = [single(name), single(self.names[name])]
            if self.names[name] != self.direction:
                shape = tuple(attrgetter(name)(layer).shape)
                return options + self._in_flax(self.names[name], shape, site)
            name = "weight"
        inside = JaxSite(
            lambda leaf: site.shape(join(_INNER, leaf)), lambda leaf: site.holder(join(_INNER, leaf))
        )
        options += [option.under(_INNER) for option in self.inner.conventions(layer, name, inside)]
        return options + self.inner.conventions(layer, name, site)

    def _in_flax(self, name: str, shape: tuple[int, ...], site: JaxSite) -> list[Convention]:
        raise NotImplementedError

    def settings(self, layer: Any, counterpart: Any) -> Iterator[LayerSetting]:
        return self.inner.settings(layer, getattr(counterpart, "layer_instance", counterpart))

    def suspects(self, layer: Any, counterpart: Any) -> Iterator[str]:
        return self.inner.suspects(layer, getattr(counterpart, "layer_instance", counterpart))

    def axes(self, layer: Any) -> tuple[Axes, ...] | None:
        return self.inner.axes(layer)


class _WeightNorm(_Wrapper):
    direction = "weight_v"

    def _in_flax(self, name: str, shape: tuple[int, ...], site: JaxSite) -> list[Convention]:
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
    """Flax keeps only one of the two singular vectors, and the singular value beside it."""

    direction = "weight_orig"
    _PLACES = ("batch_stats.kernel", f"{_INNER}.kernel", "kernel")

    def _in_flax(self, name: str, shape: tuple[int, ...], site: JaxSite) -> list[Convention]:
        if name != "weight_u":
            return []
        return [single(f"{place}.u", layouts.reshaped(shape, (1, -1))) for place in self._PLACES]

    def is_derived(self, name: str) -> bool:
        return self.names.get(name) == "weight_v"

    def spares(self) -> tuple[str, ...]:
        return tuple(f"{place}.sigma" for place in self._PLACES)

    def restore_derived(self, layer: Any, missing: list[str]) -> None:
        if not any(map(self.is_derived, missing)):
            return
        tensors = {plain: attrgetter(name)(layer) for name, plain in self.names.items()}
        matrix = tensors["weight_orig"].movedim(self.inner.output_axis(layer, "weight"), 0).flatten(1)
        tensors["weight_v"].copy_(require().nn.functional.normalize(matrix.T @ tensors["weight_u"], dim=0))

    def suspects(self, layer: Any, counterpart: Any) -> Iterator[str]:
        yield from super().suspects(layer, counterpart)
        if hasattr(counterpart, "layer_instance"):
            yield (
                "Flax's SpectralNorm iterates on every call, also in eval mode, and torch only in train mode."
            )
