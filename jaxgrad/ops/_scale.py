"""Ops that scale a value, its gradient, or both."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgrad._checks import check_scalar, is_number
from jaxgrad._numerics import is_inexact, magnitude, narrow, widen
from jaxgrad.ops._core import linear_rule, nonlinear_rule
from jaxgrad.ops._operands import Axis, Operand, Tree, as_array, map_leaves
from jaxgrad.ops._primitive import Term


def _torch_factor(leaf: Operand, name: str, value: Any) -> Array:
    """A number that acts on torch's gradients, for JAX's, which are their conjugates."""
    factor = leaf.operand(name, value)
    return factor.conj() if jnp.iscomplexobj(factor) else factor


def _product(leaf: Operand, scale: Any) -> Array:
    """`leaf * scale`, rounded once. Integers promote."""
    factor = leaf.operand("scale", scale)
    if not is_inexact(leaf.x):
        return leaf.x * scale
    return (leaf.x * factor).astype(jnp.result_type(leaf.x, scale) if factor.ndim else leaf.x.dtype)


def scaled_gradient(x: Tree, scale: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """Return `x`, and multiply its gradient by `scale`.

    In half precision the product is taken in float32 and rounded once.

    Args:
        x: An array or a pytree. Integer leaves pass through.
        scale: A number, or an array that broadcasts to each leaf. It gets no gradient.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `g * scale` in the dtype of `x`, where `g`
            is the gradient that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.

    Examples:
        >>> float(jax.grad(lambda x: jaxgrad.scaled_gradient(x, 0.5) ** 3)(2.0))
        6.0
    """

    def rule(leaf: Operand) -> Array:
        slope = _torch_factor(leaf, "scale", scale)
        return linear_rule(leaf.x, Term(leaf.x, slope), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def reverse_gradient(x: Tree, scale: ArrayLike = 1.0, *, forward_mode: bool = False) -> Tree:
    """Return `x`, and multiply its gradient by `-scale` (Ganin and Lempitsky 2015).

    Args:
        x: An array or a pytree.
        scale: A number, or an array that broadcasts to `x`. It gets no gradient.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `-g * scale` in the dtype of `x`, where `g`
            is the gradient that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.

    Examples:
        >>> float(jax.grad(jaxgrad.reverse_gradient)(3.0))
        -1.0
    """

    def rule(leaf: Operand) -> Array:
        slope = -_torch_factor(leaf, "scale", scale)
        return linear_rule(leaf.x, Term(leaf.x, slope), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def scaled_gradient_ext(
    x: Tree,
    *,
    scale: ArrayLike = 1.0,
    shift: ArrayLike | None = None,
    scale_shift_by_sum_over_axis: Axis | None = None,
    forward_mode: bool = False,
) -> Tree:
    """Return `x`, and turn its gradient `g` into `g * scale + shift`.

    Args:
        x: An array or a pytree. Integer leaves pass through.
        scale: A number, or an array that broadcasts to each leaf. It gets no gradient.
        shift: Likewise. None and a Python 0 are skipped.
        scale_shift_by_sum_over_axis: Multiply `shift` by the sum of the unscaled `abs(g)` over this axis.
        forward_mode: As in `scaled_gradient`. Only without a shift, which is not linear in `g`.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is `g * scale + shift` in the dtype of `x`, so
            with a shift it is not 0 even where `g` is.

    Raises:
        ValueError: If `scale` or `shift` does not broadcast to the shape of `x`, or if `forward_mode` is set
            with a rule that is not linear in the gradient.

    Examples:
        >>> float(jax.grad(lambda x: jaxgrad.scaled_gradient_ext(x, scale=2.0, shift=0.5))(3.0))
        2.5
    """
    axis = scale_shift_by_sum_over_axis
    shifted = shift is not None and not (is_number(shift) and shift == 0)
    if shifted and forward_mode:
        raise ValueError("forward_mode=True needs a rule that is linear in the cotangent, so no shift")

    def rule(leaf: Operand) -> Array:
        if not is_inexact(leaf.x):
            return leaf.x
        axes = None if axis is None else leaf.axes("scale_shift_by_sum_over_axis", axis)
        slope = _torch_factor(leaf, "scale", scale)
        if not shifted:
            return linear_rule(leaf.x, Term(leaf.x, slope), forward_mode=forward_mode)

        def backward(g: Array, slope: Array, offset: Array) -> Array:
            if axes is not None:
                offset = offset * narrow(jnp.sum(magnitude(widen(g)), axes, keepdims=True), g.dtype)
            return narrow(g * slope, g.dtype) + narrow(offset, g.dtype)

        return nonlinear_rule(leaf.x, leaf.x, backward, slope, _torch_factor(leaf, "shift", shift))

    return map_leaves(rule, x=x)


def scale_fwd(x: Tree, scale: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """Return `x * scale`, and pass the gradient through unscaled.

    Args:
        x: An array or a pytree.
        scale: A number, or an array that broadcasts to `x`. It gets no gradient.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The product, shaped like `x`. A scalar `scale` does not widen a float dtype. The gradient of `x` is
            the one that arrives.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.

    Examples:
        >>> [float(v) for v in jax.value_and_grad(jaxgrad.scale_fwd)(3.0, 2.0)]
        [6.0, 1.0]
    """
    return map_leaves(
        lambda leaf: linear_rule(_product(leaf, scale), Term(leaf.x), forward_mode=forward_mode), x=x
    )


def scale_bwd(x: Tree, scale: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """Return `x`, and multiply its gradient by `scale`, first rounded to `x`'s dtype.

    The rounding is unit-scaling's, and the only difference from `scaled_gradient`.

    Args:
        x: An array or a pytree.
        scale: A number, or an array that broadcasts to `x`. It gets no gradient.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        `x`, with its values and dtypes unchanged. Its gradient is the one that arrives, times the rounded
            `scale`.

    Raises:
        ValueError: If `scale` does not broadcast to the shape of `x`.

    Examples:
        >>> [float(v) for v in jax.value_and_grad(jaxgrad.scale_bwd)(3.0, 2.0)]
        [3.0, 2.0]
    """

    def rule(leaf: Operand) -> Array:
        if not is_inexact(leaf.x):
            return leaf.x
        slope = narrow(_torch_factor(leaf, "scale", scale), leaf.x.dtype)
        return linear_rule(leaf.x, Term(leaf.x, slope), forward_mode=forward_mode)

    return map_leaves(rule, x=x)


def multi_tensor_scale(tensors: Tree, scale: ArrayLike, *, forward_mode: bool = False) -> Tree:
    """Multiply every leaf by the scalar `scale`, with true derivatives in both.

    Each leaf keeps its dtype, so integers are truncated towards zero.

    Args:
        tensors: The arrays to multiply.
        scale: One number for all of them.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The products, in a pytree like `tensors`, each in the shape and dtype of its input. The inputs and
            `scale` get their true gradients.

    Raises:
        ValueError: If `scale` is not a scalar.

    Examples:
        >>> jaxgrad.multi_tensor_scale({"n": jnp.array([3, -3, 1])}, 0.5)["n"].tolist()
        [1, -1, 0]
    """
    check_scalar("scale", as_array("scale", scale))

    def rule(leaf: Operand) -> Array:
        value = _product(leaf, scale).astype(leaf.x.dtype)
        if not is_inexact(value):
            return value
        factor = leaf.operand("scale", scale).astype(widen(value).dtype)
        terms = [Term(leaf.x, factor)] + ([] if is_number(scale) else [Term(factor, widen(leaf.x))])
        return linear_rule(value, *terms, forward_mode=forward_mode)

    return map_leaves(rule, tensors=tensors)
