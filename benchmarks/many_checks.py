"""The memory and the memory maps of one process that runs many different checks, as a test suite does."""

import argparse
import gc
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import torch

from benchmarks.timing import print_table
from jaxgrad import parity


def check(seed: int) -> None:
    """Each has other shapes, and every other one closes over weights of its own."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2, 16 + seed), np.float32)
    weight = rng.standard_normal((16 + seed, 512 if seed % 2 else 1), np.float32)
    in_torch = torch.from_numpy(weight)
    in_jax = jax.device_put(weight)  # `jnp.asarray` itself keeps a compiled program for each new shape.
    parity.check(lambda x: x.sin() @ in_torch, lambda x: jnp.sin(x) @ in_jax, x).assert_ok()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=1000)
    checks = parser.parse_args().checks
    rows = []
    for seed in range(1, checks + 1):
        check(seed)
        if seed % (checks // 10) == 0:
            gc.collect()
            maps = pathlib.Path("/proc/self/maps").read_text().count("\n")
            rows.append([str(seed), f"{psutil.Process().memory_info().rss / 2**20:.0f}", str(maps)])
    print_table("After many checks", ["Checks", "Resident MiB", "Memory maps"], rows)


if __name__ == "__main__":
    main()
