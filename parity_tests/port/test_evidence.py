"""`resume` and `hand_back` use what they can know, and say what they cannot carry."""

import contextlib
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx, serialization
from torch.optim import lr_scheduler

from jaxgrad import port, schedules
from parity_tests.helpers import assert_close, assert_equal, mesh
from parity_tests.port.test_resume import assert_rates_continue


def small_run(make_scheduler=lambda o: None, cls=torch.optim.Adam, lr=0.1):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = cls(model.parameters(), lr)
    return port.match(model, nnx.Linear(4, 4, rngs=nnx.Rngs(0))), optimizer, make_scheduler(optimizer)


def train(net, optimizer, steps):
    for _ in range(steps):
        optimizer.update(net, nnx.state(net))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fn", "step"),
    [
        (lambda t: 10 ** -(t // 30), 30),
        (lambda t: 1 / 10 ** (t // 3), 30),
        (lambda t: 1 - t * t / 1e12, 500_000),
    ],
)
def test_a_python_lambda_does_not_meet_an_int32(fn, step, float32):
    mapping, optimizer, scheduler = small_run(lambda o: lr_scheduler.LambdaLR(o, fn))
    tx, state, params = port.from_torch(optimizer, mapping.torch_model.named_parameters(), scheduler)
    rate = jax.jit(tx.update)(params, state._replace(count=jnp.int32(step)), params)[1].lr
    assert_close([rate, schedules.lambda_lr(0.1, fn)(step)], [np.array(0.1 * fn(step))] * 2, 1e-5)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_translation_that_would_leave_torchs_later_is_not_used():
    def nested(o):
        inner = lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.StepLR(o, 3, 0.9)], [5]
        )
        return lr_scheduler.SequentialLR(o, [inner, lr_scheduler.CosineAnnealingLR(o, 20)], [20])

    with pytest.raises(ValueError, match=r"would leave torch's at step \d+\. Pass total_steps="):
        assert_rates_continue(nested, taken=0)
    assert_rates_continue(nested, taken=0, total_steps=40)


def test_total_steps_hides_no_mismatch():
    for make in (
        lambda o: lr_scheduler.StepLR(o, 3),
        lambda o: lr_scheduler.LambdaLR(o, lambda t: max(1, t)),
    ):
        mapping, optimizer, scheduler = small_run(make)
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(ValueError, match="only one of the two restored"):
            port.resume(mapping, optimizer, scheduler, total_steps=9)


def test_fractional_epochs_there_and_back():
    def step(scheduler, count):
        scheduler.step(count / 10)

    mapping, torch_optimizer, scheduler = small_run(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2))
    optimizer = port.resume(mapping, torch_optimizer, scheduler, step_scheduler=step, total_steps=30)
    train(mapping.flax_model, optimizer, 6)
    port.hand_back(mapping, optimizer, torch_optimizer, scheduler)
    rates = [optimizer.opt_state.lr[...], np.array(scheduler.get_last_lr()[0])]
    assert_close(rates, [0.05 * (1 + np.cos(np.pi * t / 20)) for t in (5, 6)], 1e-6)
    with pytest.raises(ValueError, match="step_scheduler="):
        port.resume(mapping, torch_optimizer, scheduler, steps_per_epoch=10, total_steps=30)


def restarting_run(arguments, epoch_at, steps):
    """A loop of 10 steps an epoch that tells its scheduler the epoch."""
    mapping, optimizer, scheduler = small_run(
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, *arguments)
    )
    for count in range(1, steps + 1):
        mapping.torch_model(torch.ones(4)).sum().backward()
        optimizer.step()
        scheduler.step(epoch_at(count))
    return mapping, optimizer, scheduler


@pytest.mark.parametrize(
    ("arguments", "steps", "into_cycle", "length"),
    [((4,), 10, 1, 4), ((4,), 50, 1, 4), ((4, 2), 20, 2, 4), ((200,), 3, 0.3, 200), ((50, 2), 501, 0.1, 100)],
)
def test_fractional_epochs_are_noticed_where_the_rate_is_a_whole_epochs(arguments, steps, into_cycle, length):
    run = restarting_run(arguments, lambda count: count / 10, steps)
    with pytest.raises(ValueError, match=r"fractions of an epoch.*step_scheduler="):
        port.resume(*run, steps_per_epoch=10)
    optimizer = port.resume(*run, step_scheduler=lambda s, step: s.step(step / 10), total_steps=steps + 9)
    train(run[0].flax_model, optimizer, 6)
    expected = 0.05 * (1 + np.cos(np.pi * (into_cycle + 0.5) / length))
    assert_close(optimizer.opt_state.lr[...], np.array(expected), 1e-6)


