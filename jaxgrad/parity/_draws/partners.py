"""The ways in which one of torch's draws can stand for one of JAX's.

Each keeps the distribution: it rearranges independent numbers, mirrors them, or applies an exact identity
between two distributions. So if the results agree under any of them, the two sides are equally random.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws.draw import Draw, Parameters, samples_of
from jaxgrad.parity._draws.jax_side import Site
from jaxgrad.parity._judge.tolerances import Replaying

# Gumbel noise of this size makes a category win, whatever its logit is.
_WINNING = 1000.0


@dataclasses.dataclass(eq=False)
class Request:
    """One draw of the JAX side, which its key and its form identify.

    Attributes:
        scaling: The shift and the scale of a uniform draw.
        operand: It is dropped once the request has a partner, to save memory.
        again: The other places that have drawn with this key.
    """

    site: Site
    key: np.ndarray
    parameters: Parameters
    scaling: tuple[float, float] | None = None
    operand: np.ndarray | None = None
    again: list[Site] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, site: Site, key: np.ndarray, seen: Parameters) -> "Request":
        request = cls(site, key, {}, operand=seen.get("operand"))
        if "from" in seen:
            seen = seen | {"to": seen["to"] - seen["from"]}
            if seen["to"].size and not (np.ptp(seen["from"]) or np.ptp(seen["to"])):
                request.scaling = float(seen["from"].flat[0]), float(seen["to"].flat[0])
            if "threshold" in seen:
                with np.errstate(all="ignore"):
                    seen["probability"] = (seen["threshold"] - seen["from"]) / seen["to"]
        for name in seen.keys() - {"from", "to", "threshold", "operand"}:
            x = seen[name].astype(float)
            request.parameters[name] = np.array(x.flat[0]) if x.size and not np.ptp(x) else x
        return request

    @property
    def distribution(self) -> str:
        return self.site.distribution

    @property
    def shape(self) -> tuple[int, ...]:
        return self.site.shape

    def own_values(self, is_turned: bool = False) -> np.ndarray:
        """Return values for a draw without a partner. They only have to be possible, and to vary."""
        rng = np.random.default_rng(self.key.ravel())
        uniform = rng.uniform(0.01, 0.99, self.shape)
        if is_turned:
            uniform = 1 - uniform
        if self.distribution == "bernoulli":
            return uniform < (0.5 if is_turned else self.parameters.get("probability", 0.5))
        if self.distribution == "integer":
            low, high = (self.parameters.get(name, 0) for name in ("low", "high"))
            return np.floor(low + uniform * (high - low)).astype(int)
        if self.distribution == "permutation":
            return uniform.argsort(-1)
        return np.asarray(uniform * 4 - 2 if self.distribution == "normal" else uniform)


class Layout(NamedTuple):
    """torch's values are reshaped to `shape`, transposed by `axes`, and reshaped as JAX has them."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def for_jax(self, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return x.reshape(self.shape).transpose(self.axes).reshape(shape)

    def for_torch(self, x: np.ndarray) -> np.ndarray:
        """Return JAX's array with its elements in torch's order."""
        return x.reshape([self.shape[axis] for axis in self.axes]).transpose(np.argsort(self.axes))


def _merges_into(fine: tuple[int, ...], coarse: tuple[int, ...]) -> bool:
    return set(itertools.accumulate(coarse, operator.mul)) <= set(itertools.accumulate(fine, operator.mul))


@functools.cache
def layouts(theirs: tuple[int, ...], ours: tuple[int, ...]) -> list[Layout]:
    """Return the ways to get from torch's shape to JAX's, those that swap the fewest axes first."""
    if math.prod(theirs) != math.prod(ours):
        return []
    theirs, ours = (tuple(n for n in shape if n != 1) for shape in (theirs, ours))
    fine, coarse = (theirs, ours) if len(theirs) >= len(ours) else (ours, theirs)
    orders = itertools.islice(itertools.permutations(range(len(fine))), Replaying.MOST_LAYOUTS)
    ways = []
    for axes in sorted(orders, key=lambda axes: sum(a > b for a, b in itertools.combinations(axes, 2))):
        shape = tuple(fine[axis] for axis in axes)
        if _merges_into(shape, coarse):
            inverse = tuple(map(int, np.argsort(axes)))
            ways.append(Layout(fine, axes) if fine is theirs else Layout(shape, inverse))
    return ways or [Layout(theirs, tuple(range(len(theirs))))]


def _winners(draw: Draw) -> np.ndarray:
    """Return Gumbel noise with which `argmax` or `top_k` picks torch's categories."""
    categories = np.arange(draw.parameters["probabilities"].shape[-1])
    is_picked = draw.values[..., None] == categories
    if draw.distribution == "categorical":
        return _WINNING * is_picked
    ranks = np.arange(draw.values.shape[-1], 0, -1)[:, None]
    return _WINNING * (ranks * is_picked).sum(-2)


def _scaled(draw: Draw) -> np.ndarray:
    shift, scale = draw.scaling or (0.0, 1.0)
    return shift + scale * draw.values.astype(float)


