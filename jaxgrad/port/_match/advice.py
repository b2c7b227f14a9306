"""A `MatchError` in few lines, with arguments to paste."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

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


def grouped(problems: list[str], without_hints: Mapping[str, str]) -> list[str]:
    """Return one line for the problems that differ only in their hints and in the numbers of their layers."""
    groups = _by(lambda problem: numbers_starred(without_hints.get(problem, problem)), problems)
    lines = []
    for first, *others in groups.values():
        lines.append(f"{first} (and {len(others)} more like it)" if others else first)
    return lines


def _say_the_same(rules: Rules, given: Renames, pairs: Rules, matched: Collection[str]) -> bool:
    """Whether these rules, added to the user's, give every pair and change no name that has matched."""
    together = Renames(dict(given.as_given) | rules)
    if any(together(name).targets != given(name).targets for name in matched):
        return False
    # A stack's star stands for any number.
    return all(loose(together(key.replace("*", "0")).targets[0]) == loose(x) for key, x in pairs.items())


def _prefixes_in_use(given: Renames, matched: Collection[str]) -> set[str]:
    """Return the prefixes for which a new rule would rename a tensor that has matched already."""
    prefixes = set()
    for name in matched:
        parts = numbers_starred(name).split(".")
        # A rule that is shorter than the user's own for this name would not change it.
        pattern = given(name).pattern
        shortest = len(pattern.split(".")) if pattern else 0
        for length in range(shortest, len(parts) + 1):
            prefixes.add(join(*parts[:length]))
    return prefixes


def _shortest_rules(alignment: Alignment, given: Renames, matched: Collection[str]) -> Rules:
    in_use = _prefixes_in_use(given, matched)
    with_stars = starred(alignment.pairs, [*alignment.open, *in_use])
    with_prefixes = by_prefixes(with_stars, lambda prefix: numbers_starred(prefix) not in in_use)
    for rules in (with_prefixes, with_stars):
        if _say_the_same(rules, given, alignment.pairs, matched):
            return rules
    return alignment.pairs


def _blanks(open_layers: Mapping[str, list[str]]) -> dict[str, Sequence[str]]:
    """Return the keys that the user has to fill in, each with its candidates."""
    blanks: dict[str, Sequence[str]] = {}
    for pattern, names in _by(numbers_starred, open_layers).items():
        candidates, *others = {tuple(map(numbers_starred, open_layers[name])) for name in names}
        # The layers of one list are left open together if their candidates are in one list too.
        are_distinct = len(set(candidates)) == len(candidates)
        if len(names) > 1 and not others and are_distinct:
            blanks[pattern] = candidates
        else:
            blanks |= {name: open_layers[name] for name in names}
    return blanks


def _as_argument(argument: str, lines: list[str]) -> list[str]:
    if not lines:
        return []
    return [f"{argument}={{", *lines, "},"]


def renames_to_paste(alignment: Alignment, given: Renames, matched: Collection[str]) -> list[str]:
    """Return the lines of the shortest `rename=`. `matched` are the tensors that need no rule."""
    lines = []
    for key, target in _shortest_rules(alignment, given, matched).items():
        lines.append(f"    {key!r}: {target!r},")
    for key, candidates in _blanks(alignment.open).items():
        lines.append(f"    {key!r}: ...,  # Fill in one of {', '.join(map(repr, candidates))}.")
    return _as_argument("rename", lines)


def to_paste(argument: str, choices: Mapping[str, list[str]]) -> list[str]:
    """Each key has its first choice. A comment lists the others, since only `check_model` can tell."""
    by_key = {}
    for pattern, names in _by(numbers_starred, choices).items():
        if len(names) > 1 and all(choices[name] == choices[names[0]] for name in names):
            by_key[pattern] = choices[names[0]]
        else:
            by_key |= {name: choices[name] for name in names}
    lines = []
    for key, fitting in by_key.items():
        if fitting:
            first, *others = fitting
            comment = f"  # A guess: {', '.join(map(repr, others[:3]))} would fit too." if others else ""
            lines.append(f"    {key!r}: {first!r},{comment}")
    return _as_argument(argument, lines)
