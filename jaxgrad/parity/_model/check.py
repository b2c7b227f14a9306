"""Checking a ported model, at once or from a recording."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgrad._bridge.disk import Disk, OnDisk
from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.models import call_model, jax_model
from jaxgrad._bridge.pairing import Pairing, Weights
from jaxgrad._bridge.snapshots import ModelState
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy
from jaxgrad._checks import check_choice
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._draws.draw import UNREPEATABLE_DRAW, Draw
from jaxgrad.parity._draws.outcomes import Forced, explore
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._io.verdict import save_port
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.comparison import ModelCheck
from jaxgrad.parity._model.passes import Mode, Parts, PassInputs, Reference, outputs_among
from jaxgrad.parity._model.stored import (
    Stored,
    pairing_from,
    reference_from,
    stored_key,
    stored_pairing,
    stored_pass,
    trace_key,
)
from jaxgrad.parity._pipeline import Show, checked_tolerance, exclusive, running
from jaxgrad.parity._trees import as_numpy

if TYPE_CHECKING:
    import torch

    StateDict = collections.abc.Mapping[str, torch.Tensor]


def torch_weights(mapping: Mapping) -> Weights:
    """They share the model's memory where they can."""
    tensors = named_tensors(mapping.torch_model)
    return {link.name: to_numpy(tensors[link.name]) for link in mapping.links}


class _TorchModel(NamedTuple):
    """Ready to run."""

    model: torch.nn.Module
    weights: Weights
    snapshot: Callable[[], ModelState]


@contextlib.contextmanager
def _ready(mapping: Mapping, state_dict: StateDict | None) -> Iterator[_TorchModel]:
    model = mapping.torch_model
    if state_dict is None and any(x.is_meta for x in model.parameters()):
        state_dict = mapping.copied_from
        if state_dict is None:
            raise ValueError("the torch model is on the meta device: pass its weights as state_dict=")
    if state_dict is None:
        yield _TorchModel(model, torch_weights(mapping), lambda: ModelState(model, Disk()))
        return
    from jaxgrad.parity._model.streaming import with_weights

    with with_weights(model, mapping.fitted(state_dict)) as streaming, streaming.active():
        weights = {link.name: streaming.weights[link.name] for link in mapping.links}
        yield _TorchModel(model, weights, lambda: ModelState(model, Disk(), streaming.tensors))


def _running(
    name: str, weights: Iterable[Any], has_jax_side: bool = True
) -> contextlib.AbstractContextManager[Show]:
    """Reserve memory for JAX's gradients, and for three of the largest tensor with their float64 copies."""
    sizes = Sizes.of(weights)
    memory = max(sizes.total * has_jax_side + 4 * sizes.largest, 10 * sizes.largest) + sizes.least_room
    return running(name, memory, disk=4 * sizes.total)


def _references(
    ready: _TorchModel,
    pairing: Pairing,
    torch_fn: Callable[..., PyTree],
    inputs: tuple[tuple[PyTree, ...], dict[str, PyTree]],
    mask: np.ndarray | None,
    modes: Sequence[str],
    order: int,
    seed: int,
    unchecked: list[str],
) -> list[Reference]:
    from jaxgrad.parity._model.torch_side import TorchPass
    from jaxgrad.parity._placement import Placement, device_of, with_placement

    if isinstance(modes, str) or not modes:
        raise ValueError(f"modes must be a tuple of 'eval', 'train' or both, got {modes!r}")
    for mode in modes:
        check_choice("each of modes", mode, ("eval", "train"))

    check_choice("order", order, (0, 1))
    snapshot = functools.cache(ready.snapshot)  # It has a copy of the weights on disk.

    arrays = as_numpy(inputs)

    def reference(placement: Placement, mode: Mode, forced: Forced | None = None) -> Reference:
        given = PassInputs(arrays, mask)
        one = TorchPass(
            ready.model, snapshot, pairing, torch_fn, given, placement, mode, order, seed, unchecked, forced
        )
        outputs = outputs_among(one.real(0)).values()
        if mask is not None and all(given.mask_for(y) is None for y in outputs):
            raise ValueError(f"mask has the shape {mask.shape}, which no output's shape starts with")
        return one

    def in_mode(placement: Placement, mode: Mode) -> list[Reference]:
        found = [reference(placement, mode)]

        def forced_pass(name: str, forced: Forced) -> list[Draw]:
            found.append(reference(placement, mode._replace(forced_draws=name), forced))
            return found[-1].given.draws

        # A random branch, such as LayerDrop's, has to be seen both ways.
        explore(found[0].given.draws, forced_pass)
        return found

    def references(placement: Placement) -> list[Reference]:
        found = []
        for name in dict.fromkeys(modes):
            found += in_mode(placement, Mode(is_train=name == "train"))
        return found

    return with_placement(references, inputs, device_of(ready.model))


