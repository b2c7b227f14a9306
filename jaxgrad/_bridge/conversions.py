"""transformers renames and unfuses some weights as it saves them.

Its own code undoes and redoes that here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.tensors import require

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]


def shapes_of(state_dict: Tensors) -> dict[str, tuple[int, ...]]:
    """The shards of a checkpoint can say what they hold without reading it."""
    if hasattr(state_dict, "shapes"):
        return state_dict.shapes()
    return {name: tuple(getattr(tensor, "shape", ())) for name, tensor in state_dict.items()}


def _pretrained(model: torch.nn.Module) -> Any:
    """The model from transformers 5 that this one is or wraps, or None."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return model if int(require("transformers").__version__.partition(".")[0]) >= 5 else None
    children = dict(model.named_children())
    return _pretrained(*children.values()) if list(children) in (["module"], ["_orig_mod"]) else None


class _Conversion:
    """From the names in a file to those of the model.

    Attributes:
        groups: The saved names that are converted together, each with the pattern that it matched, by the
            first name that they give.
    """

    def __init__(self, model: Any, saved: Iterable[str]) -> None:
        loading = require("transformers.core_model_loading")
        self.model = model
        self.transforms = require("transformers.conversion_mapping").get_model_conversion_mapping(model)
        renamings = [x for x in self.transforms if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in self.transforms if isinstance(x, loading.WeightConverter)]
        self._converters = {pattern: x for x in converters for pattern in x.source_patterns}
        own = model.state_dict()
        self.groups: dict[str, list[tuple[str, str | None]]] = {}
        for name in sorted(saved, key=loading.dot_natural_key):  # The order is that of the experts.
            renamed, pattern = loading.rename_source_key(name, renamings, converters)
            if renamed not in own or (pattern is None and renamed in self.groups):
                renamed, pattern = name, None
            self.groups.setdefault(renamed, []).append((name, pattern))

    def converted(self, first: str, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        name, pattern = self.groups[first][0]
        if pattern is None:
            return {first: read(name)}
        converter = copy.deepcopy(self._converters[pattern])
        for name, pattern in self.groups[first]:
            converter.add_tensor(first, name, pattern, read(name))
        found = converter.convert(first, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in found.items()}


class _Converted(Mapping[str, "torch.Tensor"]):
    """A `state_dict` that converts a tensor when it is asked for."""

    def __init__(self, model: Any, saved: Tensors) -> None:
        self._saved = saved
        self._conversion = _Conversion(model, saved)
        self._found: dict[str, tuple[str, tuple[int, ...]]] = {}
        shapes = shapes_of(saved)
        for first in self._conversion.groups:
            try:
                abstract = self._conversion.converted(
                    first, lambda name: require().empty(shapes[name], device="meta")
                )
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise ValueError(f"transformers cannot make {first} of the saved tensors: {error}") from error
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


def _is_converted(pretrained: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """A plain `state_dict` has the model's own names and shapes."""
    own = {} if pretrained is None else pretrained.state_dict()
    return bool(own) and any(name not in own or own[name].shape != shape for name, shape in shapes.items())


def as_in_the_model(model: torch.nn.Module, saved: Tensors) -> Tensors:
    pretrained = _pretrained(model)
    return (
        _Converted(pretrained, saved)
        if pretrained is not None and _is_converted(pretrained, shapes_of(saved))
        else saved
    )


def as_in_the_file(
    model: torch.nn.Module, saved: Mapping[str, tuple[int, ...]]
) -> dict[str, torch.Tensor] | None:
    """The model's weights, converted as those with the `saved` names and shapes were.

    None if those were not.
    """
    pretrained = _pretrained(model)
    if not _is_converted(pretrained, saved):
        return None
    conversion = _Conversion(pretrained, saved)
    # The model may have been loaded from a file in another form, and transformers would go back to that.
    stand_in = copy.copy(pretrained)
    stand_in._weight_conversions = [x for x in conversion.transforms if x.was_used()]
    return require("transformers.core_model_loading").revert_weight_conversion(
        stand_in, pretrained.state_dict()
    )
