"""Train a small transformer in float16 on eight simulated devices, and check it against the torch loop.

The step has loss scaling, accumulation, clipping, Muon beside AdamW, and an average of the weights. The run
is saved with Orbax half way, and has to end exactly as an uninterrupted one does.
"""

import functools
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from flax import nnx
from jax.sharding import NamedSharding

import jaxgrad
from jaxgrad import optim, parity, port, schedules

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
VOCABULARY, WIDTH, HEADS, LENGTH = 32, 32, 2, 8
MICRO_BATCHES, WATCHED, STEPS = 2, 4, 60
# The first scale overflows, and the scale grows again within the watched steps.
SCALER: dict[str, Any] = {"init_scale": 2.0**24, "backoff_factor": 2.0**-12, "growth_interval": 2}
MATRICES = ("qkv", "mix", "up", "down")
HALF = jnp.float16


def batches() -> np.ndarray:
    """By step and micro-batch. Each row counts upwards, so the next token can be learnt."""
    starts = np.random.default_rng(0).integers(0, VOCABULARY, (STEPS, MICRO_BATCHES, 8, 1))
    return (starts + np.arange(LENGTH + 1)) % VOCABULARY


class TorchTransformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.first_norm = torch.nn.LayerNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.second_norm = torch.nn.LayerNorm(WIDTH)
        self.up = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(torch.nn.functional.silu(self.up(self.second_norm(x))))
        return self.head(x)


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=HALF, rngs=rngs)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.first_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.qkv = linear(WIDTH, 3 * WIDTH)
        self.mix = linear(WIDTH, WIDTH)
        self.second_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.up = linear(WIDTH, 2 * WIDTH)
        self.down = linear(2 * WIDTH, WIDTH)
        self.head = linear(WIDTH, VOCABULARY, use_bias=True)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        q, k, v = jnp.unstack(self.qkv(self.first_norm(x)).reshape(*tokens.shape, 3, HEADS, -1), axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(LENGTH, dtype=bool)).astype(HALF)
        x = x + self.mix(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        x = x + self.down(jax.nn.silu(self.up(self.second_norm(x))))
        return self.head(x)


def watch_torch(model: TorchTransformer) -> parity.Run:
    matrices = [p for name, p in model.named_parameters() if name.startswith(MATRICES)]
    others = [p for name, p in model.named_parameters() if not name.startswith(MATRICES)]
    optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.01)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(one, STEPS) for one in optimizers]
    scaler = torch.amp.GradScaler("cpu", **SCALER)
    utils = torch.optim.swa_utils
    average = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(0.9))
    with parity.watch(model, WATCHED, average=average, scaler=scaler) as run:
        for micro_batches in torch.tensor(batches()[:WATCHED]):
            model.zero_grad()
            for tokens in micro_batches:
                with torch.autocast("cpu", torch.float16):
                    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
                scaler.scale(loss / MICRO_BATCHES).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            for scheduler in schedulers:
                scheduler.step()
            average.update_parameters(model)
    return run


def new_optimizer(net: Transformer) -> nnx.Optimizer:
    def labels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: "muon" if path[0].key in MATRICES else "adamw", params)

    rules = {
        "muon": optim.muon(schedules.cosine_annealing_lr(0.02, STEPS), transposed=True),
        "adamw": optim.adamw(schedules.cosine_annealing_lr(0.01, STEPS)),
    }
    step = optax.chain(optim.clip_grad_norm(1.0), optax.partition(rules, labels), optim.ema(0.9))
    return nnx.Optimizer(
        net, optim.grad_scaler(optax.MultiSteps(step, MICRO_BATCHES), **SCALER), wrt=nnx.Param
    )


def loss_of(net: Transformer, tokens: jax.Array) -> jax.Array:
    return jaxgrad.nn.functional.cross_entropy(net(tokens[:, :-1]).astype(jnp.float32), tokens[:, 1:])


@nnx.jit
def train_step(net: Transformer, optimizer: nnx.Optimizer, micro_batches: jax.Array) -> None:
    for tokens in micro_batches:
        scale = optim.loss_scale(optimizer)
        optimizer.update(net, nnx.grad(lambda *args: loss_of(*args[:2]) * args[2])(net, tokens, scale))


def shard(tree: Any, mesh: jax.sharding.Mesh) -> None:
    """Split each matrix by its rows, as fully sharded data parallelism does."""

    def placed(x: jax.Array) -> jax.Array:
        return jax.device_put(x, NamedSharding(mesh, jax.P("data") if x.ndim == 2 else jax.P()))

    nnx.update(tree, jax.tree.map(placed, nnx.state(tree)))


def main() -> None:
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    steps = [jax.device_put(x, NamedSharding(mesh, jax.P(None, "data"))) for x in batches()]
    torch.manual_seed(0)
    mapping = port.match(TorchTransformer(), Transformer(nnx.Rngs(0)))
    net = mapping.copy_weights()
    optimizer = new_optimizer(net)
    shard((net, optimizer), mesh)

    report = parity.check_run(watch_torch(mapping.torch_model), mapping, optimizer, train_step, steps)
    print(report)
    report.assert_ok()

    def train(pair: tuple[Transformer, nnx.Optimizer], some: list[jax.Array]) -> None:
        for batch in some:
            train_step(*pair, batch)
            jax.block_until_ready(nnx.state(pair))  # Eight devices share a few cores here.

    first_loss = loss_of(net, batches()[-1, 0])
    train((net, optimizer), steps[: STEPS // 2])
    other = Transformer(nnx.Rngs(1))
    restored = other, new_optimizer(other)
    shard(restored, mesh)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/half", nnx.state((net, optimizer)))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(f"{folder}/half", nnx.state(restored)))
    train((net, optimizer), steps[STEPS // 2 :])
    train(restored, steps[STEPS // 2 :])
    if not jax.tree.all(jax.tree.map(np.array_equal, nnx.state((net, optimizer)), nnx.state(restored))):
        raise SystemExit("The restored run has ended elsewhere.")

    nnx.update(other, optim.averaged_params(optimizer))
    losses = [loss_of(one, batches()[-1, 0]) for one in (net, other)]
    print(f"The loss fell from {first_loss:.3f} to {losses[0]:.3f}, and to {losses[1]:.3f} for the average.")
    print("The run that Orbax restored ends on the same bits.")
    if not max(losses) < first_loss / 10:
        raise SystemExit("That is too little.")


if __name__ == "__main__":
    main()
