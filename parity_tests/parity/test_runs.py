"""`watch` changes nothing, and `check_run` holds the user's own step to what it saw."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn

import jaxgrad
from benchmarks import random_loops
from jaxgrad import optim, parity, port, schedules
from parity_tests.helpers import assert_equal, normal

pytestmark = pytest.mark.usefixtures("float32")
DATA = normal(0, (5, 2, 16, 6), "float32")  # Steps, micro-batches, rows, features.


def build(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3), nn.Dropout(dropout)
    )
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(6, 12, rngs=rngs),
        jaxgrad.nn.BatchNorm(12, rngs=rngs),
        jax.nn.relu,
        nnx.Linear(12, 3, rngs=rngs),
    )
    return port.match(model, net)


def train(model, overflow_at=None, after_step=lambda: None, fused=None):
    """With accumulation, clipping, a loss scaler, evaluation, and a scheduler that steps once per epoch."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler("cpu")
    for step, batch in enumerate(torch.tensor(DATA), 1):
        for x in batch:
            scaler.scale(model(x).square().mean() * (np.inf if step == overflow_at else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 50.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after_step()
        if step == 3:
            scheduler.step()
            with torch.no_grad():
                model.eval()(batch[0])
            model.train()


def watched(mapping, **options):
    with parity.watch(mapping.torch_model) as run:
        train(mapping.torch_model, **options)
    return run


def check(run, mapping, rate=1e-2, epoch=3, make=optim.adamw, max_norm=50.0, reduce=sum, **options):
    @nnx.jit
    def step(net, optimizer, calls):
        optimizer.update(net, nnx.grad(lambda net: reduce([(net(x) ** 2).mean() for (x,), _ in calls]))(net))

    schedule = schedules.per_epoch(schedules.step_lr(rate, 1, 0.5), epoch)
    tx = optax.chain(optim.clip_grad_norm(max_norm), make(schedule, **{"weight_decay": 0.01} | options))
    return parity.check_run(
        run, mapping, nnx.Optimizer(getattr(mapping, "flax_model", mapping), tx, wrt=nnx.Param), step
    )


def test_watching_changes_no_number_and_leaves_no_hook():
    seen, unseen = build(0.5), build(0.5)
    torch.manual_seed(1)
    run = watched(seen)
    torch.manual_seed(1)
    train(unseen.torch_model)
    assert_equal(seen.torch_model.state_dict(), unseen.torch_model.state_dict())
    assert_equal([[x for (x,), _ in calls] for calls in run.inputs], [list(batch) for batch in DATA[:4]])
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in seen.torch_model.modules())
    assert not seen.torch_model[0].weight._post_accumulate_grad_hooks
    assert check(run, seen).failures[0].label == "step 1, 4: dropout"  # The port has none.


@pytest.fixture(scope="module")
def seen():
    with jax.enable_x64(False):
        return watched(mapping := build()), mapping


@pytest.mark.sampled(1)
@pytest.mark.parametrize("make", [optim.adamw, optax.adamw])
def test_a_right_step_passes_and_the_users_model_stays_as_it_was(make, seen):
    before = jax.tree.leaves(nnx.state(seen[1].flax_model))
    report = check(*seen, make=make)
    assert report.verdict == "pass", report
    assert all("which no watched step has reached" in line for line in report.unchecked), report
    compared = {
        finding.what for finding in report.findings if finding.name == "0.bias"
    }  # Its gradient cancels.
    assert compared - {"step"} == {"update", "exp_avg", "exp_avg_sq"}
    assert {finding.question for finding in report.findings} <= {"formula", "precision"}
    assert_equal(nnx.state(seen[1].flax_model), before)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("wrong", "step", "said"),
    [
        ({"reduce": lambda losses: sum(losses) / 2}, 1, "one side sums them"),
        (
            {"reduce": lambda losses: sum(losses) * 1.01, "make": optax.adamw},
            1,
            "gradient is torch's times 1.01",
        ),
        ({"max_norm": 0.1}, 1, "clipping in the port"),
        ({"rate": 1.001e-2}, 1, "times 1.001: another learning rate."),
        ({"weight_decay": 0.0}, 1, "less weight decay"),
        ({"epoch": 2}, 3, "times 0.5: another learning rate"),
    ],
)
def test_a_wrong_step_fails_with_its_cause(wrong, step, said, seen):
    report = check(*seen, **wrong)
    assert {failure.step for failure in report.failures} == {step} and said in str(report.failures[0]), report


@pytest.mark.sampled(1)
@pytest.mark.versions
@pytest.mark.parametrize("fused", [None, True])
def test_a_step_that_the_scaler_skips(fused):
    run = watched(mapping := build(), overflow_at=2, fused=fused)
    report = check(run, mapping, epoch=2)
    assert report.ok and "step 2, which torch skipped" in report.unchecked, report


