"""Each replayed draw is an assumption: shown true, shown false, or open and then inconclusive."""

import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from jax import lax
from jax import random as jr
from torch import distributions as D
from torch import nn

from jaxgrad import optim, parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 8), "float32")
COTANGENT = normal(1, X.shape, "float32")
KEY = jr.key(0)
BRANCHES = [lambda x: x, lambda x: -x, lambda x: x * x, lambda x: x + 1]


def check(torch_fn, jax_fn, key=KEY):
    return parity.check(torch_fn, jax_fn, X, key, cotangents=COTANGENT)


def drop(x, key, keep=0.75, **options):
    return x * jr.bernoulli(key, keep, x.shape, **options) / keep


def two(fn):
    return lambda x, key: fn(x, *jr.split(key))


def dropout(x):
    return F.dropout(x, 0.25)


def category(x):
    return x * D.Categorical(logits=x).sample()[:, None]


def best(scores):
    return lambda x, key: x * jnp.argmax(scores(x, jr.gumbel(key, x.shape)), -1)[:, None]


def switch(x):
    return BRANCHES[torch.randint(4, ()).item()](x)


def switch_with(wrong):
    branches = [jnp.sin if i == wrong else branch for i, branch in enumerate(BRANCHES)]
    return lambda x, key: lax.switch(jr.randint(key, (), 0, 4), branches, x)


def flip(x):
    return -x if torch.rand(1).item() < 0.1 else x


def flip_at(rate):
    return lambda x, key: jnp.where(jr.bernoulli(key, rate), -x, x)


def chain(x):
    u = torch.rand([])
    return -x if u < 0.9 else x.sin() if u < 0.92 else x.cos()


def chain_with(cut=0.92, middle=jnp.sin):
    def ported(x, key):
        u = jr.uniform(key)
        return jnp.where(u < 0.9, -x, jnp.where(u < cut, middle(x), jnp.cos(x)))

    return ported


def nested(x):
    if torch.rand([]) < 0.01:
        return x.sin() if torch.rand([]) < 0.02 else x.cos()
    return x


def nested_with(inner):
    def ported(x, a, b):
        return jnp.where(jr.bernoulli(a, 0.01), jnp.where(jr.bernoulli(b, 0.02), inner(x), jnp.cos(x)), x)

    return two(ported)


def drop_path(x):
    return x * (0.9 + torch.rand(4, 1)).floor_()


def layerdrop(x):
    for _ in range(2):
        x = x if torch.rand([]) < 0.01 else x.sin()
    return x


def with_one_coin(x, key):
    return jnp.where(jr.bernoulli(key, 0.01), x, jnp.sin(jnp.sin(x)))


def behind_numpy(rate):
    return lambda x: dropout(x) if np.random.random() > rate else x  # noqa: NPY002


def with_unused_head(x):
    dropout(x.tanh())
    return dropout(x)


def with_own_seed(x):
    return x * torch.randn(8, generator=torch.Generator().manual_seed(0))


def gamma(x):
    return x * D.Gamma(torch.full(x.shape, 2.0), 1.0).sample()


def noisy(x):
    return x + torch.randn_like(x)


def two_noises(x):
    return x + 0.3 * torch.randn_like(x) + 0.4 * torch.randn_like(x)


def two_noises_in_jax(x, a, b):
    return x + 0.3 * jr.normal(a, x.shape) + 0.4 * jr.normal(b, x.shape)


def noise_of(scale):
    return lambda x, key: x + scale * jr.normal(key, x.shape)


def rare_drop_path(x):
    return x * x.new_empty(4, 1).bernoulli_(0.999)


def read_with(read):
    return lambda x: torch.stack([-r if u < 0.01 else r for r, u in zip(x, read(torch.rand(4)), strict=True)])


def rows_flipped_at(rate):
    return lambda x, key: jnp.where(jr.uniform(key, (4, 1)) < rate, -x, x)


def jitter(x):
    return torch.stack([row * torch.rand(()) + torch.rand(()) for row in x])


