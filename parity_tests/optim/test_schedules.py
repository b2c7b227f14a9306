"""Every scheduler against torch's, at every step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.optim import lr_scheduler

import jaxgrad
from jaxgrad import optim, schedules
from parity_tests.helpers import OP, TRAJECTORY, assert_close, normal
from parity_tests.optim.cases import BY_NAME, displacement, gradients, run
from parity_tests.optim.live import run_torch
from parity_tests.optim.schedule_cases import COMBINED, LR, SINGLE, STEPS, in_torch
from parity_tests.torch_helpers import default_float64, tensor


def snake(name):
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("swalr", "swa_lr")


def ours(name, *args):
    factory = getattr(schedules, snake(name))
    if name in ("SequentialLR", "ChainedScheduler"):
        return factory([ours(*part) for part in args[0]], *args[1:])
    return factory(*args) if name in ("CyclicLR", "OneCycleLR") else factory(LR, *args)


def torch_values(row, steps=STEPS):
    optimizer = torch.optim.SGD([torch.zeros(1)], LR, momentum=0.5)
    scheduler, values = in_torch(lr_scheduler, optimizer, *row), []
    for t in range(steps + 1):
        values.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        optimizer.step()
        if t < steps:
            scheduler.step()
    return np.array(values).T


@pytest.mark.versions
def test_every_torch_scheduler_has_a_row():
    assert {row[0] for row in SINGLE + COMBINED} == {*lr_scheduler.__all__, "SWALR"} - {
        "LRScheduler",
        "ReduceLROnPlateau",
    }


@pytest.mark.sampled(28)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("row", SINGLE + COMBINED, ids=lambda row: row[0])
def test_equal_at_every_step(row, dtype):
    rates, momenta = torch_values(row)
    with jax.enable_x64(dtype == "float64"):
        schedule, steps = ours(*row), jnp.arange(STEPS + 1, dtype=jnp.int32)
        actual = jax.jit(jax.vmap(schedule))(steps)
        assert_close(actual, rates, OP[dtype])
        assert_close(schedule(9), rates[9], OP[dtype])
        assert_close(
            np.full(STEPS + 1, 0.5) if schedule.momentum is None else schedule.momentum(steps),
            momenta,
            OP[dtype],
        )
    # Small rates are right too, each relative to itself.
    np.testing.assert_allclose(
        actual, rates, rtol=100 * OP[dtype], atol=1e-17 if dtype == "float64" else 1e-12
    )


def test_a_long_float32_decay_keeps_its_digits(float32):
    assert_close(schedules.exponential_lr(1.0, 0.99999)(200_000), 0.99999**200_000, OP["float32"])


LONG = {
    "warm-up and cosine": (
        "ChainedScheduler",
        [("LinearLR", 0.01, 1.0, 500), ("CosineAnnealingLR", 20_000, 1e-3)],
    ),
    "decay and cosine": (
        "ChainedScheduler",
        [("ExponentialLR", 0.99999), ("CosineAnnealingLR", 9_000, 1e-3)],
    ),
    "constant ratio": ("MultiplicativeLR", lambda t: 0.99999),
    "changing ratio": ("MultiplicativeLR", lambda t: 1 - 1 / (t + 1e5)),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", LONG)
def test_a_long_float32_recursion_keeps_its_digits(name, float32):
    steps, rates = np.arange(0, 20_001, 2_500), torch_values(LONG[name], 20_000)[0]
    schedule = ours(*LONG[name])
    inner = jax.jit(schedule)  # Transformed again after it is traced, as it is inside a training step.
    for actual in (schedule(steps), jax.vmap(inner)(steps), jax.lax.map(inner, steps)):
        assert actual.dtype == jnp.float32
        assert_close(actual, rates[steps], OP["float32"])
    exported = jax.export.export(inner, platforms=["tpu"])(jnp.int32(0))
    assert "f64" not in exported.mlir_module()


@pytest.mark.parametrize(
    "row",
    [
        ("CyclicLR", 0.01, 0.1, 20.0),
        ("CyclicLR", 0.01, 0.1, 20.3, 7.1),
        ("CyclicLR", 0.01, 0.1, 99_000_000, 2_000),
        ("CosineAnnealingLR", 13.0),
        ("CosineAnnealingLR", 130.4),
        ("OneCycleLR", 0.1, 100_000_000, None, None, 0.99),
        ("PolynomialLR", 100_000_000, 0.5),
        ("ExponentialLR", 1 - 1e-8),
    ],
    ids=str,
)
def test_float32_is_accurate_to_step_1e8(row, float32):
    scheduler = in_torch(lr_scheduler, torch.optim.SGD([torch.zeros(1)], LR, momentum=0.5), *row)
    scheduler._get_lr_called_within_step = True
    steps, expected = [0, 3, 16_777_217, 74_409_868, 99_000_777, 99_500_003, 99_999_997], []
    for scheduler.last_epoch in steps:
        expected += getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()
    assert_close(jax.jit(ours(*row))(jnp.array(steps)), expected, OP["float32"])


def test_plateau_takes_torchs_keyword_and_the_losses_of_unroll():
    tx, p = schedules.reduce_lr_on_plateau(0.1, patience=0, optimizer=optim.sgd), jnp.ones(())
    state = tx.init(p)
    for _ in range(3):
        _, state = tx.update(p, state, p, metrics=1.0)
    assert_close(state.lr, 1e-3)
    # The losses are 30, 750 and 18750, and then fall.
    assert_close(jaxgrad.unroll(tx, lambda p, _: 30 * p**2, p, tx.init(p), None, steps=2)[1].lr, 1e-2)


@pytest.mark.parametrize("anneal_strategy", ["cos", "linear"])
def test_one_cycle_stays_at_its_end_where_torch_raises(anneal_strategy):
    schedule = schedules.one_cycle_lr(1.0, 10, anneal_strategy=anneal_strategy)
    assert_close([schedule(11), schedule(1000), schedule.momentum(11)], [4e-6, 4e-6, 0.95])


@pytest.mark.parametrize("name", ["lambda_lr", "multiplicative_lr"])
def test_a_python_function_is_tabulated(name):
    def fn(t):
        return 0.5 if t % 3 else float(t + 1) / 7

    with pytest.raises(TypeError, match="total_steps"):
        getattr(schedules, name)(LR, fn)
    expected = torch_values((name.title().replace("_Lr", "LR"), fn))[0]
    schedule = getattr(schedules, name)(LR, fn, total_steps=STEPS // 2)  # The later steps call back.
    steps = jnp.arange(STEPS + 1)
    assert_close(schedule(steps), expected)
    assert_close(jax.lax.map(schedule, steps), expected)
    assert_close(jax.jit(jax.vmap(schedule))(steps), expected)


def test_a_function_without_a_later_rate_stops_the_run_unless_another_schedule_has_taken_over(float32):
    rates = [0.25, 0.5, 1.0]
    warm_up = schedules.lambda_lr(1.0, rates.__getitem__, total_steps=2)
    with pytest.raises(Exception, match="step 3, which is past total_steps=2"):
        jax.block_until_ready(jax.jit(warm_up)(3))
    with pytest.raises(ValueError, match="past total_steps=2"):
        schedules.lambda_lr(1.0, lambda t: 1 if t < 3 else np.nan, total_steps=2)(3)
    assert warm_up(-8) == rates[0]
    both = schedules.sequential_lr([warm_up, schedules.exponential_lr(1.0, 0.5)], [3])
    assert_close(jax.lax.map(both, jnp.arange(6)), [*rates, 1.0, 0.5, 0.25])


def test_a_tabulated_function_goes_on_inside_a_float64_recursion(float32):
    halving = schedules.multiplicative_lr(1.0, lambda t: 0.5 if t % 2 else 1.0, total_steps=2)
    chain = schedules.chained_scheduler([halving, schedules.cosine_annealing_lr(1.0, 8, 0.0)])
    assert_close(jax.jit(chain)(10), chain(10), 1e-6)
    assert jax.jit(halving)(5) == 0.125


CYCLES = {
    "one_cycle": lambda: schedules.one_cycle_lr(0.1, 8),
    "cyclic": lambda: schedules.cyclic_lr(0.01, 0.1, 3),
    "per_epoch": lambda: schedules.per_epoch(schedules.one_cycle_lr(0.1, 4), 2),
    "sequential": lambda: schedules.sequential_lr(
        [schedules.linear_lr(0.1), schedules.cyclic_lr(0.01, 0.1, 2)], [3]
    ),
}


@pytest.mark.versions
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop", "muon"])
@pytest.mark.parametrize("cycle", CYCLES)
def test_a_cycle_keeps_its_momentum_under_inject_hyperparams(cycle, name):
    schedule, make, params = CYCLES[cycle](), getattr(optim, name), BY_NAME[name].params()
    grads = gradients(params, 8)
    found, state = run(optax.inject_hyperparams(make)(lr=schedule), params, grads)
    expected, _ = run(make(schedule), params, grads)
    assert_close(displacement(found, params), displacement(expected, params), BY_NAME[name].tolerance())
    assert_close(state.hyperparams["lr"], schedule(7))
    plain = optax.inject_hyperparams(make)(lr=lambda count: schedule(count)).init(params)
    assert jax.tree.structure(state.hyperparams_states) == jax.tree.structure(plain.hyperparams_states)


def test_an_injected_cycle_keeps_its_momentum_inside_a_tree_of_rates():
    def make(lr):
        return optim.sgd([lr, 0.1], momentum=0.5)

    schedule, grads = CYCLES["one_cycle"](), [np.ones(8)] * 2
    found, _ = run(optax.inject_hyperparams(make)(schedule), [0.0, 0.0], grads)
    assert_close(found, run(make(schedule), [0.0, 0.0], grads)[0])


def test_a_rate_that_is_read_off_a_cycle_is_only_a_number():
    assert not optim.sgd(schedules.one_cycle_lr(0.1, 8)(2)).init(1.0).slots


@pytest.mark.parametrize("name", ["sgd", "adamw", "nadam"])
def test_one_cycle_drives_an_optimizer(name):
    case, schedule = BY_NAME[name], schedules.one_cycle_lr(0.1, 40)
    params = case.params()
    grads = gradients(params, 40)
    cycled = {"momentum": schedule.momentum} if name == "sgd" else {"betas": (schedule.momentum, 0.999)}
    theirs, _ = run_torch(case, {}, params, grads, schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.1, 40))
    after, _ = run(getattr(optim, name)(schedule, **cycled), params, grads)
    assert_close(displacement(after, params), displacement(theirs, params), TRAJECTORY["float64"])


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1, "factor": 0.5},
        {"mode": "max", "patience": 0, "cooldown": 2, "min_lr": 3e-4, "threshold": 0.3},
        {"patience": 2, "threshold_mode": "abs", "threshold": 0.2, "eps": 1e-3},
        {"mode": "max", "patience": 1, "threshold_mode": "abs", "threshold": 0.2},
    ],
)
@pytest.mark.parametrize("name", ["adamw", "asgd"])
def test_reduce_on_plateau(name, options):
    metrics, grads, start = normal(0, 60) + np.linspace(1, -1, 60), normal(1, (60, 3)), normal(2, 3)
    metrics[7] = np.nan
    if name == "adamw":
        tx = optax.chain(optim.adamw(LR), schedules.reduce_lr_on_plateau(LR, **options))
    else:
        tx = schedules.reduce_lr_on_plateau(LR, **options, optimizer=optim.asgd)
    p, state, update, leaf = start, tx.init(start), jax.jit(tx.update), tensor(start, True)
    optimizer = getattr(torch.optim, BY_NAME[name].torch_name)([leaf], LR)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    for t, (metric, grad) in enumerate(zip(metrics, grads, strict=True)):
        delta, state = update(grad, state, p, value=metric, observe=t % 2 == 1)
        p, leaf.grad = p + delta, tensor(grad)
        with default_float64():
            optimizer.step()
        if t % 2:
            scheduler.step(metric)
        assert_close((state[1] if name == "adamw" else state).lr, optimizer.param_groups[0]["lr"])
    assert optimizer.param_groups[0]["lr"] < LR
    assert_close(p - start, leaf - tensor(start), TRAJECTORY["float64"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: schedules.step_lr(-1, 2), "lr"),
        (lambda: schedules.step_lr(1, 0), "step_size"),
        (lambda: schedules.linear_lr(1, 0), "start_factor"),
        (lambda: schedules.cosine_annealing_warm_restarts(1, 2.5), "T_0"),
        (lambda: schedules.one_cycle_lr(1), "total_steps"),
        (lambda: schedules.cyclic_lr(0, 1, mode="square"), "mode"),
        (lambda: schedules.sequential_lr([abs, abs], []), "milestones"),
        (lambda: schedules.sequential_lr([abs, abs, abs], [5, 3]), r"milestones\[1\]"),
        (
            lambda: schedules.chained_scheduler([schedules.step_lr(1, 2), schedules.step_lr(2, 2)]),
            "same base rate",
        ),
        (lambda: schedules.chained_scheduler([schedules.step_lr(1, 2), abs]), r"schedulers\[1\]"),
        (lambda: schedules.reduce_lr_on_plateau(1, factor=1), "factor"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


RECURSIONS = {
    "alone": lambda ratio: ("MultiplicativeLR", ratio),
    "in a product": lambda ratio: ("ChainedScheduler", [("MultiplicativeLR", ratio), ("StepLR", 7, 0.9)]),
    "past a closed form": lambda ratio: (
        "ChainedScheduler",
        [("MultiplicativeLR", ratio), ("CosineAnnealingLR", 15)],
    ),
    "with no closed form": lambda ratio: (
        "ChainedScheduler",
        [("MultiplicativeLR", ratio), ("CosineAnnealingLR", 50, 1e-3)],
    ),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", RECURSIONS)
def test_a_recursion_makes_one_pass_for_many_steps(name):
    """Porting verifies up to 100,000 steps at once, so a loop for each of them would take minutes."""
    calls = []

    def counted(t):
        jax.debug.callback(calls.append, t)
        return 0.99

    schedule = ours(*RECURSIONS[name](counted))
    steps = np.random.default_rng(0).integers(STEPS, size=(3, STEPS))  # Out of order, and with repeats.
    assert_close(schedule(steps), np.array(torch_values(RECURSIONS[name](lambda t: 0.99))[0])[steps])
    jax.effects_barrier()
    assert steps.max() <= len(calls) <= STEPS
    assert schedule(steps[:0]).shape == (0, STEPS)
