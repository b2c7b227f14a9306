"""Recording a torch optimizer's steps on given gradients. This module imports torch."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax.typing import DTypeLike

from jaxgrad._bridge.loops import milestones
from jaxgrad.parity._float64.reference import TensorIO, measure
from jaxgrad.parity._float64.settings import default_dtype
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.keys import Key, Kind, step_key
from jaxgrad.parity._judge.measured import as_update
from jaxgrad.parity._judge.numbers import bits, largest, wide
from jaxgrad.parity._memory import raise_if_fatal
from jaxgrad.parity._trees import as_numpy, own_generator, random_like

Arrays = Mapping[str, Any]
Maker = Callable[[list[torch.Tensor]], Any]
BeforeStep = Callable[[list[torch.Tensor]], object]
Device = torch.device | str
_STEPS = 30
_MOST_STEPS = 300
_PAST_MILESTONE = 5


class _Default(NamedTuple):
    shape: tuple[int, ...]
    gradient_size: float = 1.0


# The tiny gradients show where eps is added. The matrices come first, for optimizers that take nothing else.
_MATRICES = {"weight": _Default((5, 4)), "faint": _Default((3, 6), 1e-7), "rare": _Default((4, 4), 1e-2)}
_OTHERS = {
    "scalar": _Default(()),
    "bias": _Default((5,)),
    "filter": _Default((2, 3, 4)),
    "kernel": _Default((3, 2, 2, 2)),
}


def _built(make: Maker, params: list[torch.Tensor]) -> tuple[torch.optim.Optimizer, Any]:
    made = make(params)
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"make_optimizer must return an optimizer or (optimizer, scheduler), got {made!r}")
    return optimizer, scheduler


def _run(
    make: Maker, given: dict[str, Any], before_step: BeforeStep | None, device: Device, io: TensorIO
) -> dict[Key, np.ndarray]:
    leaves: dict[str, torch.Tensor] = {
        name: torch.nn.Parameter(io.tensor(p, device)) for name, p in given["params"].items()
    }
    optimizer, scheduler = _built(make, list(leaves.values()))
    latest = {name: wide(io.read(leaf)) for name, leaf in leaves.items()}
    results = {}
    for step, grads in enumerate(given["grads"], 1):
        for name, leaf in leaves.items():
            leaf.grad = None if grads[name] is None else io.tensor(grads[name], device)
            if leaf.grad is not None and isinstance(optimizer, torch.optim.SparseAdam):
                leaf.grad = leaf.grad.to_sparse(1)
        if before_step is not None:
            before_step(list(leaves.values()))
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        for name, leaf in leaves.items():
            before = latest[name]
            latest[name] = wide(io.read(leaf))
            with np.errstate(invalid="ignore"):
                results[step_key(Kind.UPDATE, name, step)] = np.asarray(latest[name] - before)
    return results


def _takes_any_shape(make: Maker, params: Arrays, device: Device) -> bool:
    leaves: list[torch.Tensor] = [torch.nn.Parameter(TensorIO().tensor(p, device)) for p in params.values()]
    try:
        optimizer, _ = _built(make, leaves)
        _run(make, {"params": params, "grads": [params]}, None, device, TensorIO())
    except (ValueError, RuntimeError, IndexError, AssertionError) as error:
        raise_if_fatal(error)
        return False
    return sum(len(group["params"]) for group in optimizer.param_groups) == len(leaves)


def _default_params(rng: np.random.Generator, dtype: DTypeLike) -> Arrays:
    params = {}
    for name, default in (_MATRICES | _OTHERS).items():
        params[name] = np.asarray(rng.standard_normal(default.shape), dtype)
    return params


def _gradients(
    params: Arrays, steps: int, missing: str | None, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Noise around a drift, with a size that rises and falls. The parameter `missing` misses every third."""
    drift = {name: wide(random_like(p, rng)) / 2 for name, p in params.items()}
    sequence = []
    for t in range(steps):
        grads: dict[str, Any] = {}
        for name, p in params.items():
            size = _MATRICES.get(name, _Default(())).gradient_size * (1.1 + np.cos(t / 2))
            grads[name] = np.asarray((drift[name] + wide(random_like(p, rng))) * size).astype(p.dtype)
        if missing is not None and t % 3 == 1:
            grads[missing] = None
        sequence.append(grads)
    return sequence


def _steps_for(scheduler: Any) -> int:
    """Return a few steps more than the last milestone in reach. OneCycleLR cannot go past its end."""
    steps = max(
        [
            _STEPS,
            *(math.ceil(step) + _PAST_MILESTONE for step in milestones(scheduler) if step <= _MOST_STEPS),
        ]
    )
    return min(steps, getattr(scheduler, "total_steps", steps))


def _horizon(scheduler: Any, steps: int) -> list[str]:
    ahead = sorted(step for step in milestones(scheduler) if step >= steps)
    if scheduler is None or getattr(scheduler, "total_steps", None) == steps:
        return []
    text = f"the schedule after step {steps}"
    if ahead:
        needed = math.ceil(ahead[0]) + _PAST_MILESTONE
        text += f": its next milestone is at step {ahead[0]}, so pass steps={needed}"
    return [text]


def _checked_grads(params: Arrays, grads: Sequence[Arrays]) -> list[dict[str, Any]]:
    sequence = [{name: as_numpy(g) for name, g in one.items()} for one in grads]
    for t, one in enumerate(sequence):
        for name in params.keys() | one.keys():
            is_paired = name in params and name in one
            if not is_paired or (one[name] is not None and one[name].shape != params[name].shape):
                raise ValueError(f"grads[{t}] and params do not agree on {name!r}")
    return sequence


def _default_dtype_for(params: Arrays) -> contextlib.AbstractContextManager[None]:
    """NAdam and ASGD keep numbers in torch's default dtype."""
    if any(bits(p.dtype) == 64 for p in params.values()):
        return default_dtype(torch.float64)
    return contextlib.nullcontext()


def record_steps(
    make: Maker,
    params: Arrays | None,
    grads: Sequence[Arrays] | None,
    steps: int | None,
    missing: bool,
    before_step: BeforeStep | None,
    seed: int,
    dtype: DTypeLike,
    device: Device,
    port_takes: Callable[[Arrays], bool],
) -> Recording:
    """`port_takes` says whether the JAX side can run on the default parameters."""
    rng = own_generator(seed)
    unchecked = []
    if params is None:
        params = _default_params(rng, dtype)
        rare = "rare"
        with warnings.catch_warnings(action="ignore"):
            takes_all = grads is None and _takes_any_shape(make, params, device) and port_takes(params)
        if not takes_all:
            params = {name: params[name] for name in _MATRICES}
            unchecked.append("parameters that are not matrices: pass params= to try others")
    else:
        params = {name: as_numpy(p) for name, p in params.items()}
        rare = list(params)[-1]
    with _default_dtype_for(params):
        _, scheduler = _built(
            make, [torch.nn.Parameter(TensorIO().tensor(p, device)) for p in params.values()]
        )
        if grads is None:
            sequence = _gradients(params, steps or _steps_for(scheduler), rare if missing else None, rng)
        else:
            sequence = _checked_grads(params, grads)
        given = {"params": params, "grads": sequence}
        results = measure(lambda io: _run(make, given, before_step, device, io))
    results = {
        key: as_update(change, params[key.name].dtype, largest(params[key.name]))
        for key, change in results.items()
    }
    unchecked += _horizon(scheduler, len(sequence))
    return Recording.of("optimizer", f"torch {torch.__version__}", given, results, unchecked)