def _checked_mask(mask: ArrayLike | torch.Tensor | None) -> np.ndarray | None:
    if mask is None:
        return None
    flags = np.asarray(as_numpy(mask)) != 0
    if not flags.any():
        raise ValueError("mask must be true at the positions to compare, but it is true nowhere")
    return flags


@exclusive
def check_model(
    mapping: Mapping,
    *inputs: PyTree,
    kwargs: dict[str, PyTree] | None = None,
    modes: Sequence[str] = ("eval", "train"),
    mask: ArrayLike | torch.Tensor | None = None,
    torch_fn: Callable[..., PyTree] = call_model,
    flax_fn: Callable[..., PyTree] | None = None,
    channels_last: bool | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    state_dict: StateDict | None = None,
    order: int = 1,
) -> Report:
    """Compare two models' weights, settings, outputs, statistics, gradients and randomness.

    The gradients are taken only once the outputs agree. A failure names the layer, or the gap between two,
    and the line on each side at which the results first differ. A large cotangent is tried too, which shows
    a gradient clip that one side lacks. The port gets torch's random draws in place of its own. Both models
    end as they began.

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
        channels_last: Whether the JAX model takes its images with the channels last. By default that is the
            layout which it accepts or, if both fit, the one that agrees. The report says what was assumed.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        seed: For the cotangents and torch's random draws.
        state_dict: Weights for the torch model, as in `record_model`.
        order: 0 for the forward pass only, and 1 for the gradients too.

    Returns:
        The report. It has one failure for each layer or gap that is at fault.

    Raises:
        ValueError: A model has no weights to run on, `mask` fits no output, or `modes` or `order` is not one
            of the choices.
        MemoryError: It would need more memory than is free, or has run out of it.

    Examples:
        >>> flax_model = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
        >>> mapping = port.match(torch.nn.Sequential(torch.nn.LayerNorm(4)), flax_model)
        >>> print(parity.check_model(mapping, np.eye(4, dtype=np.float32)).failures[0].detail)
        It is 1e-05 in torch, but 1e-06 in Flax.
    """
    pairing = pairing_of(mapping)
    given = inputs, dict(kwargs or {})
    flags = _checked_mask(mask)
    checked_tolerance(tolerance)
    mapping.flax.function(flax_fn)
    with (
        _running("check_model", mapping.torch_model.parameters()) as show,
        _ready(mapping, state_dict) as ready,
    ):
        flax = jax_model(mapping.flax_model)
        check = ModelCheck(pairing, ready.weights, flax, flax_fn, channels_last, tolerance, show)
        return check.run(
            _references(ready, pairing, torch_fn, given, flags, modes, order, seed, check.report.unchecked)
        )


