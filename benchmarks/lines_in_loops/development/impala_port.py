"""The port of `impala.py`, in plain JAX and optax. It treats one trajectory, and maps that over the batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

OBSERVATIONS, ACTIONS, HIDDEN = 6, 3, 8
GAMMA, MAX_RHO, MAX_TRACE = 0.96, 1.5, 1.0
BASELINE_COST, ENTROPY_COST = 0.5, 0.01
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(5.0),
    optax.rmsprop(optax.linear_schedule(6e-4, 0.0, 20), decay=0.99, eps=0.01, eps_in_sqrt=False),
)
Params = dict[str, Any]
Unroll = dict[str, Array]


def init(key: Array) -> Params:
    def layer(key: Array, inputs: int, outputs: int) -> Params:
        return {"w": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "b": jnp.zeros(outputs)}

    torso_key, policy_key, baseline_key = jax.random.split(key, 3)
    return {
        "torso": layer(torso_key, OBSERVATIONS, HIDDEN),
        "policy": layer(policy_key, HIDDEN, ACTIONS),
        "baseline": layer(baseline_key, HIDDEN, 1),
    }


def forward(params: Params, obs: Array) -> tuple[Array, Array]:
    features = jnp.tanh(obs @ params["torso"]["w"] + params["torso"]["b"])
    logits = features @ params["policy"]["w"] + params["policy"]["b"]
    values = features @ params["baseline"]["w"] + params["baseline"]["b"]
    return logits, values.squeeze(-1)


def log_prob(logits: Array, actions: Array) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, actions)


def vtrace(ratios: Array, rewards: Array, discounts: Array, values: Array) -> tuple[Array, Array]:
    """Return the targets for the baseline, and the advantages for the policy."""
    rhos = jnp.minimum(ratios, MAX_RHO)
    decays = discounts * jnp.minimum(ratios, MAX_TRACE)
    deltas = rhos * (rewards + discounts * values[1:] - values[:-1])

    def step_back(correction: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = inputs
        correction = delta + decay * correction
        return correction, correction

    _, corrections = jax.lax.scan(step_back, 0.0, (deltas, decays), reverse=True)
    targets = values[:-1] + corrections
    next_targets = jnp.append(targets[1:], values[-1])
    advantages = rhos * (rewards + discounts * next_targets - values[:-1])
    return jax.lax.stop_gradient(targets), jax.lax.stop_gradient(advantages)


def trajectory_loss(params: Params, trajectory: Unroll) -> Array:
    logits, values = forward(params, trajectory["obs"])
    logits = logits[:-1]
    log_probs = log_prob(logits, trajectory["actions"])
    ratios = jnp.exp(log_probs - log_prob(trajectory["behavior_logits"], trajectory["actions"]))
    rewards = jnp.clip(trajectory["rewards"], -1, 1)
    discounts = jnp.where(trajectory["done"], 0.0, GAMMA)
    targets, advantages = vtrace(ratios, rewards, discounts, values)

    policy_loss = -jnp.sum(advantages * log_probs)
    baseline_loss = 0.5 * jnp.sum((values[:-1] - targets) ** 2)
    log_policy = jax.nn.log_softmax(logits)
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy)
    return policy_loss + BASELINE_COST * baseline_loss - ENTROPY_COST * entropy


def loss_fn(params: Params, unroll: Unroll) -> Array:
    losses = jax.vmap(trajectory_loss, in_axes=(None, 1))(params, unroll)
    return losses.sum()


@jax.jit
def train_step(params: Params, opt_state: optax.OptState, unroll: Unroll) -> tuple[Params, optax.OptState]:
    grads = jax.grad(loss_fn)(params, unroll)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state
