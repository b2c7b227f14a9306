"""The tolerances, and comparisons that use them."""

import jax
import jax.numpy as jnp
import numpy as np

# One op, as a share of the largest element: a few dozen roundings in float64 and float32, where libraries
# differ in tanh, exp and the order of sums, and two in half precision, where arithmetic runs in float32.
OP = {
    "float64": 1e-13,
    "float32": 4e-6,
    "bfloat16": 2**-6,
    "float16": 2**-9,
    "complex128": 1e-13,
    "complex64": 4e-6,
}
# A parameter's displacement over 200 optimizer steps. In float32 each step rounds the parameter itself, by
# 6e-8 of a value that is up to a hundred times its displacement.
TRAJECTORY = {"float64": 1e-12, "float32": 1e-4}
# Muon's iteration runs in bfloat16, and amplifies a last-bit difference in its input.
MUON = 2**-5
# Central differences in float64 with a step near 1e-6.
FINITE_DIFFERENCES = 1e-6


def to_numpy(x):
    if hasattr(x, "detach"):
        x = x.detach().cpu().resolve_conj()
        return (x if x.is_complex() else x.double()).numpy().copy()
    return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)


def relative_error(actual, expected):
    """The largest difference over the largest expected element. NaN and inf have to agree exactly."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    if (
        not np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
        or np.isnan(actual[finite]).any()
    ):
        return np.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return difference and difference / max(np.abs(expected[finite]).max(), 1e-300)


def assert_close(actual, expected, tolerance=OP["float64"]):
    """For arrays, tensors and pytrees of them. A tolerance of 0 asks for equality."""
    if hasattr(actual, "shape"):
        actual, expected = [actual], [expected if hasattr(expected, "shape") else np.array(expected)]
    ours, theirs = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    assert len(ours) == len(theirs)
    for (path, a), e in zip(ours, theirs, strict=True):
        error = relative_error(a, e)
        assert error <= tolerance, (
            f"{jax.tree_util.keystr(path)}: error {error:.3g}\n{to_numpy(a)}\n{to_numpy(e)}"
        )


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def normal(seed, shape, dtype="float64"):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    return np.asarray(x + 1j * rng.standard_normal(shape) if "complex" in dtype else x).astype(
        jnp.dtype(dtype)
    )


def value_and_pullback(fn, x, g):
    y, pullback = jax.vjp(fn, jnp.asarray(x))
    return y, pullback(jnp.asarray(g, y.dtype))[0]


def mesh(axis_type="Auto", size=4):
    kinds = (getattr(jax.sharding.AxisType, axis_type),)
    return jax.make_mesh((size,), ("d",), kinds, devices=jax.devices("cpu")[:size])