@pytest.mark.parametrize("epoch_at", [lambda count: count / 10, lambda count: count // 10])
def test_a_later_cycle_cannot_show_whether_its_epochs_were_whole(epoch_at):
    with pytest.raises(ValueError, match=r"may be fractions.*step_scheduler="):
        port.resume(*restarting_run((1, 2), epoch_at, 20), steps_per_epoch=10)


def test_whole_epochs_may_be_given_to_the_scheduler():
    run = restarting_run((4,), lambda count: count // 10, 10)
    optimizer = port.resume(*run, steps_per_epoch=10)
    train(run[0].flax_model, optimizer, 6)
    assert_close(optimizer.opt_state.lr[...], np.array(0.05 * (1 + np.cos(np.pi / 4))), 1e-6)


def test_steps_per_epoch_is_said_once():
    def halving(optimizer):
        return lr_scheduler.StepLR(optimizer, 1, 0.5)

    mapping, *run = small_run(halving)
    optimizer = port.resume(mapping, *run, steps_per_epoch=4)
    train(mapping.flax_model, optimizer, 8)
    fresh, *fresh_run = small_run(halving)
    with pytest.raises(ValueError, match="steps_per_epoch is 2, but resume had 4"):
        port.hand_back(mapping, optimizer, *run, steps_per_epoch=2)
    with pytest.raises(ValueError, match="pass the same steps_per_epoch="):  # A bare state cannot say it.
        port.hand_back(fresh, nnx.as_pure(optimizer.opt_state), *fresh_run)
    port.hand_back(fresh, nnx.clone(optimizer), *fresh_run, model=mapping.flax_model)
    assert fresh_run[1].last_epoch == 2


def test_stale_weights_are_refused_each_time_and_nothing_is_written():
    mapping, torch_optimizer, _ = small_run()
    pair = mapping.flax_model, port.resume(mapping, torch_optimizer)
    for handed in (0, 2):
        net, optimizer = pair = nnx.clone(pair)
        train(net, optimizer, 2)
        with pytest.raises(ValueError, match="model="):
            port.hand_back(mapping, optimizer, torch_optimizer)
        assert torch_optimizer.state.get(mapping.torch_model.bias, {}).get("step", 0) == handed
        port.hand_back(mapping, optimizer, torch_optimizer, model=net)
        assert_equal(mapping.torch_model.bias, net.bias[...])


@pytest.mark.parametrize(
    "make", [lambda o: lr_scheduler.OneCycleLR(o, torch.tensor(0.1), 20), lr_scheduler.ReduceLROnPlateau]
)
def test_a_rate_that_is_a_tensor_stays_that_tensor(make):
    rate = torch.tensor(0.1)
    mapping, torch_optimizer, scheduler = small_run(
        make, lambda p, lr: torch.optim.Adam(p, lr, fused=True), rate
    )
    train(mapping.flax_model, optimizer := port.resume(mapping, torch_optimizer, scheduler), 2)
    port.hand_back(mapping, optimizer, torch_optimizer, scheduler)
    assert torch_optimizer.param_groups[0]["lr"] is rate


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m, o: o.register_step_pre_hook(print), ValueError, "step hooks"),
        (lambda m, o: m.weight.register_hook(print), ValueError, "weight has a gradient hook"),
        (lambda m, o: m.register_full_backward_hook(print), ValueError, "backward hook.*ignore_hooks=True"),
        (
            lambda m, o: [x.update(cautious=True) for x in (o.defaults, o.param_groups[0])],
            NotImplementedError,
            "cautious",
        ),
        (lambda m, o: setattr(o, "step", print), NotImplementedError, "replaced"),
        (lambda m, o: o.state[m.bias].update(shadow=torch.ones(4)), ValueError, "'shadow'"),
    ],
)
def test_what_is_not_carried_is_named_before_anything_is_written(change, error, message):
    mapping, optimizer, _ = small_run()
    change(mapping.torch_model, optimizer)
    with pytest.raises(error, match=message):
        port.resume(mapping, optimizer)
    assert not mapping.flax_model.bias[...].any()
    if "hook" in message:
        port.resume(mapping, optimizer, ignore_hooks=True)
        assert mapping.flax_model.bias[...].any()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("abstract", [False, True])
def test_weights_and_moments_land_in_their_shards(axis_type, abstract):
    mapping, torch_optimizer, _ = small_run()
    mapping.torch_model(torch.ones(4)).sum().backward()
    torch_optimizer.step()

    def make():
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("d", None))
        return nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(devices := mesh(axis_type)):
        mapping.flax_model = net = nnx.eval_shape(make) if abstract else make()
    if abstract:
        with pytest.raises(ValueError, match="set_mesh"):
            mapping.copy_weights()
    with jax.set_mesh(devices) if abstract else contextlib.nullcontext():
        optimizer = port.resume(mapping, torch_optimizer)
    moment = nnx.as_pure(optimizer.opt_state).slots["exp_avg"]["kernel"]
    assert [x.addressable_shards[0].data.shape for x in (net.kernel.get_value(), moment)] == [(1, 4)] * 2
    assert_equal(moment, torch_optimizer.state[mapping.torch_model.weight]["exp_avg"].T)


def three_groups():
    """`partitioned-state-v1.msgpack` is the state of this after two steps, as the first release stored it."""
    named = {name: torch.nn.Parameter(torch.full((2,), i + 1.0)) for i, name in enumerate("abcde")}
    groups = [
        {"params": [named["d"], named["a"]], "lr": 0.1},
        {"params": [named["c"]]},
        {"params": [named["e"]]},
    ]
    return named, torch.optim.AdamW(groups, 0.01)


def test_the_released_partitioned_state_still_resumes(float32):
    named, optimizer = three_groups()
    tx, fresh, params = port.from_torch(optimizer, named, foreach=True)
    state = serialization.from_bytes(
        fresh, (pathlib.Path(__file__).parents[1] / "stored/partitioned-state-v1.msgpack").read_bytes()
    )
    for step in range(3):
        if step == 2:
            params = {name: jnp.array(p.detach().numpy()) for name, p in named.items()}
        for p in named.values():
            p.grad = torch.full((2,), step + 1.0)
        optimizer.step()
    updates, _ = tx.update(jax.tree.map(lambda p: jnp.full_like(p, 3), params), state, params)
    assert_close(optax.apply_updates(params, updates), named, 1e-6)