def jitter_with(scale=1, shift=lambda x: x):
    return two(lambda x, a, b: shift(x) * jr.uniform(a, (4, 1)) + scale * jr.uniform(b, (4, 1)))


def two_from_one(x):
    scale, shift = torch.randint(20, (2,)).tolist()
    return x * scale + shift


def two_lines(x, a, b):
    scale = jr.randint(a, (), 0, 20)
    return x * scale + jr.randint(b, (), 0, 20)


def three_noisy_steps(x):
    for _ in range(3):
        x = noisy(x.sin())
    return x


def with_noise_up_front(x, key):
    noise = jr.normal(key, (4, *x.shape))
    for t in (3, 2, 1):
        x = jnp.sin(x) + noise[t]
    return x


def clipped_noise(x):
    return x + (0.1 * torch.randn_like(x)).clamp(-0.4, 0.4)


def noise_clipped_at(limit):
    return lambda x, key: x + jnp.clip(0.1 * jr.normal(key, x.shape), -limit, limit)


def mixup(x):
    share = D.Beta(20.0, 2.0).sample()
    return x * torch.maximum(share, 1 - share)


def joined_masks(x):
    first, second = torch.rand(4, 8) < 0.1, torch.rand(4, 8) < 0.9
    third = torch.rand(4, 8) < 0.08
    return torch.where(first & ~second & third, -x, x)


def joined_masks_with(rare):
    def ported(x, key):
        keys = jr.split(key, 3)
        first, second, third = (jr.bernoulli(keys[i], p, x.shape) for i, p in enumerate((0.1, 0.9, 0.08)))
        return jnp.where(first & ~second & third, rare(x), x)

    return ported


def choice_with(factor):
    def pick(row, key):
        return jr.choice(key, 8, p=jax.nn.softmax(factor * row))

    return lambda x, key: x * jax.vmap(pick)(x, jr.split(key, 4))[:, None]


def gumbel_by_hand(factor):
    def ported(x, key):
        return x * jnp.argmax(factor * x - jnp.log(-jnp.log(jr.uniform(key, x.shape))), -1)[:, None]

    return ported


def top_six(x):
    logits = (9 * x).masked_fill(x < x.topk(6).values[:, -1:], -torch.inf)
    return x * logits.softmax(-1).multinomial(1)


def top_six_with_a_guard(x, key):
    logits = jnp.where(x < lax.top_k(x, 6)[0][:, -1:], -jnp.inf, 9 * x)
    return x * jr.categorical(key, jnp.log(jax.nn.softmax(logits) + 1e-8))[:, None]


def masked_mean(x):
    keep = torch.rand(4, 1) < 0.999
    return x * keep / keep.sum()


def guarded_mean(x, key):
    keep = jr.bernoulli(key, 0.999, (4, 1))
    return x * keep / jnp.maximum(keep.sum(), 1)


def coin_in_a_branch(x):
    return -x if torch.rand([]) < 0.01 and torch.rand([]) < 0.5 else x


def random_share(x):
    return x * torch.randn(4, 1).sigmoid()


def share_clipped_at(gap):
    return lambda x, key: x * jnp.clip(jax.nn.sigmoid(jr.normal(key, (4, 1))), gap, 1 - gap)


def guarded_gumbel(x, key):
    noise = -jnp.log(-jnp.log(jr.uniform(key, x.shape) + 1e-10) + 1e-10)
    return x * jnp.argmax(x + noise, -1)[:, None]


def shuffled_rows(x, key):
    orders = jax.vmap(lambda key: jr.permutation(key, 8))(jr.split(key, 4))
    return jnp.take_along_axis(x, orders, 1)


def some_rows_noisy(x):
    return torch.stack([noisy(row) if torch.rand([]) < 0.5 else row for row in x])


def noise_where_a_coin_says(x, a, b):
    return jnp.where(jr.bernoulli(a, 0.5, (4, 1)), x + jr.normal(b, x.shape), x)


