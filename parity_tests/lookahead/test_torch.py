"""torch_ref's previews against the real step, jaxgrad and hypnettorch, and `unroll` against higher."""

import copy

import higher
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypnettorch.utils import optim_step as original

import jaxgrad
import torch_ref
from jaxgrad import optim
from parity_tests.helpers import TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.lookahead.test_jax import batches, regression
from parity_tests.optim.cases import BY_NAME, gradients, ids, run
from parity_tests.torch_helpers import default_float64, tensor

CASES = [BY_NAME[name] for name in ("sgd", "adam", "adamw", "rmsprop", "adagrad", "rprop")]


def warmed_up(case, options, steps):
    """An optimizer after `steps` steps, with the next gradients in place."""
    params = case.params()
    grads, leaves = gradients(params, steps + 1), [tensor(p, True) for p in params.values()]
    optimizer = getattr(torch.optim, case.torch_name)(leaves, **options)
    for t in range(steps + 1):
        for leaf, grad in zip(leaves, grads.values(), strict=True):
            leaf.grad = tensor(grad[t])
        if t < steps:
            optimizer.step()
    return optimizer, leaves, params, grads


@pytest.mark.sampled(30)
@pytest.mark.parametrize(("case", "options"), [(c, o) for c in CASES for o in c.grid], ids=ids)
def test_a_preview_is_the_step_then_taken_and_changes_nothing(case, options):
    params = case.params() | {"z": normal(7, 3, "complex128")}
    grads, leaves = gradients(params, 4), [tensor(p / 100, True) for p in params.values()]
    groups = [{"params": leaves[2:], "lr": 0.05}, {"params": leaves[:2]}]
    optimizer = getattr(torch.optim, case.torch_name)(groups, **options | {"lr": 0.1})
    for t in range(4):
        for i, (leaf, grad) in enumerate(zip(leaves, grads.values(), strict=True)):
            leaf.grad = None if (t, i) in ((0, 1), (2, 0)) else tensor(grad[t])
        stepped = [leaf for leaf in leaves[2:] + leaves[:2] if leaf.grad is not None]

        def snapshot(stepped=stepped):
            return copy.deepcopy((optimizer.state_dict()["state"], [(p.data, p.grad) for p in stepped]))

        before = snapshot()
        previews = [
            torch_ref.calc_delta_theta(optimizer, False, detach_dt=detach) for detach in (True, False)
        ]
        assert before[0].keys() == snapshot()[0].keys()
        assert_equal(snapshot(), before)
        assert not any(change.requires_grad for change in previews[0])
        optimizer.step()
        taken = [leaf - old for leaf, (old, _) in zip(stepped, before[1], strict=True)]
        assert_close(previews, [taken, taken], TRAJECTORY["float64"])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("case", CASES, ids=ids)
def test_derivatives_equal_jaxgrads(case, steps):
    """By gradients, parameters and the rate; on the first step with a zero among the gradients."""
    options = case.full | ({"weight_decay": 0} if not steps and case.name != "rprop" else {})
    optimizer, leaves, params, grads = warmed_up(case, options | {"lr": 0.01}, steps)
    now = {name: g[-1].copy() for name, g in grads.items()}
    now["a"][0, 0] *= bool(steps)
    for leaf, grad in zip(leaves, now.values(), strict=True):
        leaf.grad = tensor(grad, True)
    lr = optimizer.param_groups[0]["lr"] = tensor(0.01, True)
    total = sum(
        change.sin().sum() for change in torch_ref.calc_delta_theta(optimizer, False, detach_dt=False)
    )
    expected = torch.autograd.grad(
        total, [*(leaf.grad for leaf in leaves), *leaves, lr], materialize_grads=True
    )
    params, state = run(case.make(**options, lr=0.01), params, {name: g[:-1] for name, g in grads.items()})

    def ours(now, params, lr):
        changes = jaxgrad.calc_delta_theta(case.make(**options, lr=lr), now, state, params, detach_dt=False)
        return sum(jnp.sin(change).sum() for change in changes.values())

    actual = jax.tree.leaves(jax.jit(jax.grad(ours, (0, 1, 2)))(now, params, 0.01))
    flat = [np.concatenate([np.ravel(x) for x in side]) for side in (actual, expected)]
    assert np.isfinite(flat[1]).all()
    # On the first step a normalised gradient's slope is a difference of terms up to 1e5 times as large.
    np.testing.assert_allclose(*flat, rtol=1e-9, atol=1e-11)


