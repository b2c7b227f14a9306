"""Allocating an optimizer's state, after checking that the rule can handle the parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import concrete
from jaxgrad._numerics import working_dtype
from jaxgrad._params import Params
from jaxgrad.optim._hyper import evaluate
from jaxgrad.optim._rule import Numbers, Rule, Slot
from jaxgrad.optim._state import OptimizerState, plan_stacks, stack, write_slots


def checked_dtype(state_dtype: Any) -> np.dtype | None:
    # optax.inject_hyperparams takes a class such as jnp.float32 for a schedule, and passes on an instance.
    try:
        dtype = (
            None
            if state_dtype is None
            else np.dtype(state_dtype.dtype if isinstance(state_dtype, Array) else state_dtype)
        )
        if dtype is None or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1):
            return dtype
    except TypeError:
        pass
    raise TypeError(f"state_dtype must be float16, bfloat16, float32, float64 or None, got {state_dtype!r}")


def _storage_dtype(param: Array, state_dtype: np.dtype | None) -> Any:
    if state_dtype is None:
        return param.dtype
    if param.dtype.kind == "c":
        return jnp.complex128 if state_dtype == np.float64 else jnp.complex64
    return state_dtype


def _check(rule: Rule, params: Params, eps: Any, state_dtype: np.dtype | None) -> None:
    eps = None if eps is None or callable(eps) else concrete(eps)
    for i, param in enumerate(params.leaves):
        if param.dtype.kind == "c" and not rule.complex:
            raise TypeError(
                f"{rule.name} takes no complex parameters, but {params.where(i)} is {param.dtype}"
            )
        if rule.ndim not in (None, param.ndim):
            raise ValueError(
                f"{rule.name} takes only {rule.ndim}-D parameters, but {params.where(i)} has shape "
                f"{param.shape}: give it to another optimizer with optax.partition"
            )
        if eps is not None and _storage_dtype(param, state_dtype) == np.float16 and 0 < eps <= 2.0**-25:
            raise ValueError(
                f"eps={eps} rounds to 0 in float16, the dtype of the state for {params.where(i)}: "
                "pass state_dtype=jnp.float32 or a larger eps"
            )
    if eps is not None and eps.dtype == np.float16 and eps == 0:
        raise ValueError(
            "eps arrived as a float16 zero: pass hyperparam_dtype=jnp.float32 to optax.inject_hyperparams, "
            "and state_dtype=jnp.float32 to the optimizer"
        )


def _filled(slot: Slot, h: Numbers, param: Array, state_dtype: np.dtype | None) -> Array:
    like = param if slot.axis is None else param.sum(slot.axis, keepdims=True)
    value = slot.initial(h) * (1 + 1j if param.dtype.kind == "c" else 1)
    dtype = _storage_dtype(param, state_dtype)
    # Depending on the parameter gives the state its sharding under jit too.
    return jnp.where(True, jnp.asarray(value, dtype), jax.lax.stop_gradient(like).astype(dtype))


def init_state(
    rule: Rule, hyper: Mapping[str, Any], params: Params, state_dtype: np.dtype | None, foreach: bool
) -> OptimizerState:
    _check(rule, params, hyper.get("eps"), state_dtype)
    count = jnp.zeros((), jnp.int32)
    h = Numbers(**evaluate(hyper, count))
    stacks = plan_stacks(params) if foreach and rule.elementwise else []
    stacked = {i for group in stacks for i in group}
    slots = {
        name: [
            _filled(slot, h, param, state_dtype)
            if param.size and i not in stacked and slot.wanted(param.ndim)
            else None
            for i, param in enumerate(params.leaves)
        ]
        for name, slot in rule.slots.items()
    }
    packed = {
        name: [_filled(slot, h, stack([params.leaves[i] for i in group]), state_dtype) for group in stacks]
        for name, slot in rule.slots.items()
    }
    widest = np.result_type(np.float32, *{jnp.finfo(working_dtype(p.dtype)).dtype for p in params.leaves})
    length = max(len(params), 1)  # Orbax cannot save an empty array.
    return OptimizerState(
        count=count,
        lr=jnp.array(h.lr, widest),
        step=jnp.zeros(length, jnp.int32),
        scalars={name: jnp.full(length, initial(h), widest) for name, initial in rule.scalars.items()},
        **write_slots(params, slots, packed),
    )
