"""Taking the port's steps again in float64, and joining the results for the judge.

Each step starts from the weights of torch's float64 run, so that rounding cannot build up. All else, such as
the optimizer's state, is carried on by the port's own float64 run.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import INDICES, INPUTS, WEIGHTS, Trace
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.interpreter import WideAndReal
from jaxgrad.parity._float64.jax_settings import in_float64_mode
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._loop.jax_side import Found, JaxStep, Port
from jaxgrad.parity._loop.optimizer_state import overflow_flags
from jaxgrad.parity._loop.user_step import Carried, Leaves, Outputs
from jaxgrad.parity._pipeline import Show


class MeasuredStep(NamedTuple):
    """One step of both sides.

    Attributes:
        trace: Given torch's trace, returns the port's and the arguments to evaluate that with. It works only
            until the next step is measured.
    """

    jax: JaxStep
    torch_results: Results
    jax_results: Results
    trace: Callable[[Trace], tuple[JaxTrace, list[WideAndReal]]]


def _loaded(results: Found) -> Found:
    return {key: np.asarray(x) for key, x in results.items()}


def _overflowing_with_torch(step: JaxStep, carried: Leaves) -> Leaves:
    """Nothing overflows in float64, so the float64 run is told to skip the steps that torch has."""
    if not step.torch.whole.skipped:
        return carried
    _, positions = step.carried_after.filled(list(np.arange(len(carried))))
    flags = overflow_flags(positions)
    return [jnp.ones_like(x) if i in flags else x for i, x in enumerate(carried)]


class Float64Run:
    def __init__(self, port: Port, steps: list[JaxStep]) -> None:
        self.port = port
        self.steps = steps
        self._carried_into_step: Leaves = []
        """What the plain run began its latest step with."""

    def _start(self) -> Leaves:
        """A single number in the state may be a setting that float32 has rounded, such as a beta of 0.999."""
        return [
            widen_input(np.asarray(x)) if is_float(x) and not x.ndim else x for x in self.port.start.arrays
        ]

    def _results(self, step: JaxStep, before: Leaves, outputs: Outputs) -> Found:
        results = self.port.results(step.torch.number, step.program, before, outputs)
        return results | self.port.states(step.reader, Carried(step.carried_after, outputs.carried))

    def _run(self, perturb_constants: bool) -> Iterator[Found]:
        carried = self._start()
        for step in self.steps:
            carried = _overflowing_with_torch(step, carried)
            step.program.play(step.replay)
            if not perturb_constants:
                self._carried_into_step = carried
            with in_float64_mode():
                before = self.port.exact_leaves(step.torch)
                arguments = before, carried, step.batch
                outputs = step.program.exact(arguments, perturb_constants=perturb_constants)
                results = self._results(step, before, outputs)
            carried = outputs.carried
            del arguments
            yield results

    @functools.cached_property
    def _on_the_real_branches(self) -> list[tuple[Found, Found]]:
        """For each step the results of a float64 run on the real run's branches, and the real ones."""
        exact_carried = self._start()
        real_carried = self.port.start.arrays
        pairs = []
        for step in self.steps:
            before = self.port.real_leaves(step.torch)
            exact_carried = _overflowing_with_torch(step, exact_carried)
            step.program.play(step.replay)
            exact, real = step.program.followed(
                (before, real_carried, step.batch), (before, exact_carried, step.batch)
            )
            with in_float64_mode():
                pairs.append((self._results(step, before, exact), self._results(step, before, real)))
            exact_carried = exact.carried
            real_carried = real.carried
        return pairs

    def _followed(self, index: int) -> list[Found]:
        return list(map(_loaded, self._on_the_real_branches[index]))

    def _trace(self, step: JaxStep, torch_trace: Trace) -> tuple[JaxTrace, list[WideAndReal]]:
        with in_float64_mode():
            before = self.port.exact_leaves(step.torch)
        step.program.play(step.replay)
        carried = self._carried_into_step
        sources = [WEIGHTS] * len(before) + [0] * len(carried)
        sources += [INPUTS if is_float(x) else INDICES for x in step.batch]
        jax_trace = JaxTrace(step.program, sources, torch_trace)
        return jax_trace, step.program.pairs((before, carried, step.batch))

    def measured_steps(self, show: Show) -> Iterator[MeasuredStep]:
        """Yield one step at a time, so that the caller can judge it and let it go."""
        plain_run = self._run(perturb_constants=False)
        perturbed_run = self._run(perturb_constants=True)
        has_rounded_constants = any(step.program.has_rounded_constants for step in self.steps)
        error = None  # Once the float64 run has failed, no later step has its state.
        for index, step in enumerate(self.steps):
            show(f"step {step.torch.number} in float64")
            program = step.program
            torch_results = self.port.expected.results(step.torch)
            if error is None:
                try:
                    exact = _loaded(next(plain_run))
                    perturbed = _loaded(next(perturbed_run)) if has_rounded_constants else {}
                    jax_results = program.measured(_loaded(step.real), exact, perturbed)
                    del exact, perturbed
                except Exception as raised:
                    error = raised
            if error is not None:
                jax_results = program.without_float64(_loaded(step.real), error)
            elif program.jaxpr is not None:
                followed = functools.partial(self._followed, index)
                jax_results = program.without_jumps(torch_results, jax_results, followed)
            yield MeasuredStep(step, torch_results, jax_results, functools.partial(self._trace, step))
