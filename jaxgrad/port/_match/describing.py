"""Describing torch's tensors and JAX's leaves in the common terms of `trees`."""

from __future__ import annotations

import collections.abc
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from flax import nnx

from jaxgrad._bridge.adapters import adapter_of, owner
from jaxgrad._bridge.adapters.base import Shape, is_equinox
from jaxgrad._bridge.flax_internals import attributes_of
from jaxgrad._bridge.models import JaxModel, LinenModel
from jaxgrad._bridge.names import join
from jaxgrad._bridge.tensors import require
from jaxgrad.port._match.spellings import Spelling
from jaxgrad.port._match.trees import PART_OF_ATTENTION, ROLES, Form, Tensor

if TYPE_CHECKING:
    import torch


def _unknown(shape: Shape) -> None:
    return None


def _alone(shape: Shape) -> Form:
    return "tensor", shape


def _table(shape: Shape) -> Form:
    return "embedding", shape


def _outputs_first(shape: Shape) -> Form:
    """The form of a weight in torch's layout. That of a norm has one axis."""
    return ("dense", shape[1], shape[0], *shape[2:]) if len(shape) > 1 else ("norm",)


def _outputs_last(shape: Shape) -> Form:
    """The form of a kernel in Flax's layout. Three axes may be a convolution's, or those of heads."""
    return None if len(shape) in (1, 3) else ("dense", *shape[-2:], *shape[:-2])


def _parts_of_attention(layer: str, tensor: str, shape: Shape) -> Iterator[Tensor]:
    role = "weight" if tensor.endswith("weight") else "bias"
    parts = tensor[0]
    if tensor.startswith("in_proj"):
        parts, shape = "qkv", (shape[0] // 3, *shape[1:])
    for part in parts:
        yield Tensor(join(layer, PART_OF_ATTENTION + part), role, shape, _unknown)


def torch_tensors(
    model: torch.nn.Module, name: str, spelling: Spelling, shape: Shape, lone_sizes: Collection[int]
) -> Iterator[Tensor]:
    """Yield the description of a tensor, or of its parts.

    `spelling` is the name that a rule would be written for. `lone_sizes` are the sizes of the JAX leaves
    whose names give them no role.
    """
    nn = require().nn
    layer_name, tensor = owner(model, name)
    layer = model.get_submodule(layer_name)
    base = spelling.name.removesuffix(tensor).rstrip(".")
    if isinstance(layer, nn.MultiheadAttention) and "proj" in tensor:
        yield from _parts_of_attention(base, tensor, shape)
    elif adapter_of(layer).stands_for_weight(tensor):
        # A hand-written layer has these in any layout, and may call the largest its kernel.
        is_kernel = sum(length > 1 for length in shape) > 1 and math.prod(shape) not in lone_sizes
        if is_kernel:
            yield Tensor(base, "weight", shape, _unknown)
        else:
            yield Tensor(spelling.name, "", shape, _unknown)
    elif tensor not in ROLES.values() or spelling.is_transposed_leaf:
        yield Tensor(spelling.name, "", shape[::-1] if spelling.is_transposed_leaf else shape, _alone)
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        yield Tensor(base, tensor, shape, _table)
    else:
        is_usual = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) or len(shape) == 1
        yield Tensor(base, tensor, shape, _outputs_first if is_usual else _unknown)


def _has_a_role(flax: JaxModel, layer: str, last: str) -> bool:
    """Return whether the last part of a leaf's name says what it is in its layer."""
    if last not in ROLES:
        return False
    if last in ("w", "b", "offset", "embeddings"):
        return flax.is_haiku
    if last not in ("scale", "embedding"):
        return True
    # A module that has a kernel or layers of its own may call a lone tensor by those names too.
    holder = flax.objects.get(layer)
    if not isinstance(holder, nnx.Module):
        return join(layer, "kernel") not in flax.objects
    has_layers = any(isinstance(child, nnx.Module) for child in vars(holder).values())
    return not has_layers and not hasattr(holder, "kernel")


def jax_tensor(flax: JaxModel, name: str, shape: Shape) -> Tensor:
    layer, _, last = name.rpartition(".")
    if not _has_a_role(flax, layer, last):
        return Tensor(name, "", shape, _alone)
    holder = flax.objects.get(layer)
    form: Callable[[Shape], Form] = _unknown
    if last.startswith("embedding") or (is_equinox(holder) and "Embedding" in type(holder).__name__):
        form = _table
    elif last == "scale" or (last == "weight" and is_equinox(holder)):
        form = _outputs_first
    elif last in ("kernel", "w"):
        form = _outputs_last
    return Tensor(layer, ROLES[last], shape, form)


def _keys_of(node: object) -> list[object]:
    if isinstance(node, nnx.Pytree):
        return list(attributes_of(node))
    if isinstance(node, collections.abc.Mapping):
        return list(node)
    return []


class DeclarationOrder:
    """Gives the keys of a JAX container as they were declared, or None if that order is lost.

    JAX's transformations sort the keys of dicts and of NNX modules, all the way down. So the order counts
    only where some keys, in the container or under it, are not sorted.
    """

    def __init__(self, flax: JaxModel) -> None:
        self._objects = dict(_dicts(flax.params())) if isinstance(flax, LinenModel) else flax.objects
        self._has_unsorted_keys = functools.cache(self._search_for_unsorted_keys)

    def _search_for_unsorted_keys(self, name: str) -> bool:
        keys = _keys_of(self._objects.get(name))
        words = [key for key in keys if isinstance(key, str) and not key.isdecimal()]
        if words != sorted(words):
            return True
        return any(self._has_unsorted_keys(join(name, str(key))) for key in keys)

    def __call__(self, name: str) -> Sequence[str] | None:
        node = self._objects.get(name)
        # The fields of a dataclass or a named tuple are never sorted.
        fields = getattr(node, "__dataclass_fields__", None) or getattr(node, "_fields", None)
        if fields:
            return list(fields)
        keys = [str(key) for key in _keys_of(node)]
        is_list = all(map(str.isdecimal, keys))
        if is_list or not self._has_unsorted_keys(name):
            return None
        return keys


def _dicts(node: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, collections.abc.Mapping):
        yield name, node
        for key, child in node.items():
            yield from _dicts(child, join(name, str(key)))
