"""Applying a rule to one array, be it a parameter or a stack of them.

A step has two parts. `Rule.prepare` runs once for all parameters that share their hyperparameters, on vectors
with one entry for each, and gives coefficients such as the bias corrections. `Rule.step` then runs for each
array, with its own entry of those vectors. For `adamw` on a bfloat16 weight, `LeafStep` does this around it:

1. It widens the gradient, the weight and the state to float32.
2. It calls the rule, and adds the weight decay to the change.
3. It rounds the new state to bfloat16, and the update to its gradient's dtype.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._numerics import is_half, narrow_value, working_dtype
from jaxgrad.optim._arithmetic import shrinkage
from jaxgrad.optim._hyper import Share, is_zero
from jaxgrad.optim._rule import Counters, Leaf, Number, Rule, Slots
from jaxgrad.optim._shards import on_whole_arrays
from jaxgrad.optim._state import OptimizerState
from jaxgrad.optim._update_dtype import cast_update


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
        return _take(array, self.position(index))

    def position(self, index: int) -> Any:
        if not isinstance(self._steps, jax.core.Tracer):
            return index
        return _take(np.array([index, -1], np.int32), self._zero)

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


class Options(NamedTuple):
    """The arguments of `from_rule` that are no hyperparameters."""

    maximize: bool
    fused: bool
    state_dtype: np.dtype | None
    axis_name: Any


class _Prepared(NamedTuple):
    coefficients: Any
    """What the rule's `step` gets."""
    scalars: Mapping[str, Number]
    weight_decay: Number
    shrinkage: Number
    step: Array


def _is_compiling() -> bool:
    """Whether operations go into a program, as under `jit` or `scan`, and are not run one by one."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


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
        options: Options,
        *,
        alone: bool,
    ) -> None:
        self.rule, self.share, self.options, self.alone, self._rows = rule, share, options, alone, rows
        self.weight_decay = share.values["weight_decay"]
        self._step, self._scalars = state.step, state.scalars
        if alone:
            self._step = rows(state.step, share.members[0])
            self._scalars = {name: rows(column, share.members[0]) for name, column in state.scalars.items()}
        self.prepared = functools.cache(self._prepare)
        # Under `jit`, the rule is then traced and lowered once for each shape, and not for each leaf.
        is_shared = len(share.members) > 1 and _is_compiling()
        self._arithmetic = jax.jit(self._on_array, static_argnums=(0, 1)) if is_shared else self._on_array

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
        update_dtype: np.dtype,
        grad: Array,
        param: Array | None,
        slots: Slots,
        mask: Array | None,
    ) -> tuple[Array, Slots]:
        """The update and the new slots of the parameters at `index`. Outside `mask` nothing changes."""
        # This comes first, since the result is cached and so must not be made inside the inner `jit`.
        prepared = self.prepared(jnp.finfo(working_dtype(dtype)).dtype)
        reads_a_vector = not self.alone and any(map(np.ndim, jax.tree.leaves(prepared.coefficients)))
        position = np.array(index, np.int32) if isinstance(index, list) else self._rows.position(index)
        update, new = self._arithmetic(dtype, update_dtype, position, grad, param, slots, mask)
        if isinstance(index, int) and not reads_a_vector:
            update = self._rows.tied(update, index)
        return update, new

    def _on_array(
        self,
        dtype: np.dtype,
        update_dtype: np.dtype,
        position: Any,
        grad: Array,
        param: Array | None,
        slots: Slots,
        mask: Array | None,
    ) -> tuple[Array, Slots]:
        """`dtype` is the parameter's. The step is computed in float32 or wider."""

        def select(value: Any) -> Any:
            if self.alone or not np.ndim(value):
                return value
            if not np.ndim(position):
                return _take(value, position)
            return jax.lax.expand_dims(value[position], range(1, grad.ndim))

        wide = working_dtype(dtype)
        prepared = self.prepared(jnp.finfo(wide).dtype)
        prepared = prepared._replace(coefficients=jax.tree.map(select, prepared.coefficients))
        real = functools.partial(self._real, prepared, lambda: select(prepared.step), dtype)
        if grad.dtype != dtype:  # torch's gradient always has its parameter's dtype.
            grad = narrow_value(grad.astype(wide), self._roundings(dtype, wide, slots)[1])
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
        if mask is not None:
            update = jnp.where(mask, update, 0)
            new = {name: jnp.where(mask, new[name], old) for name, old in slots.items()}
        return cast_update(update.astype(wide), update_dtype, param), new

    def _roundings(self, dtype: np.dtype, wide: np.dtype, slots: Slots) -> tuple[np.dtype, np.dtype]:
        """The dtype that the state is rounded to during a step, and that for all other results."""
        if self.options.fused:
            return wide, wide
        storage = next((slot.dtype for slot in slots.values()), self.options.state_dtype or dtype)
        return storage, dtype if storage == dtype and is_half(dtype) else wide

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
        storage, rounds_to = self._roundings(dtype, grad.dtype, slots)
        state = {name: slot.astype(grad.dtype) for name, slot in slots.items()}
        if self.options.maximize:
            grad = -grad
        if decays and rule.decay == "coupled":
            grad = narrow_value(grad + prepared.weight_decay * param, rounds_to)
        leaf = Leaf(grad, state, dtype, param if rule.reads_params else None, step, storage, rounds_to)
        if self.options.axis_name is None:
            result = rule.step(prepared.coefficients, leaf)
        else:
            shard_axis = int(self.share.values["shard_axis"])
            result = on_whole_arrays(rule, prepared.coefficients, leaf, self.options.axis_name, shard_axis)
        terms, new = _checked(rule, leaf, result)
        if decays and rule.decay == "decoupled":
            # torch multiplies, which keeps an infinite weight. Adding its own negative would give NaN.
            terms.insert(
                0, prepared.shrinkage * jax.lax.select(jax.lax.is_finite(param), param, jnp.zeros_like(param))
            )
        # Without the weights, the terms cannot be rounded where torch adds them to those one by one.
        if len(terms) == 1 or not is_half(rounds_to) or param is None:
            return functools.reduce(jnp.add, terms), new
        return _landing_as_in_torch(leaf, param, terms), new


