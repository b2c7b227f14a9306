"""Carrying a torch optimizer over to JAX in mid-run."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim, schedules
from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.links import Link, by_leaf, flat_link, host_leaf
from jaxgrad._bridge.loops import Loop, Scheduler, is_plateau, position, remember, torch_pair
from jaxgrad._bridge.mapping import Mapping, check_mapping
from jaxgrad._bridge.models import NnxModel, PyTree, by_keys
from jaxgrad._bridge.names import is_under
from jaxgrad._bridge.tensors import dtype_of, named_tensors, require, to_numpy
from jaxgrad._checks import check_count
from jaxgrad.port import _caveats, _states
from jaxgrad.port._groups import Groups
from jaxgrad.port._schedulers import schedules_for
from jaxgrad.port._transformation import Ported, for_group

if TYPE_CHECKING:
    import torch

PLATEAU_FIELDS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `resume` and `from_torch`.

    Attributes:
        max_norm: Clip as `clip_grad_norm_` before each step. Frozen and missing gradients do not count.
        norm_type: The order of that norm.
        clip_value: Clip as `clip_grad_value_` before each step, after the norm.
        steps_per_epoch: The number of optimizer steps per `scheduler.step()`, if that is not 1.
        steps_into_epoch: The number of optimizer steps since the last `scheduler.step()`. It follows from
            the step counts, except for SGD and Muon, which keep none.
        step_scheduler: What the loop does to its scheduler after each update, if that is not a plain
            `step()`: `lambda scheduler, step: scheduler.step_update(step)` for timm's, where `step` is the
            number of updates so far. The rates are then tabulated, and `total_steps` counts updates.
        steps_taken: The number of updates so far, for `step_scheduler` with SGD or Muon.
        total_steps: For a scheduler that has no closed form here, such as a `LambdaLR` with Python branches
            or your own subclass: its rates are tabulated for so many `scheduler.step()`s, and are NaN after.
        zero_is_missing: JAX gives an unused parameter a zero gradient where torch gives None. These
            parameters, by torch name, or all if True, are skipped when their gradient is all zero. The
            default is those that have missed a step in torch. An `active=` passed to `update` overrides it.
        compact: Keep the state in a layout whose cost stays linear with hundreds of groups.
            `optim.named_state` cannot read it, and a state that was stored in the default layout does not
            load into it.
        foreach: As in `jaxgrad.optim`.
        state_dtype: As in `jaxgrad.optim`.
    """

    max_norm: float | None
    norm_type: float
    clip_value: float | None
    steps_per_epoch: int | None
    steps_into_epoch: int | None
    step_scheduler: Callable[[Any, int], object] | None
    steps_taken: int | None
    total_steps: int | None
    zero_is_missing: bool | Iterable[str] | None
    compact: bool
    foreach: bool | None
    state_dtype: Any


def _loop(groups: Groups, scheduler: Scheduler, options: ResumeOptions) -> Loop:
    """With the number of updates so far, as the schedules have to see it."""
    for name in options.keys() - ResumeOptions.__annotations__.keys():
        raise TypeError(
            f"unknown argument {name!r}: the options are {', '.join(ResumeOptions.__annotations__)}"
        )
    for name, least in {
        "steps_per_epoch": 1,
        "steps_into_epoch": 0,
        "steps_taken": 0,
        "total_steps": 1,
    }.items():
        if options.get(name) is not None:
            check_count(name, options.get(name), least)
    per_epoch, into_epoch = options.get("steps_per_epoch"), options.get("steps_into_epoch")
    length, step_scheduler, taken = per_epoch or 1, options.get("step_scheduler"), options.get("steps_taken")
    if into_epoch is not None and into_epoch >= length:
        raise ValueError(f"steps_into_epoch must be below steps_per_epoch={length}, got {into_epoch}")
    if step_scheduler is not None and (
        not callable(step_scheduler) or scheduler is None or is_plateau(scheduler)
    ):
        raise TypeError("step_scheduler must be a function, and needs a scheduler that takes no metric")
    if taken is None and step_scheduler is not None and not groups.counts_steps:
        raise ValueError(
            f"{type(groups.optimizer).__name__} counts no steps: pass steps_taken= beside step_scheduler="
        )
    count = max(groups.steps(0).values(), default=0) if taken is None else taken
    if step_scheduler is None and isinstance(position(scheduler), int) and not is_plateau(scheduler):
        count = position(scheduler) * length + (count % length if into_epoch is None else into_epoch)
    clipping = options.get("max_norm"), options.get("norm_type", 2.0), options.get("clip_value")
    return Loop(per_epoch, step_scheduler, *clipping, count=count, first_count=count)


