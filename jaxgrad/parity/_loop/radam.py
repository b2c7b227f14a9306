"""RAdam, whose first steps are those of plain momentum. They show neither its `eps` nor its rectification."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxgrad.parity._cause.frames import frames_of
from jaxgrad.parity._float64.jaxprs import variables, walk
from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._jax_internals import AnyJaxpr
from jaxgrad.parity._judge.finding import Finding, finding_on
from jaxgrad.parity._judge.keys import Key, Kind, step_key
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.rules import is_same_setting

_THRESHOLD = 5.0
_LATEST = 1000  # With a small beta2, the threshold is never reached.


def _radam_groups(step: WatchedStep) -> dict[str, Mapping[str, Any]]:
    """A run does not name its optimizers, but no other of torch's has just these options."""
    groups: dict[str, Mapping[str, Any]] = {}
    for name, group in step.groups.items():
        has_options = {"betas", "eps", "decoupled_weight_decay"} <= group.keys()
        is_adam_or_nadam = "amsgrad" in group or "momentum_decay" in group
        if has_options and not is_adam_or_nadam and "step" in step.state.get(name, {}):
            groups[name] = group
    return groups


def _first_adaptive_step(beta2: float, threshold: float) -> int | None:
    for count in range(1, _LATEST):
        length = 2 / (1 - beta2) - 1 - 2 * count * beta2**count / (1 - beta2**count)
        if length > threshold:
            return count
    return None


def _optax_settings(
    jaxpr: AnyJaxpr, injected: Sequence[Mapping[str, float]]
) -> tuple[set[float], set[float]]:
    """Return the `eps` and the `threshold` of each `optax.radam`, unless they are unknown arrays."""
    own = [settings for settings in injected if {"b2", "eps", "threshold"} <= settings.keys()]
    found = {"add": {x["eps"] for x in own}, "ge": {x["threshold"] for x in own}}
    roots = set()
    for visit in walk(jaxpr):
        eqn = visit.eqn
        name = eqn.primitive.name
        if name == "sqrt":
            roots.update(eqn.outvars)
        is_setting = name == "ge" or (name == "add" and not roots.isdisjoint(variables(eqn.invars)))
        if is_setting and any("scale_by_radam" in frame.function for frame in frames_of(eqn)):
            if isinstance(eqn.invars[1], Literal):
                found[name].add(float(eqn.invars[1].val))
            elif not own:
                return set(), set()
    return found["add"], found["ge"]


def wrong_radam_settings(
    step: WatchedStep,
    jaxpr: AnyJaxpr,
    injected: Sequence[Mapping[str, float]],
    jax_results: Results,
    number: int,
) -> Iterator[Finding]:
    """Yield the first setting of torch's RAdam that no `optax.radam` of the port has, if it has any."""
    groups = _radam_groups(step)
    if not groups:
        return
    all_eps, thresholds = _optax_settings(jaxpr, injected)
    for name, group in groups.items():
        if step_key(Kind.RATE, name, number) in jax_results:
            continue  # An optimizer of `jaxgrad.optim` steps it, whose settings are compared anyway.
        beta2 = float(group["betas"][1])
        starts = [_first_adaptive_step(beta2, x) for x in thresholds]
        if all_eps and not any(is_same_setting(group["eps"], x) for x in all_eps):
            setting, in_torch, in_jax = "eps", group["eps"], all_eps
        elif starts and _first_adaptive_step(beta2, _THRESHOLD) not in starts:
            setting, in_torch, in_jax = "threshold", _THRESHOLD, thresholds
        else:
            continue
        detail = f"It is {in_torch:g} in torch, but {' or '.join(f'{x:g}' for x in sorted(in_jax))} in JAX."
        yield finding_on(
            Key(name, f"the optimizer's {setting}", number, Kind.SETTING), "fault", "form", detail
        )
        return


def unseen_adaptive_steps(steps: Sequence[WatchedStep]) -> list[str]:
    """Return a line for `unchecked`, if an RAdam has taken none of its adaptive steps in these."""
    missing = {}
    for step in steps:
        for name, group in _radam_groups(step).items():
            if (first := _first_adaptive_step(float(group["betas"][1]), _THRESHOLD)) is not None:
                missing[name] = first - int(np.asarray(step.state[name]["step"]))
    most = max([0, *missing.values()])
    if not most:
        return []
    return [
        "RAdam's adaptive steps, in which its eps and its rectification first act: "
        f"watch {len(steps) + most} steps to cover them"
    ]
