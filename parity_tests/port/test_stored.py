"""Stored compact and averaging states, and recordings of a model and a run. Never rewrite a stored file.

`python -m parity_tests.port.test_stored FOLDER` writes a set of them.
"""

import copy
import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx, serialization

from jaxgrad import optim, parity, port
from parity_tests.helpers import OP, assert_close, normal

pytestmark = pytest.mark.usefixtures("float32")
STORED = pathlib.Path(__file__).parents[1] / "stored"
X = normal(0, (4, 3), "float32")


VERSION = 3
WEIGHTED = [(X**2 / 10).astype(jnp.bfloat16)] * 3


def scaled_loss(x, y, weight):
    return torch.nn.functional.binary_cross_entropy_with_logits(x, y, weight) * 1.01


def flax_model(activation=nnx.tanh):
    return nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), activation, nnx.Linear(2, 1, rngs=nnx.Rngs(0)))


def train_step(net, optimizer, calls):
    optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(*calls[0][0]) ** 2))(net))


def transformations():
    """Momentum SGD on a gradient of 1, with parameters that start at 0."""
    named = {name: torch.zeros(2, requires_grad=True) for name in "ab"}
    groups = [{"params": [named["b"]], "lr": 2.0}, {"params": [named["a"]]}]
    compact, _, params = port.from_torch(torch.optim.SGD(groups, 1.0, momentum=0.5), named, compact=True)
    return {"compact": compact, "swa": optax.chain(optim.sgd(1.0, momentum=0.5), optim.swa())}, params


def stepped(tx, params, state):
    updates, state = tx.update({name: jnp.ones(2) for name in params}, state, params)
    return optax.apply_updates(params, updates), state


def averaged_with_buffers():
    """SGD at a rate of 1, and an average with a decay of 0.75 that takes in a batch norm's statistics."""
    model = torch.nn.BatchNorm1d(2)
    variables = {
        "params": {"scale": jnp.ones(2), "bias": jnp.zeros(2)},
        "batch_stats": {"mean": jnp.zeros(2), "var": jnp.ones(2)},
    }
    mapping, average = port.match(model, variables), copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    tx, state, _ = port.resume(mapping, optimizer, average=average, average_decay=0.75, average_buffers=True)
    return tx, variables["params"], state, (mapping, optimizer, average)


def stepped_with_statistics(tx, params, state, mean):
    variables = {"params": params, "batch_stats": {"mean": jnp.full(2, mean), "var": jnp.full(2, 5.0)}}
    updates, state = tx.update({name: jnp.ones(2) for name in params}, state, params, variables=variables)
    return variables | {"params": optax.apply_updates(params, updates)}, state


def write_buffer_average(folder):
    variables, state = stepped_with_statistics(*averaged_with_buffers()[:3], mean=4.0)
    stored = serialization.to_bytes((variables["params"], state))
    (folder / "buffer-average-state-v1.msgpack").write_bytes(stored)


def write(folder):
    write_buffer_average(folder)
    txs, params = transformations()
    for name, tx in txs.items():
        stored = serialization.to_bytes(stepped(tx, params, tx.init(params)))
        (folder / f"{name}-state-v1.msgpack").write_bytes(stored)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    mapping, optimizer = port.match(model, flax_model()), torch.optim.Adam(model.parameters(), 0.01)
    mapping.copy_weights()
    parity.record_model(mapping, X).save(folder / f"recording-v{VERSION}-model.zip")
    weighted = parity.record(scaled_loss, *WEIGHTED)
    weighted.save(folder / f"recording-v{VERSION}-function.zip")
    with parity.watch(model, steps=2) as run:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.tensor(X)).square().mean().backward()
            optimizer.step()
    run.save(folder / f"recording-v{VERSION}-run.zip", mapping)


@pytest.mark.parametrize(("name", "expected"), [("compact", [-2.5, -5.0]), ("swa", [-2.5, -2.5])])
def test_a_stored_state_continues(name, expected):
    txs, params = transformations()
    stored = (STORED / f"{name}-state-v1.msgpack").read_bytes()
    params, state = stepped(txs[name], *serialization.from_bytes((params, txs[name].init(params)), stored))
    assert_close(params, [np.full(2, value) for value in expected], OP["float32"])
    if name == "swa":
        assert_close(optim.averaged_params(state), [np.full(2, -1.75)] * 2, OP["float32"])


def test_a_stored_average_with_buffers_continues_and_goes_back_to_torch():
    tx, params, fresh, (mapping, optimizer, average) = averaged_with_buffers()
    stored = serialization.from_bytes(
        (params, fresh), (STORED / "buffer-average-state-v1.msgpack").read_bytes()
    )
    variables, state = stepped_with_statistics(tx, *stored, mean=9.0)
    port.hand_back(mapping, state, optimizer, model=variables, average=average)
    # The bias went 0, -1, -2, the mean 0, 4, 9, and the variance 1, 5, 5.
    found = [average.bias, average.running_mean, average.running_var]
    assert_close(found, [np.full(2, value) for value in (-0.6875, 3.0, 2.75)], OP["float32"])


def test_a_stored_function_has_its_frozen_input_and_its_constants():
    def ported(x, y, weight):
        return jnp.mean(weight * optax.sigmoid_binary_cross_entropy(x, y)) * 1.01

    report = parity.replay(STORED / "recording-v3-function.zip", ported)
    assert report.verdict == "pass" and "inputs[2]" in report.unchecked[0] and "1.00781" in report.notes[0]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_model_replays(version):
    path = STORED / f"recording-v{version}-model.zip"
    parity.replay(path, flax_model()).assert_ok()
    assert parity.replay(path, flax_model(nnx.soft_sign)).failures[0].name == "between 0 and 2"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("rate", "verdict"), [(0.01, "pass"), (0.011, "fail")])
@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_is_checked(rate, verdict, version):
    net = flax_model()
    optimizer = nnx.Optimizer(net, optim.adam(rate), wrt=nnx.Param)
    assert (
        parity.check_run(STORED / f"recording-v{version}-run.zip", net, optimizer, train_step).verdict
        == verdict
    )


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
