"""Ops of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._numerics import is_inexact
from jaxgrad.ops._core import joint_rule, vary_with
from jaxgrad.ops._operands import Operand, constant, map_leaves


def _guarded(name: str, arg: Any) -> Any:
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arg)):
        return arg
    return jax.tree.map(lambda x: constant(name, x), arg)


def _value(forward: Callable[..., Array], leaf: Operand, args: tuple[Any, ...]) -> Array:
    # Tracing shows what `forward` closes over, which would otherwise lose its gradient in silence.
    x = jax.lax.stop_gradient(leaf.x)
    traced, result = jax.make_jaxpr(lambda x: forward(x, *args), return_shape=True)(x)
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"forward must return one array for {leaf.name}, got {type(result).__name__}")
    consts = [constant("a value that forward closes over", c) for c in traced.consts]
    value = jax.core.eval_jaxpr(traced.jaxpr, consts, x)[0]
    return jnp.asarray(value, None if is_inexact(value) or not is_inexact(x) else x.dtype)


def gradient_op(forward: Callable[..., Array], backward: Callable[..., Array]) -> Callable[..., Any]:
    """Make `op(x, *args)`: its value is `forward(x, *args)`, and its gradient `backward(g, x, *args)`.

    Like our ops, it maps over the leaves of `x`, keeps the gradient in `x`'s dtype, applies its rule again in
    every further backward pass, and gives each lane of a `vmap` or `shard_map` its own. It has no forward
    mode.

    Both functions are traced, as under `jit`. The further arguments may be anything, traced arrays too. They
    get no gradient, so differentiating one raises. An integer or boolean result takes the dtype of a
    floating-point `x`. A complex `g` is JAX's cotangent, the conjugate of torch's.

    Args:
        forward: `forward(x, *args)` gives the value.
        backward: `backward(g, x, *args)` gives the gradient of `x`, where `g` is that of the value.

    Returns:
        The function `op(x, *args)`. It returns what `forward` does, and raises `ValueError` if `backward`
            does not give the shape of `x`, or if anything but `x` is being differentiated.

    Raises:
        TypeError: If `forward` or `backward` is not a function.

    Examples:
        >>> floor = jaxgrad.gradient_op(lambda x, top: jnp.floor(x), lambda g, x, top: g * (x < top))
        >>> [float(v) for v in jax.value_and_grad(floor)(2.5, 6.0)]
        [2.0, 1.0]
    """
    for name, fn in {"forward": forward, "backward": backward}.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {type(fn).__name__}")

    def rule(leaf: Operand, args: tuple[Any, ...]) -> Array:
        value = _value(forward, leaf, args)
        if not is_inexact(leaf.x):
            return value

        def trace(g: Array, x: Array) -> Any:
            return jax.make_jaxpr(lambda g, x: backward(g, x, *args), return_shape=True)(g, x)

        traced, result = trace(value, leaf.x)
        if getattr(result, "shape", None) != leaf.x.shape:
            raise ValueError(
                f"backward must return an array of shape {leaf.x.shape} for {leaf.name}, got {result}"
            )
        g = vary_with(value, (leaf.x, traced.consts))
        x = vary_with(leaf.x, g)
        if g is not value or x is not leaf.x:
            traced, _ = trace(g, x)
        jaxpr = traced.jaxpr

        def pullback(gs: list[Array], x: Array, consts: list[Any]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, consts, gs[0], x)

        return joint_rule([g], [x], pullback, x, traced.consts)[0]

    def op(x: Any, *args: Any) -> Any:
        args = tuple(_guarded(f"argument {i} of this op", arg) for i, arg in enumerate(args, 2))
        return map_leaves(lambda leaf: rule(leaf, args), x=x)

    return op
