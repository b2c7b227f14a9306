"""The port of `vae.py`, in Linen. Its `TrainState` holds a key, into which each step folds its number."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training import train_state
from jax import Array

PIXELS, HIDDEN, LATENT = 12, 8, 3
KL_WEIGHT, WARMUP_STEPS = 0.8, 5
Params = dict[str, Any]


class VAE(nn.Module):
    def setup(self) -> None:
        self.encoder = nn.Dense(HIDDEN)
        self.moments = nn.Dense(2 * LATENT)
        self.decoder = nn.Dense(HIDDEN)
        self.pixels = nn.Dense(PIXELS)

    def encode(self, images: Array) -> tuple[Array, Array]:
        features = nn.softplus(self.encoder(images))
        mean, log_var = jnp.split(self.moments(features), 2, axis=-1)
        return mean, log_var

    def decode(self, z: Array) -> Array:
        features = nn.softplus(self.decoder(z))
        return self.pixels(features)

    def __call__(self, images: Array, key: Array) -> tuple[Array, Array, Array]:
        mean, log_var = self.encode(images)
        std = jnp.exp(0.5 * log_var)
        noise = jax.random.normal(key, mean.shape)
        z = mean + std * noise
        return self.decode(z), mean, log_var


class TrainState(train_state.TrainState):
    key: Array


def init(key: Array) -> Params:
    params_key, noise_key = jax.random.split(key)
    return VAE().init(params_key, jnp.zeros((1, PIXELS)), noise_key)["params"]


def create_state(params: Params, key: Array) -> TrainState:
    return TrainState.create(apply_fn=VAE().apply, params=params, tx=optax.adam(1e-3), key=key)


def kl_weight(step: Array) -> Array:
    progress = (step + 1) / WARMUP_STEPS
    return KL_WEIGHT * jnp.minimum(progress, 1.0)


@jax.jit
def train_step(state: TrainState, images: Array) -> TrainState:
    key = jax.random.fold_in(state.key, state.step)

    def loss_fn(params: Params) -> Array:
        logits, mean, log_var = state.apply_fn({"params": params}, images, key)
        reconstruction = optax.sigmoid_binary_cross_entropy(logits, images).sum(axis=-1)
        kl = 0.5 * jnp.sum(jnp.exp(log_var) + mean**2 - 1 - log_var, axis=-1)
        return reconstruction.mean() + kl_weight(state.step) * kl.mean()

    return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))
