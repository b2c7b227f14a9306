"""Layers under `weight_norm` or `spectral_norm`, as hooks or as parametrizations."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from jaxgrad._bridge import layouts
from jaxgrad._bridge.adapters.base import Adapter, Axes, Convention, Setting, Site, single
from jaxgrad._bridge.tensors import require

# The parametrizations' names for their tensors, and the hooks' names for the same.
_HOOK_NAMES = {
    "_WeightNorm": {"original0": "weight_g", "original1": "weight_v"},
    "_SpectralNorm": {"original": "weight_orig", "0._u": "weight_u", "0._v": "weight_v"},
}
_INNER = "layer_instance."  # Flax's wrappers keep the layer under this name.


def wrapped(layer: Any, adapter: Adapter) -> Adapter:
    chain: Any = getattr(getattr(layer, "parametrizations", None), "weight", ())
    kind = type(chain[0]).__name__ if len(chain) == 1 else ""
    names = {f"parametrizations.weight.{new}": old for new, old in _HOOK_NAMES.get(kind, {}).items()}
    if not names:
        names = {name: name for name in (*layer._parameters, *layer._buffers) if name.startswith("weight_")}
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
        self.inner, self.names, self.is_isolated = inner, names, inner.is_isolated

    def conventions(self, layer: Any, name: str, site: Site) -> list[Convention]:
        plain = self.names.get(name, name)
        if name in self.names and plain != self.direction:
            shape = tuple(attrgetter(name)(layer).shape)
            return [single(name), single(plain), *self._in_flax(plain, shape, site)]
        inside = Site(lambda leaf: site.shape(_INNER + leaf), lambda leaf: site.holder(_INNER + leaf))
        options = [single(name), single(plain)] if name in self.names else []
        unwrapped = "weight" if name in self.names else name
        for option in self.inner.conventions(layer, unwrapped, inside):
            options.append(
                option._replace(targets=tuple(t._replace(name=_INNER + t.name) for t in option.targets))
            )
        return options + self.inner.conventions(layer, unwrapped, site)

    def _in_flax(self, name: str, shape: tuple[int, ...], site: Site) -> list[Convention]:
        raise NotImplementedError

    def settings(self, layer: Any, twin: Any) -> Iterator[Setting]:
        return self.inner.settings(layer, getattr(twin, "layer_instance", twin))

    def suspects(self, layer: Any, twin: Any) -> Iterator[str]:
        return self.inner.suspects(layer, getattr(twin, "layer_instance", twin))

    def axes(self, layer: Any) -> tuple[Axes, ...] | None:
        return self.inner.axes(layer)


class _WeightNorm(_Wrapper):
    direction = "weight_v"

    def _in_flax(self, name: str, shape: tuple[int, ...], site: Site) -> list[Convention]:
        layout = layouts.reshaped(shape, (-1,) if shape else ())
        options = [
            single(leaf, layout) for leaf in ("scales.kernel", f"{_INNER}kernel.scale", "kernel.scale")
        ]
        is_default = getattr(site.holder(_INNER[:-1]), "feature_axes", None) == -1
        if is_default and shape and shape[0] == 1 and max(shape) > 1:
            refusal = "torch does not normalise over dim=0, so Flax's WeightNorm needs other feature_axes"
            return [option._replace(refusal=refusal) for option in options]
        return options


class _SpectralNorm(_Wrapper):
    """Flax keeps only one of the two singular vectors, and the singular value beside it."""

    direction = "weight_orig"
    _PLACES = ("batch_stats.kernel", f"{_INNER}kernel", "kernel")

    def _in_flax(self, name: str, shape: tuple[int, ...], site: Site) -> list[Convention]:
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

    def suspects(self, layer: Any, twin: Any) -> Iterator[str]:
        yield from super().suspects(layer, twin)
        if hasattr(twin, "layer_instance"):
            yield (
                "Flax's SpectralNorm iterates on every call, also in eval mode, and torch only in train mode."
            )
