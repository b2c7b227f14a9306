"""A whole Equinox model, with its functions and settings, stands wherever parameters do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgrad
from jaxgrad import optim
from parity_tests.helpers import assert_close, normal

MODEL = eqx.nn.Sequential(
    [eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)]
)
BATCHES = normal(0, (3, 2))


def loss(model, x):
    return jnp.sum(model(x) ** 2)


def trained(tx, is_trained=eqx.is_inexact_array):
    model = MODEL
    state = tx.init(eqx.filter(model, is_trained))
    for x in BATCHES:
        weights, rest = eqx.partition(model, is_trained)
        grads = jax.grad(lambda weights, rest, x: loss(eqx.combine(weights, rest), x))(weights, rest, x)
        updates, state = eqx.filter_jit(tx.update)(grads, state, model)
        model = eqx.apply_updates(model, updates)
    return eqx.filter(model, eqx.is_array)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_trained", [eqx.is_inexact_array, lambda x: eqx.is_array(x) and x.ndim == 2])
def test_it_works_as_params_as_it_does_in_optax(is_trained):
    ours = optax.chain(optim.clip_grad_norm(1e9), optim.adamw(0.1), optim.kahan_sum(), optim.ema())
    assert_close(
        trained(optim.grad_scaler(ours, 1.0), is_trained),
        trained(optax.adamw(0.1, weight_decay=0.01), is_trained),
    )


def test_unroll_returns_the_whole_model():
    tx = optim.adamw(0.1)
    model, _, _ = jaxgrad.unroll(tx, loss, MODEL, tx.init(eqx.filter(MODEL, eqx.is_array)), BATCHES)
    assert_close(eqx.filter(model, eqx.is_array), trained(tx))
    assert model[1].p == 0.5 and model[0].activation is MODEL[0].activation
