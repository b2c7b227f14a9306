"""REINFORCE with a Gaussian policy and a learned baseline, on whole episodes padded to one length."""

from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import reinforce_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 4, 2, 8
GAMMA, MIN_STD = 0.9, 0.05
BASELINE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.03
Episodes = tuple[np.ndarray, ...]


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Linear(OBSERVATIONS, HIDDEN)
        self.mean = nn.Linear(HIDDEN, ACTIONS)
        self.std = nn.Linear(HIDDEN, ACTIONS)
        self.baseline = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor) -> tuple[Normal, Tensor]:
        features = torch.tanh(self.trunk(obs))
        policy = Normal(self.mean(features), F.softplus(self.std(features)) + MIN_STD)
        return policy, self.baseline(features).squeeze(-1)


def discounted_returns(rewards: Tensor) -> Tensor:
    returns = rewards.clone()
    for t in reversed(range(rewards.shape[1] - 1)):
        returns[:, t] += GAMMA * returns[:, t + 1]
    return returns


def train(agent: Agent, batches: list[Episodes]) -> None:
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    for episodes in batches:
        obs, actions, rewards, valid = map(torch.tensor, episodes)
        returns = discounted_returns(rewards * valid)[valid]
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
        policy, baseline = agent(obs[valid])
        log_probs = policy.log_prob(actions[valid]).sum(-1)
        policy_loss = -(log_probs * (returns - baseline.detach())).mean()
        baseline_loss = F.smooth_l1_loss(baseline, returns)
        entropy = policy.entropy().sum(-1).mean()
        optimizer.zero_grad()
        (policy_loss + BASELINE_WEIGHT * baseline_loss - ENTROPY_WEIGHT * entropy).backward()
        optimizer.step()


def _episodes(rng: np.random.Generator, count: int = 3, length: int = 6) -> Episodes:
    obs = rng.standard_normal((count, length, OBSERVATIONS), np.float32)
    actions = rng.standard_normal((count, length, ACTIONS), np.float32)
    rewards = rng.standard_normal((count, length), np.float32)
    return obs, actions, rewards, np.arange(length) < rng.integers(2, length + 1, (count, 1))


def watch() -> CaseFor:
    torch.manual_seed(0)
    agent = Agent()
    rng = np.random.default_rng(0)
    batches = [_episodes(rng) for _ in range(2)]
    mapping = port.match(agent, jax.eval_shape(reinforce_port.init, jax.random.key(0)))
    opt_state = reinforce_port.OPTIMIZER.init(mapping.copy_weights())
    with parity.watch(agent, steps=2) as run:
        train(agent, batches)

    def case_for(module: ModuleType) -> Case:
        return Case(run, mapping, opt_state, module.train_step, batches)

    return case_for


LOOP = Loop(
    watch,
    reinforce_port,
    formulas=("dense", "forward", "discounted_returns", "masked_mean", "standardize", "loss_fn"),
)
