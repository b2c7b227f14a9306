"""`unroll(remat=True)` has the derivatives of the plain one, in a fraction of its memory."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad
from jaxgrad import optim
from parity_tests.helpers import TRAJECTORY, assert_close, mesh, normal

LAYERS = 12


def block(h, w):
    """Its activations are many times its input, and its false gradient has no symmetric Hessian."""
    wide = jnp.tanh(h[..., None] * jnp.arange(1.0, 17.0))
    return h + jaxgrad.scaled_gradient(jnp.sin(wide).mean(-1), -0.5) @ w


def scanned(layer):
    return lambda h, ws: jax.lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0]


class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        return block(h, self.param("w", nn.initializers.zeros, (4, 4)))


def in_nnx(h, w):
    return nnx.remat(lambda layer, h: block(h, layer["w"][...]))(nnx.Dict(w=nnx.Param(w)), h)


def clipping(h, w):
    return jax.checkpoint(lambda h, w: jaxgrad.clip_gradient(block(h, w), -10.0, 10.0))(h, w)


DOTS = jax.checkpoint_policies.dots_saveable
MODELS = {
    "checkpoint": scanned(jax.checkpoint(block)),
    "policy": scanned(jax.checkpoint(block, policy=DOTS, prevent_cse=False)),
    "nnx": scanned(in_nnx),
    "linen": scanned(lambda h, w: nn.remat(Block)().apply({"params": {"w": w}}, h)),
    "equinox": scanned(eqx.filter_checkpoint(block)),
    "jit": jax.jit(scanned(jax.jit(jax.checkpoint(block)))),
    "cond": scanned(lambda h, w: jax.lax.cond(w[0, 0] < 9, jax.checkpoint(block), lambda h, w: h, h, w)),
    "nested": scanned(jax.checkpoint(lambda h, w: jax.checkpoint(block)(h, w) * 0.9)),
    "clipped gradient": scanned(clipping),
}


def after_two_steps(model, remat):
    def outer(ws, lr, xs):
        tx = optim.sgd(lr, momentum=0.5)

        def loss(ws, x):
            return jnp.mean(model(x, ws) ** 2)

        return jnp.sum(jaxgrad.unroll(tx, loss, ws, tx.init(ws), xs, remat=remat)[0] ** 2)

    return outer


def temporaries(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", MODELS)
def test_a_models_checkpoints_hold_for_the_outer_gradient_and_do_not_change_it(name):
    arguments = normal(0, (LAYERS, 4, 4)) / 4, 0.1, normal(1, (2, 256, 4))
    plain, with_remat = (
        jax.jit(jax.grad(after_two_steps(MODELS[name], remat), (0, 1, 2))).lower(*arguments).compile()
        for remat in (False, True)
    )
    assert_close(with_remat(*arguments), plain(*arguments), TRAJECTORY["float64"])
    activations_of_one_block = 256 * 4 * 16 * 8
    # Without the checkpoints, each layer would keep several such arrays.
    assert with_remat.memory_analysis().temp_size_in_bytes < 2 * LAYERS * activations_of_one_block


def test_forward_mode_is_unchanged():
    arguments = normal(0, (2, 4, 4)) / 4, 0.1, normal(1, (2, 3, 4))
    model = scanned(jax.checkpoint(lambda h, w: jnp.tanh(h @ w)))
    slopes = [jax.jit(jax.jacfwd(after_two_steps(model, remat), 1))(*arguments) for remat in (False, True)]
    assert_close(*slopes, TRAJECTORY["float64"])


def long_run(steps, remat=True):
    def outer(p, batches):
        def loss(p, key, batch):
            key, now = jax.random.split(key)
            return jnp.sin(p * batch + jax.random.uniform(now)).sum(), key

        tx = optax.sgd(0.01, momentum=0.5)
        p, _, _, losses = jaxgrad.unroll(
            tx, loss, p, tx.init(p), batches, carry=jax.random.key(0), remat=remat
        )
        return p.sum() + (losses * jnp.arange(steps)).mean()

    return jax.value_and_grad(outer, (0, 1))


@pytest.mark.versions
@pytest.mark.sampled(1)
@pytest.mark.parametrize("steps", [6, 13, 144, 149, 216, 1733])
def test_any_number_of_steps_has_the_plain_value_and_derivatives(steps):
    arguments = normal(0, 3), normal(1, steps)
    found, expected = (jax.jit(long_run(steps, remat))(*arguments) for remat in (True, False))
    assert_close(found, expected, TRAJECTORY["float64"])


def test_a_python_number_can_be_carried_through_spare_slots():
    tx = optax.sgd(0.1)
    result = jax.eval_shape(
        lambda: jaxgrad.unroll(
            tx, lambda p, total, _: (p**2, total + p), 1.0, tx.init(1.0), None, carry=0, steps=157, remat=True
        )
    )
    assert (result[2].dtype.kind, result[3].shape) == ("f", (157,))


def adam_run(steps):
    def outer(p):
        tx = optim.adam()
        return jaxgrad.unroll(
            tx, lambda p, _: jnp.sin(p).sum(), p, tx.init(p), None, steps=steps, remat=True
        )[0]

    return jax.grad(lambda p: outer(p).sum())


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("steps", "most"), [(997, 36), (1000, 36), (1009, 36), (9973, 50), (10_007, 50)])
def test_the_number_of_saved_states_is_logarithmic(steps, most):
    p = jnp.ones(10_000)
    assert temporaries(adam_run(steps), p) <= most * 3 * p.nbytes


@pytest.mark.sampled(1)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_the_saved_states_are_sharded_like_the_parameters(axis_type):
    p = np.ones(40_000)
    with jax.set_mesh(mesh(axis_type)):
        per_device = temporaries(adam_run(157), jax.device_put(p, jax.P("d")))
    assert per_device <= 25 * 3 * p.nbytes / 4
