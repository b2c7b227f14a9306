"""Handing the same NumPy inputs to both frameworks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._bridge.tensors import require, to_numpy, to_tensor
from jaxgrad.parity._noise import is_inexact


def is_tensor(x: Any) -> bool:
    return hasattr(x, "requires_grad")


def as_numpy(tree: Any) -> Any:
    """Arrays and tensors become NumPy arrays of their own. Python values stay as they are."""

    def convert(x: Any) -> Any:
        return np.array(to_numpy(x) if is_tensor(x) else x) if hasattr(x, "dtype") else x

    return jax.tree.map(convert, tree)


def for_torch(tree: Any, device: Any = "cpu") -> Any:
    return jax.tree.map(lambda x: to_tensor(x).to(device) if isinstance(x, np.ndarray) else x, tree)


def for_jax(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(x) if isinstance(x, np.ndarray) else x, tree)


def random_like(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(x.shape)
    return np.asarray(values + 1j * rng.standard_normal(x.shape) if np.iscomplexobj(x) else values).astype(
        x.dtype
    )


def pairing(y: Any, torch_gradient: Any) -> Any:
    """The real function of `y` whose gradient, in torch's convention, is `torch_gradient`."""
    return jnp.sum(y * np.conj(torch_gradient)).real


def torch_gradients(
    outputs: list[Any], cotangents: list[Any], wrt: list[Any], *, again: bool = False
) -> list[Any]:
    """`torch.autograd.grad`, with zeros where the graph does not connect."""
    torch = require()
    pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs or not wrt:
        return [torch.zeros_like(x) for x in wrt]
    ys, cs = zip(*pairs, strict=True)
    return list(
        torch.autograd.grad(ys, wrt, cs, retain_graph=True, create_graph=again, materialize_grads=True)
    )


@contextlib.contextmanager
def jax_precision(*trees: Any) -> Iterator[None]:
    """Enable float64 if any leaf has it, and keep matrix products at full precision on accelerators."""
    has_64 = any(is_inexact(x) and jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(trees))
    with jax.enable_x64(has_64 or jax.enable_x64.value), jax.default_matmul_precision("highest"):
        yield


def is_conv(layer: Any) -> bool:
    return isinstance(layer, require().nn.modules.conv._ConvNd)
