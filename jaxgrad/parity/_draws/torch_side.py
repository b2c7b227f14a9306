"""Listing what torch draws, without changing it. This module imports torch.

torch and JAX cannot be seeded alike, so the port is given torch's own numbers. For that, each random
operation is split into a draw from a standard distribution and arithmetic on it. `x.normal_(2, 3)` is listed
as standard normal numbers, with a shift of 2 and a scale of 3. The port then applies its own shift and scale,
so a wrong one shows in its results.

A draw is also followed until it meets the data, since that helps to pair it with one of JAX's. For
`x * (torch.rand_like(x) < 0.9)` the recorder notes the threshold 0.9, and a few elements of `x`.
"""

import contextlib
import dataclasses
import functools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.tensors import to_numpy
from jaxgrad._bridge.torch_internals import named_arguments, running_node
from jaxgrad.parity._cause.frames import Stack, current_frames
from jaxgrad.parity._draws.draw import UNKNOWN, Draw, Parameters, is_certain, samples_of, unseen_sides
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, OperatorMode, tensors_in
from jaxgrad.parity._float64.settings import RandomState, generators
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._modules import ModuleTracker
from jaxgrad.parity._pipeline import undone_by

Aside = Callable[[], contextlib.AbstractContextManager[None]]
_COMPARISONS = ("lt", "le", "gt", "ge")
_DATA_LOADER = os.path.join("torch", "utils", "data")
# Users seed their inputs too. With this added, the check's noise is not their input.
_OWN_STREAM = 0x6A617867
_LARGEST_BELOW_ONE = 1 - 2**-8  # In every float dtype.


class Standard(NamedTuple):
    """A random operation, split into a draw from a standard distribution and arithmetic on that.

    Attributes:
        again: Repeats the arithmetic on other arguments, by their names, and returns the operation's results.
    """

    distribution: str
    values: torch.Tensor
    parameters: dict[str, Any]
    scaling: tuple[Any, Any] | None = None
    again: Callable[[dict[str, Any]], list[torch.Tensor]] | None = None


def _scaled(
    distribution: str, result: torch.Tensor, scaling: Callable[[dict[str, Any]], Any], given: dict[str, Any]
) -> Standard:
    shift, scale = scaling(given)
    if not torch.is_tensor(shift) and not torch.is_tensor(scale) and (shift, scale) == (0, 1):
        return Standard(distribution, result, {}, (0.0, 1.0))
    values = ((result.double() - shift) / scale).nan_to_num(0, 0, 0)
    values = values.to(torch.promote_types(result.dtype, torch.float32))

    def again(given: dict[str, Any]) -> list[torch.Tensor]:
        shift, scale = scaling(given)
        return [shift + scale * values.double()]

    return Standard(distribution, values, {}, (shift, scale), again)


def _range(given: dict[str, Any]) -> tuple[float, float]:
    low = given.get("from", 0.0)
    return low, given.get("to", 1.0) - low


Arguments = dict[str, Any]
"""Those of an operator, by their names in its schema."""


def _dropout(given: Arguments, mask: torch.Tensor) -> Standard:
    keep = 1 - given["p"]

    def again(given: Arguments) -> list[torch.Tensor]:
        return [given["input"] * mask / (keep or 1), mask.clone()]

    return Standard("bernoulli", mask, {"probability": keep}, again=again)


def _bernoulli(given: Arguments, result: torch.Tensor) -> Standard:
    # `torch.bernoulli(p)` has the probabilities as its only argument.
    return Standard("bernoulli", result != 0, {"probability": given.get("p", given["self"])})


def _uniform(given: Arguments, result: torch.Tensor) -> Standard:
    return _scaled("uniform", result, _range, given)


def _normal(given: Arguments, result: torch.Tensor) -> Standard:
    return _scaled("normal", result, lambda given: (given.get("mean", 0), given.get("std", 1)), given)


def _exponential(given: Arguments, result: torch.Tensor) -> Standard:
    return _scaled("exponential", result, lambda given: (0, 1 / given.get("lambd", 1)), given)


