"""Running the port again with other random values, to learn what its program does not show.

Say that torch keeps an element with the probability 0.9, and the port computes `ceil(uniform - 0.1)`. No
threshold can be read off that. So the port gets the numbers just inside both ends of [0, 0.1) for a dropped
element, and of [0.1, 1) for a kept one. If no result changes, its threshold is torch's.

The usual spellings need no experiment, and so no further run.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.merging import Merge, merged_coins, merged_noise
from jaxgrad.parity._draws.outcomes import MOST_BRANCHES, has_threshold, interval_of
from jaxgrad.parity._draws.partners import Partner, Request, Values

_SAME_GAP = 1e-5  # Two runs of one program may differ by this much on a GPU.
_MARGIN = 2e-6  # A number that is this far from a threshold stays on its side in float32.
_NUDGE = 2.0**-5
_WITHOUT_PARAMETERS = ("normal", "uniform", "exponential", "gumbel", "laplace")


class Agreement(NamedTuple):
    """How near a run has come to torch's results. It is no verdict.

    Attributes:
        wrong: How many results are not near.
        distance: The sum of their distances, each of which is below 1.
        gaps: The distance of every result, by which two runs are told apart.
        near: The positions in `gaps` of the results that are near.
    """

    wrong: int
    distance: float
    gaps: tuple[float, ...] = ()
    near: frozenset[int] = frozenset()

    def is_same_as(self, other: "Agreement") -> bool:
        return len(self.gaps) == len(other.gaps) and np.allclose(self.gaps, other.gaps, 0, _SAME_GAP)


Change = Callable[[Request], np.ndarray]


@dataclasses.dataclass
class Learned:
    """What the experiments have shown.

    Attributes:
        idle: The requests without a partner that change no result, as in a layer that LayerDrop skips.
        substitutes: With these draws of another distribution, the port gives torch's results.
        uneven: The requests whose values change a result where torch's would have one outcome.
        smooth: Of those and of the ones that `has_hidden_threshold`, the ones that are used as numbers.
        merges: Where one draw of either side may stand for two of the other.
        unproven: The requests that have got a guess at how torch's draws belong together, which may be wrong.
    """

    idle: set[Request] = dataclasses.field(default_factory=set)
    substitutes: dict[Request, Draw] = dataclasses.field(default_factory=dict)
    uneven: set[Request] = dataclasses.field(default_factory=set)
    smooth: set[Request] = dataclasses.field(default_factory=set)
    merges: list[Merge] = dataclasses.field(default_factory=list)
    unproven: set[Request] = dataclasses.field(default_factory=set)


def needs_edges(request: Request, draw: Draw) -> bool:
    """Return whether torch has thresholds, and reading the port's has not shown that they are the same."""
    if request.distribution != "uniform" or not has_threshold(draw):
        return False
    return "probability" not in request.parameters or request.call.readers > 1 or len(draw.cuts) > 1


def has_hidden_threshold(request: Request, draw: Draw) -> bool:
    """Return whether torch's code may tell the values apart at a threshold that has not been seen."""
    if draw.values.dtype.kind in "biu" or draw.distribution == "poisson" or has_threshold(draw):
        return False
    return draw.is_branch or "probability" in request.parameters


def _by_line(requests: Iterable[Request]) -> list[list[Request]]:
    lines = collections.defaultdict(list)
    for request in requests:
        lines[request.call.location].append(request)
    return list(lines.values())


def _rare_outcomes(requests: list[Request]) -> Iterator[float]:
    """Yield the quantiles at which one of these may do what a few random values have not made it do."""
    discrete = [x for x in requests if x.distribution in ("bernoulli", "integer")]
    small = [x for x in discrete if x.size <= MOST_BRANCHES]
    if small or any(x.distribution == "uniform" for x in requests):
        yield from (_MARGIN**2, 1 - _MARGIN)
    counts = [np.max(x.parameters["high"] - x.parameters["low"]) for x in small if "low" in x.parameters]
    count = int(min(max(counts, default=0), MOST_BRANCHES))
    yield from ((i + 0.5) / count for i in range(1, count - 1))


