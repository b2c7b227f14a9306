"""How often `parity.check_model` names the line at which a fault was planted.

These are our own ports, on which the search was developed. It exits with 1 if a wrong line is named alone,
which any failure after the first is, since each port has one fault.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import pathlib
import runpy
import sys
import tempfile
import time
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from torch.nn import functional as F

from benchmarks.power import start_worker
from jaxgrad import parity, port

SOURCE = pathlib.Path(__file__).with_name("architectures.py").read_text()


class Fault(NamedTuple):
    """`right` is in one line of `architectures.py`."""

    model: str
    right: str
    wrong: str


FAULTS = [
    Fault("Llama", "variance + 1e-6", "variance + 1e-5"),
    Fault("Llama", "10000.0 **", "500000.0 **"),
    Fault("Llama", "a, b = jnp.split(x, 2, -1)", "a, b = x[..., ::2], x[..., 1::2]"),
    Fault("Llama", "b * jnp.cos(angles) + a", "b * jnp.cos(angles) - a"),
    Fault("Llama", "jnp.repeat(rotated(k), 2, axis=2)", "jnp.tile(rotated(k), (1, 1, 2, 1))"),
    Fault("Llama", "scores / math.sqrt(size)", "scores / math.sqrt(width)"),
    Fault("Llama", "jnp.tri(length, dtype=bool)", "jnp.tri(length, k=1, dtype=bool)"),
    Fault("Llama", "softmax(scores, axis=-1)", "softmax(scores, axis=-2)"),
    Fault("Llama", "mixed.swapaxes(1, 2).reshape", "mixed.reshape"),
    Fault("Llama", "jax.nn.silu(gate) * up", "jax.nn.silu(up) * gate"),
    Fault("Llama", 'up = linear(p["up_proj"], x)', 'up = jax.lax.stop_gradient(linear(p["up_proj"], x))'),
    Fault("Llama", 'return x * p["weight"]', 'return x * (1 + p["weight"])'),
    Fault("Mixtral", "top / top.sum(-1, keepdims=True)", "jax.nn.softmax(top)"),
    Fault("Mixtral", "jax.nn.silu(gates)", "jax.nn.gelu(gates)"),
    Fault("Mixtral", 'jax.nn.softmax(linear(p["gate"], x))', 'jax.nn.sigmoid(linear(p["gate"], x))'),
    Fault("Mixtral", "jnp.split(both, 2, -1)", "both[..., ::2], both[..., 1::2]"),
    Fault("Mixtral", "top.sum(-1, keepdims=True)", "jax.lax.stop_gradient(top.sum(-1, keepdims=True))"),
    Fault("ViT", "approximate=False", "approximate=True"),
    Fault("ViT", "variance + 1e-12", "variance + 1e-6"),
    Fault("ViT", "centred.var(-1, keepdims=True)", "centred.var(-1, keepdims=True, ddof=1)"),
    Fault("ViT", "q.reshape(len(x), HEADS, -1)", "q.reshape(len(x), -1, HEADS).swapaxes(1, 2)"),
    Fault("ViT", "grid.reshape(len(grid), -1).T", "grid.reshape(-1, len(grid))"),
    Fault("ViT", "dot_product_attention(q, k, v)", "dot_product_attention(q, k, v, is_causal=True)"),
    Fault("ViT", "jnp.tanh(pooled)", "jaxgrad.scaled_gradient(jnp.tanh(pooled), 0.9)"),
    Fault("T5", '"bqhd,bkhd->bhqk", q, k)', '"bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])'),
    Fault("T5", "math.log(21 / 4)", "math.log(128 / 4)"),
    Fault("T5", "approximate=True", "approximate=False"),
    Fault("T5", 'p["shared"]["weight"][tokens]', 'p["shared"]["weight"][tokens] * math.sqrt(32)'),
    Fault(
        "U-Net",
        'F.interpolate(lowest, low.shape[1:3], mode="bicubic")',
        'jax.image.resize(lowest, low.shape, "bicubic")',
    ),
    Fault("U-Net", "align_corners=True", "align_corners=False"),
    Fault("U-Net", "count_include_pad=False", "count_include_pad=True"),
    Fault("U-Net", "[(1, 1)] * 2", '"SAME"'),
    Fault("U-Net", ", ddof=1", ""),
    Fault("U-Net", 'mode="reflect"', 'mode="symmetric"'),
    Fault("U-Net", "[high, skip]", "[skip, high]"),
    Fault("U-Net", "epsilon=1e-5", "epsilon=1e-6"),
    Fault("Llama", "jnp.repeat(v, 2, axis=2)", "jnp.concatenate([v, v], axis=2)"),
    Fault("Llama", "jnp.arange(x.shape[1])[:, None, None]", "jnp.arange(x.shape[1])[::-1, None, None]"),
    Fault("Llama", "jnp.mean(x**2, -1, keepdims=True)", "jnp.var(x, -1, keepdims=True)"),
    Fault(
        "Llama",
        'normed = rms_norm(p["post_attention_layernorm"], x)',
        'normed = x * p["post_attention_layernorm"]["weight"]',
    ),
    Fault("Mixtral", "jax.lax.top_k(probabilities, 2)", "jax.lax.top_k(probabilities, 3)"),
    Fault("Mixtral", "opened * ups", "opened + ups"),
    Fault(
        "ViT", 'x + embeddings["position_embeddings"][0]', 'x + embeddings["position_embeddings"][0, ::-1]'
    ),
    Fault("ViT", '["dense"], x[0])', '["dense"], x.mean(0))'),
    Fault("ViT", "x - x.mean(-1, keepdims=True)", "x - jax.lax.stop_gradient(x.mean(-1, keepdims=True))"),
    Fault(
        "T5",
        "jnp.arange(length)[None] - jnp.arange(length)[:, None]",
        "jnp.arange(length)[:, None] - jnp.arange(length)[None]",
    ),
    Fault("T5", "jax.nn.softmax(logits)", "jax.nn.softmax(logits.astype(jnp.bfloat16)).astype(v.dtype)"),
    Fault("U-Net", "skip), 0.2)", "skip))"),
    Fault("U-Net", "F.max_pool2d(low + up, 3, 1, 1)", "F.avg_pool2d(low + up, 3, 1, 1)"),
    Fault("U-Net", "x.reshape(*x.shape[:3], 2, -1)", "x.reshape(*x.shape[:3], 3, -1)"),
    Fault(
        "Llama",
        "jnp.concatenate([first, second], -1)",
        "jnp.stack([first, second], -1).reshape(x.shape) * 1.5",
    ),
    Fault("Llama", "-jnp.arange(0, size, 2) / size", "-jnp.arange(size // 2) / size"),
    Fault("Llama", "scores, -1e30)", "scores, 0)"),
    Fault("Llama", "jax.lax.rsqrt(variance + 1e-6)", "(1 / (jnp.sqrt(variance) + 1e-3))"),
    Fault("Llama", 'v = linear(p["v_proj"], x)', 'v = jnp.tanh(linear(p["v_proj"], x))'),
    Fault("Mixtral", "top / top.sum(-1, keepdims=True)", "top / top.mean(-1, keepdims=True)"),
    Fault("Mixtral", "gates, ups = jnp", "ups, gates = jnp"),
    Fault("Mixtral", "opened = jax.nn.silu(gates)", "opened = gates * jax.nn.sigmoid(1.702 * gates)"),
    Fault("ViT", "dot_product_attention(q, k, v)", "dot_product_attention(q, k, v, scale=1.0)"),
    Fault("ViT", '[embeddings["cls_token"][0], patches]', '[patches, embeddings["cls_token"][0]]'),
    Fault("ViT", "jax.nn.gelu(wide, approximate=False)", "jax.nn.relu(wide)"),
    Fault(
        "ViT", "k = k.reshape(len(x), HEADS, -1)", "k = jax.lax.stop_gradient(k).reshape(len(x), HEADS, -1)"
    ),
    Fault("T5", "logits = logits + bias", "logits = logits - bias"),
    Fault(
        "T5",
        'jax.nn.gelu(linear(dense["wi_0"], normed), approximate=True)',
        'jax.nn.silu(linear(dense["wi_0"], normed))',
    ),
    Fault(
        "T5",
        "jnp.minimum(4 + (stretch * 4).astype(int), 7)",
        "jnp.minimum(4 + jnp.round(stretch * 4).astype(int), 7)",
    ),
    Fault("U-Net", 'mode="bilinear", align_corners=True', 'mode="nearest"'),
    Fault("U-Net", 'return y + p["bias"]', 'return y + 2 * p["bias"]'),
    Fault(
        "U-Net", "lowest.std((1, 2), keepdims=True, ddof=1)", "lowest.std((1, 2, 3), keepdims=True, ddof=1)"
    ),
    Fault("Llama", "jnp.mean(x**2, -1, keepdims=True)", "jnp.sum(x**2, -1, keepdims=True)"),
    Fault("Llama", "jnp.repeat(rotated(k), 2, axis=2)", "jnp.repeat(k, 2, axis=2)"),
    Fault("Llama", "jnp.tri(length, dtype=bool)", "jnp.tri(length, dtype=bool).T"),
    Fault("Llama", "scores / math.sqrt(size)", "30 * jnp.tanh(scores / math.sqrt(size) / 30)"),
    Fault("Llama", "jax.nn.silu(gate) * up", "jax.nn.sigmoid(gate) * up"),
    Fault("Llama", 'linear(p["o_proj"], merged)', 'merged @ p["o_proj"]["weight"]'),
    Fault("Llama", "x = x + causal_attention(", "x = 0.5 * x + causal_attention("),
    Fault("Mixtral", "jax.lax.top_k(probabilities, 2)", "jax.lax.top_k(probabilities**2, 2)"),
    Fault("Mixtral", 'softmax(linear(p["gate"], x))', 'softmax(linear(p["gate"], x), axis=1)'),
    Fault("Mixtral", "shares, outputs)", "jax.lax.stop_gradient(shares), outputs)"),
    Fault("Mixtral", "opened = jax.nn.silu(gates)", "opened = jax.nn.silu(jnp.clip(gates, -1, 1))"),
    Fault("ViT", "centred.var(-1, keepdims=True)", "centred.var(0, keepdims=True)"),
    Fault("ViT", "jax.lax.rsqrt(variance + 1e-12)", "1 / (variance + 1e-12)"),
    Fault("ViT", "dot_product_attention(q, k, v)", "dot_product_attention(k, q, v)"),
    Fault("ViT", '["dense"], x[0])', '["dense"], x[-1])'),
    Fault("ViT", "jnp.tanh(pooled)", "jnp.clip(pooled, -1, 1)"),
    Fault("T5", "8 * (offsets > 0)", "8 * (offsets >= 0)"),
    Fault("T5", "jax.nn.softmax(logits), v)", "jax.nn.softmax(logits / 2), v)"),
    Fault("T5", 'rms_norm(block["1"]["layer_norm"], x)', 'rms_norm(block["0"]["layer_norm"], x)'),
    Fault("U-Net", "jax.nn.leaky_relu(group_norm", "jax.nn.elu(group_norm"),
    Fault("U-Net", "groups, (1, 2, 4)", "groups, (0, 1, 2, 4)"),
    Fault("U-Net", 'mode="bicubic")', 'mode="bilinear")'),
    Fault("U-Net", ', mode="reflect")', ")"),
]


class UNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Conv2d(3, 6, 3, padding=1)
        self.norm = torch.nn.GroupNorm(2, 6)
        self.down = torch.nn.Conv2d(6, 6, 3, stride=2, padding=1)
        self.last = torch.nn.Conv2d(12, 2, 3, padding=1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        skip = F.leaky_relu(self.norm(self.first(images)), 0.2)
        low = F.avg_pool2d(skip, 3, 2, 1, count_include_pad=False)
        lowest = self.down(low)
        lowest = lowest / lowest.std((2, 3), keepdim=True)
        low = F.max_pool2d(low + F.interpolate(lowest, low.shape[2:], mode="bicubic"), 3, 1, 1)
        high = F.interpolate(low, skip.shape[2:], mode="bilinear", align_corners=True)
        return self.last(F.pad(torch.cat([high, skip], 1), (1, 1, 1, 1), "reflect"))


def torch_side(name: str) -> tuple[torch.nn.Module, np.ndarray, str]:
    """The model, its input, and the name of its port."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 50, (2, 14))
    images = rng.standard_normal((2, 3, 12, 12), np.float32)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.2}
    decoder = sizes | {"vocab_size": 50, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "use_cache": False}
    decoder |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    if name == "Llama":
        return transformers.LlamaModel(transformers.LlamaConfig(**decoder)), tokens, "decoder"
    if name == "Mixtral":
        return (
            transformers.MixtralModel(transformers.MixtralConfig(num_local_experts=4, **decoder)),
            tokens,
            "decoder",
        )
    if name == "ViT":
        return (
            transformers.ViTModel(transformers.ViTConfig(image_size=12, patch_size=4, **sizes)),
            images,
            "vit",
        )
    if name == "U-Net":
        return UNet(), images, "unet"
    config = transformers.T5Config(
        vocab_size=50,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        relative_attention_num_buckets=16,
        relative_attention_max_distance=21,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config), tokens, "t5"


def last_output(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    return y if torch.is_tensor(y) else y[-1]


def checked(name: str, source: str) -> tuple[parity.Report, float]:
    """The report, and its seconds."""
    model, x, function = torch_side(name)
    for vector in (p for p in model.parameters() if p.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)  # Training leaves no gain at 1, and no bias at 0.
    weights = {key: jnp.array(value.detach().numpy()) for key, value in model.named_parameters()}
    params = flax.traverse_util.unflatten_dict(weights, sep=".")
    mapping = port.match(model, params, layouts={"": "same"})
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "port.py")
        path.write_text(source)
        jax_fn = runpy.run_path(str(path))[function]
        start = time.perf_counter()
        report = parity.check_model(mapping, x, modes=("eval",), torch_fn=last_output, flax_fn=jax_fn)
    jax.clear_caches()
    return report, time.perf_counter() - start


def outcome(fault: Fault) -> str:
    assert SOURCE.count(fault.right) == 1, fault
    planted = SOURCE[: SOURCE.index(fault.right)].count("\n") + 1
    report, _ = checked(fault.model, SOURCE.replace(fault.right, fault.wrong))
    assert report.verdict == "fail", (fault, report)
    if len(report.failures) > 1:
        print(f"{fault}, at line {planted}\n{report}\n", flush=True)
        return "several faults"
    first: Any = report.failures[0]
    if first.jax_at is not None and first.jax_at.line == planted and first.torch_at is not None:
        return "named"
    print(f"{fault}, at line {planted}\n{first}\n", flush=True)
    suspects = [at.line for at in first.suspects if at.side == "JAX"]
    if planted in suspects:
        return "among the suspects"
    return "wrong line alone" if len(suspects) == 1 else "not listed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="run every twelfth fault")
    parser.add_argument("--only", default="", help="run the faults that have this in them")
    args = parser.parse_args()
    sets = {"in our own ports": FAULTS}
    columns = ("named", "among the suspects", "not listed", "wrong line alone", "several faults")
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, context, start_worker, (cache,)) as pool:
            for name, faults in sets.items():
                chosen = [fault for fault in faults if args.only in str(fault)][:: 12 if args.sample else 1]
                counts = collections.Counter(pool.map(outcome, chosen))
                rows.append([name, len(chosen), *(counts[column] for column in columns)])
    print("| faults | planted |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")
    return int(any(rows[0][-2:]))


if __name__ == "__main__":
    sys.exit(main())
