"""How often `parity.check_run` names a line that a script has changed in the port of a training loop.

The ports are in `loop_ports.py`. Each fault changes one expression. One that makes the step raise, or that
changes nothing, is drawn again. It exits with 1 if a wrong line is named alone.
"""

import argparse
import ast
import collections
import copy
import functools
import pathlib
import random
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks import loop_ports, planting
from jaxgrad import parity, port

SOURCE = pathlib.Path(loop_ports.__file__).read_text()
Nets = torch.nn.ModuleDict
Batch = list[torch.Tensor]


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


class Loop(NamedTuple):
    """`sizes` has the inputs and the outputs of each network. The port has the same name as `torch_step`."""

    torch_step: Callable[[Nets, Nets, Batch], None]
    sizes: dict[str, tuple[int, int]]


LOOPS = {
    "double DQN": Loop(double_dqn, {"pi": (5, 3)}),
    "TD3": Loop(td3, {"pi": (5, 3), "q": (8, 1)}),
    "PPO": Loop(ppo, {"pi": (5, 3), "v": (5, 1)}),
    "distillation": Loop(distillation, {"pi": (5, 3)}),
    "SimSiam": Loop(simsiam, {"pi": (5, 3), "head": (3, 3)}),
}


def _batch() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    now, later = rng.standard_normal((2, 12, 5), np.float32)
    reward = rng.standard_normal(12, np.float32)
    done = np.isin(np.arange(12), [1, 2, 6, 11]).astype(np.float32)
    return [now, later, rng.integers(0, 3, 12), reward, done, rng.standard_normal((12, 3), np.float32)]


def _matched(nets: Nets, sizes: dict[str, tuple[int, int]]) -> port.Mapping:
    def layer(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"kernel": jnp.zeros((inputs, outputs)), "bias": jnp.zeros(outputs)}

    return port.match(nets, {name: {"0": layer(a, 7), "2": layer(7, b)} for name, (a, b) in sizes.items()})


def checker(loop: Loop) -> Callable[[Callable[..., Any]], parity.Report | None]:
    """Watch the loop, and return what checks a port of it. That gives None for a port that raises."""
    torch.manual_seed(0)
    nn = torch.nn
    nets = Nets(
        {k: nn.Sequential(nn.Linear(a, 7), nn.Tanh(), nn.Linear(7, b)) for k, (a, b) in loop.sizes.items()}
    )
    frozen = copy.deepcopy(nets)
    for weight in frozen.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    mapping = _matched(nets, loop.sizes)
    params = mapping.copy_weights()
    frozen_params = _matched(frozen, loop.sizes).copy_weights()
    batch = _batch()
    # With a limit of one step, watching would end before a second optimizer has shown itself.
    with parity.watch(nets, steps=2) as run:
        loop.torch_step(nets, frozen, list(map(torch.tensor, batch)))
    init = loop_ports.ADAM.init
    state = (init(params["q"]), init(params["pi"])) if "q" in params else init(params)

    def check(jax_step: Callable[..., Any]) -> parity.Report | None:
        step = functools.partial(jax_step, frozen=frozen_params)
        try:
            jax.eval_shape(step, params, state, batch)
        except Exception:  # A random change can raise anything.
            return None
        return parity.check_run(run, mapping, state, step, [batch])

    return check


def _faults(name: str, seed: int) -> Iterator[planting.Mutation]:
    """They are in the step's own formulas and in the network, and not in the optimizer's plumbing."""
    lines: set[int] = set()
    for node in ast.parse(SOURCE).body:
        if isinstance(node, ast.FunctionDef) and node.name in ("mlp", LOOPS[name].torch_step.__name__):
            lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
    text = SOURCE.splitlines()
    lines = {line for line in lines if not any(x in text[line - 1] for x in ("_stepped", "is_due", "_state"))}
    return planting.mutations(SOURCE, lines, random.Random(f"{name} {seed}"))


def outcomes(name: str, count: int, seed: int) -> collections.Counter[str]:
    function = LOOPS[name].torch_step.__name__
    check = checker(LOOPS[name])
    right = check(getattr(loop_ports, function))
    assert right is not None and right.ok, right
    counts = collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for i, mutation in enumerate(_faults(name, seed)):
            path = pathlib.Path(folder, f"changed_{i}.py")
            path.write_text(mutation.source)
            report = check(runpy.run_path(str(path))[function])
            if report is None or report.verdict == "pass":
                continue
            planting.count(counts, name, mutation, path, report)
            if sum(counts[outcome] for outcome in planting.OUTCOMES) == count:
                break
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=8, help="how many in each loop")
    parser.add_argument("--seed", type=int, default=1, help="the search was developed on 0")
    parser.add_argument("--only", default="", help="run the loops that have this in their names")
    args = parser.parse_args()
    names = [name for name in LOOPS if args.only in name]
    return planting.print_table("loop", {name: outcomes(name, args.faults, args.seed) for name in names})


if __name__ == "__main__":
    sys.exit(main())
