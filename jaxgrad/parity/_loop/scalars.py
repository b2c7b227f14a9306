"""The loss and the gradients' norm before clipping, which the user's step does not return.

Both are among the scalars that the step's program computes. So all scalars that could be one of them are read
out while it runs, and torch's value is looked for among those. In

    def loss_fn(params):
        error = jnp.mean((model(params, x) - y) ** 2)
        return error + 0.1 * jnp.sum(params**2)

    grads = jax.grad(loss_fn)(params)
    norm = optax.tree.norm(grads)

the sum that `loss_fn` returns may be the loss, since it is computed under differentiation and nothing there
uses it. `jnp.sum(params**2)` is on the way to it. `error` is left out, since it is only added to something: a
port with a term too many would otherwise pass. `norm` may be the norm, since it is not differentiated,
but only if the new weights depend on it.
"""

import collections
import dataclasses
import enum
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from jax.extend.core import Jaxpr, Var

from jaxgrad.parity._float64.jaxprs import MOVES, Visit, variables, walk
from jaxgrad.parity._io.fields import Seen
from jaxgrad.parity._jax_internals import (
    GRADIENT_SUM,
    AnyJaxpr,
    Equation,
    inner_programs,
    scope_path,
    transformations_of,
    type_of,
)
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float, wide
from jaxgrad.parity._judge.tolerances import FLOOR, IMPRECISION, MARGIN, RESOLUTION
from jaxgrad.parity._loop.dataflow import leading_to_first_results


class ScalarRole(enum.StrEnum):
    """What a scalar of the port's may be. It is the `name` in the key of that result."""

    LOSS = "a loss"
    BEFORE_LOSS = "a number on the way to a loss"
    ROOT = "a square root on the way to the weights"
    OTHER = "another number on the way to the weights"
    LIMITED = "a norm that is only compared with a limit"


OPTIMIZER_SCOPE = re.compile(r"jaxgrad\.\w+\[(.*?)\]")
"""An optimizer of `jaxgrad.optim` steps in a scope such as "jaxgrad.adam[eps=1e-08,beta1=0.9]", since nothing
else of it is left in a jaxpr. A setting that is no plain number has no value there."""
_SUMS = frozenset(["add", "sub", GRADIENT_SUM])
# The norm of one gradient is squared, stacked or added on its way into the norm of all.
_INTO_A_TOTAL_NORM = _SUMS | MOVES | {"integer_pow"}

Readers = Mapping[Var, Sequence[Equation]]
"""For each variable of a program, the equations that have it as an operand."""


def _readers_in(body: Jaxpr) -> Readers:
    readers = collections.defaultdict(list)
    for eqn in body.eqns:
        for var in variables(eqn.invars):
            readers[var].append(eqn)
    return readers


def _is_forward_pass(eqn: Equation) -> bool:
    applied = transformations_of(eqn)
    return applied.is_differentiated and not applied.is_transposed


def is_outside_differentiation(eqn: Equation) -> bool:
    """What is inside a `shard_map` does not count, since the host cannot be shown its values."""
    applied = transformations_of(eqn)
    return not (applied.is_differentiated or applied.is_transposed or eqn.primitive.name == "shard_map")


def is_in_an_optimizer(eqn: Equation) -> bool:
    return bool(OPTIMIZER_SCOPE.search(scope_path(eqn)))


def _is_only_read_by(primitives: Collection[str], readers: Sequence[Equation]) -> bool:
    return bool(readers) and all(eqn.primitive.name in primitives for eqn in readers)


def _real_results(eqn: Equation, most_axes: int) -> list[Var]:
    """Return its results that are real floats. One that is computed from literals alone is a constant."""
    if not variables(eqn.invars):
        return []
    floats = [var for var in eqn.outvars if is_float(var.aval)]
    return [var for var in floats if type_of(var).dtype.kind != "c" and type_of(var).ndim <= most_axes]


def _possible_losses(visit: Visit, readers: Readers) -> Iterator[tuple[Var, ScalarRole]]:
    # A loss has an axis for each `vmap` around its `grad`.
    vmaps = sum(transformations_of(eqn).outer_vmaps for eqn in (visit.eqn, *visit.callers))
    for var in _real_results(visit.eqn, most_axes=vmaps):
        forward_readers = list(filter(_is_forward_pass, readers.get(var, ())))
        if not forward_readers:
            yield var, ScalarRole.LOSS
        elif not _is_only_read_by(_SUMS, forward_readers):
            yield var, ScalarRole.BEFORE_LOSS


def _may_scale_an_array(eqn: Equation) -> bool:
    if eqn.primitive.name in ("mul", "div"):
        return bool(type_of(eqn.outvars[0]).ndim)
    return eqn.primitive.name == "convert_element_type" or bool(inner_programs(eqn))


def _readers_beyond_copies(var: Var, readers: Readers) -> list[Equation]:
    found = []
    for eqn in readers.get(var, ()):
        found += _readers_beyond_copies(eqn.outvars[0], readers) if eqn.primitive.name == "copy" else [eqn]
    return found


