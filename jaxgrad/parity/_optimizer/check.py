"""`check_optimizer`: record torch's steps, take the same with the port, and judge."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_count, check_transformation
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.keys import Key, Kind, step_key
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._optimizer.findings import report_on_steps
from jaxgrad.parity._pipeline import checked_tolerance, exclusive, running
from jaxgrad.parity._trees import as_numpy

if TYPE_CHECKING:
    import torch

Arrays = Mapping[str, Any]
"""Arrays or tensors of any framework, by name."""


def update_with_extras(tx: optax.GradientTransformation) -> Callable[..., Any]:
    """Return a `tx.update` that takes keywords such as `active=`, also for a `MultiSteps`."""
    if isinstance(tx, optax.MultiSteps):
        return tx.update
    return optax.with_extra_args_support(tx).update


def _trajectory(
    tx: optax.GradientTransformation, params: Arrays, grads: Arrays, active: Arrays | None
) -> Arrays:
    """Return the parameters at the start and after each step. `grads` and `active` are stacked by step."""
    update = update_with_extras(tx)

    def step(
        carry: tuple[Arrays, Any], given: tuple[Arrays, Arrays | None]
    ) -> tuple[tuple[Arrays, Any], Arrays]:
        (params, state) = carry
        (grads, active) = given
        extra = {} if active is None else {"active": active}
        updates, state = update(grads, state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(tree)]

    carry = (params, tx.init(params))
    rest = (grads, active)
    taken = [params]
    # Some states change their dtype or form in the first steps, which a scan does not allow.
    while len(jax.tree.leaves(rest)[0]):
        first = jax.tree.map(lambda x: x[0], rest)
        if types(jax.eval_shape(step, carry, first)[0]) == types(carry):
            break
        carry = step(carry, first)[0]
        rest = jax.tree.map(lambda x: x[1:], rest)
        taken.append(carry[0])
    stacked = [jax.tree.map(lambda x: x[None], one) for one in taken]
    if len(jax.tree.leaves(rest)[0]):
        stacked.append(jax.lax.scan(step, carry, rest)[1])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacked)


def takes(tx: optax.GradientTransformation, params: Arrays) -> bool:
    """Return whether `tx` runs on these parameters, which it does not if it has labels for others."""
    try:
        with real_precision(params):
            jax.eval_shape(lambda p: _trajectory(tx, p, jax.tree.map(lambda x: x[None], p), None), params)
    except Exception:  # If it fails on the matrices too, that error is raised.
        return False
    return True


def replay_optimizer(
    recording: Recording, tx: optax.GradientTransformation, real_only: bool
) -> Iterable[tuple[Key, Measured]]:
    if not hasattr(tx, "update"):
        raise TypeError(
            f"this is the recording of an optimizer, so it needs an optax transformation, not {tx!r}"
        )
    params = recording.given["params"]
    sequence = recording.given["grads"]
    if not sequence:
        return ()
    grads = {}
    active = {}
    for name, p in params.items():
        active[name] = np.array([one[name] is not None for one in sequence])
        grads[name] = np.stack(
            [np.zeros_like(p) if one[name] is None else one[name].conj() for one in sequence]
        )
    # Not every transformation takes `active=`, so it is passed only where a gradient is missing.
    is_any_missing = not all(flags.all() for flags in active.values())
    arguments = (params, grads, active if is_any_missing else None)

    def changes(trajectory: Arrays) -> dict[Key, np.ndarray]:
        with np.errstate(invalid="ignore"):
            moves = {name: np.diff(wide(weights), axis=0) for name, weights in trajectory.items()}
        updates = {}
        for t in range(len(sequence)):
            for name in params:
                updates[step_key(Kind.UPDATE, name, t + 1)] = moves[name][t, ...]
        return updates

    with real_precision(recording.given):
        program = Program(lambda *xs: _trajectory(tx, *xs), *arguments, widen=widen_input)
        return program.measure(arguments, recording.results(), changes, real_only=real_only).items()


def _are_float_arrays(params: object) -> bool:
    if not isinstance(params, Mapping) or not params:
        return False
    return all(is_float(as_numpy(p)) for p in params.values())


def _check_steps(grads: Sequence[Arrays] | None, steps: int | None, missing: bool) -> None:
    if steps is not None:
        check_count("steps", steps)
    if grads is not None and (missing or steps not in (None, len(grads))):
        raise ValueError("steps= and missing= are for random gradients: leave them out beside grads=")


def _check_params(params: Arrays | None, dtype: DTypeLike | None) -> None:
    if params is not None and not _are_float_arrays(params):
        raise TypeError("params must be a dict of float arrays")
    if dtype is None:
        return
    if params is not None and any(as_numpy(p).dtype != dtype for p in params.values()):
        raise ValueError("dtype= is for the default parameters: leave it out, and cast params= instead")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float dtype, got {dtype!r}")


@exclusive
def record_optimizer(
    make_optimizer: Callable[[list[torch.Tensor]], Any],
    *,
    params: Arrays | None = None,
    grads: Sequence[Arrays] | None = None,
    steps: int | None = None,
    missing: bool = False,
    before_step: Callable[[list[torch.Tensor]], object] | None = None,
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

    Returns:
        The parameters, the gradients, and each parameter's change at each step.

    Raises:
        TypeError: `make_optimizer` does not make a torch optimizer, or `params` or `dtype` is not of floats.
        ValueError: `grads` does not fit `params`, or two options contradict each other.
    """
    require()
    from jaxgrad.parity._optimizer.torch_side import record_steps

    if not callable(make_optimizer):
        raise TypeError(
            f"make_optimizer must be a function of the parameters, got {type(make_optimizer).__name__}"
        )
    _check_steps(grads, steps, missing)
    _check_params(params, dtype)
    return record_steps(
        make_optimizer,
        params=params,
        grads=grads,
        steps=steps,
        missing=missing,
        before_step=before_step,
        seed=seed,
        dtype=jnp.dtype("float64" if dtype is None else dtype),
        device=device,
        port_takes=lambda defaults: like is None or takes(like, defaults),
    )


