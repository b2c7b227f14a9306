"""The port of `dpo.py`, in Linen. It scores the chosen and the rejected responses in separate calls."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

VOCABULARY, WIDTH, KERNEL = 11, 6, 3
BETA, SMOOTHING, NLL_WEIGHT = 0.3, 0.1, 0.2
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, b2=0.95, weight_decay=0.1))
Params = dict[str, Any]
Batch = dict[str, Array]


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens)
        mixed = nn.Conv(2 * WIDTH, (KERNEL,), padding="CAUSAL", name="conv")(x)
        value, gate = jnp.split(mixed, 2, axis=-1)
        x = x + value * nn.sigmoid(gate)
        x = nn.RMSNorm(name="norm")(x)
        return nn.Dense(VOCABULARY, use_bias=False, name="head")(x)


def init(key: Array) -> Params:
    return LanguageModel().init(key, jnp.zeros((1, KERNEL), int))["params"]


def sequence_log_prob(params: Params, tokens: Array, mask: Array) -> Array:
    logits = LanguageModel().apply({"params": params}, tokens[:, :-1])
    log_probs = jax.nn.log_softmax(logits, axis=-1)
    per_token = jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1)[..., 0]
    return jnp.sum(per_token * mask[:, 1:], axis=-1)


def loss_fn(params: Params, reference: Params, batch: Batch) -> Array:
    chosen = batch["chosen"], batch["chosen_mask"]
    rejected = batch["rejected"], batch["rejected_mask"]
    chosen_log_prob = sequence_log_prob(params, *chosen)
    rejected_log_prob = sequence_log_prob(params, *rejected)
    chosen_reward = BETA * (chosen_log_prob - sequence_log_prob(reference, *chosen))
    rejected_reward = BETA * (rejected_log_prob - sequence_log_prob(reference, *rejected))
    margin = chosen_reward - rejected_reward
    preference = optax.sigmoid_binary_cross_entropy(margin, jnp.full_like(margin, 1 - SMOOTHING))
    nll = -jnp.sum(chosen_log_prob) / jnp.sum(batch["chosen_mask"])
    return jnp.mean(preference) + NLL_WEIGHT * nll


@jax.jit
def train_step(
    params: Params, reference: Params, opt_state: optax.OptState, batch: Batch
) -> tuple[Params, optax.OptState]:
    grads = jax.grad(loss_fn)(params, reference, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state
