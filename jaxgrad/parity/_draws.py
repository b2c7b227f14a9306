"""Comparing the randomness of two models.

Both sides' draws are listed and given the same fixed values. Dropout then drops nothing but still scales by
its rate, so the numbers can be compared, and they show where it acts.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax.extend import core

from jaxgrad.parity._jaxprs import AnyJaxpr, Equation, inner_programs
from jaxgrad.parity._report import Finding

Kind = Literal["bernoulli", "uniform", "normal", "other"]
# A uniform draw near 1 keeps the layer in the usual ways to write stochastic depth.
PINNED = {"bernoulli": 1, "uniform": 1 - 2**-8, "normal": 0.5}
_JAX_NAMES: dict[str, Kind] = {"_bernoulli": "bernoulli", "_uniform": "uniform", "_normal": "normal"}


class Draw(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]
    keep: float | None = None
    """A Bernoulli draw's probability, unless it is computed."""
    layer: str = ""


def _literal(atom: object) -> float | None:
    return float(atom.val) if isinstance(atom, core.Literal) else None


def kind_of_draw(eqn: Equation) -> Kind | None:
    kind = _JAX_NAMES.get(eqn.params.get("name", "")) if len(eqn.outvars) == 1 else None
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


def is_comparable(theirs: Sequence[Draw], ours: Sequence[Draw]) -> bool:
    """Whether the pinned values mean the same on both sides. A mask that is made of uniform draws may not."""
    kinds = [{draw.kind for draw in side} for side in (theirs, ours)]
    return "other" not in kinds[0] | kinds[1] and not (all(kinds) and "uniform" in kinds[0] ^ kinds[1])


def _rate(draw: Draw) -> float | None:
    return None if draw.keep is None else round(1 - draw.keep, 5)


def _is_flax_attention(theirs: Draw, ours: Draw) -> bool:
    return len(ours.shape) == 4 and ours.shape[:2] == (1, 1) and ours.shape[2:] == theirs.shape[-2:]


def compare_draws(
    theirs: Sequence[Draw], ours: Sequence[Draw], where: str, notes: list[str]
) -> Iterator[Finding]:
    """At most one fault: the first dropout that one side lacks, or has with another rate or mask."""
    if any(draw.kind == "uniform" for draw in (*theirs, *ours)):
        return  # The rate of such a mask shows only in the numbers.
    lonely, spare = ([d for d in side if d.kind == "bernoulli" and d.keep != 1] for side in (theirs, ours))

    def pair_off(is_twin: Callable[[Draw, Draw], bool]) -> list[tuple[Draw, Draw]]:
        pairs = []
        for draw in list(lonely):
            if twin := next((other for other in spare if is_twin(draw, other)), None):
                lonely.remove(draw)
                spare.remove(twin)
                pairs.append((draw, twin))
        return pairs

    def same_rate(a: Draw, b: Draw) -> bool:
        return None in (a.keep, b.keep) or _rate(a) == _rate(b)

    pair_off(lambda a, b: same_rate(a, b) and np.prod(a.shape) == np.prod(b.shape))
    if pair_off(lambda a, b: same_rate(a, b) and _is_flax_attention(a, b)):
        notes.append(
            "Flax's attention uses one dropout mask for all examples and heads: "
            "broadcast_dropout=False is torch's"
        )
    if lonely and spare and same_rate(lonely[0], spare[0]):
        detail = f"Its mask has the shape {lonely[0].shape} in torch, but {spare[0].shape} in JAX."
    elif lonely and spare:
        detail = f"Its rate is {_rate(lonely[0])} in torch, but {_rate(spare[0])} in JAX."
    elif lonely or spare:
        side, draw = ("torch", lonely[0]) if lonely else ("JAX", spare[0])
        detail = f"Only {side} has it, at the rate {_rate(draw)} and with the shape {draw.shape}."
    else:
        return
    name = (lonely[0].layer if lonely else "") or "the model"
    yield Finding(name, f"dropout{where}", "fault", detail=detail, question="form")
