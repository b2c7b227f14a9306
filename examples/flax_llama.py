"""transformers' Llama in Flax, with its layers under `scan`, and with LoRA on the queries and values."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

RENAME = {"model.layers.*": "model.layers"}


class Linear(nnx.Linear):
    """With a `rank`, it adds what peft's LoRA adds."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, rank: int = 0, scale: float = 1.0) -> None:
        super().__init__(inputs, outputs, use_bias=False, rngs=rngs)
        self.scale = scale
        self.lora = nnx.data(nnx.LoRA(inputs, rank, outputs, rngs=rngs) if rank else None)

    def __call__(self, x: Array) -> Array:
        y = super().__call__(x)
        return y if self.lora is None else y + self.scale * self.lora(x)


class Attention(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, **lora: Any) -> None:
        width = config.hidden_size
        self.size = config.head_dim
        self.base = config.rope_parameters["rope_theta"]
        self.q_proj = Linear(width, config.num_attention_heads * self.size, rngs, **lora)
        self.k_proj = Linear(width, config.num_key_value_heads * self.size, rngs)
        self.v_proj = Linear(width, config.num_key_value_heads * self.size, rngs, **lora)
        self.o_proj = Linear(config.num_attention_heads * self.size, width, rngs)

    def rotated(self, x: Array) -> Array:
        frequencies = self.base ** -(jnp.arange(0, self.size, 2) / self.size)
        angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
        cos = jnp.cos(angles).astype(x.dtype)
        sin = jnp.sin(angles).astype(x.dtype)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def __call__(self, x: Array) -> Array:
        q, k, v = (
            layer(x).reshape(*x.shape[:2], -1, self.size) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class Block(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, **lora: Any) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.self_attn = Attention(config, rngs, **lora)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.mlp = nnx.Dict(
            gate_proj=Linear(width, inner, rngs),
            up_proj=Linear(width, inner, rngs),
            down_proj=Linear(inner, width, rngs),
        )

    def __call__(self, x: Array) -> Array:
        x = x + self.self_attn(self.input_layernorm(x))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(jax.nn.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


class Llama(nnx.Module):
    """Its head is tied to its embedding. `lora` is `rank=` and `scale=`."""

    def __init__(self, config: Any, rngs: nnx.Rngs, **lora: Any) -> None:
        self.model = nnx.Dict(
            embed_tokens=nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs),
            layers=nnx.vmap(lambda rngs: Block(config, rngs, **lora))(rngs.split(config.num_hidden_layers)),
            norm=nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs),
        )

    def __call__(self, input_ids: Array) -> Array:
        """The logits."""
        through_all = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = through_all(self.model.embed_tokens(input_ids), self.model.layers)
        return self.model.embed_tokens.attend(self.model.norm(x))
