"""Recording a torch function and its derivatives. This module imports torch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import numpy as np
import torch

from jaxgrad._params import PyTree
from jaxgrad.parity._cause.torch_run import TracedRun
from jaxgrad.parity._cause.trace import Trace
from jaxgrad.parity._draws.draw import UNREPEATABLE_DRAW, Draw
from jaxgrad.parity._draws.outcomes import Forced, explore, outcomes_of
from jaxgrad.parity._draws.torch_side import drawing, seeded_origins
from jaxgrad.parity._draws.uses import Reach
from jaxgrad.parity._float64.inputs import widen_input
from jaxgrad.parity._float64.reference import (
    TensorIO,
    gradients,
    is_refused,
    is_unrepeatable,
    measure,
    not_differentiable,
)
from jaxgrad.parity._float64.settings import grad_mode, plain_kernels, same_random_state
from jaxgrad.parity._function import cases
from jaxgrad.parity._function.user_state import UserState
from jaxgrad.parity._io.fields import Case, differentiable_inputs
from jaxgrad.parity._io.recording import Recording
from jaxgrad.parity._judge.keys import Key, gradient_key, output_key, second_derivative_key
from jaxgrad.parity._judge.measured import Results
from jaxgrad.parity._judge.numbers import is_float, largest, scaled, wide
from jaxgrad.parity._judge.rules import is_asked_only_its_formula, is_repeatable
from jaxgrad.parity._memory import explaining_memory, raise_if_fatal
from jaxgrad.parity._placement import Placement, device_for, with_placement
from jaxgrad.parity._trees import (
    as_numpy,
    call_without_keys,
    float_leaves,
    key_inputs,
    named_leaves,
    own_generator,
    random_like,
    with_leaves,
)

Tensors = dict[str, torch.Tensor]
# What torch and its users raise on inputs that a function is not made for.
_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)


@dataclasses.dataclass(frozen=True)
class Function:
    """The user's function, for inputs on the CPU."""

    fn: Callable[..., PyTree]
    placement: Placement
    state: UserState

    def __call__(self, inputs: tuple[PyTree, ...]) -> PyTree:
        return call_without_keys(self.fn, *self.placement.moved(inputs))


