"""The case table. Every public op has a row, and every row goes through every test."""

import dataclasses
from collections.abc import Callable

import numpy as np

from parity_tests.helpers import normal


@dataclasses.dataclass(frozen=True)
class Case:
    """`call(package, x, a, **options)` works for both packages. `a` is a positive scalar, maybe traced."""

    op: str
    call: Callable
    variant: str = ""
    linear: bool = True  # The rule is linear in the cotangent.
    complex: bool = False
    elementwise: bool = True
    reads_a: bool = True

    @property
    def id(self):
        return self.op + (f"-{self.variant}" if self.variant else "")


def unary(op, **fields):
    return Case(op, lambda m, x, a, **k: getattr(m, op)(x, **k), reads_a=False, **fields)


def binary(op, variant="", options=None, **fields):
    return Case(op, lambda m, x, a, **k: getattr(m, op)(x, a, **(options or {}), **k), variant, **fields)


def _split(m, x, a, **k):
    residual, skip = m.residual_split(x, a, **k)
    return 2 * residual - skip


def _own_norm(m, x, a):
    """In JAX, each lane of a `shard_map` is meant to have a norm of its own."""
    return m.clip_gradient_norm(x, a, **{"axis_name": ()} if m.__name__ == "jaxgrad" else {})


def _noise(m, x):
    noise = (np.arange(np.prod(x.shape)).reshape(x.shape) * 0.381 % 1).astype(np.float32)
    return x.new_tensor(noise.tolist(), dtype=x.float().dtype) if hasattr(x, "new_tensor") else noise


CASES = [
    binary("scaled_gradient", complex=True),
    binary("reverse_gradient", complex=True),
    Case("scaled_gradient_ext", lambda m, x, a, **k: m.scaled_gradient_ext(x, scale=a, **k), complex=True),
    Case(
        "scaled_gradient_ext",
        lambda m, x, a, **k: m.scaled_gradient_ext(x, scale=0.5, shift=a, **k),
        "shift",
        linear=False,
        complex=True,
    ),
    Case(
        "scaled_gradient_ext",
        lambda m, x, a, **k: m.scaled_gradient_ext(
            x, scale=a, shift=-0.25, scale_shift_by_sum_over_axis=-1, **k
        ),
        "axis",
        linear=False,
        complex=True,
        elementwise=False,
    ),
    binary("scale_fwd", complex=True),
    binary("scale_bwd", complex=True),
    Case(
        "multi_tensor_scale", lambda m, x, a, **k: m.multi_tensor_scale([x, x[:1]], a, **k)[0], complex=True
    ),
    Case("clip", lambda m, x, a, **k: m.clip(x, -1.0, a, **k)),
    *[
        binary(op, mode, {"gradient": mode}, linear=mode != "identity_if_towards")
        for op in ("lower_bound", "upper_bound")
        for mode in ("identity_if_towards", "identity", "disconnected")
    ],
    unary("quantize"),
    unary("signum"),
    Case(
        "straight_through",
        lambda m, x, a, **k: m.straight_through(2 * x, x * x, **k),
        complex=True,
        reads_a=False,
    ),
    Case("map_gradient", lambda m, x, a: m.map_gradient(x, lambda g: g * g * a), linear=False, complex=True),
    Case("clip_gradient", lambda m, x, a: m.clip_gradient(x, -0.5, a), linear=False),
    Case("clip_gradient_norm", _own_norm, linear=False, complex=True, elementwise=False),
    unary("sanitize_gradient", linear=False, complex=True),
    unary("binarize"),
    Case("soft_round", lambda m, x, a, **k: m.soft_round(x, 8 * a, **k)),
    Case("soft_round_inverse", lambda m, x, a, **k: m.soft_round_inverse(x, 4 * a, **k)),
    Case(
        "stochastic_round", lambda m, x, a, **k: m.stochastic_round(x, noise=_noise(m, x), **k), reads_a=False
    ),
    Case("fake_quantize", lambda m, x, a, **k: m.fake_quantize(x, a, 1, -1, 3, **k)),
    Case(
        "fake_quantize",
        lambda m, x, a, **k: m.fake_quantize(x, a, 1, -1, 3, learnable=True, **k),
        "learnable",
    ),
    Case(
        "round_to_dtype",
        lambda m, x, a, **k: m.round_to_dtype(x, forward="float8_e4m3fn", **k),
        reads_a=False,
    ),
    Case(
        "round_to_dtype",
        lambda m, x, a, **k: m.round_to_dtype(x, backward="float8_e5m2", **k),
        "backward",
        linear=False,
        reads_a=False,
    ),
    Case("hard_softmax", lambda m, x, a, **k: m.hard_softmax(x, temperature=a, **k), elementwise=False),
    *[
        Case("spike", lambda m, x, a, name=name, **k: m.spike(x, surrogate=name, slope=a, **k), name)
        for name in ("superspike", "arctan", "triangular", "boxcar")
    ],
    Case(
        "spike", lambda m, x, a, **k: m.spike(x, surrogate=lambda u: 1 / (2 + u**4), slope=a, **k), "callable"
    ),
    Case("residual_split", _split, complex=True),
    Case("residual_add", lambda m, x, a, **k: m.residual_add(2 * x, x, a, **k), complex=True),
    Case("safe_sqrt", lambda m, x, a, **k: m.safe_sqrt(x * (x > 0), **k), reads_a=False),
    Case(
        "safe_norm",
        lambda m, x, a, **k: m.safe_norm(x, -1, keepdims=True, **k),
        complex=True,
        elementwise=False,
        reads_a=False,
    ),
]

A = 0.625


def ids(case):
    return getattr(case, "id", None)


def sample(dtype="float64"):
    """Random numbers, with the kinks and ties among them."""
    x = 1.5 * normal(0, (4, 6), "complex128" if "complex" in dtype else "float64")
    x[0] = [0.0, 1.0, -1.0, A, 0.5, -1.5]
    return x.astype(normal(0, (), dtype).dtype)
