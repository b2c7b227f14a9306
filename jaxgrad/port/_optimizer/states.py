"""The state of a ported optimizer, which is a stored format: see docs/formats.md.

Each group's rule works on a list of its own leaves. The stored state spells those lists out as trees like the
parameters, with holes for the other groups' leaves. Both have the same arrays in the same order.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxgrad import optim, schedules
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.history import Handover
from jaxgrad._bridge.models import Path, PyTree, by_keys
from jaxgrad.port._optimizer.groups import Groups

GroupState = optim.OptimizerState | schedules.PlateauState


class CompactState(NamedTuple):
    """The layout of `compact=True`, whose size does not grow with the number of groups times the leaves."""

    groups: tuple[GroupState, ...]


def core(state: GroupState) -> optim.OptimizerState:
    return state.inner_state if isinstance(state, schedules.PlateauState) else state


def with_core(state: GroupState, new: optim.OptimizerState) -> GroupState:
    return state._replace(inner_state=new) if isinstance(state, schedules.PlateauState) else new


def _map_slots(fn: Callable[[str, Any], Any], state: GroupState) -> GroupState:
    slots = {key: fn(key, x) for key, x in core(state).slots.items()}
    return with_core(state, core(state)._replace(slots=slots))


def stored(groups: Groups, states: list[GroupState], params: PyTree, compact: bool) -> optax.OptState:
    if compact:
        return CompactState(tuple(states))
    structure = groups.tree_structure(params)
    rank = {path: i for i, path in enumerate(groups.order)}

    def as_tree(paths: list[Path], key: str, slots: list[Any]) -> PyTree:
        leaves = [optax.MaskedNode()] * len(rank)
        for path, slot in zip(paths, slots, strict=True):
            leaves[rank[path]] = slot
        return structure.unflatten(leaves)

    spelled_out = []
    for paths, state in zip(groups.paths, states, strict=True):
        spelled_out.append(_map_slots(functools.partial(as_tree, paths), state))
    if not groups.is_partitioned:
        return spelled_out[0]
    inner = {str(g): optax.MaskedState(state) for g, state in enumerate(spelled_out)}
    return optax.PartitionState(inner | {"frozen": optax.MaskedState(optax.EmptyState())})


def parts(state: optax.OptState) -> list[GroupState]:
    """Each group's state, as it is stored."""
    if isinstance(state, CompactState):
        return list(state.groups)
    if isinstance(state, GroupState):
        return [state]
    labels = getattr(state, "inner_states", {})
    if not labels or labels.keys() != {"frozen", *map(str, range(len(labels) - 1))}:
        raise ValueError("the state does not come from port.resume or port.from_torch")
    return [labels[str(g)].inner_state for g in range(len(labels) - 1)]


def _checksum(params: PyTree) -> int:
    """Return a checksum of this process's part of the weights."""
    total = 0
    for leaf in jax.tree.leaves(params):
        shards = [leaf]
        if isinstance(leaf, jax.Array):
            shards = [shard.data for shard in leaf.addressable_shards]
        for shard in shards:
            total = zlib.crc32(np.ascontiguousarray(shard).reshape(-1).view(np.uint8).data, total)
    return total


def handover(state: optax.OptState, params: PyTree) -> Handover:
    """Return what `History` keeps of this state and these weights."""
    steps = np.concatenate([on_host(core(part).step) for part in parts(state)])
    return Handover(int(steps.max()), int(steps.sum()), _checksum(params))


def with_parts(state: optax.OptState, new: list[GroupState]) -> optax.OptState:
    if isinstance(state, CompactState):
        return CompactState(tuple(new))
    if isinstance(state, GroupState):
        return new[0]
    return state._replace(
        inner_states=state.inner_states | {str(g): optax.MaskedState(x) for g, x in enumerate(new)}
    )


OTHER_GROUPS = "the state does not come from porting this optimizer: its groups differ"


def is_for(state: GroupState, paths: list[Path], is_compact: bool) -> bool:
    """Whether a group's state is for these leaves. A compact one has no names, so only their number tells."""
    if len(core(state).step) != max(len(paths), 1):
        return False
    return is_compact or all(by_keys(tree).keys() <= set(paths) for tree in core(state).slots.values())


def as_lists(state: GroupState, paths: list[Path], like: GroupState | None = None) -> GroupState:
    """A group's state as its rule takes it. `like` has such lists already, which saves visiting the holes."""

    def as_list(key: str, tree: PyTree) -> list[Any]:
        if like is not None and key in core(like).slots:
            structure: Any = jax.tree.structure(core(like).slots[key])
            leaves = jax.tree.leaves(tree)
            if structure.num_leaves == len(leaves):
                return structure.unflatten(leaves)
        found = by_keys(tree)
        if not found.keys() <= set(paths):
            raise ValueError(OTHER_GROUPS)
        return [found.get(path) for path in paths]

    return _map_slots(as_list, state)


def shaped_like(new: GroupState, old: GroupState) -> GroupState:
    return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
