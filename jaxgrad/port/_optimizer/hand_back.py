"""Handing a run back to torch.

An error must leave torch's objects as they were. So each part has a writer, whose constructor does all that
can fail without writing: it reads the JAX state, and tries the scheduler's steps on a copy. The writes are
then nested, and each is undone if one inside it fails:

    with around.writing(), optimizer_writer.writing():
        write_the_weights()
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim, schedules
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.history import Handover
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.loops import (
    Group,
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
from jaxgrad.port._optimizer.around import AroundWriter, Layers, layers_of
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.loading import PLATEAU_FIELDS
from jaxgrad.port._optimizer.resume import NamedParameters, flat_links, groups_of
from jaxgrad.port._schedule.catching_up import catch_up_from

if TYPE_CHECKING:
    import torch


def _scalar(
    value: float, old: torch.Tensor | float | None, options: Group, param: torch.Tensor
) -> torch.Tensor:
    """A step count or the like, in the dtype and on the device that torch's kernel expects."""
    torch = require()
    if isinstance(old, torch.Tensor):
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
    """Return each group's state, with lists for slots.

    `resume` may have chosen torch's layout. The state's own leaves show that, and `groups` is set to it too.
    """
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


def _write_plateau(scheduler: Scheduler, parts: list[states.GroupState]) -> None:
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


def _with_arguments(
    known: Loop | None,
    steps_per_epoch: int | None,
    scheduler_steps: int | None,
    step_scheduler: Callable[[Scheduler, int], object] | None,
) -> Loop:
    """Return a copy of the loop that `resume` knew, or else a new one, with the user's arguments in it."""
    loop = Loop() if known is None else dataclasses.replace(known)
    for name, number in {"steps_per_epoch": steps_per_epoch, "scheduler_steps": scheduler_steps}.items():
        if number is None:
            continue
        check_count(name, number)
        earlier = getattr(loop, name) or 1
        if known is not None and number != earlier:
            raise ValueError(f"{name} is {number}, but resume had {earlier}")
        setattr(loop, name, number)
    if step_scheduler is not None:
        loop.step_scheduler = step_scheduler
    return loop


