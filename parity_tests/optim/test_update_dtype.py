"""An update has its gradient's dtype, so our optimizers run wherever optax's do, and keep torch's bits."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgrad import optim, schedules
from parity_tests.helpers import assert_close, assert_equal, normal, to_numpy
from parity_tests.optim.cases import run
from parity_tests.optim.test_half_precision import WithFloat32Scalars, share_equal, torch_steps
from parity_tests.torch_helpers import tensor

NAMESAKES = {
    name: getattr(optax, name)
    for name in [
        "sgd",
        "adam",
        "adamw",
        "adamax",
        "nadam",
        "radam",
        "adagrad",
        "adadelta",
        "rmsprop",
        "rprop",
        "adafactor",
    ]
} | {"muon": optax.contrib.muon}
EVERY_OTHER = {"a": True, "b": False}


def always(step, **_):
    return step >= 0


WRAPPERS = {
    "alone": lambda make: make(0.1),
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(0.1), optax.ema(0.5)),
    "named_chain": lambda make: optax.named_chain(("first", optax.zero_nans()), ("second", make(0.1))),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.1), 3),
    "MultiSteps": lambda make: optax.MultiSteps(make(0.1), 2),
    "MultiSteps that skips": lambda make: optax.MultiSteps(
        make(0.1), 2, should_skip_update_fn=optax.skip_not_finite
    ),
    "apply_every": lambda make: optax.chain(make(0.1), optax.apply_every(2)),
    "masked": lambda make: optax.masked(make(0.1), EVERY_OTHER),
    "partition": lambda make: optax.partition({True: make(0.1), False: optax.set_to_zero()}, EVERY_OTHER),
    "selective_transform": lambda make: optax.selective_transform(make(0.1), freeze_mask=EVERY_OTHER),
    "conditionally_transform": lambda make: optax.conditionally_transform(make(0.1), always),
    "conditionally_mask": lambda make: optax.conditionally_mask(make(0.1), always),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(0.1),
    "injected schedule": lambda make: optax.inject_hyperparams(make)(optax.linear_schedule(0.1, 0.0, 9)),
    "flatten": lambda make: optax.flatten(make(0.1)),
    "with_extra_args_support": lambda make: optax.with_extra_args_support(make(0.1)),
    "keep_params_nonnegative": lambda make: optax.chain(make(0.1), optax.keep_params_nonnegative()),
    "schedule_free": lambda make: optax.contrib.schedule_free(make(0.1), 0.1),
    "mechanize": lambda make: optax.contrib.mechanize(make(0.1)),
    "lookahead": lambda make: optax.lookahead(make(0.1), 2, 0.5),
}
WAYS_TO_APPLY = {
    "optax": optax.apply_updates,
    "equinox": eqx.apply_updates,
    "plus": lambda params, updates: jax.tree.map(jnp.add, params, updates),
}
DTYPES = ["bfloat16", "float16", "float32", "float64"]


def dtypes_after_a_step(tx, apply, dtype, has_slow_weights=False):
    """Return the dtypes of the updates and of the weights, and whether the state has kept its own."""
    grads = {"a": jnp.ones((3, 2), dtype), "b": jnp.ones((3, 2), dtype)}
    params = optax.LookaheadParams.init_synced(grads) if has_slow_weights else grads

    def step():
        before = tx.init(params)
        updates, after = tx.update(grads, before, params)
        return updates, apply(params, updates), before, after

    updates, weights, before, after = jax.tree.map(lambda x: x.dtype, jax.eval_shape(step))
    return updates, weights, jax.tree.leaves(before) == jax.tree.leaves(after)


@pytest.mark.versions
@pytest.mark.sampled(20)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", NAMESAKES)
def test_it_runs_where_optaxs_does_and_keeps_the_dtypes(name, wrapper, dtype):
    if (name, wrapper) == ("muon", "flatten"):
        pytest.skip("A flat vector is no matrix. optax's muon hands it to Adam, and torch's refuses it.")

    def after_each_way(make):
        # Tracing takes the time, so one step applies its updates in all three ways.
        def apply(params, updates):
            return {way: add(params, updates) for way, add in WAYS_TO_APPLY.items()}

        return dtypes_after_a_step(WRAPPERS[wrapper](make), apply, dtype, wrapper == "lookahead")

    with jax.enable_x64(dtype == "float64"):
        try:
            *expected, keeps_state = after_each_way(NAMESAKES[name])
        except (TypeError, ValueError):
            pytest.skip("optax's own does not run there.")
        *found, we_keep_state = after_each_way(getattr(optim, name))
    # Some of optax's optimizers widen half precision, which we need not copy.
    assert found == expected or set(jax.tree.leaves(found)) == {np.dtype(dtype)}
    assert we_keep_state or not keeps_state


OUR_OWN = {
    "asgd": optim.asgd,
    "sparse_adam": optim.sparse_adam,
    "legacy_adam": optim.legacy_adam,
    "transformers_adafactor": optim.transformers_adafactor,
    "packed": lambda: optim.adamw(foreach=True),
    "fused": lambda: optim.adamw(fused=True),
    "wide state": lambda: optim.adamw(state_dtype=jnp.float32),
    "kahan_sum": lambda: optax.chain(optim.adamw(), optim.kahan_sum()),
    "round_stochastically": lambda: optax.chain(optim.adamw(), optim.round_stochastically(jax.random.key(0))),
    "ema": lambda: optax.chain(optim.clip_grad_norm(1.0), optim.sgd(), optim.ema()),
    "grad_scaler": lambda: optim.grad_scaler(optax.chain(optim.adamw(), optim.kahan_sum())),
    "accumulating scaler": lambda: optim.grad_scaler(optax.MultiSteps(optim.adam(), 2)),
    "plateau": lambda: optax.chain(optim.adam(), schedules.reduce_lr_on_plateau(1e-3)),
}


@pytest.mark.sampled(13)
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("name", OUR_OWN)
def test_what_optax_has_no_namesake_of_keeps_the_dtypes_too(name, dtype):
    *found, keeps_state = dtypes_after_a_step(
        optax.apply_if_finite(OUR_OWN[name](), 3), eqx.apply_updates, dtype
    )
    assert keeps_state and set(jax.tree.leaves(found)) == {np.dtype(dtype)}


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("gives_params", [False, True])
def test_weights_that_are_wider_than_their_gradients_get_wide_updates(gives_params, is_scaled):
    pairs = ["bfloat16 float32", "bfloat16 bfloat16", "float32 float16", "float32 float32"]
    params, grads = ([jnp.ones(2, pair.split()[side]) for pair in pairs] for side in (0, 1))
    tx = optim.nadam(foreach=gives_params)
    tx = optim.grad_scaler(tx) if is_scaled else tx
    updates, _ = jax.eval_shape(tx.update, grads, tx.init(params), params if gives_params else None)
    third = "float32" if gives_params else "float16"
    assert [update.dtype for update in updates] == ["float32", "bfloat16", third, "float32"]


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_if_any_update_reaches_torchs_weight_then_ours_does(dtype, is_scaled):
    tx = optim.sgd(0.3, fused=True)
    tx = optim.grad_scaler(tx, 1.0) if is_scaled else tx
    update = jax.jit(lambda grads, weights: tx.update(grads, tx.init(weights), weights)[0])

    @settings(max_examples=10)
    @given(st.integers(0, 1000), st.floats(-3, 1))
    def check(seed, magnitude):
        weights = (normal(seed, 4096) / 50).astype(dtype)
        grads = (normal(seed + 1, 4096) / 50 * 10**magnitude).astype(dtype)
        exact = np.asarray(update(grads.astype("float32"), weights))
        target = (weights.astype("float32") + exact).astype(dtype)
        found = np.asarray(update(grads, weights))
        nearest = exact.astype(dtype)
        around = [np.nextafter(nearest, np.array(side, dtype)) for side in (-np.inf, np.inf)]
        is_reachable = np.any([weights + candidate == target for candidate in (nearest, *around)], axis=0)
        assert_equal(weights + found == target, is_reachable)
        # A later link of a chain gets the step itself, and not merely one with the same outcome.
        assert ((around[0] <= found) & (found <= around[1])).all()

    check()


@pytest.mark.usefixtures("float32")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("spread", "lr"), [(1, 4e-3), (0.02, 1e-3), (0.02, 1e-4), (0, 1e-3)])
def test_a_run_with_half_precision_gradients_keeps_torchs_bits(spread, lr, dtype, fused):
    weights, grads = (spread * normal(0, 4096)).astype(dtype), normal(1, (100, 4096)).astype(dtype)
    options = {"lr": lr, "eps": 1e-3 if dtype == "float16" else 1e-8}
    expected = tensor(weights, True)
    if fused:
        torch_steps(torch.optim.AdamW([expected], **options, fused=True), expected, grads)
    else:
        with WithFloat32Scalars():
            torch_steps(torch.optim.AdamW([expected], **options, foreach=True), expected, grads)
    found, _ = run(optim.adamw(**options, fused=fused), weights, grads)
    assert share_equal(found, expected) >= 0.95
    if fused:
        # The last bit of torch's fused float32 arithmetic decides a few roundings otherwise, whatever the
        # updates' dtype is. Where the weights hardly move, two of them are already 3e-3 of the distance.
        expected, _ = run(optim.adamw(**options, fused=True), weights, grads.astype("float32"))
    found, expected, weights = map(to_numpy, (found, expected, weights))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected - weights)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    "make", [optim.adam, optax.inject_hyperparams(optim.adam)], ids=["plain", "injected"]
)
def test_float16_weights_train_with_the_default_eps(make):
    """The squares of these gradients are 0 in float16, and so is eps."""
    weights, grads = jnp.zeros(3, "float16"), jnp.array([[0, 1e-4, -1e-3]] * 4, "float16")
    assert_close(run(make(2**-6), weights, grads)[0], [0, -(2**-4), 2**-4], 2**-9)


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_random_rounding_has_the_noise_of_jaxs_generator(kind):
    key, weights = jax.random.key(0, impl=kind), jnp.ones((5, 7), "bfloat16")
    tx = optim.round_stochastically(key)
    found, _ = tx.update(jnp.full_like(weights, 2**-8), tx.init(weights), weights)
    noise = jax.random.uniform(jax.random.fold_in(jax.random.split(key)[1], 0), (5, 7), "float32")
    assert_equal(found > 0, noise < 0.5)


def test_a_float16_state_that_cannot_hold_eps_is_refused():
    weights = {"w": jnp.ones(1, "float16")}
    with pytest.raises(ValueError, match=r"params\['w'\]. Leave state_dtype out"):
        optim.adam(state_dtype="float16").init(weights)
    assert optim.adam(eps=1e-3).init(weights).slots["exp_avg"]["w"].dtype == "float16"


@pytest.mark.usefixtures("float32")
def test_compensation_loses_nothing_but_the_rounding_of_its_sum():
    weights = normal(0, 20_000).astype("bfloat16")
    updates = (weights * normal(1, 20_000) * np.logspace(-4, -0.8, 20_000)).astype("bfloat16")
    tx = optim.kahan_sum()
    taken, state = jax.jit(tx.update)(updates, tx.init(weights), weights)
    assert_equal(weights + taken, weights + updates)
    kept = to_numpy(weights + taken) + to_numpy(state.compensation)
    assert (kept == to_numpy(weights) + to_numpy(updates)).mean() > 0.999
