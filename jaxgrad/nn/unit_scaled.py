"""The functions of the unit-scaling package (Blake et al. 2023, 2024), enough for a transformer.

Each multiplies its output and its gradients by constants, so that all start near unit variance if its inputs
do. Kernels have Flax's layout, (in, out). All work in forward mode.

`constraint` says which one factor stands for both the output and the input's gradient, which keeps that
gradient a true one. With None each gets its own. That is safe only where no other path goes around the op.

`batch_size` is the number of rows that share a parameter: batch times sequence length. By default it is read
from the input's shape. Under `vmap` or `shard_map` that is the shape of one slice. If the slices share a
parameter and its gradient is summed over them, that gradient raises a `ValueError` unless `batch_size` counts
the rows of all slices. Slices that have their own weights, or take their own gradients, need nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxgrad import ops
from jaxgrad._checks import BELOW_ONE, FRACTION, NON_NEGATIVE, POSITIVE, check_choice, check_count
from jaxgrad._numerics import sharded_like, standard_promotion, widen
from jaxgrad.nn._losses import at_labels, rows_of
from jaxgrad.nn._mup import learning_rates, transformer_residual_scaling_rule
from jaxgrad.nn._scales import Constraint, backward, between, constrained, forward, rows, shared_by_rows
from jaxgrad.nn._sharding import project

__all__ = [
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "learning_rates",
    "linear",
    "linear_readout",
    "matmul",
    "mse_loss",
    "residual_add",
    "residual_apply",
    "residual_split",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "silu_glu",
    "softmax",
    "transformer_residual_scaling_rule",
]
# The factors that a ReLU needs on its output and on its gradient. A linear function of slope 1/2 needs 2.
_RELU_OUTPUT, _RELU_GRADIENT = math.sqrt(2 / (1 - 1 / math.pi)), math.sqrt(2)


def _sharpness(mult: float, knee: float) -> float:
    """From 0 for a small `mult` to 1 for a large one. It is a half where `mult**2` equals `knee`."""
    POSITIVE.check("mult", mult)
    return mult**2 / (mult**2 + knee)


def _gate(x: Array, mult: float) -> Array:
    return x * jax.nn.sigmoid(x * mult)


def gelu(
    x: Array,
    mult: float = 1.0,
    constraint: Constraint = "to_output_scale",
    approximate: Literal["none", "tanh"] = "none",
) -> Array:
    """`gelu(x * mult) / mult`. As in torch, and unlike `jax.nn.gelu`, it is the exact one by default.

    Args:
        x: The input.
        mult: A factor on the input of the nonlinearity.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        approximate: "none" for the exact function, or "tanh".

    Returns:
        The activations times a constant, in the shape and dtype of `x`. The gradient is the true one unless
            `constraint` is None.
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    share = _sharpness(mult, 0.25)
    out, back = constrained(constraint, between(2, _RELU_OUTPUT, share), between(2, _RELU_GRADIENT, share))
    return forward(jax.nn.gelu(backward(x, back) * mult, approximate == "tanh") / mult, out)


def silu(x: Array, mult: float = 1.0, constraint: Constraint = "to_output_scale") -> Array:
    """`x * sigmoid(x * mult)`.

    Args:
        x: The input.
        mult: A factor on the input of the nonlinearity.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.

    Returns:
        The activations times a constant, in the shape and dtype of `x`. The gradient is the true one unless
            `constraint` is None.
    """
    out = between(2, _RELU_OUTPUT, _sharpness(mult, 0.25))
    out, back = constrained(constraint, out, between(2, _RELU_GRADIENT, _sharpness(mult, 1)))
    return forward(_gate(backward(x, back), mult), out)


@standard_promotion
def silu_glu(x: Array, gate: Array, mult: float = 1.0) -> Array:
    """`x * gate * sigmoid(gate * mult)`.

    Args:
        x: The input.
        gate: The input of the SiLU, shaped like `x`.
        mult: A factor on the input of the nonlinearity.

    Returns:
        The product times a constant, shaped like `x`. Both inputs get their true gradients.
    """
    factor = between(2, _RELU_GRADIENT, _sharpness(mult, 1))
    return forward(backward(x, factor) * _gate(backward(gate, factor), mult), factor)


def softmax(
    x: Array, axis: int = -1, *, constraint: Constraint = "to_output_scale", mult: float = 1.0
) -> Array:
    """`softmax(x * mult)`.

    Args:
        x: The input.
        axis: The axis that sums to 1.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        mult: A factor on the input of the nonlinearity.

    Returns:
        The probabilities times a constant, so that they do not sum to 1, in the shape and dtype of `x`. The
            gradient is the true one unless `constraint` is None.
    """
    size, share = x.shape[axis], _sharpness(mult, 4)
    wanted = (between(n, math.sqrt(n), share) for n in (size, size / mult))
    out, back = constrained(constraint, *wanted)
    return forward(jax.nn.softmax(widen(backward(x, back)) * mult, axis).astype(x.dtype), out)


