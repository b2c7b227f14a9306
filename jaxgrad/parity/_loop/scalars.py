"""The loss and the gradients' norm before clipping, which the user's step does not return.

Both are among the single numbers that its program computes, so those are read out, and torch's is looked for.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxgrad.parity._float64.jaxprs import MOVES, AnyJaxpr, Equation, body_and_constants, inner_programs
from jaxgrad.parity._io.fields import Seen
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float, wide
from jaxgrad.parity._judge.tolerances import FLOOR, IMPRECISION, MARGIN, RESOLUTION

LOSS = "a loss"
PART = "a number on the way to a loss"
NORM = "a norm"
_SUMS = ("add", "sub", "add_any")


def _is_only_a_term(var: Any, users: Sequence[Equation], others: Sequence[str] = ()) -> bool:
    own = [eqn for eqn in users if any(atom is var for atom in eqn.invars)]
    return bool(own) and all(eqn.primitive.name in (*_SUMS, *others) for eqn in own)


def shown_scalars(jaxpr: AnyJaxpr, with_norms: bool, rank: int = 0) -> Iterator[tuple[Any, str]]:
    """Yield the variables that may be the loss or the norm. `rank` is the number of `vmap`s around them.

    A loss is computed under differentiation, and is more than a term of another. A norm is computed after it.
    """
    body, _ = body_and_constants(jaxpr)
    names = {id(eqn): str(eqn.source_info.name_stack) for eqn in body.eqns}
    forward = [eqn for eqn in body.eqns if "jvp(" in names[id(eqn)] and "transpose(" not in names[id(eqn)]]
    users: dict[Any, list[Equation]] = {}
    for eqn in body.eqns:
        for atom in eqn.invars:
            if not isinstance(atom, Literal) and atom.aval.ndim <= rank + 2:
                users.setdefault(atom, []).append(eqn)
    is_forward = set(map(id, forward))
    for eqn in body.eqns:
        name = names[id(eqn)]
        own_rank = rank + name.partition("jvp(")[0].count("vmap(")
        floats = [var for var in eqn.outvars if is_float(var.aval) and var.aval.dtype.kind != "c"]
        is_computed = not all(isinstance(atom, Literal) for atom in eqn.invars)
        if id(eqn) in is_forward:
            for var in floats:
                inside = [user for user in users.get(var, ()) if id(user) in is_forward]
                if is_computed and var.aval.ndim <= own_rank and not _is_only_a_term(var, inside):
                    yield var, PART if inside else LOSS
        elif "jvp(" in name or "transpose(" in name or eqn.primitive.name == "shard_map":
            continue
        elif programs := inner_programs(eqn):
            for program in programs:
                yield from shown_scalars(program, with_norms, own_rank)
        elif with_norms and is_computed and eqn.primitive.name not in MOVES:
            for var in floats:
                if not var.aval.ndim and not _is_only_a_term(
                    var, users.get(var, ()), [*MOVES, "integer_pow"]
                ):
                    yield var, NORM


@dataclasses.dataclass(frozen=True)
class Number:
    """A number, in float64 where that was computed, and how far it may be from the other side's."""

    value: float
    error: float

    def __add__(self, other: "Number") -> "Number":
        return Number(self.value + other.value, self.error + other.error)

    def equals(self, other: "Number", factor: float = 1.0) -> bool:
        allowed = FLOOR * abs(self.value) + MARGIN * (self.error + abs(factor) * other.error)
        return abs(self.value - factor * other.value) <= allowed


def _rounding(value: float, dtype: str) -> float:
    """Without float64, a number is taken to be what is left of terms that are at least of size 1."""
    return min(IMPRECISION * epsilon(dtype), 4 * RESOLUTION) * max(abs(value), 1) / MARGIN


def their_number(seen: Seen, is_exact: bool, coarsest: str) -> Number:
    real, exact, error = seen
    if not is_exact or exact is None or error is None:
        return Number(wide(real).item(), _rounding(wide(real).item(), coarsest))
    # What float64 leaves of terms that cancel, as those of a normalised advantage do, is no difference.
    return Number(exact.item(), error.item() + FLOOR**2)


def our_numbers(results: Mapping[Key, Measured], kind: str, is_exact: bool) -> list[Number]:
    """Return each candidate, and for one that is computed many times also the sum."""
    numbers = []
    for key, result in results.items():
        if key.name != kind:
            continue
        if is_exact and result.exact is not None:
            errors = np.zeros(result.exact.shape) if result.constant_error is None else result.constant_error
            own = [Number(float(x), float(error)) for x, error in zip(result.exact, errors, strict=True)]
        else:
            own = [Number(float(x), 0.0) for x in wide(result.value)]
        numbers += own
        if len(own) > 1:
            numbers.append(sum(own[1:], own[0]))
    return [number for number in numbers if math.isfinite(number.value)]


def whole_factor(theirs: Number, ours: Number) -> float | None:
    """Return the count or the loss scale by which the two differ, if it is one."""
    if not theirs.value or not ours.value:
        return None
    ratio = theirs.value / ours.value
    factor = round(ratio) if abs(ratio) >= 1 else 1 / round(1 / ratio)
    return factor if factor > 0 and theirs.equals(ours, factor) else None
