"""The line at which one phase of a training step goes wrong.

The user's step returns neither its loss nor its gradients, so nothing marks them in its trace. The loss is
taken to be a float scalar that no other is computed from, and the gradients to be the last values of the
backward pass. The search goes back from the losses first, and from the gradients if those agree.

One JAX step may hold several of torch's phases, such as a critic's update and then an actor's. Only the
losses of the phase at hand are searched, with their gradients.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable

import numpy as np

from jaxgrad.parity._cause import explain, matching, sketches
from jaxgrad.parity._cause.graph import Graph
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Divergence, Search
from jaxgrad.parity._cause.trace import INPUTS, WEIGHTS, Trace, Value
from jaxgrad.parity._float64.interpreter import WideAndReal
from jaxgrad.parity._judge.finding import Finding, with_hint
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
    """Take for data in one trace all that is data in the other.

    torch knows only the model's arguments for data, and JAX only the batch. A reward is no argument, and a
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


def _of_this_phase(torch_trace: Trace, jax_trace: JaxTrace) -> tuple[list[int], list[int]]:
    """Return JAX's possible losses, and its gradients, without those that belong to other phases."""
    scalars = _float_scalars(jax_trace)
    gradients = _last_of(jax_trace, jax_trace.in_backward_pass)
    differentiated = _last_of(jax_trace, filter(jax_trace.is_differentiated, scalars))
    by_code: dict[Hashable, list[int]] = {}  # The losses of micro-batches come from the same code.
    for loss in differentiated:
        by_code.setdefault(jax_trace.origin(loss), []).append(loss)
    if len(by_code) <= 1:
        return _last_of(jax_trace, scalars), gradients

    losses = _losses_with_evidence(torch_trace, jax_trace, list(by_code.values())) or differentiated
    return losses, _gradients_of(losses, differentiated, gradients) or gradients


def _losses_with_evidence(torch_trace: Trace, jax_trace: JaxTrace, groups: list[list[int]]) -> list[int]:
    """Return the groups of losses for which torch has computed something that goes into no other group."""
    matched = set()
    for match in matching.possible_matches(torch_trace, jax_trace):
        value = jax_trace.values[match.jax_id]
        if match.distance <= FLOOR and value.is_distinctive and value.has_call:
            matched.add(match.jax_id)
    evidence = []
    for group in groups:
        graph = Graph(jax_trace.values, torch_trace.values, group, 0)
        evidence.append(set(filter(graph.is_candidate, matched.intersection(graph.relevant))))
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


def _stop_at_the_edge_of_grad(jax_trace: JaxTrace) -> None:
    """What is computed outside `grad` and used inside is as good as behind a `stop_gradient`."""
    for index, value in enumerate(jax_trace.values):
        if value.order or not jax_trace.is_differentiated(index):
            continue
        for parent in value.parents:
            operand = jax_trace.values[parent]
            if operand.is_activation and operand.parents and not jax_trace.is_differentiated(parent):
                operand.action = "stop"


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


@dataclasses.dataclass(frozen=True)
class _Traces:
    """Those of one phase, with the indices of their losses. torch has one for each micro-batch."""

    torch: Trace
    jax: JaxTrace
    torch_losses: list[int]
    jax_losses: list[int]

    def at_the_loss(self, finding: Finding, gradient_factor: float | None) -> Finding | None:
        """Return the finding with its line, or None if the two sides compute the same loss."""
        total = _add_total(self.torch, self.torch_losses)
        search = Search(self.torch, self.jax, [total], self.jax_losses, 0)
        place = search.formula(has_wrong_results=False)
        expected = _scalar(self.torch, total)
        candidates = [_scalar(self.jax, index) for index in self.jax_losses]
        count = len(self.torch_losses)
        # A step may compute other scalars too, such as an accuracy, and then their sum means nothing.
        actual = sum(candidates) if len(candidates) in (1, count) else math.nan
        is_same_loss = any(math.isclose(x, expected, rel_tol=FLOOR / MARGIN) for x in (actual, *candidates))
        if place is None or is_same_loss:
            return None
        if not math.isnan(actual):
            finding = with_hint(finding, f"The loss is {expected:.9g} in torch, and {actual:.9g} in JAX.")
        if self._is_sum_against_mean(place, expected, actual):
            if not _is_same_factor(gradient_factor, actual / expected):
                return finding  # The port makes up for that later, so it is not the cause.
            cause = (
                f"The losses of the {count} micro-batches agree: one side sums them, and the other takes "
                "their mean."
            )
            finding = with_hint(finding, cause)
        place = explain.tested(self.torch, self.jax, search, place)
        return explain.located(finding, self.torch, self.jax, place)

    def _is_sum_against_mean(self, place: Divergence, expected: float, actual: float) -> bool:
        """Return whether the losses differ by the number of micro-batches, and only from a scalar on."""
        count = len(self.torch_losses)
        if count == 1 or not np.isclose(actual, [expected * count, expected / count], FLOOR, 0).any():
            return False
        if place.torch_id is not None and self.torch.values[place.torch_id].shape:
            return False
        return place.jax_id is None or not self.jax.values[place.jax_id].shape

    def in_the_backward_pass(self, jax_gradients: list[int], is_scaled: bool) -> Divergence | None:
        """`is_scaled` says that a loss scaler has put a factor on all of torch's gradients."""
        _stop_at_the_edge_of_grad(self.jax)
        backward = [index for index, value in enumerate(self.torch.values) if value.order]
        search = Search(self.torch, self.jax, _last_of(self.torch, backward), jax_gradients, 1)
        place = search.formula(has_wrong_results=False, but_for_a_factor=is_scaled)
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


def _is_same_factor(factor: float | None, other: float) -> bool:
    return factor is not None and math.isclose(factor, other, rel_tol=Explaining.SAME_FACTOR)


def line_in_phase(
    finding: Finding,
    torch_trace: Trace,
    jax_trace: JaxTrace,
    arguments: list[WideAndReal],
    factor: float | None,
) -> Finding | None:
    """Return the finding with what the traces show, or None if they show nothing.

    `factor` is the one between the two sides' gradients, if there is one.
    """
    jax_trace = jax_trace.along_taken_branches(arguments, torch_trace)
    jax_trace.take_updates_for_weights()
    if not torch_trace.results or not _float_scalars(jax_trace):
        return None
    jax_trace.evaluate(arguments, jax_trace.in_backward_pass, largest=Locating.LARGEST_WATCHED)
    torch_trace.has_input_gradients = jax_trace.has_input_gradients = False
    _share_the_data(torch_trace, jax_trace)
    _share_the_data(jax_trace, torch_trace)
    jax_losses, jax_gradients = _of_this_phase(torch_trace, jax_trace)
    differentiated = list(torch_trace.results.values())
    torch_losses = [_unscaled(torch_trace, loss) for loss in differentiated]
    traces = _Traces(torch_trace, jax_trace, torch_losses, jax_losses)
    if located := traces.at_the_loss(finding, factor):
        return located
    place = traces.in_the_backward_pass(jax_gradients, is_scaled=torch_losses != differentiated)
    return None if place is None else explain.located(finding, torch_trace, jax_trace, place)