PASSES = {
    "noise for some rows": (some_rows_noisy, two(noise_where_a_coin_says)),
    "a guard where torch divides by 0": (masked_mean, guarded_mean),
    "a guard behind sigmoid": (random_share, share_clipped_at(1e-6)),
    "gumbel-max with guards": (category, guarded_gumbel),
    "a permutation for each row": (lambda x: torch.stack([r[torch.randperm(8)] for r in x]), shuffled_rows),
    "a sign by where": (
        lambda x: x * torch.randn_like(x).sign(),
        lambda x, key: jnp.where(jr.normal(key, x.shape) > 0, x, -x),
    ),
    "a guard for weights with other sums": (
        lambda x: x * (x > 0).float().multinomial(1),
        lambda x, key: x * jr.categorical(key, jnp.log((x > 0) + 1e-8))[:, None],
    ),
    "floor for a mask": (rare_drop_path, lambda x, key: x * jnp.floor(0.999 + jr.uniform(key, (4, 1)))),
    "ceil for a mask": (rare_drop_path, lambda x, key: x * jnp.ceil(jr.uniform(key, (4, 1)) - 0.001)),
    "stochastic rounding": (
        lambda x: (x + torch.rand_like(x)).floor(),
        lambda x, key: jnp.floor(x + jr.uniform(key, x.shape)),
    ),
    "a threshold behind tolist": (read_with(lambda u: u.tolist()), rows_flipped_at(0.01)),
    "noise through NumPy": (lambda x: x + torch.tensor(torch.randn(4, 8).numpy()), noise_of(1)),
    "interleaved draws in batches": (jitter, jitter_with()),
    "one draw as two lines": (two_from_one, two(two_lines)),
    "noise for more steps than use it": (three_noisy_steps, with_noise_up_front),
    "clipped noise": (clipped_noise, noise_clipped_at(0.4)),
    "the larger share": (mixup, lambda x, key: x * jnp.maximum(share := jr.beta(key, 20.0, 2.0), 1 - share)),
    "joined masks": (joined_masks, joined_masks_with(jnp.negative)),
    "choice": (category, choice_with(1)),
    "gumbel-max by hand": (category, gumbel_by_hand(1)),
    "a guard for the logarithm": (top_six, top_six_with_a_guard),
    "probabilities that underflow": (
        lambda x: x * (99 * x).softmax(-1).multinomial(1),
        lambda x, key: x * jr.categorical(key, 99 * x)[:, None],
    ),
    "more digits": (dropout, lambda x, key: drop(x, key, mode="high")),
    "gumbel-max": (category, best(lambda x, g: (x + g) / 2)),
    "chi-square": (lambda x: 2 * gamma(x), lambda x, key: x * jr.chisquare(key, 4.0, x.shape)),
    "rademacher": (
        lambda x: x * (torch.randint_like(x, 2) * 2 - 1),
        lambda x, key: x * jr.rademacher(key, x.shape, x.dtype),
    ),
    "a coin": (lambda x: x if torch.randint(2, ()) else -x, flip_at(0.5)),
    "shifted integers": (
        lambda x: x * torch.randint(1, 11, (4, 1)),
        lambda x, key: x * (jr.randint(key, (4, 1), 0, 10) + 1),
    ),
    "sorted noise": (lambda x: x[:, torch.rand(8).argsort()], lambda x, key: x[:, jr.permutation(key, 8)]),
    "an inverse permutation": (
        lambda x: x[:, torch.randperm(8)],
        lambda x, key: x[:, jr.permutation(key, 8).argsort()],
    ),
    "negated noise": (noisy, lambda x, key: x - jr.normal(key, x.shape)),
    "a switch": (switch, switch_with(None)),
    "a threshold behind item": (flip, flip_at(0.1)),
    "two thresholds": (chain, chain_with()),
    "a branch in a branch": (nested, nested_with(jnp.sin)),
    "floor on both sides": (drop_path, lambda x, key: x * jnp.floor(0.9 + jr.uniform(key, (4, 1)))),
    "floor in torch": (drop_path, lambda x, key: x * jr.bernoulli(key, 0.9, (4, 1))),
    "a number that Python reads": (lambda x: x * float(torch.rand([])), lambda x, key: x * jr.uniform(key)),
    "NumPy's draw changes nothing": (behind_numpy(0.0), drop),
    "an unused draw": (with_unused_head, drop),
    "a fixed seed on both sides": (with_own_seed, lambda x, key: x * jr.normal(jr.key(3), (8,))),
}
FAILS = {
    "too much noise for some rows": (
        some_rows_noisy,
        two(lambda x, a, b: 2 * noise_where_a_coin_says(x / 2, a, b)),
        "formula differs",
    ),
    "a branch behind tolist": (read_with(lambda u: u.tolist()), lambda x, key: x, "Only torch draws"),
    "a branch behind asarray": (read_with(np.asarray), lambda x, key: x, "Only torch draws"),
    "a rate behind tolist": (read_with(lambda u: u.tolist()), rows_flipped_at(0.02), "but 0.02"),
    "a gradient beside batched draws": (jitter, jitter_with(shift=lax.stop_gradient), "gradient"),
    "a missing clip": (clipped_noise, noise_of(0.1), "made to be low"),
    "the smaller share": (mixup, lambda x, key: x * jr.beta(key, 20.0, 2.0), "made to be low"),
    "a rare combination of masks": (joined_masks, joined_masks_with(jnp.sin), "low/high/low"),
    "a temperature in choice": (category, choice_with(1.05), "category's probability"),
    "a temperature in gumbel-max": (category, gumbel_by_hand(1.05), "category's probability"),
    "a missing top-k": (top_six, lambda x, key: x * jr.categorical(key, 9 * x)[:, None], "is 0 in torch"),
    "a threshold in a ceil": (
        dropout,
        lambda x, key: x * jnp.ceil(jr.uniform(key, x.shape) - 0.2499) / 0.75,
        "another threshold",
    ),
    "bfloat16's real rate": (
        lambda x: x * torch.bernoulli(torch.full(x.shape, 2.0**-10)),
        lambda x, key: x * jr.bernoulli(key, jnp.bfloat16(2.0**-10), x.shape),
        "but 0.0078125 in JAX",
    ),
    "loggamma": (gamma, lambda x, key: x * jr.loggamma(key, 2.0, x.shape), "formula differs"),
    "a fixed key": (dropout, lambda x, key: drop(x, jr.key(0)), "the same in every call"),
    "a fixed key under jit": (
        lambda x: dropout(dropout(x).sin()),
        lambda x, key: jax.jit(drop)(jnp.sin(jax.jit(drop)(x, key)), jr.key(5)),
        "the same in every call",
    ),
    **{f"branch {i} of a switch": (switch, switch_with(i), "formula differs") for i in (0, 2)},
    "a rate behind item": (flip, flip_at(0.11), "0.1 in torch, but 0.11"),
    "a middle branch": (chain, chain_with(middle=jnp.tanh), "made to be above 0.9"),
    "the inner branch": (nested, nested_with(jnp.tanh), "formula differs"),
    "a threshold in a floor": (
        dropout,
        lambda x, key: x * jnp.floor(0.7501 + jr.uniform(key, x.shape)) / 0.75,
        "0.25 in torch, but 0.2499",
    ),
    "one coin for two layers": (layerdrop, with_one_coin, "Only torch draws"),
    "a rare branch only in JAX": (lambda x: x, flip_at(1e-4), "Only JAX draws"),
    "a rate beside NumPy's draw": (behind_numpy(0.5), lambda x, key: drop(x, key, 0.7), "Its rate is 0.25"),
    "a formula beside NumPy's idle draw": (behind_numpy(0.0), lambda x, key: drop(2 * x, key), "formula"),
    "a formula beside an unused draw": (with_unused_head, lambda x, key: drop(2 * x, key), "formula"),
    "one dropout of two": (
        lambda x: dropout(dropout(x).sin()),
        lambda x, k: jnp.sin(drop(x, k)),
        "Only torch",
    ),
    "one noise of two": (two_noises, noise_of(0.3), "Only torch draws"),
    "two noises for too weak a one": (two_noises, noise_of(0.49), "Only torch draws"),
    "a second noise": (lambda x: x + 0.3 * torch.randn_like(x), two(two_noises_in_jax), "Only JAX draws"),
    "two masks for one of another rate": (
        lambda x: dropout(dropout(x)),
        lambda x, key: drop(x, key, 0.56),
        "but 0.44 in JAX",
    ),
    "sampling for argmax": (lambda x: x * x.argmax(-1)[:, None], best(lambda x, g: x + g), "Only JAX draws"),
}
OPEN = {
    "a clip behind sigmoid": (random_share, share_clipped_at(0.002), "clips"),
    "one coin for nested ones": (coin_in_a_branch, flip_at(0.005), "two of torch"),
    "a guard where torch is infinite": (
        lambda x: x + (torch.rand(4) < 0.999).sum().log(),
        lambda x, key: x + jnp.log(jnp.maximum(jr.bernoulli(key, 0.999, (4,)).sum(), 1)),
        "is infinite",
    ),
    "choice with replacement": (
        lambda x: x[:, torch.ones(8).multinomial(8)],
        lambda x, key: x[:, jr.choice(key, 8, (8,), p=jnp.ones(8) / 8)],
        "replace=False",
    ),
    "a difference after a guessed grouping": (jitter, jitter_with(scale=2), "No way to group them"),
    "a clip only in JAX": (lambda x: x + 0.1 * torch.randn_like(x), noise_clipped_at(0.4), "clips"),
    "a running sum by hand": (
        category,
        lambda x, key: x * (jax.nn.softmax(x).cumsum(-1) < jr.uniform(key, (4, 1))).sum(-1, keepdims=True),
        "jax.random.categorical",
    ),
    "one mask for two": (lambda x: dropout(dropout(x)), lambda x, key: drop(x, key, 0.75**2), "two of torch"),
    "two masks for one": (
        lambda x: F.dropout(x, 1 - 0.75**2),
        two(lambda x, a, b: drop(drop(x, a), b)),
        "two of JAX",
    ),
    "one coin for two": (
        lambda x: -x if (torch.rand([]) < 0.5) & (torch.rand([]) < 0.2) else x,
        flip_at(0.1),
        "two of torch",
    ),
    "one noise for two": (two_noises, noise_of(0.5), "two of torch"),
    "two noises for one": (lambda x: x + 0.5 * torch.randn_like(x), two(two_noises_in_jax), "two of JAX"),
    "a temperature on the noise": (category, best(lambda x, g: x + 3 * g), "jax.random.categorical"),
    "a bias after the noise": (category, best(lambda x, g: x + g + x[0]), "jax.random.categorical"),
    "a gradient through gamma": (
        lambda x: D.Gamma(x.exp(), 1.0).rsample(),
        lambda x, key: jr.gamma(key, jnp.exp(x)),
        "gradient by its parameters",
    ),
    "a truncated normal": (
        lambda x: x + nn.init.trunc_normal_(torch.empty_like(x)),
        lambda x, key: x + jr.truncated_normal(key, -2, 2, x.shape),
        "`jax.random.truncated_normal`. The check cannot tell",
    ),
    "more drawn than used": (
        lambda x: x + torch.randn(4, 8),
        lambda x, key: x + jr.normal(key, (8, 8))[:4],
        "cannot tell",
    ),
    "a threshold behind float": (lambda x: -x if float(torch.rand([])) < 0.1 else x, flip_at(0.2), "itself"),
    "a threshold only in JAX": (
        lambda x: x * torch.rand([]),
        lambda x, key: jnp.where((u := jr.uniform(key)) < 0.001, x, x * u),
        "torch was not seen to",
    ),
    "an integer that only JAX treats apart": (
        lambda x: x * torch.randint(1000, ()),
        lambda x, key: jnp.where((t := jr.randint(key, (), 0, 1000)) == 7, x, x * t),
        "torch was not seen to",
    ),
    "the second threshold": (chain, chain_with(cut=0.9201), "thresholds"),
    "a rare branch of NumPy's": (behind_numpy(1e-4), drop, "NumPy's generator"),
    "a rare branch of Python's": (
        lambda x: -x if random.random() > 0.9999 else x,
        lambda x, k: x,
        "Python's",
    ),
    "a rare branch on bits": (
        lambda x: x,
        lambda x, key: jnp.where(jr.bits(key) < 9, -x, x),
        "cannot be given",
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PASSES)
def test_an_assumption_that_is_shown_true_passes(name):
    report = check(*PASSES[name])
    assert (report.verdict, report.unchecked) == ("pass", []), report


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FAILS)
def test_an_assumption_that_is_shown_false_fails(name):
    torch_fn, jax_fn, said = FAILS[name]
    np.random.seed(0)  # noqa: NPY002
    report = check(torch_fn, jax_fn)
    assert report.verdict == "fail" and said in str(report.failures[0]), report


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPEN)
def test_an_open_assumption_is_inconclusive_with_advice(name):
    torch_fn, jax_fn, said = OPEN[name]
    report = check(torch_fn, jax_fn)
    assert report.verdict == "inconclusive" and said in report.unresolved[0].detail, report


