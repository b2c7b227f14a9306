"""The checks under an accelerator's default precision, which is simulated."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jaxgrad import optim, parity, port
from jaxgrad.nn import BatchNorm
from parity_tests.devices.simulations import TorchTf32, cut, is_on_the_accelerator, jax_on, lowering
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X, W = normal(0, (16, 64), "float32"), normal(1, (64, 32), "float32")
IMAGES = normal(2, (4, 8, 6, 6), "float32")


@pytest.fixture(scope="class", params=["gpu", "tpu"])
def accelerator(request):
    with jax_on(request.param):
        yield


@pytest.fixture(scope="class")
def tpu():
    with jax_on("tpu"):
        yield


@pytest.mark.usefixtures("accelerator")
class TestJaxsProducts:
    def test_they_run_in_true_float32_and_the_report_says_so(self):
        report = parity.check(torch.matmul, jax.jit(jnp.matmul), X, W)
        assert report.ok and len(report.notes) == 1 and "JAX ran in true float32" in report.notes[0]
        assert np.abs(jnp.matmul(X, W) - X @ W).max() > 1e-3  # The default is back.

    def test_a_precision_that_the_port_asks_for_is_judged(self):
        def ported(x, w):
            return jax.nn.relu(jnp.matmul(x, w, precision="bfloat16"))

        report = parity.check(lambda x, w: (x @ w).relu(), ported, X, W, order=0)
        assert report.failures[0].question == "precision"

    def test_a_precision_that_the_user_has_set_is_judged(self):
        with jax.default_matmul_precision("bfloat16"):
            report = parity.check(torch.matmul, jnp.matmul, X, W, order=0)
        assert report.failures[0].question == "precision" and not report.notes


@pytest.mark.usefixtures("tpu")
class TestOnATpu:
    @pytest.mark.parametrize(("name", "verdict"), [("sin", "fail"), ("relu", "inconclusive")])
    def test_an_error_that_only_the_device_makes_is_not_passed(self, name, verdict):
        def coarse(rule):
            return lambda context, x, **params: rule(
                context, cut(x, 7) if is_on_the_accelerator() else x, **params
            )

        after = {"sin": jnp.sin, "relu": lambda x: jnp.where(x > 0, x, 0)}[name]
        with lowering(jax.lax.exp_p, coarse):
            report = parity.check(lambda x: getattr(x.exp(), name)(), lambda x: after(jnp.exp(x)), X, order=0)
        assert report.verdict == verdict

    @pytest.mark.sampled(2)
    @pytest.mark.parametrize("check", ["model", "training"])
    @pytest.mark.parametrize("axes", ["Auto", "Explicit"])
    def test_a_sharded_models_float64_run_is_on_the_host(self, axes, check):
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType[axes],), devices=jax.devices()[1:3])
        columns = jax.NamedSharding(mesh, jax.P(None, "x"))
        net, model = nnx.Linear(64, 4, use_bias=False, rngs=nnx.Rngs(0)), torch.nn.Linear(64, 4, bias=False)
        nnx.update(net, jax.device_put(nnx.state(net), columns))
        mapping = port.match(model, net)
        mapping.copy_weights()
        devices = []

        def counting(rule):
            def lower(context, *operands, **params):
                if context.avals_in[0].dtype == np.float64:
                    devices.append(context.module_context.axis_context.num_devices)
                return rule(context, *operands, **params)

            return lower

        def loss(net, x):
            place = jax.lax.with_sharding_constraint if axes == "Auto" else jax.reshard
            return jnp.sum(place(net(x), columns) ** 2)

        def torch_loss(model, x):
            return model(x).square().sum()

        with lowering(jax.lax.dot_general_p, counting), jax.set_mesh(mesh):
            if check == "model":
                report = parity.check_model(mapping, X, torch_fn=torch_loss, flax_fn=loss, modes=("eval",))
            else:
                theirs = torch.optim.SGD(model.parameters(), momentum=0.9)
                ours = nnx.Optimizer(net, optim.sgd(momentum=0.9), wrt=nnx.Param)
                report = parity.check_training(mapping, theirs, ours, torch_loss, loss, [X, X])
        assert report.ok and set(devices) == {1}
        assert {finding.question for finding in report.findings} == {"formula"}

    def test_a_sharded_model_with_dropout_gets_its_line(self):
        nn, rngs = torch.nn, nnx.Rngs(0)
        net = nnx.Sequential(nnx.Linear(64, 4, rngs=rngs), jax.nn.soft_sign, nnx.Dropout(0.3, rngs=rngs))
        mesh = jax.sharding.Mesh(jax.devices()[1:3], ("x",))
        nnx.update(net, jax.device_put(nnx.state(net), jax.NamedSharding(mesh, jax.P())))
        mapping = port.match(nn.Sequential(nn.Linear(64, 4), nn.Tanh(), nn.Dropout(0.3)), net)
        mapping.copy_weights()
        assert (
            "tanh" in parity.check_model(mapping, X, modes=("train",)).failures[0].torch_at.operation.lower()
        )


def test_a_check_that_needs_jaxs_cpu_device_says_how_to_get_it():
    def noisy(x, key):
        return x + jax.random.normal(key, x.shape)

    with (
        mock.patch("jax.devices", side_effect=RuntimeError("Unknown backend cpu")),
        pytest.raises(RuntimeError, match=r"JAX_PLATFORMS=\w+,cpu"),
    ):
        parity.check(lambda x: x + torch.randn_like(x), noisy, X, jax.random.key(0))


def conv_net():
    """An ordinary small one, with its port."""
    nn, rngs = torch.nn, nnx.Rngs(0)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    first, last = (nnx.Conv(8, size, (3, 3), padding=0, rngs=rngs) for size in (8, 4))
    mapping = port.match(model, nnx.Sequential(first, jax.nn.relu, last))
    mapping.copy_weights()
    return mapping


def torch_loss(model, x):
    return model(x).square().mean()


def flax_loss(net, x):
    return jnp.mean(net(jnp.moveaxis(x, 1, -1)) ** 2)


def adam(mapping, lr=0.01):
    return nnx.Optimizer(mapping.flax_model, optim.adam(lr), wrt=nnx.Param)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("check", ["check", "check_model", "check_training"])
def test_cudnns_tf32_is_off_in_a_check_and_on_again_after_it(check):
    mapping = conv_net()
    model, net = mapping.torch_model, mapping.flax_model
    with TorchTf32():
        before = model(torch.tensor(IMAGES))
        if check == "check":
            report = parity.check(lambda x: torch_loss(model, x), lambda x: flax_loss(net, x), IMAGES)
        elif check == "check_model":
            report = parity.check_model(mapping, IMAGES, modes=("eval",))
        else:
            theirs = torch.optim.Adam(model.parameters(), 0.01)
            report = parity.check_training(mapping, theirs, adam(mapping), torch_loss, flax_loss, [IMAGES])
        assert report.ok and not any("TF32" in note for note in report.notes)
        assert model(torch.tensor(IMAGES)).equal(before)
    assert not model(torch.tensor(IMAGES)).equal(before)


def test_tf32_that_the_user_has_chosen_stays_on_and_is_allowed_for(request, tmp_path):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with TorchTf32():
        parity.record(torch.matmul, X, W).save(tmp_path / "file")
    report = parity.replay(tmp_path / "file", jnp.matmul)
    assert report.ok and report.notes == ["torch has used TF32"]
    assert parity.replay(tmp_path / "file", lambda x, w: x @ w * 1.0001).verdict == "fail"


def watched(mapping, float64, device, images=IMAGES):
    model = mapping.torch_model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with device, parity.watch(model, steps=2, float64=float64) as run:
        for _ in range(2):
            optimizer.zero_grad()
            torch_loss(model, torch.tensor(images)).backward()
            optimizer.step()
    return run


def checked(run, mapping, lr, images=IMAGES):
    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(flax_loss)(net, x))

    return parity.check_run(run, mapping, adam(mapping, lr), step, [images] * 2)


def test_a_watched_loop_keeps_its_tf32_and_the_check_allows_for_it(tmp_path):
    mapping = conv_net()
    watched(mapping, True, TorchTf32()).save(tmp_path / "run")
    report = checked(tmp_path / "run", mapping, 0.01)
    assert report.ok and "torch has used TF32" in report.notes
    assert checked(tmp_path / "run", mapping, 0.01001).verdict == "fail"


@pytest.mark.slow
def test_relus_that_tf32_flips_in_a_deep_net_are_allowed_for():
    nn, rngs = torch.nn, nnx.Rngs(0)
    model, layers = nn.Sequential(), []
    for _ in range(6):
        model.extend([nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()])
        layers += [nnx.Conv(8, 8, (3, 3), padding=1, rngs=rngs), BatchNorm(8), jax.nn.relu]
    mapping, images = port.match(model, nnx.Sequential(*layers)), normal(0, (8, 8, 12, 12), "float32")
    checked(watched(mapping, True, TorchTf32(), images), mapping, 0.01, images).assert_ok()


@pytest.mark.slow
def test_without_float64_the_check_names_the_setting_and_that_settles_it():
    mapping = conv_net()
    report = checked(watched(mapping, False, TorchTf32()), mapping, 0.01)
    assert report.verdict == "inconclusive" and "cudnn.allow_tf32 = False" in report.unresolved[0].detail
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        checked(watched(mapping, False, TorchTf32()), mapping, 0.01).assert_ok()


def test_a_device_without_tf32_gets_no_allowance_from_the_flags_alone():
    mapping = conv_net()
    assert checked(watched(mapping, False, contextlib.nullcontext()), mapping, 0.011).verdict == "fail"
