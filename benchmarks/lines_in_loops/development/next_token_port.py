"""The port of `next_token.py`, in NNX, with the attention written out and a loss from optax."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

VOCABULARY, CONTEXT, WIDTH, HEADS, HIDDEN = 11, 6, 8, 2, 12
HEAD_WIDTH = WIDTH // HEADS
PAD = 0


class LanguageModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.mix = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def attend(self, x: Array) -> Array:
        size, length, _ = x.shape
        qkv = self.qkv(x).reshape(size, length, 3 * HEADS, HEAD_WIDTH)
        q, k, v = jnp.split(qkv, 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(HEAD_WIDTH)
        is_visible = jnp.tril(jnp.ones((length, length), bool))
        weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        heads = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return self.mix(heads.reshape(size, length, WIDTH))

    def __call__(self, ids: Array) -> Array:
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))
        x = x + self.attend(self.attention_norm(x))
        hidden = nnx.gelu(self.up(self.mlp_norm(x)), approximate=False)
        x = x + self.down(hidden)
        return self.head(x)


def create_optimizer(net: LanguageModel) -> nnx.Optimizer:
    return nnx.Optimizer(net, optax.adamw(1e-3, b2=0.95, weight_decay=0.1), wrt=nnx.Param)


def loss_fn(net: LanguageModel, ids: Array) -> Array:
    logits = net(ids[:, :-1])
    labels = ids[:, 1:]
    mask = (labels != PAD).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.sum(losses * mask) / jnp.sum(mask)


@nnx.jit
def train_step(net: LanguageModel, optimizer: nnx.Optimizer, ids: Array) -> Array:
    loss, grads = nnx.value_and_grad(loss_fn)(net, ids)
    optimizer.update(net, grads)
    return loss