@pytest.mark.slow
def test_a_legacy_key_may_not_be_ignored_either():
    for pick, verdict in ((lambda key: key, "pass"), (lambda key: jr.PRNGKey(0), "fail")):
        for torch_fn in (dropout, lambda x, _: dropout(x)):
            report = check(torch_fn, lambda x, k, pick=pick: drop(x, pick(k)), jr.PRNGKey(1))
            assert report.verdict == verdict, report


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_permutation_that_moves_nothing_is_no_evidence(seed):
    def ported(x, key):
        return x + 0 * jr.permutation(key, x)

    report = parity.check(lambda x: x[torch.randperm(2)], ported, X[:2], KEY, seed=seed, order=0)
    assert report.verdict == "fail", report


def test_a_number_that_is_read_from_a_draw_stays_an_ordinary_one():
    kept = []

    def reads(x):
        u = torch.rand(1)
        kept.append((u, pickle.loads(pickle.dumps(u.item()))))
        return x

    parity.record(reads, X, order=0)
    for u, number in kept:
        assert (vars(u), type(number), number) == ({}, float, u.item())
    assert not {"tolist", "numpy"} & vars(torch.Tensor).keys()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("step", "order", "verdict"), [(0.25, 1, "inconclusive"), (0.25, 0, "pass"), (0.26, 1, "fail")]
)
def test_a_port_without_a_gradient_is_judged_on_its_values(step, order, verdict):
    def ported(x):
        return lax.while_loop(lambda c: c[1] < 1, lambda c: (c[0] - step * jnp.tanh(c[0]), c[1] + 1), (x, 0))[
            0
        ]

    report = parity.check(lambda x: x - 0.25 * x.tanh(), ported, X, order=order)
    assert report.verdict == verdict, report
    assert all("order=0" in finding.detail for finding in report.unresolved)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return self.norm(x) + self.mean


