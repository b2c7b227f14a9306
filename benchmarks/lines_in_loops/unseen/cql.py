"""Conservative Q-learning on logged transitions, on top of quantile regression (QR-DQN)."""

from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from benchmarks.lines_in_loops.unseen import cql_port
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, QUANTILES, HIDDEN = 4, 3, 5, 8
GAMMA, TAU, MIN_Q_WEIGHT = 0.9, 0.05, 0.7
Batch = tuple[np.ndarray, ...]


class QuantileNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS, HIDDEN)
        self.out = nn.Linear(HIDDEN, ACTIONS * QUANTILES)

    def forward(self, obs: Tensor) -> Tensor:
        return self.out(F.elu(self.hidden(obs))).view(-1, ACTIONS, QUANTILES)


def train(online: QuantileNetwork, target: QuantileNetwork, batches: list[Batch]) -> None:
    optimizer = torch.optim.Adam(online.parameters(), 1e-3, eps=3e-4)
    edges = torch.linspace(0, 1, QUANTILES + 1)
    midpoints = ((edges[:-1] + edges[1:]) / 2).view(1, -1, 1)
    for batch in batches:
        obs, action, reward, next_obs, done = map(torch.tensor, batch)
        rows = torch.arange(len(obs))
        with torch.no_grad():
            next_quantiles = target(next_obs)
            best = next_quantiles[rows, next_quantiles.mean(2).argmax(1)]
            backup = reward.unsqueeze(1) + GAMMA * (1 - done.unsqueeze(1)) * best

        quantiles = online(obs)
        current, backup = torch.broadcast_tensors(quantiles[rows, action].unsqueeze(2), backup.unsqueeze(1))
        huber = F.smooth_l1_loss(current, backup, reduction="none")
        quantile_loss = (huber * (midpoints - (backup < current).float()).abs()).mean(2).sum(1).mean()
        q = quantiles.mean(2)
        min_q_loss = q.logsumexp(1).mean() - q.gather(1, action.unsqueeze(1)).mean()
        optimizer.zero_grad()
        (quantile_loss + MIN_Q_WEIGHT * min_q_loss).backward()
        optimizer.step()

        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.copy_(TAU * fast.data + (1 - TAU) * slow.data)


def _batch(rng: np.random.Generator, size: int = 10) -> Batch:
    obs, next_obs = rng.standard_normal((2, size, OBSERVATIONS), np.float32)
    done = (rng.random(size) < 0.3).astype(np.float32)
    return obs, rng.integers(0, ACTIONS, size), rng.standard_normal(size, np.float32), next_obs, done


def watch() -> CaseFor:
    torch.manual_seed(0)
    online, target = QuantileNetwork(), QuantileNetwork().requires_grad_(False)
    agent = nn.ModuleDict({"online": online, "target": target})
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    mapping = port.match(agent, jax.eval_shape(cql_port.init, jax.random.key(0)))
    opt_state = cql_port.OPTIMIZER.init(mapping.copy_weights()["online"])
    with parity.watch(agent, steps=2) as run:
        train(online, target, batches)

    def case_for(module: ModuleType) -> Case:
        return Case(run, mapping, opt_state, module.train_step, batches)

    return case_for


LOOP = Loop(watch, cql_port, formulas=("network", "target_quantiles", "quantile_loss", "loss_fn"))
