"""Handing a run back to torch."""

from __future__ import annotations

import copy
import dataclasses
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
    is_plateau,
    recall,
    remember,
    torch_pair,
)
from jaxgrad._bridge.mapping import Mapping, check_mapping
from jaxgrad._bridge.models import PyTree, Values, by_keys
from jaxgrad._bridge.snapshots import OptimizerSnapshot, TensorState, all_or_nothing
from jaxgrad._bridge.tensors import require, to_tensor
from jaxgrad._bridge.torch_internals import set_last_rates
from jaxgrad._bridge.transformers_internals import only_reports_rates, reported_rates
from jaxgrad._checks import check_count
from jaxgrad.port._optimizer import states
from jaxgrad.port._optimizer.around import Layers, layers_of, writer
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.loading import PLATEAU_FIELDS
from jaxgrad.port._optimizer.resume import fingerprint, flat_links, groups_of
from jaxgrad.port._schedule.catching_up import catch_up_from

if TYPE_CHECKING:
    import torch


def _scalar(value: float, old: Any, options: dict[str, Any], param: torch.Tensor) -> torch.Tensor:
    """A step count or the like, in the dtype and on the device that torch's kernel expects."""
    torch = require()
    if hasattr(old, "dtype"):
        dtype = old.dtype
    elif options.get("fused"):
        dtype = torch.float32
    else:
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    is_beside_param = options.get("fused") or options.get("capturable")
    return torch.tensor(value, dtype=dtype, device=param.device if is_beside_param else "cpu")


def _entry(
    groups: Groups, group: int, link: Link, tensor: torch.Tensor, named: dict[str, Values]
) -> dict[str, Any]:
    """What torch keeps for one parameter."""
    old = groups.optimizer.state.get(tensor, {})
    rule = groups.rules[group]
    dtype = require().promote_types(tensor.dtype, require().float32) if rule.wide_state else tensor.dtype
    entry: dict[str, Any] = {}
    for key, leaves in named.items():
        first = leaves[link.paths[0]]
        if first is None:
            continue
        if key in groups.scalar_keys:
            entry[key] = _scalar(float(first), old.get(key), groups.optimizer.param_groups[group], tensor)
        else:
            entry[key] = to_tensor(link.read(leaves)).to(tensor.device, dtype)
    if not entry["step"] and rule.torch_starts_empty:
        return {}
    if rule.torch_step is None:
        del entry["step"]
    elif rule.torch_step == "int":
        entry["step"] = int(entry["step"])
    return entry


def _group_states(groups: Groups, state: optax.OptState) -> list[states.GroupState]:
    """With lists for slots. `resume` may have chosen torch's layout, which the state's own leaves show."""
    parts = states.parts(state)
    if len(parts) != len(groups.members):
        raise ValueError(states.OTHER_GROUPS)
    is_compact = isinstance(state, states.CompactState)
    if not all(
        states.is_for(part, paths, is_compact) for part, paths in zip(parts, groups.paths, strict=True)
    ):
        groups.arrange(in_torch_layout=True)
    if is_compact:
        return parts
    return list(map(states.as_lists, parts, groups.paths))


def _entries(
    groups: Groups, parts: list[states.GroupState], params: PyTree
) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    shapes = jax.eval_shape(lambda tree: groups.inward(by_keys(tree)), params)
    entries = []
    for g, part in enumerate(parts):
        named = {}
        for key, column in optim.named_state(jax.tree.map(on_host, part), groups.own(g, shapes)).items():
            named[key] = dict(zip(groups.paths[g], jax.tree.map(on_host, column), strict=True))
        for link, tensor in groups.members[g]:
            for key, value in groups.optimizer.state.get(tensor, {}).items():
                if value is not None and key not in named:
                    raise ValueError(f"the torch optimizer keeps {key!r}, which the state does not have")
            entries.append((tensor, _entry(groups, g, link, tensor, named)))
    return entries


def _write_plateau(scheduler: Scheduler, parts: list[Any]) -> None:
    for name in PLATEAU_FIELDS:
        setattr(scheduler, name, getattr(parts[0], name).item())
    _write_rates(scheduler, [part.lr.item() for part in parts])


def _write_rates(scheduler: Scheduler, rates: list[float]) -> None:
    set_last_rates(scheduler, rates)
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], require().Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _told(
    known: Loop | None, steps_per_epoch: int | None, scheduler_steps: int | None, step_scheduler: Any
) -> Loop:
    loop = dataclasses.replace(known) if known else Loop()
    for name, number in {"steps_per_epoch": steps_per_epoch, "scheduler_steps": scheduler_steps}.items():
        if number is None:
            continue
        check_count(name, number)
        earlier = getattr(loop, name) or 1
        if known and number != earlier:
            raise ValueError(f"{name} is {number}, but resume had {earlier}")
        setattr(loop, name, number)
    loop.step_scheduler = step_scheduler or loop.step_scheduler
    return loop


