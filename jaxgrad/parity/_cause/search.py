"""Where two traces part.

A value is *matched* if the other side has one with the same numbers. It *reconverges* if it, or anything that
is computed from it, is matched: that excuses another way to write the same thing. The sides part at a *root*,
a value that does not reconverge though all its parents do.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import WEIGHTS, Trace, Value
from jaxgrad.parity._judge.numbers import epsilon
from jaxgrad.parity._judge.tolerances import CANCELLED, FLOOR, IMPRECISION_COARSER, MARGIN, Locating

Match = tuple[int, int, float]
"""A value of torch's, one of JAX's, and their distance."""


class Parting(NamedTuple):
    """The value on each side at which they part.

    If only one has an operation there, the other's is the nearest.
    """

    theirs: int | None
    ours: int | None
    suspects: tuple[int, ...] = ()
    """JAX's other values that could be at fault."""
    is_only_torchs: bool = False
    is_only_jaxs: bool = False
    is_reordered: bool = False
    """JAX's value has torch's numbers, in another order."""


def _rows(trace: Trace, is_scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values that have a sketch, and its numbers. `is_scaled` makes multiples of a value equal."""
    found = {}
    for i, x in enumerate(trace.values):
        if x.sketch is not None and not is_scaled:
            found[i] = x.sketch.numbers
        elif x.sketch is not None and x.sketch.is_telling and x.size > 1:
            found[i] = x.sketch.numbers / (x.sketch.numbers[sketches.RMS] or 1)
    return np.array(list(found), int), np.reshape(list(found.values()), (-1, sketches.LENGTH))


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
            yield int(numbers[start + i]), int(number), float(distances[i])


def _by_side(matches: Iterable[Match]) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """For each of torch's values JAX's, and the reverse."""
    by_theirs: dict[int, list[int]] = {}
    by_ours: dict[int, list[int]] = {}
    for theirs, ours, _ in sorted(matches):
        by_theirs.setdefault(theirs, []).append(ours)
        by_ours.setdefault(ours, []).append(theirs)
    return by_theirs, by_ours


@dataclasses.dataclass
class _Side:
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
        """`start`, and its ancestors as far as `goes_on` holds of them."""
        found = set(start)
        waiting = list(found)
        while waiting:
            for parent in self.values[waiting.pop()].parents:
                if parent not in found and goes_on(parent):
                    found.add(parent)
                    waiting.append(parent)
        return found

    def is_telling(self, number: int) -> bool:
        sketch = self.values[number].sketch
        return sketch is not None and sketch.is_telling

    def is_candidate(self, number: int) -> bool:
        value = self.values[number]
        is_computed = value.is_activation and value.action != "leaf"
        is_comparable = self.is_telling(number) and number not in self._cancelled
        return is_computed and value.order == self.order and is_comparable

    @functools.cached_property
    def _cancelled(self) -> set[int]:
        """Gradients such as that of a bias before batch norm. What is left is each side's own rounding."""
        found = set()
        sizes: dict[int, float] = {}  # For one that has cancelled, that of what it came from.
        for number, value in enumerate(self.values):
            if value.order and value.sketch:
                sizes[number] = value.sketch.numbers[sketches.RMS]
                before = max((sizes.get(parent, 0) for parent in value.parents), default=0)
                if sizes[number] < CANCELLED * before:
                    found.add(number)
                    sizes[number] = before
        return found

    def levels(self, distances: Iterable[tuple[int, float]]) -> list[float]:
        """For each value, the least distance at which it reconverges."""
        found = [math.inf] * len(self.values)
        for number, distance in distances:
            if self.is_telling(number) and self.values[number].order == self.order:
                found[number] = min(found[number], distance)
        for number in reversed(range(len(found))):
            for parent in self.values[number].parents:
                found[parent] = min(found[parent], found[number])
        return found

    def roots(self, reconverges: Callable[[int], bool]) -> list[int]:
        found = []
        parted: set[int] = set()
        for number in self.relevant:
            if not parted.isdisjoint(self.values[number].parents):
                parted.add(number)
            elif self.is_candidate(number) and not reconverges(number):
                parted.add(number)
                found.append(number)
        return found

    def reconverges_at(self, matched: Iterable[int]) -> Callable[[int], bool]:
        levels = self.levels((number, 0.0) for number in matched)
        return lambda number: levels[number] == 0

    def fed_by(self, root: int) -> set[int]:
        """The nearest matched activations that it comes from."""
        between = self.above([root], lambda n: n not in self.partners or not self.is_telling(n))
        return {p for n in between for p in self.values[n].parents if self.values[p].is_activation} - between

    def with_origins(self, numbers: set[int]) -> set[int]:
        """And the activations that those were cut from, or rearranged from."""
        moves = self.above(numbers, lambda n: self.values[n].action == "move")
        operands = (self.values[n].parents for n in moves if self.values[n].action == "move")
        return {n for n in moves.union(*operands) if self.values[n].is_activation}

    def size(self, number: int) -> int:
        return self.values[number].size

    # A root is where a fault first shows. Each of these gives the place where it was made, if that is
    # earlier.

    def wrong_table(self, root: int) -> int | None:
        """What is made of weights and constants alone, as the rotary table is."""
        if self.order:
            return None
        table = self.above([root], lambda n: not self.values[n].is_activation and n not in self.partners)
        for number in sorted(table - {root}):
            value = self.values[number]
            is_own = value.sketch and value.sketch.is_telling and not value.sketch.is_plain
            if is_own and value.site >= 0 and value.size > 1:
                return number
        return None

    def integers_between(self, first: int, last: int) -> list[int]:
        """No match could show that such a value is right, nor that `first` reconverges in it."""
        between = {first}
        for number in sorted(self.above([last], lambda n: n > first)):
            if not between.isdisjoint(self.values[number].parents):
                between.add(number)
        return [n for n in sorted(between) if "int" in self.values[n].dtype]

    def is_rearranged(self, number: int, within: float) -> bool | None:
        """Whether no transposition of a partner gives it. None if no partner has axes of its lengths."""

        def axes(value: Value) -> list[int]:
            return sorted(length for length in value.shape if length > 1)

        value = self.values[number]
        alike = [
            self.other[n].sketch for n in self.partners.get(number, ()) if axes(self.other[n]) == axes(value)
        ]
        if not alike or value.sketch is None or not self.is_telling(number):
            return None
        own = value.sketch.arrangement
        return not any(np.allclose(x.arrangement, own, 0, within) for x in alike if x is not None)

    def moves_before(self, root: int, within: float) -> list[int]:
        """Back to the last values that the other side has in the same arrangement."""

        def goes_on(number: int) -> bool:
            is_rearranged = self.is_rearranged(number, within)
            if is_rearranged is None:
                return self.values[number].action == "move" and self.values[number].sources != WEIGHTS
            return is_rearranged

        return sorted(self.above([root], goes_on))

    def _wrong_order(self, root: int, within: float) -> int | None:
        return next((n for n in self.moves_before(root, within) if self.is_rearranged(n, within)), None)

    def _is_scaling(self, number: int) -> bool:
        """Whether it is one of its operands times a number."""
        own = self.values[number].sketch
        for parent in self.values[number].parents:
            operand = self.values[parent].sketch
            if own and operand and self.is_telling(parent) and self.values[parent].size > 1:
                factor = own.numbers[sketches.RMS] / operand.numbers[sketches.RMS]
                if (
                    abs(factor - 1) > FLOOR
                    and sketches.distances(factor * operand.numbers, own.numbers) < FLOOR
                ):
                    return True
        return False

    def multiples_before(self, root: int) -> list[int]:
        """A wrong factor shows only after the products that follow it, since it may be anywhere in those."""
        operands = [self.values[parent] for parent in self.values[root].parents]
        factors = sum(x.is_activation and x.order == self.order for x in operands)
        if self.values[root].action == "product" and factors > 1 and root not in self.multiples:
            return []  # No factor would mend it, so the other operand is wrong.
        reconverges = self.reconverges_at(self.partners)

        def goes_on(number: int) -> bool:
            # A norm hides a wrong scale, but a residual connection carries it on.
            is_multiple = number in self.multiples and number not in self.partners
            return (is_multiple or not reconverges(number)) and self.values[number].order == self.order

        chain = sorted(self.above([root], goes_on))
        return [n for n in chain if self.is_candidate(n) and (n in self.multiples or n != root)]

    def scalings_before(self, root: int) -> list[int]:
        return list(filter(self._is_scaling, self.multiples_before(root)))

    def culprit(self, root: int, within: float) -> int:
        earlier = [self.wrong_table(root), *self.scalings_before(root), self._wrong_order(root, within)]
        earlier += self.multiples_before(root)
        return next((n for n in earlier if n is not None and self.values[n].site >= 0), root)

    # In a backward pass

    def forward_values(self, number: int) -> list[int]:
        """Those of the call that this gradient is of."""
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
        self.theirs = _Side(theirs.values, ours.values, their_results, order)
        self.ours = _Side(ours.values, theirs.values, our_results, order)
        self._traces = theirs, ours
        self.matches = list(ours.contained)
        for match in _matches(theirs, ours, Locating.UNRELATED):
            # A fused call of torch's also gives values that come from its weights alone, and prove nothing.
            if theirs.values[match[0]].is_activation == ours.values[match[1]].is_activation:
                self.matches.append(match)

    def _threshold(self) -> float | None:
        """The distance up to which values are the same. None if the sides part nowhere at once.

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

    def _roots(self, side: _Side, but_for_a_factor: bool) -> list[int]:
        """A sum of gradients comes last, since the sides may add those in any order."""
        found = side.roots(side.reconverges_at([*side.partners, *side.multiples]))
        if not (found or but_for_a_factor):
            found = side.roots(side.reconverges_at(side.partners))
        return sorted(found, key=lambda n: bool(side.order) and side.values[n].action == "sum")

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

    def _stopped(self, theirs: int | None) -> int | None:
        """JAX's `stop_gradient` on a value of torch's call, if torch has none there."""
        if theirs is None or not self.theirs.order:
            return None
        forward = self.theirs.forward_values(theirs)
        for number in sorted(
            {*forward, *(parent for n in forward for parent in self.theirs.values[n].parents)}
        ):
            for partner in self.theirs.partners.get(number, ()):
                in_torch = [self.theirs.values[n].action for n in self.ours.partners[partner]]
                is_stop = self.ours.values[partner].action == "stop"
                if is_stop and "stop" not in in_torch and self.ours.is_telling(partner):
                    return partner
        return None

    def _counterpart(self, side: _Side, number: int | None) -> int | None:
        """The other side's value for the result of this one's call, or else for what went into it."""
        if number is None:
            return None
        own = side.forward_values(number)[::-1] if side.order else [number]
        for candidate in (*own, *sorted(side.fed_by(number), reverse=True)):
            partners = [n for n in side.partners.get(candidate, ()) if side.other[n].site >= 0]
            if partners and side.is_telling(candidate):
                return max((n for n in partners if side.other[n].action != "move"), default=partners[0])
        return None

    def _doubts(self, their_root: int, our_root: int, within: float) -> list[int]:
        """Other values of JAX's that may be at fault, since nothing shows that they are right."""
        ours = self.ours.values[our_root]
        theirs = self.theirs.values[their_root]
        size = ours.size
        found = []
        if ours.action != "other" or any(self.ours.size(p) > size for p in ours.parents):
            # It combines elements, so it matters how they were arranged.
            found += self.ours.moves_before(our_root, within)[::-1]
        if ours.action == theirs.action and ours.action in ("product", "sum") and not self.ours.order:
            tables = self.ours.above([our_root], lambda n: not self.ours.values[n].is_activation)
            found += [n for n in sorted(tables) if self.ours.size(n) > 1]
        elif size != theirs.size:  # They are no counterparts, so one side may lack a step.
            found += self.ours.fed_by(our_root)
        if theirs.action == "product" and len(theirs.parents) > len(ours.parents):  # torch's adds a bias too.
            found += [
                n for n, x in enumerate(self.ours.values) if our_root in x.parents and x.action == "sum"
            ]
        return [
            n for n in found if self.ours.values[n].sources != WEIGHTS or self.ours.values[n].action != "move"
        ]

    def _mere_copy(self, their_root: int, our_root: int) -> int | None:
        """JAX may repeat or pad a value where torch computes one, and then it still has its numbers."""
        size = self.theirs.size(their_root)
        if size == self.ours.size(our_root):
            return None
        operands = self.theirs.fed_by(their_root)
        for number in sorted(self.ours.fed_by(our_root)):
            partners = self.ours.partners.get(number, ())
            is_new_size = self.ours.size(number) == size and size not in map(self.theirs.size, partners)
            if is_new_size and not operands.isdisjoint(partners):
                return number
        return None

    def _at_a_factor(self, their_root: int, our_root: int) -> Parting:
        """The first scaling on either side that the other does not make up for."""
        ours, *later = self.ours.scalings_before(our_root)
        alike = self.ours.multiples[ours]
        counterpart = max((n for n in alike if self.theirs.values[n].action != "move"), default=alike[0])
        for theirs in self.theirs.scalings_before(their_root)[:1]:
            is_same_call = self.theirs.values[theirs].site == self.theirs.values[counterpart].site
            if theirs < counterpart and not is_same_call:
                return Parting(
                    theirs, self._counterpart(self.theirs, theirs), (ours, *later), is_only_torchs=True
                )
        if self.theirs.values[counterpart].site < 0:
            return Parting(their_root, ours, tuple(later))
        return Parting(counterpart, ours, tuple(later), is_only_jaxs=counterpart in self.theirs.partners)

    def formula(
        self, *, is_same_dtype: bool = False, but_for_a_factor: bool = False, has_wrong_results: bool = True
    ) -> Parting | None:
        """Where the sides first compute other numbers.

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
        within = max(within, FLOOR)
        theirs = None if their_root is None else self.theirs.culprit(their_root, within)
        if (stop := self._stopped(theirs)) is not None:
            return Parting(theirs, stop)
        if our_root is None:
            return Parting(theirs, self._counterpart(self.theirs, theirs), is_only_torchs=True)
        ours = self.ours.culprit(our_root, within)
        if theirs is None:
            return Parting(self._counterpart(self.ours, ours), ours, is_only_jaxs=True)
        if ours == self.ours.wrong_table(our_root):  # torch's own table may meet another of its roots.
            theirs = next(filter(None, map(self.theirs.wrong_table, their_roots)), theirs)
        suspects = [] if self.ours.order else [n for n in our_roots if n != our_root]
        if (
            their_root is not None
            and ours in self.ours.scalings_before(our_root)
            and ours in self.ours.multiples
        ):
            return self._at_a_factor(their_root, our_root)
        if self.ours.is_rearranged(ours, within):
            return Parting(theirs, ours, (our_root, *suspects), is_reordered=True)
        if ours == our_root and their_root is not None:
            if (copy := self._mere_copy(their_root, our_root)) is not None:
                return Parting(theirs, copy, (our_root,))
            for root in (our_root, *suspects):
                suspects += self._doubts(their_root, root, within)
        else:
            suspects += self.ours.integers_between(ours, our_root)
        return Parting(theirs, ours, tuple(suspects))

    def precision(self) -> Parting | None:
        """The operation that adds most to the error of the first value that is less precise than torch's."""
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
        first = next((n for n in matched if not reconverges(n)), None)
        if first is None:
            return None
        culprit = max(sorted(ours.above([first], lambda n: not reconverges(n))), key=growth)
        # A cast has the numbers of its operand, so torch's line is that of the next true operation.
        later = [n for n in matched if n >= first and ours.values[n].action != "move" and not reconverges(n)]
        return Parting(self._counterpart(ours, next(iter(later), first)), culprit)

    def has_same_results(self) -> bool:
        """In float64."""
        results = {(theirs, ours) for theirs in self.theirs.targets for ours in self.ours.targets}
        return any((theirs, ours) in results and distance <= FLOOR for theirs, ours, distance in self.matches)


def _rounding(value: Value) -> float:
    return epsilon(value.dtype) / 2 if "float" in value.dtype or "complex" in value.dtype else 0.0
