"""Several optimizers, a loss scaler and an average, through a checkpoint, Flax and back."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import swa_utils

from jaxgrad import optim, parity, port, schedules
from parity_tests.helpers import TRAJECTORY, assert_close, normal

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore:Detected call of")]
BATCHES = normal(0, (8, 4, 3), "float32")
BATCHES[[1, 4], 0, 0] = np.inf  # These steps are skipped.


def torch_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))


def flax_model():
    return nnx.Sequential(nnx.Linear(3, 5, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(5, 2, rngs=nnx.Rngs(0)))


def loss_of(net, x):
    return jnp.mean(net(x) ** 2)


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


class ScaledRun:
    def __init__(self, decay=0.5, advance_schedule=True):
        self.model = torch_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.objects = self.model, self.optimizer, self.scheduler
        self.scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
        self.average = swa_utils.AveragedModel(
            self.model, multi_avg_fn=decay and swa_utils.get_ema_multi_avg_fn(decay)
        )
        self.around = {"scaler": self.scaler, "average": self.average}
        self.advance_schedule = advance_schedule

    def train(self, batches):
        for x in batches:
            self.optimizer.zero_grad()
            self.scaler.scale(self.model(torch.tensor(x)).square().mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.advance_schedule or np.isfinite(x).all():
                self.scheduler.step()
            self.average.update_parameters(self.model)
        return self


@nnx.jit
def scaled_step(net, optimizer, x):
    scale = optim.loss_scale(optimizer)
    optimizer.update(net, nnx.grad(lambda net: loss_of(net, x) * scale)(net))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("decay", "advance_schedule"), [(0.5, True), (None, False)])
def test_a_scaler_and_an_average_go_there_and_back(decay, advance_schedule, tmp_path):
    first, middle, last, whole = (ScaledRun(decay, advance_schedule) for _ in range(4))
    port.write_checkpoint(tmp_path / "a.pt", *first.train(BATCHES[:3]).objects, **first.around)

    saved = port.read_checkpoint(tmp_path / "a.pt")
    saved.load_into(*middle.objects, **middle.around)
    mapping = port.match(middle.model, flax_model())
    optimizer = port.resume(mapping, *middle.objects[1:], **middle.around, advance_schedule=advance_schedule)
    for x in BATCHES[3:6]:
        scaled_step(mapping.flax_model, optimizer, x)
    with pytest.raises(ValueError, match="its own scaler, which would be lost"):
        port.hand_back(mapping, optimizer, *middle.objects[1:])
    port.hand_back(mapping, optimizer, *middle.objects[1:], **middle.around)
    port.write_checkpoint(tmp_path / "b.pt", *middle.objects, like=saved, **middle.around)

    port.read_checkpoint(tmp_path / "b.pt").load_into(*last.objects, **last.around)
    last.train(BATCHES[6:])
    whole.train(BATCHES)
    for name in ("model", "scheduler", "scaler", "average"):
        assert_same_state(getattr(last, name), getattr(whole, name))


def scaled_optimizer(decay=0.5, **scaler):
    inner = optim.adam(schedules.exponential_lr(0.1, 0.8))
    tx = optim.grad_scaler(inner, 64.0, **{"growth_interval": 2} | scaler)
    return optax.chain(tx, optim.ema(decay, count_empty=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "step", "what"),
    [
        ({}, None, None),
        ({"advance_schedule": False}, 3, "update"),
        ({"backoff_factor": 0.25}, 2, "scale"),
        ({"growth_interval": 3}, 4, "scale"),
        ({"decay": 0.51}, 3, "average"),
    ],
)
def test_skipped_steps_and_the_average_are_checked(fault, step, what):
    theirs = ScaledRun()
    mapping = port.match(theirs.model, flax_model())
    optimizer = nnx.Optimizer(mapping.copy_weights(), scaled_optimizer(**fault), wrt=nnx.Param)
    with parity.watch(theirs.model, 4, **theirs.around) as run:
        theirs.train(BATCHES[:4])
    report = parity.check_run(run, mapping, optimizer, scaled_step, BATCHES)
    assert [(x.step, x.what, x.jax_at) for x in report.failures[:1]] == [(step, what, None)] * bool(fault)
    assert report.verdict == ("fail" if fault else "pass") and not report.unchecked


@pytest.mark.slow
def test_the_twin_skips_a_step_that_overflows_only_in_float16():
    def half_step(net, optimizer, x):
        scale = optim.loss_scale(optimizer)
        loss = lambda net: jnp.mean(net(x).astype(jnp.float32) ** 2) * scale  # noqa: E731
        optimizer.update(net, nnx.grad(loss)(net))

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    mapping = port.match(model, nnx.Linear(3, 2, dtype=jnp.float16, rngs=nnx.Rngs(0)))
    adam = torch.optim.Adam(model.parameters(), 0.01)
    around = {
        "scaler": torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20),
        "average": swa_utils.AveragedModel(model),
    }
    optimizer = port.resume(mapping, adam, **around)
    with parity.watch(model, 3, **around) as run:
        for x in BATCHES[5:]:
            adam.zero_grad()
            with torch.autocast("cpu", torch.float16):
                around["scaler"].scale(model(torch.tensor(x)).float().square().mean()).backward()
            around["scaler"].step(adam)
            around["scaler"].update()
            around["average"].update_parameters(model)
    report = parity.check_run(run, mapping, optimizer, half_step, BATCHES[5:])
    assert [step["skipped"] for step in run.steps] == [True, False, False]
    assert report.verdict == "pass" and not report.notes, report


class TwoOptimizers:
    def __init__(self):
        self.model = torch_model()
        self.optimizers = {
            "opt_g": torch.optim.Adam(self.model[0].parameters(), 0.1),
            "opt_d": torch.optim.SGD(self.model[2].parameters(), 0.1, momentum=0.9),
        }
        self.schedulers = {
            f"lr_{name}": torch.optim.lr_scheduler.StepLR(one, size, 0.5)
            for size, (name, one) in enumerate(self.optimizers.items(), 1)
        }
        self.objects = self.model, self.optimizers, self.schedulers
        self.pairs = list(zip(self.optimizers.values(), self.schedulers.values(), strict=True))

    def train(self, batches):
        for x in batches:
            self.model.zero_grad()
            self.model(torch.tensor(x)).square().mean().backward()
            for optimizer, scheduler in self.pairs:
                optimizer.step()
                scheduler.step()
        return self


def test_two_optimizers_go_there_and_back(tmp_path):
    @nnx.jit
    def step(net, optimizers, x):
        grads = nnx.grad(loss_of)(net, x)
        for optimizer in optimizers:
            optimizer.update(net, grads)

    batches = normal(1, (6, 4, 3), "float32")
    first, middle, last, whole = (TwoOptimizers() for _ in range(4))
    port.write_checkpoint(tmp_path / "a.pt", *first.train(batches[:2]).objects)
    saved = port.read_checkpoint(tmp_path / "a.pt")
    with pytest.raises(port.CheckpointError, match=r"opt_g.*opt_d"):
        saved.load_into(middle.model, middle.optimizers["opt_g"])
    saved.load_into(*middle.objects)
    mapping = port.match(middle.model, flax_model())
    optimizers = tuple(port.resume(mapping, *pair, steps_per_epoch=1) for pair in middle.pairs)
    with parity.watch(first.model, 2) as run:
        first.train(batches[2:4])
    parity.check_run(run, mapping, optimizers, step, batches[2:]).assert_ok()

    for x in batches[2:4]:
        step(mapping.flax_model, optimizers, x)
    for optimizer, pair in zip(optimizers, middle.pairs, strict=True):
        port.hand_back(mapping, optimizer, *pair)
    port.write_checkpoint(tmp_path / "b.pt", *middle.objects, like=saved)
    port.read_checkpoint(tmp_path / "b.pt").load_into(*last.objects)
    assert_same_state(last.train(batches[4:]).model, whole.train(batches).model)


class RowNormed(torch.optim.Optimizer):
    """Its state has one number for each row of a matrix, and one for a vector."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                total = self.state[p].setdefault("total", torch.zeros(p.shape[:-1]))
                total += p.grad.square().mean(-1)
                p -= group["lr"] * p.grad / total.sqrt()[..., None]


