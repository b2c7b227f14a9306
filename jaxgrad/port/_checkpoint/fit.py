"""Whether a saved optimizer or scheduler is the one at hand. torch loads any state into any of them.

A `state_dict` does not name its class, but its keys give that away. A saved group with "betas" is no SGD's,
and a saved scheduler with "T_max" is no `StepLR`. Only keys that every version of torch has saved are
compared, so that an older file still loads.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxgrad import optim
from jaxgrad._bridge.loops import Scheduler
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint.weights import State, plain_names
from jaxgrad.port._optimizer.counterparts import Counterpart

if TYPE_CHECKING:
    import torch

# What tells the optimizers apart, and has been saved by every version of torch.
_OPTIONS = frozenset(
    [
        "betas",
        "amsgrad",
        "momentum",
        "dampening",
        "alpha",
        "centered",
        "rho",
        "etas",
        "lr_decay",
        "lambd",
        "momentum_decay",
        "beta2_decay",
        "ns_steps",
        "weight_decay",
        "correct_bias",
        "relative_step",
    ]
)
_SCHEDULER_OPTIONS = frozenset(
    [
        "step_size",
        "gamma",
        "milestones",
        "factor",
        "total_iters",
        "start_factor",
        "power",
        "T_max",
        "T_0",
        "lr_lambdas",
        "total_steps",
        "total_size",
        "patience",
        "_schedulers",
        "_milestones",
        "anneal_epochs",
        "param_group_field",
        "t_initial",
        "decay_t",
    ]
)


def _other_options(optimizer: torch.optim.Optimizer, saved_group: State, own_group: State) -> Iterator[str]:
    # A key that the loop has added to this optimizer's group says nothing about its kind.
    only_own = optimizer.defaults.keys() - saved_group.keys()
    only_saved = saved_group.keys() - own_group.keys()
    if "weight_decay" not in optimizer.defaults:
        only_saved.discard("weight_decay")  # Loops put it into any group.
    for name in sorted(_OPTIONS & (only_own | only_saved)):
        yield f"only one side has {name!r}"
    decouples = {saved_group.get("decoupled_weight_decay"), own_group.get("decoupled_weight_decay")}
    if decouples == {True, False} and saved_group.get("weight_decay"):
        yield "only one side decouples its weight decay"


def _other_slots(rule: optim.Rule, own_group: State, saved_states: list[State]) -> Iterator[str]:
    """Yield a reason for each saved state that has another array in place of one that the rule needs."""
    # The saved parameters may be in another order, so a slot has to be one that all of them have.
    ndims = {param.ndim for param in own_group["params"]}
    needed = {name for name, slot in rule.slots.items() if all(map(slot.wanted, ndims))}
    known = {"step", *rule.slots, *rule.scalars}
    for state in saved_states:
        arrays = {key for key, value in state.items() if hasattr(value, "ndim")}
        if arrays - known and needed - arrays:
            yield f"the saved state has no {min(needed - arrays)!r}"


def _signs_of_another_kind(optimizer: torch.optim.Optimizer, saved: State) -> Iterator[str]:
    pairs = list(zip(saved["param_groups"], optimizer.param_groups, strict=True))
    for saved_group, own_group in pairs:
        yield from _other_options(optimizer, saved_group, own_group)
    # Adamax and RAdam have the same options. An optimizer that has no counterpart can still be loaded.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        counterpart = Counterpart(optimizer)
        for saved_group, own_group in pairs:
            saved_states = [saved["state"].get(index, {}) for index in saved_group["params"]]
            yield from _other_slots(counterpart.rule(saved_group), own_group, saved_states)


def _is_keyed_by_name(group: State) -> bool:
    """As `torch.distributed.checkpoint` saves the state, where torch itself has numbers."""
    return any(isinstance(key, str) for key in group["params"])


def _order(saved: list[str], wanted: list[str]) -> list[int] | None:
    """Return where each wanted name is among the saved ones, or None if they are other names.

    Either model may be a part of the other, so all names of one side may have a prefix such as "model.".
    """
    if not saved or len(set(saved)) != len(saved):
        return None
    # The first saved name has to be one of the wanted ones, which shows the prefixes that are possible.
    attempts = [(saved, wanted)]
    for name in wanted:
        if saved[0].endswith(name):
            attempts.append((saved, _prefixed(saved[0].removesuffix(name), wanted)))
    for name in wanted:
        if name.endswith(saved[0]):
            attempts.append((_prefixed(name.removesuffix(saved[0]), saved), wanted))
    for saved_names, wanted_names in attempts:
        if sorted(saved_names) == sorted(wanted_names):
            place = {name: i for i, name in enumerate(saved_names)}
            return [place[name] for name in wanted_names]
    return None


def _prefixed(prefix: str, names: list[str]) -> list[str]:
    return [prefix + name for name in names]


def _reordered(group: State, order: list[int]) -> State:
    group = dict(group)
    for key in group.keys() & {"params", "param_names"}:
        group[key] = [group[key][i] for i in order]
    return group


def _in_own_order(saved_group: State, own_group: State, names: dict[int, str]) -> State:
    """Return the saved group, reordered by its names. Raise a `LookupError` if those are other parameters.

    `names` has the model's name for the id of each parameter.
    """
    if "param_names" not in saved_group and not _is_keyed_by_name(saved_group):
        return saved_group
    saved = plain_names(saved_group.get("param_names") or saved_group["params"])
    in_model = [names.get(id(tensor), "") for tensor in own_group["params"]]
    for wanted in (plain_names(own_group.get("param_names", ())), in_model):
        order = _order(saved, wanted)
        if order is not None:
            return _reordered(saved_group, order)
    if len(saved) <= 1 and not set(saved) & set(names.values()):  # There is only one way to pair them.
        return saved_group
    wanted = plain_names(own_group.get("param_names", in_model))
    raise LookupError(
        f"the saved group has {sorted(set(saved) - set(wanted))[:3]}, and this one has others. If they were "
        "renamed, build the optimizer from (saved name, parameter) pairs"
    )


def under_saved_keys(state: State, fitted: State) -> State:
    """An optimizer's `state_dict`, with names for keys if the file has those.

    `fitted` is in the same order.
    """
    if not any(map(_is_keyed_by_name, fitted["param_groups"])):
        return state
    keys: dict[int, str] = {}
    groups = []
    for own_group, saved_group in zip(state["param_groups"], fitted["param_groups"], strict=True):
        keys.update(zip(own_group["params"], saved_group["params"], strict=True))
        groups.append(own_group | {"params": saved_group["params"]})
    return {"state": {keys[index]: entry for index, entry in state["state"].items()}, "param_groups": groups}


def fitted_optimizer(
    optimizer: torch.optim.Optimizer, saved: State, model: torch.nn.Module, problems: list[str]
) -> State:
    """Return what to give `optimizer.load_state_dict`. What is wrong with it is added to `problems`."""
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != sizes:
        problems.append(
            f"the saved optimizer has groups of {saved_sizes} parameters, but this one of {sizes}"
        )
        return saved
    for sign in dict.fromkeys(_signs_of_another_kind(optimizer, saved)):
        problems.append(f"{sign}: was the saved optimizer a {type(optimizer).__name__}?")
    named = dict(model.named_parameters())
    names = dict(zip(map(id, named.values()), plain_names(named), strict=True))
    saved = copy.deepcopy(saved)
    for g, own_group in enumerate(optimizer.param_groups):
        try:
            saved_group = _in_own_order(saved["param_groups"][g], own_group, names)
        except LookupError as error:
            problems.append(f"param_groups[{g}] does not have the saved parameters' names: {error}")
            continue
        saved["param_groups"][g] = saved_group
        for i, (index, param) in enumerate(zip(saved_group["params"], own_group["params"], strict=True)):
            problems += _other_shapes(
                f"param_groups[{g}]['params'][{i}]", param, saved["state"].get(index, {})
            )
    return saved


def _other_shapes(name: str, param: torch.Tensor, state: State) -> Iterator[str]:
    if require().nn.parameter.is_lazy(param):
        return
    for key, value in state.items():
        is_factored = not {"row", "col"}.isdisjoint(str(key).split("_"))  # As Adafactor's moments are.
        if getattr(value, "ndim", 0) and value.shape != param.shape and not is_factored:
            yield f"{name} has shape {tuple(param.shape)}, but its saved {key} {tuple(value.shape)}"


def _other_scheduler(kind: str, saved: State, own: State) -> Iterator[str]:
    for name in sorted(_SCHEDULER_OPTIONS & (saved.keys() ^ own.keys())):
        yield f"only one side has {name!r}: was the saved scheduler a {kind}?"
    for name in ("_schedulers", "base_lrs"):
        if name in saved and name in own and len(saved[name]) != len(own[name]):
            yield (
                f"the saved scheduler has {len(saved[name])} {name.lstrip('_')}, and this one "
                f"{len(own[name])}"
            )
    for pair in zip(saved.get("_schedulers", ()), own.get("_schedulers", ()), strict=False):
        yield from _other_scheduler(f"{kind} of the same parts", *pair)


def fitted_scheduler(scheduler: Scheduler, saved: State, problems: list[str]) -> State:
    """Return what to give `scheduler.load_state_dict`. What is wrong with it is added to `problems`."""
    kind = type(scheduler).__name__
    own = scheduler.state_dict()
    problems += _other_scheduler(kind, saved, own)
    if not type(scheduler).__module__.startswith(("torch.", "timm.")):
        missing = (name for name in sorted(own.keys() - saved.keys()) if not name.startswith("_"))
        problems += [f"the saved scheduler has no {name!r}: is it a {kind}?" for name in missing]
    return copy.deepcopy(saved)
