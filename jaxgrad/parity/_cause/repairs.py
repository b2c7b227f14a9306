"""Testing where a fault lies by putting torch's value in place of JAX's, and going on past it.

If the sides agree again after that, the fault lies before that value, and the next one can be looked for.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Parting, Search, Side
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.partners import Layout, layouts
from jaxgrad.parity._judge.tolerances import Locating


class Repair(NamedTuple):
    """torch's value, in the layout of the value of JAX's that it replaces."""

    theirs: int
    ours: int
    array: np.ndarray
    likeness: float
    layout: Layout | None


def _in_layout(
    theirs: np.ndarray, ours: np.ndarray, tested: Layout | None = None
) -> tuple[float, np.ndarray, Layout | None]:
    """Return the correlation of the two, a view of torch's array in JAX's order of elements, and its layout.

    The `tested` layout is taken if it fits, since a wrong one can correlate better by chance.
    """
    best: tuple[float, np.ndarray, Layout | None] = 0.0, theirs, None
    fitting = list(layouts(theirs.shape, ours.shape))
    positions = np.random.default_rng(0).integers(ours.size, size=4096)
    own = np.clip(np.nan_to_num(ours.flat[positions]), -Locating.MASKED, Locating.MASKED)
    for layout in [x for x in fitting if x == tested] or fitting:
        arranged = theirs.reshape(layout.shape).transpose(layout.axes)
        other = np.clip(np.nan_to_num(arranged.flat[positions]), -Locating.MASKED, Locating.MASKED)
        with np.errstate(all="ignore"):
            likeness = abs(np.corrcoef(own, other)[0, 1])
        if likeness > best[0]:
            best = likeness, arranged, layout
    return best


def _candidates(side: Side, root: int | None) -> list[int]:
    """Return the first values from the root on. A rearranged value would only repeat its operand."""
    if root is None:
        return []
    numbers = (n for n in side.below(root) if side.is_candidate(n) and "float" in side.values[n].dtype)
    computed = [n for n in numbers if n == root or side.values[n].action != "move"]
    return [n for n in computed if side.size(n) > 1][: Locating.CANDIDATES]


def _their_origins(trace: Trace) -> list[Hashable]:
    """Return what is equal for the values that one call of torch makes each time its line runs."""
    origins: list[Hashable] = []
    counts: dict[int, int] = {}
    for value in trace.values:
        counts[value.site] = counts.get(value.site, 0) + 1
        at = trace.calls[value.site].location if value.site >= 0 else None
        origins.append(at and (at.file, at.line, at.operation, counts[value.site]))
    return origins


class _Trial(NamedTuple):
    """What the repairs of one fault are tried on.

    Attributes:
        window: The values that follow JAX's root.
        arrays: Those of JAX's values that may be replaced.
        known: Those that the window is computed from.
    """

    search: Search
    window: list[int]
    arrays: dict[int, Any]
    known: dict[int, Any]


class _Rule(NamedTuple):
    """A repair that has worked, to be made again wherever its fault comes again, as in each layer.

    Attributes:
        start: The origin of JAX's root.
        end: That of the value that is replaced.
        depth: How many operations lie between that and the last values that agree.
        arrays: torch's values that may replace it.
        layout: That in which the repair has worked.
    """

    start: Hashable
    end: Hashable
    depth: int
    arrays: dict[int, Any]
    layout: Layout | None


@dataclasses.dataclass
class Repairs:
    """Those that have been made in one pair of traces."""

    theirs: Trace
    ours: JaxTrace
    rules: list[_Rule] = dataclasses.field(default_factory=list)
    replaced: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        telling = [
            x.sketch.numbers
            for x in self.theirs.values
            if x.is_activation and x.sketch and x.sketch.is_telling
        ]
        self._rows = np.reshape(telling, (-1, sketches.LENGTH))

    def _is_torchs(self, sketch: sketches.Sketch | None, within: float) -> bool:
        if sketch is None or not sketch.is_telling:
            return False
        return bool((sketches.distances(self._rows, sketch.numbers) <= within).any())

    def _works(self, trial: _Trial, repair: Repair) -> bool:
        """Return whether one of the next values comes to agree with torch's through this repair."""
        search, window, _, known = trial
        side = search.ours
        after = set(side.below(repair.ours)) - {repair.ours}
        later = [n for n in window if n in after and side.is_candidate(n) and n not in side.partners]
        later = [n for n in later if side.values[n].action != "move"][: Locating.CANDIDATES]
        given = {n: x for n, x in known.items() if n not in after} | {repair.ours: repair.array}
        own = self.ours.sketch_of(repair.array)
        for _, array in self.ours.continued(given, later):
            sketch = self.ours.sketch_of(array)
            # Adding a bias of zeros, or dropping nothing, shows nothing.
            is_new = own and sketch and sketches.distances(own.numbers, sketch.numbers) > search.within
            if is_new and self._is_torchs(sketch, search.within):
                return True
        return False

    def _trials(self, theirs: dict[int, Any], ours: dict[int, Any], numbers: list[int]) -> Iterator[Repair]:
        """Yield the repairs of these values. The smallest changes, nearest to the fault, come first."""
        likenesses = {}
        for number in numbers:
            own = np.asarray(ours[number])
            for other, array in theirs.items():
                if array.size == own.size:
                    likenesses[other, number], _, _ = _in_layout(np.asarray(array), own)
        for other, number in sorted(likenesses, key=lambda pair: (-round(likenesses[pair], 9), pair)):
            likeness, arranged, layout = _in_layout(np.asarray(theirs[other]), np.asarray(ours[number]))
            yield Repair(other, number, arranged.reshape(ours[number].shape), likeness, layout)

    def _earliest(self, trial: _Trial, theirs: dict[int, Any], candidates: list[int]) -> Repair | None:
        """Return the earliest repair that works. Once one does, only earlier ones are tried."""
        best = None
        tried = set()
        for _ in range(Locating.TRIALS):
            untried = (x for x in self._trials(theirs, trial.arrays, candidates) if x[:2] not in tried)
            if (repair := next(untried, None)) is None:
                break
            tried.add(repair[:2])
            if self._works(trial, repair):
                best = repair
                candidates = [number for number in candidates if number < repair.ours]
                theirs = {number: x for number, x in theirs.items() if number <= repair.theirs}
            elif best is not None:
                break
        return best

    def _slightest(self, trial: _Trial, theirs: dict[int, Any], candidates: list[int]) -> Repair | None:
        """Return a repair that hardly changes its value. None can be confirmed if a fault follows at once."""
        repair = next(self._trials(theirs, trial.arrays, candidates), None)
        if repair is None or repair.likeness < Locating.NEARLY_EQUAL:
            return None
        first, second = self.theirs.values[repair.theirs].sketch, self.ours.values[repair.ours].sketch
        is_near = first and second and sketches.distances(first.numbers, second.numbers) < Locating.UNRELATED
        return repair if is_near else None

    def tested(self, search: Search, parting: Parting) -> tuple[Parting, Repair | None]:
        """Return the parting with what the trials have shown, and the repair after which to go on."""
        their_root, our_root = parting.roots
        if self.theirs.fetch is None or their_root is None or our_root is None or search.ours.order:
            return parting, None
        their_operands = search.theirs.fed_by(their_root)
        our_operands = sorted(search.ours.fed_by(our_root))
        candidates = _candidates(search.ours, our_root)
        window = search.ours.below(our_root)[: Locating.WINDOW]
        inputs = {parent for n in window for parent in self.ours.values[n].parents} - set(window)
        inputs = {n for n in inputs if self.ours.values[n].is_activation}
        ours = self.ours.arrays({*inputs, *candidates, *our_operands}, self.replaced)
        theirs = self.theirs.fetch([*their_operands, *_candidates(search.theirs, their_root)])
        theirs = {n: x for n, x in theirs.items() if x.dtype == float}
        trial = _Trial(search, window, ours, self.replaced | {n: ours[n] for n in inputs})
        if (repair := self._earliest(trial, theirs, candidates)) is not None:
            in_torch = {partner for n in our_operands for partner in search.ours.partners.get(n, ())}
            is_alike = len(our_operands) == len(their_operands) and in_torch >= their_operands
            parting = search.parting(their_root, our_root, end=repair.ours)._replace(is_tested=is_alike)
            # Values that are hardly alike do not show how to lay out torch's.
            repair = repair if repair.likeness > Locating.CORRELATED else None
        else:
            repair = self._slightest(trial, theirs, candidates)

        def works(others: dict[int, Any], numbers: list[int]) -> Repair | None:
            trials = itertools.islice(self._trials(others, ours, numbers), 2)
            return next((x for x in trials if self._works(trial, x)), None)

        # If the sides agree again once torch's operand stands for JAX's result, only JAX has the operation.
        if works({n: x for n, x in theirs.items() if n in their_operands}, candidates):
            return parting._replace(only_in="JAX", factor=None), repair
        # If JAX's operation is right once its operand is torch's next value, only torch has the one between.
        computed = {n: x for n, x in theirs.items() if n not in their_operands}
        missing = works(computed, [n for n in our_operands if ours[n].dtype == float])
        # A mask that hides too little passes that test too.
        operands = (self.ours.values[n] for n in self.ours.values[our_root].parents)
        if missing and not any(x.sketch and x.size > 1 and not x.is_activation for x in operands):
            suspects = parting.suspects[0], [missing.ours, *parting.suspects[1]]
            parting = parting._replace(
                theirs=missing.theirs, only_in="torch", suspects=suspects, is_tested=False
            )
        return parting, repair

    def go_on(self, search: Search, root: int, repair: Repair) -> None:
        """Make the repair, and the same one wherever the fault comes again. The values are sketched anew."""
        assert self.theirs.fetch is not None
        origins = _their_origins(self.theirs)
        alike = [n for n, x in enumerate(origins) if n >= repair.theirs and x == origins[repair.theirs]]
        depths: dict[int, int] = {}
        for number in search.ours.relevant:
            depths[number] = 0 if number in search.ours.partners else self._depth(number, depths)
        arrays = self.theirs.fetch(alike) if len(alike) > 1 else {}
        arrays.pop(repair.theirs, None)
        start, end = self.ours.origin(root), self.ours.origin(repair.ours)
        self.rules.append(_Rule(start, end, depths[repair.ours], arrays, repair.layout))
        self.replaced[repair.ours] = repair.array
        reconverges = search.ours.reconverges_at(search.ours.partners)
        depths = {}
        # For each value that does not agree, the origins of those that it comes from since they last did.
        paths: dict[int, set[Hashable]] = {}

        def replace(number: int, array: Any) -> np.ndarray | None:
            value = self.ours.values[number]
            if number in self.replaced:
                return np.asarray(self.replaced[number])
            # A value that has reconverged is right, even if torch has none like it.
            if not value.is_activation or reconverges(number) or self._is_torchs(value.sketch, search.within):
                return None
            depths[number] = self._depth(number, depths)
            origin = self.ours.origin(number)
            paths[number] = {origin}.union(*(paths.get(parent, ()) for parent in value.parents))
            for rule in self.rules:
                if rule.end == origin and rule.start in paths[number] and depths[number] <= rule.depth:
                    own = np.asarray(array)
                    options = {
                        n: _in_layout(np.asarray(x), own, rule.layout)
                        for n, x in rule.arrays.items()
                        if x.size == own.size
                    }
                    chosen = max(options, key=lambda n: options[n][0], default=None)
                    if chosen is not None and options[chosen][0] > Locating.CORRELATED:
                        del rule.arrays[chosen], depths[number], paths[number]
                        arranged = options[chosen][1].reshape(own.shape)
                        self.replaced[number] = self.ours.program.stepwise().disk.keep(arranged)
                        return arranged
            return None

        self.ours.sketch_again(replace)

    def _depth(self, number: int, depths: dict[int, int]) -> int:
        value = self.ours.values[number]
        return int(value.is_activation) * (1 + max((depths.get(n, 0) for n in value.parents), default=0))
