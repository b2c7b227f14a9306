"""The port of `mappo.py`, in NNX. It works with log-probabilities, where torch has a distribution."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

AGENTS, OBSERVATIONS, ACTIONS, HIDDEN = 3, 4, 5, 8
CLIP, ENTROPY_WEIGHT, MAX_NORM = 0.2, 0.02, 0.5
Batch = dict[str, Array]
Optimizers = dict[str, nnx.Optimizer]


class Actor(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(OBSERVATIONS + AGENTS, HIDDEN, rngs=rngs)
        self.out = nnx.Linear(HIDDEN, ACTIONS, rngs=rngs)

    def __call__(self, obs: Array, available: Array) -> Array:
        ids = jnp.tile(jnp.eye(AGENTS), (obs.shape[0], 1, 1))
        x = jnp.concatenate([obs, ids], axis=-1)
        x = nnx.tanh(self.hidden(x))
        logits = jnp.where(available, self.out(x), -1e10)
        return jax.nn.log_softmax(logits, axis=-1)


class Critic(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(AGENTS * OBSERVATIONS, HIDDEN, rngs=rngs)
        self.norm = nnx.LayerNorm(HIDDEN, epsilon=1e-5, rngs=rngs)
        self.out = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, obs: Array) -> Array:
        world_state = obs.reshape(obs.shape[0], -1)
        x = nnx.relu(self.hidden(world_state))
        return self.out(self.norm(x)).squeeze(-1)


class Team(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.actor = Actor(rngs)
        self.critic = Critic(rngs)


def create_optimizers(team: Team) -> Optimizers:
    def clipped_adam(net: nnx.Module, learning_rate: float) -> nnx.Optimizer:
        tx = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adam(learning_rate, eps=1e-5))
        return nnx.Optimizer(net, tx, wrt=nnx.Param)

    return {"actor": clipped_adam(team.actor, 5e-4), "critic": clipped_adam(team.critic, 1e-3)}


def advantages_of(batch: Batch) -> Array:
    raw = batch["returns"] - batch["values"]
    return (raw - jnp.mean(raw)) / (jnp.std(raw, ddof=1) + 1e-5)


def actor_loss(actor: Actor, batch: Batch, advantages: Array) -> Array:
    log_policy = actor(batch["obs"], batch["available"])
    log_probs = jnp.take_along_axis(log_policy, batch["actions"][..., None], axis=-1).squeeze(-1)
    ratio = jnp.exp(log_probs - batch["log_probs"])
    unclipped = -advantages[:, None] * ratio
    clipped = -advantages[:, None] * jnp.clip(ratio, 1.0 - CLIP, 1.0 + CLIP)
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)
    per_agent = jnp.maximum(unclipped, clipped) - ENTROPY_WEIGHT * entropy
    return jnp.mean(per_agent, where=batch["alive"])


def critic_loss(critic: Critic, batch: Batch) -> Array:
    values = critic(batch["obs"])
    near_values = jnp.clip(values, batch["values"] - CLIP, batch["values"] + CLIP)
    losses = optax.huber_loss(values, batch["returns"])
    near_losses = optax.huber_loss(near_values, batch["returns"])
    return jnp.maximum(losses, near_losses).mean()


@nnx.jit
def train_step(team: Team, optimizers: Optimizers, batch: Batch) -> None:
    actor_grads = nnx.grad(actor_loss)(team.actor, batch, advantages_of(batch))
    critic_grads = nnx.grad(critic_loss)(team.critic, batch)
    optimizers["actor"].update(team.actor, actor_grads)
    optimizers["critic"].update(team.critic, critic_grads)
