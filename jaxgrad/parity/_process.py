"""Leaving the process as a check found it, also after Ctrl-C and beside other threads.

A check changes torch's global settings and the user's own model for a while.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_LOCK = threading.RLock()
_OWED: dict[object, Callable[[], object]] = {}
"""What the thread that has the lock has yet to undo, in order."""


def _settle(debt: object) -> None:
    if debt in _OWED:
        _OWED[debt]()
        del _OWED[debt]


@contextlib.contextmanager
def undone_by(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` after the block. If that is itself interrupted, `exclusive` calls it once more."""
    debt = object()
    _OWED[debt] = undo
    try:
        yield
    finally:
        _settle(debt)


def exclusive(check: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let one check run at a time, and finish whatever undoing it has left."""

    @functools.wraps(check)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _LOCK:
            earlier = len(_OWED)
            try:
                return check(*args, **kwargs)
            finally:
                for debt in reversed(list(_OWED)[earlier:]):
                    _settle(debt)

    return locked
