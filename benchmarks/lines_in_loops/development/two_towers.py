"""A contrastive model that pairs images with their captions, and learns the temperature of its softmax."""

import math
from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import two_towers_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

PIXELS, VOCABULARY, HIDDEN, EMBEDDING = 10, 13, 8, 4
PAD, MAX_SCALE = 0, 100.0
Batch = tuple[np.ndarray, np.ndarray]


class ImageTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(PIXELS, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)
        self.projection = nn.Linear(HIDDEN, EMBEDDING, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.projection(self.norm(F.gelu(self.hidden(images))))


class TextTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.projection = nn.Linear(HIDDEN, EMBEDDING, bias=False)

    def forward(self, captions: Tensor) -> Tensor:
        is_word = (captions != PAD).unsqueeze(-1)
        return self.projection((self.tokens(captions) * is_word).sum(1) / is_word.sum(1))


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = ImageTower()
        self.text = TextTower()
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, images: Tensor, captions: Tensor) -> Tensor:
        image_codes = F.normalize(self.image(images), dim=-1)
        text_codes = F.normalize(self.text(captions), dim=-1)
        return self.log_scale.exp().clamp(max=MAX_SCALE) * image_codes @ text_codes.T


def train(model: TwoTowers, batches: list[Batch]) -> None:
    matrices = [weight for weight in model.parameters() if weight.ndim >= 2]
    others = [weight for weight in model.parameters() if weight.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.2}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.98), eps=1e-6)
    for images, captions in batches:
        logits = model(torch.tensor(images), torch.tensor(captions))
        labels = torch.arange(len(logits))
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 6, length: int = 5) -> Batch:
    images = rng.standard_normal((size, PIXELS), np.float32)
    words = rng.integers(1, VOCABULARY, (size, length))
    lengths = rng.integers(2, length + 1, size)
    return images, np.where(np.arange(length) < lengths[:, None], words, PAD)


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = TwoTowers()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    with parity.watch(model, steps=2) as run:
        train(model, batches)

    def case_for(module: ModuleType) -> Case:
        net = module.TwoTowers(nnx.Rngs(0))
        return Case(run, port.match(model, net), module.create_optimizer(net), module.train_step, batches)

    return case_for


LOOP = Loop(watch, two_towers_port, formulas=("__call__", "normalize", "loss_fn"))
