"""Carrying a torch optimizer over to JAX in mid-run."""

import warnings
from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad import optim, schedules
from jaxgrad._bridge.tensors import dtype_of, require, to_numpy
from jaxgrad._checks import check_count
from jaxgrad.optim._named import find_states
from jaxgrad.port._groups import SCALAR_KEYS, Groups
from jaxgrad.port._layouts import SAME
from jaxgrad.port._mapping import Link, Mapping, check_mapping, named_tensors
from jaxgrad.port._schedulers import is_plateau, position
from jaxgrad.port._transformation import combined, for_group


class ResumeOptions(TypedDict, total=False):
    """The keyword arguments of `resume` and `from_torch`.

    Attributes:
        max_norm: Clip as `clip_grad_norm_` before each step. Frozen and missing gradients do not count.
        norm_type: The order of that norm.
        clip_value: Clip as `clip_grad_value_` before each step, after the norm.
        steps_per_epoch: The number of optimizer steps per `scheduler.step()`, if that is not 1.
        steps_into_epoch: The number of optimizer steps since the last `scheduler.step()`. It follows from
            the step counts, except for SGD and Muon, which keep none.
        total_steps: For a scheduler that has no closed form here, such as a `LambdaLR` with Python branches
            or your own subclass: its rates are tabulated for so many `scheduler.step()`s, and are NaN after.
        zero_is_missing: JAX gives an unused parameter a zero gradient where torch gives None. These
            parameters, by torch name, or all if True, are skipped when their gradient is all zero. The
            default is those that have missed a step in torch. An `active=` passed to `update` overrides it.
        foreach: As in `jaxgrad.optim`.
        state_dtype: As in `jaxgrad.optim`.
    """

    max_norm: float | None
    norm_type: float
    clip_value: float | None
    steps_per_epoch: int | None
    steps_into_epoch: int | None
    total_steps: int | None
    zero_is_missing: bool | Iterable[str] | None
    foreach: bool | None
    state_dtype: Any


def _count(groups: Groups, scheduler: Any, steps_per_epoch: int | None, into_epoch: int | None) -> int:
    """The number of updates so far, as the schedules have to see it."""
    taken = max(groups.steps(0).values(), default=0)
    if scheduler is None and any("initial_lr" in group for group in groups.optimizer.param_groups):
        warnings.warn(
            "the optimizer has had a scheduler, but none was passed: its rate stays as it is now",
            stacklevel=4,
        )
    if scheduler is None or is_plateau(scheduler):
        return taken
    if steps_per_epoch is None and taken > position(scheduler):
        warnings.warn(
            f"the optimizer has taken {taken} steps and its scheduler {position(scheduler)}. It will now be "
            "stepped with every update: pass steps_per_epoch= to say how often it is stepped (1 for always)",
            stacklevel=4,
        )
    length = steps_per_epoch or 1
    if into_epoch is None and length > 1 and not groups.counts_steps:
        warnings.warn(
            f"{type(groups.optimizer).__name__} counts no steps, so the run is taken to be at the start of "
            "an epoch: pass steps_into_epoch= to say where it is (0 for the start)",
            stacklevel=4,
        )
    return position(scheduler) * length + (taken % length if into_epoch is None else into_epoch)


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
        names = {k.name for k in groups.links if any(f"{name}.".startswith(f"{prefix}.") for name in k.names)}
        if not names:
            raise ValueError(f"zero_is_missing has {prefix!r}, which names no layer or parameter in torch")
        found |= names
    return found


def _loaded(groups: Groups, state: Any, params: Any, scheduler: Any, count: int) -> Any:
    """`state`, fresh from `init`, with the torch optimizer's values in it."""
    params, steps, filled = groups.inward(params), groups.steps(max(count, 1)), []
    for g, part in enumerate(groups.states(state)):
        named: dict[str, dict[Any, Any]] = {}
        for link, tensor in groups.members[g]:
            for key, value in (groups.optimizer.state.get(tensor, {}) | {"step": steps[link.name]}).items():
                if value is not None:
                    values = (
                        [float(value)] * len(link.paths)
                        if key in SCALAR_KEYS
                        else link.to_flax(to_numpy(value))
                    )
                    named.setdefault(key, {}).update(zip(link.paths, values, strict=True))
        inner = part.inner_state if isinstance(part, schedules.PlateauState) else part
        trees = {key: groups.share(g, params, values) for key, values in named.items()}
        inner = optim.with_named_state(inner, groups.share(g, params), trees, count=count)
        inner = inner._replace(lr=jnp.array(float(groups.optimizer.param_groups[g]["lr"]), inner.lr.dtype))
        if isinstance(part, schedules.PlateauState):
            names = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
            inner = part._replace(
                inner_state=inner,
                **{n: jnp.array(getattr(scheduler, n), getattr(part, n).dtype) for n in names},
            )
        filled.append(inner)
    return groups.with_states(state, filled)


