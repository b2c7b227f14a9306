"""Finding the draws whose key would be the same in every call of the port.

One call does not show that, but its traced program does. A value is *fresh* if it may differ in the next
call, as the key that the port is given does, and all that is computed from one that is fresh.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, Literal, Var

from jaxgrad._bridge.devices import is_key
from jaxgrad.parity._cause.frames import Stack, callers_in, frames_of
from jaxgrad.parity._draws.jax_side import RandomCall, random_calls_in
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


def _is_in_a_layer(eqn: Equation) -> bool:
    lines = [Stack.of(frames_of(eqn)).location(""), *callers_in(frames_of(eqn))]
    return any(at is not None and at.function == "__call__" for at in lines)


@dataclasses.dataclass
class _Follower:
    """Follows the fresh values through a program. See `calls_with_fixed_keys` for the attribute."""

    caller_makes_keys: bool

    def in_program(self, body: Jaxpr, arguments: Sequence[bool]) -> _Freshness:
        fresh: set[Var] = {var for var, is_fresh in zip(body.invars, arguments, strict=True) if is_fresh}
        if self.caller_makes_keys:
            fresh.update(body.constvars)

        def is_fresh(atom: Atom) -> bool:
            if isinstance(atom, Literal):  # It may be a key that the caller has closed over.
                return self.caller_makes_keys and (_holds_keys(atom) or type_of(atom).ndim > 0)
            return atom in fresh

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
        bodies = list(map(body_of, inner_programs(eqn)))
        if name == SEEDING and self.caller_makes_keys and not _is_in_a_layer(eqn):
            return _Freshness([True], set())
        if name in CALLS:
            return self.in_program(bodies[0], operands)
        if name == "scan":
            return self._in_loop(bodies[0], operands, *scan_operands(eqn))
        if name == "while":
            start = eqn.params["cond_nconsts"]
            body = body_of(eqn.params["body_jaxpr"])
            return self._in_loop(body, operands[start:], eqn.params["body_nconsts"], len(eqn.outvars))
        if name == "cond":
            branches = [self.in_program(body, operands[1:]) for body in bodies]
            results = [operands[0] or any(same) for same in zip(*(x.results for x in branches), strict=True)]
            return _Freshness(results, set().union(*(x.fixed for x in branches)))
        return _Freshness([any(operands) or bool(eqn.effects)] * len(eqn.outvars), set())

    def _in_loop(self, body: Jaxpr, operands: list[bool], start: int, carried: int) -> _Freshness:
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
    jaxpr: AnyJaxpr, fresh: Sequence[bool] | None = None, *, caller_makes_keys: bool = False
) -> list[RandomCall]:
    """Return the draws whose key is not fresh.

    Args:
        jaxpr: The port.
        fresh: Which of its arguments are. By default all.
        caller_makes_keys: The program includes a function that only calls a model for the check, and may
            hand it any key. So only a key that a layer itself makes from a constant is fixed.
    """
    body = body_of(jaxpr)
    arguments = [True] * len(body.invars) if fresh is None else fresh
    fixed = _Follower(caller_makes_keys).in_program(body, arguments).fixed
    return [call for call in random_calls_in(jaxpr) if id(call.eqn) in fixed]
