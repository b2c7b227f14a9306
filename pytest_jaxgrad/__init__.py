"""A pytest plugin for recordings that are made once with torch, and then replayed without it.

pytest imports every installed plugin, so this stands outside `jaxgrad`, and imports that only when it is
used.
"""

from __future__ import annotations

import hashlib
import itertools
import pathlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jaxgrad.parity import Recording

_FLAG = "--parity-record"
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        _FLAG, action="store_true", help="make and store what `parity_recording` otherwise loads"
    )


def _path(test: pytest.Item, number: int) -> pathlib.Path:
    """Return the file of a test's first, second or later recording. No two tests share one on any system."""
    name = test.nodeid.partition("::")[2]
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:_LONGEST_NAME]
    if plain != name:
        plain += "-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    suffix = ".zip" if number == 1 else f".{number}.zip"
    return test.path.parent / "recordings" / test.path.stem / (plain + suffix)


@pytest.fixture
def parity_recording(request: pytest.FixtureRequest) -> Callable[[Callable[[], Recording]], Recording]:
    """Load this test's recording. With `--parity-record`, first make it with the given function."""
    from jaxgrad import parity

    numbers = itertools.count(1)

    def recording(make: Callable[[], Recording]) -> Recording:
        __tracebackhide__ = True
        if not callable(make):
            raise TypeError("parity_recording takes a function, as in `lambda: parity.record(torch_fn, x)`")
        path = _path(request.node, next(numbers))
        if request.config.getoption(_FLAG):
            made = make()
            if not isinstance(made, parity.Recording):
                raise TypeError(f"the function has to return a recording, but returned {type(made).__name__}")
            path.parent.mkdir(parents=True, exist_ok=True)
            made.save(path)
        elif not path.exists():
            pytest.fail(f"{path} does not exist. Run pytest {_FLAG} once, where torch is installed.", False)
        return parity.load(path)

    return recording
