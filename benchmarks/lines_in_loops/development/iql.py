"""Implicit Q-learning. The value, the actor and the critic each have an optimizer, and step in that order."""

import copy
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import iql_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 5, 2, 8
GAMMA, TAU = 0.99, 0.05
EXPECTILE, BETA, MAX_WEIGHT = 0.7, 3.0, 5.0
Batch = dict[str, np.ndarray]


class MLP(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(inputs, HIDDEN)
        self.out = nn.Linear(HIDDEN, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.relu(self.hidden(x)))


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q1 = MLP(OBSERVATIONS + ACTIONS, 1)
        self.q2 = MLP(OBSERVATIONS + ACTIONS, 1)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([obs, action], -1)
        return self.q1(x).squeeze(-1), self.q2(x).squeeze(-1)


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = MLP(OBSERVATIONS, ACTIONS)
        self.log_std = nn.Parameter(torch.full((ACTIONS,), -0.5))

    def forward(self, obs: Tensor) -> torch.distributions.Normal:
        return torch.distributions.Normal(self.mean(obs).tanh(), self.log_std.exp())


def _step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(value: MLP, actor: Actor, critic: Critic, batches: list[Batch]) -> None:
    target_critic = copy.deepcopy(critic).requires_grad_(False)
    value_optimizer = torch.optim.Adam(value.parameters(), 3e-4)
    actor_optimizer = torch.optim.Adam(actor.parameters(), 3e-4)
    critic_optimizer = torch.optim.Adam(critic.parameters(), 3e-4)
    for arrays in batches:
        batch = {name: torch.tensor(array) for name, array in arrays.items()}
        obs, action = batch["obs"], batch["action"]

        q = torch.min(*target_critic(obs, action))
        gap = q - value(obs).squeeze(-1)
        _step(value_optimizer, (torch.abs(EXPECTILE - (gap < 0).float()) * gap**2).mean())

        with torch.no_grad():
            weight = torch.exp(BETA * (q - value(obs).squeeze(-1))).clamp(max=MAX_WEIGHT)
            backup = batch["reward"] + GAMMA * (1 - batch["done"]) * value(batch["next_obs"]).squeeze(-1)
        _step(actor_optimizer, -(weight * actor(obs).log_prob(action).sum(-1)).mean())

        q1, q2 = critic(obs, action)
        _step(critic_optimizer, (F.mse_loss(q1, backup) + F.mse_loss(q2, backup)) / 2)

        with torch.no_grad():
            for target, online in zip(target_critic.parameters(), critic.parameters(), strict=True):
                target.mul_(1 - TAU).add_(online, alpha=TAU)


def _batch(rng: np.random.Generator, size: int = 12) -> Batch:
    return {
        "obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "action": rng.uniform(-1, 1, (size, ACTIONS)).astype(np.float32),
        "reward": rng.standard_normal(size, np.float32),
        "next_obs": rng.standard_normal((size, OBSERVATIONS), np.float32),
        "done": (rng.random(size) < 0.25).astype(np.float32),
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    value, actor, critic = MLP(OBSERVATIONS, 1), Actor(), Critic()
    nets = nn.ModuleDict({"value": value, "actor": actor, "critic": critic})
    rng = np.random.default_rng(0)
    batches = [_batch(rng) for _ in range(2)]
    mapping = port.match(nets, jax.eval_shape(iql_port.init, jax.random.key(0), batches[0]))
    initial_params = mapping.copy_weights()
    with parity.watch(nets, steps=2) as run:
        train(value, actor, critic, batches)

    def case_for(module: ModuleType) -> Case:
        # `check_run` passes the weights by themselves, but a `TrainState` holds its own.
        def train_step(params: Any, learner: Any, batch: Batch) -> tuple[Any, Any]:
            learner = learner._replace(**{k: getattr(learner, k).replace(params=params[k]) for k in params})
            learner = module.train_step(learner, batch)
            return {name: getattr(learner, name).params for name in params}, learner

        return Case(run, mapping, module.create_learner(initial_params), train_step, batches)

    return case_for


LOOP = Loop(
    watch,
    iql_port,
    formulas=("__call__", "expectile_loss", "update_value", "update_actor", "update_critic"),
    plumbing=("apply_gradients",),
)
