"""What the pairing of the draws says about a port.

Giving the port torch's numbers makes the two sides agree, whatever the port would have drawn by itself. So
each draw is an assumption, which ends in one of three ways:

- It is shown to be false, which is a fault: a pair has different parameters, a key is used twice, or a draw
  that matters is on one side only.
- It is not understood, which is a *doubt*. Then results that differ prove no fault, and those that agree
  prove no pass. Some doubts hold for only one of the two.
- Otherwise it is true, once each of its outcomes has been seen in some pass. The ledger keeps count of those.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws import wording
from jaxgrad.parity._draws.draw import UNREPEATABLE, Draw
from jaxgrad.parity._draws.experiments import has_hidden_threshold, needs_edges
from jaxgrad.parity._draws.jax_side import RandomCall
from jaxgrad.parity._draws.merging import nested_coins
from jaxgrad.parity._draws.outcomes import (
    MOST_BRANCHES,
    Outcome,
    has_tails,
    has_threshold,
    interval_of,
    outcomes_of,
)
from jaxgrad.parity._draws.partners import Partner, Request, shape_for
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._judge.finding import Finding, with_hint
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind
from jaxgrad.parity._pipeline import Ledger

UsedKeys = dict[bytes, tuple[Request, Draw]]
"""The keys of a loop's earlier steps, each with what torch drew in its place."""
_GUARD = 1e-6  # A threshold this near to 0 or 1 only keeps a logarithm finite.


class _Remark(NamedTuple):
    """A fault or a doubt, with the draw that it is about on each side."""

    detail: str
    draw: Draw | None
    call: RandomCall | None = None
    fix: str = ""

    def as_fault(self) -> Finding:
        torch_at = None if self.draw is None else self.draw.location
        jax_at = None if self.call is None else self.call.location
        return Finding(
            torch_at.layer if torch_at else "",
            "dropout" if wording.is_dropout(self.draw) else "a random draw",
            "fault",
            detail=self.detail,
            question="form",
            torch_at=torch_at,
            jax_at=jax_at,
            fix=self.fix,
            suspects=tuple(at for at in (jax_at, torch_at) if at),
            kind=Kind.DRAW,
        )

    def as_doubt(self) -> Finding:
        return dataclasses.replace(self.as_fault(), what="randomness", status="noise", kind=Kind.RANDOMNESS)

    def enter(self, ledger: Ledger, what: str, is_true: bool = False) -> None:
        """Enter it as an assumption. Another pass or step can confirm it, since its key has only its line."""
        doubt = self.as_doubt()
        at = doubt.torch_at or doubt.jax_at
        source = "" if self.draw is None else self.draw.source
        subject = Key(f"the draw at {at}" if at else source or "a draw", what, kind=Kind.RANDOMNESS)
        if is_true:
            ledger.confirm(subject)
        elif self.draw is not None and self.draw.is_trusted:
            ledger.report.unchecked.append(f"{subject.name}: {what}, which an old recording cannot settle")
        else:
            ledger.assume(subject, self.detail, doubt.torch_at, doubt.jax_at)


def _keys_of(request: Request) -> list[bytes]:
    """Under `vmap` a draw has several."""
    return [row.tobytes() for row in request.key.reshape(-1, request.key.shape[-1])]


def _is_repeat(draw: Draw, earlier: Draw) -> bool:
    """Return whether torch has drawn the same again on purpose, as a loop does that seeds each step anew."""
    return draw.origin == earlier.origin and np.array_equal(draw.values, earlier.values)


def _fell_alike(first: Draw, second: Draw) -> bool:
    if first.shape != second.shape or first.distribution != second.distribution:
        return False
    if first.distribution == "uniform" and has_threshold(first) and has_threshold(second):
        return np.array_equal(interval_of(first)[0] > 0, interval_of(second)[0] > 0)
    return np.array_equal(first.values, second.values)


