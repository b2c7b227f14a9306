"""Allocating an optimizer's state, after checking that the rule can handle the parameters."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._checks import concrete
from jaxgrad._numerics import widen, working_dtype
from jaxgrad._params import Params
from jaxgrad.optim._apply import Options
from jaxgrad.optim._hyper import PerLeaf, Setting, Share, evaluate, largest_rate
from jaxgrad.optim._rule import Counters, Number, Rule, Slot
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


def storage_dtype(param: Array, state_dtype: np.dtype | None) -> Any:
    if state_dtype is None:
        return param.dtype
    if param.dtype.kind == "c":
        return jnp.complex128 if state_dtype == np.float64 else jnp.complex64
    return state_dtype


def _is_lost_in_float16(eps: Setting) -> bool:
    """Whether `eps` rounds to 0 in float16, or may have done so on its way here."""
    if eps is None or callable(eps):
        return False
    if getattr(eps, "dtype", None) == np.float16:
        return True
    known = concrete(eps)
    return known is not None and bool(np.any((known > 0) & (known <= 2.0**-25)))


def _with_state_that_holds_eps(params: Params, eps: Setting, options: Options) -> list[Array]:
    """Return the parameters in the dtypes that their state has by default.

    That is their own, except that a float16 one gets float32 if `eps` would round to 0. In torch, the first
    gradient whose square underflows is then divided by 0.
    """
    if options.fused:  # A fused step adds eps in float32.
        return params.leaves
    entries = eps.entries(params) if isinstance(eps, PerLeaf) else [eps] * len(params)
    like = []
    for i, param in enumerate(params.leaves):
        if storage_dtype(param, options.state_dtype) == np.float16 and _is_lost_in_float16(entries[i]):
            if options.state_dtype is not None and not isinstance(entries[i], Array):
                raise ValueError(
                    f"eps={entries[i]} rounds to 0 in float16, the dtype of the state for {params.where(i)}. "
                    "Leave state_dtype out, or pass a larger eps."
                )
            param = widen(param)
        like.append(param)
    return like


def _check(rule: Rule[Any], params: Params) -> None:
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


def _first(initial: float | Callable[[Any], Number], hyper: Any) -> Number:
    return initial(hyper) if callable(initial) else initial


def _filled(slot: Slot, value: Number, param: Array, state_dtype: np.dtype | None) -> Array:
    like = param if slot.axis is None else param.sum(slot.axis, keepdims=True)
    if slot.shape is not None:
        like = jnp.zeros_like(param, shape=slot.shape_for(param.shape))
    dtype = storage_dtype(param, state_dtype)
    value = jnp.asarray(value * (1 + 1j if param.dtype.kind == "c" else 1), dtype)
    # Depending on the parameter gives the state its sharding under jit too.
    return jnp.where(True, value, jax.lax.stop_gradient(like).astype(dtype))


def _scalar_shapes(rule: Rule[Any], share: Share, dtype: np.dtype) -> dict[str, tuple[int, ...]]:
    """A scalar varies by element if a hyperparameter does that it follows, as ASGD's `eta` follows `lr`."""
    prepare, hyper = rule.prepare, rule.filled(share.values)
    if not share.is_per_element or prepare is None:
        return dict.fromkeys(rule.scalars, ())

    def after_a_step() -> Mapping[str, Number]:
        first = {name: jnp.asarray(_first(initial, hyper)) for name, initial in rule.scalars.items()}
        return prepare(hyper, Counters(jnp.ones(()), first, dtype))[1]

    return {name: value.shape for name, value in jax.eval_shape(after_a_step).items()}


def _scalars(rule: Rule[Any], shares: list[Share], length: int, dtype: np.dtype) -> dict[str, Any]:
    if len(shares) == 1 and not shares[0].is_per_element:
        hyper = rule.filled(shares[0].values)
        return {name: jnp.full(length, _first(first, hyper), dtype) for name, first in rule.scalars.items()}
    columns: dict[str, list[Any]] = {name: [None] * length for name in rule.scalars}
    for share in shares:
        for name, shape in _scalar_shapes(rule, share, dtype).items():
            first = _first(rule.scalars[name], rule.filled(share.values))
            for i in share.members:
                columns[name][i] = jnp.zeros(shape, dtype) + jnp.asarray(first, dtype)
    return {
        name: tuple(column) if any(x.ndim for x in column) else jnp.stack(column)
        for name, column in columns.items()
    }


def init_state(
    rule: Rule[Any], hyper: Mapping[str, Setting], params: Params, options: Options, foreach: bool
) -> OptimizerState:
    _check(rule, params)
    count = jnp.zeros((), jnp.int32)
    shares = evaluate(rule, hyper, count, params)
    hyper_of: dict[int, Any] = {}
    for share in shares:
        hyper_of.update(dict.fromkeys(share.members, rule.filled(share.values)))
    like = _with_state_that_holds_eps(params, hyper.get("eps"), options)
    if rule.wide_state:
        like = [widen(param) for param in like]
    stacks = plan_stacks(params) if foreach and rule.elementwise else []
    stacked = set(itertools.chain(*stacks))

    def for_leaf(slot: Slot, i: int) -> Array:
        return _filled(slot, _first(slot.initial, hyper_of[i]), like[i], options.state_dtype)

    def if_unpacked(slot: Slot, i: int) -> Array | None:
        if i in stacked or not like[i].size or not slot.wanted(like[i].ndim):
            return None
        return for_leaf(slot, i)

    def for_stack(slot: Slot, group: list[int]) -> Array:
        if len(shares) > 1 and callable(slot.initial):
            return stack([for_leaf(slot, i) for i in group])
        together = stack([like[i] for i in group])
        return _filled(slot, _first(slot.initial, hyper_of[group[0]]), together, options.state_dtype)

    slots = {}
    packed = {}
    for name, slot in rule.slots.items():
        slots[name] = [if_unpacked(slot, i) for i in range(len(params))]
        packed[name] = [for_stack(slot, group) for group in stacks]
    widest = np.result_type(np.float32, *{jnp.finfo(working_dtype(p.dtype)).dtype for p in params.leaves})
    length = max(len(params), 1)  # Orbax cannot save an empty array.
    return OptimizerState(
        count=count,
        lr=jnp.array(largest_rate(shares), widest),
        step=jnp.zeros(length, jnp.int32),
        scalars=_scalars(rule, shares, length, widest),
        **write_slots(params, slots, packed),
    )
