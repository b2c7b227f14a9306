"""The outcomes that a draw has to be seen with, and the further passes that force it to have them.

One sample of noise tries all the code that the noise goes through. One toss of a coin tries only half of it.
LayerDrop's `if torch.rand([]) < 0.1` has the outcomes "low" and "high", and a pass mostly shows only "high".
So torch's side is run again with that draw forced low, and the port is compared with that pass too.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws.draw import NUMPY, PYTHON, Draw, Site

HIGHEST = 1 - 2.0**-24
"""The largest uniform number in float32."""
MOST_BRANCHES = 16
"""An integer that Python reads is forced to each of its values, if it has at most so many."""
_FEW_VALUES = 8  # The same for one that stays a tensor.
_FEW_DRAWS = 4  # So many are forced one by one. Beyond that, all those of a line are forced together.
_MOST_PASSES = 40
_MOST_COMBINATIONS = 12
_MOST_JOINED = 4  # So many masks are seen in every combination.
# A very low and a very high value of each. They stay clear of the guards that keep a logarithm finite.
_TAILS = {"normal": (-6.0, 6.0), "dirichlet": (2.0**-10, 1 - 2.0**-10), "uniform": (2.0**-10, 1 - 2.0**-10)}

Forced = dict[Site, float]
"""The value that all elements of some draws get, in the terms of `Draw.values`."""


class Outcome(NamedTuple):
    """One way for a draw to fall. `value` is one that makes it fall so."""

    name: str
    value: float
    is_seen: bool


def has_threshold(draw: Draw) -> bool:
    """Return whether it is a mask, or uniform numbers that the code is known to make one of."""
    return "probability" in draw.parameters


def interval_of(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Return the uniform numbers between which each element would have had the outcome that it has."""
    if len(draw.cuts) > 1:
        ends = np.array([0.0, *draw.cuts, 1.0])
        index = np.searchsorted(draw.cuts, draw.values, side="right")
        return ends[index], ends[index + 1]
    if not has_threshold(draw):
        return np.zeros(draw.shape), np.ones(draw.shape)
    probability = draw.parameters["probability"].clip(0, 1)
    is_below = draw.values if draw.distribution == "bernoulli" else draw.values < probability
    return np.where(is_below, 0.0, probability), np.where(is_below, probability, 1.0)


def _of_mask(draw: Draw) -> list[Outcome]:
    return [Outcome("low", 1, bool(draw.values.any())), Outcome("high", 0, not draw.values.all())]


def _extremes(draw: Draw) -> list[Outcome]:
    """Whatever the code does with the number, these two are on different sides of any one threshold."""
    is_low = draw.is_forced and bool((draw.values < 0.5).any())
    is_high = draw.is_forced and bool((draw.values > 0.5).any())
    return [Outcome("low", 0, is_low), Outcome("high", HIGHEST, is_high)]


def has_tails(draw: Draw) -> bool:
    """Return whether it is a continuous number whose rare values may take another path through the code."""
    if draw.distribution == "uniform":
        return draw.is_clipped and not draw.is_branch and not has_threshold(draw)
    return draw.distribution in _TAILS and (draw.is_clipped or draw.is_branch)


def _of_tails(draw: Draw) -> list[Outcome]:
    low, high = _TAILS[draw.distribution]
    # The first share of a Dirichlet draw is forced, which is the number that `Beta` gives.
    values = draw.values[..., 0] if draw.distribution == "dirichlet" else draw.values
    is_low = values < (low + high) / 2
    return [
        Outcome("low", low, draw.is_forced and bool(is_low.any())),
        Outcome("high", high, draw.is_forced and not is_low.all()),
    ]


def _of_uniform(draw: Draw) -> list[Outcome]:
    if not has_threshold(draw):
        return _extremes(draw) if draw.is_branch else []
    cuts = draw.cuts if len(draw.cuts) > 1 else [draw.parameters["probability"]]
    outcomes = [Outcome("low", 0, bool((draw.values < cuts[0]).any()))]
    for lower, upper in itertools.pairwise(draw.cuts):
        is_inside = (draw.values >= lower) & (draw.values < upper)
        outcomes.append(Outcome(f"above {lower:.4g}", (lower + upper) / 2, bool(is_inside.any())))
    return [*outcomes, Outcome("high", HIGHEST, bool((draw.values >= cuts[-1]).any()))]


def _at_values(draw: Draw, values: Iterable[int]) -> list[Outcome]:
    return [Outcome(str(value), value, bool((draw.values == value).any())) for value in values]


def _of_integer(draw: Draw) -> list[Outcome]:
    low = int(draw.parameters["low"])
    high = int(draw.parameters["high"])
    if high - low <= (MOST_BRANCHES if draw.is_branch else _FEW_VALUES):
        return _at_values(draw, range(low, high))
    # Another threshold in the port would show at one of the two values beside torch's.
    values = {int(cut) - step for cut in draw.cuts for step in (0, 1)}
    if draw.is_branch:
        values |= {low, high - 1}
    return _at_values(draw, sorted(values))


def _of_category(draw: Draw) -> list[Outcome]:
    probabilities = draw.parameters["probabilities"]
    count = probabilities.shape[-1]
    if not draw.is_branch or draw.values.size > 1 or count > MOST_BRANCHES:
        return []
    return _at_values(draw, np.flatnonzero(probabilities > 0).tolist())


def _of_permutation(draw: Draw) -> list[Outcome]:
    """One that happens to move nothing hides all that is done with it, as in mixup."""
    return [Outcome("shuffled", 1, bool((np.diff(draw.values) != 1).any()))]


