"""Cutting and joining torch's draws, for a port that makes the same numbers in more draws or in fewer.

A `scan` over time draws a mask in pieces, and a `vmap` makes the draws of a whole loop at once. Say torch
draws a row and a column for each of three images, and the port three rows and then three columns. The shapes
do not show which of torch's six numbers belong together. So each usual way to group them is a *plan*, and the
port is run with one plan after the other.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws.draw import Draw
from jaxgrad.parity._draws.outcomes import has_threshold
from jaxgrad.parity._draws.partners import Request, collapsed, partners, shape_for
from jaxgrad.parity._jax_internals import body_of, shuffled_axis

Turns = dict[Draw, int]
"""For each draw that follows a coin, how often that coin's line had been reached before."""


class _Style(NamedTuple):
    """One way to group draws.

    Attributes:
        is_by_line: Only draws from one line, and with the same parameters, are joined.
        is_interleaved: Every second or third draw is joined, and not those in a row.
        axis: Which of the axes that could be cut is cut.
        is_reversed: The port goes through the pieces backwards.
        spare: "first" or "last", if the port may draw noise for more steps than it uses. "skipped" if it
            also draws for the turns of a loop in which a coin has kept torch from drawing.
    """

    is_by_line: bool = False
    is_interleaved: bool = False
    axis: int = 0
    is_reversed: bool = False
    spare: str = ""


_USUAL = (
    _Style(is_by_line=True),
    _Style(),
    _Style(is_by_line=True, is_interleaved=True),
    _Style(is_interleaved=True),
    _Style(axis=1),
    _Style(axis=2),
)
_UNUSUAL = (
    _Style(is_by_line=True, spare="skipped"),
    _Style(is_by_line=True, spare="last"),
    _Style(is_by_line=True, spare="first"),
    _Style(is_by_line=True, is_reversed=True),
    _Style(is_by_line=True, is_reversed=True, spare="last"),
    _Style(is_by_line=True, is_reversed=True, spare="first"),
)


class _Regrouping(NamedTuple):
    """Some of torch's draws, and the same values as JAX cuts them. `axis` is the one that was cut."""

    old: list[Draw]
    new: list[Draw]
    is_across_lines: bool
    axis: int = 0


class Plan(NamedTuple):
    """All of torch's draws, after some have been regrouped.

    Attributes:
        guessed: The new draws, unless this is the only usual way to make them.
        is_usual: If not, it is only worth keeping if it gives torch's results.
    """

    draws: list[Draw]
    guessed: set[Draw]
    is_usual: bool


def plans(all_draws: list[Draw], draws: list[Draw], requests: list[Request]) -> list[Plan]:
    """Return the different ways to regroup `draws` for `requests`. Both are those without a partner."""
    distinct: dict[Hashable, tuple[_Style, list[_Regrouping]]] = {}
    turns = _turns(all_draws)
    for style in (*_USUAL, *_UNUSUAL):
        regroupings = list(_regroupings(draws, list(requests), style, turns))
        if regroupings:
            distinct.setdefault(_identity(regroupings, style), (style, regroupings))
    usual_count = sum(style in _USUAL for style, _ in distinct.values())
    found = []
    for style, regroupings in distinct.values():
        guessed = set()
        replacements: dict[Draw, list[Draw]] = {}
        for regrouping in regroupings:
            replacements |= {draw: [] for draw in regrouping.old}
            replacements[regrouping.old[0]] = regrouping.new
            if usual_count > 1 or regrouping.is_across_lines:
                guessed.update(regrouping.new)
        regrouped = [new for draw in all_draws for new in replacements.get(draw, [draw])]
        found.append(Plan(regrouped, guessed, style in _USUAL))
    return found


def _turns(draws: list[Draw]) -> Turns:
    turns = {}
    tosses: collections.Counter[Hashable] = collections.Counter()
    latest = None
    for draw in draws:
        if draw.values.size == 1 and has_threshold(draw):
            latest = tosses[_line(draw)]
            tosses[_line(draw)] += 1
        elif latest is not None:
            turns[draw] = latest
    return turns


def _identity(regroupings: list[_Regrouping], style: _Style) -> Hashable:
    """Return what is equal for two styles that have come to the same."""
    groups = frozenset((tuple(x.old), len(x.new), x.axis) for x in regroupings)
    has_spare = any(len(x.new[0].parts) > len(x.old) for x in regroupings)
    return groups, style.is_reversed, style.spare if has_spare else ""


def _regroupings(
    draws: list[Draw], requests: list[Request], style: _Style, turns: Turns
) -> Iterator[_Regrouping]:
    while regrouping := _next_regrouping(draws, requests, style, turns):
        yield regrouping
        used = set(regrouping.old)
        draws = [draw for draw in draws if draw not in used]
        for draw in regrouping.new:
            answered = next((request for request in requests if any(partners(draw, request))), None)
            if answered is not None:
                requests.remove(answered)


def _line(draw: Draw) -> Hashable:
    return draw.location and (draw.location.file, draw.location.line)


def _group(draw: Draw, style: _Style) -> Hashable:
    if not style.is_by_line:
        return draw.distribution, draw.shape
    written = tuple(float(x) for x in draw.parameters.values() if not x.ndim)
    return draw.distribution, draw.shape, _line(draw), draw.scaling and tuple(draw.scaling), written


