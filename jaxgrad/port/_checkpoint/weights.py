"""Fitting saved weights to a torch module, without writing to it."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.conversions import as_in_the_model
from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.torch_internals import loads_in_its_own_way, module_versions, set_module_versions

if TYPE_CHECKING:
    import torch

Weights = Mapping[str, "torch.Tensor"]
State = dict[str, Any]
"""A `state_dict`. Beside tensors, it may have the extra state of a module, which can be anything."""


def plain_names(names: Iterable[str], unless_starting_with: str | None = None) -> list[str]:
    """Return the names without what `torch.compile` and `DataParallel` add."""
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


def _under_own_names(model: torch.nn.Module, saved: Weights, versions: object) -> State:
    in_model = own_names(model)
    for name in list(in_model.values()):
        in_model[name] = name
    state: State = collections.OrderedDict()
    for name in saved:
        state[in_model.get(name, name)] = saved[name]
    if versions is not None and list(state) == list(saved):
        set_module_versions(state, versions)
    return state


def _fill_in_ties(own: State, state: State, problems: list[str]) -> None:
    """Give a tied tensor its value under all of its names, since a file may have only one of them."""
    by_tensor = {}
    for name, value in state.items():
        if require().is_tensor(own.get(name)):
            by_tensor[id(own[name])] = value
    for name, tensor in own.items():
        value = by_tensor.get(id(tensor))
        if value is None:
            continue
        state.setdefault(name, value)
        if state[name] is not value and not state[name].equal(value):
            problems.append(f"{name} is tied in the model, but not in the checkpoint")


def _misfits(own: State, state: State) -> Iterator[str]:
    torch = require()
    for name in state:
        if name not in own:
            yield f"{name} is not in the model"
    for name, tensor in own.items():
        shape = getattr(state.get(name), "shape", ())
        if state.get(name) is None:
            yield f"{name} is not in the checkpoint"
        elif torch.nn.parameter.is_lazy(tensor):
            yield f"{name} has no shape yet"
        elif torch.is_tensor(tensor) and tensor.shape != shape:
            yield f"{name} has shape {tuple(shape)}, but {tuple(tensor.shape)} in the model"


def fitted_weights(model: torch.nn.Module, saved: Weights, versions: object, problems: list[str]) -> State:
    """Return what to give `model.load_state_dict`. What is wrong with it is added to `problems`."""
    try:
        saved = as_in_the_model(model, saved)
    except ValueError as error:
        problems.append(str(error))
    own = model.state_dict(keep_vars=True)
    state = _under_own_names(model, saved, versions)
    _fill_in_ties(own, state, problems)
    misfits = list(_misfits(own, state))
    if misfits:
        # The module may still take them: it can fill in what older files lack, or take its shapes from them.
        try:
            _copy_of(model).load_state_dict(state)
        except RuntimeError:
            problems += misfits
    return state


def _by_child(named: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = collections.defaultdict(collections.OrderedDict)
    for name, value in named.items():
        child, _, rest = name.partition(".")
        found[child][rest] = value
    return found


def _load(module: torch.nn.Module, state: State) -> None:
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


def load_weights(model: torch.nn.Module, state: State) -> None:
    """Do what `model.load_state_dict(state)` does, with the result of `fitted_weights`.

    torch searches all names again for each child of a module, which takes long for a list of many experts.
    """
    is_plain = type(model).load_state_dict is require().nn.Module.load_state_dict
    if is_plain and state.keys() == model.state_dict(keep_vars=True).keys():
        _load(model, state)
    else:
        model.load_state_dict(state)
