"""Print the benchmarks as Markdown tables."""

import argparse
import gc
import os
import platform

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # On a GPU, leave memory for torch.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler, which measures its memory, is chatty.

import jax
import optax
import torch

from benchmarks import functional, memory, meta_gradients, optimizers, other_costs, porting
from benchmarks.steps import WORKLOADS
from device_check.machine import has_nvidia_gpu, unused_gpu

OTHERS = {
    "half": optimizers.half_precision,
    "compilation": optimizers.compilation,
    "previews": other_costs.previews,
    "ops": other_costs.ops,
    "functional": functional.benchmark,
    "memory": lambda _: memory.temporaries(),
    "meta-gradients": meta_gradients.benchmark,
    "groups": porting.groups,
    "growth": porting.growth,
    "shards": porting.shards,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--optimizers", nargs="*", choices=optimizers.OPTIMIZERS, default=optimizers.OPTIMIZERS
    )
    parser.add_argument(
        "--workloads",
        nargs="*",
        choices=WORKLOADS,
        default=[w for w in WORKLOADS if not w.endswith("10x")],
        help="the tenfold ones run only on request, and take up to 21 GB",
    )
    parser.add_argument("--others", nargs="*", choices=OTHERS, default=OTHERS)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    card = torch.cuda.get_device_name() if optimizers.DEVICE == "cuda" else "cpu"
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, optax {optax.__version__}, ", end="")
    print(f"torch {torch.__version__} on {card}; {os.cpu_count()} {platform.machine()} cores")
    if jax.default_backend() == "gpu" and not torch.cuda.is_available():
        parser.exit(1, "Only JAX sees the GPU, so no time could be compared: install torch's CUDA build.\n")
    if jax.default_backend() == "cpu" and has_nvidia_gpu():
        print(unused_gpu(["JAX"]))
    jax.jit(lambda x: x * x + 1)(1.0)  # The first compilation also starts the compiler.
    for name in args.optimizers:
        for workload in args.workloads:
            if name == "adamw" or not workload.endswith("10x"):
                optimizers.benchmark(name, workload, args.rounds)
                jax.clear_caches()
                gc.collect()
    for other in args.others:
        OTHERS[other](args.rounds)


if __name__ == "__main__":
    main()
