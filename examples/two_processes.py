"""Data-parallel training in two `jax.distributed` processes on loopback, checked against one process.

Exits with 1 if the parameters differ by more than rounding.
"""

import argparse
import pathlib
import socket
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxgrad

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
PROCESSES, STEPS, BATCH, TOLERANCE = 2, 20, 32, 1e-12


def train() -> np.ndarray:
    """Each process feeds its own rows of every batch. Returns all parameters in one vector."""
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape) / 3 for shape in [(8, 8), (8, 8), (8, 1)]]
    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    tx = optax.chain(jaxgrad.optim.clip_grad_norm(1.0), jaxgrad.optim.adamw(0.01, foreach=True))

    def loss(params: Any, x: jax.Array) -> jax.Array:
        hidden = jaxgrad.clip(jnp.tanh(x @ params[0]) @ params[1], -1, 1)
        return jnp.mean((hidden @ params[2] - jnp.sin(x[:, :1])) ** 2)

    @jax.jit
    def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(tx.init)(params)
    for batch in rng.standard_normal((STEPS, BATCH, 8)):
        rows = np.split(batch, jax.process_count())[jax.process_index()]
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("batch")), rows)
        params, state = jax.block_until_ready(step(params, state, x))
    return np.concatenate([np.ravel(p.addressable_data(0)) for p in params])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--worker", nargs=3, metavar=("INDEX", "ADDRESS", "FILE"), help="used by the launcher"
    )
    if worker := parser.parse_args().worker:
        index, address, file = worker
        jax.distributed.initialize(
            address,
            PROCESSES,
            int(index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=60,
        )
        np.save(file, train())
        jax.distributed.shutdown()
        return 0
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        files = [str(pathlib.Path(folder, f"{i}.npy")) for i in range(PROCESSES)]
        workers = [
            subprocess.Popen([sys.executable, __file__, "--worker", str(i), address, file])
            for i, file in enumerate(files)
        ]
        try:
            alone = train()
            if any(worker.wait(timeout=120) for worker in workers):
                return 1
        finally:
            for worker in workers:
                worker.kill()
        difference = np.abs(np.array([np.load(file) for file in files]) - alone).max()
    print(f"largest difference between {PROCESSES} processes and one, after {STEPS} steps: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
