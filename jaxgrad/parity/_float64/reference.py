"""Running torch code in all the ways that the judge needs. This module imports torch.

The caller writes its pass once, as a function that makes and reads its tensors through a `TensorIO`:

    def run(io):
        x = io.tensor(array)
        return {"output": io.read(model(x))}

`Measurement` calls that for the real results, and again under `Shadows` for those in float64. Further float64
runs, each with a small perturbation, show how far a right port may be from these.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Generic, TypeVar

import ml_dtypes
import numpy as np
import torch

from jaxgrad._bridge.tensors import to_numpy, to_tensor
from jaxgrad.parity._float64.failures import tolerate
from jaxgrad.parity._float64.inputs import jittered, widen_input
from jaxgrad.parity._float64.settings import float64_kernels, same_random_state
from jaxgrad.parity._float64.shadows import Perturbation, Shadows
from jaxgrad.parity._float64.tf32 import ProductProbe
from jaxgrad.parity._judge.measured import Measured, with_scalars
from jaxgrad.parity._judge.numbers import distance, is_float, wide
from jaxgrad.parity._judge.rules import is_repeatable
from jaxgrad.parity._judge.tolerances import FEW, Measuring
from jaxgrad.parity._memory import (
    explaining_memory,
    is_device_error,
    is_exhaustion,
    trim_heap,
)
from jaxgrad.parity._pipeline import undone_by

K = TypeVar("K", bound=Hashable)


class TensorIO:
    """How a run gets its inputs and hands back its results. This one changes nothing."""

    is_exact = False

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu", order: int = 0) -> torch.Tensor:
        """`order` is 0 for an input, 1 for a cotangent, and 2 for the direction of a second derivative."""
        return to_tensor(array).to(device)

    def weight(self, tensor: torch.Tensor) -> None:
        """Take a tensor that exists as an input, which the port is given too."""

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        return np.array(to_numpy(tensor), copy=copy or None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for work that is no part of the run."""
        return contextlib.nullcontext()


Widen = Callable[[np.ndarray], np.ndarray]


