"""The `rename=` and `layouts=` that a `MatchError` offers, with as few keys as will do."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jaxgrad._bridge.names import join, loose
from jaxgrad.port._match.alignment import Alignment
from jaxgrad.port._match.renames import Renames
from jaxgrad.port._match.shortening import Rules, by_prefixes, starred

_NUMBER = re.compile(r"(?<=\.)\d+(?=[.:' ]|$)|(?<=_)\d+(?=\.)|^\d+(?=\.|$)")


@dataclasses.dataclass
class Advice:
    """What to add to the arguments of `match`.

    Attributes:
        rename: The rules that follow from the models' structure.
        blanks: The keys of `rename=` that the structure does not decide, each with its candidates.
        fitting_layouts: For each key of `layouts=`, those that fit its shape, the likeliest first.
    """

    rename: Rules = dataclasses.field(default_factory=dict)
    blanks: dict[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    fitting_layouts: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def layouts(self) -> dict[str, str]:
        return {key: fitting[0] for key, fitting in self.fitting_layouts.items()}

    def lines(self) -> list[str]:
        """Return both arguments as Python. Comments list the other choices."""
        rules = [f"    {key!r}: {target!r}," for key, target in self.rename.items()]
        for key, candidates in self.blanks.items():
            rules.append(f"    {key!r}: ...,  # Fill in one of {', '.join(map(repr, candidates))}.")
        layouts = []
        for key, (first, *others) in self.fitting_layouts.items():
            comment = f"  # A guess: {', '.join(map(repr, others[:3]))} would fit too." if others else ""
            layouts.append(f"    {key!r}: {first!r},{comment}")
        return _as_argument("rename", rules) + _as_argument("layouts", layouts)


def numbers_starred(text: str) -> str:
    return _NUMBER.sub("*", text)


def _by(key: Callable[[str], str], items: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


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


def advised_renames(alignment: Alignment, given: Renames, matched: Collection[str]) -> Advice:
    """Return the shortest `rename=`. `matched` are the tensors that need no rule."""
    return Advice(_shortest_rules(alignment, given, matched), _blanks(alignment.open))


def advised_layouts(fitting: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the layouts that fit each weight, with one key for the layers of a list if those agree."""
    by_key = {}
    for pattern, names in _by(numbers_starred, fitting).items():
        if len(names) > 1 and all(fitting[name] == fitting[names[0]] for name in names):
            by_key[pattern] = fitting[names[0]]
        else:
            by_key |= {name: fitting[name] for name in names}
    return {key: layouts for key, layouts in by_key.items() if layouts}