def _integer(given: Arguments, result: torch.Tensor) -> Standard | None:
    high = given.get("high", given.get("to"))
    if high is None:  # The range is then that of the dtype.
        return None
    return Standard("integer", result.long(), {"low": given.get("low", given.get("from", 0)), "high": high})


def _permutation(given: Arguments, result: torch.Tensor) -> Standard:
    return Standard("permutation", result.long(), {})


def _multinomial(given: Arguments, result: torch.Tensor) -> Standard:
    weights = given["self"].double()
    distribution = "categorical" if given.get("replacement") or result.shape[-1] == 1 else "choice"
    return Standard(distribution, result, {"probabilities": weights / weights.sum(-1, keepdim=True)})


def _with_one_parameter(distribution: str, given: Arguments, result: torch.Tensor) -> Standard:
    return Standard(distribution, result, {"parameter": given["self"]})


# By the name of torch's operator, without underscores at its ends and without "_like".
_STANDARD_FORMS: dict[str, Callable[[Arguments, torch.Tensor], Standard | None]] = {
    "bernoulli": _bernoulli,
    "rand": _uniform,
    "uniform": _uniform,
    "randn": _normal,
    "normal": _normal,
    "exponential": _exponential,
    "randint": _integer,
    "random": _integer,
    "randperm": _permutation,
    "multinomial": _multinomial,
    "poisson": functools.partial(_with_one_parameter, "poisson"),
    "standard_gamma": functools.partial(_with_one_parameter, "gamma"),
    "sample_dirichlet": functools.partial(_with_one_parameter, "dirichlet"),
}


def standard_form(operator: Operator, args: Any, kwargs: Any, result: Any) -> Standard | None:
    """Return None for an operation whose draws do not show in its results, such as a fused kernel."""
    given = named_arguments(operator.func, args, kwargs)
    if operator.name == "native_dropout":  # Dropout calls this on a GPU.
        return _dropout(given, mask=result[1])
    if operator.name == "bernoulli_":
        given = {"p": 0.5} | given
    name = operator.name.strip("_").removesuffix("_like")
    if name not in _STANDARD_FORMS or not torch.is_tensor(result) or result.is_complex():
        return None
    return _STANDARD_FORMS[name](given, result)


def _compact(x: torch.Tensor | float) -> np.ndarray:
    """Return a parameter as an array of its own, or as one number if all its elements are equal."""
    array = np.array(to_numpy(x.double())) if torch.is_tensor(x) else np.array(float(x))
    return np.array(array.flat[0]) if array.size and (array == array.flat[0]).all() else array


class OtherGenerators:
    """The states of NumPy's and Python's global generators."""

    def __init__(self) -> None:
        self._numpy: Any = np.random.get_state()  # noqa: NPY002
        self._python = random.getstate()

    def moved(self) -> list[Draw]:
        """Return an entry for each one that has been drawn from since."""
        now: Any = np.random.get_state()  # noqa: NPY002
        sources = []
        if not all(map(np.array_equal, self._numpy, now)):
            sources.append("NumPy's generator")
        if random.getstate() != self._python:
            sources.append("Python's `random`")
        return [Draw(UNKNOWN, source=source) for source in sources]

    def restore(self) -> None:
        np.random.set_state(self._numpy)  # noqa: NPY002
        random.setstate(self._python)


@dataclasses.dataclass(frozen=True)
class Forced:
    """The draws of these lines are all put below their threshold, or all above it."""

    is_below: bool = True
    lines: tuple[tuple[str, int], ...] = ()


def forced_passes(draws: list[Draw]) -> dict[str, Forced]:
    """Return the passes that show each draw on the side of its threshold on which it has not been yet."""
    return {
        "low" if is_below else "high": Forced(is_below, tuple((at.file, at.line) for at in locations))
        for is_below, locations in unseen_sides(draws).items()
    }


def _has_many_elements(tensors: list[torch.Tensor]) -> bool:
    return any(x.numel() > 1 for x in tensors)


