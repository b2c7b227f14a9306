"""Handing a run back to torch."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim, schedules
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.loops import (
    Loop,
    Scheduler,
    detached_copy,
    is_plateau,
    position,
    recall,
    remember,
    torch_pair,
)
from jaxgrad._bridge.mapping import Mapping, check_mapping
from jaxgrad._bridge.models import PyTree, Values, by_keys
from jaxgrad._bridge.tensors import require, to_tensor
from jaxgrad._checks import check_count
from jaxgrad.port import _states
from jaxgrad.port._groups import Groups
from jaxgrad.port._resume import PLATEAU_FIELDS, fingerprint, flat_links, groups_of

if TYPE_CHECKING:
    import torch


def _entry(
    groups: Groups, group: int, link: Link, tensor: torch.Tensor, named: dict[str, Values]
) -> dict[str, Any]:
    """What torch keeps for one parameter."""
    torch, options, entry = require(), groups.optimizer.param_groups[group], {}
    for key, leaves in named.items():
        if leaves[link.paths[0]] is None:
            continue
        if key in groups.scalar_keys:
            old = groups.optimizer.state.get(tensor, {}).get(key)
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            dtype = getattr(old, "dtype", torch.float32 if options.get("fused") else dtype)
            device = tensor.device if options.get("fused") or options.get("capturable") else "cpu"
            entry[key] = torch.tensor(float(leaves[link.paths[0]]), dtype=dtype, device=device)
        else:
            entry[key] = to_tensor(link.read(leaves)).to(tensor)
    rule = groups.rules[group]
    if not entry["step"] and rule.torch_starts_empty:
        return {}
    if rule.torch_step is None:
        del entry["step"]
    elif rule.torch_step == "int":
        entry["step"] = int(entry["step"])
    return entry


def _group_states(groups: Groups, state: optax.OptState) -> list[_states.GroupState]:
    """With lists for slots. The state itself shows whether it is in torch's layout."""
    parts = _states.parts(state)
    if len(parts) != len(groups.members):
        raise ValueError("the state does not come from porting this optimizer: its groups differ")
    lengths = [len(_states.core(part).step) for part in parts]
    if lengths != [max(len(paths), 1) for paths in groups.paths]:
        groups.arrange(in_torch_layout=True)
    if isinstance(state, _states.CompactState):
        return parts
    try:
        return list(map(_states.as_lists, parts, groups.paths))
    except ValueError:
        groups.arrange(in_torch_layout=True)
        return list(map(_states.as_lists, parts, groups.paths))


def _entries(
    groups: Groups, parts: list[_states.GroupState], params: PyTree
) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    shapes, entries = jax.eval_shape(lambda tree: groups.inward(by_keys(tree)), params), []
    for g, part in enumerate(parts):
        named = {
            key: dict(zip(groups.paths[g], jax.tree.map(on_host, column), strict=True))
            for key, column in optim.named_state(jax.tree.map(on_host, part), groups.own(g, shapes)).items()
        }
        for link, tensor in groups.members[g]:
            for key, value in groups.optimizer.state.get(tensor, {}).items():
                if value is not None and key not in named:
                    raise ValueError(f"the torch optimizer keeps {key!r}, which the state does not have")
            entries.append((tensor, _entry(groups, g, link, tensor, named)))
    return entries


