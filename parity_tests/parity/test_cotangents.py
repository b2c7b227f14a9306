"""A model's gradient clip that ordinary cotangents do not reach shows for large ones."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

from jaxgrad import parity, port
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")


class TorchNet(torch.nn.Module):
    def __init__(self, limit, only_in_training):
        super().__init__()
        self.fc = torch.nn.Linear(4, 3)
        self.limit = limit
        self.only_in_training = only_in_training

    def forward(self, x):
        hidden = self.fc(x)
        if self.limit and (self.training or not self.only_in_training):
            hidden.register_hook(lambda grad: grad.clamp(-self.limit, self.limit))
        return hidden.tanh()


def clipped(x, limit):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -limit, limit),))
    return identity(x)


class Net(nnx.Module):
    def __init__(self, limit, dtype):
        self.fc = nnx.Linear(4, 3, param_dtype=dtype, rngs=nnx.Rngs(0))
        self.limit = limit

    def __call__(self, x):
        hidden = self.fc(x)
        return jnp.tanh(clipped(hidden, self.limit) if self.limit else hidden)


def matched(torch_limit, jax_limit, dtype="float32", only_in_training=False):
    model = TorchNet(torch_limit, only_in_training).to(getattr(torch, dtype))
    mapping = port.match(model, Net(jax_limit, dtype))
    mapping.copy_weights()
    return mapping, normal(0, (5, 4), dtype)


@pytest.mark.parametrize(
    ("torch_limit", "jax_limit", "dtype", "verdict"),
    [
        (100, 100, "float32", "pass"),
        (100, None, "float32", "fail"),
        (None, 100, "float32", "fail"),
        pytest.param(100, 101, "float32", "fail", marks=pytest.mark.slow),
        pytest.param(None, None, "float16", "pass", marks=pytest.mark.slow),
        pytest.param(100, 100, "float16", "pass", marks=pytest.mark.slow),
        pytest.param(100, None, "bfloat16", "fail", marks=pytest.mark.slow),
    ],
)
def test_a_clip_has_to_be_on_both_sides(torch_limit, jax_limit, dtype, verdict, tmp_path):
    mapping, x = matched(torch_limit, jax_limit, dtype)
    parity.record_model(mapping, x, modes=("eval",)).save(tmp_path / "torch")
    replayed = parity.replay(tmp_path / "torch", mapping.flax_model, save=tmp_path / "jax")
    for report in (parity.check_model(mapping, x, modes=("eval",)), replayed):
        assert report.verdict == verdict, report
        assert all("for a large negated cotangent" in failure.what for failure in report.failures)
    if torch_limit:  # Only then does torch's recording have that pass.
        assert parity.diff(tmp_path / "torch", tmp_path / "jax").verdict == verdict


def test_a_clip_in_train_mode_alone_is_found_where_the_modes_look_the_same():
    (failure,) = parity.check_model(*matched(100, None, only_in_training=True)).failures
    assert failure.what.endswith("for a large negated cotangent in train mode")
    assert "clamp" in failure.torch_at.code


def test_linear_backward_passes_need_no_further_comparison():
    report = parity.check_model(*matched(None, None))
    report.assert_ok()
    assert not any("large" in finding.what for finding in report.findings)
