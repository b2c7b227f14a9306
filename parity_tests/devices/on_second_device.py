"""The tests with torch on the second device. `test_second_device.py` runs them in a process of their own."""

import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx

import torch_ref
from device_check import against_torch
from jaxgrad import optim, parity, port
from parity_tests.devices.second_device import DEVICE
from parity_tests.helpers import normal

pytestmark = pytest.mark.usefixtures("float32")
X = normal(0, (3, 2, 4), "float32")
CHECKS = [check for check in against_torch.checks("second") if check.name != "sparse_adam"]


def checks_of(part):
    return pytest.mark.parametrize("check", [x for x in CHECKS if x.part == part], ids=lambda x: x.name)


def test_it_is_like_a_gpu():
    x, threads = torch.ones(2, device=DEVICE, requires_grad=True), []
    y = F.dropout(x)
    y.register_hook(lambda _: threads.append(threading.current_thread()))
    y.sum().backward()
    assert threads != [threading.current_thread()] and "NativeDropout" in y.grad_fn.name()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="cpu"):
        x.detach().numpy()


@checks_of("porting and checking")
def test_device_checks_of_porting(check):
    check.run()


@pytest.mark.sampled(2)
@checks_of("optimizers and lookaheads")
def test_device_checks_of_optimizers(check):
    check.run()


@pytest.mark.sampled(6)
@checks_of("ops")
def test_device_checks_of_ops(check):
    check.run()


def test_a_preview_leaves_an_optimizer_of_ones_own_as_it_was():
    class Noisy(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            weight = self.param_groups[0]["params"][0]
            weight.add_(torch.randn_like(weight))

    weight = torch.ones(3, device=DEVICE, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = Noisy([weight], 0.1, momentum=0.9)
    (change,) = torch_ref.calc_delta_theta(optimizer)
    optimizer.step()
    torch.testing.assert_close((1 + change).cpu(), weight.detach().cpu())


@pytest.mark.parametrize(("dropped_to", "verdict"), [(0.0, "pass"), (1.0, "fail")])
def test_native_dropout_is_forced_to_the_side_that_it_has_not_shown(dropped_to, verdict):
    def ported(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.999, x.shape), x / 0.999, dropped_to)

    report = parity.check(lambda x: F.dropout(x, 0.001), ported, X, jax.random.key(0), device=DEVICE)
    assert report.verdict == verdict


def torch_loss(model, batch):
    x, lengths, weights = batch
    packed = torch.nn.utils.rnn.pack_padded_sequence(model(x), lengths).data
    return (packed.square() * weights).sum()


def flax_loss(net, batch):
    x, lengths, weights = batch
    is_inside = jnp.arange(len(x))[:, None] < lengths
    return (net(x) ** 2 * is_inside[..., None] * weights).sum()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("form", ["arrays", "tensors"])
@pytest.mark.parametrize("check", ["check", "check_model", "check_training"])
def test_lengths_stay_on_the_cpu_and_other_integers_do_not(check, form):
    model, net = torch.nn.Linear(4, 2, device=DEVICE), nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    mapping = port.match(model, net)
    mapping.copy_weights()
    batch = X, np.array([3, 1]), np.array([2, 5])
    if form == "tensors":
        batch = tuple(
            torch.tensor(x, device=at) for x, at in zip(batch, (DEVICE, "cpu", DEVICE), strict=True)
        )
    if check == "check":
        report = parity.check(
            lambda x: torch_loss(model, x), lambda x: flax_loss(net, x), batch, device=DEVICE
        )
    elif check == "check_model":
        report = parity.check_model(mapping, batch, torch_fn=torch_loss, flax_fn=flax_loss, modes=("eval",))
    else:
        optimizers = (
            torch.optim.SGD(model.parameters(), 0.1),
            nnx.Optimizer(net, optim.sgd(0.1), wrt=nnx.Param),
        )
        report = parity.check_training(mapping, *optimizers, torch_loss, flax_loss, [batch])
    report.assert_ok()


def test_a_watched_trainer_may_move_the_model_there_and_back():
    """Lightning does so inside `fit`. On this device, that gives the model new parameters."""
    model, net = torch.nn.Linear(4, 2), nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    mapping = port.match(model, net)
    with parity.watch(mapping, steps=2) as run:
        theirs = torch.optim.Adam(model.to(DEVICE).parameters())
        for _ in range(2):
            theirs.zero_grad()
            model(torch.tensor(X, device=DEVICE)).square().mean().backward()
            theirs.step()
        model.cpu()

    def step(net, optimizer, x):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))

    report = parity.check_run(run, mapping, nnx.Optimizer(net, optim.adam(), wrt=nnx.Param), step, [X, X])
    assert report.ok and not report.notes and not report.unchecked


def test_watch_changes_none_of_the_loops_numbers():
    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.tensor(X, device=DEVICE)).square().mean().backward()
            optimizer.step()
        return model[0].weight.detach().cpu()

    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Dropout())
    expected = train(copy.deepcopy(model).to(DEVICE))
    with parity.watch(model.to(DEVICE), steps=2):
        assert train(model).equal(expected)