class DrawRecorder(OperatorMode):
    """While it is active, each draw is listed, and followed until it meets the data.

    Attributes:
        draws: In the order in which they were made.
        modules: Says which module is running, once the caller has attached it to a model.
        generators: The first state of each generator that an operation was given.
    """

    def __init__(self, aside: Aside, modules: ModuleTracker, forced: Forced | None = None) -> None:
        super().__init__()
        self.aside = aside
        self.forced = forced or Forced()
        self.draws: list[Draw] = []
        self.modules = modules
        self.generators: list[RandomState] = []
        self._started_from: set[bytes] = set()
        self._derived = WeakIdKeyDictionary()
        """For memory that is computed from one draw alone, that draw, and whether it is still unchanged."""

    @property
    def is_data(self) -> bool:
        """Whether a draw would belong to the data, as in a training loop outside its model."""
        return False

    def take(self) -> list[Draw]:
        """Return the draws so far that can change a result, and start a new list."""
        draws = self.draws
        self.draws = []
        return [
            draw
            for draw in draws
            if not draw.is_replayable or not is_certain(draw.distribution, draw.parameters, draw.values.size)
        ]

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if not operator.may_draw:
            result = operator.func(*args, **kwargs)
            if self._derived:
                self._follow(operator, args, tensors_in((args, kwargs)), tensors_in(result))
            return result
        with self.aside():
            before = RandomState(kwargs.get("generator"))
        if kwargs.get("generator") is not None:
            self.generators.append(before)
        result = operator.func(*args, **kwargs)
        stack = Stack.of(current_frames())
        with self.aside():
            has_drawn = before.has_moved() or operator.draws_unseen(args, kwargs)
            if not has_drawn or any(_DATA_LOADER in frame.file for frame in current_frames()):
                return result
            # A checkpointed layer makes its draws again in the backward pass.
            is_repeat = running_node() is not None and before.digest() in self._started_from
            self._started_from.add(before.digest())
        location = self._location(stack, operator)
        if location is not None and (location.file, location.line) in self.forced.lines:
            self._force(operator, args, result)
        if not is_repeat:
            with self.aside():
                self._list(operator, args, kwargs, result, location)
        return result

    def _location(self, stack: Stack, operator: Operator) -> Location | None:
        # The innermost function of torch's says most, as "dropout" does inside "bernoulli_".
        public = [
            frame.function
            for frame in stack.called
            if frame.file.endswith("functional.py") or frame.function.endswith("sample")
        ]
        location = stack.location(public[-1] if public else operator.name.strip("_"))
        return location and dataclasses.replace(location, layer=self.modules.current)

    def _force(self, operator: Operator, args: Any, result: Any) -> None:
        if operator.name == "native_dropout":
            x, rate, _ = args
            output, mask = result
            mask.fill_(self.forced.is_below)
            output.copy_(x * mask / (1 - rate or 1))
        elif operator.name.startswith("bernoulli"):
            result.fill_(self.forced.is_below)
        elif operator.name in ("rand", "rand_like", "uniform_"):
            result.fill_(0 if self.forced.is_below else _LARGEST_BELOW_ONE)

    def _list(self, operator: Operator, args: Any, kwargs: Any, result: Any, at: Location | None) -> None:
        standard = standard_form(operator, args, kwargs, result)
        if standard is None:
            self.draws.append(Draw(UNKNOWN, location=at, source=operator.name, is_data=self.is_data))
            return
        parameters: Parameters = {name: _compact(x) for name, x in standard.parameters.items()}
        if "probabilities" in parameters:  # Its last axis says how many categories there are.
            parameters["probabilities"] = np.array(to_numpy(standard.parameters["probabilities"]))
        draw = Draw(standard.distribution, np.array(to_numpy(standard.values)), parameters, location=at)
        draw.is_data = self.is_data and not any(x.requires_grad for x in tensors_in(args))
        if standard.scaling is not None and not any(map(torch.is_tensor, standard.scaling)):
            shift, scale = standard.scaling
            draw.scaling = float(shift), float(scale)
        self.draws.append(draw)
        if operator.name == "native_dropout":
            draw.operand = samples_of(to_numpy(args[0]))
        elif is_dense(result):
            self._derived[result.untyped_storage()] = draw, True

    def _follow(
        self, operator: Operator, args: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        """Note what an operation does with a draw, if it reads one or something computed from one alone."""
        inputs = list(filter(is_dense, inputs))
        drawn = next((x for x in inputs if x.untyped_storage() in self._derived), None)
        if drawn is None:
            return
        if operator.name in ("t", "transpose", "permute"):
            del self._derived[drawn.untyped_storage()]  # What it meets from here on is in another layout.
            return
        if operator.is_view or not operator.reads_values({}):
            return
        draw, _ = self._derived[drawn.untyped_storage()]
        others = [x for x in inputs if x.untyped_storage() not in self._derived]
        if not self._note_use(operator, args, drawn) and _has_many_elements(others):
            self._note_operand(draw, others, outputs)
            return
        for y in filter(is_dense, outputs):
            self._derived[y.untyped_storage()] = draw, False

    def _note_use(self, operator: Operator, args: Any, drawn: torch.Tensor) -> bool:
        """Note it if the operation shows what the draw is for, and return whether it does."""
        draw, is_unchanged = self._derived[drawn.untyped_storage()]
        if operator.name in ("_local_scalar_dense", "is_nonzero"):
            draw.is_branch = True
            return True
        if not is_unchanged:
            return False
        if operator.name == "div_" and draw.distribution == "bernoulli" and draw.location:
            # That is how dropout goes on, which attention calls without any function of Python's.
            draw.location = dataclasses.replace(draw.location, operation="dropout")
            return True
        if operator.name.rstrip("_") in _COMPARISONS and draw.distribution == "uniform":
            with self.aside():
                self._note_threshold(draw, args[1] if args[0] is drawn else args[0])
            return True
        return False

    def _note_operand(self, draw: Draw, others: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """The draw meets these tensors. Keep a sample of the first one of its own size that it ever meets."""
        if draw.operand is not None:
            return
        if self.is_data and any(x.grad_fn is not None for x in others):
            draw.is_data = False  # What the model has computed is in no batch.
        met = [x for x in others if x.is_floating_point() and x.numel() == draw.values.size]
        if met and not any(y is met[0] for y in outputs):  # An operation in place has overwritten it.
            with self.aside():
                draw.operand = samples_of(to_numpy(met[0]))

    def _note_threshold(self, draw: Draw, threshold: torch.Tensor | float) -> None:
        shift, scale = draw.scaling or (0.0, 1.0)
        probability = (_compact(threshold) - shift) / (scale or 1)
        if probability.ndim == 0 or probability.shape == draw.shape:
            draw.parameters.setdefault("probability", np.asarray(probability))


@contextlib.contextmanager
def seeded(seed: int, aside: Aside) -> Iterator[OtherGenerators]:
    """Make the block draw the same each time, and leave the global generators as they were."""
    others = OtherGenerators()
    with aside():
        own = RandomState()
    with undone_by(others.restore), undone_by(functools.partial(_restore, [own], aside)):
        for generator in generators():
            generator.manual_seed(seed + _OWN_STREAM)
        yield others


def _restore(states: list[RandomState], aside: Aside) -> None:
    with aside():
        for state in reversed(states):
            state.restore()


@contextlib.contextmanager
def drawing(seed: int, aside: Aside, forced: Forced | None = None) -> Iterator[DrawRecorder]:
    """List the draws of a `seeded` block. The generators that it brings along end as they began too."""
    recorder = DrawRecorder(aside, ModuleTracker(), forced)
    with seeded(seed, aside) as others, undone_by(functools.partial(_restore, recorder.generators, aside)):
        with recorder.active():
            yield recorder
        recorder.draws += others.moved()
