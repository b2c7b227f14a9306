"""The port of `diffusion.py`, in Linen with a `TrainState`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import Array

FEATURES, HIDDEN, FREQUENCIES = 5, 8, 3
TIMESTEPS, FIRST_BETA, LAST_BETA = 20, 0.01, 0.3
MAX_PERIOD, MAX_SNR = 100.0, 3.0
Params = dict[str, Any]
Batch = tuple[Array, ...]


def embed_time(t: Array) -> Array:
    frequencies = MAX_PERIOD ** (-jnp.arange(FREQUENCIES) / FREQUENCIES)
    angles = jnp.outer(t, frequencies)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, x: Array, t: Array) -> Array:
        condition = nn.Dense(2 * HIDDEN, name="time")(embed_time(t))
        scale, shift = jnp.split(condition, 2, axis=-1)
        h = nn.Dense(HIDDEN, name="stem")(x)
        modulated = nn.silu(h * (1 + scale) + shift)
        h = h + nn.Dense(HIDDEN, name="block")(modulated)
        return nn.Dense(FEATURES, name="out")(nn.silu(h))


def init(key: Array) -> Params:
    return Denoiser().init(key, jnp.zeros((1, FEATURES)), jnp.zeros(1, int))["params"]


def create_state(params: Params) -> TrainState:
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3, weight_decay=0.05))
    return TrainState.create(apply_fn=Denoiser().apply, params=params, tx=tx)


def schedule() -> Array:
    """Return the share of the signal's variance that is left at each timestep."""
    betas = jnp.linspace(FIRST_BETA, LAST_BETA, TIMESTEPS)
    return jnp.cumprod(1 - betas)


def add_noise(clean: Array, noise: Array, alpha_bar: Array) -> Array:
    signal_scale = jnp.sqrt(alpha_bar)[:, None]
    noise_scale = jnp.sqrt(1 - alpha_bar)[:, None]
    return signal_scale * clean + noise_scale * noise


@jax.jit
def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
    clean, t, noise = batch

    def loss_fn(params: Params) -> Array:
        alpha_bar = schedule()[t]
        predicted = state.apply_fn({"params": params}, add_noise(clean, noise, alpha_bar), t)
        errors = jnp.mean((predicted - noise) ** 2, axis=-1)
        snr = alpha_bar / (1 - alpha_bar)
        weights = jnp.minimum(MAX_SNR / snr, 1.0)
        return jnp.mean(weights * errors)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss
