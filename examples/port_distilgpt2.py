"""Port Hugging Face's distilbert/distilgpt2 to Flax, and check logits, gradients and five fine-tuning steps.

Downloads about 350 MB. Exits with 1 if a check fails, or if porting needs three times the checkpoint's size.
"""

import os
import sys
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download

from jaxgrad import parity, port

MODEL = "distilbert/distilgpt2"
TEXT = (
    "A gradient tells each weight which way to move, and an optimizer decides how far. Two frameworks can "
    "agree on the first and still differ on the second, because each has its own idea of where a small "
    "constant belongs, when a step counts, and what a missing gradient means. Nothing raises an error. The "
    "loss falls on both sides, only not along the same path, and weeks later somebody wonders why the old "
    "results will not come back. It is cheaper to compare the two on the first day, one layer and one step "
    "at a time, while the difference is still small enough to be traced to a single line of code."
)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, eps: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (
            nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs) for _ in "12"
        )
        self.qkv, self.out = nnx.Linear(width, 3 * width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (
            part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(self.qkv(self.ln_1(x)), 3, -1)
        )
        x = x + self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.ln_2(x)), approximate=True))


class GPT2(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, eps = config.n_embd, config.layer_norm_epsilon
        self.wte, self.wpe = (nnx.Embed(n, width, rngs=rngs) for n in (config.vocab_size, config.n_positions))
        self.h = nnx.List([Block(width, config.n_head, eps, rngs) for _ in range(config.n_layer)])
        self.ln_f = nnx.LayerNorm(width, epsilon=eps, use_fast_variance=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1])[None])
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


RENAME = {
    "transformer": "",
    "transformer.h.*.attn.c_attn": "h.*.qkv",
    "transformer.h.*.attn.c_proj": "h.*.out",
    "transformer.h.*.mlp.c_fc": "h.*.up",
    "transformer.h.*.mlp.c_proj": "h.*.down",
}


class PeakMemory:
    """The largest growth of resident memory inside the `with` block, sampled every millisecond."""

    def __enter__(self) -> "PeakMemory":
        self.start, self.bytes, self.running = psutil.Process().memory_info().rss, 0, True
        self.thread = threading.Thread(target=self._watch)
        self.thread.start()
        return self

    def _watch(self) -> None:
        while self.running:
            self.bytes = max(self.bytes, psutil.Process().memory_info().rss - self.start)
            time.sleep(1e-3)

    def __exit__(self, *_: object) -> None:
        self.running = False
        self.thread.join()


def torch_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False).logits


def torch_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(
        torch_logits(model, tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    )


def flax_loss(model: GPT2, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


def main() -> int:
    path, config = hf_hub_download(MODEL, "model.safetensors"), transformers.AutoConfig.from_pretrained(MODEL)
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"][:120]).reshape(
        5, 2, 12
    )
    with torch.device("meta"):
        skeleton = transformers.GPT2LMHeadModel(config)
    flax_model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))

    with PeakMemory() as peak:
        # The file also holds each layer's causal mask, which is no weight.
        weights = port.read_checkpoint(path, ignore=["transformer.h.*.attn.bias"]).state_dict
        port.match(skeleton, flax_model, RENAME).copy_weights(weights)
        jax.block_until_ready(nnx.state(flax_model))
    ratio = peak.bytes / os.path.getsize(path)
    print(
        f"porting needed {peak.bytes / 2**20:.0f} MiB at its peak, {ratio:.2f} times the checkpoint\n",
        flush=True,
    )
    del weights

    torch_model = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    mapping = port.match(torch_model, flax_model, RENAME)
    # The Flax model has no dropout, so it equals torch's only in eval mode.
    by_layer = parity.check_model(mapping, tokens[0], torch_fn=torch_logits, modes=("eval",))
    print(by_layer, end="\n\n", flush=True)

    torch_optimizer = torch.optim.AdamW(torch_model.parameters(), lr=5e-5)
    optimizer = port.resume(mapping, torch_optimizer)
    by_step = parity.check_training(mapping, torch_optimizer, optimizer, torch_loss, flax_loss, tokens)
    print(by_step)
    return 0 if by_layer.ok and by_step.ok and ratio < 3 else 1


if __name__ == "__main__":
    sys.exit(main())
