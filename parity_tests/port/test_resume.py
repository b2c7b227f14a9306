"""Stopping a torch run, continuing it in JAX, and handing it back."""

import copy
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch.optim import lr_scheduler

from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close, assert_equal, normal, to_numpy
from parity_tests.optim.cases import IN_TORCH, gradients, ids, run
from parity_tests.optim.schedule_cases import COMBINED, LR, SINGLE, in_torch
from parity_tests.port import cnn
from parity_tests.torch_helpers import default_float64, tensor


@pytest.mark.sampled(1)
@pytest.mark.parametrize("explicit", [False, True], ids=["zero-is-missing", "active"])
def test_the_cnn_continues_in_flax_from_a_file_and_returns(explicit, tmp_path):
    original = cnn.torch_run()
    cnn.train_torch(*original, cnn.batches(0, 30))
    torch.save(
        dict(zip(("model", "optimizer", "scheduler"), (x.state_dict() for x in original), strict=True)),
        tmp_path / "run.pt",
    )
    expected = cnn.train_torch(*original, cnn.batches(30, 65))

    model, torch_optimizer, scheduler = cnn.torch_run(seed=1)
    port.read_checkpoint(tmp_path / "run.pt").load_into(model, torch_optimizer, scheduler)
    mapping = cnn.matched(model)
    optimizer = port.resume(mapping, torch_optimizer, scheduler, max_norm=0.5, foreach=explicit)

    @functools.partial(nnx.jit, static_argnums=4)
    def step(model, optimizer, images, labels, rare):
        loss, grads = nnx.value_and_grad(cnn.flax_loss)(model, (images, labels, rare))
        optimizer.update(
            model, grads, active=mapping.active({"rare": rare, "unused": False}) if explicit else None
        )
        return loss

    losses = [step(mapping.flax_model, optimizer, *batch) for batch in cnn.batches(30, 60)]
    np.testing.assert_allclose(losses, expected[:30], rtol=0, atol=1e-12)
    assert optimizer.step[...] == 60

    fresh = cnn.torch_run(seed=2)
    back = port.match(
        fresh[0],
        mapping.flax_model,
        {"features.0": "conv", "features.1": "bn"},
        layouts={"fc": port.after_flatten(4)},
    )
    port.hand_back(back, optimizer, *fresh[1:])
    np.testing.assert_allclose(
        cnn.train_torch(*fresh, cnn.batches(60, 65)), expected[30:], rtol=0, atol=1e-12
    )
    assert_equal(fresh[0].unused.weight, original[0].unused.weight)
    assert fresh[0].unused.weight not in fresh[1].state
    assert fresh[0].features[1].num_batches_tracked == 65


def torch_steps(case, optimizer, named, grads, steps):
    for t in steps:
        for name, p in named.items():
            p.grad = (
                None if (name, t) == (next(iter(named)), 1) else tensor(grads[name][t]).conj().resolve_conj()
            )
            if case.name == "sparse_adam" and p.grad is not None:
                p.grad = p.grad.to_sparse(1)
        optimizer.step()


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", IN_TORCH, ids=ids)
def test_every_optimizer_there_and_back(case):
    params = case.params() | ({"z": normal(7, 3, "complex128")} if case.complex else {})
    grads = gradients(params, 8)

    def build():
        named = {name: torch.nn.Parameter(tensor(p)) for name, p in params.items()}
        leaves = list(named.values())[::-1]
        return named, getattr(torch.optim, case.torch_name)(
            [{"params": leaves[:1], "lr": 0.02}, {"params": leaves[1:]}], **case.full
        )

    with default_float64():
        named, optimizer = build()
        torch_steps(case, optimizer, named, grads, range(4))
        tx, state, start = port.from_torch(optimizer, named.items(), foreach=True)
        fresh_named, fresh = build()
        port.to_torch(state, start, fresh, fresh_named.items())
        ours, theirs = (o.state_dict()["state"] for o in (fresh, optimizer))
        assert jax.tree.map(lambda x: getattr(x, "dtype", int), ours) == jax.tree.map(
            lambda x: getattr(x, "dtype", int), theirs
        )
        assert_equal((ours, fresh_named), (theirs, named))
        torch_steps(case, optimizer, named, grads, range(4, 8))
    after, _ = run(tx, start, {name: g[4:] for name, g in grads.items()}, state)
    assert_close(
        {n: after[n] - start[n] for n in start},
        {n: to_numpy(named[n]) - start[n] for n in start},
        case.tolerance(),
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["Adafactor", "Muon", "Adam", "SGD"])
def test_rules_that_see_whole_weights_through_a_change_of_layout(name):
    attention = torch.nn.MultiheadAttention(4, 2, bias=False).double()
    model = torch.nn.ModuleDict({"attention": attention, "wide": torch.nn.Linear(2, 7, bias=False).double()})
    made = {"use_bias": False, "param_dtype": jnp.float64, "rngs": nnx.Rngs(0)}
    twin = nnx.Dict(
        attention=nnx.MultiHeadAttention(2, 4, decode=False, **made), wide=nnx.Linear(2, 7, **made)
    )
    named, case = dict(model.named_parameters()), next(c for c in IN_TORCH if c.torch_name == name)
    torch_optimizer = getattr(torch.optim, name)([{"params": [p]} for p in named.values()], lr=0.1)
    grads = gradients({key: to_numpy(p) for key, p in named.items()}, 4)
    torch_steps(case, torch_optimizer, named, grads, range(3))
    mapping, before = port.match(model, twin), copy.deepcopy(model.state_dict())
    optimizer = port.resume(mapping, torch_optimizer)
    as_flax = port.match(model, nnx.clone(twin)).copy_weights({key: tensor(g[3]) for key, g in grads.items()})
    optimizer.update(twin, nnx.state(as_flax, nnx.Param))
    torch_steps(case, torch_optimizer, named, grads, [3])
    expected = [named[key] - p for key, p in before.items()]
    port.hand_back(mapping, optimizer, torch_optimizer)
    assert_close([named[key] - p for key, p in before.items()], expected, case.tolerance())


