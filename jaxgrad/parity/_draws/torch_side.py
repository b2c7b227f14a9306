"""Listing what torch draws, without changing it. This module imports torch.

torch and JAX cannot be seeded alike, so the port is given torch's own numbers. For that, each random
operation is split into a draw from a standard distribution and arithmetic on it. `x.normal_(2, 3)` is listed
as standard normal numbers, with a shift of 2 and a scale of 3. The port then applies its own shift and scale,
so a wrong one shows in its results.

What the code then does with a draw is noted by `uses.py`. A pass that is to show a rare outcome has some of
its draws overwritten, as `outcomes.py` has planned.
"""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxgrad._bridge.tensors import to_numpy
from jaxgrad._bridge.torch_internals import named_arguments, running_node
from jaxgrad.parity._cause.frames import Stack, current_frames
from jaxgrad.parity._draws.draw import (
    SINGLE_UNDERFLOW,
    UNKNOWN,
    Draw,
    Parameters,
    Site,
    is_certain,
    samples_of,
)
from jaxgrad.parity._draws.other_generators import OtherGenerators
from jaxgrad.parity._draws.outcomes import Forced
from jaxgrad.parity._draws.reads import noticing_reads
from jaxgrad.parity._draws.uses import Aside, Reach, Uses, compact
from jaxgrad.parity._float64.operators import Operator, OperatorMode, tensors_in
from jaxgrad.parity._float64.settings import RandomState, generators
from jaxgrad.parity._judge.finding import Location
from jaxgrad.parity._modules import ModuleTracker
from jaxgrad.parity._pipeline import undone_by

_DATA_LOADER = os.path.join("torch", "utils", "data")
# Users seed their inputs too. With this added, the check's noise is not their input.
_OWN_STREAM = 0x6A617867
_MOST_FORCED = 256  # Of one line. The later draws are left alone, so that a loop that waits for one ends.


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


def _overwrite(operator: Operator, args: Any, result: Any, standard: Standard, value: float) -> None:
    """Give all elements of a draw this standard value, as far as they can have it."""
    if operator.name == "native_dropout":
        x, rate, _ = args
        output, mask = result
        mask.fill_(value)
        output.copy_(x * mask / (1 - rate or 1))
    elif standard.scaling is not None:
        shift, scale = standard.scaling
        if standard.distribution == "uniform":
            value = min(value, 1 - torch.finfo(result.dtype).eps / 2)
        scaled = shift + scale * value
        if torch.is_tensor(scaled):
            result.copy_(scaled)
        else:
            result.fill_(scaled)
    elif standard.distribution == "dirichlet":
        result.fill_((1 - value) / max(result.shape[-1] - 1, 1))
        result[..., 0] = value if result.shape[-1] > 1 else 1
    elif standard.distribution == "permutation":
        result.copy_(torch.arange(len(result)).roll(int(value)))
    elif standard.distribution == "integer":
        result.fill_(min(max(value, standard.parameters["low"]), standard.parameters["high"] - 1))
    elif standard.distribution == "categorical":
        possible = standard.parameters["probabilities"][..., int(value) : int(value) + 1] > 0
        if possible.numel():
            result.masked_fill_(possible, value)
    else:
        result.fill_(value)


