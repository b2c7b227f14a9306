"""A variational autoencoder for binary pixels. The weight of its KL term rises during a warm-up."""

from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import vae_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

PIXELS, HIDDEN, LATENT = 12, 8, 3
KL_WEIGHT, WARMUP_STEPS = 0.8, 5


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(PIXELS, HIDDEN)
        self.moments = nn.Linear(HIDDEN, 2 * LATENT)
        self.decoder = nn.Linear(LATENT, HIDDEN)
        self.pixels = nn.Linear(HIDDEN, PIXELS)

    def forward(self, images: Tensor) -> tuple[Tensor, Normal]:
        mean, log_var = self.moments(F.softplus(self.encoder(images))).chunk(2, -1)
        posterior = Normal(mean, torch.exp(log_var / 2))
        logits = self.pixels(F.softplus(self.decoder(posterior.rsample())))
        return logits, posterior


def train(model: VAE, data: np.ndarray) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step, images in enumerate(torch.tensor(data), 1):
        logits, posterior = model(images)
        reconstruction = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum()
        kl_weight = KL_WEIGHT * min(1, step / WARMUP_STEPS)
        loss = (reconstruction + kl_weight * kl) / len(images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = VAE()
    data = (np.random.default_rng(0).random((2, 10, PIXELS)) < 0.4).astype(np.float32)
    mapping = port.match(model, jax.eval_shape(vae_port.init, jax.random.key(0)))
    initial_params = mapping.copy_weights()
    with parity.watch(model, steps=2) as run:
        train(model, data)

    def case_for(module: ModuleType) -> Case:
        # `check_run` passes the weights by themselves, but a `TrainState` holds its own.
        def train_step(params: Any, state: Any, images: np.ndarray) -> tuple[Any, Any]:
            state = module.train_step(state.replace(params=params), images)
            return state.params, state

        state = module.create_state(initial_params, jax.random.key(1))
        return Case(run, mapping, state, train_step, list(data))

    return case_for


LOOP = Loop(watch, vae_port, formulas=("encode", "decode", "__call__", "kl_weight", "loss_fn"))