_OUTCOMES: dict[str, Callable[[Draw], list[Outcome]]] = {
    "bernoulli": _of_mask,
    "uniform": _of_uniform,
    "integer": _of_integer,
    "categorical": _of_category,
    "permutation": _of_permutation,
}


def outcomes_of(draw: Draw) -> list[Outcome]:
    """Return those that have to be seen. There are none if any one sample tries all the code."""
    if draw.source in (NUMPY, PYTHON):
        return _extremes(draw)
    if has_tails(draw):
        return _of_tails(draw)
    if draw.distribution not in _OUTCOMES:
        return []
    return _OUTCOMES[draw.distribution](draw)


def _unseen(draws: Iterable[Draw]) -> Iterator[tuple[Site, Outcome]]:
    for draw in draws:
        if draw.site is not None:
            yield from ((draw.site, outcome) for outcome in outcomes_of(draw) if not outcome.is_seen)


def _can_meet(first: Draw, second: Draw) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first.shape[::-1], second.shape[::-1], strict=False))


def _joined_masks(draws: list[Draw]) -> list[list[Draw]]:
    """Return the groups of masks that may decide together what becomes of an element."""
    groups: list[list[Draw]] = []
    for draw in draws:
        if not (draw.is_condition and has_threshold(draw)) or len(draw.cuts) > 1:
            continue
        group = next((group for group in groups if all(_can_meet(draw, other) for other in group)), None)
        if group is None:
            groups.append([draw])
        else:
            group.append(draw)
    return [group for group in groups if 1 < len(group) <= _MOST_JOINED]


def _unseen_combinations(masks: list[Draw]) -> Iterator[tuple[str, Forced]]:
    """Yield a pass for each combination of the masks' outcomes that no element has had."""
    are_high = [interval_of(mask)[0] > 0 for mask in masks]
    for combination in itertools.product((0, 1), repeat=len(masks)):
        matches = [is_high == side for is_high, side in zip(are_high, combination, strict=True)]
        if not functools.reduce(np.logical_and, matches).any():
            chosen = [
                (mask.site, outcomes_of(mask)[side]) for mask, side in zip(masks, combination, strict=True)
            ]
            name = "/".join(outcome.name for _, outcome in chosen)
            yield name, {site: outcome.value for site, outcome in chosen if site is not None}


RunForced = Callable[[str, Forced], list[Draw]]
"""Takes a pass of torch's under this name, with some draws forced, and returns all its draws."""


@dataclasses.dataclass
class _Exploration:
    """The passes so far.

    Attributes:
        is_by_draw: The scalar draws of one line are forced one by one.
        shown: The outcomes that some pass has had, or was forced to have.
    """

    is_by_draw: bool
    most_combinations: int
    passes: dict[str, Forced] = dataclasses.field(default_factory=dict)
    shown: set[tuple[Site, float]] = dataclasses.field(default_factory=set)

    def _site(self, site: Site) -> Site:
        return site if self.is_by_draw and site.is_scalar else site.whole_line()

    def _unused_name(self, name: str) -> str:
        names = itertools.chain([name], (f"{name} #{i}" for i in itertools.count(2)))
        return next(name for name in names if name not in self.passes)

    def following(self, base: Forced, draws: list[Draw]) -> Iterator[tuple[str, Forced]]:
        """Yield the passes that differ in one outcome from that with `base`, which has made `draws`."""
        unseen = {(self._site(site), outcome.value): outcome.name for site, outcome in _unseen(draws)}
        for draw in draws:
            if draw.site is not None:
                own = {(self._site(draw.site), outcome.value) for outcome in outcomes_of(draw)}
                self.shown |= own.difference(unseen)
        for (site, value), name in unseen.items():
            forced = base | {site: value}
            if (site, value) not in self.shown:
                is_wanted = len(self.passes) < _MOST_PASSES
            else:
                is_combination = site not in base and forced not in self.passes.values()
                is_wanted = is_combination and len(self.passes) < self.most_combinations
            if is_wanted:
                self.shown.add((site, value))
                name = self._unused_name(name)
                self.passes[name] = forced
                yield name, forced

    def combining(self, draws: list[Draw]) -> Iterator[tuple[str, Forced]]:
        """Yield the passes that show joined masks in the combinations that `draws` have not had."""
        for masks in _joined_masks(draws):
            if all(mask.values.size == 1 for mask in masks):  # `following` combines single coins.
                continue
            for name, forced in _unseen_combinations(masks):
                if len(self.passes) < _MOST_PASSES:
                    name = self._unused_name(name)
                    self.passes[name] = forced
                    yield name, forced


def explore(draws: list[Draw], run: RunForced, *, is_thorough: bool = False) -> None:
    """Call `run` for each outcome that `draws` have not had, and for those of the draws that this uncovers.

    `is_thorough` also tries outcomes in combination, since one branch may hide what another has done.
    """
    is_by_draw = is_thorough and len({site for site, _ in _unseen(draws) if site.is_scalar}) <= _FEW_DRAWS
    exploration = _Exploration(is_by_draw, _MOST_COMBINATIONS if is_thorough else 0)
    waiting: collections.deque[tuple[Forced, list[Draw]]] = collections.deque([({}, draws)])
    while waiting:
        for name, forced in exploration.following(*waiting.popleft()):
            waiting.append((forced, run(name, forced)))
    for name, forced in exploration.combining(draws):
        run(name, forced)
