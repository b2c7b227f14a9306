"""Checking a ported training run, step by step."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.mapping import check_mapping
from jaxgrad._bridge.tensors import require
from jaxgrad.parity import _noise
from jaxgrad.parity._arrays import as_numpy, for_torch, jax_precision
from jaxgrad.parity._compare import checked_tolerance, compare, excuse_noise
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._runs import FlaxSide, Results, TorchSide, Values
from jaxgrad.parity._settings import in_torch_layout, statistic_hint, with_hint, wrong_weights
from jaxgrad.parity._torch_run import device_of, dropout_rate
from jaxgrad.port import Mapping


def change_of(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.asarray(_noise.wide(after) - _noise.wide(before))


def update_allowance(optimizer: Any, param: np.ndarray, update: np.ndarray) -> float:
    """What any step may differ by: the rounding of the parameter, and that of the step's own arithmetic."""
    eps = _noise.epsilon(param.dtype)
    share = {16: 4 * eps, 32: 256 * eps, 64: 1e-11}[jax.numpy.finfo(param.dtype).bits]
    if isinstance(optimizer, require().optim.Muon):
        share = 2**-4  # It orthogonalises in bfloat16.
    scalars = [
        state[key] for state in optimizer.state.values() for key in ("mu_product", "eta") if key in state
    ]
    if scalars and scalars[0].element_size() == 4:
        share = max(share, 1e-5)  # NAdam and ASGD keep these in torch's default dtype.
    return share * _noise.scale_of(update) + 2 * eps * _noise.scale_of(param) * bool(update.any())


def _nearer_to_float64(expected: Results, actual: Results, exact: Any) -> dict[Any, float]:
    """The tolerances of the tensors for which the port is at most half as far from float64 as torch is.

    torch's long float32 sums, such as a softmax over a vocabulary, have a bias that a deep model amplifies.
    """
    found = {}
    for key in actual.keys() & exact.keys():
        theirs, ours = (_noise.change(exact[key], np.asarray(x[key]), jumps=True) for x in (expected, actual))
        if 2 * ours < theirs:
            found[key] = 1.5 * theirs
    return found


def _judged(
    expected: Results, actual: Results, rerun: Callable[..., Results], step: int, tolerance: float | None
) -> list[Finding]:
    """Measure torch's rounding noise, but only until it explains every difference."""
    errors = {key: _noise.change(expected[key], np.asarray(x), jumps=True) for key, x in actual.items()}

    def unexplained(keys: Iterable[Any], allowed: dict[Any, float]) -> list[Any]:
        return [key for key in keys if errors[key] > allowed[key]]

    def enough(keys: Collection[Any], measurements: Iterable[dict[Any, float]]) -> dict[Any, float]:
        for allowed in measurements:
            if not unexplained(keys, allowed):
                break
        return allowed

    exact = functools.cache(lambda: rerun("float64"))
    usual = excused = enough(errors, _noise.growing_allowances(expected, map(rerun, range(3)), exact))
    if tolerance is None and (left := unexplained(errors, usual)):
        excused = usual | _nearer_to_float64(expected, actual, _noise.widened(expected, exact))
        # Rounding can push an activation across a kink. If it does so in torch as well, that is no fault.
        if left := unexplained(left, excused):
            reruns = (rerun(trial, 2) for trial in range(8))
            jumpy = enough(left, _noise.growing_allowances(expected, reruns, jumps=True))
            excused |= {key: jumpy[key] for key in left}
    findings = []
    for key, x in actual.items():
        noisy = usual[key] < errors[key] <= excused[key]
        finding = compare(
            *key, expected[key], x, (excused if noisy else usual)[key], tolerance=tolerance, step=step
        )
        findings.append(
            dataclasses.replace(finding, status="noise") if noisy and finding.status == "ok" else finding
        )
    return findings


