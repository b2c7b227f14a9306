"""What a check is. It passes by returning."""

from collections.abc import Callable
from typing import NamedTuple


class Check(NamedTuple):
    part: str
    name: str
    run: Callable[[], object]


class Skipped(Exception):
    """This machine lacks something. The message completes "skipped, since"."""
