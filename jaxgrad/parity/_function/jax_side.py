"""Replaying a function's recording in JAX."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._params import PyTree
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import COTANGENTS, DIRECTIONS, INPUTS, Trace
from jaxgrad.parity._draws.draw import draws_from
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.program import Program, real_precision
from jaxgrad.parity._function.cases import scaled
from jaxgrad.parity._io.fields import (
    Case,
    derivative_keys,
    gradient_key,
    second_derivative_key,
    value_key,
)
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.findings import as_consequence
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._trees import float_leaves, named_leaves, with_keys, with_leaves

Arrays = dict[str, Any]
Traces = Callable[[Case, str], Trace | None]
"""Gives torch's trace of a case and a backward pass."""


def _inner_product(y: Array, torch_gradient: Array) -> Array:
    """Return the real function of `y` whose gradient, in torch's convention, is `torch_gradient`."""
    return jnp.sum(y * jnp.conj(torch_gradient)).real


def fits(outputs: Arrays, cotangents: Arrays) -> bool:
    """Return whether the outputs have the form of torch's, without which there is no gradient to compare."""
    for name, cotangent in cotangents.items():
        y: Any = outputs.get(name)
        if not is_float(y) or y.shape != cotangent.shape or np.iscomplexobj(y) != np.iscomplexobj(cotangent):
            return False
    return True


class _Derivatives:
    """The port with its derivatives, as one function of arrays."""

    def __init__(self, fn: Callable[..., PyTree], inputs: PyTree, frozen: Collection[str]) -> None:
        self.fn = fn
        self.frozen = frozen
        # Integers stay concrete, since code may index or branch with them.
        self.inputs = jax.tree.map(
            lambda x: jnp.array(x) if isinstance(x, np.ndarray) and not is_float(x) else x, with_keys(inputs)
        )
        self.numbers: Arrays = {}
        """The outputs that are Python numbers, which tracing would turn into arrays."""
        self.names: list[str] = []

    def outputs(self, xs: Arrays) -> Arrays:
        outputs = named_leaves(self.fn(*with_leaves(self.inputs, "inputs", xs)), "output")
        self.names = list(outputs)
        self.numbers = {name: np.asarray(y) for name, y in outputs.items() if not hasattr(y, "dtype")}
        return {name: jnp.asarray(y) for name, y in outputs.items() if name not in self.numbers}

    def _free(self, xs: Arrays) -> Arrays:
        return {name: x for name, x in xs.items() if name not in self.frozen}

    def gradient(self, xs: Arrays, names: Arrays, cotangent: Callable[[str, Array], Array]) -> Arrays:
        """Return the gradients in torch's convention, which `cotangent(name, output)` follows too."""

        def wanted(free: Arrays) -> Arrays:
            return {name: y for name, y in self.outputs(xs | free).items() if name in names}

        ys, pullback = jax.vjp(wanted, self._free(xs))
        (grads,) = pullback({name: jnp.conj(cotangent(name, y)).astype(y.dtype) for name, y in ys.items()})
        return {name: g.conj() for name, g in grads.items()}

    def __call__(
        self, xs: Arrays, cotangents: Arrays, curvatures: Arrays, directions: Arrays
    ) -> list[Arrays]:
        values = self.outputs(xs)
        if not cotangents or not fits(values, {n: c for n, c in cotangents.items() if n not in self.numbers}):
            return [values, {}, {}]
        first = self.gradient(xs, cotangents, lambda name, y: cotangents[name])
        if not directions:
            return [values, first, {}]

        def moving(name: str, y: Array) -> Array:
            return cotangents[name] + curvatures[name] * jnp.where(jnp.isfinite(y), y, 0)

        def along_directions(free: Arrays) -> Array:
            grads = self.gradient(xs | free, cotangents, moving)
            return jnp.stack(
                [_inner_product(g, directions[name]).astype(float) for name, g in grads.items()]
            ).sum()

        second = jax.grad(along_directions)(self._free(xs))
        return [values, first, {name: g.conj() for name, g in second.items()}]


def _arguments(case: Case, backward_pass: str) -> tuple[Arrays, ...]:
    factor = case["factors"][backward_pass]
    cotangents = {name: scaled(c, factor) for name, c in case["cotangents"].items()}
    return float_leaves(case["inputs"], "inputs"), cotangents, case["curvatures"], case["directions"]


def _named(port: _Derivatives, case: Case, backward_pass: str, outputs: list[Arrays]) -> dict[Key, Any]:
    values, first, second = outputs
    results = {gradient_key(case, backward_pass, name): g for name, g in first.items()}
    if case["factors"][backward_pass] == 1:
        values = values | port.numbers
        results |= {value_key(case, name): values[name] for name in port.names}
        results |= {second_derivative_key(case, name): g for name, g in second.items()}
    return results


