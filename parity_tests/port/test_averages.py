"""A loop's average of the weights goes to JAX and back, with its buffers."""

import copy
import gc

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch.optim import swa_utils

import jaxgrad
from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close, normal

BATCHES = normal(0, (9, 4, 3))


class Loop:
    """`make(model)` gives the average, and `update(average, model, step)` takes the weights."""

    def __init__(self, make, update):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.average, self.update = make(self.model), update

    def train(self, start, stop):
        for step in range(start, stop):
            self.optimizer.zero_grad()
            self.model(torch.tensor(BATCHES[step])).sin().sum().backward()
            self.optimizer.step()
            with torch.no_grad():
                self.update(self.average, self.model, step + 1)
        return self

    def matched(self):
        float64 = {"param_dtype": float, "rngs": nnx.Rngs(0)}
        net = nnx.Sequential(nnx.Linear(3, 2, **float64), jaxgrad.nn.BatchNorm(2, **float64))
        return port.match(self.model, net)

    def averaged(self):
        holder = getattr(self.average, "ema", self.average)
        tensors = getattr(holder, "shadow_params", None) or holder.state_dict().values()
        return [x for x in tensors if x.is_floating_point()]


@nnx.jit
def train_step(net, optimizer, x):
    optimizer.update(net, nnx.grad(lambda net: jnp.sin(net(x)).sum())(net))


def assert_goes_there_and_back(make, update, first_steps=2, **options):
    loop = Loop(make, update).train(0, first_steps)
    mapping = loop.matched()
    optimizer = port.resume(mapping, loop.optimizer, steps_taken=first_steps, average=loop.average, **options)
    for x in BATCHES[first_steps:7]:
        train_step(mapping.flax_model, optimizer, x)
    port.hand_back(mapping, optimizer, loop.optimizer, average=loop.average)
    assert_close(loop.averaged(), Loop(make, update).train(0, 7).averaged(), TRAJECTORY["float64"])
    assert_close(
        loop.train(7, 9).averaged(), Loop(make, update).train(0, 9).averaged(), TRAJECTORY["float64"]
    )


def by_hand(buffers):
    def update(average, model, step):
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.lerp_(new, 0.25)
        for old, new in zip(average.buffers(), model.buffers(), strict=True):
            if buffers != "kept":
                old.copy_(old.lerp(new, 0.25) if buffers == "averaged" and old.is_floating_point() else new)

    return update


def of_torch(**options):
    def make(model):
        return swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75), **options)

    return make, lambda average, model, step: average.update_parameters(model)


AVERAGES = {
    "copied": (copy.deepcopy, by_hand("copied"), {"average_decay": 0.75}),
    "kept": (copy.deepcopy, by_hand("kept"), {"average_decay": 0.75, "average_buffers": False}),
    "averaged": (copy.deepcopy, by_hand("averaged"), {"average_decay": 0.75, "average_buffers": True}),
    "from the start": (
        copy.deepcopy,
        by_hand("copied"),
        {"average_decay": 0.75, "average_buffers": False, "first_steps": 0},
    ),
    "torch": (*of_torch(), {}),
    "torch with buffers": (*of_torch(use_buffers=True), {}),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_goes_there_and_back(name):
    make, update, options = AVERAGES[name]
    assert_goes_there_and_back(make, update, **options)


@pytest.mark.parametrize(
    ("options", "asked"),
    [({"average_buffers": True}, "average_decay="), ({"average_decay": 0.5}, "average_buffers=")],
)
def test_what_a_plain_copy_does_not_show_is_asked_for(options, asked):
    loop = Loop(copy.deepcopy, by_hand("averaged")).train(0, 2)
    with pytest.raises(ValueError, match=asked):
        port.resume(loop.matched(), loop.optimizer, average=loop.average, **options)


def test_linen_passes_its_variables_for_the_buffers():
    loop = Loop(*of_torch(use_buffers=True)).train(0, 1)
    variables = {
        "params": {
            "0": {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)},
            "1": {"scale": jnp.ones(2), "bias": jnp.ones(2)},
        },
        "batch_stats": {"1": {"mean": jnp.zeros(2), "var": jnp.zeros(2)}},
    }
    tx, state, variables = port.resume(
        port.match(loop.model, variables), loop.optimizer, average=loop.average
    )
    params = variables["params"]
    with pytest.raises(ValueError, match=r"1.running_mean.*variables="):
        tx.update(params, state, params)
    _, state = tx.update(params, state, params, variables=jax.tree.map(lambda x: x + 4, variables))
    assert_close(state[2].buffers["batch_stats"]["1"]["mean"], loop.model[1].running_mean + 1)


def test_a_float32_average_of_half_precision_weights_keeps_its_digits():
    model = torch.nn.Linear(3, 2, bias=False).bfloat16()
    average = copy.deepcopy(model).float()
    torch.nn.init.constant_(average.weight, 1 + 2**-20)
    mapping = port.match(model, {"kernel": jnp.zeros((3, 2), jnp.bfloat16)})
    _, state, _ = port.resume(
        mapping, torch.optim.SGD(model.parameters()), average=average, average_decay=0.5
    )
    assert (optim.averaged_params(state)["kernel"] == 1 + 2**-20).all()


def test_one_scaler_for_two_optimizers_is_refused_until_the_loop_shares_it():
    first, second = ({"w": torch.ones(1, requires_grad=True)} for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", 8.0)
    for _ in range(2):
        port.from_torch(torch.optim.SGD(first.values()), first, scaler=scaler)
    with pytest.raises(ValueError, match="share_loss_scale"):
        port.from_torch(torch.optim.SGD(second.values()), second, scaler=scaler)
    _, state, _ = port.from_torch(torch.optim.SGD(second.values()), second, scaler=scaler, shared_scaler=True)
    assert optim.loss_scale(state) == 8


def test_a_scaler_may_serve_a_new_run_once_the_old_one_is_gone():
    scaler = torch.amp.GradScaler("cpu", 8.0)

    def resumed():
        named = {"w": torch.ones(1, requires_grad=True)}
        return port.from_torch(torch.optim.SGD(named.values()), named, scaler=scaler)[1]

    resumed()
    gc.collect()
    assert optim.loss_scale(resumed()) == 8


def test_an_average_in_another_phase_is_asked_about_and_then_follows_it():
    make, _ = of_torch()

    def update(average, model, step):
        if step % 3 == 1:
            average.update_parameters(model)

    with pytest.raises(ValueError, match="pass average_every="):
        assert_goes_there_and_back(make, update)
    with pytest.raises(ValueError, match="steps_since_average="):
        assert_goes_there_and_back(make, update, average_every=3)
    assert_goes_there_and_back(make, update, average_every=3, steps_since_average=1)
