"""Previews beside hypnettorch's, and ops in a training step beside the hand-written idiom."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from hypnettorch.utils import optim_step

import jaxgrad
import torch_ref
from benchmarks.optimizers import DEVICE, torch_optimizer, torch_side
from benchmarks.steps import WORKLOADS, jax_side, random_arrays
from benchmarks.timing import interleave, print_table, ratio

stop = jax.lax.stop_gradient
# name: (ours, the idiom)
OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "reverse_gradient": (lambda x: jaxgrad.reverse_gradient(x, 0.5), lambda x: stop(1.5 * x) - 0.5 * x),
    "quantize": (jaxgrad.quantize, lambda x: x + stop(jnp.round(x) - x)),
    "clip": (lambda x: jaxgrad.clip(x, -1, 1), lambda x: x + stop(jnp.clip(x, -1, 1) - x)),
    "lower_bound": (lambda x: jaxgrad.lower_bound(x, 0), lambda x: x + stop(jnp.maximum(x, 0) - x)),
}


def previews(rounds: int) -> None:
    warnings.filterwarnings("ignore", "This overload")
    rows = []
    for workload in ("transformer", "small"):
        params, grads = random_arrays(WORKLOADS[workload], 0), random_arrays(WORKLOADS[workload], 1)
        for name in ("sgd", "adamw", "rmsprop"):
            optimizer = torch_optimizer(name, params, [torch.from_numpy(g).to(DEVICE) for g in grads])
            optimizer.step()
            sides = {
                label: torch_side(lambda module=module, o=optimizer: module.calc_delta_theta(o, False))
                for label, module in (("ours", torch_ref), ("original", optim_step))
            }
            times = interleave(sides, rounds)
            rows.append(
                [name, workload, f"{np.median(times['ours']) * 1e3:.1f}", ratio(times, "ours", "original")]
            )
    print_table("torch_ref previews", ["optimizer", "workload", "ms", "to hypnettorch"], rows)


def ops(rounds: int) -> None:
    weights, x = random_arrays([(512, 512)] * 4, 0), jnp.array(random_arrays([(256, 512)], 1)[0])

    def training_step(op: Callable[..., Any]) -> Callable[..., Any]:
        def loss(weights: Any, x: jax.Array) -> jax.Array:
            for w in weights:
                x = op(x @ w / 22)
            return jnp.mean(x * x)

        return lambda weights, x: jax.tree.map(lambda w, g: w - 1e-3 * g, weights, jax.grad(loss)(weights, x))

    rows = []
    for name, pair in OPS.items():
        sides = {
            label: jax_side(training_step(op), [jnp.array(w) for w in weights], x)
            for label, op in zip(("ours", "idiom"), pair, strict=True)
        }
        times = interleave(sides, 4 * rounds)
        rows.append([name, f"{np.median(times['ours']) * 1e3:.1f}", ratio(times, "ours", "idiom")])
    print_table("Ops in the training step of a 4-layer MLP", ["op", "ms", "to the stop_gradient idiom"], rows)
