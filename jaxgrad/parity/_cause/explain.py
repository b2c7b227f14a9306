"""Putting the place where the sides part into a finding."""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable

from jaxgrad.parity._cause import fixes
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.repairs import Repairs
from jaxgrad.parity._cause.search import Parting, Search
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._judge.finding import Finding, Location, with_hint
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._memory import is_exhaustion

NOT_RECORDED = "the recording has no trace of torch's lines (record it again)"
_BEHIND = "With torch's values in place of the faults before it, the sides part here too."
UNTRACEABLE = "the port cannot be traced"


def unknown(finding: Finding, reason: str | Exception) -> Finding:
    if isinstance(reason, Exception) and is_exhaustion(reason):
        reason = "there was too little memory or disk space to look for it"
    elif isinstance(reason, Exception):
        first_line, _, _ = str(reason).partition("\n")
        reason = f"the search for it raised {type(reason).__name__}: {first_line}"
    return with_hint(finding, f"The line is unknown, since {reason}.")


def needs_real_values(finding: Finding) -> bool:
    return finding.question in ("precision", "value")


def _as_one(search: Search, ours: JaxTrace, first: Parting, second: Parting) -> Parting | None:
    """Return one place for two that follow each other, if a single operation makes both."""
    if first.theirs is None or second.theirs is None or first.ours is None or second.ours is None:
        return None
    theirs = search.theirs
    # One call may have several results, which JAX computes one by one.
    is_one_call = theirs.values[first.theirs].site == theirs.values[second.theirs].site
    if is_one_call and len(_each_line_once(map(ours.location, (first.ours, second.ours)))) == 1:
        return first
    # What only JAX has at first is what only torch has later, if both apply the same mask.
    masks = (theirs.partners.get(n, ()) for n in second.suspects[0] if not theirs.values[n].is_activation)
    is_one_mask = not set(first.suspects[1]).isdisjoint(itertools.chain(*masks))
    if (first.only_in, second.only_in) == ("JAX", "torch") and is_one_mask:
        return first._replace(theirs=second.theirs, only_in="", is_moved=True, is_tested=False)
    return None


def partings(
    finding: Finding, theirs: Trace, ours: JaxTrace, their_result: int, our_results: Collection[int]
) -> list[Parting | None]:
    """Return where the sides part, and where they do so again once torch's values are put in place.

    `ours` has been evaluated up to `our_results`. The first is None if there is no such place.
    """
    result = theirs.values[their_result]
    order = max(result.order, *(ours.values[number].order for number in our_results))
    search = Search(theirs, ours, [their_result], our_results, order)
    if finding.question == "precision" or (finding.question == "value" and search.has_same_results()):
        return [search.precision()]
    is_same_shape = all(ours.values[number].shape == result.shape for number in our_results)
    parting = search.formula(is_same_dtype=finding.question == "form" and is_same_shape)
    if parting is None or finding.question != "formula":
        return [parting]
    repairs = Repairs(theirs, ours)
    places: list[Parting] = []
    seen: set[Hashable] = set()
    earlier: set[int] = set()
    sketches = [value.sketch for value in ours.values]
    for _ in range(Locating.MOST_FAULTS):
        if not repairs.replaced.keys().isdisjoint(parting.suspects[1]):
            break  # The repair has only seemed to work.
        parting, repair = repairs.tested(search, parting)
        # One wrong table, or one wrong helper, shows in several places.
        is_new = parting.ours is not None and ours.origin(parting.ours) not in seen
        shared = [n for n in earlier.intersection(parting.suspects[1]) if ours.values[n].is_activation]
        if places and (both := _as_one(search, ours, places[-1], parting)):
            places[-1] = both
        elif not places or (is_new and not shared):
            places.append(parting)
        tables = [n for n in parting.suspects[1] if not ours.values[n].sources]
        seen.update(ours.origin(n) for n in (parting.ours, *tables) if n is not None)
        earlier.update(n for n in parting.suspects[1] if repair is None or n <= repair.ours)
        # Once the order of the elements is wrong, likeness no longer shows how to lay torch's value out.
        if repair is None or parting.roots[1] is None or parting.is_reordered:
            break
        repairs.go_on(search, parting.roots[1], repair)
        search = Search(theirs, ours, [their_result], our_results, order)
        if search.has_same_results() or (parting := search.formula(has_wrong_results=False)) is None:
            break
    for value, sketch in zip(ours.values, sketches, strict=True):  # Other results are searched as they are.
        value.sketch = sketch
    return [*places]


