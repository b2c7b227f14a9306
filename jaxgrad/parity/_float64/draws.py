"""Listing random draws, and giving them fixed values.

Both sides get the same values. Dropout then drops nothing but still scales by its rate, so the numbers can be
compared, and they show where it acts.
"""

from typing import Literal, NamedTuple

from jax.extend import core

from jaxgrad.parity._float64.jaxprs import AnyJaxpr, Equation, inner_programs

Distribution = Literal["bernoulli", "uniform", "normal", "other"]
# A uniform draw near 1 keeps the layer in the usual ways to write stochastic depth.
PINNED = {"bernoulli": 1, "uniform": 1 - 2**-8, "normal": 0.5}
_JAX_NAMES: dict[str, Distribution] = {"_bernoulli": "bernoulli", "_uniform": "uniform", "_normal": "normal"}


class Draw(NamedTuple):
    kind: Distribution
    shape: tuple[int, ...]
    keep: float | None = None
    """A Bernoulli draw's probability, unless it is computed."""
    layer: str = ""


def _literal(atom: object) -> float | None:
    return float(atom.val) if isinstance(atom, core.Literal) else None


def kind_of_draw(eqn: Equation) -> Distribution | None:
    """`jax.random`'s functions are jitted, so the trace has them by name."""
    if len(eqn.outvars) != 1:
        return None
    kind = _JAX_NAMES.get(eqn.params.get("name", ""))
    # Other distributions are made from uniform draws between other bounds.
    if kind == "uniform" and list(map(_literal, eqn.invars[1:])) != [0, 1]:
        return None
    return kind


def draws_in(jaxpr: AnyJaxpr) -> list[Draw]:
    found = []
    for eqn in jaxpr.eqns:
        if kind := kind_of_draw(eqn):
            keep = _literal(eqn.invars[-1]) if kind == "bernoulli" else None
            found.append(Draw(kind, eqn.outvars[0].aval.shape, keep))
        elif eqn.primitive.name == "random_bits":
            found.append(Draw("other", eqn.outvars[0].aval.shape))
        else:
            repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
            found += repeats * [draw for program in inner_programs(eqn) for draw in draws_in(program)]
    return found
