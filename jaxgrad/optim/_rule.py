"""What an update rule consists of, and the arithmetic that rules have in common."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._checks import is_number

# The hyperparameters at the current step, as attributes, with whatever `Rule.prepare` derived from them.
Numbers = SimpleNamespace
Values = dict[str, Any]


class Leaf(NamedTuple):
    """One parameter as a rule sees it: real, and in float32 or wider."""

    grad: Array
    """After `maximize` and coupled weight decay."""
    param: Array
    """Only for rules with `reads_params`."""
    state: Mapping[str, Array]
    stored: Callable[[Array], Array]
    """Rounds to the precision of the state, which torch does after each in-place operation."""
    dtype: Any
    """The parameter's own dtype."""

    def lerp(self, name: str, target: Array, weight: Any) -> Array:
        """torch's `state[name].lerp_(target, weight)`."""
        return self.stored(self.state[name] + weight * (target - self.state[name]))

    def decay_and_add(self, name: str, decay: Any, term: Array) -> Array:
        """torch's `state[name].mul_(decay).add_(term)`."""
        return self.stored(self.stored(decay * self.state[name]) + term)


class Slot(NamedTuple):
    """A piece of state that has its parameter's shape, or that shape with `axis` reduced to 1."""

    initial: Callable[[Numbers], Any] = lambda h: 0.0
    axis: int | None = None
    wanted: Callable[[int], bool] = lambda ndim: True


@dataclass(frozen=True)
class Rule:
    """An optimizer, without pytrees, schedules, missing gradients, complex numbers, dtypes and packing.

    Attributes:
        name: For error messages.
        step: The change of one parameter, and its new slots.
        slots: The state per element, under torch's keys.
        scalars: The initial values of the state that is one number per parameter.
        prepare: Derives what `step` needs from the hyperparameters, `scalars` and `h.step`, the 1-based
            count, for all parameters at once. Results named like one of `scalars` are its new value.
        reads_params: Whether `step` uses `leaf.param`.
        elementwise: Whether `step` treats each element alone. Only such rules are packed.
        complex: Whether complex parameters are allowed.
        sparse: What a `BCOO` gradient means: an error, the same as a dense one, or that only the stored
            elements change. "rows" adds that the all-zero rows of a dense gradient do not change.
        ndim: The only number of dimensions that a parameter may have.
    """

    name: str
    step: Callable[[Numbers, Leaf], tuple[Array, Values]]
    slots: Mapping[str, Slot]
    scalars: Mapping[str, Callable[[Numbers], Any]] = field(default_factory=dict)
    prepare: Callable[[Numbers], Values] = lambda h: {}
    reads_params: bool = False
    elementwise: bool = True
    complex: bool = True
    sparse: Literal["refused", "dense", "stored", "rows"] = "refused"
    ndim: int | None = None


def log(beta: Any) -> Any:
    """The logarithm of a decay rate, floored so that it stays finite. A Python number gets float64."""
    return math.log(max(beta, 1e-30)) if is_number(beta) else jnp.log(jnp.maximum(beta, 1e-30))


def bias_correction(beta: Any, step: Array) -> Array:
    """`1 - beta**step`. In float64 it is torch's own expression; float32 would lose half its digits to it."""
    plain = 1 - beta**step
    if step.dtype == jnp.float64:
        return plain
    return jnp.where(beta > 0.5, -jnp.expm1(step * log(beta)), plain)


def shrinkage(amount: Any, dtype: Any) -> Any:
    """The relative change that torch's `param.mul_(1 - amount)` makes, with its rounding of the factor."""
    if is_number(amount):
        # In the program and not in Python, so that a float64 evaluation of it sees the factor unrounded.
        return jnp.subtract(jnp.asarray(1 - amount, dtype), 1)
    return jax.lax.optimization_barrier((1 - amount).astype(dtype)) - 1
