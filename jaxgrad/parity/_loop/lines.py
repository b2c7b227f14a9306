"""The line at which one phase of a training step goes wrong.

The user's step returns neither its loss nor its gradients, so nothing marks them in its trace. The loss is
taken to be a differentiated scalar that no other is computed from, and the gradients to be the last values of
the backward pass. The search goes back from the losses first, and from the gradients if those agree. If the
gradients agree too, the fault comes after the backward pass, as in the clipping, and no line is named.

A *phase* is a step of one of torch's optimizers, with the passes before it. One JAX step may hold several,
such as a critic's update and then an actor's. Only the losses of the phase at hand are searched, with their
gradients.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._cause import explain, matching, sketches
from jaxgrad.parity._cause.elements import Elements
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.narrowing import narrowed
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import INPUTS, WEIGHTS, Trace, Value
from jaxgrad.parity._float64.interpreter import WideAndReal
from jaxgrad.parity._judge.finding import Finding, with_hint
from jaxgrad.parity._judge.keys import Kind
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN, Explaining, Locating
from jaxgrad.parity._loop.causes import is_loss_scale


def _scalar(trace: Trace, index: int) -> float:
    """Return the value of a scalar, which its sketch holds."""
    sketch = trace.values[index].sketch
    return math.nan if sketch is None else float(sketch.statistics[-1])


def _last_of(trace: Trace, indices: Iterable[int]) -> list[int]:
    """Return the values that none of the others is computed from."""
    chosen = set(indices)
    used: set[int] = set()
    for index in reversed(range(len(trace.values))):
        if index in chosen or index in used:
            used.update(trace.values[index].parents)
    return sorted(chosen - used)


def _float_scalars(jax_trace: JaxTrace) -> list[int]:
    scalars = []
    for index, value in enumerate(jax_trace.values):
        is_computed = value.is_activation and bool(value.parents)  # A batch may hold scalars too.
        if is_computed and not value.order and not value.shape and value.is_float:
            scalars.append(index)
    return scalars


def _data_of(trace: Trace) -> list[Value]:
    """Return the values at which the data comes into a trace."""
    data = []
    for value in trace.values:
        if value.sketch is None or value.sketch.is_constant or value.sources in (0, WEIGHTS) or value.order:
            continue
        if not any(trace.values[parent].sources for parent in value.parents):
            data.append(value)
    return data


def _share_the_data(trace: Trace, other: Trace) -> None:
    """Mark a value as input data in one trace if it is that in the other.

    torch's marks only the model's arguments, and JAX's only the batch. A reward is no argument, and a
    replay buffer is no batch.
    """
    data = _data_of(other)
    for value in trace.values:
        if value.sketch is None or value.is_activation:
            continue
        for known in data:
            assert known.sketch is not None
            if known.size == value.size and sketches.distance(known.sketch, value.sketch) <= FLOOR:
                value.sources |= known.sources & INPUTS
    trace.inherit_sources()


def _note_rounded_data(torch_trace: Trace) -> None:
    """What the loop computes without its model, as in a target network, keeps its real dtype's rounding."""
    for index, value in enumerate(torch_trace.values):
        is_computed = value.has_call and value.action not in ("move", "stop") and value.is_distinctive
        is_rounded = is_computed and not value.error and value.dtype != "float64" and not value.order
        if is_rounded or not torch_trace.rounded.isdisjoint(value.parents):
            torch_trace.rounded.add(index)


def _latest_updates(jax_trace: JaxTrace) -> list[int]:
    """Return for each value the latest weight that it comes from and that this step has changed, or -1."""
    latest: list[int] = []
    for index, value in enumerate(jax_trace.values):
        own = index if index in jax_trace.updated else -1
        latest.append(max([own, *(latest[parent] for parent in value.parents)]))
    return latest


def _reads_an_update(jax_trace: JaxTrace, place: Divergence) -> bool:
    _, root = place.roots
    if root is None:
        return False
    latest_updates = _latest_updates(jax_trace)
    weights = [x for x in jax_trace.values[root].parents if not jax_trace.values[x].is_activation]
    return any(latest_updates[x] >= 0 for x in weights)


