"""The port of `reinforce.py`, in plain JAX and optax. It masks the padding, where torch drops it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

OBSERVATIONS, ACTIONS, HIDDEN = 4, 2, 8
GAMMA, MIN_STD = 0.9, 0.05
BASELINE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.03
OPTIMIZER = optax.adam(3e-3)
Params = dict[str, Any]
Episodes = tuple[Array, ...]


def init(key: Array) -> Params:
    shapes = {
        "trunk": (OBSERVATIONS, HIDDEN),
        "mean": (HIDDEN, ACTIONS),
        "std": (HIDDEN, ACTIONS),
        "baseline": (HIDDEN, 1),
    }
    glorot = jax.nn.initializers.glorot_uniform()
    return {
        name: {"kernel": glorot(jax.random.fold_in(key, i), shape), "bias": jnp.zeros(shape[1])}
        for i, (name, shape) in enumerate(shapes.items())
    }


def dense(layer: Params, x: Array) -> Array:
    return jnp.dot(x, layer["kernel"]) + layer["bias"]


def forward(params: Params, obs: Array) -> tuple[Array, Array, Array]:
    features = jnp.tanh(dense(params["trunk"], obs))
    mean = dense(params["mean"], features)
    std = jax.nn.softplus(dense(params["std"], features)) + MIN_STD
    baseline = dense(params["baseline"], features)[..., 0]
    return mean, std, baseline


def discounted_returns(rewards: Array) -> Array:
    time = jnp.arange(rewards.shape[1])
    delay = time[:, None] - time[None, :]
    discounts = jnp.tril(GAMMA**delay)
    return rewards @ discounts


def masked_mean(x: Array, valid: Array) -> Array:
    return jnp.sum(x * valid) / jnp.sum(valid)


def standardize(x: Array, valid: Array) -> Array:
    centered = x - masked_mean(x, valid)
    return centered / (jnp.std(x, ddof=1, where=valid) + 1e-8)


def loss_fn(params: Params, episodes: Episodes) -> Array:
    obs, actions, rewards, valid = episodes
    returns = standardize(discounted_returns(rewards * valid), valid)
    mean, std, baseline = forward(params, obs)
    z = (actions - mean) / std
    log_probs = jnp.sum(-0.5 * z**2 - jnp.log(std) - 0.5 * jnp.log(2 * jnp.pi), axis=-1)
    advantages = returns - jax.lax.stop_gradient(baseline)
    policy_loss = -masked_mean(log_probs * advantages, valid)
    baseline_loss = masked_mean(optax.huber_loss(baseline, returns), valid)
    entropy = jnp.sum(jnp.log(std) + 0.5 * jnp.log(2 * jnp.pi * jnp.e), axis=-1)
    return policy_loss + BASELINE_WEIGHT * baseline_loss - ENTROPY_WEIGHT * masked_mean(entropy, valid)


@jax.jit
def train_step(params: Params, opt_state: optax.OptState, batch: Episodes) -> tuple[Params, optax.OptState]:
    updates, opt_state = OPTIMIZER.update(jax.grad(loss_fn)(params, batch), opt_state)
    return optax.apply_updates(params, updates), opt_state