@pytest.mark.sampled(1)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_check_leaves_a_modules_statistics_as_they_were(wrap):
    def ported(x):
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) + 0.1 * lax.stop_gradient(x.mean(0))

    module = Averaging()
    parity.check(wrap(module), ported, X, cotangents=COTANGENT).assert_ok()
    torch.testing.assert_close(module.state_dict(), Averaging().state_dict(), rtol=0, atol=0)


def test_record_leaves_statistics_that_no_module_holds():
    mean, variance = torch.zeros(8), torch.ones(8)
    parity.record(lambda x: F.batch_norm(x, mean, variance, training=True), X, order=0)
    assert not mean.any() and (variance == 1).all()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "pass"), (0.2, "fail")])
def test_diff_knows_what_was_wrong_with_the_draws(rate, verdict, tmp_path):
    recording = parity.record(flip, X, KEY, order=0)
    parity.replay(recording, flip_at(rate), save=tmp_path / "port")
    assert parity.diff(recording, tmp_path / "port").verdict == verdict


def linear_pair():
    mapping = port.match(nn.Linear(8, 8), nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    return mapping


@pytest.mark.slow
def test_a_right_dropout_in_a_dropped_layer_is_not_blamed():
    def in_torch(layer, x):
        return F.gelu(x if torch.rand([]) < 0.1 else x + dropout(layer(x)))

    def in_jax(layer, x, key):
        first, second = jr.split(key)
        return jax.nn.gelu(jnp.where(jr.uniform(first) < 0.1, x, x + drop(layer(x), second)))

    report = parity.check_model(linear_pair(), X, KEY, torch_fn=in_torch, flax_fn=in_jax, modes=("train",))
    assert [failure.jax_at.operation for failure in report.failures] == ["gelu"], report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_torch", "in_jax", "verdict"),
    [(masked_mean, guarded_mean, "pass"), (coin_in_a_branch, flip_at(0.005), "inconclusive")],
)
def test_a_models_forced_passes_fail_no_right_port(in_torch, in_jax, verdict):
    report = parity.check_model(
        linear_pair(),
        X,
        KEY,
        torch_fn=lambda layer, x: in_torch(layer(x)),
        flax_fn=lambda layer, x, key: in_jax(layer(x), key),
        modes=("train",),
    )
    assert report.verdict == verdict, report


