"""Giving each of JAX's draws the values of one of torch's.

The real JAX run asks for its draws in order. Each gets the draw of torch's that fits best: the one that meets
the same tensor and has the same parameters, or else the next of its form. From then on its key looks it up,
so that `remat`, the backward pass and the float64 runs get the same values.

Sometimes several fit equally well, as when two draws of noise have the same shape and meet no tensor. The
first is taken. If the results then differ from torch's, the run is repeated with other choices, since the
port may only draw in another order.

Last come the experiments of `experiments.py`, for whatever the pairing has left open.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.experiments import Agreement, Experiments, Learned
from jaxgrad.parity._draws.jax_side import RandomCall, Surroundings
from jaxgrad.parity._draws.partners import Closeness, Partner, Request, Values, partners
from jaxgrad.parity._draws.pool import Pool
from jaxgrad.parity._draws.regrouping import Plan, plans
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float, wide
from jaxgrad.parity._judge.tolerances import Replaying

K = TypeVar("K", bound=Hashable)
Result = TypeVar("Result")
Choices = dict[Hashable, int]
"""Which of several equally good partners to take, for one request by its index or for all from one line."""
_AS_CLOSE = 4  # Rounding alone can make one operand seem so many times as far as another.


def _as_floats(x: np.ndarray) -> np.ndarray:
    return wide(x) if is_float(x) else x.astype(float)


def agreement(torch_results: Mapping[K, Measured], jax_results: Mapping[K, ArrayLike]) -> Agreement:
    gaps = []
    wrong = []
    near = set()
    for key, reference in torch_results.items():
        if key not in jax_results or np.shape(jax_results[key]) != reference.value.shape:
            continue
        expected = _as_floats(reference.value)
        found = _as_floats(np.asarray(jax_results[key]))
        with np.errstate(all="ignore"):
            gap = np.linalg.norm(np.nan_to_num(found - expected))
            if np.isnan(found).any() and np.isfinite(expected).all():
                gap = np.float64(np.inf)
            size = np.linalg.norm(np.nan_to_num(expected, posinf=0, neginf=0))
            own = 0 if reference.exact is None else np.linalg.norm(np.nan_to_num(expected - reference.exact))
            gaps.append(float(np.nan_to_num(gap / ((size or 1) + gap), nan=1)))
        if gap > max(Replaying.NEAR * size, 16 * (own + epsilon(reference.coarsest) * size)):
            wrong.append(gaps[-1])
        else:
            near.add(len(gaps) - 1)
    return Agreement(len(wrong), sum(wrong), tuple(gaps), frozenset(near))


class _OpenChoice(NamedTuple):
    """A request that had several equally good partners.

    Attributes:
        position: Its index among the requests.
        line: What is equal for all requests from its line of code.
        options: How many partners it had.
    """

    position: int
    line: Hashable
    options: int


def _strongest(available: list[Partner]) -> list[Partner]:
    best = max(partner.strength for partner in available)
    strongest = [partner for partner in available if partner.strength == best]
    if strongest[0].closeness is not Closeness.ALIKE:
        return strongest
    # The steps of a recurrent network all meet similar tensors, but only one meets nearly the same.
    least = min(partner.operand_gap for partner in strongest)
    return [partner for partner in strongest if partner.operand_gap <= _AS_CLOSE * least]


@dataclasses.dataclass
class _Assignment:
    """Which of torch's draws each of JAX's has got, in one run.

    Attributes:
        pool: torch's draws.
        choices: Those that this run is to make.
        requests: By their key and their form.
        holders: The request that has each draw.
        open_choices: Those that another run could make otherwise.
        has_diverged: A request has met another tensor than torch's draw. No later choice can mend that.
        displaced: The requests that have lost their draw to one that it fits better.
    """

    pool: Pool
    choices: Choices
    requests: dict[Hashable, Request] = dataclasses.field(default_factory=dict)
    partners: dict[Request, Partner] = dataclasses.field(default_factory=dict)
    holders: dict[Draw, Request] = dataclasses.field(default_factory=dict)
    open_choices: list[_OpenChoice] = dataclasses.field(default_factory=list)
    has_diverged: bool = False
    displaced: list[Request] = dataclasses.field(default_factory=list)

    @property
    def evidence(self) -> int:
        """A score for the operands and the parameters that agree."""
        return sum(partner.closeness + (partner.difference is None) for partner in self.partners.values())

    def _available(self, draws: Iterable[Draw], request: Request) -> Iterator[Partner]:
        """Yield the partners among the free draws, and among those that fit this request better."""
        for draw in draws:
            if draw not in self.holders:
                yield from partners(draw, request)
                continue
            present = self.partners[self.holders[draw]]
            if not present.is_beyond_doubt:
                yield from (x for x in partners(draw, request) if x.strength > present.strength)

    def _best_options(self, available: list[Partner]) -> list[Partner]:
        strongest = _strongest(available)
        best = strongest[0].strength
        # Free draws come first, and among them those that reach a result.
        strongest.sort(key=lambda partner: (partner.draw in self.holders, partner.draw.is_unused))
        # A `vmap` may transpose a draw on its way to its operand, so its other arrangements stay possible.
        same_draw = [x for x in available if x.draw is strongest[0].draw and x.difference is None]
        options = strongest + [partner for partner in same_draw if partner.strength != best]
        return sorted(options, key=lambda partner: partner.is_last_resort and partner is not strongest[0])

    def _choose(self, request: Request, options: list[Partner]) -> Partner:
        position = len(self.requests)
        line = request.call.callers, request.shape
        if len(options) > 1 and not self.has_diverged:
            self.open_choices.append(_OpenChoice(position, line, len(options)))
        choice = self.choices.get(position, self.choices.get(line, 0))
        return options[choice % len(options)]

    def assign(self, request: Request) -> None:
        """Give the request the draw that fits it best, if any fits."""
        available = list(self._available(self.pool.candidates(request), request))
        if not available:
            return
        partner = self._choose(request, self._best_options(available))
        if request.operand is not None and partner.draw.has_telling_operand and not partner.closeness:
            self.has_diverged = True
        if (holder := self.holders.get(partner.draw)) is not None:
            del self.partners[holder]
            self.displaced.append(holder)
        self.partners[request] = partner
        self.holders[partner.draw] = request
        self.pool.take(partner)

    def neighbours(self) -> Iterator[Choices]:
        """Yield the choices that differ from these in one place."""
        # A line mostly needs the same choice in every layer, so whole lines are changed first.
        requests_from = collections.Counter(choice.line for choice in self.open_choices)
        lines = [(choice.line, choice.options) for choice in self.open_choices]
        singles = [(x.position, x.options) for x in self.open_choices if requests_from[x.line] > 1]
        for places in (lines, singles):
            for option in range(1, Replaying.MOST_OPTIONS):
                for place, options in places:
                    if option < options:
                        yield self.choices | {place: option}


class _Trial(NamedTuple):
    """How the port has fared with one way to regroup torch's draws."""

    plan: Plan
    assignment: _Assignment
    reached: Agreement

    @property
    def is_right(self) -> bool:
        return not self.reached.wrong and all(x.difference is None for x in self.assignment.partners.values())


