"""Recognizing two draws of one side that the other side makes as one.

Two coins that are joined by `and` are one coin, and the sum of two normal numbers is one normal number.
Such a port may be right, though it has another rate or lacks a draw. The check cannot replay it, so all that
this module finds is a doubt, which keeps the port from failing.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.partners import Partner, Request, Values
from jaxgrad.parity._judge.tolerances import Replaying

_MOST_PAIRS = 2  # Each takes about thirty runs of the port.
_FIRST_ANGLES = 6
_HALVINGS = 12


class Merge(NamedTuple):
    """A pair of draws, and a further draw of either side that may belong to it."""

    request: Request
    draw: Draw
    further: Draw | Request


def _beside_pairs(partners: Mapping[Request, Partner], unpaired: Sequence[Draw | Request]) -> Iterator[Merge]:
    for further in unpaired:
        for request, partner in partners.items():
            if math.prod(further.shape) == request.size:
                yield Merge(request, partner.draw, further)


def _chances(coin: Draw | Request) -> tuple[float, ...]:
    """Return that of each side of the coin, or nothing if it has no single probability."""
    probability = coin.parameters.get("probability")
    if probability is None or probability.ndim:
        return ()
    return float(probability), 1 - float(probability)


def merged_coins(partners: Mapping[Request, Partner], unpaired: Sequence[Draw | Request]) -> Iterator[Merge]:
    """Yield the pairs whose probabilities differ just by that of a further coin."""
    unequal = {request: partner for request, partner in partners.items() if partner.difference is not None}
    for merge in _beside_pairs(unequal, unpaired):
        if isinstance(merge.further, Draw):
            whole, part = _chances(merge.request), _chances(merge.draw)
        else:
            whole, part = _chances(merge.draw), _chances(merge.request)
        for one, first, second in itertools.product(whole, part, _chances(merge.further)):
            if math.isclose(one, first * second, abs_tol=Replaying.SAME_WRITTEN):
                yield merge
                break


def nested_coins(
    partners: Mapping[Request, Partner], own: Sequence[Draw], of_all_passes: Sequence[Draw]
) -> Iterator[Merge]:
    """Yield the `merged_coins` whose second coin is in a branch that only another pass has taken."""
    tossed = {(draw.origin, str(draw.location)) for draw in own}
    further = {(draw.origin, str(draw.location)): draw for draw in of_all_passes if not draw.is_unused}
    return merged_coins(partners, [draw for toss, draw in further.items() if toss not in tossed])


def _mixed(merge: Merge, partner: Partner, angle: float) -> Values:
    """Return the numbers for the port, if the two draws have the cosine and the sine as their weights."""
    paired = partner.values(merge.request)
    if isinstance(merge.further, Request):
        further = math.sin(angle) * paired.reshape(merge.further.shape)
        return {merge.request: math.cos(angle) * paired, merge.further: further}
    further = partner._replace(draw=merge.further).values(merge.request)
    return {merge.request: math.cos(angle) * paired + math.sin(angle) * further}


def _reaches_zero(distance: Callable[[float], float]) -> bool:
    """Return whether the distance is 0 at some angle. The search goes by halving, around the best so far."""
    step = math.pi / _FIRST_ANGLES
    distances = {i * step: distance(i * step) for i in range(1 - _FIRST_ANGLES // 2, _FIRST_ANGLES // 2)}
    if not distances[0]:  # The port is right without its further draw.
        return False
    for _ in range(_HALVINGS):
        best = min(distances, key=distances.__getitem__)
        if not distances[best]:
            break
        step /= 2
        distances |= {angle: distance(angle) for angle in (best - step, best + step)}
    return not min(distances.values())


def merged_noise(
    partners: Mapping[Request, Partner],
    unpaired: Sequence[Draw | Request],
    distance: Callable[[Values], float],
) -> Iterator[Merge]:
    """Yield the normal draws with a mixture of which the port gives torch's results.

    `distance` runs the port with some values, and returns 0 if its results are then near torch's.
    """
    normal = {request: partner for request, partner in partners.items() if request.distribution == "normal"}
    merges = _beside_pairs(normal, [x for x in unpaired if x.distribution == "normal"])
    for merge in itertools.islice(merges, _MOST_PAIRS):
        if _has_a_mixture(merge, partners[merge.request], distance):
            yield merge


def _has_a_mixture(merge: Merge, partner: Partner, distance: Callable[[Values], float]) -> bool:
    return _reaches_zero(lambda angle: distance(_mixed(merge, partner, angle)))
