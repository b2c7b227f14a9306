"""torch's and transformers' schedulers as formulas, which hold for a run of any length."""

import functools
import math
from collections.abc import Callable
from typing import Any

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


class Untranslatable(Exception):
    """The scheduler is sound, but only a table can stand in for it."""


def _from_transformers(fn: functools.partial[float]) -> Factor:
    """Their functions branch in Python, but their arguments say how long the run is."""
    given = fn.keywords
    if "timescale" in given:  # The inverse square root, which has no end.
        warm_up = given["num_warmup_steps"]
        scale = given["timescale"]
        return lambda t: jnp.where(
            t < warm_up, t / max(1, warm_up), (scale / jnp.maximum(t - warm_up + scale, 1)) ** 0.5
        )
    phases = sum(given.get(f"num_{phase}_steps") or 0 for phase in ("warmup", "stable", "decay"))
    end = math.ceil(max(given.get("num_training_steps") or 0, phases))
    last = fn(end + 1)
    stays = all(fn(t) == last for t in (end + 2, end + end // 3 + 3, 2 * end + 5, 10 * end + 7))
    # One that goes on oscillating is tabulated to twice its length, and is NaN from there on.
    length = end + 2 if stays else 2 * end + 2
    afterwards = last if stays else math.nan
    table = np.array([fn(t) for t in range(length)], float)
    return lambda t: jnp.asarray(table).at[t].get(mode="fill", fill_value=afterwards)


def _factor(fn: Factor, kind: str) -> Factor:
    """`fn` for a traced step, after comparing the two at steps far beyond those that are simulated."""
    if isinstance(fn, functools.partial) and fn.func.__module__ == "transformers.optimization":
        return _from_transformers(fn)
    steps = []
    expected = []
    for step in np.geomspace(1, 1e6, 60).astype(int).tolist():
        try:
            expected.append(float(fn(step)))
        except (ValueError, IndexError, ArithmeticError, TypeError):
            break
        steps.append(step)
    try:
        actual = jnp.vectorize(schedules.lambda_lr(1.0, fn))(jnp.array(steps, jnp.int32))
    except Exception as error:  # It may hand the tracer to torch, to NumPy or to anything else.
        raise Untranslatable(f"JAX cannot trace the function of this {kind}") from error
    same = np.isclose(actual, expected, rtol=1e-3, atol=1e-6, equal_nan=True)
    if not same.all():
        raise Untranslatable(
            f"the function of this {kind} gives JAX another number at step {steps[same.argmin()]}"
        )
    return fn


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


def _translate(scheduler: Scheduler, index: int, factors: dict[int, Factor]) -> Schedule:
    kind = type(scheduler).__name__
    if type(scheduler) is require().optim.swa_utils.SWALR:
        final = float(scheduler.optimizer.param_groups[index]["swa_lr"])
        return schedules.swa_lr(
            float(scheduler.base_lrs[index]), final, scheduler.anneal_epochs, swa_anneal_strategy(scheduler)
        )
    if type(scheduler) is not getattr(require().optim.lr_scheduler, kind, None):
        raise Untranslatable(f"{kind} is not one of torch's own schedulers")
    if kind in ("SequentialLR", "ChainedScheduler"):
        parts = [_translate(part, index, factors) for part in scheduler_parts(scheduler)]
        if kind == "SequentialLR":
            return schedules.sequential_lr(parts, handovers(scheduler))
        return schedules.chained_scheduler(parts)
    lr = float(scheduler.base_lrs[index])
    if kind in _PLAIN:
        make, arguments = _PLAIN[kind]
        return make(lr, *(getattr(scheduler, name) for name in arguments))
    if kind == "MultiStepLR":
        return schedules.multi_step_lr(lr, scheduler.milestones.elements(), scheduler.gamma)
    if kind in ("LambdaLR", "MultiplicativeLR"):
        fn = scheduler.lr_lambdas[index]
        if id(fn) not in factors:
            factors[id(fn)] = _factor(fn, kind)
        if kind == "LambdaLR":
            return schedules.lambda_lr(lr, factors[id(fn)])
        return schedules.multiplicative_lr(lr, factors[id(fn)])
    if kind in ("CyclicLR", "OneCycleLR"):
        return _cyclic(scheduler, index, lr)
    raise Untranslatable(f"{kind} has no counterpart in jaxgrad.schedules")


def translate(scheduler: Scheduler, index: int, factors: dict[int, Factor]) -> Schedule:
    """The schedule of one group. `factors` lets the groups share the work on a function that they share."""
    try:
        return _translate(scheduler, index, factors)
    except (TypeError, ValueError) as error:
        raise Untranslatable(str(error)) from error
