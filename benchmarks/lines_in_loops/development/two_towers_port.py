"""The port of `two_towers.py`, in NNX. A mask on the weight decay stands for torch's parameter groups."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

PIXELS, VOCABULARY, HIDDEN, EMBEDDING = 10, 13, 8, 4
PAD, MAX_SCALE = 0, 100.0
Batch = tuple[Array, Array]


class ImageTower(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(PIXELS, HIDDEN, rngs=rngs)
        self.norm = nnx.LayerNorm(HIDDEN, epsilon=1e-5, rngs=rngs)
        self.projection = nnx.Linear(HIDDEN, EMBEDDING, use_bias=False, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = nnx.gelu(self.hidden(images), approximate=False)
        x = self.norm(x)
        return self.projection(x)


class TextTower(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, HIDDEN, rngs=rngs)
        self.projection = nnx.Linear(HIDDEN, EMBEDDING, use_bias=False, rngs=rngs)

    def __call__(self, captions: Array) -> Array:
        is_word = captions != PAD
        pooled = jnp.mean(self.tokens(captions), axis=1, where=is_word[..., None])
        return self.projection(pooled)


def normalize(x: Array) -> Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class TwoTowers(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.image = ImageTower(rngs)
        self.text = TextTower(rngs)
        self.log_scale = nnx.Param(jnp.log(jnp.float32(10)))

    def __call__(self, images: Array, captions: Array) -> Array:
        image_codes = normalize(self.image(images))
        text_codes = normalize(self.text(captions))
        similarities = jnp.einsum("id,td->it", image_codes, text_codes)
        scale = jnp.minimum(jnp.exp(self.log_scale[...]), MAX_SCALE)
        return scale * similarities


def create_optimizer(net: TwoTowers) -> nnx.Optimizer:
    def is_decayed(params: Any) -> Any:
        return jax.tree.map(lambda weight: weight.ndim >= 2, params)

    adamw = optax.adamw(1e-3, b2=0.98, eps=1e-6, weight_decay=0.2, mask=is_decayed)
    return nnx.Optimizer(net, adamw, wrt=nnx.Param)


def loss_fn(net: TwoTowers, batch: Batch) -> Array:
    logits = net(*batch)
    image_to_text = -jnp.diag(jax.nn.log_softmax(logits, axis=1))
    text_to_image = -jnp.diag(jax.nn.log_softmax(logits, axis=0))
    return 0.5 * jnp.mean(image_to_text + text_to_image)


@nnx.jit
def train_step(net: TwoTowers, optimizer: nnx.Optimizer, batch: Batch) -> Array:
    loss, grads = nnx.value_and_grad(loss_fn)(net, batch)
    optimizer.update(net, grads)
    return loss