@pytest.mark.slow
def test_what_the_loop_does_after_the_step_counts():
    mapping = build()
    run = watched(mapping, after_step=lambda: mapping.torch_model[3].weight.data.clamp_(-0.2, 0.2))
    assert [failure.label for failure in check(run, mapping).failures] == ["step 1, 3.weight: update"]


@pytest.mark.slow
def test_a_saved_run_needs_only_the_jax_model(seen, tmp_path):
    run, mapping = seen
    run.save(tmp_path / "bare")
    with pytest.raises(TypeError, match=r"run\.save\(path, mapping\)"):
        check(tmp_path / "bare", mapping.flax_model)
    run.save(tmp_path / "whole", mapping)
    check(tmp_path / "whole", mapping.flax_model).assert_ok()
    assert check(tmp_path / "whole", mapping.flax_model, 2e-2).verdict == "fail"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("dtype", "rate", "verdict"), [("float32", 0.1, "pass"), ("bfloat16", 1e-5, "pass")])
def test_linen_with_its_own_batches(dtype, rate, verdict):
    torch.manual_seed(0)
    model, dense, data = (
        nn.Linear(6, 3).to(getattr(torch, dtype)),
        linen.Dense(3, param_dtype=dtype),
        DATA[:, 0].astype(dtype),
    )
    mapping, tx = port.match(model, dense.init(jax.random.key(0), data[0])), optax.sgd(rate)
    with parity.watch(model, 2) as run:
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for x in torch.tensor(DATA[:, 0]).to(model.weight.dtype):
            optimizer.step(lambda x=x: (optimizer.zero_grad(), model(x).square().mean().backward()))

    def step(variables, state, x):
        updates, state = tx.update(jax.grad(lambda v: jnp.mean(dense.apply(v, x) ** 2))(variables), state)
        return optax.apply_updates(variables, updates), state

    assert (
        parity.check_run(
            run, mapping, tx.init(mapping.flax_model), jax.jit(step, donate_argnums=0), data
        ).verdict
        == verdict
    )
    with pytest.raises(ValueError, match="batches has 1 entries"):
        parity.check_run(run, mapping, tx.init(mapping.flax_model), step, data[:1])
    with pytest.raises(TypeError, match="train_step must return"):
        parity.check_run(run, mapping, (), lambda *_: None, data)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("row", random_loops.ROWS, ids=lambda row: f"{row.loop.__name__}-{row.fault}")
def test_loops_with_their_randomness_on(row):
    report = row.loop(1)(row.fault)
    assert random_loops.is_judged_rightly(row, report), report


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.5, "fail")])
@pytest.mark.parametrize("is_own_clipping", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_clipping_hides_no_factor(factor, verdict, is_own_clipping):
    model = nn.Linear(6, 3)
    mapping = port.match(model, nnx.Linear(6, 3, rngs=nnx.Rngs(0)))
    with parity.watch(model, 1) as run:
        for x in torch.tensor(DATA[0]):
            model(x).square().mean().backward()
        if is_own_clipping:
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            for p in model.parameters():
                p.grad *= 0.01 / norm
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        torch.optim.Adam(model.parameters()).step()

    def step(net, optimizer, calls):
        optimizer.update(net, nnx.grad(lambda n: factor * sum((n(x) ** 2).mean() for (x,), _ in calls))(net))

    clip = optax.clip_by_global_norm(0.01) if is_own_clipping else optim.clip_grad_norm(0.01)
    optimizer = nnx.Optimizer(mapping.flax_model, optax.chain(clip, optim.adam()), wrt=nnx.Param)
    report = parity.check_run(run, mapping, optimizer, step)
    assert report.verdict == verdict, report


@pytest.mark.slow
def test_optaxs_eps_is_worked_out_from_its_step(seen):
    assert "eps=0.001" in str(check(*seen, make=optax.adamw, eps=1e-3))


def test_a_run_without_steps_is_refused():
    mapping = build()
    with parity.watch(mapping) as run:
        mapping.torch_model(torch.ones(2, 6))
    with pytest.raises(ValueError, match="run has no steps"):
        check(run, mapping)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
@pytest.mark.parametrize(("rate", "ok"), [(1e-2, True), (1.001e-2, False)])
def test_a_port_is_not_blamed_for_the_digits_that_torchs_gelu_loses(name, rate, ok):
    """Far below zero torch's `1 + erf` cancels, and the optimizer scales those tiny gradients up."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 256), nn.GELU(), nn.Linear(256, 3))
    model[0].weight.data.mul_(0.1)
    model[0].bias.data[:24] = torch.linspace(-5.4, -4.8, 24)
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(6, 256, rngs=rngs), lambda x: jax.nn.gelu(x, False), nnx.Linear(256, 3, rngs=rngs)
    )
    with parity.watch(model, 2) as run:
        optimizer = getattr(torch.optim, name)(model.parameters(), 1e-2, weight_decay=0)
        for x in torch.tensor(DATA[:2, 0]):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    report = check(run, port.match(model, net), rate, make=getattr(optim, name.lower()), weight_decay=0)
    assert report.verdict == ("pass" if ok else "fail"), report
