"""Advantage actor-critic on short rollouts, with generalized advantage estimation outside the gradient."""

from types import ModuleType

import numpy as np
import torch
from flax import nnx
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import a2c_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 6, 4, 8
GAMMA, LAMBDA = 0.97, 0.9
Rollout = dict[str, np.ndarray]


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.torso = nn.Linear(OBSERVATIONS, HIDDEN)
        self.policy = nn.Linear(HIDDEN, ACTIONS)
        self.value = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = F.elu(self.torso(obs))
        return self.policy(features), self.value(features).squeeze(-1)


def estimate_advantages(rewards: Tensor, dones: Tensor, values: Tensor) -> Tensor:
    advantages = torch.zeros_like(rewards)
    running = torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        alive = 1 - dones[t]
        delta = rewards[t] + GAMMA * values[t + 1] * alive - values[t]
        running = delta + GAMMA * LAMBDA * alive * running
        advantages[t] = running
    return advantages


def train(model: ActorCritic, rollouts: list[Rollout]) -> None:
    optimizer = torch.optim.RMSprop(model.parameters(), 7e-4, alpha=0.99, eps=1e-5)
    for arrays in rollouts:
        rollout = {name: torch.tensor(array) for name, array in arrays.items()}
        with torch.no_grad():
            _, old_values = model(rollout["obs"])
            advantages = estimate_advantages(rollout["rewards"], rollout["dones"], old_values)
            returns = advantages + old_values[:-1]

        logits, values = model(rollout["obs"][:-1])
        policy = torch.distributions.Categorical(logits=logits)
        policy_loss = -(advantages * policy.log_prob(rollout["actions"])).mean()
        loss = policy_loss + 0.25 * F.mse_loss(values, returns) - 0.02 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def _rollout(rng: np.random.Generator, length: int = 5, environments: int = 3) -> Rollout:
    """The last observation only serves to estimate the value of what follows the rollout."""
    shape = (length, environments)
    return {
        "obs": rng.standard_normal((length + 1, environments, OBSERVATIONS), np.float32),
        "actions": rng.integers(0, ACTIONS, shape),
        "rewards": rng.standard_normal(shape, np.float32),
        "dones": (rng.random(shape) < 0.2).astype(np.float32),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    model = ActorCritic()
    rng = np.random.default_rng(0)
    rollouts = [_rollout(rng) for _ in range(2)]
    with parity.watch(model, steps=2) as run:
        train(model, rollouts)

    def case_for(module: ModuleType) -> Case:
        net = module.ActorCritic(nnx.Rngs(0))
        return Case(run, port.match(model, net), module.create_optimizer(net), module.train_step, rollouts)

    return case_for


LOOP = Loop(watch, a2c_port, formulas=("__call__", "advantages_and_returns", "loss_fn"))