def _gumbel(draw: Draw) -> np.ndarray:
    # `torch.distributions.Gumbel` keeps its uniform draw away from 0 and 1 in this way.
    limits = np.finfo(np.promote_types(draw.values.dtype, np.float32))
    is_distribution = draw.location is not None and draw.location.operation.endswith("sample")
    uniform = draw.values.astype(float) * (1 - float(limits.eps) * is_distribution)
    return -np.log(-np.log(np.maximum(uniform, float(limits.tiny))))


def _uniform_for_mask(draw: Draw) -> np.ndarray:
    """Return numbers next to the threshold and next to the ends, so that another threshold shows."""
    share = np.where(np.arange(draw.values.size).reshape(draw.shape) % 2, Replaying.EDGE, 1 - Replaying.EDGE)
    probability = draw.parameters.get("probability", 0.5)
    return np.where(draw.values, share * probability, 1 - share * (1 - probability))


# For torch's distribution and JAX's, what turns the one into the other.
_IDENTITIES: dict[tuple[str, str], Callable[[Draw], np.ndarray]] = {
    ("bernoulli", "uniform"): _uniform_for_mask,
    ("uniform", "bernoulli"): lambda draw: draw.values.astype(float),
    ("uniform", "gumbel"): _gumbel,
    ("uniform", "laplace"): lambda draw: -np.sign(_scaled(draw)) * np.log1p(-np.abs(_scaled(draw))),
    ("exponential", "gumbel"): lambda draw: -np.log(draw.values.astype(float)),
    ("exponential", "uniform"): lambda draw: np.exp(-draw.values.astype(float)),
    ("categorical", "gumbel"): _winners,
    ("choice", "gumbel"): _winners,
    ("dirichlet", "beta"): lambda draw: draw.values[..., 0],
}


def shape_for(draw: Draw, distribution: str) -> tuple[int, ...] | None:
    """Return the shape that torch's draw has as one of JAX's, or None if it cannot be one."""
    if draw.distribution == distribution:
        return draw.shape
    if (draw.distribution, distribution) not in _IDENTITIES:
        return None
    if draw.distribution == "categorical":
        return (*draw.shape, draw.parameters["probabilities"].shape[-1])
    if draw.distribution == "choice":
        return draw.parameters["probabilities"].shape
    return draw.shape[:-1] if distribution == "beta" else draw.shape


def _parameters_for(draw: Draw, distribution: str) -> Parameters:
    if distribution == "beta":
        both = np.broadcast_to(draw.parameters["parameter"], draw.shape)
        return {"parameter": both[..., 0], "second parameter": both[..., 1]}
    if draw.distribution == "categorical":
        return {"probabilities": draw.parameters["probabilities"][..., None, :]}
    return draw.parameters


def _like_draw(x: np.ndarray, request: Request) -> np.ndarray | None:
    """Return `x` with a value for each element of the draw. Under `vmap` its last axes may be missing."""
    for padded in (x.shape, x.shape + (1,) * (len(request.shape) - x.ndim)):
        fits = all(a in (1, b) for a, b in zip(padded[::-1], request.shape[::-1], strict=False))
        if fits and len(padded) <= len(request.shape):
            return np.broadcast_to(x.reshape(padded), request.shape)
    return x.reshape(request.shape) if x.size == math.prod(request.shape) else None


def _closeness(theirs: np.ndarray, ours: np.ndarray) -> int:
    """Return 2 if the two operands are the same but for a scale, 1 if they are roughly so, and else 0."""
    if len(np.unique(theirs)) < 4:
        return 0
    with np.errstate(all="ignore"):
        gap = 1 - abs(np.corrcoef(theirs, ours)[0, 1])
    return int(gap < Replaying.SAME_OPERAND) + int(gap < Replaying.LIKE_OPERAND)


class Partner(NamedTuple):
    """One way to answer a request.

    Attributes:
        is_mirrored: One side draws what is kept, and the other what is dropped.
        closeness: How surely the two draws meet the same tensor, from 0 to 2.
        difference: The parameter that differs, with torch's value and JAX's.
        has_same_axes: No axes are merged or split.
    """

    draw: Draw
    layout: Layout
    is_mirrored: bool
    closeness: int
    difference: tuple[str, float, float] | None
    has_same_axes: bool

    @property
    def strength(self) -> tuple[int, bool, bool]:
        return self.closeness, self.difference is None, self.has_same_axes

    def values(self, request: Request) -> np.ndarray:
        draw = self.draw
        convert = _IDENTITIES.get((draw.distribution, request.distribution))
        values = draw.values if convert is None else convert(draw)
        if draw.distribution == "bernoulli" and convert and "probability" in request.parameters:
            # The thresholds are compared directly, so the values can be safe from any rounding.
            values = np.where(draw.values, 0.0, 1 - 2**-8)
        values = self.layout.for_jax(values, request.shape)
        if self.is_mirrored:
            values = ~values if values.dtype == bool else 1 - values.astype(float)
        if request.distribution == "bernoulli" and convert:
            return values < _like_draw(request.parameters["probability"], request)
        return values


