"""`check_training`: a plain loop on each side, for `watch` and `check_run`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad._bridge.devices import is_key
from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.links import by_leaf
from jaxgrad._bridge.loops import Loop, is_plateau, position, recall, torch_pair
from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.models import PyTree, by_keys, jax_model, replaced
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._bridge.snapshots import ModelState, OptimizerSnapshot
from jaxgrad._bridge.tensors import require, to_tensor
from jaxgrad._checks import check_count
from jaxgrad.parity._io.fields import loop_from
from jaxgrad.parity._judge.elementwise import has_cancelled
from jaxgrad.parity._judge.keys import Kind
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.numbers import folded, folded_change, is_float, largest
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.tolerances import RESOLUTION
from jaxgrad.parity._loop.check import checked_batches, running_loop
from jaxgrad.parity._loop.findings import RunReport
from jaxgrad.parity._loop.float64_run import Float64Run
from jaxgrad.parity._loop.jax_side import JaxStep, Port
from jaxgrad.parity._loop.real_run import free_run, take_steps
from jaxgrad.parity._loop.run import Run
from jaxgrad.parity._loop.user_step import Reported
from jaxgrad.parity._memory import explaining_memory
from jaxgrad.parity._model.check import torch_weights
from jaxgrad.parity._model.settings import wrong_weights
from jaxgrad.parity._optimizer.check import update_with_extras
from jaxgrad.parity._pipeline import Ledger, exclusive, undone_by
from jaxgrad.parity._trees import as_numpy, with_keys

if TYPE_CHECKING:
    import torch

    from jaxgrad.parity._placement import Placement

_DRIFTS_SHOWN = 3


def _with_cancelled_gradients(torch_results: Results) -> set[str]:
    """Return the parameters whose gradient is nothing but rounding."""
    names = set()
    for key, result in torch_results.items():
        if (
            key.kind is Kind.GRADIENT
            and result.exact is not None
            and has_cancelled(result, np.abs(result.exact))
        ):
            names.add(key.name)
    return names


def _drift(port: Port, steps: list[JaxStep]) -> dict[str, float]:
    """Return how far a free run ends from torch's, as a share of how far each parameter has moved."""
    pairing = port.pairing
    values = port.flax.values()
    start = pairing.leaves(port.loop.phases[0].before, values)
    end = pairing.leaves(port.loop.phases[-1].after, values)
    free = dict(zip(port.paths, free_run(port, steps), strict=True))
    shares = {}
    for link in pairing.parameter_links():
        if moved := largest(folded(link.read(end)) - folded(link.read(start))):
            shares[link.name] = largest(folded_change(link.read(end), link.read(free))) / moved
    return shares


def _notes_on_drift(shares: dict[str, float], cancelled: set[str]) -> list[str]:
    """Return where the free run has left torch's, although every single step is right."""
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


def _transformation_and_state(optimizer: Any) -> tuple[optax.GradientTransformation, optax.OptState]:
    if isinstance(optimizer, nnx.Optimizer):
        return optimizer.tx, nnx.as_pure(optimizer.opt_state)
    if not (type(optimizer) in (tuple, list) and len(optimizer) == 2):
        raise TypeError(f"optimizer must be an nnx.Optimizer or (tx, state), got {type(optimizer).__name__}")
    return optimizer[0], jax.tree.map(lambda x: x if hasattr(x, "dtype") else np.asarray(x), optimizer[1])


def _loop(optimizer: Any, scheduler: Any, steps_per_epoch: int | None) -> Loop:
    """Return the loop as `resume` was told it, with the number of updates so far."""
    loop = dataclasses.replace(recall(_transformation_and_state(optimizer)[0].update) or Loop())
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


@explaining_memory()
def _watched(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: Any,
    loop: Loop,
    loss: Callable[[Any, PyTree], torch.Tensor],
    before_step: Callable[[Any], object] | None,
    batches: list[PyTree],
    placement: Placement,
) -> Run:
    """Train the user's own torch objects under watch, and put them back as they were."""
    from jaxgrad.parity._draws.torch_side import seeded
    from jaxgrad.parity._float64.settings import grad_mode, plain_kernels
    from jaxgrad.parity._loop.torch_side import observing

    run = Run("run", f"torch {require().__version__}", {"steps": [], "pairing": None}, [], [])
    snapshot = OptimizerSnapshot(optimizer, scheduler)
    with undone_by(ModelState(model, Disk()).restore), undone_by(snapshot.restore):
        snapshot.work_on_copies()
        model.zero_grad()
        with (
            seeded(0, contextlib.nullcontext),
            grad_mode(True),
            plain_kernels(),
            observing(model, run, len(batches), float64=True, average=None, scaler=None) as observer,
        ):
            for count, batch in enumerate(batches, loop.count):
                with observer.copier.aside():
                    batch = jax.tree.map(lambda x: to_tensor(x) if isinstance(x, np.ndarray) else x, batch)
                    batch = placement.moved(batch)
                with observer.calling(batch):
                    value = loss(model, batch)
                value.backward()
                observer.backward.keep_gradients()
                if before_step is not None:
                    before_step(model)
                optimizer.step()
                model.zero_grad()
                if scheduler is not None and not is_plateau(scheduler):
                    loop.move(scheduler, count, count + 1)
    return run