def assert_rates_continue(make_scheduler, taken=9, per_epoch=1, name="SGD", **options):
    p = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = getattr(torch.optim, name)([p], LR, momentum=0.5)
    scheduler = make_scheduler(optimizer)

    def steps(times):
        for t in times:
            p.grad = torch.ones_like(p)
            optimizer.step()
            if (t + 1) % per_epoch == 0:
                scheduler.step()

    steps(range(taken))
    tx, state, params = port.from_torch(
        optimizer, [("p", p)], scheduler, **{"steps_per_epoch": per_epoch} | options
    )
    steps(range(taken, 40))
    assert_close(run(tx, params, {"p": np.ones((40 - taken, 1))}, state)[0]["p"], p, TRAJECTORY["float64"])


@pytest.mark.versions
@pytest.mark.sampled(2)
@pytest.mark.parametrize("row", SINGLE + COMBINED, ids=lambda row: row[0])
def test_every_scheduler_continues(row):
    assert_rates_continue(lambda optimizer: in_torch(lr_scheduler, optimizer, *row))


class Custom(lr_scheduler.StepLR):
    def get_lr(self):
        return [rate / (1 + self.last_epoch) for rate in self.base_lrs]


@pytest.mark.parametrize(
    "make", [lambda o: Custom(o, 3), lambda o: lr_scheduler.LambdaLR(o, lambda t: max(0.1, math.cos(t)))]
)
def test_other_schedulers_are_tabulated(make):
    with pytest.raises(ValueError, match="total_steps"):
        assert_rates_continue(make)
    assert_rates_continue(make, total_steps=40)


@pytest.mark.parametrize("taken", [8, 10], ids=["at-its-end", "within-one"])
def test_a_scheduler_that_steps_once_per_epoch(taken):
    check = functools.partial(
        assert_rates_continue, lambda o: lr_scheduler.ExponentialLR(o, 0.5), taken, 4, steps_per_epoch=4
    )
    check("RMSprop")
    check("SGD", steps_into_epoch=taken % 4)
    check("SGD", steps_taken=taken)
    with pytest.raises(ValueError, match=r"counts no steps.*steps_into_epoch="):
        check("SGD")
    with pytest.raises(ValueError, match="steps_into_epoch must be below"):
        check("SGD", steps_into_epoch=4)


def test_reduce_on_plateau_there_and_back():
    def build():
        p = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.Adam([p], 0.1)
        return p, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, cooldown=1)

    (p, optimizer, scheduler), fresh = build(), build()
    for t in range(12):
        if t == 4:
            tx, state, params = port.from_torch(optimizer, [("p", p)], scheduler)
        if t >= 4:
            updates, state = tx.update({"p": jnp.ones(1)}, state, params, value=1.0)
            params = optax.apply_updates(params, updates)
        p.grad = torch.ones_like(p)
        optimizer.step()
        scheduler.step(1.0)
    port.to_torch(state, params, fresh[1], [("p", fresh[0])], fresh[2])
    assert_close(fresh[0], p)
    assert fresh[2].state_dict() == scheduler.state_dict()


