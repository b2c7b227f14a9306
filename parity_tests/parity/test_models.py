"""`check_model` and `check_training` on the CNN, with each porting trap planted alone."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx

import jaxgrad
from jaxgrad import optim, parity, port
from parity_tests.helpers import assert_equal, normal
from parity_tests.port import cnn


def check(fault=None, kink="clamp", seed=0, dtype="float32"):
    torch.manual_seed(seed)
    mapping = cnn.matched(cnn.TorchCNN(kink).to(getattr(torch, dtype)), dtype, fault, kink)
    return parity.check_model(mapping, cnn.batches(seed, seed + 1, dtype)[0][0], seed=seed)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(20))
def test_the_right_port_raises_no_alarm(seed, float32):
    report = check(kink=list(cnn.KINKS)[seed % 4], seed=seed)
    report.assert_ok()
    assert "channels last" in report.notes[0] and not report.unchecked


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "kink", "name", "said"),
    [
        ("padding", "clamp", "features.0", "padding is (1, 1) in torch and 'SAME' in Flax"),
        ("flatten", "clamp", "between features.1 and fc", "after_flatten"),
        ("transpose", "clamp", "frozen", "transpose"),
        ("gelu", "clamp", "between features.1 and fc", "approximate=False"),
        ("eps", "clamp", "norm", "1e-05 in torch, but 1e-06"),
        ("momentum", "clamp", "features.1", "momentum"),
        ("flax momentum", "clamp", "features.1", "0.1 in torch, but 0.01"),
        ("biased variance", "clamp", "features.1", "biased variance"),
        ("dropout", "clamp", "drop", "dropout rate"),
        *[("kink", kink, "between the input and features.0", "gradient") for kink in cnn.KINKS],
    ],
)
def test_model_traps_are_attributed(fault, kink, name, said, float32):
    report = check(fault, kink)
    assert report.failures[0].name == name and said in str(report.failures[0])
    assert {failure.name for failure in report.failures} <= {name, "the model"}


@pytest.mark.slow
def test_both_models_are_left_as_they_were():
    model, torch_optimizer, scheduler = cnn.torch_run()
    mapping = cnn.matched(model.eval())
    optimizer = port.resume(mapping, torch_optimizer, scheduler)
    mapping.flax_model.eval()

    def snapshot():
        flax_side = nnx.state((mapping.flax_model, optimizer), nnx.Not(nnx.RngKey))
        return (
            jax.tree.leaves(flax_side),
            copy.deepcopy(model.state_dict()),
            torch.get_rng_state(),
            scheduler.last_epoch,
        )

    before, graph = snapshot(), nnx.graphdef(mapping.flax_model)
    parity.check_model(mapping, cnn.batches(0, 1)[0][0]).assert_ok()
    parity.check_training(
        mapping,
        torch_optimizer,
        optimizer,
        cnn.torch_loss,
        cnn.flax_loss,
        cnn.batches(2, 3),
        scheduler=scheduler,
        active=lambda b: {"unused": False},
    ).assert_ok()
    assert_equal(snapshot(), before)
    assert nnx.graphdef(mapping.flax_model) == graph and not model.training and not torch_optimizer.state
    assert model.fc.weight.grad is None and not model.fc._forward_hooks


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = torch.nn.Embedding(9, 8), torch.nn.MultiheadAttention(8, 2, dropout=0.1)
        self.norm, self.gain = torch.nn.BatchNorm1d(8), torch.nn.Parameter(torch.randn(8))

    def forward(self, tokens):
        x = self.embed(tokens).transpose(0, 1)
        return self.norm((x + self.attention(x, x, x)[0]).mean(0)) * self.gain


class LinenBlock(linen.Module):
    fault: bool = False

    @linen.compact
    def __call__(self, tokens, train=False):
        x = linen.Embed(9, 8, name="embed")(tokens)
        y = linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.1, broadcast_dropout=False, deterministic=not train, name="attention"
        )(x)
        x = (x + (jaxgrad.scaled_gradient(y, 0.5) if self.fault else y)).mean(1)
        return jaxgrad.nn.linen.BatchNorm(not train, name="norm")(x) * self.param(
            "gain", linen.initializers.ones, (8,)
        )


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_linen_with_attention(fault, float32):
    torch.manual_seed(0)
    model, module, tokens = TorchBlock(), LinenBlock(fault), np.random.default_rng(0).integers(0, 9, (5, 5))
    mapping = port.match(model, module.init(jax.random.key(0), tokens))
    torch_optimizer = torch.optim.Adam(model.parameters())
    tx, state, _ = port.resume(mapping, torch_optimizer)

    def apply(variables, tokens, train=True):
        return module.apply(
            variables, tokens, train, mutable=["batch_stats"], rngs={"dropout": jax.random.key(0)}
        )

    def loss(variables, tokens):
        y, changed = apply(variables, tokens)
        return jnp.sin(y).sum(), changed

    by_layer = parity.check_model(mapping, tokens, flax_fn=apply)
    by_step = parity.check_training(
        mapping, torch_optimizer, (tx, state), lambda m, x: m(x).sin().sum(), loss, [tokens] * 2
    )
    assert [f.name for f in by_layer.failures[:1]] == ["between attention and norm"] * fault, by_layer
    assert [f.what for f in by_step.failures[:1]] == ["gradient"] * fault, by_step
    assert by_layer.ok == by_step.ok == (not fault)


def test_a_flax_model_that_breaks_after_a_fault(float32):
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(6, 1))
    twin = nnx.Sequential(
        nnx.Conv(1, 2, 3, rngs=nnx.Rngs(0)),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(6, 1, rngs=nnx.Rngs(0)),
    )
    mapping = port.match(model, twin)
    mapping.copy_weights()
    first = parity.check_model(mapping, normal(0, (2, 1, 5), "float32")).failures[0]
    assert first.name == "0" and "shape" in first.detail and "padding" in first.detail


def check_run(change=None, dtype="float64", seed=0, steps=3, **options):
    model, torch_optimizer, scheduler = run = cnn.torch_run(dtype, seed)
    cnn.train_torch(*run, cnn.batches(0, 5, dtype))
    mapping = cnn.matched(model, dtype)
    optimizer = port.resume(mapping, torch_optimizer, scheduler, **{"max_norm": 0.5} | options)
    if change:
        change(optimizer)
    data = cnn.batches(5, 5 + steps, dtype)
    return parity.check_training(
        mapping,
        torch_optimizer,
        optimizer,
        cnn.torch_loss,
        cnn.flax_loss,
        data,
        scheduler=scheduler,
        before_step=cnn.clip,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_right_run_raises_no_alarm_and_noise_is_called_noise(seed, float32):
    report = check_run(dtype="float32", seed=seed, steps=2)
    report.assert_ok()
    assert "features.0.bias drifts" in report.notes[0] and "nothing but rounding noise" in report.notes[0]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "fail"), (-1, "fail")])
def test_a_large_bias_in_torchs_sums_excuses_only_a_port_that_is_nearer_the_truth(factor, verdict, float32):
    """torch loses every small term, which is 1% of the loss. Nothing shows whether it means to."""
    model, net = torch.nn.Linear(1, 1, bias=False), nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    mapping, torch_optimizer = port.match(model, net), torch.optim.SGD(model.parameters())
    report = parity.check_training(
        mapping,
        torch_optimizer,
        port.resume(mapping, torch_optimizer),
        lambda m, x: (sum(x) - 1 + 2e-3) * m.weight.sum(),
        lambda m, x: (x[0] - 1 + factor * x[1:].sum() + 2e-3) * m.kernel[...].sum(),
        [np.float32([1, *[5e-8] * 400])],
    )
    assert report.verdict == verdict, report


def in_each_state(**fields):
    def change(optimizer):
        for state in jax.tree.leaves(optimizer.opt_state, lambda x: isinstance(x, optim.OptimizerState)):
            for name, fn in fields.items():
                getattr(state, name)[...] = fn(getattr(state, name)[...])

    return change


def before(clipper):
    def change(optimizer):
        tx = optimizer.tx
        optimizer.tx = optax.GradientTransformation(
            tx.init, lambda g, *rest: tx.update(clipper.update(g, ())[0], *rest)
        )

    return change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "options", "step", "names"),
    [
        (None, {"zero_is_missing": ["unused"]}, 1, {"rare.weight", "rare.bias"}),
        (None, {"zero_is_missing": ["rare"]}, 1, {"unused.weight"}),
        (in_each_state(step=lambda step: jnp.full_like(step, 5)), {}, 2, {"rare.weight", "rare.bias"}),
        (in_each_state(count=jnp.zeros_like), {}, 1, None),
        (before(optim.clip_grad_norm(0.5)), {"max_norm": None}, 1, None),
    ],
    ids=[
        "None as zero",
        "unused but decayed",
        "one step count",
        "schedule restarted",
        "frozen gradients in the norm",
    ],
)
def test_training_traps_are_attributed(change, options, step, names):
    failures = check_run(change, steps=2, **options).failures
    what = "their norm before clipping" if "max_norm" in options else "update"
    assert failures[0].step == step and {failure.what for failure in failures} == {what}, "\n".join(
        map(str, failures)
    )
    assert names is None or {failure.name for failure in failures} <= names
