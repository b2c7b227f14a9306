"""transformers renames and unfuses some weights as it saves them.

For example, a mixture of experts may have one tensor for all experts in the model, and one for each in the
file. transformers' own code undoes and redoes that here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.transformers_internals import Conversion

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]


def shapes_of(state_dict: Tensors) -> dict[str, tuple[int, ...]]:
    """The shards of a checkpoint can say what they hold without reading it."""
    if hasattr(state_dict, "shapes"):
        return state_dict.shapes()
    return {name: tuple(getattr(tensor, "shape", ())) for name, tensor in state_dict.items()}


def _pretrained(model: torch.nn.Module) -> torch.nn.Module | None:
    """The model from transformers 5 that this one is or wraps, or None."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return model if int(require("transformers").__version__.partition(".")[0]) >= 5 else None
    children = dict(model.named_children())
    return _pretrained(*children.values()) if list(children) in (["module"], ["_orig_mod"]) else None


class _Converted(Mapping[str, "torch.Tensor"]):
    """A `state_dict` that converts a tensor when it is asked for."""

    def __init__(self, model: torch.nn.Module, saved: Tensors) -> None:
        self._saved = saved
        self._conversion = Conversion(model, saved)
        self._found: dict[str, tuple[str, tuple[int, ...]]] = {}
        shapes = shapes_of(saved)
        for first in self._conversion.groups:
            try:
                abstract = self._conversion.converted(
                    first, lambda name: require().empty(shapes[name], device="meta")
                )
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise ValueError(
                    f"transformers cannot make {first} of the saved tensors: make the model with the "
                    "checkpoint's config.json"
                ) from error
            self._found |= {name: (first, tuple(x.shape)) for name, x in abstract.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._found.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        first, _ = self._found[name]
        return self._conversion.converted(first, self._saved.__getitem__)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)


def _is_converted(pretrained: torch.nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """A plain `state_dict` has the model's own names and shapes."""
    own = pretrained.state_dict()
    return bool(own) and any(name not in own or own[name].shape != shape for name, shape in shapes.items())


def as_in_the_model(model: torch.nn.Module, saved: Tensors) -> Tensors:
    """Return the saved weights under the model's names, and in its shapes."""
    pretrained = _pretrained(model)
    if pretrained is not None and _is_converted(pretrained, shapes_of(saved)):
        return _Converted(pretrained, saved)
    return saved


def as_in_the_file(
    model: torch.nn.Module, saved: Mapping[str, tuple[int, ...]]
) -> dict[str, torch.Tensor] | None:
    """The model's weights, converted as those with the `saved` names and shapes were.

    None if those were not.
    """
    pretrained = _pretrained(model)
    if pretrained is None or not _is_converted(pretrained, saved):
        return None
    return Conversion(pretrained, saved).reverted()