def _of_this_phase(torch_trace: Trace, jax_trace: JaxTrace, is_cut_off: bool) -> tuple[list[int], list[int]]:
    """Return JAX's possible losses, and its gradients, without those that belong to other phases."""
    scalars = _float_scalars(jax_trace)
    gradients = _last_of(jax_trace, jax_trace.in_backward_pass)
    differentiated = list(filter(jax_trace.is_differentiated, scalars))
    # A loss whose gradient is cut off looks like a metric.
    with_gradients = [] if is_cut_off else _without_metrics(jax_trace, differentiated)
    all_losses = _last_of(jax_trace, with_gradients or differentiated or scalars)
    # The losses of micro-batches come from the same code and the same weights.
    latest_updates = _latest_updates(jax_trace)
    by_code: dict[Hashable, list[int]] = {}
    for loss in all_losses:
        by_code.setdefault((jax_trace.origin(loss), latest_updates[loss]), []).append(loss)
    if len(by_code) <= 1 or not differentiated:
        return all_losses, gradients

    losses = _losses_with_evidence(torch_trace, jax_trace, list(by_code.values())) or all_losses
    own_gradients = _gradients_of(losses, all_losses, gradients)
    return losses, own_gradients if own_gradients or is_cut_off else gradients


def _without_metrics(jax_trace: JaxTrace, scalars: list[int]) -> list[int]:
    """Leave out what a loss function only returns beside its loss. The backward pass has nothing of that."""
    transposed = set(map(jax_trace.expression, jax_trace.in_backward_pass))
    kept: set[int] = set()
    for index in scalars:
        value = jax_trace.values[index]
        # The gradient of a sum or of a difference may take no operation of its own.
        only_adds = value.action == "move" or jax_trace.primitive(index) in ("add", "sub")
        if jax_trace.expression(index) in transposed or (only_adds and not kept.isdisjoint(value.parents)):
            kept.add(index)
    return sorted(kept)


def _losses_with_evidence(torch_trace: Trace, jax_trace: JaxTrace, groups: list[list[int]]) -> list[int]:
    """Return the groups of losses that have something of torch's loss which no other group has."""
    torch_graph = Graph(torch_trace.values, jax_trace.values, torch_trace.results.values(), 0)
    in_torchs_loss = set(torch_graph.relevant)
    partners: matching.Partners = {}
    for match in matching.possible_matches(torch_trace, jax_trace):
        value = jax_trace.values[match.jax_id]
        is_telling = value.is_distinctive and value.has_call and match.torch_id in in_torchs_loss
        if match.distance <= FLOOR and is_telling:
            partners.setdefault(match.jax_id, []).append(match.torch_id)
    # These are torch's values, since two phases may each compute the same one, as a GAN's fakes.
    evidence: list[set[int]] = []
    for group in groups:
        graph = Graph(jax_trace.values, torch_trace.values, group, 0, partners)
        evidence.append(graph.partners_of(filter(graph.is_candidate, graph.relevant)))
    losses = []
    for group, own in zip(groups, evidence, strict=True):
        if own.difference(*(other for other in evidence if other is not own)):
            losses += group
    return sorted(losses)


def _gradients_of(losses: list[int], all_losses: list[int], gradients: list[int]) -> list[int]:
    """A backward pass comes after its loss, and before the loss of the next phase."""
    later = [x for x in all_losses if x > losses[-1] and _has_between(gradients, losses[-1], x)]
    end = min(later, default=math.inf)
    return [x for x in gradients if losses[0] < x < end]


def _has_between(indices: list[int], start: int, stop: int) -> bool:
    return any(start < index < stop for index in indices)


def _stop_at_the_edge_of_grad(torch_trace: Trace, jax_trace: JaxTrace) -> None:
    """What is computed outside `grad` and used inside is as good as behind a `stop_gradient`."""
    matches = matching.possible_matches(torch_trace, jax_trace)
    matched = {match.jax_id for match in matches if match.distance <= FLOOR}
    for index, value in enumerate(jax_trace.values):
        if value.order or not jax_trace.is_differentiated(index):
            continue
        for parent in matched.intersection(value.parents):
            operand = jax_trace.values[parent]
            if operand.is_activation and operand.parents and not jax_trace.is_differentiated(parent):
                operand.action = "stop"


