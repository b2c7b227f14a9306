"""Generated training loops, each with a JAX step that is rewritten and one that is edited.

A seed picks a loop: its networks, optimizers, clipping, micro-batches, dropout and a random branch. A rewrite
keeps the meaning of its port, and an edit changes it. Running this prints how `parity.check_run` judges them.
It exits with 1 if an edit passes, a rewrite fails, or over 10% of the rewrites are inconclusive.
"""

import argparse
import collections
import dataclasses
import random
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from jaxgrad import optim, parity, port

STEPS = 2
RATE = 0.02
LIMIT = 0.05
SHAPES = {"first": (4, 6), "second": (6, 3)}
TORCH_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": lambda params: torch.optim.Adam(params, RATE),
    "rmsprop": lambda params: torch.optim.RMSprop(params, RATE),
    "adagrad": lambda params: torch.optim.Adagrad(params, RATE, initial_accumulator_value=0.1, eps=0),
    "momentum": lambda params: torch.optim.SGD(params, RATE, momentum=0.9),
    "sgd": lambda params: torch.optim.SGD(params, RATE),
}
OPTAX_OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "adam": optax.adam,
    "rmsprop": lambda rate: optax.rmsprop(rate, 0.99, eps_in_sqrt=False),
    "adagrad": lambda rate: optax.adagrad(rate, eps=0),
    "momentum": lambda rate: optax.sgd(rate, 0.9),
    "sgd": optax.sgd,
}
OWN_OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "adam": optim.adam,
    "rmsprop": optim.rmsprop,
    "adagrad": lambda rate: optim.adagrad(rate, initial_accumulator_value=0.1, eps=0),
    "momentum": lambda rate: optim.sgd(rate, momentum=0.9),
    "sgd": optim.sgd,
}
Tree = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loop:
    """What both sides do, unless the port is edited.

    Attributes:
        optimizers: One for both layers, or one for each.
        clipping: "none", "together" or "apart".
        clips_by_hand: torch does not use `clip_grad_norm_`.
        has_branch: A draw decides in each pass whether an activation is left out.
    """

    seed: int
    optimizers: tuple[str, ...]
    clipping: str
    clips_by_hand: bool
    micro_batches: int
    dropout: float
    has_branch: bool

    @classmethod
    def of(cls, seed: int) -> "Loop":
        rng = random.Random(seed)
        return cls(
            seed,
            optimizers=tuple(rng.choices(list(TORCH_OPTIMIZERS), k=rng.choice([1, 2]))),
            clipping=rng.choice(["none", "together", "apart"]),
            clips_by_hand=rng.random() < 0.5,
            micro_batches=rng.choice([1, 2]),
            dropout=rng.choice([0, 0.25]),
            has_branch=rng.random() < 0.3,
        )

    @property
    def draws(self) -> bool:
        return bool(self.dropout or self.has_branch)

    def data(self) -> np.ndarray:
        """By step, micro-batch, row and feature. The last feature is the row's weight in the loss."""
        data = np.random.default_rng(self.seed).standard_normal((STEPS, self.micro_batches, 8, 5), np.float32)
        data[..., -1] = 1 + data[..., -1] ** 2
        return data


# Each change of the port, with the loops that it applies to.
REWRITES: dict[str, Callable[[Loop], bool]] = {
    "divide the gradients": lambda loop: True,
    "scale the loss and undo it": lambda loop: True,
    "jaxgrad's optimizers": lambda loop: True,
    "a state around the weights": lambda loop: True,
    "log the norm": lambda loop: True,
    "split the key in Python": lambda loop: loop.draws,
    "a mask from uniform numbers": lambda loop: loop.dropout > 0,
}
EDITS: dict[str, Callable[[Loop], bool]] = {
    "never divide": lambda loop: True,
    "eight times the gradients": lambda loop: True,
    "twice one layer's gradients": lambda loop: True,
    "a higher rate": lambda loop: True,
    "a decaying rate": lambda loop: True,
    "the other clipping": lambda loop: loop.clipping != "none",
    "a higher limit": lambda loop: loop.clipping != "none",
    "divide after clipping": lambda loop: loop.clipping != "none",
    "one key for all steps": lambda loop: loop.draws,
    "another dropout rate": lambda loop: loop.dropout > 0,
    "another chance of the branch": lambda loop: loop.has_branch,
}


