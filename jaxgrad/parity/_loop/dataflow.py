"""Which variables of a traced step its new weights are computed from.

A step may compute the norm of its gradients only to log it. That says nothing about what its optimizer gets.
Nor does a norm that only decides something, as in `where(isfinite(norm), gradient, 0)`.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, Var

from jaxgrad.parity._float64.jaxprs import is_ref, variables
from jaxgrad.parity._jax_internals import CALLS, AnyJaxpr, Equation, body_of, inner_programs, scan_operands

Mask = Sequence[bool]
"""Which of the operands or of the results are needed."""


def leading_to_first_results(jaxpr: AnyJaxpr, count: int) -> set[Var]:
    """Return the variables, at any depth, from which floats lead to the first `count` results."""
    body = body_of(jaxpr)
    found: set[Var] = set()
    _needed_inputs(body, [index < count for index in range(len(body.outvars))], found)
    return found


def _is_boolean(var: Var) -> bool:
    return getattr(var.aval, "dtype", None) == np.dtype(bool)


def _needed_inputs(body: Jaxpr, results: Mask, found: set[Var]) -> Mask:
    wanted = set(variables(itertools.compress(body.outvars, results)))
    for eqn in reversed(body.eqns):
        own_results = [var in wanted and not _is_boolean(var) for var in eqn.outvars]
        if any(own_results) or any(map(is_ref, eqn.invars)):
            wanted.update(
                variables(itertools.compress(eqn.invars, _needed_operands(eqn, own_results, found)))
            )
    found |= wanted
    return [var in wanted for var in body.invars]


def _needed_operands(eqn: Equation, results: Mask, found: set[Var]) -> Mask:
    bodies = list(map(body_of, inner_programs(eqn)))
    name = eqn.primitive.name
    if name in CALLS and len(bodies[0].invars) == len(eqn.invars):
        return _needed_inputs(bodies[0], results, found)
    if name == "cond":
        by_branch = [_needed_inputs(body, results, found) for body in bodies]
        return [True, *map(any, zip(*by_branch, strict=True))]
    if name == "scan":
        return _needed_by_scan(eqn, bodies[0], results, found)
    for body in bodies:
        _needed_inputs(body, [True] * len(body.outvars), found)
    return [True] * len(eqn.invars)


def _needed_by_scan(eqn: Equation, body: Jaxpr, results: Mask, found: set[Var]) -> Mask:
    """What one iteration needs of the carry, the one before it has to give."""
    fixed, carried = scan_operands(eqn)
    wanted = list(results)
    while True:
        operands = list(_needed_inputs(body, wanted, found))
        carry = [a or b for a, b in zip(wanted[:carried], operands[fixed : fixed + carried], strict=True)]
        if carry == wanted[:carried]:
            return operands[:fixed] + carry + operands[fixed + carried :]
        wanted[:carried] = carry
