"""Dotted names: the user's patterns for them, and the spellings that mean the same."""

import re
from collections.abc import Iterable


class Patterns:
    """Prefixes of dotted names, in which `*` stands for one part. It remembers which ever matched."""

    def __init__(self, argument: str, patterns: Iterable[str]) -> None:
        self.argument = argument
        ordered = sorted(
            [patterns] if isinstance(patterns, str) else patterns,
            key=lambda p: (-len(p.split(".")) * bool(p), p.count("*")),
        )
        self._regexes = {
            p: re.compile(re.escape(p).replace(r"\*", "([^.]+)") + r"(?:\.|$)" * bool(p)) for p in ordered
        }
        self._used: set[str] = set()

    def find(self, name: str) -> tuple[str, tuple[str, ...], str] | None:
        """The longest pattern that `name` starts with, what its stars stood for, and the rest of `name`."""
        for pattern, regex in self._regexes.items():
            if found := regex.match(name):
                self._used.add(pattern)
                return pattern, found.groups(), name[found.end() :]
        return None

    def unused(self) -> list[str]:
        return [
            f"{self.argument} has {p!r}, which matches nothing" for p in self._regexes if p not in self._used
        ]


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def loose(name: str) -> str:
    """One spelling for torch's `net.0`, NNX's `net.layers.0` and Linen's `net.layers_0` and `net_0`."""
    return re.sub(r"(^|\.)layers\.(?=\d)", r"\1", re.sub(r"_(\d+)(?=\.|$)", r".\1", name))


def is_under(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(f"{prefix}.")