def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Array | None = None) -> Array:
    """Dropout times `sqrt(1 - p)`. As in the original, that factor also acts in evaluation.

    Args:
        x: The input.
        p: The share of the elements to drop.
        training: Whether to drop any.
        key: A PRNG key for the mask.

    Returns:
        An array in the shape and dtype of `x`. In training it has 0 for the dropped elements and
            `x / sqrt(1 - p)` for the others. The gradient is the true one.

    Raises:
        ValueError: If there is something to drop and no `key`.
    """
    BELOW_ONE.check("p", p)
    if training and p:
        if key is None:
            raise ValueError("dropout needs a key while training")
        x = jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)
    return x * math.sqrt(1 - p)


@standard_promotion
def matmul(left: Array, right: Array, constraint: Constraint = "to_output_scale") -> Array:
    """`left @ right`. `constraint` also takes "to_left_grad_scale" and "to_right_grad_scale".

    Args:
        left: The left matrix.
        right: The right matrix.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.

    Returns:
        The product, of shape (..., rows of left, columns of right). By default it is divided by the root of
            the inner size. The gradients are the true ones unless `constraint` is None.

    Raises:
        ValueError: If an input has fewer than two axes.
    """
    if min(left.ndim, right.ndim) < 2:
        raise ValueError(f"left and right must be matrices, got the shapes {left.shape} and {right.shape}")
    sizes = left.shape[-1], right.shape[-1], left.shape[-2]
    out, to_left, to_right = constrained(constraint, *(size**-0.5 for size in sizes))
    return forward(backward(left, to_left) @ backward(right, to_right), out)


@standard_promotion
def linear(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    constraint: Constraint = "to_output_scale",
    scale_power: tuple[float, float, float] = (0.5, 0.5, 0.5),
    *,
    batch_size: int | None = None,
) -> Array:
    """`x @ kernel + bias`.

    The output, the gradient of `x` and the gradients of the parameters want to be divided by the fan-in, the
    fan-out and `batch_size`, each to its `scale_power`.

    Args:
        x: The input.
        kernel: The weights, as (in, out).
        bias: Is added to the result, or None.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        scale_power: The three powers: for the output, the gradient of `x`, and those of the parameters.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        An array of shape (..., out). By default it is divided by the root of the fan-in, `x` gets its true
            gradient, and the parameters get that of the plain layer over the root of the number of rows.

    Raises:
        ValueError: When a parameter's gradient is summed over a `vmap` or `shard_map` without `batch_size`,
            or if `batch_size` is less than the input's own rows.

    Examples:
        >>> jaxgrad.nn.unit_scaled.linear(jnp.ones((1, 4)), jnp.ones((4, 1))).tolist()
        [[2.0]]
    """
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(f"kernel must be (in, out) for x of shape {x.shape}, but has shape {kernel.shape}")
    sizes = *kernel.shape, rows(batch_size, x.shape[:-1])
    out, back, to_params = (size**-power for size, power in zip(sizes, scale_power, strict=True))
    out, back = constrained(constraint, out, back)
    y = project(backward(x, back), shared_by_rows(kernel, to_params, x, batch_size))
    if bias is not None:
        y = y + sharded_like(shared_by_rows(bias, to_params, x, batch_size), y)
    return forward(y, out)


def linear_readout(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    constraint: Constraint = None,
    *,
    batch_size: int | None = None,
) -> Array:
    """The last layer of a model: `linear`, with its output divided by the whole fan-in.

    Args:
        x: The input.
        kernel: The weights, as (in, out).
        bias: Is added to the result, or None.
        constraint: The factor that the output and the input's gradient share, such as "to_output_scale". None
            gives each its own.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        `(x @ kernel + bias) / fan_in`, of shape (..., out). By default the gradient of `x` is that of the
            plain layer over the root of the fan-out, and the parameters' are over the root of the number of
            rows.

    Raises:
        ValueError: When a parameter's gradient is summed over a `vmap` or `shard_map` without `batch_size`,
            or if `batch_size` is less than the input's own rows.
    """
    return linear(x, kernel, bias, constraint, (1.0, 0.5, 0.5), batch_size=batch_size)


def embedding(
    indices: Array, weight: Array, padding_idx: int | None = None, *, batch_size: int | None = None
) -> Array:
    """Rows of `weight`. That at `padding_idx` gets no gradient.

    Args:
        indices: Integer indices of rows.
        weight: The table, with one row for each index.
        padding_idx: The index whose row gets no gradient.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        The unscaled rows, of shape (*indices.shape, features), in the dtype of `weight`. The gradient of
            `weight` is multiplied by `sqrt(len(weight) / batch_size)`. An index out of range gives NaN in
            both.

    Raises:
        ValueError: When a parameter's gradient is summed over a `vmap` or `shard_map` without `batch_size`,
            or if `batch_size` is less than the input's own rows.
    """
    indices = jnp.asarray(indices)
    weight = shared_by_rows(
        weight, math.sqrt(len(weight) / rows(batch_size, indices.shape)), indices, batch_size
    )
    return rows_of(weight, indices, padding_idx)


