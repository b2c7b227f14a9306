"""Where a JAX model gets its random keys from, and whether its next call would get other ones."""

import copy

import jax
import jax.numpy as jnp

from jaxgrad._bridge.models import Values, is_array
from jaxgrad._params import PyTree
from jaxgrad.parity._draws.fixed_keys import calls_with_fixed_keys
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._float64.jaxprs import traced
from jaxgrad.parity._float64.program import UNTRACEABLE
from jaxgrad.parity._jax_internals import body_of
from jaxgrad.parity._model.jax_side import Arrays, Indexed, JaxPass
from jaxgrad.parity._next_keys import not_advanced_outside
from jaxgrad.parity._outside import Isolated
from jaxgrad.parity._trees import key_inputs, with_keys


def draws_that_repeat(jax_pass: JaxPass, leaves: Values, has_own_caller: bool) -> list[RandomCall]:
    """Return the draws that would give the same numbers in every call of the model.

    A new key comes from an input, or from a state that the call advances, as NNX's `Rngs` does. The user's
    own `flax_fn` may also make one, or run a copy of the model, whose state is then lost. Or the port
    splits a key in Python.
    """
    state = {path: x for path, x in jax_pass.flax.values().items() if path not in leaves and is_array(x)}
    keys = with_keys(key_inputs(jax_pass.given.inputs, name=""))
    weights, arrays, _ = jax_pass.arguments(leaves)

    def forward(own: list[jax.Array], weights: Indexed, inputs: Arrays) -> tuple[list[jax.Array], PyTree]:
        values = jax_pass.by_path(weights) | dict(zip(state, own, strict=True))
        result, after = jax_pass.call(values, inputs)
        return [after[path] for path in state], result

    try:
        jaxpr, _ = traced(forward, list(state.values()), weights, arrays | keys)
    except UNTRACEABLE:  # The model reads a key or a counter in Python, and so does not ignore it.
        return []
    body = body_of(jaxpr)
    fresh = [True] * len(body.invars)
    if not has_own_caller:
        for i in range(len(state)):
            fresh[i] = body.outvars[i] is not body.invars[i]
    fixed = calls_with_fixed_keys(jaxpr, fresh, caller_makes_keys=has_own_caller and not keys)

    def run(fn: Isolated) -> Arrays:
        other_pass = copy.copy(jax_pass)
        other_pass.isolated = fn
        return other_pass.forward(*jax.tree.map(jnp.asarray, (weights, arrays)))[0]

    return not_advanced_outside(fixed, jax_pass.isolated, run)
