"""Where a watched loop is: the state machine behind `watch`. This module imports torch.

    BETWEEN_PHASES --- begin: the model is called in training --------------------> IN_PHASE
    BETWEEN_PHASES --- reopen: another optimizer steps, with no pass in between --> IN_PHASE
    IN_PHASE       --- end: an optimizer has stepped, or a scaler has skipped ----> BETWEEN_PHASES
    either         --- stop: there are enough rounds, or nothing more can be seen > DONE

`Observer` turns torch's hooks into these transitions.
"""

import enum
import gc

import torch

from jaxgrad.parity._io.fields import WatchedStep
from jaxgrad.parity._loop.copies import parameters_of
from jaxgrad.parity._loop.run import optimizers_of, rounds


class State(enum.Enum):
    BETWEEN_PHASES = enum.auto()
    IN_PHASE = enum.auto()
    DONE = enum.auto()


class Phases:
    """The phases so far. `ended` lacks the one that is under way."""

    def __init__(self) -> None:
        self.state = State.BETWEEN_PHASES
        self.ended: list[WatchedStep] = []
        self._current: WatchedStep | None = None

    @property
    def current(self) -> WatchedStep:
        assert self.state is State.IN_PHASE and self._current is not None
        return self._current

    def begin(self, phase: WatchedStep) -> None:
        assert self.state is State.BETWEEN_PHASES
        self._current = phase
        self.state = State.IN_PHASE

    def reopen(self) -> None:
        self.begin(self.ended.pop())

    def end(self) -> None:
        self.ended.append(self.current)
        self._current = None
        self.state = State.BETWEEN_PHASES

    def stop(self) -> None:
        """A phase that is under way is dropped."""
        self._current = None
        self.state = State.DONE


def _living_optimizers() -> list[torch.optim.Optimizer]:
    """torch keeps no list of its optimizers, and one that starts late shows in no hook until it steps."""
    # `isinstance` would read each object's `__class__`, which a proxy may answer with an error.
    optimizers = [x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer)]
    return [optimizer for optimizer in optimizers if "param_groups" in vars(optimizer)]


def _awaited(phases: list[WatchedStep], model: torch.nn.Module) -> set[str]:
    """Return the parameters that no optimizer has stepped so far, though one exists that holds them."""
    stepped = frozenset().union(*optimizers_of(*phases))
    idle = {name for name, param in model.named_parameters() if param.requires_grad} - stepped
    if not idle:  # This is the usual case, which needs no walk over all objects.
        return set()
    awaited: set[str] = set()
    for optimizer in _living_optimizers():
        held = parameters_of(optimizer, model)
        if stepped.isdisjoint(held):
            awaited |= idle.intersection(held)
    return awaited


def has_enough_rounds(phases: list[WatchedStep], wanted: int, model: torch.nn.Module) -> bool:
    """Return whether there are so many rounds, and no further phase can belong to the last."""
    if len(phases) < wanted:
        return False
    awaited = _awaited(phases, model)
    so_far = [phases[span.start : span.stop] for span in rounds(phases, awaited)]
    if len(so_far) != wanted:
        return len(so_far) > wanted
    if so_far[-1][0].skipped:
        return True
    if awaited:
        return False
    if len(optimizers_of(*phases)) == 1:
        return True
    # With several optimizers, the last round is known to be whole only if it repeats the one before it.
    return len(so_far) > 1 and _order(so_far[-1]) == _order(so_far[-2])


def _order(phases: list[WatchedStep]) -> list[list[list[str]]]:
    return [phase.optimizers for phase in phases]
