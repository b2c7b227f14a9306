"""`jaxgrad.nn.functional` where torch's own samples do not go: ties, transformations, shards, bad input."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxgrad.nn import functional as F
from jaxgrad.nn import unit_scaled
from parity_tests.helpers import assert_close, normal
from parity_tests.nn.channels import assert_same, in_jax, in_torch

IMAGE = (4, 3, 11, 9)
LABELS = torch.tensor(np.random.default_rng(0).integers(-1, 3, (4, 11, 9)))
CALLS = {
    "nearest": ("interpolate", {"size": (7, 20)}),
    "area": ("interpolate", {"size": (7, 20), "mode": "area"}),
    "bilinear": ("interpolate", {"scale_factor": 1.7, "mode": "bilinear"}),
    "bicubic": ("interpolate", {"size": (5, 14), "mode": "bicubic", "align_corners": True}),
    "antialiased": ("interpolate", {"size": (3, 14), "mode": "bicubic", "antialias": True}),
    "average": ("avg_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "maximum": ("max_pool2d", {"kernel_size": 3, "stride": 2, "dilation": (1, 2), "ceil_mode": True}),
    "adaptive average": ("adaptive_avg_pool2d", {"output_size": (4, 13)}),
    "adaptive maximum": ("adaptive_max_pool2d", {"output_size": (1, 4)}),
    "cross_entropy": ("cross_entropy", {"ignore_index": -1, "label_smoothing": 0.1, "reduction": "none"}),
    "nll_loss": ("nll_loss", {"ignore_index": -1, "reduction": "none"}),
}
calls = pytest.mark.parametrize("call", CALLS)


def bound(side, call):
    name, options = CALLS[call]
    if "ignore_index" in options:
        return lambda x: side(name, x, LABELS[: len(x)], **options)
    return lambda x: side(name, x, **options)


def drawn_call(rng):
    """A function with arguments that torch may refuse, and the shape of an input."""
    count = int(rng.integers(1, 4))

    def sizes(least, most):
        return tuple(rng.integers(least, most + 1, count).tolist())

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = (2, 2, *sizes(4, (40, 20, 8)[count - 1]))
    window = {
        "kernel_size": sizes(2, 4),
        "stride": sizes(1, 4),
        "padding": sizes(0, 1),
        "ceil_mode": pick(True, False),
    }
    size = pick({"size": sizes(1, 25)}, {"scale_factor": tuple(rng.uniform(0.3, 2.5, count).tolist())})
    mode = pick("bilinear", "bicubic") if count == 2 else ("linear", None, "trilinear")[count - 1]
    smooth = {"mode": mode, "align_corners": pick(True, False), "antialias": count == 2 and pick(True, False)}
    if "scale_factor" in size and any(
        int(n * f) == n for n, f in zip(shape[2:], size["scale_factor"], strict=True)
    ):
        smooth["recompute_scale_factor"] = True  # The next test has what torch does otherwise.
    name, options = pick(
        ("interpolate", size | {"mode": pick("nearest", "nearest-exact", "area")}),
        ("interpolate", size | smooth),
        (f"avg_pool{count}d", window | {"count_include_pad": pick(True, False)}),
        (f"max_pool{count}d", window | {"dilation": sizes(1, 2), "return_indices": True}),
        (f"adaptive_avg_pool{count}d", {"output_size": sizes(1, 12)}),
        (f"adaptive_max_pool{count}d", {"output_size": sizes(1, 12), "return_indices": True}),
    )
    return name, options, shape


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(200))
def test_drawn_arguments_on_inputs_full_of_ties(seed):
    rng = np.random.default_rng(seed)
    name, options, shape = drawn_call(rng)
    x = rng.integers(0, 3, shape).astype(float)
    try:
        in_torch(name, torch.tensor(x), **options)
    except RuntimeError:
        with pytest.raises(ValueError, match="kernel_size"):
            in_jax(name, jnp.asarray(x), **options)
    else:
        assert_same(name, x, **options)


@pytest.mark.parametrize(("mode", "antialias"), [("bicubic", False), ("bilinear", True)])
def test_a_factor_that_keeps_the_size_gives_torchs_values_and_their_true_gradient(mode, antialias):
    """torch's own backward pass is then not the transpose of its forward pass."""
    options = {"scale_factor": 1.04, "mode": mode, "antialias": antialias}
    x, g = normal(0, IMAGE), normal(1, IMAGE)
    y, pullback = jax.vjp(jax.jit(lambda x: in_jax("interpolate", x, **options)), x)
    assert_close(y, in_torch("interpolate", torch.tensor(x), **options))
    assert_close(np.vdot(pullback(g)[0], x), np.vdot(y, g))


