"""The time of an optimizer's step, beside optax, torch's fused step and a plain copy."""

import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.steps import WORKLOADS, jax_side, optax_side, random_arrays
from benchmarks.timing import Side, interleave, ratio
from jaxgrad import optim

# name: (torch's class, arguments for it and jaxgrad, optax doing the same work, arrays read or written)
OPTIMIZERS = {
    "adamw": ("AdamW", {}, optax.adamw(1e-3, weight_decay=1e-2), 7),
    "sgd": ("SGD", {"momentum": 0.9}, optax.sgd(1e-3, momentum=0.9), 5),
}


def _fused(name: str, params: list[np.ndarray], grads: list[np.ndarray]) -> dict[str, Side]:
    """Nothing if torch is not on JAX's device, where its time would say nothing."""
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    from device_check.against_torch import DEVICE

    if jax.default_backend() != {"cpu": "cpu", "cuda": "gpu"}[DEVICE]:
        return {}
    leaves = [torch.tensor(p, device=DEVICE, requires_grad=True) for p in params]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = torch.tensor(grad, device=DEVICE)
    optimizer = getattr(torch.optim, OPTIMIZERS[name][0])(leaves, **OPTIMIZERS[name][1], fused=True)

    def run() -> None:
        optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return {"torch fused": Side(run)}


def _rows(name: str, workload: str) -> list[str]:
    (_, options, namesake, passes), shapes = OPTIMIZERS[name], WORKLOADS[workload]
    params, grads = random_arrays(shapes, 0), random_arrays(shapes, 1)
    on_device = jax.device_put(grads)
    sides = {
        "jaxgrad": optax_side(getattr(optim, name)(**options, foreach=True), params, on_device),
        "optax": optax_side(namesake, params, on_device),
        **_fused(name, params, grads),
        # It reads and writes every byte once, in place, as a step does.
        "copy": jax_side(jnp.negative, jnp.ones(sum(p.size for p in params))),
    }
    times = interleave(sides, rounds=5)
    rows = []
    for side in list(sides)[:-1]:
        share = np.median(times["copy"] * passes / 2 / times[side])
        cells = [f"{np.median(times[side]) * 1e3:.2f}", ratio(times, side, "optax")]
        cells += [ratio(times, side, "torch fused"), f"{share:.0%}"]
        rows.append(f"| {name} | {workload} | {side} | {' | '.join(cells)} |")
    return rows


def report(deadline: float) -> list[str]:
    # An accelerator goes through the smaller model in less time than it takes to start the kernels.
    large = "transformer" if jax.default_backend() == "cpu" else "transformer-10x"
    lines = [
        "float32, with `foreach=True` and donated buffers. Medians and quartiles of 5 interleaved rounds.",
        "torch's step is left out unless torch is on the same device.",
        "",
        "| Optimizer | Workload | Side | ms | To optax | To torch fused | Of copy bandwidth |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, workload in [("adamw", large), ("adamw", "small"), ("sgd", large)]:
        if time.monotonic() > deadline:
            lines.append(f"| {name} | {workload} | skipped, since the time ran out | | | | |")
        else:
            lines += _rows(name, workload)
    return lines
