"""A CNN on digits with all that makes a port hard, and its Flax twin, in which a fault can be planted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from sklearn.datasets import load_digits

from jaxgrad import nn, port


def clamp(x):
    """Its slope at a bound is 1 up to torch 2.13, and 0 after that."""
    passes = (x > 0) & (x < 1) if torch.__version__ >= (2, 14) else (x >= 0) & (x <= 1)
    return jnp.where(passes, x, jax.lax.stop_gradient(jnp.clip(x, 0, 1)))


KINKS = {
    "clamp": (
        lambda x: x.clamp(0, 1),
        clamp,
        lambda x: jnp.clip(x, 0, 1),
    ),
    "abs": (torch.abs, lambda x: x * jnp.sign(x), jnp.abs),
    "leaky_relu": (
        torch.nn.functional.leaky_relu,
        lambda x: jnp.where(x > 0, x, 0.01 * x),
        jax.nn.leaky_relu,
    ),
    "hardtanh": (
        torch.nn.functional.hardtanh,
        lambda x: jnp.where(jnp.abs(x) < 1, x, jnp.sign(x)),
        jax.nn.hard_tanh,
    ),
}  # torch's function, a right port, the obvious port


class TorchCNN(torch.nn.Module):
    def __init__(self, kink="clamp"):
        super().__init__()
        self.kink = KINKS[kink][0]
        self.features = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, 2, 1), torch.nn.BatchNorm2d(4))
        self.fc, self.norm, self.drop = torch.nn.Linear(64, 12), torch.nn.LayerNorm(12), torch.nn.Dropout(0.0)
        self.mix, self.again, self.frozen, self.rare, self.unused = (
            torch.nn.Linear(12, 12) for _ in range(5)
        )
        self.head = torch.nn.Linear(12, 10)
        self.again.weight = self.mix.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, rare=True):
        x = self.norm(self.fc(torch.nn.functional.gelu(self.features(self.kink(x))).flatten(1)))
        x = self.frozen(self.again(self.mix(self.drop(x)).relu_()))
        return self.head(x + self.rare(x) if rare else x)


class FlaxCNN(nnx.Module):
    def __init__(self, dtype, fault=None, kink="clamp"):
        made = {"param_dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
        self.fault, self.kink = fault, KINKS[kink][2 if fault == "kink" else 1]
        self.conv = nnx.Conv(1, 4, (3, 3), 2, padding="SAME" if fault == "padding" else 1, **made)
        self.bn = nn.BatchNorm(4, momentum=0.01 if fault == "momentum" else 0.1, **made)
        if fault in ("flax momentum", "biased variance"):
            self.bn = nnx.BatchNorm(4, momentum=0.99 if fault == "flax momentum" else 0.9, **made)
        self.fc, self.head = nnx.Linear(64, 12, **made), nnx.Linear(12, 10, **made)
        self.norm = nnx.LayerNorm(
            12, epsilon=1e-6 if fault == "eps" else 1e-5, use_fast_variance=False, **made
        )
        self.drop = nnx.Dropout(0.5 if fault == "dropout" else 0.0, rngs=made["rngs"])
        self.mix, self.again, self.frozen, self.rare, self.unused = (
            nnx.Linear(12, 12, **made) for _ in range(5)
        )
        if fault != "tie":
            self.again.kernel = self.mix.kernel

    def __call__(self, x, rare=True):
        x = jax.nn.gelu(self.bn(self.conv(self.kink(x))), approximate=self.fault == "gelu")
        x = self.norm(self.fc(x.reshape(len(x), -1)))
        x = self.frozen(self.again(jax.nn.relu(self.mix(self.drop(x)))))
        return self.head(x + self.rare(x) if rare else x)


def matched(torch_model, dtype="float64", fault=None, kink="clamp"):
    layouts = {"fc": port.after_flatten(4)} if fault != "flatten" else {}
    flax_model = FlaxCNN(dtype, fault, kink)
    mapping = port.match(torch_model, flax_model, {"features.0": "conv", "features.1": "bn"}, layouts=layouts)
    mapping.copy_weights()
    if fault == "transpose":
        flax_model.frozen.kernel[...] = flax_model.frozen.kernel[...].T
    return mapping


@functools.cache
def _digits():
    images, labels = load_digits(return_X_y=True)
    return images.reshape(-1, 1, 8, 8) / 16, labels


def batches(start, stop, dtype="float64"):
    """(images, labels, whether the rare layer is used)"""
    images, labels = _digits()
    rows = [np.random.default_rng(t).choice(len(images), 16) for t in range(start, stop)]
    return [(images[r].astype(dtype), labels[r], t % 4 == 2) for t, r in enumerate(rows, start)]


def torch_loss(model, batch):
    return torch.nn.functional.cross_entropy(
        model(torch.as_tensor(batch[0]), batch[2]), torch.as_tensor(batch[1])
    )


def flax_loss(model, batch):
    logits = model(jnp.moveaxis(batch[0], 1, -1), batch[2])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def torch_run(dtype="float64", seed=0):
    torch.manual_seed(seed)
    model = TorchCNN().to(getattr(torch, dtype))
    groups = [[p for p in model.parameters() if (p.ndim > 1) == matrices] for matrices in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0.0}], amsgrad=True
    )
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], 70)


def train_torch(model, optimizer, scheduler, data):
    losses = []
    for batch in data:
        optimizer.zero_grad()
        losses.append(torch_loss(model, batch))
        losses[-1].backward()
        clip(model)
        optimizer.step()
        scheduler.step()
    return np.array([loss.item() for loss in losses])
