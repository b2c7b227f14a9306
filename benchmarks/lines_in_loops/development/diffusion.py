"""A denoising diffusion model that predicts the noise. Its loss gives less weight to nearly clean samples."""

import math
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import diffusion_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

FEATURES, HIDDEN, FREQUENCIES = 5, 8, 3
TIMESTEPS, FIRST_BETA, LAST_BETA = 20, 0.01, 0.3
MAX_PERIOD, MAX_SNR = 100.0, 3.0
Batch = tuple[np.ndarray, ...]


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Linear(2 * FREQUENCIES, 2 * HIDDEN)
        self.stem = nn.Linear(FEATURES, HIDDEN)
        self.block = nn.Linear(HIDDEN, HIDDEN)
        self.out = nn.Linear(HIDDEN, FEATURES)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.exp(-math.log(MAX_PERIOD) * torch.arange(FREQUENCIES) / FREQUENCIES)
        scale, shift = self.time(torch.cat([angles.sin(), angles.cos()], 1)).chunk(2, 1)
        h = self.stem(x)
        h = h + self.block(F.silu(h * (1 + scale) + shift))
        return self.out(F.silu(h))


def train(model: Denoiser, batches: list[Batch]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.05)
    alpha_bars = torch.cumprod(1 - torch.linspace(FIRST_BETA, LAST_BETA, TIMESTEPS), 0)
    for batch in batches:
        clean, t, noise = map(torch.tensor, batch)
        alpha_bar = alpha_bars[t].unsqueeze(1)
        noisy = alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise
        snr = alpha_bar / (1 - alpha_bar)
        errors = F.mse_loss(model(noisy, t), noise, reduction="none")
        optimizer.zero_grad()
        (snr.clamp(max=MAX_SNR) / snr * errors).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 12) -> Batch:
    clean = rng.uniform(-1, 1, (size, FEATURES)).astype(np.float32)
    return clean, rng.integers(0, TIMESTEPS, size), rng.standard_normal(clean.shape, np.float32)


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = Denoiser()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    mapping = port.match(model, jax.eval_shape(diffusion_port.init, jax.random.key(0)))
    initial_params = mapping.copy_weights()
    with parity.watch(model, steps=2) as run:
        train(model, batches)

    def case_for(module: ModuleType) -> Case:
        # `check_run` passes the weights by themselves, but a `TrainState` holds its own.
        def train_step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
            state, _ = module.train_step(state.replace(params=params), batch)
            return state.params, state

        return Case(run, mapping, module.create_state(initial_params), train_step, batches)

    return case_for


LOOP = Loop(watch, diffusion_port, formulas=("embed_time", "__call__", "schedule", "add_noise", "loss_fn"))
