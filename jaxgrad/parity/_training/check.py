"""Checking a ported loss and optimizer, step by step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgrad._bridge.loops import Loop, is_plateau, position, recall, torch_pair
from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import Values
from jaxgrad._checks import check_count
from jaxgrad.parity._float64.program import real_precision
from jaxgrad.parity._judge.elementwise import has_cancelled
from jaxgrad.parity._judge.findings import with_hint
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import folded, folded_change, largest
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.tolerances import RESOLUTION
from jaxgrad.parity._memory import Sizes, trim_heap
from jaxgrad.parity._model.check import torch_weights
from jaxgrad.parity._model.comparison import compare_parts
from jaxgrad.parity._model.pairing import Pairing, Weights, pairing_of
from jaxgrad.parity._model.passes import Part, Pass
from jaxgrad.parity._model.randomness import weigh_randomness
from jaxgrad.parity._model.settings import wrong_weights
from jaxgrad.parity._pipeline import Ledger, running
from jaxgrad.parity._process import exclusive
from jaxgrad.parity._training.jax_side import JaxTraining, transformation_and_state
from jaxgrad.parity._trees import as_numpy

_DRIFTS_SHOWN = 3


def _key(step: int, part: Part) -> Key:
    return Key("loss", "value", step) if part.role == "output" else Key(part.name, part.role, step)


def _as_sums(pairing: Pairing, changes: dict[str, Measured], like: Values) -> dict[str, Measured]:
    """torch's changes, added up where JAX keeps only the sum of two tensors."""
    names = pairing.summed()
    values = pairing.as_sums({name: changes[name].value for name in names}, like)
    exact = pairing.as_sums({name: np.asarray(changes[name].exact) for name in names}, like)
    return changes | {
        name: dataclasses.replace(changes[name], value=values[name], exact=exact[name]) for name in names
    }


def _drift(pairing: Pairing, start: Weights, end: Values, free: Values, cancelled: set[str]) -> list[str]:
    """Where the free run has left torch's, although every single step is right."""
    shares = {}
    for link in pairing.links:
        if link.name in start and (moved := largest(folded(link.read(end)) - start[link.name])):
            shares[link.name] = largest(folded_change(link.read(end), link.read(free))) / moved
    drifting = [name for name, share in shares.items() if share > RESOLUTION]
    # Those whose gradient has cancelled come first, since their drift has a known cause.
    drifting.sort(key=lambda name: (name not in cancelled, -shares[name]))
    notes = []
    for name in drifting[:_DRIFTS_SHOWN]:
        notes.append(
            f"{name} drifts by {shares[name]:.0e} of its displacement in a free run: amplified "
            "rounding noise, not a fault."
        )
        if name in cancelled:
            notes[-1] += " Its gradient is nothing but rounding noise, which the optimizer scales up."
    if len(drifting) > _DRIFTS_SHOWN:
        notes.append(f"{len(drifting) - _DRIFTS_SHOWN} more tensors drift likewise")
    return notes


def _loop(optimizer: Any, scheduler: Any, steps_per_epoch: int | None) -> Loop:
    """As `resume` was told, with the number of updates so far."""
    loop = dataclasses.replace(recall(transformation_and_state(optimizer)[0].update) or Loop())
    if steps_per_epoch is not None:
        check_count("steps_per_epoch", steps_per_epoch)
        if scheduler is None:
            raise ValueError("steps_per_epoch says how often the scheduler is stepped: pass scheduler= too")
        loop.steps_per_epoch = steps_per_epoch
    if scheduler is not None and position(scheduler) is None and loop.step_scheduler is None:
        raise ValueError(
            "this scheduler has no plain step(): use an optimizer from resume(..., step_scheduler=)"
        )
    return loop


