"""`torch_ref.unroll` against real steps, `jaxgrad.unroll`, higher and finite differences."""

import copy
import random

import higher
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import jaxgrad
import torch_ref
from parity_tests.helpers import MUON, TRAJECTORY, assert_close, assert_equal, normal
from parity_tests.lookahead.test_any_optimizer import DIFFERENTIABLE, REFUSED
from parity_tests.optim.cases import IN_TORCH, ids
from parity_tests.torch_helpers import default_float64, tensor

WEIGHT = normal(0, (2, 3))
# The last feature is always 0, so its weights have a gradient of exactly 0.
DATA = normal(1, (5, 4, 3)) * [1, 1, 0]


@pytest.fixture(autouse=True)
def _float64():
    with default_float64():
        yield


def linear():
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = tensor(WEIGHT)
    return model


def loss(model, x):
    return model(x).sin().sum()


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002


def train(optimizer, model, batches, loss_fn=loss):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_fn(model, batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses)


@pytest.mark.versions
@pytest.mark.sampled(2)
@pytest.mark.parametrize(("warm_up", "first_order"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("case", IN_TORCH, ids=ids)
def test_values_and_derivatives_equal_jaxgrads(case, warm_up, first_order):
    is_sparse = case.name == "sparse_adam"
    # Without weight decay, the gradient of 0 reaches the rule as it is.
    options = case.full | ({"weight_decay": 0} if "weight_decay" in case.full and not warm_up else {})
    rows = np.array([0, 0, 1]) if warm_up else np.array([0])

    model = nn.Embedding.from_pretrained(tensor(WEIGHT), freeze=False, sparse=True) if is_sparse else linear()

    def torch_loss(model, x):
        return (x @ model(torch.tensor(rows)).T).sin().sum() if is_sparse else loss(model, x)

    def jax_loss(w, x):
        return jnp.sin(x @ (w[rows] if is_sparse else w).T).sum()

    optimizer = getattr(torch.optim, case.torch_name)(model.parameters(), lr=0.05, **options)
    if warm_up:
        train(optimizer, model, tensor(DATA[:warm_up]), torch_loss)
    lr = optimizer.param_groups[0]["lr"] = tensor(np.array(0.05), True)
    data = tensor(DATA[warm_up:], True)
    adapted, losses = torch_ref.unroll(optimizer, model, torch_loss, data, first_order)
    total = adapted["weight"].square().sum() + losses.sum()
    found = torch.autograd.grad(total, (model.weight, lr, data), materialize_grads=True)

    def both(w):
        tx = case.make(lr=0.05, **options)
        w, state, _ = jaxgrad.unroll(tx, jax_loss, w, tx.init(w), DATA[:warm_up])

        def outer(w, lr, data):
            tx = case.make(lr=lr, **options)
            w, _, losses = jaxgrad.unroll(tx, jax_loss, w, state, data, first_order=first_order)
            return jnp.sum(w**2) + losses.sum(), (w, losses)

        return jax.grad(outer, (0, 1, 2), has_aux=True)(w, 0.05, DATA[warm_up:])

    expected, values = jax.jit(both)(WEIGHT)
    assert_close((adapted["weight"], losses), values, case.tolerance())
    # With a gradient of 0, the slopes are as large as 1 / eps, and cancel.
    assert_close([x.to_dense() for x in found], list(expected), 4 * MUON if case.name == "muon" else 1e-7)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_any_optimizer_takes_its_real_steps_from_the_middle_of_a_run_and_is_put_back(name):
    def in_mid_run():
        model = linear()
        optimizer = DIFFERENTIABLE[name](list(model.parameters()))
        seed()
        train(optimizer, model, tensor(DATA[:2]))
        return optimizer, model

    optimizer, model = in_mid_run()

    def total(data):
        seed()
        return torch_ref.unroll(optimizer, model, loss, data)[0]["weight"].square().sum()

    assert torch.autograd.gradcheck(total, tensor(normal(2, (3, 1, 3)), True), fast_mode=True)
    state = [g.get_state() for g in [getattr(optimizer, "generator", None)] if g]
    seed()
    adapted, losses = torch_ref.unroll(optimizer, model, loss, iter(tensor(DATA[2:])))
    assert_equal([g.get_state() for g in [getattr(optimizer, "generator", None)] if g], state)
    seed()
    assert_close(losses, train(optimizer, model, tensor(DATA[2:])), TRAJECTORY["float64"])
    assert_close(adapted["weight"], model.weight, TRAJECTORY["float64"])


@pytest.mark.parametrize("name", REFUSED)
def test_a_step_that_autograd_cannot_follow_is_refused(name):
    model = linear()
    with pytest.raises(NotImplementedError, match="cannot be differentiated exactly"):
        torch_ref.unroll(REFUSED[name](list(model.parameters())), model, loss, tensor(normal(2, (2, 4, 3))))
    assert_equal(model.weight, WEIGHT)


# higher's Adam adds eps before the bias correction, so eps has to be negligible.
@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.SGD(p, 0.1, 0.9), lambda p: torch.optim.Adam(p, 0.1, eps=1e-14)]
)
def test_batch_norm_and_dropout_go_from_step_to_step_as_in_higher(make):
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 1))
    optimizer, data = make(model.parameters()), tensor(normal(2, (4, 16, 3)))
    before = copy.deepcopy(model.state_dict())
    seed()
    adapted, _ = torch_ref.unroll(optimizer, model, loss, data[:3])
    assert_equal(dict(model.state_dict()), dict(before))
    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    statistics = adapted["1.running_var"].clone()
    query = torch.func.functional_call(model, adapted, data[3]).sin().sum()
    found = torch.autograd.grad(query, list(model.parameters()))

    seed()
    with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (copied, inner):
        for batch in data[:3]:
            inner.step(loss(copied, batch))
        assert_close(statistics, copied._modules["1"].running_var, 1e-9)
        assert_close(found, torch.autograd.grad(loss(copied, data[3]), list(model.parameters())), 1e-9)


