"""Checking a ported model, at once or from a recording."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import jax_model
from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy
from jaxgrad._checks import check_choice
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._judge.findings import checked_tolerance
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._model.comparison import ModelCheck
from jaxgrad.parity._model.pairing import Pairing, Weights, pairing_of
from jaxgrad.parity._model.passes import Pass, Reference
from jaxgrad.parity._model.runners import call_model, runner_for
from jaxgrad.parity._model.stored import (
    pairing_from,
    reference_from,
    stored_key,
    stored_pairing,
    stored_reference,
)
from jaxgrad.parity._process import exclusive
from jaxgrad.parity._progress import progress
from jaxgrad.parity._trees import as_numpy, own_generator


def torch_weights(mapping: Mapping) -> Weights:
    """They share the model's memory where they can."""
    tensors = named_tensors(mapping.torch_model)
    return {link.name: to_numpy(tensors[link.name]) for link in mapping.links}


def _references(
    mapping: Mapping,
    pairing: Pairing,
    torch_fn: Callable[..., Any],
    given: Pass,
    modes: Sequence[str],
    seed: int,
    show: Callable[[str], None],
    unchecked: list[str],
) -> Iterator[Reference]:
    from jaxgrad.parity._model.torch_side import TorchPass

    if isinstance(modes, str) or not modes:
        raise ValueError(f"modes must be a tuple of 'eval', 'train' or both, got {modes!r}")
    for mode in modes:
        check_choice("each of modes", mode, ("eval", "train"))

    def trace(one: TorchPass) -> Trace:
        return one.trace(ModelState(mapping.torch_model))

    for mode in dict.fromkeys(modes):
        show(f"{mode} mode in torch")
        own = dataclasses.replace(given, cotangents={})
        one = TorchPass(mapping.torch_model, pairing, torch_fn, own, mode == "train", own_generator(seed))
        state = ModelState(mapping.torch_model)
        unchecked += one.leave_out_what_torch_refuses(state)
        parts = one.measure(state)
        del state  # It is a copy of the weights.
        outputs = [found.value for part, found in parts.items() if part.role == "output"]
        if given.mask is not None and all(own.mask_for(y) is None for y in outputs):
            raise ValueError(f"mask has the shape {given.mask.shape}, which no output's shape starts with")
        yield Reference(mode, own, parts, functools.cache(functools.partial(trace, one)))


def _given(inputs: tuple[PyTree, ...], kwargs: Any, mask: Any) -> Pass:
    if mask is not None:
        mask = np.asarray(as_numpy(mask)) != 0
        if not mask.any():
            raise ValueError("mask must be true at the positions to compare, but it is true nowhere")
    return Pass(as_numpy((inputs, dict(kwargs or {}))), mask)


