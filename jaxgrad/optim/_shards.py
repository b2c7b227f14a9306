"""Stepping one shard of a parameter with a rule that has to see the whole."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgrad._mesh_axes import split_over
from jaxgrad.optim._rule import Change, Leaf, Rule, Slots


def on_whole_arrays(rule: Rule[Any], h: Any, leaf: Leaf, axis_name: Any, axis: int) -> tuple[Change, Slots]:
    """`rule.step` on the gathered leaf, of which this device keeps its own part."""
    names = split_over(leaf.grad, axis_name)
    if not names:
        return rule.step(h, leaf)
    local = leaf.grad.shape
    if not -len(local) <= axis < len(local):
        raise ValueError(f"shard_axis is {axis}, but a shard along {names} has the shape {local}")
    count = lax.axis_size(names)
    whole = list(local)
    whole[axis] *= count

    def split_axis(name: str) -> int | None:
        """A slot that has lost the axis which is split is the same on every device."""
        slot = rule.slots[name]
        sizes = zip(slot.shape_for(local), slot.shape_for(tuple(whole)), strict=True)
        return next((i for i, (own, of_all) in enumerate(sizes) if own != of_all), None)

    def gathered(x: Array, at: int | None) -> Array:
        if at is None:
            return x
        # A state that was made from the shapes alone does not yet vary.
        x = x + jnp.zeros_like(leaf.grad, shape=())
        return lax.all_gather(x, names, axis=at % x.ndim, tiled=True, to="invarying")

    def own_part(x: Array, at: int | None) -> Array:
        if at is None:
            return x
        size = x.shape[at] // count
        return lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, at % x.ndim)

    state = {name: gathered(x, split_axis(name)) for name, x in leaf.state.items() if name in rule.slots}
    param = gathered(leaf.param, axis) if rule.reads_params else None
    update, new = rule.step(
        h, dataclasses.replace(leaf, grad=gathered(leaf.grad, axis), state=state, _param=param)
    )
    # A slot that came in varying has to leave so, or it could not be a loop's carry.
    new = {name: x + jnp.zeros_like(leaf.state[name], shape=()) for name, x in new.items()}
    update = jax.tree.map(lambda term: own_part(term, axis), update)
    return update, {name: own_part(x, split_axis(name)) for name, x in new.items()}