@pytest.mark.parametrize("kernel_size", [2, 9])
def test_maxima_of_nan_and_infinities(kernel_size):
    x = np.random.default_rng(0).choice([-np.inf, -np.inf, -np.inf, 1, np.nan], (1, 8, 9, 18))
    x[:, :2] = -np.inf
    assert_same("max_pool2d", x, kernel_size, return_indices=True)


def test_an_infinity_stays_in_its_own_windows():
    x = np.ones((1, 1, 11, 11))
    x[..., 4, 4] = np.inf
    assert_same("adaptive_avg_pool2d", x, 7)
    assert_same("avg_pool2d", x, 3, 2)


@pytest.mark.sampled(1)
@calls
def test_second_derivatives_and_vmap(call):
    x, v = normal(0, IMAGE), normal(1, IMAGE)
    theirs, ours = bound(in_torch, call), bound(in_jax, call)
    _, expected = torch.autograd.functional.vhp(
        lambda x: theirs(x).sin().sum(), torch.tensor(x), torch.tensor(v)
    )
    gradient = jax.grad(lambda x: jnp.sin(ours(x)).sum())
    assert_close(jax.jit(lambda x: jax.jvp(gradient, (x,), (v,))[1])(x), expected)
    assert_close(jax.jit(jax.grad(lambda x: jnp.vdot(gradient(x), v)))(x), expected)
    assert_close(
        jax.jit(jax.vmap(ours))(np.stack([x, v])), torch.stack([theirs(torch.tensor(y)) for y in (x, v)])
    )


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@calls
def test_half_precision_is_rounded_once(call, dtype):
    x = jnp.asarray(normal(0, IMAGE), dtype)
    y = jax.jit(bound(in_jax, call))(x)
    exact = bound(in_torch, call)(torch.tensor(np.asarray(x, float))).numpy()
    assert y.dtype == dtype
    np.testing.assert_allclose(
        np.asarray(y, float), exact, rtol=0.51 * float(jnp.finfo(dtype).eps), atol=2e-6
    )


@calls
def test_an_empty_batch(call):
    x = np.zeros((0, *IMAGE[1:]))
    ours = bound(in_jax, call)
    y, gradient = jax.jit(lambda x: (ours(x), jax.grad(lambda x: ours(x).sum())(x)))(x)
    assert (y.shape, gradient.shape) == (bound(in_torch, call)(torch.tensor(x)).shape, x.shape)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@calls
def test_a_sharded_batch_stays_sharded(call, kind):
    x, ours = normal(0, IMAGE), bound(in_jax, call)
    both = jax.jit(lambda x: (ours(x), jax.grad(lambda x: jnp.sin(ours(x)).sum())(x)))
    expected = both(x)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType[kind],))):
        sharded = jax.device_put(x, jax.P("batch"))
        found = both(sharded)
        assert "all-gather" not in both.lower(sharded).compile().as_text()
    assert_close(found, expected)
    assert [y.addressable_shards[0].data.shape[0] for y in found] == [2, 2]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_embedding_and_a_mean_loss_count_over_all_shards(kind):
    weight, ids = normal(0, (5, 3)), np.array([[0, 1], [1, 4], [1, 2], [0, 0]])

    def loss(library, weight, ids):
        rows = library.embedding(ids, weight, padding_idx=-1, scale_grad_by_freq=True)
        return library.cross_entropy(rows[:, 1], ids[:, 1], ignore_index=4)

    expected = torch.func.grad(loss, 1)(torch.nn.functional, torch.tensor(weight), torch.tensor(ids))
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType[kind],))):
        found = jax.jit(jax.grad(loss, 1), static_argnums=0)(F, weight, jax.device_put(ids, jax.P("batch")))
    assert_close(found, expected)


