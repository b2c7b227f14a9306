"""One adapter per type of torch layer: its names and layouts in JAX, and settings that must agree.

`match` asks a layer's adapter for the `conventions` of each tensor, which are the places where JAX libraries
keep it. For a `Linear`'s "weight" they are a "kernel" that is transposed, as in Flax, and a "weight" that is
not, as in Equinox. The first convention whose leaves the JAX layer has is taken. `check_model` asks for the
`settings`, such as a norm's epsilon, and compares them.

To add a layer type, subclass `base.Adapter` and put it into `standard.ADAPTERS`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxgrad._bridge.adapters import recurrent, reparametrized, standard
from jaxgrad._bridge.adapters.base import Adapter
from jaxgrad._bridge.names import join
from jaxgrad._bridge.tensors import require

if TYPE_CHECKING:
    import torch

BUILT_IN = standard.ADAPTERS | recurrent.ADAPTERS
REGISTERED: dict[type, Adapter] = {}


def for_class(cls: type) -> Adapter:
    """The nearest base class decides. Classes are known by name, so torch need not be imported."""
    for base in cls.__mro__:
        if base in REGISTERED:
            return REGISTERED[base]
        key = base.__module__.partition(".")[0], base.__name__
        if key in BUILT_IN:
            return BUILT_IN[key]
    return Adapter()


def adapter_of(layer: torch.nn.Module) -> Adapter:
    adapter = for_class(type(layer))
    if type(adapter) is Adapter and type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):
        adapter = standard.Conv1D()  # Many projects have their own copy of GPT-2's.
    return reparametrized.wrapped(layer, adapter)


def owner(model: torch.nn.Module, name: str) -> tuple[str, str]:
    """Split a tensor's name into its layer's name and the rest. Some layers own their children's tensors."""
    parts = name.split(".")
    layer = model
    for i, part in enumerate(parts[:-1]):
        is_parametrized = require().nn.utils.parametrize.is_parametrized(layer)
        if (is_parametrized and part == "parametrizations") or part in for_class(type(layer)).children:
            return join(*parts[:i]), join(*parts[i:])
        layer = getattr(layer, part)
    return join(*parts[:-1]), parts[-1]