def _factors_to_torch(torch_trace: Trace, gradient: Value) -> list[float] | None:
    """Return each factor by which it is a gradient of torch's. None if torch has none of its size."""
    assert gradient.sketch is not None
    alike = [x.sketch for x in torch_trace.values if x.order and x.size == gradient.size and x.sketch]
    factors = []
    for sketch in alike:
        factor = gradient.sketch.rms / (sketch.rms or math.inf)
        if sketches.distances(factor * sketch.statistics, gradient.sketch.statistics) <= MARGIN * FLOOR:
            factors.append(factor)
    return factors if alike else None


def _common_factors(torch_trace: Trace, jax_trace: JaxTrace, jax_gradients: list[int]) -> list[float]:
    """Return each number by which all of JAX's gradients are torch's. Mostly there is one, or none."""
    gradients = {x: sketch.rms for x in jax_gradients if (sketch := jax_trace.values[x].sketch)}
    faint = Explaining.FAINT * max(gradients.values(), default=0)
    common = None
    for index, size in gradients.items():
        factors = _factors_to_torch(torch_trace, jax_trace.values[index]) if size > faint else None
        if factors is not None:
            common = [x for x in factors if common is None or np.isclose(x, common, MARGIN * FLOOR, 0).any()]
    return common or []


def _unscaled(trace: Trace, loss: int) -> int:
    """Return the loss before a loss scaler multiplied it."""
    for parent in trace.values[loss].parents:
        before = _scalar(trace, parent)
        if trace.values[parent].is_activation and before and is_loss_scale(_scalar(trace, loss) / before):
            return parent
    return loss


def _add_total(trace: Trace, losses: list[int]) -> int:
    """Add a value for the sum of the losses, which accumulation never computes, and return its index."""
    total = np.array(sum(_scalar(trace, loss) for loss in losses))
    sketch = sketches.sketch(total, sketches.in_order(total))
    return trace.add(
        dataclasses.replace(trace.values[losses[-1]], parents=tuple(losses), action="sum", sketch=sketch)
    )


class Symptom(NamedTuple):
    """What the step's results show about the gradients, as the optimizer gets them.

    Attributes:
        has_factor: Returns whether they are torch's times this number, before any clipping.
        is_cut_off: That of the wrong parameter is zero in JAX.
        torch_norm: That of all gradients which torch's optimizer steps, before any clipping.
        is_stepped_before: An earlier phase of the same step has changed that parameter too.
    """

    has_factor: Callable[[float], bool]
    is_cut_off: bool
    torch_norm: float
    is_stepped_before: bool


