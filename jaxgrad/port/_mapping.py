"""A finished pairing of a torch module with a Flax model, and moving weights along it."""

import collections.abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.tensors import require, to_numpy, to_tensor
from jaxgrad.port._flax import FlaxModel, Path, dotted, keys
from jaxgrad.port._layouts import Layout


@dataclasses.dataclass(frozen=True)
class Link:
    """One torch tensor, and the Flax leaves that share its first axis equally: usually just one."""

    names: tuple[str, ...]
    """More than one if the tensor is tied. The first is the one that Flax has a counterpart of."""
    paths: tuple[Path, ...]
    layout: Layout

    @property
    def name(self) -> str:
        return self.names[0]

    def to_flax(self, array: Any) -> list[Any]:
        parts = [array] if len(self.paths) == 1 else array.reshape(len(self.paths), -1, *array.shape[1:])
        return [self.layout.to_flax(part) for part in parts]

    def to_torch(self, arrays: Sequence[Any]) -> Any:
        parts = [self.layout.to_torch(array) for array in arrays]
        return (
            parts[0]
            if len(parts) == 1
            else (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)
        )


def named_tensors(model: Any) -> dict[str, Any]:
    """Parameters and buffers, tied ones under each of their names."""
    return dict(
        (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    )


@dataclasses.dataclass(repr=False)
class Mapping:
    """What `match` returns. Printing it lists the pairs.

    Attributes:
        torch_model: The torch module.
        links: One per torch tensor.
        layers: The name in Flax of each torch submodule that has a counterpart there.
        ignored: The names that were left out on request.
    """

    torch_model: Any
    flax: FlaxModel
    links: list[Link]
    layers: dict[str, str]
    ignored: list[str]

    @property
    def flax_model(self) -> Any:
        """The NNX module, or the latest Linen variables. For Linen, assign to it after training."""
        return self.flax.model

    @flax_model.setter
    def flax_model(self, model: Any) -> None:
        new = FlaxModel(model)
        before, after = ({p: np.shape(v) for p, v in side.values().items()} for side in (self.flax, new))
        for path in (path for link in self.links for path in link.paths if after.get(path) != before[path]):
            raise ValueError(f"the new flax_model has no {dotted(path)} of shape {before[path]}")
        self.flax = new

    def copy_weights(self, state_dict: collections.abc.Mapping[str, Any] | None = None) -> Any:
        """Copy the torch model's weights and buffers, or those of `state_dict`, into the Flax model.

        They take the Flax leaves' dtypes and shardings. An NNX module, which may come from `nnx.eval_shape`,
        is changed in place and returned; Linen variables are returned anew. An error writes nothing.
        """
        own = named_tensors(self.torch_model)
        source = own if state_dict is None else state_dict
        chosen, problems = [], []
        for link in self.links:
            found = [source[name] for name in link.names if name in source]
            if not found:
                problems.append(f"{link.name} is missing")
            elif found[0].shape != own[link.name].shape:
                problems.append(
                    f"{link.name} has shape {tuple(found[0].shape)}, not {tuple(own[link.name].shape)}"
                )
            elif found[0].is_meta:
                problems.append(f"{link.name} is on the meta device, so it has no values")
            elif not all(other is found[0] or other.equal(found[0]) for other in found):
                problems.append(f"{' and '.join(link.names)} are tied in the model, but differ")
            chosen += found[:1]
        problems += [f"{name} is not in the torch model" for name in source if name not in own]
        if problems:
            raise ValueError("cannot copy the weights:\n  " + "\n  ".join(problems))
        self.flax.write(
            pair
            for link, tensor in zip(self.links, chosen, strict=True)
            for pair in zip(link.paths, link.to_flax(to_numpy(tensor)), strict=True)
        )
        return self.flax_model

    def copy_weights_to_torch(self) -> Any:
        """Copy the Flax model's weights and statistics into the torch model, in place, and return that."""
        own, values = named_tensors(self.torch_model), self.flax.values()
        for link in self.links:
            if own[link.name].is_meta or any(isinstance(values[p], jax.ShapeDtypeStruct) for p in link.paths):
                raise ValueError(f"{link.name} is abstract on one side: it has no values to read or write")
        with require().no_grad():
            for link in self.links:
                own[link.name].copy_(to_tensor(link.to_torch([np.asarray(values[p]) for p in link.paths])))
        return self.torch_model

    def parameter_links(self) -> list[Link]:
        """The links to parameters, with paths into the tree that an optimizer sees."""
        return [
            dataclasses.replace(link, paths=tuple(map(self.flax.param_path, link.paths)))
            for link in self.links
            if self.flax.leaves[link.paths[0]].kind == "parameter"
        ]

    def active(self, flags: collections.abc.Mapping[str, Any]) -> Any:
        """The tree for `update(..., active=)`: `flags` by torch name of a layer or parameter, else True."""
        found: dict[Path, Any] = {}
        for name in sorted(flags, key=len):
            links = [
                k for k in self.parameter_links() if any(f"{n}.".startswith(f"{name}.") for n in k.names)
            ]
            if not links:
                raise ValueError(f"flags has the key {name!r}, which names no layer or parameter in torch")
            found |= {path: flags[name] for link in links for path in link.paths}
        return jax.tree.map_with_path(lambda path, _: found.get(keys(path), True), self.flax.params())

    def __repr__(self) -> str:
        rows = [(" = ".join(k.names), ", ".join(map(dotted, k.paths)), k.layout.name) for k in self.links]
        widths = [max((len(row[i]) for row in rows), default=0) for i in range(2)]
        lines = [f"{a:{widths[0]}}  ->  {b:{widths[1]}}  {layout}" for a, b, layout in rows]
        return "\n".join(lines + [f"{name} is ignored" for name in self.ignored])


def check_mapping(mapping: object) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must come from port.match, got {type(mapping).__name__}")
