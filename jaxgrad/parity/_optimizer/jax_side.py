"""Replaying an optimizer's recording in JAX."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.program import Program, real_precision
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import wide

Arrays = Mapping[str, Any]


def update_with_extras(tx: optax.GradientTransformation) -> Callable[..., Any]:
    """`tx.update`, taking keywords such as `active=`. A `MultiSteps` does so, but is no transformation."""
    if isinstance(tx, optax.MultiSteps):
        return tx.update
    return optax.with_extra_args_support(tx).update


def _trajectory(
    tx: optax.GradientTransformation, params: Arrays, grads: Arrays, active: Arrays | None
) -> Arrays:
    """The parameters at the start and after each step. `grads` and `active` are stacked over the steps."""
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
        return {
            Key(name, "update", t + 1): moves[name][t, ...] for t in range(len(sequence)) for name in params
        }

    with real_precision(recording.given):
        program = Program(lambda *xs: _trajectory(tx, *xs), *arguments, widen=widen_input)
        return program.measure(arguments, recording.results(), changes, real_only=real_only).items()
