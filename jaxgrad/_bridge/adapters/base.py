"""What an adapter says about a layer. This base class serves the layers that have none of their own."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxgrad._bridge.layouts import SAME, Layout
from jaxgrad._bridge.links import Rows
from jaxgrad._bridge.names import join

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
_STATISTICS = {"running_mean": "mean", "running_var": "var"}


class Target(NamedTuple):
    """A leaf, by its name within the JAX layer. The other fields are those of a `Piece`."""

    name: str
    rows: Rows = None
    into: Rows = None
    is_added: bool = False


class InputAxes(NamedTuple):
    """Which axes of a kernel are summed over. With no `order`, those are its first."""

    order: tuple[int, ...] = ()
    """The kernel's axes: first those of the input, and then those of the output."""
    number: int = 0


class Along(NamedTuple):
    """Which axes of another tensor of its layer a vector runs along.

    Attributes:
        tensor: The other tensor's name within the layer.
        shape: The shape in which the vector broadcasts against that.
    """

    tensor: str
    shape: Shape


class Convention(NamedTuple):
    """One way in which a JAX layer may keep a tensor."""

    targets: tuple[Target, ...]
    layout: Layout | None
    """None if the names do not tell."""
    refusal: str = ""
    """Why a layer that has these names cannot hold the tensor."""
    input_axes: InputAxes | None = None
    """For a linear layer's tensor, which the JAX layer may keep with an axis for the heads."""
    choices: tuple[Layout, ...] = ()
    """With no `layout`: those that it may have. The leaf's shape decides, if only one of them fits."""
    along: Along | None = None
    """For a vector that has its elements in the order of another tensor's, whatever layout that one has."""

    def under(self, prefix: str) -> Convention:
        """The same, for a JAX layer that keeps those leaves in a child."""
        targets = tuple(target._replace(name=join(prefix, target.name)) for target in self.targets)
        return self._replace(targets=targets)


def single(name: str, layout: Layout | None = SAME) -> Convention:
    return Convention((Target(name),), layout)


def equal_parts(names: list[str], length: int, layout: Layout) -> Convention:
    """A tensor with so many rows, split evenly among these leaves."""
    size = length // len(names)
    targets = []
    for i, name in enumerate(names):
        targets.append(Target(name, rows=(range(i * size, (i + 1) * size),)))
    return Convention(tuple(targets), layout)


def is_equinox(layer: object) -> bool:
    """Equinox's own layers lay out their weights and their activations as torch does."""
    return any(cls.__module__.startswith("equinox.nn") for cls in type(layer).__mro__)


@dataclasses.dataclass(frozen=True)
class JaxSite:
    """The JAX side of a layer, for an adapter to look at."""

    shape: Callable[[str], Shape | None]
    """Of the leaf with this name, if there is one. A stack's first axes are included."""
    holder: Callable[[str], Any]
    """The object that has the leaf with this name, or None where there are only arrays."""
    is_haiku: bool = False

    def in_haiku(self, *names: str, layout: Layout | None = SAME) -> list[Convention]:
        """Haiku's names are too short to say anything in another kind of model."""
        return [single(name, layout) for name in names] if self.is_haiku else []

    def is_equinox(self, name: str) -> bool:
        return is_equinox(self.holder(name))


class LayerSetting(NamedTuple):
    """A number that always changes the result, however faintly. Either value may be None for unknown."""

    name: str
    in_torch: Any
    in_jax: Any
    hint: str = ""
    is_random: bool = False
    """It is a rate of dropout, which acts only in train mode."""


class Axes(enum.Enum):
    """How the activations at a layer may be arranged in JAX."""

    SAME = "as in torch"
    CHANNELS_LAST = "with the channels last"
    BATCH_FIRST = "with the batch first"


def first_attribute(layer: object, *names: str) -> Any:
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


class Adapter:
    children: tuple[str, ...] = ()
    """The submodules whose tensors count as this layer's own."""
    is_isolated = True
    """Whether the JAX layer takes and returns what torch's does, so that they can be compared alone."""

    def conventions(self, layer: torch.nn.Module, name: str, site: JaxSite) -> list[Convention]:
        """Where the tensor `name` may be in JAX, best first."""
        if name in _STATISTICS:
            return [single(_STATISTICS[name]), single(name)]
        if name == "weight":
            return [
                single(name),
                single("scale"),
                single("embedding"),
                single("kernel", None),
                *site.in_haiku("w", layout=None),
            ]
        return [single(name), *site.in_haiku("offset", "b")] if name == "bias" else [single(name)]

    def output_axis(self, layer: torch.nn.Module, name: str) -> int:
        return 0

    def is_matrix(self, layer: torch.nn.Module, name: str) -> bool:
        """Whether a JAX layer can only have this tensor as it is or transposed."""
        return False

    def stands_for_weight(self, name: str) -> bool:
        """Whether the layer computes its weight from this tensor, as it does under `weight_norm`."""
        return False

    def alias(self, name: str) -> tuple[str, str] | None:
        """The part of the layer that a tensor belongs to, which `rename` can name, and its name in there."""
        return None

    def is_derived(self, name: str) -> bool:
        """Whether the tensor needs no counterpart."""
        return name == "num_batches_tracked"

    def spares(self) -> tuple[str, ...]:
        """The JAX leaves that need no counterpart."""
        return ("num_batches_tracked",)

    def restore_derived(self, layer: torch.nn.Module, missing: list[str]) -> None:
        """Bring the tensors without a counterpart up to date, after the others came back from JAX."""

    def settings(self, layer: torch.nn.Module, counterpart: object) -> Iterator[LayerSetting]:
        yield LayerSetting(
            "eps",
            first_attribute(layer, "eps", "variance_epsilon"),
            first_attribute(counterpart, "epsilon", "eps"),
        )

    def suspects(self, layer: torch.nn.Module, counterpart: object) -> Iterator[str]:
        """For a layer whose output is wrong: settings that may be why, and that can also be right."""
        return iter(())

    def axes(self, layer: torch.nn.Module) -> tuple[Axes, ...] | None:
        """The arrangements that a JAX layer of this type can have, the usual one first. None for any."""
        return None

    def advice(self, name: str) -> str:
        """For a statistic that comes out wrong."""
        return ""
