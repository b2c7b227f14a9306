"""The port gets torch's random draws: each right spelling passes, and each wrong one fails with its cause."""

import random
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from jax import random as jr
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxgrad import optim, parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 4, 6), "float32")  # Two axes have one length, so shapes alone do not give the layout.


def check(torch_fn, jax_fn, x=X):
    return parity.check(torch_fn, jax_fn, x, jr.key(0), cotangents=normal(1, x.shape, x.dtype.name))


def drop(x, key, rate=0.25, shape=None):
    return jnp.where(jr.bernoulli(key, 1 - rate, shape or x.shape), x / (1 - rate), 0)


def two(fn):
    return lambda x, key: fn(x, *jr.split(key))


def torch_layers(x):
    for _ in range(3):
        x = F.dropout(x.sin(), 0.25) + 0.1 * torch.rand_like(x) * x
    return x


def jax_layers(x, keys):
    @jax.checkpoint
    def layer(x, key):
        first, second = jr.split(key)
        return drop(jnp.sin(x), first) + 0.1 * jr.uniform(second, x.shape) * x, None

    return jax.jit(lambda x: jax.lax.scan(layer, x, keys)[0])(x)


def torch_layerdrop(x, rate=0.1):
    for scale in (1, 2):
        if not torch.rand([]) < rate:
            x = x + F.dropout((scale * x).sin(), 0.25)
    return x


def jax_layerdrop(x, key, keep=0.9, skipped=lambda x: x):
    for scale, (first, second) in zip((1, 2), jr.split(key, (2, 2)), strict=True):
        x = jnp.where(jr.bernoulli(first, keep), x + drop(jnp.sin(scale * x), second), skipped(x))
    return x


def torch_branches(x):
    return F.dropout(x, 0.25).sin() + F.dropout(x, 0.25).square() + F.dropout(x, 0.25).exp()


def jax_branches(x, key):
    c, a, b = (drop(x, own) for own in jr.split(key, 3))
    return jnp.sin(a) + b**2 + jnp.exp(c)


def torch_category(x):
    return x * D.Categorical(logits=x).sample()[..., None]


def torch_dropout(x):
    return F.dropout(x, 0.25)


