"""Picking the few of torch's draws that are worth comparing with a request.

Comparing each request with every draw would take time with the square of their number. The partner is either
one that meets a similar tensor, or among the next of its form that are free.
"""

import collections
import itertools
from collections.abc import Hashable

import numpy as np

from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.partners import Partner, Request, operand_samples

_SHORTLIST = 6


def _form(draw: Draw) -> Hashable:
    written = tuple((name, float(x)) for name, x in draw.parameters.items() if not x.ndim)
    return draw.distribution, draw.shape, written


def _directions(samples: np.ndarray) -> np.ndarray:
    """Return each row so that the product of two is their correlation."""
    with np.errstate(all="ignore"):
        centred = samples.astype(float) - samples.mean(-1, keepdims=True)
        return np.nan_to_num(centred / np.linalg.norm(centred, axis=-1, keepdims=True))


class Pool:
    """torch's draws, while one run of JAX takes them."""

    def __init__(self, draws: list[Draw]) -> None:
        self._positions = {draw: position for position, draw in enumerate(draws)}
        # These two are ordered sets, for each form.
        self._free: dict[Hashable, dict[Draw, None]] = collections.defaultdict(dict)
        self._badly_paired: dict[Hashable, dict[Draw, None]] = collections.defaultdict(dict)
        by_shape = collections.defaultdict(list)
        for draw in draws:
            self._free[_form(draw)][draw] = None
            if draw.has_telling_operand:
                by_shape[draw.shape].append(draw)
        self._operands = {
            shape: (alike, _directions(np.array([draw.operand for draw in alike])))
            for shape, alike in by_shape.items()
        }

    def take(self, partner: Partner) -> None:
        form = _form(partner.draw)
        self._free[form].pop(partner.draw, None)
        self._badly_paired[form].pop(partner.draw, None)
        if partner.difference is not None or not partner.has_same_axes:
            self._badly_paired[form][partner.draw] = None

    def candidates(self, request: Request) -> list[Draw]:
        """Return them in torch's order. Some may have been taken, by a request that they fit less well."""
        found: set[Draw] = set()
        for draws in (*self._free.values(), *self._badly_paired.values()):
            found.update(itertools.islice(draws, _SHORTLIST))
        for shape, (alike, directions) in self._operands.items():
            for samples in operand_samples(request, shape):
                likeness = np.abs(directions @ _directions(samples))
                found.update(alike[i] for i in np.argsort(-likeness, kind="stable")[:_SHORTLIST])
        return sorted(found, key=self._positions.__getitem__)
