"""Reading a live torch scheduler as a schedule, and moving one to a later step."""

import copy
import math
import types
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad import schedules
from jaxgrad._bridge.tensors import require
from jaxgrad.schedules import Schedule

# torch's class: (our function, the attributes that are its arguments after the rate)
_PLAIN: dict[str, tuple[Any, tuple[str, ...]]] = {
    "StepLR": (schedules.step_lr, ("step_size", "gamma")),
    "ExponentialLR": (schedules.exponential_lr, ("gamma",)),
    "ConstantLR": (schedules.constant_lr, ("factor", "total_iters")),
    "LinearLR": (schedules.linear_lr, ("start_factor", "end_factor", "total_iters")),
    "PolynomialLR": (schedules.polynomial_lr, ("total_iters", "power")),
    "CosineAnnealingLR": (schedules.cosine_annealing_lr, ("T_max", "eta_min")),
    "CosineAnnealingWarmRestarts": (schedules.cosine_annealing_warm_restarts, ("T_0", "T_mult", "eta_min")),
}


def is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, require().optim.lr_scheduler.ReduceLROnPlateau)


def position(scheduler: Any) -> int:
    """How often the scheduler has been stepped."""
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else position(scheduler._schedulers[0])


def momentum_of(group: dict[str, Any]) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum", 0))


def _translate(scheduler: Any, index: int) -> Schedule:
    kind, group = type(scheduler).__name__, scheduler.optimizer.param_groups[index]
    if type(scheduler) is not getattr(require().optim.lr_scheduler, kind, None):
        raise TypeError(f"{kind} is not one of torch's own schedulers")
    if kind in ("SequentialLR", "ChainedScheduler"):
        parts = [_translate(part, index) for part in scheduler._schedulers]
        if kind == "SequentialLR":
            return schedules.sequential_lr(parts, scheduler._milestones)
        return schedules.chained_scheduler(parts)
    lr = float(scheduler.base_lrs[index])
    if kind in _PLAIN:
        return _PLAIN[kind][0](lr, *(getattr(scheduler, name) for name in _PLAIN[kind][1]))
    if kind == "MultiStepLR":
        return schedules.multi_step_lr(lr, scheduler.milestones.elements(), scheduler.gamma)
    if kind in ("LambdaLR", "MultiplicativeLR"):
        try:
            return (schedules.lambda_lr if kind == "LambdaLR" else schedules.multiplicative_lr)(
                lr, scheduler.lr_lambdas[index]
            )
        except TypeError as error:
            raise TypeError(f"JAX cannot trace the function of this {kind}") from error
    cycled = {"cycle_momentum": scheduler.cycle_momentum}
    cycled |= {name: group[name] for name in ("base_momentum", "max_momentum") if name in group}
    if kind == "CyclicLR":
        up = round(scheduler.total_size * scheduler.step_ratio, 9)
        shape = (scheduler.mode, scheduler.gamma, scheduler._scale_fn_custom, scheduler.scale_mode)
        return schedules.cyclic_lr(
            lr, scheduler.max_lrs[index], up, scheduler.total_size - up, *shape, **cycled
        )
    return schedules.one_cycle_lr(
        group["max_lr"],
        scheduler.total_steps,
        pct_start=(scheduler._schedule_phases[0]["end_step"] + 1) / scheduler.total_steps,
        anneal_strategy=scheduler._anneal_func_type,
        div_factor=group["max_lr"] / group["initial_lr"],
        final_div_factor=group["initial_lr"] / group["min_lr"],
        three_phase=len(scheduler._schedule_phases) == 3,
        **cycled,
    )


def detached_copy(scheduler: Any) -> Any:
    """A copy that steps copies of the optimizer's groups, without copying any tensors in them."""
    optimizer = scheduler.optimizer
    groups = [copy.deepcopy({**group, "params": []}) for group in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=groups, defaults=optimizer.defaults, step=None)
    return copy.deepcopy(scheduler, {id(optimizer): stand_in})


def advance(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That optimizer.step() was not called in between.
        for _ in range(steps):
            scheduler.step()


def _tabulate(scheduler: Any, index: int, total_steps: int) -> Schedule:
    """The values that stepping a copy of the scheduler really gives, from now up to `total_steps`."""
    if total_steps < position(scheduler):
        raise ValueError(f"total_steps is {total_steps}, but the scheduler is at step {position(scheduler)}")
    clone = detached_copy(scheduler)
    group = clone.optimizer.param_groups[index]
    rows = [(float(group["lr"]), momentum_of(group))] * (position(scheduler) + 1)
    while len(rows) <= total_steps:
        advance(clone, 1)
        rows.append((float(group["lr"]), momentum_of(group)))
    rates, momenta = np.array(rows).T
    momentum = schedules.lambda_lr(1.0, momenta.__getitem__, total_steps=total_steps)
    table = schedules.lambda_lr(1.0, rates.__getitem__, total_steps=total_steps)
    return Schedule(rates[0], table, momentum=momentum if np.ptp(momenta) else None)


def schedule_for(scheduler: Any, index: int, total_steps: int | None) -> Schedule:
    """The schedule of one parameter group, checked against the rate that the group has now."""
    now, step = float(scheduler.optimizer.param_groups[index]["lr"]), position(scheduler)
    try:
        schedule = _translate(scheduler, index)
        rate = float(jax.jit(schedule)(jnp.int32(step)))
        if not math.isclose(rate, now, rel_tol=1e-4, abs_tol=1e-7 * schedule.base):
            raise ValueError(
                f"group {index} has the rate {now:g}, but its scheduler alone gives {rate:g} at step {step}. "
                "Was the rate set by hand, or was only one of the two restored from a checkpoint?"
            )
    except (TypeError, ValueError) as error:
        if total_steps is None:
            raise ValueError(
                f"{error}\nPass total_steps= to have torch's own rates tabulated up to that step."
            ) from error
        return _tabulate(scheduler, index, total_steps)
    return schedule