class Float64IO(TensorIO):
    """It gives each input a shadow, and reads a result's shadow in its place."""

    is_exact = True

    def __init__(self, shadows: Shadows, widen: Widen) -> None:
        self.shadows = shadows
        self.widen = widen

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu", order: int = 0) -> torch.Tensor:
        with self.aside():
            tensor = super().tensor(array, device)
        if is_float(array):
            self.shadows.adopt(tensor, self.widen(array))
        return tensor

    def weight(self, tensor: torch.Tensor) -> None:
        self.shadows.adopt(tensor, lazily=tensor.numel() >= Measuring.LAZY_SIZE)

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        return np.array(self.shadows.read(tensor), copy=copy or None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self.shadows.paused()


def in_float64(run: Callable[[TensorIO], Mapping[K, np.ndarray]], io: Float64IO) -> dict[K, np.ndarray]:
    if io.shadows.pager.room < math.inf:
        trim_heap()
    with float64_kernels(), undone_by(io.shadows.forget), io.shadows.active(), same_random_state():
        results = dict(run(io))
    torch.cuda.empty_cache()  # torch would keep the float64 copies' memory, which JAX needs next.
    return results


def _change(before: Mapping[K, np.ndarray], after: dict[K, np.ndarray]) -> dict[K, np.ndarray]:
    """Return how far each result has moved. That is in bfloat16, since only its magnitude matters."""
    changes = {}
    for key, x in before.items():
        if is_float(x) and key in after and after[key].shape == x.shape:
            changes[key] = distance(x, after.pop(key), ml_dtypes.bfloat16)
    return changes


class Measurement(Generic[K]):
    """torch's results with their evidence, of which the noise can wait until it is needed.

    Args:
        run: It has to take its inputs from its argument, and to read its results through it.
        widen: The port's inputs have to be widened in the same way.
        room: As for `Shadows`.
        real: The real results, if they are known already.
        first_run: Takes the run without any perturbation, if the caller wants more of it than its results.
    """

    @explaining_memory()
    def __init__(
        self,
        run: Callable[[TensorIO], Mapping[K, np.ndarray]],
        widen: Widen = widen_input,
        room: float = math.inf,
        real: Mapping[K, np.ndarray] | None = None,
        first_run: Callable[[Shadows], dict[K, np.ndarray]] | None = None,
    ) -> None:
        self._run = lambda shadows: in_float64(run, Float64IO(shadows, widen))
        first_run = first_run or self._run
        if real is None:
            with same_random_state():
                real = run(TensorIO())
        self._first = first = Shadows(room=room)
        first.probe = probe = ProductProbe()
        try:
            self._exact = first_run(first)
            # Only the first run shows which casts are meant to round.
            if deliberate := first.use.deliberate():
                self._exact = first_run(Shadows(deliberate=deliberate, room=room))
            reason = first.fallback_reason
        except Exception as error:  # The user's code ran a moment ago, so it is the float64 run that failed.
            tolerate(error)
            self._exact = {}
            reason = "the torch code does not run in float64"
        coarsest = first.use.coarsest()
        results = {}
        for key, value in real.items():
            result = self._joined(key, value, reason, coarsest)
            results[key] = dataclasses.replace(result, products=tuple(sorted(probe.seen)))
        self.results = with_scalars(results, first.scalars, coarsest)
        self.has_rounded_constants = first.has_rounded_constants

    def _joined(self, key: K, value: np.ndarray, fallback_reason: str, coarsest: str) -> Measured:
        """Return a real result together with its float64 run's."""
        exact = self._exact.get(key)
        if exact is None or exact.shape != value.shape:
            self._exact.pop(key, None)
            reason = fallback_reason or "torch's float64 run gives results of another shape"
            return without_float64(value, reason, coarsest)
        if is_float(exact):
            exact = wide(exact)
        return Measured(value, exact, fallback_reason=fallback_reason, coarsest=coarsest)

    def _moved_by(self, perturbation: Perturbation, keys: Collection[K]) -> dict[K, np.ndarray]:
        shadows = Shadows([perturbation], self._first.use.deliberate(), self._first.pager.room)
        return _change({key: self._exact[key] for key in keys}, self._run(shadows))

    def _rounding_errors(self) -> dict[K, np.ndarray]:
        """Return how far rounding can move the results that are too small to show that by themselves."""
        small = [key for key, x in self._exact.items() if is_float(x) and 0 < x.size <= FEW]
        if not small:
            return {}
        errors: dict[K, np.ndarray] = {}
        for salt in range(1, Measuring.ROUNDING_TRIALS + 1):
            for key, error in self._moved_by(Perturbation(rounding=salt), small).items():
                errors[key] = np.asarray(np.maximum(error, errors.get(key, error)))
        return errors

    @explaining_memory()
    def add_noise(self) -> dict[K, Measured]:
        """Add it to `results`, in place, unless that has been done. Return those."""
        if not self._exact:
            return self.results
        noise = self._moved_by(Perturbation(nudge=Measuring.NUDGE), self._exact)
        constant_error = {}
        if self.has_rounded_constants:
            constant_error = self._moved_by(Perturbation(perturb_constants=True), self._exact)
        errors = self._rounding_errors()
        for key in self._exact.keys() & self.results.keys():
            self.results[key] = dataclasses.replace(
                self.results[key],
                noise=noise.get(key),
                constant_error=constant_error.get(key),
                error=errors.get(key),
            )
        self._exact = {}
        return self.results


def measure(
    run: Callable[[TensorIO], Mapping[K, np.ndarray]], widen: Widen = widen_input
) -> dict[K, Measured]:
    """Return the results with all their evidence."""
    return Measurement(run, widen).add_noise()


def without_float64(value: np.ndarray, reason: str, coarsest: str) -> Measured:
    """The real result stands in for its float64 run, and may be off by a few roundings."""
    if not is_float(value):
        return Measured(value, value, fallback_reason=reason, coarsest=coarsest)
    return Measured(
        value,
        wide(value),
        constant_error=distance(value, jittered(value)),
        fallback_reason=reason,
        coarsest=coarsest,
    )


@explaining_memory()
def is_unrepeatable(
    run: Callable[[], Mapping[K, np.ndarray]], latest: Mapping[K, np.ndarray] | None = None
) -> bool:
    """Return whether `run` gives other numbers each time. `latest` are those of a run that has been made.

    The third try allows for a very first run that differs from all later ones.
    """
    latest = run() if latest is None else latest
    for _ in range(2):
        before = latest
        latest = run()
        if before.keys() == latest.keys() and all(is_repeatable(x, latest[key]) for key, x in before.items()):
            return False
    return True


@explaining_memory()
def is_refused(run: Callable[[], object]) -> bool:
    """Return whether torch cannot take the derivatives that `run` asks for."""
    try:
        with same_random_state():
            run()
    except RuntimeError as error:  # NotImplementedError is one too.
        if is_exhaustion(error) or is_device_error(error):
            raise
        return True
    return False


def gradients(
    outputs: Mapping[str, torch.Tensor],
    cotangents: Mapping[str, torch.Tensor],
    wrt: Mapping[K, torch.Tensor],
    *,
    again: bool = False,
) -> dict[K, torch.Tensor]:
    """Return what `torch.autograd.grad` does, with zeros where the graph does not connect."""
    names = [name for name, y in outputs.items() if y.requires_grad]
    if not names or not wrt:
        return {key: torch.zeros_like(x) for key, x in wrt.items()}
    grads = torch.autograd.grad(
        [outputs[name] for name in names],
        list(wrt.values()),
        [cotangents[name] for name in names],
        retain_graph=True,
        create_graph=again,
        materialize_grads=True,
    )
    return dict(zip(wrt, grads, strict=True))


def not_differentiable(names: list[str], run: Callable[[Collection[str]], object]) -> dict[str, str]:
    """Return those of `names` by which torch takes no gradient, each with a line for the report.

    `run(frozen)` takes the gradients by all but some. If it fails without any too, that error is raised.
    """
    if not is_refused(lambda: run(())):
        return {}
    with same_random_state():
        run(names)
    refused = {}
    for name in names:
        others = [other for other in names if other != name]
        if is_refused(functools.partial(run, others)):
            refused[name] = f"the gradient with respect to {name}, which torch does not take"
    return refused