def test_an_ignored_target_gives_no_nan_whatever_its_logits():
    logits = jnp.array([[0.0, 0.0], [-jnp.inf, -jnp.inf], [jnp.nan, jnp.inf]])
    loss, gradient = jax.value_and_grad(F.cross_entropy)(
        logits, jnp.array([0, -100, -100]), label_smoothing=0.2
    )
    assert_close([loss, gradient], [np.log(2), np.array([[-0.4, 0.4], [0, 0], [0, 0]])])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_padding_that_is_out_of_range_and_masked_afterwards_has_no_gradient(dtype):
    labels, table = jnp.array([0, -1]), jnp.zeros((2, 2), dtype)

    def masked(table, labels):
        losses = F.cross_entropy(table, labels, reduction="none") + F.embedding(labels, table).sum(1)
        return jnp.where(labels >= 0, losses, 0).sum()

    assert_close(jax.jit(jax.grad(masked))(table, labels), [[0.5, 1.5], [0, 0]], 2**-10)


def test_masked_classes_and_a_batch_that_is_all_ignored():
    assert_same("cross_entropy", np.array([[0.5, -np.inf, 1.0]]), torch.tensor([2]))
    assert_same("cross_entropy", normal(0, (2, 3)), torch.tensor([-100, -100]))


def test_an_index_out_of_range_is_refused_or_under_jit_gives_nan():
    table = jnp.ones((3, 3))
    for index in (3, -1):
        ids = jnp.array([0, 1, index])
        for function, args in ((F.embedding, (ids, table)), (F.cross_entropy, (table, ids))):
            with pytest.raises(IndexError, match=f"has {index}, which is not in the range 0 to 2"):
                function(*args)
            assert jnp.isnan(jax.jit(function)(*args)).any()


