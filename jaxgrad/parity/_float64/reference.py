"""The first stage: running torch code in all the ways that the judge needs. This module imports torch."""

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
from jaxgrad.parity._float64.inputs import jittered, widen_input
from jaxgrad.parity._float64.settings import portable_kernels, same_random_state
from jaxgrad.parity._float64.shadows import Shadows, Twin
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import distance, is_float, wide
from jaxgrad.parity._judge.rules import is_repeatable
from jaxgrad.parity._judge.scalars import with_scalars
from jaxgrad.parity._judge.tolerances import FEW, Measuring
from jaxgrad.parity._memory import explaining_memory, raise_if_exhausted, trim_heap
from jaxgrad.parity._process import undone_by

K = TypeVar("K", bound=Hashable)


class Lens:
    """How a run gets its inputs and hands back its results. This one changes nothing."""

    is_exact = False

    def tensor(self, array: np.ndarray, device: torch.device | str = "cpu", order: int = 0) -> torch.Tensor:
        """`order` is 0 for an input, 1 for a cotangent, and 2 for the direction of a second derivative."""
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


Widen = Callable[[np.ndarray], np.ndarray]


class Float64Lens(Lens):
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

    def operand(
        self, tensor: torch.Tensor, precise: np.ndarray | None = None, is_nudged: bool = True
    ) -> None:
        self.shadows.adopt(tensor, precise, is_nudged=is_nudged, lazily=True)

    def read(self, tensor: torch.Tensor, copy: bool = True) -> np.ndarray:
        return np.array(self.shadows.read(tensor), copy=copy or None)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        return self.shadows.paused()


def in_float64(run: Callable[[Lens], Mapping[K, np.ndarray]], lens: Float64Lens) -> dict[K, np.ndarray]:
    if lens.shadows.pager.room < math.inf:
        trim_heap()
    with portable_kernels(), undone_by(lens.shadows.forget), lens.shadows.active(), same_random_state():
        return dict(run(lens))


def _change(before: Mapping[K, np.ndarray], after: dict[K, np.ndarray]) -> dict[K, np.ndarray]:
    """In bfloat16, since only its order of magnitude matters."""
    found = {}
    for key, x in before.items():
        if is_float(x) and key in after and after[key].shape == x.shape:
            found[key] = distance(x, after.pop(key), ml_dtypes.bfloat16)
    return found


@dataclasses.dataclass
class _Evidence(Generic[K]):
    """What the twins give. Each field is that of `Measured`, for every result."""

    exact: dict[K, np.ndarray] = dataclasses.field(default_factory=dict)
    noise: dict[K, np.ndarray] = dataclasses.field(default_factory=dict)
    constant_error: dict[K, np.ndarray] = dataclasses.field(default_factory=dict)
    error: dict[K, np.ndarray] = dataclasses.field(default_factory=dict)
    fallback_reason: str = ""


def _evidence(run: Callable[[Shadows], dict[K, np.ndarray]], first: Shadows, nudge: float) -> _Evidence[K]:
    found = _Evidence(run(first), fallback_reason=first.fallback_reason)
    # Only the first run shows which casts are meant to round.
    deliberate = first.use.deliberate()
    if deliberate:
        found.exact = run(Shadows(deliberate=deliberate, room=first.pager.room))

    def change(before: Mapping[K, np.ndarray], twin: Twin) -> dict[K, np.ndarray]:
        return _change(before, run(Shadows([twin], deliberate, first.pager.room)))

    found.noise = change(found.exact, Twin(nudge=nudge))
    if first.has_rounded_constants:
        found.constant_error = change(found.exact, Twin(perturb_constants=True))
    small = {key: x for key, x in found.exact.items() if is_float(x) and 0 < x.size <= FEW}
    if small:
        for salt in range(1, Measuring.ROUNDING_TRIALS + 1):
            for key, error in change(small, Twin(rounding=salt)).items():
                found.error[key] = np.asarray(np.maximum(error, found.error.get(key, error)))
    return found


@explaining_memory()
def measure(
    run: Callable[[Lens], Mapping[K, np.ndarray]],
    widen: Widen = widen_input,
    nudge: float | None = None,
    room: float = math.inf,
) -> dict[K, Measured]:
    """`run` has to take its inputs from the lens, and to read its results through it.

    The port's inputs have to be widened in the same way. `nudge` replaces the judge's. `room` is as for
    `Shadows`.
    """

    with same_random_state():
        real = dict(run(Lens()))
    first = Shadows(room=room)
    try:
        found = _evidence(
            lambda shadows: in_float64(run, Float64Lens(shadows, widen)), first, nudge or Measuring.NUDGE
        )
    except Exception as error:  # The user's code ran a moment ago, so it is the float64 run that failed.
        raise_if_exhausted(error)
        found = _Evidence(fallback_reason=f"torch's float64 run raised {type(error).__name__}: {error}")
    coarsest = first.use.coarsest()
    results = {}
    for key, value in real.items():
        exact = found.exact.get(key)
        if exact is None or exact.shape != value.shape:
            reason = found.fallback_reason or "torch's float64 run gives results of another shape"
            results[key] = without_twin(value, reason, coarsest)
            continue
        results[key] = Measured(
            value,
            wide(exact) if is_float(exact) else exact,
            noise=found.noise.get(key),
            constant_error=found.constant_error.get(key),
            error=found.error.get(key),
            fallback_reason=found.fallback_reason,
            coarsest=coarsest,
        )
    return with_scalars(results, first.scalars, coarsest)


def without_twin(value: np.ndarray, reason: str, coarsest: str) -> Measured:
    """The real result stands in for its twin, and may be off by a few roundings."""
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
def refusal(run: Callable[[], object]) -> str:
    """What torch says if it cannot take the derivatives that `run` asks for. Empty if it can."""
    try:
        with same_random_state():
            run()
    except RuntimeError as error:  # NotImplementedError is one too.
        raise_if_exhausted(error)
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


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


def not_differentiable(names: list[str], run: Callable[[Collection[str]], object]) -> dict[str, str]:
    """Those of `names` by which torch takes no gradient, each with a line for the report.

    `run(frozen)` takes the gradients by all but some. If it fails without any too, that error is raised.
    """
    if not refusal(lambda: run(())):
        return {}
    with same_random_state():
        run(names)
    refused = {}
    for name in names:
        others = [other for other in names if other != name]
        if reason := refusal(functools.partial(run, others)):
            refused[name] = f"the gradient by {name}, which torch does not take: {reason}"
    return refused
