"""Running an optimizer on given gradients, in torch and in JAX."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxgrad._checks import check_count
from jaxgrad.parity import _noise
from jaxgrad.parity._arrays import as_numpy, for_jax, for_torch, jax_precision, random_like
from jaxgrad.parity._recording import Entry, Recording
from jaxgrad.port._torch import require

Arrays = Mapping[str, Any]
# name: (shape, the size of its gradients). The tiny ones show where eps is added. All are 2-D, for Muon.
_DEFAULT = {"weight": ((5, 4), 1.0), "faint": ((3, 6), 1e-7), "rare": ((4, 4), 1e-2)}


def _gradients(params: Arrays, steps: int, missing: bool, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Noise around a drift, with a size that rises and falls. The last parameter is the one to miss steps."""
    drift = {name: _noise.wide(random_like(p, rng)) / 2 for name, p in params.items()}
    grads: list[dict[str, Any]] = []
    for t in range(steps):
        size = {name: _DEFAULT.get(name, ((), 1.0))[1] * (1.1 + np.cos(t / 2)) for name in params}
        grads.append(
            {
                n: np.asarray((drift[n] + _noise.wide(random_like(p, rng))) * size[n]).astype(p.dtype)
                for n, p in params.items()
            }
        )
        if missing and t % 3 == 1:
            grads[-1][list(params)[-1]] = None
    return grads


def change_of(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.asarray(_noise.wide(after) - _noise.wide(before))


def update_allowance(optimizer: Any, param: np.ndarray, update: np.ndarray) -> float:
    """What any step may differ by: the rounding of the parameter, and that of the step's own arithmetic."""
    eps = _noise.epsilon(param.dtype)
    share = {16: 4 * eps, 32: 256 * eps, 64: 1e-11}[jax.numpy.finfo(param.dtype).bits]
    if isinstance(optimizer, require().optim.Muon):
        share = 2**-4  # It orthogonalises in bfloat16.
    scalars = [
        state[key] for state in optimizer.state.values() for key in ("mu_product", "eta") if key in state
    ]
    if scalars and scalars[0].element_size() == 4:
        share = max(share, 1e-5)  # NAdam and ASGD keep these in torch's default dtype.
    return share * _noise.scale_of(update) + 2 * eps * _noise.scale_of(param) * bool(update.any())


@contextlib.contextmanager
def _default_float64() -> Iterator[None]:
    torch = require()
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _run_torch(
    make: Callable[..., Any], given: dict[str, Any], before_step: Any
) -> dict[Any, tuple[np.ndarray, float]]:
    torch, results = require(), {}
    leaves = {name: torch.nn.Parameter(for_torch(p)) for name, p in given["params"].items()}
    made = make(list(leaves.values()))
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"make_optimizer must return an optimizer or (optimizer, scheduler), got {made!r}")
    for step, grads in enumerate(given["grads"], 1):
        before = as_numpy(leaves)
        for name, leaf in leaves.items():
            grad = for_torch(grads[name])
            leaf.grad = (
                grad.to_sparse(1)
                if grad is not None and isinstance(optimizer, torch.optim.SparseAdam)
                else grad
            )
        if before_step is not None:
            before_step(list(leaves.values()))
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        for name, leaf in leaves.items():
            update = change_of(before[name], as_numpy(leaf))
            results[name, step] = update, update_allowance(optimizer, before[name], update)
    return results


def record_optimizer(
    make_optimizer: Callable[[list[Any]], Any],
    *,
    params: Arrays | None = None,
    grads: Sequence[Arrays] | None = None,
    steps: int = 30,
    missing: bool = False,
    before_step: Callable[[list[Any]], object] | None = None,
    seed: int = 0,
) -> Recording:
    """Run the torch side of `check_optimizer`, for `replay` to compare with later.

    Args:
        make_optimizer: From a list of parameters to an optimizer, or to `(optimizer, scheduler)`.
        params: Arrays by name. The default is three small float64 matrices.
        grads: For each step, torch's gradients by name, None for a missing one. The default is random.
        steps: The number of random steps.
        missing: Leave out every third random gradient of the last parameter. JAX gets zeros and `active=`.
        before_step: Called with the parameters before each torch step, for clipping.
        seed: For the random numbers.
    """
    if not callable(make_optimizer):
        raise TypeError(
            f"make_optimizer must be a function of the parameters, got {type(make_optimizer).__name__}"
        )
    check_count("steps", steps)
    rng = np.random.default_rng(seed)
    if params is None:
        params = {name: rng.standard_normal(shape) for name, (shape, _) in _DEFAULT.items()}
    if not isinstance(params, Mapping) or not all(hasattr(p, "dtype") for p in params.values()):
        raise TypeError("params must be a dict of arrays")
    params = {name: as_numpy(p) for name, p in params.items()}
    sequence = (
        _gradients(params, steps, missing, rng) if grads is None else as_numpy([dict(g) for g in grads])
    )
    for t, one in enumerate(sequence):
        for name in params.keys() | one.keys():
            if (
                name not in params
                or name not in one
                or (one[name] is not None and one[name].shape != params[name].shape)
            ):
                raise ValueError(f"grads[{t}] and params do not agree on {name!r}")
    given, entries = {"params": params, "grads": sequence}, []
    with _default_float64():
        results = _run_torch(make_optimizer, given, before_step)
        moved = [
            given | {"grads": jax.tree.map(lambda g, t=t: _noise.jitter(g, t), sequence)} for t in range(2)
        ]
        reruns = [_run_torch(make_optimizer, other, before_step) for other in moved]
    for key, (update, allowed) in results.items():
        noise = max(_noise.change(update, rerun[key][0], jumps=True) for rerun in reruns)
        entries.append(Entry(key[0], "update", key[1], update, allowed + 4 * noise))
    return Recording("optimizer", f"torch {require().__version__}", given, entries)


def replay_optimizer(recording: Recording, tx: optax.GradientTransformation) -> list[Entry]:
    if not hasattr(tx, "update"):
        raise TypeError(
            f"this is the recording of an optimizer, so it needs an optax transformation, not {tx!r}"
        )
    given, entries = recording.given, []
    any_missing = any(grad is None for grads in given["grads"] for grad in grads.values())
    update = tx.update if isinstance(tx, optax.MultiSteps) else optax.with_extra_args_support(tx).update

    @jax.jit
    def step(params: Any, state: Any, grads: Any, active: Any) -> tuple[Any, Any]:
        updates, state = update(grads, state, params, **({"active": active} if any_missing else {}))
        return optax.apply_updates(params, updates), state

    with jax_precision(given):
        params = for_jax(given["params"])
        state = tx.init(params)
        for t, grads in enumerate(given["grads"], 1):
            dense = {
                name: np.zeros_like(p) if grads[name] is None else np.conj(grads[name])
                for name, p in given["params"].items()
            }
            before, (params, state) = (
                params,
                step(params, state, dense, {name: g is not None for name, g in grads.items()}),
            )
            entries += [
                Entry(name, "update", t, change_of(before[name], params[name]), 0.0)
                for name in given["params"]
            ]
    return entries
