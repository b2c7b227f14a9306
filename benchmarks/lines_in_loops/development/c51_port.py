"""The port of `c51.py`, in plain JAX and optax. It treats one transition, and maps that over the batch."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

OBSERVATIONS, ACTIONS, HIDDEN = 4, 3, 8
ATOMS, V_MIN, V_MAX = 7, -4.0, 5.0
GAMMA, N_STEPS = 0.95, 3
OPTIMIZER = optax.adam(5e-4, eps=1.5e-4)
Params = dict[str, Any]
Batch = dict[str, Array]


def init(key: Array) -> Params:
    shapes = {
        "hidden": (OBSERVATIONS, HIDDEN),
        "value": (HIDDEN, ATOMS),
        "advantage": (HIDDEN, ACTIONS * ATOMS),
    }
    params = {}
    for (name, shape), layer_key in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        kernel = jax.nn.initializers.lecun_normal()(layer_key, shape)
        params[name] = {"kernel": kernel, "bias": jnp.zeros(shape[1])}
    return params


def dense(layer: Params, x: Array) -> Array:
    return jnp.dot(x, layer["kernel"]) + layer["bias"]


def q_logits(params: Params, obs: Array) -> Array:
    features = jax.nn.relu(dense(params["hidden"], obs))
    value = dense(params["value"], features)
    advantage = dense(params["advantage"], features).reshape(ACTIONS, ATOMS)
    return value + advantage - advantage.mean(axis=0)


def project(atoms: Array, probs: Array, support: Array) -> Array:
    """Share each atom's probability between the two nearest points of the support."""
    spacing = (V_MAX - V_MIN) / (ATOMS - 1)
    clipped = jnp.clip(atoms, V_MIN, V_MAX)
    distances = jnp.abs(support[:, None] - clipped) / spacing
    shares = jnp.maximum(1 - distances, 0)
    return shares @ probs


def target_distribution(target_params: Params, transition: Batch) -> Array:
    support = jnp.linspace(V_MIN, V_MAX, ATOMS)
    probs = jax.nn.softmax(q_logits(target_params, transition["next_obs"]))
    best = jnp.argmax(probs @ support)
    n_step_return = jnp.sum(GAMMA ** jnp.arange(N_STEPS) * transition["rewards"])
    discount = GAMMA**N_STEPS * (1 - transition["done"])
    atoms = n_step_return + discount * support
    return project(atoms, probs[best], support)


def loss_fn(params: Params, target_params: Params, batch: Batch) -> Array:
    def cross_entropy(transition: Batch) -> Array:
        target = jax.lax.stop_gradient(target_distribution(target_params, transition))
        logits = q_logits(params, transition["obs"])[transition["action"]]
        return -jnp.sum(target * jax.nn.log_softmax(logits))

    losses = jax.vmap(cross_entropy)(batch)
    return jnp.mean(batch["weight"] * losses)


@jax.jit
def train_step(
    params: Params, opt_state: optax.OptState, batch: Batch, target_params: Params
) -> tuple[Params, optax.OptState, Array]:
    loss, grads = jax.value_and_grad(loss_fn)(params, target_params, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss
