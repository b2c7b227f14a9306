"""Previews of optimizers that have no formula here, against their real steps and finite differences."""

import copy
import math
import random

import jax
import jax.numpy as jnp
import lion_pytorch
import numpy as np
import pytest
import schedulefree
import torch

import jaxgrad
import torch_ref
from parity_tests.helpers import MUON, OP, assert_close, assert_equal
from parity_tests.lookahead.previews import check_derivative, check_value, warmed_up
from parity_tests.optim.cases import IN_TORCH, gradients, ids, run
from parity_tests.torch_helpers import default_float64, tensor


class Custom(torch.optim.Optimizer):
    """Applies `change(p, grad, state, optimizer)` to each parameter."""

    def __init__(self, params, change):
        super().__init__(params, {"lr": 0.1, "total": torch.zeros(())})
        self.change, self.calls, self.generator = change, 0, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["total"] += 1
            for p in group["params"]:
                self.change(p, p.grad, self.state[p], self)


def custom(change):
    return lambda params: Custom(params, change)


def noisy(p, g, state, o):
    noise = torch.randn_like(p) + torch.randn((), generator=o.generator) + random.random()
    p.sub_(g * (noise + np.random.rand()) * o.calls * o.param_groups[0]["total"])  # noqa: NPY002


def old_style(p, g, state, o):
    state.setdefault("history", []).append(g.data.clone())
    g.data.mul_(2)
    p.grad = g * g
    p.data = p.data - sum(state["history"]) * p.grad / max(0.1, g.norm().item())


def compiled_sine(x):
    """As an extension module would, it computes where no mode sees it."""
    with torch._C.DisableTorchFunction():
        return x.sin()


class SignSGD(torch.optim.SGD):
    calls = 0

    def __init__(self, params, lr):
        super().__init__(params, lr)
        SignSGD.calls = 0

    @torch.no_grad()
    def step(self):
        SignSGD.calls += 1
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * self.calls * p.grad.tanh()


def hooked(params):
    optimizer, average, calls = torch.optim.AdamW(params, 0.1), torch.zeros_like(params[0]), [0]

    def before(*_):
        calls[0] += 1
        torch.nn.utils.clip_grad_norm_(params, 0.01 * calls[0])

    @torch.no_grad()
    def after(*_):
        average.lerp_(params[0], 0.5)
        params[0].lerp_(average, 0.1)

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    return optimizer


def patched(params):
    optimizer = torch.optim.SGD(params, 0.1)
    step = optimizer.step
    optimizer.step = lambda: (step(), step())
    return optimizer


def schedule_free(params):
    optimizer = schedulefree.AdamWScheduleFree(params, 0.1, weight_decay=0.1)
    optimizer.train()
    return optimizer


def through_a_flat_buffer(params):
    flat = torch.cat([p.detach().flatten() for p in params])
    for p, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.data = part.view_as(p)
    return Custom(params, lambda p, g, *_: flat.sub_(g.sum()))


DIFFERENTIABLE = {
    "lion": lambda params: lion_pytorch.Lion(params, 0.1, weight_decay=0.1),
    "schedule-free": schedule_free,
    "subclass": lambda params: SignSGD(params, 0.1),
    "hooks": hooked,
    "patched": patched,
    "random": custom(noisy),
    "old style": custom(old_style),
    "foreach": lambda params: torch.optim.NAdam(params, 0.1, foreach=True),
}
REFUSED = {
    "float": custom(lambda p, g, *_: p.sub_(g / math.sqrt(g.square().sum()))),
    "item into math": custom(lambda p, g, *_: p.sub_(g * math.exp(g.sum().item()))),
    "numpy": custom(lambda p, g, *_: p.sub_(torch.from_numpy(np.tanh(g.detach().numpy())))),
    "tolist": custom(lambda p, g, *_: p.sub_(torch.tensor(g.tolist()))),
    "new tensor": custom(lambda p, g, *_: p.sub_(torch.tensor([g.sum(), g.max()]).prod())),
    "bits": custom(lambda p, g, *_: p.sub_(g.view(torch.int64).view(torch.float64))),
    "compiled": custom(lambda p, g, *_: p.sub_(g + 1e-6 * compiled_sine(g))),
    "flat buffer": through_a_flat_buffer,
}


@pytest.mark.parametrize("name", DIFFERENTIABLE | REFUSED)
def test_a_preview_is_the_step_then_taken_and_changes_nothing(name):
    check_value((DIFFERENTIABLE | REFUSED)[name])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_equal_finite_differences(name):
    check_derivative(DIFFERENTIABLE[name])


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_leaves_the_graph_is_refused(name):
    optimizer, params = warmed_up(REFUSED[name], 1)
    before = copy.deepcopy(params)
    for p in params:
        p.grad.requires_grad_()
    with pytest.raises(NotImplementedError, match="cannot be differentiated exactly"):
        torch_ref.calc_delta_theta(optimizer, False, detach_dt=False)
    assert_equal(params, before)
    assert optimizer.calls == 1


