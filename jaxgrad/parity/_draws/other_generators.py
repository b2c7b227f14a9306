"""NumPy's and Python's global generators. Their draws cannot be seen one by one, and so are not replayed.

All that shows is that a state has moved. To learn whether that matters, a pass can be made to get only very
low numbers from them, or only very high ones.
"""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxgrad.parity._draws.draw import NUMPY, PYTHON, UNKNOWN, Draw, Site
from jaxgrad.parity._draws.outcomes import Forced
from jaxgrad.parity._pipeline import undone_by

# Both are a Mersenne Twister, whose state is 624 words and a position. It returns each word scrambled.
_WORDS = 624
_FORCED_WORDS = 256  # The numbers after these are random again, so that rejection sampling ends.
_LOW_WORD = 0x00000100  # Not 0, which `random() > 0.0` would tell from all numbers that really come.
_HIGH_WORD = 0xFFFFFFFF
_SETTERS = ((np.random, "set_state"), (np.random, "seed"), (random, "setstate"), (random, "seed"))


def _unscrambled(word: int) -> int:
    """Return the word of the state for which the generator gives this one."""
    for shift, mask in ((-18, 0xFFFFFFFF), (15, 0xEFC60000), (7, 0x9D2C5680), (-11, 0xFFFFFFFF)):
        scrambled = word
        for _ in range(5):  # Each round gets `shift` more bits right.
            shifted = word << shift if shift > 0 else word >> -shift
            word = scrambled ^ (shifted & mask)
    return word


def _force(source: str, is_high: bool) -> None:
    words = np.random.default_rng(0).integers(1 << 32, size=_WORDS, dtype=np.uint32)
    position = _WORDS - _FORCED_WORDS
    words[position:] = _unscrambled(_HIGH_WORD if is_high else _LOW_WORD)
    if source == NUMPY:
        np.random.set_state(("MT19937", words, position, 0, 0.0))  # noqa: NPY002
    else:
        random.setstate((random.getstate()[0], (*words.tolist(), position), None))


def _site(source: str) -> Site:
    return Site("", 0, source)


class OtherGenerators:
    """Tells which of them have been drawn from since it was made."""

    def __init__(self) -> None:
        self._first = self._latest = self._states()
        self._drawn: set[str] = set()
        self._forced: dict[str, float] = {}
        _WATCHING.add(self)

    @staticmethod
    def _states() -> tuple[Any, Any]:
        return np.random.get_state(), random.getstate()  # noqa: NPY002

    def note_draws(self) -> None:
        numpy_state, python_state = self._states()
        if not all(map(np.array_equal, self._latest[0], numpy_state)):
            self._drawn.add(NUMPY)
        if python_state != self._latest[1]:
            self._drawn.add(PYTHON)

    def note_reset(self) -> None:
        self._latest = self._states()

    def force(self, forced: Forced) -> None:
        for source in (NUMPY, PYTHON):
            if _site(source) in forced:
                self._forced[source] = forced[_site(source)]
                _force(source, is_high=self._forced[source] > 0.5)
                self.note_reset()

    def moved(self) -> list[Draw]:
        """Return an entry for each one that has been drawn from."""
        self.note_draws()
        draws = []
        for source in sorted(self._drawn):
            draw = Draw(UNKNOWN, source=source, site=_site(source))
            if source in self._forced:
                draw.values = np.array([self._forced[source]])
                draw.is_forced = True
            draws.append(draw)
        return draws

    def restore(self) -> None:
        np.random.set_state(self._first[0])  # noqa: NPY002
        random.setstate(self._first[1])


_WATCHING: "weakref.WeakSet[OtherGenerators]" = weakref.WeakSet()


def _announced(setter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_state(*args: Any, **kwargs: Any) -> None:
        for watcher in list(_WATCHING):
            watcher.note_draws()
        setter(*args, **kwargs)
        for watcher in list(_WATCHING):
            watcher.note_reset()

    return set_state


@contextlib.contextmanager
def noticing_resets() -> Iterator[None]:
    """In this block, seeding a generator or restoring its state does not count as a draw.

    Two states do not show whether the one was drawn from the other, so the setters are wrapped.
    """
    with contextlib.ExitStack() as stack:
        for module, name in _SETTERS:
            setter = getattr(module, name)
            stack.enter_context(undone_by(functools.partial(setattr, module, name, setter)))
            setattr(module, name, _announced(setter))
        yield
