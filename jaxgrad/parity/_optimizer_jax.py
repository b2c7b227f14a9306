"""Replaying an optimizer's recording in JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad.parity._measured import Key, Results
from jaxgrad.parity._numbers import wide, widen_input
from jaxgrad.parity._program import Program, real_precision
from jaxgrad.parity._recording import Recording

Arrays = Mapping[str, Any]


def _trajectory(
    tx: optax.GradientTransformation, params: Arrays, grads: Arrays, active: Arrays | None
) -> Arrays:
    """The parameters at the start and after each step. `grads` and `active` are stacked over the steps."""
    update = tx.update if isinstance(tx, optax.MultiSteps) else optax.with_extra_args_support(tx).update

    def step(
        carry: tuple[Arrays, Any], given: tuple[Arrays, Arrays | None]
    ) -> tuple[tuple[Arrays, Any], Arrays]:
        (params, state), (grads, active) = carry, given
        updates, state = update(grads, state, params, **({} if active is None else {"active": active}))
        params = optax.apply_updates(params, updates)
        return (params, state), params

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(jnp.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(tree)]

    carry, rest, taken = (params, tx.init(params)), (grads, active), [params]
    # Some states change their dtype or form in the first steps, which a scan does not allow.
    while len(jax.tree.leaves(rest)[0]):
        first = jax.tree.map(lambda x: x[0], rest)
        if types(jax.eval_shape(step, carry, first)[0]) == types(carry):
            break
        carry, rest = step(carry, first)[0], jax.tree.map(lambda x: x[1:], rest)
        taken.append(carry[0])
    stacked = [jax.tree.map(lambda x: x[None], one) for one in taken]
    if len(jax.tree.leaves(rest)[0]):
        stacked.append(jax.lax.scan(step, carry, rest)[1])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacked)


def takes(tx: optax.GradientTransformation, params: Arrays) -> bool:
    """Whether `tx` runs on these parameters, which it does not if it has labels for others."""
    try:
        with real_precision(params):
            jax.eval_shape(lambda p: _trajectory(tx, p, jax.tree.map(lambda x: x[None], p), None), params)
    except Exception:  # If it fails on the matrices too, that error is raised.
        return False
    return True


def replay_optimizer(recording: Recording, tx: optax.GradientTransformation, real_only: bool) -> Results:
    if not hasattr(tx, "update"):
        raise TypeError(
            f"this is the recording of an optimizer, so it needs an optax transformation, not {tx!r}"
        )
    params, sequence = recording.given["params"], recording.given["grads"]
    if not sequence:
        return {}
    grads, active = {}, {}
    for name, p in params.items():
        active[name] = np.array([one[name] is not None for one in sequence])
        grads[name] = np.stack(
            [np.zeros_like(p) if one[name] is None else one[name].conj() for one in sequence]
        )
    arguments = (params, grads, None if all(flags.all() for flags in active.values()) else active)

    def changes(trajectory: Arrays) -> dict[Key, np.ndarray]:
        with np.errstate(invalid="ignore"):
            moves = {name: np.diff(wide(weights), axis=0) for name, weights in trajectory.items()}
        return {
            Key(name, "update", t + 1): moves[name][t, ...] for t in range(len(sequence)) for name in params
        }

    with real_precision(recording.given):
        program = Program(lambda *xs: _trajectory(tx, *xs), *arguments, widen=widen_input)
        return program.measure(arguments, recording.results(), changes, real_only=real_only)
