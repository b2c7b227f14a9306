"""Generated functions with draws and branches: no rewrite fails, and no edit passes.

A function is a few blocks in a row. The port spells each block in one of the ways that keep its meaning. An
edited port has one block spelled in a way that does not, or misuses one key.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from jax import lax
from jax import random as jr

from jaxgrad import parity
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (3, 5), "float32")
SEEDS = range(30)


class Block(NamedTuple):
    in_torch: Callable
    rewrites: list[Callable]
    edits: list[Callable]


def mask(rng):
    p = rng.choice([0.02, 0.3, 0.5])
    shape = rng.choice([X.shape, (3, 1)])
    torch_masks = [
        lambda: F.dropout(torch.ones(shape), p) > 0,
        lambda: torch.rand(shape) >= p,
        lambda: torch.floor(1 - p + torch.rand(shape)),
    ]
    torch_mask = rng.choice(torch_masks)

    def spellings(p):
        return [
            lambda x, key: x * jr.bernoulli(key, 1 - p, shape) + 1,
            lambda x, key: jnp.where(jr.bernoulli(key, p, shape), 0, x) + 1,
            lambda x, key: x * (jr.uniform(key, shape) > p) + 1,
            lambda x, key: x * jnp.floor(jr.uniform(key, shape) + (1 - p)) + 1,
        ]

    edits = [*spellings(p + 0.003), lambda x, key: x * jr.bernoulli(key, 1 - p) + 1, lambda x, key: x + 1]
    return Block(lambda x: x * torch_mask() + 1, spellings(p), edits)


def noise(rng):
    scale = rng.choice([0.01, 1.0])
    rewrites = [
        lambda x, key: x + scale * jr.normal(key, x.shape),
        lambda x, key: x - jr.normal(key, (x.size,)).reshape(x.shape) * scale,
        lambda x, key: x + scale * jax.vmap(lambda key: jr.normal(key, (5,)))(jr.split(key, 3)),
    ]
    edits = [
        lambda x, key: x + 1.01 * scale * jr.normal(key, x.shape),
        lambda x, key: x + scale * jr.normal(key, (5,)),
        lambda x, key: x + scale * jr.laplace(key, x.shape),
    ]
    return Block(lambda x: x + scale * torch.randn_like(x), rewrites, edits)


def branch(rng):
    p = rng.choice([0.001, 0.2, 0.5, 0.99])
    read = rng.choice([lambda u: u, lambda u: u.item()])

    def spellings(p, taken=jnp.sin, otherwise=jnp.negative):
        return [
            lambda x, key: jnp.where(jr.uniform(key) < p, taken(x), otherwise(x)),
            lambda x, key: lax.cond(jr.bernoulli(key, p), taken, otherwise, x),
            lambda x, key: jnp.where(jr.bernoulli(key, 1 - p), otherwise(x), taken(x)),
        ]

    edits = [*spellings(p + 0.002), *spellings(p, taken=jnp.tanh), *spellings(p, otherwise=jnp.abs)]
    return Block(lambda x: x.sin() if read(torch.rand([])) < p else -x, spellings(p), edits)


def switch(rng):
    factors = [0.5, -1.0, 1.5]
    wrong = list(factors)
    wrong[rng.randrange(3)] *= 1.01

    def spellings(factors, count=3):
        branches = [lambda x, factor=factor: factor * x for factor in factors]
        return [
            lambda x, key: lax.switch(jr.randint(key, (), 0, count), branches, x),
            lambda x, key: x * jnp.array(factors)[jr.randint(key, (), 1, count + 1) - 1],
        ]

    edits = [*spellings(wrong), *spellings(factors, count=2)]
    return Block(lambda x: x * factors[torch.randint(3, ())], spellings(factors), edits)


def category(rng):
    def adding(pick):
        return lambda x, key: x + pick(x, key)[:, None] / 4

    rewrites = [
        lambda x, key: jr.categorical(key, x),
        lambda x, key: jr.categorical(key, jax.nn.log_softmax(x).T, axis=0),
        lambda x, key: jnp.argmax(jr.gumbel(key, x.shape) + x, -1),
    ]
    edits = [
        lambda x, key: jr.categorical(key, 1.1 * x),
        lambda x, key: jnp.argmax(x + 1.1 * jr.gumbel(key, x.shape), -1),
    ]
    return Block(
        lambda x: x + x.softmax(-1).multinomial(1) / 4, list(map(adding, rewrites)), list(map(adding, edits))
    )


def generated(seed, is_edited):
    rng = random.Random(seed)
    blocks = [rng.choice([mask, noise, branch, switch, category])(rng) for _ in range(rng.randint(2, 3))]
    wrappers = [lambda fn: fn, jax.jit, jax.checkpoint]
    ported = [rng.choice(wrappers)(rng.choice(block.rewrites)) for block in blocks]
    position = rng.randrange(len(blocks))
    edit = rng.choice(["block"] * 4 + ["same key", "fixed key"]) if is_edited else None
    if edit == "block":
        ported[position] = rng.choice(blocks[position].edits)

    def in_torch(x):
        for block in blocks:
            x = block.in_torch(x)
        return x

    def in_jax(x, key):
        keys = list(jr.split(key, len(blocks)))
        if edit == "same key":
            keys[position] = keys[position - 1]
        elif edit == "fixed key":
            keys[position] = jr.key(7)
        for block, own in zip(ported, keys, strict=True):
            x = block(x, own)
        return x

    return parity.check(in_torch, in_jax, X, jr.key(0), seed=seed, cotangents=normal(1, X.shape, "float32"))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_passes(seed):
    report = generated(seed, is_edited=False)
    assert report.verdict == "pass", report


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_passes(seed):
    report = generated(seed, is_edited=True)
    assert report.verdict in ("fail", "inconclusive"), report
