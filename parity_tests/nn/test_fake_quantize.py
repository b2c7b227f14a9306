"""The `FakeQuantize` layers: how the step size is learned, on one device or several, and stored layers.

`python parity_tests/nn/test_fake_quantize.py FILE` stores layers, with whichever jaxgrad is installed. Never
rewrite a stored file.
"""

import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx, serialization

import torch_ref
from jaxgrad import nn, optim, port
from parity_tests.helpers import OP, assert_close, assert_equal, mesh, normal

STORED = pathlib.Path(__file__).parents[1] / "stored"
X = normal(0, (8, 3), "float32") * np.float32([0.01, 1, 30])


def test_the_step_size_and_its_gradient_by_hand():
    layer = nn.FakeQuantize(-4, 4, num_channels=2)
    x = jnp.float32([[0.01, 2.0]])
    layer(x)
    layer.step_change[...] = jnp.float32([0.1, -2.0]) * np.float32(np.log(2.5))
    assert_close(layer.step, [0.025, 0.8], OP["float32"])
    # The inputs are 0.4 and 2.4 steps. The gradient is the rounding error over sqrt(quant_max).
    grads = nnx.grad(lambda layer: layer(x * jnp.float32([1, 0.96])).sum())(layer)
    assert_close(grads["step_change"][...], [-0.2, -0.2], OP["float32"])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("lr", [1e-3, 1e-2])
@pytest.mark.parametrize("size", [1e-5, 1e-2, 1e2])
def test_adamw_keeps_the_step_size_useful_at_any_magnitude(size, lr):
    x, layer = size * normal(1, (64, 32), "float32"), nn.FakeQuantize(num_channels=32)

    def relative_error(layer, _):
        return jnp.mean((layer(x) / size - x / size) ** 2)

    optimizer = nnx.Optimizer(layer, optim.adamw(lr), wrt=nnx.Param)
    layer, _, errors = nn.unroll(optimizer, layer, relative_error, None, steps=300)
    assert errors.max() < 2 * errors[0] and errors[-1] < errors[0]
    assert (layer.step > size / 127).all()


def nnx_layer(**options):
    graph, params, stats = nnx.split(nn.FakeQuantize(-8, 7, num_channels=3, **options), nnx.Param, ...)

    def apply(params, stats, x):
        layer = nnx.merge(graph, params, stats, copy=True)
        return layer(x), nnx.state(layer, nnx.BatchStat)

    return apply, params, stats


def linen_layer(**options):
    layer = nn.linen.FakeQuantize(-8, 7, -1, **options)
    variables = layer.init(jax.random.key(0), X)

    def apply(params, stats, x):
        return layer.apply({"params": params} | stats, x, mutable=["batch_stats"])

    return apply, variables["params"], {"batch_stats": variables["batch_stats"]}


def gradient_and_statistics(apply, params, stats, average=lambda tree: tree):
    def loss(params, x):
        y, new = apply(params, stats, x)
        return average(jnp.sin(y).mean()), new

    return lambda x: jax.grad(loss, has_aux=True)(params, x)


def pmean(tree):
    return jax.lax.pmean(tree, "d")


def mapped(transform):
    def run(make):
        step = gradient_and_statistics(*make(axis_name="d"))
        grads, stats = transform(step, axis_name="d")(X.reshape(2, 4, 3))
        return jax.tree.map(lambda x: x.mean(0), grads), jax.tree.map(lambda x: x[1], stats)

    return run


def in_shard_map(**options):
    def run(make):
        step = gradient_and_statistics(*make(**options), pmean)
        return jax.jit(jax.shard_map(step, mesh=mesh(size=2), in_specs=jax.P("d"), out_specs=jax.P()))(X)

    return run


def with_sharded_input(make):
    x = jax.device_put(X, jax.NamedSharding(mesh(size=2), jax.P("d")))
    return jax.jit(gradient_and_statistics(*make()))(x)


