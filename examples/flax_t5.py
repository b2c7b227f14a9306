"""transformers' T5 in Flax, as the original models have it: with ReLU, and a head tied to the embedding."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

RENAME = {
    "encoder.block.*.layer.0": "encoder.block.*.attend",
    "encoder.block.*.layer.1": "encoder.block.*.feed",
    "decoder.block.*.layer.0": "decoder.block.*.attend",
    "decoder.block.*.layer.1": "decoder.block.*.cross",
    "decoder.block.*.layer.2": "decoder.block.*.feed",
}


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def norm(config: Any, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.d_model, epsilon=config.layer_norm_epsilon, rngs=rngs)


def buckets(length: int, count: int, farthest: int, is_causal: bool) -> Array:
    """For each query and key. Near keys have a bucket each, and far ones share theirs by the logarithm."""
    offsets = jnp.arange(length)[None] - jnp.arange(length)[:, None]
    if is_causal:
        first = jnp.zeros_like(offsets)
        distances = jnp.maximum(-offsets, 0)
    else:
        count //= 2
        first = count * (offsets > 0)
        distances = jnp.abs(offsets)
    near = count // 2
    stretch = jnp.log(jnp.maximum(distances, 1) / near) / math.log(farthest / near)
    far = jnp.minimum(near + (stretch * (count - near)).astype(int), count - 1)
    return first + jnp.where(distances < near, distances, far)


class Attention(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, has_positions: bool = False) -> None:
        self.heads = config.num_heads
        inner = self.heads * config.d_kv
        self.q = linear(config.d_model, inner, rngs)
        self.k = linear(config.d_model, inner, rngs)
        self.v = linear(config.d_model, inner, rngs)
        self.o = linear(inner, config.d_model, rngs)
        if has_positions:
            self.relative_attention_bias = nnx.Embed(
                config.relative_attention_num_buckets, self.heads, rngs=rngs
            )

    def __call__(self, x: Array, source: Array, bias: Array | None = None, is_causal: bool = False) -> Array:
        q, k, v = (
            y.reshape(*y.shape[:2], self.heads, -1) for y in (self.q(x), self.k(source), self.v(source))
        )
        mixed = jax.nn.dot_product_attention(q, k, v, bias, scale=1.0, is_causal=is_causal)
        return self.o(mixed.reshape(*x.shape[:2], -1))


class Block(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, is_first: bool, is_decoder: bool) -> None:
        self.attend = nnx.Dict(SelfAttention=Attention(config, rngs, is_first), layer_norm=norm(config, rngs))
        if is_decoder:
            self.cross = nnx.Dict(EncDecAttention=Attention(config, rngs), layer_norm=norm(config, rngs))
        dense = nnx.Dict(
            wi=linear(config.d_model, config.d_ff, rngs), wo=linear(config.d_ff, config.d_model, rngs)
        )
        self.feed = nnx.Dict(DenseReluDense=dense, layer_norm=norm(config, rngs))

    def __call__(self, x: Array, bias: Array, encoded: Array | None) -> Array:
        normed = self.attend.layer_norm(x)
        x = x + self.attend.SelfAttention(normed, normed, bias, is_causal=encoded is not None)
        if encoded is not None:
            x = x + self.cross.EncDecAttention(self.cross.layer_norm(x), encoded)
        dense = self.feed.DenseReluDense
        return x + dense.wo(jax.nn.relu(dense.wi(self.feed.layer_norm(x))))


class Stack(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, is_decoder: bool) -> None:
        layers = config.num_decoder_layers if is_decoder else config.num_layers
        self.farthest = config.relative_attention_max_distance
        self.block = nnx.List([Block(config, rngs, i == 0, is_decoder) for i in range(layers)])
        self.final_layer_norm = norm(config, rngs)

    def __call__(self, x: Array, encoded: Array | None = None) -> Array:
        table = self.block[0].attend.SelfAttention.relative_attention_bias
        bias = table(buckets(x.shape[1], table.num_embeddings, self.farthest, encoded is not None))
        for block in self.block:
            x = block(x, bias.transpose(2, 0, 1), encoded)
        return self.final_layer_norm(x)


class T5(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.shared = nnx.Embed(config.vocab_size, config.d_model, rngs=rngs)
        self.encoder = Stack(config, rngs, is_decoder=False)
        self.decoder = Stack(config, rngs, is_decoder=True)

    def __call__(self, input_ids: Array, decoder_input_ids: Array) -> Array:
        """The logits."""
        x = self.decoder(self.shared(decoder_input_ids), self.encoder(self.shared(input_ids)))
        return self.shared.attend(x * x.shape[-1] ** -0.5)
