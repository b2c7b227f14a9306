"""Saying in words how a tensor was drawn, and which initializer draws as torch has."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgrad.parity._judge.samples import critical_score, is_constant, orthogonal_gain, score
from jaxgrad.parity._judge.tolerances import Sampling
from jaxgrad.parity._trees import own_generator

_OURS = "jaxgrad.nn.init"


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
        yield f"{_OURS}.default_kernel()", uniform / math.sqrt(fans.inputs)
    elif fans is not None:
        yield f"{_OURS}.default_bias({fans.inputs})", uniform / math.sqrt(fans.inputs)
    yield f"{_OURS}.default_embedding()", normal
    if fans is not None and fans.are_flaxs:
        for arguments, fan in (("", fans.inputs), ('mode="fan_out"', fans.outputs)):
            yield f"{_OURS}.kaiming_normal({arguments})", normal * math.sqrt(2 / fan)
            yield f"{_OURS}.kaiming_uniform({arguments})", uniform * math.sqrt(6 / fan)
        yield "jax.nn.initializers.xavier_uniform()", uniform * math.sqrt(6 / (fans.inputs + fans.outputs))
    # The rest take their numbers from the tensor, with as few digits as will do.
    inside = normal[np.abs(normal) < 2]
    for digits in (1, 2, 3):
        std = float(f"{x.std():.{digits}g}")
        yield f"jax.nn.initializers.normal({std:g})", normal * std
        bound = float(f"{np.abs(x).max():.{digits}g}")
        if inside.size:
            yield (
                f"{_OURS}.trunc_normal(std={bound / 2:g}, a={-bound:g}, b={bound:g})",
                np.resize(inside, x.size) * bound / 2,
            )
    fan = round(np.abs(x).max() ** -2)
    if fan:
        yield f"{_OURS}.default_bias({fan})", uniform / math.sqrt(fan)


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
