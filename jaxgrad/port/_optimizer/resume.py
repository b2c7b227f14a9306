"""Carrying a torch optimizer over to JAX in mid-run."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.links import Link, flat_link
from jaxgrad._bridge.loops import Scheduler, is_plateau, remember, torch_pair, unwrapped
from jaxgrad._bridge.mapping import Mapping, check_mapping
from jaxgrad._bridge.models import NnxModel, PyTree
from jaxgrad._bridge.tensors import dtype_of, named_tensors, require, to_numpy
from jaxgrad._bridge.transformers_internals import only_reports_rates
from jaxgrad.port._optimizer import caveats
from jaxgrad.port._optimizer.around import Around
from jaxgrad.port._optimizer.average import BufferAveragingOptimizer
from jaxgrad.port._optimizer.defaults import stops_at_total_steps, with_defaults
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.loading import check_state_is_known, loaded_state
from jaxgrad.port._optimizer.options import ResumeOptions, sometimes_unused
from jaxgrad.port._optimizer.saved_loop import SavedLoop
from jaxgrad.port._optimizer.states import most_steps, steps_taken
from jaxgrad.port._optimizer.stepping import loop_of
from jaxgrad.port._optimizer.transformation import Ported, for_group
from jaxgrad.port._schedule.reading import schedules_for

if TYPE_CHECKING:
    import torch


def _prepared(
    groups: Groups,
    params: PyTree,
    given_scheduler: Scheduler,
    options: ResumeOptions,
    model: torch.nn.Module | None = None,
) -> Ported:
    """Do all that can fail, before anything is written."""
    scheduler = unwrapped(given_scheduler)
    loop = loop_of(groups, scheduler, options, stops_at_total_steps(groups.optimizer, given_scheduler))
    rates: list[Any] = [None] * len(groups.members)
    if scheduler is not None and not is_plateau(scheduler) and not only_reports_rates(scheduler):
        planned_steps = SavedLoop.of(groups.optimizer).planned_steps
        rates = schedules_for(scheduler, loop, options.get("total_steps"), planned_steps)
    unused = sometimes_unused(groups, options.get("zero_is_missing"))
    if not groups.parts_step_alike(unused):
        groups.arrange(in_torch_layout=True)
    ours: dict[str, Any] = {"foreach": options.get("foreach"), "state_dtype": options.get("state_dtype")}
    axis_name = options.get("axis_name")
    if axis_name is not None and not all(rule.elementwise for rule in groups.rules):
        if axis_name != ():
            raise NotImplementedError(
                f"{type(groups.optimizer).__name__} is stepped in torch's layout, which a shard cannot be "
                "put into: shard the parameters under jit, and not with shard_map"
            )
        ours["axis_name"] = () if groups.counterpart.takes("axis_name") else None
    rules = [for_group(groups, g, scheduler, rate, **ours) for g, rate in enumerate(rates)]
    ported = Ported(groups, rules, loop, unused, options.get("compact", False), axis_name)
    check_state_is_known(ported, params)
    caveats.check_group_options(groups)
    caveats.check_summed_biases(groups)
    if not options.get("ignore_hooks"):
        caveats.check_hooks(groups, model)
    return ported


def fingerprint(params: PyTree) -> int:
    """A checksum of this process's part of the weights."""
    total = 0
    for leaf in jax.tree.leaves(params):
        parts = [leaf]
        if isinstance(leaf, jax.Array):
            parts = [shard.data for shard in leaf.addressable_shards]
        for part in parts:
            total = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, total)
    return total


def _carried(
    ported: Ported, around: Around, params: PyTree, scheduler: Scheduler
) -> tuple[Any, optax.OptState]:
    state = loaded_state(ported, params, unwrapped(scheduler))
    ported.loop.steps_taken = steps_taken(state)
    ported.loop.first_steps = most_steps(state)
    tx, state = around.wrapped(ported.transformation(), state, params)
    ported.loop.fingerprint = fingerprint(params)
    remember(ported.loop, tx.update, ported.groups.optimizer)
    return tx, state


def groups_of(mapping: Mapping, torch_optimizer: torch.optim.Optimizer) -> Groups:
    caveats.check_trained_are_parameters(mapping, torch_optimizer)
    return Groups(
        torch_optimizer, mapping.parameter_links(), named_tensors(mapping.torch_model), mapping.flax.params()
    )


def flat_links(named_parameters: Any) -> tuple[list[Link], dict[str, torch.Tensor]]:
    """Links for parameters that keep torch's names and layouts."""
    if hasattr(named_parameters, "items"):
        pairs = list(named_parameters.items())
    elif isinstance(named_parameters, Iterable):
        pairs = list(named_parameters)
    else:
        pairs = [named_parameters]  # To be refused below.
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
    `(tx, state, model)`.

    Args:
        mapping: From `match`.
        torch_optimizer: The optimizer of the mapping's torch model, as it stands in the run.
        scheduler: Its scheduler, if it has one.
        **options: What torch's objects do not say about the loop, such as clipping. See `ResumeOptions`.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> mapping = port.match(layer, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> optimizer = port.resume(mapping, torch.optim.AdamW(layer.parameters()), max_norm=1.0)
    """
    check_mapping(mapping)
    torch_optimizer, _ = torch_pair(torch_optimizer, scheduler)
    options = with_defaults(options, torch_optimizer, scheduler)
    ported = _prepared(
        groups_of(mapping, torch_optimizer), mapping.flax.params(), scheduler, options, mapping.torch_model
    )
    around = Around(mapping, ported.groups, ported.loop, options)
    model = mapping.copy_weights()
    params = jax.tree.map(
        lambda p: jnp.zeros(p.shape, p.dtype) if isinstance(p, jax.ShapeDtypeStruct) else p,
        mapping.flax.params(),
    )
    tx, state = _carried(ported, around, params, scheduler)
    mapping.loops[ported.groups.names()] = ported.loop
    if not isinstance(mapping.flax, NnxModel):
        return tx, state, model
    # Abstractly, since the state is there already.
    kind = BufferAveragingOptimizer if around.average and around.average.buffer_links else nnx.Optimizer
    with mesh_of(params):
        optimizer = nnx.eval_shape(lambda model: kind(model, tx, wrt=nnx.Param), model)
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

    Args:
        torch_optimizer: The optimizer, as it stands in the run.
        named_parameters: `model.named_parameters()`, or a dict of the tensors.
        scheduler: Its scheduler, if it has one.
        **options: What torch's objects do not say about the loop, such as clipping. See `ResumeOptions`.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> adam = torch.optim.Adam(layer.parameters())
        >>> tx, state, params = port.from_torch(adam, layer.named_parameters())
        >>> params["weight"].shape
        (3, 2)
    """
    torch_optimizer, _ = torch_pair(torch_optimizer, scheduler)
    options = with_defaults(options, torch_optimizer, scheduler)
    links, tensors = flat_links(named_parameters)
    for name, tensor in tensors.items():
        if jax.dtypes.canonicalize_dtype(dtype_of(tensor)) != dtype_of(tensor):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which JAX would round: set jax_enable_x64")
    params = {link.name: jnp.asarray(np.array(to_numpy(tensors[link.name]))) for link in links}
    ported = _prepared(Groups(torch_optimizer, links, tensors, params), params, scheduler, options)
    tx, state = _carried(ported, Around(None, ported.groups, ported.loop, options), params, scheduler)
    return tx, state, params
