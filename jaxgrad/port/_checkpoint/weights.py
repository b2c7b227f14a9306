"""Fitting saved weights to a torch module, without writing to it."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.conversions import as_in_the_model
from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.torch_internals import loads_in_its_own_way, module_versions, set_module_versions

if TYPE_CHECKING:
    import torch


def plain_names(names: Iterable[str], unless_starting_with: str | None = None) -> list[str]:
    """Without what `torch.compile` and `DataParallel` add."""
    found = [".".join(part for part in name.split(".") if part != "_orig_mod") for name in names]
    if unless_starting_with and any(name.startswith(unless_starting_with) for name in found):
        return found
    while found and all(name.startswith("module.") for name in found):
        found = [name.removeprefix("module.") for name in found]
    return found


def _copy_of(model: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` refuses the computed weights that `weight_norm` leaves on a module."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(model, {id(x): x.detach() for x in attributes if isinstance(x, require().Tensor)})


def own_names(model: torch.nn.Module) -> dict[str, str]:
    """For each name as `read_checkpoint` gives it, the one in the model's `state_dict`."""
    own = list(model.state_dict(keep_vars=True))
    return dict(zip(plain_names(own), own, strict=True))


def fitted_weights(
    model: torch.nn.Module, saved: Mapping[str, Any], versions: Any, problems: list[str]
) -> Any:
    """What to give `model.load_state_dict`. What is wrong with it is added to `problems`."""
    torch = require()
    own = model.state_dict(keep_vars=True)
    state: Any = collections.OrderedDict()
    try:
        saved = as_in_the_model(model, saved)
    except ValueError as error:
        problems.append(str(error))
    as_own = own_names(model) | {name: name for name in own}
    state.update((as_own.get(name, name), saved[name]) for name in saved)
    if versions is not None and list(state) == list(saved):
        set_module_versions(state, versions)
    by_tensor = {id(own[name]): value for name, value in state.items() if torch.is_tensor(own.get(name))}
    found = [f"{name} is not in the model" for name in state if name not in own]
    for name, tensor in own.items():
        value = by_tensor.get(id(tensor), state.get(name))
        if value is None:
            found.append(f"{name} is not in the checkpoint")
            continue
        if (earlier := state.setdefault(name, value)) is not value and not earlier.equal(value):
            problems.append(f"{name} is tied in the model, but not in the checkpoint")
        if torch.nn.parameter.is_lazy(tensor):
            found.append(f"{name} has no shape yet")
        elif torch.is_tensor(tensor) and tensor.shape != (shape := getattr(value, "shape", ())):
            found.append(f"{name} has shape {tuple(shape)}, but {tuple(tensor.shape)} in the model")
    if found:
        # A module can still take them: it may fill in what older files lack, or take its shapes from the
        # file.
        try:
            _copy_of(model).load_state_dict(state)
        except RuntimeError:
            problems += found
    return state


def _by_child(named: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = collections.defaultdict(collections.OrderedDict)
    for name, value in named.items():
        child, _, rest = name.partition(".")
        found[child][rest] = value
    return found


def _load(module: torch.nn.Module, state: Any) -> None:
    torch = require()
    if loads_in_its_own_way(module):
        torch.nn.Module.load_state_dict(module, state)
        return
    parts, versions = _by_child(state), _by_child(module_versions(state) or {})
    for name, part in parts.items():
        if "" in part:
            with torch.no_grad():
                getattr(module, name).copy_(part[""])
        else:
            set_module_versions(part, versions[name] or None)
            _load(module.get_submodule(name), part)


def load_weights(model: torch.nn.Module, state: Any) -> None:
    """Do what `model.load_state_dict(state)` does, with the result of `fitted_weights`.

    torch searches all names again for each child of a module, which takes long for a list of many experts.
    """
    is_plain = type(model).load_state_dict is require().nn.Module.load_state_dict
    if is_plain and state.keys() == model.state_dict(keep_vars=True).keys():
        _load(model, state)
    else:
        model.load_state_dict(state)
