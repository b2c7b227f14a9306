"""From a wrong result to the lines that are at fault, and from those to the finding that names them.

A `Search` compares the traces and returns a `Divergence`: the first value on each side that the other side
does not compute. A value goes by its index in its trace. One result may be wrong for several reasons, so
`divergences` then puts torch's value in place of JAX's, and searches again. Take a block with two faults:

    h = gelu(x @ w)      # The first search ends here. `h` is replaced with torch's.
    y = layer_norm(h)    # The second search ends here, since `y` still differs.

`located` writes one such place into a finding, with what the trials have shown about it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable

from jaxgrad.parity._cause import fixes, operands, remedies
from jaxgrad.parity._cause.definitions import plain_definitions
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.repairs import Repairs
from jaxgrad.parity._cause.search import Divergence, OperandFault, Search
from jaxgrad.parity._cause.trace import WEIGHTS, Trace, ValueId
from jaxgrad.parity._cause.trials import Repair
from jaxgrad.parity._judge.finding import Finding, Location, with_hint
from jaxgrad.parity._judge.keys import Kind
from jaxgrad.parity._judge.tolerances import FLOOR, Locating

NOT_RECORDED = "the recording has no trace of torch's lines (record it again)"
UNTRACEABLE = "the port cannot be traced"
_ON_OPERANDS = {
    OperandFault.WHERE_MADE: (
        "JAX's line makes another array than torch uses. With torch's in its place, the next values agree."
    ),
    OperandFault.AT_ITS_USE: (
        "An operand of JAX's line differs from torch's, perhaps only in the order of its elements. With "
        "torch's in its place, the next values agree."
    ),
    OperandFault.INVERTED: "With the opposite of the mask that JAX's line uses, the next values agree.",
}


def unknown(finding: Finding, reason: str) -> Finding:
    finding = with_hint(finding, f"The line is unknown, since {reason}.")
    return dataclasses.replace(finding, may_hide_more=True)


def needs_real_values(finding: Finding) -> bool:
    return finding.question in ("precision", "value")


def further_fault(finding: Finding) -> Finding:
    """Return the finding for another fault on the way to the same result. It has no figures of its own."""
    detail = "This is a separate fault: the results still differ here when those above are corrected."
    return Finding(
        finding.name, finding.what, "fault", detail=detail, question="formula", kind=Kind.FURTHER_FAULT
    )


def _each_line_once(locations: Iterable[Location | None]) -> list[Location]:
    lines: dict[tuple[str, int], Location] = {}
    for at in filter(None, locations):
        lines.setdefault((at.file, at.line), at)
    return list(lines.values())


# Finding the places


def _as_one(search: Search, jax_trace: JaxTrace, first: Divergence, second: Divergence) -> Divergence | None:
    """Return one place for two that follow each other, if a single operation makes both."""
    if first.torch_id is None or second.torch_id is None or first.jax_id is None or second.jax_id is None:
        return None
    torch_values = search.torch_graph.values
    # One call may have several results, which JAX computes one by one.
    is_one_call = torch_values[first.torch_id].call_index == torch_values[second.torch_id].call_index
    if is_one_call and len(_each_line_once(map(jax_trace.location, (first.jax_id, second.jax_id)))) == 1:
        return first
    # What only JAX has at first is what only torch has later, if both apply the same mask.
    if (first.only_in, second.only_in) != ("JAX", "torch"):
        return None
    torch_masks = [index for index in second.suspects[0] if not torch_values[index].is_activation]
    same_masks_in_jax = itertools.chain(
        *(search.torch_graph.partners.get(index, ()) for index in torch_masks)
    )
    if set(first.suspects[1]).isdisjoint(same_masks_in_jax):
        return None
    return first._replace(torch_id=second.torch_id, only_in="", is_moved=True, is_tested=False, fix="")


def _masks_read_by(jax_trace: JaxTrace, jax_id: int) -> set[Hashable]:
    """Return their origins."""
    found = set()
    for index in jax_trace.values[jax_id].parents:
        while jax_trace.values[index].action == "move":
            index = jax_trace.values[index].parents[0]
        if jax_trace.values[index].dtype == "bool" and not jax_trace.values[index].is_activation:
            found.add(jax_trace.origin(index))
    return found - {None}


def _are_in_one_expression(jax_trace: JaxTrace, first: Divergence, second: Divergence) -> bool:
    """Return whether both are on one line, with no layer between them and no fix of its own for either."""
    if first.jax_id is None or second.jax_id is None or first.fix or second.fix:
        return False
    start, stop = sorted((first.jax_id, second.jax_id))
    between = (value for value in jax_trace.values[start : stop + 1] if value.is_activation)
    has_layer = any(jax_trace.values[x].sources == WEIGHTS for value in between for x in value.parents)
    return jax_trace.is_same_line(start, stop) and not has_layer


@dataclasses.dataclass
class _DistinctPlaces:
    """The places that the searches have found, without those that may only show an earlier fault again.

    Attributes:
        within: The distance up to which values were equal in the first search.
        origins: Of the JAX values that were blamed. One wrong table or helper shows in several places.
        suspected_origins: Of all JAX values among which the earlier faults lie.
        misordered_origins: Of the JAX values that may have torch's elements in a wrong order.
        has_doubts: A place was left out that could also be a fault of its own.
    """

    repairs: Repairs
    within: float
    found: list[Divergence] = dataclasses.field(default_factory=list)
    origins: set[Hashable] = dataclasses.field(default_factory=set)
    suspected_origins: set[Hashable] = dataclasses.field(default_factory=set)
    misordered_origins: set[Hashable] = dataclasses.field(default_factory=set)
    has_doubts: bool = False

    def add(self, search: Search, place: Divergence, repair: Repair | None) -> None:
        jax_trace = self.repairs.jax_trace
        if not self.found:
            self.found.append(place)
        elif (both := _as_one(search, jax_trace, self.found[-1], place)) is not None:
            self.found[-1] = both
        elif place.jax_id is None or jax_trace.origin(place.jax_id) in self.origins:
            pass
        elif (
            self._shares_with_earlier_fault(place)
            or self._may_come_from_earlier_fault(search, place)
            or self._reads_misordered_value(search, place.jax_id)
        ):
            self.has_doubts = True
        else:
            self.found.append(place)
        if place.jax_id is not None:
            self.origins.add(jax_trace.origin(place.jax_id))
        misordered = place.jax_id if place.is_reordered else place.operand
        if misordered is not None and jax_trace.origin(misordered) is not None:
            self.misordered_origins.add(jax_trace.origin(misordered))
        for index in place.suspects[1]:
            is_table = not jax_trace.values[index].sources
            if is_table:
                self.origins.add(jax_trace.origin(index))
        if repair is not None:  # It has cleared the values after it.
            before = search.jax_graph.region(repair.jax_id, max(search.within, FLOOR))
            activations = [x for x in before if jax_trace.values[x].is_activation]
            self.suspected_origins.update(
                map(jax_trace.origin, [*activations, place.jax_id or repair.jax_id])
            )
            self.suspected_origins.discard(None)

    def _shares_with_earlier_fault(self, place: Divergence) -> bool:
        """One wrong name or mask spoils each operation that reads it."""
        jax_trace = self.repairs.jax_trace
        assert place.jax_id is not None
        masks = _masks_read_by(jax_trace, place.jax_id)
        for earlier in self.found:
            if earlier.jax_id is not None and not masks.isdisjoint(_masks_read_by(jax_trace, earlier.jax_id)):
                return True
        return _are_in_one_expression(jax_trace, self.found[-1], place)

    def _reads_misordered_value(self, search: Search, jax_id: ValueId) -> bool:
        """Such a value still matches, and a residual connection carries it past the repair of its use."""
        unrepaired = search.jax_graph.ancestors([jax_id], lambda x: x not in self.repairs.replaced)
        return not self.misordered_origins.isdisjoint(map(self.repairs.jax_trace.origin, unrepaired))

    def _may_come_from_earlier_fault(self, search: Search, place: Divergence) -> bool:
        """Return whether code that is under suspicion has run since the sides last agreed closely.

        A fault recurs in each layer, and a later run may differ too little to be seen and repaired. What it
        leaves then shows at a line that is right.
        """
        clean = search.close_partners(min(self.within, search.within)) | self.repairs.replaced.keys()
        clean -= self.repairs.recurred
        start = [x for x in (place.jax_id, place.roots[1]) if x is not None and x not in clean]
        unclean = search.jax_graph.ancestors(start, lambda value_id: value_id not in clean)
        return not self.suspected_origins.isdisjoint(map(self.repairs.jax_trace.origin, unclean))


def _leaves_nothing_after_it(search: Search, place: Divergence) -> bool:
    """Return whether the place is the last operation, so that it can hide no other fault."""
    torch_root, jax_root = place.roots
    if torch_root is not None:
        return search.torch_graph.is_in_last_call(torch_root)
    return jax_root is not None and search.jax_graph.is_last(jax_root)


def tested(torch_trace: Trace, jax_trace: JaxTrace, search: Search, place: Divergence) -> Divergence:
    """Return the place with what trials show about it, without going on past it."""
    place, _ = Repairs(torch_trace, jax_trace).tested(search, place)
    return place._replace(may_hide_more=not _leaves_nothing_after_it(search, place))


def divergences(
    finding: Finding, torch_trace: Trace, jax_trace: JaxTrace, torch_result: int, jax_results: Collection[int]
) -> list[Divergence | None]:
    """Return where the traces diverge, and where they do so again once torch's values are put in place.

    `jax_trace` has been evaluated up to `jax_results`. The first is None if there is no such place.
    """
    result = torch_trace.values[torch_result]
    order = max(result.order, *(jax_trace.values[index].order for index in jax_results))

    # Repairs change the sketches, and other results are to be searched as they are.
    jax_trace = jax_trace.copy()

    def new_search() -> Search:
        return Search(torch_trace, jax_trace, [torch_result], jax_results, order)

    search = new_search()
    if finding.question == "precision" or (finding.question == "value" and search.has_same_results()):
        place = search.precision()
        if place is not None and 0 < finding.tolerance < finding.error:
            gain = finding.error / finding.tolerance
            place = remedies.with_exact_variance(jax_trace, place, list(jax_results), gain)
        return [place]
    is_same_shape = all(jax_trace.values[index].shape == result.shape for index in jax_results)
    place = search.formula(is_same_dtype=finding.question == "form" and is_same_shape)
    if place is None or finding.question != "formula":
        return [place]
    return [*_past_each_fault(Repairs(torch_trace, jax_trace), search, place, new_search)]


def _past_each_fault(
    repairs: Repairs, search: Search, first: Divergence, new_search: Callable[[], Search]
) -> list[Divergence]:
    """Repair the place that `search` has found and search again, until the results agree."""
    places = _DistinctPlaces(repairs, search.within)
    place: Divergence | None = first
    is_settled = False
    for _ in range(Locating.MOST_FAULTS):
        # If a replaced value is a suspect again, its repair has only seemed to work.
        if place is None or not repairs.replaced.keys().isdisjoint(place.suspects[1]):
            break
        place, repair = repairs.tested(search, place)
        places.add(search, place, repair)
        is_settled = _leaves_nothing_after_it(search, place)
        if is_settled or repair is None or place.roots[1] is None:
            break
        is_settled = not repairs.go_on(search, place.roots[1], repair)
        if not is_settled:
            search = new_search()
            is_settled = search.has_same_results()
        if is_settled:
            break
        place = search.formula(has_wrong_results=False)
    *earlier, last = places.found
    return [*earlier, last._replace(may_hide_more=places.has_doubts or not is_settled)]


# Writing a place into a finding


def _torch_location(torch_trace: Trace, index: int | None) -> Location | None:
    if index is None or not torch_trace.values[index].has_call:
        return None
    call = torch_trace.calls[torch_trace.values[index].call_index]
    return call.location and dataclasses.replace(call.location, arguments=fixes.arguments_of(call))


def _without_operations(lines: list[Location], place: Divergence) -> list[Location]:
    traced = {(at.file, at.line) for at in place.operand_lines}
    return [at for at in lines if (at.file, at.line) not in traced]


def _jax_suspects(jax_trace: JaxTrace, place: Divergence) -> list[Location]:
    """A wrong argument comes from a caller, or from a value that agrees with another one of torch's."""
    indices = [index for index in (place.jax_id, *place.suspects[1]) if index is not None]
    inside = _each_line_once(map(jax_trace.location, indices))
    defining = [] if place.fix or not inside else _without_operations(plain_definitions(inside[0]), place)
    # If an operation is there twice, either may be the one too many.
    if place.is_tested and len(inside) == 1 and place.only_in != "JAX":
        return _each_line_once([*inside, *defining, *jax_trace.callers(indices[0])[1:2]])
    around: list[Location | None] = []
    further_out: list[Location | None] = []
    for index in (place.jax_id, place.roots[1]):
        if index is not None:
            callers = jax_trace.callers(index)  # The first is the value's own line.
            around += callers[1:2]
            further_out += callers[2:]
    around += map(jax_trace.location, place.border)
    # The list is cut off, so the best of each group comes before the rest of any.
    ranked = [*inside[:3], *place.operand_lines[:3], *defining[:2], *inside[3:5], *around[:3]]
    ranked += [*inside[5:], *around[3:], *further_out]
    return _each_line_once(ranked)[: Locating.SUSPECTS]