def _clip_in_torch(params: list[torch.nn.Parameter], by_hand: bool) -> None:
    if not by_hand:
        torch.nn.utils.clip_grad_norm_(params, LIMIT)
        return
    grads = [param.grad for param in params if param.grad is not None]
    norm = sum(grad.square().sum().item() for grad in grads) ** 0.5
    for grad in grads:
        grad.mul_(min(1, LIMIT / (norm + 1e-6)))


def watched(loop: Loop) -> tuple[torch.nn.Module, parity.Run]:
    torch.manual_seed(loop.seed)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(*shape) for name, shape in SHAPES.items()})
    apart = [list(layer.parameters()) for layer in model.values()]
    together = [list(model.parameters())]
    parts = apart if len(loop.optimizers) > 1 else together
    optimizers = [TORCH_OPTIMIZERS[name](part) for name, part in zip(loop.optimizers, parts, strict=True)]
    with parity.watch(model, STEPS) as run:
        for batch in torch.tensor(loop.data()):
            model.zero_grad()
            for rows in batch:
                hidden = torch.nn.functional.dropout(model["first"](rows[:, :-1]), loop.dropout)
                if not (loop.has_branch and torch.rand([]) < 0.5):
                    hidden = hidden.tanh()
                errors = (model["second"](hidden) - 1).square() * rows[:, -1:]
                (errors.sum() / batch[..., -1].sum()).backward()
            for group in {"none": [], "together": together, "apart": apart}[loop.clipping]:
                _clip_in_torch(group, loop.clips_by_hand)
            for optimizer in optimizers:
                optimizer.step()
    return model, run


@dataclasses.dataclass
class JaxLoop:
    """The port of a loop, with some rewrites and edits."""

    loop: Loop
    changes: set[str]
    key: jax.Array = dataclasses.field(default_factory=lambda: jax.random.key(0))

    def _summed_loss(self, params: Tree, rows: jax.Array, key: jax.Array) -> jax.Array:
        for_mask, for_branch = jax.random.split(key)
        hidden = rows[:, :-1] @ params["first"]["kernel"] + params["first"]["bias"]
        if self.loop.dropout:
            kept = 1 - self.loop.dropout
            chance = kept + 0.02 * ("another dropout rate" in self.changes)
            if "a mask from uniform numbers" in self.changes:
                hidden *= (jax.random.uniform(for_mask, hidden.shape) < chance) / kept
            else:
                hidden *= jax.random.bernoulli(for_mask, chance, hidden.shape) / kept
        activated = jnp.tanh(hidden)
        if self.loop.has_branch:
            chance = 0.55 if "another chance of the branch" in self.changes else 0.5
            activated = jnp.where(jax.random.uniform(for_branch) < chance, hidden, activated)
        output = activated @ params["second"]["kernel"] + params["second"]["bias"]
        return jnp.sum((output - 1) ** 2 * rows[:, -1:])

    def _clipped(self, grads: Tree) -> Tree:
        if self.loop.clipping == "none":
            return grads
        clip = optim.clip_grad_norm(LIMIT * (1.05 if "a higher limit" in self.changes else 1))
        if (self.loop.clipping == "together") != ("the other clipping" in self.changes):
            return dict(clip.update(grads, optax.EmptyState())[0])
        return {name: clip.update(layer, optax.EmptyState())[0] for name, layer in grads.items()}

    def _gradients(self, params: Tree, batch: jax.Array, key: jax.Array) -> Tree:
        total = batch[..., -1].sum()
        late = {"divide the gradients", "never divide", "divide after clipping"}
        on_the_loss = 1 if late & self.changes else 1 / total
        scale = 1000.0 if "scale the loss and undo it" in self.changes else 1.0

        def loss(params: Tree) -> jax.Array:
            pairs = zip(batch, jax.random.split(key, len(batch)), strict=True)
            return jnp.stack([self._summed_loss(params, *pair) for pair in pairs]).sum() * on_the_loss * scale

        grads = optax.tree.scale(1 / scale, jax.grad(loss)(params))
        if late & self.changes == {"divide the gradients"}:
            grads = jax.tree.map(lambda x: x / total, grads)
        if "log the norm" in self.changes:
            jax.debug.callback(lambda norm: None, optax.tree.norm(grads))
        if "eight times the gradients" in self.changes:
            grads = optax.tree.scale(8, grads)
        if "twice one layer's gradients" in self.changes:
            grads["first"] = optax.tree.scale(2, grads["first"])
        grads = self._clipped(grads)
        return optax.tree.scale(1 / total, grads) if "divide after clipping" in self.changes else grads

    def _transformations(self) -> list[optax.GradientTransformation]:
        rate: Any = RATE * (1.01 if "a higher rate" in self.changes else 1)
        if "a decaying rate" in self.changes:
            rate = optax.exponential_decay(RATE, 1, 0.99)
        makers = OWN_OPTIMIZERS if "jaxgrad's optimizers" in self.changes else OPTAX_OPTIMIZERS
        return [makers[name](rate) for name in self.loop.optimizers]

    def _parts(self, tree: Tree) -> list[Tree]:
        """Return what each optimizer gets of the weights, or of the gradients."""
        parts = [tree[name] for name in SHAPES] if len(self.loop.optimizers) > 1 else [tree]
        return [{"params": part} for part in parts] if "a state around the weights" in self.changes else parts

    def init(self, params: Tree) -> list[optax.OptState]:
        return [tx.init(part) for tx, part in zip(self._transformations(), self._parts(params), strict=True)]

    def step(self, params: Tree, states: list[Any], given: tuple[jax.Array, jax.Array]) -> tuple[Tree, Any]:
        batch, key = given
        if "split the key in Python" in self.changes:
            self.key, key = jax.random.split(self.key)
        if "one key for all steps" in self.changes:
            key = jax.random.key(0)
        grads = self._parts(self._gradients(params, batch, key))
        new_parts = []
        new_states = []
        for tx, part, grad, state in zip(
            self._transformations(), self._parts(params), grads, states, strict=True
        ):
            updates, state = tx.update(grad, state, part)
            new_parts += jax.tree.leaves(optax.apply_updates(part, updates))
            new_states.append(state)
        return jax.tree.unflatten(jax.tree.structure(params), new_parts), new_states