LOOKUPS = {
    "embedding": lambda x, ids: F.embedding(ids, x, 2, scale_grad_by_freq=True),
    "nll_loss": lambda x, ids: F.nll_loss(x, ids, reduction="none"),
    "cross_entropy": lambda x, ids: F.cross_entropy(x, ids, x[0], label_smoothing=0.1),
    "unit-scaled embedding": lambda x, ids: unit_scaled.embedding(ids, x),
    "unit-scaled cross_entropy": unit_scaled.cross_entropy,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_shows_in_the_gradient_and_an_ignored_one_does_not(name):
    gradient = jax.jit(jax.grad(lambda x, ids: LOOKUPS[name](x, ids).sum()))
    for index in (2, -100, 3, -1):
        is_right = index == 2 or (index == -100 and "embedding" not in name)
        assert np.isnan(gradient(np.ones((3, 3)), np.array([0, 1, index]))).any() != is_right


@pytest.mark.parametrize(
    ("name", "args", "options", "culprit"),
    [
        ("interpolate", (), {}, "size and scale_factor"),
        ("interpolate", (4, 2.0), {}, "size and scale_factor"),
        ("interpolate", ((4, 4, 4),), {}, "size"),
        ("interpolate", (0,), {}, "size"),
        ("interpolate", (), {"scale_factor": 0.01}, "scale_factor"),
        ("interpolate", (4,), {"align_corners": True}, "align_corners"),
        ("interpolate", (4,), {"antialias": True}, "antialias"),
        ("interpolate", (4,), {"mode": "linear"}, "mode"),
        ("interpolate", (4,), {"mode": "cubic"}, "mode"),
        ("interpolate", (4,), {"recompute_scale_factor": True}, "recompute_scale_factor"),
        ("max_pool2d", (2, 2, 2), {}, "padding"),
        ("max_pool2d", (20,), {}, "kernel_size"),
        ("max_pool2d", (2, 0), {}, "stride"),
        ("max_pool2d", (2,), {"dilation": 0}, "dilation"),
        ("max_pool1d", (2,), {}, "x must have"),
        ("avg_pool2d", (2,), {"divisor_override": 0}, "divisor_override"),
        ("adaptive_avg_pool2d", (-1,), {}, "output_size"),
        ("adaptive_max_pool2d", ((1, 2, 3),), {}, "output_size"),
        ("cross_entropy", (LABELS[:2],), {}, "target"),
        ("cross_entropy", (LABELS.abs(), torch.ones(2).double()), {}, "weight"),
        ("cross_entropy", (LABELS.abs(),), {"label_smoothing": 1.5}, "label_smoothing"),
        ("cross_entropy", (torch.ones(IMAGE).double(),), {"ignore_index": 0}, "ignore_index"),
        ("nll_loss", (LABELS.abs(),), {"reduction": "average"}, "reduction"),
        ("embedding", (LABELS.abs(),), {}, "weight"),
    ],
)
def test_what_torch_refuses_is_refused_by_name(name, args, options, culprit):
    x = np.ones(IMAGE)
    with pytest.raises((ValueError, RuntimeError, NotImplementedError)):
        in_torch(name, torch.tensor(x), *args, **options)
    with pytest.raises(ValueError, match=culprit):
        in_jax(name, jnp.asarray(x), *args, **options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "shape"),
    [("bilinear", (5, 1, 3)), ("bilinear", (3, 5)), ("nearest", (5, 3)), ("bicubic", (5, 3))],
)
def test_grid_sample_has_torchs_gradient_by_the_grid_on_the_edges_too(
    mode, shape, padding_mode, align_corners
):
    x = torch.tensor(normal(0, (2, 3, *shape)))
    points = 2 * normal(1, (2, *[4] * len(shape), len(shape)))
    points[0] = np.round(points[0] * 2) / 2
    grid = torch.tensor(points, requires_grad=True)
    options = mode, padding_mode, align_corners
    in_torch("grid_sample", x, grid, *options).sin().sum().backward()
    ours = jax.grad(lambda grid: jnp.sin(in_jax("grid_sample", x.numpy(), grid, *options)).sum())(points)
    assert_close(ours, grid.grad)


MANY_USES = {
    "nearest": lambda x: F.interpolate(x.reshape(1, 1, 1), 1024),
    "nearest-exact": lambda x: F.interpolate(x.reshape(1, 1, 1, 1), 32, mode="nearest-exact"),
    "embedding": lambda x: F.embedding(np.zeros(1024, int), x.reshape(1, 1)),
    "adaptive maximum": lambda x: F.adaptive_max_pool1d(x.reshape(1, 1), 1024),
    "grid_sample": lambda x: F.grid_sample(x.reshape(1, 1, 1, 1), jnp.zeros((1, 32, 32, 2), x.dtype)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", MANY_USES)
def test_a_half_precision_gradient_is_summed_in_float32(name):
    """A sum of ones in bfloat16 would stall at 256."""
    assert jax.grad(lambda x: MANY_USES[name](x).astype("float32").sum())(jnp.ones((), "bfloat16")) == 1024


@pytest.mark.versions
@pytest.mark.parametrize("name", F.__all__)
def test_each_positional_argument_is_in_torchs_position(name):
    theirs = getattr(torch.nn.functional, name)
    documented = re.search(rf"{name}\((.*?)\)", theirs.__doc__, re.DOTALL)
    is_opaque = not inspect.isfunction(theirs) or "args" in inspect.signature(theirs).parameters
    names = (
        re.findall(r"(?:^|,)\s*(\w+)", documented[1])
        if is_opaque
        else list(inspect.signature(theirs).parameters)
    )
    ours = [
        p.name for p in inspect.signature(getattr(F, name)).parameters.values() if p.kind != p.KEYWORD_ONLY
    ]
    assert ours[1 : len(names)] == names[1 : len(ours)]