def _first_and_arrays(batches: Iterable[PyTree]) -> tuple[PyTree, list[PyTree]]:
    """Return the first batch as it was given, and all as NumPy arrays. A loader may reuse its memory."""
    first = None
    arrays: list[PyTree] = []
    for batch in batches:
        if not arrays:
            first = batch
        arrays.append(as_numpy(batch))
    return first, arrays


def _is_random_key(leaf: Any) -> bool:
    """`jax.random.PRNGKey` makes a key of two plain integers."""
    return hasattr(leaf, "dtype") and (is_key(leaf) or (leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)))


def _plain_step(pairing: Pairing, optimizer: Any, loss: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `train_step` for any kind of model. Its batch comes with the keywords for the optimizer."""
    update = update_with_extras(_transformation_and_state(optimizer)[0])
    trained = by_leaf(pairing.parameter_links())

    def step(model: Any, state: optax.OptState, given: tuple[PyTree, dict[str, Any]]) -> Any:
        batch, extra = given
        flax = jax_model(model)
        values = flax.values()
        weights = [path for path in trained if is_float(values[path])]

        def forward(leaves: list[Any]) -> tuple[Any, list[Any]]:
            result, after = flax.call(
                loss, values | dict(zip(weights, leaves, strict=True)), None, (batch,), {}
            )
            return result, [after.get(path, x) for path, x in values.items()]

        (result, after), grads = jax.value_and_grad(forward, has_aux=True)([values[x] for x in weights])
        # torch's complex gradients are the conjugates of JAX's.
        gradients = {path: jnp.conj(x) for path, x in zip(weights, grads, strict=True)}
        params = flax.params()
        if isinstance(optimizer, nnx.Optimizer):
            params = nnx.as_pure(nnx.state(model, optimizer.wrt))
        by_param = {flax.param_path(path): x for path, x in zip(weights, grads, strict=True)}
        updates, state = update(
            replaced(jax.tree.map(jnp.zeros_like, params), by_param), state, params, **extra
        )
        stepped = by_keys(optax.apply_updates(params, updates))
        new = dict(zip(values, after, strict=True))
        new |= {path: stepped.get(flax.param_path(path), values[path]) for path in weights}
        return flax.with_values(new), state, Reported(result, gradients)

    return step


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
    the same random draws, so rounding cannot build up. A free run goes alongside: if it drifts although every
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

    Returns:
        The report. Its first failure names the step and the tensor at which the two loops first differ.

    Raises:
        TypeError: `optimizer` is neither an `nnx.Optimizer` nor `(tx, state)`.
        ValueError: `steps_per_epoch` comes without a scheduler, or the scheduler has no plain `step()`.
        MemoryError: It would need more memory than is free, or has run out of it.
    """
    from jaxgrad.parity._placement import device_of, with_placement

    pairing = pairing_of(mapping)
    ledger = Ledger("training in Flax against torch", tolerance)
    report = ledger.report
    torch_optimizer, scheduler = torch_pair(torch_optimizer, scheduler)
    _, state = _transformation_and_state(optimizer)
    loop = _loop(optimizer, scheduler, steps_per_epoch)
    flax = mapping.flax
    weights = torch_weights(mapping)
    report.findings += wrong_weights(pairing, weights, pairing.leaves(weights, flax.values()), flax).values()
    first_batch, batches = _first_and_arrays(batches)
    if not batches:
        ledger.require_a_step()
        return ledger.close()
    model = mapping.torch_model
    watched = functools.partial(
        _watched, model, torch_optimizer, scheduler, loop, torch_loss, before_step, batches
    )
    run = with_placement(watched, first_batch, device_of(model))
    report.unchecked += run.unchecked
    extras = [{} if active is None else {"active": mapping.active(active(batch))} for batch in batches]
    given = checked_batches(run, zip(with_keys(batches), jax.tree.map(np.asarray, extras), strict=True))
    port = Port(loop_from(run.given), pairing, flax, state, _plain_step(pairing, optimizer, flax_loss))
    # A loss that is given no key, by its batch or by its model, has to use the same one in each step.
    has_batch_key = any(map(_is_random_key, jax.tree.leaves(given.part(0, len(batches)))))
    has_key = has_batch_key or any(map(_is_random_key, flax.values().values()))
    findings = RunReport(
        port.loop,
        run.traces,
        pairing,
        ledger,
        is_data_given=True,
        used_keys={} if has_key else None,
    )
    cancelled = set()
    with running_loop("check_training", port) as show:
        real_run = take_steps(port, given, may_recut=False, show=show)
        for step in Float64Run(port, real_run.steps).measured_steps(show):
            findings.add_step(step, real_run.fixed_keys if has_key else [])
            cancelled |= _with_cancelled_gradients(step.torch_results)
        if report.ok:
            show("a free run")
            report.notes[:0] = _notes_on_drift(_drift(port, real_run.steps), cancelled)
    if is_plateau(scheduler):
        report.unchecked.append("ReduceLROnPlateau, which neither side was given a metric for")
    # The step is the check's own, so it has not forgotten to step an optimizer.
    return findings.finished(dataclasses.replace(real_run, unstepped=[]), has_average=False)
