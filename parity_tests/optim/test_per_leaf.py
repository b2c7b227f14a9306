"""Hyperparameters per leaf and per element. The oracle is torch, with one group for each leaf or element."""

import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxgrad
from jaxgrad import optim, schedules
from parity_tests.helpers import FINITE_DIFFERENCES, assert_close, assert_equal, normal
from parity_tests.optim.cases import BY_NAME, CASES, IN_TORCH, displacement, gradients, ids, run, take_steps
from parity_tests.optim.live import run_torch


def numbers(case):
    """The options of `case.full` that are numbers or pairs of them, and the rate."""
    options = {k: v for k, v in case.full.items() if not isinstance(v, bool | str | None)}
    return {"lr": 0.01} | options


def scaled(case, factor):
    """`factor` is a number near 1, or a tree of those."""

    def one(value):
        return jax.tree.map(lambda f: value * f, factor)

    return {k: tuple(map(one, v)) if isinstance(v, tuple) else one(v) for k, v in numbers(case).items()}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("case", IN_TORCH, ids=ids)
def test_each_leaf_steps_as_its_own_group_in_torch(case, foreach):
    params = case.params()
    params["f"] = params["a"] + 1
    grads = gradients(params, 12)
    factors = dict.fromkeys(params, 1.0) | {"b": 0.9, "c": 0.95}
    after, _ = run(case.make(**scaled(case, factors), foreach=foreach), params, grads)
    for name, factor in factors.items():
        own = {name: params[name]}
        theirs, _ = run_torch(case, case.full | scaled(case, factor), own, {name: grads[name]})
        assert_close(displacement(after, own), displacement(theirs, own), case.tolerance())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("case", [case for case in IN_TORCH if case.elementwise], ids=ids)
def test_each_element_steps_as_its_own_group_in_torch(case, foreach):
    params = case.params()
    grads, columns = gradients(params, 12), np.array([1.0, 0.9, 0.95, 0.9])
    after, state = run(
        case.make(**scaled(case, {"a": columns, "b": 1.0, "c": 1.0}), foreach=foreach), params, grads
    )
    for factor in (1.0, 0.9, 0.95):
        theirs, _ = run_torch(case, case.full | scaled(case, factor), params, grads)
        ours, theirs = displacement(after, params), displacement(theirs, params)
        assert_close(ours["a"][:, columns == factor], theirs["a"][:, columns == factor], case.tolerance())
        if factor == 1:
            assert_close(ours["b"], theirs["b"], case.tolerance())
    assert_equal(optim.with_named_state(state, params, optim.named_state(state, params)), state)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", [case for case in CASES if case.name != "muon"], ids=ids)
def test_rates_per_element_are_differentiable(case):
    params = case.params()
    grads, rates = gradients(params, 7), {name: np.full(p.shape, 0.01) for name, p in params.items()}
    direction = {name: normal(9, p.shape) for name, p in params.items()}

    @jax.jit
    def total(t):
        tx = case.make(lr=jax.tree.map(lambda r, d: r + t * d, rates, direction), foreach=True)
        return sum(jnp.sin(p).sum() for p in take_steps(tx, params, grads)[0].values())

    assert_close(jax.grad(total)(0.0), (total(1e-7) - total(-1e-7)) / 2e-7, FINITE_DIFFERENCES)


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([0.0, 0.1, 0.3]), min_size=4, max_size=4),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_packing_changes_nothing(decays, active):
    params, grads = [normal(i, 3) for i in range(4)], [normal(i + 9, 3) for i in range(4)]
    results = []
    for foreach in (False, True):
        tx = optim.asgd([0.1, 0.1, 0.2, 0.1], weight_decay=decays, foreach=foreach)
        updates, state = tx.update(grads, tx.init(params), params, active=active)
        results.append((updates, optim.named_state(state, params)))
    assert_close(*results)


def test_a_prefix_mixes_numbers_schedules_and_arrays_also_in_a_partition():
    params = {"block": {"w": jnp.ones(2), "b": jnp.ones(2)}, "head": jnp.ones(2), "rest": [jnp.ones(2)]}
    rates = {"block": schedules.exponential_lr(0.5, 0.5), "head": jnp.array([1.0, 2.0]), "rest": [3.0]}
    whole = optim.sgd(rates)
    parts = optax.partition({"x": whole, "y": whole}, {"block": "x", "head": "x", "rest": "y"})
    for tx in (whole, parts):
        updates, _ = tx.update(params, tx.update(params, tx.init(params))[1])
        assert_equal(updates, [np.full(2, -0.25)] * 2 + [np.array([-1, -2]), np.full(2, -3)])
    assert optim.current_lr(whole.init(params)) == 3


