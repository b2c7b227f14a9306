"""Checking a ported model, at once or from a recording."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._bridge.mapping import Mapping
from jaxgrad._bridge.models import jax_model
from jaxgrad._bridge.tensors import named_tensors, require, to_numpy
from jaxgrad._checks import check_choice
from jaxgrad.parity._draws import Draw
from jaxgrad.parity._findings import checked_tolerance
from jaxgrad.parity._measured import Measured, Results
from jaxgrad.parity._model_jax import ModelCheck, Reference, stored_key
from jaxgrad.parity._pairing import Pairing, Weights, pairing_of
from jaxgrad.parity._passes import Activation, Activations, Part, Pass
from jaxgrad.parity._progress import progress
from jaxgrad.parity._recording import PathLike, Recording
from jaxgrad.parity._report import Report
from jaxgrad.parity._runners import call_model, runner_for
from jaxgrad.parity._trees import PyTree, as_numpy, own_generator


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
) -> Iterator[Reference]:
    from jaxgrad.parity._pass_torch import TorchPass
    from jaxgrad.parity._torch_state import ModelState

    if isinstance(modes, str) or not modes:
        raise ValueError(f"modes must be a tuple of 'eval', 'train' or both, got {modes!r}")
    for mode in modes:
        check_choice("each of modes", mode, ("eval", "train"))
    isolated = [name for name, layer in pairing.layers.items() if layer.is_isolated]

    def activations(one: TorchPass) -> Activations:
        found = one.measure(ModelState(mapping.torch_model), isolated)
        return {key: x for key, x in found.items() if isinstance(key, Activation)}

    for mode in dict.fromkeys(modes):
        show(f"{mode} mode in torch")
        own = dataclasses.replace(given, cotangents={})
        one = TorchPass(mapping.torch_model, pairing, torch_fn, own, mode == "train", own_generator(seed))
        parts = one.measure(ModelState(mapping.torch_model))
        if given.mask is not None and all(
            own.mask_for(x.value) is None for p, x in parts.items() if p.role == "output"
        ):
            raise ValueError(f"mask has the shape {given.mask.shape}, which no output's shape starts with")
        yield Reference(mode, own, parts, functools.cache(functools.partial(activations, one)))


def _given(inputs: tuple[PyTree, ...], kwargs: Any, mask: Any) -> Pass:
    if mask is not None and not (mask := np.asarray(as_numpy(mask)) != 0).any():
        raise ValueError("mask must be true at the positions to compare, but it is true nowhere")
    return Pass(as_numpy((inputs, dict(kwargs or {}))), mask)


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

    If they differ, each JAX layer is given torch's own input, so that the failure names the faulty layer or
    the gap between two. Both models end as they began.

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
        >>> print(parity.check_model(mapping, np.eye(4, dtype=np.float32)).failures[0])
        0: eps. It is 1e-05 in torch, but 1e-06 in Flax.
    """
    pairing, given = pairing_of(mapping), _given(inputs, kwargs, mask)
    checked_tolerance(tolerance)
    runner_for(mapping.flax, flax_fn)
    with progress("check_model") as show:
        flax = jax_model(mapping.flax_model)
        check = ModelCheck(pairing, torch_weights(mapping), flax, flax_fn, channels_last, tolerance, show)
        return check.run(_references(mapping, pairing, torch_fn, given, modes, seed, show))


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
    """Run the torch side of `check_model`, which describes the arguments, for `replay` to compare with later.

    The recording holds the weights, the pairing and each layer's activations, so `replay` needs only the
    model.
    """
    pairing, passes, results = pairing_of(mapping), {}, Results()
    with progress("record_model") as show:
        for reference in _references(
            mapping, pairing, torch_fn, _given(inputs, kwargs, mask), modes, seed, show
        ):
            activations = {tuple(key): vars(x) for key, x in reference.activations().items()}
            given = vars(reference.given) | {"draws": list(map(tuple, reference.given.draws))}
            passes[reference.mode] = {
                "given": given,
                "parts": list(map(tuple, reference.parts)),
                "activations": activations,
            }
            results |= {stored_key(part, reference.mode): x for part, x in reference.parts.items()}
    weights = {name: np.array(x) for name, x in torch_weights(mapping).items()}
    content = {
        "pairing": pairing.to_dict(),
        "weights": weights,
        "channels_last": channels_last,
        "passes": passes,
    }
    return Recording.of("model", f"torch {require().__version__}", content, results)


def _stored_references(recording: Recording) -> Iterator[Reference]:
    results = recording.results()
    for mode, stored in recording.given["passes"].items():
        given = Pass(**stored["given"] | {"draws": [Draw(*draw) for draw in stored["given"]["draws"]]})
        parts = {Part(*part): results[stored_key(Part(*part), mode)] for part in stored["parts"]}
        activations = {Activation(*key): Measured(**x) for key, x in stored["activations"].items()}
        yield Reference(mode, given, parts, activations.copy)


def replay_model(
    recording: Recording,
    model: Any,
    flax_fn: Callable[..., Any] | None,
    tolerance: float | None,
    save: PathLike | None,
) -> Report:
    given, flax = recording.given, jax_model(model)
    pairing = Pairing.from_dict(given["pairing"])
    pairing.check_fits(flax, given["weights"])
    runner_for(flax, flax_fn)
    with progress("replay") as show:
        check = ModelCheck(pairing, given["weights"], flax, flax_fn, given["channels_last"], tolerance, show)
        report = check.run(_stored_references(recording), may_be_fresh=True)
    if save is not None:
        Recording.of("model", f"jax {jax.__version__}", given, check.results).save(save)
    return report
