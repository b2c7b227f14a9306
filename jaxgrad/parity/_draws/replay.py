"""Giving each of JAX's draws the values of one of torch's.

The real JAX run asks for its draws in order. Each gets the draw of torch's that fits best: the one that meets
the same tensor and has the same parameters, or else the next of its form. From then on its key looks it up,
so that `remat`, the backward pass and the float64 runs get the same values.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxgrad.parity._draws.draw import Draw, is_certain
from jaxgrad.parity._draws.jax_side import Site
from jaxgrad.parity._draws.partners import Partner, Request, partners, regrouped
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float, wide
from jaxgrad.parity._judge.tolerances import Replaying

Result = TypeVar("Result")
Choices = dict[Hashable, int]
"""Which of several equally good partners to take, for one request by its number or for all from one line."""


class Agreement(NamedTuple):
    """How near a run has come to torch's results. It only steers the pairing, and is no verdict."""

    wrong: int
    distance: float


def agreement(theirs: Mapping[Any, Measured], ours: Mapping[Any, Any]) -> Agreement:
    wrong = 0
    total = 0.0
    for key, reference in theirs.items():
        if key not in ours or not is_float(reference.value) or np.shape(ours[key]) != reference.value.shape:
            continue
        expected = wide(reference.value)
        with np.errstate(all="ignore"):
            gap = np.linalg.norm(np.nan_to_num(wide(np.asarray(ours[key])) - expected))
            size = np.linalg.norm(np.nan_to_num(expected, posinf=0, neginf=0))
            own = 0 if reference.exact is None else np.linalg.norm(np.nan_to_num(expected - reference.exact))
        allowed = max(Replaying.NEAR * size, 16 * (own + epsilon(reference.coarsest) * size))
        if gap > allowed:
            wrong += 1
            total += float(gap / (size + gap))
    return Agreement(wrong, total)


@dataclasses.dataclass
class _Pairs:
    """What one run has made of the draws.

    Attributes:
        open_choices: The requests that had several equally good partners, each with their number. It ends at
            the first request that meets another tensor than torch's, since the sides have parted by then.
    """

    choices: Choices
    requests: dict[Hashable, Request] = dataclasses.field(default_factory=dict)
    partners: dict[Request, Partner] = dataclasses.field(default_factory=dict)
    holders: dict[Draw, Request] = dataclasses.field(default_factory=dict)
    open_choices: list[tuple[int, Hashable, int]] = dataclasses.field(default_factory=list)
    has_parted: bool = False
    displaced: list[Request] = dataclasses.field(default_factory=list)

    @property
    def confirmed(self) -> int:
        return sum(partner.closeness + (partner.difference is None) for partner in self.partners.values())


