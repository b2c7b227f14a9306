"""Each refusal that gives advice: the program that it stops, and the one that follows its first advice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad
from jaxgrad import nn, optim
from jaxgrad.nn import functional as F
from jaxgrad.nn import unit_scaled as U
from parity_tests.helpers import assert_close

X = np.array([[0.3, 1.25]])
KEY = jax.random.key(0)


def slope(op, **options):
    return jax.jvp(lambda x: op(x, forward_mode=True, **options), (-1.5,), (2.0,))[1]


def descent(loss_fn=lambda p, _: p**2 / 2, batches=None, **options):
    tx = optim.sgd(0.5)
    return jaxgrad.unroll(tx, loss_fn, 1.0, tx.init(1.0), batches, **options)[0]


def transposed(kernel_size):
    layer = nn.ConvTranspose(
        1, 1, kernel_size, bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    return layer(jnp.ones((1, 1, 1, 1)))


def scaled_floor(detach):
    floor = jaxgrad.gradient_op(lambda x, size: jnp.floor(x) * size, lambda g, x, size: g * size)
    return jax.grad(lambda x: floor(x, detach(x)))(2.5)


def kernel_gradient(batch_size):
    return jax.grad(lambda w: U.linear(jnp.ones((2, 2, 1)), w, batch_size=batch_size).sum())(jnp.ones((1, 1)))


# The advice: a call, its refused arguments, those that follow the advice, and the result of the latter.
ROWS = {
    "give at least one": (lambda top: jaxgrad.clip(X, None, top), [None], [1.0], [[0.3, 1]]),
    "gradient='identity'": (
        lambda rule: slope(jaxgrad.lower_bound, bound=0.0, gradient=rule),
        ["identity_if_towards"],
        ["identity"],
        2,
    ),
    "so no shift": (lambda by: slope(jaxgrad.scaled_gradient_ext, scale=3.0, shift=by), [1.0], [None], 6),
    "so backward=None": (lambda to: slope(jaxgrad.round_to_dtype, backward=to), ["float16"], [None], 2),
    "detach it with jax.lax.stop_gradient": (scaled_floor, [lambda x: x], [jax.lax.stop_gradient], 2.5),
    "give one number": (
        lambda step: jaxgrad.fake_quantize(X, step, 0, 0, 7),
        [np.array([0.25, 0.5])],
        [0.25],
        [[0.25, 1.25]],
    ),
    "or an axis for one per channel": (
        lambda axis: jaxgrad.fake_quantize(X, np.array([0.25, 1]), 0, 0, 7, axis=axis),
        [None],
        [1],
        [[0.25, 1]],
    ),
    "give exactly one of key and noise": (lambda key: jaxgrad.stochastic_round(2.0, key), [None], [KEY], 2),
    "key must come from jax.random.key": (lambda key: jaxgrad.stochastic_round(2.0, key), [0], [KEY], 2),
    "give exactly one of size": (
        lambda factor: F.interpolate(X[None], 2, factor),
        [2.0],
        [None],
        [[X[0], X[0]]],
    ),
    "needs scale_factor, and not size": (
        lambda size, factor: F.interpolate(X[None], size, factor, recompute_scale_factor=True),
        [2, None],
        [None, 2.0],
        [[X[0], X[0]]],
    ),
    "ignore_index is for integer labels": (
        lambda target: F.cross_entropy(np.zeros((2, 2)), target, ignore_index=0),
        [np.eye(2)],
        [np.arange(2)],
        np.log(2),
    ),
    "give it one number for each": (transposed, [2], [(2, 2)], np.ones((1, 2, 2, 1))),
    "count every position": (kernel_gradient, [2], [4], [[2]]),
    "needs a key": (lambda key: U.dropout(jnp.zeros(1), key=key), [None], [KEY], [0]),
    "needs a dropout_key": (
        lambda key: U.scaled_dot_product_attention(X, X, 0 * X, dropout_p=0.5, dropout_key=key),
        [None],
        [KEY],
        [[0, 0]],
    ),
    r"Pass matrix_axes=, with \(-2, -1\)": (
        lambda axes: U.learning_rates(np.ones((3, 16, 5)), "weight", matrix_axes=axes),
        [None],
        [(-2, -1)],
        0.25,
    ),
    "steps must be given": (lambda steps: descent(steps=steps), [None], [2], 0.25),
    "needs a leading axis": (lambda batches: descent(batches=batches), [1.0], [np.ones(2)], 0.25),
    r"must return \(loss, aux\)": (
        lambda loss_fn: descent(loss_fn, steps=1, has_aux=True),
        [lambda p, _: p],
        [lambda p, _: (p, None)],
        0.5,
    ),
    "needs lr": (
        lambda lr: jaxgrad.calc_delta_theta(optim.adam(), X, None, X, True, lr),
        [None],
        [2.0],
        -2 * X,
    ),
}


@pytest.mark.sampled(10)
@pytest.mark.parametrize("advice", ROWS)
def test_the_advice_gives_the_right_result(advice):
    call, refused, advised, expected = ROWS[advice]
    with pytest.raises((TypeError, ValueError), match=advice):
        call(*refused)
    assert_close(np.asarray(call(*advised)), np.array(expected, float))


def test_causal_attention_over_one_token_returns_its_value():
    x = jnp.full((1, 1, 2), 3.0)
    assert_close(U.scaled_dot_product_attention(x, x, x, is_causal=True), x)
