"""`check`: record the torch function, run the port on the same inputs, and judge."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_choice
from jaxgrad._params import PyTree
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.jax_side import JaxTrace
from jaxgrad.parity._cause.trace import COTANGENTS, DIRECTIONS, INPUTS, Trace
from jaxgrad.parity._draws.draw import draws_from
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._function.cases import scaled
from jaxgrad.parity._io.fields import Case, derivative_keys, gradient_key, second_derivative_key, value_key
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._io.verdict import replayed
from jaxgrad.parity._judge.finding import Finding, as_consequence, checked_tolerance
from jaxgrad.parity._judge.measured import Key, Measured
from jaxgrad.parity._judge.numbers import is_float
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._pipeline import exclusive, running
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
        """Yield one backward pass at a time, so that the caller can judge it and let it go."""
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


if TYPE_CHECKING:
    import torch


def memory_for(inputs: PyTree) -> int:
    """Return the least that a check needs: both sides' gradients, with their float64 runs and the noise."""
    return 12 * Sizes.of(x for x in jax.tree.leaves(inputs) if hasattr(x, "shape")).total


def _recorded(
    torch_fn: Callable[..., PyTree],
    inputs: tuple[PyTree, ...],
    order: int,
    probes: bool,
    seed: int,
    cotangents: PyTree | None,
    device: torch.device | str | None,
) -> tuple[Recording, Callable[[Case, str], Trace]]:
    """Return the recording, and what makes the traces that it still lacks."""
    require()
    from jaxgrad.parity._function.torch_side import record_function

    check_choice("order", order, (0, 1, 2))
    if not callable(torch_fn):
        raise TypeError(f"torch_fn must be a function, got {type(torch_fn).__name__}")
    if cotangents is not None and not order:
        raise ValueError("cotangents are for gradients, so order must be 1 or 2")
    return record_function(torch_fn, inputs, order, probes, seed, cotangents, device)


def replay_function(
    recording: Recording,
    fn: Callable[..., PyTree],
    tolerance: float | None,
    save: PathLike | None = None,
    trace_of: Traces | None = None,
) -> Report:
    def recorded(case: Case, backward_pass: str) -> Trace | None:
        stored = recording.traces.get((case["label"], backward_pass))
        return None if stored is None else Trace.from_stored(stored)

    port = FunctionReplay(recording, fn, is_kept=save is not None)
    report = replayed(recording, port.results, tolerance, save)
    return port.with_lines(port.with_draws(report), trace_of or recorded)


@exclusive
def record(
    torch_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Recording:
    """Run the torch side of `check`, for `replay` to compare with later.

    Args:
        torch_fn: The reference.
        *inputs: NumPy arrays or pytrees of them.
        order: 0 for values only, 1 for gradients, 2 for second derivatives too.
        probes: Also try other sizes of the inputs, and the usual kinks, as `check` does.
        seed: For the cotangents and torch's random draws.
        cotangents: A nest like the float outputs, in torch's convention. The default is random ones.
        device: Where `torch_fn` gets its inputs, with the same default as in `check`.

    Examples:
        >>> recording = parity.record(torch.tanh, np.linspace(-2, 2, 8, dtype=np.float32))
        >>> parity.replay(recording, jnp.tanh).verdict
        'pass'
    """
    with running("record", memory_for(inputs)):
        recording, trace_of = _recorded(torch_fn, inputs, order, probes, seed, cotangents, device)
        disk = Disk()
        for case in recording.given["cases"]:
            for backward_pass in case["factors"]:
                # Without a trace the verdict stands, and says that it has no line.
                with contextlib.suppress(Exception):
                    trace = trace_of(case, backward_pass)
                    recording.traces[case["label"], backward_pass] = trace.stored(disk)
    return recording


@exclusive
def check(
    torch_fn: Callable[..., PyTree],
    jax_fn: Callable[..., PyTree],
    *inputs: PyTree,
    order: int = 1,
    probes: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    cotangents: PyTree | None = None,
    device: torch.device | str | None = None,
) -> Report:
    """Compare two functions in structure, shapes, dtypes, values and derivatives.

    A failure names the line on each side at which they part. The port gets torch's random draws in place of
    its own.

    Args:
        torch_fn: The reference.
        jax_fn: The port.
        *inputs: NumPy arrays or pytrees of them. Integer arrays and Python values get no gradient. A JAX
            key goes to `torch_fn` only if that needs an argument in its place.
        order: 0 for values only, 1 for gradients, 2 for second derivatives too.
        probes: Also try the inputs much smaller and much larger, and inputs of the same shapes that are made
            of 0, ±1, other usual kinks, and ties.
        tolerance: Replaces the judge's rule with one bound on the results in their real dtype, relative to
            each tensor's largest element.
        seed: For the cotangents and torch's random draws.
        cotangents: A nest like the float outputs, in torch's convention. The default is random ones of both
            signs and three magnitudes.
        device: Where `torch_fn` gets its inputs. The default is the device of an input that is a tensor, or
            else that of `torch_fn`'s weights if it is a module, or else the CPU. What torch needs on the CPU,
            such as the lengths of sequences, stays there.

    Examples:
        >>> x = np.linspace(-2, 2, 8, dtype=np.float32)
        >>> parity.check(torch.abs, jnp.abs, x).verdict
        'pass'
        >>> parity.check(torch.abs, jnp.abs, x, probes=True).failures[0].label
        'grad(inputs[0]): gradient at kinks, probe 1'
    """
    checked_tolerance(tolerance)
    with running("check", memory_for(inputs)) as show:
        show("torch")
        recording, trace_of = _recorded(torch_fn, inputs, order, probes, seed, cotangents, device)
        show("JAX")
        return replay_function(recording, jax_fn, tolerance, trace_of=trace_of)
