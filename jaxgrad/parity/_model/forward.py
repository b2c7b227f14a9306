"""The port's first forward pass, in whichever layout it takes its images.

The inputs are in torch's layout, with the channels first. A Flax model mostly wants them last, but nothing
says so. Unless the user does, each layout is tried: the right one runs, and gives outputs near torch's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgrad._bridge.models import JaxModel, Values
from jaxgrad._bridge.pairing import Pairing
from jaxgrad._params import PyTree
from jaxgrad.parity._cause.guard import searching
from jaxgrad.parity._draws.replay import Replay, agreement
from jaxgrad.parity._float64.program import Program
from jaxgrad.parity._judge.finding import Finding
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.rules import is_roughly
from jaxgrad.parity._memory import raise_if_fatal
from jaxgrad.parity._model.jax_side import Channels, JaxPass, assumptions, has_channels
from jaxgrad.parity._model.passes import Part, Reference, outputs_among
from jaxgrad.parity._model.places import Places, until_the_error


class Traced(NamedTuple):
    """A pass of the port that is ready to run: as a function, as a traced program, and with torch's draws."""

    jax_pass: JaxPass
    program: Program
    replay: Replay


class Forward(NamedTuple):
    """The port's forward pass, with its results in the real dtypes."""

    traced: Traced
    real: dict[Part, np.ndarray]

    def has(self, expected: dict[Part, np.ndarray], agree: Callable[[np.ndarray, np.ndarray], bool]) -> bool:
        """Return whether it has each of these results of torch's, as far as `agree` asks."""
        return all(part in self.real and agree(x, self.real[part]) for part, x in expected.items())


@dataclasses.dataclass
class ForwardRunner:
    """Runs the forward pass of one mode after another. `leaves` are torch's weights, in JAX's layout.

    Attributes:
        channels_last: What the user has said, if anything.
        known_layout: The one that an earlier mode has agreed in. A port has only one.
    """

    flax: JaxModel
    fn: Callable[..., PyTree]
    pairing: Pairing
    leaves: Values
    channels_last: bool | None
    known_layout: Channels | None = None

    def _run_in(self, jax_pass: JaxPass, reference: Reference) -> Forward:
        program = jax_pass.program(self.leaves)
        expected = {part: Measured(x) for part, x in reference.real(0).items()}
        replay = Replay(reference.given.draws)
        program.play(replay)
        real = replay.settle(
            lambda: jax_pass.results(program.real(*jax_pass.arguments(self.leaves))),
            functools.partial(agreement, expected),
        )
        return Forward(Traced(jax_pass, program, replay), real)

    def _layouts(self, reference: Reference) -> list[Channels]:
        if self.known_layout is not None:
            return [self.known_layout]
        return assumptions(self.pairing, self.flax, reference.given.inputs, self.channels_last)

    def run(self, reference: Reference) -> Forward | Finding:
        """Return the pass. If the model raises, return the wrong shape that breaks it, or else raise too."""
        outputs = outputs_among(reference.real(0))
        shapes = {part.name: y.shape for part, y in outputs.items()}
        layouts = self._layouts(reference)
        # Without a layer that has channels, agreeing only on moved axes is a fault and not a convention.
        has_choice = len(layouts) > 1 and has_channels(self.pairing)
        disagreeing = []
        failed = []
        for channels in layouts:
            jax_pass = JaxPass(
                self.flax,
                self.fn,
                reference.mode.is_train,
                self.pairing,
                reference.given,
                shapes,
                channels,
                order=0,
            )
            try:
                forward = self._run_in(jax_pass, reference)
            except Exception as error:  # The user's model can raise anything.
                raise_if_fatal(error)
                failed.append((jax_pass, error))
                continue
            if not has_choice:
                self.known_layout = None
                return forward
            if forward.has(outputs, is_roughly):  # In a wrong layout they are nowhere near torch's.
                self.known_layout = channels
                return forward
            disagreeing.append(forward)
        if disagreeing:
            return disagreeing[0]
        return self._wrong_shape(failed, reference)

    def _wrong_shape(self, failed: list[tuple[JaxPass, Exception]], reference: Reference) -> Finding:
        """The layout with which the model gets furthest is most likely the one that was meant."""
        furthest = -1
        outcome: Finding | Exception = failed[0][1]
        for jax_pass, error in failed:
            with searching():  # The model's own error says more than one from the search.
                if torch_trace := reference.trace(0):
                    program = until_the_error(jax_pass, self.leaves)
                    places = Places(jax_pass, program, self.leaves, torch_trace, reference.mode)
                    matched, wrong_shape = places.before_the_error()
                    if matched > furthest:
                        furthest = matched
                        outcome = wrong_shape or error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