RIGHT = {
    "dropout": (torch_dropout, drop),
    "another layout": (torch_dropout, lambda x, key: drop(x.swapaxes(0, 1), key).swapaxes(0, 1)),
    "merged axes": (torch_dropout, lambda x, key: drop(x.reshape(16, 6), key).reshape(x.shape)),
    "whole channels": (
        lambda x: F.dropout1d(x, 0.25),
        lambda x, key: drop(x.transpose(1, 2, 0), key, shape=(4, 1, 4)).transpose(2, 0, 1),
    ),
    "a mask of what is dropped": (
        lambda x: F.dropout(x, 0.5),
        lambda x, key: jnp.where(jr.bernoulli(key, 0.5, x.shape), 0, 2 * x),
    ),
    "uniform for bernoulli": (torch_dropout, lambda x, key: x * (jr.uniform(key, x.shape) >= 0.25) / 0.75),
    "floor of uniform": (torch_dropout, lambda x, key: x * jnp.floor(0.75 + jr.uniform(key, x.shape)) / 0.75),
    "bernoulli for uniform": (lambda x: x * (torch.rand_like(x) > 0.25) / 0.75, drop),
    "computed probabilities": (
        lambda x: x * torch.bernoulli(x.sigmoid().detach()),
        lambda x, key: x * jr.bernoulli(key, jax.nn.sigmoid(x)),
    ),
    "a range": (
        lambda x: x * torch.empty_like(x).uniform_(-1, 2),
        lambda x, key: x * (3 * jr.uniform(key, x.shape) - 1),
    ),
    "sample": (
        lambda x: x * D.Normal(x, x.exp()).sample(),
        lambda x, key: x * jax.lax.stop_gradient(x + jnp.exp(x) * jr.normal(key, x.shape)),
    ),
    "rsample": (
        lambda x: D.Normal(x, x.exp()).rsample(),
        lambda x, key: x + jnp.exp(x) * jr.normal(key, x.shape),
    ),
    "integers": (
        lambda x: x * torch.randint(1, 9, (4, 1, 1)),
        lambda x, key: x * jr.randint(key, (4, 1, 1), 1, 9),
    ),
    "a permutation": (lambda x: x[..., torch.randperm(6)], lambda x, key: jr.permutation(key, x, axis=-1)),
    "categories": (torch_category, lambda x, key: x * jr.categorical(key, x)[..., None]),
    "a choice": (
        lambda x: x * x[0].softmax(-1).multinomial(2)[:, 1:],
        lambda x, key: x * jax.lax.top_k(x[0] + jr.gumbel(key, (4, 6)), 2)[1][:, 1:],
    ),
    "gumbel_softmax": (F.gumbel_softmax, lambda x, key: jax.nn.softmax(x + jr.gumbel(key, x.shape))),
    "exponential": (
        lambda x: D.Exponential(x.exp()).rsample(),
        lambda x, key: jr.exponential(key, x.shape) / jnp.exp(x),
    ),
    "laplace": (lambda x: D.Laplace(x, 1.0).rsample(), lambda x, key: x + jr.laplace(key, x.shape)),
    "Gumbel": (lambda x: D.Gumbel(x, 1.0).rsample(), lambda x, key: x + jr.gumbel(key, x.shape)),
    "several categories": (
        lambda x: x * D.Categorical(logits=x[0]).sample((4,))[..., None],
        lambda x, key: x * jr.categorical(key, x[0], shape=(4, 4))[..., None],
    ),
    "a choice among equals": (lambda x: x[torch.randint(4, (4,))], lambda x, key: jr.choice(key, x, (4,))),
    "a cond": (
        lambda x: x if torch.rand([]) < 0.3 else torch_dropout(x),
        two(lambda x, a, b: jax.lax.cond(jr.uniform(a) < 0.3, lambda x: x, lambda x: drop(x, b), x)),
    ),
    "mixup": (lambda x: x * D.Beta(2.0, 3.0).sample(), lambda x, key: x * jr.beta(key, 2.0, 3.0)),
    "jit, scan and remat": (torch_layers, lambda x, key: jax_layers(x, jr.split(key, 3))),
    "checkpointing": (lambda x: checkpoint(torch_dropout, x, use_reentrant=False), drop),
    "vmap over keys": (torch_dropout, lambda x, key: jax.vmap(drop, (1, 0), 1)(x, jr.split(key, 4))),
    "one draw in pieces": (
        torch_dropout,
        lambda x, key: jax.lax.map(lambda a: drop(*a), (x, jr.split(key, 4))),
    ),
    "pieces in one draw": (lambda x: torch.stack([torch_dropout(row) for row in x]), drop),
    "another order": (torch_branches, jax_branches),
    "LayerDrop": (torch_layerdrop, jax_layerdrop),
    "LayerDrop at a half": (lambda x: torch_layerdrop(x, 0.5), lambda x, key: jax_layerdrop(x, key, 0.5)),
    "a rate of 0": (
        lambda x: x if torch.rand([]) < 0.0 else x.sin(),
        lambda x, key: drop(jnp.sin(x), key, 0.0),
    ),
    "noise of size 0": (lambda x: x + 0 * torch.randn_like(x), lambda x, key: x),
    "one mask used twice": (
        lambda x: (mask := torch_dropout(torch.ones_like(x))) * (mask * x).sin(),
        lambda x, key: drop(jnp.sin(drop(x, key)), key),
    ),
    "its own generator": (
        lambda x: x * torch.randn(6, generator=GENERATOR),
        lambda x, key: x * jr.normal(key, (6,)),
    ),
}
GENERATOR = torch.Generator()
WRONG = {
    "missing": (torch_dropout, lambda x, key: x, "Only torch draws"),
    "extra": (torch.sin, lambda x, key: drop(jnp.sin(x), key), "Only JAX draws"),
    "rate": (torch_dropout, lambda x, key: drop(x, key, 0.251), "rate is 0.25 in torch, but 0.251"),
    "shared": (torch_dropout, lambda x, key: drop(x, key, shape=(1, 4, 6)), "JAX shares"),
    "one key under vmap": (torch_dropout, lambda x, key: jax.vmap(drop, (0, None))(x, key), "JAX shares"),
    "equal keys under vmap": (
        torch_dropout,
        lambda x, key: jax.vmap(drop)(x, jnp.stack([key] * 4)),
        "same key",
    ),
    "another axis": (
        lambda x: x * torch.randn(4, 1, 1),
        lambda x, key: x * jr.normal(key, (1, 4, 1)),
        "formula differs",
    ),
    "another place": (
        lambda x: torch_dropout(x).cumsum(-1),
        lambda x, key: drop(x.cumsum(-1), key),
        "formula differs",
    ),
    "the mask turned round": (
        torch_dropout,
        lambda x, key: x * jr.bernoulli(key, 0.25, x.shape) / 0.75,
        "1 minus torch's",
    ),
    "distribution": (
        lambda x: x + torch.randn_like(x),
        lambda x, key: x + jr.uniform(key, x.shape),
        "and JAX uniform",
    ),
    "range": (
        lambda x: x * torch.empty_like(x).uniform_(-1, 1),
        lambda x, key: x * jr.uniform(key, x.shape),
        "-1 to 1 in torch, and 0 to 1",
    ),
    "integers": (
        lambda x: x * torch.randint(1000, (4, 1, 1)),
        lambda x, key: x * jr.randint(key, (4, 1, 1), 0, 999),
        "1000 in torch, but 999",
    ),
    "temperature": (
        torch_category,
        lambda x, key: x * jr.categorical(key, x / 1.02)[..., None],
        "probability",
    ),
    "mixup": (RIGHT["mixup"][0], lambda x, key: x * jr.beta(key, 3.0, 2.0), "parameter"),
    "a key used twice": (
        lambda x: torch_dropout(torch_dropout(x).sin()),
        lambda x, key: drop(jnp.sin(drop(x, key)), key),
        "already drawn with this key",
    ),
    "one key for two kinds": (
        lambda x: torch_dropout(x) + torch.randn(6),
        lambda x, key: drop(x, key) + jr.normal(key, (6,)),
        "already drawn with this key",
    ),
    "one key for all layers": (torch_layers, lambda x, key: jax_layers(x, jnp.stack([key] * 3)), "this key"),
    "LayerDrop's rate": (torch_layerdrop, lambda x, key: jax_layerdrop(x, key, 0.8), "probability is 0.1"),
    "LayerDrop's other side": (
        lambda x: torch_layerdrop(x, 1e-4),
        lambda x, key: jax_layerdrop(x, key, 1 - 1e-4, jnp.zeros_like),
        "with low draws",
    ),
    "a branch that Python decides": (
        lambda x: x if torch.rand(1).item() < 1e-4 else x.sin(),
        lambda x, key: jnp.sin(x),
        "Only torch draws",
    ),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_port_passes(name):
    report = check(*RIGHT[name])
    assert report.verdict == "pass", report


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_draw_fails_and_is_named(name):
    torch_fn, jax_fn, said = WRONG[name]
    report = check(torch_fn, jax_fn)
    assert report.verdict == "fail" and said in str(report.failures[0]), report
    lines = [at for at in (report.failures[0].torch_at, report.failures[0].jax_at) if at]
    assert lines and all(at.file == __file__ for at in lines)


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(dtype):
    with jax.enable_x64(dtype == "float64"):
        report = check(
            lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
            two(lambda x, a, b: drop(x, a, 0.5) + jr.normal(b, x.shape, x.dtype)),
            X.astype(dtype),
        )
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("noise", "named"),
    [
        (lambda: np.random.rand(), "NumPy's generator"),  # noqa: NPY002
        (random.random, "Python's `random`"),
        (np.random.default_rng(0).random, "a generator of its own"),
        (lambda: torch.empty(6).cauchy_(), "cauchy_"),
    ],
)
def test_randomness_that_cannot_be_replayed_is_the_reason(noise, named):
    report = check(lambda x: x * noise(), lambda x, key: x * jr.uniform(key))
    assert report.verdict == "inconclusive" and named in report.unresolved[0].detail, report


