"""The port of `iql.py`, in Linen with a `TrainState` and an update function for each network."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import Array
from jax.scipy.stats import norm

ACTIONS, HIDDEN = 2, 8
GAMMA, TAU = 0.99, 0.05
EXPECTILE, BETA, MAX_WEIGHT = 0.7, 3.0, 5.0
Params = dict[str, Any]
Batch = dict[str, Array]


class MLP(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(HIDDEN, name="hidden")(x)
        x = nn.relu(x)
        return nn.Dense(self.outputs, name="out")(x)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs: Array, action: Array) -> tuple[Array, Array]:
        x = jnp.concatenate([obs, action], axis=-1)
        q1 = MLP(1, name="q1")(x)
        q2 = MLP(1, name="q2")(x)
        return q1[:, 0], q2[:, 0]


class Actor(nn.Module):
    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        mean = jnp.tanh(MLP(ACTIONS, name="mean")(obs))
        log_std = self.param("log_std", nn.initializers.zeros, (ACTIONS,))
        return mean, jnp.exp(log_std)


class Learner(NamedTuple):
    value: TrainState
    actor: TrainState
    critic: TrainState
    target_params: Params


def init(key: Array, batch: Batch) -> Params:
    value_key, actor_key, critic_key = jax.random.split(key, 3)
    return {
        "value": MLP(1).init(value_key, batch["obs"])["params"],
        "actor": Actor().init(actor_key, batch["obs"])["params"],
        "critic": Critic().init(critic_key, batch["obs"], batch["action"])["params"],
    }


def create_learner(params: Params) -> Learner:
    adam = optax.adam(3e-4)
    return Learner(
        value=TrainState.create(apply_fn=MLP(1).apply, params=params["value"], tx=adam),
        actor=TrainState.create(apply_fn=Actor().apply, params=params["actor"], tx=adam),
        critic=TrainState.create(apply_fn=Critic().apply, params=params["critic"], tx=adam),
        target_params=params["critic"],
    )


def expectile_loss(gap: Array) -> Array:
    weight = jnp.where(gap > 0, EXPECTILE, 1 - EXPECTILE)
    return weight * jnp.square(gap)


def update_value(learner: Learner, batch: Batch) -> tuple[TrainState, Array]:
    """Return the new value network, and the target critic's estimate that it was fitted to."""
    q1, q2 = learner.critic.apply_fn({"params": learner.target_params}, batch["obs"], batch["action"])
    q = jnp.minimum(q1, q2)

    def loss_fn(params: Params) -> Array:
        v = learner.value.apply_fn({"params": params}, batch["obs"])[:, 0]
        return expectile_loss(q - v).mean()

    return learner.value.apply_gradients(grads=jax.grad(loss_fn)(learner.value.params)), q


def update_actor(actor: TrainState, value: TrainState, q: Array, batch: Batch) -> TrainState:
    v = value.apply_fn({"params": value.params}, batch["obs"])[:, 0]
    advantage = q - v
    weight = jnp.minimum(jnp.exp(BETA * advantage), MAX_WEIGHT)

    def loss_fn(params: Params) -> Array:
        mean, std = actor.apply_fn({"params": params}, batch["obs"])
        log_prob = norm.logpdf(batch["action"], mean, std).sum(axis=-1)
        return -jnp.mean(weight * log_prob)

    return actor.apply_gradients(grads=jax.grad(loss_fn)(actor.params))


def update_critic(critic: TrainState, value: TrainState, batch: Batch) -> TrainState:
    next_v = value.apply_fn({"params": value.params}, batch["next_obs"])[:, 0]
    backup = batch["reward"] + GAMMA * (1 - batch["done"]) * next_v

    def loss_fn(params: Params) -> Array:
        q1, q2 = critic.apply_fn({"params": params}, batch["obs"], batch["action"])
        errors = optax.l2_loss(q1, backup) + optax.l2_loss(q2, backup)
        return errors.mean()

    return critic.apply_gradients(grads=jax.grad(loss_fn)(critic.params))


@jax.jit
def train_step(learner: Learner, batch: Batch) -> Learner:
    value, q = update_value(learner, batch)
    actor = update_actor(learner.actor, value, q, batch)
    critic = update_critic(learner.critic, value, batch)
    target_params = optax.incremental_update(critic.params, learner.target_params, TAU)
    return Learner(value, actor, critic, target_params)
