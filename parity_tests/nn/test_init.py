"""`jaxgrad.nn.init` against torch's own draws, and `parity.check_init` on right and wrong models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
from flax import linen, nnx

import jaxgrad
from jaxgrad import parity, port
from jaxgrad.nn import init

INITIALIZERS = [
    ("kaiming_uniform", {}),
    ("kaiming_uniform", {"a": 0.7, "mode": "fan_out"}),
    ("kaiming_normal", {"nonlinearity": "tanh"}),
    ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "relu"}),
    ("trunc_normal", {}),
    ("trunc_normal", {"std": 0.02}),
    ("trunc_normal", {"mean": 1.0, "std": 2.0, "a": 0.5, "b": 6.0}),
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "options"), INITIALIZERS)
def test_the_distribution_is_torchs(name, options, dtype):
    torch.manual_seed(0)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(96, 40, 3, 3), **options)
    ours = getattr(init, name)(**options)(jax.random.key(0), (3, 3, 40, 96), dtype)
    samples = theirs.numpy().astype(ours.dtype), np.asarray(ours)
    assert ours.dtype == dtype
    assert scipy.stats.ks_2samp(*(x.astype(float).ravel() for x in samples)).pvalue > 1e-3


def test_a_cut_far_in_the_tail():
    drawn = init.trunc_normal(a=7, b=9)(jax.random.key(0), (5000,), "float32")
    assert scipy.stats.kstest(drawn, scipy.stats.truncnorm(7, 9).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda: init.kaiming_normal(mode="fan_avg"), "mode"),
        (lambda: init.kaiming_uniform(nonlinearity="gelu"), "nonlinearity"),
        (lambda: init.trunc_normal(std=0), "std"),
        (lambda: init.trunc_normal(a=2, b=-2), "a must be below b"),
        (lambda: init.default_bias(-1), "fan_in"),
    ],
)
def test_bad_arguments(make, culprit):
    with pytest.raises(ValueError, match=culprit):
        make()


def linear(rngs, **options):
    like_torch = {"kernel_init": init.default_kernel(), "bias_init": init.default_bias(64)}
    return nnx.Linear(64, 256, **like_torch | options, rngs=rngs)


def checked(theirs, ours):
    return parity.check_init(port.match(theirs, ours))


def test_flaxs_defaults_fail_and_the_initializers_that_are_named_pass():
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(
        torch.nn.Embedding(99, 64), torch.nn.Linear(64, 256), torch.nn.LayerNorm(256)
    )

    def ported(table, layer):
        rngs = nnx.Rngs(0)
        embed, dense = nnx.Embed(99, 64, **table, rngs=rngs), nnx.Linear(64, 256, **layer, rngs=rngs)
        return nnx.Sequential(embed, dense, nnx.LayerNorm(256, rngs=rngs))

    failures = checked(theirs, ported({}, {})).failures
    assert [failure.name for failure in failures] == ["0.weight", "1.weight", "1.bias"]
    assert "in torch, but all 0 in JAX" in failures[2].detail
    table, kernel, bias = (eval(x.detail.split(" fit ")[1][:-1], {"jaxgrad": jaxgrad}) for x in failures)
    assert checked(theirs, ported({"embedding_init": table}, {"kernel_init": kernel, "bias_init": bias})).ok


@pytest.mark.parametrize(
    ("in_torch", "wrong", "advice"),
    [
        (torch.nn.init.kaiming_normal_, jax.nn.initializers.kaiming_normal(), "kaiming_normal()"),
        (torch.nn.init.kaiming_uniform_, init.kaiming_normal(), "kaiming_uniform()"),
        (lambda x: x.normal_(0, 0.02), jax.nn.initializers.normal(0.022), "normal(0.02)"),
        (lambda x: x.normal_(0, 0.02), jax.nn.initializers.truncated_normal(0.02), "normal(0.02)"),
        (lambda x: x.fill_(1e-5), jax.nn.initializers.constant(1e-6), "constant(1e-05)"),
    ],
)
def test_near_misses_fail(in_torch, wrong, advice):
    torch.manual_seed(0)
    theirs = torch.nn.Linear(64, 256)
    in_torch(theirs.weight.data)
    (failure,) = checked(theirs, linear(nnx.Rngs(0), kernel_init=wrong)).failures
    assert failure.name == "weight"
    assert advice in failure.detail


@pytest.mark.parametrize("models", [10, pytest.param(1000, marks=pytest.mark.slow)])
def test_right_models_pass(models):
    rngs, verdicts = nnx.Rngs(0), []
    torch.manual_seed(0)
    for _ in range(models):
        theirs = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(1, 2))
        small = nnx.Linear(1, 2, kernel_init=init.default_kernel(), bias_init=init.default_bias(1), rngs=rngs)
        report = checked(theirs, nnx.Sequential(linear(rngs), small))
        verdicts.append(report.verdict)
    assert set(verdicts) == {"pass"}
    assert [line.split(",")[0] for line in report.unchecked] == ["1.weight", "1.bias"]


def test_an_embeddings_padding_row_has_to_be_zero():
    theirs = torch.nn.Embedding(300, 16, padding_idx=7)
    ours = nnx.Embed(300, 16, embedding_init=init.default_embedding(), rngs=nnx.Rngs(0))
    (failure,) = checked(theirs, ours).failures
    assert "Row 7 is all 0 in torch" in failure.detail
    ours.embedding[...] = ours.embedding[...].at[7].set(0)
    assert checked(theirs, ours).ok


def test_weights_that_were_copied_prove_nothing():
    mapping = port.match(torch.nn.Linear(64, 256), nnx.Linear(64, 256, rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    assert parity.check_init(mapping).verdict == "inconclusive"


def test_a_square_transposed_convolution_in_linen_starts_and_computes_as_torchs():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jaxgrad.nn.linen.ConvTranspose(24, (3, 3), 2, 1, 1, name="0")(x)

    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.ConvTranspose2d(24, 24, 3, 2, 1, 1))
    x = torch.randn(2, 24, 5, 4)
    last = jnp.asarray(x.permute(0, 2, 3, 1).numpy())
    mapping = port.match(theirs, Net().init(jax.random.key(0), last))
    assert parity.check_init(mapping).ok
    y = Net().apply(mapping.copy_weights(), last)
    np.testing.assert_allclose(y, theirs(x).detach().permute(0, 2, 3, 1), atol=1e-6)
