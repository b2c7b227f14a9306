"""The port of `mae.py`, in NNX. It scatters the visible patches among mask tokens, where torch unshuffles."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

SIDE, PATCH, WIDTH, VISIBLE = 6, 2, 8, 3
GRID = SIDE // PATCH
PATCHES, PIXELS = GRID**2, PATCH**2
Batch = tuple[Array, ...]


class Autoencoder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.positions = nnx.Param(0.5 * jax.random.normal(rngs.params(), (PATCHES, WIDTH)))
        self.mask_token = nnx.Param(0.5 * jax.random.normal(rngs.params(), (WIDTH,)))
        self.embed = nnx.Linear(PIXELS, WIDTH, rngs=rngs)
        self.encoder = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.mix = nnx.Linear(PATCHES, PATCHES, rngs=rngs)
        self.head = nnx.Linear(WIDTH, PIXELS, rngs=rngs)

    def encode(self, patches: Array, visible: Array) -> Array:
        x = jnp.take_along_axis(patches, visible[..., None], axis=1)
        x = self.embed(x) + self.positions[visible]
        x = x + nnx.gelu(self.encoder(x), approximate=False)
        return self.norm(x)

    def decode(self, latents: Array, visible: Array) -> Array:
        rows = jnp.arange(len(latents))[:, None]
        x = jnp.broadcast_to(self.mask_token[...], (len(latents), PATCHES, WIDTH))
        x = x.at[rows, visible].set(latents) + self.positions[...]
        mixed = nnx.gelu(self.mix(jnp.swapaxes(x, 1, 2)), approximate=False)
        return self.head(x + jnp.swapaxes(mixed, 1, 2))


def create_optimizer(model: Autoencoder) -> nnx.Optimizer:
    return nnx.Optimizer(model, optax.adamw(1.5e-3, b2=0.95, weight_decay=0.05), wrt=nnx.Param)


def patchify(images: Array) -> Array:
    blocks = images.reshape(-1, GRID, PATCH, GRID, PATCH)
    return blocks.transpose(0, 1, 3, 2, 4).reshape(-1, PATCHES, PIXELS)


def normalize(patches: Array) -> Array:
    mean = jnp.mean(patches, axis=-1, keepdims=True)
    variance = jnp.var(patches, axis=-1, ddof=1, keepdims=True)
    return (patches - mean) * jax.lax.rsqrt(variance + 1e-6)


def loss_fn(model: Autoencoder, batch: Batch) -> Array:
    images, noise = batch
    patches = patchify(images)
    visible, hidden = jnp.split(jnp.argsort(noise, axis=1), [VISIBLE], axis=1)
    predicted = model.decode(model.encode(patches, visible), visible)
    errors = jnp.mean(jnp.square(predicted - normalize(patches)), axis=-1)
    return jnp.take_along_axis(errors, hidden, axis=1).mean()


@nnx.jit
def train_step(model: Autoencoder, optimizer: nnx.Optimizer, batch: Batch) -> Array:
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss
