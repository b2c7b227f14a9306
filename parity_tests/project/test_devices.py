"""What can be tested of an accelerator without one. torch's meta device refuses CPU tensors as a GPU does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxgrad
import torch_ref
from device_check import __main__ as device_check
from device_check import alone, speed
from device_check.outcomes import Check, Skipped
from jaxgrad import optim, parity
from parity_tests.helpers import assert_close, normal
from parity_tests.ops.cases import CASES, A, ids


@pytest.mark.parametrize("case", CASES, ids=ids)
def test_torch_ops_stay_on_their_inputs_device(case):
    x = torch.empty(4, 6, device="meta", requires_grad=True)
    y = case.call(torch_ref, x, A)
    assert y.is_meta and torch.autograd.grad(y.sum(), x)[0].is_meta


class Seen(Exception):
    pass


def report_device(x):
    raise Seen(x.device.type)


def test_the_checks_give_torch_tensors_on_its_device():
    layer, x = torch.nn.Linear(2, 2, device="meta"), np.ones(2, np.float32)
    layer.register_forward_pre_hook(lambda _, args: report_device(args[0]))
    for call in (
        lambda: parity.check(layer, jnp.sin, x),
        lambda: parity.check(report_device, jnp.sin, x, device="meta"),
        lambda: parity.check_optimizer(lambda params: report_device(params[0]), optim.sgd(), device="meta"),
    ):
        with pytest.raises(Seen, match="meta"):
            call()


def test_torch_out_of_memory_names_jaxs_share():
    calls = []

    def hungry(x):
        calls.append(x)
        if len(calls) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    with pytest.raises(torch.OutOfMemoryError) as caught:
        parity.check(hungry, jnp.sin, np.ones(2, np.float32))
    assert "PREALLOCATE" in caught.value.__notes__[0]


def test_float64_runs_on_the_host_of_a_tpu(float32, monkeypatch):
    devices, inner = [], optim.sgd()

    def update(*args, **extra):
        devices.append(jax.config.jax_default_device)
        return inner.update(*args, **extra)

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    parity.check_optimizer(torch.optim.SGD, type(inner)(inner.init, update), steps=2).assert_ok()
    assert devices[-1] == jax.devices("cpu")[0]


def test_fake_quantizes_gpu_path_gives_the_same_numbers(float32, monkeypatch):
    def derivatives():
        def total(x, scale):
            return jnp.sum(jaxgrad.fake_quantize(x, scale, 0, -4, 4, learnable=True) ** 2)

        both = jax.vmap(jax.value_and_grad(jax.grad(total, 1), (0, 1)), (None, 0))
        return jax.jit(both)(normal(0, 9, "float32"), jnp.array([0.3, 0.7]))

    expected = derivatives()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_close(derivatives(), expected, 0)
    next(alone.checks()).run()
    assert parity.check(
        lambda x: torch_ref.fake_quantize(x, 0.3, 0, -4, 4),
        lambda x: jaxgrad.fake_quantize(x, 0.3, 0, -4, 4),
        normal(0, 9, "float32"),
    ).ok


def test_the_device_report_shows_failures_and_skips(tmp_path, monkeypatch):
    def lacking():
        raise Skipped("there is no moon")

    checks = [
        Check("sums", "right", int),
        Check("sums", "wrong", lambda: 1 / 0),
        Check("tides", "high", lacking),
    ]
    monkeypatch.setattr(device_check, "_checks", lambda: checks)
    monkeypatch.setattr(speed, "report", lambda deadline: [])
    monkeypatch.setattr("sys.argv", ["device_check", "--output", str(tmp_path / "report.md")])
    assert device_check.main() == 1
    report = (tmp_path / "report.md").read_text()
    for text in (
        "| sums | 1 | 1 | 0 |",
        "there is no moon: tides (high)",
        "ZeroDivisionError",
        f"jax {jax.__version__}",
    ):
        assert text in report
