"""Rules of the user's own, and the helpers around an optimizer, against lion-pytorch and torch."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lion_pytorch
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import swa_utils

from jaxgrad import optim, port, schedules
from parity_tests.helpers import MUON, TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.optim.cases import BY_NAME, displacement, gradients, run
from parity_tests.optim.live import run_torch
from parity_tests.torch_helpers import tensor


class Hyper(NamedTuple):
    lr: float
    beta1: float = 0.9
    beta2: float = 0.99


def lion_step(h, leaf):
    direction = jnp.sign(leaf.lerp("exp_avg", leaf.grad, 1 - h.beta1))
    return -h.lr * direction, {"exp_avg": leaf.lerp("exp_avg", leaf.grad, 1 - h.beta2)}


LION = optim.Rule("lion", Hyper, lion_step, {"exp_avg": optim.Slot()}, decay="decoupled", torch_step=None)


def lion(lr, betas, weight_decay, **options):
    return optim.from_rule(LION, lr=lr, beta1=betas[0], beta2=betas[1], weight_decay=weight_decay, **options)


class Lion(lion_pytorch.Lion):
    """Only this file registers it."""


def test_lion_goes_to_jax_and_back():
    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 3).double()
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
        optimizer = Lion(groups, 0.01, weight_decay=0.3)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(model, optimizer, scheduler, steps):
        for t in steps:
            optimizer.zero_grad()
            model(tensor(normal(t, (4, 3)))).sin().sum().backward()
            optimizer.step()
            scheduler.step()

    whole, interrupted = start(), start()
    train(*whole, range(15))
    train(*interrupted, range(5))
    net = nnx.Linear(3, 3, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    mapping = port.match(interrupted[0], net)
    with pytest.raises(NotImplementedError, match="register_optimizer"):
        port.resume(mapping, *interrupted[1:])
    port.register_optimizer(Lion, lion)
    optimizer = port.resume(mapping, *interrupted[1:], steps_per_epoch=1, foreach=True)
    for t in range(5, 10):
        optimizer.update(net, nnx.grad(lambda net, t=t: jnp.sin(net(normal(t, (4, 3)))).sum())(net))
    port.hand_back(mapping, optimizer, *interrupted[1:])
    assert list(interrupted[1].state[interrupted[0].bias]) == ["exp_avg"]
    train(*interrupted, range(10, 15))
    assert_close(list(interrupted[0].parameters()), list(whole[0].parameters()), TRAJECTORY["float64"])


@pytest.mark.parametrize("foreach", [False, True])
def test_a_rule_sees_each_parameters_own_step(foreach):
    tx = optim.from_rule(
        dataclasses.replace(LION, step=lambda h, leaf: (leaf.step * leaf.grad, dict(leaf.state))),
        lr=1,
        foreach=foreach,
    )
    params = [jnp.ones(2)] * 2
    _, state = tx.update(params, tx.init(params), active=[True, False])
    assert_equal(tx.update(params, state)[0], [np.full(2, 2), np.full(2, 1)])


def stepped(**changes):
    tx = optim.from_rule(dataclasses.replace(LION, **changes), lr=1.0)
    return tx.update(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.from_rule(LION), "needs a value for lr"),
        (lambda: optim.from_rule(LION, lr=1, beta=2), "no hyperparameter 'beta'"),
        (lambda: optim.from_rule(LION, lr=-1), "lr must be"),
        (lambda: optim.from_rule(lion_step, lr=1), "optim.Rule"),
        (lambda: stepped(hyper=dict), "NamedTuple"),
        (lambda: stepped(slots=["exp_avg"]), "dict of optim.Slot"),
        (lambda: stepped(step=lambda h, leaf: leaf.grad), "the change and a dict"),
        (lambda: stepped(step=lambda h, leaf: (leaf.grad, {})), "exp_avg"),
        (lambda: stepped(step=lambda h, leaf: (leaf.grad, {"exp_avg": leaf.grad, "m": leaf.grad})), "'m'"),
        (lambda: stepped(step=lambda h, leaf: (leaf.grad.sum(), leaf.state)), "shape"),
        (lambda: stepped(step=lambda h, leaf: (leaf.param, leaf.state)), "reads_params=True"),
        (lambda: port.register_optimizer(torch.nn.Linear, lion), "torch_class"),
        (lambda: optim.current_lr(optax.adam(1.0).init(1.0)), "no optimizer"),
        (lambda: optim.averaged_params(optim.adam().init(1.0)), "holds 0"),
        (lambda: optim.ema(1.5), "decay"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_current_lr_from_inside_anything():
    params, decaying = {"a": jnp.ones(2), "b": jnp.ones(2)}, optim.adam(schedules.exponential_lr(1.0, 0.5))
    labels, plateau = {"a": "x", "b": "y"}, {"factor": 0.5, "patience": 0}
    for tx, expected in [
        (optax.chain(optim.clip_grad_norm(1.0), decaying, optim.ema()), 0.25),
        (optax.apply_if_finite(decaying, 3), 0.25),
        (optax.partition({"x": decaying, "y": optax.set_to_zero()}, labels), 0.25),
        (optax.partition({"x": decaying, "y": optim.sgd(2.0)}, labels), {"x": 0.25, "y": 2.0}),
        (optax.chain(optim.sgd(1.0), schedules.reduce_lr_on_plateau(1.0, **plateau)), 0.25),
        (schedules.reduce_lr_on_plateau(1.0, **plateau, optimizer=optim.sgd), 0.25),
    ]:
        state = tx.init(params)
        for _ in range(3):
            _, state = tx.update(params, state, params, value=1.0)
        assert jax.jit(optim.current_lr)(state) == expected
    optimizer = nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), decaying, wrt=nnx.Param)
    assert optim.current_lr(optimizer) == optim.current_lr(optimizer.opt_state) == 1


@pytest.mark.parametrize("norm_type", [2.0, 1, 0.5, 3.0, np.inf])
def test_grad_norm_is_what_torch_returns(norm_type):
    grads = [normal(0, (3, 2)), normal(1, 4), normal(2, 2, "complex128")]
    leaves = [tensor(g, True) for g in grads]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = tensor(grad)
    expected = torch.nn.utils.clip_grad_norm_(leaves, 1.0, norm_type)
    assert_close(
        optim.grad_norm([*grads, None, np.ones(2)], norm_type, active=[True] * 3 + [None, False]), expected
    )
    assert optim.grad_norm({}) == 0


@pytest.mark.parametrize(("start", "every"), [(0, 1), (5, 3)])
@pytest.mark.parametrize("decay", [None, 0.9])
def test_weight_averaging_equals_torchs(decay, start, every):
    torch.manual_seed(0)
    model, net = torch.nn.Linear(3, 2).double(), nnx.Linear(3, 2, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
    port.match(model, net).copy_weights()
    theirs, sgd = (
        swa_utils.AveragedModel(model, multi_avg_fn=decay and swa_utils.get_ema_multi_avg_fn(decay)),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    averaging = optim.ema(decay, start=start, every=every) if decay else optim.swa(start=start, every=every)
    optimizer = nnx.Optimizer(net, optax.chain(optim.sgd(0.1), averaging), wrt=nnx.Param)
    step = nnx.jit(lambda net, o, x: o.update(net, nnx.grad(lambda net: jnp.sin(net(x)).sum())(net)))
    for t in range(1, 21):
        sgd.zero_grad()
        model(tensor(normal(t, 3))).sin().sum().backward()
        sgd.step()
        if t > start and (t - start) % every == 0:
            theirs.update_parameters(model)
        step(net, optimizer, normal(t, 3))
    nnx.update(net, optim.averaged_params(optimizer))
    assert_close((net.kernel[...].T, net.bias[...]), list(theirs.parameters()), TRAJECTORY["float64"])


@pytest.mark.versions
def test_muons_unclamped_rate():
    """torch 2.14 added it. For a wide matrix it is the original step times sqrt(rows / columns)."""
    case, params = BY_NAME["muon"], {"a": normal(0, (2, 8))}
    grads, options = gradients(params, 3), {"weight_decay": 0, "adjust_lr_fn": "spectral_unclamped"}
    if torch.__version__ >= (2, 14):
        theirs, _ = run_torch(case, options, params, grads)
    else:
        theirs, _ = run_torch(case, {"weight_decay": 0, "lr": 0.5e-3}, params, grads)
    after, _ = run(optim.muon(**options), params, grads)
    assert_close(displacement(after, params), displacement(theirs, params), MUON)