def _next_regrouping(
    draws: list[Draw], requests: list[Request], style: _Style, turns: Turns
) -> _Regrouping | None:
    torch_groups = collections.defaultdict(list)
    for draw in draws:
        torch_groups[_group(draw, style)].append(draw)
    jax_groups = collections.defaultdict(list)
    for request in requests:
        jax_groups[request.distribution, request.shape].append(request)
    for alike, asking in itertools.product(torch_groups.values(), jax_groups.values()):
        draw, request = alike[0], asking[0]
        shape = shape_for(draw, request.distribution)
        if shape is None or shape[: draw.values.ndim] != draw.shape:
            continue
        if request.distribution == "permutation" and not _shuffles_rows_like(draw, request):
            continue
        if regrouping := _in_pieces(draw, shape, asking, style) or _joined(
            alike, shape, request, style, turns
        ):
            return regrouping
    return None


def _shuffles_rows_like(draw: Draw, request: Request) -> bool:
    """Permutations can only be stacked, for a port that shuffles each row by itself."""
    is_last_axis = shuffled_axis(body_of(request.call.program)) == len(request.shape) - 1
    return draw.distribution == "permutation" and is_last_axis and request.shape[-1:] == draw.shape


def _in_pieces(
    draw: Draw, shape: tuple[int, ...], asking: list[Request], style: _Style
) -> _Regrouping | None:
    """Cut the draw, if the port asks often enough to use all the pieces."""
    request = asking[0]
    count, rest = divmod(math.prod(shape), request.size)
    axes = [axis for axis, length in enumerate(draw.shape) if count and length % count == 0]
    if rest or not 1 < count <= len(asking) or not axes:
        return None
    fitting = [axis for axis in axes if _cut_gives(shape, axis, count, request.shape)] or axes
    axis = fitting[style.axis] if style.axis < len(fitting) else fitting[0]
    pieces = _split(draw, count, axis)
    from_same_line = sum(other.call.callers == request.call.callers for other in asking)
    return _Regrouping([draw], pieces[::-1] if style.is_reversed else pieces, from_same_line < count, axis)


def _cut_gives(shape: tuple[int, ...], axis: int, count: int, wanted: tuple[int, ...]) -> bool:
    """Return whether cutting this axis gives pieces of the wanted shape, but for axes of length 1."""
    piece = (*shape[:axis], shape[axis] // count, *shape[axis + 1 :])
    return [length for length in piece if length > 1] == [length for length in wanted if length > 1]


def _joined(
    alike: list[Draw], shape: tuple[int, ...], request: Request, style: _Style, turns: Turns
) -> _Regrouping | None:
    """Stack some of these draws, if there are enough of them to fill the request."""
    count, rest = divmod(request.size, math.prod(shape))
    if rest or count < 2:
        return None
    stride = max(len(alike) // count, 1) if style.is_interleaved else 1
    old = alike[::stride][:count]
    parts = old[::-1] if style.is_reversed else old
    if len(old) < count:
        places = _places_among_spare(parts, count, style, turns)
        if not places:
            return None
        noise = np.random.default_rng(0).standard_normal((count, *old[0].shape))
        placed = dict(zip(places, parts, strict=True))
        spare = [dataclasses.replace(old[0], values=values, operand=None) for values in noise]
        parts = [placed.get(place, spare[place]) for place in range(count)]
    return _Regrouping(old, [_stacked(parts)], len(set(map(_line, old))) > 1)


def _places_among_spare(draws: list[Draw], count: int, style: _Style, turns: Turns) -> list[int]:
    """Return which of the port's `count` pieces these draws are, or nothing if the style does not fit."""
    # Noise that the port does use changes its results for certain. A spare coin might not.
    if not style.spare or draws[0].distribution != "normal":
        return []
    if style.spare == "skipped":
        places = [turns.get(draw, count) for draw in draws]
        return places if max(places) < count and len(set(places)) == len(places) else []
    if 2 * len(draws) <= count:
        return []
    first = count - len(draws) if style.spare == "first" else 0
    return list(range(first, first + len(draws)))


def _spread(draw: Draw, name: str) -> np.ndarray:
    """Return a parameter with an axis for each of the draw's, but for the samples of a categorical one."""
    x = draw.parameters[name]
    return x if name == "probabilities" else np.broadcast_to(x, draw.shape)


def _split(draw: Draw, count: int, axis: int) -> list[Draw]:
    pieces = []
    for i, values in enumerate(np.split(draw.values, count, axis)):
        parameters = dict(draw.parameters)
        for name, x in parameters.items():
            # The last axis of `probabilities` has the categories.
            axes_of_draw = x.ndim - 1 if name == "probabilities" else x.ndim
            if axis < axes_of_draw:
                parameters[name] = np.split(_spread(draw, name), count, axis)[i]
        pieces.append(dataclasses.replace(draw, values=values, parameters=parameters, operand=None))
    return pieces


def _stacked(draws: list[Draw]) -> Draw:
    first = draws[0]
    shared = set(first.parameters).intersection(*(draw.parameters for draw in draws))
    parameters = {name: np.stack([_spread(draw, name) for draw in draws]) for name in shared}
    for name, x in parameters.items():
        if name != "probabilities":
            parameters[name] = collapsed(x)
    values = np.stack([draw.values for draw in draws])
    return dataclasses.replace(
        first,
        values=values,
        parameters=parameters,
        operand=None,
        is_branch=any(draw.is_branch for draw in draws),
        is_clipped=any(draw.is_clipped for draw in draws),
        has_crossed_clips=all(draw.has_crossed_clips for draw in draws if draw.is_clipped),
        is_unused=all(draw.is_unused for draw in draws),
        parts=tuple(draws),
    )