def _possible_norms_and_factors(visit: Visit, readers: Readers, with_norms: bool) -> Iterator[Var]:
    """Yield the scalars that may multiply the gradients, and `with_norms` those that may be their norm."""
    eqn = visit.eqn
    # Another equation has computed the results of a call or of a move, unless that has made a count a float.
    is_moved = eqn.primitive.name in MOVES and is_float(eqn.invars[0].aval)
    scalars = _real_results(eqn, most_axes=0)
    if inner_programs(eqn) or is_moved or not scalars:
        return
    if any(map(is_in_an_optimizer, (eqn, *visit.callers))):
        return
    for var in scalars:
        own_readers = _readers_beyond_copies(var, readers)
        may_be_norm = with_norms and not _is_only_read_by(_INTO_A_TOTAL_NORM, own_readers)
        if may_be_norm or not own_readers or any(map(_may_scale_an_array, own_readers)):
            yield var


def shown_scalars(jaxpr: AnyJaxpr, weight_count: int, with_norms: bool) -> Iterator[tuple[Var, ScalarRole]]:
    """Yield the variables that may be the loss or a factor on the gradients, and `with_norms` their norm.

    The program's first `weight_count` results are the new weights.
    """
    needed = leading_to_first_results(jaxpr, weight_count)
    readers_by_body: dict[int, Readers] = {}
    converted: set[Var] = set()
    for visit in walk(jaxpr, enters=is_outside_differentiation):
        if id(visit.body) not in readers_by_body:
            readers_by_body[id(visit.body)] = _readers_in(visit.body)
        readers = readers_by_body[id(visit.body)]
        eqn = visit.eqn
        if _is_forward_pass(eqn):
            yield from _possible_losses(visit, readers)
        elif is_outside_differentiation(eqn) and not needed.isdisjoint(eqn.outvars):
            if eqn.primitive.name == "convert_element_type":  # A count is converted once for each gradient.
                if converted.issuperset(variables(eqn.invars)):
                    continue
                converted.update(variables(eqn.invars))
            role = ScalarRole.ROOT if eqn.primitive.name == "sqrt" else ScalarRole.OTHER
            yield from ((var, role) for var in _possible_norms_and_factors(visit, readers, with_norms))


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A scalar, in float64 where that was computed, and how far it may be from the other side's."""

    value: float
    error: float

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value + other.value, self.error + other.error)

    def equals(self, other: "Estimate", factor: float = 1.0) -> bool:
        """Return whether this is `factor` times the other, as far as their errors let one tell."""
        allowed = FLOOR * abs(self.value) + MARGIN * (self.error + abs(factor) * other.error)
        return abs(self.value - factor * other.value) <= allowed


def _rounding(value: float, dtype: str) -> float:
    """Without float64, a scalar is taken to be what is left of terms that are at least of size 1."""
    return min(IMPRECISION * epsilon(dtype), 4 * RESOLUTION) * max(abs(value), 1) / MARGIN


def torch_estimate(seen: Seen, is_exact: bool, coarsest: str) -> Estimate:
    """Return a scalar of torch's. `is_exact` says that both sides have their float64 results."""
    real, exact, error = seen
    if not is_exact or exact is None or error is None:
        value = wide(real).item()
        return Estimate(value, _rounding(value, coarsest))
    # What float64 leaves of terms that cancel, as those of a normalised advantage do, is no difference.
    return Estimate(exact.item(), error.item() + FLOOR**2)


def _each_time(result: Measured, is_exact: bool) -> list[Estimate]:
    """Return the values that one variable has had during the step."""
    if not is_exact or result.exact is None:
        return [Estimate(float(x), 0.0) for x in wide(result.value)]
    errors = np.zeros(result.exact.shape) if result.constant_error is None else result.constant_error
    return [Estimate(float(x), float(error)) for x, error in zip(result.exact, errors, strict=True)]


def jax_estimates(results: Mapping[Key, Measured], role: ScalarRole, is_exact: bool) -> list[Estimate]:
    """Return each finite scalar that may have this role. One that is computed many times adds its sum."""
    estimates = []
    for key, result in results.items():
        if key.name != role:
            continue
        values = _each_time(result, is_exact)
        estimates += values
        if len(values) > 1:
            estimates.append(sum(values[1:], values[0]))
    return [estimate for estimate in estimates if math.isfinite(estimate.value)]


def distinct_norms(results: Mapping[Key, Measured]) -> set[float]:
    """Return the square roots that the step has taken. optax takes each twice, or that of 1."""
    roots = {float(x) for key, found in results.items() if key.name == ScalarRole.ROOT for x in found.value}
    return roots - {1.0}


def whole_factor(in_torch: Estimate, in_jax: Estimate) -> float | None:
    """Return the count or the loss scale by which the two differ, if it is one."""
    if not in_torch.value or not in_jax.value:
        return None
    ratio = in_torch.value / in_jax.value
    factor = round(ratio) if abs(ratio) >= 1 else 1 / round(1 / ratio)
    return factor if factor > 0 and in_torch.equals(in_jax, factor) else None
