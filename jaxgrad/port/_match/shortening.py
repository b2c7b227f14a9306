"""From one pair of names for each layer to the fewest rules of `rename=` that say the same."""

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


def starred(pairs: Rules, others: Collection[str]) -> Rules:
    """Merge the pairs of repeated layers, unless the star would also stand for one of the `others`."""
    taken = {_NUMBER.sub("*", name) for name in others}
    for place in range(max((key.count(".") + 1 for key in pairs), default=0)):
        groups = collections.defaultdict(list)
        for key, target in pairs.items():
            if found := _with_star(key, place):
                groups[found[0]].append((key, _templates(target, found[1])))
        merged: dict[str, tuple[str, str]] = {}
        for pattern, members in groups.items():
            common = set.intersection(*(templates for _, templates in members))
            if len(members) > 1 and common and _NUMBER.sub("*", pattern) not in taken:
                merged |= dict.fromkeys((key for key, _ in members), (pattern, min(common)))
        pairs = dict(merged.get(key, (key, target)) for key, target in pairs.items())
    return pairs


def _without_suffix(target: str, rest: str) -> str | None:
    if not rest or target == rest:
        return "" if rest else target
    return target.removesuffix(f".{rest}") if target.endswith(f".{rest}") else None


def by_prefixes(
    pairs: Mapping[str, str], may_have_rule: Callable[[str], bool], prefix: str = "", implied: str = ""
) -> Rules:
    """Return rules for the pairs under `prefix`, whose keys are relative to it.

    `implied` is what the rules so far make of the prefix. It gets a rule of its own if that saves others.
    """
    votes = collections.Counter(_without_suffix(target, rest) for rest, target in pairs.items())
    del votes[None]
    rules = {}
    best = pairs[""] if "" in pairs else max(votes, key=votes.__getitem__, default=None)
    saves = votes[best] - votes[implied] > 1
    if best is not None and best != implied and ("" in pairs or (saves and may_have_rule(prefix))):
        implied = rules[prefix] = best
    children: dict[str, Rules] = {}
    for rest, target in pairs.items():
        if rest:
            key, _, inner = rest.partition(".")
            children.setdefault(key, {})[inner] = target
    for key, inner_pairs in children.items():
        rules |= by_prefixes(inner_pairs, may_have_rule, join(prefix, key), join(implied, key))
    return rules