@dataclasses.dataclass
class _Recorder:
    """Takes all that a replay could ask of a live model."""

    disk: Disk = dataclasses.field(default_factory=Disk)
    passes: dict[str, Stored] = dataclasses.field(default_factory=dict)
    traces: dict[str, Stored] = dataclasses.field(default_factory=dict)
    results: Results = dataclasses.field(default_factory=dict)

    def _take(self, reference: Reference) -> Parts:
        parts, add_noise = reference.measured(reference.order)
        add_noise()
        self.results |= {stored_key(part, reference.mode): x for part, x in parts.items()}
        with searching():  # Without a trace the verdict stands, and says that it has no line.
            if trace := reference.trace(reference.order):
                self.traces[trace_key(reference.mode)] = trace.stored(self.disk)
        return parts

    def add(self, reference: Reference) -> None:
        parts = self._take(reference)
        is_linear = None
        if reference.is_unrepeatable():
            reference.given.draws.append(UNREPEATABLE_DRAW)
        elif reference.order:
            is_linear = reference.is_linear()
        # The gradients of a linear backward pass follow from the plain ones, and need no room.
        large_parts = self._take(reference.with_large_cotangents()) if is_linear is False else {}
        if reference.given.draws:
            reference.note_seeded_draws(reference.given.draws)
        self.passes[reference.mode.stored_name] = stored_pass(reference.given, parts, is_linear, large_parts)


@exclusive
def record_model(
    mapping: Mapping,
    *inputs: PyTree,
    kwargs: dict[str, PyTree] | None = None,
    modes: Sequence[str] = ("eval", "train"),
    mask: ArrayLike | torch.Tensor | None = None,
    torch_fn: Callable[..., PyTree] = call_model,
    channels_last: bool | None = None,
    seed: int = 0,
    state_dict: StateDict | None = None,
    order: int = 1,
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
        seed: For the cotangents and torch's random draws.
        state_dict: Weights to run the torch model on, such as a checkpoint's. Each is in memory only while it
            is used, so the model may be on the meta device. There the default is what `copy_weights` was
            given.
        order: 0 for the forward pass only, and 1 for the gradients too.

    Returns:
        The recording, which `save` writes to a file.

    Raises:
        ValueError: A model has no weights to run on, `mask` fits no output, or `modes` or `order` is not one
            of the choices.
        MemoryError: It would need more memory than is free, or has run out of it.
    """
    pairing = pairing_of(mapping)
    unchecked: list[str] = []
    with (
        _running("record_model", mapping.torch_model.parameters(), has_jax_side=False) as show,
        _ready(mapping, state_dict) as ready,
    ):
        recorder = _Recorder()
        weights = {
            name: x if isinstance(x, OnDisk) else recorder.disk.keep(x) for name, x in ready.weights.items()
        }
        given = inputs, dict(kwargs or {})
        flags = _checked_mask(mask)
        for reference in _references(ready, pairing, torch_fn, given, flags, modes, order, seed, unchecked):
            show(reference.mode.name)
            recorder.add(reference)
    content = {
        "pairing": stored_pairing(pairing),
        "weights": weights,
        "channels_last": channels_last,
        "passes": recorder.passes,
    }
    recording = Recording.of("model", f"torch {require().__version__}", content, recorder.results, unchecked)
    return dataclasses.replace(recording, traces=recorder.traces)


def replay_model(
    recording: Recording,
    model: PyTree,
    flax_fn: Callable[..., PyTree] | None,
    tolerance: float | None,
    save: PathLike | None,
) -> Report:
    given = recording.given
    flax = jax_model(model)
    pairing = pairing_from(given["pairing"])
    pairing.check_fits(flax, given["weights"])
    flax.function(flax_fn)
    with _running("replay", given["weights"].values()) as show:
        check = ModelCheck(pairing, given["weights"], flax, flax_fn, given["channels_last"], tolerance, show)
        check.keeps_results = save is not None
        check.report.unchecked += recording.unchecked
        results = recording.results()
        references: list[Reference] = [
            reference_from(name, stored, results, recording.traces)
            for name, stored in given["passes"].items()
        ]
        report = check.run(references, may_be_fresh=True)
    if save is not None:
        replayed = Recording.of("model", f"jax {jax.__version__}", given, check.results, recording.unchecked)
        save_port(replayed, report, save)
    return report
