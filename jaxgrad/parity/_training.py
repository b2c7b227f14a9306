"""Checking a ported training run, step by step."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxgrad.parity import _noise
from jaxgrad.parity._arrays import as_numpy, for_jax, for_torch, jax_precision
from jaxgrad.parity._compare import checked_tolerance, compare
from jaxgrad.parity._flax_run import FlaxRun
from jaxgrad.parity._optimizer import change_of, update_allowance
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._settings import in_torch_layout, statistic_hint, with_hint, wrong_weights
from jaxgrad.parity._torch_run import device_of, dropout_rate, moved_copy, turn_off_dropout
from jaxgrad.port import Mapping
from jaxgrad.port._flax import Path, keys
from jaxgrad.port._mapping import named_tensors
from jaxgrad.port._torch import require

Results = dict[tuple[str, str], np.ndarray]
Values = dict[Path, Any]


class _Torch:
    """A copy of the torch side of the run."""

    def __init__(
        self, mapping: Mapping, optimizer: Any, scheduler: Any, loss_fn: Any, before_step: Any
    ) -> None:
        self.model, self.optimizer, self.scheduler = copy.deepcopy(
            (mapping.torch_model, optimizer, scheduler)
        )
        self.links, self.loss_fn, self.before_step = mapping.links, loss_fn, before_step
        turn_off_dropout(self.model)

    def weights(self) -> dict[str, np.ndarray]:
        tensors = named_tensors(self.model)
        return {link.name: as_numpy(tensors[link.name]) for link in self.links}

    def backward(self, model: Any, batch: Any) -> Results:
        """The loss, the buffers after the forward pass and the gradients that exist, as they arise."""
        model.zero_grad()
        with require().enable_grad():
            loss = self.loss_fn(model, for_torch(batch, device_of(model)))
            loss.backward()
        tensors, parameters = named_tensors(model), dict(model.named_parameters(remove_duplicate=False))
        results = {("loss", "value"): as_numpy(loss)}
        results |= {
            (k.name, "statistic"): as_numpy(tensors[k.name]) for k in self.links if k.name not in parameters
        }
        with_grad = [k.name for k in reversed(self.links) if tensors[k.name].grad is not None]
        return results | {(name, "gradient"): as_numpy(tensors[name].grad) for name in with_grad}

    def reruns(self, model: Any, batch: Any, trials: int, strength: float = 1) -> Iterable[Results]:
        for trial in range(trials):
            moved = jax.tree.map(lambda x, trial=trial: _noise.jitter(x, trial, strength), batch)
            yield self.backward(moved_copy(model, trial, strength), moved)

    def step(self) -> None:
        if self.before_step is not None:
            self.before_step(self.model)
        self.optimizer.step()
        if self.scheduler is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # A copy does not notice its optimizer's steps.
                self.scheduler.step()


class _Flax:
    """The Flax side of the run, as pure functions of its leaves."""

    def __init__(self, mapping: Mapping, optimizer: Any, loss_fn: Any, active: Any) -> None:
        is_nnx = isinstance(optimizer, nnx.Optimizer)
        tx, self.initial_state = (optimizer.tx, nnx.as_pure(optimizer.opt_state)) if is_nnx else optimizer
        self.mapping, self.run, self.active = mapping, FlaxRun(mapping, loss_fn), active
        like = nnx.as_pure(nnx.state(mapping.flax_model, optimizer.wrt)) if is_nnx else mapping.flax.params()
        self.treedef: Any
        pairs, self.treedef = jax.tree.flatten_with_path(like)
        self.paths = [keys(path) if mapping.flax.is_nnx else ("params", *keys(path)) for path, _ in pairs]
        update = optax.with_extra_args_support(tx).update

        @jax.jit
        def apply(params: Any, grads: Any, state: Any, extra: Any) -> tuple[Any, Any]:
            updates, state = update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        self._apply = apply

    def backward(self, values: Values, batch: Any) -> tuple[Any, Values, Values]:
        def loss_fn(params: Values) -> tuple[Any, Values]:
            loss, after = self.run(values | params, (for_jax(batch),))
            return loss, {path: after[path] for path in values if path not in params}

        (loss, rest), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            {path: values[path] for path in self.paths}
        )
        return loss, values | rest, grads

    def step(self, values: Values, grads: Values, state: Any, batch: Any) -> tuple[Values, Any]:
        extra = {} if self.active is None else {"active": self.mapping.active(self.active(batch))}
        params, state = self._apply(
            *(self.treedef.unflatten(v[p] for p in self.paths) for v in (values, grads)), state, extra
        )
        return values | dict(zip(self.paths, jax.tree.leaves(params), strict=True)), state

    def from_torch(self, arrays: dict[str, np.ndarray], like: Values) -> Values:
        links = (link for link in self.mapping.links if link.name in arrays)
        pairs = (
            pair for link in links for pair in zip(link.paths, link.to_flax(arrays[link.name]), strict=True)
        )
        return like | {path: jax.numpy.asarray(x, like[path].dtype) for path, x in pairs if path in like}


def _one_step(
    torch: _Torch, flax: _Flax, state: Any, batch: Any, step: int, tolerance: float | None
) -> tuple[list[Finding], Any]:
    """Both sides start from torch's weights, and both optimizers get torch's gradients."""
    links, before, start = (
        {link.name: link for link in torch.links},
        torch.weights(),
        copy.deepcopy(torch.model),
    )
    expected = torch.backward(torch.model, batch)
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

    def judged(allowed: dict[Any, float]) -> list[Finding]:
        return [
            compare(*key, expected[key], x, allowed[key], tolerance=tolerance, step=step)
            for key, x in actual.items()
        ]

    findings = judged(_noise.allowances(expected, torch.reruns(start, batch, 3)))
    if any(finding.status == "fault" for finding in findings):
        # Rounding can push an activation across a kink. If it does so in torch as well, that is no fault.
        second = judged(_noise.allowances(expected, torch.reruns(start, batch, 8, strength=2), jumps=True))
        findings = [
            dataclasses.replace(new, status="noise") if old.status == "fault" != new.status else old
            for old, new in zip(findings, second, strict=True)
        ]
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


def _drift(torch: _Torch, values: Values, findings: list[Finding]) -> list[str]:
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
    checked_tolerance(tolerance)
    report = Report("training in Flax against torch", list(wrong_weights(mapping)))
    torch, flax = (
        _Torch(mapping, torch_optimizer, scheduler, torch_loss, before_step),
        _Flax(mapping, optimizer, flax_loss, active),
    )
    free, free_state, state = mapping.flax.values(), flax.initial_state, flax.initial_state
    with require().random.fork_rng(devices=[]), jax_precision(mapping.flax.tree()):
        for step, batch in enumerate(map(as_numpy, batches), 1):
            if step == 1 and not _noise.same_results(
                *(
                    {
                        key: value
                        for key, value in torch.backward(moved_copy(torch.model, None), batch).items()
                        if key[1] != "gradient"
                    }
                    for _ in range(2)
                )
            ):
                raise ValueError(
                    "torch_loss gives different results for the same batch: turn off its randomness"
                )
            findings, state = _one_step(torch, flax, state, batch, step, tolerance)
            report.findings += findings
            free, free_state = flax.step(*flax.backward(free, batch)[1:], free_state, batch)
    if report.ok:
        report.notes += _drift(torch, free, report.findings)
    if any(map(dropout_rate, mapping.torch_model.modules())):
        report.unchecked.append("dropout, which was turned off on both sides")
    return report
