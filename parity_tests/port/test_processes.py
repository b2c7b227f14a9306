"""There and back with the weights sharded over two processes on loopback. This file is also their program."""

import copy
import socket
import subprocess
import sys

import jax
import pytest
import torch
from flax import nnx

from jaxgrad import port


def there_and_back(index, address):
    jax.config.update("jax_platforms", "cpu")
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, index, initialization_timeout=60, **options)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 6, bias=False)
    torch_optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step(model, optimizer):
        model.weight.grad = model.weight.detach().clone()
        optimizer.step()

    step(model, torch_optimizer)
    step(*(expected := copy.deepcopy((model, torch_optimizer))))
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))):
        init = nnx.with_partitioning(nnx.initializers.zeros, ("d", None))
        net = nnx.eval_shape(lambda: nnx.Linear(4, 6, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0)))
        optimizer = port.resume(mapping := port.match(model, net), torch_optimizer)
        assert not net.kernel.get_value().is_fully_addressable
        nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.state(net)))(net, optimizer)
        port.hand_back(mapping, optimizer, torch_optimizer)
    torch.testing.assert_close(model.weight, expected[0].weight)
    torch.testing.assert_close(torch_optimizer.state_dict()["state"], expected[1].state_dict()["state"])
    jax.distributed.shutdown()


@pytest.mark.slow
def test_the_way_back_from_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, str(i), address]) for i in range(2)]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    there_and_back(int(sys.argv[1]), sys.argv[2])
