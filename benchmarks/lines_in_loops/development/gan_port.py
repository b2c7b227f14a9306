"""The port of `gan.py`, with Linen's modules and plain optax. The generator's update is under `lax.cond`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

LATENT, FEATURES, HIDDEN = 3, 5, 8
GENERATOR_PERIOD = 2
G_OPTIMIZER = optax.adam(2e-4, b1=0.5)
D_OPTIMIZER = optax.adam(4e-4, b1=0.5)
Params = dict[str, Any]


class Generator(nn.Module):
    @nn.compact
    def __call__(self, z: Array) -> Array:
        x = nn.Dense(HIDDEN, name="hidden")(z)
        x = nn.silu(x)
        x = nn.Dense(FEATURES, name="out")(x)
        return jnp.tanh(x)


class Discriminator(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(HIDDEN, name="hidden")(x)
        x = nn.leaky_relu(x, negative_slope=0.2)
        return nn.Dense(1, name="out")(x)


class OptStates(NamedTuple):
    generator: optax.OptState
    discriminator: optax.OptState
    iteration: Array


def init(key: Array) -> Params:
    g_key, d_key = jax.random.split(key)
    return {
        "generator": Generator().init(g_key, jnp.zeros((1, LATENT)))["params"],
        "discriminator": Discriminator().init(d_key, jnp.zeros((1, FEATURES)))["params"],
    }


def init_optimizers(params: Params) -> OptStates:
    g_state = G_OPTIMIZER.init(params["generator"])
    d_state = D_OPTIMIZER.init(params["discriminator"])
    return OptStates(g_state, d_state, jnp.int32(0))


def sample_latents(key: Array, count: int) -> Array:
    return jax.random.normal(key, (count, LATENT))


def discriminator_loss(d_params: Params, g_params: Params, real: Array, z: Array) -> Array:
    fake = Generator().apply({"params": g_params}, z)
    real_logits = Discriminator().apply({"params": d_params}, real)
    fake_logits = Discriminator().apply({"params": d_params}, fake)
    real_loss = optax.sigmoid_binary_cross_entropy(real_logits, jnp.full_like(real_logits, 0.9)).mean()
    fake_loss = jax.nn.softplus(fake_logits).mean()
    return 0.5 * (real_loss + fake_loss)


def generator_loss(g_params: Params, d_params: Params, z: Array) -> Array:
    fake = Generator().apply({"params": g_params}, z)
    logits = Discriminator().apply({"params": d_params}, fake)
    return -jax.nn.log_sigmoid(logits).mean()


@jax.jit
def train_step(params: Params, states: OptStates, batch: tuple[Array, Array]) -> tuple[Params, OptStates]:
    real, key = batch
    z = sample_latents(key, len(real))

    d_grads = jax.grad(discriminator_loss)(params["discriminator"], params["generator"], real, z)
    d_updates, d_state = D_OPTIMIZER.update(d_grads, states.discriminator)
    d_params = optax.apply_updates(params["discriminator"], d_updates)

    def update_generator(g_params: Params, g_state: optax.OptState) -> tuple[Params, optax.OptState]:
        g_grads = jax.grad(generator_loss)(g_params, d_params, z)
        g_updates, g_state = G_OPTIMIZER.update(g_grads, g_state)
        return optax.apply_updates(g_params, g_updates), g_state

    def keep_generator(g_params: Params, g_state: optax.OptState) -> tuple[Params, optax.OptState]:
        return g_params, g_state

    is_due = states.iteration % GENERATOR_PERIOD == 0
    g_params, g_state = jax.lax.cond(
        is_due, update_generator, keep_generator, params["generator"], states.generator
    )
    params = {"generator": g_params, "discriminator": d_params}
    return params, OptStates(g_state, d_state, states.iteration + 1)
