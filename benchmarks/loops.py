"""The second table of `make power`: training loops, each with a right JAX step and a subtly wrong one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch.nn import functional as F

import jaxgrad
from jaxgrad import optim, parity, port, schedules

PRECISIONS = ("float32", "autocast", "bfloat16")
STEPS = 3
WIDTH = 16
CLASSES = 5
IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a loop does.

    The right port has the same recipe as torch, and the wrong one differs in one thing.
    """

    optimizer: str = "AdamW"
    options: tuple[tuple[str, Any], ...] = (("lr", 1e-3),)
    max_norm: float | None = None
    decay_per_step: float = 1.0
    schedule_offset: int = 0
    mean_of_means: bool = False
    loss_factor: float = 1.0
    smoothing: float = 0.0
    batch_norm_momentum: float | None = None
    norm_eps: float = 1e-5
    tanh_gelu: bool = False
    branch_scale: float = 1.0
    trains_branch: bool = True
    average_rate: float = 0.0
    two_optimizers: bool = False
    simultaneous: bool = False
    """The second optimizer gets the gradients from before the first one's step."""

    def but(self, **changes: Any) -> "Recipe":
        own = {name: changes.pop(name) for name in list(changes) if hasattr(self, name)}
        return dataclasses.replace(self, **own, options=tuple((dict(self.options) | changes).items()))


ADAMW = Recipe()
SGD = Recipe("SGD", (("lr", 0.05), ("momentum", 0.9)))
# name: (torch's recipe, what the wrong port changes)
ROWS: dict[str, tuple[Recipe, dict[str, Any]]] = {
    "a mean of means": (ADAMW, {"mean_of_means": True}),
    "a loss that is 2% larger": (ADAMW, {"loss_factor": 1.02}),
    "a rate that is 2% higher": (ADAMW, {"lr": 1.02e-3}),
    "optax's weight decay": (ADAMW, {"weight_decay": 1e-4}),
    "another beta2": (ADAMW, {"betas": (0.9, 0.99)}),
    "another eps": (ADAMW, {"eps": 1e-6}),
    "another clipping norm": (ADAMW.but(max_norm=0.1), {"max_norm": 0.105}),
    "a schedule that is a step ahead": (ADAMW.but(decay_per_step=0.97), {"schedule_offset": 1}),
    "no label smoothing": (ADAMW.but(smoothing=0.02), {"smoothing": 0.0}),
    "the tanh GELU": (ADAMW, {"tanh_gelu": True}),
    "Flax's epsilon in the norm": (ADAMW.but(norm_eps=1e-3), {"norm_eps": 1e-6}),
    "a faint branch that is not trained": (ADAMW.but(branch_scale=1e-6), {"trains_branch": False}),
    "batch norm's momentum": (SGD.but(batch_norm_momentum=0.1), {"batch_norm_momentum": 0.09}),
    "a bias before batch norm, and no decay": (ADAMW.but(batch_norm_momentum=0.1), {"weight_decay": 0.0}),
    "no Nesterov momentum": (SGD.but(nesterov=True), {"nesterov": False}),
    "an average at another rate": (SGD.but(average_rate=0.1), {"average_rate": 0.11}),
    "two optimizers that step at once": (SGD.but(two_optimizers=True), {"simultaneous": True}),
    "RMSprop's alpha": (Recipe("RMSprop"), {"alpha": 0.98}),
    "Adafactor on a larger loss": (Recipe("Adafactor", (("lr", 1e-2),)), {"loss_factor": 2.0}),
}


