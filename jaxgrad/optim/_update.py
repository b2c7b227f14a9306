"""The walk over the leaves and stacks in one `update` call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgrad._numerics import is_half, sharded_like, widen
from jaxgrad._params import Params
from jaxgrad.optim._apply import LeafStep, Options, RowReader
from jaxgrad.optim._hyper import Share, is_zero, largest_rate
from jaxgrad.optim._rule import Rule, Slots
from jaxgrad.optim._sparse import densify
from jaxgrad.optim._state import OptimizerState, Packing, stack, write_slots


class Update:
    def __init__(
        self,
        rule: Rule[Any],
        shares: list[Share],
        state: OptimizerState,
        params: Params,
        grads: list[Any],
        flags: list[Any],
        options: Options,
    ) -> None:
        self.rule, self.state, self.params, self.grads = rule, state, params, grads
        self.flags: list[Any] = [
            False if grad is None else flag for grad, flag in zip(grads, flags, strict=True)
        ]
        self.rows, self.rate = RowReader(state.step), largest_rate(shares)
        if any(isinstance(column, tuple) for column in state.scalars.values()):
            shares = [Share([i], share.values) for share in shares for i in share.members]
        self.steps: list[LeafStep] = []
        for share in shares:
            alone = len(share.members) == 1 and (len(params) > 1 or share.is_per_element)
            self.steps.append(LeafStep(rule, share, state, self.rows, options, alone=alone))
        self.step_of = {i: step for step in self.steps for i in step.share.members}

    def __call__(self, layout: Packing) -> tuple[optax.Updates, OptimizerState]:
        state, updates = self.state, dict[int, Array]()
        slots = {name: list(arrays) for name, arrays in layout.slots.items()}
        packed = {name: list(arrays) for name, arrays in state.packed.items()}
        for k, group in enumerate(layout.stacks):
            rows, new = self._mixed_stack(group, {name: arrays[k] for name, arrays in packed.items()})
            updates |= rows
            for name, array in new.items():
                packed[name][k] = array
        for i in range(len(self.params)):
            if i not in updates:
                own: Any = {name: arrays[i] for name, arrays in slots.items() if arrays[i] is not None}
                updates[i], new = self._leaf(i, own)
                for name, array in new.items():
                    slots[name][i] = array
        taken = _vector(self.flags or [False])
        return self.params.treedef.unflatten(updates[i] for i in range(len(updates))), OptimizerState(
            count=optax.safe_increment(state.count),
            lr=jnp.array(self.rate, state.lr.dtype),
            step=jnp.where(taken, optax.safe_increment(state.step), state.step),
            scalars={name: self._scalars(name, taken) for name in state.scalars},
            **write_slots(self.params, slots, packed),
        )

    def _scalars(self, name: str, taken: Array) -> Array | tuple[Array, ...]:
        old = self.state.scalars[name]
        if name not in self.rule.scalars:
            return old
        if len(self.steps) == 1 and not self.steps[0].alone:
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

    def _zeros(self, i: int) -> Array:
        param = self.params.leaves[i]
        return widen(
            jnp.zeros_like(param) if isinstance(param, Array) else jnp.zeros(param.shape, param.dtype)
        )

    def _dense(self, i: int) -> tuple[Array, Array | None]:
        if self.flags[i] is False:
            return self._zeros(i), None
        return densify(self.rule, self.grads[i], self.step_of[i].weight_decay, self.params.where(i, "grads"))

    def _reads(self, i: int) -> bool:
        may_be_rounded = self.params.name == "params" and is_half(self.params.leaves[i].dtype)
        return self.rule.reads_params or may_be_rounded or not is_zero(self.step_of[i].weight_decay)

    def _leaf(self, i: int, slots: Slots) -> tuple[Array, Slots]:
        param = self.params.leaves[i]
        if self.flags[i] is False or not param.size:
            return self._zeros(i), slots
        grad, touched = self._dense(i)
        mask = _both(None if self.flags[i] is True else self.flags[i], touched)
        return self.step_of[i](i, param.dtype, grad, param if self._reads(i) else None, slots, mask)

    def _mixed_stack(self, group: list[int], slots: Slots) -> tuple[dict[int, Array], Slots]:
        """A stack whose rows differ in their hyperparameters is stepped in parts."""
        parts: dict[LeafStep, list[int]] = {}
        for row, i in enumerate(group):
            parts.setdefault(self.step_of[i], []).append(row)
        if len(parts) == 1:
            return self._stack(group, slots)
        updates, pieces = dict[int, Array](), []
        for rows in parts.values():
            own = {name: stack([array[row] for row in rows]) for name, array in slots.items()}
            changes, new = self._stack([group[row] for row in rows], own)
            updates |= changes
            pieces += [(row, new, k) for k, row in enumerate(rows)]
        pieces.sort(key=lambda piece: piece[0])
        return updates, {name: stack([new[name][k] for _, new, k in pieces]) for name in slots}

    def _stack(self, group: list[int], slots: Slots) -> tuple[dict[int, Array], Slots]:
        flags = [self.flags[i] for i in group]
        if all(flag is False for flag in flags):
            return {i: self._zeros(i) for i in group}, slots
        grads, touched = zip(*map(self._dense, group), strict=True)
        first = self.params.leaves[group[0]]
        mask = None
        if not all(flag is True for flag in flags):
            mask = jnp.reshape(_vector(flags), (-1,) + (1,) * first.ndim)
        if any(t is not None for t in touched):
            mask = _both(
                mask, stack([jnp.broadcast_to(True if t is None else t, first.shape) for t in touched])
            )
        params = stack([self.params.leaves[i] for i in group]) if self._reads(group[0]) else None
        update, new = self.step_of[group[0]](group, first.dtype, stack(grads), params, slots, mask)
        return {i: sharded_like(self.rows(update, k), grads[k]) for k, i in enumerate(group)}, new


def _vector(flags: Sequence[Any]) -> Any:
    return np.array(flags) if all(isinstance(flag, bool) for flag in flags) else jnp.stack(flags)


def _both(*masks: Array | None) -> Array | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