@dataclasses.dataclass(frozen=True)
class _Traces:
    """Those of one phase, with the indices of their losses. torch has one for each micro-batch.

    Attributes:
        gradient_factors: The `_common_factors` of the gradients, as the backward passes leave them.
    """

    torch: Trace
    jax: JaxTrace
    torch_losses: list[int]
    jax_losses: list[int]
    gradient_factors: list[float]

    @property
    def expected(self) -> float:
        return sum(_scalar(self.torch, loss) for loss in self.torch_losses)

    @property
    def actual(self) -> float:
        """NaN if the step differentiates other scalars too, since their sum then means nothing."""
        if len(self.jax_losses) not in (1, len(self.torch_losses)):
            return math.nan
        return sum(_scalar(self.jax, loss) for loss in self.jax_losses)

    def _agree_with_torchs(self, losses: Sequence[float]) -> bool:
        """Return whether one of these values of JAX's losses is torch's, or else their sum is."""
        candidates = [*losses, sum(losses)] if len(losses) == len(self.torch_losses) else losses
        is_rounded = not self.torch.rounded.isdisjoint(self.torch_losses)
        tolerance = FLOOR if is_rounded else FLOOR / MARGIN
        # The terms of a loss may nearly cancel, and their rounding does not.
        terms = [self.torch.values[x] for loss in self.torch_losses for x in self.torch.values[loss].parents]
        sizes = [x.sketch.statistics[sketches.MEAN_MAGNITUDE] for x in terms if x.sketch and x.is_activation]
        allowed = tolerance * max([abs(self.expected), *sizes])
        return any(abs(x - self.expected) <= allowed for x in candidates)

    @property
    def loss_factor(self) -> float | None:
        """JAX's loss over torch's, or None if that is unknown or nearly 1."""
        factor = self.actual / (self.expected or math.nan)
        return factor if abs(factor - 1) > Explaining.SAME_FACTOR else None

    def has_lasting_factor(self, symptom: Symptom) -> bool:
        """Return whether the two passes leave a factor on the gradients that is still there at the end."""
        factors = [x for x in self.gradient_factors if abs(x - 1) > Explaining.SAME_GRADIENT]
        return any(map(symptom.has_factor, filter(None, [self.loss_factor, *factors])))

    def may_lack_a_term(self, jax_gradients: list[int], symptom: Symptom) -> bool:
        """Return whether the norm of all gradients differs, though each of JAX's matches a value of torch's.

        Those values may be single terms of the sums that torch's gradients are.
        """
        values = [self.jax.values[index] for index in jax_gradients]
        if len(self.jax_losses) != 1 or not all(value.sketch for value in values):
            return False
        norm = math.sqrt(sum(x.size * x.sketch.rms**2 for x in values if x.sketch))
        expected = np.multiply(self.gradient_factors, symptom.torch_norm)
        return not np.isclose(norm, expected, Explaining.SAME_FACTOR, 0).any()

    def at_the_loss(self, finding: Finding, symptom: Symptom, elements: Elements) -> Finding | None:
        """Return the finding with its line, or None if the losses do not account for it."""
        if self._agree_with_torchs([_scalar(self.jax, loss) for loss in self.jax_losses]):
            return None
        search = Search(self.torch, self.jax, [_add_total(self.torch, self.torch_losses)], self.jax_losses, 0)
        place = search.formula(has_wrong_results=False)
        if place is None:
            return None
        if symptom.is_stepped_before and _reads_an_update(self.jax, place):
            return finding  # It is that earlier update which is wrong, and not the line that reads it.
        is_sum_against_mean = self._is_sum_against_mean(place)
        is_only_scaled = is_sum_against_mean or (
            bool(self.gradient_factors) and finding.kind is not Kind.LOSS
        )
        if is_only_scaled and self.loss_factor is not None and not self.has_lasting_factor(symptom):
            return None  # The port makes up for that factor later.
        is_comparable = is_sum_against_mean or len(self.jax_losses) == 1
        if is_comparable and finding.kind is not Kind.LOSS:  # Such a finding has both numbers already.
            losses = f"The loss is {self.expected:.9g} in torch, and {self.actual:.9g} in JAX."
            finding = with_hint(finding, losses)
        if is_sum_against_mean:
            cause = (
                f"The losses of the {len(self.torch_losses)} micro-batches agree: one side sums them, and "
                "the other takes their mean."
            )
            finding = with_hint(finding, cause)
            place = explain.tested(self.torch, self.jax, search, place)
        else:
            place = self._likeliest_place(search, place, elements)
        return explain.located(finding, self.torch, self.jax, place)

    def _likeliest_place(self, search: Search, place: Divergence, elements: Elements) -> Divergence:
        narrowing = narrowed(self.jax, elements, search, self._agree_with_torchs)
        origins = [x for x in map(elements.origin_of_nan, self.jax_losses) if x is not None]
        if narrowing is None and origins and math.isfinite(self.expected):
            # An earlier fault may have led to it, such as a wrong sign under a logarithm.
            place = place.suspecting_first([x for x in [place.jax_id] if x is not None])
            return place._replace(jax_id=origins[0], only_in="", factor=None, is_nan=True, may_hide_more=True)
        if narrowing is None:
            return explain.tested(self.torch, self.jax, search, place)
        place = explain.tested(self.torch, self.jax, *search.up_to(*narrowing))
        if place.fix:
            return place
        # The fault may lie as late as the value that had to be replaced.
        torch_suspects, jax_suspects = place.suspects
        return place._replace(suspects=(torch_suspects, [*jax_suspects, narrowing.jax_id]))

    def _is_sum_against_mean(self, place: Divergence) -> bool:
        """Return whether the losses differ by the number of micro-batches, and only from a scalar on."""
        count = len(self.torch_losses)
        if count == 1 or not np.isclose(self.loss_factor or 1, [count, 1 / count], FLOOR, 0).any():
            return False
        if place.torch_id is not None and self.torch.values[place.torch_id].shape:
            return False
        return place.jax_id is None or not self.jax.values[place.jax_id].shape

    def in_the_backward_pass(self, jax_gradients: list[int], is_scaled: bool) -> Divergence | None:
        """`is_scaled` says that one side has a factor on its loss, as from a loss scaler."""
        _stop_at_the_edge_of_grad(self.torch, self.jax)
        backward = [index for index, value in enumerate(self.torch.values) if value.order]
        search = Search(self.torch, self.jax, _last_of(self.torch, backward), jax_gradients, 1)
        place = search.formula(has_wrong_results=False, up_to_a_factor=is_scaled)
        if place is None or place.torch_id is None:
            return None
        if place.is_at_a_stop:
            return place._replace(may_hide_more=True)
        if place.only_in == "torch":
            return None
        # It is no fault that the sides add up their micro-batches in different places, or fuse their weights.
        torch_value = self.torch.values[place.torch_id]
        is_of_a_weight = any(x.sources == WEIGHTS and x.size == torch_value.size for x in self.torch.values)
        has_same_size = place.jax_id is not None and self.jax.values[place.jax_id].size == torch_value.size
        if torch_value.action == "sum" or (is_of_a_weight and not has_same_size):
            return None
        return explain.tested(self.torch, self.jax, search, place)


