"""The ways in which one of torch's draws can stand for one of JAX's.

Each keeps the distribution: it rearranges independent numbers, mirrors them, or applies an exact identity
between two distributions. So if the results agree under any of them, the two sides are equally random.

Say torch's dropout draws a mask of shape (batch, channels, length), true with probability 0.9. The port draws
uniform numbers of shape (batch, length, channels), and drops where they are below 0.1. torch's mask can stand
for them: it is turned into uniform numbers by an identity, transposed, and mirrored.
"""

import dataclasses
import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._draws.draw import HALF_UNDERFLOW, Draw, Parameters, is_certain, samples_of
from jaxgrad.parity._draws.jax_side import RandomCall, Surroundings
from jaxgrad.parity._draws.outcomes import interval_of
from jaxgrad.parity._judge.tolerances import Replaying

# Gumbel noise of this size makes a category win, whatever its logit is.
_WINNING = 1000.0
# Rounding computed probabilities to half precision may move their mean by this share.
_HALF_ROUNDING = 2.0**-5
# A port may add this much to each probability or uniform number, to keep its logarithm finite.
_GUARD = 2e-6


def _is_constant(x: np.ndarray) -> bool:
    return x.size > 0 and not np.ptp(x)


def collapsed(x: np.ndarray) -> np.ndarray:
    """Return a scalar for a parameter that is the same everywhere."""
    return np.array(x.flat[0]) if _is_constant(x) else x


def _real_probability(probability: np.ndarray, spacing: float) -> np.ndarray:
    """Return how often a uniform number with this spacing is below a threshold. bfloat16 has only 128."""
    if not spacing:
        return probability
    real = np.ceil(probability / spacing) * spacing
    is_rounding = probability.ndim and np.mean(real - probability) <= _HALF_ROUNDING * np.mean(probability)
    return probability if is_rounding else np.asarray(real)