def _jax_location(jax_trace: JaxTrace, place: Divergence) -> Location | None:
    if place.jax_id is None:
        return None
    if place.likelier_line is not None:
        return place.likelier_line
    if place.is_at_a_stop and place.only_in == "torch":
        # The stop belongs into the function that hands the value on, and not into a helper that makes it.
        for other in [x for x in place.suspects[1] if x != place.jax_id][:1]:
            return operands.line_in(jax_trace, place.jax_id, other)
    return jax_trace.location(place.jax_id)


def _torch_suspects(torch_trace: Trace, place: Divergence) -> list[Location]:
    locations = [_torch_location(torch_trace, index) for index in (place.torch_id, *place.suspects[0])]
    return _each_line_once(locations)[: Locating.SUSPECTS]


def _what_differs(torch_trace: Trace, jax_trace: JaxTrace, place: Divergence) -> str:
    """Say what only one side has there, if anything."""
    if place.factor is not None:
        factor = f"{place.factor:.6g}"
        return f"From this line on, JAX's values are torch's times {factor}."
    if place.is_broadcast and place.jax_id is not None:
        shape = jax_trace.values[place.jax_id].shape
        return f"JAX broadcasts a row and a column to the shape {shape} here. torch has only its diagonal."
    if place.is_nan:
        return "The NaN in JAX's loss is made at this line."
    if place.is_reordered:
        return "At this line JAX has torch's numbers in another order."
    if place.operand_fault is not None:
        return _ON_OPERANDS[place.operand_fault]
    if place.is_moved:
        return "JAX applies this mask earlier than torch does."
    if place.only_in == "torch" and place.torch_id is not None:
        value = torch_trace.values[place.torch_id]
    elif place.only_in == "JAX" and place.jax_id is not None:
        value = jax_trace.values[place.jax_id]
    else:
        return ""
    if value.action == "stop" and place.only_in == "torch":
        return "Only torch cuts the gradient off here, as `detach` and `no_grad` do."
    if value.action == "stop":
        return "Only JAX cuts the gradient off here: it stops it, or computes this value outside `grad`."
    if value.order:  # Each side writes its backward pass in its own way.
        return ""
    other = "JAX" if place.only_in == "torch" else "torch"
    return f"Only {place.only_in} has this operation. The line in {other} is the nearest one."


