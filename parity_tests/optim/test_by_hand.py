"""Steps worked out by hand, awkward trees, and bad input. No torch is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

from jaxgrad import optim
from parity_tests.helpers import OP, assert_close, assert_equal
from parity_tests.optim.cases import CASES, gradients, ids, run

every_case = pytest.mark.parametrize("case", CASES, ids=ids)

# the optimizer, p, the gradients, p after the last steps
STEPS = [
    (optim.sgd(0.1, momentum=0.9, dampening=0.5), 1, [1, 1], [0.9, 0.76]),
    (optim.adam(0.1, weight_decay=0.1), 1, [0, 0], [0.90000001, 0.8004122481]),
    (optim.adam(0.1, amsgrad=True), 1, [1, 0.1, 0.1], [0.900000001, 0.8259189378, 0.7626045843]),
    (optim.adam(0.1), 0, [1e-8], [-0.05]),
    (optim.adam(0.1), 1, [1, None, 1], [0.900000001, 0.900000001, 0.800000002]),
    (optim.adam(0.1), 3 + 4j, [6 - 8j], [2.9 + 3.9j]),
    (optim.adamw(0.1), 1, [0], [0.999]),
    (optim.legacy_adam(0.1), 0, [1e-8], [-0.1 / (1 + 1000**0.5)]),
    (optim.rmsprop(0.1, eps=0.01), 1, [0.1, 0.1], [0.5, 0.08517818387]),
    (optim.rmsprop(lambda t: jnp.where(t == 0, 0.1, 0.01), momentum=0.9), 1, [1, 1], [-0.1608880065]),
    (optim.adagrad(0.1), 1, [0.1, 0.1], [0.9, 0.829289322]),
    (optim.rprop(0.1), 1, [1, 1, 1, -1, 1], [0.9, 0.78, 0.636, 0.636, 0.564]),
    (optim.rprop(0.1), 0j, [1 + 1j], [-0.1 + 0.1j]),
    (optim.nadam(0.1), 1, [1, 1], [0.8943548232, 0.8159863883]),
    (optim.radam(0.1), 0, [1e-7] * 7, [-0.002616471]),
    (optax.chain(optim.clip_grad_norm(1), optim.sgd(1)), [0, 0], [[3, 4]], [[-0.59999988, -0.79999984]]),
]


def test_every_public_optimizer_has_a_row():
    others = {"OptimizerState", "clip_grad_norm", "clip_grad_value", "named_state", "with_named_state"}
    assert {case.name for case in CASES} == {n for n in optim.__all__ if n.islower()} - others - {
        "averaged_params",
        "current_lr",
        "ema",
        "from_rule",
        "grad_norm",
        "swa",
        *("grad_scaler", "loss_scale", "share_loss_scale", "kahan_sum", "round_stochastically"),
        "transformers_adafactor",  # Its oracle is among the libraries.
    }


@pytest.mark.parametrize(("tx", "p", "grads", "expected"), STEPS)
def test_by_hand(tx, p, grads, expected):
    p = np.array(p) + 0.0
    state, seen = tx.init(p), []
    for grad in grads:
        update, state = tx.update(None if grad is None else np.array(grad) + 0.0, state, p)
        p = optax.apply_updates(p, update)
        seen.append(p)
    np.testing.assert_allclose(seen[-len(expected) :], expected, rtol=0, atol=1e-9)  # The digits given above.


@pytest.mark.parametrize(("state_dtype", "expected"), [(None, 0.5), (jnp.float32, 1 - 0.999**1000)])
def test_a_bfloat16_second_moment_stalls_as_in_torch(state_dtype, expected):
    params = {"p": jnp.ones(1, jnp.bfloat16)}
    _, state = run(optim.adam(state_dtype=state_dtype), params, {"p": jnp.ones((1000, 1), jnp.bfloat16)})
    assert_close(optim.named_state(state, params)["exp_avg_sq"]["p"], [expected], 1e-4)


@pytest.mark.sampled(1)
@every_case
def test_packing_changes_no_result(case, strict):
    """With mixed dtypes, a missing subtree, flags, and scalar, empty and large leaves."""
    params = {
        f"{dtype}{name}": p
        for dtype in ("float64", "float32", "bfloat16")
        for name, p in case.params(dtype).items()
        if name in "ab"
    }
    params |= {
        "large": np.ones((70, 70)),
        "empty": np.ones((0, 3)),
        "empty2": np.ones((0, 3)),
        "unused": np.ones((3, 4)),
    }
    if case.name != "muon":
        params |= {"scalar": np.ones(()), "scalar2": np.ones(())}
    grads = gradients(params, 3) | {"unused": None}
    active = dict.fromkeys(params, np.ones(3, bool)) | {"float32b": np.array([True, False, True])}
    results = []
    for foreach in (False, True):
        after, state = run(case.make(foreach=foreach, state_dtype=jnp.float32), params, grads, active=active)
        assert all(leaf.size and leaf.dtype != jnp.bfloat16 for leaf in jax.tree.leaves(state))
        assert bool(state.packed) == (foreach and case.elementwise)
        assert_equal(after["unused"], params["unused"])
        results.append((after, optim.named_state(state, params)))
    assert_close(*results, OP["float32"])
    assert [int(results[1][1]["step"][name]) for name in ("unused", "float32b", "empty")] == [0, 2, 3]


@pytest.mark.sampled(4)
@every_case
def test_none_and_inactive_change_nothing_but_the_count(case):
    tx, params = case.make(foreach=True), {"in": case.params()}
    before = tx.init(params)
    spoiled = jax.tree.map(lambda p: p * np.nan, params)
    for grads, active in [({"in": None}, None), (spoiled, False), (spoiled, {"in": jnp.array(False)})]:
        updates, after = jax.jit(lambda g, a=active: tx.update(g, before, params, active=a))(grads)
        assert_equal(updates, jax.tree.map(np.zeros_like, params))
        assert_equal(after, before._replace(count=1))


@pytest.mark.sampled(15)
@every_case
@pytest.mark.parametrize("tree", [{}, {"a": None}])
def test_an_empty_tree(case, tree):
    tx = case.make()
    updates, state = tx.update(tree, tx.init(tree), tree)
    assert updates == tree
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_the_state_shows_the_step_and_the_rate():
    tx, p = optim.sgd(lambda t: 0.5**t), jnp.ones(1)
    _, state = run(tx, p, jnp.ones((3, 1)))
    assert (tx.init(p).lr, state.count, state.lr) == (1, 3, 0.25)


def test_named_state_round_trips_between_layouts():
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(3)}
    grads = gradients(params, 4)

    def make(foreach):
        parts = {"x": optim.sgd(0.1, 0.9, 0.5, foreach=foreach), "y": optim.nadam(foreach=foreach)}
        return optax.chain(optim.clip_grad_value(1.0), optax.partition(parts, {"a": "x", "b": "x", "c": "y"}))

    params, plain = run(make(False), params, grads)
    named = optim.named_state(plain, params)
    assert named["exp_avg"]["a"] is None and named["momentum_buffer"]["c"] is None
    packed = optim.with_named_state(make(True).init(params), params, named, count=4)
    assert_close(run(make(True), params, grads, packed)[0], run(make(False), params, grads, plain)[0])


def test_legacy_adam_runs_on_adams_state():
    p = jnp.ones(2)
    _, state = optim.adam(amsgrad=True).update(p, optim.adam(amsgrad=True).init(p))
    update, after = optim.legacy_adam(0.1, eps=0).update(p, state)
    assert_close(update, [-0.1, -0.1])
    assert jax.tree.structure(after) == jax.tree.structure(state)


BAD_ARGUMENTS = [
    (lambda: optim.adam(betas=(0.9, 1.0)), r"betas\[1\] must be in \[0, 1\)"),
    (lambda: optim.adam(betas=(-0.1, 0.9)), r"betas\[0\]"),
    (lambda: optim.adam(betas=0.9), "betas must be 2 numbers"),
    (lambda: optim.adam(eps=-1), "eps"),
    (lambda: optim.adam(lr=float("nan")), "lr"),
    (lambda: optim.adam(lr=jnp.ones(2)).init(jnp.ones(3)), "does not broadcast"),
    (lambda: optim.adam(lr="0.1"), "lr must be a number"),
    (lambda: optim.adam(lambda t: jnp.ones(2)).init(1.0), "schedule for lr"),
    (lambda: optim.adam(state_dtype=int), "state_dtype"),
    (lambda: optim.adam().init({"w": jnp.ones(1, int)}), r"params\['w'\] must be floating"),
    (lambda: optim.adamw(weight_decay=-1), "weight_decay"),
    (lambda: optim.sgd(nesterov=True), "nesterov needs momentum"),
    (lambda: optim.sgd(momentum=0.9, dampening=0.1, nesterov=True), "nesterov"),
    (lambda: optim.rprop(etas=(1.2, 0.5)), r"etas\[0\]"),
    (lambda: optim.adadelta(rho=1.1), "rho"),
    (lambda: optim.adafactor(d=0.5), "d must be"),
    (lambda: optim.adafactor().init([1j]), r"complex parameters, but params\[0\]"),
    (lambda: optim.muon().init({"b": jnp.ones(2)}), r"2-D parameters, but params\['b'\]"),
    (lambda: optim.muon(adjust_lr_fn="x"), "adjust_lr_fn"),
    (lambda: optim.clip_grad_norm(-1), "max_norm"),
    (lambda: optim.clip_grad_value(1).update([1j], ()), r"grads\[0\]"),
]


@pytest.mark.parametrize(("call", "message"), BAD_ARGUMENTS, ids=[row[1] for row in BAD_ARGUMENTS])
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@every_case
def test_a_negative_rate(case):
    with pytest.raises(ValueError, match="lr must be"):
        case.make(lr=-0.1)


def test_bad_trees():
    tx, params = optim.adamw(), {"a": jnp.ones(2), "b": jnp.ones(3)}
    state, sparse = tx.init(params), params | {"a": BCOO.fromdense(params["a"])}
    wider, renamed = params | {"b": jnp.ones(4)}, {"a": jnp.ones(2), "c": jnp.ones(3)}
    for call, message in [
        (lambda: tx.update(params, state), "adamw needs params"),
        (lambda: tx.update({"a": params["a"]}, state, params), r"grads has no entry for params\['b'\]"),
        (lambda: tx.update(params | {"c": 1.0}, state, params), r"grads\['c'\] has no counterpart"),
        (lambda: tx.update(params | {"b": jnp.ones(1)}, state, params), r"grads\['b'\] has shape \(1,\)"),
        (lambda: tx.update(params | {"b": jnp.ones(3) * 1j}, state, params), r"grads\['b'\] is complex"),
        (lambda: tx.update(wider, state, wider), r"params\['b'\] has shape \(4,\)"),
        (lambda: tx.update(renamed, state, renamed), r"state.slots.* has no entry for params\['c'\]"),
        (lambda: tx.update(params, optim.sgd().init(params), params), "state has no 'exp_avg'"),
        (lambda: tx.update(params, params, state), "must be floating|state must come from"),
        (
            lambda: tx.update(params, state, params, active={"a": True}),
            r"active has no entry for params\['b'\]",
        ),
        (lambda: tx.update(params, state, params, active=params), r"active\['a'\] must be one boolean"),
        (lambda: tx.update(sparse, state, params), r"no sparse gradients, but grads\['a'\]"),
        (lambda: optim.adam().update(params | {"a": None}, state), "params must be given"),
        (
            lambda: optim.adagrad(weight_decay=0.1).update(sparse, optim.adagrad().init(params), params),
            "weight_decay must be 0",
        ),
        (lambda: optim.named_state(optax.adam(1.0).init(params), params), "no optimizer from jaxgrad"),
        (lambda: optim.named_state((state, state), params), "two optimizers"),
        (lambda: optim.with_named_state(state, params, {"sum": params}), "'sum'"),
        (
            lambda: optim.with_named_state(state, params, {"exp_avg": wider}),
            r"named\['exp_avg'\]\['b'\] has shape",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_traced_weight_decay_with_sparse_gradients_is_loud():
    p = jnp.ones(2)
    update = jax.jit(
        lambda decay: optim.adagrad(0.1, weight_decay=decay).update(
            BCOO.fromdense(p, nse=2), optim.adagrad().init(p), p
        )[0]
    )
    assert_close(update(0.0), [-0.1, -0.1], 1e-9)
    assert np.isnan(update(0.1)).all()


def test_clipping_sparse_and_missing_gradients():
    grads = [BCOO((jnp.array([1.0, 2.0, 4.0]), jnp.array([[0], [0], [2]])), shape=(3,)), None]
    by_norm, by_value = (
        tx.update(grads, ())[0] for tx in (optim.clip_grad_norm(1), optim.clip_grad_value(2.5))
    )
    assert_close(by_norm[0].todense(), [3 / 5.000001, 0, 4 / 5.000001])
    assert_equal(by_value[0].todense(), [2.5, 0, 2.5])
    assert by_norm[1] is None
