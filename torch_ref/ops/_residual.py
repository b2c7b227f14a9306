"""The two ends of a unit-scaled residual branch."""

from __future__ import annotations

from torch import Tensor

from torch_ref.ops._core import check_same_shape, check_scalar, traceable
from torch_ref.ops._scale import scale_bwd, scale_fwd


def _hypotenuse(tau: Tensor | float) -> Tensor | float:
    check_scalar("tau", tau)
    return (tau * tau + 1) ** 0.5


@traceable
def residual_split(x: Tensor, tau: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Return `(residual, skip)`, both equal to `x`, with the weights of `residual_add` on their gradients.

    Args:
        x: A tensor.
        tau: The weight of the branch, against 1 for the skip connection.

    Returns:
        The pair `(residual, skip)`, each with the values and dtypes of `x`. The gradient of `x` is
            `(tau * g_residual + g_skip) / sqrt(1 + tau**2)`.
    """
    length = _hypotenuse(tau)
    return scale_bwd(x, tau / length), scale_bwd(x, 1 / length)


@traceable
def residual_add(residual: Tensor, skip: Tensor, tau: Tensor | float = 1.0) -> Tensor:
    """Return `(tau * residual + skip) / sqrt(1 + tau**2)`, and pass the gradient to both unscaled.

    Args:
        residual: The output of the branch.
        skip: The second result of `residual_split`.
        tau: The weight of the branch, against 1 for the skip connection.

    Returns:
        The weighted sum, shaped like `residual`. Both inputs get the gradient that arrives, and `tau` gets
            none.

    Raises:
        ValueError: If `residual` and `skip` differ in shape.
    """
    check_same_shape("residual", residual, "skip", skip)
    length = _hypotenuse(tau)
    return scale_fwd(residual, tau / length) + scale_fwd(skip, 1 / length)
