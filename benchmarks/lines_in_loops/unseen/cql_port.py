"""The port of `cql.py`, in plain JAX and optax. It maps the quantile loss of one transition over a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

OBSERVATIONS, ACTIONS, QUANTILES, HIDDEN = 4, 3, 5, 8
GAMMA, TAU, MIN_Q_WEIGHT = 0.9, 0.05, 0.7
OPTIMIZER = optax.adam(1e-3, eps=3e-4)
Params = dict[str, Any]
Batch = tuple[Array, ...]


def init(key: Array) -> Params:
    def layer(key: Array, inputs: int, outputs: int) -> Params:
        return {"kernel": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "bias": jnp.zeros(outputs)}

    first, second = jax.random.split(key)
    params = {"hidden": layer(first, OBSERVATIONS, HIDDEN), "out": layer(second, HIDDEN, ACTIONS * QUANTILES)}
    return {"online": params, "target": params}


def network(params: Params, obs: Array) -> Array:
    x = jax.nn.elu(obs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    x = x @ params["out"]["kernel"] + params["out"]["bias"]
    return x.reshape(-1, ACTIONS, QUANTILES)


def target_quantiles(next_quantiles: Array, reward: Array, discount: Array) -> Array:
    greedy = jnp.argmax(jnp.mean(next_quantiles, axis=-1))
    return reward + discount * next_quantiles[greedy]


def quantile_loss(predicted: Array, targets: Array) -> Array:
    levels = (jnp.arange(QUANTILES) + 0.5) / QUANTILES
    delta = targets[None, :] - predicted[:, None]
    huber = jnp.where(jnp.abs(delta) <= 1.0, 0.5 * delta**2, jnp.abs(delta) - 0.5)
    weights = jnp.where(delta < 0, 1 - levels[:, None], levels[:, None])
    return jnp.sum(jnp.mean(weights * huber, axis=1))


def loss_fn(online: Params, target: Params, batch: Batch) -> Array:
    obs, action, reward, next_obs, done = batch
    discount = GAMMA * (1.0 - done)
    targets = jax.vmap(target_quantiles)(network(target, next_obs), reward, discount)
    quantiles = network(online, obs)
    chosen = jnp.einsum("baq,ba->bq", quantiles, jax.nn.one_hot(action, ACTIONS))
    bellman = jax.vmap(quantile_loss)(chosen, targets)
    q_values = jnp.mean(quantiles, axis=-1)
    gap = jax.nn.logsumexp(q_values, axis=-1) - jnp.mean(chosen, axis=-1)
    return jnp.mean(bellman + MIN_Q_WEIGHT * gap)


@jax.jit
def train_step(params: Params, opt_state: optax.OptState, batch: Batch) -> tuple[Params, optax.OptState]:
    grads = jax.grad(loss_fn)(params["online"], params["target"], batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    online = optax.apply_updates(params["online"], updates)
    return {"online": online, "target": optax.incremental_update(online, params["target"], TAU)}, opt_state
