"""`check_model` takes models as they are, and blames one place."""

import inspect
import io
import subprocess
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import jaxgrad
from jaxgrad import optim, parity, port
from jaxgrad.parity import _pipeline
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (3, 5, 4), "float32")


class Two(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body

    def forward(self, x, **kwargs):
        return self.body(self, x, **kwargs)


class FlaxTwo(nnx.Module):
    def __init__(self, body):
        rngs = nnx.Rngs(0)
        self.a, self.b, self.body, self.rngs = (
            nnx.Linear(4, 4, rngs=rngs),
            nnx.Linear(4, 4, rngs=rngs),
            body,
            rngs,
        )

    def drop(self, x, rate, shape=None):
        return jnp.where(jax.random.bernoulli(self.rngs(), 1 - rate, shape or x.shape), x / (1 - rate), 0)

    def __call__(self, x, **kwargs):
        return self.body(self, x, **kwargs)


def matched(model, net, *options):
    mapping = port.match(model, net, *options)
    mapping.copy_weights()
    return mapping


def two(theirs, ours):
    torch.manual_seed(0)
    return matched(Two(theirs), FlaxTwo(ours))


def plain(m, x):
    return m.b(m.a(x))


def places(report):
    return [failure.name for failure in report.failures]


def depth(m, x):
    return x + m.a(x) * x.new_empty(3, 1, 1).bernoulli_(0.8) / 0.8


# name: (torch, JAX, the places to blame, what the first says)
BODIES = {
    "functional dropout": (lambda m, x: m.b(F.dropout(m.a(x), 0.2)), lambda m, x: m.b(m.drop(m.a(x), 0.2)), [], ""),
    "only in torch": (lambda m, x: m.b(F.dropout(m.a(x), 0.2)), plain, ["the model"], "Only torch"),
    "only in JAX": (plain, lambda m, x: m.b(m.drop(m.a(x), 0.2)), ["the model"], "Only JAX"),
    "another rate": (lambda m, x: F.dropout(m.a(x), 0.2), lambda m, x: m.drop(m.a(x), 0.21), ["the model"], "0.2 in torch"),
    "another place": (lambda m, x: m.b(F.dropout(m.a(x), 0.2)), lambda m, x: m.b(m.a(m.drop(x, 0.2))), ["between a and b"], "mask earlier"),
    "stochastic depth": (depth, lambda m, x: x + m.drop(m.a(x), 0.2, (3, 1, 1)), [], ""),
    "depth as dropout": (depth, lambda m, x: x + m.drop(m.a(x), 0.2), ["the model"], "shares its numbers over an axis"),
    "reentrant checkpoint": (lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)), plain, [], ""),
    "fault under checkpoints": (
        lambda m, x: checkpoint(lambda x: m.b(m.a(x).tanh()), x, use_reentrant=False),
        lambda m, x: nnx.remat(lambda m, x: m.b(jaxgrad.scaled_gradient(jnp.tanh(m.a(x)), 0.9)))(m, x),
        ["between a and b"],
        "times 0.9",
    ),
    "through a skip": (lambda m, x: (h := m.a(x).tanh()) + m.b(h), lambda m, x: (h := jnp.sin(m.a(x))) + m.b(h), ["between a and b"], ": tanh"),
    "two faults": (lambda m, x: m.b(m.a(x).tanh()).tanh(), lambda m, x: jnp.sin(m.b(jnp.sin(m.a(x)))), ["between a and b", "between b and the output"], ""),
    "transposed output": (lambda m, x: m.a(x) @ m.b(x).mT, lambda m, x: (m.a(x) @ m.b(x).mT).mT, ["between b and the output"], "transpose"),
    "in bfloat16": (lambda m, x: m.b(m.a(x).tanh()), lambda m, x: m.b(jnp.tanh(m.a(x).astype("bfloat16")).astype("f")), ["between a and b"], "less precise"),
    "a container for an array": (lambda m, x: {"y": m.a(x), "cache": object()}, lambda m, x: m.a(x), [], ""),
    "an output too few": (lambda m, x: {"y": m.a(x), "z": m.b(x)}, lambda m, x: {"y": m.a(x)}, [("the "
"model")], "torch_fn="),
}  # fmt: skip


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", BODIES)
def test_bodies(name):
    theirs, ours, blamed, said = BODIES[name]
    report = parity.check_model(two(theirs, ours), X, modes=("train",))
    assert places(report) == blamed and report.ok == (not blamed), report
    assert said in " ".join(str(report).split())


