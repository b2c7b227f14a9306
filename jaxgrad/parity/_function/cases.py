"""What a function is tried on: the user's inputs, the probes, and the cotangents for each."""

from collections.abc import Callable, Collection, Iterator

import jax
import numpy as np

from jaxgrad._params import PyTree
from jaxgrad.parity._io.fields import Case, differentiable_inputs
from jaxgrad.parity._judge.numbers import is_float, largest, wide
from jaxgrad.parity._judge.tolerances import Measuring
from jaxgrad.parity._trees import as_numpy, float_leaves, named_leaves, random_like

_KINKS = np.array([0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 6.0, 3.0, -3.0])
_POWERS_OF_TWO = (-24, -8, 4, 10)
_LEAST_FLOAT16_POWER = -14  # Below it, float16 has only subnormal numbers.
_LARGE = Measuring.LARGE_COTANGENT

PLAIN = {"gradient": 1.0}
BOTH_SIGNS = PLAIN | {"gradient for the negated cotangent": -1.0}
_MAGNITUDES = {
    "gradient for a large negated cotangent": -_LARGE,
    "gradient for a small cotangent": 1 / _LARGE,
}


def all_factors(outputs: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the factors on the cotangents. A large output has both signs at every magnitude anyway."""
    if all(y.size >= 1 << 16 for y in outputs.values()):
        return PLAIN | _MAGNITUDES
    return BOTH_SIGNS | {"gradient for a large cotangent": _LARGE} | _MAGNITUDES


def given_cotangents(cotangents: PyTree, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    given = named_leaves(as_numpy(cotangents), "output")
    if given.keys() != outputs.keys():
        raise ValueError(
            f"cotangents must have one array for each float output, which are {list(outputs)}, "
            f"but has them for {list(given)}"
        )
    for name, y in outputs.items():
        if np.shape(given[name]) != y.shape or np.iscomplexobj(given[name]) > np.iscomplexobj(y):
            raise ValueError(
                f"cotangents has {np.asarray(given[name]).dtype} of shape {np.shape(given[name])} "
                f"for {name}, "
                f"which is {y.dtype} of shape {y.shape}"
            )
        if y.size and not np.isfinite(wide(given[name])).all():
            raise ValueError(f"cotangents must be finite, but the one for {name} is not")
    if not any(np.any(x) for x in given.values()):
        raise ValueError("cotangents must not all be zero, since every gradient would be zero too")
    return {name: np.asarray(given[name]).astype(y.dtype) for name, y in outputs.items()}


def new_case(
    label: str,
    inputs: PyTree,
    cotangents: dict[str, np.ndarray],
    factors: dict[str, float],
    outputs: dict[str, np.ndarray],
    order: int,
    frozen: Collection[str],
    rng: np.random.Generator,
) -> Case:
    case = Case(
        label=label,
        inputs=inputs,
        cotangents=cotangents,
        curvatures={},
        directions={},
        factors=factors,
        frozen=list(frozen),
        draws=[],
    )
    if order == 2 and cotangents:
        for name in cotangents:
            y = outputs[name]
            # Times the output, it is about as large as the cotangent that it is added to.
            curvature = wide(random_like(y, rng)) / max(largest(y), 1 / _LARGE)
            case["curvatures"][name] = np.asarray(curvature, y.dtype)
        case["directions"] = {name: random_like(x, rng) for name, x in differentiable_inputs(case).items()}
    return case


def _map_floats(fn: Callable[[np.ndarray], np.ndarray], inputs: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(fn(x)).astype(x.dtype) if is_float(x) else x, inputs)


def kink_probes(inputs: PyTree) -> Iterator[tuple[str, PyTree]]:
    """Inputs made of kinks. Neighbours are equal and so are all inputs, which makes ties."""
    smallest = min(x.size for x in float_leaves(inputs, "").values())
    # A small input cannot hold all kinks at once, so they take turns in it.
    shifts = 2 if smallest >= 2 * len(_KINKS) else len(_KINKS)
    for shift in range(shifts):

        def kinks(x: np.ndarray, shift: int = shift) -> np.ndarray:
            return _KINKS[(np.arange(x.size) // 2 + shift) % len(_KINKS)].reshape(x.shape)

        yield f" at kinks, probe {shift + 1}", _map_floats(kinks, inputs)


def scale_probes(inputs: PyTree) -> Iterator[tuple[str, PyTree]]:
    """Yield the inputs much smaller and much larger.

    An element that its dtype cannot hold then stays as it is.
    """
    is_float16 = any(x.dtype == np.float16 for x in float_leaves(inputs, "").values())
    for power in _POWERS_OF_TWO:
        if is_float16:
            power = max(power, _LEAST_FLOAT16_POWER)

        def rescaled(x: np.ndarray, power: int = power) -> np.ndarray:
            with np.errstate(over="ignore"):
                y = np.asarray(wide(x) * 2.0**power).astype(x.dtype)
            return np.where(np.isfinite(wide(y)), y, x)

        yield f" at the inputs times 2^{power}", _map_floats(rescaled, inputs)