def line_in_phase(
    finding: Finding,
    torch_trace: Trace,
    earlier_traces: Sequence[Trace],
    jax_trace: JaxTrace,
    arguments: list[WideAndReal],
    symptom: Symptom,
) -> Finding | None:
    """Return the finding with what the traces show, or None if they show nothing.

    `earlier_traces` are of the phases before it in the same step, which may have computed its targets.
    """
    jax_trace = jax_trace.along_taken_branches(arguments, torch_trace)
    jax_trace.take_updates_for_weights()
    if not torch_trace.results or not _float_scalars(jax_trace):
        return None
    jax_trace.evaluate(arguments, jax_trace.in_backward_pass, largest=Locating.LARGEST_WATCHED)
    torch_trace.has_input_gradients = jax_trace.has_input_gradients = False
    for trace in (torch_trace, *earlier_traces):
        _note_rounded_data(trace)
        _share_the_data(trace, jax_trace)
    _share_the_data(jax_trace, torch_trace)
    with_earlier = torch_trace.with_values_of(earlier_traces)
    elements = Elements(with_earlier, jax_trace)
    in_rows = list(elements.matches_in_rows())
    jax_trace.contained += [match for match in in_rows if match[0] < len(torch_trace.values)]
    jax_losses, jax_gradients = _of_this_phase(torch_trace, jax_trace, symptom.is_cut_off)
    differentiated = list(torch_trace.results.values())
    torch_losses = [_unscaled(torch_trace, loss) for loss in differentiated]
    factors = [] if symptom.is_cut_off else _common_factors(torch_trace, jax_trace, jax_gradients)
    traces = _Traces(torch_trace, jax_trace, torch_losses, jax_losses, factors)
    if located := dataclasses.replace(traces, torch=with_earlier).at_the_loss(finding, symptom, elements):
        return located
    seem_right = bool(factors) and (traces.loss_factor is not None or not traces.has_lasting_factor(symptom))
    if seem_right and not traces.may_lack_a_term(jax_gradients, symptom):
        return None
    is_scaled = torch_losses != differentiated or traces.loss_factor is not None
    place = traces.in_the_backward_pass(jax_gradients, is_scaled)
    if place is None or (seem_right and not place.is_at_a_stop):
        return None
    return explain.located(finding, torch_trace, jax_trace, place)