def _their_location(theirs: Trace, number: int | None) -> Location | None:
    if number is None or theirs.values[number].site < 0:
        return None
    call = theirs.calls[theirs.values[number].site]
    return call.location and dataclasses.replace(call.location, arguments=fixes.arguments_of(call))


def _each_line_once(locations: Iterable[Location | None]) -> list[Location]:
    lines: dict[tuple[str, int], Location] = {}
    for at in filter(None, locations):
        lines.setdefault((at.file, at.line), at)
    return list(lines.values())


def _our_suspects(ours: JaxTrace, parting: Parting) -> list[Location]:
    """A wrong argument comes from a caller, or from a value that agrees with another one of torch's."""
    numbers = [n for n in (parting.ours, *parting.suspects[1]) if n is not None]
    inside = _each_line_once(map(ours.location, numbers))
    if parting.is_tested and len(inside) == 1:
        return _each_line_once([*inside, *ours.callers(numbers[0])[1:2]])
    root = parting.roots[1]
    callers = [ours.callers(n)[1:] for n in (parting.ours, root) if n is not None]
    around = [*(own[0] for own in callers if own), *map(ours.location, parting.border)]
    further = [at for own in callers for at in own[1:]]
    return _each_line_once([*inside[:5], *around[:3], *inside[5:], *around[3:], *further])[
        : Locating.SUSPECTS
    ]


def _one_sided(theirs: Trace, ours: JaxTrace, parting: Parting) -> str:
    """Say what only one side has there, if anything."""
    if parting.factor is not None:
        return (
            f"From this line on, JAX's values are torch's times {parting.factor:.6g}: one side has a "
            f"factor more."
        )
    if parting.is_reordered:
        return "At this line JAX has torch's numbers in another order."
    if parting.is_moved:
        return "JAX applies this mask earlier than torch does."
    trace, number = (theirs, parting.theirs) if parting.only_in == "torch" else (ours, parting.ours)
    if not parting.only_in or number is None:
        return ""
    if trace.values[number].action == "stop":
        return f"Only {parting.only_in} cuts the gradient off here."
    return f"Only {parting.only_in} has this operation, and the other side's line is the nearest."


def located(finding: Finding, theirs: Trace, ours: JaxTrace, parting: Parting | None) -> Finding:
    if parting is None:
        return unknown(
            finding, "the difference grows from rounding errors, with no single step that makes it"
        )
    jax_at = None if parting.ours is None else ours.location(parting.ours)
    torch_at = _their_location(theirs, parting.theirs)
    if jax_at is None and torch_at is None:
        return unknown(finding, "neither side has an operation that makes it")
    fix = ""
    if parting.theirs is not None and torch_at is not None and parting.only_in != "JAX":
        fix = fixes.fix_for(theirs.calls[theirs.values[parting.theirs].site])
    finding = with_hint(finding, _one_sided(theirs, ours, parting))
    is_explained = parting.factor is not None or parting.is_moved
    if (root := parting.roots[1]) is not None and not ours.values[root].order and not is_explained:
        before = [n for n in parting.suspects[1] if n <= root and ours.values[n].is_activation]
        operands = (ours.values[parent] for number in before for parent in ours.values[number].parents)
        if any(x.dtype == "bool" and not x.is_activation for x in operands):
            finding = with_hint(finding, "A mask is applied on the way here: compare what True means in it.")
    if parting.ours is not None and parting.theirs is not None:
        their_value = theirs.values[parting.theirs]
        our_value = ours.values[parting.ours]
        if our_value.order or their_value.order:
            finding = with_hint(finding, "The sides part in the backward pass.")
        if finding.question != "formula" and their_value.dtype != our_value.dtype:
            finding = with_hint(finding, f"torch has {their_value.dtype} there, and JAX {our_value.dtype}.")
            fix = fixes.cast(their_value.dtype)
        elif finding.question == "precision":
            fix = ""
    in_torch = _each_line_once([torch_at, *(_their_location(theirs, n) for n in parting.suspects[0])])
    suspects = (*_our_suspects(ours, parting), *in_torch[: Locating.SUSPECTS])
    return dataclasses.replace(finding, torch_at=torch_at, jax_at=jax_at, fix=fix, suspects=suspects)


def behind(finding: Finding) -> Finding:
    """Return the finding for a further fault on the way to the same result. It has no figures of its own."""
    return Finding(finding.name, finding.what, "fault", detail=_BEHIND, question="formula")


def is_behind(finding: Finding) -> bool:
    return finding.detail.startswith(_BEHIND)
