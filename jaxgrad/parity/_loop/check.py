"""`watch` and `check_run`: record a few steps of a torch loop, and take the same with the user's JAX step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from jaxgrad._bridge.devices import mesh_of
from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.models import JaxModel, jax_model
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count
from jaxgrad._params import PyTree
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._io.fields import WatchedLoop, loop_from
from jaxgrad.parity._io.recording import PathLike, Recording, opened
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._loop.accumulation import Batches
from jaxgrad.parity._loop.findings import RunReport
from jaxgrad.parity._loop.float64_run import Float64Run
from jaxgrad.parity._loop.jax_side import Port
from jaxgrad.parity._loop.optimizer_state import has_average
from jaxgrad.parity._loop.real_run import RealRun, take_steps
from jaxgrad.parity._loop.run import Run, rounds
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.stored import pairing_from, stored_pairing
from jaxgrad.parity._pipeline import Ledger, Show, exclusive, running

if TYPE_CHECKING:
    import torch


@contextlib.contextmanager
def watch(
    torch_model: torch.nn.Module | Mapping,
    steps: int = 4,
    *,
    float64: bool = True,
    average: object = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Iterator[Run]:
    """Observe the first steps of any torch loop inside the block, for `check_run`. It changes no number.

    A step is one round in which each of the loop's optimizers steps at least once. The loop may make those
    inside the block, may draw random numbers, and may go on for longer. What changes in a step waits in a
    temporary file. The run is filled in when the block ends. On a GPU the loop keeps its TF32 and its fused
    kernels, and the check allows for them or names the setting that would settle it.

    Args:
        torch_model: The module that is trained, or a mapping from `port.match`, which `save` then stores too.
        steps: How many. One that a loss scaler skips counts.
        float64: Repeat the watched steps in float64 as they run. Without that, watching is quicker and
            takes less memory, but the check may be inconclusive, and always is in half precision.
        average: The loop's `AveragedModel`, or its copy of the model, to compare with `optim.ema` or
            `optim.swa`.
        scaler: The loop's `GradScaler`, to compare its scale with `optim.grad_scaler`'s.

    Returns:
        A context manager that gives the `Run`.

    Raises:
        TypeError: `torch_model` is neither a module nor a mapping.
        ValueError: `average` is not an average of this model.
        MemoryError: It would need more memory than is free. Or the float64 run ran out of it, which is raised
            once the loop has ended.

    Examples:
        >>> layer = torch.nn.Linear(2, 1)
        >>> with parity.watch(layer, steps=2) as run:
        ...     optimizer = torch.optim.SGD(layer.parameters())
        ...     for x in torch.ones(3, 2):
        ...         layer(x).backward()
        ...         optimizer.step()
        >>> run.inputs[1]
        [((array([1., 1.], dtype=float32),), {})]
    """
    torch = require()
    from jaxgrad.parity._loop.torch_side import observing

    check_count("steps", steps)
    run = Run("run", f"torch {torch.__version__}", {"steps": [], "pairing": None}, [], [])
    if isinstance(torch_model, Mapping):
        run.given["pairing"] = stored_pairing(pairing_of(torch_model))
        torch_model = torch_model.torch_model
    if not isinstance(torch_model, torch.nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(torch_model).__name__}")
    with observing(torch_model, run, steps, float64, average, scaler):
        yield run
    if len(run.steps) < steps:
        run.unchecked.append(f"steps after {len(run.steps)}, where the loop ended")


def checked_batches(run: Run, batches: Iterable[PyTree] | None) -> Batches:
    count = len(run.steps)
    if not count:
        raise ValueError(
            "run has no steps: the loop inside `watch` has to call the model and then optimizer.step(), "
            "outside any CUDA graph"
        )
    if batches is None:
        if not all(run.inputs):
            raise ValueError(
                "the loop did not call the watched model itself, so its inputs are unknown: pass batches="
            )
        return Batches(run.inputs)
    rest = iter(batches)
    given = list(itertools.islice(rest, len(run.given["steps"])))
    if not given:
        raise ValueError(f"batches is empty, but the run has {count} steps")
    return Batches(given, rest)


def _check_batch_count(loop: WatchedLoop, real_run: RealRun, batches: Batches, report: Report) -> None:
    """Raise if the batches have ended before the rounds, and say so if a failed check has left some over."""
    all_rounds = rounds(loop.phases)
    spans = [step.span for step in real_run.torch_steps]
    used = real_run.batch_count
    has_gathered = used > len(spans)
    # A port that gathers too many micro-batches runs out of them too, and its faults say more.
    if (
        len(spans) < len(all_rounds)
        and spans == all_rounds[: len(spans)]
        and not (has_gathered and report.failures)
    ):
        count = len(batches.part(0, used + Watching.MOST_MICRO_BATCHES))
        message = (
            f"batches has {count} entries, but the run has {len(all_rounds)} steps, skipped ones included"
        )
        if count > len(spans):
            message += f". They make only {len(spans)}, since train_step gathers several for each step"
        raise ValueError(message)
    passes = sum(len(phase.losses) for phase in loop.phases)
    if report.failures and used < passes and len(batches.part(0, passes)) == passes:
        report.notes.append(
            f"the port has made its {len(spans)} steps of the first {used} batches, and the rest were "
            f"not used. torch has made them of {passes} backward passes"
        )


def _pairing_and_model(run: Run, mapping: Mapping | PyTree) -> tuple[Pairing, JaxModel]:
    if isinstance(mapping, Mapping):
        return pairing_of(mapping), mapping.flax
    if run.given["pairing"] is None:
        raise TypeError(
            "mapping must come from port.match, unless the run was saved with run.save(path, mapping)"
        )
    return pairing_from(run.given["pairing"]), jax_model(mapping)


@contextlib.contextmanager
def running_loop(name: str, port: Port) -> Iterator[Show]:
    values = port.flax.values()
    sizes = Sizes.of(values.values())
    trained = Sizes.of(port.loop.phases[0].grads.values())
    # The real step has its results beside its arguments. The float64 one has a few of the largest tensor.
    memory = max(sizes.total + 7 * trained.total, sizes.least_room + 4 * sizes.largest + 8 * trained.largest)
    with (
        running(name, memory, disk=2 * sizes.total + 20 * trained.total) as show,
        real_precision(values),
        mesh_of(list(values.values())),
    ):
        yield show


@exclusive
def check_run(
    run: Run | Recording | PathLike,
    mapping: Mapping | PyTree,
    optimizer: PyTree,
    train_step: Callable[..., object],
    batches: Iterable[PyTree] | None = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Drive your own JAX step through the steps that `watch` saw, each from torch's weights, and compare.

    Your step gets torch's random draws in place of its own. The check compares the loss, the gradients' norm
    before clipping, the changes of the weights and of the buffers, and the optimizer's state. It names the
    first step and tensor that differ, and if the gradients do, the line on each side. It works on copies of
    the model and the optimizer.

    Args:
        run: From `watch`, or the path of a saved one.
        mapping: From `port.match`. For a run that was saved with its mapping, the JAX model is enough.
        optimizer: Whatever `train_step` takes, in the state that torch's had when the watch began. It may be
            several optimizers, as in a tuple.
        train_step: `train_step(model, optimizer, batch)`, jitted or not. With NNX it works in place.
            Otherwise it returns `(model, optimizer)`, and may return more after those.
        batches: One for each call of `train_step`, which may take fewer or more of torch's optimizer steps
            than one round. Calls that only gather gradients, as under `optax.MultiSteps`, make one step with
            the call that moves the weights. The default is `run.inputs`.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.

    Returns:
        The report. Its first failure names the step and the tensor at which the two loops first differ.

    Raises:
        TypeError: `run` is not from `watch`, `mapping` is only a model and the run was saved without a
            mapping, or `train_step` does not return the model and the optimizer.
        ValueError: The run has no steps, it is of another model, or there are too few batches.
        MemoryError: It would need more memory than is free, or has run out of it.
    """
    recording = opened(run)
    if recording.kind != "run":
        raise TypeError(f"run must come from parity.watch, but it is the recording of a {recording.kind}")
    watched = Run(**vars(recording))
    pairing, flax = _pairing_and_model(watched, mapping)
    ledger = Ledger(f"run in JAX against {watched.source}", tolerance)
    ledger.report.unchecked += watched.unchecked
    given = checked_batches(watched, batches)
    loop = loop_from(watched.given)
    port = Port(loop, pairing, flax, optimizer, train_step)
    findings = RunReport(loop, watched.traces, pairing, ledger, is_data_given=batches is None, used_keys={})
    with running_loop("check_run", port) as show:
        # The run's own inputs come one round at a time, so only the user's batches can be cut otherwise.
        real_run = take_steps(port, given, may_recut=batches is not None, show=show)
        for step in Float64Run(port, real_run.steps).measured_steps(show):
            findings.add_step(step, real_run.fixed_keys)

    _check_batch_count(loop, real_run, given, ledger.report)
    ledger.report.title += f", over {len(real_run.steps)} steps"
    return findings.finished(real_run, has_average(optimizer))