@exclusive
def check_optimizer(
    make_optimizer: Callable[[list[torch.Tensor]], Any],
    tx: optax.GradientTransformation,
    *,
    params: Arrays | None = None,
    grads: Sequence[Arrays] | None = None,
    steps: int | None = None,
    missing: bool = False,
    before_step: Callable[[list[torch.Tensor]], object] | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    device: torch.device | str = "cpu",
    tolerance: float | None = None,
) -> Report:
    """Feed both optimizers the same gradients, and compare every parameter's change at every step.

    Args:
        make_optimizer: From a list of parameters to a torch optimizer, or to `(optimizer, scheduler)`.
        tx: The port.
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
        device: Of torch's parameters.
        tolerance: Replaces the judge's rule with one bound, relative to each tensor's largest element.

    Returns:
        The report. Its first failure names the step and the parameter at which the two first differ.

    Raises:
        TypeError: `make_optimizer` does not make a torch optimizer, or `params` or `dtype` is not of floats.
        ValueError: `grads` does not fit `params`, or two options contradict each other.
        MemoryError: It would need more memory than is free, or has run out of it.

    Examples:
        >>> parity.check_optimizer(torch.optim.RMSprop, optim.rmsprop()).ok
        True
        >>> parity.check_optimizer(torch.optim.RMSprop, optax.rmsprop(1e-2)).failures[0].label
        'step 1, weight: update'
    """
    check_transformation("tx", tx)
    checked_tolerance(tolerance)
    # Each step keeps its gradients, and each side's change with its float64 run and its noise.
    memory = 8 * Sizes.of(params.values()).total if params and _are_float_arrays(params) else 0
    with running("check_optimizer", memory) as show:
        show("torch")
        recording = record_optimizer(
            make_optimizer,
            params=params,
            grads=grads,
            steps=steps,
            missing=missing,
            before_step=before_step,
            seed=seed,
            dtype=dtype,
            like=tx,
            device=device,
        )
        show("JAX")
        results = replay_optimizer(recording, tx, real_only=tolerance is not None)
        return report_on_steps(
            recording, f"jax {jax.__version__}", results, tolerance, may_clip=before_step is not None
        )
