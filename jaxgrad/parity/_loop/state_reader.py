"""Reading the user's JAX optimizers under torch's keys and in torch's layouts.

`optimizer_state.py` lists the parameters that each tree of a state may belong to. Where that leaves a choice,
the values make it: a tree goes to the parameters whose state in torch it is most like, but for a factor.

A tree of an unknown type has no name either. It is *guessed* to be the slot of torch's that it is near to. A
guess can show that the two sides agree, but no fault, since the port may keep something else in it.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link, Piece, read_on_host
from jaxgrad._bridge.models import Values
from jaxgrad._params import PyTree
from jaxgrad.parity._io.fields import AVERAGE, Arrays, WatchedStep
from jaxgrad.parity._judge.keys import Key, Kind, loss_scale_key, state_key, step_key
from jaxgrad.parity._judge.numbers import folded, wide
from jaxgrad.parity._judge.tolerances import Watching
from jaxgrad.parity._loop.optimizer_state import UNNAMED, Placement, Placer, loss_scales
from jaxgrad.parity._loop.run import TorchStep

_FACTORS = {"row_var": "col_var", "exp_avg_sq_row": "exp_avg_sq_col"}
_OTHER_AXIS = _FACTORS | {column: row for row, column in _FACTORS.items()}

Entry = tuple[str, str]
"""A parameter of torch's, and one slot of its state."""
TorchState = Mapping[str, Arrays]


def entry_key(entry: Entry, step: int) -> Key:
    name, slot = entry
    return step_key(Kind.AVERAGE, name, step) if slot == AVERAGE else state_key(name, slot, step)


def _smaller_state(link: Link, slot: str, leaves: Values) -> tuple[str, np.ndarray] | None:
    """Return torch's slot and value for a state that is smaller than its parameter, such as Adafactor's."""
    (piece, *others) = link.pieces
    value = on_host(leaves[piece.path])
    if not value.ndim:  # One number, such as a count, has no layout.
        return slot, value
    if others or piece != Piece(piece.path, piece.layout):  # The leaf is fused, split or stacked.
        return None
    if piece.layout.name == "same":
        return slot, value
    if piece.layout.name == "transpose" and slot in _OTHER_AXIS:
        return _OTHER_AXIS[slot], value.T
    return None


def _links_in(placement: Placement, slot: str, state: TorchState) -> list[Link]:
    """Return the links of the parameters that have this slot on both sides."""
    return [link for link in placement.links(slot) if slot in state.get(link.name, ())]


def _entries(placement: Placement, state: TorchState) -> set[Entry]:
    return {(link.name, slot) for slot in placement.slots for link in _links_in(placement, slot, state)}


def _values(placement: Placement, state: TorchState) -> Iterator[tuple[Entry, np.ndarray]]:
    """Yield the arrays in torch's layout. One is left out if torch has none, as for factors of other axes."""
    params = placement.layout.params
    for slot, leaves in placement.slots.items():
        whole = []
        for link in _links_in(placement, slot, state):
            if all(np.shape(leaves[path]) == params[path].shape for path in link.paths):
                whole.append(link)
            elif (smaller := _smaller_state(link, slot, leaves)) is not None:
                yield (link.name, smaller[0]), smaller[1]
        for link, value in read_on_host(whole, leaves):
            yield (link.name, slot), value


class _Fit(NamedTuple):
    """JAX's arrays are `factor` times torch's, but for the share `misfit` of their size."""

    factor: float
    misfit: float

    @property
    def is_multiple(self) -> bool:
        return self.misfit < Watching.SAME_STATE

    @property
    def distance(self) -> float:
        return self.misfit + abs(self.factor - 1)

    @property
    def unlikeness(self) -> float:
        """The factor only breaks ties, since a port with a wrong factor has to be read too."""
        return self.misfit + Watching.SAME_STATE * min(abs(self.factor - 1), 1)