class FunctionReplay:
    """A JAX function, on the inputs of a recording."""

    def __init__(self, recording: Recording, fn: Callable[..., PyTree], is_kept: bool) -> None:
        if not callable(fn):
            raise TypeError(f"this is the recording of a function, so it needs a JAX function, not {fn!r}")
        self.recording = recording
        self.is_kept = is_kept
        self.fn = fn
        self._programs: dict[Any, tuple[_Derivatives, Program]] = {}
        self._replays = {
            case["label"]: Replay(draws_from(case["draws"])) for case in recording.given["cases"]
        }

    def passes(self) -> Iterator[tuple[Case, str]]:
        for case in self.recording.given["cases"]:
            if self.recording.given["order"] < 2:
                case = case | {"curvatures": {}, "directions": {}}
            for backward_pass in case["factors"]:
                yield case, backward_pass

    def _program(self, case: Case, backward_pass: str) -> tuple[_Derivatives, Program]:
        shapes = tuple(c.shape for c in case["cotangents"].values())  # An output's may depend on the values.
        if shapes not in self._programs:
            port = _Derivatives(self.fn, case["inputs"], case["frozen"])
            self._programs[shapes] = port, Program(port, *_arguments(case, backward_pass), widen=widen_input)
        port, program = self._programs[shapes]
        program.play(self._replays[case["label"]])
        return port, program

    def results(self, real_only: bool) -> Iterator[tuple[Key, Measured]]:
        """One backward pass at a time, so that the caller can judge it and let it go."""
        reference = self.recording.results()
        for case, backward_pass in self.passes():
            with real_precision(case | {"draws": []}):
                port, program = self._program(case, backward_pass)
                named = functools.partial(_named, port, case, backward_pass)
                results = program.measure(
                    _arguments(case, backward_pass),
                    reference,
                    named,
                    real_only=real_only,
                    is_kept=self.is_kept,
                    replay=self._replays[case["label"]],
                )
            while results:
                yield results.popitem()

    def with_draws(self, report: Report) -> Report:
        """Add what is wrong with the random draws, of which the other faults are then consequences."""
        for case in self.recording.given["cases"]:
            _, program = self._program(case, "gradient")
            replay = self._replays[case["label"]]
            wrong, others = judge_draws(replay, program.sites, report.findings, report, name="the function")
            report.findings = wrong + others
            if wrong:
                break
        report.notes = list(dict.fromkeys(report.notes))
        report.unchecked = list(dict.fromkeys(report.unchecked))
        return report

    def _located(
        self, faults: dict[Key, Finding], case: Case, backward_pass: str, trace_of: Traces
    ) -> dict[Key, list[Finding]]:
        """Return what replaces those of `faults` that are results of this pass."""
        port, program = self._program(case, backward_pass)
        names = [dict.fromkeys(port.names), *[dict.fromkeys(float_leaves(case["inputs"], "inputs"))] * 2]
        own = [key for key in _named(port, case, backward_pass, names) if key in faults]
        if not own:
            return {}
        theirs = None if program.jaxpr is None else trace_of(case, backward_pass)
        if theirs is None:
            reason = explain.UNTRACEABLE if program.jaxpr is None else explain.NOT_RECORDED
            return {key: [explain.unknown(faults[key], reason)] for key in own}
        arguments = _arguments(case, backward_pass)
        kinds = zip(arguments, (INPUTS, COTANGENTS, COTANGENTS, DIRECTIONS), strict=True)
        ours = JaxTrace(program, [sources for arrays, sources in kinds for _ in arrays], theirs)
        numbers = _named(port, case, backward_pass, ours.result_numbers())
        own = [key for key in own if key in theirs.results and isinstance(numbers.get(key), int)]
        follow = any(explain.needs_real_values(faults[key]) for key in own)
        # A gradient that the port cuts off is a plain zero, so the other results have to show how far it got.
        is_backward = not derivative_keys([case]).isdisjoint(own)
        wanted = [n for key, n in numbers.items() if isinstance(n, int) and (is_backward or key in own)]
        ours.evaluate(program.pairs(arguments, follow=follow), wanted)
        located = {}
        for key in own:
            first, *later = explain.partings(faults[key], theirs, ours, theirs.results[key], [numbers[key]])
            located[key] = [explain.located(faults[key], theirs, ours, first)]
            located[key] += [explain.located(explain.behind(faults[key]), theirs, ours, x) for x in later]
        return located

    def with_lines(self, report: Report, trace_of: Traces) -> Report:
        """Give each fault its lines. What comes from the same lines as an earlier one is its consequence."""
        faults = {Key(f.name, f.what): f for f in report.failures if not f.lines}
        located: dict[Key, list[Finding]] = {}
        for case in self.recording.given["cases"]:
            derivatives = derivative_keys([case])
            outputs = {key for key in faults if key.what == value_key(case, "").what}
            # Wrong values make wrong gradients, and one wrong gradient is wrong for other cotangents too.
            for key in faults.keys() & derivatives if outputs else ():
                located[key] = [as_consequence(faults.pop(key))]
        for case, backward_pass in self.passes():
            blamed = {key.name for key, (first, *_) in located.items() if first.status == "fault"}
            for key in [key for key in faults if key.name in blamed]:
                located[key] = [as_consequence(faults.pop(key))]
            try:
                with real_precision(case | {"draws": []}):
                    located |= self._located(faults, case, backward_pass, trace_of)
            except Exception as error:  # The verdict stands without it.
                located = {key: [explain.unknown(fault, error)] for key, fault in faults.items()} | located
                break
            faults = {key: fault for key, fault in faults.items() if key not in located}
        findings = [x for f in report.findings for x in located.get(Key(f.name, f.what), [f])]
        seen = set()
        report.findings = []
        for finding in findings:
            is_said = finding.lines in seen and not explain.is_behind(finding)
            report.findings.append(as_consequence(finding) if is_said else finding)
            if finding.status == "fault" and finding.lines:
                seen.add(finding.lines)
        return report
