"""The learner of an IMPALA agent. V-trace corrects for the older policy that chose the actions."""

from types import ModuleType

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import impala_port
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

OBSERVATIONS, ACTIONS, HIDDEN = 6, 3, 8
GAMMA, MAX_RHO, MAX_TRACE = 0.96, 1.5, 1.0
BASELINE_COST, ENTROPY_COST = 0.5, 0.01
Unroll = dict[str, np.ndarray]


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.torso = nn.Linear(OBSERVATIONS, HIDDEN)
        self.policy = nn.Linear(HIDDEN, ACTIONS)
        self.baseline = nn.Linear(HIDDEN, 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.tanh(self.torso(obs))
        return self.policy(features), self.baseline(features).squeeze(-1)


def action_log_probs(logits: Tensor, actions: Tensor) -> Tensor:
    return F.log_softmax(logits, -1).gather(-1, actions.unsqueeze(-1)).squeeze(-1)


@torch.no_grad()
def vtrace(log_ratios: Tensor, rewards: Tensor, discounts: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the targets for the baseline, and the advantages for the policy."""
    ratios = log_ratios.exp()
    rhos, traces = ratios.clamp(max=MAX_RHO), ratios.clamp(max=MAX_TRACE)
    targets = values.clone()
    for t in reversed(range(len(rewards))):
        delta = rhos[t] * (rewards[t] + discounts[t] * values[t + 1] - values[t])
        targets[t] += delta + discounts[t] * traces[t] * (targets[t + 1] - values[t + 1])
    return targets[:-1], rhos * (rewards + discounts * targets[1:] - values[:-1])


def train(agent: Agent, unrolls: list[Unroll]) -> None:
    optimizer = torch.optim.RMSprop(agent.parameters(), 6e-4, alpha=0.99, eps=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
    for arrays in unrolls:
        unroll = {name: torch.tensor(array) for name, array in arrays.items()}
        logits, values = agent(unroll["obs"])
        logits = logits[:-1]
        log_probs = action_log_probs(logits, unroll["actions"])
        log_ratios = log_probs - action_log_probs(unroll["behavior_logits"], unroll["actions"])
        discounts = GAMMA * (~unroll["done"]).float()
        targets, advantages = vtrace(log_ratios, unroll["rewards"].clamp(-1, 1), discounts, values)

        policy_loss = -(log_probs * advantages).sum()
        baseline_loss = 0.5 * (targets - values[:-1]).pow(2).sum()
        entropy = -(F.softmax(logits, -1) * F.log_softmax(logits, -1)).sum()
        optimizer.zero_grad()
        (policy_loss + BASELINE_COST * baseline_loss - ENTROPY_COST * entropy).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 5.0)
        optimizer.step()
        scheduler.step()


def _unroll(rng: np.random.Generator, length: int = 5, actors: int = 4) -> Unroll:
    """Time is the first axis. The last observation only serves to bootstrap the value."""
    shape = (length, actors)
    return {
        "obs": rng.standard_normal((length + 1, actors, OBSERVATIONS), np.float32),
        "behavior_logits": rng.standard_normal((*shape, ACTIONS), np.float32),
        "actions": rng.integers(0, ACTIONS, shape),
        "rewards": rng.standard_normal(shape, np.float32),
        "done": rng.random(shape) < 0.2,
    }


def watch() -> CaseFor:
    torch.manual_seed(0)
    agent = Agent()
    rng = np.random.default_rng(0)
    unrolls = [_unroll(rng) for _ in range(2)]
    mapping = port.match(agent, jax.eval_shape(impala_port.init, jax.random.key(0)))
    opt_state = impala_port.OPTIMIZER.init(mapping.copy_weights())
    with parity.watch(agent, steps=2) as run:
        train(agent, unrolls)

    def case_for(module: ModuleType) -> Case:
        return Case(run, mapping, opt_state, module.train_step, unrolls)

    return case_for


LOOP = Loop(watch, impala_port, formulas=("forward", "log_prob", "vtrace", "trajectory_loss", "loss_fn"))
