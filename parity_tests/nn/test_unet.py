"""A small U-Net that needs each thing that Flax lacks, from its first weights to a few steps of training."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxgrad
from jaxgrad import optim, parity, port
from jaxgrad.nn import init

CLASS_WEIGHTS = np.array([0.5, 1.0, 2.0], "float32")


def forward(net, x, F, join):
    """The same lines serve both sides."""
    fine = net.fine(x)
    coarse = net.coarse(F.max_pool2d(fine, 2, ceil_mode=True))
    raised = F.interpolate(net.up(coarse), size=(9, 11), mode="bicubic")
    return net.head(F.adaptive_avg_pool2d(join([fine, raised]), (4, 3)))


class TorchUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.coarse = torch.nn.Conv2d(8, 16, 3, padding=1)
        self.up = torch.nn.ConvTranspose2d(16, 8, 3, stride=2, padding=1, output_padding=1, groups=2)
        self.head = torch.nn.Conv2d(16, 3, 1)

    def forward(self, x):
        return forward(self, x, torch.nn.functional, lambda parts: torch.cat(parts, 1).tanh())


class UNet(nnx.Module):
    def __init__(self, rngs):
        def conv(inputs, outputs, size):
            like_torch = {
                "kernel_init": init.default_kernel(),
                "bias_init": init.default_bias(inputs * size**2),
            }
            return nnx.Conv(inputs, outputs, (size, size), **like_torch, rngs=rngs)

        self.fine = conv(3, 8, 3)
        self.coarse = conv(8, 16, 3)
        self.up = jaxgrad.nn.ConvTranspose(16, 8, (3, 3), 2, padding=1, output_padding=1, groups=2, rngs=rngs)
        self.head = conv(16, 3, 1)

    def __call__(self, x):
        return forward(self, x, jaxgrad.nn.functional, lambda parts: jnp.tanh(jnp.concatenate(parts, -1)))


@nnx.jit
def train_step(net, optimizer, batch):
    x, labels = batch

    def loss(net):
        return jaxgrad.nn.functional.cross_entropy(net(x), labels, CLASS_WEIGHTS, label_smoothing=0.1)

    optimizer.update(net, nnx.grad(loss)(net))


@pytest.mark.slow
@pytest.mark.versions
def test_it_passes_all_three_checks():
    torch.manual_seed(0)
    model, net = TorchUNet(), UNet(nnx.Rngs(0))
    mapping = port.match(model, net)
    parity.check_init(mapping).assert_ok()

    mapping.copy_weights()
    batches = [(torch.randn(2, 3, 9, 11), torch.randint(3, (2, 4, 3))) for _ in range(3)]
    parity.check_model(mapping, batches[0][0], channels_last=True).assert_ok()

    adamw = torch.optim.AdamW(model.parameters())
    with parity.watch(model, 3) as run:
        for x, labels in batches:
            adamw.zero_grad()
            weight = torch.tensor(CLASS_WEIGHTS)
            torch.nn.functional.cross_entropy(model(x), labels, weight, label_smoothing=0.1).backward()
            adamw.step()
    ported = [(x.permute(0, 2, 3, 1).numpy(), labels.numpy()) for x, labels in batches]
    optimizer = nnx.Optimizer(net, optim.adamw(1e-3), wrt=nnx.Param)
    parity.check_run(run, mapping, optimizer, train_step, ported).assert_ok()
