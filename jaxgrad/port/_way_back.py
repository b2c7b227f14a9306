"""Handing a run back to torch."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from jaxgrad import optim, schedules
from jaxgrad._bridge.tensors import require, to_tensor
from jaxgrad._checks import check_count
from jaxgrad.optim._named import find_states
from jaxgrad.port._flax import by_keys
from jaxgrad.port._groups import SCALAR_KEYS, Groups
from jaxgrad.port._mapping import Link, Mapping, check_mapping
from jaxgrad.port._resume import flat_links, groups_of
from jaxgrad.port._schedulers import advance, detached_copy, is_plateau, position


def _entry(groups: Groups, link: Link, tensor: Any, named: dict[str, dict[Any, Any]]) -> dict[str, Any]:
    """What torch keeps for one parameter."""
    torch, entry = require(), {}
    for key, leaves in named.items():
        if link.paths[0] not in leaves:
            continue
        if key in SCALAR_KEYS:
            old = groups.optimizer.state.get(tensor, {}).get(key)
            dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
            entry[key] = torch.tensor(float(leaves[link.paths[0]]), dtype=getattr(old, "dtype", dtype))
        else:
            entry[key] = to_tensor(link.to_torch([np.asarray(leaves[path]) for path in link.paths])).to(
                tensor
            )
    if not entry["step"] and groups.factory is not optim.adagrad:
        return {}
    if not groups.counts_steps:
        del entry["step"]
    elif groups.factory is optim.sparse_adam:
        entry["step"] = int(entry["step"])
    return entry


def _prepare(
    groups: Groups, state: Any, params: Any, scheduler: Any, steps_per_epoch: int
) -> Callable[[], None]:
    """Do all that can fail, and return the function that writes the optimizer and the scheduler."""
    check_count("steps_per_epoch", steps_per_epoch)
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not groups.optimizer:
        raise ValueError("scheduler must be a scheduler of this optimizer")
    params, parts, entries = groups.inward(params), groups.states(state), []
    for g, part in enumerate(parts):
        named = {key: by_keys(tree) for key, tree in optim.named_state(part, groups.share(g, params)).items()}
        needed = {
            key
            for _, tensor in groups.members[g]
            for key, v in groups.optimizer.state.get(tensor, {}).items()
            if v is not None
        }
        for key in needed - named.keys():
            raise ValueError(f"the torch optimizer keeps {key!r}, which the state does not have")
        entries += [(tensor, _entry(groups, link, tensor, named)) for link, tensor in groups.members[g]]
    if is_plateau(scheduler) != isinstance(parts[0], schedules.PlateauState):
        raise ValueError("scheduler must be a ReduceLROnPlateau exactly if the state has one")
    if scheduler is None and any("initial_lr" in group for group in groups.optimizer.param_groups):
        warnings.warn(
            "the optimizer has a scheduler, but none was passed: it stays where it is", stacklevel=3
        )
    steps = 0
    if scheduler is not None and not is_plateau(scheduler):
        steps = int(find_states(state)[0].count) // steps_per_epoch - position(scheduler)
        if steps < 0:
            raise ValueError(f"the scheduler is {-steps} steps ahead of the state: pass a new one")
        advance(detached_copy(scheduler), steps)  # OneCycleLR raises after its end.

    def write() -> None:
        for tensor, entry in entries:
            groups.optimizer.state.pop(tensor, None)
            if entry:
                groups.optimizer.state[tensor] = entry
        if any(group.get("fused") or group.get("capturable") for group in groups.optimizer.param_groups):
            groups.optimizer.load_state_dict(groups.optimizer.state_dict())  # Moves the counts to the device.
        if is_plateau(scheduler):
            for name in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch"):
                setattr(scheduler, name, getattr(parts[0], name).item())
            scheduler._last_lr = [part.lr.item() for part in parts]
            for group, rate in zip(groups.optimizer.param_groups, scheduler._last_lr, strict=True):
                group["lr"] = rate
        advance(scheduler, steps)

    return write


def hand_back(
    mapping: Mapping, optimizer: Any, torch_optimizer: Any, scheduler: Any = None, *, steps_per_epoch: int = 1
) -> None:
    """The reverse of `resume`: write the weights, the optimizer's state and the scheduler's step into torch.

    `optimizer` is what `resume` returned. For Linen it is the state, and the trained variables are first
    assigned to `mapping.flax_model`. The torch objects may be the old ones or new ones built alike.
    """
    check_mapping(mapping)
    state = nnx.as_pure(optimizer.opt_state) if isinstance(optimizer, nnx.Optimizer) else optimizer
    write = _prepare(
        groups_of(mapping, torch_optimizer), state, mapping.flax.params(), scheduler, steps_per_epoch
    )
    mapping.copy_weights_to_torch()
    write()


def to_torch(
    state: Any,
    params: dict[str, Any],
    torch_optimizer: Any,
    named_parameters: Any,
    scheduler: Any = None,
    *,
    steps_per_epoch: int = 1,
) -> None:
    """The reverse of `from_torch`: write `params`, `state` and the scheduler's step into torch."""
    links, tensors = flat_links(named_parameters)
    for link in links:
        if link.name not in params or np.shape(params[link.name]) != tensors[link.name].shape:
            raise ValueError(f"params has no {link.name!r} of shape {tuple(tensors[link.name].shape)}")
    write = _prepare(
        Groups(torch_optimizer, links, tensors, params), state, params, scheduler, steps_per_epoch
    )
    with require().no_grad():
        for link in links:
            tensors[link.name].copy_(to_tensor(params[link.name]))
    write()
