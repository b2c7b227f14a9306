"""A right operation that is given a wrong operand is not blamed, and torch's call is not offered as a fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.nn import functional as F

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
QUERY, KEY, VALUE = (normal(seed, (2, 3, 6, 4), "float32") for seed in range(3))
TOKENS = np.array([[1, 2, 3, 4, 0, 0], [1, 1, 1, 0, 0, 0]])


def causal(arange, tokens):
    return arange(6)[:, None] >= arange(6)[None]


def anticausal(arange, tokens):
    return arange(6)[:, None] <= arange(6)[None]


def one_ahead(arange, tokens):
    return arange(6)[:, None] + 1 >= arange(6)[None]


def distances(arange, tokens):
    return 0.25 * (arange(6)[:, None] - arange(6)[None])


def transposed_distances(arange, tokens):
    return 0.25 * (arange(6)[None] - arange(6)[:, None])


def padded_keys(arange, tokens):
    return (tokens != 0)[:, None, None, :]


def padded_queries(arange, tokens):
    return (tokens != 0)[:, None, :, None]


def selecting(scores, mask):
    return jnp.where(mask, scores, -1e9)


def adding(scores, mask):
    return scores + jnp.where(mask, 0, -1e9)


def transposing(scores, mask):
    return jnp.where(mask.T, scores, -1e9)


def hiding(scores, mask):
    return jnp.where(mask, -1e9, scores)


def biasing(scores, bias):
    return scores + bias


def check_attention(torch_mask, jax_mask, masking, temperature=1):
    def in_torch(query, key, value, tokens):
        mask = torch_mask(torch.arange, tokens)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).tanh()

    def in_jax(query, key, value, tokens):
        mask = jax_mask(jnp.arange, tokens)
        scores = masking(query @ key.swapaxes(-1, -2) / 2, mask)
        return jnp.tanh(jax.nn.softmax(scores / temperature) @ value)

    return parity.check(in_torch, in_jax, QUERY, KEY, VALUE, TOKENS, order=0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("torch_mask", "jax_mask", "masking"),
    [
        (causal, anticausal, selecting),
        (causal, anticausal, adding),
        (causal, one_ahead, selecting),
        (distances, transposed_distances, biasing),
        (padded_keys, padded_queries, selecting),
    ],
)
def test_a_wrong_mask_is_blamed_on_the_line_that_makes_it(torch_mask, jax_mask, masking):
    report = check_attention(torch_mask, jax_mask, masking)
    (failure,) = report.failures
    assert (failure.jax_at.function, failure.torch_at.function) == (jax_mask.__name__, torch_mask.__name__)
    assert failure.fix == "" and "at least" not in str(report), report


@pytest.mark.slow
@pytest.mark.parametrize("masking", [selecting, adding])
def test_a_right_mask_in_another_form_is_not_blamed_for_a_later_fault(masking):
    (failure,) = check_attention(causal, causal, masking, temperature=2).failures
    assert failure.jax_at.function != "causal" and "next values agree" not in failure.detail, failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masking", "hint"), [(transposing, "order of its elements"), (hiding, "the opposite")]
)
def test_a_right_mask_that_is_misused_is_blamed_on_its_use(masking, hint):
    (failure,) = check_attention(causal, causal, masking).failures
    assert (failure.jax_at.function, failure.fix) == (masking.__name__, ""), failure
    assert hint in failure.detail, failure


def transposed_product(x, y):
    product = y @ x.T
    return jnp.tanh(product.std(-1, ddof=1))


def wrong_axis(x, y):
    product = x @ y.T
    return jnp.tanh(product.std(0, ddof=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_jax", "fix"), [(transposed_product, ""), (wrong_axis, "jnp.std(x, axis=-1, ddof=1)")]
)
def test_a_square_may_be_transposed_on_purpose_but_then_torchs_axes_are_no_fix(in_jax, fix):
    def in_torch(x, y):
        return (x @ y.T).std(-1).tanh()

    (failure,) = parity.check(in_torch, in_jax, QUERY[0, 0], KEY[0, 0], order=0).failures
    assert "product.std" in failure.jax_at.code and failure.fix == fix, failure
    assert fix or any("y @ x.T" in at.code for at in failure.suspects), failure


class TorchBlock(torch.nn.Module):
    """It merges the batch and the positions, which the port does not."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)
        self.norm = torch.nn.LayerNorm(4)
        self.dense = torch.nn.Linear(4, 4)
        self.last = torch.nn.LayerNorm(4)

    def forward(self, x):
        h = (self.first(x) + x).reshape(-1, 4)
        h = h + self.dense(self.norm(h)).tanh()
        return self.last(h.reshape(x.shape))


class RollingBlock(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)
        self.dense = nnx.Linear(4, 4, rngs=rngs)
        self.last = nnx.LayerNorm(4, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        h = jnp.roll(self.first(x) + x, 1, -1)
        h = h + jnp.tanh(self.dense(self.norm(h)))
        return self.last(h)


@pytest.mark.slow
def test_channels_in_another_order_are_one_fault_and_not_that_of_a_norm():
    torch.manual_seed(0)
    model = TorchBlock()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    mapping = port.match(model, RollingBlock(nnx.Rngs(0)))
    mapping.copy_weights()
    x = normal(0, (3, 5, 4), "float32")
    (failure,) = parity.check_model(mapping, x, modes=("eval",), order=0).failures
    assert failure.fix == "" and any("jnp.roll" in at.code for at in failure.suspects), failure