def _has_varied(draw: Draw) -> bool:
    """Return False if the port could have left it out and agree by luck, as when all counts are equal."""
    is_discrete = draw.values.dtype.kind in "biu" or draw.distribution == "poisson"
    return not is_discrete or len(np.unique(draw.values)) > 1


def _could_be_equivalent(request: Request, partner: Partner) -> bool:
    """Return whether arithmetic could turn one distribution into the other, as `% 2` or `1 - beta` does."""
    torch_parameters = partner.draw.parameters
    jax_parameters = request.parameters
    if request.distribution == "integer":
        torch_count = torch_parameters["high"] - torch_parameters["low"]
        jax_count = jax_parameters["high"] - jax_parameters["low"]
        return not np.any(np.maximum(torch_count, jax_count) % np.minimum(torch_count, jax_count))
    if request.distribution == "beta":
        first = np.broadcast_to(torch_parameters["parameter"], partner.draw.shape)[..., 0]
        return bool(np.allclose(first.mean(), np.mean(jax_parameters.get("second parameter", np.nan))))
    return False


def _is_guess(request: Request, draw: Draw) -> bool:
    """Return whether a right port could well use these values in another way than torch does."""
    if request.distribution == "permutation":
        return draw.distribution != "permutation"
    if request.categories is not None and draw.is_forced:  # `choice` cannot be made to pick so rare a one.
        return bool((request.categories[..., int(draw.values.flat[0])] < _GUARD).any())
    # One number with several thresholds may stand for several coins, and the other way round.
    return draw.distribution == "bernoulli" and request.call.comparisons > 1


def _sides_of_own_thresholds(request: Request, partner: Partner) -> Iterator[Outcome]:
    """Yield the outcomes that the port tells apart, and that torch is not known to."""
    draw = partner.draw
    if request.distribution == "uniform" and "probability" in request.parameters and not has_threshold(draw):
        probability = request.parameters["probability"]
        is_below = partner.values(request) < probability
        yield Outcome("below JAX's threshold", 0, bool(is_below.any() or probability.max() < _GUARD))
        yield Outcome("above JAX's threshold", 1, bool(not is_below.all() or probability.min() > 1 - _GUARD))
    if request.call.is_clipped and not outcomes_of(draw):
        yield Outcome("beyond JAX's limit", 0, False)
    if request.call.is_sign_read and not outcomes_of(draw):
        yield Outcome("negative", 0, bool((draw.values < 0).any()))
        yield Outcome("positive", 1, bool((draw.values > 0).any()))
    if request.call.cuts and draw.distribution == "integer" and not request.parameters["low"].ndim:
        yield from _beside_own_cuts(request, draw)


def _beside_own_cuts(request: Request, draw: Draw) -> Iterator[Outcome]:
    low = int(request.parameters["low"])
    high = np.max(request.parameters["high"])
    shift = int(draw.parameters["low"]) - low
    known = {outcome.value for outcome in outcomes_of(draw)}
    beside = {cut - step + shift for cut in request.call.cuts if low < cut < high for step in (0, 1)}
    for value in sorted(beside - known):
        yield Outcome(str(value), value, bool((draw.values == value).any()))


def _is_shared(draw: Draw, request: Request) -> bool:
    """Return whether one side is known to use a few numbers where the other has many independent ones."""
    shape = shape_for(draw, request.distribution)
    if shape is None or shape != draw.shape:
        return False
    size = math.prod(shape)
    if size == request.size or max(size, request.size) % min(size, request.size):
        return False
    # Otherwise the larger draw may only be cut down, as where JAX needs a static shape.
    if draw.spread is None:
        return draw.is_trusted
    return draw.spread >= max(size, request.size)