def test_trees_like_nnx_and_equinox_models():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    decay = jax.tree.map(lambda p: 0.5 * (p.ndim > 1), nnx.state(model, nnx.Param))
    model.bias[...] = jnp.ones(2, jnp.float32)
    before = model.kernel[...]
    optimizer = nnx.Optimizer(model, optim.adamw(1.0, weight_decay=decay), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    assert_equal((model.kernel[...], model.bias[...]), (before / 2, np.ones(2)))
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))  # It can be called, as a schedule can.
    tx = optim.sgd(jax.tree.map(lambda p: float(p.ndim), layer))
    assert_equal(tx.update(layer, tx.init(layer))[0], (-2 * layer.weight, -layer.bias))
    tx = optim.sgd(jax.tree_util.Partial(lambda shift, t: t - shift, -2.0))
    assert_equal(tx.update(layer, tx.init(layer))[0], (-2 * layer.weight, -2 * layer.bias))


P = {"a": jnp.ones((2, 3)), "b": jnp.ones((2, 2))}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.adam({"a": 0.1, "b": -1.0}), r"lr\['b'\] must be in"),
        (lambda: optim.adam({"a": 0.1}).init(P), r"lr has no entry for params\['b'\]"),
        (lambda: optim.adam({"a": 0.1, "b": 0.1, "c": 1.0}).init(P), r"lr\['c'\] has no counterpart"),
        (lambda: optim.adam({"a": 0.1, "b": None}).init(P), r"lr\['b'\] must be a number"),
        (lambda: optim.adam(jnp.ones(3)).init(P), r"shape \(3,\) for params\['b'\]"),
        (lambda: optim.adam(betas=({"a": 0.9, "b": 1.0}, 0.9)), r"betas\[0\]\['b'\]"),
        (lambda: optim.sgd(momentum={"a": 0.9, "b": 0}, nesterov=True), "nesterov"),
        (lambda: optim.muon(eps=jnp.ones((2, 1))).init(P), "acts on a whole parameter"),
        (lambda: optim.asgd(jnp.ones((2, 1))).update(P, optim.asgd().init(P), P), "this optimizer's init"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("sgd", "momentum"),
        ("rmsprop", "momentum"),
        ("adagrad", "lr_decay"),
        ("adamw", "weight_decay"),
        ("adadelta", "rho"),
        ("adam", "betas"),
        ("nadam", "betas"),
        ("asgd", "lambd"),
    ],
)
def test_a_hyperparameter_can_be_learned_from_zero(name, option):
    def final(value):
        tx, p = getattr(optim, name)(0.05, **{option: (value, 0.9) if option == "betas" else value}), 1.0
        return jaxgrad.unroll(tx, lambda p, _: p * p / 2, jnp.array(p), tx.init(p), None, steps=5)[0]

    value, slope = jax.value_and_grad(final)(0.0)
    assert_close(value, final(0.0))
    assert_close(slope, (4 * final(1e-5) - final(2e-5) - 3 * final(0.0)) / 2e-5, FINITE_DIFFERENCES)


def test_a_field_called_value_is_no_box():
    class Attention(typing.NamedTuple):
        query: jax.Array
        value: jax.Array

    params = Attention(jnp.ones(2), jnp.ones(4))
    tx = optax.partition({"a": optim.adam(), "b": optim.adam(0.1)}, Attention("a", "b"))
    assert optim.named_state(tx.update(params, tx.init(params))[1], params)["step"] == (1, 1)
    with pytest.raises(ValueError, match=r"grads\.value has shape"):
        optim.sgd().update(Attention(jnp.ones(2), jnp.ones(3)), optim.sgd().init(params), params)


@pytest.mark.parametrize("name", ["adam", "adafactor"])
def test_tree_map_params_with_holes(name):
    tx, params = BY_NAME[name].make(), BY_NAME[name].params()
    mapped = optax.tree_map_params(
        tx,
        lambda x, spec: None if x is None else spec,
        tx.init(params),
        dict.fromkeys(params, "spec"),
        is_leaf=lambda x: x is None,
    )
    assert set(jax.tree.leaves(mapped.slots)) == {"spec"}
    assert jax.tree.structure(mapped) == jax.tree.structure(tx.init(params))