def test_a_recording_has_masks_as_bits_and_a_key_as_input(tmp_path):
    x = normal(0, (64, 64), "float32")
    state = torch.get_rng_state()
    parity.record(torch_dropout, x, jr.key(0), order=0).save(tmp_path / "file")
    assert torch.get_rng_state().equal(state)
    with zipfile.ZipFile(tmp_path / "file") as archive:
        assert x.size // 8 in {member.file_size for member in archive.infolist()}
        assert __file__.encode() not in archive.read("recording.json")
    assert parity.replay(tmp_path / "file", drop).verdict == "pass"
    assert parity.replay(tmp_path / "file", lambda x, key: drop(x, key, 0.2)).verdict == "fail"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_shared", [False, True])
def test_flaxs_attention_mask(is_shared):
    model = nn.MultiheadAttention(6, 2, dropout=0.1, batch_first=True)
    net = nnx.MultiHeadAttention(
        2, 6, dropout_rate=0.1, broadcast_dropout=is_shared, decode=False, rngs=nnx.Rngs(0)
    )
    mapping = port.match(model, net)
    mapping.copy_weights()
    report = parity.check_model(
        mapping, X, modes=("train",), torch_fn=lambda m, x: m(x, x, x, need_weights=False)[0]
    )
    assert [failure.fix for failure in report.failures] == ["broadcast_dropout=False"] * is_shared
    assert report.verdict == ("fail" if is_shared else "pass"), report


def test_the_dropout_that_is_missing_is_named_among_its_like():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(6, 6), nn.Dropout(0.1))))
    rngs = nnx.Rngs(0)
    layers = [layer for _ in range(3) for layer in (nnx.Linear(6, 6, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))]
    layers[3] = lambda x: x
    mapping = port.match(model, nnx.Sequential(*layers))
    mapping.copy_weights()
    report = parity.check_model(mapping, X, modes=("train",))
    assert [failure.label for failure in report.failures] == ["3: dropout in train mode"], report


