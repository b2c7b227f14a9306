"""Reading from a traced step the limits to which it clips a norm.

However clipping is written, it sets a multiple of the norm, or of its reciprocal, against a constant:

    where(norm < limit, g, g / norm * limit)
    g * minimum(1, limit / (norm + 1e-6))
    g / maximum(1, norm / limit)

The limit is the norm at which the two are equal.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jaxgrad.parity._float64.jaxprs import variables, walk
from jaxgrad.parity._jax_internals import (
    CALLS,
    FOREIGN_CALLS,
    AnyJaxpr,
    Atom,
    Equation,
    body_of,
    inner_programs,
    transformations_of,
    type_of,
)
from jaxgrad.parity._loop.dataflow import leading_to_first_results
from jaxgrad.parity._loop.scalars import is_in_an_optimizer, is_outside_differentiation

_COPIES = ("convert_element_type", "copy", "squeeze", "reshape", "stop_gradient")
_CHOICES = ("lt", "le", "gt", "ge", "min", "max")
_REDUCTIONS = ("reduce_sum", "reduce_max", "dot_general")
_OPAQUE = (*FOREIGN_CALLS, "shard_map", "pallas_call")
_LARGEST_GUARD = 1e-5  # What is added to a norm only keeps it from 0.


class PortLimit(NamedTuple):
    norm: Var
    limit: float


class _Term(NamedTuple):
    """The scalar `factor * norm**power`. A constant has no norm."""

    factor: float
    norm: Var | None = None
    power: int = 0

    def is_guard(self) -> bool:
        return self.norm is None and abs(self.factor) <= _LARGEST_GUARD


def _combined(name: str, a: _Term, b: _Term) -> _Term | None:
    if name in ("add", "max") and (a.is_guard() or b.is_guard()):
        return a if b.is_guard() else b
    if name not in ("mul", "div") or not b.factor or (a.norm is not None and b.norm is not None):
        return None
    sign = 1 if name == "mul" else -1
    return _Term(a.factor * b.factor**sign, b.norm if a.norm is None else a.norm, a.power + sign * b.power)


def _literal(atom: Literal) -> _Term | None:
    is_number = not type_of(atom).ndim and getattr(type_of(atom).dtype, "kind", "") in ("f", "i")
    return _Term(float(np.asarray(atom.val))) if is_number else None


class _Reader:
    def __init__(self, needed: set[Var]) -> None:
        self._needed = needed
        self.limits: list[PortLimit] = []

    def read(self, body: Jaxpr, arguments: Sequence[_Term | None]) -> list[_Term | None]:
        """Return the terms that its results are."""
        terms = dict(zip(body.invars, arguments, strict=False))

        def term(atom: Atom) -> _Term | None:
            return _literal(atom) if isinstance(atom, Literal) else terms.get(atom)

        for eqn in body.eqns:
            if is_outside_differentiation(eqn) and not is_in_an_optimizer(eqn):
                terms.update(zip(eqn.outvars, self._results(eqn, list(map(term, eqn.invars))), strict=False))
        return list(map(term, body.outvars))

    def _results(self, eqn: Equation, operands: list[_Term | None]) -> list[_Term | None]:
        name = eqn.primitive.name
        bodies = list(map(body_of, inner_programs(eqn)))
        if name in CALLS:
            return self.read(bodies[0], operands)
        for body in bodies:
            self.read(body, operands[1:] if name == "cond" else [])
        if name in _COPIES:
            return operands[:1]
        if name == "sqrt" and not type_of(eqn.outvars[0]).ndim:
            # A norm that only decides whether to skip a step scales no gradient.
            return [] if self._needed.isdisjoint(variables(eqn.invars)) else [_Term(1.0, eqn.outvars[0], 1)]
        if len(operands) != 2 or operands[0] is None or operands[1] is None:
            return []
        if name in _CHOICES:
            self._note_choice(operands[0], operands[1])
        return [_combined(name, operands[0], operands[1])]

    def _note_choice(self, a: _Term, b: _Term) -> None:
        ratio = _combined("div", a, b)
        if ratio and ratio.norm is not None and 0 < ratio.factor < math.inf:
            self.limits.append(PortLimit(ratio.norm, ratio.factor**-ratio.power))


def limits_in(jaxpr: AnyJaxpr, weight_count: int) -> list[PortLimit]:
    """Return the limits that are constants. The program's first `weight_count` results are the weights."""
    reader = _Reader(leading_to_first_results(jaxpr, weight_count))
    reader.read(body_of(jaxpr), [])
    return reader.limits


def could_take_a_norm(jaxpr: AnyJaxpr, weight_count: int) -> bool:
    """Return whether the new weights may depend on a norm of the gradients. If in doubt, they may."""
    needed = leading_to_first_results(jaxpr, weight_count)
    has_gradients = False
    for eqn, _, callers in walk(jaxpr):
        name = eqn.primitive.name
        is_backward = any(transformations_of(x).is_transposed for x in (eqn, *callers))
        has_gradients = has_gradients or is_backward
        if needed.isdisjoint(eqn.outvars):
            continue
        # A backward pass is full of sums, but only a `custom_vjp` that clips takes a root there.
        if name in _OPAQUE or (is_backward and name in ("sqrt", "rsqrt")):
            return True
        if has_gradients and name in _REDUCTIONS and all(map(is_outside_differentiation, (eqn, *callers))):
            return True
    return not has_gradients  # Gradients that are written out by hand cannot be told from the rest.