def _sometimes_unused(groups: Groups, steps: dict[str, int], asked: Any) -> set[str]:
    if asked is None:
        pairs = [pair for members in groups.members for pair in members]
        any_grad = any(tensor.grad is not None for _, tensor in pairs)
        most = max(steps.values(), default=0)
        return {k.name for k, tensor in pairs if steps[k.name] < most or (any_grad and tensor.grad is None)}
    if isinstance(asked, bool):
        return set(steps) if asked else set()
    found = set()
    for prefix in [asked] if isinstance(asked, str) else asked:
        names = {k.name for k in groups.links if any(is_under(name, prefix) for name in k.names)}
        if not names:
            raise ValueError(f"zero_is_missing has {prefix!r}, which names no layer or parameter in torch")
        found |= names
    return found


def _prepared(groups: Groups, params: PyTree, scheduler: Scheduler, options: ResumeOptions) -> Ported:
    """Do all that can fail, before anything is written."""
    loop, indices = _loop(groups, scheduler, options), range(len(groups.members))
    rates: list[Any] = [None] * len(indices)
    if scheduler is not None and not is_plateau(scheduler):
        rates = schedules_for(scheduler, loop, options.get("total_steps"))
    unused = _sometimes_unused(groups, groups.steps(1), options.get("zero_is_missing"))
    if not groups.parts_step_alike(unused):
        groups.arrange(in_torch_layout=True)
    ours = {"foreach": options.get("foreach"), "state_dtype": options.get("state_dtype")}
    rules = [for_group(groups, g, scheduler, rates[g], **ours) for g in indices]
    ported = Ported(groups, rules, loop, unused, options.get("compact", False))
    for members, state in zip(groups.members, jax.eval_shape(ported.fresh_states, params), strict=True):
        known = {"step", *_states.core(state).slots, *_states.core(state).scalars}
        for link, tensor in members:
            for key, value in groups.optimizer.state.get(tensor, {}).items():
                if value is not None and key not in known:
                    raise ValueError(
                        f"torch's state for {link.name} has {key!r}, but these options need only "
                        f"{sorted(known)}"
                    )
    caveats = (
        *_caveats.group_options(groups, loop),
        *_caveats.hooks(groups),
        *_caveats.half_precision(groups),
        *_caveats.summed_biases(groups),
        *_caveats.stepping(groups, scheduler, loop, options.get("steps_into_epoch")),
    )
    for caveat in dict.fromkeys(caveats):
        warnings.warn(caveat, stacklevel=3)
    return ported


def _array(tensors: dict[str, torch.Tensor], link: Link) -> np.ndarray:
    return to_numpy(tensors[link.name])


def _torch_state(
    groups: Groups, group: int, fresh: optim.OptimizerState, own: list[Any], steps: dict[str, int]
) -> dict[str, list[Any]]:
    """The torch optimizer's values for one group, as `with_named_state` takes them."""
    states = {link.name: groups.optimizer.state.get(tensor, {}) for link, tensor in groups.members[group]}
    leaves = by_leaf(link for link, _ in groups.members[group])
    named: dict[str, list[Any]] = {"step": [steps[leaves[path][0].name] for path in groups.paths[group]]}
    for key in (*fresh.slots, *fresh.scalars):
        named[key] = []
        for path, param in zip(groups.paths[group], own, strict=True):
            value = states[leaves[path][0].name].get(key)
            if value is not None and key in groups.scalar_keys:
                value = float(value)
            elif value is not None:
                like = jax.ShapeDtypeStruct(
                    value.shape if groups.in_torch_layout else param.shape, dtype_of(value)
                )
                tensors = {link.name: states[link.name][key] for link in leaves[path]}
                value = host_leaf(path, leaves[path], functools.partial(_array, tensors), like)
            named[key].append(value)
    return named