class Replay:
    """torch's draws in one pass or step, and what JAX has asked for.

    Attributes:
        torch_draws: The draws of torch's that can be replayed.
        is_settled: The draws have been paired, so a run only looks them up.
        unknown: The randomness of torch's that cannot be replayed.
        learned: What the experiments have shown.
    """

    def __init__(self, draws: Iterable[Draw] = ()) -> None:
        draws = list(draws)
        self.torch_draws = [draw for draw in draws if draw.is_replayable]
        self.unknown = [draw for draw in draws if not draw.is_replayable]
        self.is_settled = False
        self.learned = Learned()
        self._changed: Values = {}
        self._assignment = _Assignment(Pool([]), {})

    @property
    def requests(self) -> list[Request]:
        """JAX's draws that can change a result, in order."""
        return [request for request in self._assignment.requests.values() if not request.is_certain]

    @property
    def partners(self) -> dict[Request, Partner]:
        return self._assignment.partners

    def unpaired(self) -> tuple[list[Draw], list[Request]]:
        """Return torch's draws without a partner, and JAX's."""
        draws = [draw for draw in self.torch_draws if draw not in self._assignment.holders]
        return draws, [request for request in self.requests if request not in self.partners]

    def answer(self, call: RandomCall, key: np.ndarray, around: Surroundings) -> np.ndarray:
        """Return the values of a draw. The JAX program calls this as it runs."""
        identity = key.tobytes(), call.distribution, call.shape
        request = self._assignment.requests.get(identity)
        if request is None:
            request = Request.of(call, key, around)
            if not self.is_settled:
                self._assignment.requests[identity] = request
                if not request.is_certain:
                    self._assignment.assign(request)
                request.operand = None
        elif not self.is_settled and not call.is_repeat:
            # The port uses a key twice. That does no harm in a draw that has only one outcome.
            again = Request.of(call, key, around)
            if again.is_certain:
                return again.own_values()
            request.again.append(call)
        values = self._values(request)
        return values if request.has_no_range is None else np.where(request.has_no_range, 0, values)

    def _values(self, request: Request) -> np.ndarray:
        if request in self._changed:
            return self._changed[request]
        partner = self.partners.get(request)
        return request.own_values() if partner is None else partner.values(request)

    def _attempt(self, run: Callable[[], Result], choices: Choices) -> Result:
        """Pair the draws afresh with these choices, and return the result."""
        self._assignment = _Assignment(Pool(self.torch_draws), choices)
        self.is_settled = False
        result = run()
        self.is_settled = True
        if not self._assignment.displaced:
            return result
        # That run has used some values twice, so it says nothing about the final pairs.
        for request in list(self._assignment.displaced):
            self._assignment.assign(request)
        return run()

    def settle(self, run: Callable[[], Result], measure: Callable[[Result], Agreement]) -> Result:
        """Pair the draws in the real run, and return its result."""
        if self.is_settled:
            return run()
        result, guessed = self._pair(run, measure)

        def run_with(values: Values) -> Agreement:
            self._changed = values
            try:
                return measure(run())
            finally:
                self._changed = {}

        experiments = Experiments(run_with, functools.cache(lambda: measure(result)), self.partners)
        self.learned = experiments.learn(*self.unpaired(), guessed)
        return result

    def _pair(
        self, run: Callable[[], Result], measure: Callable[[Result], Agreement]
    ) -> tuple[Result, set[Draw]]:
        """Find the best pairing. Return its result, and the draws whose grouping is a guess."""
        result = self._attempt(run, {})
        as_drawn = self.torch_draws, self._assignment
        regroupings = plans(self.torch_draws, *self.unpaired())
        trials = []
        for plan in regroupings:
            self.torch_draws = plan.draws
            planned = self._attempt(run, {})
            trials.append(_Trial(plan, self._assignment, measure(planned)))
            if trials[-1].is_right:
                return planned, plan.guessed
        best = self._best_trial(run, measure, trials)
        if best is not None:
            self.torch_draws, self._assignment = best.plan.draws, best.assignment
            return run(), best.plan.guessed
        self.torch_draws, self._assignment = as_drawn
        has_other_choices = self._assignment.open_choices and (first := measure(result)).wrong
        if has_other_choices and self._improve(run, measure, first) is not first:
            result = run()
        return result, set()

    def _best_trial(
        self, run: Callable[[], Result], measure: Callable[[Result], Agreement], trials: list[_Trial]
    ) -> _Trial | None:
        """Try the other choices of each plan. Return None if torch's draws are best left as they are."""
        kept = []
        for plan, assignment, reached in trials:
            self.torch_draws, self._assignment = plan.draws, assignment
            left_over, _ = self.unpaired()
            # Two layers that each share a mask over two heads are not one draw in two pieces.
            if not plan.is_usual or (left_over and reached.wrong):
                continue
            reached = self._improve(run, measure, reached)
            kept.append(_Trial(plan, self._assignment, reached))
            if kept[-1].is_right:
                return kept[-1]
        return max(kept, key=lambda trial: (trial.assignment.evidence, -trial.reached.wrong), default=None)

    def _improve(
        self, run: Callable[[], Result], measure: Callable[[Result], Agreement], first: Agreement
    ) -> Agreement:
        """Try the other options, one choice at a time. Return `first`, unless a better pairing is taken.

        A wrong port keeps the first pairing, since that is the one to explain.
        """
        original = best = self._assignment
        nearest = first
        tried: list[Choices] = [{}]
        while nearest.wrong and len(tried) <= Replaying.MOST_ATTEMPTS:
            choices = next((x for x in best.neighbours() if x not in tried), None)
            if choices is None:
                break
            tried.append(choices)
            reached = measure(self._attempt(run, choices))
            is_nearer = (self._assignment.evidence, -reached.distance) > (best.evidence, -nearest.distance)
            if is_nearer or not reached.wrong:
                best = self._assignment
                nearest = reached
        is_better = best.evidence > original.evidence or nearest.wrong < first.wrong
        self._assignment = best if is_better else original
        return nearest if is_better else first
