"""Adapters for the user's own layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING

from jaxgrad._bridge import adapters
from jaxgrad._bridge.adapters.base import (
    Adapter,
    Axes,
    Convention,
    JaxSite,
    LayerSetting,
    equal_parts,
    single,
)
from jaxgrad._bridge.layouts import NAMED, SAME, Layout, given
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_choice
from jaxgrad.port._match.joins import GivenLayout

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass
class _Registered(Adapter):
    base: Adapter
    names: Mapping[str, str | tuple[str, ...]]
    layouts: Mapping[str, GivenLayout]
    attributes: Mapping[str, str]
    channels_last: bool | None

    def conventions(self, layer: torch.nn.Module, name: str, site: JaxSite) -> list[Convention]:
        inherited = self.base.conventions(layer, name, site)
        if name not in self.names and name not in self.layouts:
            return inherited
        shape = tuple(attrgetter(name)(layer).shape)
        target = self.names.get(name)
        if isinstance(target, tuple):
            part_shape = (shape[0] // len(target), *shape[1:])
            return [equal_parts(list(target), shape[0], self._layout(name, part_shape))]
        if target == "kernel" and name not in self.layouts:
            return [single(target, None)]  # A kernel is nearly always rearranged, so `match` asks how.
        layout = self._layout(name, shape)
        if target is not None:
            return [single(target, layout)]
        return [option._replace(layout=layout) for option in inherited]

    def _layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        return given(self.layouts[name], shape) if name in self.layouts else SAME

    def output_axis(self, layer: torch.nn.Module, name: str) -> int:
        return self.base.output_axis(layer, name)

    def is_matrix(self, layer: torch.nn.Module, name: str) -> bool:
        return self.base.is_matrix(layer, name)

    def settings(self, layer: torch.nn.Module, counterpart: object) -> Iterator[LayerSetting]:
        yield from (
            found for found in self.base.settings(layer, counterpart) if found.name not in self.attributes
        )
        for torch_name, jax_name in self.attributes.items():
            yield LayerSetting(torch_name, getattr(layer, torch_name), getattr(counterpart, jax_name))

    def suspects(self, layer: torch.nn.Module, counterpart: object) -> Iterator[str]:
        return self.base.suspects(layer, counterpart)

    def axes(self, layer: torch.nn.Module) -> tuple[Axes, ...] | None:
        if self.channels_last is None:
            return self.base.axes(layer)
        return (Axes.CHANNELS_LAST if self.channels_last else Axes.SAME,)


def register_layer(
    torch_class: type[torch.nn.Module],
    *,
    like: type[torch.nn.Module] | None = None,
    names: Mapping[str, str | tuple[str, ...]] | None = None,
    layouts: Mapping[str, GivenLayout] | None = None,
    settings: Mapping[str, str] | None = None,
    channels_last: bool | None = None,
) -> None:
    """Say once what `match` and `check_model` need to know of a layer type and its subclasses.

    Args:
        torch_class: The layer type.
        like: A type that it is treated as in all else. The default is its nearest base class that is known.
        names: The JAX layer's name for each tensor. A tuple splits the tensor into equal parts.
        layouts: Each tensor's layout, as in `match`.
        settings: Attributes that must be equal: the JAX layer's name for each of torch's.
        channels_last: Whether the JAX layer takes and gives its activations with the channels last.

    Returns:
        Nothing. The registration holds for the rest of the process, and replaces an earlier one.

    Raises:
        TypeError: If `torch_class` or `like` is no subclass of `torch.nn.Module`.
        ValueError: If a layout is neither a function nor a known name.

    Examples:
        >>> class Dense(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.matrix = torch.nn.Parameter(torch.eye(3))
        >>> port.register_layer(Dense, names={"matrix": "kernel"}, layouts={"matrix": "transpose"})
        >>> port.match(Dense(), nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)))
        matrix  ->  kernel  transpose
    """
    for argument, cls in (("torch_class", torch_class), ("like", like or torch_class)):
        if not (isinstance(cls, type) and issubclass(cls, require().nn.Module)):
            raise TypeError(f"{argument} must be a subclass of torch.nn.Module, got {cls!r}")
    for name, layout in (layouts or {}).items():
        if not callable(layout):
            check_choice(f"layouts[{name!r}]", layout, NAMED)
    adapters.REGISTERED.pop(torch_class, None)
    base = adapters.for_class(like or torch_class)
    adapter = _Registered(base, names or {}, layouts or {}, settings or {}, channels_last)
    adapter.children = base.children
    adapter.is_isolated = base.is_isolated
    adapters.REGISTERED[torch_class] = adapter