def _loaded(ported: Ported, params: PyTree, scheduler: Scheduler) -> optax.OptState:
    groups, count = ported.groups, ported.loop.count
    shapes = jax.eval_shape(lambda tree: groups.inward(by_keys(tree)), params)
    states, steps = ported.fresh_states(params), groups.steps(max(count, 1))
    for g, state in enumerate(states):
        fresh, own = _states.core(state), groups.own(g, shapes)
        filled = optim.with_named_state(fresh, own, _torch_state(groups, g, fresh, own, steps), count=count)
        rate = jnp.array(float(groups.optimizer.param_groups[g]["lr"]), fresh.lr.dtype)
        if isinstance(state, schedules.PlateauState):
            state = state._replace(
                **{n: jnp.array(getattr(scheduler, n), getattr(state, n).dtype) for n in PLATEAU_FIELDS}
            )
        states[g] = _states.with_core(state, filled._replace(lr=rate))
    return _states.stored(groups, states, params, ported.compact)


def fingerprint(params: PyTree) -> int:
    """A checksum of this process's part of the weights."""
    total = 0
    for leaf in jax.tree.leaves(params):
        for part in (
            [shard.data for shard in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        ):
            total = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, total)
    return total


def groups_of(mapping: Mapping, torch_optimizer: torch.optim.Optimizer) -> Groups:
    return Groups(
        torch_optimizer, mapping.parameter_links(), named_tensors(mapping.torch_model), mapping.flax.params()
    )


def flat_links(named_parameters: Any) -> tuple[list[Link], dict[str, torch.Tensor]]:
    """Links for parameters that keep torch's names and layouts."""
    pairs = named_parameters.items() if hasattr(named_parameters, "items") else named_parameters
    pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], require().Tensor)):
            raise TypeError(
                "named_parameters must give (name, tensor) pairs, as model.named_parameters() does, "
                f"not a {type(pair).__name__}"
            )
    tensors = dict(pairs)
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return [flat_link(tuple(group)) for group in names.values()], tensors


def resume(
    mapping: Mapping,
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> Any:
    """Copy the weights, and return an `nnx.Optimizer` that takes the steps which torch would take next.

    It carries the groups, each parameter's state and step count, and the scheduler. Parameters that torch
    does not train stay as they are, and need no gradients. For Linen variables and other pytrees it returns
    `(tx, state, model)`. See `ResumeOptions` for clipping and the rest.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> mapping = port.match(layer, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> optimizer = port.resume(mapping, torch.optim.AdamW(layer.parameters()), max_norm=1.0)
    """
    check_mapping(mapping)
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    ported = _prepared(groups_of(mapping, torch_optimizer), mapping.flax.params(), scheduler, options)
    model = mapping.copy_weights()
    params = jax.tree.map(
        lambda p: jnp.zeros(p.shape, p.dtype) if isinstance(p, jax.ShapeDtypeStruct) else p,
        mapping.flax.params(),
    )
    tx, state = ported.transformation(), _loaded(ported, params, scheduler)
    ported.loop.fingerprint = fingerprint(params)
    remember(ported.loop, tx.update, mapping, torch_optimizer)
    if not isinstance(mapping.flax, NnxModel):
        return tx, state, model
    # Abstractly, since the state is there already.
    with mesh_of(params):
        optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, tx, wrt=nnx.Param), model)
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step.set_value(jnp.array(ported.loop.count, jnp.uint32))
    return optimizer


def from_torch(
    torch_optimizer: torch.optim.Optimizer,
    named_parameters: Any,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState, dict[str, jax.Array]]:
    """`resume` without Flax: return `(tx, state, params)`, with `params` under torch's names and layouts.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> adam = torch.optim.Adam(layer.parameters())
        >>> tx, state, params = port.from_torch(adam, layer.named_parameters())
        >>> params["weight"].shape
        (3, 2)
    """
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    links, tensors = flat_links(named_parameters)
    for name, tensor in tensors.items():
        if jax.dtypes.canonicalize_dtype(dtype_of(tensor)) != dtype_of(tensor):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which JAX would round: set jax_enable_x64")
    params = {link.name: jnp.asarray(np.array(to_numpy(tensors[link.name]))) for link in links}
    ported = _prepared(Groups(torch_optimizer, links, tensors, params), params, scheduler, options)
    tx, state = ported.transformation(), _loaded(ported, params, scheduler)
    ported.loop.fingerprint = fingerprint(params)
    remember(ported.loop, tx.update, torch_optimizer)
    return tx, state, params
