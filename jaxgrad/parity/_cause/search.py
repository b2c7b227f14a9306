"""Where two traces part.

A value is *matched* if the other side has one with the same numbers. It *reconverges* if it, or anything that
is computed from it, is matched: that excuses another way to write the same thing. A *root* is a value that
does not reconverge though all its parents do. The fault lies in the root's *region*: all that it is computed
from, back to the values that the other side has in the same order and at the same scale.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import WEIGHTS, Trace, Value
from jaxgrad.parity._judge.numbers import epsilon
from jaxgrad.parity._judge.tolerances import CANCELLED, FLOOR, IMPRECISION_COARSER, MARGIN, Locating

Match = tuple[int, int, float]
"""A value of torch's, one of JAX's, and their distance."""


class Parting(NamedTuple):
    """The likeliest value on each side. If only one side has an operation there, the other's is the nearest.

    Attributes:
        roots: torch's and JAX's, of those sides that have one.
        suspects: torch's and JAX's other values that could be at fault, the likeliest first.
        border: JAX's last values that agree.
        only_in: The side that has something which the other lacks.
        factor: JAX's values are torch's times this, from there on.
        is_reordered: JAX's value has torch's numbers, in another order.
        is_moved: Both sides have the operation, in different places.
        is_tested: The fault has been shown to lie in the one operation, or line, of JAX's value.
    """

    theirs: int | None
    ours: int | None
    roots: tuple[int | None, int | None] = (None, None)
    suspects: tuple[Sequence[int], Sequence[int]] = ((), ())
    border: Sequence[int] = ()
    only_in: Literal["", "torch", "JAX"] = ""
    factor: float | None = None
    is_reordered: bool = False
    is_moved: bool = False
    is_tested: bool = False


def _rows(trace: Trace, is_scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the values that have a sketch, and its numbers. `is_scaled` makes multiples of a value equal."""
    sketched = {}
    for i, x in enumerate(trace.values):
        if x.sketch is not None and not is_scaled:
            sketched[i] = x.sketch.numbers
        elif x.sketch is not None and x.sketch.is_telling and x.size > 1:
            sketched[i] = x.sketch.numbers / (x.sketch.numbers[sketches.RMS] or 1)
    return np.array(list(sketched), int), np.reshape(list(sketched.values()), (-1, sketches.LENGTH))


def _matches(theirs: Trace, ours: Trace, within: float, is_scaled: bool = False) -> Iterator[Match]:
    numbers, rows = _rows(theirs, is_scaled)
    order = np.argsort(rows[:, sketches.MEAN_MAGNITUDE])
    numbers = numbers[order]
    rows = rows[order]
    sizes = rows[:, sketches.MEAN_MAGNITUDE].copy()
    for number, row in zip(*_rows(ours, is_scaled), strict=True):
        size = row[sketches.MEAN_MAGNITUDE]
        start = np.searchsorted(sizes, size * (1 - 2 * within))
        stop = np.searchsorted(sizes, size * (1 + 2 * within), "right")
        distances = sketches.distances(rows[start:stop], row)
        for i in np.flatnonzero(distances <= within):
            # A fused call of torch's also gives values that come from its weights alone, and prove nothing.
            if theirs.values[numbers[start + i]].is_activation == ours.values[number].is_activation:
                yield int(numbers[start + i]), int(number), float(distances[i])