def _prepare(
    groups: Groups,
    state: optax.OptState,
    params: PyTree,
    scheduler: Scheduler,
    known: Loop | None,
    loop: Loop,
) -> Callable[[Callable[[], object]], None]:
    """Do all that can be done without writing. The result writes the rest, given what writes the weights."""
    parts = _group_states(groups, state)
    entries = _entries(groups, parts, params)
    count = int(states.core(parts[0]).count)
    if is_plateau(scheduler) != isinstance(parts[0], schedules.PlateauState):
        raise ValueError("scheduler must be a ReduceLROnPlateau exactly if the state has one")
    if scheduler is None and any("initial_lr" in group for group in groups.optimizer.param_groups):
        raise ValueError("the optimizer has a scheduler, which would be left behind: pass it as scheduler=")
    start = None
    if scheduler is not None and not is_plateau(scheduler) and not only_reports_rates(scheduler):
        rates = [float(states.core(part).lr) for part in parts]
        is_known = known is not None and recall(groups.optimizer) is known
        start = catch_up_from(scheduler, loop, count, rates, is_known)
    checksum = fingerprint(params)

    def write(write_weights: Callable[[], object]) -> None:
        with all_or_nothing(OptimizerSnapshot(groups.optimizer, scheduler)):
            for tensor, entry in entries:
                groups.optimizer.state.pop(tensor, None)
                if entry:
                    groups.optimizer.state[tensor] = entry
            if is_plateau(scheduler):
                _write_plateau(scheduler, parts)
            elif only_reports_rates(scheduler):
                scheduler.last_epoch = count
                _write_rates(scheduler, reported_rates(groups.optimizer))
            elif start is not None:
                loop.move(scheduler, start, count)
            write_weights()  # Last, since it takes back only its own writes.
        if known is not None:
            known.count = count
            known.steps_taken = states.steps_taken(state)
            known.fingerprint = checksum
            remember(known, groups.optimizer)

    return write


def _note_progress(known: Loop | None, layers: Layers, updates: int | None) -> None:
    """Note how far the loop has got, for `write_checkpoint`. An `nnx.Optimizer` counts its `updates`."""
    if known is None:
        return
    known.taken_in_jax = states.most_steps(layers.optimizer) - known.first_steps
    if updates is None and known.counts_skipped_steps:
        updates = known.count
    known.steps_in_jax = None if updates is None else updates - known.first_count
    if layers.average is not None:
        known.steps_since_average = int(on_host(layers.average.count)) % known.average_every


def _are_stale(params: PyTree, state: optax.OptState, known: Loop | None) -> bool:
    """Whether the state has moved on, at a rate above zero, while the weights have not changed by a bit."""
    cores = list(map(states.core, states.parts(state)))
    if (
        known is None
        or states.steps_taken(state) == known.steps_taken
        or not any(float(one.lr) for one in cores)
    ):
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
    scheduler_steps: int | None = None,
    scaler: Any = None,
    average: Any = None,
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
        scheduler_steps: Likewise.
        scaler: Gets the state of the loss scaler, if `resume` was given one.
        average: Likewise for the average.
    """
    check_mapping(mapping)
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    layers = layers_of(nnx.as_pure(optimizer.opt_state) if is_nnx else optimizer)
    state = layers.optimizer
    # The mapping takes the trained model only once nothing can go wrong any more.
    trained = copy.copy(mapping)
    if model is not None:
        trained.flax_model = model
    groups = groups_of(trained, torch_optimizer)
    if is_nnx:
        known = recall(optimizer.tx.update)
    else:  # A bare state knows nothing, and `torch_optimizer` may be a new one that was built alike.
        known = recall(torch_optimizer) or mapping.loops.get(groups.names())
    if model is None and _are_stale(mapping.flax.params(), state, known):
        raise ValueError(
            "the optimizer has taken steps, but the weights of mapping.flax_model have not changed: pass the "
            "trained model as model="
        )
    loop = _told(known, steps_per_epoch, scheduler_steps, step_scheduler)
    write = _prepare(groups, state, trained.flax.params(), scheduler, known, loop)
    write_around = writer(trained, layers, scaler, average)
    write_around(lambda: write(trained.copy_weights_to_torch))
    mapping.flax = trained.flax
    _note_progress(known, layers, int(on_host(optimizer.step[...])) if is_nnx else None)


def to_torch(
    state: optax.OptState,
    params: dict[str, Any],
    torch_optimizer: torch.optim.Optimizer,
    named_parameters: Any,
    scheduler: Scheduler = None,
    *,
    steps_per_epoch: int | None = None,
    step_scheduler: Callable[[Any, int], object] | None = None,
    scheduler_steps: int | None = None,
    scaler: Any = None,
    allow_unchanged: bool = False,
) -> None:
    """The reverse of `from_torch`: write `params`, `state` and the scheduler's step into torch.

    Args:
        state: The latest state.
        params: The latest parameters, under torch's names.
        torch_optimizer: Gets the state.
        named_parameters: The tensors that get `params`, as in `from_torch`.
        scheduler: Is stepped up to the state's count.
        steps_per_epoch: As in `from_torch`. Only needed if `torch_optimizer` is not the one that it had.
        step_scheduler: Likewise.
        scheduler_steps: Likewise.
        scaler: Gets the state of the loss scaler, if `from_torch` was given one.
        allow_unchanged: Accept parameters that have not changed by a bit, though the state has taken steps.
    """
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    layers = layers_of(state)
    state = layers.optimizer
    links, tensors = flat_links(named_parameters)
    for link in links:
        if link.name not in params or np.shape(params[link.name]) != tensors[link.name].shape:
            raise ValueError(f"params has no {link.name!r} of shape {tuple(tensors[link.name].shape)}")
    known = recall(torch_optimizer)
    if not allow_unchanged and _are_stale(params, state, known):
        raise ValueError(
            "the state has taken steps, but params has not changed: pass the parameters with the updates "
            "applied, or allow_unchanged=True if the steps have left them as they were"
        )
    loop = _told(known, steps_per_epoch, scheduler_steps, step_scheduler)
    write = _prepare(Groups(torch_optimizer, links, tensors, params), state, params, scheduler, known, loop)

    def write_weights() -> None:
        with require().no_grad(), all_or_nothing(TensorState(tensors.values())):
            for link in links:
                tensors[link.name].copy_(to_tensor(on_host(params[link.name])))

    writer(None, layers, scaler, None)(lambda: write(write_weights))
    _note_progress(known, layers, None)
