"""Carrying a torch optimizer over to JAX in mid-run.

`resume` and `from_torch` go through the same stages, and write nothing until the last:

1. `defaults` fills in the options that a checkpoint or a wrapper shows.
2. `Groups` lines the optimizer's groups up with the JAX leaves.
3. `stepping` works out the number of updates so far, and `_schedule` makes a schedule for each group.
4. `transformation` makes the optax transformation, and `caveats` refuses what that would not do.
5. `loading` fills its state with torch's values, and `around` adds the loss scaler and the average.
"""

from __future__ import annotations

import collections.abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim
from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.history import History
from jaxgrad._bridge.links import Link, flat_link
from jaxgrad._bridge.loops import Scheduler, is_plateau, remember, torch_pair, unwrapped
from jaxgrad._bridge.mapping import Mapping, check_mapping
from jaxgrad._bridge.models import PyTree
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
from jaxgrad.port._optimizer.states import handover
from jaxgrad.port._optimizer.stepping import loop_of
from jaxgrad.port._optimizer.transformation import Ported, Transformation, for_group
from jaxgrad.port._schedule.reading import schedules_for
from jaxgrad.schedules import Schedule

if TYPE_CHECKING:
    import torch


NamedParameters: TypeAlias = "Iterable[tuple[str, torch.Tensor]] | collections.abc.Mapping[str, torch.Tensor]"
Model = TypeVar("Model")


def _jax_options(groups: Groups, options: ResumeOptions) -> dict[str, object]:
    """Return the options for each group's optimizer that torch's groups do not have."""
    found: dict[str, object] = {"foreach": options.get("foreach"), "state_dtype": options.get("state_dtype")}
    axis_name = options.get("axis_name")
    if axis_name is None or all(rule.elementwise for rule in groups.rules):
        return found
    if axis_name != ():
        raise NotImplementedError(
            f"{type(groups.optimizer).__name__} is stepped in torch's layout, which a shard cannot be "
            "put into: shard the parameters under jit, and not with shard_map"
        )
    if groups.counterpart.takes("axis_name"):
        found["axis_name"] = ()
    return found


def _clippers(options: ResumeOptions) -> list[Transformation]:
    clippers = []
    max_norm = options.get("max_norm")
    if max_norm is not None:
        norm_type = options.get("norm_type", 2.0)
        clippers.append(optim.clip_grad_norm(max_norm, norm_type, axis_name=options.get("axis_name")))
    clip_value = options.get("clip_value")
    if clip_value is not None:
        clippers.append(optim.clip_grad_value(clip_value))
    return clippers


class _Resumption:
    """One optimizer on its way to JAX. Making this does all that can fail, and writes nothing.

    `scheduler` may still be inside accelerate's wrapper. Without a mapping there can be no average.
    """

    def __init__(
        self,
        groups: Groups,
        params: PyTree,
        scheduler: Scheduler,
        options: ResumeOptions,
        mapping: Mapping | None = None,
    ) -> None:
        self.groups = groups
        self._scheduler = unwrapped(scheduler)
        self.loop = loop_of(
            groups, self._scheduler, options, stops_at_total_steps(groups.optimizer, scheduler)
        )
        group_schedules = self._schedules(options)

        unused = sometimes_unused(groups, options.get("zero_is_missing"))
        if not groups.parts_step_alike(unused):
            groups.arrange(in_torch_layout=True)
        jax_options = _jax_options(groups, options)
        rules = []
        for group, schedule in enumerate(group_schedules):
            rules.append(for_group(groups, group, self._scheduler, schedule, jax_options))
        self._ported = Ported(groups, rules, _clippers(options), unused, options.get("compact", False))

        check_state_is_known(self._ported, params)
        caveats.check_group_options(groups)
        caveats.check_summed_biases(groups)
        if not options.get("ignore_hooks"):
            caveats.check_hooks(groups, None if mapping is None else mapping.torch_model)
        self.around = Around(mapping, groups, self.loop.count, options)

    def _schedules(self, options: ResumeOptions) -> Sequence[Schedule | None]:
        """Return each group's schedule, or None if its rate is no function of the number of updates."""
        scheduler = self._scheduler
        if scheduler is None or is_plateau(scheduler) or only_reports_rates(scheduler):
            return [None] * len(self.groups.members)
        planned_steps = SavedLoop.of(self.groups.optimizer).planned_steps
        return schedules_for(scheduler, self.loop, options.get("total_steps"), planned_steps)

    def carry_over(self, params: PyTree) -> tuple[Transformation, optax.OptState]:
        """Return the transformation and its state. `params` have torch's values by now."""
        state = loaded_state(self._ported, params, self._scheduler, self.loop.count)
        now = handover(state, params)
        self.loop.history = History(
            first_count=self.loop.count,
            first=now,
            latest=now,
            counts_skipped_steps=self.around.counts_skipped_steps,
            average_every=1 if self.around.average is None else self.around.average.every,
        )
        tx, state = self.around.wrapped(self._ported.transformation(), state, params)
        remember(self.loop, tx.update, self.groups.optimizer)
        return tx, state

    def as_nnx_optimizer(self, model: nnx.Module, params: PyTree) -> nnx.Optimizer:
        tx, state = self.carry_over(params)
        kind = nnx.Optimizer
        if self.around.average is not None and self.around.average.buffer_links:
            kind = BufferAveragingOptimizer
        # It is made abstractly, since a second state of zeros would double the memory.
        with mesh_of(params):
            optimizer = nnx.eval_shape(lambda model: kind(model, tx, wrt=nnx.Param), model)
        nnx.update(optimizer.opt_state, nnx.state(state))
        optimizer.step.set_value(jnp.array(self.loop.count, jnp.uint32))
        return optimizer