def test_gradcheck_in_state_and_betas():
    optimizer, leaves, _, _ = warmed_up(BY_NAME["adam"], BY_NAME["adam"].full, 3)
    state = optimizer.state[leaves[2]]
    for name in ("exp_avg_sq", "max_exp_avg_sq"):
        state[name] += 0.1

    def preview(mean, square, beta1, beta2, eps, decay):
        state.update(exp_avg=mean, exp_avg_sq=square)
        optimizer.param_groups[0].update(betas=(beta1, beta2), eps=eps, weight_decay=decay)
        return torch_ref.adam_step(optimizer, detach_dp=False)[2]

    inputs = [state["exp_avg"].clone(), state["exp_avg_sq"].clone(), *map(tensor, (0.7, 0.9, 1e-3, 0.0))]
    assert torch.autograd.gradcheck(preview, [x.requires_grad_() for x in inputs])


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("rmsprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.1}),
        ("adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "eps": 1e-3}),
    ],
)
def test_against_hypnettorch(name, options):
    optimizer, _, params, grads = warmed_up(BY_NAME[name], options, 3)
    expected = original.calc_delta_theta(optimizer, False)
    assert_close(
        getattr(torch_ref, f"{name}_step")(optimizer, **({"legacy": True} if name == "adam" else {})),
        expected,
    )
    assert_close(
        torch_ref.calc_delta_theta(optimizer, True, 0.3), original.calc_delta_theta(optimizer, True, 0.3)
    )
    tx = getattr(optim, name)(**options)
    params, state = run(tx, params, {key: g[:-1] for key, g in grads.items()})
    tx = optim.legacy_adam(eps=1e-3, amsgrad=True) if name == "adam" else tx
    assert_close(
        jaxgrad.calc_delta_theta(tx, {key: g[-1] for key, g in grads.items()}, state, params), expected
    )


def test_sparse_gradients_and_bad_input():
    p = torch.ones(3, requires_grad=True)
    p.grad = torch.tensor([0.0, 2.0, 0.0]).to_sparse()
    assert_close(torch_ref.adagrad_step(torch.optim.Adagrad([p], 0.5, eps=1e-30))[0], [0, -0.5, 0])
    for call, error, message in [
        (lambda: torch_ref.adam_step(torch.optim.Adam([p])), ValueError, r"\['params'\]\[0\] has a sparse"),
        (lambda: torch_ref.adam_step(torch.optim.SGD([p])), TypeError, "got SGD"),
        (lambda: torch_ref.calc_delta_theta(torch.optim.LBFGS([p]), False), NotImplementedError, "closure"),
        (lambda: torch_ref.calc_delta_theta(torch.optim.SGD([p]), True), ValueError, "needs lr"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "options"),
    [("sgd", {"momentum": 0.9, "nesterov": True}), ("adagrad", {"lr_decay": 0.1}), ("adadelta", {})],
)
@default_float64()
def test_unroll_against_higher(name, options):
    start, data = normal(2, (3, 2)), batches(6)
    w, lr = tensor(start, True), tensor(0.1, True)
    inner = higher.get_diff_optim(
        getattr(torch.optim, BY_NAME[name].torch_name)([w], 0.1, **options), [w], override={"lr": [lr]}
    )
    current = w
    for x, y in zip(*map(tensor, data), strict=True):
        (current,) = inner.step(((x @ current).tanh() - y).square().mean(), [current])

    def outer(params, lr):
        tx = getattr(optim, name)(lr, **options)
        return jnp.sum(jaxgrad.unroll(tx, regression, params, tx.init(params), data)[0]["w"] ** 2)

    assert_close(
        jax.grad(outer, (0, 1))({"w": start}, 0.1),
        torch.autograd.grad(current.square().sum(), (w, lr)),
        TRAJECTORY["float64"],
    )
