"""What a schedule knows about itself, so that it can be combined as torch combines schedulers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import LEARNABLE, check_scalar
from jaxgrad._notes import MOMENTUM_OF_RATE
from jaxgrad._numerics import standard_promotion


@dataclass(frozen=True, eq=False)
class Schedule:
    """An optax schedule: called with the number of earlier steps, it returns the rate.

    Attributes:
        base: The optimizer's rate before any scheduler acts.
        momentum: The schedule of the momentum or `betas[0]`, for those schedulers that cycle it.
    """

    base: Any
    # The rate at an integer step.
    _rate: Callable[[Array], Any]
    # torch's recursion, from the step and the rate so far. None if the scheduler overwrites the rate.
    _advance: Callable[[Array, Any], Any] | None = None
    # What it has multiplied the rate by at a step, and the last step up to which that describes it.
    _factor: Callable[[Array], Any] | None = None
    _factor_until: float = float("inf")
    # How it takes over in `sequential_lr`, from the last rate before it, if not by starting afresh.
    _take_over: Callable[[Any], Schedule] | None = None
    momentum: Schedule | None = None

    @standard_promotion
    def __call__(self, count: ArrayLike) -> Array:
        return jnp.asarray(self._rate(jnp.asarray(count)), float)

    def advance(self, count: Array, rate: Any) -> Any:
        """The rate after this scheduler has acted on `rate` at step `count`, as it does in a chain."""
        return self(count) if self._advance is None else self._advance(count, rate)


class CyclingSchedule(Schedule):
    """A schedule with a `momentum`, which reaches the optimizer through `optax.inject_hyperparams` too.

    That wrapper gives the optimizer only the rate of each step. This class implements optax's
    `StatefulSchedule`, with the state that optax keeps for any plain schedule. A call with that state in
    place of a count comes from the wrapper, and gets a rate that has the momentum attached as a note.
    """

    def init(self) -> Any:
        return optax.schedules.WrappedSchedule(self).init()

    def update(self, state: Any, **extra: Any) -> Any:
        return optax.schedules.WrappedSchedule(self).update(state)

    def __call__(self, count: Any, **extra: Any) -> Array:
        if not isinstance(count, tuple):
            return super().__call__(count)
        assert self.momentum is not None
        (count,) = count
        # This is a new array even if the rate is a constant, so that the note is on no other.
        rate = jnp.array(super().__call__(count))
        MOMENTUM_OF_RATE.attach(rate, self.momentum(count))
        return rate


def with_momentum(schedule: Schedule, momentum: Schedule | None) -> Schedule:
    """Return `schedule`, made to cycle the optimizer's momentum if there is a schedule for that."""
    if momentum is None:
        return schedule
    fields: dict[str, Any] = vars(schedule) | {"momentum": momentum}
    return CyclingSchedule(**fields)


def checked_rate(name: str, rate: Any) -> Any:
    LEARNABLE.check(name, rate)
    check_scalar(name, rate)
    return rate


def multiplier(
    lr: Any, factor: Callable[[Array], Any], ratio: Callable[[Array], Any], **fields: Any
) -> Schedule:
    """A scheduler that multiplies the rate by `ratio(t)` at each step `t > 0`, and by `factor(t)` in all."""
    checked_rate("lr", lr)
    return Schedule(
        lr,
        lambda t: lr * factor(t),
        lambda t, rate: rate * jnp.where(t == 0, factor(jnp.zeros_like(t)), ratio(jnp.maximum(t, 1))),
        factor,
        **fields,
    )


def in_float64(fn: Callable[[Array], Any]) -> Callable[[Array], Array]:
    """`fn` of the step, computed in float64 whatever the default float is, and rounded once.

    It is for recursions and fractional periods, whose float32 error would grow with the step. A TPU has no
    float64, and gets `fn` as it is.
    """

    def wide(t: Array) -> Array:
        with jax.enable_x64(True):
            t = t.astype(int if jnp.issubdtype(t.dtype, jnp.integer) else float)
            return jnp.asarray(fn(t), jnp.float64).astype(jnp.float32)

    def either(t: Array) -> Array:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return fn(t)
        return jax.lax.platform_dependent(t, default=wide, tpu=lambda t: jnp.asarray(fn(t), jnp.float32))

    return either


def recurrence(
    closed_form: Callable[[Array], Any], until: int, advance: Callable[[Array, Any], Any]
) -> Callable[[Array], Array]:
    """`closed_form` up to step `until`. Each later value is `advance(step, the value before)`.

    An array of steps takes one pass up to the largest, and not a loop for each.
    """

    def go_on(reached: tuple[Array, Array], goal: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (last, value), (t, closed) = reached, goal
        start = jnp.where(last > until, value, closed)
        value = jax.lax.fori_loop(jnp.maximum(last, until) + 1, t + 1, advance, start)
        return (t, value), value

    def at(t: Array) -> Array:
        known = jnp.minimum(t, until)
        closed = jnp.broadcast_to(jnp.asarray(closed_form(known), float), t.shape)
        if t.ndim == 0:
            return jax.lax.fori_loop(known + 1, t + 1, advance, closed)
        order = jnp.argsort(t.ravel())
        nowhere = jnp.zeros((), t.dtype), jnp.zeros((), float)
        _, values = jax.lax.scan(go_on, nowhere, (t.ravel()[order], closed.ravel()[order]))
        return values[jnp.argsort(order)].reshape(t.shape)

    return in_float64(at)


def periodic(fn: Callable[[Array, Any], Any], period: Any) -> Callable[[Array], Array]:
    """`fn(step, period)` as a function of the step, for an `fn` that takes the remainder of the two."""
    if isinstance(period, Array):
        return lambda t: fn(t, period)
    if period == int(period) and period < 2**31:
        return lambda t: fn(t, int(period))
    return in_float64(lambda t: fn(t.astype(float), float(period)))


def half_cosine(done: Any, length: Any) -> Array:
    """`(1 + cos(pi * done / length)) / 2`, without that form's cancellation near its zeros."""
    return jnp.sin(jnp.pi / 2 * ((length - done) / length)) ** 2
