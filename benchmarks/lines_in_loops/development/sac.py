"""Soft actor-critic with two critics and a learned temperature. The policy's noise comes with the batch."""

import copy
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import sac_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 5, 2, 8
GAMMA, TAU = 0.98, 0.05
TARGET_ENTROPY = -ACTIONS
Batch = dict[str, np.ndarray]


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS, HIDDEN)
        self.mean = nn.Linear(HIDDEN, ACTIONS)
        self.log_std = nn.Linear(HIDDEN, ACTIONS)

    def forward(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        features = F.relu(self.hidden(obs))
        normal = torch.distributions.Normal(self.mean(features), self.log_std(features).clamp(-5, 2).exp())
        sample = normal.loc + normal.scale * noise
        action = torch.tanh(sample)
        log_prob = normal.log_prob(sample) - torch.log(1 - action.pow(2) + 1e-6)
        return action, log_prob.sum(-1)


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(OBSERVATIONS + ACTIONS, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.out(F.relu(self.hidden(torch.cat([obs, action], -1)))).squeeze(-1)


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q1 = Critic()
        self.q2 = Critic()

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.q1(obs, action), self.q2(obs, action)


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = Actor()
        self.critics = Critics()
        self.log_alpha = nn.Parameter(torch.tensor(-1.2))


def train(agent: Agent, batches: list[Batch]) -> None:
    targets = copy.deepcopy(agent.critics).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(agent.actor.parameters(), 3e-4)
    critic_optimizer = torch.optim.Adam(agent.critics.parameters(), 1e-3)
    alpha_optimizer = torch.optim.Adam([agent.log_alpha], 1e-3)
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        alpha = agent.log_alpha.exp().detach()

        with torch.no_grad():
            next_action, next_log_prob = agent.actor(batch["next_obs"], batch["next_noise"])
            next_value = torch.min(*targets(batch["next_obs"], next_action)) - alpha * next_log_prob
            backup = batch["reward"] + GAMMA * (1 - batch["done"]) * next_value
        q1, q2 = agent.critics(batch["obs"], batch["action"])
        critic_loss = F.mse_loss(q1, backup) + F.mse_loss(q2, backup)
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        action, log_prob = agent.actor(batch["obs"], batch["noise"])
        actor_loss = (alpha * log_prob - torch.min(*agent.critics(batch["obs"], action))).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()

        alpha_loss = -(agent.log_alpha * (log_prob.detach() + TARGET_ENTROPY)).mean()
        alpha_optimizer.zero_grad()
        alpha_loss.backward()
        alpha_optimizer.step()

        with torch.no_grad():
            for target, weight in zip(targets.parameters(), agent.critics.parameters(), strict=True):
                target.lerp_(weight, TAU)


def _batch(rng: np.random.Generator, size: int = 10) -> Batch:
    return {
        "obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "action": rng.uniform(-1, 1, (size, ACTIONS)).astype(np.float32),
        "reward": rng.standard_normal(size, np.float32),
        "next_obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "done": (rng.random(size) < 0.3).astype(np.float32),
        "noise": rng.standard_normal((size, ACTIONS), np.float32),
        "next_noise": rng.standard_normal((size, ACTIONS), np.float32),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    agent = Agent()
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    shapes = jax.eval_shape(sac_port.init, jax.random.key(0), batches[0])
    mapping = port.match(agent, shapes, rename={"log_alpha": "temperature.log_alpha"})
    initial_params = mapping.copy_weights()
    with parity.watch(agent, steps=2) as run:
        train(agent, batches)

    def case_for(module: ModuleType) -> Case:
        # `check_run` passes the weights by themselves, but a `TrainState` holds its own.
        def train_step(params: Any, states: Any, batch: Batch) -> tuple[Any, Any]:
            states = {name: state.replace(params=params[name]) for name, state in states.items()}
            states = module.train_step(states, batch)
            return {name: state.params for name, state in states.items()}, states

        return Case(run, mapping, module.create_states(initial_params), train_step, batches)

    return case_for


LOOP = Loop(watch, sac_port, formulas=("__call__", "soft_target", "critic_loss", "actor_loss", "alpha_loss"))
