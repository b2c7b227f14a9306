"""From a rule for one leaf to an optax transformation of a whole pytree."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax.typing import DTypeLike

from jaxgrad._checks import ANY_NUMBER, LEARNABLE
from jaxgrad._mesh_axes import require_axis_name
from jaxgrad._notes import NOT_LINEAR_IN_LR
from jaxgrad._numerics import standard_promotion
from jaxgrad._params import Params, PyTree, without_untrained
from jaxgrad.optim._apply import Options
from jaxgrad.optim._hyper import Setting, checked, evaluate, is_zero
from jaxgrad.optim._init import checked_dtype, init_state
from jaxgrad.optim._rule import Rule
from jaxgrad.optim._state import OptimizerState, Packing, read_layout
from jaxgrad.optim._update import Update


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
        name: checked(name, value, LEARNABLE if name in ("lr", "weight_decay") else ANY_NUMBER)
        for name, value in given.items()
    }


def from_rule(
    rule: Rule[Any],
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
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
        fused: In half precision, compute in float32 and round only the results, as torch's fused steps do.
        state_dtype: The precision of the state.
        axis_name: For a rule that is not elementwise, inside `shard_map`: the mesh axis, or several, that the
            parameters are shards along. Each step is then that of the whole array. A leaf that is the same on
            all devices stays as it is. `()` steps each shard by itself.
        shard_axis: The parameters' own axis that is split, or a tree with one for each.
        **hyper: The fields of `rule.hyper`, and `weight_decay`.

    Returns:
        An optax transformation. Its `update` also takes `active=`, a tree of booleans that says which
            parameters have a gradient in this step.

    Raises:
        TypeError: If `hyper` lacks one of the rule's hyperparameters, or has one that the rule does not.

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
    settings = _settings(rule, hyper)
    if rule.elementwise:
        axis_name = None
    elif axis_name is not None:
        settings["shard_axis"] = checked("shard_axis", shard_axis, ANY_NUMBER)
    options = Options(maximize, bool(fused), checked_dtype(state_dtype), axis_name)
    needs_params = rule.reads_params or not is_zero(settings["weight_decay"])
    # A profiler shows this name, and `parity.check_run` reads the settings from it.
    known = [f"{name}={value if isinstance(value, float) else ''}" for name, value in settings.items()]
    scope = f"jaxgrad.{rule.name}[{','.join(known)}]"

    @standard_promotion
    def init(params: optax.Params) -> OptimizerState:
        return init_state(rule, settings, Params(params), options, bool(foreach))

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
        if not isinstance(state, OptimizerState):
            raise TypeError(f"state must come from {rule.name}'s init, got {type(state).__name__}")
        if params is None:
            flat = Params(updates, "grads")
        else:
            flat = Params(without_untrained(params, updates, len(state.step)))
        layout = _checked_layout(rule, state, flat)
        shares = evaluate(rule, settings, state.count, flat)
        grads = flat.gradients(updates)
        if not rule.elementwise:
            require_axis_name(rule.name, grads, axis_name)
        with jax.named_scope(scope):
            updates, state = Update(rule, shares, state, flat, grads, flat.flags(active), options, layout)()
        return noted(rule, updates), state

    optimizer = Optimizer(init, update)
    optimizer.rule = rule
    return optimizer


def noted(rule: Rule[Any], updates: optax.Updates) -> optax.Updates:
    """Return `updates`, marked for a `reduce_lr_on_plateau` later in the chain if it cannot rescale them."""
    if not rule.linear_in_lr:
        for update in jax.tree.leaves(updates):
            NOT_LINEAR_IN_LR.attach(update, rule.name)
    return updates


def _checked_layout(rule: Rule[Any], state: OptimizerState, params: Params) -> Packing:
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
