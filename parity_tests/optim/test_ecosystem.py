"""Every optimizer, crossed with the libraries that it has to live in. Each way must give the plain run."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import jaxgrad
from jaxgrad import optim, schedules
from parity_tests.helpers import OP, assert_close, assert_equal, mesh, normal
from parity_tests.optim.cases import CASES, displacement, gradients, ids, run, take_steps

LR = 0.05
PARAMS = {"a": normal(0, (4, 3)), "b": normal(1, (4, 3)), "c": normal(2, (8, 2))}
GRADS = gradients(PARAMS, 4)
EACH = [jax.tree.map(lambda g, t=t: g[t], GRADS) for t in range(4)]


def stepper(tx, **jit_options):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, **jit_options)


def loop(step, carry, each=EACH):
    for grads in each:
        carry = step(*carry, grads)
    return carry


def chain(make, _):
    tx = optax.chain(optax.scale(0.5), optim.clip_grad_norm(1e9), optax.scale(2.0), make(), optax.identity())
    return run(tx, PARAMS, GRADS)[0]


def inject_hyperparams(make, _):
    tx = optax.inject_hyperparams(make.func)(**make.keywords | {"lr": 1.0, "state_dtype": jnp.float64})
    state = tx.init(PARAMS)
    state.hyperparams["lr"] = jnp.array(LR)
    return run(tx, PARAMS, GRADS, state)[0]


def multi_steps(make, _):
    tx = optax.MultiSteps(make(), 2, accumulator_dtype=jnp.float64)
    return run(tx, PARAMS, jax.tree.map(lambda g: g.repeat(2, 0), GRADS))[0]


def partition(make, _):
    tx = optax.partition({"x": make(), "y": make()}, {"a": "x", "b": "x", "c": "y"})
    return run(tx, PARAMS, GRADS, active=dict.fromkeys(PARAMS, np.ones(4, bool)))[0]


def apply_if_finite(make, _):
    return run(
        optax.apply_if_finite(make(), 5), PARAMS, jax.tree.map(lambda g: np.insert(g, 2, np.nan, 0), GRADS)
    )[0]


def nnx_optimizer(make, _):
    model = nnx.Dict({name: nnx.Param(jnp.asarray(p)) for name, p in PARAMS.items()})
    optimizer = nnx.Optimizer(model, make(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, grads):
        optimizer.update(
            model, nnx.grad(lambda m: sum(jnp.vdot(m[name][...], g) for name, g in grads.items()))(model)
        )

    for grads in EACH:
        step(model, optimizer, grads)
    assert jax.tree.leaves(optim.named_state(optimizer.opt_state, nnx.state(model))["step"]) == [4] * 3
    return {name: model[name][...] for name in PARAMS}


def train_state(make, _):
    step = jax.jit(lambda state, grads: (state.apply_gradients(grads=grads),))
    return loop(
        step, (TrainState.create(apply_fn=None, params=PARAMS, tx=make()).replace(step=jnp.array(0)),)
    )[0].params


class Model(eqx.Module):
    value: dict
    activation: object


def equinox_model(make, _):
    tx, model = make(), Model(jax.tree.map(jnp.asarray, PARAMS), jax.nn.relu)

    @eqx.filter_jit
    def step(model, state, grads):
        updates, state = tx.update(Model(grads, None), state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    return loop(step, (model, tx.init(eqx.filter(model, eqx.is_array))))[0].value


def vmap_over_rates(make, _):
    both = jax.jit(jax.vmap(lambda lr: take_steps(make(lr=lr), PARAMS, GRADS)[0]))(jnp.array([LR / 10, LR]))
    assert not np.allclose(both["a"][0], both["a"][1])
    return jax.tree.map(lambda p: p[1], both)


def donation_and_orbax(make, folder):
    """With a schedule, which must not compile twice, and a restore that must continue bit for bit."""
    tx = make(lr=schedules.step_lr(LR, 100))
    step, params = stepper(tx, donate_argnums=(0, 1)), jax.tree.map(jnp.array, PARAMS)
    middle = loop(step, (params, tx.init(params)), EACH[:2])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", middle)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "run", (PARAMS, tx.init(PARAMS)))
    end = loop(step, middle, EACH[2:])
    assert params["a"].is_deleted() and step._cache_size() == 1
    assert_equal(loop(step, restored, EACH[2:]), end)
    return end[0]


def _sharded(axis_type, make, _):
    tx = make()
    with jax.set_mesh(mesh(axis_type)):
        params, *each = jax.device_put([PARAMS, *EACH], P("d"))
        state = jax.jit(tx.init)(params)
        step = stepper(tx).lower(params, state, each[0]).compile()
        params, after = loop(step, (params, state), each)
    if make.func.__name__ not in ("adafactor", "muon"):
        assert not re.search(
            "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter", step.as_text()
        )
        for one in (state, after):
            for slot in jax.tree.leaves((one.slots, one.packed)):
                assert slot.sharding.shard_shape(slot.shape)[-2] == slot.shape[-2] // 4
    return params


def automatic_mesh(make, folder):
    return _sharded("Auto", make, folder)


def explicit_mesh(make, folder):
    return _sharded("Explicit", make, folder)


def shard_map(make, _):
    """Elementwise rules run on shards. The others need whole leaves, as in data-parallel training."""
    spec = P() if make.func.__name__ in ("adafactor", "muon") else P("d")
    steps = jax.shard_map(
        lambda p, g: take_steps(make(), p, g)[0], mesh=mesh(), in_specs=(spec, P(None, *spec)), out_specs=spec
    )
    return jax.jit(steps)(PARAMS, GRADS)


WAYS = [
    chain,
    inject_hyperparams,
    multi_steps,
    partition,
    apply_if_finite,
    nnx_optimizer,
    train_state,
    equinox_model,
    vmap_over_rates,
    donation_and_orbax,
    automatic_mesh,
    explicit_mesh,
    shard_map,
]


@functools.cache
def plain_run(name):
    case = next(case for case in CASES if case.name == name)
    return displacement(run(case.make(lr=LR), PARAMS, GRADS)[0], PARAMS)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
@pytest.mark.parametrize("case", CASES, ids=ids)
def test_gives_the_plain_run(case, way, tmp_path):
    # Packed, since the leaf "c" has no like, and so both layouts are in use.
    make = functools.partial(getattr(optim, case.name), **case.full, lr=LR, foreach=True)
    assert_close(displacement(way(make, tmp_path), PARAMS), plain_run(case.name), case.tolerance())


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_packing_leaves_that_are_sharded_differently(axis_type):
    tx, params = optim.adamw(foreach=True), [normal(i, (4, 4)) for i in range(3)]
    expected, _ = stepper(tx)(params, tx.init(params), params)
    with jax.set_mesh(mesh(axis_type)):
        sharded = jax.device_put(params, [P("d"), P(None, "d"), P()])
        assert_close(stepper(tx)(sharded, tx.init(sharded), sharded)[0], expected)


def test_optax_can_map_over_the_state():
    tx = optim.adam()
    specs = optax.tree_map_params(
        tx,
        lambda _, spec: spec,
        tx.init(PARAMS),
        dict.fromkeys(PARAMS, "d"),
        transform_non_params=lambda _: "-",
    )
    assert (specs.step, specs.slots["exp_avg"]["a"]) == ("-", "d")


@pytest.mark.parametrize("norm_type", [2.0, np.inf])
def test_injection_into_clipping(norm_type):
    tx = optax.inject_hyperparams(optim.clip_grad_norm)(0.1, norm_type)
    assert_close(
        jax.jit(tx.update)(PARAMS, tx.init(PARAMS), PARAMS)[0],
        optim.clip_grad_norm(0.1, norm_type).update(PARAMS, ())[0],
    )


def test_injection_with_complex_parameters():
    p = jnp.array([1 + 2j], jnp.complex64)
    tx = optax.inject_hyperparams(optim.rmsprop)(0.1)
    assert_close(jax.jit(tx.update)(p, tx.init(p), p)[0], [-1 + 1j], OP["float32"])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES, ids=ids)
def test_steps_and_previews_lower_for_accelerators(case, float32):
    tx, params = case.make(foreach=True, lr=schedules.cosine_annealing_lr(0.1, 9)), case.params("float32")

    def step_and_preview(params, state):
        preview = jax.grad(
            lambda g: jaxgrad.calc_delta_theta(tx, g, state, params, detach_dt=False)["a"].sum()
        )
        return tx.update(params, state, params), preview(params)

    exported = jax.export.export(
        jax.jit(lambda p: jax.tree.leaves(step_and_preview(p, tx.init(p)))), platforms=["cuda", "tpu"]
    )(params)
    assert "custom_call" not in exported.mlir_module()
