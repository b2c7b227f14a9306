"""Checking a ported model, layer by layer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxgrad._bridge.adapters import owner
from jaxgrad._bridge.mapping import check_mapping
from jaxgrad._bridge.tensors import require
from jaxgrad.parity import _noise, _views
from jaxgrad.parity._arrays import as_numpy, is_conv, jax_precision
from jaxgrad.parity._compare import checked_tolerance, excuse_noise
from jaxgrad.parity._flax_run import FlaxRun
from jaxgrad.parity._isolation import Isolation
from jaxgrad.parity._report import Finding, Report
from jaxgrad.parity._settings import wrong_settings, wrong_weights
from jaxgrad.parity._torch_run import Trace, dropout_rate, trace
from jaxgrad.port import Mapping

_TRIALS = 3


def _call(model: Any, *inputs: Any) -> Any:
    return model(*inputs)


def _innermost_layers(mapping: Mapping) -> dict[str, str]:
    """The layers to isolate: those with paired tensors, and those that have none on either side."""
    owners = {owner(mapping.torch_model, name)[0] for link in mapping.links for name in link.names}
    flax_names = [
        name for link in mapping.links for path in link.paths for name in mapping.flax.leaves[path].names
    ]
    found = {}
    for name, twin in mapping.layers.items():
        layer = mapping.torch_model.get_submodule(name)
        if name in owners:
            wanted = not any(other.startswith(f"{name}.") for other in owners)
        else:
            bare = not list(layer.children()) and dropout_rate(layer) is None
            wanted = bare and not any(leaf.startswith(f"{twin}.") for leaf in flax_names)
        if name and twin and wanted:
            found[name] = twin
    return found


def _reference(run: Callable[..., Trace]) -> tuple[Trace, dict[Any, float]] | None:
    """torch's trace and its tolerances, or None if it is random."""
    with require().random.fork_rng(devices=[]):
        reference = _noise.repeatable(
            run, lambda found: {k: v for k, v in found.values.items() if k[0] != "grad"}
        )
        if reference is None:
            return None
        reruns = (run(trial).values for trial in range(_TRIALS))
        return reference, _noise.allowances(reference.values, reruns, lambda: run("float64").values)


def _forward(make: Callable[[Any], Isolation], views: list[Any]) -> Isolation:
    """The forward pass with the input layout that gets furthest. An error after a fault is swallowed."""
    attempts: list[tuple[Isolation, Exception | None]] = []
    for view in views:
        isolation, error = make(view), None
        try:
            isolation.values()
        except Exception as raised:  # The user's model can raise anything.
            error = raised
        if error is None and all(finding.status != "fault" for finding in isolation.forward):
            return isolation
        attempts.append((isolation, error))

    def progress(attempt: tuple[Isolation, Any]) -> tuple[int, bool]:
        statuses = [finding.status for finding in attempt[0].forward]
        return [*statuses, "fault"].index("fault"), attempt[1] is None

    isolation, error = max(attempts, key=progress)
    if error is not None:
        if all(finding.status != "fault" for finding in isolation.forward):
            raise error
        isolation.broke = True
    return isolation


def check_model(
    mapping: Mapping,
    *inputs: Any,
    torch_fn: Callable[..., Any] = _call,
    flax_fn: Callable[..., Any] | None = None,
    channels_last: bool | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare two models' weights, settings, activations, statistics and gradients, in eval and train mode.

    Each Flax layer gets torch's own input, so a failure names the faulty layer, or the gap between two. It
    works on copies, with dropout off.

    Args:
        mapping: From `port.match`, with the weights copied.
        *inputs: NumPy arrays in torch's layout. Real data finds faults at kinks that random numbers miss.
        torch_fn: `torch_fn(model, *inputs)`, if calling the model does not give just what is to be compared.
        flax_fn: Likewise. Linen needs it, as `flax_fn(variables, *inputs, train)`, which returns
            `(output, changed variables)` as `apply(..., mutable=[...])` does.
        channels_last: Whether the Flax model takes its images with the channels last. None tries both.
        tolerance: Replaces the measured tolerances, relative to each tensor's largest element.
        seed: For the cotangents.

    Examples:
        >>> flax_model = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
        >>> mapping = port.match(torch.nn.Sequential(torch.nn.LayerNorm(4)), flax_model)
        >>> print(parity.check_model(mapping, np.eye(4, dtype=np.float32)).failures[0])
        0: eps. It is 1e-05 in torch, but 1e-06 in Flax.
    """
    check_mapping(mapping)
    if flax_fn is None and not isinstance(mapping.flax.model, nnx.Module):
        raise ValueError("Linen variables do not know their module: pass flax_fn")
    checked_tolerance(tolerance)
    inputs, layers = as_numpy(inputs), _innermost_layers(mapping)
    run = FlaxRun(mapping, flax_fn or _call, set(layers.values()))
    views: list[_views.View] = [_views.channels_last if channels_last else _views.as_is]
    has_images = any(_noise.is_inexact(x) and x.ndim > 2 for x in jax.tree.leaves(inputs))
    if channels_last is None and has_images:
        views.insert(0 if any(map(is_conv, mapping.torch_model.modules())) else 1, _views.channels_last)
    report = Report("model in Flax against torch", list(wrong_weights(mapping)))
    later: list[Finding] = []
    for train in (False, True):
        run_torch = functools.partial(trace, mapping, torch_fn, layers, inputs, train, seed)
        if (measured := _reference(run_torch)) is None:
            report.unchecked.append(
                f"{'train' if train else 'eval'} mode, in which the torch model is random"
            )
            continue
        reference, allowed = measured
        with jax_precision(inputs, mapping.flax.values()):
            isolation = _forward(
                functools.partial(
                    Isolation, mapping, run, layers, reference, allowed, train, tolerance, inputs
                ),
                views,
            )
            views = [isolation.input_view]
            whole = [] if isolation.broke else isolation.whole()
            if whole and all(finding.status != "fault" for finding in whole):
                report.unchecked += [
                    f"{doubt.label}, whose shape differs harmlessly" for doubt in isolation.doubts
                ]
                isolation.forward = [
                    finding for finding in isolation.forward if finding not in isolation.doubts
                ]
            said = {finding for finding in report.findings if finding.status == "fault"}
            report.findings += [finding for finding in isolation.forward if finding not in said]
            if isolation.broke:
                report.unchecked.append(f"the rest of {isolation.mode}, since the Flax model raised an error")
            else:
                later += whole + isolation.gradients()
        skipped = set(layers) - {reference.calls[i].layer for i in isolation.order}
        if skipped:
            reason = "not called on both sides, or only under a JAX transformation"
            report.unchecked.append(
                f"on their own in {isolation.mode} ({reason}): {', '.join(sorted(skipped))}"
            )
    for name, twin in mapping.layers.items():
        if name not in layers:
            later += wrong_settings(
                name or "the model", mapping.torch_model.get_submodule(name), mapping.flax.objects.get(twin)
            )
    report.findings += later
    excuse_noise(report)
    if views == [_views.channels_last]:
        report.notes.append("the Flax model was given its inputs with the channels last")
    if any(map(dropout_rate, mapping.torch_model.modules())):
        report.unchecked.append("dropout, which was turned off on both sides")
    report.unchecked += [f"{name}, which the mapping ignores" for name in mapping.ignored]
    return report
