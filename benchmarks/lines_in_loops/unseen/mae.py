"""A masked autoencoder that predicts the normalized pixels of hidden patches. The batch ranks the patches."""

from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from benchmarks.lines_in_loops.unseen import mae_port
from jaxgrad import parity, port

SIDE, PATCH, WIDTH, VISIBLE = 6, 2, 8, 3
PATCHES, PIXELS = (SIDE // PATCH) ** 2, PATCH**2
Batch = tuple[np.ndarray, ...]


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.5 * torch.randn(PATCHES, WIDTH))
        self.mask_token = nn.Parameter(0.5 * torch.randn(WIDTH))
        self.embed = nn.Linear(PIXELS, WIDTH)
        self.encoder = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.mix = nn.Linear(PATCHES, PATCHES)
        self.head = nn.Linear(WIDTH, PIXELS)

    def forward(self, patches: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        shuffle = noise.argsort(1)
        restore = shuffle.argsort(1)
        x = self.embed(patches) + self.positions
        x = x.gather(1, shuffle[:, :VISIBLE, None].expand(-1, -1, WIDTH))
        x = self.norm(x + F.gelu(self.encoder(x)))

        x = torch.cat([x, self.mask_token.expand(len(x), PATCHES - VISIBLE, -1)], 1)
        x = x.gather(1, restore.unsqueeze(-1).expand(-1, -1, WIDTH)) + self.positions
        x = x + F.gelu(self.mix(x.mT)).mT
        return self.head(x), (restore >= VISIBLE).float()


def train(model: Autoencoder, batches: list[Batch]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, betas=(0.9, 0.95), weight_decay=0.05)
    for batch in batches:
        images, noise = map(torch.tensor, batch)
        patches = F.unfold(images.unsqueeze(1), PATCH, stride=PATCH).transpose(1, 2)
        predicted, mask = model(patches, noise)
        target = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6) ** 0.5
        errors = (predicted - target).pow(2).mean(-1)
        optimizer.zero_grad()
        ((errors * mask).sum() / mask.sum()).backward()
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 5) -> Batch:
    return rng.standard_normal((size, SIDE, SIDE), np.float32), rng.random((size, PATCHES), np.float32)


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = Autoencoder()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    with parity.watch(model, steps=2) as run:
        train(model, batches)

    def case_for(module: ModuleType) -> Case:
        net = module.Autoencoder(nnx.Rngs(0))
        return Case(run, port.match(model, net), module.create_optimizer(net), module.train_step, batches)

    return case_for


LOOP = Loop(watch, mae_port, formulas=("encode", "decode", "patchify", "normalize", "loss_fn"))