class _OptimizerWriter:
    """The optimizer's state and the scheduler's step on their way back. Making this writes nothing.

    Attributes:
        count: The number of updates that the state has seen.
    """

    def __init__(
        self,
        groups: Groups,
        state: optax.OptState,
        params: PyTree,
        scheduler: Scheduler,
        known: Loop | None,
        loop: Loop,
    ) -> None:
        self._optimizer = groups.optimizer
        self._scheduler = scheduler
        self._loop = loop
        self._parts = _group_states(groups, state)
        self._entries = _entries(groups, self._parts, params)
        self.count = int(states.core(self._parts[0]).count)
        if is_plateau(scheduler) != isinstance(self._parts[0], schedules.PlateauState):
            raise ValueError("scheduler must be a ReduceLROnPlateau exactly if the state has one")
        if scheduler is None and groups.has_scheduler():
            raise ValueError(
                "the optimizer has a scheduler, which would be left behind: pass it as scheduler="
            )
        self._catch_up_from = None
        if scheduler is not None and not is_plateau(scheduler) and not only_reports_rates(scheduler):
            rates = [float(states.core(part).lr) for part in self._parts]
            is_known = known is not None and recall(groups.optimizer) is known
            self._catch_up_from = catch_up_from(scheduler, loop, self.count, rates, is_known)

    def _write_scheduler(self) -> None:
        scheduler = self._scheduler
        if is_plateau(scheduler):
            _write_plateau(scheduler, self._parts)
        elif only_reports_rates(scheduler):
            scheduler.last_epoch = self.count
            _write_rates(scheduler, reported_rates(self._optimizer))
        elif self._catch_up_from is not None:
            self._loop.move(scheduler, self._catch_up_from, self.count)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Write both. The block writes the weights, and if it fails they are as they were."""
        with all_or_nothing(OptimizerSnapshot(self._optimizer, self._scheduler)):
            for tensor, entry in self._entries:
                self._optimizer.state.pop(tensor, None)
                if entry:
                    self._optimizer.state[tensor] = entry
            self._write_scheduler()
            yield


def _note_handover(known: Loop, now: Handover, layers: Layers, count: int, updates: int | None) -> None:
    """Bring the loop up to date.

    `count` is the state's. `updates` is the count of an `nnx.Optimizer`, which includes the skipped steps.
    """
    known.count = count
    history = known.history
    history.latest = now
    if updates is None and history.counts_skipped_steps:
        updates = count
    history.loop_steps = None if updates is None else updates - history.first_count
    if layers.average is not None:
        history.steps_since_average = int(on_host(layers.average.count)) % history.average_every


def _are_weights_stale(known: Loop | None, now: Handover, state: optax.OptState) -> bool:
    """Return whether the state has moved on, at a rate above zero, and the weights have not by a bit."""
    if known is None:
        return False
    before = known.history.latest
    has_a_rate = any(float(states.core(part).lr) for part in states.parts(state))
    return has_a_rate and now.summed_steps != before.summed_steps and now.checksum == before.checksum


def hand_back(
    mapping: Mapping,
    optimizer: nnx.Optimizer | optax.OptState,
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    *,
    model: nnx.Module | PyTree = None,
    steps_per_epoch: int | None = None,
    step_scheduler: Callable[[Scheduler, int], object] | None = None,
    scheduler_steps: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
    average: object = None,
) -> None:
    """The reverse of `resume`: write the weights, the optimizer's state and the scheduler's step into torch.

    The torch objects may be the old ones or new ones built alike. An error writes nothing. If the JAX model
    spans several processes, all of them have to call this.

    Args:
        mapping: The result of `match`.
        optimizer: The `nnx.Optimizer` from `resume`, or else the latest state.
        torch_optimizer: Gets the state.
        scheduler: Is stepped up to the state's count.
        model: The trained model, unless `mapping.flax_model` is that already. It is not after a loop with
            `nnx.split` and `nnx.merge`, nor for Linen and other pytrees.
        steps_per_epoch: As in `resume`. Only needed where that ran in another process.
        step_scheduler: As in `resume`, and only needed in that case too.
        scheduler_steps: As in `resume`, and only needed in that case too.
        scaler: Gets the state of the loss scaler, if `resume` was given one.
        average: Gets the average, if `resume` was given one.

    Returns:
        Nothing. The torch objects are changed in place, and `mapping.flax_model` becomes `model`.

    Raises:
        ValueError: If the state is not for this optimizer, if the weights have not changed though the state
            has, if the scheduler would not reach the rates that JAX used, or if a scheduler, a scaler or an
            average would be left behind.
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
    params = trained.flax.params()
    now = states.handover(state, params)
    if model is None and _are_weights_stale(known, now, state):
        raise ValueError(
            "the optimizer has taken steps, but the weights of mapping.flax_model have not changed: pass the "
            "trained model as model="
        )
    loop = _with_arguments(known, steps_per_epoch, scheduler_steps, step_scheduler)
    optimizer_writer = _OptimizerWriter(groups, state, params, scheduler, known, loop)
    around = AroundWriter(trained, layers, scaler, average)

    with around.writing(), optimizer_writer.writing():
        trained.copy_weights_to_torch()
    mapping.flax = trained.flax
    if known is not None:
        updates = int(on_host(optimizer.step[...])) if is_nnx else None
        _note_handover(known, now, layers, optimizer_writer.count, updates)
        remember(known, torch_optimizer)


def to_torch(
    state: optax.OptState,
    params: dict[str, jax.Array],
    torch_optimizer: torch.optim.Optimizer,
    named_parameters: NamedParameters,
    scheduler: Scheduler = None,
    *,
    steps_per_epoch: int | None = None,
    step_scheduler: Callable[[Scheduler, int], object] | None = None,
    scheduler_steps: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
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
        step_scheduler: As in `from_torch`, and only needed in that case too.
        scheduler_steps: As in `from_torch`, and only needed in that case too.
        scaler: Gets the state of the loss scaler, if `from_torch` was given one.
        allow_unchanged: Accept parameters that have not changed by a bit, though the state has taken steps.

    Returns:
        Nothing. The torch objects are changed in place.

    Raises:
        ValueError: As in `hand_back`, and if `params` lacks a parameter. Nothing has been written then.
    """
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    layers = layers_of(state)
    state = layers.optimizer
    links, tensors = flat_links(named_parameters)
    for link in links:
        if link.name not in params or np.shape(params[link.name]) != tensors[link.name].shape:
            raise ValueError(f"params has no {link.name!r} of shape {tuple(tensors[link.name].shape)}")
    known = recall(torch_optimizer)
    now = states.handover(state, params)
    if not allow_unchanged and _are_weights_stale(known, now, state):
        raise ValueError(
            "the state has taken steps, but params has not changed: pass the parameters with the updates "
            "applied, or allow_unchanged=True if the steps have left them as they were"
        )
    loop = _with_arguments(known, steps_per_epoch, scheduler_steps, step_scheduler)
    groups = Groups(torch_optimizer, links, tensors, params)
    optimizer_writer = _OptimizerWriter(groups, state, params, scheduler, known, loop)
    around = AroundWriter(None, layers, scaler, None)

    weights_before = TensorState(tensors.values())
    with around.writing(), optimizer_writer.writing(), require().no_grad(), all_or_nothing(weights_before):
        for link in links:
            tensors[link.name].copy_(to_tensor(on_host(params[link.name])))
    if known is not None:
        _note_handover(known, now, layers, optimizer_writer.count, None)