@pytest.mark.slow
def test_a_rare_draw_that_a_loops_port_lacks_is_open():
    mapping = linear_pair()
    model, net = mapping.torch_model, mapping.flax_model
    with parity.watch(model, steps=1) as run:
        model(torch.tensor(X) * (torch.rand(4, 1) > 1e-6)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))

    report = parity.check_run(run, mapping, nnx.Optimizer(net, optim.sgd(0.1), wrt=nnx.Param), step, [X])
    assert report.verdict == "inconclusive" and "Only torch draws" in report.unresolved[0].detail, report


@pytest.mark.slow
def test_a_legacy_key_is_kept_from_a_model_and_can_be_in_a_batch():
    def in_jax(layer, x, key):
        return drop(layer(x), key)

    mapping = linear_pair()
    key = jr.PRNGKey(1)
    parity.check_model(mapping, X, key, torch_fn=lambda m, x: dropout(m(x)), flax_fn=in_jax).assert_ok()
    parity.check_training(
        mapping,
        torch.optim.SGD(mapping.torch_model.parameters(), 0.1),
        nnx.Optimizer(mapping.flax_model, optim.sgd(0.1), wrt=nnx.Param),
        lambda layer, batch: dropout(layer(batch[0])).square().mean(),
        lambda layer, batch: jnp.mean(in_jax(layer, *batch) ** 2),
        [(X, own) for own in jr.split(key)],
    ).assert_ok()


