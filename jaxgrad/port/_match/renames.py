"""The user's `rename=`: from a torch name to the JAX names that it is split, fused or stacked into."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxgrad._bridge.names import Patterns, join

Names = str | tuple[str, ...]


class FusedPart(NamedTuple):
    """Which of how many fused layers one is."""

    number: int = 0
    total: int = 1


class Renamed(NamedTuple):
    targets: tuple[str, ...]
    """Several if the layer is split."""
    pattern: str | None = None
    """The key that matched."""
    is_whole: bool = False
    """The key named all of it, and not just a prefix."""
    part: FusedPart = FusedPart()
    stack: tuple[int, ...] = ()
    """The numbers that stars stood for, for which the target has no star."""


def _as_names(side: object) -> tuple[str, ...]:
    """Empty if it is neither a name nor several."""
    if isinstance(side, str):
        return (side,)
    if isinstance(side, tuple | list) and all(isinstance(name, str) for name in side):
        return tuple(side)
    return ()


class Renames:
    def __init__(self, rename: Mapping[Any, Names]) -> None:
        self.as_given: Mapping[Any, Any] = rename
        self.blanks = [key for key, value in rename.items() if value is ...]
        """The keys that were pasted from a `MatchError` without filling in their values."""
        self._rules: dict[str, tuple[tuple[str, ...], FusedPart]] = {}
        for key, value in rename.items():
            if value is ...:
                continue
            sources = _as_names(key)
            targets = _as_names(value)
            if not sources or not targets:
                raise TypeError(f"rename must map names or tuples of names, got {key!r}: {value!r}")
            if len(sources) > 1 and len(targets) > 1:
                raise ValueError(
                    f"rename has several names on both sides of {key!r}: give each pair its own entry"
                )
            for i, source in enumerate(sources):
                if source in self._rules:
                    raise ValueError(f"rename has {source!r} twice")
                self._rules[source] = tuple(targets), FusedPart(i, len(sources))
        self.patterns = Patterns("rename", self._rules)

    def __call__(self, name: str) -> Renamed:
        if not (found := self.patterns.find(name)):
            return Renamed((name,))
        pattern, stars, rest = found
        templates, part = self._rules[pattern]
        targets = []
        for target in templates:
            for star in stars:
                target = target.replace("*", star, 1)
            targets.append(join(target, rest))
        stars_left_over = stars[templates[0].count("*") :]
        stack = tuple(int(star) for star in stars_left_over if star.isdecimal())
        return Renamed(tuple(targets), pattern, not rest, part, stack)

    def then_stacked(self, renamed: Renamed) -> Renamed | None:
        """Apply a rule that stacks layers to the result of another rule, or return None if there is none.

        With `{"blocks.*.attn": "blocks.*.qkv", "blocks.*": "blocks"}`, the first rule gives `blocks.3.qkv`.
        The second makes that the place 3 in the stack `blocks.qkv`.
        """
        again = [self(target) for target in renamed.targets]
        if renamed.stack or not all(found.stack and len(found.targets) == 1 for found in again):
            return None
        return renamed._replace(targets=tuple(found.targets[0] for found in again), stack=again[0].stack)
