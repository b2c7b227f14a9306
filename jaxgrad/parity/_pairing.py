"""What the checks need of a mapping, in a form that can be stored and used without torch."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgrad._bridge import adapters, layouts, mapping
from jaxgrad._bridge.adapters.base import Adapter, Axes
from jaxgrad._bridge.links import Link, Piece, Rows, by_leaf, host_leaf
from jaxgrad._bridge.models import JaxModel, Values, dotted
from jaxgrad._bridge.names import is_under

Weights = Mapping[str, np.ndarray]
"""torch's tensors, by the names of their links."""


@dataclasses.dataclass
class Layer:
    """A torch layer that has a counterpart.

    Attributes:
        twin: That one's name.
        module: The torch layer, or its plain attributes.
        axes: How the counterpart may arrange its activations. None if the type does not say.
        is_isolated: Whether the two can be compared on their own.
        features: For a linear layer with a layout of the user's, JAX's order of its inputs and of its
            outputs.
    """

    twin: str
    adapter: Adapter
    module: Any
    axes: tuple[Axes, ...] | None
    is_isolated: bool
    features: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass
class Pairing:
    """`owners` has the layer of each link, and the tensor's name in it. A model's own tensor stands for
    itself.
    """

    links: list[Link]
    parameters: list[str]
    owners: dict[str, tuple[str, str]]
    layers: dict[str, Layer]
    ignored: list[str]

    def leaves(self, weights: Weights, like: Values) -> Values:
        """The leaves that have `weights` in them."""
        found = {}
        for path, links in by_leaf(self.links).items():
            if path in like and all(link.name in weights for link in links):
                found[path] = host_leaf(path, links, lambda link: weights[link.name], like[path])
        return found

    def summed(self) -> set[str]:
        """The tensors of which JAX keeps only a sum."""
        sums = {piece.path for link in self.links for piece in link.pieces if piece.is_added}
        return {link.name for link in self.links if sums & set(link.paths)}

    def check_fits(self, flax: JaxModel, weights: Weights) -> None:
        values = flax.values()
        for link in self.links:
            try:
                fits = (
                    link.read({p: np.empty(values[p].shape, bool) for p in link.paths}).shape
                    == weights[link.name].shape
                )
            except (KeyError, ValueError, IndexError):
                fits = False
            if not fits:
                raise ValueError(
                    f"the model has no {dotted(link.paths[0])} that fits the recorded {link.name}"
                )

    def to_dict(self) -> dict[str, Any]:
        return {
            "links": [(link.names, list(map(_stored_piece, link.pieces)), link.axis) for link in self.links],
            "parameters": self.parameters,
            "owners": self.owners,
            "layers": {name: _stored_layer(layer) for name, layer in self.layers.items()},
            "ignored": self.ignored,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Pairing":
        links = [
            Link(names, tuple(_piece(*p) for p in pieces), axis) for names, pieces, axis in stored["links"]
        ]
        layers = {name: _layer(**layer) for name, layer in stored["layers"].items()}
        return cls(links, stored["parameters"], stored["owners"], layers, stored["ignored"])


def _map_rows(fn: Callable[[Any], Any], rows: Any) -> Rows:
    return None if rows is None else tuple(map(fn, rows))


def _stored_piece(piece: Piece) -> tuple[Any, ...]:
    rows, into = (_map_rows(lambda run: (run.start, run.stop), x) for x in (piece.rows, piece.into))
    return piece.path, (piece.layout.name, piece.layout.arguments), rows, into, piece.at, piece.is_added


def _piece(path: Any, layout: Any, rows: Any, into: Any, at: Any, is_added: bool) -> Piece:
    rows, into = (_map_rows(lambda run: range(*run), x) for x in (rows, into))
    return Piece(path, layouts.rebuilt(*layout), rows, into, at, is_added)


def _stored_layer(layer: Layer) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return (
            all(map(is_plain, value))
            if type(value) is tuple
            else type(value) in (bool, int, float, str, type(None))
        )

    adapter = getattr(layer.adapter, "inner", layer.adapter)
    return {
        "twin": layer.twin,
        "adapter": next((key for key, known in adapters.BUILT_IN.items() if known is adapter), None),
        "module": {name: value for name, value in vars(layer.module).items() if is_plain(value)},
        "axes": layer.axes and tuple(axes.name for axes in layer.axes),
        "is_isolated": layer.is_isolated,
        "features": layer.features,
    }


def _layer(adapter: Any, module: dict[str, Any], axes: Any, **rest: Any) -> Layer:
    known = adapters.BUILT_IN.get(adapter, Adapter())
    return Layer(
        adapter=known,
        module=types.SimpleNamespace(**module),
        axes=axes and tuple(Axes[x] for x in axes),
        **rest,
    )


def _features(module: Any, links: list[Link]) -> tuple[np.ndarray, np.ndarray] | None:
    """The layout reorders the weight's rows and columns, and the features with them."""
    for link in links:
        if link.layout.name == "custom" and hasattr(module, "in_features"):
            order = link.layout.arguments[0]
            if order.shape == (module.in_features, module.out_features):
                return order[:, 0] % module.in_features, order[0] // module.in_features
    return None


def _layers(paired: mapping.Mapping) -> Iterator[tuple[str, Layer]]:
    """Isolated are the innermost layers with tensors, and the layers that have none on either side."""
    owned: dict[str, list[Link]] = {}
    for link in paired.links:
        for name in link.names:
            owned.setdefault(adapters.owner(paired.torch_model, name)[0], []).append(link)
    outer = {name.rsplit(".", depth)[0] for name in owned for depth in range(1, name.count(".") + 1)}
    leaf_names = [name for leaf in paired.flax.leaves.values() for name in leaf.names]
    for name, twin in paired.layers.items():
        module = paired.torch_model.get_submodule(name)
        adapter, links = adapters.adapter_of(module), owned.get(name, [])
        if links:
            pieces = [piece for link in links for piece in link.pieces]
            is_inside = all(any(is_under(n, twin) for n in paired.flax.leaves[p.path].names) for p in pieces)
            is_alone = name not in outer and is_inside and all(piece.into is None for piece in pieces)
        else:
            is_alone = not list(module.children()) and not any(is_under(leaf, twin) for leaf in leaf_names)
        is_isolated = bool(name and twin and is_alone and adapter.is_isolated)
        yield name, Layer(twin, adapter, module, adapter.axes(module), is_isolated, _features(module, links))


def pairing_of(paired: mapping.Mapping) -> Pairing:
    mapping.check_mapping(paired)
    parameters = dict(paired.torch_model.named_parameters(remove_duplicate=False))
    owners = {}
    for link in paired.links:
        layer, tensor = adapters.owner(paired.torch_model, link.name)
        owners[link.name] = layer or tensor, tensor
    trained = [link.name for link in paired.links if link.name in parameters]
    return Pairing(paired.links, trained, owners, dict(_layers(paired)), paired.ignored)