def test_what_inherits_a_fault_is_listed_as_a_consequence():
    report = parity.check_model(two(*BODIES["fault under checkpoints"][:2]), X)
    assert "a" in {f.name for f in report.consequences} and "consequence" in str(report)


def test_keywords_and_masked_positions():
    def ours(m, x, keep, scale):
        return jnp.where(keep[..., None], scale * m.a(x), jnp.nan)

    mapping, kwargs = two(lambda m, x, keep, scale: scale * m.a(x), ours), {"keep": X[..., 0] > 0, "scale": 2}
    assert parity.check_model(mapping, X, kwargs=kwargs, modes=("eval",)).verdict == "fail"
    report = parity.check_model(mapping, X, kwargs=kwargs, mask=kwargs["keep"], modes=("eval",))
    assert report.ok and "train mode" in report.unchecked
    with pytest.raises(ValueError, match=r"^mask has the shape"):
        parity.check_model(mapping, X, kwargs=kwargs, mask=np.ones(7))


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        (lambda m: m.a.weight.register_hook(lambda g: g * 0.5), "a"),
        (lambda m: m.a.register_forward_hook(lambda m, x, y: y * 1.01), "between a and b"),
    ],
)
def test_hooks_count_and_stay(hook, place):
    mapping = two(plain, plain)
    handle = hook(mapping.torch_model)
    assert places(parity.check_model(mapping, X)) == [place]
    handle.remove()
    assert parity.check_model(mapping, X).ok


class WeightNormed(nnx.Module):
    def __init__(self):
        self.weight_g, self.weight_v = nnx.Param(jnp.ones((4, 1))), nnx.Param(jnp.ones((4, 4)))

    def __call__(self, x):
        return (
            x @ (self.weight_g * self.weight_v / jnp.linalg.norm(self.weight_v[...], axis=1, keepdims=True)).T
        )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_parametrizations(norm):
    mapping = matched(nn.Sequential(norm(nn.Linear(4, 4, bias=False))), nnx.Sequential(WeightNormed()))
    parity.check_model(mapping, X[0, :4]).assert_ok()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "ours",
    [
        lambda r: jaxgrad.nn.LSTM(4, 3, batch_first=True, rngs=r),
        lambda r: nnx.RNN(nnx.LSTMCell(4, 3, rngs=r)),
    ],
)
def test_recurrent_layers(ours):
    mapping = matched(nn.LSTM(4, 3, batch_first=True), ours(nnx.Rngs(0)))
    report = parity.check_model(
        mapping, X, torch_fn=lambda m, x: m(x)[0], flax_fn=lambda m, x: jax.tree.leaves(m(x))[0]
    )
    assert report.ok and report.notes == ["train mode computes the same as eval mode"], report


@pytest.mark.sampled(1)
@pytest.mark.versions
@pytest.mark.parametrize(("activation", "blamed"), [(jnp.tanh, []), (jnp.sin, ["between 0 and 3"])])
def test_equinox_under_vmap(activation, blamed):
    key = jax.random.key(0)
    net = eqx.nn.Sequential(
        [
            eqx.nn.Linear(4, 4, key=key),
            eqx.nn.Lambda(lambda x: activation(x)),
            eqx.nn.Dropout(0.3),
            eqx.nn.Linear(4, 2, key=key),
        ]
    )
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 2))
    report = parity.check_model(
        matched(model, net), X[0], flax_fn=lambda m, x: jax.vmap(m)(x, key=jax.random.split(key, 5))
    )
    assert places(report) == ["1"] * len(blamed), report