def checked(loop: Loop, model: torch.nn.Module, run: parity.Run, changes: set[str]) -> parity.Report:
    params = {
        name: {"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[1])} for name, shape in SHAPES.items()
    }
    jax_loop = JaxLoop(loop, changes)
    batches = zip(loop.data(), jax.random.split(jax.random.key(1), STEPS), strict=True)
    return parity.check_run(run, port.match(model, params), jax_loop.init(params), jax_loop.step, batches)


@dataclasses.dataclass(frozen=True)
class Trial:
    """The reports on one loop. The edited port has the same rewrites."""

    loop: Loop
    rewrites: list[str]
    edit: str
    rewritten: parity.Report
    edited: parity.Report

    def __str__(self) -> str:
        return f"{self.loop}\nwith {self.rewrites}: {self.rewritten}\nand with {self.edit!r}: {self.edited}"


def trial(seed: int) -> Trial:
    loop = Loop.of(seed)
    rng = random.Random(f"changes {seed}")
    rewrites = rng.sample([name for name, applies in REWRITES.items() if applies(loop)], 2)
    edit = rng.choice([name for name, applies in EDITS.items() if applies(loop)])
    model, run = watched(loop)
    rewritten = checked(loop, model, run, {*rewrites})
    return Trial(loop, rewrites, edit, rewritten, checked(loop, model, run, {*rewrites, edit}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    rewritten = collections.Counter[str]()
    edited = collections.Counter[str]()
    for seed in range(args.first, args.first + args.seeds):
        result = trial(seed)
        rewritten[result.rewritten.verdict] += 1
        edited[result.edited.verdict] += 1
        if not result.rewritten.ok or len(result.edited.failures) != 1:
            print(result, flush=True)
        if seed % 20 == 19:
            jax.clear_caches()
    print("| port | pass | fail | inconclusive |\n|---|---|---|---|")
    for name, counts in (("rewritten", rewritten), ("edited", edited)):
        print(f"| {name} | {counts['pass']} | {counts['fail']} | {counts['inconclusive']} |")
    return int(edited["pass"] + rewritten["fail"] > 0 or rewritten["inconclusive"] > 0.1 * args.seeds)


if __name__ == "__main__":
    sys.exit(main())
