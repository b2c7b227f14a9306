"""The two `custom_vjp`s that all ops are made of: one for rules linear in the cotangent, one for the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad._numerics import is_inexact, sharded_like, standard_promotion
from jaxgrad.ops._primitive import Term, apply_slope, batched_with, linearized


def vary_with(x: Array, others: Any) -> Array:
    """Inside `shard_map`, mark `x` as varying over every mesh axis that one of `others` varies over."""
    axes: set[Any] = set()
    for other in jax.tree.leaves(others):
        axes |= jax.typeof(other).manual_axis_type.varying
        mesh = jax.typeof(other).sharding.mesh
        if mesh.are_all_axes_explicit and jax.typeof(x).sharding.mesh.empty:
            # A Python number is on no mesh, and vmap could not give its cotangent a sharded batch axis.
            x = jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def spread(x: Array, like: Array) -> Array:
    """Broadcast `x` to the shape and the explicit sharding of `like`."""
    return sharded_like(jnp.broadcast_to(x, like.shape), like)


def _kept(residuals: Any) -> Any:
    """Copies that cost nothing. Under `checkify`, JAX mixes up residuals that are unchanged inputs."""
    return jax.tree.map(lambda x: linearized(x, [Term(x)] if is_inexact(x) else []), residuals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(dtypes: tuple[Any, ...], value: Array, terms: tuple[Term, ...]) -> Array:
    return linearized(value, terms)


def _linear_forward(dtypes: tuple[Any, ...], value: Array, terms: tuple[Term, ...]) -> tuple[Array, Any]:
    return linearized(value, terms), _kept([term.slope for term in terms])


def _linear_backward(dtypes: tuple[Any, ...], slopes: Any, g: Array) -> tuple[None, tuple[Term, ...]]:
    return None, tuple(Term(apply_slope(g, *pair)) for pair in zip(slopes, dtypes, strict=True))


_linear.defvjp(_linear_forward, _linear_backward)


def linear_rule(value: Array, *terms: Term, forward_mode: bool) -> Array:
    """Return `value`, and send each term's input the cotangent times the term's slope.

    A slope gets no gradient of its own, but higher derivatives do see what it depends on, as in torch.
    Integer inputs are left out.
    """
    terms = tuple(term for term in terms if is_inexact(term.input))
    if not is_inexact(value):
        return value
    # The primitive ignores the tangent of its value, and `linear_transpose` knows no `stop_gradient`.
    value = vary_with(value if forward_mode else jax.lax.stop_gradient(value), terms)
    terms = tuple(Term(vary_with(spread(term.input, value), value), term.slope) for term in terms)
    if forward_mode:
        return linearized(value, terms)
    return _linear(tuple(term.input.dtype for term in terms), value, terms)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _nonlinear(backward: Callable[..., Any], values: list[Array], xs: list[Array], saved: Any) -> list[Array]:
    return batched_with(values, (xs, saved))


def _nonlinear_forward(backward: Callable[..., Any], values: Any, xs: Any, saved: Any) -> tuple[Any, Any]:
    # Calling the op again makes a second backward pass apply the rule again, and makes forward mode raise.
    return _nonlinear(backward, values, xs, saved), _kept(saved)


def _nonlinear_backward(backward: Callable[..., Any], saved: Any, gs: list[Array]) -> tuple[None, Any, None]:
    return None, backward(gs, *saved), None


_nonlinear.defvjp(_nonlinear_forward, _nonlinear_backward)


def joint_rule(
    values: Sequence[Array], xs: Sequence[Array], backward: Callable[..., Sequence[Array]], *saved: Any
) -> list[Array]:
    """Return `values`, and send `backward(cotangents, *saved)` to `xs`."""
    values = [vary_with(jax.lax.stop_gradient(value), (xs, saved)) for value in values]
    xs = [vary_with(x, value) for x, value in zip(xs, values, strict=True)]
    dtypes = [x.dtype for x in xs]

    @standard_promotion
    def fitted(gs: list[Array], *saved: Any) -> list[Array]:
        results = zip(backward(gs, *saved), dtypes, gs, strict=True)
        return [vary_with(result.astype(dtype), g) for result, dtype, g in results]

    return _nonlinear(fitted, values, xs, saved)


def nonlinear_rule(value: Array, x: Array, backward: Callable[..., Array], *saved: Any) -> Array:
    """Return `value`, and send `backward(cotangent, *saved)` to `x`.

    If `x` is smaller than `value`, the rule comes first and the sum over the broadcast axes second.
    """
    if not is_inexact(x):
        return jax.lax.stop_gradient(value)
    x = spread(x.astype(value.dtype), value)
    return joint_rule([value], [x], lambda gs, *saved: [backward(gs[0], *saved)], *saved)[0]
