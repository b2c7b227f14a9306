"""Distributional Q-learning (C51) on three-step returns, with a dueling network and a target network."""

import functools
from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import c51_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 4, 3, 8
ATOMS, V_MIN, V_MAX = 7, -4.0, 5.0
GAMMA, N_STEPS = 0.95, 3
Batch = dict[str, np.ndarray]


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS, HIDDEN)
        self.value = nn.Linear(HIDDEN, ATOMS)
        self.advantage = nn.Linear(HIDDEN, ACTIONS * ATOMS)

    def forward(self, obs: Tensor) -> Tensor:
        features = F.relu(self.hidden(obs))
        value = self.value(features).view(-1, 1, ATOMS)
        advantage = self.advantage(features).view(-1, ACTIONS, ATOMS)
        return value + advantage - advantage.mean(1, keepdim=True)


@torch.no_grad()
def target_distribution(target_net: QNetwork, batch: dict[str, Tensor]) -> Tensor:
    support = torch.linspace(V_MIN, V_MAX, ATOMS)
    probs = target_net(batch["next_obs"]).softmax(-1)
    best = (probs * support).sum(-1).argmax(1)
    probs = probs[torch.arange(len(best)), best]

    returns = sum(GAMMA**k * batch["rewards"][:, k] for k in range(N_STEPS))
    moved = returns[:, None] + GAMMA**N_STEPS * (1 - batch["done"][:, None]) * support
    position = (moved.clamp(V_MIN, V_MAX) - V_MIN) / ((V_MAX - V_MIN) / (ATOMS - 1))
    lower = position.floor().clamp(max=ATOMS - 2)
    upper_share = position - lower
    projected = torch.zeros_like(probs)
    projected.scatter_add_(1, lower.long(), probs * (1 - upper_share))
    projected.scatter_add_(1, lower.long() + 1, probs * upper_share)
    return projected


def train(net: QNetwork, target_net: QNetwork, batches: list[Batch]) -> None:
    """Take the steps between two updates of the target network."""
    optimizer = torch.optim.Adam(net.parameters(), 5e-4, eps=1.5e-4)
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        target = target_distribution(target_net, batch)
        log_probs = net(batch["obs"]).log_softmax(-1)[torch.arange(len(target)), batch["action"]]
        loss = (batch["weight"] * -(target * log_probs).sum(-1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _batch(rng: np.random.Generator, size: int = 10) -> Batch:
    """`weight` has the importance weights of a prioritized replay buffer."""
    return {
        "obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "action": rng.integers(0, ACTIONS, size),
        "rewards": rng.standard_normal((size, N_STEPS), np.float32),
        "next_obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "done": (rng.random(size) < 0.3).astype(np.float32),
        "weight": rng.uniform(0.3, 1, size).astype(np.float32),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    net, target_net = QNetwork(), QNetwork()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    shapes = jax.eval_shape(c51_port.init, jax.random.key(0))
    mapping = port.match(net, shapes)
    opt_state = c51_port.OPTIMIZER.init(mapping.copy_weights())
    target_params = port.match(target_net, shapes).copy_weights()
    with parity.watch(net, steps=2) as run:
        train(net, target_net, batches)

    def case_for(module: ModuleType) -> Case:
        train_step = functools.partial(module.train_step, target_params=target_params)
        return Case(run, mapping, opt_state, train_step, batches)

    return case_for


LOOP = Loop(watch, c51_port, formulas=("dense", "q_logits", "project", "target_distribution", "loss_fn"))