class Hyper(NamedTuple):
    lr: float


@pytest.mark.slow
def test_a_users_rule_with_state_of_another_shape_goes_there_and_back():
    def step(h, leaf):
        total = leaf.state["total"] + jnp.mean(leaf.grad**2, -1)
        return -h.lr * leaf.grad / jnp.sqrt(total)[..., None], {"total": total}

    slots = {"total": optim.Slot(shape=lambda shape: shape[:-1])}
    rule = optim.Rule("row_normed", Hyper, step, slots, elementwise=False, torch_step=None)
    port.register_optimizer(RowNormed, lambda lr, **options: optim.from_rule(rule, lr=lr, **options))

    def trained(steps):
        model = torch_model()
        optimizer = RowNormed(model.parameters())
        for x in BATCHES[5 : 5 + steps]:
            optimizer.zero_grad()
            model(torch.tensor(x)).square().mean().backward()
            optimizer.step()
        return model, optimizer

    model, theirs = trained(1)
    mapping = port.match(model, flax_model())
    optimizer = port.resume(mapping, theirs)
    optimizer.update(mapping.flax_model, nnx.grad(loss_of)(mapping.flax_model, BATCHES[6]))
    port.hand_back(mapping, optimizer, theirs)
    expected_model, expected = trained(2)
    assert_same_state(model, expected_model)
    assert_close(theirs.state_dict()["state"], expected.state_dict()["state"], TRAJECTORY["float32"])
