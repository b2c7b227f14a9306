"""The first stage: running torch code in all the ways that the judge needs. This module imports torch."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import ml_dtypes
import numpy as np
import torch

from jaxgrad._bridge.tensors import to_numpy, to_tensor
from jaxgrad.parity._float64.inputs import moved, widen_input
from jaxgrad.parity._float64.shadows import Shadows, Widen, portable_kernels
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import distance, epsilon, is_float, wide
from jaxgrad.parity._judge.rules import is_repeatable
from jaxgrad.parity._judge.tolerances import Measuring

K = TypeVar("K", bound=Hashable)
_SHARING = (
    "JAX takes most of a GPU's memory unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set before it starts"
)


class Lens:
    """How a run gets its inputs and hands back its results. This one changes nothing."""

    is_exact = False

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        return to_tensor(array).to(device)

    def weight(self, tensor: torch.Tensor) -> None:
        """Take a tensor that exists as an input, which the port is given too."""

    def operand(
        self, tensor: torch.Tensor, precise: np.ndarray | None = None, is_nudged: bool = True
    ) -> None:
        """Like `weight`, for a tensor of an optimizer's step. `precise` has more digits of it."""

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        return np.array(to_numpy(tensor), copy=copy or None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """For work that is no part of the run."""
        return contextlib.nullcontext()


class _Jittered(Lens):
    """The real dtype, with inputs that are a rounding or two away."""

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        if is_float(array):
            with np.errstate(over="ignore"):
                array = moved(array, Measuring.JITTER * epsilon(array.dtype)).astype(array.dtype)
        return super().tensor(array, device)


class _Float64(Lens):
    is_exact = True

    def __init__(self, shadows: Shadows, widen: Widen, nudge: float) -> None:
        self.shadows = shadows
        self.widen = widen
        self.nudge = nudge

    def _adopt(
        self, tensor: torch.Tensor, precise: np.ndarray | None, nudge: float, lazily: bool = False
    ) -> None:
        def exact(own: np.ndarray) -> np.ndarray:
            array = own if precise is None else precise
            return moved(array, nudge) if nudge else array.astype(np.promote_types(array.dtype, float))

        self.shadows.adopt(tensor, exact, lazily)

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu") -> torch.Tensor:
        with self.aside():
            tensor = super().tensor(array, device)
        self._adopt(tensor, self.widen(array) if is_float(array) else array, self.nudge)
        return tensor

    def weight(self, tensor: torch.Tensor) -> None:
        self._adopt(tensor, None, self.nudge)

    def operand(
        self, tensor: torch.Tensor, precise: np.ndarray | None = None, is_nudged: bool = True
    ) -> None:
        self._adopt(tensor, precise, self.nudge if is_nudged else 0, lazily=True)

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        return np.array(self.shadows.read(tensor), copy=copy or None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self.shadows.paused()


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield


def measure(
    run: Callable[[Lens], Mapping[K, np.ndarray]],
    widen: Widen = widen_input,
    nudge: float | None = None,
) -> dict[K, Measured]:
    """`run` has to take its inputs from the lens, and to read its results through it.

    The port's inputs have to be widened in the same way. `nudge` replaces the judge's.
    """

    def once(lens: Lens) -> dict[K, np.ndarray]:
        with same_random_state():
            return dict(run(lens))

    def in_float64(shadows: Shadows, nudge: float = 0) -> dict[K, np.ndarray]:
        with portable_kernels(), shadows:
            return once(_Float64(shadows, widen, nudge))

    def change(before: Mapping[K, np.ndarray], after: dict[K, np.ndarray]) -> dict[K, np.ndarray]:
        """In bfloat16, since only its order of magnitude matters."""
        alike = [
            key for key, x in before.items() if is_float(x) and key in after and after[key].shape == x.shape
        ]
        return {key: distance(before[key], after.pop(key), ml_dtypes.bfloat16) for key in alike}

    try:
        real = once(Lens())
        shadows = Shadows()
    except torch.OutOfMemoryError as error:
        error.add_note(_SHARING)
        raise
    noise: dict[K, np.ndarray] = {}
    doubt: dict[K, np.ndarray] = {}
    try:
        exact = in_float64(shadows)
        if deliberate := shadows.use.deliberate():
            exact = in_float64(Shadows(deliberate))
        noise = change(exact, in_float64(Shadows(deliberate), nudge or Measuring.NUDGE))
        if shadows.has_doubts:
            doubt = change(exact, in_float64(Shadows(deliberate, shake=True)))
        rough = shadows.rough
    except Exception as error:  # The user's code ran a moment ago, so it is the float64 run that failed.
        exact = {}
        rough = f"torch's float64 run raised {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            rough = f"torch's float64 run found no memory. {_SHARING}"
    if rough:
        doubt = {key: x + doubt.get(key, 0) for key, x in change(real, once(_Jittered())).items()}
    results = {}
    for key, value in real.items():
        twin = exact.get(key)
        reason = rough
        if twin is None or twin.shape != value.shape:
            twin = value
            reason = rough or "torch's float64 run gives results of another shape"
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
        before = latest
        state = torch.get_rng_state()
        latest = run()
        has_drawn = not state.equal(torch.get_rng_state())
        if before.keys() == latest.keys() and all(
            is_repeatable(x, latest[key], has_drawn) for key, x in before.items()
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