def _rows_of_probabilities(weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the probabilities of each number that `choice` draws. The axes of a `vmap` come first."""
    *batch, count = weights.shape
    if tuple(batch) != shape[: len(batch)]:
        return None
    weights = weights.astype(float).reshape(*batch, *[1] * (len(shape) - len(batch)), count)
    return np.broadcast_to(weights / weights.sum(-1, keepdims=True), (*shape, count))


@dataclasses.dataclass(eq=False)
class Request:
    """One draw of the JAX side, which its key and its form identify.

    Attributes:
        scaling: The shift and the scale of a uniform draw.
        operand: It is dropped once the request has a partner, to save memory.
        again: The other places that have drawn with this key.
        has_no_range: Where a uniform draw's range is empty, if it is anywhere.
        categories: The probabilities that `choice` was given, with a row for each number that it draws.
    """

    call: RandomCall
    key: np.ndarray
    parameters: Parameters
    scaling: tuple[float, float] | None = None
    operand: np.ndarray | None = None
    again: list[RandomCall] = dataclasses.field(default_factory=list)
    has_no_range: np.ndarray | None = None
    categories: np.ndarray | None = None

    @classmethod
    def of(cls, call: RandomCall, key: np.ndarray, around: Surroundings) -> "Request":
        parameters = {name: collapsed(x.astype(float)) for name, x in around.parameters.items()}
        request = cls(call, key, parameters, operand=around.operand)
        if call.distribution == "categorical" and around.operand is not None:
            request.categories = _rows_of_probabilities(around.operand, call.shape)
            request.operand = None
        if around.limits is not None:
            request._read_limits(*around.limits, around.threshold)
        if "probability" in parameters:
            parameters["probability"] = _real_probability(parameters["probability"], call.spacing)
        return request

    def _read_limits(self, low: np.ndarray, high: np.ndarray, threshold: np.ndarray | None) -> None:
        width = high - low
        if _is_constant(low) and _is_constant(width):
            self.scaling = float(low.flat[0]), float(width.flat[0])
        if not width.all():
            self.has_no_range = width == 0
        if threshold is not None and self.call.is_floored:
            # `floor(uniform + x)` jumps once within a range of 1, where the sum is a whole number.
            threshold = 1 - threshold.astype(float) % 1 if self.scaling == (0, 1) else None
        if threshold is not None and (threshold := _like_draw(threshold, self)) is not None:
            with np.errstate(all="ignore"):
                self.parameters["probability"] = collapsed(((threshold - low) / width).astype(float))

    @property
    def is_certain(self) -> bool:
        """Whether it has only one possible outcome, and so needs no partner."""
        return is_certain(self.distribution, self.parameters, self.size)

    @property
    def distribution(self) -> str:
        return self.call.distribution

    @property
    def shape(self) -> tuple[int, ...]:
        return self.call.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def own_values(self, is_turned: bool = False) -> np.ndarray:
        """Return values for a draw without a partner. They only have to be possible, and to vary.

        `is_turned` gives very different ones, to see whether the draw changes any result.
        """
        uniform = np.random.default_rng(self.key.ravel()).uniform(0.01, 0.99, self.shape)
        if not is_turned:
            return self.at_quantile(uniform)
        if self.distribution == "bernoulli":
            return np.asarray(uniform > 0.5)
        if self.distribution == "integer":
            return self.at_quantile(1 - uniform)
        # Noise that is only mirrored would leave the results exactly as far from torch's as they were.
        is_decisive = self.call.picks_category and self.distribution == "gumbel"
        return self.at_quantile((1 - uniform) ** 2) * (_WINNING if is_decisive else 1)

    def at_quantile(self, uniform: np.ndarray | float) -> np.ndarray:
        """Return low values for numbers near 0, and high ones for numbers near 1."""
        uniform = np.broadcast_to(uniform, self.shape)
        if self.distribution == "bernoulli":
            probability = _like_draw(self.parameters.get("probability", np.array(0.5)), self)
            return uniform < (0.5 if probability is None else probability)
        if self.distribution == "integer":
            low, high = (self.parameters.get(name, 0) for name in ("low", "high"))
            return np.floor(low + uniform * (high - low)).astype(int)
        if self.distribution == "permutation":
            return uniform.argsort(-1)
        if self.distribution == "poisson":
            return np.floor(uniform * 100)
        return np.asarray(uniform * 4 - 2 if self.distribution == "normal" else uniform)


Values = dict[Request, np.ndarray]
"""The numbers that an experiment gives some of JAX's draws."""


class Rearrangement(NamedTuple):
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


def _swaps(axes: tuple[int, ...]) -> int:
    return sum(a > b for a, b in itertools.combinations(axes, 2))


@functools.cache
def rearrangements(torch_shape: tuple[int, ...], jax_shape: tuple[int, ...]) -> list[Rearrangement]:
    """Return the ways to get from torch's shape to JAX's, those that swap the fewest axes first.

    The shape with more axes is transposed, in each way after which merging neighbours gives the other one.
    """
    if math.prod(torch_shape) != math.prod(jax_shape):
        return []
    torch_shape = tuple(length for length in torch_shape if length != 1)
    jax_shape = tuple(length for length in jax_shape if length != 1)
    is_torch_finer = len(torch_shape) >= len(jax_shape)
    fine, coarse = (torch_shape, jax_shape) if is_torch_finer else (jax_shape, torch_shape)
    orders = itertools.islice(itertools.permutations(range(len(fine))), Replaying.MOST_LAYOUTS)
    ways = []
    for axes in sorted(orders, key=_swaps):
        transposed = tuple(map(fine.__getitem__, axes))
        if not _merges_into(transposed, coarse):
            continue
        if is_torch_finer:
            ways.append(Rearrangement(fine, axes))
        else:
            inverse = tuple(map(int, np.argsort(axes)))
            ways.append(Rearrangement(transposed, inverse))
    return ways or [Rearrangement(torch_shape, tuple(range(len(torch_shape))))]


def _winners(draw: Draw) -> np.ndarray:
    """Return Gumbel noise with which `argmax` or `top_k` picks torch's categories."""
    categories = np.arange(draw.parameters["probabilities"].shape[-1])
    is_picked = draw.values[..., None] == categories
    if draw.distribution == "categorical":
        return _WINNING * is_picked
    ranks = np.arange(draw.values.shape[-1], 0, -1)[:, None]
    return _WINNING * (ranks * is_picked).sum(-2)


def _uniform_winners(draw: Draw) -> np.ndarray:
    """Return uniform numbers whose Gumbel noise is infinite for torch's categories."""
    return np.where(_winners(draw) > 0, 1.0, 0.5)


def _uniform_for_choice(picked: np.ndarray, request: Request) -> np.ndarray:
    """Return the numbers with which `choice` picks these categories. It looks `1 - uniform` up."""
    if request.categories is None:
        return request.own_values()
    middles = request.categories.cumsum(-1) - request.categories / 2
    return 1 - np.take_along_axis(middles, picked[..., None], -1)[..., 0]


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
    """Return numbers that are safe from any rounding. The thresholds are compared in another way."""
    lower, upper = interval_of(draw)
    return (lower + upper) / 2


# For torch's distribution and JAX's, what turns the one into the other.
_IDENTITIES: dict[tuple[str, str], Callable[[Draw], np.ndarray]] = {
    ("bernoulli", "uniform"): _uniform_for_mask,
    ("uniform", "bernoulli"): lambda draw: draw.values.astype(float),
    ("uniform", "gumbel"): _gumbel,
    ("uniform", "laplace"): lambda draw: -np.sign(_scaled(draw)) * np.log1p(-np.abs(_scaled(draw))),
    ("exponential", "gumbel"): lambda draw: -np.log(draw.values.astype(float)),
    ("exponential", "uniform"): lambda draw: np.exp(-draw.values.astype(float)),
    ("categorical", "gumbel"): _winners,
    ("categorical", "uniform"): _uniform_winners,
    ("choice", "gumbel"): _winners,
    ("dirichlet", "beta"): lambda draw: draw.values[..., 0],
    ("gamma", "loggamma"): lambda draw: np.log(draw.values.astype(float)),
    ("uniform", "permutation"): lambda draw: np.atleast_1d(draw.values).argsort(-1),
    # These two are only for a coin.
    ("integer", "bernoulli"): lambda draw: draw.values > draw.parameters["low"],
    ("bernoulli", "integer"): lambda draw: draw.values.astype(int),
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


def _count(integers: Draw | Request) -> np.ndarray:
    """Return how many values they can have."""
    return integers.parameters["high"] - integers.parameters["low"]


def _parameters_for(draw: Draw, request: Request) -> Parameters:
    """Return what JAX's draw has to have, for the two to be equally distributed."""
    distribution = request.distribution
    if (draw.distribution, distribution) == ("integer", "bernoulli"):
        return {"probability": np.array(0.5)}
    if distribution == "integer" and _is_shift(draw, request):
        return {}
    if len(draw.cuts) > 1 and distribution == "uniform":  # Only an experiment can compare several.
        return {}
    if distribution == "beta":
        both = np.broadcast_to(draw.parameters["parameter"], draw.shape)
        return {"parameter": both[..., 0], "second parameter": both[..., 1]}
    if draw.distribution == "categorical":
        return {"probabilities": draw.parameters["probabilities"][..., None, :]}
    return draw.parameters


def _is_shift(draw: Draw, request: Request) -> bool:
    """Return whether JAX's integers are torch's plus a number, which the port may subtract again."""
    count = _count(draw) if draw.distribution == "integer" else 2
    return not request.parameters["low"].ndim and bool(np.all(_count(request) == count))


def _is_understood(draw: Draw, request: Request) -> bool:
    """Return False for an identity that holds only under a condition, which these two do not meet."""
    pair = draw.distribution, request.distribution
    if pair == ("integer", "bernoulli"):
        return bool(_count(draw) == 2)
    if pair == ("bernoulli", "integer"):
        return _is_shift(draw, request) and bool(np.all(draw.parameters.get("probability") == 0.5))
    if pair == ("uniform", "bernoulli"):
        return len(draw.cuts) <= 1
    if pair == ("categorical", "uniform"):
        is_standard = request.scaling is not None and np.allclose(request.scaling, (0, 1), 0, _GUARD)
        return request.call.picks_category and is_standard
    if pair == ("categorical", "categorical") and request.categories is not None:
        return request.categories.shape[-1] == draw.parameters["probabilities"].shape[-1]
    return True


def _like_draw(x: np.ndarray, request: Request) -> np.ndarray | None:
    """Return `x` with a value for each element of the draw. Under `vmap` its last axes may be missing."""
    for padded in (x.shape, x.shape + (1,) * (len(request.shape) - x.ndim)):
        fits = all(a in (1, b) for a, b in zip(padded[::-1], request.shape[::-1], strict=False))
        if fits and len(padded) <= len(request.shape):
            return np.broadcast_to(x.reshape(padded), request.shape)
    return x.reshape(request.shape) if x.size == math.prod(request.shape) else None


class Closeness(enum.IntEnum):
    """How alike the tensors are that two draws meet."""

    UNRELATED = 0
    """They differ, or one is not known."""
    ALIKE = 1
    SAME = 2
    """They are equal but for a scale."""


def _operand_gap(torch_samples: np.ndarray, jax_samples: np.ndarray) -> float:
    """Return how far their correlation is from 1 or -1. It is NaN if one of them is constant."""
    with np.errstate(all="ignore"):
        a = torch_samples.astype(float) - torch_samples.mean(dtype=float)
        b = jax_samples.astype(float) - jax_samples.mean(dtype=float)
        return float(1 - abs(a @ b) / np.sqrt((a @ a) * (b @ b)))


class ParameterDifference(NamedTuple):
    """A parameter of the distribution that differs, at the element where it does so most."""

    name: str
    in_torch: float
    in_jax: float


class Partner(NamedTuple):
    """One way to answer a request.

    Attributes:
        is_mirrored: Low values stand for high ones, as when one side draws what is kept, and the other what
            is dropped.
        unread: A parameter of torch's whose value in JAX is not known, if there is one.
        operand_gap: 0 if the two draws meet the same tensor, and up to 1 if not. NaN if that is unknown.
        has_same_axes: No axes are merged or split.
    """

    draw: Draw
    rearrangement: Rearrangement
    is_mirrored: bool
    operand_gap: float
    difference: ParameterDifference | None
    has_same_axes: bool
    unread: str = ""

    @property
    def closeness(self) -> Closeness:
        if self.operand_gap < Replaying.SAME_OPERAND:
            return Closeness.SAME
        return Closeness.ALIKE if self.operand_gap < Replaying.LIKE_OPERAND else Closeness.UNRELATED

    @property
    def strength(self) -> tuple[Closeness, bool, bool]:
        """The evidence for this partner, to be compared with another's. The weightiest comes first."""
        return self.closeness, self.difference is None, self.has_same_axes

    @property
    def is_beyond_doubt(self) -> bool:
        return self.closeness is Closeness.SAME and self.difference is None

    @property
    def is_last_resort(self) -> bool:
        """Whether it turns a symmetric draw round, which a port hardly ever does."""
        return self.is_mirrored and "probability" not in self.draw.parameters

    def values(self, request: Request) -> np.ndarray:
        """Return torch's draw in the distribution and the shape that JAX has asked for."""
        draw = self.draw
        if draw.distribution == "uniform" and self.is_mirrored:
            draw = dataclasses.replace(draw, values=1 - draw.values.astype(float))
        convert = _IDENTITIES.get((draw.distribution, request.distribution))
        values = self.rearrangement.for_jax(draw.values if convert is None else convert(draw), request.shape)
        if (draw.distribution, request.distribution) == ("uniform", "bernoulli"):
            return values < _like_draw(request.parameters["probability"], request)
        if request.distribution == "categorical":
            return _uniform_for_choice(values, request)
        if request.distribution == "integer" and _is_shift(draw, request):
            values = values + int(request.parameters["low"] - draw.parameters.get("low", 0))
        if self.is_mirrored and draw.distribution != "uniform":
            return _mirrored(values, request)
        return values

    def for_jax(self, uniform: np.ndarray, request: Request) -> np.ndarray:
        """Return what JAX would get, if torch had drawn these uniform numbers."""
        values = self.rearrangement.for_jax(uniform, request.shape)
        return 1 - values if self.is_mirrored else values


def _mirrored(values: np.ndarray, request: Request) -> np.ndarray:
    if request.distribution == "bernoulli":
        return ~values
    if request.distribution == "permutation":
        return values.argsort(-1)  # Its inverse is just as likely.
    if request.distribution == "integer":
        return int(request.parameters["low"] + request.parameters["high"] - 1) - values
    return -values if request.distribution == "normal" else 1 - values.astype(float)


def _jax_parameter(
    name: str, in_torch: np.ndarray, request: Request, way: Rearrangement, shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return JAX's value of one of torch's parameters, in torch's order. None if it is not known."""
    if request.categories is not None:
        rows = way.for_torch(np.arange(request.size)).reshape(shape)
        return request.categories.reshape(request.size, -1)[rows]
    # JAX picks a category by adding Gumbel noise to logits, so those are the draw's operand.
    is_from_logits = name == "probabilities"
    logits = request.operand if request.call.picks_category else None
    x = logits if is_from_logits else request.parameters.get(name)
    if x is None:
        return None
    if x.ndim or in_torch.ndim:
        x = _like_draw(x, request)
        if x is None:
            return None
        x = way.for_torch(x).reshape(shape)
    if is_from_logits:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
    return x


def _is_ruled_out(first: np.ndarray, second: np.ndarray, underflow: float) -> np.ndarray:
    """Return the categories that only the first probabilities rule out, as a top-k filter does."""
    is_ruled_out = (first == 0) & (second > underflow)
    most = np.where(is_ruled_out, second, 0).max(-1, keepdims=True)
    least = np.where(is_ruled_out, second, 1).min(-1, keepdims=True)
    # `log(p + 1e-8)` leaves the same tiny probability to all of a row's, which a missing filter does not.
    is_guard = (most < _GUARD) & (most < 1.1 * least)
    return is_ruled_out & ~is_guard


def _difference(
    draw: Draw, request: Request, way: Rearrangement, shape: tuple[int, ...], *, is_mirrored: bool
) -> ParameterDifference | None:
    """Return the first parameter that differs. `shape` is `shape_for` the draw."""
    for name, in_torch in _parameters_for(draw, request).items():
        in_jax = _jax_parameter(name, in_torch, request, way, shape)
        if in_jax is None:
            continue
        expected = 1 - in_torch if is_mirrored and name == "probability" else in_torch
        # A computed parameter carries the rounding of the model, which a written one does not.
        share = Replaying.SAME_COMPUTED if in_torch.ndim else Replaying.SAME_WRITTEN
        excess = np.abs(in_jax - expected) - share * (np.abs(expected) + np.abs(expected).mean())
        if name == "probabilities":
            underflow = HALF_UNDERFLOW if request.call.dtype == np.float16 else draw.underflow
            excess = excess + _is_ruled_out(expected, in_jax, underflow)
            excess = excess + _is_ruled_out(in_jax, expected, underflow)
        if (excess > Replaying.SAME_WRITTEN / 4).any():
            worst = excess.argmax()
            torch_value = float(np.broadcast_to(in_torch, excess.shape).flat[worst])
            jax_value = float(np.broadcast_to(in_jax, excess.shape).flat[worst])
            return ParameterDifference(name, torch_value, jax_value)
    return None


def _unread(draw: Draw, request: Request, way: Rearrangement, shape: tuple[int, ...]) -> str:
    for name, in_torch in _parameters_for(draw, request).items():
        # Where a uniform draw's threshold cannot be read, an experiment looks for it.
        is_tried = name == "probability" and request.distribution == "uniform"
        if not is_tried and _jax_parameter(name, in_torch, request, way, shape) is None:
            return name
    return ""


def _can_mirror(draw: Draw, request: Request) -> bool:
    if request.distribution == "integer":
        return _is_shift(draw, request)
    if draw.distribution == "exponential":
        return request.distribution == "uniform"
    return draw.distribution in ("bernoulli", "uniform", "normal", "integer", "permutation")


def _lengths(shape: tuple[int, ...]) -> list[int]:
    return sorted(length for length in shape if length > 1)


def _largest_gap(pieces: tuple[Draw, ...], jax_operand: np.ndarray) -> float:
    """Return the `_operand_gap` of a draw, or the worst among those that it is stacked from."""
    gaps = []
    for piece, operand in zip(pieces, jax_operand.reshape(len(pieces), -1), strict=True):
        assert piece.operand is not None
        gaps.append(_operand_gap(piece.operand, samples_of(operand)))
    return float(np.max(gaps))


def _as_meant(
    difference: ParameterDifference | None, draw: Draw, request: Request
) -> ParameterDifference | None:
    """Either side of a threshold may stand for torch's mask. Report the one that is nearer to it."""
    if difference is None or (draw.distribution, request.distribution) != ("bernoulli", "uniform"):
        return difference
    other_side = 1 - difference.in_jax
    is_nearer = (
        Replaying.SAME_WRITTEN
        < abs(other_side - difference.in_torch)
        < abs(difference.in_jax - difference.in_torch)
    )
    return difference._replace(in_jax=other_side) if is_nearer else difference


def partners(draw: Draw, request: Request) -> Iterator[Partner]:
    """Yield every way in which `draw` can answer `request`, the plainest first."""
    shape = shape_for(draw, request.distribution)
    if shape is None or not _is_understood(draw, request):
        return
    ways = rearrangements(shape, request.shape)
    if request.distribution == "permutation":  # Its elements are not independent.
        ways = ways[:1]
    has_same_axes = _lengths(shape) == _lengths(request.shape)
    jax_operand = None
    pieces = draw.parts or (draw,)
    if request.operand is not None and shape == draw.shape and all(x.has_telling_operand for x in pieces):
        jax_operand = _like_draw(request.operand, request)
    unread = _unread(draw, request, ways[0], shape) if ways else ""
    for way in ways:
        gap = math.nan if jax_operand is None else _largest_gap(pieces, way.for_torch(jax_operand))
        difference = _difference(draw, request, way, shape, is_mirrored=False)
        yield Partner(draw, way, False, gap, _as_meant(difference, draw, request), has_same_axes, unread)
        if _can_mirror(draw, request) and _difference(draw, request, way, shape, is_mirrored=True) is None:
            yield Partner(draw, way, True, gap, None, has_same_axes, unread)


def operand_samples(request: Request, torch_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield what `Draw.operand` would be, for each way in which a draw of this shape can be the request's."""
    operand = None if request.operand is None else _like_draw(request.operand, request)
    if operand is not None:
        for way in rearrangements(torch_shape, request.shape):
            yield samples_of(way.for_torch(operand))
