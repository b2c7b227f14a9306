"""Applying a rule to one array, be it a parameter or a stack of them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._numerics import working_dtype
from jaxgrad.optim._arithmetic import shrinkage
from jaxgrad.optim._hyper import Share, is_zero
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slots
from jaxgrad.optim._shards import on_whole_arrays
from jaxgrad.optim._state import OptimizerState


class RowReader:
    """Indexing, in a form that lets XLA compile one kernel for all leaves of one shape.

    A constant index would be built into each leaf's kernel, making them all different and compilation
    several times as slow. So it is read from a small array, at a position that is 0 but not known to be.
    """

    def __init__(self, steps: Array) -> None:
        self._steps = steps

    def __call__(self, array: Array | tuple[Array, ...], index: int) -> Array:
        if isinstance(array, tuple) or not isinstance(self._steps, jax.core.Tracer):
            return array[index]
        return _take(array, _take(np.array([index, -1], np.int32), self._zero))

    def tied(self, update: Array, index: int) -> Array:
        """`update`, in a form that lets XLA merge the kernels of leaves of one size on a GPU.

        It merges only those that read a common array, so each reads a factor of 1 from the step counts.
        Elsewhere that is a constant, and compiles to nothing.
        """
        if not isinstance(self._steps, jax.core.Tracer):
            return update
        return update * jax.lax.index_in_dim(self._ones, index, keepdims=False).astype(update.dtype)

    @functools.cached_property
    def _ones(self) -> Array:
        return jax.lax.platform_dependent(
            self._steps, cuda=lambda steps: steps >= 0, default=lambda steps: jnp.ones_like(steps, bool)
        )

    @functools.cached_property
    def _zero(self) -> Array:
        return jnp.minimum(self._steps[0], 0)


def _take(array: Any, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


class _Prepared(NamedTuple):
    coefficients: Any
    """What the rule's `step` gets."""
    scalars: Mapping[str, Number]
    weight_decay: Number
    shrinkage: Number
    step: Array


class LeafStep:
    """One `update` call, for parameters that share their hyperparameters.

    What the rule prepares is a vector over all parameters, unless this is for one parameter `alone`. Then it
    broadcasts to that parameter.
    """

    def __init__(
        self,
        rule: Rule[Any],
        share: Share,
        state: OptimizerState,
        rows: RowReader,
        *,
        maximize: bool,
        alone: bool,
        axis_name: Any,
    ) -> None:
        self.axis_name = axis_name
        self.rule, self.share, self.maximize, self.alone, self._rows = rule, share, maximize, alone, rows
        self.weight_decay = share.values["weight_decay"]
        self._step, self._scalars = state.step, state.scalars
        if alone:
            self._step = rows(state.step, share.members[0])
            self._scalars = {name: rows(column, share.members[0]) for name, column in state.scalars.items()}
        self.prepared = functools.cache(self._prepare)

    def _prepare(self, dtype: np.dtype) -> _Prepared:
        step, values = self._step.astype(float) + 1, self.share.values
        coefficients, scalars = self.rule.filled(values), dict[str, Number]()
        if self.rule.prepare is not None:
            old = {name: jnp.asarray(column, float) for name, column in self._scalars.items()}
            coefficients, new = self.rule.prepare(coefficients, Counters(step, old, dtype))
            if new.keys() != self.rule.scalars.keys():
                raise ValueError(
                    f"{self.rule.name}'s prepare returned the scalars {sorted(new)}, "
                    f"but its rule has {sorted(self.rule.scalars)}"
                )
            scalars.update(new)
        shrinks = self.rule.decay == "decoupled" and not is_zero(self.weight_decay)
        change = shrinkage(values["lr"] * self.weight_decay, dtype) if shrinks else 0.0
        return jax.tree.map(
            lambda x: x.astype(dtype) if isinstance(x, Array) and x.dtype != bool else x,
            _Prepared(coefficients, scalars, self.weight_decay, change, step),
        )

    def __call__(
        self,
        index: int | list[int],
        dtype: np.dtype,
        grad: Array,
        param: Array | None,
        slots: Slots,
        mask: Array | None,
    ) -> tuple[Array, Slots]:
        """The update and the new slots of the parameters at `index`. Outside `mask` nothing changes."""

        def select(value: Any) -> Any:
            if self.alone or not np.ndim(value):
                return value
            if isinstance(index, int):
                return self._rows(value, index)
            return jax.lax.expand_dims(value[np.array(index)], range(1, grad.ndim))

        wide = working_dtype(dtype)
        prepared = self.prepared(jnp.finfo(wide).dtype)
        reads_a_vector = not self.alone and any(map(np.ndim, jax.tree.leaves(prepared.coefficients)))
        prepared = prepared._replace(coefficients=jax.tree.map(select, prepared.coefficients))
        real = functools.partial(self._real, prepared, lambda: select(prepared.step), dtype)
        grad = grad.astype(wide)
        param = None if param is None else param.astype(wide)
        if mask is not None:
            # Also before the rule, or a NaN that is masked afterwards would still spoil derivatives.
            grad = jnp.where(mask, grad, 0)
        if wide.kind == "c":
            # torch steps the two parts as real parameters, and its gradients are the conjugates of JAX's.
            arrays = (grad.conj(), param, slots)
            parts = [real(*jax.tree.map(part, arrays)) for part in (jnp.real, jnp.imag)]
            update, new = jax.tree.map(jax.lax.complex, *parts)
        else:
            update, new = real(grad, param, slots)
        new = {name: new[name].astype(old.dtype) if name in new else old for name, old in slots.items()}
        if isinstance(index, int) and not reads_a_vector:
            update = self._rows.tied(update, index)
        if mask is not None:
            update = jnp.where(mask, update, 0)
            new = {name: jnp.where(mask, new[name], old) for name, old in slots.items()}
        return update.astype(dtype), new

    def _real(
        self,
        prepared: _Prepared,
        step: Callable[[], Array],
        dtype: np.dtype,
        grad: Array,
        param: Any,
        slots: Slots,
    ) -> tuple[Array, Slots]:
        rule, decays = self.rule, not is_zero(self.weight_decay)
        storage = next(iter(slots.values()), grad).dtype
        state = {name: slot.astype(grad.dtype) for name, slot in slots.items()}
        if self.maximize:
            grad = -grad
        if decays and rule.decay == "coupled":
            grad = grad + prepared.weight_decay * param
        leaf = Leaf(grad, state, dtype, param if rule.reads_params else None, step, storage)
        if self.axis_name is None:
            result = rule.step(prepared.coefficients, leaf)
        else:
            shard_axis = int(self.share.values["shard_axis"])
            result = on_whole_arrays(rule, prepared.coefficients, leaf, self.axis_name, shard_axis)
        update, new = _checked(rule, leaf, result)
        if decays and rule.decay == "decoupled":
            update = update + prepared.shrinkage * param
        return update, new


def _checked(rule: Rule[Any], leaf: Leaf, result: Any) -> tuple[Array, Slots]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"{rule.name}'s step must return the change and a dict of the new slots")
    update, new = result
    if jnp.shape(update) != leaf.grad.shape:
        raise ValueError(
            f"{rule.name}'s step returned a change of shape {jnp.shape(update)} for one of {leaf.grad.shape}"
        )
    # A state that another rule made may have more slots, which stay as they are.
    expected = {name: slot.shape for name, slot in leaf.state.items() if name in rule.slots}
    returned = {name: jnp.shape(slot) for name, slot in new.items()}
    if returned != expected:
        raise ValueError(f"{rule.name}'s step returned the slots {returned}, but its rule has {expected}")
    return update, dict(new)
