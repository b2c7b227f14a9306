"""Checks that need no torch. The reference is NumPy, or a value worked out by hand."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from device_check.outcomes import Check
from jaxgrad import optim, schedules
from parity_tests.helpers import OP, assert_close, assert_equal


def _ties() -> None:
    """Halfway between two levels, the last bit of `1 / scale` decides."""
    scales = np.random.default_rng(0).uniform(1e-3, 2, 4096).astype(np.float32)
    x = (np.arange(-8, 8, dtype=np.float32)[:, None] + np.float32(0.5)) * scales
    quantize = jax.jit(lambda x, scales: jaxgrad.fake_quantize(x, scales, 0, -128, 127, axis=1))
    assert_equal(quantize(x, scales), np.round(x * (1 / scales)) * scales)


def _hypergradient() -> None:
    def final(lr: jax.Array) -> jax.Array:
        tx, p = optim.sgd(lr), jnp.ones(())
        return jaxgrad.unroll(tx, lambda p, _: p * p / 2, p, tx.init(p), None, steps=4, remat=True)[0]

    assert_close(jax.jit(jax.grad(final))(0.25), -4 * 0.75**3, OP["float32"])


def _schedules() -> None:
    cosine = jax.jit(schedules.cosine_annealing_lr(1.0, 3000))
    assert_close(cosine(60_001_000), 0.75, OP["float32"])
    assert_close(jax.jit(schedules.exponential_lr(1.0, 0.99999))(200_000), 0.99999**200_000, OP["float32"])


def checks() -> Iterator[Check]:
    yield Check("worked values", "fake_quantize at ties", _ties)
    yield Check("worked values", "a derivative through unroll", _hypergradient)
    yield Check("worked values", "schedules", _schedules)