@exclusive
def check_model(
    mapping: Mapping,
    *inputs: PyTree,
    kwargs: dict[str, PyTree] | None = None,
    modes: Sequence[str] = ("eval", "train"),
    mask: Any = None,
    torch_fn: Callable[..., Any] = call_model,
    flax_fn: Callable[..., Any] | None = None,
    channels_last: bool | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare two models' weights, settings, outputs, statistics, gradients and randomness.

    A failure names the layer, or the gap between two, and the line on each side at which they part. Both
    models end as they began.

    Args:
        mapping: From `port.match`, with the weights copied.
        *inputs: Arrays in torch's layout. Real data finds faults at kinks that random numbers miss.
        kwargs: Keyword inputs, for both models.
        modes: `("eval",)` for a port that only serves inference.
        mask: Such as an attention mask. Where it is 0, outputs whose first axes have its shape are left out.
        torch_fn: `torch_fn(model, *inputs, **kwargs)`, if calling the model does not give what is to be
            compared.
        flax_fn: Likewise. Linen needs it, as `flax_fn(variables, *inputs, train)`, which returns
            `(output, changed variables)` as `apply(..., mutable=[...])` does.
        channels_last: Whether the JAX model takes its images with the channels last. By default it does if it
            has Flax's convolutions and accepts that shape. The report says what was assumed.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        seed: For the cotangents.

    Examples:
        >>> flax_model = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
        >>> mapping = port.match(torch.nn.Sequential(torch.nn.LayerNorm(4)), flax_model)
        >>> print(parity.check_model(mapping, np.eye(4, dtype=np.float32)).failures[0].detail)
        It is 1e-05 in torch, but 1e-06 in Flax.
    """
    pairing = pairing_of(mapping)
    given = _given(inputs, kwargs, mask)
    checked_tolerance(tolerance)
    runner_for(mapping.flax, flax_fn)
    with progress("check_model") as show:
        flax = jax_model(mapping.flax_model)
        check = ModelCheck(pairing, torch_weights(mapping), flax, flax_fn, channels_last, tolerance, show)
        return check.run(
            _references(mapping, pairing, torch_fn, given, modes, seed, show, check.report.unchecked)
        )


@exclusive
def record_model(
    mapping: Mapping,
    *inputs: PyTree,
    kwargs: dict[str, PyTree] | None = None,
    modes: Sequence[str] = ("eval", "train"),
    mask: Any = None,
    torch_fn: Callable[..., Any] = call_model,
    channels_last: bool | None = None,
    seed: int = 0,
) -> Recording:
    """Run the torch side of `check_model`, for `replay` to compare with later.

    The recording holds the weights, the pairing and a trace of torch's lines, so `replay` needs only the
    model.

    Args:
        mapping: From `port.match`.
        *inputs: Arrays in torch's layout.
        kwargs: Keyword inputs, for both models.
        modes: "eval", "train" or both.
        mask: Where it is 0, outputs whose first axes have its shape are left out.
        torch_fn: `torch_fn(model, *inputs, **kwargs)`, if calling the model does not give what is to be
            compared.
        channels_last: Whether the JAX model takes its images with the channels last, as in `check_model`.
        seed: For the cotangents.
    """
    pairing = pairing_of(mapping)
    passes = {}
    traces = {}
    results = Results()
    unchecked: list[str] = []
    with progress("record_model") as show:
        for reference in _references(
            mapping, pairing, torch_fn, _given(inputs, kwargs, mask), modes, seed, show, unchecked
        ):
            passes[reference.mode] = stored_reference(reference)
            with contextlib.suppress(
                Exception
            ):  # Without its twin a verdict stands, and says it has no line.
                traces[reference.mode] = trace.stored() if (trace := reference.trace()) else {}
            results |= {stored_key(part, reference.mode): x for part, x in reference.parts.items()}
    weights = {name: np.array(x) for name, x in torch_weights(mapping).items()}
    content = {
        "pairing": stored_pairing(pairing),
        "weights": weights,
        "channels_last": channels_last,
        "passes": passes,
    }
    recording = Recording.of("model", f"torch {require().__version__}", content, results, unchecked)
    return dataclasses.replace(recording, traces=traces)


def replay_model(
    recording: Recording,
    model: Any,
    flax_fn: Callable[..., Any] | None,
    tolerance: float | None,
    save: PathLike | None,
) -> Report:
    given = recording.given
    flax = jax_model(model)
    pairing = pairing_from(given["pairing"])
    pairing.check_fits(flax, given["weights"])
    runner_for(flax, flax_fn)
    with progress("replay") as show:
        check = ModelCheck(pairing, given["weights"], flax, flax_fn, given["channels_last"], tolerance, show)
        check.report.unchecked += recording.unchecked
        results = recording.results()
        references = (
            reference_from(stored, mode, results, recording.traces.get(mode))
            for mode, stored in given["passes"].items()
        )
        report = check.run(references, may_be_fresh=True)
    if save is not None:
        Recording.of("model", f"jax {jax.__version__}", given, check.results, recording.unchecked).save(save)
    return report