def _finite_part(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(wide(folded(x)), posinf=0, neginf=0)


def _fits(placement: Placement, state: TorchState) -> list[_Fit]:
    """Return one for each slot."""
    products: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
    for (name, slot), value in _values(placement, state):
        if slot not in state[name] or value.shape != state[name][slot].shape:
            return [_Fit(0.0, 1.0)]
        in_torch = _finite_part(state[name][slot])
        in_jax = _finite_part(value)
        pairs = (in_torch, in_torch), (in_torch, in_jax), (in_jax, in_jax)
        products[slot] += [np.vdot(a, b).real for a, b in pairs]
    fits = []
    for torch_square, product, jax_square in products.values():
        if torch_square and jax_square:
            cosine = product / math.sqrt(torch_square) / math.sqrt(jax_square)
            fits.append(_Fit(product / torch_square, math.sqrt(max(1 - cosine**2, 0))))
        else:
            fits.append(_Fit(1.0, 0.0) if torch_square == jax_square else _Fit(0.0, 1.0))
    return fits or [_Fit(0.0, 1.0)]


def _without_conflicts(ranked: Iterable[tuple[int, Placement, set[Entry]]]) -> list[int]:
    """Take each placement whose arrays and entries no earlier one has taken. Return their indices."""
    chosen = []
    sources = set()
    taken: set[Entry] = set()
    for index, placement, entries in ranked:
        if placement.source not in sources and taken.isdisjoint(entries):
            chosen.append(index)
            sources.add(placement.source)
            taken |= entries
    return chosen


def _choose_named(placements: Sequence[Placement], state: TorchState) -> list[int]:
    options = [(index, placement, _entries(placement, state)) for index, placement in enumerate(placements)]
    options = [option for option in options if option[2]]
    if len(chosen := _without_conflicts(options)) == len(options):
        return chosen  # This is the usual case, in which no value has to be read.
    options.sort(key=lambda option: float(np.mean([fit.unlikeness for fit in _fits(option[1], state)])))
    return _without_conflicts(options)


class _Guess(NamedTuple):
    """That the unnamed placement at `position` holds `slot`."""

    position: int
    slot: str

    def applied(self, unnamed: Sequence[Placement]) -> Placement:
        placement = unnamed[self.position]
        return dataclasses.replace(placement, slots={self.slot: placement.slots[UNNAMED]})


def _are_moments_of_a_multiple(first: _Fit, second: _Fit, beta: float) -> bool:
    """Return whether Adam's two moments are those of another multiple of the gradient than torch's."""
    # A port that keeps plain sums, or corrects their bias, has this factor with the right gradient.
    is_other_convention = math.isclose(first.factor, 1 / (1 - beta), rel_tol=Watching.SAME_STATE)
    is_square = math.isclose(second.factor - 1, first.factor**2 - 1, rel_tol=Watching.SAME_STATE)
    return is_square and first.factor != 1 and not is_other_convention


def _scaled_moments(
    fits: Mapping[_Guess, _Fit], entries: Mapping[_Guess, set[Entry]], step: WatchedStep
) -> list[_Guess]:
    """Return the guesses that confirm each other, as k times the first moment and k² times the second."""
    confirmed = []
    for first in (guess for guess in fits if guess.slot == "exp_avg"):
        names = {name for name, _ in entries[first]}
        beta, *_ = step.groups[min(names)].get("betas", (0,))
        for second in fits:
            is_partner = entries[second] == {(name, "exp_avg_sq") for name in names}
            if is_partner and _are_moments_of_a_multiple(fits[first], fits[second], float(beta)):
                confirmed += [first, second]
    return confirmed


def _unread(step: WatchedStep, placements: Iterable[Placement]) -> dict[str, Arrays]:
    """Return the part of torch's state that is shaped like its parameters, and that these do not cover."""
    read = set().union(*(_entries(placement, step.state) for placement in placements))
    unread: dict[str, Arrays] = {}
    for name, slots in step.state.items():
        for slot, value in slots.items():
            if (name, slot) not in read and slot != "step" and value.shape == step.before[name].shape:
                unread.setdefault(name, {})[slot] = value
    return unread


def _choose_guesses(
    unnamed: Sequence[Placement], unread: TorchState, step: WatchedStep
) -> tuple[list[_Guess], set[Entry]]:
    """Return the guesses to read, and the entries of those that nothing confirms."""
    fits = {}
    entries = {}
    for slot in dict.fromkeys(slot for slots in unread.values() for slot in slots):
        for position in range(len(unnamed)):
            guess = _Guess(position, slot)
            placement = guess.applied(unnamed)
            if (own := _entries(placement, unread)) and (fit := _fits(placement, unread)[0]).is_multiple:
                fits[guess] = fit
                entries[guess] = own
    confirmed = _scaled_moments(fits, entries, step)
    near = [guess for guess, fit in fits.items() if fit.distance < Watching.SAME_STATE]
    ranked = confirmed + sorted(near, key=lambda guess: fits[guess].distance)
    options = [(index, guess.applied(unnamed), entries[guess]) for index, guess in enumerate(ranked)]
    guesses = [ranked[index] for index in _without_conflicts(options)]
    return guesses, set().union(*(entries[guess] for guess in guesses if guess not in confirmed))


class StateReader:
    """Reads the state after one step. The first state that it is given settles where each array belongs.

    That is the real run's, and the float64 runs are then read in the same way.

    Attributes:
        unsure: The results that are only guessed.
    """

    def __init__(self, placer: Placer, step: TorchStep) -> None:
        self.unsure: set[Key] = set()
        self._placer = placer
        self._step = step
        self._chosen: list[int] | None = None
        """The positions among the placements that have names."""
        self._guesses: list[_Guess] = []

    def _placements(self, optimizers: PyTree) -> list[Placement]:
        watched = self._step.whole
        named = self._placer.named(optimizers)
        unnamed = self._placer.unnamed(optimizers) if self._guesses else []
        if self._chosen is None:
            self._chosen = _choose_named(named, watched.state)
            if unread := _unread(watched, [named[index] for index in self._chosen]):
                unnamed = self._placer.unnamed(optimizers)
                self._guesses, unsure = _choose_guesses(unnamed, unread, watched)
                self.unsure = {entry_key(entry, self._step.number) for entry in unsure}
        # Where a guess reaches beyond what was unread, the named state comes later and replaces it.
        return [guess.applied(unnamed) for guess in self._guesses] + [named[index] for index in self._chosen]

    def read(self, optimizers: PyTree) -> Iterator[tuple[Key, np.ndarray]]:
        """Yield each parameter's state, rate and average, and the loss scale."""
        number = self._step.number
        for scale in loss_scales(optimizers):
            yield loss_scale_key(number), scale
        for placement in self._placements(optimizers):
            for entry, value in _values(placement, self._step.whole.state):
                yield entry_key(entry, number), value
            if placement.rate is not None:
                for link in placement.links("step"):
                    yield step_key(Kind.RATE, link.name, number), on_host(placement.rate)
