"""A pass has to be earned, and none of our own guesses may raise a false alarm."""

import pathlib
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from jaxgrad import optim, parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (4, 3), "float32")


def uncovered(report):
    assert report.verdict == "inconclusive", report
    return {finding.name: finding.detail for finding in report.unresolved}


def linear_pair(**options):
    torch.manual_seed(0)
    mapping = port.match(torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0), **options))
    mapping.copy_weights()
    return mapping


def with_nan(x):
    return np.where(np.arange(x.size).reshape(x.shape) == 0, np.float32("nan"), x)


def test_an_output_that_is_nan_or_empty_is_not_covered_by_another():
    report = parity.check(
        lambda x: (x, (x - 9).sqrt(), x[x > 9]), lambda x: (x, jnp.log(x - 9), x[:0, 0]), X, order=0
    )
    details = uncovered(report)
    assert list(details) == ["output[1]", "output[2]"]
    assert "NaN" in details["output[1]"] and "empty" in details["output[2]"]


def test_a_function_without_outputs_is_not_covered():
    assert list(uncovered(parity.check(lambda x: None, lambda x: None, X, order=0))) == ["nothing"]


def test_a_mask_of_zeros_and_infinities_and_an_empty_input_are_no_gap():
    parity.check(
        lambda x, e: torch.where(x > 0, e.sum(), -torch.inf),
        lambda x, e: jnp.where(x > 0, e.sum(), -jnp.inf),
        X,
        X[:0],
    ).assert_ok()


def test_a_weights_gradient_that_is_nan_is_not_covered():
    report = parity.check_model(linear_pair(), with_nan(X)[:, [0, 0, 0]], modes=("eval",))
    assert list(uncovered(report)) == ["weight"]


@pytest.mark.slow
def test_optimizers_that_never_move_a_weight_are_not_covered():
    report = parity.check_optimizer(lambda p: torch.optim.Adam(p, 0.0), optax.sgd(0.0), steps=2)
    assert list(uncovered(report)) == ["the weights"]
    mapping = linear_pair()
    theirs = torch.optim.Adam(mapping.torch_model.parameters(), 0.0)
    ours = nnx.Optimizer(mapping.flax_model, optax.sgd(0.0), wrt=nnx.Param)
    losses = [lambda model, x: model(x).sum()] * 2
    for batches in ([X], []):
        assert list(uncovered(parity.check_training(mapping, theirs, ours, *losses, batches))) == [
            "the weights"
        ]


def watched(mapping, x, factor=1.0, scaler=None):
    model = mapping.torch_model
    scaling = scaler or torch.amp.GradScaler(enabled=False)
    with parity.watch(model, steps=2, scaler=scaler) as run:
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            scaling.scale(model(torch.tensor(x)).square().mean() * factor).backward()
            scaling.step(optimizer)
            scaling.update()
    return run


def checked(run, mapping, tx, factor=1.0, **options):
    def step(net, optimizer, calls):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(*calls[0][0]) ** 2) * factor)(net))

    return parity.check_run(
        run, mapping, nnx.Optimizer(mapping.flax_model, tx, wrt=nnx.Param), step, **options
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("tx", [optim.sgd(0.5), optim.grad_scaler(optim.sgd(0.5))], ids=["plain", "scaled"])
def test_a_run_whose_steps_were_all_skipped_is_not_covered(tx):
    mapping = linear_pair()
    run = watched(mapping, X, np.inf, torch.amp.GradScaler("cpu"))
    assert "loss scaler" in uncovered(checked(run, mapping, tx, np.inf))["the weights"]


def test_a_run_that_is_nan_on_both_sides_is_not_covered():
    mapping = linear_pair()
    report = checked(watched(mapping, with_nan(X)), mapping, optim.adamw(1.0))
    assert list(uncovered(report)) == ["weight", "bias", "the weights"]


@pytest.mark.slow
def test_a_run_takes_a_tolerance():
    mapping = linear_pair()
    run = watched(mapping, X)
    verdicts = [checked(run, mapping, optim.adamw(1.01e-3), tolerance=x).verdict for x in (None, 0.02)]
    assert verdicts == ["fail", "pass"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("watch", "loop", "names"),
    [(2, 2, ["optimizer[1]"]), (2, 3, ["optimizer[1]", "torch's optimizer of bias"]), (3, 3, [])],
)
def test_each_optimizer_has_to_step(watch, loop, names):
    mapping = linear_pair()
    model = mapping.torch_model
    often, seldom = torch.optim.Adam([model.weight]), torch.optim.Adam([model.bias])
    ours = port.resume(mapping, often), port.resume(mapping, seldom)
    with parity.watch(model, watch) as run:
        for i in range(loop):
            model.zero_grad()
            model(torch.tensor(X)).square().mean().backward()
            for optimizer in (often, seldom)[: 1 + (i == 2)]:
                optimizer.step()

    def step(net, optimizers, i):
        grads = nnx.grad(lambda net: jnp.mean(net(X) ** 2))(net)
        for optimizer in optimizers[: 1 + (i == 2)]:
            optimizer.update(net, grads)

    report = parity.check_run(run, mapping, ours, step, range(watch))
    assert list(uncovered(report)) == names if names else report.verdict == "pass", report


@pytest.mark.slow
@pytest.mark.parametrize(("rows_without_decay", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_few_noisy_elements_do_not_excuse_a_quiet_row(rows_without_decay, verdict):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(2000, 32), torch.nn.Tanh(), torch.nn.Linear(32, 5))
    with parity.watch(model.bfloat16(), steps=1) as run:
        model(torch.randint(100, 2000, (16, 32))).float().square().mean().backward()
        torch.optim.AdamW(model.parameters()).step()
    half = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
    net = nnx.Sequential(nnx.Embed(2000, 32, **half), jnp.tanh, nnx.Linear(32, 5, **half))
    by_row = np.where(np.arange(2000)[:, None] < rows_without_decay, 0, 0.01)
    decay = jax.tree.map(lambda p: by_row if len(p) == 2000 else 0.01, nnx.as_pure(nnx.state(net, nnx.Param)))

    def step(net, optimizer, calls):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(*calls[0][0]).astype("float32") ** 2))(net))

    optimizer = nnx.Optimizer(net, optim.adamw(weight_decay=decay), wrt=nnx.Param)
    assert parity.check_run(run, port.match(model, net), optimizer, step).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("is_frozen", "share", "verdict"),
    [(True, 0, "pass"), (True, 1, "pass"), (True, 0.5, "fail"), (False, 0, "fail")],
)
def test_a_weight_that_torch_has_frozen_may_be_frozen_in_the_port(is_frozen, share, verdict, tmp_path):
    mapping = linear_pair()
    mapping.torch_model.bias.requires_grad_(not is_frozen)

    def call(net, x):
        return x @ net.kernel + share * net.bias + (1 - share) * jax.lax.stop_gradient(net.bias[...])

    parity.record_model(mapping, X, modes=("eval",)).save(tmp_path / "torch")
    report = parity.replay(tmp_path / "torch", mapping.flax_model, flax_fn=call, save=tmp_path / "jax")
    assert report.verdict == parity.diff(tmp_path / "torch", tmp_path / "jax").verdict == verdict
    assert any("frozen" in line for line in report.unchecked) == (is_frozen and not share)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("activation", "verdict"), [(jnp.tanh, "pass"), (jnp.sin, "fail")])
