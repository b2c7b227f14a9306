"""torch's and transformers' schedulers as formulas, which hold for a run of any length."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad import schedules
from jaxgrad._bridge.loops import Scheduler
from jaxgrad._bridge.tensors import require
from jaxgrad._bridge.torch_internals import (
    cyclic_scale_fn,
    handovers,
    one_cycle_shape,
    scheduler_parts,
    swa_anneal_strategy,
)
from jaxgrad.port._schedule.simulation import PAST_THE_END
from jaxgrad.schedules import Schedule

Factor = Callable[[Any], Any]
# torch's class: (our function, the attributes that are its arguments after the rate)
_PLAIN: dict[str, tuple[Callable[..., Schedule], tuple[str, ...]]] = {
    "StepLR": (schedules.step_lr, ("step_size", "gamma")),
    "ExponentialLR": (schedules.exponential_lr, ("gamma",)),
    "ConstantLR": (schedules.constant_lr, ("factor", "total_iters")),
    "LinearLR": (schedules.linear_lr, ("start_factor", "end_factor", "total_iters")),
    "PolynomialLR": (schedules.polynomial_lr, ("total_iters", "power")),
    "CosineAnnealingLR": (schedules.cosine_annealing_lr, ("T_max", "eta_min")),
    "CosineAnnealingWarmRestarts": (schedules.cosine_annealing_warm_restarts, ("T_0", "T_mult", "eta_min")),
}
_OF_LAMBDAS = {"LambdaLR": schedules.lambda_lr, "MultiplicativeLR": schedules.multiplicative_lr}


class Untranslatable(Exception):
    """The scheduler is sound, but only a table can stand in for it."""


def _last_defined_step(fn: Factor, defined: int, undefined: int) -> int:
    """Return the step between the two after which Python cannot compute `fn`, by bisection."""
    steps = range(defined, undefined)
    first_undefined = bisect.bisect_left(steps, True, key=lambda step: _in_python(fn, step) is None)
    return steps[first_undefined - 1]


def _in_python(fn: Factor, step: int) -> float | None:
    """Return the factor as torch gets it. `(1 - step / steps) ** 0.9` has none after its last step."""
    try:
        return float(fn(step))
    except PAST_THE_END:
        return None


class _Lambda(NamedTuple):
    """The arguments for `lambda_lr` or `multiplicative_lr` that stand for one of torch's functions."""

    fn: Factor
    total_steps: int | None = None


