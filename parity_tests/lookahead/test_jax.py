"""Previews and unrolled steps in JAX: against the step then taken, values by hand and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxgrad
from jaxgrad import optim
from parity_tests.helpers import FINITE_DIFFERENCES, assert_close, assert_equal, normal
from parity_tests.optim.cases import BY_NAME, CASES, gradients, ids, run

every_case = pytest.mark.parametrize("case", CASES, ids=ids)


def assert_matches_finite_differences(fn, *inputs, step=1e-6, tolerance=FINITE_DIFFERENCES):
    """Along one random direction per input, each element in proportion to its size."""
    both = jax.jit(
        jax.value_and_grad(lambda inputs: (lambda y: y @ normal(9, y.shape))(ravel_pytree(fn(*inputs))[0]))
    )
    _, grads = both(inputs)
    for i, grad in enumerate(grads):
        flat, unravel = ravel_pytree(inputs[i])
        direction = flat * normal(i, flat.shape)
        ends = [
            both((*inputs[:i], unravel(flat + s * step * direction), *inputs[i + 1 :]))[0] for s in (1, -1)
        ]
        expected = (ends[0] - ends[1]) / (2 * step)
        # The floor is the rounding of the two ends, over the step.
        assert abs(ravel_pytree(grad)[0] @ direction - expected) <= tolerance * abs(expected) + 1e-9, (
            f"input {i}"
        )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "tx",
    [case.make(foreach=True) for case in CASES]
    + [optax.chain(optax.clip(0.1), optax.lion(0.1)), optax.MultiSteps(optim.adam(), 1)],
    ids=[case.name for case in CASES] + ["optax", "MultiSteps"],
)
def test_a_preview_is_the_step_then_taken(tx):
    params = BY_NAME["muon"].params()

    @jax.jit
    def step(state, grads):
        preview, same = jaxgrad.lookahead(tx).update(grads, state, params)
        assert same is state
        detached = jax.grad(lambda g: jaxgrad.calc_delta_theta(tx, g, state, params)["a"].sum())(grads)
        return preview, detached, *tx.update(grads, state, params)

    state = tx.init(params)
    for t in range(3):
        preview, detached, update, state = step(state, {k: g[t] for k, g in gradients(params, 3).items()})
        assert_equal(preview, update)
        assert not np.any(detached["a"]) and np.any(preview["a"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", [case for case in CASES if case.name != "muon"], ids=ids)
def test_derivatives_match_finite_differences(case):
    params = case.params()
    grads = gradients(params, 8)
    params, state = run(case.make(lr=0.01, foreach=True), params, {k: g[:7] for k, g in grads.items()})
    numbers = {"lr": 0.01} | {k: v for k, v in case.full.items() if np.array(v).dtype == float}

    def preview(grads, params, slots, numbers):
        now = state._replace(slots=slots[0], packed=slots[1])
        return jaxgrad.calc_delta_theta(case.make(**numbers), grads, now, params, detach_dt=False)

    numbers = jax.tree.map(jnp.asarray, numbers)
    assert_matches_finite_differences(
        preview, {k: g[7] for k, g in grads.items()}, params, (state.slots, state.packed), numbers
    )


@pytest.mark.slow
def test_muons_derivative_matches_its_iteration_in_float64():
    """Finite differences cannot see through bfloat16."""
    grad, weights = normal(0, (3, 5)), normal(1, (3, 5))

    def exact(x):
        x = x / jnp.linalg.norm(x)
        for _ in range(2):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return -0.1 * x

    tx = optim.muon(0.1, 0, ns_steps=2)
    actual = jax.grad(lambda g: jnp.vdot(weights, jaxgrad.lookahead(tx, False).update(g, tx.init(grad))[0]))(
        grad
    )
    assert_close(actual, jax.grad(lambda g: jnp.vdot(weights, exact(g)))(grad), 2**-3)


@pytest.mark.sampled(1)
@every_case
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_derivatives_are_finite_at_zero_gradients(case, dtype):
    with jax.enable_x64(dtype == "float64"):
        zeros = jax.tree.map(jnp.zeros_like, case.params(dtype))

        def moved(start, lr):
            tx = case.make(lr=lr)
            end, _, _ = jaxgrad.unroll(
                tx,
                lambda p, _: sum(jnp.sum(x * x) for x in p.values()) * 1e-9,
                start,
                tx.init(start),
                None,
                steps=2,
            )
            return ravel_pytree(end)[0].sum()

        assert np.isfinite(ravel_pytree(jax.jit(jax.grad(moved, (0, 1)))(zeros, 0.01))[0]).all()


@pytest.mark.parametrize(
    ("tx", "grad", "step", "slope"),
    [
        (optim.adam(0.1), 1e-8, -0.05, -2.5e6),
        (optim.adam(0.1), 0.0, 0.0, -1e7),
        (optim.adam(0.1), 1e-5, -0.0999000999, None),
        (optim.adam(0.1, weight_decay=0.1), -0.05, -0.1, None),
        (optim.adamw(0.1, weight_decay=0.1), 0.5, -0.11, None),
        (optim.sgd(0.1, maximize=True), 0.5, 0.05, 0.1),
        (optim.sgd(0.1, momentum=0.9, nesterov=True), 1.0, -0.19, -0.19),
    ],
)
def test_by_hand(tx, grad, step, slope):
    value, derivative = jax.value_and_grad(
        lambda g: jaxgrad.calc_delta_theta(tx, g, tx.init(1.0), 1.0, detach_dt=False)
    )(grad)
    assert_close(value, step, 1e-6)
    if slope is not None:
        assert_close(derivative, slope)


def test_betas_of_zero_have_finite_derivatives(float32):
    def preview(betas):
        tx = optim.radam(0.1, betas)
        return jaxgrad.calc_delta_theta(tx, 1.0, tx.init(1.0), None, detach_dt=False)

    assert np.isfinite(jax.jit(jax.grad(preview))(jnp.zeros(2))).all()


def test_use_sgd_change():
    tx, params = optim.adam(), [1.0, 1j, 2.0]
    assert_close(
        jaxgrad.calc_delta_theta(tx, [3.0, 1 + 2j, None], None, params, True, 0.5), [-1.5, -0.5 + 1j, 0]
    )
    with pytest.raises(ValueError, match="needs lr"):
        jaxgrad.calc_delta_theta(tx, params, None, params, use_sgd_change=True)


def regression(params, batch):
    return jnp.mean((jnp.tanh(batch[0] @ params["w"]) - batch[1]) ** 2)


def batches(steps):
    return normal(0, (steps, 6, 3)), normal(1, (steps, 6, 2))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("steps", "remat"), [(5, False), (1, True), (9, True), (11, True)])
def test_unroll_is_a_loop_and_has_its_derivatives(steps, remat):
    start, data = {"w": normal(2, (3, 2))}, batches(steps)

    def unrolled(params, numbers):
        tx = optim.adamw(numbers[0], (numbers[1], 0.99), weight_decay=numbers[2])
        params, state, losses = jaxgrad.unroll(tx, regression, params, tx.init(params), data, remat=remat)
        return params, state.slots, losses

    tx, params, losses = optim.adamw(0.05, (0.8, 0.99), weight_decay=0.1), start, []
    state, update, gradient = tx.init(start), jax.jit(tx.update), jax.jit(jax.value_and_grad(regression))
    for batch in zip(*data, strict=True):
        loss, grads = gradient(params, batch)
        updates, state = update(grads, state, params)
        params, losses = optax.apply_updates(params, updates), [*losses, loss]
    numbers = np.array([0.05, 0.8, 0.1])
    assert_close(jax.jit(unrolled)(start, numbers), (params, state.slots, np.array(losses)))
    assert_matches_finite_differences(unrolled, start, numbers)


def test_first_order_treats_gradients_as_constants():
    def final(p, lr):
        tx = optim.sgd(lr)
        end, _, (_, aux) = jaxgrad.unroll(
            tx, lambda p, _: (p**2 / 2, p), p, tx.init(p), None, steps=2, first_order=True, has_aux=True
        )
        return end, aux

    assert_equal(jax.grad(final, (0, 1), has_aux=True)(1.0, 0.25), ((1, -1.75), np.array([1, 0.75])))


@pytest.mark.parametrize(
    ("data", "steps", "message"),
    [
        (None, None, "steps must be given"),
        ([np.ones(2), np.ones(3)], None, r"batches\[1\] has 3 steps"),
        (1.0, 2, "scalar"),
    ],
)
def test_unroll_refuses_bad_batches(data, steps, message):
    with pytest.raises(ValueError, match=message):
        jaxgrad.unroll(optim.sgd(), regression, 1.0, None, data, steps=steps)
