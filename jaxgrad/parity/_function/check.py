"""`check`: record the torch function, run the port on the same inputs, and judge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.tensors import require
from jaxgrad._checks import check_choice
from jaxgrad._params import PyTree
from jaxgrad.parity import _blame
from jaxgrad.parity._cause import explain
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._cause.jax_side import JaxTrace, along_taken_branches
from jaxgrad.parity._cause.trace import COTANGENTS, DIRECTIONS, INPUTS, Trace
from jaxgrad.parity._draws.draw import draws_from
from jaxgrad.parity._draws.findings import judge_draws
from jaxgrad.parity._draws.fixed_keys import calls_with_fixed_keys
from jaxgrad.parity._draws.jax_side import REPEATED, RandomCall
from jaxgrad.parity._draws.replay import Replay
from jaxgrad.parity._draws.undefined import Undefined
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.interpreter import WideAndReal
from jaxgrad.parity._float64.jax_settings import real_precision
from jaxgrad.parity._float64.jaxprs import traced
from jaxgrad.parity._float64.program import UNTRACEABLE, Program
from jaxgrad.parity._io.fields import Case, derivative_keys
from jaxgrad.parity._io.recording import PathLike, Recording
from jaxgrad.parity._io.verdict import replayed
from jaxgrad.parity._judge.finding import Finding, key_of
from jaxgrad.parity._judge.keys import Key, Kind, gradient_key, output_key, second_derivative_key
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import is_float, scaled
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._next_keys import not_advanced_outside
from jaxgrad.parity._outside.isolated import Isolated
from jaxgrad.parity._pipeline import Ledger, checked_tolerance, exclusive, running
from jaxgrad.parity._trees import float_leaves, key_inputs, named_leaves, with_keys, with_leaves

if TYPE_CHECKING:
    import torch

Arrays = dict[str, Any]
Causes = dict[Key, list[Finding]]
"""For each wrong result, the faults that lead to it."""
Traces = Callable[[Case, str], Trace | None]
"""Gives torch's trace of a case and a backward pass."""
_NO_DERIVATIVES = (
    "JAX cannot take them in reverse mode, as it cannot through a `while_loop` or a callback. Use `scan` or "
    "a `custom_vjp` there, or pass order={order} to leave them out."
)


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
        self.python_numbers: Arrays = {}
        """The outputs that are Python numbers, which tracing would turn into arrays."""
        self.names: list[str] = []
        self.refused_order: int | None = None
        """The lowest order of derivative that JAX has refused to take."""

    def outputs(self, xs: Arrays) -> Arrays:
        outputs = named_leaves(self.fn(*with_leaves(self.inputs, "inputs", xs)), "output")
        self.names = list(outputs)
        self.python_numbers = {name: np.asarray(y) for name, y in outputs.items() if not hasattr(y, "dtype")}
        return {name: jnp.asarray(y) for name, y in outputs.items() if name not in self.python_numbers}

    def _free(self, xs: Arrays) -> Arrays:
        return {name: x for name, x in xs.items() if name not in self.frozen}

    def gradient(self, xs: Arrays, names: Arrays, cotangent: Callable[[str, Array], Array]) -> Arrays:
        """Return the gradients in torch's convention, which `cotangent(name, output)` follows too."""

        def wanted(free: Arrays) -> Arrays:
            return {name: y for name, y in self.outputs(xs | free).items() if name in names}

        ys, pullback = jax.vjp(wanted, self._free(xs))
        (grads,) = pullback({name: jnp.conj(cotangent(name, y)).astype(y.dtype) for name, y in ys.items()})
        return {name: g.conj() for name, g in grads.items()}

    def _if_possible(self, order: int, derivatives: Callable[[], Arrays]) -> Arrays:
        """The port has given its values, so an error here is one of differentiating it."""
        try:
            with jax.named_scope(REPEATED):
                return derivatives()
        except (ValueError, NotImplementedError):
            self.refused_order = order
            return {}

    def __call__(
        self, xs: Arrays, cotangents: Arrays, curvatures: Arrays, directions: Arrays
    ) -> list[Arrays]:
        values = self.outputs(xs)
        if not cotangents or not fits(
            values, {n: c for n, c in cotangents.items() if n not in self.python_numbers}
        ):
            return [values, {}, {}]
        first = self._if_possible(1, lambda: self.gradient(xs, cotangents, lambda name, y: cotangents[name]))
        if not directions or not first:
            return [values, first, {}]

        def moving(name: str, y: Array) -> Array:
            return cotangents[name] + curvatures[name] * jnp.where(jnp.isfinite(y), y, 0)

        def along_directions(free: Arrays) -> Array:
            grads = self.gradient(xs | free, cotangents, moving)
            return jnp.stack(
                [_inner_product(g, directions[name]).astype(float) for name, g in grads.items()]
            ).sum()

        second = self._if_possible(2, lambda: jax.grad(along_directions)(self._free(xs)))
        return [values, first, {name: g.conj() for name, g in second.items()}]


