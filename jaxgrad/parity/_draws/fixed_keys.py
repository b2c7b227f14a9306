"""Finding the draws whose key would be the same in every call of the port.

One call does not show that, but its traced program does. A value is *fresh* if it may differ in the next
call, as the key that the port is given does, and all that is computed from one that is fresh.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxgrad._bridge.devices import is_key, on_host
from jaxgrad.parity._cause.frames import Stack, callers_in, frames_of
from jaxgrad.parity._draws.jax_side import RandomCall, random_calls_in
from jaxgrad.parity._float64.jaxprs import walk
from jaxgrad.parity._jax_internals import (
    CALLS,
    SEEDING,
    AnyJaxpr,
    Atom,
    Equation,
    body_of,
    inner_programs,
    scan_operands,
    type_of,
)


class _Freshness(NamedTuple):
    """Of a program or an equation. Where it is unclear, a value is taken to be fresh.

    Attributes:
        results: Whether each of its results is.
        fixed: The `id` of each equation inside that has keys as operands, of which none is.
    """

    results: list[bool]
    fixed: set[int]


def _holds_keys(atom: Atom) -> bool:
    form: Any = atom.aval
    return is_key(form)


def key_bytes(value: Any) -> bytes | None:
    """Return the data of a key or of an array of keys, and None for anything else."""
    if not isinstance(value, jax.Array | np.ndarray) or isinstance(value, jax.core.Tracer):
        return None
    if is_key(value):
        return on_host(jax.random.key_data(value)).tobytes()
    return np.asarray(value).tobytes() if value.dtype == np.uint32 and value.shape[-1:] == (2,) else None


@dataclasses.dataclass(frozen=True)
class Caller:
    """A function in the program that only calls a model for the check, and so may hand it any key.

    Attributes:
        classes: The qualified names of the classes that it uses, and that are no layers.
        models_keys: The data of the keys that the model can reach, and it cannot.
        may_copy: It may run a copy of the model, whose advanced state is then lost.
    """

    classes: Collection[str]
    models_keys: Collection[bytes]
    may_copy: bool

    def has_called_a_layer_for(self, eqn: Equation) -> bool:
        frames = list(frames_of(eqn))
        lines = {(at.file, at.line) for at in [Stack.of(frames).location(""), *callers_in(frames)] if at}
        methods = [x.function.rpartition(".") for x in frames if (x.file, x.line) in lines]
        return any(name in ("__call__", "setup") and owner not in self.classes for owner, _, name in methods)

    def may_have_given(self, constant: object) -> bool:
        return key_bytes(constant) not in self.models_keys


@dataclasses.dataclass
class _Follower:
    """Follows the fresh values through a program."""

    caller: Caller | None

    def in_program(self, program: AnyJaxpr, arguments: Sequence[bool]) -> _Freshness:
        body = body_of(program)
        fresh: set[Var] = {var for var, is_fresh in zip(body.invars, arguments, strict=True) if is_fresh}
        if self.caller:
            constants = dict(zip(body.constvars, getattr(program, "consts", ()), strict=False))
            fresh.update(var for var in body.constvars if self.caller.may_have_given(constants.get(var)))

        def is_fresh(atom: Atom) -> bool:
            if not isinstance(atom, Literal):
                return atom in fresh
            may_be_key = _holds_keys(atom) or type_of(atom).ndim > 0
            return self.caller is not None and may_be_key and self.caller.may_have_given(atom.val)

        fixed = set()
        for eqn in body.eqns:
            keys = list(filter(_holds_keys, eqn.invars))
            if keys and not any(map(is_fresh, keys)):
                fixed.add(id(eqn))
            inside = self._in_equation(eqn, list(map(is_fresh, eqn.invars)))
            fixed |= inside.fixed
            fresh.update(var for var, is_new in zip(eqn.outvars, inside.results, strict=True) if is_new)
        return _Freshness(list(map(is_fresh, body.outvars)), fixed)

    def _in_equation(self, eqn: Equation, operands: list[bool]) -> _Freshness:
        name = eqn.primitive.name
        bodies = list(inner_programs(eqn))
        if name == SEEDING and self.caller and not self.caller.has_called_a_layer_for(eqn):
            return _Freshness([True], set())
        if name in CALLS:
            return self.in_program(bodies[0], operands)
        if name == "scan":
            return self._in_loop(bodies[0], operands, *scan_operands(eqn))
        if name == "while":
            start = eqn.params["cond_nconsts"]
            body = eqn.params["body_jaxpr"]
            return self._in_loop(body, operands[start:], eqn.params["body_nconsts"], len(eqn.outvars))
        if name == "cond":
            branches = [self.in_program(body, operands[1:]) for body in bodies]
            results = [operands[0] or any(same) for same in zip(*(x.results for x in branches), strict=True)]
            return _Freshness(results, set().union(*(x.fixed for x in branches)))
        return _Freshness([any(operands) or bool(eqn.effects)] * len(eqn.outvars), set())

    def _in_loop(self, body: AnyJaxpr, operands: list[bool], start: int, carried: int) -> _Freshness:
        """The carry begins at the operand `start`. Freshness spreads through it until nothing changes."""
        while True:
            results, fixed = self.in_program(body, operands)
            later = list(operands)
            for i in range(carried):
                later[start + i] |= results[i]
            if later == operands:
                return _Freshness([*later[start : start + carried], *results[carried:]], fixed)
            operands = later


def calls_with_fixed_keys(
    jaxpr: AnyJaxpr, fresh: Sequence[bool] | None = None, *, caller: Caller | None = None
) -> list[RandomCall]:
    """Return the draws whose key is not fresh.

    Args:
        jaxpr: The port.
        fresh: Which of its arguments are. By default all.
        caller: If the program includes one, the keys that it makes or holds are fresh too.
    """
    body = body_of(jaxpr)
    arguments = [True] * len(body.invars) if fresh is None else fresh
    fixed = _Follower(caller).in_program(jaxpr, arguments).fixed
    return [call for call in random_calls_in(jaxpr) if id(call.eqn) in fixed]


def looks_up_keys(jaxpr: AnyJaxpr) -> bool:
    """Return whether the program indexes an array of keys that it has not computed itself."""
    computed: set[Var] = set()
    for eqn, _, _ in walk(jaxpr):
        computed.update(eqn.outvars)
        if eqn.primitive.name in ("slice", "dynamic_slice", "gather"):
            table = eqn.invars[0]
            is_plain = type_of(table).dtype == np.uint32 and type_of(table).shape[1:] == (2,)
            if (_holds_keys(table) or is_plain) and (isinstance(table, Literal) or table not in computed):
                return True
    return False
