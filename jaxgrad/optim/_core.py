"""From a rule for one leaf to an optax transformation of a whole pytree."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgrad._numerics import sharded_like, standard_promotion
from jaxgrad._params import Params
from jaxgrad.optim._apply import Step
from jaxgrad.optim._hyper import evaluate, is_zero
from jaxgrad.optim._init import checked_dtype, init_state
from jaxgrad.optim._rule import Rule, Values
from jaxgrad.optim._sparse import densify
from jaxgrad.optim._state import Layout, OptimizerState, read_layout, stack, write_slots

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def build(
    rule: Rule,
    hyper: Mapping[str, Any],
    *,
    maximize: bool,
    foreach: bool | None,
    state_dtype: Any,
    decoupled: bool = False,
) -> Optimizer:
    """The transformation for `rule`. The core applies `hyper["weight_decay"]`, `decoupled` or not."""
    storage = checked_dtype(state_dtype)
    needs_params = rule.reads_params or not is_zero(hyper.get("weight_decay", 0))

    @standard_promotion
    def init(params: optax.Params) -> OptimizerState:
        return init_state(rule, hyper, Params(params), storage, bool(foreach))

    @standard_promotion
    def update(
        updates: optax.Updates,
        state: OptimizerState,
        params: optax.Params | None = None,
        *,
        active: Any = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, OptimizerState]:
        if params is None and needs_params:
            reason = "it reads them" if rule.reads_params else "it has weight_decay"
            raise ValueError(f"{rule.name} needs params, since {reason}: call update(grads, state, params)")
        flat = Params(updates, "grads") if params is None else Params(params)
        layout = _checked_layout(rule, state, flat)
        step = Step(rule, evaluate(hyper, state.count), state.step, state.scalars, maximize, decoupled)
        run = _Update(step, flat, flat.gradients(updates), flat.flags(active), needs_params)
        return run(state, layout)

    return Optimizer(init, update)


def _checked_layout(rule: Rule, state: OptimizerState, params: Params) -> Layout:
    if not isinstance(state, OptimizerState):
        raise TypeError(f"state must come from {rule.name}'s init, got {type(state).__name__}")
    missing = [name for name in (*rule.slots, *rule.scalars) if name not in state.slots | state.scalars]
    if missing:
        raise ValueError(f"state has no {missing[0]!r}: it comes from another optimizer, or other options")
    layout = read_layout(state, params)
    for name, slot in rule.slots.items():
        for i, (array, param) in enumerate(zip(layout.slots[name], params.leaves, strict=True)):
            if not param.size or not slot.wanted(param.ndim) or (array is None and layout.stacks):
                continue
            shape = list(param.shape)
            if slot.axis is not None:
                shape[slot.axis] = 1
            if array is None or array.shape != tuple(shape):
                raise ValueError(
                    f"{params.where(i)} has shape {param.shape}, "
                    f"but its {name} in the state has {getattr(array, 'shape', None)}"
                )
    return layout


class _Update:
    """The walk over the leaves and stacks in one `update` call."""

    def __init__(
        self, step: Step, params: Params, grads: list[Any], flags: list[Any], needs_params: bool
    ) -> None:
        self.step, self.params, self.grads, self.needs_params = step, params, grads, needs_params
        self.flags: list[Any] = [
            False if grad is None else flag for grad, flag in zip(grads, flags, strict=True)
        ]

    def __call__(self, state: OptimizerState, layout: Layout) -> tuple[optax.Updates, OptimizerState]:
        updates: list[Any] = [None] * len(self.params)
        slots = {name: list(arrays) for name, arrays in layout.slots.items()}
        packed = {name: list(arrays) for name, arrays in state.packed.items()}
        for k, group in enumerate(layout.stacks):
            rows, new = self._stack(group, {name: arrays[k] for name, arrays in packed.items()})
            for i, row in zip(group, rows, strict=True):
                updates[i] = row
            for name, array in new.items():
                packed[name][k] = array
        for i, done in enumerate(updates):
            if done is None:
                own = {name: arrays[i] for name, arrays in slots.items() if arrays[i] is not None}
                updates[i], new = self._leaf(i, own)
                for name, array in new.items():
                    slots[name][i] = array
        taken = _vector(self.flags or [False])
        numbers = self.step.numbers(state.lr.dtype) if state.scalars else {}
        return self.params.treedef.unflatten(updates), OptimizerState(
            count=optax.safe_increment(state.count),
            lr=jnp.array(self.step.hyper["lr"], state.lr.dtype),
            step=jnp.where(taken, optax.safe_increment(state.step), state.step),
            scalars={name: jnp.where(taken, numbers[name], old) for name, old in state.scalars.items()},
            **write_slots(self.params, slots, packed),
        )

    def _zeros(self, i: int) -> Array:
        param = self.params.leaves[i]
        return jnp.zeros_like(param) if isinstance(param, Array) else jnp.zeros(param.shape, param.dtype)

    def _dense(self, i: int) -> tuple[Array, Array | None]:
        if self.flags[i] is False:
            return self._zeros(i), None
        decay = self.step.hyper.get("weight_decay", 0)
        return densify(self.step.rule, self.grads[i], decay, self.params.where(i, "grads"))

    def _leaf(self, i: int, slots: Values) -> tuple[Array, Values]:
        param = self.params.leaves[i]
        if self.flags[i] is False or not param.size:
            return self._zeros(i), {}
        grad, touched = self._dense(i)
        mask = _both(None if self.flags[i] is True else self.flags[i], touched)
        return self.step(i, param.dtype, grad, param if self.needs_params else None, slots, mask)

    def _stack(self, group: list[int], slots: Values) -> tuple[Sequence[Array], Values]:
        flags = [self.flags[i] for i in group]
        if all(flag is False for flag in flags):
            return [self._zeros(i) for i in group], {}
        grads, touched = zip(*map(self._dense, group), strict=True)
        first = self.params.leaves[group[0]]
        mask = None
        if not all(flag is True for flag in flags):
            mask = jnp.reshape(_vector(flags), (-1,) + (1,) * first.ndim)
        if any(t is not None for t in touched):
            mask = _both(
                mask, stack([jnp.broadcast_to(True if t is None else t, first.shape) for t in touched])
            )
        params = stack([self.params.leaves[i] for i in group]) if self.needs_params else None
        update, new = self.step(group, first.dtype, stack(grads), params, slots, mask)
        return [sharded_like(self.step.row(update, k), grad) for k, grad in enumerate(grads)], new


def _vector(flags: Sequence[Any]) -> Any:
    return np.array(flags) if all(isinstance(flag, bool) for flag in flags) else jnp.stack(flags)


def _both(*masks: Array | None) -> Array | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