def test_each_call_has_new_masks_and_no_graph_is_kept_under_no_grad():
    model = nn.Sequential(nn.Linear(3, 64), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with torch.no_grad():
        results = [torch_ref.unroll(optimizer, model, loss, torch.ones(2, 3)) for _ in range(2)]
    assert len({value.item() for _, losses in results for value in losses}) == 4
    assert not results[0][0]["0.weight"].requires_grad and not results[0][1].requires_grad


@pytest.mark.parametrize("name", ["weight_decay", "momentum"])
def test_a_hyperparameter_can_be_learned_from_zero(name):
    model, value = linear(), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, **{name: value})
    adapted, _ = torch_ref.unroll(optimizer, model, loss, tensor(DATA))

    def outer(value):
        tx = jaxgrad.optim.sgd(0.1, **{name: value})
        return jaxgrad.unroll(tx, lambda w, x: jnp.sin(x @ w.T).sum(), WEIGHT, tx.init(WEIGHT), DATA)[0].sum()

    assert_close(torch.autograd.grad(adapted["weight"].sum(), value)[0], jax.grad(outer)(0.0), 1e-12)
    assert optimizer.param_groups[0][name] is value


def test_tied_frozen_and_unused_weights_attention_and_what_the_loss_closes_over():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)
    layer.linear2.weight = layer.linear1.weight
    layer.norm1.requires_grad_(False)
    layer.unused = nn.Parameter(torch.ones(1))
    optimizer, data = torch.optim.AdamW(layer.parameters(), 0.01, eps=1e-3, fused=True), torch.randn(2, 3, 4)

    def weighted(weights):
        return lambda model, x: (model(x).sin() * weights).sum()

    def total(weights):
        return torch_ref.unroll(optimizer, layer, weighted(weights), data)[0]["linear1.weight"].sum()

    assert torch.autograd.gradcheck(total, torch.rand(4, requires_grad=True), fast_mode=True)
    adapted, _ = torch_ref.unroll(optimizer, layer, weighted(1), data)
    train(optimizer, layer, data, weighted(1))
    assert_close(adapted, dict(layer.named_parameters()), 1e-9)


def test_bad_arguments_are_named():
    model = linear()
    optimizer = torch.optim.SGD([model.weight, torch.ones(1, requires_grad=True)])
    with pytest.raises(ValueError, match=r"\['params'\]\[1\] is no parameter of the model"):
        torch_ref.unroll(optimizer, model, loss, [])
    with pytest.raises(TypeError, match=r"scalar tensor, got the shape \(4, 2\)"):
        torch_ref.unroll(torch.optim.SGD(model.parameters()), model, lambda m, x: m(x), tensor(DATA))
    with pytest.raises(NotImplementedError, match="needs a closure"):
        torch_ref.unroll(torch.optim.LBFGS(model.parameters()), model, loss, [])
    assert torch_ref.unroll(torch.optim.SGD(model.parameters()), model, loss, [])[1].shape == (0,)
