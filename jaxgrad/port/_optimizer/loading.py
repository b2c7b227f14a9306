"""Filling a ported optimizer's state with torch's values."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgrad import optim, schedules
from jaxgrad._bridge.links import by_leaf, host_leaf
from jaxgrad._bridge.loops import Scheduler
from jaxgrad._bridge.models import Path, by_keys
from jaxgrad._bridge.tensors import dtype_of, to_numpy
from jaxgrad._params import PyTree
from jaxgrad.port._optimizer import states
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.transformation import Ported

PLATEAU_FIELDS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


def check_state_is_known(ported: Ported, params: PyTree) -> None:
    """State that the counterpart has no place for would be lost."""
    groups = ported.groups
    for members, state in zip(groups.members, jax.eval_shape(ported.fresh_states, params), strict=True):
        known = {"step", *states.core(state).slots, *states.core(state).scalars}
        for link, tensor in members:
            for key, value in groups.optimizer.state.get(tensor, {}).items():
                if value is not None and key not in known:
                    raise ValueError(
                        f"torch's state for {link.name} has {key!r}, but these options need only "
                        f"{sorted(known)}. If nothing reads it any more, delete it from the optimizer's state"
                    )


def _torch_state(
    groups: Groups, group: int, fresh: optim.OptimizerState, own: list[Any], steps: dict[str, int]
) -> dict[str, list[Any]]:
    """The torch optimizer's values for one group, as `with_named_state` takes them."""
    parts = {link.name: groups.optimizer.state.get(tensor, {}) for link, tensor in groups.members[group]}
    leaves = by_leaf(link for link, _ in groups.members[group])

    def value_of(key: str, path: Path, param: Any) -> Any:
        # The tensors of one leaf step alike, so the first speaks for all.
        first = parts[leaves[path][0].name].get(key)
        if first is None:
            return None
        if key in groups.scalar_keys:
            return float(first)
        shape = first.shape if groups.in_torch_layout else param.shape  # There, it may be factored.
        like = jax.ShapeDtypeStruct(shape, dtype_of(first))
        return host_leaf(path, leaves[path], lambda link: to_numpy(parts[link.name][key]), like)

    paths = groups.paths[group]
    named: dict[str, list[Any]] = {"step": [steps[leaves[path][0].name] for path in paths]}
    for key in (*fresh.slots, *fresh.scalars):
        named[key] = [value_of(key, path, param) for path, param in zip(paths, own, strict=True)]
    return named


def loaded_state(ported: Ported, params: PyTree, scheduler: Scheduler, count: int) -> optax.OptState:
    """Return the state with torch's values in it. `count` is the number of updates so far."""
    groups = ported.groups
    shapes = jax.eval_shape(lambda tree: groups.inward(by_keys(tree)), params)
    parts = ported.fresh_states(params)
    steps = groups.steps(max(count, 1))
    for g, state in enumerate(parts):
        fresh = states.core(state)
        own = groups.own(g, shapes)
        filled = optim.with_named_state(fresh, own, _torch_state(groups, g, fresh, own, steps), count=count)
        rate = groups.optimizer.param_groups[g]["lr"]  # transformers' Adafactor may have none.
        rate = fresh.lr if rate is None else jnp.array(float(rate), fresh.lr.dtype)
        if isinstance(state, schedules.PlateauState):
            fields = {
                name: jnp.array(getattr(scheduler, name), getattr(state, name).dtype)
                for name in PLATEAU_FIELDS
            }
            state = state._replace(**fields)
        parts[g] = states.with_core(state, filled._replace(lr=rate))
    return states.stored(groups, parts, params, ported.compact)
