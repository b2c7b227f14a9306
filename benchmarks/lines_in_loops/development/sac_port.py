"""The port of `sac.py`, in Linen with a `TrainState` for each optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import Array

ACTIONS, HIDDEN = 2, 8
GAMMA, TAU = 0.98, 0.05
TARGET_ENTROPY = -ACTIONS
Params = Any
Batch = dict[str, Array]


class Actor(nn.Module):
    @nn.compact
    def __call__(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        features = nn.relu(nn.Dense(HIDDEN, name="hidden")(obs))
        mean = nn.Dense(ACTIONS, name="mean")(features)
        log_std = jnp.clip(nn.Dense(ACTIONS, name="log_std")(features), -5, 2)
        action = jnp.tanh(mean + jnp.exp(log_std) * noise)
        gaussian_log_prob = -0.5 * noise**2 - log_std - 0.5 * jnp.log(2 * jnp.pi)
        log_slope = jnp.log(1 - action**2 + 1e-6)
        log_prob = jnp.sum(gaussian_log_prob - log_slope, axis=-1)
        return action, log_prob


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        x = jnp.concatenate([obs, action], axis=-1)
        x = nn.relu(nn.Dense(HIDDEN, name="hidden")(x))
        return nn.Dense(1, name="out")(x).squeeze(-1)


class Critics(nn.Module):
    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        q1 = Critic(name="q1")(obs, action)
        q2 = Critic(name="q2")(obs, action)
        return jnp.stack([q1, q2])


class CriticState(TrainState):
    target_params: Params


def init(key: Array, batch: Batch) -> Params:
    actor_key, critic_key = jax.random.split(key)
    return {
        "actor": Actor().init(actor_key, batch["obs"], batch["noise"])["params"],
        "critics": Critics().init(critic_key, batch["obs"], batch["action"])["params"],
        "temperature": {"log_alpha": jnp.float32(-1.2)},
    }


def create_states(params: Params) -> dict[str, TrainState]:
    actor = TrainState.create(apply_fn=Actor().apply, params=params["actor"], tx=optax.adam(3e-4))
    critics = CriticState.create(
        apply_fn=Critics().apply,
        params=params["critics"],
        target_params=params["critics"],
        tx=optax.adam(1e-3),
    )
    temperature = TrainState.create(apply_fn=None, params=params["temperature"], tx=optax.adam(1e-3))
    return {"actor": actor, "critics": critics, "temperature": temperature}


def soft_target(actor: TrainState, critics: CriticState, alpha: Array, batch: Batch) -> Array:
    action, log_prob = actor.apply_fn({"params": actor.params}, batch["next_obs"], batch["next_noise"])
    next_qs = critics.apply_fn({"params": critics.target_params}, batch["next_obs"], action)
    next_value = next_qs.min(axis=0) - alpha * log_prob
    return batch["reward"] + GAMMA * (1 - batch["done"]) * next_value


@jax.jit
def train_step(states: dict[str, Any], batch: Batch) -> dict[str, Any]:
    actor, critics, temperature = states["actor"], states["critics"], states["temperature"]
    alpha = jnp.exp(temperature.params["log_alpha"])
    target = soft_target(actor, critics, alpha, batch)

    def critic_loss(params: Params) -> Array:
        qs = critics.apply_fn({"params": params}, batch["obs"], batch["action"])
        squared_errors = (qs - target) ** 2
        return squared_errors.mean(axis=1).sum()

    critics = critics.apply_gradients(grads=jax.grad(critic_loss)(critics.params))

    def actor_loss(params: Params) -> tuple[Array, Array]:
        action, log_prob = actor.apply_fn({"params": params}, batch["obs"], batch["noise"])
        q = critics.apply_fn({"params": critics.params}, batch["obs"], action).min(axis=0)
        loss = jnp.mean(alpha * log_prob - q)
        return loss, log_prob

    grads, log_prob = jax.grad(actor_loss, has_aux=True)(actor.params)
    actor = actor.apply_gradients(grads=grads)

    def alpha_loss(params: Params) -> Array:
        entropy = -log_prob.mean()
        return params["log_alpha"] * (entropy - TARGET_ENTROPY)

    temperature = temperature.apply_gradients(grads=jax.grad(alpha_loss)(temperature.params))
    target_params = optax.incremental_update(critics.params, critics.target_params, TAU)
    critics = critics.replace(target_params=target_params)
    return {"actor": actor, "critics": critics, "temperature": temperature}
