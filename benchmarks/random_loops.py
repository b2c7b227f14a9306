"""Training loops with their randomness on, each with a right port and ports that have one fault.

Running it prints how `parity.check_run` judges them, and exits with 1 if it errs.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax import Array
from torch import nn

from jaxgrad import optim, parity, port

Check = Callable[[str], parity.Report]
"""Checks the port with the fault of this name, or the right one for an empty name."""


def _torch_mlp(inputs: int, outputs: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 16), nn.SiLU(), nn.Dropout(dropout), nn.Linear(16, outputs))


def _flax_mlp(inputs: int, outputs: int, dropout: float = 0.0) -> nnx.Sequential:
    rngs = nnx.Rngs(0)
    first = nnx.Linear(inputs, 16, rngs=rngs)
    return nnx.Sequential(
        first, nnx.silu, nnx.Dropout(dropout, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)
    )


def _adam(model: Any, wrt: Any = nnx.Param, eps: float = 1e-8) -> nnx.Optimizer:
    return nnx.Optimizer(model, optim.adam(1e-2, eps=eps), wrt=wrt)


def diffusion(seed: int = 0) -> Check:
    """Random timesteps and noise outside the model, and dropout inside it."""
    torch.manual_seed(seed)
    model = _torch_mlp(5, 4, 0.1)
    data = np.random.default_rng(seed).standard_normal((3, 8, 4), np.float32)
    kept = np.cumprod(1 - np.linspace(1e-3, 0.1, 50, dtype=np.float32))
    with parity.watch(model, steps=3) as run:
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x in torch.tensor(data):
            t = torch.randint(0, 50, (8, 1))
            noise = torch.randn_like(x)
            share = torch.tensor(kept)[t]
            noisy = share.sqrt() * x + (1 - share).sqrt() * noise
            optimizer.zero_grad()
            nn.functional.mse_loss(model(torch.cat([noisy, t / 50], 1)), noise).backward()
            optimizer.step()

    def check(fault: str) -> parity.Report:
        def loss(net: Any, x: Array, key: Array) -> Array:
            for_t, for_noise = (key, key) if fault == "one key" else jax.random.split(key)
            t = jax.random.randint(for_t, (8, 1), 0, 49 if fault == "range" else 50)
            noise = jax.random.normal(for_noise, (1, 4) if fault == "shared noise" else x.shape)
            share = jnp.asarray(kept)[t]
            noisy = jnp.sqrt(share) * x + jnp.sqrt(1 - share) * noise
            return jnp.mean((net(jnp.concatenate([noisy, t / 50], 1)) - noise) ** 2) + (fault == "offset")

        @nnx.jit
        def step(net: Any, optimizer: nnx.Optimizer, batch: tuple[Array, Array]) -> None:
            optimizer.update(net, nnx.grad(loss)(net, *batch))

        net = _flax_mlp(5, 4, 0.0 if fault == "no dropout" else 0.1)
        keys = [jax.random.key(0 if fault == "one key for all steps" else i) for i in range(3)]
        ours = _adam(net, eps=1e-9 if fault == "eps" else 1e-8)
        return parity.check_run(run, port.match(model, net), ours, step, zip(data, keys, strict=True))

    return check


def sac(seed: int = 0) -> Check:
    """The critic steps in each iteration, and the actor twice in every second one, as in CleanRL."""
    torch.manual_seed(seed)
    critic = _torch_mlp(5, 1)
    model = nn.ModuleDict({"actor": _torch_mlp(3, 4), "critic": critic, "target": copy.deepcopy(critic)})
    data = np.random.default_rng(seed).standard_normal((4, 2, 8, 3), np.float32)

    def act(state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, log_spread = model["actor"](state).chunk(2, 1)
        policy = torch.distributions.Normal(mean, log_spread.exp())
        action = policy.rsample()
        return torch.cat([state, action.tanh()], 1), policy.log_prob(action).sum(1, keepdim=True)

    optimizers = {name: torch.optim.Adam(model[name].parameters(), 1e-2) for name in ("critic", "actor")}
    with parity.watch(model, steps=2) as run:
        for i, (state, following) in enumerate(torch.tensor(data)):
            with torch.no_grad():
                pair, log_p = act(following)
                target = state[:, :1] + 0.9 * (model["target"](pair) - 0.2 * log_p)
            optimizers["critic"].zero_grad()
            (critic(torch.cat([state, following[:, :2]], 1)) - target).square().mean().backward()
            optimizers["critic"].step()
            for _ in range(2 * (i % 2)):
                pair, log_p = act(state)
                optimizers["actor"].zero_grad()
                (0.2 * log_p - critic(pair)).mean().backward()
                optimizers["actor"].step()
            with torch.no_grad():
                for slow, fast in zip(model["target"].parameters(), critic.parameters(), strict=True):
                    slow.lerp_(fast, 0.05)

    def check(fault: str) -> parity.Report:
        def act(net: Any, state: Array, key: Array) -> tuple[Array, Array]:
            mean, log_spread = jnp.split(net["actor"](state), 2, 1)
            draw: Any = jax.random.uniform if fault == "uniform noise" else jax.random.normal
            action = mean + jnp.exp(log_spread) * draw(key, mean.shape)
            log_p = jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(log_spread)).sum(1, keepdims=True)
            return jnp.concatenate([state, jnp.tanh(action)], 1), log_p

        def critic_loss(net: Any, state: Array, following: Array, key: Array) -> Array:
            pair, log_p = act(net, following, key)
            target = jax.lax.stop_gradient(state[:, :1] + 0.9 * (net["target"](pair) - 0.2 * log_p))
            return jnp.mean((net["critic"](jnp.concatenate([state, following[:, :2]], 1)) - target) ** 2)

        def actor_loss(net: Any, state: Array, key: Array) -> Array:
            pair, log_p = act(net, state, key)
            return jnp.mean((0.1 if fault == "temperature" else 0.2) * log_p - net["critic"](pair))

        def update(net: Any, optimizer: nnx.Optimizer, loss: Any, *args: Any) -> None:
            optimizer.update(net, nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(net, *args))

        def iteration(net: Any, optimizers: Any, batch: tuple[Array, Array, int]) -> None:
            (state, following), key, i = batch
            keys = jax.random.split(key, 3)
            update(net, optimizers[0], critic_loss, state, following, keys[0])
            for j in range(2 * (i % 2)):
                update(net, optimizers[1], actor_loss, state, keys[1 if fault == "one key" else 1 + j])
            slow, fast = (nnx.state(net[name], nnx.Param) for name in ("target", "critic"))
            nnx.update(net["target"], jax.tree.map(lambda a, b: a + 0.05 * (b - a), slow, fast))

        def whole_round(net: Any, optimizers: Any, batches: Any) -> None:
            for batch in batches:
                iteration(net, optimizers, batch)

        net = nnx.Dict(actor=_flax_mlp(3, 4), critic=_flax_mlp(5, 1), target=_flax_mlp(5, 1))
        ours = tuple(_adam(net, nnx.All(nnx.Param, nnx.PathContains(name))) for name in ("critic", "actor"))
        batches = [(x, jax.random.key(i), i) for i, x in enumerate(data)]
        if fault == "(right, a round at once)":
            return parity.check_run(
                run, port.match(model, net), ours, whole_round, [batches[:2], batches[2:]]
            )
        return parity.check_run(run, port.match(model, net), ours, iteration, batches)

    return check


class Row(NamedTuple):
    """`said` has to be in the first failure. A row without it is a right port."""

    loop: Callable[[int], Check]
    fault: str = ""
    said: str = ""


ROWS = [
    Row(diffusion),
    Row(diffusion, "range", "end is 50 in torch, but 49"),
    Row(diffusion, "shared noise", "JAX shares"),
    Row(diffusion, "one key", "already drawn with this key"),
    Row(diffusion, "one key for all steps", "key of an earlier step"),
    Row(diffusion, "no dropout", "Only torch draws"),
    Row(diffusion, "offset", "loss: value"),
    Row(diffusion, "eps", "1e-08 in torch, but 1e-09"),
    Row(sac),
    Row(sac, "(right, a round at once)"),
    Row(sac, "uniform noise", "and JAX uniform"),
    Row(sac, "one key", "already drawn with this key"),
    Row(sac, "temperature", "actor."),
]


def is_judged_rightly(row: Row, report: parity.Report) -> bool:
    if not row.said:
        return report.verdict == "pass"
    return report.verdict == "fail" and row.said in str(report.failures[0])


def main() -> int:
    checks = {loop: loop(0) for loop in (diffusion, sac)}
    errors = 0
    for row in ROWS:
        report = checks[row.loop](row.fault)
        print(f"{row.loop.__name__}, {row.fault or '(right)'}: {report.verdict}")
        if not is_judged_rightly(row, report):
            errors += 1
            print(report)
    return int(errors > 0)


if __name__ == "__main__":
    sys.exit(main())
