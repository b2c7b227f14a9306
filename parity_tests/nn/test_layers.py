"""Each layer in NNX, Linen and torch, over a few training steps and then in evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import unit_scaling.functional
from flax import nnx

import jaxgrad
import torch_ref
from jaxgrad import nn, optim, port, schedules
from jaxgrad.nn import linen
from parity_tests.helpers import TRAJECTORY, assert_close, assert_equal, normal, value_and_pullback
from parity_tests.torch_helpers import default_float64, tensor, torch_value_and_pullback

F64 = {"param_dtype": jnp.float64}


def alike(name, *args, **options):
    return [lambda m=m: getattr(m, name)(*args, **options) for m in (nn, linen, torch_ref.nn)]


def batch_norm(**options):
    return (
        lambda: nn.BatchNorm(3, **options, **F64),
        lambda: linen.BatchNorm(**options, **F64),
        lambda: torch.nn.BatchNorm1d(3, **options),
    )


class Channels(torch_ref.nn.UnitScaledLinear):
    def forward(self, x):
        return super().forward(x.mT).mT


# NNX, Linen, torch. The input has 3 features.
LAYERS = {
    "GradientReversal": alike("GradientReversal", 0.3),
    "ScaledGradient": alike("ScaledGradient", 0.3),
    "LowerBound": alike("LowerBound", 0.1),
    "LowerBound-disconnected": alike("LowerBound", 0.1, gradient="disconnected"),
    "NonNegative": alike("NonNegative", 0.2),
    "GDN": (lambda: nn.GDN(3, **F64), lambda: linen.GDN(**F64), lambda: torch_ref.nn.GDN(3)),
    "GDN-inverse": (
        lambda: nn.GDN(3, True, **F64),
        lambda: linen.GDN(True, **F64),
        lambda: torch_ref.nn.GDN(3, True),
    ),
    "FakeQuantize": (
        lambda: nn.FakeQuantize(-2, 1, **F64),
        lambda: linen.FakeQuantize(-2, 1, **F64),
        lambda: torch_ref.nn.FakeQuantize(-2, 1),
    ),
    "FakeQuantize-channels": (
        lambda: nn.FakeQuantize(0, 7, num_channels=3, **F64),
        lambda: linen.FakeQuantize(0, 7, -1, **F64),
        lambda: torch_ref.nn.FakeQuantize(0, 7, num_channels=3),
    ),
    "UnitScaledLinear": (
        lambda: nn.UnitScaledLinear(3, 5, use_bias=True, constraint=None, **F64, rngs=nnx.Rngs(0)),
        lambda: linen.UnitScaledLinear(5, True, None, **F64),
        lambda: Channels(3, 5, True, constraint=None),
    ),
    "BatchNorm": batch_norm(),
    "BatchNorm-average": batch_norm(momentum=None, eps=1e-2, affine=False),
    "BatchNorm-untracked": batch_norm(track_running_stats=False),
}
XS = 2 * normal(0, (4, 6, 7, 3)) + 0.5


def loss_of(y):
    return (y * y * y / 10 - y).mean()


def test_every_layer_has_a_row():
    names = {name.partition("-")[0] for name in LAYERS}
    transposed = {"ConvTranspose"}  # Its table is in operators/test_functional.py.
    recurrent = {"LSTM", "GRU"}  # Theirs is in port/test_joins.py.
    no_layers = {"Strength", "functional", "init", "linen", "lookahead", "unit_scaled", "unroll"}
    assert names | transposed == set(linen.__all__) == set(nn.__all__) - no_layers - recurrent
    assert names - {"BatchNorm"} == set(torch_ref.nn.__all__) - {"dann_ramp"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAYERS)
@default_float64()
def test_training_steps(name):
    layer, module, twin = (make() for make in LAYERS[name])

    def apply(variables, x, train):
        mode = {"use_running_average": not train} if name.startswith("BatchNorm") else {}
        return module.apply(variables, x, **mode, mutable=["batch_stats"] * train)

    variables = {"params": {}} | module.init(
        jax.random.key(0), XS[0, :1, :1], *[False] * name.startswith("BatchNorm")
    )
    mappings = port.match(twin, layer), port.match(twin, variables)
    if name != "UnitScaledLinear":  # The initial values are not random, and must agree.
        for mapping in mappings:
            before = mapping.flax.values()
            mapping.copy_weights()
            assert_close(mapping.flax.values(), before)
    layer, variables = (mapping.copy_weights() for mapping in mappings)
    optimizer = nnx.Optimizer(layer, optim.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def nnx_step(layer, optimizer, x):
        loss, (grads, by_x) = nnx.value_and_grad(lambda m, x: loss_of(m(x)), argnums=(0, 1))(layer, x)
        optimizer.update(layer, grads)
        return loss, by_x

    @jax.jit
    def linen_step(variables, x):
        def loss_fn(params, x):
            y, stats = apply(variables | {"params": params}, x, True)
            return loss_of(y), stats

        (loss, stats), (grads, by_x) = jax.value_and_grad(loss_fn, (0, 1), has_aux=True)(
            variables["params"], x
        )
        return variables | stats | {
            "params": jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], grads)
        }, (loss, by_x)

    for x in XS[:3]:
        leaf = tensor(x, True)
        loss = loss_of(twin(leaf.mT))
        loss.backward()
        for p in twin.parameters():
            p.data -= 0.1 * p.grad
        twin.zero_grad()
        variables, in_linen = linen_step(variables, x)
        assert_close(
            [nnx_step(layer, optimizer, x), in_linen], [(loss, leaf.grad)] * 2, TRAJECTORY["float64"]
        )
    layer.eval()
    expected = twin.eval()(tensor(XS[3]).mT).mT
    assert_close(
        [jax.jit(lambda x: layer(x))(XS[3]), apply(variables, XS[3], False)[0]],
        [expected] * 2,
        TRAJECTORY["float64"],
    )


def test_the_strength_changes_without_a_new_compilation():
    layer, traces, ramp = nn.GradientReversal(), [], schedules.dann_ramp(10)

    @nnx.jit
    def slope(layer):
        traces.append(1)
        return jax.grad(layer)(1.0)

    for step in range(12):
        layer.scale[...] = ramp(step)
        assert_close(-slope(layer), torch_ref.nn.dann_ramp(10)(step))
    assert len(traces) == 1 and not nnx.state(layer, nnx.Param)


def test_gdn_by_hand():
    layer = nn.GDN(2, **F64)
    layer.gamma[...] = nn.NonNegative().inverse(jnp.array([[0.0, 2.0], [1.0, 0.5]]))
    assert_close(layer(jnp.array([1.0, 2.0])), [1 / 3, 1])


def test_the_first_usable_batch_sets_the_step():
    layer = nn.FakeQuantize(-4, 4)
    assert_equal(nnx.view(layer, use_running_average=True)(jnp.array([3.0, -5.0])), [4, -4])
    assert_equal(layer(jnp.zeros(2)), [0, 0])
    assert layer.step == 0
    layer(jnp.array([1.0, -2.0]))
    layer(jnp.array([10.0]))
    assert layer.step == 1.5


@pytest.mark.parametrize(
    "constraint", [None, "to_output_scale", "to_grad_input_scale", "gmean", "hmean", "amean"]
)
def test_unit_scaled_linear_against_the_original(constraint):
    twin = torch_ref.nn.UnitScaledLinear(3, 5, True, constraint=constraint).double()
    layer = port.match(
        twin, nn.UnitScaledLinear(3, 5, use_bias=True, constraint=constraint, **F64, rngs=nnx.Rngs(0))
    ).copy_weights()
    x, g = XS[0], normal(1, (6, 7, 5))
    expected = torch_value_and_pullback(
        lambda x: unit_scaling.functional.linear(x, twin.weight, twin.bias, constraint), x, g
    )
    assert_close([value_and_pullback(layer, x, g), torch_value_and_pullback(twin, x, g)], [expected] * 2)
    unit_scaling.functional.linear(tensor(x), twin.weight, twin.bias, constraint).backward(tensor(g))
    assert_close(nnx.grad(lambda m: jnp.vdot(m(x), g))(layer), [twin.bias.grad, twin.weight.grad.T])


def test_unit_variance_at_initialisation():
    layer = nn.UnitScaledLinear(256, 64, constraint=None, rngs=nnx.Rngs(0))
    x, g = normal(0, (512, 256), "float32"), normal(1, (512, 64), "float32")
    grads = nnx.grad(lambda m, x: jnp.vdot(m(x), g), argnums=(0, 1))(layer, x)
    np.testing.assert_allclose([a.std() for a in jax.tree.leaves((layer(x), grads))], 1, atol=0.05)


def test_batch_norm_pools_over_a_named_axis():
    pooled, whole = nn.BatchNorm(3, axis_name="d", **F64), nn.BatchNorm(3, **F64)
    mapped = nnx.vmap(lambda layer, x: layer(x), in_axes=(nnx.StateAxes({...: None}), 0), axis_name="d")
    assert_close(mapped(pooled, XS), whole(XS))
    assert_close(nnx.state(pooled), nnx.state(whole))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BatchNorm(3)(jnp.ones((1, 3))), "more than one value"),
        (lambda: nn.BatchNorm(1)(jnp.ones((4, 3))), "1 features on axis -1"),
        (lambda: nn.BatchNorm(1, momentum=2), "momentum"),
        (lambda: nn.GDN(2)(jnp.ones(3)), "2 features"),
        (lambda: nn.FakeQuantize(1, 4)(jnp.ones(3)), "quant_min"),
        (lambda: nn.UnitScaledLinear(1, 1, constraint="mean", rngs=nnx.Rngs(0))(jnp.ones(1)), "constraint"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_lookahead_mutates_nothing_and_works_inside_jit_and_grad():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0), **F64)
    optimizer = nnx.Optimizer(
        model, optax.chain(optim.clip_grad_norm(1.0), optim.adamw(0.1, eps=0.1)), wrt=nnx.Param
    )

    def gradient(model):
        return nnx.grad(lambda m: loss_of(m(XS[0])))(model)

    def size_of_step(model, optimizer):
        return optax.tree.norm(nn.lookahead(optimizer, model, gradient(model), detach=False))

    optimizer.update(model, gradient(model))
    before = jax.tree.leaves(nnx.state((model, optimizer)))
    preview = nnx.jit(nn.lookahead)(optimizer, model, gradient(model))
    slope = nnx.jit(nnx.grad(size_of_step))(model, optimizer)
    assert_equal(nnx.state((model, optimizer)), before)

    def shifted(by):
        clone = nnx.clone(model)
        clone.bias[...] += jnp.array([by, 0])
        return size_of_step(clone, optimizer)

    assert_close(slope["bias"][0], (shifted(1e-5) - shifted(-1e-5)) / 2e-5, 1e-6)
    expected = optax.apply_updates(nnx.state(model, nnx.Param), preview)
    optimizer.update(model, gradient(model))
    assert_close(nnx.state(model, nnx.Param), expected)
    assert jaxgrad.nn is nn
