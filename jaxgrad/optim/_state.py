"""The optimizers' state, which is a stored format: see docs/formats.md before changing anything here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgrad._numerics import sharded_like
from jaxgrad._params import Params

PACKING_LIMIT = 4096
"""With `foreach=True`, leaves of at most this many elements are stacked with their like."""


class OptimizerState(NamedTuple):
    """The state of every optimizer in `jaxgrad.optim`. `named_state` reads it parameter by parameter.

    Attributes:
        count: The number of `update` calls so far, which is what schedules see.
        lr: The rate of the latest update; before the first, the rate of the first. Of several, the largest.
        step: Each parameter's own number of steps, in the order of `jax.tree.leaves(params)`.
        scalars: Further numbers per parameter, likewise. One that varies by element is a tuple of arrays.
        slots: For each of torch's state keys a tree like `params`, with None for a leaf that is in `packed`
            or does not have that state.
        packed: For each of those keys, the stacks of small leaves of one shape and dtype.
    """

    count: Array  # type: ignore[assignment]
    lr: Array
    step: Array
    scalars: dict[str, Any]
    slots: dict[str, Any]
    packed: dict[str, tuple[Array, ...]]


def group_alike(params: Params, indices: Iterable[int]) -> list[list[int]]:
    """The non-empty leaves among `indices`, grouped by shape and dtype, in order of first appearance."""
    groups: dict[Any, list[int]] = {}
    for i in indices:
        if params.leaves[i].size:
            groups.setdefault((params.leaves[i].shape, params.leaves[i].dtype), []).append(i)
    return list(groups.values())


def plan_stacks(params: Params) -> list[list[int]]:
    small = (i for i, leaf in enumerate(params.leaves) if leaf.size <= PACKING_LIMIT)
    return [group for group in group_alike(params, small) if len(group) > 1]


class Packing(NamedTuple):
    """A state, lined up with its parameters."""

    slots: dict[str, list[Array | None]]
    stacks: list[list[int]]


def read_layout(state: OptimizerState, params: Params) -> Packing:
    """The layout is read off the state, so any state works with or without `foreach`."""
    if state.step.shape != (max(len(params), 1),):
        hint = "" if params.name == "params" else "; with missing gradients, params must be given"
        raise ValueError(
            f"the state is for {len(state.step)} leaves, but {params.name} has {len(params)}{hint}"
        )
    slots = {name: params.line_up(f"state.slots[{name!r}]", tree) for name, tree in state.slots.items()}
    stacks: list[list[int]] = []
    for name, arrays in state.packed.items():
        stacks = group_alike(params, (i for i, slot in enumerate(slots[name]) if slot is None))
        expected = [(len(stack), *params.leaves[stack[0]].shape) for stack in stacks]
        if [array.shape for array in arrays] != expected:
            raise ValueError(
                f"state.packed[{name!r}] has shapes {[array.shape for array in arrays]}, "
                f"but {params.name} needs {expected}"
            )
    return Packing(slots, stacks)


def write_slots(
    params: Params, slots: Mapping[str, Sequence[Any]], packed: Mapping[str, Sequence[Array]]
) -> dict[str, Any]:
    """The fields `slots` and `packed` of a state."""
    return {
        "slots": {name: params.treedef.unflatten(leaves) for name, leaves in slots.items()},
        "packed": {name: tuple(arrays) for name, arrays in packed.items() if arrays},
    }


def stack(arrays: Sequence[Array]) -> Array:
    """Stack arrays of one shape. The first one's sharding is the stack's."""
    return jnp.stack([sharded_like(array, arrays[0]) for array in arrays])
