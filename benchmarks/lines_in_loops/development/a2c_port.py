"""The port of `a2c.py`, in NNX. It estimates the advantages with a scan that runs backwards in time."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

OBSERVATIONS, ACTIONS, HIDDEN = 6, 4, 8
GAMMA, LAMBDA = 0.97, 0.9
Rollout = dict[str, Array]


class ActorCritic(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.torso = nnx.Linear(OBSERVATIONS, HIDDEN, rngs=rngs)
        self.policy = nnx.Linear(HIDDEN, ACTIONS, rngs=rngs)
        self.value = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, obs: Array) -> tuple[Array, Array]:
        features = nnx.elu(self.torso(obs))
        logits = self.policy(features)
        value = self.value(features)[..., 0]
        return logits, value


def create_optimizer(net: ActorCritic) -> nnx.Optimizer:
    rmsprop = optax.rmsprop(7e-4, decay=0.99, eps=1e-5, eps_in_sqrt=False)
    return nnx.Optimizer(net, optax.chain(optax.clip_by_global_norm(0.5), rmsprop), wrt=nnx.Param)


def advantages_and_returns(net: ActorCritic, rollout: Rollout) -> tuple[Array, Array]:
    _, values = net(rollout["obs"])
    discounts = GAMMA * (1 - rollout["dones"])
    deltas = rollout["rewards"] + discounts * values[1:] - values[:-1]

    def accumulate(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, discount = now
        advantage = delta + LAMBDA * discount * later
        return advantage, advantage

    _, advantages = jax.lax.scan(accumulate, jnp.zeros_like(deltas[0]), (deltas, discounts), reverse=True)
    returns = advantages + values[:-1]
    return advantages, returns


def loss_fn(net: ActorCritic, rollout: Rollout, advantages: Array, returns: Array) -> Array:
    logits, values = net(rollout["obs"][:-1])
    log_probs = jax.nn.log_softmax(logits)
    taken = jnp.sum(log_probs * jax.nn.one_hot(rollout["actions"], ACTIONS), axis=-1)
    policy_loss = -jnp.mean(taken * advantages)
    value_loss = jnp.mean(jnp.square(returns - values))
    entropy = -jnp.sum(jax.nn.softmax(logits) * log_probs, axis=-1)
    return policy_loss + 0.25 * value_loss - 0.02 * entropy.mean()


@nnx.jit
def train_step(net: ActorCritic, optimizer: nnx.Optimizer, rollout: Rollout) -> Array:
    advantages, returns = advantages_and_returns(net, rollout)
    loss, grads = nnx.value_and_grad(loss_fn)(net, rollout, advantages, returns)
    optimizer.update(net, grads)
    return loss
