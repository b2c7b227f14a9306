"""Whether a saved optimizer or scheduler is the one at hand. torch loads any state into any of them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxgrad._bridge.loops import Scheduler
from jaxgrad._bridge.tensors import require
from jaxgrad.port._checkpoint.weights import plain_names
from jaxgrad.port._optimizer.counterparts import Counterpart

if TYPE_CHECKING:
    import torch

State = dict[str, Any]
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


def _other_kind(optimizer: torch.optim.Optimizer, saved: State) -> Iterator[str]:
    kind = type(optimizer).__name__
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        unknown_to_it = {"weight_decay"} - optimizer.defaults.keys()  # Loops put it into any group.
        # A key that the loop has added to this optimizer's group says nothing about its kind.
        lacking = optimizer.defaults.keys() - theirs.keys()
        for name in sorted((_OPTIONS - unknown_to_it) & (lacking | theirs.keys() - ours.keys())):
            yield f"only one side has {name!r}: was the saved optimizer a {kind}?"
        flags = {group.get("decoupled_weight_decay") for group in (theirs, ours)}
        if flags == {True, False} and theirs.get("weight_decay"):
            yield f"only one side decouples its weight decay: was the saved optimizer a {kind}?"
    # Adamax and RAdam have the same options. An optimizer that has no counterpart can still be loaded.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        counterpart = Counterpart(optimizer)
        for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            rule = counterpart.rule(theirs)
            # The saved parameters may be in another order, so a slot has to be one that all of them have.
            ndims = {param.ndim for param in ours["params"]}
            slots = {name for name, slot in rule.slots.items() if all(map(slot.wanted, ndims))}
            for state in (saved["state"].get(index, {}) for index in theirs["params"]):
                arrays = {key for key, value in state.items() if getattr(value, "ndim", None) is not None}
                if arrays - {"step", *rule.slots, *rule.scalars} and slots - arrays:
                    yield f"the saved state has no {min(slots - arrays)!r}: was the saved optimizer a {kind}?"


def _is_keyed_by_name(group: State) -> bool:
    """As `torch.distributed.checkpoint` saves the state, where torch itself has numbers."""
    return any(isinstance(key, str) for key in group["params"])


def _order(saved: list[str], wanted: list[str]) -> list[int] | None:
    """Where each wanted name is among the saved ones. Either model may be a part of the other."""
    if len(set(saved)) != len(saved) or not saved:
        return None
    added = {saved[0].removesuffix(name) for name in wanted if saved[0].endswith(name)}
    dropped = {name.removesuffix(saved[0]) for name in wanted if name.endswith(saved[0])}
    for in_saved, in_wanted in [
        ("", ""),
        *((prefix, "") for prefix in added),
        *(("", prefix) for prefix in dropped),
    ]:
        place = {in_wanted + name: i for i, name in enumerate(saved)}
        names = [in_saved + name for name in wanted]
        if sorted(names) == sorted(place):
            return [place[name] for name in names]
    return None


def _in_our_order(theirs: State, ours: State, names: dict[int, str]) -> State:
    """The saved group, reordered by the names that it has. A `LookupError` if those are other parameters."""
    if "param_names" not in theirs and not _is_keyed_by_name(theirs):
        return theirs
    saved = plain_names(theirs.get("param_names") or theirs["params"])
    in_model = [names.get(id(tensor), "") for tensor in ours["params"]]
    for wanted in (plain_names(ours.get("param_names", ())), in_model):
        if (order := _order(saved, wanted)) is not None:
            ordered = {
                key: [theirs[key][i] for i in order] for key in ("params", "param_names") if key in theirs
            }
            return theirs | ordered
    if len(saved) <= 1 and not set(saved) & set(names.values()):  # There is only one way to pair them.
        return theirs
    wanted = plain_names(ours.get("param_names", in_model))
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
    for ours, theirs in zip(state["param_groups"], fitted["param_groups"], strict=True):
        keys.update(zip(ours["params"], theirs["params"], strict=True))
        groups.append(ours | {"params": theirs["params"]})
    return {"state": {keys[index]: entry for index, entry in state["state"].items()}, "param_groups": groups}


def fitted_optimizer(
    optimizer: torch.optim.Optimizer, saved: State, model: torch.nn.Module, problems: list[str]
) -> State:
    """What to give `optimizer.load_state_dict`. What is wrong with it is added to `problems`."""
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != sizes:
        problems.append(
            f"the saved optimizer has groups of {saved_sizes} parameters, but this one of {sizes}"
        )
        return saved
    problems += dict.fromkeys(_other_kind(optimizer, saved))
    named = dict(model.named_parameters())
    names = dict(zip(map(id, named.values()), plain_names(named), strict=True))
    saved = copy.deepcopy(saved)
    for g, ours in enumerate(optimizer.param_groups):
        try:
            theirs = saved["param_groups"][g] = _in_our_order(saved["param_groups"][g], ours, names)
        except LookupError as error:
            problems.append(f"param_groups[{g}] does not have the saved parameters' names: {error}")
            continue
        for i, (index, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
            if require().nn.parameter.is_lazy(param):
                continue
            for key, value in saved["state"].get(index, {}).items():
                is_factored = {"row", "col"} & set(str(key).split("_"))
                if getattr(value, "ndim", 0) and value.shape != param.shape and not is_factored:
                    problems.append(
                        f"param_groups[{g}]['params'][{i}] has shape {tuple(param.shape)}, but "
                        f"its saved {key} {tuple(value.shape)}"
                    )
    return saved


def _other_scheduler(kind: str, theirs: State, ours: State) -> Iterator[str]:
    for name in sorted(_SCHEDULER_OPTIONS & (theirs.keys() ^ ours.keys())):
        yield f"only one side has {name!r}: was the saved scheduler a {kind}?"
    for name in ("_schedulers", "base_lrs"):
        if name in theirs and name in ours and len(theirs[name]) != len(ours[name]):
            yield (
                f"the saved scheduler has {len(theirs[name])} {name.lstrip('_')}, and this one "
                f"{len(ours[name])}"
            )
    for pair in zip(theirs.get("_schedulers", ()), ours.get("_schedulers", ()), strict=False):
        yield from _other_scheduler(f"{kind} of the same parts", *pair)


def fitted_scheduler(scheduler: Scheduler, saved: State, problems: list[str]) -> State:
    """What to give `scheduler.load_state_dict`. What is wrong with it is added to `problems`."""
    kind = type(scheduler).__name__
    own = scheduler.state_dict()
    problems += _other_scheduler(kind, saved, own)
    if not type(scheduler).__module__.startswith(("torch.", "timm.")):
        missing = (name for name in sorted(own.keys() - saved.keys()) if not name.startswith("_"))
        problems += [f"the saved scheduler has no {name!r}: is it a {kind}?" for name in missing]
    return copy.deepcopy(saved)
