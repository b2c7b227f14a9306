"""Right ports of five architectures, as functions of torch's own weights. `lines.py` plants faults in them.

All but the U-Net are of transformers' models. Between them they use `jit`, `scan`, `vmap` and `remat`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxgrad

F = jaxgrad.nn.functional
Params = dict[str, Any]
HEADS = 4


def linear(p: Params, x: Array) -> Array:
    return x @ p["weight"].T + p.get("bias", 0)


def rms_norm(p: Params, x: Array) -> Array:
    variance = jnp.mean(x**2, -1, keepdims=True)
    x = x * jax.lax.rsqrt(variance + 1e-6)
    return x * p["weight"]


def layer_norm(p: Params, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = centred.var(-1, keepdims=True)
    inverse = jax.lax.rsqrt(variance + 1e-12)
    return centred * inverse * p["weight"] + p["bias"]


def in_order(layers: Params) -> list[Params]:
    return [layers[str(i)] for i in range(len(layers))]


# Llama, and Mixtral


def rotated(x: Array) -> Array:
    size = x.shape[-1]
    frequencies = 10000.0 ** (-jnp.arange(0, size, 2) / size)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    a, b = jnp.split(x, 2, -1)
    first = a * jnp.cos(angles) - b * jnp.sin(angles)
    second = b * jnp.cos(angles) + a * jnp.sin(angles)
    return jnp.concatenate([first, second], -1)


def causal_attention(p: Params, x: Array) -> Array:
    batch, length, width = x.shape
    size = width // HEADS
    q = linear(p["q_proj"], x).reshape(batch, length, -1, size)
    k = linear(p["k_proj"], x).reshape(batch, length, -1, size)
    v = linear(p["v_proj"], x).reshape(batch, length, -1, size)
    k = jnp.repeat(rotated(k), 2, axis=2)
    v = jnp.repeat(v, 2, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", rotated(q), k)
    scores = scores / math.sqrt(size)
    scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)
    weights = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("bhqk,bkhd->bhqd", weights, v)
    merged = mixed.swapaxes(1, 2).reshape(x.shape)
    return linear(p["o_proj"], merged)


def gated(p: Params, x: Array) -> Array:
    gate = linear(p["gate_proj"], x)
    up = linear(p["up_proj"], x)
    hidden = jax.nn.silu(gate) * up
    return linear(p["down_proj"], hidden)


def experts(p: Params, x: Array) -> Array:
    """Every expert runs on all tokens, where torch's runs only on its own."""
    probabilities = jax.nn.softmax(linear(p["gate"], x))
    top, chosen = jax.lax.top_k(probabilities, 2)
    top = top / top.sum(-1, keepdims=True)
    shares = jnp.einsum("btk,btke->bte", top, jax.nn.one_hot(chosen, probabilities.shape[-1]))
    both = jnp.einsum("btd,efd->btef", x, p["experts"]["gate_up_proj"])
    gates, ups = jnp.split(both, 2, -1)
    opened = jax.nn.silu(gates)
    outputs = jnp.einsum("btef,edf->bted", opened * ups, p["experts"]["down_proj"])
    return jnp.einsum("bte,bted->btd", shares, outputs)


@jax.jit
def decoder(p: Params, tokens: Array) -> Array:
    @jax.checkpoint
    def block(x: Array, p: Params) -> tuple[Array, None]:
        x = x + causal_attention(p["self_attn"], rms_norm(p["input_layernorm"], x))
        normed = rms_norm(p["post_attention_layernorm"], x)
        return x + (experts if "experts" in p["mlp"] else gated)(p["mlp"], normed), None

    x = p["embed_tokens"]["weight"][tokens]
    x, _ = jax.lax.scan(block, x, jax.tree.map(lambda *xs: jnp.stack(xs), *in_order(p["layers"])))
    return rms_norm(p["norm"], x)


# ViT, for one image


def self_attention(p: Params, x: Array) -> Array:
    q, k, v = (linear(p[f"{name}_proj"], x) for name in "qkv")
    q = q.reshape(len(x), HEADS, -1)
    k = k.reshape(len(x), HEADS, -1)
    v = v.reshape(len(x), HEADS, -1)
    attended = jax.nn.dot_product_attention(q, k, v)
    return linear(p["o_proj"], attended.reshape(x.shape))


