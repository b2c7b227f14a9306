"""One optimizer step, with donated buffers, beside optax and torch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.steps import AFTER_ADAMW, WORKLOADS, optax_side, random_arrays, step_of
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
# The default would round to 0 in float16.
WITH_LARGER_EPS = {
    "adamw": optax.adamw(1e-3, eps=1e-4, weight_decay=1e-2),
    "rmsprop": optax.rmsprop(1e-2, decay=0.99, eps=1e-4, eps_in_sqrt=False),
    "adagrad": optax.adagrad(1e-2, 0.0, 1e-4),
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


def half_precision(rounds: int) -> None:
    """On both sides the state has the dtype of the weights."""
    rows = []
    for dtype in ("bfloat16", "float16"):
        params, grads = (
            [x.astype(dtype) for x in random_arrays(WORKLOADS["transformer"], i)] for i in (0, 1)
        )
        on_device = [jnp.array(g) for g in grads]
        for name, (_, options, namesake, _) in OPTIMIZERS.items():
            options = options | ({} if name in ("sgd", "rprop") else {"eps": 1e-4})
            txs = {"optax": WITH_LARGER_EPS.get(name, namesake), "default": getattr(optim, name)(**options)}
            if name in ("adamw", "sgd", "adagrad"):
                txs["fused"] = getattr(optim, name)(**options, fused=True)
            times = interleave(
                {label: optax_side(tx, params, on_device) for label, tx in txs.items()}, rounds
            )
            fused = ratio(times, "fused", "optax") if "fused" in txs else ""
            rows.append([name, dtype, ratio(times, "default", "optax"), fused])
    print_table("A step on the transformer, to optax's", ["Optimizer", "Weights", "Default", "Fused"], rows)
    after_adamw(rounds)


def after_adamw(rounds: int) -> None:
    """The cost of what a run in bfloat16 may chain after its optimizer."""
    params, grads = (
        [x.astype("bfloat16") for x in random_arrays(WORKLOADS["transformer"], i)] for i in (0, 1)
    )
    on_device = [jnp.array(g) for g in grads]
    sides = {}
    for name, make in AFTER_ADAMW.items():
        sides[name] = optax_side(optax.chain(optim.adamw(), make()), params, on_device)
    times = interleave(sides, rounds)
    weights = sum(x.nbytes for x in params)
    rows = []
    for name, side in sides.items():
        rows.append([name, f"{side.temporary_bytes / weights:.2f}", ratio(times, name, "nothing")])
    print_table("AdamW in bfloat16", ["Followed by", "Temporaries, to the weights", "Time, to AdamW's"], rows)


def compilation(rounds: int) -> None:
    rows = []
    for workload in ("transformer", "small"):
        params = [jnp.zeros(shape) for shape in WORKLOADS[workload]]

        def side(tx: optax.GradientTransformation, params: list[jax.Array] = params) -> Side:
            def run() -> None:
                jax.clear_caches()
                jax.jit(step_of(tx), donate_argnums=0).lower((params, state), params).compile()

            state = tx.init(params)
            return Side(run)

        times = interleave({"jaxgrad": side(optim.adamw()), "optax": side(OPTIMIZERS["adamw"][2])}, rounds)
        rows.append([workload, f"{np.median(times['jaxgrad']):.1f}", ratio(times, "jaxgrad", "optax")])
    print_table("Tracing and compiling a step of AdamW", ["Workload", "Seconds", "To optax"], rows)
