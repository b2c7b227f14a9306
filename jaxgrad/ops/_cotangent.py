"""Identity functions that edit the gradient on its way back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import NON_NEGATIVE, check_scalar
from jaxgrad._mesh_axes import require_axis_name, split_over
from jaxgrad._numerics import clipping_factor, is_inexact, rescale
from jaxgrad.ops._bounds import require_a_side
from jaxgrad.ops._core import joint_rule, nonlinear_rule, vary_with
from jaxgrad.ops._operands import Operand, Tree, flatten, map_leaves


def map_gradient(x: Tree, fn: Callable[[Array], Array]) -> Tree:
    """Return `x`, and replace the gradient `g` of each leaf by `fn(g)`.

    `fn` is traced, as under `jit`, and may close over traced values. It must keep the shape. A complex `g`
    is JAX's cotangent, the conjugate of torch's.

    Args:
        x: An array or a pytree.
        fn: From a leaf's gradient to the one that replaces it.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `fn(g)`, cast to the dtype of `x`, where
            `g` is the gradient that arrives.

    Raises:
        ValueError: If `fn` changes the shape.

    Examples:
        >>> float(jax.grad(lambda x: 5 * jaxgrad.map_gradient(x, jnp.sign))(2.0))
        1.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")

    def rule(leaf: Operand) -> Array:
        if not is_inexact(leaf.x):
            return leaf.x
        # Tracing makes what fn closes over explicit, so that vmap and shard_map see it.
        traced, result = jax.make_jaxpr(fn, return_shape=True)(leaf.x)
        if getattr(result, "shape", None) != leaf.x.shape:
            raise ValueError(f"fn must return an array of shape {leaf.x.shape} for {leaf.name}, got {result}")
        x = vary_with(leaf.x, traced.consts)
        if x is not leaf.x:
            traced = jax.make_jaxpr(fn)(x)
        jaxpr = traced.jaxpr
        return nonlinear_rule(x, x, lambda g, consts: jax.core.eval_jaxpr(jaxpr, consts, g)[0], traced.consts)

    return map_leaves(rule, x=x)


def clip_gradient(x: Tree, minval: ArrayLike | None, maxval: ArrayLike | None) -> Tree:
    """Return `x`, and clamp each element of its gradient to `[minval, maxval]`. One side may be None.

    Args:
        x: An array or a pytree.
        minval: The lower limit, or None for none.
        maxval: The upper limit, or None for none.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, clamped. A NaN in it
            stays NaN.

    Raises:
        ValueError: If both limits are None.

    Examples:
        >>> float(jax.grad(lambda x: 5 * jaxgrad.clip_gradient(x, -1.0, 1.0))(2.0))
        1.0
    """
    require_a_side(minval, maxval)

    def backward(g: Array, low: Array | None, high: Array | None) -> Array:
        # Selects, since torch's clamp has slope 1 at its edges and jnp.clip has 0.5.
        if low is not None:
            g = jnp.where(g < low, low, g)
        return g if high is None else jnp.where(g > high, high, g)

    def rule(leaf: Operand) -> Array:
        limits = {"minval": minval, "maxval": maxval}
        saved = [None if limit is None else leaf.operand(name, limit) for name, limit in limits.items()]
        return nonlinear_rule(leaf.real(), leaf.x, backward, *saved)

    return map_leaves(rule, x=x)


def clip_gradient_norm(x: Tree, max_norm: ArrayLike, *, axis_name: Any = None) -> Tree:
    """Return `x`, and scale its gradient down to a norm of `max_norm`, taken over the whole pytree.

    The factor is `min(1, max_norm / (norm + 1e-6))`, as in `torch.nn.utils.clip_grad_norm_`.

    Args:
        x: An array or a pytree.
        max_norm: The largest Euclidean norm that the gradient may have.
        axis_name: Inside `shard_map`, the mesh axis that `x` is a shard along, as in `optim.clip_grad_norm`.

    Returns:
        `x`, with its values and dtypes unchanged. All its gradients are multiplied by one factor, which is 1
            if their joint norm is below `max_norm`.

    Raises:
        ValueError: If `max_norm` is negative or not a scalar, or if the types in a `shard_map` show that `x`
            differs between devices and there is no `axis_name`.

    Examples:
        >>> loss = lambda x: jaxgrad.clip_gradient_norm(x, 1.0) @ jnp.array([3.0, 4.0])
        >>> [round(g, 5) for g in jax.grad(loss)(jnp.zeros(2)).tolist()]
        [0.6, 0.8]
    """
    NON_NEGATIVE.check("max_norm", max_norm)
    check_scalar("max_norm", max_norm)

    def backward(gs: list[Array], max_norm: Array) -> list[Array]:
        factor = clipping_factor(gs, max_norm, shards=shards)
        return [rescale(g, factor) for g in gs]

    leaves, treedef = flatten("x", x)
    floats = [leaf.x for leaf in leaves if is_inexact(leaf.x)]
    require_axis_name("clip_gradient_norm", floats, axis_name)
    shards = [split_over(leaf, axis_name) for leaf in floats]
    clipped = iter(joint_rule(floats, floats, backward, jnp.asarray(max_norm)))
    return treedef.unflatten(next(clipped) if is_inexact(leaf.x) else leaf.x for leaf in leaves)


def sanitize_gradient(x: Tree) -> Tree:
    """Return `x`, and set the NaN and infinite elements of its gradient to 0.

    Args:
        x: An array or a pytree.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives where that is finite,
            and 0 elsewhere.

    Examples:
        >>> float(jax.grad(lambda x: jnp.sqrt(jaxgrad.sanitize_gradient(x)))(0.0))
        0.0
    """
    return map_leaves(
        lambda leaf: nonlinear_rule(leaf.x, leaf.x, lambda g: jnp.where(jnp.isfinite(g), g, 0)), x=x
    )
