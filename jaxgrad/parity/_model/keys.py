"""Where a JAX model gets its random keys from, and whether its next call would get other ones.

A new key comes from an input, from the user's own `flax_fn`, or from a state that the call advances, as NNX's
`Rngs` does. One trace shows that for most draws. Any other is a suspect, but its key may still change in
Python. So the model is really called again, and only a key that comes back then is reported.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Jaxpr, Var

from jaxgrad._bridge.devices import is_key
from jaxgrad._bridge.models import Values, is_array, jax_model
from jaxgrad._params import PyTree
from jaxgrad.parity._draws.fixed_keys import Caller, calls_with_fixed_keys, key_bytes
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.jaxprs import traced, variables
from jaxgrad.parity._float64.program import UNTRACEABLE
from jaxgrad.parity._jax_internals import CALLS, Atom, body_of, inner_programs, scan_operands
from jaxgrad.parity._model.jax_side import Arrays, Indexed, JaxPass
from jaxgrad.parity._next_keys import assume_another_key, drawn_by
from jaxgrad.parity._outside.reachable import reached_outside_layers, reached_with_model
from jaxgrad.parity._pipeline import Ledger
from jaxgrad.parity._trees import key_inputs, with_keys

# What one trace shows


def _handed_through(body: Jaxpr) -> list[int | None]:
    """Return for each result the index of the argument that it is, or None if it may be a new value."""
    sources: dict[Var, int | None] = {var: i for i, var in enumerate(body.invars)}

    def source(atom: Atom) -> int | None:
        return sources.get(atom) if isinstance(atom, Var) else None

    for eqn in body.eqns:
        name = eqn.primitive.name
        if name not in (*CALLS, "scan"):
            continue
        inside = _handed_through(body_of(next(iter(inner_programs(eqn)))))
        start = scan_operands(eqn)[0] if name == "scan" else None
        for position, (var, index) in enumerate(zip(eqn.outvars, inside, strict=True)):
            # In a loop, a value that changes its place differs from one iteration to the next.
            if index is not None and (start is None or index == start + position):
                sources[var] = source(eqn.invars[index])
    return list(map(source, body.outvars))


def _is_key_or_count(var: Var) -> bool:
    form: Any = var.aval
    return hasattr(form, "dtype") and (is_key(form) or jnp.issubdtype(form.dtype, jnp.integer))


def _left_to_caller(body: Jaxpr, caller: Caller) -> set[Var]:
    """Return the variables that `flax_fn` computes with itself, or whose advanced value it may discard.

    It discards that if it runs a copy of the model. One that is lost inside a layer's own `jit` or
    `checkpoint` never gets this far.
    """
    used = set(variables(body.outvars))
    found: set[Var] = set()
    for eqn in reversed(body.eqns):
        operands = list(filter(_is_key_or_count, variables(eqn.invars)))
        is_lost = any(var in found or var not in used for var in filter(_is_key_or_count, eqn.outvars))
        if operands and ((is_lost and caller.may_copy) or not caller.has_called_a_layer_for(eqn)):
            found.update(operands)
        used.update(operands)
    return found


def _could_copy_a_model(value: object) -> bool:
    """Return whether it is a module or a function of a package that can, as by `nnx.clone` or `jax.jit`."""
    origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if not isinstance(origin, str) or "numpy" in origin or is_array(value):
        return False
    return origin.partition(".")[0] in ("copy", "pickle", "flax", "jax", "jaxlib", "equinox")


def _caller_of(jax_pass: JaxPass) -> Caller:
    own = reached_outside_layers(jax_pass.fn)
    all_keys = set(map(key_bytes, reached_with_model(jax_pass.fn, jax_pass.flax.model)))
    models_keys = {key for key in all_keys - set(map(key_bytes, own)) if key is not None}
    classes = {base.__qualname__ for kind in own if isinstance(kind, type) for base in kind.__mro__}
    return Caller(classes, models_keys, may_copy=any(map(_could_copy_a_model, own)))


def _suspects(jax_pass: JaxPass, leaves: Values, has_own_caller: bool) -> list[RandomCall]:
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
    caller = _caller_of(jax_pass) if has_own_caller else None
    unknown = _left_to_caller(body, caller) if caller else set()
    sources = _handed_through(body)
    fresh = [i >= len(state) or sources[i] != i or var in unknown for i, var in enumerate(body.invars)]
    # A caller that is given a key has to use that one.
    return calls_with_fixed_keys(jaxpr, fresh, caller=None if keys else caller)


# What the next call shows


def _after_a_call(jax_pass: JaxPass, weights: Indexed, arrays: Arrays) -> JaxPass:
    """Return the pass that starts from what one call leaves, in an NNX model and outside of the model."""
    later = copy.copy(jax_pass)
    if isinstance(jax_pass.flax.model, nnx.Module):
        model = jax_pass.flax.with_values(jax_pass.by_path(weights))
        set_mode = model.train if jax_pass.train else model.eval
        set_mode()
        args, kwargs = jax_pass.inputs(arrays)
        with jax_pass.isolated.entered(model) as fn:
            fn(model, *args, **kwargs)
        later.flax = jax_model(model)
    else:
        jax_pass.forward(weights, arrays)
    later.isolated = jax_pass.isolated.advanced()
    return later


def _with_next_integers(jax_pass: JaxPass) -> Iterator[JaxPass]:
    """Yield a pass for each integer among the inputs, which may be the number of a step."""
    structure: Any
    leaves, structure = jax.tree.flatten(jax_pass.given.inputs)
    for i, leaf in enumerate(leaves):
        if type(leaf) is int or isinstance(leaf, np.integer):
            other = copy.copy(jax_pass)
            inputs = structure.unflatten([*leaves[:i], leaf + 1, *leaves[i + 1 :]])
            other.given = dataclasses.replace(jax_pass.given, inputs=inputs)
            yield other


def draws_that_repeat(
    jax_pass: JaxPass, leaves: Values, replay: Replay, ledger: Ledger, has_own_caller: bool
) -> list[RandomCall]:
    """Return those of the draws in `replay` that would give the same numbers in every call of the model."""
    lines = {call.callers for call in _suspects(jax_pass, leaves, has_own_caller)}
    if not lines:
        return []
    weights, arrays = jax.tree.map(jnp.asarray, jax_pass.arguments(leaves)[:2])

    def keys_of(one_pass: JaxPass) -> set[bytes]:
        requests = drawn_by(lambda: one_pass.forward(weights, arrays)[0]).requests
        return {request.key.tobytes() for request in requests if request.call.callers in lines}

    try:
        later = _after_a_call(jax_pass, weights, arrays)
        repeated = keys_of(later)
    except Exception as error:
        assume_another_key(ledger, error)
        return []
    for other in _with_next_integers(later):
        with contextlib.suppress(Exception):  # The integer is a size, or the like.
            repeated &= keys_of(other)
    # The draws go by their keys, since differentiation changes the frames of those under `jax.checkpoint`.
    return [request.call for request in replay.requests if request.key.tobytes() in repeated]