@dataclasses.dataclass
class _Judge:
    """The draws of one pass or step. See `judge_draws` for the attributes."""

    replay: Replay
    calls: Sequence[RandomCall] | None
    do_results_differ: bool
    is_data_given: bool
    can_force: bool
    of_all_passes: Sequence[Draw]

    def __post_init__(self) -> None:
        self.learned = self.replay.learned
        self.left_over, extras = self.replay.unpaired()
        nested = nested_coins(self.replay.partners, self.replay.torch_draws, self.of_all_passes)
        self.merges = [*self.learned.merges, *nested]
        self.merged = {one for merge in self.merges for one in merge}
        """The draws of both sides that may be right in a way that cannot be replayed."""
        self.extras = [x for x in extras if x not in self.learned.idle and x not in self.merged]
        """JAX's draws without a partner that change a result."""
        self.missing = [draw for draw in self.left_over if not draw.is_unused]
        """torch's draws without a partner that may change one."""
        self.obstacles = list(self._obstacles())

    # What cannot be replayed

    def _obstacles(self) -> Iterator[_Remark]:
        # A kernel that draws inside comes first. It may have made the others too, as cuDNN draws its seed.
        for draw in sorted(self.replay.unknown, key=lambda draw: draw.source not in wording.IN_THE_OPEN):
            is_in_the_model = draw.source in wording.IN_THE_OPEN or not draw.is_data
            if (is_in_the_model or self.extras) and not draw.is_unused:
                yield _Remark(wording.not_replayed(draw), draw)
        if self.calls is None and self.missing:
            yield _Remark(wording.UNTRACEABLE, self.missing[0])
        for call in self.calls or ():
            if not call.distribution:
                yield _Remark(wording.jax_not_replayed(call), None, call)

    # What is shown to be false

    def wrong_keys(self, earlier: UsedKeys, fixed: Collection[RandomCall]) -> Iterator[_Remark]:
        fixed_lines = {(call.callers, call.distribution) for call in fixed}
        first_use: dict[bytes, Request] = {}
        for request, partner in self.replay.partners.items():
            draw = partner.draw
            yield from self._drawn_again(request, draw)
            keys = _keys_of(request)
            if len(set(keys)) < len(keys):
                yield _Remark(wording.SAME_KEY_IN_VMAP, draw, request.call)
            if (request.call.callers, request.distribution) in fixed_lines and not draw.is_seeded:
                yield _Remark(wording.FIXED_KEY, draw, request.call)
            for key in keys:
                first = first_use.setdefault(key, request)
                if first is not request:
                    yield _Remark(wording.used_twice(first), draw, request.call)
                if key in earlier and not _is_repeat(draw, earlier[key][1]):
                    yield _Remark(wording.KEY_OF_EARLIER_STEP, draw, request.call)

    def _drawn_again(self, request: Request, paired: Draw) -> Iterator[_Remark]:
        """Drawing the same again is right if torch uses one draw twice, and so has none left over."""
        for draw in self.missing if request.again else ():
            is_as_large = math.prod(shape_for(draw, request.distribution) or [0]) == request.size
            if is_as_large and (self.do_results_differ or _fell_alike(draw, paired)):
                elsewhere = [again for again in request.again if again.callers != request.call.callers]
                yield _Remark(wording.used_twice(request), draw, (elsewhere or request.again)[0])
                return

    def _is_difference_shown(self, request: Request, partner: Partner) -> bool:
        if request in self.merged:
            return False
        if request in self.learned.unproven and any(x.ndim for x in partner.draw.parameters.values()):
            return False  # Draws with different parameters may have been joined in the wrong order.
        if not self.do_results_differ:  # The port computes the same from numbers of another distribution.
            return True
        if self.obstacles and self.extras and not partner.closeness:
            return False  # The sides may have taken different branches, and these two be unrelated.
        return not _could_be_equivalent(request, partner)

    def wrong_parameters(self) -> Iterator[_Remark]:
        for request, partner in self.replay.partners.items():
            if partner.difference is not None:
                if self._is_difference_shown(request, partner):
                    yield _Remark(wording.difference(partner), partner.draw, request.call)
            elif self._has_wrong_threshold(request, partner.draw):
                yield _Remark(wording.other_threshold(partner.draw), partner.draw, request.call)

    def _has_wrong_threshold(self, request: Request, draw: Draw) -> bool:
        is_exact = draw.distribution == "bernoulli" and not request.call.spacing
        return request in self.learned.uneven and is_exact and not self.do_results_differ

    def _counterparts(self, request: Request) -> list[Draw]:
        """Return the draws that JAX may be making in another way. A loop's data is mostly unrelated."""
        return [
            draw
            for draw in self.missing
            if not draw.is_data or draw.values.size == request.size or shape_for(draw, request.distribution)
        ]

    def _earliest_missing(self, draw: Draw) -> Draw:
        """Return the draw that JAX lacks. After it, each of JAX's draws has taken the one before its own."""
        for partner in self.replay.partners.values():
            other = partner.draw
            is_alike = (other.distribution, other.shape) == (draw.distribution, draw.shape)
            if is_alike and other.has_telling_operand and not partner.closeness:
                return min(other, draw, key=self.replay.torch_draws.index)
        return draw

    def _earliest_extra(self, request: Request) -> Request:
        for other, partner in self.replay.partners.items():
            is_alike = (other.distribution, other.shape) == (request.distribution, request.shape)
            if is_alike and partner.draw.has_telling_operand and other.call.operand and not partner.closeness:
                return min(other, request, key=self.replay.requests.index)
        return request

    def _sharing(self, request: Request, counterparts: list[Draw]) -> list[Draw]:
        """Return the draws beside which one side shares its numbers, and has no others to make up for it."""
        alike = [draw for draw in counterparts if shape_for(draw, request.distribution) is not None]
        in_torch = sum(draw.values.size for draw in alike)
        in_jax = sum(other.size for other in self.extras if other.distribution == request.distribution)
        shared = [draw for draw in alike if _is_shared(draw, request)]
        return [draw for draw in shared if (draw.values.size - request.size) * (in_torch - in_jax) > 0]

    def wrong_extras(self) -> Iterator[_Remark]:
        blamed: set[Draw] = set()
        for request in self.extras:
            counterparts = self._counterparts(request)
            sharing = self._sharing(request, counterparts)
            if (substitute := self.learned.substitutes.get(request)) is not None:
                yield _Remark(wording.other_distribution(substitute, request), substitute, request.call)
            elif sharing:
                draw = next((x for x in sharing if x not in blamed), sharing[0])
                blamed.add(draw)
                yield _Remark(wording.shared(draw, request), draw, request.call, wording.unshared(request))
            elif not counterparts and not self.obstacles:
                earliest = self._earliest_extra(request)
                yield _Remark(f"Only JAX draws here: {wording.described(earliest)}.", None, earliest.call)

    def only_in_torch(self) -> Iterator[_Remark]:
        for draw in self.missing:
            if not draw.is_data:  # `hints` mentions those.
                earliest = self._earliest_missing(draw)
                yield _Remark(f"Only torch draws here: {wording.described(earliest)}.", earliest)

    # What is not understood

    def _not_comparable(self) -> Iterator[_Remark]:
        for merge in self.merges:
            yield _Remark(wording.merged(merge), merge.draw, merge.request.call)
        for request in self.extras:
            if counterparts := self._counterparts(request):
                nearest = min(counterparts, key=lambda draw: draw.values.size != request.size)
                yield _Remark(wording.not_understood(nearest, request), nearest, request.call)
        for request, partner in self.replay.partners.items():
            if partner.unread:
                yield _Remark(wording.unread(partner), partner.draw, request.call)

    def excuses(self) -> Iterator[_Remark]:
        """Yield what could make a right port's results differ."""
        yield from self.obstacles
        yield from self._not_comparable()
        for request, partner in self.replay.partners.items():
            if partner.difference is not None:
                yield _Remark(wording.perhaps_equivalent(partner), partner.draw, request.call)
            elif request in self.learned.unproven:
                yield _Remark(wording.REGROUPED, partner.draw, request.call)
            elif _is_guess(request, partner.draw):
                yield _Remark(wording.not_understood(partner.draw, request), partner.draw, request.call)
            elif request.distribution == "bernoulli" and has_hidden_threshold(request, partner.draw):
                yield _Remark(wording.HIDDEN_THRESHOLD, partner.draw, request.call)

    def enter_assumptions(self, ledger: Ledger) -> None:
        """Enter all that could make a wrong port's results agree."""
        for obstacle in self.obstacles:
            if obstacle.draw is None or not obstacle.draw.is_replayable:
                outcomes = [] if obstacle.draw is None else outcomes_of(obstacle.draw)
                _enter_outcomes(ledger, obstacle, outcomes or [Outcome("", 0, False)], "its effect")
        for doubt in self._not_comparable():
            doubt.enter(ledger, "its distribution")
        for request, partner in self.replay.partners.items():
            self._enter_pair(ledger, request, partner.draw)
            doubt = _Remark(wording.OWN_THRESHOLD, partner.draw, request.call)
            _enter_outcomes(ledger, doubt, list(_sides_of_own_thresholds(request, partner)), "its outcome")
        for draw in self.left_over:
            self._enter_left_over(ledger, draw)

    def _enter_pair(self, ledger: Ledger, request: Request, draw: Draw) -> None:
        is_smooth = request in self.learned.smooth
        if has_hidden_threshold(request, draw):
            _Remark(wording.HIDDEN_THRESHOLD, draw, request.call).enter(ledger, "its threshold", is_smooth)
        lower, upper = interval_of(draw) if needs_edges(request, draw) else (np.zeros(1), np.ones(1))
        is_too_coarse = np.min(upper - lower) < 4 * request.call.spacing
        if is_too_coarse or (request in self.learned.uneven and not is_smooth):
            _Remark(wording.OTHER_THRESHOLDS, draw, request.call).enter(ledger, "the port's thresholds")
        # A loop cannot be made to show the other side of a branch. Its report lists that as unchecked.
        if self.can_force or needs_edges(request, draw):
            unseen = _Remark(wording.UNSEEN if self.can_force else wording.UNSEEN_EDGE, draw, request.call)
            _enter_outcomes(ledger, unseen, outcomes_of(draw), "its outcome")
        if self.can_force and request.call.picks_branch and draw.distribution == "integer":
            has_all = np.max(draw.parameters["high"] - draw.parameters["low"]) <= MOST_BRANCHES
            _Remark(wording.MANY_BRANCHES, draw, request.call).enter(ledger, "its branches", bool(has_all))

    def _enter_left_over(self, ledger: Ledger, draw: Draw) -> None:
        """The results agree without it, so it changes nothing, unless it has only happened not to."""
        outcomes = [] if has_tails(draw) else outcomes_of(draw)
        is_decision = draw.is_branch or draw.distribution in ("bernoulli", "uniform")
        if draw.is_data and (self.is_data_given or not is_decision):
            return  # The port gets what it has done with the batch.
        if not outcomes:
            outcomes = [Outcome("", 0, _has_varied(draw) or draw.is_unused)]
        # JAX may use one draw in place of two. That does not show while those fall alike.
        elif not draw.is_unused and any(_fell_alike(draw, x.draw) for x in self.replay.partners.values()):
            outcomes = [outcome._replace(is_seen=False) for outcome in outcomes]
        doubt = _Remark(wording.perhaps_missing(draw), dataclasses.replace(draw, is_trusted=False))
        _enter_outcomes(ledger, doubt, outcomes, "its effect")

    def hints(self) -> Iterator[str]:
        """Yield what may be right, and yet may be why the results differ."""
        for request, partner in self.replay.partners.items():
            yield from wording.hints_on_pair(request, partner)
        for draw in self.missing:
            if draw.is_data and not self.is_data_given:
                yield wording.not_in_batch(draw)


