"""Every op, layer and unit-scaled function, split over an explicit axis of `jax.make_mesh`."""

import functools

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad
from jaxgrad import nn
from jaxgrad.nn import linen, unit_scaled
from parity_tests.helpers import OP, assert_close, mesh, normal
from parity_tests.nn.test_layers import F64, LAYERS
from parity_tests.nn.test_unit_scaled import ROWS
from parity_tests.ops.cases import CASES, A, sample

KEY = jax.random.key(0)
TOKENS = np.array([[1, 2, 2], [0, 5, 1]])
X = normal(0, (4, 7, 3))


def of_nnx(make, x=X):
    def build():
        graph, params, rest = nnx.split(make(), nnx.Param, ...)

        def call(x, params):
            y = nnx.merge(graph, params, rest, copy=True)(x)
            return y[0] if isinstance(y, tuple) else y

        return call, [x], [params]

    return build


def of_linen(make, *args, x=X):
    def build():
        variables = {"params": {}} | make().init(KEY, x, *args)

        def call(x, params):
            return make().apply(variables | {"params": params}, x, *args, mutable=["batch_stats"])[0]

        return call, [x], [variables["params"]]

    return build


def of_function(fn, shapes):
    """Operands with as many axes as the first have the batch too. A lone matrix is a table."""
    arrays = [normal(i, shape) for i, shape in enumerate(shapes)]
    count = sum(x.ndim == arrays[0].ndim for x in arrays)
    return lambda: (fn, arrays[:count], arrays[count:])


def recurrent(kind):
    return kind(3, 2, 2, batch_first=True, bidirectional=True, **F64, rngs=nnx.Rngs(0))


def of_op(case):
    return lambda: (lambda x: case.call(jaxgrad, x, A), [sample()], [])


# Each gives a function, its arguments that have the batch, and its other arguments.
TABLE = {
    **{f"op-{case.id}": of_op(case) for case in CASES if case.op != "multi_tensor_scale"},
    "op-multi_tensor_scale": lambda: (lambda x, w: jaxgrad.multi_tensor_scale([x, w], A), [X], [X[0]]),
    "op-stochastic_round-key": of_function(lambda x: jaxgrad.stochastic_round(x, KEY), [(4, 3)]),
    "op-round_to_dtype-key": of_function(
        lambda x: jaxgrad.round_to_dtype(x, forward="bfloat16", backward="float8_e5m2", key=KEY), [(4, 3)]
    ),
    **{f"nnx-{name}": of_nnx(makers[0]) for name, makers in LAYERS.items()},
    **{f"linen-{name}": of_linen(makers[1], *[False] * ("Batch" in name)) for name, makers in LAYERS.items()},
    "nnx-LSTM": of_nnx(functools.partial(recurrent, nn.LSTM)),
    "nnx-GRU": of_nnx(functools.partial(recurrent, nn.GRU)),
    "nnx-ConvTranspose": of_nnx(lambda: nn.ConvTranspose(3, 2, (3,), 2, **F64, rngs=nnx.Rngs(0))),
    "linen-ConvTranspose": of_linen(lambda: linen.ConvTranspose(2, (3,), 2, **F64)),
    **{f"unit_scaled-{name}-{i}": of_function(fn, shapes) for i, (name, shapes, fn, _) in enumerate(ROWS)},
    "unit_scaled-dropout": of_function(lambda x: unit_scaled.dropout(x, key=KEY), [(4, 3)]),
    "unit_scaled-attention-dropout": of_function(
        lambda *xs: unit_scaled.scaled_dot_product_attention(*xs, dropout_p=0.5, dropout_key=KEY),
        [X.shape] * 3,
    ),
    "unit_scaled-embedding": lambda: (
        lambda tokens, table: unit_scaled.embedding(tokens, table, 2),
        [TOKENS],
        [normal(0, (6, 4))],
    ),
    "unit_scaled-cross_entropy": lambda: (unit_scaled.cross_entropy, [normal(0, (2, 3, 6)), TOKENS], []),
}


def test_every_layer_is_in_the_table():
    for package, prefix in ((nn, "nnx"), (linen, "linen")):
        layers = {name for name in package.__all__ if isinstance(getattr(package, name), type)}
        assert {f"{prefix}-{name}" for name in layers - {"Strength"}} <= TABLE.keys()
    assert {name for name in nn.__all__ if isinstance(getattr(nn, name), type)} - {
        "Strength"
    } <= ON_CHANNELS.keys()


