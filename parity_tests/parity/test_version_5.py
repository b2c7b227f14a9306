"""Recordings of version 5 give their verdicts.

The function is `-x if torch.rand(1).item() < 0.1 else F.dropout(x.tanh(), 0.25)`, and the model is that
function of a linear layer. The run is two steps of Adam on the mean square of the layer's dropped output.
"""

import pathlib

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import random as jr

from jaxgrad import optim, parity

pytestmark = pytest.mark.usefixtures("float32")
STORED = pathlib.Path(__file__).parents[1] / "stored"


def drop(x, key, keep=0.75):
    return x * jr.bernoulli(key, keep, x.shape) / keep


def ported(x, key, rate):
    first, second = jr.split(key)
    return jnp.where(jr.bernoulli(first, rate), -x, drop(jnp.tanh(x), second))


def function(factor):
    return parity.replay(STORED / "recording-v5-function.zip", lambda x, key: ported(x, key, 0.1 * factor))


def model(factor):
    def call(net, x, key):
        return ported(net(x), key, 0.1 * factor)

    return parity.replay(STORED / "recording-v5-model.zip", nnx.Linear(3, 2, rngs=nnx.Rngs(0)), flax_fn=call)


def run(factor):
    x = np.random.default_rng(0).standard_normal((4, 3), np.float32)

    def step(net, optimizer, key):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(drop(net(x), key, 0.75 * factor) ** 2))(net))

    net = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optim.adam(0.01), wrt=nnx.Param)
    return parity.check_run(STORED / "recording-v5-run.zip", net, optimizer, step, jr.split(jr.key(0)))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("replay", [function, model, run])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.01, "fail")])
def test_a_stored_recording_gives_its_verdict(replay, factor, verdict):
    report = replay(factor)
    assert report.verdict == verdict, report
