"""Two `jax.distributed` processes on loopback train a model, and check one whose weights span them.

Exits with 1 if the training differs from that of one process by more than rounding, or a verdict is wrong.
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
import torch
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jaxgrad
from jaxgrad import parity, port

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


def sharded_port(model: torch.nn.Module, activation: Any) -> port.Mapping:
    """Each process has half of each kernel."""
    split = nnx.with_partitioning(nnx.initializers.zeros, ("shards", None))

    def build() -> nnx.Sequential:
        first, second = (nnx.Linear(8, 8, kernel_init=split, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.Sequential(first, activation, second)

    mapping = port.match(model, nnx.eval_shape(build))
    mapping.copy_weights()
    return mapping


@nnx.jit
def train_step(net: nnx.Sequential, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))


def check() -> None:
    """Every process runs the torch side itself, and calls the same checks."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    batches = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    mesh = jax.make_mesh((jax.device_count(),), ("shards",), (jax.sharding.AxisType.Auto,))
    with jax.enable_x64(False), jax.set_mesh(mesh):
        wrong = parity.check_model(sharded_port(model, nnx.gelu), batches[0], modes=("eval",))
        mapping = sharded_port(model, lambda x: nnx.gelu(x, approximate=False))
        right = parity.check_model(mapping, batches[0], modes=("eval",))
        adamw = torch.optim.AdamW(model.parameters())
        optimizer = port.resume(mapping, adamw)
        with parity.watch(model, len(batches)) as run:
            for x in batches:
                adamw.zero_grad()
                model(torch.tensor(x)).square().mean().backward()
                adamw.step()
        loop = parity.check_run(run, mapping, optimizer, train_step, batches)
    if jax.process_index() == 0:
        print(wrong, right, loop, sep="\n")
    right.assert_ok()
    loop.assert_ok()
    if wrong.verdict != "fail" or "approximate=False" not in wrong.failures[0].fix:
        raise SystemExit("The wrong GELU was not found.")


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
        check()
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
            if any(worker.wait(timeout=300) for worker in workers):
                return 1
        finally:
            for worker in workers:
                worker.kill()
        difference = np.abs(np.array([np.load(file) for file in files]) - alone).max()
    print(f"largest difference between {PROCESSES} processes and one, after {STEPS} steps: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