def test_linen():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).double()
    module = linen.Sequential(
        [linen.Dense(4, param_dtype=float), jnp.tanh, linen.Dense(2, param_dtype=float)]
    )
    x, torch_optimizer = normal(0, (5, 3)), torch.optim.RMSprop(model[2].parameters(), momentum=0.5)

    def torch_step():
        model.zero_grad()
        model(tensor(x)).square().sum().backward()
        torch_optimizer.step()

    torch_step()
    mapping = port.match(model, module.init(jax.random.key(0), x))
    tx, state, variables = port.resume(mapping, torch_optimizer)
    grads = jax.grad(lambda params: jnp.sum(module.apply({"params": params}, x) ** 2))(variables["params"])
    updates, state = tx.update(grads, state, variables["params"])
    mapping.flax_model = {"params": optax.apply_updates(variables["params"], updates)}
    assert optim.named_state(state, variables["params"])["step"]["layers_2"]["kernel"] == 2
    torch_step()
    expected = copy.deepcopy((model.state_dict(), torch_optimizer.state_dict()["state"]))
    port.hand_back(mapping, state, torch_optimizer)
    assert_close((model.state_dict(), torch_optimizer.state_dict()["state"]), expected)


@pytest.mark.versions
def test_what_would_go_silently_wrong_is_refused():
    layer = torch.nn.Linear(2, 2).double()
    named, adam = list(layer.named_parameters()), torch.optim.Adam(layer.parameters())

    class Changed(torch.optim.Adam):
        def step(self):
            pass

    for optimizer in (torch.optim.LBFGS(layer.parameters()), Changed(layer.parameters())):
        with pytest.raises(NotImplementedError, match=type(optimizer).__name__):
            port.from_torch(optimizer, named)
    with pytest.raises(ValueError, match=r"\['params'\]\[1\]"):
        port.from_torch(adam, named[:1])
    with pytest.raises(TypeError, match="max_nrom"):
        port.from_torch(adam, named, max_nrom=1)
    with pytest.raises(TypeError, match="jax_enable_x64"), jax.enable_x64(False):
        port.from_torch(adam, named)
    scheduler = lr_scheduler.StepLR(adam, 2)
    with pytest.raises(ValueError, match="left behind"):
        port.from_torch(adam, named)
    layer(torch.ones(2).double()).sum().backward()
    adam.step()
    with pytest.raises(ValueError, match="steps_per_epoch"):
        port.from_torch(adam, named, scheduler)
    _, state, params = port.from_torch(adam, named, scheduler, steps_per_epoch=1)
    scheduler.step()
    with pytest.raises(ValueError, match="ahead of the state"):
        port.to_torch(state, jax.tree.map(jnp.zeros_like, params), adam, named, scheduler)
    assert layer.weight.all()
    adam.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="set by hand"):
        port.from_torch(adam, named, scheduler)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("of_gradients", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_an_update_has_its_gradients_dtype(name, of_gradients):
    """With a frozen part in a fused leaf, a leaf in no group, and all that can be around the optimizer."""
    model = torch.nn.ModuleDict({key: torch.nn.Linear(2, 2, bias=False) for key in "abc"}).bfloat16()
    model.a.requires_grad_(False)
    tree = {key: {"kernel": jnp.zeros((2, n), jnp.bfloat16)} for key, n in (("ab", 4), ("c", 2))}
    around = {"scaler": torch.amp.GradScaler("cpu", 2.0), "average": copy.deepcopy(model).float()}
    tx, state, params = port.resume(
        port.match(model, tree, {("a", "b"): "ab"}),
        getattr(torch.optim, name)(model.b.parameters()),
        max_norm=1.0,
        average_decay=0.5,
        **around,
    )
    grads = jax.tree.map(lambda p: p.astype(of_gradients), params)
    updates, later = jax.eval_shape(tx.update, grads, state, params)
    assert {update.dtype for update in jax.tree.leaves(updates)} == {jnp.dtype(of_gradients)}
    assert [x.dtype for x in jax.tree.leaves(later)] == [x.dtype for x in jax.tree.leaves(state)]
