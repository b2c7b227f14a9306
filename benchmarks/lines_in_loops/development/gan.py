"""A GAN with smoothed labels, whose generator is updated in every second iteration."""

from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import gan_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

LATENT, FEATURES, HIDDEN = 3, 5, 8
GENERATOR_PERIOD = 2


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(LATENT, HIDDEN)
        self.out = nn.Linear(HIDDEN, FEATURES)

    def forward(self, z: Tensor) -> Tensor:
        return torch.tanh(self.out(F.silu(self.hidden(z))))


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(FEATURES, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.leaky_relu(self.hidden(x), 0.2))


def train(generator: Generator, discriminator: Discriminator, data: np.ndarray) -> None:
    g_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), 4e-4, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    for i, real in enumerate(torch.tensor(data)):
        ones = torch.ones(len(real), 1)
        fake = generator(torch.randn(len(real), LATENT))

        real_loss = criterion(discriminator(real), 0.9 * ones)
        fake_loss = criterion(discriminator(fake.detach()), torch.zeros_like(ones))
        d_optimizer.zero_grad()
        ((real_loss + fake_loss) / 2).backward()
        d_optimizer.step()

        if i % GENERATOR_PERIOD == 0:
            g_optimizer.zero_grad()
            criterion(discriminator(fake), ones).backward()
            g_optimizer.step()


def watch() -> CaseFor:
    torch.manual_seed(0)
    generator, discriminator = Generator(), Discriminator()
    nets = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    # A watched step lasts until both optimizers have stepped, so two of them take three iterations.
    data = np.random.default_rng(0).uniform(-1, 1, (3, 10, FEATURES)).astype(np.float32)
    batches = [(real, jax.random.key(i)) for i, real in enumerate(data)]
    mapping = port.match(nets, jax.eval_shape(gan_port.init, jax.random.key(0)))
    opt_states = gan_port.init_optimizers(mapping.copy_weights())
    with parity.watch(nets, steps=2) as run:
        train(generator, discriminator, data)

    def case_for(module: ModuleType) -> Case:
        return Case(run, mapping, opt_states, module.train_step, batches)

    return case_for


LOOP = Loop(watch, gan_port, formulas=("__call__", "sample_latents", "discriminator_loss", "generator_loss"))