@pytest.mark.versions
@pytest.mark.sampled(3)
@pytest.mark.parametrize("with_hook", [False, True])
@pytest.mark.parametrize("steps", [0, 7])
@pytest.mark.parametrize("case", IN_TORCH, ids=ids)
@default_float64()
def test_all_of_torch_optim_equals_its_step_and_jaxgrads_derivative(case, steps, with_hook):
    """By gradients, parameters and the rate. At first, one element and one whole gradient are zero."""
    options = case.full | ({"weight_decay": 0} if not steps and "weight_decay" in case.full else {})
    start = case.params()
    grads, leaves = gradients(start, steps + 1), [tensor(p, True) for p in start.values()]
    if not steps:
        grads["a"][0, 0, 0] = 0
        grads["b"][0] *= case.name in ("sparse_adam", "muon")
    optimizer = getattr(torch.optim, case.torch_name)(leaves, **options, lr=0.01)
    if with_hook and case.name != "sparse_adam":  # Its own step cannot be followed, so a hook is refused.
        optimizer.register_step_pre_hook(lambda *_: None)
    for t in range(steps + 1):
        dense = [tensor(g[t], t == steps) for g in grads.values()]
        for leaf, grad in zip(leaves, dense, strict=True):
            leaf.grad = grad.to_sparse(1) if case.name == "sparse_adam" else grad
        if t < steps:
            optimizer.step()
    lr = optimizer.param_groups[0]["lr"] = tensor(0.01, True)
    changes = torch_ref.calc_delta_theta(optimizer, False, detach_dt=False)
    total = sum(change.sin().sum() for change in changes)
    expected = torch.autograd.grad(total, [*dense, *leaves, lr], materialize_grads=True)
    optimizer.param_groups[0]["lr"], before = 0.01, [leaf.detach().clone() for leaf in leaves]
    optimizer.step()
    assert_close(changes, [new - old for new, old in zip(leaves, before, strict=True)], 1e-10)
    params, state = run(case.make(**options, lr=0.01), start, {name: g[:-1] for name, g in grads.items()})

    def ours(now, params, lr):
        changes = jaxgrad.calc_delta_theta(case.make(**options, lr=lr), now, state, params, detach_dt=False)
        return sum(jnp.sin(change).sum() for change in changes.values())

    actual = jax.jit(jax.grad(ours, (0, 1, 2)))({name: g[-1] for name, g in grads.items()}, params, 0.01)
    flat = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(side)]) for side in (actual, expected)]
    assert np.isfinite(flat[1]).all()
    if case.name == "muon":
        assert_close(*flat, MUON)
    else:
        np.testing.assert_allclose(*flat, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=ids)
def test_other_dtypes_and_kernels(options, dtype):
    torch.manual_seed(0)
    p = torch.randn(4, 3, dtype=dtype, requires_grad=True)
    p.grad = torch.randn_like(p).requires_grad_()
    optimizer = torch.optim.AdamW(
        [p], 0.1, eps=0.1, **({} if p.is_complex() and "fused" in options else options)
    )
    (formula,) = torch_ref.calc_delta_theta(optimizer, detach_dt=False)
    optimizer.register_step_post_hook(lambda *_: None)
    (change,), before = torch_ref.calc_delta_theta(optimizer, detach_dt=False), p.detach().clone()
    slopes = [torch.autograd.grad(x.real.sum(), p.grad)[0] for x in (change, formula)]
    assert_close(*slopes, OP[str(dtype).removeprefix("torch.")])
    optimizer.step()
    assert_equal(change, p - before)


def test_a_graph_that_saved_the_parameters_survives_a_preview():
    p = torch.ones(3, requires_grad=True)
    loss = (p * p).sum()
    (p.grad,) = torch.autograd.grad(loss, p, create_graph=True)
    for detach in (True, False):
        torch_ref.calc_delta_theta(torch.optim.RAdam([p]), False, detach_dt=detach)
    assert torch.autograd.grad(loss, p)[0].tolist() == [2, 2, 2]


@pytest.mark.versions
def test_a_scheduler_keeps_the_formula_and_a_global_hook_does_not():
    p = torch.full((1,), 1e8, requires_grad=True)
    p.grad = torch.ones(1)
    optimizer = torch.optim.SGD([p], 0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_ref.calc_delta_theta(optimizer, False)[0] == -0.5  # A real step would round this away.
    module = __import__("torch.optim.optimizer", fromlist=["_"])
    with module.register_optimizer_step_pre_hook(lambda *_: (p.grad.mul_(64), None)[1]):
        assert torch_ref.sgd_step(optimizer)[0] == -32
    assert p.grad == 1


def test_an_error_in_the_step_leaves_all_as_it_was():
    optimizer, params = warmed_up(custom(lambda p, g, state, o: (p.sub_(g), state.update(n=1), 1 / 0)), 0)
    before = copy.deepcopy(params)
    with pytest.raises(ZeroDivisionError):
        torch_ref.calc_delta_theta(optimizer, False)
    assert_equal(params, before)
    assert not optimizer.state and not optimizer.calls


def test_a_change_without_a_gradient_is_not_dropped():
    optimizer, params = warmed_up(custom(lambda p, *_: p.mul_(0.5)), 0)
    params[1].grad = None
    with pytest.raises(ValueError, match="number 1, which has no gradient"):
        torch_ref.calc_delta_theta(optimizer, False)
