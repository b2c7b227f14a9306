"""Multi-agent PPO. The agents share one actor, and a central critic sees what all of them observe."""

from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F

from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from benchmarks.lines_in_loops.unseen import mappo_port
from jaxgrad import parity, port

AGENTS, OBSERVATIONS, ACTIONS, HIDDEN = 3, 4, 5, 8
CLIP, ENTROPY_WEIGHT, MAX_NORM = 0.2, 0.02, 0.5
Batch = dict[str, np.ndarray]


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS + AGENTS, HIDDEN)
        self.out = nn.Linear(HIDDEN, ACTIONS)

    def forward(self, obs: Tensor, available: Tensor) -> Categorical:
        ids = torch.eye(AGENTS).expand(len(obs), -1, -1)
        logits = self.out(torch.tanh(self.hidden(torch.cat([obs, ids], -1))))
        return Categorical(logits=logits.masked_fill(~available, -1e10))


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(AGENTS * OBSERVATIONS, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.out(self.norm(F.relu(self.hidden(obs.flatten(1)))))


class Team(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = Actor()
        self.critic = Critic()


def train(team: Team, batches: list[Batch]) -> None:
    actor_optimizer = torch.optim.Adam(team.actor.parameters(), 5e-4, eps=1e-5)
    critic_optimizer = torch.optim.Adam(team.critic.parameters(), 1e-3, eps=1e-5)
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        returns, old_values = batch["returns"].unsqueeze(1), batch["values"].unsqueeze(1)
        advantages = returns - old_values
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-5)

        policy = team.actor(batch["obs"], batch["available"])
        ratio = torch.exp(policy.log_prob(batch["actions"]) - batch["log_probs"])
        surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        alive = batch["alive"].float()
        policy_loss = -(surrogate * alive).sum() / alive.sum()
        entropy = (policy.entropy() * alive).sum() / alive.sum()
        actor_optimizer.zero_grad()
        (policy_loss - ENTROPY_WEIGHT * entropy).backward()
        nn.utils.clip_grad_norm_(team.actor.parameters(), MAX_NORM)
        actor_optimizer.step()

        values = team.critic(batch["obs"])
        clipped = old_values + (values - old_values).clamp(-CLIP, CLIP)
        errors = F.huber_loss(values, returns, reduction="none")
        clipped_errors = F.huber_loss(clipped, returns, reduction="none")
        critic_optimizer.zero_grad()
        torch.max(errors, clipped_errors).mean().backward()
        nn.utils.clip_grad_norm_(team.critic.parameters(), MAX_NORM)
        critic_optimizer.step()


def _batch(rng: np.random.Generator, size: int = 10) -> Batch:
    actions = rng.integers(0, ACTIONS, (size, AGENTS))
    available = (rng.random((size, AGENTS, ACTIONS)) < 0.7) | (actions[..., None] == np.arange(ACTIONS))
    return {
        "obs": rng.standard_normal((size, AGENTS, OBSERVATIONS), np.float32),
        "available": available,
        "actions": actions,
        "log_probs": rng.normal(-np.log(available.sum(-1)), 0.1).astype(np.float32),
        "alive": rng.random((size, AGENTS)) < 0.8,
        "values": 0.5 * rng.standard_normal(size, np.float32),
        "returns": rng.standard_normal(size, np.float32),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    team = Team()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    with parity.watch(team, steps=2) as run:
        train(team, batches)

    def case_for(module: ModuleType) -> Case:
        net = module.Team(nnx.Rngs(0))
        return Case(run, port.match(team, net), module.create_optimizers(net), module.train_step, batches)

    return case_for


LOOP = Loop(watch, mappo_port, formulas=("__call__", "advantages_of", "actor_loss", "critic_loss"))
