"""Five loops of one step each, which share their networks and their batch.

Each has a port of the same name in `short_ports.py`.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.lines_in_loops.development import short_ports
from benchmarks.lines_in_loops.loop import Case, CaseFor, Loop
from jaxgrad import parity, port

Nets = torch.nn.ModuleDict
Batch = list[torch.Tensor]
TorchStep = Callable[[Nets, Nets, Batch], None]
Sizes = dict[str, tuple[int, int]]  # How many inputs and outputs each network has.


def _step(loss: torch.Tensor, module: torch.nn.Module) -> None:
    optimizer = torch.optim.Adam(module.parameters(), 1e-3)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def double_dqn(nets: Nets, frozen: Nets, batch: Batch) -> None:
    now, later, action, reward, done, _ = batch
    with torch.no_grad():
        worths = frozen["pi"](later)
        best = nets["pi"](later).argmax(-1, keepdim=True)
        target = reward + 0.99 * worths.gather(1, best).squeeze(1) * (1 - done)
    value = nets["pi"](now).gather(1, action[:, None]).squeeze(1)
    _step(F.smooth_l1_loss(value, target), nets)


def td3(nets: Nets, frozen: Nets, batch: Batch) -> None:
    now, later, _, reward, done, noise = batch
    with torch.no_grad():
        next_move = frozen["pi"](later).tanh() + (noise * 0.4).clamp(-0.5, 0.5)
        next_worth = frozen["q"](torch.cat([later, next_move], 1)).view(-1)
        target = reward + (1 - done) * 0.99 * next_worth
    _step(F.mse_loss(nets["q"](torch.cat([now, noise], 1)).view(-1), target), nets["q"])
    move = nets["pi"](now).tanh()
    _step(-nets["q"](torch.cat([now, move], 1)).mean() + 0.1 * move.square().mean(), nets["pi"])


def ppo(nets: Nets, frozen: Nets, batch: Batch) -> None:
    now, later, action, reward, done, _ = batch
    with torch.no_grad():
        old = torch.distributions.Categorical(logits=frozen["pi"](now)).log_prob(action)
        returns = reward + 0.9 * nets["v"](later).view(-1) * (1 - done)
    value = nets["v"](now).view(-1)
    advantage = returns - value.detach()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-3)
    policy = torch.distributions.Categorical(logits=nets["pi"](now))
    ratio = (policy.log_prob(action) - old).exp()
    policy_loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
    _step(policy_loss - 0.01 * policy.entropy().mean() + 0.5 * F.mse_loss(value, returns), nets)


def distillation(nets: Nets, frozen: Nets, batch: Batch) -> None:
    images, _, labels, _, is_padding, _ = batch
    with torch.no_grad():
        soft = (frozen["pi"](images) / 2).softmax(-1)
    logits = nets["pi"](images)
    from_labels = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    from_teacher = -(soft * (logits / 2).log_softmax(-1)).sum(-1)
    keep = 1 - is_padding
    _step(((0.3 * from_labels + 0.7 * from_teacher) * keep).sum() / keep.sum(), nets)


def simsiam(nets: Nets, frozen: Nets, batch: Batch) -> None:
    first, second, *_ = batch
    guess = nets["head"](F.gelu(nets["pi"](first)))
    other = nets["pi"](second).detach()
    _step(2 - 2 * (F.normalize(guess) * F.normalize(other)).sum(-1).mean(), nets)


def _batch() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    now, later = rng.standard_normal((2, 12, 5), np.float32)
    reward = rng.standard_normal(12, np.float32)
    done = np.isin(np.arange(12), [1, 2, 6, 11]).astype(np.float32)
    return [now, later, rng.integers(0, 3, 12), reward, done, rng.standard_normal((12, 3), np.float32)]


def _matched(nets: Nets, sizes: Sizes) -> port.Mapping:
    def layer(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"kernel": jnp.zeros((inputs, outputs)), "bias": jnp.zeros(outputs)}

    return port.match(nets, {name: {"0": layer(a, 7), "2": layer(7, b)} for name, (a, b) in sizes.items()})


def _watch(torch_step: TorchStep, sizes: Sizes) -> CaseFor:
    torch.manual_seed(0)
    nn = torch.nn
    nets = Nets(
        {k: nn.Sequential(nn.Linear(a, 7), nn.Tanh(), nn.Linear(7, b)) for k, (a, b) in sizes.items()}
    )
    frozen = copy.deepcopy(nets)
    for weight in frozen.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    mapping = _matched(nets, sizes)
    params = mapping.copy_weights()
    frozen_params = _matched(frozen, sizes).copy_weights()
    batch = _batch()
    # With a limit of one step, watching would end before a second optimizer has shown itself.
    with parity.watch(nets, steps=2) as run:
        torch_step(nets, frozen, list(map(torch.tensor, batch)))
    init = short_ports.ADAM.init
    state = (init(params["q"]), init(params["pi"])) if "q" in params else init(params)

    def case_for(module: ModuleType) -> Case:
        train_step = functools.partial(getattr(module, torch_step.__name__), frozen=frozen_params)
        return Case(run, mapping, state, train_step, [batch])

    return case_for


def _loop(torch_step: TorchStep, sizes: Sizes) -> Loop:
    return Loop(
        functools.partial(_watch, torch_step, sizes),
        short_ports,
        formulas=("mlp", torch_step.__name__),
        plumbing=("_stepped", "is_due", "_state"),
    )


LOOPS = {
    "double DQN": _loop(double_dqn, {"pi": (5, 3)}),
    "TD3": _loop(td3, {"pi": (5, 3), "q": (8, 1)}),
    "PPO": _loop(ppo, {"pi": (5, 3), "v": (5, 1)}),
    "distillation": _loop(distillation, {"pi": (5, 3)}),
    "SimSiam": _loop(simsiam, {"pi": (5, 3), "head": (3, 3)}),
}