def _arguments(case: Case, backward_pass: str) -> tuple[Arrays, ...]:
    factor = case["factors"][backward_pass]
    cotangents = {name: scaled(c, factor) for name, c in case["cotangents"].items()}
    return float_leaves(case["inputs"], "inputs"), cotangents, case["curvatures"], case["directions"]


def _named(port: _Derivatives, case: Case, backward_pass: str, outputs: list[Arrays]) -> dict[Key, Any]:
    values, first, second = outputs
    results = {gradient_key(case["label"], backward_pass, name): g for name, g in first.items()}
    if case["factors"][backward_pass] == 1:
        values = values | port.python_numbers
        results |= {output_key(case["label"], name): values[name] for name in port.names}
        results |= {second_derivative_key(case["label"], name): g for name, g in second.items()}
    return results


class FunctionReplay:
    """A JAX function, on the inputs of a recording."""

    def __init__(self, recording: Recording, fn: Callable[..., PyTree], is_kept: bool) -> None:
        if not callable(fn):
            raise TypeError(f"this is the recording of a function, so it needs a JAX function, not {fn!r}")
        self.recording = recording
        self.is_kept = is_kept
        self.fn = Isolated(fn)
        self._programs: dict[tuple[tuple[int, ...], ...], tuple[_Derivatives, Program]] = {}
        self._undefined = Undefined()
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
            is_forced = any(draw["is_forced"] for draw in case["draws"])
            while results:
                key, result = results.popitem()
                if is_forced and key in reference:
                    result = self._undefined.left_out(reference[key], result)
                yield key, result

    def _calls_with_fixed_keys(self, case: Case, ledger: Ledger) -> list[RandomCall]:
        """Trace the port once more, with its keys as the only arguments."""
        keys = with_keys(key_inputs(case["inputs"]))
        port, program = self._program(case, "gradient")
        if not keys or not program.random_calls:
            return []
        floats = float_leaves(case["inputs"], "inputs")
        try:
            with real_precision(case | {"draws": []}):
                jaxpr, _ = traced(lambda keys: port.outputs(jax.tree.map(jnp.asarray, floats) | keys), keys)
        except UNTRACEABLE:  # The port reads its key in Python, and so does not ignore it.
            return []

        def run(fn: Isolated) -> Arrays:
            return _Derivatives(fn, case["inputs"], case["frozen"]).outputs(jax.tree.map(jnp.asarray, floats))

        with real_precision(case | {"draws": []}):
            return not_advanced_outside(calls_with_fixed_keys(jaxpr), self.fn, run, ledger)

    def _judge_draws(self, ledger: Ledger) -> None:
        """Add what is wrong with the random draws, of which the differences are then consequences."""
        cases = self.recording.given["cases"]
        fixed = self._calls_with_fixed_keys(cases[0], ledger)
        causes: dict[Hashable, Finding] = {}
        findings = {key_of(finding): finding for finding in ledger.report.findings}
        all_draws = [draw for replay in self._replays.values() for draw in replay.torch_draws]
        for case in cases:
            derivatives = derivative_keys(case)
            keys = [
                key for key in findings if key in derivatives or key == output_key(case["label"], key.name)
            ]
            _, program = self._program(case, "gradient")
            wrong, results = judge_draws(
                self._replays[case["label"]],
                program.random_calls,
                [findings[key] for key in keys],
                ledger,
                name="the function",
                fixed=fixed,
                of_all_passes=all_draws,
            )
            findings.update(zip(keys, map(_blame.as_consequence, results) if wrong else results, strict=True))
            for cause in wrong:
                causes.setdefault((cause.status, cause.lines), cause)
        if any(cause.status == "fault" for cause in causes.values()):
            ledger.report.findings = _blame.after_unequal_conditions(list(causes.values()), findings.values())
        else:
            ledger.report.findings = [*causes.values(), *findings.values()]

    def _leave_out_refused_derivatives(self, ledger: Ledger) -> None:
        """That JAX refuses a derivative is no wrong number. But one that torch has stays unverified."""
        orders = [port.refused_order for port, _ in self._programs.values() if port.refused_order]
        if not orders:
            return
        kinds = (Kind.GRADIENT, Kind.SECOND_DERIVATIVE)[min(orders) - 1 :]
        ledger.report.findings = [x for x in ledger.report.findings if x.kind not in kinds]
        if any(key.kind in kinds and x.value.any() for key, x in self.recording.results().items()):
            subject = Key("the function", "its gradients" if min(orders) == 1 else "its second derivatives")
            ledger.assume(subject, _NO_DERIVATIVES.format(order=min(orders) - 1))

    def conclude(self, ledger: Ledger) -> None:
        """Add to the comparisons what only the running port knows."""
        self._leave_out_refused_derivatives(ledger)
        self._judge_draws(ledger)
        self._undefined.enter(ledger)

    def _causes(
        self, faults: Mapping[Key, Finding], case: Case, backward_pass: str, trace_of: Traces
    ) -> Causes:
        """Return the causes of those of `faults` that are results of this pass."""
        port, program = self._program(case, backward_pass)
        outputs = dict.fromkeys(port.names)
        inputs = dict.fromkeys(float_leaves(case["inputs"], "inputs"))
        keys = _named(port, case, backward_pass, [outputs, inputs, inputs])
        own = {key: faults[key] for key in keys if key in faults}
        if not own:
            return {}
        if program.jaxpr is None:
            return _without_lines(own, explain.UNTRACEABLE)
        torch_trace = trace_of(case, backward_pass)
        if torch_trace is None:
            return _without_lines(own, explain.NOT_RECORDED)
        arguments = _arguments(case, backward_pass)
        unrolled = along_taken_branches(program, program.pairs(arguments))
        jax_trace = JaxTrace(program, _sources(arguments), torch_trace, unrolled)
        results = _named(port, case, backward_pass, jax_trace.result_ids())
        return _search(own, torch_trace, jax_trace, results, functools.partial(program.pairs, arguments))

    def _search_pass(
        self, case: Case, backward_pass: str, trace_of: Traces, faults: Mapping[Key, Finding]
    ) -> Causes:
        with searching() as attempt, real_precision(case | {"draws": []}):
            _, program = self._program(case, backward_pass)
            attempt.note_limits_of(program)
            return self._causes(faults, case, backward_pass, trace_of)
        return _without_lines(faults, attempt.failure)  # The later passes would fail in the same way.

    def with_lines(self, report: Report, trace_of: Traces) -> Report:
        """Give each cause its lines."""
        faults = [key_of(fault) for fault in report.failures]
        of_wrong_outputs: set[Key] = set()
        for case in self.recording.given["cases"]:
            if any(key == output_key(case["label"], key.name) for key in faults):
                of_wrong_outputs |= derivative_keys(case)
        searches = [functools.partial(self._search_pass, *one, trace_of) for one in self.passes()]
        report.findings = _blame.in_function(report.findings, of_wrong_outputs, searches)
        return report