def _difference(
    draw: Draw, request: Request, layout: Layout, is_mirrored: bool, shape: tuple[int, ...]
) -> tuple[str, float, float] | None:
    for name, theirs in _parameters_for(draw, request.distribution).items():
        ours = request.operand if name == "probabilities" else request.parameters.get(name)
        if ours is not None and (ours.ndim or theirs.ndim):
            ours = _like_draw(ours, request)
            ours = None if ours is None else layout.for_torch(ours).reshape(shape)
        if ours is None:
            continue
        if name == "probabilities":
            weights = np.exp(ours - ours.max(-1, keepdims=True))
            ours = weights / weights.sum(-1, keepdims=True)
        expected = 1 - theirs if is_mirrored else theirs
        # A computed parameter carries the rounding of the model, which a written one does not.
        share = Replaying.SAME_COMPUTED if theirs.ndim else Replaying.SAME_WRITTEN
        gaps = np.abs(ours - expected) - share * (np.abs(expected) + np.abs(expected).mean())
        if (gaps > Replaying.SAME_WRITTEN / 4).any():
            worst = gaps.argmax()
            return name, *(float(np.broadcast_to(x, gaps.shape).flat[worst]) for x in (theirs, ours))  # type: ignore[return-value]
    return None


def partners(draw: Draw, request: Request) -> Iterator[Partner]:
    """Yield every way in which `draw` can answer `request`, the plainest first."""
    shape = shape_for(draw, request.distribution)
    if shape is None:
        return
    has_threshold = "probability" in draw.parameters or "probability" in request.parameters
    can_mirror = has_threshold and {draw.distribution, request.distribution} <= {"bernoulli", "uniform"}
    operand = None if request.operand is None else _like_draw(request.operand, request)
    ways = layouts(shape, request.shape)
    has_same_axes = sorted(n for n in shape if n > 1) == sorted(n for n in request.shape if n > 1)
    for layout in ways[:1] if draw.distribution == "permutation" else ways:
        closeness = 0
        if draw.operand is not None and operand is not None and shape == draw.shape:
            closeness = _closeness(draw.operand, samples_of(layout.for_torch(operand)))
        difference = _difference(draw, request, layout, False, shape)
        yield Partner(draw, layout, False, closeness, difference, has_same_axes)
        if can_mirror and _difference(draw, request, layout, True, shape) is None:
            yield Partner(draw, layout, True, closeness, None, has_same_axes)


def regrouped(theirs: list[Draw], ours: list[Request]) -> tuple[list[Draw], list[Draw]] | None:
    """Return draws of torch's that JAX makes in more pieces or in fewer, and the same cut as JAX does.

    A `scan` over time draws a mask in pieces, and a `vmap` over an ensemble draws several at once. Both lists
    have only draws without a partner.
    """
    for draw, request in itertools.product(theirs, ours):
        shape = shape_for(draw, request.distribution)
        if shape is None or shape[: draw.values.ndim] != draw.shape or draw.distribution == "permutation":
            continue
        their_size = math.prod(shape)
        our_size = math.prod(request.shape)
        count = max(their_size, our_size) // min(their_size, our_size)
        if (
            their_size == count * our_size
            and sum(x.site.callers == request.site.callers for x in ours) >= count
        ):
            fitting = [i for i, n in enumerate(draw.shape) if n % count == 0]
            if fitting and count > 1:
                axis = next((i for i in fitting if _without(shape, i) == request.shape), fitting[0])
                return [draw], _split(draw, count, axis)
        alike = [x for x in theirs if (x.distribution, x.shape) == (draw.distribution, draw.shape)][:count]
        if our_size == count * their_size and len(alike) == count > 1:
            return alike, [_stacked(alike)]
    return None


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _spread(draw: Draw, name: str) -> np.ndarray:
    """Return a parameter with an axis for each of the draw's, but for the samples of a categorical one."""
    x = draw.parameters[name]
    return x if name == "probabilities" else np.broadcast_to(x, draw.shape)


def _split(draw: Draw, count: int, axis: int) -> list[Draw]:
    pieces = []
    for i, values in enumerate(np.split(draw.values, count, axis)):
        parameters = dict(draw.parameters)
        for name, x in parameters.items():
            if x.ndim > axis + (name == "probabilities"):
                parameters[name] = np.split(_spread(draw, name), count, axis)[i]
        pieces.append(dataclasses.replace(draw, values=values, parameters=parameters, operand=None))
    return pieces


def _stacked(draws: list[Draw]) -> Draw:
    first = draws[0]
    shared = set(first.parameters).intersection(*(draw.parameters for draw in draws))
    parameters = {name: np.stack([_spread(draw, name) for draw in draws]) for name in shared}
    for name, x in parameters.items():
        if name != "probabilities" and not np.ptp(x):
            parameters[name] = np.array(x.flat[0])
    values = np.stack([draw.values for draw in draws])
    return dataclasses.replace(first, values=values, parameters=parameters, operand=None)