def _enter_outcomes(ledger: Ledger, doubt: _Remark, outcomes: list[Outcome], what: str) -> None:
    for outcome in outcomes:
        doubt.enter(ledger, f"{what} when it is {outcome.name}" if outcome.name else what, outcome.is_seen)


def _each_line_once(findings: list[Finding]) -> list[Finding]:
    def line(finding: Finding) -> tuple[object, ...]:
        return tuple(at and (at.file, at.line) for at in (finding.torch_at, finding.jax_at))

    counts = collections.Counter(map(line, findings))
    once = []
    for finding in findings:
        if (count := counts.pop(line(finding), 0)) > 0:
            once.append(with_hint(finding, f"This happens {count} times." if count > 1 else ""))
    return once


def _with_hints(judge: _Judge, findings: list[Finding]) -> list[Finding]:
    """The first fault gets the first two hints."""
    findings = list(findings)
    for i, finding in enumerate(findings):
        if finding.status == "fault":
            hints = list(dict.fromkeys(judge.hints()))
            findings[i] = with_hint(finding, " ".join(hints[:2]))
            break
    return findings


def _causes(
    judge: _Judge, findings: list[Finding], earlier: UsedKeys, fixed: Collection[RandomCall]
) -> list[Finding]:
    """Return the faults of the draws, or else the doubt that keeps the results from proving one."""
    # A key that is used twice leaves a draw of torch's over, which is no second fault.
    faults = [*judge.wrong_keys(earlier, fixed), *judge.wrong_parameters()] or list(judge.wrong_extras())
    if faults:
        return [fault.as_fault() for fault in faults]
    is_unrepeatable = any(draw.distribution == UNREPEATABLE for draw in judge.replay.unknown)
    is_unsettled = is_unrepeatable or any(finding.status == "noise" for finding in findings)
    if judge.do_results_differ:
        excuse = next(judge.excuses(), None)
        return [excuse.as_doubt()] if excuse else [fault.as_fault() for fault in judge.only_in_torch()]
    return [obstacle.as_doubt() for obstacle in judge.obstacles[:1] if is_unsettled]