@standard_promotion
def _normalized(
    x: Array,
    shape: int | Sequence[int],
    weight: Array | None,
    bias: Array | None,
    eps: float,
    batch_size: int | None,
    *,
    centered: bool,
) -> Array:
    NON_NEGATIVE.check("eps", eps)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}, which is not how the shape of x ends: {x.shape}")
    axes, factor = tuple(range(-len(shape), 0)), rows(batch_size, x.shape[: -len(shape)]) ** -0.5
    y = widen(x)
    if centered:
        y = y - y.mean(axes, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.mean(y * y, axes, keepdims=True) + eps)
    if weight is not None:
        y = y * sharded_like(shared_by_rows(weight, factor, x, batch_size), y)
    if bias is not None:
        y = y + sharded_like(shared_by_rows(bias, factor, x, batch_size), y)
    return y.astype(x.dtype)


def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    batch_size: int | None = None,
) -> Array:
    """Layer normalization over the last axes, which have `normalized_shape`.

    Args:
        x: The input.
        normalized_shape: The shape of the last axes, which are normalized together.
        weight: A factor on the result, or None.
        bias: Is added to the result, or None.
        eps: Is added under the root.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        The normalized values, in the shape and dtype of `x`, which gets its true gradient. The parameters'
            gradients are divided by the root of the number of rows.

    Raises:
        ValueError: When a parameter's gradient is summed over a `vmap` or `shard_map` without `batch_size`,
            or if `batch_size` is less than the input's own rows.
    """
    return _normalized(x, normalized_shape, weight, bias, eps, batch_size, centered=True)


def rms_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array | None = None,
    eps: float = 1e-5,
    *,
    batch_size: int | None = None,
) -> Array:
    """`x` over its root mean square on the last axes, which have `normalized_shape`.

    Args:
        x: The input.
        normalized_shape: The shape of the last axes, which are normalized together.
        weight: A factor on the result, or None.
        eps: Is added under the root.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        The normalized values, in the shape and dtype of `x`, which gets its true gradient. The parameters'
            gradients are divided by the root of the number of rows.

    Raises:
        ValueError: When a parameter's gradient is summed over a `vmap` or `shard_map` without `batch_size`,
            or if `batch_size` is less than the input's own rows.
    """
    return _normalized(x, normalized_shape, weight, None, eps, batch_size, centered=False)


@standard_promotion
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    mult: float = 1.0,
    *,
    dropout_key: Array | None = None,
) -> Array:
    """Attention in torch's layout, (..., heads, length, features), with logits `mult * q @ k / features`.

    A boolean `attn_mask` says where a query may look, and any other is added to the logits. A query that may
    look nowhere gives zeros.

    Args:
        query: The queries.
        key: The keys.
        value: The values.
        attn_mask: Booleans that say where a query may look, or numbers to add to the logits.
        dropout_p: The share of the elements to drop.
        is_causal: A query may not look at later positions.
        mult: A factor on the input of the nonlinearity.
        dropout_key: A PRNG key for the mask.

    Returns:
        The attended values times a constant, of shape (..., heads, queries, features of value), in the dtype
            of `value`. `query`, `key` and `value` get their true gradients.

    Raises:
        ValueError: If `dropout_p` is not 0 and there is no `dropout_key`.
    """
    BELOW_ONE.check("dropout_p", dropout_p)
    if dropout_p and dropout_key is None:
        raise ValueError("dropout_p needs a dropout_key")
    length, features = value.shape[-2:]
    # Flat attention averages the values, which shrinks them. Sharp attention picks one.
    # A single value is not averaged with any other, so causality changes nothing for it.
    flat = math.sqrt((math.log(length) if is_causal and length > 1 else 1) / length)
    factor = math.sqrt(1 - dropout_p) / between(flat, 1, _sharpness(mult, 4 * features))
    query, key, value = (backward(x, factor) for x in (query, key, value))
    logits = widen(query @ key.mT) * (mult / features)
    if attn_mask is not None and attn_mask.dtype == bool:
        logits = jnp.where(attn_mask, logits, -jnp.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    if is_causal:
        logits = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), logits, -jnp.inf)
    is_blind = jnp.isneginf(logits).all(-1, keepdims=True)
    weights = jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, logits)))
    if dropout_p:
        weights = dropout(weights, dropout_p, key=dropout_key) / math.sqrt(1 - dropout_p)
    return forward(weights.astype(value.dtype) @ value, factor)