def groups_of(mapping: Mapping, torch_optimizer: torch.optim.Optimizer) -> Groups:
    caveats.check_trained_are_parameters(mapping, torch_optimizer)
    return Groups(
        torch_optimizer, mapping.parameter_links(), named_tensors(mapping.torch_model), mapping.flax.params()
    )


def flat_links(named_parameters: Any) -> tuple[list[Link], dict[str, torch.Tensor]]:
    """Return links for parameters that keep torch's names and layouts, and the tensors by name."""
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


def _with_values(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """A leaf of an abstract model stays abstract if torch has no counterpart of it."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


# The second overload is for every model but an NNX module, which Python's types cannot say.
@overload
def resume(  # type: ignore[overload-overlap]
    mapping: Mapping[nnx.Module],
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> nnx.Optimizer: ...


@overload
def resume(
    mapping: Mapping[Model],
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState, Model]: ...


def resume(
    mapping: Mapping[Model],
    torch_optimizer: torch.optim.Optimizer,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> nnx.Optimizer | tuple[optax.GradientTransformationExtraArgs, optax.OptState, Model]:
    """Copy the weights to JAX, and return an optimizer that takes the steps which torch would take next.

    It carries the groups, each parameter's state and step count, and the scheduler. Parameters that torch
    does not train stay as they are, and need no gradients.

    The options describe the rest of the torch loop, and a plain loop needs none. If the optimizer was
    restored by `Checkpoint.load_into`, what the checkpoint says about the loop is the default.

    **If the loop clips its gradients**

    - `max_norm`: Clip as `clip_grad_norm_` does before each step. Frozen and missing gradients do not count.
      The default is the checkpoint's, if it has one as the Trainer's does. None means no clipping.
    - `norm_type`: The order of that norm. The default is 2.
    - `clip_value`: Clip as `clip_grad_value_` does before each step, after the norm.

    **If it does not call `scheduler.step()` once after each update**

    - `steps_per_epoch`: The number of updates for each `scheduler.step()`.
    - `steps_into_epoch`: The number of the loop's steps since the last `scheduler.step()`. It follows from
      the optimizer's step count, unless a loss scaler may have skipped steps.
    - `scheduler_steps`: The number of `scheduler.step()`s after each update. accelerate takes one for each
      process, which its wrapper and its checkpoints show.
    - `step_scheduler`: What the loop does to its scheduler after each update, if that is not a plain
      `step()`. For timm's it is `lambda scheduler, step: scheduler.step_update(step)`, where `step` is the
      number of updates so far. It needs `total_steps`, which then counts updates.
    - `steps_taken`: The number of updates so far, for SGD and Muon, which count none.

    **If the scheduler is your own, or a `LambdaLR` with Python branches**

    - `total_steps`: Its rates are tabulated for so many `scheduler.step()`s. Each later one takes a call into
      Python. The default is the `max_steps` in a checkpoint of the Trainer.

    **If it scales its loss**

    - `scaler`: The loop's `torch.amp.GradScaler`. The transformation is then an `optim.grad_scaler`.
    - `advance_schedule`: Whether the scheduler is stepped after a step that the scaler has skipped. That
      follows from accelerate's wrapper, or from a checkpoint of accelerate or the Trainer. Otherwise the
      default is True, as in a plain loop.
    - `shared_scaler`: The scaler serves several optimizers, and the JAX loop calls `optim.share_loss_scale`.

    **If it keeps an average of the weights**

    - `average`: An `AveragedModel`, timm's `ModelEma` in any version, diffusers' `EMAModel`, or a plain copy
      of the model. Give it to the optimizer that steps last. `optim.averaged_params` then reads it.
    - `average_every`: The average is updated after the steps whose numbers are multiples of this.
    - `steps_since_average`: The number of steps since its last update, if it is updated after other steps.
    - `average_decay`: Its decay as in `optim.ema`, if the object does not show that, like a plain copy.
    - `average_buffers`: Whether the loop averages the buffers of a plain copy too.

    **If the model has hooks, or layers that some steps do not use**

    - `ignore_hooks`: The hooks on torch's parameters, modules and optimizer only log, or you have written
      them into the JAX step.
    - `zero_is_missing`: JAX gives an unused parameter a zero gradient where torch gives None. These
      parameters, by their names in torch, or all if True, are skipped when their gradient is all zero. The
      default is those that have missed a step in torch. An `active=` passed to `update` overrides it.

    **To choose how the JAX side runs**

    - `axis_name`: Inside `shard_map` or `pmap`, the axis that the gradients are sharded over, as in
      `optim.clip_grad_norm`.
    - `foreach` and `state_dtype`: As in `jaxgrad.optim`.
    - `compact`: Keep the state in a layout whose cost stays linear with hundreds of groups.
      `optim.named_state` cannot read it, and a state that was stored in the default layout does not load
      into it.

    Args:
        mapping: The result of `match`.
        torch_optimizer: The optimizer of the mapping's torch model, as it stands in the run.
        scheduler: Its scheduler, if it has one.
        **options: Those above.

    Returns:
        For an NNX module, which gets the weights in place, an `nnx.Optimizer`. For Linen variables and other
            pytrees, `(tx, state, model)`: an optax transformation, its state, and the model with the weights.

    Raises:
        ValueError: If the run needs a number that nothing shows, or has something that would be left behind,
            such as a scheduler or a hook. The message says what to pass, and nothing has been written.
        NotImplementedError: If `jaxgrad.optim` has no counterpart of the optimizer or of one of its options.
        TypeError: If an argument is of the wrong kind, or an option is unknown.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> mapping = port.match(layer, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> optimizer = port.resume(mapping, torch.optim.AdamW(layer.parameters()), max_norm=1.0)
    """
    check_mapping(mapping)
    torch_optimizer, _ = torch_pair(torch_optimizer, scheduler)
    options = with_defaults(options, torch_optimizer, scheduler)
    groups = groups_of(mapping, torch_optimizer)
    resumption = _Resumption(groups, mapping.flax.params(), scheduler, options, mapping)

    model = mapping.copy_weights()
    params = jax.tree.map(_with_values, mapping.flax.params())
    mapping.loops[groups.names()] = resumption.loop
    if isinstance(model, nnx.Module):
        return resumption.as_nnx_optimizer(model, params)
    tx, state = resumption.carry_over(params)
    return tx, state, model


def from_torch(
    torch_optimizer: torch.optim.Optimizer,
    named_parameters: NamedParameters,
    scheduler: Scheduler = None,
    **options: Unpack[ResumeOptions],
) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState, dict[str, jax.Array]]:
    """Do what `resume` does, without a JAX model: the parameters keep torch's names and layouts.

    Args:
        torch_optimizer: The optimizer, as it stands in the run.
        named_parameters: `model.named_parameters()`, or a dict of the tensors.
        scheduler: Its scheduler, if it has one.
        **options: What torch's objects do not say about the loop, as in `resume`. There is no `average`.

    Returns:
        `(tx, state, params)`: an optax transformation, its state, and a dict with a copy of each parameter.

    Raises:
        ValueError: As in `resume`.
        NotImplementedError: As in `resume`.
        TypeError: As in `resume`, and if a parameter is float64 while JAX has that turned off.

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
    groups = Groups(torch_optimizer, links, tensors, params)
    tx, state = _Resumption(groups, params, scheduler, options).carry_over(params)
    return tx, state, params
