"""The optax transformation that does what a torch optimizer, its scheduler and its clipping do."""

import inspect
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad import schedules
from jaxgrad.optim._trees import Params
from jaxgrad.port._flax import keys
from jaxgrad.port._groups import FROZEN, Groups
from jaxgrad.port._schedulers import is_plateau, schedule_for


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def for_group(
    groups: Groups, index: int, scheduler: Any, steps_per_epoch: int, total_steps: int | None, **ours: Any
) -> optax.GradientTransformationExtraArgs:
    group = groups.optimizer.param_groups[index]
    known = inspect.signature(groups.factory).parameters
    options = {name: _plain(value) for name, value in group.items() if name in known} | ours
    if is_plateau(scheduler):
        names = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
        return schedules.reduce_lr_on_plateau(
            options["lr"],
            **{name: getattr(scheduler, name) for name in names},
            min_lr=scheduler.min_lrs[index],
            optimizer=lambda lr: groups.factory(**options | {"lr": lr}),
        )
    if scheduler is not None:
        schedule = options["lr"] = schedules.per_epoch(
            schedule_for(scheduler, index, total_steps), steps_per_epoch
        )
        if schedule.momentum is not None and "betas" in options:
            options["betas"] = (schedule.momentum, options["betas"][1])
        elif schedule.momentum is not None:
            options["momentum"] = schedule.momentum
    return groups.factory(**options)


def combined(
    groups: Groups,
    parts: list[optax.GradientTransformationExtraArgs],
    clippers: list[optax.GradientTransformationExtraArgs],
    zero_is_missing: Collection[str],
) -> optax.GradientTransformationExtraArgs:
    """Decide who has a gradient, clip those, and step each group."""
    inner = parts[0]
    if groups.partitioned:
        inner = optax.partition(
            {str(g): part for g, part in enumerate(parts)} | {FROZEN: optax.set_to_zero()}, groups.label
        )
    trained = {link.name for members in groups.members for link, tensor in members if tensor.requires_grad}

    def update(
        updates: Any, state: Any, params: Any = None, *, active: Any = None, **extra: Any
    ) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("a ported optimizer needs params: call update(grads, state, params)")
        flat = Params(params)
        paths = [keys(path) for path in flat.paths]
        grads = dict(zip(paths, flat.gradients(updates), strict=True))
        asked, flags = dict(zip(paths, flat.flags(active), strict=True)), dict.fromkeys(paths, False)
        for link in groups.outer_links:
            own = [grads[path] for path in link.paths]
            if link.name in trained and all(grad is not None for grad in own):
                flags |= {path: asked[path] for path in link.paths}
                if active is None and link.name in zero_is_missing:
                    used: Any = jnp.stack(
                        [jnp.any(x != 0) for g in own for x in jax.tree.leaves(g)[:1]]
                    ).any()
                    flags |= dict.fromkeys(link.paths, used)
        filled = [
            jnp.zeros_like(p) if grads[path] is None else grads[path]
            for path, p in zip(paths, flat.leaves, strict=True)
        ]
        updates, active = flat.treedef.unflatten(filled), flat.treedef.unflatten(flags.values())
        for clipper in clippers:
            updates, _ = clipper.update(updates, optax.EmptyState(), active=active)
        if groups.in_torch_layout:
            active = {link.name: flags[link.paths[0]] for link in groups.outer_links}
        updates, state = inner.update(
            groups.inward(updates), state, groups.inward(params), active=active, **extra
        )
        return groups.outward(updates, params), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(groups.inward(params)), update)