SPLITS = {
    "vmap": mapped(jax.vmap),
    "pmap": mapped(jax.pmap),
    "shard_map": in_shard_map(axis_name="d"),
    "shard_map-unnamed": in_shard_map(),
    "jit": with_sharded_input,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("make", [nnx_layer, linen_layer])
@pytest.mark.parametrize("split", SPLITS)
def test_a_split_batch_gives_the_step_size_and_the_gradient_of_the_whole(split, make):
    assert_close(SPLITS[split](make), jax.jit(gradient_and_statistics(*make()))(X), OP["float32"])


def test_a_layer_with_an_axis_name_trains_in_nnx_vmap_and_is_evaluated_outside():
    pooled, whole = nn.FakeQuantize(axis_name="d"), nn.FakeQuantize()
    nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0), axis_name="d")(pooled, X)
    expected = whole(X)
    pooled.eval()
    assert_close((pooled.step, pooled(X)), (whole.step, expected), OP["float32"])


def trained_layers():
    """Layers whose step sizes have grown, and shrunk to a small part, each with its output."""
    change = np.float32([0.02, -0.5, -3])
    layer, module = nn.FakeQuantize(-8, 7, num_channels=3), nn.linen.FakeQuantize(-8, 7, -1)
    twin = torch_ref.nn.FakeQuantize(-8, 7, num_channels=3)
    layer(X)
    twin(torch.tensor(X))
    _, stats = module.apply(module.init(jax.random.key(0), X), X, mutable=["batch_stats"])
    layer.step_change[...] = jnp.asarray(change)
    twin.step_change.data = torch.tensor(change)
    variables = {"params": {"step_change": change}} | stats
    return {
        "nnx": layer,
        "nnx state": serialization.to_bytes(nnx.to_pure_dict(nnx.state(layer))),
        "linen variables": serialization.to_bytes(variables),
        "torch": twin,
        "step": np.asarray(layer.step),
        "outputs": [np.asarray(layer(X)), np.asarray(module.apply(variables, X))],
        "torch output": twin(torch.tensor(X)).detach().numpy(),
    }


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["v1-0debb18", "v2", "v1-a3eec35"])
def test_stored_layers_give_the_same_outputs(name, float32):
    stored = pickle.loads((STORED / f"fake-quantize-{name}.pickle").read_bytes())
    in_nnx, in_linen = stored["outputs"]
    layer, module = nn.FakeQuantize(-8, 7, num_channels=3), nn.linen.FakeQuantize(-8, 7, -1)
    nnx.update(layer, serialization.from_bytes(nnx.to_pure_dict(nnx.state(layer)), stored["nnx state"]))
    variables = serialization.from_bytes(module.init(jax.random.key(0), X), stored["linen variables"])
    twin = torch_ref.nn.FakeQuantize(-8, 7, num_channels=3)
    twin.load_state_dict(stored["torch"].state_dict())
    # The second format has an exponential, whose last bit depends on the machine.
    same = assert_equal if name.startswith("v1") else lambda a, b: assert_close(a, b, OP["float32"])
    same([layer.step, module.bind(variables).step], [stored["step"]] * 2)
    same([layer(X), stored["nnx"](X), module.apply(variables, X)], [in_nnx, in_nnx, in_linen])
    same([twin(torch.tensor(X)), stored["torch"](torch.tensor(X))], [stored["torch output"]] * 2)
    ported = port.match(twin, nn.FakeQuantize(-8, 7, num_channels=3)).copy_weights()
    # The calls above were in training, and have migrated these.
    assert_close([layer(X), ported(X)], [in_nnx, stored["torch output"]], OP["float32"])


def test_training_migrates_the_first_format_so_that_it_cannot_collapse():
    """The channels are unused, small, collapsed, and large. The batch's own step size is 0.05."""
    initial, change = np.float32([0, 0.003, 0.003, 2]), np.float32([0, -0.001, -0.004, -0.5])
    layer, twin = nn.FakeQuantize(-4, 4, num_channels=4), torch_ref.nn.FakeQuantize(-4, 4, num_channels=4)
    twin.load_state_dict({"initial_step": torch.tensor(initial), "step_change": torch.tensor(change)})
    layer = port.match(twin, layer).copy_weights()
    x = np.full((1, 4), 0.05, "float32")
    layer(x)
    twin(torch.tensor(x))
    layer.step_change[...] -= 0.1
    twin.step_change.data -= 0.1
    for step in (layer.step, twin.step.detach()):
        np.testing.assert_allclose(step, [0.05 / np.e, 0.002 / np.e, 0.05 / np.e, 1.4], 1e-5)


if __name__ == "__main__":
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(trained_layers()))
