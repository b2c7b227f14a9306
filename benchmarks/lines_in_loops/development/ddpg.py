"""Deep deterministic policy gradient. The target networks are a part of the watched module."""

from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import ddpg_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 5, 2, 8
GAMMA, TAU, MAX_ACTION = 0.95, 0.02, 2.0
Batch = tuple[np.ndarray, ...]


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS, HIDDEN)
        self.out = nn.Linear(HIDDEN, ACTIONS)

    def forward(self, obs: Tensor) -> Tensor:
        return MAX_ACTION * torch.tanh(self.out(F.relu(self.hidden(obs))))


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(OBSERVATIONS, HIDDEN)
        self.joint = nn.Linear(HIDDEN + ACTIONS, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([F.relu(self.encoder(obs)), action], 1)
        return self.out(F.relu(self.joint(x))).view(-1)


class Networks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = Actor()
        self.critic = Critic()


def train(online: Networks, target: Networks, batches: list[Batch]) -> None:
    actor_optimizer = torch.optim.Adam(online.actor.parameters(), 1e-4)
    critic_optimizer = torch.optim.Adam(online.critic.parameters(), 1e-3, weight_decay=1e-2)
    for batch in batches:
        obs, action, reward, next_obs, done = map(torch.tensor, batch)
        with torch.no_grad():
            backup = reward + GAMMA * ~done * target.critic(next_obs, target.actor(next_obs))
        critic_optimizer.zero_grad()
        F.mse_loss(online.critic(obs, action), backup).backward()
        critic_optimizer.step()

        actor_optimizer.zero_grad()
        (-online.critic(obs, online.actor(obs)).mean()).backward()
        actor_optimizer.step()

        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, TAU)


def _batch(rng: np.random.Generator, size: int = 10) -> Batch:
    obs, next_obs = rng.standard_normal((2, size, OBSERVATIONS), np.float32)
    action = rng.uniform(-MAX_ACTION, MAX_ACTION, (size, ACTIONS)).astype(np.float32)
    return obs, action, rng.standard_normal(size, np.float32), next_obs, rng.random(size) < 0.3


def watch() -> CaseFor:
    torch.manual_seed(0)
    online, target = Networks(), Networks().requires_grad_(False)
    target.load_state_dict(online.state_dict())
    agent = nn.ModuleDict({"online": online, "target": target})
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    with parity.watch(agent, steps=2) as run:
        train(online, target, batches)

    def case_for(module: ModuleType) -> Case:
        net = module.Agent(nnx.Rngs(0))
        return Case(run, port.match(agent, net), module.create_optimizers(net), module.train_step, batches)

    return case_for


LOOP = Loop(watch, ddpg_port, formulas=("__call__", "critic_loss", "actor_loss", "soft_update"))
