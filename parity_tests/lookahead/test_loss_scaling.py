"""`unroll` with an `optim.grad_scaler` in the optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad
from jaxgrad import optim
from parity_tests.helpers import assert_close, assert_equal, normal

PARAMS = {"a": normal(0, 3), "b": normal(1, 3)}
BATCHES = normal(2, (4, 3))


def loss(p, x):
    return jnp.sum(jnp.tanh(p["a"] * x + p["b"]) ** 2)


def parts(a, b):
    return optax.partition({"a": a, "b": b}, {"a": "a", "b": "b"})


# Each takes `scaled`, which is `optim.grad_scaler` or does nothing.
OPTIMIZERS = {
    "alone": lambda scaled, lr: scaled(optim.sgd(lr, momentum=0.9)),
    "after clipping": lambda scaled, lr: optax.chain(optax.clip(0.3), scaled(optim.sgd(lr))),
    "before an average": lambda scaled, lr: optax.chain(scaled(optim.sgd(lr)), optim.ema()),
    "before noise": lambda scaled, lr: optax.chain(scaled(optim.sgd(lr)), optax.add_noise(0.01, 0.5, 0)),
    "accumulating": lambda scaled, lr: scaled(optax.MultiSteps(optim.sgd(lr), 2)),
    "one part": lambda scaled, lr: parts(scaled(optim.sgd(lr)), optax.sgd(lr)),
    "two scales": lambda scaled, lr: parts(scaled(optim.sgd(lr)), scaled(optim.sgd(lr), init_scale=8.0)),
    "injected": lambda scaled, lr: optax.inject_hyperparams(lambda lr: scaled(optim.sgd(lr)))(lr),
    "with the loss": lambda scaled, lr: scaled(optax.polyak_sgd(scaling=lr)),
    "disabled": lambda scaled, lr: scaled(optim.sgd(lr), enabled=False),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_derivatives_are_those_without_a_scaler(name):
    def results(scaled):
        def final(params, lr):
            tx = OPTIMIZERS[name](scaled, lr)
            params, _, losses = jaxgrad.unroll(tx, loss, params, tx.init(params), BATCHES)
            return loss(params, 1.0), (params, losses)

        return jax.jit(jax.grad(final, (0, 1), has_aux=True))(PARAMS, 0.1)

    assert_close(results(optim.grad_scaler), results(lambda tx, **_: tx))


def half_loss(p, x, factor):
    return factor * jnp.sum((p.astype(jnp.float16) * x.astype(jnp.float16)).astype(jnp.float32) ** 2) / 2


def test_overflows_are_skipped_as_in_a_loop():
    tx, p = optim.grad_scaler(optim.sgd(0.1), 2.0**17, growth_interval=2), jnp.ones(2, jnp.float32)
    xs = jnp.ones((7, 2))
    actual = jaxgrad.unroll(tx, lambda p, x: half_loss(p, x, 1.0), p, tx.init(p), xs)[:2]

    @jax.jit
    def step(p, state, x):
        updates, state = tx.update(jax.grad(half_loss)(p, x, optim.loss_scale(state)), state, p)
        return p + updates, state

    expected = p, tx.init(p)
    for x in xs:
        expected = step(*expected, x)
    assert_equal(actual, expected)
    np.testing.assert_allclose(actual[0], 0.9**4, 1e-3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize(("factor", "steps"), [(1.0, 2), (1e-8, 3)])
def test_derivatives_in_float16_neither_underflow_nor_see_a_skipped_step(factor, steps, mode):
    """The second batch overflows. With a factor of 1 the first does too, and with 1e-8 it needs the scale."""

    def final(p, lr):
        tx, xs = optim.grad_scaler(optim.sgd(lr / factor)), jnp.array([1, 1e5, 1, 1])
        return 0.01 * jaxgrad.unroll(tx, lambda p, x: half_loss(p, x, factor), p, tx.init(p), xs)[0]

    # That is 0.01 * p * (1 - lr)**steps.
    expected = 0.01 * 0.9**steps, -0.01 * steps * 0.9 ** (steps - 1)
    np.testing.assert_allclose(jax.jit(mode(final, (0, 1)))(jnp.float32(1), jnp.float32(0.1)), expected, 2e-3)


def test_the_nnx_form():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optim.grad_scaler(optim.sgd(0.5), 8.0, growth_interval=3), wrt=nnx.Param)
    model, optimizer, _ = jaxgrad.nn.unroll(optimizer, model, lambda m, x: m(x).sum(), jnp.ones((3, 1)))
    assert (model.bias[0], optim.loss_scale(optimizer)) == (-1.5, 16)


def test_accumulation_around_the_scaler_is_refused():
    """The row "accumulating" follows the advice."""
    tx = optax.MultiSteps(optim.grad_scaler(optim.sgd(0.1)), 2)
    with pytest.raises(ValueError, match=r"write grad_scaler\(optax.MultiSteps"):
        jaxgrad.unroll(tx, loss, PARAMS, tx.init(PARAMS), BATCHES)
