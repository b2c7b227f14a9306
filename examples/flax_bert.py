"""A BERT classifier as one would write it in Flax: one projection for q, k and v, and the layers under a
scan.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

_BLOCK = "bert.encoder.layer.*"
RENAME = {
    "bert.embeddings.word_embeddings": "words",
    "bert.embeddings.position_embeddings": "positions",
    "bert.embeddings.token_type_embeddings": "segments",
    "bert.embeddings.LayerNorm": "norm",
    tuple(f"{_BLOCK}.attention.self.{part}" for part in ("query", "key", "value")): "blocks.qkv",
    f"{_BLOCK}.attention.output.dense": "blocks.mix",
    f"{_BLOCK}.attention.output.LayerNorm": "blocks.first_norm",
    f"{_BLOCK}.intermediate.dense": "blocks.up",
    f"{_BLOCK}.output.dense": "blocks.down",
    f"{_BLOCK}.output.LayerNorm": "blocks.second_norm",
    "bert.pooler.dense": "pool",
}


def layer_norm(config: Any, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config.hidden_size, epsilon=config.layer_norm_eps, use_fast_variance=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.qkv, self.mix = nnx.Linear(width, 3 * width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.up, self.down = nnx.Linear(width, inner, rngs=rngs), nnx.Linear(inner, width, rngs=rngs)
        self.first_norm, self.second_norm = layer_norm(config, rngs), layer_norm(config, rngs)
        self.drop = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.drop_weights = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    def attend(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(self.qkv(x), 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = self.drop_weights(jax.nn.softmax(scores, where=mask[:, None, None] > 0))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)

    def activate(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=False)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.first_norm(x + self.drop(self.mix(self.attend(x, mask))))
        return self.second_norm(x + self.drop(self.down(self.activate(self.up(x)))))


class Bert(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, block: type[Block] = Block) -> None:
        width = config.hidden_size
        self.words = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, width, rngs=rngs)
        self.segments = nnx.Embed(config.type_vocab_size, width, rngs=rngs)
        self.norm, self.drop = layer_norm(config, rngs), nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.blocks = nnx.vmap(lambda rngs: block(config, rngs))(rngs.split(config.num_hidden_layers))
        self.pool = nnx.Linear(width, width, rngs=rngs)
        self.classifier = nnx.Linear(width, config.num_labels, rngs=rngs)

    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array) -> dict[str, jax.Array]:
        x = self.words(input_ids) + self.segments(jnp.zeros_like(input_ids))
        x = self.drop(self.norm(x + self.positions(jnp.arange(input_ids.shape[1]))))
        layers = nnx.scan(
            lambda x, block: block(x, attention_mask), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return {"logits": self.classifier(self.drop(jnp.tanh(self.pool(layers(x, self.blocks)[:, 0]))))}
