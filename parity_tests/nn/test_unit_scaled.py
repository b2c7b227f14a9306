"""`jaxgrad.nn.unit_scaled` against the unit-scaling package, and what the layers gained with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import unit_scaling
import unit_scaling.functional as theirs
from flax import nnx
from unit_scaling.core.functional import transformer_residual_scaling_rule

import jaxgrad
from jaxgrad import nn, optim
from jaxgrad.nn import unit_scaled as ours
from parity_tests.helpers import OP, assert_close, mesh, normal
from parity_tests.torch_helpers import tensor

X, KERNEL, HEADS = (2, 3, 4), (4, 5), (2, 2, 5, 4)
LABELS, TOKENS = np.array([1, 0, -100, 3]), np.array([[1, 2, 2], [0, 5, 1]])
MASK = normal(3, (5, 5)) > -0.3
MASK[2] = False
ATTENTION = "scaled_dot_product_attention"


def row(name, shapes, *args, **options):
    """The same call on both sides."""
    return name, shapes, *(lambda *xs, m=m: getattr(m, name)(*xs, *args, **options) for m in (ours, theirs))


def with_kernel(name, **options):
    return (
        name,
        [X, KERNEL, (5,)],
        functools.partial(getattr(ours, name), **options),
        lambda x, w, b: getattr(theirs, name)(x, w.T, b, **options),
    )


def with_array(name, shapes, key, array, **options):
    pairs = (ours, jnp.asarray), (theirs, torch.tensor)
    return (
        name,
        shapes,
        *(functools.partial(getattr(m, name), **{key: f(array)}, **options) for m, f in pairs),
    )


ROWS = [
    *(
        row(name, [X], mult, how)
        for name in ("gelu", "silu")
        for mult, how in [(1.0, "to_output_scale"), (0.3, None), (4.0, "gmean")]
    ),
    row("gelu", [X], approximate="tanh"),
    row("silu_glu", [X, X], 2.0),
    row("softmax", [X], -1),
    row("softmax", [X], 1, constraint=None, mult=3.0),
    row("dropout", [X], 0.3, False),
    *(
        row("matmul", [X, (2, 4, 6)], how)
        for how in (None, "hmean", "to_left_grad_scale", "to_right_grad_scale")
    ),
    with_kernel("linear"),
    with_kernel("linear", constraint="amean", scale_power=(0.3, 0.6, 1.0)),
    with_kernel("linear_readout"),
    (
        "embedding",
        [(6, 4)],
        lambda w: ours.embedding(TOKENS, w, 2),
        lambda w: theirs.embedding(torch.tensor(TOKENS), w, 2),
    ),
    (
        "layer_norm",
        [X, (3, 4), (3, 4)],
        *(lambda x, w, b, m=m: m.layer_norm(x, (3, 4), w, b) for m in (ours, theirs)),
    ),
    ("rms_norm", [X, (4,)], *(lambda x, w, m=m: m.rms_norm(x, (4,), w) for m in (ours, theirs))),
    row(ATTENTION, [HEADS] * 3),
    row(ATTENTION, [HEADS] * 3, is_causal=True, mult=4.0),
    row(ATTENTION, [(2, 2, 3, 4), HEADS, HEADS], is_causal=True),
    with_array(ATTENTION, [HEADS] * 3, "attn_mask", MASK),
    with_array(ATTENTION, [HEADS] * 3, "attn_mask", normal(4, (5, 5))),
    with_array("cross_entropy", [KERNEL], "target", LABELS),
    with_array("cross_entropy", [KERNEL], "target", LABELS, mult=2.0, reduction="sum"),
    with_array("cross_entropy", [KERNEL], "target", np.full(KERNEL, 0.2)),
    row("mse_loss", [X, X]),
    ("residual_apply", [X], *(lambda x, m=m: m.residual_apply(m.gelu, x, 0.4) for m in (ours, theirs))),
]


def test_every_function_has_a_row():
    others = {"learning_rates", "transformer_residual_scaling_rule", "residual_split", "residual_add"}
    assert {name for name, *_ in ROWS} == set(ours.__all__) - others


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("name", "shapes", "jax_fn", "torch_fn"), ROWS, ids=[row[0] for row in ROWS])
def test_values_gradients_and_forward_mode(name, shapes, jax_fn, torch_fn):
    inputs = [normal(i, shape) for i, shape in enumerate(shapes)]
    leaves = [tensor(x, True) for x in inputs]
    expected = torch_fn(*leaves)
    cotangent = normal(9, tuple(expected.shape))

    @jax.jit
    def both_modes(*inputs):
        value, pullback = jax.vjp(jax_fn, *inputs)
        return value, pullback(cotangent), jnp.vdot(jax.jvp(jax_fn, inputs, inputs)[1], cotangent)

    grads = torch.autograd.grad(expected, leaves, tensor(cotangent))
    along = sum((g * x).sum() for g, x in zip(grads, leaves, strict=True))
    value, actual, forward = both_modes(*inputs)
    # The original takes a root mean square in float32.
    assert_close((value, actual), (expected, grads), OP["float32" if name == "rms_norm" else "float64"])
    assert_close(forward, along, OP["float32"] if name == "rms_norm" else 1e-10)


def test_label_smoothing_is_torchs():
    expected = torch.nn.functional.cross_entropy(
        tensor(normal(0, KERNEL)), torch.tensor(LABELS), reduction="sum", label_smoothing=0.1
    )
    assert_close(
        ours.cross_entropy(jnp.array(normal(0, KERNEL)), LABELS, reduction="sum", label_smoothing=0.1),
        expected,
    )


def test_dropout_keeps_the_variance():
    assert abs(jnp.mean(ours.dropout(jnp.ones(100_000), 0.3, key=jax.random.key(0)) ** 2) - 1) < 0.01


def test_batch_size_gives_lanes_the_gradient_of_the_whole_batch():
    params = {"table": normal(0, (6, 4)), "gain": normal(1, 4), "kernel": normal(2, (4, 6))}
    tokens = np.arange(24).reshape(8, 3) % 6

    def loss(p, tokens, **size):
        x = ours.rms_norm(ours.embedding(tokens, p["table"], **size), 4, p["gain"], **size)
        return ours.cross_entropy(ours.linear_readout(x, p["kernel"], **size), tokens, **size)

    lane = functools.partial(loss, batch_size=24)
    expected = jax.jit(jax.value_and_grad(loss))(params, tokens)
    sharded = jax.shard_map(
        lambda p, t: jax.lax.psum(lane(p, t), "d"),
        mesh=mesh(),
        in_specs=(jax.P(), jax.P("d")),
        out_specs=jax.P(),
    )
    for total in (lambda p, t: jax.vmap(lane, (None, 0))(p, t).sum(), sharded):
        assert_close(jax.jit(jax.value_and_grad(total))(params, tokens), expected)
    with pytest.raises(ValueError, match="every position"):
        loss(params, tokens, batch_size=8)


def test_rates_and_residual_weights():
    layers = unit_scaling.DepthSequential(
        unit_scaling.Linear(4, 9, bias=True), unit_scaling.RMSNorm(9, elementwise_affine=True)
    )
    modules = [
        unit_scaling.Embedding(7, 4),
        layers,
        unit_scaling.Conv1d(2, 5, 3),
        unit_scaling.LinearReadout(9, 7),
    ]
    groups = unit_scaling.optim.AdamW(torch.nn.Sequential(*modules).parameters(), 0.5).param_groups
    params = [np.ones((7, 4)), [np.ones((4, 9)), np.ones(9), np.ones(9)], np.ones((3, 2, 5)), np.ones((9, 7))]
    kinds = ["embedding", ["weight", "bias", "norm"], "convolution", "output"]
    rates = ours.learning_rates(params, kinds, 0.5, depth=[None, 2, None, None])
    assert_close(np.array(jax.tree.leaves(rates)), [group["lr"] for group in groups])
    assert optim.current_lr(optim.adamw(rates).init(params)) == 0.5
    rules = ours.transformer_residual_scaling_rule(0.7, 2.0), transformer_residual_scaling_rule(0.7, 2.0)
    assert_close(*(np.array([rule(i, 6) for i in range(6)]) for rule in rules))
    with pytest.raises(ValueError, match=r"kinds\[0\] must be one of"):
        ours.learning_rates(params, "kernel")


def test_rates_for_kernels_with_heads_and_for_a_schedule():
    """Each kernel has 256 inputs, so its rate is 1/16."""
    params = nnx.state(
        nnx.eval_shape(lambda: nnx.MultiHeadAttention(8, 256, use_bias=False, rngs=nnx.Rngs(0)))
    )
    assert jax.tree.leaves(ours.learning_rates(params, "weight")) == [0.0625] * 4
    kernel = np.ones((256, 8, 32))
    assert ours.learning_rates(kernel, "weight", lambda step: 2.0 * step, matrix_axes=(0, (1, 2)))(4) == 0.5
    for depth in (None, 256):
        with pytest.raises(ValueError, match="Pass matrix_axes="):
            ours.learning_rates(kernel, "weight", depth=depth)
    block = [np.ones((4, 16, 8)), np.ones((4, 8))]
    assert ours.learning_rates(block, ["weight", "norm"], depth=4) == [0.125, 0.5]


SHARING = {
    "linear": lambda x, w, **k: ours.linear(x, w, **k),
    "bias": lambda x, w, **k: ours.linear(x, np.ones((4, 4)), w[0], **k),
    "rms_norm": lambda x, w, **k: ours.rms_norm(x, 4, w[0], **k),
    "embedding": lambda x, w, **k: ours.embedding((x[..., 0] > 0).astype(int), w, **k),
}
LANES = {
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "jit": lambda f: jax.vmap(jax.jit(f), (0, None)),
    "scan": lambda f: jax.vmap(lambda x, w: jax.lax.map(jax.checkpoint(lambda x: f(x, w)), x), (0, None)),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=mesh(size=2), in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
    ),
}


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("lanes", LANES)
@pytest.mark.parametrize("name", SHARING)
def test_a_parameters_gradient_over_lanes_is_that_of_the_whole_batch_or_refused(name, lanes):
    x, w, function = normal(0, (2, 3, 4)), normal(1, (4, 4)), SHARING[name]

    def total(f):
        return lambda x, w: jnp.sin(f(x, w)).sum()

    told = LANES[lanes](lambda x, w: function(x, w, batch_size=6))
    assert_close(jax.grad(total(told), 1)(x, w), jax.grad(total(function), 1)(x, w))
    untold = LANES[lanes](function)
    with pytest.raises(ValueError, match="batch_size="):
        jax.grad(total(untold), 1)(x, w)
    # Nothing else depends on the number of rows.
    assert_close(jax.value_and_grad(total(untold))(x, w), jax.value_and_grad(total(function))(x, w))


@pytest.mark.versions
@pytest.mark.sampled(4)
@pytest.mark.parametrize("how", ["own weights", "own gradients", "pmap", "shard_map"])
@pytest.mark.parametrize("name", SHARING)
def test_slices_that_share_no_gradient_get_that_of_a_loop(name, how):
    xs, ws = normal(0, (2, 3, 4)), normal(1, (2, 4, 4))

    def loss(w, x):
        return jnp.sin(SHARING[name](x, w)).sum()

    if how == "own weights":
        actual = jax.jit(jax.grad(lambda ws: jax.vmap(jax.jit(loss))(ws, xs).sum()))(ws)
    elif how == "shard_map":
        local = jax.grad(lambda ws, xs: loss(ws[0], xs[0]))
        actual = jax.jit(jax.shard_map(local, mesh=mesh(size=2), in_specs=jax.P("d"), out_specs=jax.P("d")))(
            ws, xs
        )
    else:
        transform = jax.pmap if how == "pmap" else jax.vmap
        actual = transform(jax.grad(jax.jit(loss)), in_axes=(None, 0))(ws[0], xs)
        ws = [ws[0], ws[0]]
    assert_close(actual, np.stack(list(map(jax.jit(jax.grad(loss)), ws, xs))))


@pytest.mark.slow
def test_maml_over_tasks_with_one_start_equals_a_loop():
    xs, w, tx = normal(0, (2, 3, 4)), normal(1, (4, 4)), optim.sgd(0.1)

    def loss(w, x):
        return jnp.sin(ours.linear(x, w)).sum()

    def adapted(w, x):
        return loss(jaxgrad.unroll(tx, loss, w, tx.init(w), jnp.stack([x, x]))[0], x)

    actual = jax.jit(jax.grad(lambda w: jax.vmap(adapted, (None, 0))(w, xs).sum()))(w)
    assert_close(actual, sum(jax.jit(jax.grad(adapted))(w, x) for x in xs))


@pytest.mark.parametrize(
    "layer",
    [
        nn.GradientReversal(0.5),
        nn.ScaledGradient(0.5),
        nn.LowerBound(0.0, gradient="disconnected"),
        nn.FakeQuantize(-2, 2, forward_mode=True),
        nn.UnitScaledLinear(3, 2, use_bias=True, constraint=None, rngs=nnx.Rngs(0)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_in_forward_mode(layer):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def fn(params, x):
        return nnx.merge(graph, params, rest, copy=True)(x)

    x = normal(0, (4, 3), "float32")
    assert_close(*(jax.jit(mode(fn, (0, 1)))(params, x) for mode in (jax.jacfwd, jax.jacrev)), OP["float32"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "sizes", "in_linen"),
    [
        ("GDN", (3,), ()),
        ("BatchNorm", (3,), (False,)),
        ("FakeQuantize", (), ()),
        ("UnitScaledLinear", (3, 3), (3,)),
    ],
)
def test_a_compute_dtype_leaves_the_parameters_in_float32(name, sizes, in_linen):
    x = normal(0, (8, 3), "float32")
    half, full = (getattr(nn, name)(*sizes, dtype=dtype, rngs=nnx.Rngs(0)) for dtype in (jnp.bfloat16, None))
    assert half(x).dtype == jnp.bfloat16
    assert_close(half(x), full(x), OP["bfloat16"])
    assert {g.dtype.name for g in jax.tree.leaves(nnx.grad(lambda m: m(x).sum())(half))} == {"float32"}
    y, variables = getattr(nn.linen, name)(*in_linen, dtype=jnp.bfloat16).init_with_output(
        jax.random.key(0), x
    )
    assert y.dtype == jnp.bfloat16 and {p.dtype.name for p in jax.tree.leaves(variables["params"])} == {
        "float32"
    }
