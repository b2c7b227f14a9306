"""A `MatchError` in few lines, with arguments to paste."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from jaxgrad._bridge.names import join, loose
from jaxgrad.port._match.alignment import Alignment
from jaxgrad.port._match.renames import Renames
from jaxgrad.port._match.shortening import Rules, by_prefixes, starred

_NUMBER = re.compile(r"(?<=\.)\d+(?=[.:' ]|$)|(?<=_)\d+(?=\.)|^\d+(?=\.|$)")


def numbers_starred(text: str) -> str:
    return _NUMBER.sub("*", text)


def _by(key: Callable[[str], str], items: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def grouped(problems: list[str]) -> list[str]:
    """One line for those that differ only in the numbers of their layers."""
    lines = []
    for first, *others in _by(
        lambda problem: numbers_starred(problem.partition("; of its size")[0]), problems
    ).values():
        lines.append(f"{first} (and {len(others)} more like it)" if others else first)
    return lines


def _say_the_same(rules: Rules, given: Renames, pairs: Rules, matched: Collection[str]) -> bool:
    """Whether these rules, added to the user's, give every pair and change no name that has matched."""
    together = Renames(dict(given.as_given) | rules)
    if any(together(name).targets != given(name).targets for name in matched):
        return False
    # A stack's star stands for any number.
    return all(loose(together(key.replace("*", "0")).targets[0]) == loose(x) for key, x in pairs.items())


def renames_to_paste(alignment: Alignment, given: Renames, matched: Collection[str]) -> list[str]:
    """Return the lines of the shortest `rename=`. `matched` are the tensors that need no rule."""
    pairs = alignment.pairs
    covered = set()
    for name in matched:
        parts = numbers_starred(name).split(".")
        # A rule that is shorter than the one of the user's for this name would not change it.
        length = len(pattern.split(".")) if (pattern := given(name).pattern) else 0
        covered |= {join(*parts[:i]) for i in range(length, len(parts) + 1)}
    others = [*alignment.open, *covered]
    with_stars = starred(pairs, others)
    shortest = by_prefixes(with_stars, lambda prefix: numbers_starred(prefix) not in covered)
    rules = next((x for x in (shortest, with_stars) if _say_the_same(x, given, pairs, matched)), pairs)
    lines = [f"    {key!r}: {target!r}," for key, target in rules.items()]
    for pattern, names in _by(numbers_starred, alignment.open).items():
        # The layers of one list are left open together if their candidates are in one list too.
        choices = {tuple(map(numbers_starred, alignment.open[name])) for name in names}
        is_repeated = len(names) > 1 and len(choices) == 1 and len({*min(choices)}) == len(min(choices))
        for key, options in (
            [(pattern, min(choices))] if is_repeated else [(x, alignment.open[x]) for x in names]
        ):
            lines.append(f"    {key!r}: ...,  # Fill in one of {', '.join(map(repr, options))}.")
    return ["rename={", *lines, "},"] if lines else []


def to_paste(argument: str, choices: Mapping[str, list[str]]) -> list[str]:
    """Each key has its first choice. A comment lists the others, since only `check_model` can tell."""
    lines = []
    for pattern, names in _by(numbers_starred, choices).items():
        is_repeated = len(names) > 1 and all(choices[name] == choices[names[0]] for name in names)
        for key, name in [(pattern, names[0])] if is_repeated else zip(names, names, strict=True):
            if choices[name]:
                first, *others = choices[name]
                comment = f"  # A guess: {', '.join(map(repr, others[:3]))} would fit too." if others else ""
                lines.append(f"    {key!r}: {first!r},{comment}")
    return [f"{argument}={{", *lines, "},"] if lines else []
