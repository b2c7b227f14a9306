"""All that jaxgrad reads of transformers without a public way to it. Look here first after a new version."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.tensors import require

if TYPE_CHECKING:
    import torch


class Conversion:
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
            if renamed not in own:  # `from_pretrained` also adds or removes the base model's name.
                prefix = model.base_model_prefix
                renamed, pattern = loading.rename_source_key(name, renamings, converters, prefix, own)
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

    def reverted(self) -> dict[str, torch.Tensor]:
        """Return the model's weights in the form that the file had them in."""
        # The model may have been loaded from a file in another form, and transformers would go back to that.
        stand_in = copy.copy(self.model)
        stand_in._weight_conversions = [x for x in self.transforms if x.was_used()]
        loading = require("transformers.core_model_loading")
        return loading.revert_weight_conversion(stand_in, self.model.state_dict())


def buffer_initializer(model: torch.nn.Module) -> Callable[[torch.nn.Module], object] | None:
    """Return the method with which a pretrained model fills one of its modules, if this is such a model."""
    return getattr(model, "_init_weights", None)


def has_own_adapters(model: torch.nn.Module) -> bool:
    """Whether the model got its adapters from its own `add_adapter`, and is not inside one of peft's."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def only_reports_rates(scheduler: Any) -> bool:
    """Whether this is an `AdafactorSchedule` of an optimizer that works out its own rate."""
    is_its_kind = any(cls.__name__ == "AdafactorSchedule" for cls in type(scheduler).__mro__)
    return is_its_kind and all(group.get("relative_step") for group in scheduler.optimizer.param_groups)


def reported_rates(optimizer: Any) -> list[float]:
    """Return what an `AdafactorSchedule` reports after the latest step."""
    rates = []
    for group in optimizer.param_groups:
        state = optimizer.state.get(group["params"][0])
        rates.append(float(optimizer._get_lr(group, state)) if state else 0.0)
    return rates