def one_image(p: Params, image: Array) -> Array:
    embeddings = p["embeddings"]
    projection = embeddings["patch_embeddings"]["projection"]
    grid = (
        jax.lax.conv(image[None], projection["weight"], (4, 4), "VALID")[0]
        + projection["bias"][:, None, None]
    )
    patches = grid.reshape(len(grid), -1).T
    x = jnp.concatenate([embeddings["cls_token"][0], patches])
    x = x + embeddings["position_embeddings"][0]
    for layer in in_order(p["layers"]):
        x = x + self_attention(layer["attention"], layer_norm(layer["layernorm_before"], x))
        wide = linear(layer["mlp"]["fc1"], layer_norm(layer["layernorm_after"], x))
        wide = jax.nn.gelu(wide, approximate=False)
        x = x + linear(layer["mlp"]["fc2"], wide)
    x = layer_norm(p["layernorm"], x)
    pooled = linear(p["pooler"]["dense"], x[0])
    return jnp.tanh(pooled)


vit = jax.vmap(one_image, (None, 0))


# T5's encoder


def position_bias(table: Array, length: int) -> Array:
    offsets = jnp.arange(length)[None] - jnp.arange(length)[:, None]
    distances = jnp.abs(offsets)
    stretch = jnp.log(jnp.maximum(distances, 1) / 4) / math.log(21 / 4)
    far = jnp.minimum(4 + (stretch * 4).astype(int), 7)
    return table[8 * (offsets > 0) + jnp.where(distances < 4, distances, far)].transpose(2, 0, 1)


def t5(p: Params, tokens: Array) -> Array:
    x = p["shared"]["weight"][tokens]
    blocks = [block["layer"] for block in in_order(p["encoder"]["block"])]
    bias = position_bias(
        blocks[0]["0"]["SelfAttention"]["relative_attention_bias"]["weight"], tokens.shape[1]
    )
    for block in blocks:
        attention = block["0"]["SelfAttention"]
        normed = rms_norm(block["0"]["layer_norm"], x)
        q, k, v = (linear(attention[name], normed).reshape(*tokens.shape, HEADS, -1) for name in "qkv")
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        logits = logits + bias
        read = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), v)
        x = x + linear(attention["o"], read.reshape(x.shape))
        dense = block["1"]["DenseReluDense"]
        normed = rms_norm(block["1"]["layer_norm"], x)
        inner = jax.nn.gelu(linear(dense["wi_0"], normed), approximate=True)
        x = x + linear(dense["wo"], inner * linear(dense["wi_1"], normed))
    return rms_norm(p["encoder"]["final_layer_norm"], x)


# A U-Net, with the channels last


def conv(p: Params, x: Array, stride: int = 1) -> Array:
    axes = "NHWC", "OIHW", "NHWC"
    y = jax.lax.conv_general_dilated(x, p["weight"], (stride, stride), [(1, 1)] * 2, dimension_numbers=axes)
    return y + p["bias"]


def group_norm(p: Params, x: Array) -> Array:
    groups = x.reshape(*x.shape[:3], 2, -1)
    standard = jax.nn.standardize(groups, (1, 2, 4), epsilon=1e-5)
    return standard.reshape(x.shape) * p["weight"] + p["bias"]


def unet(p: Params, images: Array) -> Array:
    skip = conv(p["first"], jnp.moveaxis(images, 1, -1))
    skip = jax.nn.leaky_relu(group_norm(p["norm"], skip), 0.2)
    low = F.avg_pool2d(skip, 3, 2, 1, count_include_pad=False)
    lowest = conv(p["down"], low, stride=2)
    lowest = lowest / lowest.std((1, 2), keepdims=True, ddof=1)
    up = F.interpolate(lowest, low.shape[1:3], mode="bicubic")
    low = F.max_pool2d(low + up, 3, 1, 1)
    high = F.interpolate(low, skip.shape[1:3], mode="bilinear", align_corners=True)
    joined = jnp.concatenate([high, skip], -1)
    padded = jnp.pad(joined, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="reflect")
    return jnp.moveaxis(conv(p["last"], padded), -1, 1)
