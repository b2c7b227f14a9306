"""Applying a rule to one array, be it a parameter or a stack of them."""

import functools
from collections.abc import Mapping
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
        wide = working_dtype(dtype)
        h = _Selected(self.numbers(jnp.finfo(wide).dtype), index, grad.ndim)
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


class _Selected(Numbers):
    """`values`, with each vector narrowed to the parameters at `index` when a rule first asks for it."""

    def __init__(self, values: Values, index: int | list[int], ndim: int) -> None:
        super().__init__(_values=values, _index=index, _ndim=ndim)

    def __getattr__(self, name: str) -> Any:
        value = self._values[name]
        if np.ndim(value) and isinstance(self._index, int):
            value = jax.lax.index_in_dim(value, self._index, keepdims=False)
        elif np.ndim(value):
            value = jax.lax.expand_dims(value[np.array(self._index)], range(1, self._ndim))
        setattr(self, name, value)
        return value
