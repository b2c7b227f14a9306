"""Getting some of torch's arrays without torch.

A trial needs the elements of torch's values, and a recording has their sketches. Only a loop has kept its
small arrays too. Two more kinds of values can be had all the same. One that JAX has too is taken from JAX.
And the result of a known trap is computed by running its fix on JAX's values. It counts only if it then has
the sketch of torch's.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxgrad.parity._cause import fixes, sketches
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.search import Search
from jaxgrad.parity._cause.trace import Trace, ValueId
from jaxgrad.parity._float64.stepwise import Stored
from jaxgrad.parity._judge.numbers import is_float, wide
from jaxgrad.parity._judge.tolerances import FLOOR, MARGIN

_CHOICES = 4  # So many of JAX's values are tried as one operand of a fix.
_COMBINATIONS = 16


def _widened(x: np.ndarray) -> np.ndarray:
    """A weight is kept in its own dtype."""
    return wide(x) if is_float(x) else x


class Rebuilder:
    """Stands in for `Trace.fetch`, around one place.

    Args:
        torch_trace: One without `fetch`.
        jax_trace: It has been evaluated.
        search: It has found the place, and knows which values both sides have.
        window: JAX's values from the place on. What they read may be a weight that the fix needs.
        replaced: The repairs that have been made so far.
    """

    def __init__(
        self,
        torch_trace: Trace,
        jax_trace: JaxTrace,
        search: Search,
        window: Collection[ValueId],
        replaced: Mapping[ValueId, Stored],
    ) -> None:
        self._torch_trace = torch_trace
        self._jax_trace = jax_trace
        self._search = search
        self._window = window
        self._replaced = replaced

    def fetch(self, torch_ids: Collection[ValueId]) -> dict[ValueId, Stored]:
        """Return those of these values that can be had, in either side's layout."""
        kept = self._torch_trace.kept
        arrays: dict[ValueId, Stored] = {x: kept[x] for x in torch_ids if x in kept}
        partners = {}
        by_call: dict[int, list[ValueId]] = {}
        for torch_id in itertools.filterfalse(kept.__contains__, torch_ids):
            value = self._torch_trace.values[torch_id]
            if same := self._same_in_jax(torch_id):
                partners[torch_id] = same[0]
            elif value.has_call:
                by_call.setdefault(value.call_index, []).append(torch_id)
        in_jax = self._jax_trace.arrays(partners.values(), self._replaced)
        arrays |= {torch_id: in_jax[jax_id] for torch_id, jax_id in partners.items()}
        for call_index, results in by_call.items():
            arrays |= self.results_of_fix(call_index, results)
        return dict(sorted(arrays.items()))

    def _same_in_jax(self, torch_id: ValueId) -> list[ValueId]:
        """Return its partners of the same size. Those that have its shape too come first."""
        value = self._torch_trace.values[torch_id]
        partners = self._search.torch_graph.partners.get(torch_id, ())
        same = [x for x in partners if self._jax_trace.values[x].size == value.size]
        return sorted(same, key=lambda x: self._jax_trace.values[x].shape != value.shape)

    def _possible_operands(self, call_index: int) -> list[ValueId]:
        """Return JAX's values for what the call has read, and then the weights and tables that JAX reads."""
        graph = self._search.torch_graph
        of_the_call = {
            x for x, value in enumerate(graph.values) if value.call_index == call_index and not value.order
        }
        read = sorted(graph.parents_of(of_the_call) - of_the_call)
        operands = [jax_id for torch_id in read for jax_id in self._same_in_jax(torch_id)[:2]]
        for jax_id in sorted(self._search.jax_graph.parents_of(self._window)):
            if not self._jax_trace.values[jax_id].is_activation:
                operands.append(jax_id)
        return list(dict.fromkeys(operands))

    def _operands_for(self, fix: fixes.RunnableFix, call_index: int) -> Iterator[list[np.ndarray]]:
        """Yield the likeliest sets of JAX's arrays to run the fix on."""
        possible = self._possible_operands(call_index)
        choices = []
        for shape in fix.operands.values():
            fitting = [x for x in possible if self._jax_trace.values[x].size == np.prod(shape)]
            choices.append(fitting[:_CHOICES])
        arrays = self._jax_trace.arrays(set().union(*choices), self._replaced)
        for chosen in itertools.islice(itertools.product(*choices), _COMBINATIONS):
            yield [_widened(np.asarray(arrays[jax_id])) for jax_id in chosen]

    def results_of_fix(self, call_index: int, torch_ids: list[ValueId]) -> dict[ValueId, Stored]:
        """Return those of these values that the fix of their call gives, from JAX's values."""
        fix = fixes.runnable(self._torch_trace.calls[call_index])
        if fix is None:
            return {}
        for operands in self._operands_for(fix, call_index):
            result = fix.run(operands)
            if result is not None and (equal := self._equal_to(result, torch_ids)):
                return dict.fromkeys(equal, result)
        return {}

    def does_fix_give_gradient(self, torch_gradient: ValueId) -> bool:
        """Return whether the fix of its call gives it, or what it leads to, from JAX's own cotangent."""
        graph = self._search.torch_graph
        call_index = graph.values[torch_gradient].call_index
        fix = fixes.runnable(self._torch_trace.calls[call_index])
        if fix is None:
            return False
        backward = set(graph.of_same_call(torch_gradient))
        incoming = [x for x in graph.parents_of(backward) - backward if graph.values[x].order]
        in_jax = [jax_id for torch_id in incoming for jax_id in self._same_in_jax(torch_id)[:_CHOICES]]
        cotangents = self._jax_trace.arrays(in_jax, self._replaced).values()
        lacking = [
            x for x in graph.descendants(torch_gradient) if x not in graph.partners or x in graph.targets
        ]
        for operands, cotangent in itertools.product(self._operands_for(fix, call_index), cotangents):
            if any(self._equal_to(x, lacking) for x in fix.gradients(operands, np.asarray(cotangent))):
                return True
        return False

    def _equal_to(self, result: np.ndarray, torch_ids: list[ValueId]) -> list[ValueId]:
        sketch = self._jax_trace.sketch_of(result)
        within = max(self._search.within, FLOOR / MARGIN)
        equal = []
        for torch_id in torch_ids:
            value = self._torch_trace.values[torch_id]
            if sketch is None or value.sketch is None or value.size != result.size:
                continue
            if sketches.distance(value.sketch, sketch) <= within:
                equal.append(torch_id)
        return equal