def _port(groups: Groups, params: Any, scheduler: Any, options: ResumeOptions) -> tuple[Any, Any]:
    for name in options.keys() - ResumeOptions.__annotations__.keys():
        raise TypeError(
            f"unknown argument {name!r}: the options are {', '.join(ResumeOptions.__annotations__)}"
        )
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not groups.optimizer:
        raise ValueError(
            "scheduler must be one torch scheduler of this optimizer; join several with ChainedScheduler"
        )
    per_epoch = options.get("steps_per_epoch")
    if per_epoch is not None:
        check_count("steps_per_epoch", per_epoch)
    if (into_epoch := options.get("steps_into_epoch")) is not None:
        check_count("steps_into_epoch", into_epoch, 0)
        if into_epoch >= (per_epoch or 1):
            raise ValueError(
                f"steps_into_epoch must be below steps_per_epoch={per_epoch or 1}, got {into_epoch}"
            )
    count = _count(groups, scheduler, per_epoch, into_epoch)
    ours = {"foreach": options.get("foreach"), "state_dtype": options.get("state_dtype")}
    parts = [
        for_group(groups, g, scheduler, per_epoch or 1, options.get("total_steps"), **ours)
        for g in range(len(groups.members))
    ]
    clippers = []
    if (max_norm := options.get("max_norm")) is not None:
        clippers.append(optim.clip_grad_norm(max_norm, options.get("norm_type", 2.0)))
    if (clip_value := options.get("clip_value")) is not None:
        clippers.append(optim.clip_grad_value(clip_value))
    tx = combined(
        groups, parts, clippers, _sometimes_unused(groups, groups.steps(1), options.get("zero_is_missing"))
    )
    return tx, _loaded(groups, tx.init(params), params, scheduler, count)


def groups_of(mapping: Mapping, torch_optimizer: Any) -> Groups:
    return Groups(
        torch_optimizer, mapping.parameter_links(), named_tensors(mapping.torch_model), mapping.flax.params()
    )


def flat_links(named_parameters: Any) -> tuple[list[Link], dict[str, Any]]:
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
    return [Link(tuple(group), ((group[0],),), SAME) for group in names.values()], tensors


def resume(
    mapping: Mapping, torch_optimizer: Any, scheduler: Any = None, **options: Unpack[ResumeOptions]
) -> Any:
    """Copy the weights, and return an `nnx.Optimizer` that takes the steps which torch would take next.

    It carries the groups, each parameter's state and step count, and the scheduler. Parameters that torch
    does not train stay as they are. For Linen variables it returns `(tx, state, variables)`. See
    `ResumeOptions` for clipping and the rest.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> mapping = port.match(layer, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> optimizer = port.resume(mapping, torch.optim.AdamW(layer.parameters()), max_norm=1.0)
    """
    check_mapping(mapping)
    params = jax.tree.map(
        lambda p: jnp.zeros(p.shape, p.dtype) if isinstance(p, jax.ShapeDtypeStruct) else p,
        mapping.flax.params(),
    )
    tx, state = _port(groups_of(mapping, torch_optimizer), params, scheduler, options)
    del params
    model = mapping.copy_weights()
    if not mapping.flax.is_nnx:
        return tx, state, model
    # Abstractly, since the state is there already.
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, tx, wrt=nnx.Param), model)
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step.set_value(jnp.array(find_states(state)[0].count, jnp.uint32))
    return optimizer


def from_torch(
    torch_optimizer: Any, named_parameters: Any, scheduler: Any = None, **options: Unpack[ResumeOptions]
) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState, dict[str, jax.Array]]:
    """`resume` without Flax: return `(tx, state, params)`, with `params` under torch's names and layouts.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)
        >>> adam = torch.optim.Adam(layer.parameters())
        >>> tx, state, params = port.from_torch(adam, layer.named_parameters())
        >>> params["weight"].shape
        (3, 2)
    """
    links, tensors = flat_links(named_parameters)
    for name, tensor in tensors.items():
        if jax.dtypes.canonicalize_dtype(dtype_of(tensor)) != dtype_of(tensor):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which JAX would round: set jax_enable_x64")
    params = {link.name: jnp.asarray(np.array(to_numpy(tensors[link.name]))) for link in links}
    tx, state = _port(Groups(torch_optimizer, links, tensors, params), params, scheduler, options)
    return tx, state, params
