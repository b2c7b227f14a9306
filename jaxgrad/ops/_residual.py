"""The two ends of a unit-scaled residual branch (Blake et al. 2023)."""

from __future__ import annotations

from typing import Any

from jax.typing import ArrayLike

from jaxgrad._checks import FINITE, check_scalar
from jaxgrad._numerics import standard_promotion
from jaxgrad.ops._operands import Tree, map_leaves
from jaxgrad.ops._scale import scale_bwd, scale_fwd


@standard_promotion
def _weights(tau: Any) -> tuple[Any, Any]:
    FINITE.check("tau", tau)
    check_scalar("tau", tau)
    norm = (1 + tau**2) ** 0.5
    return tau / norm, 1 / norm


def residual_split(x: Tree, tau: ArrayLike = 1.0, *, forward_mode: bool = False) -> tuple[Tree, Tree]:
    """Return `(residual, skip)`, both equal to `x`, with the weights of `residual_add` on their gradients.

    Args:
        x: An array or a pytree.
        tau: The weight of the branch, against 1 for the skip connection.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The pair `(residual, skip)`, each with the values and dtypes of `x`. The gradient of `x` is
            `(tau * g_residual + g_skip) / sqrt(1 + tau**2)`.

    Examples:
        >>> def block(x):
        ...     residual, skip = jaxgrad.residual_split(x, 0.75)
        ...     return jaxgrad.residual_add(2 * residual, skip, 0.75)
        >>> [round(float(v), 5) for v in jax.value_and_grad(block)(1.0)]
        [2.0, 2.0]
    """
    branch, main = _weights(tau)
    return scale_bwd(x, branch, forward_mode=forward_mode), scale_bwd(x, main, forward_mode=forward_mode)


def residual_add(residual: Tree, skip: Tree, tau: ArrayLike = 1.0, *, forward_mode: bool = False) -> Tree:
    """Return `(tau * residual + skip) / sqrt(1 + tau**2)`, and pass the gradient to both unscaled.

    With `residual_split` before the branch, the gradient of the whole block is the true one, while the
    gradients inside the branch keep unit scale.

    Args:
        residual: The output of the branch.
        skip: The second result of `residual_split`.
        tau: The weight of the branch, against 1 for the skip connection.
        forward_mode: Use a form that `jax.jvp` accepts instead of a `custom_vjp`.

    Returns:
        The weighted sum, shaped like `residual`. Both inputs get the gradient that arrives, and `tau` gets
            none.

    Raises:
        ValueError: If `residual` and `skip` differ in shape.
    """
    branch, main = _weights(tau)
    return map_leaves(
        lambda residual, skip: (
            scale_fwd(residual.x, branch, forward_mode=forward_mode)
            + scale_fwd(skip.x, main, forward_mode=forward_mode)
        ),
        residual=residual,
        skip=skip,
    )