def _scheduler_start(
    scheduler: Scheduler, loop: Loop, parts: list[_states.GroupState], is_known: bool
) -> int:
    """The count from which the scheduler has to be moved on, after trying that on a copy."""
    count, length = int(_states.core(parts[0]).count), loop.steps_per_epoch or 1
    if loop.step_scheduler is not None:
        start = loop.count if is_known else 0
    elif position(scheduler) is None:
        raise ValueError(
            f"this {type(scheduler).__name__} counts no steps: pass step_scheduler= as to resume"
        )
    elif (ahead := position(scheduler) - count // length) > 0:
        raise ValueError(f"the scheduler is {ahead} steps ahead of the state: pass a new one")
    else:
        start = position(scheduler) * length
    trial = detached_copy(scheduler)
    if start < count and count > loop.first_count:
        # The state has the rate of the latest update, which shows whether the scheduler is stepped rightly.
        loop.move(trial, start, count - 1)
        for g, (group, part) in enumerate(zip(trial.optimizer.param_groups, parts, strict=True)):
            theirs, ours = float(group["lr"]), float(_states.core(part).lr)
            if not math.isclose(theirs, ours, rel_tol=1e-3, abs_tol=1e-5 * float(group.get("initial_lr", 0))):
                is_fresh = not is_known and math.isclose(
                    ours, _next_rate(trial, loop, count, g), rel_tol=1e-3
                )
                if not is_fresh:
                    raise ValueError(
                        f"the scheduler would give group {g} the rate {theirs:g} at step {count}, "
                        "where JAX used "
                        f"{ours:g}. Build it as for resume, and pass the same steps_per_epoch= or "
                        "step_scheduler="
                    )
        loop.move(trial, count - 1, count)
    else:
        loop.move(trial, start, count)  # OneCycleLR raises after its end.
    return start


def _next_rate(scheduler: Scheduler, loop: Loop, count: int, group: int) -> float:
    """A state that has not been updated since `resume` has the rate of its next update instead."""
    trial = detached_copy(scheduler)
    loop.move(trial, count - 1, count)
    return float(trial.optimizer.param_groups[group]["lr"])


def _write_plateau(scheduler: Scheduler, parts: list[Any]) -> None:
    for name in PLATEAU_FIELDS:
        setattr(scheduler, name, getattr(parts[0], name).item())
    scheduler._last_lr = [part.lr.item() for part in parts]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        if isinstance(group["lr"], require().Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _told(known: Loop | None, steps_per_epoch: int | None, step_scheduler: Any) -> Loop:
    loop = dataclasses.replace(known) if known else Loop()
    if steps_per_epoch is not None:
        check_count("steps_per_epoch", steps_per_epoch)
        if known and steps_per_epoch != (known.steps_per_epoch or 1):
            raise ValueError(
                f"steps_per_epoch is {steps_per_epoch}, but resume had {known.steps_per_epoch or 1}"
            )
        loop.steps_per_epoch = steps_per_epoch
    loop.step_scheduler = step_scheduler or loop.step_scheduler
    return loop


def _prepare(
    groups: Groups,
    state: optax.OptState,
    params: PyTree,
    scheduler: Scheduler,
    known: Loop | None,
    loop: Loop,
) -> Callable[[], None]:
    """Do all that can fail, and return the function that writes the optimizer and the scheduler."""
    parts = _group_states(groups, state)
    entries, count = _entries(groups, parts, params), int(_states.core(parts[0]).count)
    if is_plateau(scheduler) != isinstance(parts[0], schedules.PlateauState):
        raise ValueError("scheduler must be a ReduceLROnPlateau exactly if the state has one")
    if scheduler is None and any("initial_lr" in group for group in groups.optimizer.param_groups):
        warnings.warn(
            "the optimizer has a scheduler, but none was passed: it stays where it is", stacklevel=3
        )
    start = None
    if scheduler is not None and not is_plateau(scheduler):
        start = _scheduler_start(
            scheduler, loop, parts, is_known=known is not None and recall(groups.optimizer) is known
        )

    def write() -> None:
        for tensor, entry in entries:
            groups.optimizer.state.pop(tensor, None)
            if entry:
                groups.optimizer.state[tensor] = entry
        if is_plateau(scheduler):
            _write_plateau(scheduler, parts)
        elif start is not None:
            loop.move(scheduler, start, count)
        if known is not None:
            known.count, known.fingerprint = count, fingerprint(params)
            remember(known, groups.optimizer)

    return write


def _are_stale(params: PyTree, state: optax.OptState, known: Loop | None) -> bool:
    """Whether the state has moved on, at a rate above zero, while the weights have not changed by a bit."""
    states = list(map(_states.core, _states.parts(state)))
    if known is None or int(states[0].count) == known.count or not any(float(one.lr) for one in states):
        return False
    return fingerprint(params) == known.fingerprint


def hand_back(
    mapping: Mapping,
    optimizer: Any,
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    *,
    model: Any = None,
    steps_per_epoch: int | None = None,
    step_scheduler: Callable[[Any, int], object] | None = None,
) -> None:
    """The reverse of `resume`: write the weights, the optimizer's state and the scheduler's step into torch.

    The torch objects may be the old ones or new ones built alike. An error writes nothing. If the JAX model
    spans several processes, all of them have to call this.

    Args:
        mapping: From `match`.
        optimizer: The `nnx.Optimizer` from `resume`, or else the latest state.
        torch_optimizer: Gets the state.
        scheduler: Is stepped up to the state's count.
        model: The trained model, unless `mapping.flax_model` is that already. It is not after a loop with
            `nnx.split` and `nnx.merge`, nor for Linen and other pytrees.
        steps_per_epoch: As in `resume`. Only needed where that ran in another process.
        step_scheduler: Likewise.
    """
    check_mapping(mapping)
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    state = nnx.as_pure(optimizer.opt_state) if is_nnx else optimizer
    known = recall(optimizer.tx.update) if is_nnx else recall(mapping, torch_optimizer)
    if model is not None:
        mapping.flax_model = model
    elif _are_stale(mapping.flax.params(), state, known):
        raise ValueError(
            "the optimizer has taken steps, but the weights of mapping.flax_model have not changed: pass the "
            "trained model as model="
        )
    loop = _told(known, steps_per_epoch, step_scheduler)
    write = _prepare(
        groups_of(mapping, torch_optimizer), state, mapping.flax.params(), scheduler, known, loop
    )
    mapping.copy_weights_to_torch()
    write()


def to_torch(
    state: optax.OptState,
    params: dict[str, Any],
    torch_optimizer: torch.optim.Optimizer,
    named_parameters: Any,
    scheduler: Scheduler = None,
    *,
    steps_per_epoch: int | None = None,
    step_scheduler: Callable[[Any, int], object] | None = None,
) -> None:
    """The reverse of `from_torch`: write `params`, `state` and the scheduler's step into torch.

    The options are as in `from_torch`, and are only needed if `torch_optimizer` is not the one that it had.
    """
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    links, tensors = flat_links(named_parameters)
    for link in links:
        if link.name not in params or np.shape(params[link.name]) != tensors[link.name].shape:
            raise ValueError(f"params has no {link.name!r} of shape {tuple(tensors[link.name].shape)}")
    known = recall(torch_optimizer)
    if _are_stale(params, state, known):
        warnings.warn(
            "the state has taken steps, but params has not changed: were the updates applied?", stacklevel=2
        )
    loop = _told(known, steps_per_epoch, step_scheduler)
    write = _prepare(Groups(torch_optimizer, links, tensors, params), state, params, scheduler, known, loop)
    with require().no_grad():
        for link in links:
            tensors[link.name].copy_(to_tensor(on_host(params[link.name])))
    write()