IN_A_LOOP = {
    "a clip that is not reached": (*PASSES["clipped noise"], "run `check_model`"),
    "a clip that is reached": (
        lambda x: x + (0.1 * torch.randn_like(x)).clamp(-0.05, 0.05),
        noise_clipped_at(0.05),
        "",
    ),
    "a mask": (*PASSES["floor for a mask"], "run `check_model`"),
    "a coin behind tolist": (*PASSES["a threshold behind tolist"], "run `check_model`"),
    "NumPy's coin": (behind_numpy(1.0), lambda x, key: x, "NumPy's generator outside the model"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_A_LOOP)
def test_a_loop_lists_the_branches_that_it_has_not_seen(name):
    in_torch, in_jax, said = IN_A_LOOP[name]
    mapping = linear_pair()
    model, net = mapping.torch_model, mapping.flax_model
    torch.manual_seed(0)
    with parity.watch(model, steps=1) as run:
        model(in_torch(torch.tensor(X))).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert "tolist" not in vars(torch.Tensor)

    def step(net, optimizer, batch):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(in_jax(*batch)) ** 2))(net))

    optimizer = nnx.Optimizer(net, optim.sgd(0.1), wrt=nnx.Param)
    report = parity.check_run(run, mapping, optimizer, step, [(X, KEY)])
    assert report.verdict == "pass" and bool(report.unchecked) == bool(said), report
    assert said in "".join(report.unchecked[:1]), report
