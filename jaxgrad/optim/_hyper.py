"""Hyperparameters: Python numbers, traced scalars, schedules, arrays, and trees of those."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import BELOW_ONE, LEARNABLE, Interval, is_array_like, is_number
from jaxgrad._notes import MOMENTUM_OF_RATE
from jaxgrad._params import Params, PyTree
from jaxgrad.optim._rule import Number, Rule
from jaxgrad.schedules import Schedule

Setting: TypeAlias = ArrayLike | Callable[[Array], ArrayLike] | PyTree
SettingPair: TypeAlias = tuple[Setting, Setting] | Sequence[Setting] | Array


@dataclass(frozen=True, eq=False)
class PerLeaf:
    """A setting that has to be lined up with the parameters. `name` is the argument that it came from."""

    name: str
    tree: PyTree
    interval: Interval

    def entries(self, params: Params) -> list[Setting]:
        # An Equinox model can be called, and so can a tree of rates like it. Its type tells it from a
        # schedule.
        nodes = params.node_types()
        found = params.line_up(
            self.name, self.tree, prefix=True, is_leaf=lambda x: callable(x) and type(x) not in nodes
        )
        for i, (entry, param) in enumerate(zip(found, params.leaves, strict=True)):
            if callable(entry):
                continue
            self.interval.check(params.where(i, self.name), entry)
            sizes = zip(np.shape(entry)[::-1], param.shape[::-1], strict=False)
            if np.ndim(entry) > param.ndim or any(size not in (1, whole) for size, whole in sizes):
                raise ValueError(
                    f"{self.name} has shape {np.shape(entry)} for {params.where(i)}, "
                    f"and does not broadcast to its shape {param.shape}"
                )
        return found


def checked(name: str, value: Setting, interval: Interval = LEARNABLE) -> Setting:
    """`value`, once none of its known numbers is outside `interval`."""
    if isinstance(value, PerLeaf):
        return value
    if value is not None and not jax.tree_util.all_leaves([value]):
        for path, entry in jax.tree.leaves_with_path(value, callable):
            if not callable(entry):
                interval.check(name + jax.tree_util.keystr(path), entry)
        return PerLeaf(name, value, interval)
    if callable(value):
        return value
    interval.check(name, value)
    if np.ndim(value):
        return PerLeaf(name, value, interval)
    return complex(value).real if is_number(value) or isinstance(value, np.generic) else value


def checked_all(interval: Interval = LEARNABLE, /, **values: Setting) -> dict[str, Any]:
    return {name: checked(name, value, interval) for name, value in values.items()}


def _momentum_of(rate: Setting) -> Setting | None:
    """Return the momentum of a cyclic schedule, or of its value from `optax.inject_hyperparams`."""
    if isinstance(rate, Schedule):
        return rate.momentum
    return MOMENTUM_OF_RATE.read(rate)


def cycled(lr: Setting, momentum: Setting) -> Setting:
    """Return the momentum that goes with the rate `lr`.

    torch's cyclic schedulers overwrite the optimizer's momentum, and so do ours, unless that is a schedule
    itself. With a tree of rates, the result is a tree too.
    """
    if any(callable(entry) for entry in jax.tree.leaves(momentum)):
        return momentum
    if all(_momentum_of(rate) is None for rate in jax.tree.leaves(lr)):
        return momentum

    def for_rate(rate: Setting, given: Setting) -> Setting:
        cycling = _momentum_of(rate)
        return given if cycling is None else cycling

    if jax.tree_util.all_leaves([momentum]):
        return jax.tree.map(lambda rate: for_rate(rate, momentum), lr)
    structure: Any = jax.tree.structure(lr)
    if jax.tree_util.all_leaves([lr]) or structure == jax.tree.structure(momentum):
        return jax.tree.map(for_rate, lr, momentum)
    raise ValueError(
        "lr has a schedule that cycles the momentum, but the momentum is a tree of another structure: put "
        "schedule.momentum in it, or make the schedule with cycle_momentum=False"
    )


def adam_family(lr: Setting, betas: SettingPair, eps: Setting, weight_decay: Setting) -> dict[str, Any]:
    """The hyperparameters that Adam and its variants share."""
    hyper = checked_all(lr=lr, eps=eps, weight_decay=weight_decay)
    first, second = unpack("betas", betas)
    hyper["beta1"] = checked("betas[0]", cycled(lr, first), BELOW_ONE)
    hyper["beta2"] = checked("betas[1]", second, BELOW_ONE)
    return hyper


def unpack(name: str, values: Any, length: int = 2) -> tuple[Setting, ...]:
    if not isinstance(values, Sequence | Array | np.ndarray) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be {length} numbers, each of which may be a tree, got {values!r}")
    if len(values) != length:
        raise ValueError(f"{name} must be {length} numbers, got {len(values)}")
    return tuple(values)


def is_zero(value: Setting) -> bool:
    """Whether `value` is a Python 0. Only that may shape the state: an array can be traced next time."""
    return is_number(value) and value == 0


def known_entries(value: Setting) -> list[np.ndarray]:
    """The numbers of a checked setting that are neither traced nor scheduled."""
    entries = jax.tree.leaves(value.tree if isinstance(value, PerLeaf) else value, callable)
    return [np.asarray(x) for x in entries if not callable(x) and not isinstance(x, jax.core.Tracer)]


class Share(NamedTuple):
    """Parameters with the same hyperparameters, and the values of those at the current step."""

    members: list[int]
    values: dict[str, Number]

    @property
    def is_per_element(self) -> bool:
        return any(np.ndim(value) for value in self.values.values())


def _evaluated(name: str, value: Setting, count: Array) -> Number:
    """A Python float where it is known, else an array of the default float."""
    if callable(value):
        value = value(count)
        if not is_array_like(value) or np.ndim(value):
            raise ValueError(f"the schedule for {name} must return a scalar, got {value!r}")
    if is_number(value) or isinstance(value, np.generic):
        return complex(value).real
    if name == "eps" and jnp.result_type(value) == np.float16:
        # optax.inject_hyperparams has rounded it, and any default to 0. That would give NaN for 0 / 0.
        return jnp.maximum(jnp.asarray(value, float), 1e-8)
    # optax.inject_hyperparams casts numbers to the parameters' dtype, a complex one too.
    return jnp.real(value).astype(float)


def _identity(entry: Setting, index: int) -> Hashable:
    """Equal for entries that parameters can share. An array has to meet each parameter alone."""
    if is_number(entry) or isinstance(entry, np.generic):
        return "value", entry
    if callable(entry) or not np.ndim(entry):
        return "object", id(entry)
    return "parameter", index


def evaluate(rule: Rule[Any], hyper: Mapping[str, Setting], count: Array, params: Params) -> list[Share]:
    """The values after `count` updates. Without trees and arrays, all parameters are in one share."""
    trees = {name: value for name, value in hyper.items() if isinstance(value, PerLeaf)}
    common = {name: _evaluated(name, value, count) for name, value in hyper.items() if name not in trees}
    if not trees or not len(params):
        return [Share(list(range(len(params))), common | dict.fromkeys(trees, 0.0))]
    columns = {name: tree.entries(params) for name, tree in trees.items()}
    shares: dict[Hashable, Share] = {}
    for i in range(len(params)):
        entries = {name: column[i] for name, column in columns.items()}
        key = tuple(_identity(entry, i) for entry in entries.values())
        if key not in shares:
            own = {name: _evaluated(trees[name].name, entry, count) for name, entry in entries.items()}
            for name in own.keys() & rule.whole:
                if np.ndim(own[name]):
                    raise ValueError(
                        f"{rule.name}'s {trees[name].name} acts on a whole parameter, so it must be one "
                        f"number for {params.where(i)}"
                    )
            shares[key] = Share([], common | own)
        shares[key].members.append(i)
    return list(shares.values())


def largest_rate(shares: Sequence[Share]) -> Number:
    """What the state keeps as `lr`."""
    rates = [share.values["lr"] for share in shares]
    if all(map(is_number, rates)):
        return max(rates)
    if len(rates) == 1 and not np.ndim(rates[0]):
        return rates[0]
    return jnp.max(jnp.stack([jnp.max(rate) for rate in rates if np.size(rate)]))