def test_where_both_layouts_fit_the_one_that_agrees_is_taken(activation, verdict):
    mapping = port.match(torch.nn.Conv2d(1, 1, 3, padding=1), nnx.Conv(1, 1, (3, 3), rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    report = parity.check_model(
        mapping,
        normal(0, (2, 6, 6), "float32"),
        torch_fn=lambda model, x: model(x[:, None])[:, 0].tanh(),
        flax_fn=lambda net, x: activation(net(x[..., None])[..., 0]),
    )
    assert report.verdict == verdict


def test_a_model_without_channels_gets_no_second_layout():
    mapping = linear_pair()
    cube = normal(0, (2, 3, 3), "float32")
    report = parity.check_model(mapping, cube, flax_fn=lambda net, x: net(x.mT).mT, modes=("eval",))
    assert report.verdict == "fail"


def test_an_argument_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="flax_fn is for a model"):
        parity.replay(parity.record(torch.tanh, X), jnp.tanh, flax_fn=jnp.sin)
    for ignored in ({"steps": 5}, {"missing": True}, {"dtype": "bfloat16"}):
        with pytest.raises(ValueError, match=f"{min(ignored)}="):
            parity.check_optimizer(torch.optim.SGD, optim.sgd(), params={"w": X}, grads=[{"w": X}], **ignored)
    mapping = linear_pair()
    optimizer = torch.optim.SGD(mapping.torch_model.parameters())
    with pytest.raises(ValueError, match="pass scheduler="):
        parity.check_training(
            mapping, optimizer, port.resume(mapping, optimizer), None, None, [X], steps_per_epoch=2
        )


def test_a_module_without_a_call_is_named():
    mapping = port.match(
        torch.nn.ModuleDict({"a": torch.nn.Linear(3, 2)}), nnx.Dict(a=linear_pair().flax_model)
    )
    with pytest.raises(ValueError, match="Dict has no __call__: pass flax_fn"):
        parity.check_model(mapping, X)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("tolerance", [None, 1e-5])
def test_a_port_that_cannot_be_jitted_is_said_to_be_so(tolerance):
    report = parity.check(lambda x: x[x > 0], lambda x: x[x > 0], X, tolerance=tolerance)
    assert report.verdict == "pass" and any("jax.jit" in note for note in report.notes)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(64, 64), (8, 96), (96, 8)])
def test_an_orthogonal_start_is_told_from_a_normal_one(shape, dtype):
    torch.manual_seed(0)
    theirs = torch.nn.Linear(*shape, bias=False)
    torch.nn.init.orthogonal_(theirs.weight, 2.0)
    theirs.to(getattr(torch, dtype))

    def report(init):
        ours = nnx.Linear(*shape, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        return parity.check_init(port.match(theirs, ours))

    report(jax.nn.initializers.orthogonal(2.0)).assert_ok()
    for wrong in (jax.nn.initializers.normal(2 / max(shape) ** 0.5), jax.nn.initializers.orthogonal(2.1)):
        assert "fit jax.nn.initializers.orthogonal(2)" in report(wrong).failures[0].detail


def test_a_saved_recording_has_its_lines_but_no_absolute_path(tmp_path):
    mapping = linear_pair()
    mapping.torch_model.name_or_path = str(tmp_path)
    recordings = [
        parity.record(lambda x: torch.tanh(x), X),
        parity.record_model(mapping, X, modes=("eval",)),
        watched(mapping, X),
    ]
    for i, recording in enumerate(recordings):
        recording.save(tmp_path / str(i))
        assert '"/' not in zipfile.ZipFile(tmp_path / str(i)).read("recording.json").decode()
    at = parity.replay(tmp_path / "0", jnp.sin).failures[0].torch_at
    assert pathlib.Path(__file__).match(at.file) and "torch.tanh(x)" in at.code
