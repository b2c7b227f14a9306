"""Right ports of the training loops in `short.py`.

Each step takes the weights, the optimizer's state and a batch, and then the weights that are not trained.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

Params = dict[str, Any]
Stepped = tuple[Params, Any]
ADAM = optax.adam(1e-3)


def mlp(p: Params, x: Array) -> Array:
    hidden = x @ p["0"]["kernel"] + p["0"]["bias"]
    hidden = jnp.tanh(hidden)
    return hidden @ p["2"]["kernel"] + p["2"]["bias"]


def _stepped(p: Params, state: Any, grads: Params) -> Stepped:
    updates, state = ADAM.update(grads, state)
    return optax.apply_updates(p, updates), state


def double_dqn(p: Params, state: Any, batch: Any, frozen: Params) -> Stepped:
    now, later, action, reward, done, _ = batch
    best = jnp.argmax(mlp(p["pi"], later), -1)
    worths = mlp(frozen["pi"], later)
    worth = jnp.take_along_axis(worths, best[:, None], 1)[:, 0]
    goes_on = 1 - done
    target = reward + 0.99 * goes_on * worth

    def loss(p: Params) -> Array:
        all_values = mlp(p["pi"], now)
        value = jnp.take_along_axis(all_values, action[:, None], 1)[:, 0]
        errors = optax.huber_loss(value, target)
        return errors.mean()

    return _stepped(p, state, jax.grad(loss)(p))


def td3(p: Params, states: Any, batch: Any, frozen: Params) -> Stepped:
    now, later, _, reward, done, noise = batch
    jitter = jnp.clip(0.4 * noise, -0.5, 0.5)
    next_move = jnp.tanh(mlp(frozen["pi"], later)) + jitter
    next_worth = mlp(frozen["q"], jnp.concatenate([later, next_move], 1))[:, 0]
    target = reward + 0.99 * (1 - done) * next_worth

    def critic_loss(q: Params) -> Array:
        worth = mlp(q, jnp.concatenate([now, noise], 1))[:, 0]
        errors = (worth - target) ** 2
        return errors.mean()

    q, critic_state = _stepped(p["q"], states[0], jax.grad(critic_loss)(p["q"]))

    def actor_loss(pi: Params) -> Array:
        move = jnp.tanh(mlp(pi, now))
        gain = mlp(q, jnp.concatenate([now, move], 1))
        effort = 0.1 * jnp.mean(move**2)
        return effort - gain.mean()

    def update_actor() -> Stepped:
        return _stepped(p["pi"], states[1], jax.grad(actor_loss)(p["pi"]))

    is_due = states[0][0].count % 2 == 0
    pi, actor_state = jax.lax.cond(is_due, update_actor, lambda: (p["pi"], states[1]))
    return {"pi": pi, "q": q}, (critic_state, actor_state)


def ppo(p: Params, state: Any, batch: Any, frozen: Params) -> Stepped:
    now, later, action, reward, done, _ = batch
    old_logs = jax.nn.log_softmax(mlp(frozen["pi"], now))
    returns = reward + 0.9 * (1 - done) * mlp(p["v"], later)[:, 0]

    def loss(p: Params) -> Array:
        value = mlp(p["v"], now)[:, 0]
        advantage = jax.lax.stop_gradient(returns - value)
        spread = advantage.std(ddof=1) + 1e-3
        advantage = (advantage - advantage.mean()) / spread
        logs = jax.nn.log_softmax(mlp(p["pi"], now))
        ratio = jnp.exp(jnp.take_along_axis(logs - old_logs, action[:, None], 1)[:, 0])
        clipped = jnp.clip(ratio, 0.8, 1.2)
        gain = jnp.minimum(ratio * advantage, clipped * advantage).mean()
        entropy = -(jnp.exp(logs) * logs).sum(-1).mean()
        value_loss = jnp.mean((value - returns) ** 2)
        return 0.5 * value_loss - gain - 0.01 * entropy

    return _stepped(p, state, jax.grad(loss)(p))


def distillation(p: Params, state: Any, batch: Any, frozen: Params) -> Stepped:
    images, _, labels, _, is_padding, _ = batch
    teacher = mlp(frozen["pi"], images)
    soft = jax.nn.softmax(teacher / 2)
    keep = 1 - is_padding
    hard = optax.smooth_labels(jax.nn.one_hot(labels, 3), 0.1)

    def loss(p: Params) -> Array:
        logits = mlp(p["pi"], images)
        from_labels = optax.softmax_cross_entropy(logits, hard)
        from_teacher = optax.softmax_cross_entropy(logits / 2, soft)
        mixed = 0.3 * from_labels + 0.7 * from_teacher
        return (mixed * keep).sum() / keep.sum()

    return _stepped(p, state, jax.grad(loss)(p))


def simsiam(p: Params, state: Any, batch: Any, frozen: Params) -> Stepped:
    first, second, *_ = batch

    def unit(x: Array) -> Array:
        length = jnp.linalg.norm(x, axis=-1, keepdims=True)
        return x / jnp.maximum(length, 1e-12)

    def loss(p: Params) -> Array:
        code = mlp(p["pi"], first)
        other = jax.lax.stop_gradient(mlp(p["pi"], second))
        guess = mlp(p["head"], jax.nn.gelu(code, approximate=False))
        likeness = (unit(guess) * unit(other)).sum(-1)
        return 2 - 2 * likeness.mean()

    return _stepped(p, state, jax.grad(loss)(p))
