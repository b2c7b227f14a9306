"""One optimizer step, with donated buffers, beside optax and torch."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.timing import Side, interleave, print_table, ratio
from jaxgrad import optim

Shapes = list[tuple[int, ...]]
DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def transformer(layers: int, vocabulary: int, width: int = 512) -> Shapes:
    shapes: Shapes = [(vocabulary, width), (512, width)]
    for _ in range(layers):
        for fan_in, fan_out in [(1, 3), (1, 1), (1, 4), (4, 1)]:
            shapes += [(fan_in * width, fan_out * width), (fan_out * width,)]
        shapes += [(width,)] * 4
    return shapes


WORKLOADS: dict[str, Shapes] = {
    "transformer": transformer(6, 8000),
    "small": [(16, 16), (16,)] * 250,
    "single": [(4096, 4096)],
    "transformer-10x": transformer(6, 8000) * 10,
    "small-10x": [(16, 16), (16,)] * 2500,
}
# name: (torch's class, arguments for it and jaxgrad, optax doing the same work, arrays read or written)
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any], optax.GradientTransformation, int]] = {
    "adamw": (torch.optim.AdamW, {}, optax.adamw(1e-3, weight_decay=1e-2), 7),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}, optax.sgd(1e-3, momentum=0.9), 5),
    "rmsprop": (torch.optim.RMSprop, {}, optax.rmsprop(1e-2, decay=0.99, eps_in_sqrt=False), 5),
    "adagrad": (torch.optim.Adagrad, {}, optax.adagrad(1e-2, 0.0, 1e-10), 5),
    "rprop": (torch.optim.Rprop, {}, optax.rprop(1e-2), 7),
}


def random_arrays(shapes: Shapes, seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def jax_side(step: Callable[..., Any], carry: Any, *inputs: Any) -> Side:
    """`step(carry, *inputs)` returns the next carry. The compile time includes tracing."""
    jitted, start = jax.jit(step, donate_argnums=0, keep_unused=True), time.perf_counter()
    compiled = jitted.lower(carry, *inputs).compile()
    seconds = time.perf_counter() - start

    def run() -> None:
        nonlocal carry
        carry = jitted(carry, *inputs)
        jax.block_until_ready(carry)

    return Side(run, seconds, compiled.memory_analysis().temp_size_in_bytes)


def optax_side(tx: optax.GradientTransformation, params: list[np.ndarray], grads: list[jax.Array]) -> Side:
    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    own = [jnp.array(p) for p in params]
    return jax_side(step, (own, tx.init(own)), grads)


def torch_side(fn: Callable[[], object]) -> Side:
    def run() -> None:
        fn()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    run()  # The first step allocates the state.
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    in_use = np.cumsum([0] + [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return Side(run, None, int(in_use.max()))


def torch_optimizer(name: str, params: list[np.ndarray], grads: list[torch.Tensor], **options: Any) -> Any:
    leaves = [torch.tensor(p, device=DEVICE, requires_grad=True) for p in params]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = grad
    return OPTIMIZERS[name][0](leaves, **OPTIMIZERS[name][1], **options)


def benchmark(name: str, workload: str, rounds: int) -> None:
    shapes, (_, options, namesake, passes) = WORKLOADS[workload], OPTIMIZERS[name]
    params, grads = random_arrays(shapes, 0), random_arrays(shapes, 1)
    jax_grads, torch_grads = [jnp.array(g) for g in grads], [torch.from_numpy(g).to(DEVICE) for g in grads]
    size = sum(p.size for p in params)
    txs = {
        "jaxgrad": getattr(optim, name)(**options),
        "jaxgrad foreach": getattr(optim, name)(**options, foreach=True),
        "optax": namesake,
    }
    modes = {"torch fused": {"fused": True}} if name in ("adamw", "sgd", "adagrad") else {}
    if not workload.endswith("10x"):  # With all sides, the tenfold transformer needs over 24 GB.
        txs["optax.flatten"] = optax.flatten(namesake)
        modes |= {"torch foreach": {"foreach": True}, "torch for-loop": {"foreach": False}}
    sides = {label: optax_side(tx, params, jax_grads) for label, tx in txs.items()}
    sides |= {
        label: torch_side(torch_optimizer(name, params, torch_grads, **mode).step)
        for label, mode in modes.items()
    }
    sides["JAX p + g"] = optax_side(optax.identity(), params, jax_grads)  # What any JAX step costs.
    del params
    source, target = (torch.ones(size, device=DEVICE) for _ in range(2))
    sides["copy"] = torch_side(lambda: target.copy_(source))
    times = interleave(sides, rounds)
    times["floor"] = times["copy"] * passes / 2
    rows = [
        [
            label,
            f"{np.median(times[label]) * 1e3:.2f}",
            *(ratio(times, label, to) for to in ("optax", "torch fused", "floor")),
            "" if side.compile_seconds is None else f"{side.compile_seconds:.1f}",
            f"{(side.temporary_bytes or 0) / 2**20:.1f}",
        ]
        for label, side in sides.items()
    ]
    header = ["side", "ms", "to optax", "to fused", "to floor", "compile s", "temporary MiB"]
    print_table(f"{name}, {workload}: {len(shapes)} leaves, {size * 4 / 2**20:.1f} MiB", header, rows)