def _one_step(
    torch: TorchSide, flax: FlaxSide, state: Any, batch: Any, step: int, tolerance: float | None
) -> tuple[list[Finding], Any]:
    """Both sides start from torch's weights, and both optimizers get torch's gradients."""
    links, before, start = (
        {link.name: link for link in torch.links},
        torch.weights(),
        copy.deepcopy(torch.model),
    )
    expected = torch.backward(torch.model, for_torch(batch, device_of(torch.model)))
    loss, values, grads = flax.backward(flax.from_torch(before, flax.mapping.flax.values()), batch)
    actual = {("loss", "value"): loss}
    for name, what in list(expected)[1:]:
        source = (
            values
            if what == "statistic"
            else jax.tree.map(np.conj, {p: grads[p] for p in links[name].paths if p in grads})
        )
        if links[name].paths[0] in source:
            actual[name, what] = in_torch_layout(links[name], source)

    findings = _judged(expected, actual, functools.partial(torch.rerun, start, batch), step, tolerance)
    findings = [with_hint(f, statistic_hint(links[f.name])) if f.what == "statistic" else f for f in findings]
    theirs = {name: np.conj(grad) for (name, what), grad in expected.items() if what == "gradient"}
    torch.step()
    values, state = flax.step(values, flax.from_torch(theirs, grads), state, batch)
    for name, after in torch.weights().items():
        if (name, "statistic") not in expected:
            update, ours = (change_of(before[name], x) for x in (after, in_torch_layout(links[name], values)))
            allowed = update_allowance(torch.optimizer, before[name], update)
            finding = compare(name, "update", update, ours, allowed, tolerance=tolerance, step=step)
            findings.append(
                with_hint(finding, "" if name in theirs else " It has no gradient in torch, which skips it.")
            )
    return findings, state


def _drift(torch: TorchSide, values: Values, findings: list[Finding]) -> list[str]:
    """Where the free run has left torch's, although every single step is right."""
    noisy, notes = {f.name for f in findings if f.status == "noise" and f.what == "gradient"}, []
    weights = torch.weights()
    for link in torch.links:
        expected = weights[link.name]
        finding = compare(
            link.name, "", expected, in_torch_layout(link, values), 100 * _noise.allowance(expected)
        )
        if finding.status == "fault":
            why = " Its gradient is nothing but rounding noise, which the optimizer scales up." * (
                link.name in noisy
            )
            notes.append(
                (
                    not why,
                    -finding.error,
                    f"{link.name} drifts by {finding.error:.0e} in a free run: amplified rounding noise, "
                    f"not a fault.{why}",
                )
            )
    return [note for *_, note in sorted(notes)[:3]] + [f"{len(notes) - 3} more tensors drift likewise"] * (
        len(notes) > 3
    )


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
) -> Report:
    """Train copies of both sides, and name the first step and tensor at which they truly differ.

    Each step compares the loss, the statistics, the gradients and the updates, from the same weights and with
    the same gradients, so rounding cannot build up. A free run goes alongside: if it drifts although every
    step is right, a note reports that as amplified noise. Dropout is off, and the models keep their modes.

    Args:
        mapping: From `port.match`, with the weights copied.
        torch_optimizer: The reference.
        optimizer: An `nnx.Optimizer`, or for Linen `(tx, state)`.
        torch_loss: `torch_loss(model, batch)` returns a scalar.
        flax_loss: Likewise. For Linen, `flax_loss(variables, batch)` returns `(loss, changed variables)`.
        batches: One pytree of NumPy arrays per step. Python values in it are passed on as they are.
        scheduler: torch's scheduler, stepped after every step.
        before_step: Called with the torch model before each step, for clipping.
        active: From a batch to the flags for `mapping.active`, if the Flax loop passes `active=`.
        tolerance: Replaces the measured tolerances, relative to each tensor's largest element.
    """
    check_mapping(mapping)
    checked_tolerance(tolerance)
    report = Report("training in Flax against torch", list(wrong_weights(mapping)))
    torch, flax = (
        TorchSide(mapping, torch_optimizer, scheduler, torch_loss, before_step),
        FlaxSide(mapping, optimizer, flax_loss, active),
    )
    free, free_state, state = mapping.flax.values(), flax.initial_state, flax.initial_state
    with require().random.fork_rng(devices=[]), jax_precision(mapping.flax.values()):
        for step, batch in enumerate(map(as_numpy, batches), 1):
            if step == 1 and torch.is_random(batch):
                raise ValueError(
                    "torch_loss gives different results for the same batch: turn off its randomness"
                )
            findings, state = _one_step(torch, flax, state, batch, step, tolerance)
            report.findings += findings
            free, free_state = flax.step(*flax.backward(free, batch)[1:], free_state, batch)
    if not report.failures:
        report.notes += _drift(torch, free, report.findings)
    excuse_noise(report)
    if any(map(dropout_rate, mapping.torch_model.modules())):
        report.unchecked.append("dropout, which was turned off on both sides")
    return report