@pytest.mark.slow
def test_an_equinox_model_takes_its_key_as_an_input_also_from_a_recording(tmp_path):
    def ported(rate):
        return eqx.nn.Sequential([eqx.nn.Linear(6, 6, key=jr.key(0)), eqx.nn.Dropout(rate)])

    def call(net, x, key):
        y = jax.vmap(lambda x, key: net(x, key=key))(x, jr.split(key, 4))
        return jnp.where(jr.bernoulli(jr.fold_in(key, 9), 0.01), -y, y)

    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.25))
    mapping = port.match(model, ported(0.25), {"0": "layers.0"})
    parity.record_model(
        mapping, X[0], jr.key(1), torch_fn=lambda m, x: -m(x) if torch.rand([]) < 0.01 else m(x)
    ).save(tmp_path / "file")
    right = parity.replay(tmp_path / "file", ported(0.25), flax_fn=call)
    assert right.verdict == "pass" and any("forced to be low" in x.what for x in right.findings), right
    assert parity.replay(tmp_path / "file", ported(0.2), flax_fn=call).verdict == "fail"


def dropping_pair(dtype="float32"):
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 6)).to(getattr(torch, dtype))
    made = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
    layers = nnx.Linear(6, 8, **made), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(8, 6, **made)
    return port.match(model, nnx.Sequential(*layers))


@pytest.mark.slow
def test_a_sharded_model():
    mapping = dropping_pair()
    net = mapping.copy_weights()
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "model"))
    net.layers[0].kernel.set_value(jax.device_put(net.layers[0].kernel[...], sharding))
    assert parity.check_model(mapping, X).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "float64"), [("bfloat16", True), ("float32", False)])
def test_a_saved_run_with_dropout(dtype, float64, tmp_path):
    mapping = dropping_pair(dtype)
    model = mapping.torch_model
    with parity.watch(mapping, 2, float64=float64) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for x in torch.tensor(X[:2]).to(model[0].weight.dtype):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    run.save(tmp_path / "file")

    @nnx.jit
    def step(net, optimizer, calls):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(*calls[0][0]) ** 2))(net))

    net = mapping.flax_model
    report = parity.check_run(tmp_path / "file", net, nnx.Optimizer(net, optim.sgd(0.5), wrt=nnx.Param), step)
    assert report.verdict == "pass", report


@pytest.mark.slow
@pytest.mark.parametrize(("critic_steps", "verdict"), [(5, "pass"), (4, "fail")])
def test_five_steps_of_a_critic_and_one_of_a_generator_with_a_gradient_penalty(critic_steps, verdict):
    torch.manual_seed(0)
    model = nn.ModuleDict({"generator": nn.Linear(3, 6), "critic": nn.Linear(6, 1)})
    rngs = nnx.Rngs(0)
    net = nnx.Dict(generator=nnx.Linear(3, 6, rngs=rngs), critic=nnx.Linear(6, 1, rngs=rngs))
    optimizers = [torch.optim.SGD(model[name].parameters(), 0.1) for name in ("critic", "generator")]
    with parity.watch(model, 2) as run:
        for i in range(18):
            fake = model["generator"](torch.randn(4, 3))
            loss = -model["critic"](fake).tanh().mean()
            if i % 6 < 5:
                mixed = torch.lerp(fake, torch.tensor(X[0]), torch.rand(4, 1))
                (slope,) = torch.autograd.grad(model["critic"](mixed).tanh().sum(), mixed, create_graph=True)
                loss = slope.square().mean() - loss
            model.zero_grad()
            loss.backward()
            optimizers[i % 6 == 5].step()

    def loss(net, key, is_critic):
        first, second = jr.split(key)
        fake = net["generator"](jr.normal(first, (4, 3)))
        score = jnp.tanh(net["critic"](fake)).mean()
        if not is_critic:
            return -score
        mixed = fake + jr.uniform(second, (4, 1)) * (X[0] - fake)
        return jnp.mean(jax.grad(lambda x: jnp.tanh(net["critic"](x)).sum())(mixed) ** 2) + score

    def step(net, optimizers, key):
        for i, own in enumerate(jr.split(key, critic_steps + 1)):
            optimizer = optimizers[i == critic_steps]
            gradient = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))
            optimizer.update(net, gradient(net, own, i < critic_steps))

    filters = (nnx.All(nnx.Param, nnx.PathContains(name)) for name in ("critic", "generator"))
    ours = tuple(nnx.Optimizer(net, optax.sgd(0.1), wrt=wrt) for wrt in filters)
    report = parity.check_run(run, port.match(model, net), ours, step, jr.split(jr.key(0), 2))
    assert len(run.steps) == 2 and report.verdict == verdict, report