def _by_side(matches: Iterable[Match]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """Return JAX's values for each of torch's, and the reverse."""
    by_theirs: dict[int, list[int]] = {}
    by_ours: dict[int, list[int]] = {}
    for theirs, ours, _ in sorted(matches):
        by_theirs.setdefault(theirs, []).append(ours)
        by_ours.setdefault(ours, []).append(theirs)
    return by_theirs, by_ours


@dataclasses.dataclass
class Side:
    """One trace, as far as the results that differ, the `targets`, come from it."""

    values: list[Value]
    other: list[Value]
    targets: Collection[int]
    order: int
    partners: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """For each matched value, the other side's."""
    multiples: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """Likewise, where the other side's are multiples of it."""

    def __post_init__(self) -> None:
        self.relevant = sorted(self.above(self.targets, lambda number: True))

    def above(self, start: Iterable[int], goes_on: Callable[[int], bool]) -> set[int]:
        """Return `start`, and its ancestors as far as `goes_on` holds of them."""
        reached = set(start)
        waiting = list(reached)
        while waiting:
            for parent in self.values[waiting.pop()].parents:
                if parent not in reached and goes_on(parent):
                    reached.add(parent)
                    waiting.append(parent)
        return reached

    def below(self, start: int) -> list[int]:
        """Return `start`, and the relevant values that are computed from it, in order."""
        reached = {start}
        for number in self.relevant:
            if not reached.isdisjoint(self.values[number].parents):
                reached.add(number)
        return sorted(reached)

    def is_telling(self, number: int) -> bool:
        sketch = self.values[number].sketch
        return sketch is not None and sketch.is_telling

    def is_candidate(self, number: int) -> bool:
        value = self.values[number]
        is_computed = value.is_activation and value.action != "leaf"
        if value.action == "move":  # A backward pass rearranges the weights too.
            is_computed &= any(self.values[parent].is_activation for parent in value.parents)
        is_comparable = self.is_telling(number) and number not in self._cancelled
        return is_computed and value.order == self.order and is_comparable

    @functools.cached_property
    def _cancelled(self) -> set[int]:
        """Gradients such as that of a bias before batch norm. What is left is each side's own rounding."""
        cancelled = set()
        sizes: dict[int, float] = {}  # For one that has cancelled, that of what it came from.
        for number, value in enumerate(self.values):
            if value.order and value.sketch:
                sizes[number] = value.sketch.numbers[sketches.RMS]
                before = max((sizes.get(parent, 0) for parent in value.parents), default=0)
                if sizes[number] < CANCELLED * before:
                    cancelled.add(number)
                    sizes[number] = before
        return cancelled

    def levels(self, distances: Iterable[tuple[int, float]]) -> list[float]:
        """Return for each value the least distance at which it reconverges."""
        least = [math.inf] * len(self.values)
        for number, distance in distances:
            if self.is_telling(number) and self.values[number].order == self.order:
                least[number] = min(least[number], distance)
        for number in reversed(range(len(least))):
            for parent in self.values[number].parents:
                least[parent] = min(least[parent], least[number])
        return least

    def roots(self, reconverges: Callable[[int], bool]) -> list[int]:
        roots = []
        parted: set[int] = set()
        for number in self.relevant:
            if not parted.isdisjoint(self.values[number].parents):
                parted.add(number)
            elif self.is_candidate(number) and not reconverges(number):
                parted.add(number)
                roots.append(number)
        return roots

    def reconverges_at(self, matched: Iterable[int]) -> Callable[[int], bool]:
        levels = self.levels((number, 0.0) for number in matched)
        return lambda number: levels[number] == 0

    def fed_by(self, root: int) -> set[int]:
        """Return the nearest matched activations that it comes from."""
        between = self.above([root], lambda n: n not in self.partners or not self.is_telling(n))
        return {p for n in between for p in self.values[n].parents if self.values[p].is_activation} - between

    def with_origins(self, numbers: set[int]) -> set[int]:
        """Return these values, and the activations that they were cut from or rearranged from."""
        moves = self.above(numbers, lambda n: self.values[n].action == "move")
        operands = (self.values[n].parents for n in moves if self.values[n].action == "move")
        return {n for n in moves.union(*operands) if self.values[n].is_activation}

    def size(self, number: int) -> int:
        return self.values[number].size

    def is_rearranged(self, number: int, within: float) -> bool | None:
        """Return whether no partner has it in the same order, or None if none has its axes."""
        value = self.values[number]
        if value.sketch is None or not (self.is_telling(number) or "int" in value.dtype):
            return None
        answers = []
        for partner in map(self.other.__getitem__, self.partners.get(number, ())):
            if partner.sketch is None or ("int" in partner.dtype) != ("int" in value.dtype):
                continue
            fewer, more = sorted((value, partner), key=lambda x: x.size)
            # Only a table is broadcast on one side alone.
            has_axes = _axes(fewer) <= _axes(more) and (fewer.size == more.size or not value.is_activation)
            assert fewer.sketch is not None and more.sketch is not None
            if has_axes and fewer.sketch.arrangement and more.sketch.arrangement:
                orders = np.array(fewer.sketch.arrangement)[:, None], more.sketch.arrangement
                answers.append(np.isclose(*orders, within, within).any(1).all())
        return not any(answers) if answers else None

    def _agrees(self, number: int, within: float) -> bool:
        """Return whether the other side is known to have this value, in the same order."""
        value = self.values[number]
        is_rearranged = self.is_rearranged(number, within)
        if is_rearranged is None:  # Its axes have been merged or split, so its order is unknown.
            return number in self.partners and self.is_telling(number) and value.action != "move"
        return not is_rearranged

    def region(self, ends: Iterable[int], within: float) -> list[int]:
        """Return all that these are computed from since the sides last agreed, masks and tables included."""

        def goes_on(number: int) -> bool:
            value = self.values[number]
            # In a backward pass the forward values are known to be right.
            return not (value.action == "leaf" or value.order < self.order or self._agrees(number, within))

        return sorted(self.above(ends, goes_on))

    def factor(self, number: int) -> float | None:
        """Return the number that this value is its operand times, if there is one."""
        own = self.values[number].sketch
        operands = [self.values[parent] for parent in self.values[number].parents]
        if any(x.is_activation and x.size == 1 for x in operands):  # The data have computed the number.
            return None
        for parent in self.values[number].parents:
            operand = self.values[parent].sketch
            if own and operand and self.is_telling(parent) and self.values[parent].size > 1:
                factor = own.numbers[sketches.RMS] / operand.numbers[sketches.RMS]
                if (
                    abs(factor - 1) > FLOOR
                    and sketches.distances(factor * operand.numbers, own.numbers) < FLOOR
                ):
                    return float(factor)
        return None

    def ranked(self, root: int, end: int, within: float) -> list[int]:
        """Return the region of `end`, with the values first at which something is lost that the root lacks.

        A root is only where a fault first shows. A value may have lost its order or its scale before that,
        and a table may be wrong long before it is used.
        """
        before = set(self.region([root], within))
        operands = [self.values[parent] for parent in self.values[root].parents]
        factors = sum(x.is_activation and x.order == self.order for x in operands)
        # A factor can be anywhere in a product, so a product that is no multiple of torch's has another
        # fault.
        may_be_scaled = self.values[root].action != "product" or factors < 2 or root in self.multiples

        reconverges = self.reconverges_at(self.partners)

        def rank(number: int) -> tuple[int, int]:
            value = self.values[number]
            is_unmatched = number not in self.partners and self.is_telling(number) and value.size > 1
            if number not in before and not self.is_rearranged(number, within):
                return (4, number) if value.is_activation else (8, -number)
            if not value.is_activation and value.sketch is None:  # A weight, which is mostly just transposed.
                return 9, -number
            if not value.is_activation:
                is_table = is_unmatched and value.sketch is not None and not value.sketch.is_plain
                is_wrong = (is_table and not reconverges(number)) or self.is_rearranged(number, within)
                if is_wrong:
                    return 0, number
                # What builds a mask is more often wrong than what cuts or broadcasts it.
                return 7 if value.action == "move" else 6, -number
            if self.is_rearranged(number, within):
                return 1, number
            if is_unmatched and may_be_scaled and self.factor(number) is not None:
                return 2, number
            return (3, number) if number == root else (5, -number)

        region = before.union(self.region([end], within))
        return sorted((number for number in region if self.values[number].site >= 0), key=rank)

    def ranked_from_a_table(self, root: int, within: float) -> list[int]:
        """Return the ranked region of the first value from `root` on that uses a wrong table, if one does.

        The root itself may be another way to write things, which that table keeps from reconverging.
        """
        regions = (self.ranked(n, n, within) for n in self.below(root)[: Locating.CANDIDATES])
        return next((x for x in regions if x and not self.values[x[0]].is_activation), [])

    def border(self, region: Collection[int]) -> list[int]:
        """Return the computed values that the region starts from."""
        parents = {parent for number in region for parent in self.values[number].parents} - set(region)
        return sorted(
            (n for n in parents if self.values[n].site >= 0 and self.values[n].is_activation), reverse=True
        )

    def just_before(self, number: int) -> set[int]:
        """Return the other side's partners of this value, and of those that it has just come from."""
        recent = self.above([number], lambda n: n > number - Locating.WINDOW // 2)
        return {partner for n in recent for partner in self.partners.get(n, ())}

    def lone_stops(self) -> list[int]:
        """Return the values whose gradient only this side cuts off."""
        return [
            number
            for number, value in enumerate(self.values)
            if value.action == "stop" and value.sources & WEIGHTS and not value.order and value.sketch
            if all(self.other[partner].action != "stop" for partner in self.partners.get(number, ()))
        ]

    # In a backward pass

    def forward_values(self, number: int) -> list[int]:
        """Return the forward values of the call that this gradient belongs to."""
        site = self.values[number].site
        return [n for n, x in enumerate(self.values) if x.site == site and not x.order and x.is_activation]


class Search:
    """For results that differ. `order` is that of their derivative."""

    def __init__(
        self,
        theirs: Trace,
        ours: JaxTrace,
        their_results: Collection[int],
        our_results: Collection[int],
        order: int,
    ) -> None:
        self.theirs = Side(theirs.values, ours.values, their_results, order)
        self.ours = Side(ours.values, theirs.values, our_results, order)
        self._traces = theirs, ours
        self.within = Locating.EQUAL
        self.matches = list(ours.contained)
        numbers, rows = _rows(theirs, is_scaled=False)
        for group, whole in ours.wholes.items():
            distances = np.inf if whole is None else sketches.distances(rows, whole.numbers)
            for i in np.flatnonzero(distances <= Locating.UNRELATED):
                self.matches += [(int(numbers[i]), n, float(np.asarray(distances)[i])) for n in group]
        self.matches += _matches(theirs, ours, Locating.UNRELATED)

    def _threshold(self) -> float | None:
        """Return the distance up to which values are the same. None if the sides part nowhere at once.

        It lies in the first jump of the distance that rounded constants do not account for.
        """
        sides = self.theirs, self.ours
        levels = [
            self.theirs.levels((theirs, distance) for theirs, _, distance in self.matches),
            self.ours.levels((ours, distance) for _, ours, distance in self.matches),
        ]
        seen = {Locating.EQUAL}
        for side, own in zip(sides, levels, strict=True):
            seen.update(
                min(own[n], 1.0) for n in side.relevant if side.is_candidate(n) and own[n] > Locating.EQUAL
            )
        jumps = [(low, high) for low, high in itertools.pairwise(sorted(seen)) if high >= Locating.JUMP * low]
        for low, high in jumps:
            constant_error = 0.0
            for side, own in zip(sides, levels, strict=True):
                roots = side.roots(lambda n: own[n] <= low)  # noqa: B023
                constant_error = max([constant_error, *(side.values[n].constant_error for n in roots)])
            if high > max(FLOOR, MARGIN * constant_error):
                return math.sqrt(low * high)
        if not jumps:
            return Locating.EQUAL if len(seen) == 1 else None
        low, high = jumps[-1]
        return math.sqrt(low * high) if Locating.AMPLIFIED * high >= max(seen) else None

    def _pair_up(self, within: float) -> None:
        self.theirs.partners, self.ours.partners = _by_side(m for m in self.matches if m[2] <= within)

    def _roots(self, side: Side, but_for_a_factor: bool) -> list[int]:
        """A sum of gradients comes last, since the sides may add those in any order."""
        roots = side.roots(side.reconverges_at([*side.partners, *side.multiples]))
        # Where gradients part only in a sum, one of its terms has been a multiple of the other side's.
        are_sums = all(side.order and side.values[n].action == "sum" for n in roots)
        if are_sums and not but_for_a_factor:
            roots = side.roots(side.reconverges_at(side.partners)) or roots
        return sorted(roots, key=lambda n: bool(side.order) and side.values[n].action == "sum")

    def _best_pair(self, their_roots: list[int], our_roots: list[int]) -> tuple[int | None, int | None]:
        """Best are two roots that come from the same value and have the same size, or else from its parts."""

        def in_torch(numbers: set[int]) -> set[int]:
            return {partner for n in numbers for partner in self.ours.partners.get(n, ())}

        their_operands = {root: self.theirs.fed_by(root) for root in their_roots}
        their_origins = {root: self.theirs.with_origins(their_operands[root]) for root in their_roots}
        best = (-1, 0, 0), next(iter(their_roots), None), next(iter(our_roots), None)
        for ours in our_roots:
            own_operands = self.ours.fed_by(ours)
            operands = in_torch(own_operands)
            origins = in_torch(self.ours.with_origins(own_operands))
            for theirs in their_roots:
                is_related = not operands.isdisjoint(their_operands[theirs])
                is_sum = bool(self.ours.order) and self.ours.values[ours].action == "sum"
                is_alike = self.theirs.size(theirs) == self.ours.size(ours)
                is_akin = not is_sum and not origins.isdisjoint(their_origins[theirs])
                score = (is_related and not is_sum, is_related and is_alike, is_akin)
                if score > best[0]:
                    best = score, theirs, ours
        return best[1], best[2]

    def _counterpart(self, side: Side, number: int | None) -> int | None:
        """Return the other side's value for the result of this one's call, or else for what went into it."""
        if number is None:
            return None
        own = side.forward_values(number)[::-1] if side.order else [number]
        for candidate in (*own, *sorted(side.fed_by(number), reverse=True)):
            partners = [n for n in side.partners.get(candidate, ()) if side.other[n].site >= 0]
            if partners and side.is_telling(candidate):
                return max((n for n in partners if side.other[n].action != "move"), default=partners[0])
        return None

    def _factor(self, number: int) -> float | None:
        """Return the factor by which JAX's value ends up differing from torch's, after all their products."""
        latest = number
        for later in self.ours.relevant:
            is_multiple = later in self.ours.multiples and later not in self.ours.partners
            if is_multiple and latest in self.ours.values[later].parents:
                latest = later
        own = self.ours.values[latest].sketch
        if latest not in self.ours.multiples or latest in self.ours.partners or own is None:
            return None
        other = self.theirs.values[self.ours.multiples[latest][-1]].sketch
        return None if other is None else float(own.numbers[sketches.RMS] / other.numbers[sketches.RMS])

    def _at_a_stop(self, parting: Parting) -> Parting:
        """A gradient that one side cuts off shows on the other, as one that has no match."""
        for side, other, root in (
            (self.ours, self.theirs, parting.theirs),
            (self.theirs, self.ours, parting.ours),
        ):
            if root is None or not (stops := side.lone_stops()):
                continue
            # A gradient is computed from the forward values of its call, which JAX's trace has as operands.
            own = other.forward_values(root) or other.below(root)[:3]
            near = {*own, *(parent for number in own for parent in other.values[number].parents)}
            stop = next((n for n in reversed(stops) if not near.isdisjoint(side.just_before(n))), None)
            if side is self.ours and (stop is not None or parting.roots[1] is None):
                suspects = parting.suspects[0], [*stops, *parting.suspects[1]]
                return parting._replace(
                    ours=stops[-1] if stop is None else stop, only_in="JAX", suspects=suspects
                )
            if side is self.theirs and stop is not None:
                return parting._replace(theirs=stop, only_in="torch")
            if side is self.ours:
                parting = parting._replace(suspects=(parting.suspects[0], [*stops, *parting.suspects[1]]))
        return parting

    def parting(
        self, their_root: int | None, our_root: int | None, others: Sequence[int] = (), end: int | None = None
    ) -> Parting:
        """`others` are JAX's further roots. The fault is known to lie before JAX's value `end`."""
        within = max(self.within, FLOOR)
        is_shown = end is not None
        if end is None and their_root is not None and our_root is not None:
            # A root may only be another way to write things. By the first value of torch's size, it has
            # shown.
            later = self.ours.below(our_root)[: Locating.CANDIDATES]
            end = next((n for n in later if self.ours.size(n) == self.theirs.size(their_root)), None)
        theirs = (
            [] if their_root is None else self.theirs.ranked(their_root, their_root, within) or [their_root]
        )
        ours = [] if our_root is None else self.ours.ranked(our_root, end or our_root, within) or [our_root]
        if their_root is not None and ours and not self.ours.values[ours[0]].is_activation:
            theirs = self.theirs.ranked_from_a_table(their_root, within) or theirs
        their_best = theirs[0] if theirs else self._counterpart(self.ours, ours[0])
        our_best = ours[0] if ours else self._counterpart(self.theirs, theirs[0])
        if our_root is not None and not is_shown:
            following = [n for n in self.ours.below(our_root) if self.ours.is_candidate(n)][
                : Locating.CANDIDATES
            ]
            ours = [*ours[:1], *others[:2], *ours[1:], *following]
        elif our_root is None and our_best is not None:
            ours = [n for n in self.ours.relevant if our_best in self.ours.values[n].parents]
        parting = Parting(
            their_best,
            our_best,
            roots=(their_root, our_root),
            suspects=(theirs, ours),
            border=self.ours.border(ours),
            only_in="" if None not in (their_root, our_root) else "torch" if our_root is None else "JAX",
        )
        if our_root is not None and our_best is not None:
            factor = self._factor(our_best) if self.ours.factor(our_best) else None
            parting = parting._replace(
                factor=factor, is_reordered=bool(self.ours.is_rearranged(our_best, within))
            )
        return self._at_a_stop(parting) if self.ours.order else parting

    def formula(
        self, *, is_same_dtype: bool = False, but_for_a_factor: bool = False, has_wrong_results: bool = True
    ) -> Parting | None:
        """Return where the sides first compute other numbers.

        Args:
            is_same_dtype: Values in different dtypes do not match.
            but_for_a_factor: Multiples of a value do, as under a loss scaler.
            has_wrong_results: The judge has found the targets to differ.
        """
        if is_same_dtype:
            self.matches = [
                m for m in self.matches if self.theirs.values[m[0]].dtype == self.ours.values[m[1]].dtype
            ]
        if (within := FLOOR if but_for_a_factor else self._threshold()) is None:
            return None
        self._pair_up(within)
        if not is_same_dtype:
            multiples = _matches(*self._traces, min(within, FLOOR), is_scaled=True)
            self.theirs.multiples, self.ours.multiples = _by_side(multiples)
        their_roots = self._roots(self.theirs, but_for_a_factor)
        our_roots = self._roots(self.ours, but_for_a_factor)
        if not (has_wrong_results or their_roots or (our_roots and not self.ours.order)):
            return None
        if not their_roots and not our_roots:  # The results have the same numbers, in another order or shape.
            their_roots = list(self.theirs.targets)[:1]
            our_roots = list(self.ours.targets)[:1]
        their_root, our_root = self._best_pair(their_roots, our_roots)
        self.within = within
        return self.parting(
            their_root, our_root, [n for n in our_roots if n != our_root and not self.ours.order]
        )

    def precision(self) -> Parting | None:
        """Find the first value that is less precise than torch's, and what adds most to its error."""
        self._pair_up(
            max(FLOOR, *(MARGIN * x.constant_error for x in (*self.ours.values, *self.theirs.values)))
        )
        ours = self.ours

        def is_precise(number: int) -> bool:
            errors = [
                max(x.error, _rounding(x)) for x in map(self.theirs.values.__getitem__, ours.partners[number])
            ]
            return ours.values[number].error <= IMPRECISION_COARSER * min(errors)

        def growth(number: int) -> float:
            before = [ours.values[parent].error for parent in ours.values[number].parents]
            return ours.values[number].error / max([*before, epsilon(np.float32)])

        matched = [n for n in ours.relevant if n in ours.partners and ours.is_candidate(n)]
        reconverges = ours.reconverges_at(filter(is_precise, matched))
        # Later values may hide the rounding of a dtype that torch has nowhere, and yet carry it on.
        coarsest = max(map(_rounding, self.theirs.values))
        narrow = [n for n in ours.relevant if ours.is_telling(n) and _rounding(ours.values[n]) > coarsest]
        if narrow := [n for n in narrow if ours.values[n].site >= 0]:
            # A cast has the numbers of its operand, so torch's line is that of the next true operation.
            later = [
                n for n in ours.below(narrow[0]) if n in ours.partners and ours.values[n].action != "move"
            ]
            return Parting(self._counterpart(ours, (*later, narrow[0])[0]), narrow[0], suspects=((), narrow))
        first = next((n for n in matched if not reconverges(n)), None)
        if first is None:
            return None
        region = sorted(sorted(ours.above([first], lambda n: not reconverges(n))), key=growth, reverse=True)
        later = [n for n in matched if n >= first and ours.values[n].action != "move" and not reconverges(n)]
        return Parting(self._counterpart(ours, next(iter(later), first)), region[0], suspects=((), region))

    def has_same_results(self) -> bool:
        """Return whether the two sides' results are the same in float64."""
        results = {(theirs, ours) for theirs in self.theirs.targets for ours in self.ours.targets}
        return any((theirs, ours) in results and distance <= FLOOR for theirs, ours, distance in self.matches)


def _rounding(value: Value) -> float:
    return epsilon(value.dtype) / 2 if "float" in value.dtype or "complex" in value.dtype else 0.0


def _axes(value: Value) -> collections.Counter[int]:
    return collections.Counter(length for length in value.shape if length > 1)