@dataclasses.dataclass
class Experiments:
    """`run` runs the port with these values for some requests. `first` is what it gave without any."""

    run: Callable[[Values], Agreement]
    first: Callable[[], Agreement]
    partners: dict[Request, Partner]

    def _matter(self, requests: list[Request], changes: Iterable[Change]) -> bool:
        """Return whether any of these changes moves a result."""
        runs = (self.run({request: change(request) for request in requests}) for change in changes)
        return bool(requests) and not all(self.first().is_same_as(reached) for reached in runs)

    def _that_matter(self, requests: list[Request], changes: list[Change]) -> set[Request]:
        """Return those from the lines at which a change moves a result."""
        if not self._matter(requests, changes):
            return set()
        lines = _by_line(requests)
        if len(lines) > 1:
            lines = [line for line in lines if self._matter(line, changes)]
        return set().union(*lines) or set(requests)  # They may matter only together.

    def _idle(self, extras: list[Request]) -> set[Request]:
        changes: list[Change] = [functools.partial(Request.own_values, is_turned=True)]
        for quantile in _rare_outcomes(extras):
            changes.append(functools.partial(Request.at_quantile, uniform=quantile))
        return set(extras) - self._that_matter(extras, changes)

    def _substitutes(self, draws: list[Draw], requests: list[Request]) -> dict[Request, Draw]:
        """If the port computes the same from another distribution's numbers, it has the wrong one."""
        free = [draw for draw in draws if draw.distribution in _WITHOUT_PARAMETERS]
        pairs = {}
        values = {}
        for request in requests:
            draw = next((x for x in free if x.values.size == request.size), None)
            if draw is None or request.distribution not in _WITHOUT_PARAMETERS:
                return {}
            free.remove(draw)
            pairs[request] = draw
            low, width = request.scaling or (0.0, 1.0)
            values[request] = (draw.values.astype(float).reshape(request.shape) - low) / (width or 1)
        if not pairs:
            return {}
        reached = self.run(values)
        return pairs if not reached.wrong and 10 * sum(reached.gaps) < sum(self.first().gaps) else {}

    def _at_edge(self, request: Request, is_upper: bool) -> np.ndarray:
        partner = self.partners[request]
        lower, upper = interval_of(partner.draw)
        margin = np.minimum(max(_MARGIN, request.call.spacing), (upper - lower) / 2)
        return partner.for_jax(upper - margin if is_upper else lower + margin, request)

    def _nudged(self, request: Request, share: float) -> np.ndarray:
        partner = self.partners[request]
        if partner.draw.distribution != "uniform" or request.distribution != "uniform":
            values = partner.values(request)
            return values * (1 - share) if values.dtype.kind == "f" else values
        values = partner.draw.values.astype(float)
        lower, upper = interval_of(partner.draw)
        farther_end = np.where(values - lower > upper - values, lower, upper)
        return partner.for_jax(values + share * (farther_end - values), request)

    def _is_smooth(self, requests: list[Request]) -> bool:
        """One small change could cross a threshold by chance, but two in a row do not."""
        if self.partners[requests[0]].draw.distribution == "bernoulli":
            return False
        near = self.run({request: self._nudged(request, _NUDGE) for request in requests})
        if near.is_same_as(self.first()):
            return False
        return not near.is_same_as(self.run({x: self._nudged(x, 2 * _NUDGE) for x in requests}))

    def _merges(self, unpaired: list[Draw | Request]) -> list[Merge]:
        merges = list(merged_coins(self.partners, unpaired))
        if unpaired and self.first().wrong:
            merges += merged_noise(self.partners, unpaired, lambda values: self.run(values).distance)
        return merges

    def _uneven(self, requests: list[Request]) -> set[Request]:
        """Return those whose values change a result within one of torch's outcomes.

        A draw that fell only one way does not show which end of the port's range stands for that outcome. So
        the other end is tried too, and the pair stays mirrored if that fits.
        """
        edges: list[Change] = [functools.partial(self._at_edge, is_upper=end) for end in (False, True)]
        uneven = self._that_matter(requests, edges)
        unread = [x for x in requests if x in uneven and "probability" not in x.parameters]
        for line in _by_line(unread):
            # The layers that share a line may have been paired in different ways so far.
            for is_mirrored in (True, False):
                before = {request: self.partners[request] for request in line}
                if all(partner.is_mirrored == is_mirrored for partner in before.values()):
                    continue
                self.partners.update({x: old._replace(is_mirrored=is_mirrored) for x, old in before.items()})
                if not self._matter(line, edges):
                    uneven.difference_update(line)
                    break
                self.partners.update(before)
        return uneven

    def _unproven(self, guessed: Collection[Draw]) -> set[Request]:
        """A guess is right if it meets torch's tensors, or if some result agrees only with its numbers."""
        requests = [x for x, pair in self.partners.items() if pair.draw in guessed and not pair.closeness]
        if not requests or not self.first().wrong:
            return set()
        near = self.first().near
        for request in requests:
            if not near or near <= self.run({request: request.own_values(is_turned=True)}).near:
                return set(requests)  # They come from one plan, which stands or falls as a whole.
        return set()

    def learn(self, left_over: list[Draw], extras: list[Request], guessed: Collection[Draw]) -> Learned:
        """`left_over` are torch's draws without a partner, and `extras` JAX's. `guessed` is a `Plan`'s."""
        learned = Learned(idle=self._idle(extras), unproven=self._unproven(guessed))
        effective = [x for x in extras if x not in learned.idle]
        learned.substitutes = self._substitutes(left_over, effective)
        learned.merges = self._merges([*(x for x in left_over if not x.is_unused), *extras])
        pairs = [(request, partner.draw) for request, partner in self.partners.items()]
        learned.uneven = self._uneven([x for x, draw in pairs if needs_edges(x, draw)])
        for line in _by_line(x for x, draw in pairs if x in learned.uneven or has_hidden_threshold(x, draw)):
            if self._is_smooth(line):
                learned.smooth.update(line)
        return learned