class Scanned(nnx.Module):
    def __init__(self, gains=(1.0, 1.0, 1.0)):
        self.layers = nnx.vmap(lambda rngs: nnx.Linear(4, 4, rngs=rngs))(nnx.Rngs(0).split(3))
        self.gains = gains

    def __call__(self, x):
        step = nnx.scan(lambda x, layer, gain: gain * layer(x), in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        return step(x, self.layers, jnp.array(self.gains))


@pytest.mark.slow
def test_a_recorded_model_replays_without_torch_and_a_fault_in_a_scan_names_its_layer(tmp_path):
    mapping = matched(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), Scanned(), {"*": "layers"})
    parity.record_model(mapping, X).save(tmp_path / "model.zip")
    assert places(parity.replay(tmp_path / "model.zip", Scanned((1.0, 1.01, 1.0)))) == ["between 1 and 2"]
    mapping.flax_model.layers.bias[1] += 1
    assert places(parity.replay(tmp_path / "model.zip", mapping.flax_model)) == ["1"]
    with pytest.raises(ValueError, match="that fits the recorded"):
        parity.replay(tmp_path / "model.zip", nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    code = (
        "import sys; sys.modules['torch'] = None; import jax.numpy as jnp; from flax import nnx\n"
        f"from jaxgrad import parity\n{inspect.getsource(Scanned)}\n"
        "parity.replay(sys.argv[1], Scanned()).assert_ok()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.zip"], check=True)


def test_large_gradients_are_compared_whole():
    def ours(net, x):
        net.kernel[...] = net.kernel[...].at[123, 45].set(jaxgrad.scaled_gradient(net.kernel[123, 45], 1.01))
        return net(x)

    mapping, x = (
        matched(nn.Linear(300, 300), nnx.Linear(300, 300, rngs=nnx.Rngs(0))),
        normal(0, (2, 300), "float32"),
    )
    assert parity.check_model(mapping, x, modes=("eval",)).ok
    assert places(parity.check_model(mapping, x, flax_fn=ours, modes=("eval",))) == ["weight"]


def loss(model, x):
    return (model(x) ** 2).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tx", "ok"),
    [
        ("float32", optax.adamw(2e-5, weight_decay=0.01), True),
        ("float32", optax.adam(2e-5), False),
        ("bfloat16", optim.adamw(2e-5), True),
        ("bfloat16", optax.adamw(2e-5, weight_decay=0.01), True),
        ("bfloat16", optim.adamw(2e-5, maximize=True), False),
    ],
)
def test_small_steps_are_resolved(dtype, tx, ok):
    mapping = matched(
        nn.Linear(4, 4).to(getattr(torch, dtype)),
        nnx.Linear(4, 4, param_dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0)),
    )
    theirs, ours = (
        torch.optim.AdamW(mapping.torch_model.parameters(), 2e-5),
        nnx.Optimizer(mapping.flax_model, tx, wrt=nnx.Param),
    )
    report = parity.check_training(mapping, theirs, ours, loss, loss, X.astype(dtype))
    assert report.verdict == ("pass" if ok else "fail"), report


@pytest.mark.slow
def test_check_training_knows_the_loop_and_runs_the_optimizers_hooks():
    mapping = two(plain, plain)
    theirs = torch.optim.Adam(mapping.torch_model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(theirs, 1, 0.5)
    ours = port.resume(mapping, theirs, scheduler, steps_per_epoch=2)
    parity.check_training(mapping, theirs, ours, loss, loss, X, scheduler=scheduler).assert_ok()
    theirs.register_step_post_hook(lambda *_: mapping.torch_model.a.bias.data.clamp_(-0.01, 0.01))
    report = parity.check_training(mapping, theirs, ours, loss, loss, X, scheduler=scheduler)
    assert report.failures[0].label == "step 1, a.bias: update"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the JAX cell keeps")
def test_check_training_with_summed_biases():
    mapping = matched(nn.LSTM(4, 3, batch_first=True), nnx.RNN(nnx.LSTMCell(4, 3, rngs=nnx.Rngs(0))))
    theirs = torch.optim.Adam(mapping.torch_model.parameters())
    for ours, ok in [
        (port.resume(mapping, theirs), True),
        (nnx.Optimizer(mapping.flax_model, optim.adam(), wrt=nnx.Param), False),
    ]:
        assert (
            parity.check_training(mapping, theirs, ours, lambda m, x: (m(x)[0] ** 2).mean(), loss, [X]).ok
            == ok
        )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_in_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(_pipeline, "PROGRESS_DELAY", 0.01)
    monkeypatch.setattr(
        "sys.stderr", stream := type("Stream", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    )
    with _pipeline.running("check", 0) as show:
        show("a stage")
        for _ in range(500 if is_terminal else 5):
            time.sleep(0.01 * ("a stage" not in stream.getvalue()))
    assert ("GiB: a stage" in stream.getvalue()) == is_terminal
