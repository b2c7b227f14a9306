"""Applying a rule to one array, be it a parameter or a stack of them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._numerics import narrow, working_dtype
from jaxgrad.optim._hyper import is_zero
from jaxgrad.optim._rule import Leaf, Numbers, Rule, Values, shrinkage


@dataclass
class Step:
    """One `update` call: the rule with the numbers that it runs on."""

    rule: Rule
    hyper: Values
    step: Array
    scalars: Mapping[str, Array]
    maximize: bool
    decoupled: bool

    def __post_init__(self) -> None:
        self.numbers = functools.cache(self._numbers)

    @property
    def decays(self) -> bool:
        return not is_zero(self.hyper.get("weight_decay", 0))

    def _numbers(self, dtype: np.dtype) -> Values:
        """All that a rule reads, for arithmetic in `dtype`: scalars, and vectors over the parameters."""
        values = {name: scalar.astype(float) for name, scalar in self.scalars.items()}
        values |= self.hyper | {"step": self.step.astype(float) + 1}
        values |= self.rule.prepare(Numbers(**values, dtype=dtype))
        if self.decays and self.decoupled:
            values["shrinkage"] = shrinkage(values["lr"] * values["weight_decay"], dtype)
        return {
            name: value.astype(dtype) if isinstance(value, Array) and value.dtype != bool else value
            for name, value in values.items()
        }

    def __call__(
        self, index: int | list[int], dtype: Any, grad: Array, param: Any, slots: Values, mask: Array | None
    ) -> tuple[Array, Values]:
        """The update and the new slots of the parameters at `index`. Outside `mask` nothing changes."""

        def select(vector: Array) -> Array:
            if isinstance(index, int):
                return self.row(vector, index)
            return jax.lax.expand_dims(vector[np.array(index)], range(1, grad.ndim))

        wide = working_dtype(dtype)
        h = _Selected(self.numbers(jnp.finfo(wide).dtype), select)
        grad = grad.astype(wide)
        param = None if param is None else param.astype(wide)
        if mask is not None:
            # Also before the rule, or a NaN that is masked afterwards would still spoil derivatives.
            grad = jnp.where(mask, grad, 0)
        if wide.kind == "c":
            # torch steps the two parts as real parameters, and its gradients are the conjugates of JAX's.
            arrays = (grad.conj(), param, slots)
            parts = [self._real(h, dtype, *jax.tree.map(part, arrays)) for part in (jnp.real, jnp.imag)]
            update, new = jax.tree.map(jax.lax.complex, *parts)
        else:
            update, new = self._real(h, dtype, grad, param, slots)
        new = {name: new[name].astype(old.dtype) if name in new else old for name, old in slots.items()}
        if mask is not None:
            update = jnp.where(mask, update, 0)
            new = {name: jnp.where(mask, new[name], old) for name, old in slots.items()}
        return update.astype(dtype), new

    def _real(self, h: Any, dtype: Any, grad: Array, param: Any, slots: Values) -> tuple[Array, Values]:
        storage = next(iter(slots.values()), grad).dtype
        state = {name: slot.astype(grad.dtype) for name, slot in slots.items()}
        if self.maximize:
            grad = -grad
        if self.decays and not self.decoupled:
            grad = grad + h.weight_decay * param
        update, new = self.rule.step(h, Leaf(grad, param, state, lambda x: narrow(x, storage), dtype))
        if self.decays and self.decoupled:
            update = update + h.shrinkage * param
        return update, new

    def row(self, array: Array, index: int) -> Array:
        """`array[index]`, in a form that lets XLA compile one kernel for all leaves of one shape.

        A constant index would be built into each leaf's kernel, making them all different and compilation
        several times as slow. So it is read from a small array, at a position that is 0 but not known to be.
        """
        if not isinstance(self.step, jax.core.Tracer):
            return array[index]
        return _take(array, _take(np.array([index, -1], np.int32), self._zero))

    @functools.cached_property
    def _zero(self) -> Array:
        return jnp.minimum(self.step[0], 0)


def _take(array: Any, index: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


class _Selected(Numbers):
    """`values`, with each vector narrowed by `select` when a rule first asks for it."""

    def __init__(self, values: Values, select: Callable[[Array], Array]) -> None:
        super().__init__(_values=values, _select=select)

    def __getattr__(self, name: str) -> Any:
        value = self._values[name]
        if np.ndim(value):
            value = self._select(value)
        setattr(self, name, value)
        return value