def fitting(arrays, axis):
    """Each array split along this axis over two devices, if its length allows that."""

    def placed(x):
        spec = [None] * x.ndim
        if x.ndim and axis is not None and x.shape[axis] % 2 == 0:
            spec[axis] = "d"
        return jax.device_put(x, jax.P(*spec))

    return jax.tree.map(placed, arrays)


@pytest.mark.versions
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", TABLE)
def test_both_passes_are_those_on_one_device(name):
    assert_as_on_one_device(TABLE[name], 0, None)


def wide(layer, *args, **kwargs):
    """A layer on four channels, which two devices can share."""
    x = normal(0, (2, 6, 4))
    if issubclass(layer, flax.linen.Module):
        is_batch_norm = layer is linen.BatchNorm
        return of_linen(lambda: layer(*args, **kwargs), *[False] * is_batch_norm, x=x)
    return of_nnx(lambda: layer(*args, **kwargs), x)


def functional_on_channels(fn, *others):
    return lambda: (fn, [normal(0, (2, 6, 6, 4))], list(others))


RNGS = {"rngs": nnx.Rngs(0)}
F = nn.functional
ON_CHANNELS = {
    "BatchNorm": wide(nn.BatchNorm, 4, **F64),
    "ConvTranspose": wide(nn.ConvTranspose, 4, 2, (3,), 2, **F64, **RNGS),
    "ConvTranspose-groups": wide(nn.ConvTranspose, 4, 4, (3,), 2, groups=2, **F64, **RNGS),
    "FakeQuantize": wide(nn.FakeQuantize, -8, 7, **F64),
    "FakeQuantize-channels": wide(nn.FakeQuantize, -8, 7, num_channels=4, **F64),
    "GDN": wide(nn.GDN, 4, **F64),
    "GRU": wide(nn.GRU, 4, 2, 2, bidirectional=True, **F64, **RNGS),
    "GradientReversal": wide(nn.GradientReversal),
    "LSTM": wide(nn.LSTM, 4, 4, 2, proj_size=2, **F64, **RNGS),
    "LowerBound": wide(nn.LowerBound, 0.1),
    "NonNegative": wide(nn.NonNegative),
    "ScaledGradient": wide(nn.ScaledGradient),
    "UnitScaledLinear": wide(nn.UnitScaledLinear, 4, 2, use_bias=True, **F64, **RNGS),
    "linen-BatchNorm": wide(linen.BatchNorm, **F64),
    "linen-ConvTranspose": wide(linen.ConvTranspose, 2, (3,), 2, **F64),
    "linen-FakeQuantize": wide(linen.FakeQuantize, -8, 7, axis=-1, **F64),
    "linen-GDN": wide(linen.GDN, **F64),
    "linen-UnitScaledLinear": wide(linen.UnitScaledLinear, 2, **F64),
    "interpolate": functional_on_channels(lambda x: F.interpolate(x, 9, mode="bicubic")),
    "max_pool2d": functional_on_channels(lambda x: F.max_pool2d(x, 3, 2)),
    "grid_sample": functional_on_channels(F.grid_sample, normal(1, (2, 3, 3, 2))),
    "cross_entropy": functional_on_channels(
        lambda x, weight: F.cross_entropy(x, np.ones((2, 6, 6), int), weight**2, label_smoothing=0.1),
        np.ones(4),
    ),
    "embedding": lambda: (lambda table: F.embedding(TOKENS, table, 2), [normal(0, (6, 4))], []),
    "layer_norm": functional_on_channels(lambda x, w: unit_scaled.layer_norm(x, 4, w, w), normal(1, 4)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("input_axis", "weight_axis"), [(-1, None), (-1, -1), (None, -1), (-1, 0), (0, -1), (0, 0)]
)
@pytest.mark.parametrize("name", ON_CHANNELS)
def test_the_channels_may_be_sharded(name, input_axis, weight_axis):
    assert_as_on_one_device(ON_CHANNELS[name], input_axis, weight_axis)


def assert_as_on_one_device(build, input_axis, weight_axis):
    fn, batched, others = build()

    def both_passes(*arguments):
        value, pullback = jax.vjp(fn, *arguments)
        grads = pullback(jax.tree.map(jnp.cos, value))
        return value, [g for g in jax.tree.leaves(grads) if g.dtype != jax.dtypes.float0]

    expected = jax.jit(both_passes)(*batched, *others)
    with jax.set_mesh(mesh("Explicit", 2)):
        found = jax.jit(both_passes)(*fitting(batched, input_axis), *fitting(others, weight_axis))
    # Beside the largest result, since a gradient may cancel to nothing.
    flat = [
        np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(tree)]) for tree in (found, expected)
    ]
    assert_close(*flat, OP["float64"])
