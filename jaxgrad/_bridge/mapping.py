"""A finished pairing of a torch module with a JAX model, and moving weights along it."""

from __future__ import annotations

import collections.abc
import dataclasses
from typing import TYPE_CHECKING, Generic, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxgrad._bridge.adapters import adapter_of, owner
from jaxgrad._bridge.conversions import as_in_the_model, shapes_of
from jaxgrad._bridge.devices import on_host, placed, sharding_of
from jaxgrad._bridge.links import Link, Piece, by_leaf, host_leaf
from jaxgrad._bridge.loops import Loop
from jaxgrad._bridge.models import JaxModel, Path, PyTree, Role, by_keys, dotted, jax_model, replaced
from jaxgrad._bridge.names import is_under
from jaxgrad._bridge.pairing import Pairing, describe
from jaxgrad._bridge.snapshots import TensorState, all_or_nothing
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy, to_tensor

if TYPE_CHECKING:
    import torch

    Tensors = collections.abc.Mapping[str, torch.Tensor]


Model_co = TypeVar("Model_co", covariant=True)
"""The type of the JAX model."""


@dataclasses.dataclass(repr=False, eq=False)
class Mapping(Generic[Model_co]):
    """What `match` returns. Printing it lists the pairs.

    Attributes:
        torch_model: The torch module.
        flax: The JAX model, as leaves with paths. `flax_model` is your own object.
        links: One per torch tensor.
        layers: The name in JAX of each torch submodule that has a counterpart there.
        ignored: The names that were left out on request.
        loops: What `resume` was told for each optimizer, by the names of its parameters.
        copied_from: The `state_dict` that `copy_weights` was given for a model on the meta device.
    """

    torch_model: torch.nn.Module
    flax: JaxModel
    links: list[Link]
    layers: dict[str, str]
    ignored: list[str]
    loops: dict[frozenset[str], Loop] = dataclasses.field(default_factory=dict)
    copied_from: Tensors | None = None

    @property
    def flax_model(self) -> Model_co:
        """The JAX model. Unless it is an NNX module that is trained in place, assign to it after training."""
        return self.flax.model

    @flax_model.setter
    def flax_model(self, model: PyTree) -> None:
        new = jax_model(model)
        old_values = self.flax.values()
        new_values = new.values()
        for path in by_leaf(self.links):
            shape = np.shape(old_values[path])
            if path not in new_values or np.shape(new_values[path]) != shape:
                raise ValueError(f"the new flax_model has no {dotted(path)} of shape {shape}")
        self.flax = new

    def _problems(self, source: Tensors, own: Tensors) -> collections.abc.Iterator[str]:
        shapes = shapes_of(source)
        for link in self.links:
            present = [name for name in link.names if name in shapes]
            if not present:
                yield f"{link.name} is missing"
                continue
            first, *others = present
            if shapes[first] != own[link.name].shape:
                yield f"{link.name} has shape {tuple(shapes[first])}, not {tuple(own[link.name].shape)}"
            elif not hasattr(source, "shapes") and source[first].is_meta:
                yield f"{link.name} is on the meta device, so it has no values"
            elif not all(_is_same(source[name], source[first]) for name in others):
                yield f"{' and '.join(link.names)} are tied in the model, but differ"
        for name in shapes:
            if name not in own:
                yield f"{name} is not in the torch model"

    def fitted(self, state_dict: Tensors) -> Tensors:
        """Return the weights under the torch model's own names, once they are known to fit it.

        Args:
            state_dict: Weights as torch or transformers saves them.

        Returns:
            `state_dict` itself if it has the model's names. Otherwise a mapping that converts each tensor
                when it is asked for, as transformers does in loading.

        Raises:
            ValueError: If a tensor is missing, unknown or of another shape, or if tied ones differ.
        """
        own = named_tensors(self.torch_model)
        if any(self._problems(state_dict, own)):
            state_dict = as_in_the_model(self.torch_model, state_dict)
        if problems := list(self._problems(state_dict, own)):
            raise ValueError("cannot copy the weights:\n  " + "\n  ".join(problems))
        return state_dict

    def copy_weights(self, state_dict: Tensors | None = None) -> Model_co:
        """Copy the torch model's weights and buffers into the JAX model. An error writes nothing.

        They take the JAX leaves' dtypes and shardings. The JAX model may come from `nnx.eval_shape`.

        Args:
            state_dict: Weights to copy in place of the model's own, which may then be on the meta device.

        Returns:
            The JAX model with the weights, which is also `flax_model` from now on. An NNX module is changed
                in place. Any other model is returned anew.

        Raises:
            ValueError: If the weights do not fit the torch model, or have no values.
        """
        source = self.fitted(named_tensors(self.torch_model) if state_dict is None else state_dict)

        def tensor(link: Link) -> np.ndarray:
            return to_numpy(source[next(name for name in link.names if name in source)])

        leaves = by_leaf(self.links)
        values = self.flax.values()
        shardings = {path: sharding_of(values[path], self.flax.name(path)) for path in leaves}

        def new_leaves() -> collections.abc.Iterator[tuple[Path, jax.Array]]:
            for path, links in leaves.items():
                # Popping lets the old array be freed as soon as the model has the new one.
                yield path, placed(host_leaf(path, links, tensor, values.pop(path)), shardings[path])

        self.flax.write(new_leaves())
        if any(x.is_meta for x in self.torch_model.parameters()):
            self.copied_from = state_dict
        return self.flax_model

    def copy_weights_to_torch(self) -> torch.nn.Module:
        """Copy the JAX model's weights and statistics into the torch model, in place.

        If the JAX model spans several processes, all of them have to call this. An error writes nothing.

        Returns:
            The torch model.

        Raises:
            ValueError: If a tensor is on the meta device, or a leaf is abstract.
        """
        own = named_tensors(self.torch_model)
        values = self.flax.values()
        for link in self.links:
            if own[link.name].is_meta or any(isinstance(values[p], jax.ShapeDtypeStruct) for p in link.paths):
                raise ValueError(f"{link.name} is abstract on one side: it has no values to read or write")
        with require().no_grad(), all_or_nothing(TensorState(own.values())):
            for link in self.links:
                leaves = [on_host(values[path]) for path in link.paths]
                own[link.name].copy_(to_tensor(link.to_torch(leaves, is_weight=True)))
            for name in own.keys() - {name for link in self.links for name in link.names}:
                layer_name, rest = owner(self.torch_model, name)
                layer = self.torch_model.get_submodule(layer_name)
                adapter_of(layer).restore_derived(layer, [rest])
        return self.torch_model

    def parameter_links(self) -> list[Link]:
        """Return the links of the tensors that are parameters in JAX.

        Returns:
            One link for each, with paths into the tree that an optimizer sees.
        """
        links = [link for link in self.links if self.flax.leaves[link.paths[0]].role is Role.PARAMETER]
        return [link.moved(self.flax.param_path) for link in links]

    def active(self, flags: collections.abc.Mapping[str, ArrayLike]) -> PyTree:
        """Return the tree for `update(..., active=)`.

        Args:
            flags: Whether each layer or parameter takes the step, by its name in torch. All others do.

        Returns:
            A tree like the JAX model's parameters, with a flag for each leaf.

        Raises:
            ValueError: If a name is not the model's, or if tensors that share a leaf get different flags.
        """
        links = self.parameter_links()
        by_name: dict[str, ArrayLike] = {}
        for name in sorted(flags, key=len):  # A longer name overrides the layer that it is in.
            covered = [link.name for link in links if any(is_under(tied, name) for tied in link.names)]
            if not covered:
                raise ValueError(f"flags has the key {name!r}, which names no layer or parameter in torch")
            by_name |= dict.fromkeys(covered, flags[name])
        params = self.flax.params()
        by_path: dict[Path, ArrayLike] = dict.fromkeys(by_keys(params), True)
        for path, sharing in by_leaf(links).items():
            first, *others = (by_name.get(link.name, True) for link in sharing)
            if any(flag is not first for flag in others):
                raise ValueError(
                    f"{', '.join(link.name for link in sharing)} are one array in JAX, so they need one "
                    "flag. To skip some of them, name those in resume's zero_is_missing="
                )
            by_path[path] = first
        return replaced(params, by_path)

    def __repr__(self) -> str:
        in_torch = [" = ".join(link.names) for link in self.links]
        in_jax = [", ".join(map(_place, link.pieces)) for link in self.links]
        torch_width = max(map(len, in_torch), default=0)
        jax_width = max(map(len, in_jax), default=0)
        lines = []
        for link, torch_name, jax_name in zip(self.links, in_torch, in_jax, strict=True):
            lines.append(f"{torch_name:{torch_width}}  ->  {jax_name:{jax_width}}  {link.layout.name}")
        return "\n".join(lines + [f"{name} is ignored" for name in self.ignored])


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or a.equal(b)


def _place(piece: Piece) -> str:
    text = dotted(piece.path)
    if piece.at:
        text += str(list(piece.at))
    if piece.into is not None:
        first, *others = piece.into
        more = ", ..." if others else ""
        text += f" (outputs {first.start}:{first.stop}{more})"
    if piece.is_added:
        text += " (added)"
    return text


def check_mapping(mapping: object) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must come from port.match, got {type(mapping).__name__}")


def pairing_of(mapping: Mapping) -> Pairing:
    """Return the part of the mapping that the checks read. It follows the layers' present settings."""
    check_mapping(mapping)
    return describe(mapping.torch_model, mapping.flax, mapping.links, mapping.layers, mapping.ignored)
