"""A transformer of one block that predicts the next token of padded sequences."""

from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import next_token_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

VOCABULARY, CONTEXT, WIDTH, HEADS, HIDDEN = 11, 6, 8, 2, 12
PAD = 0


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        x = x + self.attend(self.attention_norm(x))
        x = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return self.head(x)


def train(model: LanguageModel, batches: list[np.ndarray]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    for ids in map(torch.tensor, batches):
        logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 3) -> np.ndarray:
    ids = rng.integers(1, VOCABULARY, (size, CONTEXT + 1))
    lengths = rng.integers(3, CONTEXT + 1, size)
    lengths[0] = CONTEXT + 1  # A batch is padded to its longest sequence.
    return np.where(np.arange(CONTEXT + 1) < lengths[:, None], ids, PAD)


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = LanguageModel()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    with parity.watch(model, steps=2) as run:
        train(model, batches)

    def case_for(module: ModuleType) -> Case:
        net = module.LanguageModel(nnx.Rngs(0))
        return Case(run, port.match(model, net), module.create_optimizer(net), module.train_step, batches)

    return case_for


LOOP = Loop(watch, next_token_port, formulas=("attend", "__call__", "loss_fn"))