def _with_hints_and_fix(
    finding: Finding, torch_trace: Trace, jax_trace: JaxTrace, place: Divergence
) -> Finding:
    finding = with_hint(finding, _what_differs(torch_trace, jax_trace, place))
    finding = dataclasses.replace(finding, fix=place.fix, may_hide_more=place.may_hide_more)
    if place.torch_id is None or place.jax_id is None:
        return finding
    torch_value = torch_trace.values[place.torch_id]
    jax_value = jax_trace.values[place.jax_id]
    if jax_value.order or torch_value.order:
        finding = with_hint(finding, "The results first differ in the backward pass.")
    if finding.question != "formula" and torch_value.dtype != jax_value.dtype and not place.fix:
        # The float64 run is the port without that dtype, and has agreed with torch.
        finding = with_hint(finding, f"torch has {torch_value.dtype} there, and JAX {jax_value.dtype}.")
        return dataclasses.replace(finding, fix=fixes.cast(torch_value.dtype))
    return finding


def located(finding: Finding, torch_trace: Trace, jax_trace: JaxTrace, place: Divergence | None) -> Finding:
    """Return the finding with the lines of this place, or with the reason why it has none."""
    if place is None:
        return unknown(
            finding, "the difference grows from rounding errors, with no single step that makes it"
        )
    jax_at = _jax_location(jax_trace, place)
    torch_at = _torch_location(torch_trace, place.torch_id)
    if jax_at is None and torch_at is None:
        return unknown(finding, "neither side has an operation that makes it")
    in_jax = _each_line_once([jax_at, *_jax_suspects(jax_trace, place)])[: Locating.SUSPECTS]
    suspects = (*in_jax, *_torch_suspects(torch_trace, place))
    finding = dataclasses.replace(finding, torch_at=torch_at, jax_at=jax_at, suspects=suspects, advice="")
    return _with_hints_and_fix(finding, torch_trace, jax_trace, place)