def _from_transformers(fn: functools.partial[float]) -> _Lambda:
    """Their functions branch in Python, but their arguments say how long the run is."""
    given = fn.keywords
    if "timescale" in given:  # The inverse square root, which has no end.
        warm_up = given["num_warmup_steps"]
        scale = given["timescale"]

        def inverse_square_root(t: jax.Array) -> jax.Array:
            decayed = (scale / jnp.maximum(t - warm_up + scale, 1)) ** 0.5
            return jnp.where(t < warm_up, t / max(1, warm_up), decayed)

        return _Lambda(inverse_square_root)
    phases = sum(given.get(f"num_{phase}_steps") or 0 for phase in ("warmup", "stable", "decay"))
    end = math.ceil(max(given.get("num_training_steps") or 0, phases))
    last = fn(end + 1)
    stays = all(fn(t) == last for t in (end + 2, end + end // 3 + 3, 2 * end + 5, 10 * end + 7))
    if not stays:  # The cosines go on oscillating.
        return _Lambda(fn, 2 * end + 1)
    table = np.array([fn(t) for t in range(end + 2)], float)
    return _Lambda(lambda t: jnp.asarray(table)[jnp.minimum(t, end + 1)])


def _traced(fn: Factor, kind: str) -> _Lambda:
    """Compare `fn` in JAX with `fn` in Python, at steps far beyond those that are simulated."""
    steps: list[int] = []
    expected = []
    last_step = None
    for step in np.geomspace(1, 1e6, 60).astype(int).tolist():
        factor = _in_python(fn, step)
        if factor is None:
            last_step = _last_defined_step(fn, max(steps, default=0), step)
            break
        steps.append(step)
        expected.append(factor)
    try:
        actual = jnp.vectorize(schedules.lambda_lr(1.0, fn))(jnp.array(steps, jnp.int32))
    except Exception as error:  # It may hand the tracer to torch, to NumPy or to anything else.
        raise Untranslatable(f"JAX cannot trace the function of this {kind}") from error
    same = np.isclose(actual, expected, rtol=1e-3, atol=1e-6, equal_nan=True)
    if not same.all():
        raise Untranslatable(
            f"the function of this {kind} gives JAX another number at step {steps[same.argmin()]}"
        )
    if last_step:
        # Where Python raises, JAX would go on with NaN. A table stops the run there instead.
        return _Lambda(fn, last_step)
    return _Lambda(fn)


def _cyclic(scheduler: Scheduler, index: int, lr: float) -> Schedule:
    group = scheduler.optimizer.param_groups[index]
    cycled: dict[str, Any] = {"cycle_momentum": scheduler.cycle_momentum}
    cycled |= {name: float(group[name]) for name in ("base_momentum", "max_momentum") if name in group}
    if type(scheduler).__name__ == "CyclicLR":
        up = round(scheduler.total_size * scheduler.step_ratio, 9)
        shape = (scheduler.mode, scheduler.gamma, cyclic_scale_fn(scheduler), scheduler.scale_mode)
        return schedules.cyclic_lr(
            lr, float(scheduler.max_lrs[index]), up, scheduler.total_size - up, *shape, **cycled
        )
    most, first, least = (float(group[name]) for name in ("max_lr", "initial_lr", "min_lr"))
    phases = one_cycle_shape(scheduler)
    return schedules.one_cycle_lr(
        most,
        scheduler.total_steps,
        pct_start=phases.pct_start,
        anneal_strategy=phases.anneal_strategy,
        div_factor=most / first,
        final_div_factor=first / least,
        three_phase=phases.three_phase,
        **cycled,
    )


class Translator:
    """Makes the schedule of each of a scheduler's groups."""

    def __init__(self) -> None:
        # Groups often share one function, which is then tabulated or compared only once.
        self._lambdas: dict[int, _Lambda] = {}

    def translate(self, scheduler: Scheduler, group: int) -> Schedule:
        try:
            return self._translate(scheduler, group)
        except (TypeError, ValueError) as error:
            kind = type(scheduler).__name__
            raise Untranslatable(
                f"jaxgrad.schedules has no formula for a {kind} with these settings"
            ) from error

    def _translate(self, scheduler: Scheduler, group: int) -> Schedule:
        kind = type(scheduler).__name__
        if type(scheduler) is require().optim.swa_utils.SWALR:
            return _swa(scheduler, group)
        if type(scheduler) is not getattr(require().optim.lr_scheduler, kind, None):
            raise Untranslatable(f"{kind} is not one of torch's own schedulers")
        parts = [self._translate(part, group) for part in scheduler_parts(scheduler)]
        if kind == "SequentialLR":
            return schedules.sequential_lr(parts, handovers(scheduler))
        if kind == "ChainedScheduler":
            return schedules.chained_scheduler(parts)
        lr = float(scheduler.base_lrs[group])
        if kind in _PLAIN:
            make, arguments = _PLAIN[kind]
            return make(lr, *(getattr(scheduler, name) for name in arguments))
        if kind == "MultiStepLR":
            return schedules.multi_step_lr(lr, scheduler.milestones.elements(), scheduler.gamma)
        if kind in _OF_LAMBDAS:
            fn, total_steps = self._lambda(scheduler.lr_lambdas[group], kind)
            return _OF_LAMBDAS[kind](lr, fn, total_steps=total_steps)
        if kind in ("CyclicLR", "OneCycleLR"):
            return _cyclic(scheduler, group, lr)
        raise Untranslatable(f"{kind} has no counterpart in jaxgrad.schedules")

    def _lambda(self, fn: Factor, kind: str) -> _Lambda:
        if id(fn) in self._lambdas:
            return self._lambdas[id(fn)]
        if isinstance(fn, functools.partial) and fn.func.__module__ == "transformers.optimization":
            found = _from_transformers(fn)
        else:
            found = _traced(fn, kind)
        self._lambdas[id(fn)] = found
        return found


def _swa(scheduler: Scheduler, group: int) -> Schedule:
    first = float(scheduler.base_lrs[group])
    final = float(scheduler.optimizer.param_groups[group]["swa_lr"])
    return schedules.swa_lr(first, final, scheduler.anneal_epochs, swa_anneal_strategy(scheduler))
