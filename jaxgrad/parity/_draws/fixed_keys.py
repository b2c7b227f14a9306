"""Finding the draws whose key does not come from the key that the port was given.

Such a port draws the same numbers on every call. One call does not show that, but its traced program does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, Var

from jaxgrad._bridge.devices import is_key
from jaxgrad.parity._draws.jax_side import RandomCall, random_calls_in
from jaxgrad.parity._float64.jaxprs import variables
from jaxgrad.parity._jax_internals import (
    CALLS,
    AnyJaxpr,
    Atom,
    Equation,
    body_of,
    inner_programs,
    scan_operands,
)


class _Dependence(NamedTuple):
    """What depends on the given keys, in a program or an equation. Where that is unclear, it is taken to.

    Attributes:
        results: Whether each of its results does.
        fixed: The `id` of each equation inside that has keys as operands, of which none does.
    """

    results: list[bool]
    fixed: set[int]


def _in_program(body: Jaxpr, arguments: Sequence[bool]) -> _Dependence:
    dependent: set[Var] = {var for var, depends in zip(body.invars, arguments, strict=True) if depends}

    def depend(atoms: Sequence[Atom]) -> list[bool]:
        return [not dependent.isdisjoint(variables([atom])) for atom in atoms]

    fixed = set()
    for eqn in body.eqns:
        keys = list(filter(_holds_keys, eqn.invars))
        if keys and not any(depend(keys)):
            fixed.add(id(eqn))
        inside = _in_equation(eqn, depend(eqn.invars))
        fixed |= inside.fixed
        dependent.update(var for var, depends in zip(eqn.outvars, inside.results, strict=True) if depends)
    return _Dependence(depend(body.outvars), fixed)


def _holds_keys(atom: Atom) -> bool:
    form: Any = atom.aval
    return is_key(form)


def _in_equation(eqn: Equation, operands: list[bool]) -> _Dependence:
    bodies = list(map(body_of, inner_programs(eqn)))
    if eqn.primitive.name in CALLS:
        return _in_program(bodies[0], operands)
    if eqn.primitive.name == "scan":
        return _in_loop(bodies[0], operands, *scan_operands(eqn))
    if eqn.primitive.name == "while":
        start = eqn.params["cond_nconsts"]
        body = body_of(eqn.params["body_jaxpr"])
        return _in_loop(body, operands[start:], eqn.params["body_nconsts"], len(eqn.outvars))
    if eqn.primitive.name == "cond":
        branches = [_in_program(body, operands[1:]) for body in bodies]
        results = [operands[0] or any(same) for same in zip(*(x.results for x in branches), strict=True)]
        return _Dependence(results, set().union(*(x.fixed for x in branches)))
    return _Dependence([any(operands) or bool(eqn.effects)] * len(eqn.outvars), set())


def _in_loop(body: Jaxpr, operands: list[bool], start: int, carried: int) -> _Dependence:
    """The carry begins at the operand `start`. A dependence spreads through it until nothing changes."""
    while True:
        results, fixed = _in_program(body, operands)
        later = list(operands)
        for i in range(carried):
            later[start + i] |= results[i]
        if later == operands:
            return _Dependence([*later[start : start + carried], *results[carried:]], fixed)
        operands = later


def calls_with_fixed_keys(jaxpr: AnyJaxpr) -> list[RandomCall]:
    """Return the draws whose key depends on none of the program's arguments."""
    body = body_of(jaxpr)
    fixed = _in_program(body, [True] * len(body.invars)).fixed
    return [call for call in random_calls_in(jaxpr) if id(call.eqn) in fixed]