def _forward(
    fn: Function, inputs: PyTree, io: TensorIO, wrt: Collection[str] = ()
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the inputs that `wrt` names, and the outputs."""
    xs = {
        name: io.tensor(x).requires_grad_(name in wrt) for name, x in float_leaves(inputs, "inputs").items()
    }
    # The function gets copies, which it may change in place.
    arguments = with_leaves(inputs, "inputs", {name: x.clone() for name, x in xs.items()})
    arguments = jax.tree.map(lambda x: io.tensor(x) if isinstance(x, np.ndarray) else x, arguments)
    return {name: xs[name] for name in wrt}, named_leaves(fn(arguments), "output")


def _read(outputs: dict[str, Any], io: TensorIO) -> dict[str, np.ndarray]:
    values = {name: io.read(y) if torch.is_tensor(y) else np.asarray(y) for name, y in outputs.items()}
    for name, value in values.items():
        if value.dtype.kind in "OUS":
            raise TypeError(f"torch_fn's {name} is not an array or a number")
    return values


@dataclasses.dataclass
class _Survey:
    """A forward pass, with what it has shown about the draws.

    Attributes:
        unused: The origins of those that reach no output.
        seeded: The origins of those that the next call makes again.
        idle: The generators other than torch's whose numbers have been shown to change nothing.
    """

    outputs: dict[str, np.ndarray]
    draws: list[Draw]
    unused: set[str]
    forced: Forced | None
    seeded: set[str] = dataclasses.field(default_factory=set)
    idle: set[str] = dataclasses.field(default_factory=set)

    def completed(self, draws: list[Draw]) -> list[Draw]:
        """Return the draws of another run of this pass, with what is known about them."""
        for draw in draws:
            draw.is_unused = draw.origin in self.unused
            draw.is_seeded = draw.origin in self.seeded
        return [draw for draw in draws if draw.source not in self.idle]

    def is_same_as(self, other: "_Survey") -> bool:
        origins, other_origins = ([draw.origin for draw in one.draws] for one in (self, other))
        if self.outputs.keys() != other.outputs.keys() or origins != other_origins:
            return False
        return all(is_repeatable(y, other.outputs[name]) for name, y in self.outputs.items())


def _free(inputs: PyTree, frozen: Collection[str]) -> list[str]:
    return [name for name in float_leaves(inputs, "inputs") if name not in frozen]


def _try_derivatives(fn: Function, inputs: PyTree, order: int, frozen: Collection[str]) -> None:
    xs, outputs = _forward(fn, inputs, TensorIO(), _free(inputs, frozen))
    ys = {name: y for name, y in outputs.items() if torch.is_tensor(y)}
    for _ in range(order):
        # As in a case, the cotangents depend on the outputs.
        ys = gradients(ys, ys, xs, again=order > 1)


def _one_pass(fn: Function, case: Case, backward_pass: str, io: TensorIO) -> dict[Key, np.ndarray]:
    """Take one gradient. The plain one comes with the values and the second derivatives."""
    factor = case["factors"][backward_pass]
    xs, outputs = _forward(fn, case["inputs"], io, differentiable_inputs(case))
    results = {}
    if factor == 1:
        results = {output_key(case["label"], name): y for name, y in _read(outputs, io).items()}
    if not case["cotangents"]:
        return results
    ys = {name: torch.as_tensor(outputs[name]) for name in case["cotangents"]}
    cotangents = {}
    for name, y in ys.items():
        cotangents[name] = io.tensor(scaled(case["cotangents"][name], factor), y.device, order=1)
    for name, grad in gradients(ys, cotangents, xs).items():
        results[gradient_key(case["label"], backward_pass, name)] = io.read(grad)
    if factor == 1 and case["directions"]:
        results |= _second_derivatives(case, xs, ys, cotangents, io)
    return results


def _second_derivatives(
    case: Case, xs: Tensors, ys: Tensors, cotangents: Tensors, io: TensorIO
) -> dict[Key, np.ndarray]:
    # The cotangent depends on the output, so that the second pass goes through the function again.
    moving = {}
    for name, y in ys.items():
        curvature = io.tensor(case["curvatures"][name], y.device, order=1)
        moving[name] = cotangents[name] + curvature * y.masked_fill(~y.isfinite(), 0)
    directions = {name: io.tensor(x, order=2) for name, x in case["directions"].items()}
    first = gradients(ys, moving, xs, again=True)
    second = gradients(first, directions, xs)
    return {second_derivative_key(case["label"], name): io.read(x) for name, x in second.items()}


def _drawn_pass(
    fn: Function, case: Case, backward_pass: str, seed: int, survey: _Survey, io: TensorIO
) -> dict[Key, np.ndarray]:
    """Take a pass with the same random draws each time. The plain real one lists them in the case."""
    with fn.state.restored(io.aside), drawing(seed, io.aside, survey.forced) as recorder:
        results = _one_pass(fn, case, backward_pass, io)
    if not io.is_exact and case["factors"][backward_pass] == 1:
        survey.draws = survey.completed(recorder.take())
        case["draws"] = [draw.stored() for draw in survey.draws]
    return results


RunPass = Callable[[str, TensorIO], dict[Key, np.ndarray]]
"""Takes one backward pass of a case."""


def _measure_case(
    run: RunPass, case: Case, *, is_users_own: bool = False, is_rescaled: bool = False
) -> Results:
    """`is_users_own` says that the inputs and the draws are as the user has them, and not made up."""
    results: Results = {}
    cotangent_size = max(map(largest, case["cotangents"].values()), default=0) or 1
    for backward_pass, factor in case["factors"].items():
        is_made_up = not is_users_own or abs(factor) != 1
        for key, result in measure(functools.partial(run, backward_pass)).items():
            unit = float(abs(factor) * cotangent_size) if key.kind.is_derivative else 1.0
            formula_only = is_asked_only_its_formula(
                result.coarsest, is_rescaled=is_rescaled, is_made_up=is_made_up
            )
            results[key] = dataclasses.replace(result, unit=unit, formula_only=formula_only)
    return results


def _has_nan(results: Results) -> bool:
    in_float64 = [result.exact for result in results.values() if result.exact is not None]
    return any(is_float(exact) and np.isnan(wide(exact)).any() for exact in in_float64)


@dataclasses.dataclass
class _Recorder:
    fn: Function
    order: int
    cotangents: PyTree | None
    seed: int
    rng: np.random.Generator
    passes: dict[str, RunPass] = dataclasses.field(default_factory=dict)
    frozen: list[str] = dataclasses.field(default_factory=list)
    recorded: list[Case] = dataclasses.field(default_factory=list)
    results: Results = dataclasses.field(default_factory=dict)
    unchecked: list[str] = dataclasses.field(default_factory=list)

    def leave_out_what_torch_refuses(self, inputs: PyTree) -> None:
        run = functools.partial(_try_derivatives, self.fn, inputs, min(self.order, 1))
        refused = not_differentiable(_free(inputs, ()), run)
        self.frozen = list(refused)
        if self.order:
            self.unchecked += refused.values()
        if self.order == 2 and is_refused(lambda: _try_derivatives(self.fn, inputs, 2, self.frozen)):
            self.unchecked.append("second derivatives, which torch does not take")
            self.order = 1

    def _survey(self, inputs: PyTree, forced: Forced | None = None) -> _Survey:
        with self.fn.state.watched(), drawing(self.seed, contextlib.nullcontext, forced) as recorder:
            recorder.reach = reach = Reach()
            _, outputs = _forward(self.fn, inputs, TensorIO(), _free(inputs, self.frozen))
        used = reach.behind(filter(torch.is_tensor, outputs.values()))
        draws = recorder.take()
        unused = {x.origin for x in draws if x.origin} - {draw.origin for draw in used}
        return _Survey(_read(outputs, TensorIO()), draws, unused, forced)

    def _is_idle(self, draw: Draw, inputs: PyTree, survey: _Survey) -> bool:
        """Return whether the function does the same with very low and very high numbers from this source."""
        if draw.is_replayable or draw.site is None:
            return False
        try:
            others = ((survey.forced or {}) | {draw.site: outcome.value} for outcome in outcomes_of(draw))
            return all(survey.is_same_as(self._survey(inputs, forced)) for forced in others)
        except _REFUSALS as error:
            raise_if_fatal(error)
            return False

    def _full_survey(self, inputs: PyTree, forced: Forced | None = None) -> _Survey:
        survey = self._survey(inputs, forced)
        survey.idle = {draw.source for draw in survey.draws if self._is_idle(draw, inputs, survey)}
        if survey.draws and key_inputs(inputs):  # Only then can the port be blamed for a fixed key.
            with self.fn.state.watched():
                wrt = _free(inputs, self.frozen)
                survey.seeded = seeded_origins(self.seed, lambda: _forward(self.fn, inputs, TensorIO(), wrt))
        return survey

    def trace(self, case: Case, backward_pass: str) -> Trace:
        def run(io: TensorIO) -> dict[Hashable, np.ndarray]:
            with grad_mode(True), plain_kernels():
                results = self.passes[case["label"]](backward_pass, io)
            return {key.stored(): x for key, x in results.items()}

        return TracedRun(run, widen_input).trace()

    def _case(self, label: str, inputs: PyTree, survey: _Survey, is_users_own: bool = False) -> Case:
        outputs = survey.outputs
        floats = {}
        if self.order and _free(inputs, self.frozen):
            floats = {name: y for name, y in outputs.items() if is_float(y)}
        if self.cotangents is not None:
            drawn = cases.given_cotangents(self.cotangents, floats)
        else:
            drawn = {name: random_like(y, self.rng) for name, y in floats.items()}
        if self.cotangents is not None or not floats:
            factors = cases.PLAIN
        elif is_users_own:
            factors = cases.all_factors(floats)
        else:
            factors = cases.BOTH_SIGNS
        case = cases.new_case(label, inputs, drawn, factors, outputs, self.order, self.frozen, self.rng)
        self.passes[label] = lambda name, io: _drawn_pass(self.fn, case, name, self.seed, survey, io)
        return case

    def _record_forced(self, inputs: PyTree, name: str, forced: Forced) -> list[Draw]:
        try:
            survey = self._full_survey(inputs, forced)
            case = self._case(f" with {name} draws", inputs, survey)
            self.results |= _measure_case(self.passes[case["label"]], case)
        except _REFUSALS as error:  # The outcome then stays unseen, which the report will say.
            raise_if_fatal(error)
            return []
        self.recorded.append(case)
        return survey.draws

    def record_inputs(self, inputs: PyTree) -> None:
        survey = self._full_survey(inputs)
        case = self._case("", inputs, survey, is_users_own=True)
        self.recorded.append(case)
        self.results |= _measure_case(self.passes[""], case, is_users_own=True)
        if is_unrepeatable(lambda: self._survey(inputs).outputs, survey.outputs):
            case["draws"].append(UNREPEATABLE_DRAW.stored())
        explore(survey.draws, functools.partial(self._record_forced, inputs), is_thorough=True)
        if self.order and not case["cotangents"] and not self.frozen:
            self.unchecked.append("gradients, since no float output has a float array as input")

    def record_probes(self, inputs: PyTree) -> None:
        had_nan = _has_nan(self.results)
        scales = dict(cases.scale_probes(inputs))
        for label, probe in (dict(cases.kink_probes(inputs)) | scales).items():
            try:
                case = self._case(label, probe, self._full_survey(probe))
                results = _measure_case(self.passes[label], case, is_rescaled=label in scales)
            except _REFUSALS as error:
                raise_if_fatal(error)
                self.unchecked.append(f"the function{label}, since torch refuses those inputs")
                continue
            if label in scales and _has_nan(results) and not had_nan:
                self.unchecked.append(f"the function{label}, which is outside its domain")
                continue
            self.recorded.append(case)
            self.results |= results


@explaining_memory()
def record_function(
    fn: Callable[..., PyTree],
    inputs: tuple[PyTree, ...],
    order: int,
    probes: bool,
    seed: int,
    cotangents: PyTree | None,
    device: torch.device | str | None,
) -> tuple[Recording, Callable[[Case, str], Trace]]:
    """Return the recording, and a function that makes the traces which it still lacks."""
    arrays = as_numpy(inputs)

    def recorded(placement: Placement) -> _Recorder:
        function = Function(fn, placement, UserState(fn))
        recorder = _Recorder(function, order, cotangents, seed, own_generator(seed))
        with same_random_state(), grad_mode(True), plain_kernels():
            with function.state.watched(), drawing(seed, contextlib.nullcontext):
                recorder.leave_out_what_torch_refuses(arrays)
            recorder.record_inputs(arrays)
            if probes and float_leaves(arrays, "inputs"):
                recorder.record_probes(arrays)
        return recorder

    recorder = with_placement(recorded, inputs, device_for(fn, inputs) if device is None else device)
    given = {"order": recorder.order, "cases": recorder.recorded}
    source = f"torch {torch.__version__}"
    return Recording.of("function", source, given, recorder.results, recorder.unchecked), recorder.trace