class TorchNet(torch.nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.branch_scale = recipe.branch_scale
        self.hidden = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.norm: torch.nn.Module = torch.nn.LayerNorm(2 * WIDTH, recipe.norm_eps)
        if recipe.batch_norm_momentum:
            self.norm = torch.nn.BatchNorm1d(2 * WIDTH, momentum=recipe.batch_norm_momentum)
        self.branch = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.head = torch.nn.Linear(2 * WIDTH, CLASSES)
        self.register_buffer("average", torch.zeros(CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(F.gelu(self.norm(self.hidden(x)) + self.branch_scale * self.branch(x)))


class Net(nnx.Module):
    def __init__(self, recipe: Recipe, precision: str) -> None:
        param_dtype = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
        dtype = jnp.float32 if precision == "float32" else jnp.bfloat16
        options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": nnx.Rngs(0)}
        self.recipe = recipe
        self.hidden = nnx.Linear(WIDTH, 2 * WIDTH, **options)
        if recipe.batch_norm_momentum:
            self.norm = jaxgrad.nn.BatchNorm(2 * WIDTH, momentum=recipe.batch_norm_momentum, **options)
        else:
            self.norm = nnx.LayerNorm(2 * WIDTH, epsilon=recipe.norm_eps, **options)
        self.branch = nnx.Linear(WIDTH, 2 * WIDTH, **options)
        self.head = nnx.Linear(2 * WIDTH, CLASSES, **options)
        self.average = nnx.BatchStat(jnp.zeros(CLASSES, param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        branch = self.branch(x)
        if not self.recipe.trains_branch:
            branch = jax.lax.stop_gradient(branch)
        mixed = self.norm(self.hidden(x)) + self.recipe.branch_scale * branch
        return self.head(jax.nn.gelu(mixed, self.recipe.tanh_gelu))


Batch = list[tuple[np.ndarray, np.ndarray]]


def batches(seed: int, precision: str) -> list[Batch]:
    """Two micro-batches a step, with unequal numbers of labels that count."""
    rng = np.random.default_rng(seed)
    dtype = jnp.bfloat16 if precision == "bfloat16" else np.float32

    def micro_batch(ignored: int) -> tuple[np.ndarray, np.ndarray]:
        labels = rng.integers(0, CLASSES, 12)
        labels[:ignored] = IGNORED
        return rng.standard_normal((12, WIDTH)).astype(dtype), labels

    return [[micro_batch(1), micro_batch(2)] for _ in range(STEPS)]


def _train_in_torch(model: TorchNet, recipe: Recipe, data: list[Batch], precision: str) -> None:
    parts = [list(model.parameters())]
    if recipe.two_optimizers:
        parts = [parts[0][-2:], parts[0][:-2]]  # The head, and all else.
    optimizers = [getattr(torch.optim, recipe.optimizer)(part, **dict(recipe.options)) for part in parts]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(x, recipe.decay_per_step) for x in optimizers]
    for batch in data:
        count = sum(int((labels != IGNORED).sum()) for _, labels in batch)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            model.zero_grad()
            for x, labels in batch:
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                    logits = model(torch.tensor(x.astype("float32")).to(model.average.dtype)).float()
                loss = F.cross_entropy(
                    logits, torch.tensor(labels), reduction="sum", label_smoothing=recipe.smoothing
                )
                (loss / count).backward()
            if recipe.max_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
            optimizer.step()
            scheduler.step()
        model.average.lerp_(model.head.bias.detach(), recipe.average_rate)


def watched(recipe: Recipe, seed: int, precision: str, float64: bool = True) -> tuple[TorchNet, parity.Run]:
    torch.manual_seed(seed)
    model = TorchNet(recipe).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with parity.watch(model, STEPS, float64=float64) as run:
        _train_in_torch(model, recipe, batches(seed, precision), precision)
    return model, run


def _loss(net: Net, batch: Batch) -> jax.Array:
    sums = []
    counts = []
    for x, labels in batch:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, CLASSES, dtype="float32"), net.recipe.smoothing)
        losses = optax.softmax_cross_entropy(net(x).astype("float32"), targets)
        sums.append(jnp.sum(losses, where=labels != IGNORED))
        counts.append(jnp.sum(labels != IGNORED))
    if net.recipe.mean_of_means:
        return (sums[0] / counts[0] + sums[1] / counts[1]) / 2
    return net.recipe.loss_factor * sum(sums) / sum(counts)


@nnx.jit
def train_step(net: Net, optimizers: tuple[nnx.Optimizer, ...], batch: Batch) -> None:
    start = nnx.clone(net)
    for optimizer in optimizers:
        grads = nnx.grad(_loss)(start if net.recipe.simultaneous else net, batch)
        optimizer.update(net, nnx.filter_state(grads, optimizer.wrt))
    net.average[...] += net.recipe.average_rate * (net.head.bias[...] - net.average[...])


def checked(model: TorchNet, run: parity.Run, recipe: Recipe, seed: int, precision: str) -> parity.Report:
    options = dict(recipe.options)
    rate = schedules.exponential_lr(options.pop("lr"), recipe.decay_per_step)
    make: Callable[..., Any] = getattr(optim, recipe.optimizer.lower())
    tx = make(lambda step: rate(step + recipe.schedule_offset), **options)
    if recipe.max_norm:
        tx = optax.chain(optim.clip_grad_norm(recipe.max_norm), tx)
    net = Net(recipe, precision)
    in_head = nnx.PathContains("head")
    parts = (
        [nnx.All(nnx.Param, in_head), nnx.All(nnx.Param, nnx.Not(in_head))]
        if recipe.two_optimizers
        else [nnx.Param]
    )
    optimizers = tuple(nnx.Optimizer(net, tx, wrt=part) for part in parts)
    return parity.check_run(run, port.match(model, net), optimizers, train_step, batches(seed, precision))
