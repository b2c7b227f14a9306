"""A `MatchError` in few lines, with arguments to paste."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping

from jaxgrad._bridge.adapters.base import Shape

_NUMBER = re.compile(r"(?<=\.)\d+(?=[.:' ]|$)|(?<=_)\d+(?=\.)|^\d+(?=\.)")
# The last parts of names that the adapters translate.
_ROLES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def _starred(text: str) -> str:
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
        lambda problem: _starred(problem.partition("; of its size")[0]), problems
    ).values():
        lines.append(f"{first} (and {len(others)} more like it)" if others else first)
    return lines


def _layers(shapes: Mapping[str, Shape]) -> dict[str, frozenset[tuple[str, int]]]:
    """Each layer's tensors, with their sizes. A tensor with a name of its own is a layer too."""
    found: dict[str, set[tuple[str, int]]] = {}
    for name, shape in shapes.items():
        layer, _, last = name.rpartition(".")
        role = _ROLES.get(last, last)
        if not layer or role not in (*_ROLES.values(), "bias"):
            layer, role = name, ""
        found.setdefault(layer, set()).add((role, math.prod(shape)))
    return {layer: frozenset(tensors) for layer, tensors in found.items()}


def _rules(shapes: Mapping[str, Shape], with_stars: bool) -> dict[str, frozenset[tuple[str, int]]]:
    """Layers that repeat are one, with a star, and with the size of them all. So is a stack in JAX."""
    layers = _layers(shapes)
    found = {}
    for pattern, names in _by(_starred, layers).items():
        if with_stars and len(names) > 1 and len({layers[name] for name in names}) == 1:
            found[pattern] = frozenset((role, size * len(names)) for role, size in layers[names[0]])
        else:
            found |= {name: layers[name] for name in names}
    return found


def _likeness(pair: tuple[str, str]) -> float:
    """The last parts count most."""
    a, b = pair
    whole = difflib.SequenceMatcher(None, a, b).ratio()
    return whole + difflib.SequenceMatcher(None, a.rpartition(".")[2], b.rpartition(".")[2]).ratio()


def renames(in_torch: Mapping[str, Shape], in_jax: Mapping[str, Shape]) -> dict[str, list[str]]:
    """For the tensors that are left over, the JAX layers that have their sizes, the likeliest first."""
    found: dict[str, list[str]] = {}
    for with_stars in (True, False):
        theirs = _rules(in_torch, with_stars)
        ours = _rules(in_jax, with_stars)
        pairs = [
            (a, b) for a in theirs for b in ours if theirs[a] == ours[b] and a.count("*") >= b.count("*")
        ]
        for source, target in sorted(pairs, key=_likeness, reverse=True):
            taken = {targets[0] for targets in found.values()}
            if found.keys().isdisjoint({source, _starred(source)}) and taken.isdisjoint(
                {target, _starred(target)}
            ):
                found[source] = [target, *(b for a, b in pairs if a == source and b != target)]
    return dict(sorted(found.items()))


def to_paste(argument: str, choices: Mapping[str, list[str]]) -> list[str]:
    """Each key has its first choice. A comment lists the others, since only `check_model` can tell."""
    lines = []
    for pattern, names in _by(_starred, choices).items():
        is_repeated = len(names) > 1 and all(choices[name] == choices[names[0]] for name in names)
        for key, name in [(pattern, names[0])] if is_repeated else zip(names, names, strict=True):
            if choices[name]:
                first, *others = choices[name]
                comment = f"  # A guess: {', '.join(map(repr, others[:3]))} would fit too." if others else ""
                lines.append(f"    {key!r}: {first!r},{comment}")
    return [f"{argument}={{", *lines, "},"] if lines else []