@standard_promotion
def cross_entropy(
    logits: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
    label_smoothing: float = 0.0,
    mult: float = 1.0,
    batch_size: int | None = None,
) -> Array:
    """Of `logits * mult`, with the classes on the last axis, for integer labels or for probabilities.

    The gradient is that of the sum, whatever `reduction` is. As in the original, "mean" divides by all rows,
    ignored ones too. With `batch_size`, the slices' results add up to the mean.

    Args:
        logits: The scores, with the classes on the last axis.
        target: Integer labels, or probabilities shaped like `logits`.
        ignore_index: A label whose rows add nothing.
        reduction: Whether to take the "mean" or the "sum" of the losses.
        label_smoothing: The share of each target that is spread over all classes.
        mult: A factor on the input of the nonlinearity.
        batch_size: The number of rows in all slices of a `vmap` or `shard_map`. None counts the input's.

    Returns:
        A scalar in float32 or wider. The gradient of `logits` is multiplied by `classes / sqrt(classes - 1)`,
            and not by `mult`. A label out of range gives NaN in both the loss and the gradient.

    Raises:
        ValueError: If the shape of `target` does not fit `logits`, or there are fewer than two classes.
    """
    check_choice("reduction", reduction, ("mean", "sum"))
    FRACTION.check("label_smoothing", label_smoothing)
    classes, target = logits.shape[-1], jnp.asarray(target)
    check_count("the number of classes", classes, 2)
    is_label = jnp.issubdtype(target.dtype, jnp.integer)
    expected = logits.shape[:-1] if is_label else logits.shape
    if target.shape != expected:
        raise ValueError(f"target of {target.dtype} must have the shape {expected}, got {target.shape}")
    scores = jax.nn.log_softmax(widen(forward(backward(logits, classes / math.sqrt(classes - 1)), mult)))
    if is_label:
        losses = -at_labels(scores, jnp.where(target == ignore_index, 0, target))[..., 0]
    else:
        losses = -(scores * target).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * scores.mean(-1)
    total = jnp.where(target == ignore_index, 0, losses).sum() if is_label else losses.sum()
    return forward(total, 1 / rows(batch_size, logits.shape[:-1])) if reduction == "mean" else total


@standard_promotion
def mse_loss(x: Array, target: Array, *, reduction: Literal["mean", "sum"] = "mean") -> Array:
    """The squared error. The gradient is that of the sum over `sqrt(8)`, whatever `reduction` is.

    Args:
        x: The input.
        target: The values to reach, shaped like `x`.
        reduction: Whether to take the "mean" or the "sum" of the losses.

    Returns:
        A scalar in float32 or wider. The gradient of `x` is `(x - target) / sqrt(2)`, and that of `target` is
            its negative.

    Raises:
        ValueError: If the two differ in shape.
    """
    check_choice("reduction", reduction, ("mean", "sum"))
    if x.shape != target.shape:
        raise ValueError(f"target has shape {target.shape}, but x has shape {x.shape}")
    total = jnp.sum(widen(backward(x - target, 8**-0.5)) ** 2)
    return forward(total, 1 / max(x.size, 1)) if reduction == "mean" else total


def residual_split(x: Array, tau: float = 1.0) -> tuple[Array, Array]:
    """`jaxgrad.residual_split`.

    Args:
        x: The input.
        tau: The weight of the branch, against 1 for the skip connection.

    Returns:
        The pair `(residual, skip)`, each with the values and dtypes of `x`. The gradient of `x` is
            `(tau * g_residual + g_skip) / sqrt(1 + tau**2)`.
    """
    return ops.residual_split(x, tau, forward_mode=True)


def residual_add(residual: Array, skip: Array, tau: float = 1.0) -> Array:
    """`jaxgrad.residual_add`.

    Args:
        residual: The output of the branch.
        skip: The second result of `residual_split`.
        tau: The weight of the branch, against 1 for the skip connection.

    Returns:
        `(tau * residual + skip) / sqrt(1 + tau**2)`. Both inputs get the gradient that arrives, unscaled.
    """
    return ops.residual_add(residual, skip, tau, forward_mode=True)


def residual_apply(fn: Callable[[Array], Array], x: Array, tau: float = 1.0) -> Array:
    """`(tau * fn(x) + x) / sqrt(1 + tau**2)`, with gradients of unit scale inside `fn`.

    Args:
        fn: The branch.
        x: The input.
        tau: The weight of the branch, against 1 for the skip connection.

    Returns:
        The block's output, shaped like `x`, which gets its true gradient. The gradients of what `fn` closes
            over lack the branch's weight, `tau / sqrt(1 + tau**2)`.
    """
    residual, skip = residual_split(x, tau)
    return residual_add(fn(residual), skip, tau)
