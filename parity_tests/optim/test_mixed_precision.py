"""Loss scaling against torch's `GradScaler`, and half-precision weights against torch-optimi and torchao."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgrad import optim, schedules
from parity_tests.helpers import TRAJECTORY, assert_close, assert_equal, mesh, normal, to_numpy
from parity_tests.optim.cases import run
from parity_tests.torch_helpers import tensor

pytestmark = pytest.mark.usefixtures("float32")
STEPS = 12
SCALER = {"init_scale": 1000.0, "growth_factor": 3.0, "backoff_factor": 0.3, "growth_interval": 2}
START = normal(0, (5,), "float32")


def torch_loop(grads, advance_schedule):
    """`grads` are by step and micro-batch. Returns the weights and the scale after each step."""
    weight = tensor(START, True)
    optimizer = torch.optim.Adam([weight], 0.1)
    scaler = torch.amp.GradScaler("cpu", **SCALER)
    history = []
    for micro_batches in grads:
        optimizer.zero_grad()
        for grad in micro_batches:
            scaler.scale((weight * tensor(grad)).sum() / len(micro_batches)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_([weight], 2.0)
        scaler.step(optimizer)
        scaler.update()
        if advance_schedule or np.isfinite(micro_batches).all():
            optimizer.param_groups[0]["lr"] *= 0.8
        history.append((to_numpy(weight), scaler.get_scale()))
    return [np.array(column) for column in zip(*history, strict=True)]


INNER = {
    "ours": lambda: optim.adam(schedules.exponential_lr(0.1, 0.8)),
    "optax": lambda: optax.adam(lambda count: 0.1 * 0.8**count),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(lambda count: 0.1 * 0.8**count),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("advance_schedule", [True, False])
def test_the_scaler_is_torchs_step_for_step(advance_schedule, micro_batches, inner):
    tx = optax.chain(optim.clip_grad_norm(2.0), INNER[inner]())
    tx = optax.MultiSteps(tx, micro_batches) if micro_batches > 1 else tx
    tx = optim.grad_scaler(tx, **SCALER, advance_schedule=advance_schedule)

    def micro_step(carry, grad):
        weight, state = carry
        updates, state = tx.update(grad * optim.loss_scale(state), state, weight)
        weight = optax.apply_updates(weight, updates)
        return (weight, state), (weight, optim.loss_scale(state))

    loop = jax.jit(lambda grads: jax.lax.scan(micro_step, (START, tx.init(START)), grads)[1])
    places = st.tuples(st.integers(0, STEPS - 1), st.integers(0, micro_batches - 1))

    @settings(max_examples=8)
    @given(st.dictionaries(places, st.sampled_from([np.inf, -np.inf, np.nan]), max_size=6))
    def with_overflows(overflows):
        grads = normal(1, (STEPS, micro_batches, 5), "float32")
        for place, value in overflows.items():
            grads[place][2] = value
        weights, scales = (x[micro_batches - 1 :: micro_batches] for x in loop(grads.reshape(-1, 5)))
        expected_weights, expected_scales = torch_loop(grads, advance_schedule)
        assert_equal(scales, expected_scales)
        assert_close(weights - START, expected_weights - START, TRAJECTORY["float32"])

    with_overflows()


def test_the_scale_does_not_grow_to_infinity_and_can_be_turned_off():
    tx = optim.grad_scaler(optim.sgd(1.0), 2.0**127, growth_interval=1)
    assert optim.loss_scale(tx.update(jnp.ones(()), tx.init(1.0))[1]) == 2.0**127
    off = optim.grad_scaler(optim.sgd(1.0), enabled=False)
    update, state = off.update(jnp.array(jnp.inf), off.init(1.0))
    assert (update, optim.loss_scale(state)) == (-jnp.inf, 1)


@pytest.mark.parametrize(("options", "floor"), [({}, 2.0**-24), ({"min_scale": 1.0}, 1.0)])
def test_the_scale_has_a_floor_from_which_training_goes_on(options, floor):
    tx = optim.grad_scaler(optim.sgd(1.0), **options)
    weight, fallen = run(tx, 0.0, jnp.full(200, jnp.nan))
    assert (weight, optim.loss_scale(fallen)) == (0, floor)
    assert tx.update(3 * floor, fallen)[0] == -3
    # A stored scale of 0 costs one step.
    update, state = tx.update(0.0, fallen._replace(scale=jnp.zeros(())))
    assert (update, optim.loss_scale(state)) == (0, floor)


def test_an_overflow_on_one_device_skips_the_step_on_all():
    tx = optim.grad_scaler(optim.sgd(1.0), 4.0)

    def step(grads):
        updates, state = tx.update(grads, tx.init(grads))
        return updates, optim.loss_scale(state)

    sharded = jax.shard_map(step, mesh=mesh(), in_specs=jax.P("d"), out_specs=(jax.P("d"), jax.P()))
    assert_equal(jax.jit(sharded)(jnp.array([1, 1, jnp.inf, 1])), (np.zeros(4), np.array(2)))


def test_the_scale_is_found_in_nnx_and_refused_inside_accumulation():
    tx = optim.grad_scaler(optim.adam(), 8.0)
    assert optim.loss_scale(nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), tx, wrt=nnx.Param)) == 8
    with pytest.raises(ValueError, match=r"write grad_scaler\(optax.MultiSteps"):
        optim.loss_scale(optax.MultiSteps(tx, 2).init(jnp.ones(1)))
    assert optim.loss_scale(optax.MultiSteps(optim.grad_scaler(optim.sgd(), enabled=False), 2).init(1.0)) == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"init_scale": 0},
        {"growth_factor": 1},
        {"backoff_factor": 1},
        {"growth_interval": 0},
        {"min_scale": 0},
    ],
    ids=str,
)
def test_a_bad_setting_of_the_scaler_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        optim.grad_scaler(optim.sgd(), **bad)


def small_steps(dtype):
    """Weights in [1, 2), and gradients whose steps at a rate of 1e-4 all round away."""
    weights = (1 + np.random.default_rng(0).random(2048)).astype(dtype)
    return weights, (1 + normal(1, (300, 2048)) / 4).astype(dtype)


def moved(after, before):
    return to_numpy(after) - to_numpy(before)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_compensated_weights_follow_the_exact_sum_as_closely_as_optimis(dtype):
    optimi = pytest.importorskip("optimi")
    weights, grads = small_steps(dtype)
    assert not moved(run(optim.sgd(1e-4), weights, grads)[0], weights).any()

    ours, _ = run(optax.chain(optim.sgd(1e-4), optim.kahan_sum()), weights, grads)
    theirs = tensor(weights, True)
    optimizer = optimi.SGD([theirs], 1e-4, kahan_sum=True, foreach=False, triton=False)
    for grad in grads:
        theirs.grad = tensor(grad)
        optimizer.step()
    exact = -1e-4 * to_numpy(grads).sum(0)
    errors = [np.linalg.norm(moved(x, weights) - exact) for x in (ours, theirs)]
    assert ours.dtype == dtype and errors[0] <= 1.01 * errors[1]
    assert abs(moved(ours, theirs)).max() <= jnp.finfo(dtype).eps  # Neighbours at worst.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_weights_that_are_rounded_at_random_spread_as_torchaos():
    from torchao.optim.quant_utils import _fp32_to_bf16_sr

    weights, grads = small_steps("bfloat16")
    ours, _ = run(optax.chain(optim.sgd(1e-4), optim.round_stochastically(jax.random.key(0))), weights, grads)
    torch.manual_seed(0)
    theirs = tensor(weights)
    for grad in grads:
        theirs = _fp32_to_bf16_sr(theirs.float() - 1e-4 * tensor(grad).float())
    errors = [moved(x, weights) + 1e-4 * to_numpy(grads).sum(0) for x in (ours, theirs)]
    four_deviations = 4 / len(weights) ** 0.5
    assert ours.dtype == "bfloat16" and abs(errors[0].mean()) < four_deviations * errors[1].std()
    assert abs(errors[0].std() / errors[1].std() - 1) < four_deviations


@pytest.mark.parametrize("last", [optim.kahan_sum, lambda: optim.round_stochastically(jax.random.PRNGKey(0))])
def test_wider_weights_are_left_alone_and_the_params_are_needed(last):
    params = {"wide": jnp.ones(500), "half": jnp.ones(500, jnp.bfloat16)}
    updates = jax.tree.map(lambda x: jnp.full_like(x, 2**-8), params)
    tx = last()
    found, state = tx.update(updates, tx.init(params), params)
    assert found["wide"] is updates["wide"]
    assert (tx.update(updates, state, params)[0]["half"] != found["half"]).any()
    with pytest.raises(ValueError, match="needs params"):
        tx.update(updates, state)


@pytest.mark.parametrize("scale", [2.0**127, 3.4e38])
def test_steps_go_on_at_the_largest_scales(scale):
    tx = optim.grad_scaler(optim.sgd(1.0), scale, growth_interval=1)
    update, state = jax.jit(tx.update)(jnp.float32(scale) / 2, tx.init(1.0))
    assert_close(update, -0.5, 2**-23)
    assert optim.loss_scale(tx.update(jnp.array(jnp.inf), state)[1]) == np.float32(scale) / 2


@pytest.mark.parametrize("advance_schedule", [True, False])
def test_a_metric_is_seen_in_a_skipped_step(advance_schedule):
    plateau = schedules.reduce_lr_on_plateau(1.0, factor=0.5, patience=0, optimizer=optim.adam)
    tx = optim.grad_scaler(plateau, advance_schedule=advance_schedule)
    _, state = tx.update(1.0, tx.init(1.0), value=1.0)
    _, state = tx.update(jnp.inf, state, value=2.0)
    inner = state.inner_state.inner_state
    assert (optim.current_lr(state), inner.step[0], inner.count) == (0.5, 1, 1 + advance_schedule)


@pytest.mark.parametrize("is_nnx", [False, True])
def test_two_optimizers_share_one_scale_as_in_torch(is_nnx):
    """The second steps only every other time, and each overflows once."""
    slopes = [(1, 1), (np.inf, None), (1, 1), (1, None), (1, np.inf), (1, None), (1, 1), (1, None)]
    weights = [torch.zeros(1, 1, requires_grad=True) for _ in range(2)]
    originals = [torch.optim.SGD([weight], 1.0) for weight in weights]
    scaler = torch.amp.GradScaler("cpu", **SCALER)
    tx = optim.grad_scaler(optim.sgd(1.0), **SCALER)
    zeros = {"use_bias": False, "kernel_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}
    layers = [nnx.Linear(1, 1, **zeros) for _ in range(2)]
    states = [nnx.Optimizer(x, tx, wrt=nnx.Param) if is_nnx else tx.init(x.kernel[...]) for x in layers]
    for pair in slopes:
        stepping = [i for i in range(2) if pair[i] is not None]
        for i in stepping:
            originals[i].zero_grad()
            scaler.scale(pair[i] * weights[i].sum()).backward()
            scaler.step(originals[i])
            grad = jnp.full((1, 1), pair[i] * optim.loss_scale(states[i]))
            if is_nnx:
                states[i].update(layers[i], nnx.State({"kernel": nnx.Param(grad)}))
            else:
                update, states[i] = tx.update(grad, states[i])
                layers[i].kernel[...] += update
        scaler.update()
        states = list(optim.share_loss_scale(*states[: len(stepping)], idle=states[len(stepping) :]))
        assert [optim.loss_scale(state) for state in states] == [scaler.get_scale()] * 2
    assert_close([layer.kernel[...] for layer in layers], weights, TRAJECTORY["float32"])