@exclusive
def check_training(
    mapping: Mapping,
    torch_optimizer: Any,
    optimizer: Any,
    torch_loss: Callable[[Any, Any], Any],
    flax_loss: Callable[[Any, Any], Any],
    batches: Iterable[Any],
    *,
    scheduler: Any = None,
    before_step: Callable[[Any], object] | None = None,
    active: Callable[[Any], dict[str, Any]] | None = None,
    tolerance: float | None = None,
    steps_per_epoch: int | None = None,
) -> Report:
    """Train both sides in a plain loop, and name the first step and tensor at which they truly differ.

    Each step compares the loss, the statistics, the gradients and the updates, from the same weights and with
    the same gradients, so rounding cannot build up. A free run goes alongside: if it drifts although every
    step is right, a note reports that as amplified noise. The models keep their modes, and everything ends as
    it began. To check your own loop, with its accumulation and the rest, use `watch` and `check_run`.

    Args:
        mapping: From `port.match`, with the weights copied.
        torch_optimizer: The reference.
        optimizer: An `nnx.Optimizer`, or else `(tx, state)`.
        torch_loss: `torch_loss(model, batch)` returns a scalar.
        flax_loss: Likewise. For Linen, `flax_loss(variables, batch)` returns `(loss, changed variables)`.
        batches: One pytree of NumPy arrays per step. Python values in it are passed on as they are.
        scheduler: torch's scheduler. It is stepped as `resume` was told, or else after every step.
        before_step: Called with the torch model before each step, for clipping.
        active: From a batch to the flags for `mapping.active`, if the JAX loop passes `active=`.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        steps_per_epoch: The steps per `scheduler.step()`, for an optimizer that does not come from `resume`.
    """
    pairing = pairing_of(mapping)
    ledger = Ledger("training in Flax against torch", tolerance)
    ledger.require_a_step()
    real_only = tolerance is not None
    from jaxgrad.parity._training.torch_side import TorchTraining

    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    ours = JaxTraining(mapping, pairing, optimizer, flax_loss, active)
    like = mapping.flax.values()
    loop = _loop(optimizer, scheduler, steps_per_epoch)
    theirs = TorchTraining(
        mapping.torch_model, pairing, torch_optimizer, scheduler, loop, torch_loss, before_step
    )
    leaves = pairing.leaves(torch_weights(mapping), like)
    report = ledger.report
    report.findings += wrong_weights(pairing, torch_weights(mapping), leaves, mapping.flax)
    start = {link.name: folded(link.read(leaves)) for link in pairing.parameter_links()}
    taken = []
    cancelled = set()
    # Each side has its gradients and two moments, and torch's step has those in float64 too.
    memory = 12 * Sizes.of(p for p in mapping.torch_model.parameters() if p.requires_grad).total
    with running("check_training", memory) as show, theirs.running(), real_precision(like):
        for step, batch in enumerate(map(as_numpy, batches), 1):
            show(f"step {step}, the gradients")
            given = Pass(inputs=((batch,), {}))
            taken.append(given)
            reference = theirs.backward(given)
            cancelled |= {
                part.name
                for part, x in reference.items()
                if part.role == "gradient" and has_cancelled(x, np.abs(np.asarray(x.exact)))
            }
            parts, grads = ours.backward(given, leaves, reference, real_only)
            findings = compare_parts(reference, parts, functools.partial(_key, step), pairing, ledger)
            whole, program = ours.pass_for(given, leaves)
            findings = (
                weigh_randomness(findings, whole, whole.draws(program, leaves), "", report.notes) or findings
            )
            report.findings += [dataclasses.replace(finding, step=step) for finding in findings]
            if not grads:
                report.unchecked.append("the updates, since the losses differ in form")
                break

            show(f"step {step}, the updates")
            has_gradient = set(theirs.gradients())
            grads = ours.only_needed(grads, has_gradient)
            del leaves  # torch's step in float64 is the peak of the memory.
            trim_heap()
            expected = _as_sums(pairing, theirs.measure_step(), like)
            trim_heap()
            leaves = pairing.leaves(torch_weights(mapping), like)
            grads = ours.with_torchs(grads, theirs.gradients())
            for name, change in ours.measure_step(leaves, grads, batch, expected, real_only).items():
                finding = ledger.compare(
                    Key(name, "update", step), expected[name], change, Key(name, "update")
                )
                hint = "" if name in has_gradient else "It has no gradient in torch, which skips it."
                report.findings.append(with_hint(finding, hint))
            del grads
            theirs.step()
            leaves = pairing.leaves(torch_weights(mapping), like)
        if report.ok and taken:
            show("a free run")
            free = {path: np.asarray(like[path]) for path in leaves}
            state = ours.initial_state
            for given in taken:
                free, state = ours.free_step(free, state, given)
            report.notes[:0] = _drift(pairing, start, leaves, free, cancelled)
    if is_plateau(scheduler):
        report.unchecked.append("ReduceLROnPlateau, which neither side was given a metric for")
    return ledger.close()
