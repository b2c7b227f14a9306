"""The port of `fixmatch.py`, in Linen with a bare optax state. It classifies all samples in one call."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

FEATURES, HIDDEN, CLASSES = 6, 8, 3
TEMPERATURE, THRESHOLD, UNLABELED_WEIGHT = 0.4, 0.6, 1.5
TOTAL_STEPS = 10
Variables = dict[str, Any]
Batch = dict[str, Array]


def learning_rate(step: Array) -> Array:
    return 0.03 * jnp.cos(7 / 16 * jnp.pi * step / TOTAL_STEPS)


OPTIMIZER = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(learning_rate, 0.9, nesterov=True))


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(HIDDEN, name="hidden")(x)
        x = nn.LayerNorm(epsilon=1e-5, name="norm")(x)
        x = nn.leaky_relu(x, negative_slope=0.1)
        return nn.Dense(CLASSES, name="head")(x)


def init(key: Array) -> Variables:
    return Classifier().init(key, jnp.zeros((1, FEATURES)))


def guess_labels(logits: Array) -> tuple[Array, Array]:
    """Return the likeliest classes, and a mask that is 1 where they are likely enough."""
    probs = jax.nn.softmax(jax.lax.stop_gradient(logits) / TEMPERATURE, axis=-1)
    confidence = jnp.max(probs, axis=-1)
    mask = (confidence >= THRESHOLD).astype(probs.dtype)
    return jnp.argmax(probs, axis=-1), mask


def cross_entropy(logits: Array, labels: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits, axis=-1)
    return -jnp.take_along_axis(log_probs, labels[:, None], axis=-1)[:, 0]


def loss_fn(variables: Variables, batch: Batch) -> Array:
    inputs = jnp.concatenate([batch["labeled"], batch["weak"], batch["strong"]])
    logits = Classifier().apply(variables, inputs)
    labeled = len(batch["labels"])
    weak_logits, strong_logits = jnp.split(logits[labeled:], 2)
    guesses, mask = guess_labels(weak_logits)
    labeled_loss = cross_entropy(logits[:labeled], batch["labels"]).mean()
    unlabeled_loss = jnp.mean(mask * cross_entropy(strong_logits, guesses))
    return labeled_loss + UNLABELED_WEIGHT * unlabeled_loss


@jax.jit
def train_step(variables: Variables, state: optax.OptState, batch: Batch) -> tuple[Variables, optax.OptState]:
    grads = jax.grad(loss_fn)(variables, batch)
    updates, state = OPTIMIZER.update(grads, state, variables)
    return optax.apply_updates(variables, updates), state
