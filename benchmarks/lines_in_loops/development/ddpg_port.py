"""The port of `ddpg.py`, in NNX with one optimizer for the actor and one for the critic."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

OBSERVATIONS, ACTIONS, HIDDEN = 5, 2, 8
GAMMA, TAU, MAX_ACTION = 0.95, 0.02, 2.0
Batch = tuple[Array, ...]
Optimizers = tuple[nnx.Optimizer, nnx.Optimizer]


class Actor(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(OBSERVATIONS, HIDDEN, rngs=rngs)
        self.out = nnx.Linear(HIDDEN, ACTIONS, rngs=rngs)

    def __call__(self, obs: Array) -> Array:
        x = nnx.relu(self.hidden(obs))
        return jnp.tanh(self.out(x)) * MAX_ACTION


class Critic(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.Linear(OBSERVATIONS, HIDDEN, rngs=rngs)
        self.joint = nnx.Linear(HIDDEN + ACTIONS, HIDDEN, rngs=rngs)
        self.out = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, obs: Array, action: Array) -> Array:
        x = nnx.relu(self.encoder(obs))
        x = jnp.concatenate([x, action], axis=1)
        x = nnx.relu(self.joint(x))
        return self.out(x).reshape(-1)


class Networks(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.actor = Actor(rngs)
        self.critic = Critic(rngs)


class Agent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.online = Networks(rngs)
        self.target = nnx.clone(self.online)


def create_optimizers(agent: Agent) -> Optimizers:
    adam_with_l2 = optax.chain(optax.add_decayed_weights(1e-2), optax.adam(1e-3))
    return (
        nnx.Optimizer(agent.online.actor, optax.adam(1e-4), wrt=nnx.Param),
        nnx.Optimizer(agent.online.critic, adam_with_l2, wrt=nnx.Param),
    )


def critic_loss(critic: Critic, target: Networks, batch: Batch) -> Array:
    obs, action, reward, next_obs, done = batch
    next_action = target.actor(next_obs)
    next_q = target.critic(next_obs, next_action)
    backup = reward + GAMMA * jnp.where(done, 0.0, next_q)
    td_error = critic(obs, action) - backup
    return jnp.mean(td_error**2)


def actor_loss(actor: Actor, critic: Critic, obs: Array) -> Array:
    q = critic(obs, actor(obs))
    return -jnp.mean(q)


def soft_update(slow: Array, fast: Array) -> Array:
    return (1 - TAU) * slow + TAU * fast


@nnx.jit
def train_step(agent: Agent, optimizers: Optimizers, batch: Batch) -> None:
    actor, critic = agent.online.actor, agent.online.critic
    actor_optimizer, critic_optimizer = optimizers
    critic_optimizer.update(critic, nnx.grad(critic_loss)(critic, agent.target, batch))
    actor_optimizer.update(actor, nnx.grad(actor_loss)(actor, critic, batch[0]))
    nnx.update(agent.target, jax.tree.map(soft_update, nnx.state(agent.target), nnx.state(agent.online)))
