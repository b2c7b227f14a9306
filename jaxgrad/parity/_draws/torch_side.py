"""Listing what torch draws, without changing it. This module imports torch."""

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
from jaxgrad.parity._pipeline import undone_by

Aside = Callable[[], contextlib.AbstractContextManager[None]]
_COMPARISONS = ("lt", "le", "gt", "ge")
_DATA_LOADER = os.path.join("torch", "utils", "data")
# Users seed their inputs too. With this added, our noise is not their input.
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


def standard_form(operator: Operator, args: Any, kwargs: Any, result: Any) -> Standard | None:
    """Return None for an operation whose draws do not show in its results, such as a fused kernel."""
    given = named_arguments(operator.func, args, kwargs)
    name = operator.name.strip("_").removesuffix("_like")
    if name == "native_dropout":  # Dropout calls this on a GPU.
        mask = result[1]
        keep = 1 - given["p"]
        return Standard(
            "bernoulli",
            mask,
            {"probability": keep},
            again=lambda given: [given["input"] * mask / (keep or 1), mask.clone()],
        )
    if not torch.is_tensor(result) or result.is_complex():
        return None
    if name == "bernoulli":
        # `torch.bernoulli(p)` has the probabilities as its only argument.
        default = 0.5 if operator.name == "bernoulli_" else given["self"]
        return Standard("bernoulli", result != 0, {"probability": given.get("p", default)})
    if name in ("rand", "uniform"):
        return _scaled("uniform", result, _range, given)
    if name in ("randn", "normal"):
        return _scaled("normal", result, lambda given: (given.get("mean", 0), given.get("std", 1)), given)
    if name == "exponential":
        return _scaled("exponential", result, lambda given: (0, 1 / given.get("lambd", 1)), given)
    if name in ("randint", "random") and (high := given.get("high", given.get("to"))) is not None:
        low = given.get("low", given.get("from", 0))
        return Standard("integer", result.long(), {"low": low, "high": high})
    if name == "randperm":
        return Standard("permutation", result.long(), {})
    if name == "multinomial":
        weights = given["self"].double()
        distribution = "categorical" if given.get("replacement") or result.shape[-1] == 1 else "choice"
        return Standard(distribution, result, {"probabilities": weights / weights.sum(-1, keepdim=True)})
    if name in ("poisson", "standard_gamma", "sample_dirichlet"):
        return Standard(name.rpartition("_")[2], result, {"parameter": given["self"]})
    return None


def _compact(x: Any) -> np.ndarray:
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


class DrawRecorder(OperatorMode):
    """While it is active, each draw is listed, and followed until it meets the data.

    Attributes:
        draws: In the order in which they were made.
        layers: The stack of the modules that are running, which the caller keeps.
        is_data: Whether a loop is outside its model, likewise.
        generators: The first state of each generator that an operation was given.
    """

    def __init__(self, aside: Aside, forced: Forced | None = None) -> None:
        super().__init__()
        self.aside = aside
        self.forced = forced or Forced()
        self.draws: list[Draw] = []
        self.layers = [""]
        self.is_data = False
        self.generators: list[RandomState] = []
        self._started_from: set[bytes] = set()
        self._derived = WeakIdKeyDictionary()
        """For memory that is computed from one draw alone, that draw, and whether it is still unchanged."""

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
        return location and dataclasses.replace(location, layer=self.layers[-1])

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
        inputs = list(filter(is_dense, inputs))
        own = next((x for x in inputs if x.untyped_storage() in self._derived), None)
        if own is not None and operator.name in ("t", "transpose", "permute"):
            del self._derived[own.untyped_storage()]  # What it meets from here on is in another layout.
            return
        if own is None or operator.is_view or not operator.reads_values({}):
            return
        draw, is_unchanged = self._derived[own.untyped_storage()]
        others = [x for x in inputs if x.untyped_storage() not in self._derived]
        if operator.name in ("_local_scalar_dense", "is_nonzero"):
            draw.is_branch = True
        elif operator.name == "div_" and is_unchanged and draw.distribution == "bernoulli" and draw.location:
            # That is how dropout goes on, which attention calls without any function of Python's.
            draw.location = dataclasses.replace(draw.location, operation="dropout")
        elif operator.name.rstrip("_") in _COMPARISONS and is_unchanged and draw.distribution == "uniform":
            with self.aside():
                self._note_threshold(draw, args[1] if args[0] is own else args[0])
        elif any(x.numel() > 1 for x in others):
            # What the model has computed is in no batch.
            if self.is_data and draw.operand is None and any(x.grad_fn is not None for x in others):
                draw.is_data = False
            met = [x for x in others if x.is_floating_point() and x.numel() == draw.values.size]
            if met and draw.operand is None and not any(y is met[0] for y in outputs):
                with self.aside():
                    draw.operand = samples_of(to_numpy(met[0]))
            return
        for y in filter(is_dense, outputs):
            self._derived[y.untyped_storage()] = draw, False

    def _note_threshold(self, draw: Draw, threshold: Any) -> None:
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
    recorder = DrawRecorder(aside, forced)
    with seeded(seed, aside) as others, undone_by(functools.partial(_restore, recorder.generators, aside)):
        with recorder.active():
            yield recorder
        recorder.draws += others.moved()
