"""`check_init`: whether two fresh models draw their weights alike, tensor by tensor.

The bound on false alarms always holds. If two samples come from one distribution, swapping the two elements
of any pair changes nothing. So for any feature of an element, the differences within the pairs have random
signs, and Hoeffding's inequality bounds their sum.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._bridge.adapters import owner
from jaxgrad._bridge.devices import on_host
from jaxgrad._bridge.links import Link
from jaxgrad._bridge.mapping import Mapping, pairing_of
from jaxgrad._bridge.tensors import named_tensors
from jaxgrad.parity._judge.finding import Finding, finding_on
from jaxgrad.parity._judge.keys import WHOLE_MODEL, Key, Kind
from jaxgrad.parity._judge.measured import Measured
from jaxgrad.parity._judge.numbers import epsilon, is_float, is_half
from jaxgrad.parity._judge.report import Report
from jaxgrad.parity._judge.rules import judge
from jaxgrad.parity._judge.tolerances import RESOLUTION, Sampling
from jaxgrad.parity._judge.wording import compare
from jaxgrad.parity._memory import Sizes
from jaxgrad.parity._model.check import torch_weights
from jaxgrad.parity._pipeline import exclusive, running
from jaxgrad.parity._trees import own_generator

# The features: the value, its squared distance from the middle, and whether each is beyond these quantiles.
_VALUE_QUANTILES = (0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999)
_DISTANCE_QUANTILES = (0.1, 0.25, 0.5, 0.7, 0.85, 0.95, 0.98, 0.995, 0.999, 0.9999)
_FEATURES = 2 + len(_VALUE_QUANTILES) + len(_DISTANCE_QUANTILES)
_VECTORS = 64  # So many rows are enough to show that a matrix is orthogonal.


def critical_score(chance: float, tensors: int = 1) -> float:
    """Samples that are drawn alike exceed it with at most this chance, in any of so many tensors."""
    return math.sqrt(2 * math.log(2 * _FEATURES * max(tensors, 1) / chance))


def _features(both: np.ndarray) -> Iterator[np.ndarray]:
    """They are defined by the two samples together, so a swap does not change them."""
    distances = np.abs(both - both.mean())
    yield both
    yield distances**2
    for values, quantiles in ((both, _VALUE_QUANTILES), (distances, _DISTANCE_QUANTILES)):
        for threshold in np.quantile(values, quantiles):
            yield (values > threshold).astype(float)


def score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference in any feature, in units of what chance would give."""
    stride = (first.size // Sampling.LARGEST_SAMPLE) | 1
    both = np.stack([first.ravel()[::stride], second.ravel()[::stride]]).astype(float)
    if not np.isfinite(both).all():
        return math.inf
    both /= np.abs(both).max() or 1
    highest = 0.0
    for of_first, of_second in _features(both):
        gaps = of_first - of_second
        if size := np.linalg.norm(gaps):
            highest = max(highest, float(abs(gaps.sum()) / size))
    return highest


def is_too_small(size: int, critical: float) -> bool:
    return size < Sampling.ENOUGH * critical**2


def is_constant(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Return whether the elements, or those along `axis`, are one number that no draw would repeat."""
    length = x.size if axis is None else x.shape[axis]
    is_alike = x.max(axis, keepdims=True) == x.min(axis, keepdims=True)
    is_zero = ~x.any(axis, keepdims=True)
    can_repeat = length == 1 or (is_half(x.dtype) and length < Sampling.REPEATS)
    return np.asarray(is_zero if can_repeat else is_alike)


def orthogonal_gain(x: np.ndarray) -> float | None:
    """Return the gain, if the tensor's rows or its columns are orthogonal and all of one length."""
    if x.ndim < 2:
        return None
    matrix = x.reshape(len(x), -1)
    vectors = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:_VECTORS].astype(float)
    count, length = vectors.shape
    # With fewer vectors, random ones would too often be orthogonal to within their rounding.
    if count < (3 if is_half(x.dtype) else 2) or not np.isfinite(vectors).all() or not vectors.any():
        return None
    gram = vectors @ vectors.T
    square = np.trace(gram) / count
    # This is about 1 for independent draws.
    departure = math.sqrt(length * np.mean((gram / square - np.eye(count)) ** 2))
    return math.sqrt(square) if departure < max(Sampling.ORTHOGONAL, 4 * epsilon(x.dtype)) else None


def is_patterned(x: np.ndarray, critical: float) -> bool:
    """Return whether neighbours are too much alike for random draws, as in a table of sines."""
    centred = x.astype(float) - x.astype(float).mean()
    for axis in range(x.ndim):
        lined_up = np.moveaxis(centred, axis, 0)
        products = lined_up[1:] * lined_up[:-1]
        is_alike = products.sum() > Sampling.SMOOTH * np.sum(centred**2)
        if is_alike and products.sum() > critical * np.linalg.norm(products):
            return True
    return False


_INIT = "jaxgrad.nn.init"


class Fans(NamedTuple):
    """Of a layer's weight, as torch counts them.

    Attributes:
        are_flaxs: This tensor is that weight, and Flax's initializers would count the same.
    """

    inputs: int
    outputs: int
    are_flaxs: bool


def _is_sparse(x: np.ndarray) -> bool:
    """Return whether it is mostly zeros, like an identity, which is orthogonal but was not drawn so."""
    return bool(np.count_nonzero(x) <= x.size / 2)


def distribution(x: np.ndarray) -> str:
    if is_constant(x).all():
        return f"all {float(x.flat[0]):.4g}"
    if (gain := orthogonal_gain(x)) is not None and not _is_sparse(x):
        return f"orthogonal, with a gain of {gain:.4g}"
    x = x.astype(float)
    return (
        f"from {x.min():.3g} to {x.max():.3g}, with mean {x.mean():.2g} and standard deviation {x.std():.3g}"
    )


def _candidates(x: np.ndarray, fans: Fans | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each initializer with numbers from it, the likeliest first."""
    rng = own_generator(0)
    normal = rng.standard_normal(x.size)
    uniform = rng.uniform(-1, 1, x.size)
    if fans is not None and fans.are_flaxs:
        yield f"{_INIT}.default_kernel()", uniform / math.sqrt(fans.inputs)
    elif fans is not None:
        yield f"{_INIT}.default_bias({fans.inputs})", uniform / math.sqrt(fans.inputs)
    yield f"{_INIT}.default_embedding()", normal
    if fans is not None and fans.are_flaxs:
        for arguments, fan in (("", fans.inputs), ('mode="fan_out"', fans.outputs)):
            yield f"{_INIT}.kaiming_normal({arguments})", normal * math.sqrt(2 / fan)
            yield f"{_INIT}.kaiming_uniform({arguments})", uniform * math.sqrt(6 / fan)
        yield "jax.nn.initializers.xavier_uniform()", uniform * math.sqrt(6 / (fans.inputs + fans.outputs))
    # The rest take their numbers from the tensor, with as few digits as will do.
    inside = normal[np.abs(normal) < 2]
    for digits in (1, 2, 3):
        std = float(f"{x.std():.{digits}g}")
        yield f"jax.nn.initializers.normal({std:g})", normal * std
        bound = float(f"{np.abs(x).max():.{digits}g}")
        if inside.size:
            yield (
                f"{_INIT}.trunc_normal(std={bound / 2:g}, a={-bound:g}, b={bound:g})",
                np.resize(inside, x.size) * bound / 2,
            )
    fan = round(np.abs(x).max() ** -2)
    if fan:
        yield f"{_INIT}.default_bias({fan})", uniform / math.sqrt(fan)


def initializer_for(x: np.ndarray, fans: Fans | None) -> str | None:
    """Return an initializer whose draws pass the test against torch's."""
    if is_constant(x).all():
        return f"jax.nn.initializers.constant({x.flat[0]!s})"
    if (gain := orthogonal_gain(x)) is not None and not _is_sparse(x):
        # Flax flattens other layouts along other axes than torch does.
        is_flattened_alike = x.ndim == 2 or (fans is not None and fans.are_flaxs)
        return f"jax.nn.initializers.orthogonal({gain:.4g})" if is_flattened_alike else None
    sample = x.ravel()[:: (x.size // Sampling.LARGEST_SAMPLE) | 1].astype(float)
    if not np.isfinite(sample).all():
        return None
    for name, drawn in _candidates(sample, fans):
        if score(sample, drawn.astype(x.dtype)) <= critical_score(Sampling.MISFIT):
            return name
    return None


def _key(name: str) -> Key:
    return Key(name, "initial values", kind=Kind.WEIGHT)


def _fans(mapping: Mapping, link: Link) -> Fans | None:
    layer_name, tensor = owner(mapping.torch_model, link.name)
    layer = mapping.torch_model.get_submodule(layer_name)
    shape = tuple(getattr(getattr(layer, "weight", None), "shape", ()))
    if len(shape) < 2 or 0 in shape or hasattr(layer, "num_embeddings"):
        return None
    window = math.prod(shape[2:])
    (piece, *others) = link.pieces
    is_whole_leaf = not others and piece.into is None
    is_plain = link.layout.name in ("transpose", "conv") and not getattr(layer, "transposed", False)
    return Fans(shape[1] * window, shape[0] * window, tensor == "weight" and is_whole_leaf and is_plain)


def _in_one_dtype(torch_x: np.ndarray, jax_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cast both to the coarser dtype, so that rounding makes no difference. Complex numbers become pairs."""
    if np.iscomplexobj(torch_x) or np.iscomplexobj(jax_x):
        torch_x, jax_x = (np.stack([x.real, x.imag], -1) for x in (torch_x, jax_x))
    dtype = max((x.dtype for x in (torch_x, jax_x) if is_float(x)), key=epsilon, default=np.dtype(float))
    return torch_x.astype(dtype), jax_x.astype(dtype)


def _constant_part(x: np.ndarray) -> np.ndarray:
    """Return where a tensor is constant, as an embedding's row for padding is."""
    is_fixed = is_constant(x)
    if x.ndim > 1 and x[0].size > 1:
        is_fixed = is_fixed | is_constant(x.reshape(len(x), -1), 1).reshape(-1, *[1] * (x.ndim - 1))
    return np.broadcast_to(is_fixed, x.shape)


def _is_as_orthogonal(torch_x: np.ndarray, jax_x: np.ndarray) -> bool:
    """Return whether neither is orthogonal, or both are with one gain. Single elements cannot show that."""
    torch_gain, jax_gain = orthogonal_gain(torch_x), orthogonal_gain(jax_x)
    if torch_gain is None or jax_gain is None:
        return torch_gain is jax_gain
    return math.isclose(torch_gain, jax_gain, rel_tol=RESOLUTION)


@dataclasses.dataclass
class _Comparison:
    """`critical` is the score above which two samples differ."""

    mapping: Mapping
    critical: float
    too_small: list[str] = dataclasses.field(default_factory=list)
    copied: list[bool] = dataclasses.field(default_factory=list)
    """For each parameter that looks random, whether both sides have the very same numbers."""

    def _fault(self, link: Link, torch_x: np.ndarray, jax_x: np.ndarray) -> Finding:
        detail = f"They are {distribution(torch_x)} in torch, but {distribution(jax_x)} in JAX."
        if initializer := initializer_for(torch_x, _fans(self.mapping, link)):
            detail += f" torch's values fit {initializer}."
        return finding_on(_key(link.name), "fault", detail=detail)

    def finding(self, link: Link, torch_x: np.ndarray, jax_x: np.ndarray, is_parameter: bool) -> Finding:
        key = _key(link.name)
        if not torch_x.size:
            return finding_on(key, "empty")
        is_discrete = not is_float(torch_x)
        torch_x, jax_x = _in_one_dtype(torch_x, jax_x)
        as_constants = compare(key, Measured(torch_x), Measured(jax_x))
        is_fixed = _constant_part(torch_x) | _constant_part(jax_x)
        if is_parameter and self._looks_random(torch_x, is_fixed):
            self.copied.append(as_constants.status == "ok")
        if as_constants.status == "ok" or is_discrete:
            return as_constants
        if is_fixed.all() or not _is_as_orthogonal(torch_x, jax_x):
            return self._fault(link, torch_x, jax_x)
        return self._as_samples(link, torch_x, jax_x, is_fixed, as_constants)

    def _is_too_small(self, is_fixed: np.ndarray) -> bool:
        return is_too_small(int(np.sum(~is_fixed)), self.critical)

    def _looks_random(self, x: np.ndarray, is_fixed: np.ndarray) -> bool:
        if self._is_too_small(is_fixed) or is_patterned(x, self.critical):
            return False
        return len(np.unique(x)) > Sampling.REPEATS

    def _as_samples(
        self, link: Link, torch_x: np.ndarray, jax_x: np.ndarray, is_fixed: np.ndarray, as_constants: Finding
    ) -> Finding:
        """Compare two tensors that are not equal. Where `is_fixed` is true they have to be."""
        key = _key(link.name)
        distinctness = score(torch_x[~is_fixed], jax_x[~is_fixed])
        if distinctness > self.critical:
            return self._fault(link, torch_x[~is_fixed], jax_x[~is_fixed])
        if is_fixed.any() and judge(Measured(torch_x[is_fixed]), Measured(jax_x[is_fixed])).status == "fault":
            row = int(np.argwhere(is_fixed & (torch_x != jax_x))[0, 0])
            in_torch = distribution(torch_x[row])
            in_jax = distribution(jax_x[row])
            return finding_on(key, "fault", detail=f"Row {row} is {in_torch} in torch, but {in_jax} in JAX.")
        if is_patterned(torch_x, self.critical) or is_patterned(jax_x, self.critical):
            detail = (
                f"They look computed and not drawn, and they differ: {as_constants.detail} If both sides "
                "compute them, that is a fault."
            )
            return finding_on(key, "noise", detail=detail)
        if self._is_too_small(is_fixed):
            self.too_small.append(link.name)
            return finding_on(key, "empty")
        return dataclasses.replace(finding_on(key, "ok"), error=distinctness, tolerance=self.critical)

    def doubts(self, findings: list[Finding]) -> list[Finding]:
        """Return the reason, if there is one, why the agreement of all tensors shows nothing."""
        if self.copied and all(self.copied):
            detail = (
                "Both models have the very same numbers, so these were copied. Check two models that were "
                "just built."
            )
        elif self.too_small and all(finding.status == "empty" for finding in findings):
            detail = "All its tensors are too small to tell. Build both models wider for this check."
        else:
            return []
        return [finding_on(_key(WHOLE_MODEL), "noise", detail=detail)]


@exclusive
def check_init(mapping: Mapping) -> Report:
    """Compare how two fresh models have drawn their weights. A port that trains from scratch needs this.

    Constants have to be equal, and random tensors have to come from the same distribution. Two right models
    pass at least 999 times in 1,000, however many tensors they have. A failure gives both distributions and,
    if it knows one, an initializer that fits torch's. Tensors that are too small to tell are listed in
    `unchecked`.

    Args:
        mapping: From `port.match` on two models that were just built. Do not copy the weights first.

    Returns:
        The report, with one finding for each tensor. It is inconclusive if the weights were copied.

    Raises:
        ValueError: One of the models is abstract or on the meta device, and so has no values.
        MemoryError: It would need more memory than is free, or has run out of it.

    Examples:
        >>> mapping = port.match(torch.nn.Linear(64, 64), nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
        >>> [failure.detail.split()[-1] for failure in parity.check_init(mapping).failures]
        ['jaxgrad.nn.init.default_kernel().', 'jaxgrad.nn.init.default_bias(64).']
    """
    pairing = pairing_of(mapping)
    tensors = named_tensors(mapping.torch_model)
    values = mapping.flax.values()
    for link in pairing.links:
        if tensors[link.name].is_meta or any(isinstance(values[p], jax.ShapeDtypeStruct) for p in link.paths):
            raise ValueError(f"{link.name} is abstract on one side: check_init needs two models with values")
    weights = torch_weights(mapping)
    sums = {name: x.astype(weights[name].dtype) for name, x in pairing.as_sums(weights, values).items()}
    comparison = _Comparison(mapping, critical_score(Sampling.FALSE_ALARMS, len(pairing.links)))
    report = Report("initial values in JAX against torch")
    # Both sides' copies of one tensor are in float64 at a time, with the temporaries of the test.
    with running("check_init", 10 * Sizes.of(weights.values()).largest) as show:
        for link in pairing.links:
            show(link.name)
            jax_x = np.asarray(link.read({path: on_host(values[path]) for path in link.paths}))
            torch_x = sums.get(link.name, weights[link.name])
            report.findings.append(comparison.finding(link, torch_x, jax_x, link.name in pairing.parameters))
    report.findings += comparison.doubts(report.findings)
    report.unchecked += [
        f"{name}, which is too small to tell its distribution" for name in comparison.too_small
    ]
    report.unchecked += [f"{name}, which the mapping ignores" for name in pairing.ignored]
    return report
