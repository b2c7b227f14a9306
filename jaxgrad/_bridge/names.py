"""Dotted names: the user's patterns for them, and the spellings that mean the same."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Hit(NamedTuple):
    """A pattern that a name starts with, what its stars stood for, and the rest of the name."""

    pattern: str
    stars: tuple[str, ...]
    rest: str


def _most_specific_first(pattern: str) -> tuple[int, int]:
    parts = len(pattern.split(".")) if pattern else 0
    return -parts, pattern.count("*")


def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", "([^.]+)") + r"(?:\.|$)")


class Patterns:
    """Prefixes of dotted names, in which `*` stands for one part. It remembers which ever matched."""

    def __init__(self, argument: str, patterns: Iterable[str]) -> None:
        if isinstance(patterns, str):
            patterns = [patterns]
        self.argument = argument
        self._ranks = {x: i for i, x in enumerate(sorted(patterns, key=_most_specific_first))}
        # There may be a pattern for every layer, so those without a star are looked up, and not tried.
        self._regexes = {pattern: _compiled(pattern) for pattern in self._ranks if "*" in pattern}
        self._used: set[str] = set()

    def _hits(self, name: str) -> Iterator[Hit]:
        parts = name.split(".")
        for length in range(len(parts) + 1):
            if (prefix := join(*parts[:length])) in self._ranks and prefix not in self._regexes:
                yield Hit(prefix, (), join(*parts[length:]))
        for pattern, regex in self._regexes.items():
            if found := regex.match(name):
                yield Hit(pattern, found.groups(), name[found.end() :])

    def find(self, name: str) -> Hit | None:
        """Return the longest pattern that `name` starts with."""
        hit = min(self._hits(name), key=lambda hit: self._ranks[hit.pattern], default=None)
        if hit is not None:
            self._used.add(hit.pattern)
        return hit

    def unused(self) -> list[str]:
        unused = [pattern for pattern in self._ranks if pattern not in self._used]
        return [f"{self.argument} has {pattern!r}, which matches nothing" for pattern in unused]


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def loose(name: str) -> str:
    """One spelling for torch's `net.0`, NNX's `net.layers.0` and Linen's `net.layers_0` and `net_0`."""
    with_dots = re.sub(r"_(\d+)(?=\.|$)", r".\1", name)
    return re.sub(r"(^|\.)layers\.(?=\d)", r"\1", with_dots)


def is_under(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(f"{prefix}.")
