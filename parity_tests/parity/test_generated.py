"""Random small programs in both frameworks. A right one passes, and a mutated one only if it is the same."""

import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch.nn.functional as F

from jaxgrad import parity
from parity_tests.helpers import normal

stop = jax.lax.stop_gradient


class Operation(NamedTuple):
    """Each form takes two square matrices, and gives one."""

    in_torch: Any
    right: Any
    mutated: Any


def normalized(a, ddof):
    return (a - a.mean(-1, keepdims=True)) * jax.lax.rsqrt(a.var(-1, keepdims=True, ddof=ddof) + 1e-5)


def running_sum(a, decay):
    return jax.lax.scan(lambda total, row: (total * decay + row,) * 2, jnp.zeros_like(a[0]), a)[1]


OPERATIONS = [
    Operation(lambda a, b: a + b, lambda a, b: a + b, lambda a, b: a + stop(b)),
    Operation(lambda a, b: a * b, lambda a, b: a * b, lambda a, b: a * b * 1.001),
    Operation(lambda a, b: a @ b / 2, lambda a, b: a @ b / 2, lambda a, b: a @ b.T / 2),
    Operation(
        lambda a, b: a.tanh() - b.detach(), lambda a, b: jnp.tanh(a) - stop(b), lambda a, b: jnp.tanh(a) - b
    ),
    Operation(lambda a, b: F.gelu(a), lambda a, b: jax.nn.gelu(a, False), lambda a, b: jax.nn.gelu(a)),
    Operation(lambda a, b: a.softmax(-1), lambda a, b: jax.nn.softmax(a), lambda a, b: jax.nn.softmax(a, 0)),
    Operation(
        lambda a, b: F.layer_norm(a, [5]), lambda a, b: normalized(a, 0), lambda a, b: normalized(a, 1)
    ),
    Operation(lambda a, b: a.cumsum(0), lambda a, b: running_sum(a, 1), lambda a, b: running_sum(a, 0.99)),
    Operation(lambda a, b: a.roll(1, 1), lambda a, b: jnp.roll(a, 1, 1), lambda a, b: jnp.roll(a, -1, 1)),
    Operation(
        lambda a, b: F.leaky_relu(a + 0.3, 0.1),
        lambda a, b: jax.nn.leaky_relu(a + 0.3, 0.1),
        lambda a, b: jax.nn.leaky_relu(a + 0.3),
    ),
    Operation(
        lambda a, b: F.softplus(a) + b.sin(),
        jax.jit(lambda a, b: jax.nn.softplus(a) + jnp.sin(b)),
        jax.checkpoint(lambda a, b: jax.nn.softplus(b) + jnp.sin(a)),
    ),
    Operation(
        lambda a, b: a.triu() + b.tril(-1),
        lambda a, b: jnp.triu(a) + jnp.tril(b, -1),
        lambda a, b: jnp.triu(a, 1) + jnp.tril(b),
    ),
]


def program(forms, operands):
    def run(*values):
        values = list(values)
        for form, (a, b) in zip(forms, operands, strict=True):
            values.append(form(values[a], values[b]))
        return values[-1]

    return run


def is_same_function(first, second, inputs):
    """The oracle is plain JAX in float64, and knows nothing of the checker."""

    @jax.jit
    def gap(cotangent, *xs):
        (y, pull), (other_y, other_pull) = jax.vjp(first, *xs), jax.vjp(second, *xs)
        pairs = zip((y, *pull(cotangent)), (other_y, *other_pull(cotangent)), strict=True)
        return jnp.stack([abs(a - b).max() / (abs(a).max() + 1e-9) for a, b in pairs]).max()

    with jax.enable_x64(True):
        return gap(normal(9, (5, 5), "float64"), *(np.float64(x) for x in inputs)) < 1e-5


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(40))
def test_a_generated_program_and_its_mutation(seed, float32):
    rng = random.Random(seed)
    operations = rng.choices(OPERATIONS, k=rng.randint(2, 6))
    # Mostly each operation takes the one before it. Otherwise some code is dead, and so may a mutation be.
    operands = [
        (i + 1 if rng.random() < 0.8 else rng.randrange(i + 2), rng.randrange(i + 2))
        for i in range(len(operations))
    ]
    inputs = [normal(2 * seed + i, (5, 5), "float32") for i in range(2)]
    at = rng.randrange(len(operations))
    theirs = program([op.in_torch for op in operations], operands)
    right = program([op.right for op in operations], operands)
    mutated = program([op.mutated if i == at else op.right for i, op in enumerate(operations)], operands)

    parity.check(theirs, right, *inputs).assert_ok()
    verdict = parity.check(theirs, mutated, *inputs).verdict
    assert verdict == ("pass" if is_same_function(right, mutated, inputs) else "fail")
