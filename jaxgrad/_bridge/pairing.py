"""The part of a mapping that can be stored, and used without torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgrad._bridge import adapters
from jaxgrad._bridge.adapters.base import Adapter, Axes
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import Link, by_leaf, host_leaf
from jaxgrad._bridge.models import JaxModel, Path, Values, dotted
from jaxgrad._bridge.names import is_under

if TYPE_CHECKING:
    import torch

Weights = Mapping[str, np.ndarray]
"""torch's tensors, by the names of their links. They may be `OnDisk`."""


@dataclasses.dataclass
class Layer:
    """A torch layer that has a counterpart.

    Attributes:
        counterpart: The name of the JAX layer.
        module: The torch layer, or its plain attributes.
        axes: How the counterpart may arrange its activations. None if the type does not say.
        is_isolated: Whether the two take and give the same, so that a fault can be named after them.
    """

    counterpart: str
    adapter: Adapter
    module: Any
    axes: tuple[Axes, ...] | None
    is_isolated: bool


@dataclasses.dataclass
class Pairing:
    """A mapping, without the two models.

    Attributes:
        parameters: The names of the links that are to parameters. The others are to statistics.
        owners: The layer of each link, and the tensor's name in it. A model's own tensor stands for itself.
    """

    links: list[Link]
    parameters: list[str]
    owners: dict[str, tuple[str, str]]
    layers: dict[str, Layer]
    ignored: list[str]

    def leaves(self, weights: Weights, like: Values) -> Values:
        """The leaves that have `weights` in them."""
        found = {}
        for path, links in self.by_leaf.items():
            if path in like and all(link.name in weights for link in links):
                found[path] = host_leaf(path, links, lambda link: weights[link.name], like[path])
        return found

    def leaf_like(self, path: Path, weights: Weights, own: Any, name: str) -> Any:
        """The leaf that has `weights` in it, placed as `own` is. If that has them already, it is `own`."""
        new = host_leaf(path, self.by_leaf[path], lambda link: weights[link.name], own)
        if not isinstance(own, jax.ShapeDtypeStruct) and np.array_equal(new, on_host(own)):
            return own
        sharding = sharding_of(own, name)
        return placed(new, sharding) if isinstance(sharding, jax.sharding.NamedSharding) else new

    @functools.cached_property
    def by_leaf(self) -> dict[Path, list[Link]]:
        return by_leaf(self.links)

    def summed(self) -> set[str]:
        """The tensors of which JAX keeps only a sum."""
        sums = {piece.path for link in self.links for piece in link.pieces if piece.is_added}
        return {link.name for link in self.links if sums & set(link.paths)}

    def parameter_links(self) -> list[Link]:
        parameters = set(self.parameters)
        return [link for link in self.links if link.name in parameters]

    def as_sums(self, tensors: Weights, like: Values) -> dict[str, np.ndarray]:
        """For each of the `summed` tensors, the sum that JAX keeps in its place, in float64."""
        wide_like = {path: np.broadcast_to(0.0, np.shape(x)) for path, x in like.items()}
        names = self.summed()
        leaves = self.leaves({name: tensors[name] for name in names}, wide_like)
        return {link.name: link.read(leaves) for link in self.links if link.name in names}

    def check_fits(self, flax: JaxModel, weights: Weights) -> None:
        values = flax.values()
        for link in self.links:
            if _shape_in_torch(link, values) != weights[link.name].shape:
                raise ValueError(
                    f"the model has no {dotted(link.paths[0])} that fits the recorded {link.name}"
                )


def _shape_in_torch(link: Link, values: Values) -> tuple[int, ...] | None:
    """None if a leaf is missing, or cannot be rearranged as the link says."""
    try:
        return link.read({path: np.empty(values[path].shape, bool) for path in link.paths}).shape
    except (KeyError, ValueError, IndexError):
        return None


def _lies_inside(counterpart: str, links: list[Link], flax: JaxModel) -> bool:
    """Whether the JAX layer has these tensors, and shares no leaf with another layer's."""
    for link in links:
        for piece in link.pieces:
            if piece.into is not None or not any(
                is_under(name, counterpart) for name in flax.leaves[piece.path].names
            ):
                return False
    return True


def _links_by_layer(torch_model: torch.nn.Module, links: list[Link]) -> dict[str, list[Link]]:
    owned: dict[str, list[Link]] = {}
    for link in links:
        for name in link.names:
            layer_name, _ = adapters.owner(torch_model, name)
            owned.setdefault(layer_name, []).append(link)
    return owned


def _containers_of(layers: Iterable[str]) -> set[str]:
    """Return the names of all that the layers are inside: "a" and "a.b" for "a.b.c"."""
    containers = set()
    for name in layers:
        for depth in range(1, name.count(".") + 1):
            containers.add(name.rsplit(".", depth)[0])
    return containers


def _layers(
    torch_model: torch.nn.Module, flax: JaxModel, links: list[Link], counterparts: Mapping[str, str]
) -> Iterator[tuple[str, Layer]]:
    """Isolated are the innermost layers with tensors, and the layers that have none on either side."""
    owned = _links_by_layer(torch_model, links)
    containers = _containers_of(owned)
    jax_holders = _containers_of(f"{name}." for leaf in flax.leaves.values() for name in leaf.names)
    for name, counterpart in counterparts.items():
        module = torch_model.get_submodule(name)
        adapter = adapters.adapter_of(module)
        if name in owned:
            is_alone = name not in containers and _lies_inside(counterpart, owned[name], flax)
        else:
            is_alone = not list(module.children()) and counterpart not in jax_holders
        is_whole_model = not name or not counterpart
        is_isolated = is_alone and adapter.is_isolated and not is_whole_model
        yield name, Layer(counterpart, adapter, module, adapter.axes(module), is_isolated)


def describe(
    torch_model: torch.nn.Module,
    flax: JaxModel,
    links: list[Link],
    counterparts: Mapping[str, str],
    ignored: list[str],
) -> Pairing:
    parameters = dict(torch_model.named_parameters(remove_duplicate=False))
    owners = {}
    for link in links:
        layer, tensor = adapters.owner(torch_model, link.name)
        owners[link.name] = layer or tensor, tensor
    trained = [link.name for link in links if link.name in parameters]
    return Pairing(links, trained, owners, dict(_layers(torch_model, flax, links, counterparts)), ignored)
