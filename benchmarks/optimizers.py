"""One optimizer step, with donated buffers, beside optax and torch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.steps import WORKLOADS, optax_side, random_arrays
from benchmarks.timing import Side, interleave, print_table, ratio
from jaxgrad import optim

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


# name: (torch's class, arguments for it and jaxgrad, optax doing the same work, arrays read or written)
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any], optax.GradientTransformation, int]] = {
    "adamw": (torch.optim.AdamW, {}, optax.adamw(1e-3, weight_decay=1e-2), 7),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}, optax.sgd(1e-3, momentum=0.9), 5),
    "rmsprop": (torch.optim.RMSprop, {}, optax.rmsprop(1e-2, decay=0.99, eps_in_sqrt=False), 5),
    "adagrad": (torch.optim.Adagrad, {}, optax.adagrad(1e-2, 0.0, 1e-10), 5),
    "rprop": (torch.optim.Rprop, {}, optax.rprop(1e-2), 7),
}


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
