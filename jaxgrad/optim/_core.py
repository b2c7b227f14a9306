"""From a rule for one leaf to an optax transformation of a whole pytree."""

from __future__ import annotations

import math
from typing import Any

import optax
from jax.typing import DTypeLike

from jaxgrad._checks import NON_NEGATIVE, Interval, warn_of_near_misses
from jaxgrad._numerics import standard_promotion
from jaxgrad._params import Params, PyTree
from jaxgrad.optim._hyper import Setting, checked, evaluate, is_zero
from jaxgrad.optim._init import checked_dtype, init_state
from jaxgrad.optim._rule import Rule
from jaxgrad.optim._shards import warn_of_shards
from jaxgrad.optim._state import OptimizerState, Packing, read_layout
from jaxgrad.optim._update import Update

_ANY_NUMBER = Interval(-math.inf, math.inf, "[]")


class Optimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation that knows its rule."""

    rule: Rule[Any]


def _settings(rule: Rule[Any], given: dict[str, Setting]) -> dict[str, Setting]:
    names = dict.fromkeys([*rule.hyper._fields, "weight_decay"])
    given = {"weight_decay": 0.0} | rule.hyper._field_defaults | given
    for name in given.keys() - names.keys():
        raise TypeError(f"{rule.name} has no hyperparameter {name!r}, only {', '.join(names)}")
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"{rule.name} needs a value for {', '.join(missing)}")
    return {
        name: checked(name, value, NON_NEGATIVE if name in ("lr", "weight_decay") else _ANY_NUMBER)
        for name, value in given.items()
    }


def from_rule(
    rule: Rule[Any],
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    shard_axis: PyTree = 0,
    **hyper: Setting,
) -> Optimizer:
    """The optax transformation that applies `rule` to every parameter. Ours are all made this way.

    It adds pytrees, schedules, hyperparameters per leaf and per element, weight decay, missing and sparse
    gradients, complex values, half precision and packing.

    Args:
        rule: What to do for one parameter.
        maximize: Negate the gradients.
        foreach: Pack the state of small leaves.
        state_dtype: The precision of the state.
        axis_name: For a rule that is not elementwise, inside `shard_map`: the mesh axis, or several, that the
            parameters are shards along. Each step is then that of the whole array. A leaf that is the same on
            all devices stays as it is. `()` steps each shard by itself, with no warning.
        shard_axis: The parameters' own axis that is split, or a tree with one for each.
        **hyper: The fields of `rule.hyper`, and `weight_decay`.

    Examples:
        >>> import collections
        >>> Hyper = collections.namedtuple("Hyper", "lr")
        >>> rule = optim.Rule("sign_sgd", Hyper, lambda h, leaf: (-h.lr * jnp.sign(leaf.grad), {}))
        >>> tx = optim.from_rule(rule, lr=0.5)
        >>> float(tx.update(3.0, tx.init(1.0))[0])
        -0.5
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an optim.Rule, got {type(rule).__name__}")
    storage, settings = checked_dtype(state_dtype), _settings(rule, hyper)
    if rule.elementwise:
        axis_name = None
    elif axis_name is not None:
        settings["shard_axis"] = checked("shard_axis", shard_axis, _ANY_NUMBER)
    needs_params = rule.reads_params or not is_zero(settings["weight_decay"])

    @standard_promotion
    def init(params: optax.Params) -> OptimizerState:
        return init_state(rule, settings, Params(params), storage, bool(foreach))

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
        shares = evaluate(rule, settings, state.count, flat)
        grads = flat.gradients(updates)
        warn_of_near_misses(ignored, "active", "params")
        if not rule.elementwise:
            warn_of_shards(rule.name, grads, axis_name)
        return Update(rule, shares, state, flat, grads, flat.flags(active), maximize, axis_name)(layout)

    optimizer = Optimizer(init, update)
    optimizer.rule = rule
    return optimizer


def _checked_layout(rule: Rule[Any], state: OptimizerState, params: Params) -> Packing:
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
            if array is None or array.shape != slot.shape_for(param.shape):
                raise ValueError(
                    f"{params.where(i)} has shape {param.shape}, "
                    f"but its {name} in the state has {getattr(array, 'shape', None)}"
                )
    return layout
