"""The walk over the leaves and stacks in one `update` call.

Parameters are known here by their position in `jax.tree.leaves(params)`. A stack is a list of such positions,
whose state `foreach=True` has packed into one array. `LeafStep` does the arithmetic for a leaf or a stack.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental.sparse import BCOO

from jaxgrad._numerics import is_half, sharded_like
from jaxgrad._params import Params
from jaxgrad.optim._apply import LeafStep, Options, RowReader
from jaxgrad.optim._hyper import Share, is_zero, largest_rate
from jaxgrad.optim._rule import Rule, Slots
from jaxgrad.optim._sparse import densify
from jaxgrad.optim._state import OptimizerState, Packing, stack, write_slots
from jaxgrad.optim._update_dtype import update_dtype


class Update:
    """One call of an optimizer's `update`. Calling this object returns the updates and the new state."""

    def __init__(
        self,
        rule: Rule[Any],
        shares: list[Share],
        state: OptimizerState,
        params: Params,
        grads: list[Array | BCOO | None],
        flags: list[Array | bool],
        options: Options,
        packing: Packing,
    ) -> None:
        self.rule = rule
        self.state = state
        self.params = params
        self.grads = grads
        self.options = options
        self.packing = packing
        self.rows = RowReader(state.step)
        self.rate = largest_rate(shares)
        # Whether each parameter takes a step. One without a gradient does not.
        self.flags = [False if grad is None else flag for grad, flag in zip(grads, flags, strict=True)]

        if any(isinstance(column, tuple) for column in state.scalars.values()):
            # Scalars that vary by element form no vector, so each parameter is prepared by itself.
            shares = [Share([i], share.values) for share in shares for i in share.members]
        self.steps: list[LeafStep] = []
        self.step_of: dict[int, LeafStep] = {}
        for share in shares:
            # A parameter with hyperparameters of its own needs no vector over all parameters.
            alone = len(share.members) == 1 and (len(params) > 1 or share.is_per_element)
            step = LeafStep(rule, share, state, self.rows, options, alone=alone)
            self.steps.append(step)
            self.step_of.update(dict.fromkeys(share.members, step))

    def __call__(self) -> tuple[optax.Updates, OptimizerState]:
        stacked_updates, packed = self._step_stacks()
        slots = {name: list(arrays) for name, arrays in self.packing.slots.items()}
        updates = []
        for i in range(len(self.params)):
            if i in stacked_updates:
                updates.append(stacked_updates[i])
                continue
            update, new_slots = self._leaf(i, self._slots_of(i))
            updates.append(update)
            for name, array in new_slots.items():
                slots[name][i] = array

        # The vectors of a state without parameters still have one entry.
        taken = _vector(self.flags or [False])
        state = OptimizerState(
            count=optax.safe_increment(self.state.count),
            lr=jnp.array(self.rate, self.state.lr.dtype),
            step=jnp.where(taken, optax.safe_increment(self.state.step), self.state.step),
            scalars={name: self._scalars(name, taken) for name in self.state.scalars},
            **write_slots(self.params, slots, packed),
        )
        return self.params.treedef.unflatten(updates), state

    def _step_stacks(self) -> tuple[dict[int, Array], dict[str, list[Array]]]:
        """Return the updates of the packed parameters by position, and the new packed state."""
        updates: dict[int, Array] = {}
        packed = {name: list(arrays) for name, arrays in self.state.packed.items()}
        for k, group in enumerate(self.packing.stacks):
            old_slots = {name: arrays[k] for name, arrays in packed.items()}
            rows, new_slots = self._mixed_stack(group, old_slots)
            updates |= rows
            for name, array in new_slots.items():
                packed[name][k] = array
        return updates, packed

    def _slots_of(self, i: int) -> Slots:
        slots = {}
        for name, arrays in self.packing.slots.items():
            array = arrays[i]
            if array is not None:
                slots[name] = array
        return slots

    def _scalars(self, name: str, taken: Array) -> Array | tuple[Array, ...]:
        """Return the new values of one of the state's scalars, for all parameters."""
        old = self.state.scalars[name]
        if name not in self.rule.scalars:  # Another rule has made this state.
            return old
        if len(self.steps) == 1 and not self.steps[0].alone:  # All are in one vector already.
            return jnp.where(taken, self.steps[0].prepared(self.state.lr.dtype).scalars[name], old)
        column = []
        for i, step in sorted(self.step_of.items()):
            new = jnp.asarray(step.prepared(self.state.lr.dtype).scalars[name], self.state.lr.dtype)
            if new.ndim and not step.alone:
                new = new[i]
            shape = old[i].shape if isinstance(old, tuple) else ()
            if np.broadcast_shapes(new.shape, shape) != shape:
                raise ValueError(
                    f"{self.rule.name}'s {name} varies by element for {self.params.where(i)}, but not in the "
                    "state: make the state with this optimizer's init"
                )
            column.append(jnp.where(self.flags[i], new, old[i]))
        return tuple(column) if isinstance(old, tuple) else jnp.stack(column)

    def _update_dtype(self, i: int) -> np.dtype:
        return update_dtype(self.grads[i], self.params.leaves[i].dtype)

    def _zeros(self, i: int) -> Array:
        param = self.params.leaves[i]
        if isinstance(param, BCOO):
            return jnp.zeros(param.shape, self._update_dtype(i))
        return jnp.zeros_like(param, self._update_dtype(i))

    def _dense(self, i: int) -> tuple[Array, Array | None]:
        """Return a dense gradient, and a mask of the elements to step, or None for all."""
        grad = self.grads[i]
        if grad is None or self.flags[i] is False:
            return self._zeros(i), None
        return densify(self.rule, grad, self.step_of[i].weight_decay, self.params.where(i, "grads"))

    def _reads_param(self, i: int) -> bool:
        # If the caller has passed no params, the gradients stand in for them, to give the shapes.
        has_weights = self.params.name == "params"
        may_be_rounded = has_weights and is_half(self.params.leaves[i].dtype)
        return self.rule.reads_params or may_be_rounded or not is_zero(self.step_of[i].weight_decay)

    def _leaf(self, i: int, slots: Slots) -> tuple[Array, Slots]:
        param = self.params.leaves[i]
        flag = self.flags[i]
        if flag is False or not param.size:
            return self._zeros(i), slots
        grad, mask = self._dense(i)
        if flag is not True:
            mask = _both(flag, mask)
        weights = param if self._reads_param(i) else None
        return self.step_of[i](i, param.dtype, self._update_dtype(i), grad, weights, slots, mask)

    def _mixed_stack(self, group: list[int], slots: Slots) -> tuple[dict[int, Array], Slots]:
        """A stack whose rows differ in their hyperparameters or gradients' dtypes is stepped in parts."""
        parts: dict[tuple[LeafStep, np.dtype], list[int]] = {}
        for row, i in enumerate(group):
            parts.setdefault((self.step_of[i], self._update_dtype(i)), []).append(row)
        if len(parts) == 1:
            return self._stack(group, slots)

        updates: dict[int, Array] = {}
        new_rows: dict[str, dict[int, Array]] = {name: {} for name in slots}
        for rows in parts.values():
            part_slots = {name: _stack_of_rows(array, rows) for name, array in slots.items()}
            part_updates, part_slots = self._stack([group[row] for row in rows], part_slots)
            updates |= part_updates
            for name, array in part_slots.items():
                for k, row in enumerate(rows):
                    new_rows[name][row] = array[k]
        return updates, {name: _stack_of_rows(new_rows[name], range(len(group))) for name in slots}

    def _stack(self, group: list[int], slots: Slots) -> tuple[dict[int, Array], Slots]:
        if all(self.flags[i] is False for i in group):
            return {i: self._zeros(i) for i in group}, slots
        first = group[0]
        grads, touched = zip(*map(self._dense, group), strict=True)
        mask = self._mask_of_stack(group, touched)
        weights = None
        if self._reads_param(first):
            weights = stack([self.params.leaves[i] for i in group])
        dtypes = self.params.leaves[first].dtype, self._update_dtype(first)
        update, new = self.step_of[first](group, *dtypes, stack(grads), weights, slots, mask)
        return {i: sharded_like(self.rows(update, k), grads[k]) for k, i in enumerate(group)}, new

    def _mask_of_stack(self, group: list[int], touched: Sequence[Array | None]) -> Array | None:
        """Return the elements of a stack that take a step, or None for all."""
        shape = self.params.leaves[group[0]].shape
        mask = None
        if any(elements is not None for elements in touched):
            mask = stack([jnp.broadcast_to(True if x is None else x, shape) for x in touched])
        flags = [self.flags[i] for i in group]
        if any(flag is not True for flag in flags):
            mask = _both(jnp.reshape(_vector(flags), (-1,) + (1,) * len(shape)), mask)
        return mask


def _stack_of_rows(rows: Array | dict[int, Array], chosen: Sequence[int]) -> Array:
    return stack([rows[row] for row in chosen])


def _vector(flags: Sequence[Any]) -> Any:
    """Return the flags as one array, which stays a constant if none of them is traced."""
    if all(isinstance(flag, bool) for flag in flags):
        return np.array(flags)
    return jnp.stack(flags)


def _both(mask: Array, other: Array | None) -> Array:
    return mask if other is None else jnp.logical_and(mask, other)
