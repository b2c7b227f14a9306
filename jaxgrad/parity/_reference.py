"""The first stage: running torch code in all the ways that the judge needs. This module imports torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import ml_dtypes
import numpy as np
import torch

from jaxgrad._bridge.tensors import to_numpy, to_tensor
from jaxgrad.parity import _judge
from jaxgrad.parity._measured import Measured
from jaxgrad.parity._numbers import distance, epsilon, is_float, largest, moved, wide, widen_input
from jaxgrad.parity._torch_float64 import Shadows, portable_kernels

K = TypeVar("K", bound=Hashable)


class Lens:
    """How a run gets its inputs and hands back its results. This one changes nothing."""

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        return to_tensor(array).to(device)

    def weight(self, tensor: torch.Tensor) -> None:
        """Take a tensor that exists as an input, which the port is given too."""

    def read(self, tensor: torch.Tensor) -> np.ndarray:
        return np.array(to_numpy(tensor))


class _Jittered(Lens):
    """The real dtype, with inputs that are a rounding or two away."""

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        if is_float(array):
            with np.errstate(over="ignore"):
                array = moved(array, 2 * epsilon(array.dtype)).astype(array.dtype)
        return super().tensor(array, device)


class _Float64(Lens):
    def __init__(self, shadows: Shadows, nudge: bool = False) -> None:
        self.shadows, self.nudge = shadows, nudge

    def _adopt(self, tensor: torch.Tensor, exact: np.ndarray) -> None:
        self.shadows.adopt(tensor, moved(exact, _judge.NUDGE) if self.nudge else np.array(exact))

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        with self.shadows.paused():
            tensor = super().tensor(array, device)
        if is_float(array):
            self._adopt(tensor, widen_input(array))
        return tensor

    def weight(self, tensor: torch.Tensor) -> None:
        with self.shadows.paused():
            array = to_numpy(tensor)
        if is_float(array):
            self._adopt(tensor, wide(array))

    def read(self, tensor: torch.Tensor) -> np.ndarray:
        return self.shadows.read(tensor)


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield


def measure(run: Callable[[Lens], Mapping[K, np.ndarray]]) -> dict[K, Measured]:
    """`run` has to take its inputs from the lens, and to read its results through it."""

    def once(lens: Lens) -> dict[K, np.ndarray]:
        with same_random_state():
            return dict(run(lens))

    def in_float64(shadows: Shadows, nudge: bool = False) -> dict[K, np.ndarray]:
        with portable_kernels(), shadows:
            return once(_Float64(shadows, nudge))

    def change(before: Mapping[K, np.ndarray], after: dict[K, np.ndarray]) -> dict[K, np.ndarray]:
        """In bfloat16, since only its order of magnitude matters."""
        alike = [
            key for key, x in before.items() if is_float(x) and key in after and after[key].shape == x.shape
        ]
        return {key: distance(before[key], after.pop(key), ml_dtypes.bfloat16) for key in alike}

    real, shadows = once(Lens()), Shadows()
    noise: dict[K, np.ndarray] = {}
    doubt: dict[K, np.ndarray] = {}
    try:
        exact = in_float64(shadows)
        if deliberate := shadows.use.deliberate():
            exact = in_float64(Shadows(deliberate))
        noise = change(exact, in_float64(Shadows(deliberate), nudge=True))
        if shadows.has_doubts:
            doubt = change(exact, in_float64(Shadows(deliberate, shake=True)))
        rough = shadows.rough
    except Exception as error:  # The user's code ran a moment ago, so it is the float64 run that failed.
        exact, rough = {}, f"torch's float64 run raised {type(error).__name__}: {error}"
    if rough:
        doubt = {key: x + doubt.get(key, 0) for key, x in change(real, once(_Jittered())).items()}
    results = {}
    for key, value in real.items():
        twin, reason = exact.get(key), rough
        if twin is None or twin.shape != value.shape:
            twin, reason = value, rough or "torch's float64 run gives results of another shape"
            noise.pop(key, None)
        if is_float(twin):
            twin = wide(twin)
        results[key] = Measured(
            value, twin, noise.get(key), doubt.get(key), rough=reason, coarsest=shadows.use.coarsest()
        )
    return results


def is_random(run: Callable[[], Mapping[K, np.ndarray]]) -> bool:
    """Whether `run` draws from torch's generator to any effect, or gives other numbers in some other way.

    The third try allows for a very first run that differs from all later ones.
    """
    latest = run()
    for _ in range(2):
        before, state = latest, torch.get_rng_state()
        latest = run()
        # Without a draw, the order of a parallel sum may still differ.
        tolerance = _judge.RESOLUTION if state.equal(torch.get_rng_state()) else 0
        if before.keys() == latest.keys() and all(
            _judge.judge(Measured(x), Measured(latest[key]), tolerance).status != "fault"
            for key, x in before.items()
        ):
            return False
    return True


def gradients(
    outputs: Mapping[str, torch.Tensor],
    cotangents: Mapping[str, torch.Tensor],
    wrt: Mapping[K, torch.Tensor],
    *,
    again: bool = False,
) -> dict[K, torch.Tensor]:
    """`torch.autograd.grad`, with zeros where the graph does not connect."""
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


def as_update(change: Measured, before: np.ndarray) -> Measured:
    """`change` is a difference of two weights, which were rounded as `before` is."""
    size = max(largest(before), largest(change.value))
    grain = size * epsilon(before.dtype) / 4
    unit = largest(change.exact if change.exact is not None else change.value) or grain or 1.0
    return dataclasses.replace(change, dtype=before.dtype.name, grain=grain, unit=unit)
