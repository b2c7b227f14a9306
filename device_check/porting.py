"""A small convolutional net, ported and checked. Each check has to pass a right port and fail a wrong one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import jaxgrad
from jaxgrad import optim, parity, port
from parity_tests.helpers import TRAJECTORY, assert_close, normal

IMAGES = normal(0, (8, 2, 6, 6), "float32")


class Net(nnx.Module):
    def __init__(self, activation: Any, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(2, 4, (3, 3), padding=0, use_bias=False, rngs=rngs)
        self.norm, self.head = jaxgrad.nn.BatchNorm(4), nnx.Linear(64, 3, rngs=rngs)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.activation(self.norm(self.conv(x))).reshape(len(x), -1))


def _pair(device: str, activation: Any = jnp.tanh) -> port.Mapping:
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)
    mapping = port.match(
        nn.Sequential(*layers).to(device),
        Net(activation, nnx.Rngs(0)),
        rename={"0": "conv", "1": "norm", "4": "head"},
        layouts={"4": port.after_flatten(4)},
    )
    mapping.copy_weights()
    return mapping


def _torch_steps(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int, device: str) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor(IMAGES, device=device)).square().mean().backward()
        optimizer.step()


@nnx.jit
def _jax_step(net: Net, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(jnp.moveaxis(x, 1, -1)) ** 2))(net))


def _expect_failure(report: parity.Report) -> None:
    assert report.verdict == "fail", f"a wrong port was not failed:\n{report}"


def _expect_float64(report: parity.Report) -> None:
    """It has passed, and nowhere on the real dtype alone."""
    report.assert_ok()
    assert all(finding.question != "value" for finding in report.findings), f"float64 is missing:\n{report}"


# This compares real steps, outside any check. So it has to ask for true float32 itself.
@jax.default_matmul_precision("highest")
@torch.backends.cudnn.flags(enabled=False)
def resume_and_hand_back(device: str) -> None:
    def weights(mapping: port.Mapping) -> torch.Tensor:
        return torch.nn.utils.parameters_to_vector(mapping.torch_model.parameters()).detach()

    whole, split = _pair(device), _pair(device)
    start = weights(whole)
    first, second = (torch.optim.AdamW(m.torch_model.parameters(), 0.01, eps=1e-4) for m in (whole, split))
    _torch_steps(whole.torch_model, first, 9, device)
    _torch_steps(split.torch_model, second, 3, device)
    optimizer = port.resume(split, second)
    for _ in range(3):
        _jax_step(split.flax_model, optimizer, IMAGES)
    port.hand_back(split, optimizer, second)
    _torch_steps(split.torch_model, second, 3, device)
    assert_close(weights(split) - start, weights(whole) - start, TRAJECTORY["float32"])


def check_functions(device: str) -> None:
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 32, bias=False, device=device), normal(1, (16, 32), "float32")
    kernel = layer.weight.detach().cpu().numpy().T
    parity.check(layer, lambda x: x @ kernel, x).assert_ok()
    _expect_failure(parity.check(torch.nn.functional.gelu, jax.nn.gelu, x, device=device))


def check_optimizers(device: str) -> None:
    options = {"device": device, "steps": 4, "dtype": "float32"}
    parity.check_optimizer(torch.optim.AdamW, optim.adamw(), **options).assert_ok()
    _expect_failure(parity.check_optimizer(torch.optim.AdamW, optax.adamw(1e-3), **options))


def check_models(device: str) -> None:
    parity.check_model(_pair(device), IMAGES).assert_ok()
    _expect_failure(parity.check_model(_pair(device, jax.nn.soft_sign), IMAGES, modes=("eval",)))


def check_loops(device: str) -> None:
    mapping = _pair(device)
    model, batches = mapping.torch_model, [np.asarray(IMAGES)] * 2
    with parity.watch(model, steps=2) as run:
        _torch_steps(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 2, device)

    def report(rate: float) -> parity.Report:
        optimizer = nnx.Optimizer(mapping.flax_model, optim.sgd(rate, momentum=0.9), wrt=nnx.Param)
        return parity.check_run(run, mapping, optimizer, _jax_step, batches)

    report(0.1).assert_ok()
    _expect_failure(report(0.11))


def check_fused_steps(device: str) -> None:
    """A fused step on a GPU takes its counts and its `lr` only in float32, also in the float64 run."""
    options = {"device": device, "steps": 3, "dtype": "float32"}
    fused = functools.partial(torch.optim.AdamW, fused=True)
    report = parity.check_optimizer(fused, optim.adamw(), **options)
    _expect_float64(report)
    with_tensor = functools.partial(fused, lr=torch.tensor(2.0**-10, device=device))
    _expect_float64(parity.check_optimizer(with_tensor, optim.adamw(2.0**-10), **options))
    _expect_failure(parity.check_optimizer(fused, optim.adamw(1.001e-3), **options))


def check_rnns_in_eval_mode(device: str) -> None:
    """cuDNN has no backward pass for them."""
    torch.manual_seed(0)
    mapping = port.match(torch.nn.GRU(3, 4).to(device), jaxgrad.nn.GRU(3, 4, rngs=nnx.Rngs(0)))
    mapping.copy_weights()
    report = parity.check_model(mapping, normal(0, (5, 2, 3), "float32"), modes=("eval",))
    assert report.ok and report.unchecked == ["train mode"], f"its gradients were not all compared:\n{report}"


def check_randomness(device: str) -> None:
    """A GPU has a generator of its own. A check has to record its draws, and to put it back."""

    def noisy(x: torch.Tensor, key: Any) -> torch.Tensor:
        return x + 1e-4 * torch.rand_like(x)

    def report(ported: Any) -> parity.Report:
        return parity.check(noisy, ported, IMAGES, jax.random.key(0), device=device)

    torch.manual_seed(0)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    report(lambda x, key: x + 1e-4 * jax.random.uniform(key, x.shape, x.dtype)).assert_ok()
    _expect_failure(report(lambda x, key: x))
    assert torch.rand(4, device=device).equal(expected), "the generator was not put back"


def check_attention_in_a_loop(device: str) -> None:
    """A GPU's fused attention has no float64, and `watch` may not swap it for another kernel."""
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8, device=device)
    mapping = port.match(model, nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    x = normal(0, (1, 1, 6, 8), "float32")
    with parity.watch(model, steps=1) as run:
        y = model(torch.tensor(x, device=device))
        torch.nn.functional.scaled_dot_product_attention(y, y, y).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def loss(net: nnx.Linear) -> jax.Array:
        y = net(x)
        return jnp.mean((jax.nn.softmax(y @ y.mT / 8**0.5) @ y) ** 2)

    optimizer = nnx.Optimizer(mapping.flax_model, optim.sgd(0.1), wrt=nnx.Param)
    report = parity.check_run(
        run, mapping, optimizer, lambda net, own, _: own.update(net, nnx.grad(loss)(net))
    )
    _expect_float64(report)


def check_attention_with_dropout(device: str) -> None:
    """A GPU's fused attention draws its dropout inside, so a check has to choose another kernel."""

    def attention(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25)

    def report(keep: float) -> parity.Report:
        def ported(x: jax.Array, key: jax.Array) -> jax.Array:
            weights = jax.nn.softmax(x @ x.mT / 8**0.5)
            return weights * jax.random.bernoulli(key, keep, weights.shape) / keep @ x

        x = normal(0, (1, 2, 6, 8), "float32")
        return parity.check(attention, ported, x, jax.random.key(0), device=device)

    report(0.75).assert_ok()
    _expect_failure(report(0.7))


def check_packed_sequences(device: str) -> None:
    """Their lengths have to stay on the CPU."""

    def packed(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths).data

    def ported(x: jax.Array, lengths: jax.Array) -> jax.Array:
        return jnp.concatenate([x[0], x[1, :1]])

    x = normal(0, (2, 2, 3), "float32")
    parity.check(packed, ported, x, np.array([2, 1]), device=device).assert_ok()


def check_an_rnn_in_a_loop(device: str) -> None:
    """`watch` leaves the loop its cuDNN, whose RNN uses TF32 and hands a workspace to its backward pass."""
    torch.manual_seed(0)
    model = torch.nn.GRU(3, 4).to(device)
    mapping = port.match(model, jaxgrad.nn.GRU(3, 4, rngs=nnx.Rngs(0)))
    x = normal(0, (5, 2, 3), "float32")
    with parity.watch(model, steps=1) as run:
        model(torch.tensor(x, device=device))[0].square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def step(net: jaxgrad.nn.GRU, optimizer: nnx.Optimizer, _: object) -> None:
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x)[0] ** 2))(net))

    optimizer = nnx.Optimizer(mapping.flax_model, optim.sgd(0.1), wrt=nnx.Param)
    _expect_float64(parity.check_run(run, mapping, optimizer, step))