class Replay:
    """torch's draws in one pass or step, and what JAX has asked for.

    Attributes:
        unknown: The randomness of torch's that cannot be replayed.
        are_extras_idle: JAX's draws without a partner have been shown to change nothing, as in a layer that
            LayerDrop skips.
    """

    def __init__(self, draws: Iterable[Draw] = ()) -> None:
        draws = list(draws)
        self.theirs = [draw for draw in draws if draw.is_replayable]
        self.unknown = [draw for draw in draws if not draw.is_replayable]
        self.is_settled = False
        self.are_extras_idle = False
        self._is_turned = False
        self._pairs = _Pairs({})

    @property
    def requests(self) -> list[Request]:
        """JAX's draws that can change a result, in order."""
        return [
            request
            for request in self._pairs.requests.values()
            if not is_certain(request.distribution, request.parameters, math.prod(request.shape))
        ]

    @property
    def partners(self) -> dict[Request, Partner]:
        return self._pairs.partners

    def unpaired(self) -> tuple[list[Draw], list[Request]]:
        theirs = [draw for draw in self.theirs if draw not in self._pairs.holders]
        return theirs, [request for request in self.requests if request not in self.partners]

    def answer(self, site: Site, key: np.ndarray, seen: dict[str, np.ndarray]) -> np.ndarray:
        """Return the values of a draw. The JAX program calls this as it runs."""
        identity = key.tobytes(), site.distribution, site.shape
        request = self._pairs.requests.get(identity)
        if request is None:
            request = Request.of(site, key, seen)
            if not self.is_settled:
                self._pairs.requests[identity] = request
                if not is_certain(site.distribution, request.parameters, math.prod(site.shape)):
                    self._pair(request)
                request.operand = None
        elif not self.is_settled and not site.is_repeat:
            again = Request.of(site, key, seen)
            if is_certain(site.distribution, again.parameters, math.prod(site.shape)):
                return again.own_values()
            request.again.append(site)
        partner = self.partners.get(request)
        return request.own_values(self._is_turned) if partner is None else partner.values(request)

    def _pair(self, request: Request) -> None:
        pairs = self._pairs
        options = []
        for draw in self.theirs:
            holder = pairs.holders.get(draw)
            if holder is not None and pairs.partners[holder].strength >= (2, True):
                continue
            for partner in partners(draw, request):
                if holder is None or partner.strength > pairs.partners[holder].strength:
                    options.append(partner)
        if not options:
            return
        best = max(partner.strength for partner in options)
        strongest = sorted((x for x in options if x.strength == best), key=lambda x: x.draw in pairs.holders)
        # A `vmap` may transpose a draw on its way to its operand, so the other layouts stay possible.
        others = [x for x in options if x.draw is strongest[0].draw and x.difference is None]
        options = strongest + [x for x in others if x.strength != best]
        number = len(pairs.requests)
        line = request.site.callers, request.shape
        if len(options) > 1 and not pairs.has_parted:
            pairs.open_choices.append((number, line, len(options)))
        partner = options[pairs.choices.get(number, pairs.choices.get(line, 0)) % len(options)]
        if request.operand is not None and partner.draw.operand is not None and not partner.closeness:
            pairs.has_parted = True
        if (holder := pairs.holders.get(partner.draw)) is not None:
            del pairs.partners[holder]
            pairs.displaced.append(holder)
        pairs.partners[request] = partner
        pairs.holders[partner.draw] = request

    def _attempt(self, run: Callable[[], Result], choices: Choices) -> Result:
        self._pairs = _Pairs(choices)
        self.is_settled = False
        result = run()
        self.is_settled = True
        if not self._pairs.displaced:
            return result
        # That run has used some values twice, so it says nothing about the final pairs.
        for request in list(self._pairs.displaced):
            self._pair(request)
        return run()

    def _regroup(self) -> bool:
        theirs, ours = self.unpaired()
        has_changed = False
        while change := regrouped(theirs, ours):
            old, new = change
            index = self.theirs.index(old[0])
            self.theirs = [*self.theirs[:index], *new, *(x for x in self.theirs[index:] if x not in old)]
            theirs = [draw for draw in theirs if draw not in old]
            for draw in new:
                taken = next((x for x in ours if any(partners(draw, x))), None)
                ours = [request for request in ours if request is not taken]
            has_changed = True
        return has_changed

    def settle(self, run: Callable[[], Result], measure: Callable[[Result], Agreement]) -> Result:
        """Pair the draws in the real run, and return its result."""
        if self.is_settled:
            return run()
        result = self._search(run, measure)
        if self.unpaired()[1] and (first := measure(result)).wrong:
            self._is_turned = True
            self.are_extras_idle = measure(run()) == first
            self._is_turned = False
        return result

    def _search(self, run: Callable[[], Result], measure: Callable[[Result], Agreement]) -> Result:
        """Return the result of the best pairing.

        Where several pairings are equally good and the first gives other results than torch's, the others
        are tried one choice at a time. A wrong port keeps the first, since that is the one to explain.
        """
        result = self._attempt(run, {})
        whole = self.theirs, self._pairs
        if self._regroup():
            in_pieces = self._attempt(run, {})
            # Two layers that each share a mask over two heads are not one draw in two pieces.
            if self.unpaired()[0] and measure(in_pieces).wrong:
                self.theirs, self._pairs = whole
            else:
                result = in_pieces
        if not self._pairs.open_choices or not (first := measure(result)).wrong:
            return result
        original = best = self._pairs
        nearest = first
        tried: list[Choices] = [{}]
        while nearest.wrong and len(tried) <= Replaying.MOST_ATTEMPTS:
            choices = next((x for x in _neighbours(best) if x not in tried), None)
            if choices is None:
                break
            tried.append(choices)
            reached = measure(self._attempt(run, choices))
            is_nearer = (self._pairs.confirmed, -reached.distance) > (best.confirmed, -nearest.distance)
            if is_nearer or not reached.wrong:
                best = self._pairs
                nearest = reached
        is_better = best.confirmed > original.confirmed or nearest.wrong < first.wrong
        self._pairs = best if is_better else original
        return run() if is_better else result


def _neighbours(pairs: _Pairs) -> Iterable[Choices]:
    """Yield the choices that differ in one place. A line mostly needs the same choice in every layer."""
    for by_line in (True, False):
        for option in range(1, Replaying.MOST_OPTIONS):
            for number, line, count in pairs.open_choices:
                is_alone = sum(other == line for _, other, _ in pairs.open_choices) == 1
                if option < count and (by_line or not is_alone):
                    yield pairs.choices | {line if by_line else number: option}
