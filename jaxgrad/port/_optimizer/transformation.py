"""The optax transformation that does what a torch optimizer, its scheduler and its clipping do.

One update has these stages:

1. The gradients and the weights are put into the layout that the rules see. `Groups` says which that is.
2. Each leaf gets a flag for whether it is stepped. It is not if it is frozen or has no gradient in torch.
3. The stepped gradients are clipped together, across the groups.
4. Each group's rule steps its own leaves, which it gets as a list.
5. The updates are put back into the layout of the JAX model, with zeros for the leaves in no group.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxgrad import schedules
from jaxgrad._bridge.links import by_leaf
from jaxgrad._bridge.loops import Scheduler, is_plateau
from jaxgrad._bridge.models import PyTree, Values, by_keys, is_array, plain_keys, replaced
from jaxgrad._params import Params, without_untrained
from jaxgrad.port._optimizer import states
from jaxgrad.port._optimizer.counterparts import plain
from jaxgrad.port._optimizer.groups import Groups
from jaxgrad.port._optimizer.states import GroupState

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def for_group(
    groups: Groups,
    index: int,
    scheduler: Scheduler,
    schedule: schedules.Schedule | None,
    jax_options: dict[str, object],
) -> Transformation:
    """Return the optimizer of one group. `jax_options` are those of its options that torch does not have."""
    counterpart = groups.counterpart
    options = counterpart.options(groups.optimizer.param_groups[index], **jax_options)
    if is_plateau(scheduler):
        names = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
        return schedules.reduce_lr_on_plateau(
            options["lr"],
            **{name: getattr(scheduler, name) for name in names},
            min_lr=plain(scheduler.min_lrs[index]),
            optimizer=lambda lr: counterpart.factory(**options | {"lr": lr}),
        )
    if schedule is not None:
        options["lr"] = schedule
        # A registered factory may not look for the momentum in the schedule, as those of `optim` do.
        if schedule.momentum is not None and "betas" in options:
            options["betas"] = (schedule.momentum, options["betas"][1])
        elif schedule.momentum is not None:
            options["momentum"] = schedule.momentum
    return counterpart.factory(**options)


def _with_zeros(changes: Values, leaves: Values, grads: Values) -> Values:
    """Add an update of zero for each leaf that is in no group. Like any, it has its gradient's dtype."""
    zeros = {}
    for path, leaf in leaves.items():
        if path not in changes:
            has_gradient = is_array(grads[path]) and jnp.issubdtype(grads[path].dtype, jnp.inexact)
            zeros[path] = jnp.zeros_like(leaf, grads[path].dtype if has_gradient else None)
    return changes | zeros


@dataclasses.dataclass
class Ported:
    """Decides which leaves have a gradient, clips those, and steps each group.

    Attributes:
        rules: The optimizer of each group.
        clippers: They are applied in this order, before any group is stepped.
        zero_is_missing: The names of the tensors that are skipped when their gradient is all zero.
        compact: Whether the state is a `CompactState`.
    """

    groups: Groups
    rules: list[Transformation]
    clippers: list[Transformation]
    zero_is_missing: Collection[str]
    compact: bool

    def __post_init__(self) -> None:
        self._trained = {link.name for link, tensor in self.groups.all_members() if tensor.requires_grad}
        self._examples: list[GroupState | None] = [None] * len(self.rules)

    def transformation(self) -> Transformation:
        def init(params: PyTree) -> optax.OptState:
            return states.stored(self.groups, self.fresh_states(params), params, self.compact)

        def update(
            updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any
        ) -> tuple[PyTree, optax.OptState]:
            return self._update(updates, state, params, **extra)

        return Transformation(init, update)

    def fresh_states(self, params: PyTree) -> list[GroupState]:
        values = self.groups.inward(by_keys(params), is_weight=True)
        fresh = [rule.init(self.groups.own(g, values)) for g, rule in enumerate(self.rules)]
        self._examples = [jax.tree.map(lambda _: 0, state) for state in fresh]
        return fresh

    def _gradients(self, flat: Params, grads: PyTree) -> Values:
        """Return the gradients by the paths of `flat`. Parameters that torch does not train need none."""
        needed = by_leaf(link for link in self.groups.outer_links if link.name in self._trained)
        paths = list(map(plain_keys, flat.paths))
        optional = {i for i, path in enumerate(paths) if path not in needed}
        return dict(zip(paths, flat.gradients(grads, optional), strict=True))

    def _flags(self, grads: Values, asked: Values, is_explicit: bool) -> Values:
        """Whether each leaf that the rules see is stepped."""
        flags: Values = dict.fromkeys(self.groups.order, False)
        for outer, link in zip(self.groups.outer_links, self.groups.links, strict=True):
            own = [grads[path] for path in link.paths]
            if link.name not in self._trained or any(grad is None for grad in own):
                continue
            if not is_explicit and link.name in self.zero_is_missing:
                used = jnp.stack([jnp.any(jax.tree.leaves(grad)[0] != 0) for grad in own]).any()
                flags |= dict.fromkeys(link.paths, used)
            else:
                flags |= {path: asked[given] for path, given in zip(link.paths, outer.paths, strict=False)}
        return flags

    def _clipped(self, grads: Values, flags: Values) -> Values:
        stepped = [path for path, flag in flags.items() if flag is not False]
        active = [flags[path] for path in stepped]
        clipped = [grads[path] for path in stepped]
        for clipper in self.clippers:
            clipped, _ = clipper.update(clipped, (), active=active)
        return grads | dict(zip(stepped, clipped, strict=True))

    def _update(
        self, updates: PyTree, state: optax.OptState, params: PyTree, *, active: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError("a ported optimizer needs params: call update(grads, state, params)")
        groups = self.groups
        params = without_untrained(params, updates)
        flat = Params(params)
        outer_grads = self._gradients(flat, updates)
        outer_values = dict(zip(outer_grads, flat.leaves, strict=True))
        asked = dict(zip(outer_grads, flat.flags(active), strict=True))

        grads = groups.inward(outer_grads)
        values = groups.inward(outer_values, is_weight=True)
        flags = self._flags(grads, asked, is_explicit=active is not None)
        grads = self._clipped(grads, flags)

        old = states.parts(state)
        if len(old) != len(self.rules):
            raise ValueError(states.OTHER_GROUPS)
        new = []
        changes = Values()
        for g, (rule, paths) in enumerate(zip(self.rules, groups.paths, strict=True)):
            own = old[g] if self.compact else states.as_lists(old[g], paths, self._examples[g])
            found, own = rule.update(
                groups.own(g, grads), own, groups.own(g, values), active=groups.own(g, flags), **extra
            )
            changes.update(zip(paths, found, strict=True))
            new.append(states.shaped_like(own, old[g]))

        changes = groups.outward(_with_zeros(changes, values, grads), outer_values)
        changes = _with_zeros(changes, outer_values, outer_grads)
        return replaced(params, changes), states.with_parts(state, new)