def judge_draws(
    replay: Replay,
    calls: Sequence[RandomCall] | None,
    findings: list[Finding],
    ledger: Ledger,
    *,
    name: str = WHOLE_MODEL,
    where: str = "",
    step: int | None = None,
    earlier: UsedKeys | None = None,
    is_data_given: bool = False,
    fixed: Collection[RandomCall] = (),
    of_all_passes: Sequence[Draw] = (),
) -> tuple[list[Finding], list[Finding]]:
    """Return what keeps the results from counting, and `findings` with any hint that the draws give.

    Args:
        replay: Of the pass or the step.
        calls: The port's, or None if it cannot be traced.
        findings: On its results.
        ledger: It gets the assumptions under which they agree.
        name: Of a fault that is in no layer.
        where: Names the pass.
        step: Names the step, if this is a loop.
        earlier: The keys of a loop's earlier steps. Those of this step are added.
        is_data_given: The port gets the model's own inputs, with all that the loop has drawn into them.
        fixed: The calls that ignore the key which the port is given.
        of_all_passes: torch's draws in this pass and in the others, which may take other branches.
    """
    do_results_differ = any(finding.status == "fault" for finding in findings)
    judge = _Judge(replay, calls, do_results_differ, is_data_given, step is None, of_all_passes)
    causes = _causes(judge, findings, earlier or {}, fixed)
    if earlier is not None:
        for request, partner in replay.partners.items():
            earlier.update(dict.fromkeys(_keys_of(request), (request, partner.draw)))
    if causes:
        labelled = [
            dataclasses.replace(cause, name=cause.name or name, what=cause.what + where, step=step)
            for cause in _each_line_once(causes)
        ]
        return labelled, findings
    judge.enter_assumptions(ledger)
    if replay.partners:
        ledger.report.notes.append("the port was given torch's random draws")
    return [], _with_hints(judge, findings)
