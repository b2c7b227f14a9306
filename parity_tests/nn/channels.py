"""Calling a function of `jaxgrad.nn.functional` as torch's is called, with the channels first."""

import jax
import jax.numpy as jnp
import torch

from jaxgrad.nn import functional
from parity_tests.helpers import OP, assert_close, normal


def _as_array(x):
    return jnp.asarray(x.detach().numpy()) if torch.is_tensor(x) else x


def in_torch(name, x, *args, **kwargs):
    function = getattr(torch.nn.functional, name)
    return function(args[0], x, *args[1:], **kwargs) if name == "embedding" else function(x, *args, **kwargs)


def in_jax(name, x, *args, **kwargs):
    function = getattr(functional, name)
    args, kwargs = jax.tree.map(_as_array, (args, kwargs))
    if name == "embedding":
        return function(args[0], x, *args[1:], **kwargs)
    if name in ("cross_entropy", "nll_loss"):
        axis, target = min(x.ndim - 1, 1), args[0]
        target = (
            jnp.moveaxis(target, axis, -1) if target.shape == x.shape and target.dtype.kind == "f" else target
        )
        return function(jnp.moveaxis(x, axis, -1), target, *args[1:], **kwargs)
    if name == "affine_grid":
        batch, channels, *spatial = args[0]
        return function(x, (batch, *spatial, channels), *args[1:], **kwargs)
    axis = 1 if name in ("interpolate", "grid_sample") else -1 - int(name[-2])
    return jax.tree.map(
        lambda y: jnp.moveaxis(y, -1, axis), function(jnp.moveaxis(x, axis, -1), *args, **kwargs)
    )


def assert_same(name, x, *args, tolerance=OP["float64"], **kwargs):
    """In values, in the indices of maxima, and in the gradient by the first float argument."""
    x = torch.as_tensor(x).detach().requires_grad_()
    theirs = jax.tree.leaves(in_torch(name, x, *args, **kwargs))
    g = normal(0, theirs[0].shape, x.detach().numpy().dtype.name)
    (expected,) = torch.autograd.grad(theirs[0], x, torch.tensor(g))

    def values(x):
        first, *indices = jax.tree.leaves(in_jax(name, x, *args, **kwargs))
        return first, indices

    @jax.jit
    def ours(x):
        y, pullback, indices = jax.vjp(values, x, has_aux=True)
        return [values(x)[0], y, *indices, *pullback(jnp.asarray(g))]

    assert_close(ours(_as_array(x)), [theirs[0], *theirs, expected], tolerance)