class DrawRecorder(OperatorMode):
    """While it is active, each draw is listed, and followed until it meets the data.

    Attributes:
        draws: In the order in which they were made.
        modules: Says which module is running, once the caller has attached it to a model.
        generators: The first state of each generator that an operation was given.
        reach: If the caller sets one, it is told of every operation.
    """

    def __init__(self, aside: Aside, modules: ModuleTracker, forced: Forced | None = None) -> None:
        super().__init__()
        self.aside = aside
        self.forced = forced or {}
        self.draws: list[Draw] = []
        self.modules = modules
        self.generators: list[RandomState] = []
        self.uses = Uses(aside)
        self.reach: Reach | None = None
        self._sites: dict[str, Site | None] = {}  # By the origin of the draw.
        self._counts: collections.Counter[Site] = collections.Counter()
        self._hooks = contextlib.ExitStack()
        self._depth = 0  # `torch.cond` enters the mode again.

    @property
    def is_data(self) -> bool:
        """Whether a draw would belong to the data, as in a training loop outside its model."""
        return False

    def __enter__(self) -> "DrawRecorder":
        if not self._depth:
            self._hooks.enter_context(noticing_reads(self._on_read))
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._hooks.close()
        super().__exit__(*exception)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with undone_by(self._hooks.close), super().active():
            yield

    def _on_read(self, tensor: torch.Tensor, values: Any) -> Any:
        if self.reach is not None:
            self.reach.note_read(tensor)
        return self.uses.note_read(tensor, values)

    def take(self) -> list[Draw]:
        """Return the draws so far that can change a result, and start a new list."""
        draws = self.draws
        self.draws = []
        self.uses.let_go()
        return [
            draw
            for draw in draws
            if not draw.is_replayable or not is_certain(draw.distribution, draw.parameters, draw.values.size)
        ]

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        listed = len(self.draws)
        if operator.may_draw:
            result = self._draw(operator, args, kwargs)
        else:
            result = operator.func(*args, **kwargs)
            self.uses.follow(operator, args, kwargs, result, self.is_data)
        if self.reach is not None:
            self.reach.note(operator, (args, kwargs), result, self.draws[listed:])
        return result

    def _draw(self, operator: Operator, args: Any, kwargs: Any) -> Any:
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
            origin = before.digest()[:8].hex()
            location = self._location(stack, operator)
            standard = standard_form(operator, args, kwargs, result)
            # A checkpointed layer makes its draws again in the backward pass.
            is_repeat = running_node() is not None and origin in self._sites
            if not is_repeat:
                self._sites[origin] = self._next_site(location, standard)
        site = self._sites[origin]
        value = self._forced_value(site)
        if standard is not None and value is not None:
            _overwrite(operator, args, result, standard, value)  # A float64 run has to see this.
            with self.aside():
                standard = standard_form(operator, args, kwargs, result)
        if not is_repeat:
            draw = Draw(UNKNOWN, location=location, origin=origin, site=site, is_forced=value is not None)
            with self.aside():
                self._list(draw, standard, operator, args, result)
        return result

    def _next_site(self, at: Location | None, standard: Standard | None) -> Site | None:
        if at is None or standard is None:
            return None
        line = Site(at.file, at.line, standard.distribution, standard.values.numel() == 1)
        self._counts[line] += 1
        return line._replace(ordinal=self._counts[line] - 1)

    def _forced_value(self, site: Site | None) -> float | None:
        if site is None or self._counts[site.whole_line()] > _MOST_FORCED:
            return None
        return self.forced.get(site, self.forced.get(site.whole_line()))

    def _location(self, stack: Stack, operator: Operator) -> Location | None:
        # The innermost function of torch's says most, as "dropout" does inside "bernoulli_".
        public = [
            frame.function
            for frame in stack.called
            if frame.file.endswith("functional.py") or frame.function.endswith("sample")
        ]
        location = stack.location(public[-1] if public else operator.name.strip("_"))
        return location and dataclasses.replace(location, layer=self.modules.current)

    def _list(
        self, draw: Draw, standard: Standard | None, operator: Operator, args: Any, result: Any
    ) -> None:
        """Fill in what the operation has drawn, and add it to the list."""
        self.draws.append(draw)
        if standard is None:
            draw.source = operator.name
            draw.is_data = self.is_data
            return
        parameters: Parameters = {name: compact(x) for name, x in standard.parameters.items()}
        if "probabilities" in parameters:  # Its last axis says how many categories there are.
            parameters["probabilities"] = np.array(to_numpy(standard.parameters["probabilities"]))
            weights = args[0]
            if not weights.half().to(weights.dtype).equal(weights):  # They have never been in float16.
                draw.underflow = SINGLE_UNDERFLOW
        draw.distribution = standard.distribution
        draw.values = np.array(to_numpy(standard.values))
        draw.parameters = parameters
        draw.is_data = self.is_data and not any(x.requires_grad for x in tensors_in(args))
        if standard.scaling is not None and not any(map(torch.is_tensor, standard.scaling)):
            shift, scale = standard.scaling
            draw.scaling = float(shift), float(scale)
        if operator.name == "native_dropout":
            draw.operand = samples_of(to_numpy(args[0]))
            draw.spread = draw.values.size
        else:
            self.uses.begin(draw, result)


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
        others.force(recorder.forced)
        with undone_by(recorder.uses.let_go), recorder.active():
            yield recorder
        recorder.draws += others.moved()


def seeded_origins(seed: int, call: Callable[[], object]) -> set[str]:
    """Return the origins of the draws that two calls in a row have in common, since the code seeds them."""
    origins = []
    with drawing(seed, contextlib.nullcontext) as recorder:
        for _ in range(2):
            call()
            origins.append({draw.origin for draw in recorder.take()})
    return origins[0] & origins[1]
