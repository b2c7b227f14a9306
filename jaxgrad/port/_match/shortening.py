"""From one pair of names for each layer to the fewest rules of `rename=` that say the same.

`starred` merges the layers of a list, and `by_prefixes` then moves what the rules share into a shorter key:

    {"model.h.0.fc": "h.0.fc", "model.h.1.fc": "h.1.fc", "model.norm": "norm"}
    {"model.h.*.fc": "h.*.fc", "model.norm": "norm"}
    {"model": ""}
"""

import collections
import re
from collections.abc import Callable, Collection, Mapping

from jaxgrad._bridge.names import join

Rules = dict[str, str]
_NUMBER = re.compile(r"(?<![^._/])\d+(?![^./])")


def _templates(target: str, index: str) -> set[str]:
    """Return the target with a star for a number that equals `index`. Stars are filled in from the left."""
    numbers = _NUMBER.finditer(target, target.rfind("*") + 1)
    return {f"{target[: x.start()]}*{target[x.end() :]}" for x in numbers if x[0] == index}


def _with_star(key: str, place: int) -> tuple[str, str] | None:
    """Return the key with a star for its part at this place, and that part, if it is a number."""
    parts = key.split(".")
    if place >= len(parts) or not parts[place].isdecimal() or "*" in parts[place:]:
        return None
    return join(*parts[:place], "*", *parts[place + 1 :]), parts[place]


def _starred_at(place: int, pairs: Rules, taken: Collection[str]) -> Rules:
    """Merge the pairs whose keys differ only in the number that is their part at this place."""
    groups: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
    for key, target in pairs.items():
        if found := _with_star(key, place):
            pattern, number = found
            groups[pattern][key] = _templates(target, number)
    merged = {}
    for pattern, templates in groups.items():
        common = set.intersection(*templates.values())
        if len(templates) > 1 and common and _NUMBER.sub("*", pattern) not in taken:
            for key in templates:
                merged[key] = pattern, min(common)
    return dict(merged.get(key, (key, target)) for key, target in pairs.items())


def starred(pairs: Rules, others: Collection[str]) -> Rules:
    """Merge the pairs of repeated layers, unless the star would also stand for one of the `others`."""
    taken = {_NUMBER.sub("*", name) for name in others}
    most_parts = max((key.count(".") + 1 for key in pairs), default=0)
    for place in range(most_parts):
        pairs = _starred_at(place, pairs, taken)
    return pairs


def _without_suffix(target: str, rest: str) -> str | None:
    """Return the part of `target` before `rest`, or None if it does not end with that."""
    if not rest:
        return target
    if target == rest:
        return ""
    if target.endswith(f".{rest}"):
        return target.removesuffix(f".{rest}")
    return None


def by_prefixes(
    pairs: Mapping[str, str], may_have_rule: Callable[[str], bool], prefix: str = "", implied: str = ""
) -> Rules:
    """Return rules for the pairs under `prefix`, whose keys are relative to it.

    `implied` is what the rules so far make of the prefix. It gets a rule of its own if that saves others.
    """
    # Each pair votes for what the prefix would have to become, for that pair to need no rule of its own.
    votes = collections.Counter(_without_suffix(target, rest) for rest, target in pairs.items())
    del votes[None]
    prefix_is_a_layer = "" in pairs
    best = pairs[""] if prefix_is_a_layer else max(votes, key=votes.__getitem__, default=None)
    saves_rules = votes[best] - votes[implied] > 1
    rules = {}
    if (
        best is not None
        and best != implied
        and (prefix_is_a_layer or (saves_rules and may_have_rule(prefix)))
    ):
        rules[prefix] = best
        implied = best
    children: dict[str, Rules] = {}
    for rest, target in pairs.items():
        if rest:
            key, _, inner = rest.partition(".")
            children.setdefault(key, {})[inner] = target
    for key, inner_pairs in children.items():
        rules |= by_prefixes(inner_pairs, may_have_rule, join(prefix, key), join(implied, key))
    return rules
