"""`check_optimizer`: record torch's steps, take the same with the port, and judge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count, check_transformation
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._io.verdict import replayed
from jaxgrad.parity._judge.findings import checked_tolerance
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._optimizer.jax_side import replay_optimizer, takes
from jaxgrad.parity._pipeline import running
from jaxgrad.parity._process import exclusive
from jaxgrad.parity._trees import as_numpy

if TYPE_CHECKING:
    import torch

Arrays = Mapping[str, Any]


def _are_float_arrays(params: object) -> bool:
    if not isinstance(params, Mapping) or not params:
        return False
    return all(is_float(as_numpy(p)) for p in params.values())


@exclusive
def record_optimizer(
    make_optimizer: Callable[[list[Any]], Any],
    *,
    params: Arrays | None = None,
    grads: Sequence[Arrays] | None = None,
    steps: int | None = None,
    missing: bool = False,
    before_step: Callable[[list[Any]], object] | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    like: optax.GradientTransformation | None = None,
    device: torch.device | str = "cpu",
) -> Recording:
    """Run the torch side of `check_optimizer`, for `replay` to compare with later.

    Args:
        make_optimizer: From a list of parameters to an optimizer, or to `(optimizer, scheduler)`.
        params: Arrays by name. The default is seven small ones of 0 to 4 dimensions, or only the three
            matrices among them for an optimizer that does not take the rest.
        grads: For each step, torch's gradients by name, None for a missing one. The default is random.
        steps: The number of random steps. The default is 30, or 5 past the scheduler's milestones up to step
            300. The report says how far a schedule was followed.
        missing: Leave out every third random gradient of one parameter: `"rare"`, or the last of `params`.
            JAX gets zeros and `active=`.
        before_step: Called with the parameters before each torch step, for clipping.
        seed: For the random numbers.
        dtype: Of the default parameters. The default is float64.
        like: The transformation that will be replayed, if it may have labels for the three matrices only.
        device: Of torch's parameters.
    """
    require()
    from jaxgrad.parity._optimizer.torch_side import record_steps

    if not callable(make_optimizer):
        raise TypeError(
            f"make_optimizer must be a function of the parameters, got {type(make_optimizer).__name__}"
        )
    if steps is not None:
        check_count("steps", steps)
    if params is not None and not _are_float_arrays(params):
        raise TypeError("params must be a dict of float arrays")
    if grads is not None and (missing or steps not in (None, len(grads))):
        raise ValueError("steps= and missing= are for random gradients: leave them out beside grads=")
    if params is not None and dtype is not None and any(as_numpy(p).dtype != dtype for p in params.values()):
        raise ValueError("dtype= is for the default parameters: leave it out, and cast params= instead")
    dtype = "float64" if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype, got {dtype!r}")
    return record_steps(
        make_optimizer,
        params=params,
        grads=grads,
        steps=steps,
        missing=missing,
        before_step=before_step,
        seed=seed,
        dtype=jnp.dtype(dtype),
        device=device,
        port_takes=lambda defaults: like is None or takes(like, defaults),
    )


@exclusive
def check_optimizer(
    make_optimizer: Callable[[list[Any]], Any],
    tx: optax.GradientTransformation,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Report:
    """Feed both optimizers the same gradients, and compare every parameter's change at every step.

    Args:
        make_optimizer: From a list of parameters to a torch optimizer, or to `(optimizer, scheduler)`.
        tx: The port.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.
        **options: Those of `record_optimizer`, such as `steps`, `dtype` and `missing`.

    Examples:
        >>> parity.check_optimizer(torch.optim.RMSprop, optim.rmsprop()).ok
        True
        >>> parity.check_optimizer(torch.optim.RMSprop, optax.rmsprop(1e-2)).failures[0].label
        'step 1, weight: update'
    """
    check_transformation("tx", tx)
    checked_tolerance(tolerance)
    params = options.get("params")
    # Each step keeps its gradients, and each side's change with its float64 run and its noise.
    memory = 8 * Sizes.of(params.values()).total if params and _are_float_arrays(params) else 0
    with running("check_optimizer", memory) as show:
        show("torch")
        recording = record_optimizer(make_optimizer, like=tx, **options)
        show("JAX")
        return replayed(recording, functools.partial(replay_optimizer, recording, tx), tolerance)
