"""jaxgrad's ops against values worked out by hand. No torch is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxgrad
from parity_tests.helpers import OP, assert_close, assert_equal, normal, value_and_pullback
from parity_tests.ops.by_hand import BAD, CLOSE, EXACT, check_integers


def array(values):
    return jnp.array(values, jnp.float32 if np.array(values).dtype.kind == "f" else None)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", EXACT | CLOSE)
def test_by_hand(name):
    call, dtype, x, g, value, gradient = (EXACT | CLOSE)[name]

    def both(x, g):
        return value_and_pullback(lambda x: call(jaxgrad, x, array), x, g)

    for fn in (both, jax.jit(both)):
        actual = fn(jnp.array(x, dtype), jnp.array(g, dtype))
        assert actual[1].dtype == dtype
        assert_close(actual, (np.array(value, float), np.array(gradient, float)), OP[dtype] * (name in CLOSE))


@pytest.mark.parametrize(("call", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jaxgrad, jnp.ones((2, 3)), array)


def test_integers():
    check_integers(jaxgrad, array)


def test_errors_name_the_leaf():
    with pytest.raises(ValueError, match=r"x\['b'\]\[1\] of shape \(3,\)"):
        jaxgrad.scaled_gradient({"b": [jnp.ones(2), jnp.ones(3)]}, jnp.ones(2))
    with pytest.raises(ValueError, match="surrogate has the structure"):
        jaxgrad.straight_through({"a": 1.0}, {"b": 1.0})
    with pytest.raises(ValueError, match=r"fn must return an array of shape \(2,\) for x\[0\]"):
        jaxgrad.map_gradient([jnp.ones(2)], jnp.sum)
    with pytest.raises(ValueError, match="key and noise"):
        jaxgrad.stochastic_round(1.0)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda b: jax.lax.map(f, b[None])[0]]
)
@pytest.mark.parametrize(
    "op", [jaxgrad.lower_bound, jaxgrad.upper_bound, lambda x, b: jaxgrad.clip(x, b, None)]
)
def test_a_differentiated_bound_raises(op, wrap):
    with pytest.raises(ValueError, match="detach"):
        jax.grad(wrap(lambda b: op(1.0, b)))(jnp.array(0.0))
    assert jax.grad(wrap(lambda b: op(b, jax.lax.stop_gradient(b))))(jnp.array(0.0)) == 1


def test_the_rule_is_applied_again_at_each_order():
    def cube(x):
        return jaxgrad.scaled_gradient(x, 0.5) ** 3

    def scanned(x):
        return jax.lax.scan(lambda x, _: (cube(x), None), x, length=1)[0]

    for fn in (cube, scanned):
        assert (jax.grad(fn)(2.0), jax.grad(jax.grad(fn))(2.0), jax.hessian(fn)(2.0)) == (6, 3, 3)
        assert jax.grad(jax.hessian(fn))(2.0) == 0.75


def test_scales_get_no_gradient_except_in_multi_tensor_scale():
    for op in (jaxgrad.scaled_gradient, jaxgrad.scale_fwd, jaxgrad.scale_bwd):
        assert jax.grad(op, 1)(2.0, 3.0) == 0
    assert jax.grad(lambda s: jaxgrad.scaled_gradient_ext(2.0, scale=s, shift=s))(3.0) == 0
    assert jax.grad(lambda s: sum(jaxgrad.multi_tensor_scale([2.0, 5.0], s)))(3.0) == 7
    hessian = jax.hessian(lambda v: jaxgrad.multi_tensor_scale(v[1], v[0]) ** 2)(jnp.array([2.0, 3.0]))
    assert_equal(hessian, [[18, 24], [24, 8]])


def test_clip_gradient_norm_spans_the_tree():
    def loss(tree):
        clipped = jaxgrad.clip_gradient_norm(tree | {"n": jnp.array(7)}, 1.0)
        return 3 * clipped["a"] + 4 * clipped["b"] + clipped["n"]

    assert_close(jax.grad(loss)({"a": 1.0, "b": 1.0}), [3 / 5.000001, 4 / 5.000001])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_stochastic_round_is_unbiased(dtype):
    x = jnp.full(200_000, -1 + 2**-8, dtype)
    first, second = jaxgrad.stochastic_round([x, x], jax.random.key(0))
    assert set(first.tolist()) == {-1, 0}
    assert abs(first.astype(float).mean() - float(x[0])) < 4 * (2**-8 / x.size) ** 0.5
    assert (first != second).any()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("alpha", [0.0, 1e-30, 1e-3, 0.018, 0.02, 0.99, 1.0, 7.0, 30.0, 200.0, 1e9, np.inf])
@pytest.mark.parametrize("op", [jaxgrad.soft_round, jaxgrad.soft_round_inverse])
def test_soft_round_is_stable(op, alpha):
    x = np.append(normal(0, 50, "float32"), np.float32([-2, 0, 1e-20, -1e-9, 0.5, 3e7]))
    both = jax.jit(lambda x, alpha: value_and_pullback(lambda x: op(x, alpha), x, jnp.ones_like(x)))
    value, gradient = both(x, alpha)
    assert_close(value[:-1], both(x.astype(float), alpha)[0][:-1], OP["float32"])
    assert value[-1] == x[-1]
    assert np.isfinite(gradient[:50]).all() and not np.isnan(gradient).any()


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [1e-5, 2e-4, 0.5, 3.0])
def test_soft_round_inverts_and_has_true_derivatives(alpha):
    x = jnp.asarray(3 * normal(0, 20))
    assert_close(jaxgrad.soft_round_inverse(jaxgrad.soft_round(x, alpha), alpha), x)
    for op in (jaxgrad.soft_round, jaxgrad.soft_round_inverse):
        check_grads(jax.jit(op), (x, alpha + 1e-2), order=2, modes=["rev"], eps=1e-6)
