"""What the ops add to a compiled program, and what they keep for the backward pass."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxgrad
from parity_tests.ops.cases import CASES, ids

IDENTITY = (
    "scaled_gradient",
    "reverse_gradient",
    "scaled_gradient_ext",
    "scale_bwd",
    "map_gradient",
    "clip_gradient",
    "clip_gradient_norm",
    "sanitize_gradient",
)
BYTES_KEPT = dict.fromkeys(
    (*IDENTITY, "clip", "quantize", "signum", "scale_fwd", "stochastic_round", "round_to_dtype"), 0
)
BYTES_KEPT |= {"lower_bound": 1, "upper_bound": 1, "binarize": 1}
X = jnp.ones((64, 64), jnp.float32)


def instructions(fn):
    text = jax.jit(fn).lower(X, jnp.float32(0.5)).compile().as_text()
    return sorted(name for name in re.findall(r"= \S+ ([a-z-]+)\(", text) if name != "parameter")


@pytest.mark.parametrize("case", [case for case in CASES if case.op in IDENTITY], ids=ids)
def test_identity_ops_compile_to_nothing(case):
    plain = instructions(lambda x, a: jnp.sin(jnp.cos(x)))
    assert plain
    assert instructions(lambda x, a: jnp.sin(case.call(jaxgrad, jnp.cos(x), a))) == plain


@pytest.mark.parametrize("case", [case for case in CASES if case.op in BYTES_KEPT], ids=ids)
def test_bytes_kept_for_the_backward_pass(case):
    _, pullback = jax.vjp(lambda x: case.call(jaxgrad, x, 0.5), X)
    kept = sum(jnp.asarray(residual).nbytes for residual in jax.tree.leaves(pullback))
    assert kept // X.size <= BYTES_KEPT[case.op]
