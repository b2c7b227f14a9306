"""A finished pairing of a torch module with a JAX model, and moving weights along it."""

from __future__ import annotations

import collections.abc
import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgrad._bridge.adapters import adapter_of, owner
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import Link, Piece, by_leaf, host_leaf
from jaxgrad._bridge.models import JaxModel, Path, PyTree, Role, by_keys, dotted, jax_model, replaced
from jaxgrad._bridge.names import is_under
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy, to_tensor

if TYPE_CHECKING:
    import torch

    Tensors = collections.abc.Mapping[str, torch.Tensor]


@dataclasses.dataclass(repr=False, eq=False)
class Mapping:
    """What `match` returns. Printing it lists the pairs.

    Attributes:
        torch_model: The torch module.
        links: One per torch tensor.
        layers: The name in JAX of each torch submodule that has a counterpart there.
        ignored: The names that were left out on request.
    """

    torch_model: torch.nn.Module
    flax: JaxModel
    links: list[Link]
    layers: dict[str, str]
    ignored: list[str]

    @property
    def flax_model(self) -> Any:
        """The JAX model. Unless it is an NNX module that is trained in place, assign to it after training."""
        return self.flax.model

    @flax_model.setter
    def flax_model(self, model: Any) -> None:
        new = jax_model(model)
        before, after = ({p: np.shape(v) for p, v in side.values().items()} for side in (self.flax, new))
        for path in by_leaf(self.links):
            if after.get(path) != before[path]:
                raise ValueError(f"the new flax_model has no {dotted(path)} of shape {before[path]}")
        self.flax = new

    def _problems(self, source: Tensors, own: Tensors) -> collections.abc.Iterator[str]:
        # The shards of a checkpoint can say what they hold without reading it.
        shapes = (
            source.shapes()
            if hasattr(source, "shapes")
            else {n: getattr(t, "shape", ()) for n, t in source.items()}
        )
        for link in self.links:
            first, *others = [name for name in link.names if name in shapes] or [""]
            if not first:
                yield f"{link.name} is missing"
            elif shapes[first] != own[link.name].shape:
                yield f"{link.name} has shape {tuple(shapes[first])}, not {tuple(own[link.name].shape)}"
            elif not hasattr(source, "shapes") and source[first].is_meta:
                yield f"{link.name} is on the meta device, so it has no values"
            elif not all(
                source[name] is source[first] or source[name].equal(source[first]) for name in others
            ):
                yield f"{' and '.join(link.names)} are tied in the model, but differ"
        for name in shapes:
            if name not in own:
                yield f"{name} is not in the torch model"

    def copy_weights(self, state_dict: Tensors | None = None) -> Any:
        """Copy the torch model's weights and buffers, or those of `state_dict`, into the JAX model.

        They take the JAX leaves' dtypes and shardings. An NNX module, which may come from `nnx.eval_shape`,
        is changed in place and returned; any other model is returned anew. An error writes nothing.
        """
        own = named_tensors(self.torch_model)
        source = own if state_dict is None else state_dict
        if problems := list(self._problems(source, own)):
            raise ValueError("cannot copy the weights:\n  " + "\n  ".join(problems))

        def tensor(link: Link) -> np.ndarray:
            return to_numpy(source[next(name for name in link.names if name in source)])

        leaves, values = by_leaf(self.links), self.flax.values()
        shardings = {path: sharding_of(values[path], self.flax.name(path)) for path in leaves}
        self.flax.write(
            (path, placed(host_leaf(path, links, tensor, values.pop(path)), shardings[path]))
            for path, links in leaves.items()
        )
        return self.flax_model

    def copy_weights_to_torch(self) -> torch.nn.Module:
        """Copy the JAX model's weights and statistics into the torch model, in place, and return that.

        If the JAX model spans several processes, all of them have to call this.
        """
        own, values = named_tensors(self.torch_model), self.flax.values()
        for link in self.links:
            if own[link.name].is_meta or any(isinstance(values[p], jax.ShapeDtypeStruct) for p in link.paths):
                raise ValueError(f"{link.name} is abstract on one side: it has no values to read or write")
        with require().no_grad():
            for link in self.links:
                leaves = [on_host(values[path]) for path in link.paths]
                own[link.name].copy_(to_tensor(link.to_torch(leaves, is_weight=True)))
            for name in own.keys() - {name for link in self.links for name in link.names}:
                layer_name, rest = owner(self.torch_model, name)
                layer = self.torch_model.get_submodule(layer_name)
                adapter_of(layer).restore_derived(layer, [rest])
        return self.torch_model

    def parameter_links(self) -> list[Link]:
        """The links to parameters, with paths into the tree that an optimizer sees."""
        links = [link for link in self.links if self.flax.leaves[link.paths[0]].role is Role.PARAMETER]
        return [link.moved(self.flax.param_path) for link in links]

    def active(self, flags: collections.abc.Mapping[str, Any]) -> PyTree:
        """The tree for `update(..., active=)`: `flags` by torch name of a layer or parameter, else True."""
        links, by_name = self.parameter_links(), dict[str, Any]()
        for name in sorted(flags, key=len):
            covered = [link.name for link in links if any(is_under(tied, name) for tied in link.names)]
            if not covered:
                raise ValueError(f"flags has the key {name!r}, which names no layer or parameter in torch")
            by_name |= dict.fromkeys(covered, flags[name])
        found: dict[Path, Any] = {}
        for path, sharing in by_leaf(links).items():
            found[path], *others = (by_name.get(link.name, True) for link in sharing)
            if any(flag is not found[path] for flag in others):
                raise ValueError(
                    f"{', '.join(link.name for link in sharing)} are one array in JAX, so they "
                    "need one flag. "
                    "To skip some of them, name those in resume's zero_is_missing="
                )
        params = self.flax.params()
        return replaced(params, dict.fromkeys(by_keys(params), True) | found)

    def __repr__(self) -> str:
        rows = [(" = ".join(k.names), ", ".join(map(_place, k.pieces)), k.layout.name) for k in self.links]
        widths = [max((len(row[i]) for row in rows), default=0) for i in range(2)]
        lines = [f"{a:{widths[0]}}  ->  {b:{widths[1]}}  {layout}" for a, b, layout in rows]
        return "\n".join(lines + [f"{name} is ignored" for name in self.ignored])


def _place(piece: Piece) -> str:
    text = dotted(piece.path) + (str(list(piece.at)) if piece.at else "")
    if piece.into is not None:
        text += f" (outputs {piece.into[0].start}:{piece.into[0].stop}{', ...' if piece.into[1:] else ''})"
    return f"{text} (added)" if piece.is_added else text


def check_mapping(mapping: object) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must come from port.match, got {type(mapping).__name__}")