def _landing_as_in_torch(leaf: Leaf, param: Array, terms: list[Array]) -> Array:
    """Return an update that takes `param` where torch gets by adding the terms in turn, rounding each time.

    Wherever their plain sum rounds to that same weight, the update is that sum. It then still holds what
    rounding will drop, which `kahan_sum` and `round_stochastically` need.
    """
    weight = param
    for term in terms[:-1]:
        weight = leaf.rounded(weight + term)
    earlier = functools.reduce(jnp.add, terms[:-1])
    total = earlier + terms[-1]
    stepwise = total + (weight - param - earlier)
    # An infinite weight makes `stepwise` NaN, and so keeps the plain sum.
    lands_elsewhere = jnp.abs(leaf.rounded(param + total) - leaf.rounded(param + stepwise)) > 0
    return jnp.where(lands_elsewhere, stepwise, total)


def _checked(rule: Rule[Any], leaf: Leaf, result: Any) -> tuple[list[Array], Slots]:
    """The terms of the change, and the new slots."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"{rule.name}'s step must return the change and a dict of the new slots")
    change, new = result
    terms = list(change) if isinstance(change, tuple) else [change]
    for term in terms:
        if jnp.shape(term) != leaf.grad.shape:
            raise ValueError(
                f"{rule.name}'s step returned a change of shape {jnp.shape(term)} "
                f"for one of {leaf.grad.shape}"
            )
    # A state that another rule made may have more slots, which stay as they are.
    expected = {name: slot.shape for name, slot in leaf.state.items() if name in rule.slots}
    returned = {name: jnp.shape(slot) for name, slot in new.items()}
    if returned != expected:
        raise ValueError(f"{rule.name}'s step returned the slots {returned}, but its rule has {expected}")
    return terms, dict(new)