def _without_lines(faults: Mapping[Key, Finding], reason: str) -> Causes:
    return {key: [explain.unknown(fault, reason)] for key, fault in faults.items()}


def _sources(arguments: tuple[Arrays, ...]) -> list[int]:
    """Return what each array of `_arguments` is to the trace. A curvature counts as a cotangent."""
    sources = []
    for arrays, source in zip(arguments, (INPUTS, COTANGENTS, COTANGENTS, DIRECTIONS), strict=True):
        sources += [source] * len(arrays)
    return sources


def _search(
    faults: Mapping[Key, Finding],
    torch_trace: Trace,
    jax_trace: JaxTrace,
    jax_results: dict[Key, Any],
    arguments: Callable[..., list[WideAndReal]],
) -> Causes:
    """`jax_results` has each result's index in the trace, or its value if that is a Python number."""
    indices = {key: index for key, index in jax_results.items() if isinstance(index, int)}
    traced = [key for key in faults if key in indices and key.stored() in torch_trace.results]
    if any(key.kind.is_derivative for key in traced):
        # A gradient that the port cuts off is a plain zero, so the other results have to show how far it got.
        wanted = list(indices.values())
    else:
        wanted = [indices[key] for key in traced]
    follow = any(explain.needs_real_values(faults[key]) for key in traced)
    jax_trace.evaluate(arguments(follow=follow), wanted)
    causes = {}
    for key in traced:
        fault = faults[key]
        torch_result = torch_trace.results[key.stored()]
        first, *later = explain.divergences(fault, torch_trace, jax_trace, torch_result, [indices[key]])
        causes[key] = [explain.located(fault, torch_trace, jax_trace, first)]
        for place in later:
            causes[key].append(explain.located(explain.further_fault(fault), torch_trace, jax_trace, place))
    return causes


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
    report = replayed(recording, port.results, tolerance, save, port.conclude)
    return port.with_lines(report, trace_of or recorded)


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

    Returns:
        The recording, which `save` writes to a file.

    Raises:
        TypeError: A function is not callable, or torch's returns something that is no array or number.
        ValueError: `order` is not 0, 1 or 2, or `cotangents` does not fit the outputs.
        MemoryError: It would need more memory than is free, or has run out of it.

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
                with searching():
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

    A failure names the line on each side at which the results first differ. The port gets torch's random
    draws in place of its own. Any torch module that `torch_fn` calls ends as it began, and so does all state
    of `jax_fn`, such as an NNX module or a key that it splits in Python.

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

    Returns:
        The report, which is true if the two agree in everything.

    Raises:
        TypeError: A function is not callable, or torch's returns something that is no array or number.
        ValueError: `order` is not 0, 1 or 2, or `cotangents` does not fit the outputs.
        MemoryError: It would need more memory than is free, or has run out of it.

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
