"""torch's classification losses and its embedding: the functions that look things up by integers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad import ops
from jaxgrad._checks import FRACTION, check_choice, concrete, is_number
from jaxgrad._numerics import is_inexact, sharded_like, standard_promotion, widen, working_dtype
from jaxgrad.nn._sharding import keeping_shards, spec_with_features, spec_without
from jaxgrad.nn._windows import check_floats

Reduction = Literal["none", "mean", "sum"]


def _checked_integers(name: str, indices: Array, count: int, ignored: int | None = None) -> Array:
    """A traced index cannot be checked. One that is out of range then gives NaN."""
    is_known = not isinstance(indices, jax.core.Tracer) and getattr(indices, "is_fully_addressable", True)
    known = concrete(indices) if is_known else None
    indices = jnp.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {indices.dtype}")
    if known is not None and (wrong := known[((known < 0) | (known >= count)) & (known != ignored)]).size:
        raise IndexError(f"{name} has {wrong[0]}, which is not in the range 0 to {count - 1}")
    return _widened(indices)


def _widened(indices: Array) -> Array:
    """A small dtype could not hold the number of classes, or `ignore_index`."""
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 or indices.dtype.kind == "u" else indices


def _nan_if_out_of_range(values: Array, indices: Array, count: int) -> Array:
    """Spoil what was read with clipped `indices`, and also its gradient unless the caller masks it out."""
    indices = _widened(indices)
    is_valid = sharded_like(jnp.broadcast_to((indices >= 0) & (indices < count), values.shape), values)
    # A factor of NaN would spoil the cotangent 0 of masked padding too. In the backward pass, these factors
    # make any other cotangent infinite, and the difference then makes that NaN.
    misread = jnp.where(is_valid, 0, values)
    spoiled = misread - misread
    huge = jnp.where(is_valid, 0, jnp.finfo(values.dtype).max).astype(values.dtype)
    for _ in range(4):
        spoiled *= huge
    return jnp.where(is_valid, values, spoiled + jnp.nan)


def at_labels(scores: Array, labels: Array) -> Array:
    """Each row's score for its label, on an axis of length 1. A label out of range gives NaN."""
    pick = functools.partial(jnp.take_along_axis, axis=-1, mode="clip", wrap_negative_indices=False)
    labels = labels[..., None]
    picked = keeping_shards(pick, spec_without(scores, [scores.ndim - 1]), scores, labels)
    return _nan_if_out_of_range(picked, labels, scores.shape[-1])


def rows_of(weight: Array, ids: Array, padding_idx: int | None) -> Array:
    """NaN for an index out of range, in the gradient too. The row at `padding_idx` gets no gradient."""

    def looked_up(weight: Array, ids: Array) -> Array:
        if not is_inexact(weight):
            return weight.at[ids].get(mode="fill", wrap_negative_indices=False)
        rows = weight.at[ids].get(mode="clip", wrap_negative_indices=False)
        return _nan_if_out_of_range(rows, ids[..., None], len(weight))

    # Each row's gradient is a sum over its uses, which would stall in half precision.
    spec = spec_with_features(spec_without(ids, ()), weight)
    rows = keeping_shards(looked_up, spec, widen(weight) if is_inexact(weight) else weight, ids)
    rows = rows.astype(weight.dtype)
    if padding_idx is None:
        return rows
    return jnp.where((ids == padding_idx % len(weight))[..., None], jax.lax.stop_gradient(rows), rows)


@standard_promotion
def embedding(
    ids: Array, weight: Array, padding_idx: int | None = None, *, scale_grad_by_freq: bool = False
) -> Array:
    """`torch.nn.functional.embedding`.

    Args:
        ids: Integer indices of rows, in any shape.
        weight: The table, of shape (rows, features).
        padding_idx: A row that gets no gradient. It is looked up like any other, and is not set to zero.
        scale_grad_by_freq: Divide each row's gradient by how often `ids` has it.

    Returns:
        The rows, of shape (*ids.shape, features), in the dtype of `weight`. A row's gradient is the sum over
            its uses, taken in float32 or wider.

    Raises:
        IndexError: If an index is out of range. Under `jit` that cannot be raised, and both the result and
            the gradient of `weight` have NaN instead.

    Examples:
        >>> def total(weight):
        ...     return jaxgrad.nn.functional.embedding(jnp.array([0, 1, 1]), weight, padding_idx=0).sum()
        >>> jax.grad(total)(jnp.ones((2, 1))).ravel().tolist()
        [0.0, 2.0]
    """
    weight = jnp.asarray(weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must have 2 axes, got shape {weight.shape}")
    count = len(weight)
    ids = _checked_integers("ids", ids, count)
    if padding_idx is not None and not -count <= padding_idx < count:
        raise ValueError(f"padding_idx must be one of the {count} rows of weight, got {padding_idx}")
    rows = rows_of(weight, ids, padding_idx)
    if not scale_grad_by_freq:
        return rows

    def frequencies(ids: Array) -> Array:
        return jnp.zeros(count, jnp.int32).at[ids].add(1)[ids]

    times = keeping_shards(frequencies, spec_without(ids, ()), ids).astype(working_dtype(rows.dtype))
    return ops.scaled_gradient(rows, 1 / times[..., None], forward_mode=True)


def _checked_scores(
    name: str, scores: Array, weight: Array | None, reduction: Reduction
) -> tuple[Array, Array | None]:
    scores = jnp.asarray(scores)
    check_floats(name, scores)
    check_choice("reduction", reduction, get_args(Reduction))
    if not scores.ndim:
        raise ValueError(f"{name} must have the classes on its last axis, but it is a scalar")
    if weight is None:
        return scores, None
    if np.shape(weight) != scores.shape[-1:]:
        raise ValueError(
            f"weight must have one number for each of the {scores.shape[-1]} classes, got shape "
            f"{np.shape(weight)}"
        )
    return scores, sharded_like(jnp.asarray(weight, working_dtype(scores.dtype)), scores)


def _checked_labels(name: str, scores: Array, target: Array, ignore_index: int) -> Array:
    if np.shape(target) != scores.shape[:-1]:
        raise ValueError(
            f"target must have the shape {scores.shape[:-1]}, since {name} has shape {scores.shape} with the "
            f"classes last, got {np.shape(target)}"
        )
    return _checked_integers("target", target, scores.shape[-1], ignore_index)


def _reduced(losses: Array, total_weight: Array | int, reduction: Reduction) -> Array:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    # With nothing to average, torch gives NaN with a gradient of zero.
    is_empty = total_weight == 0
    return jnp.where(is_empty, jnp.nan, losses.sum() / jnp.where(is_empty, 1, total_weight))


def _by_labels(
    scores: Array,
    normalized: Callable[[Array], Array],
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: Reduction,
    smoothing: float,
) -> Array:
    """`normalized` turns scores into log-probabilities. Unless smoothing needs all, it gets one a row."""
    counts = labels != ignore_index
    labels = jnp.where(counts, labels, 0)  # An ignored label may be out of range, and must spoil nothing.
    picked = at_labels(scores, labels)
    shares = counts.astype(scores.dtype)
    if weight is not None:
        shares = jnp.where(counts, rows_of(weight[:, None], labels, None)[..., 0], 0)
    losses = -shares * jnp.where(counts, normalized(picked)[..., 0], 0)
    if not is_number(smoothing) or smoothing:
        weighted = normalized(scores) if weight is None else weight * normalized(scores)
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(-1)
    return _reduced(jnp.where(counts, losses, 0), shares.sum(), reduction)


@standard_promotion
def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Array:
    """`torch.nn.functional.nll_loss`, with the classes last.

    Args:
        x: Log-probabilities, of shape (..., classes).
        target: Integer labels, of shape (...).
        weight: A factor for each class.
        ignore_index: A label that adds nothing to the loss or its gradient.
        reduction: "none", "sum", or "mean", which divides by the weights of the labels that count. If none
            does, the mean is NaN with a gradient of zero, as in torch.

    Returns:
        A scalar in the dtype of `x`, or with `reduction="none"` one loss for each label. Only the entry of
            `x` at each label gets a gradient.

    Raises:
        IndexError: If a label is out of range and is not `ignore_index`. Under `jit` that cannot be raised,
            and both the loss and its gradient have NaN instead.
    """
    x, weight = _checked_scores("x", x, weight, reduction)
    labels = _checked_labels("x", x, target, ignore_index)
    return _by_labels(widen(x), jnp.asarray, labels, weight, ignore_index, reduction, 0).astype(x.dtype)


@standard_promotion
def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """torch's `cross_entropy`, with the classes last.

    Args:
        logits: The scores, of shape (..., classes).
        target: Integer labels of shape (...), or probabilities that are shaped like `logits`.
        weight: A factor for each class.
        ignore_index: A label that adds nothing to the loss or its gradient, whatever its logits are.
        reduction: "none", "sum" or "mean". For labels, the mean divides by the weights of those that count.
            If none does, it is NaN with a gradient of zero, as in torch. For probabilities it divides by the
            rows.
        label_smoothing: The share of each target that is spread over all classes.

    Returns:
        A scalar in the dtype of `logits`, or with `reduction="none"` one loss for each row. Probabilities of
            a wider dtype widen it, and get a gradient too.

    Raises:
        IndexError: If a label is out of range and is not `ignore_index`. Under `jit` that cannot be raised,
            and both the loss and its gradient have NaN instead.
        ValueError: If the shape of `target` or `weight` does not fit `logits`.

    Examples:
        >>> loss = jaxgrad.nn.functional.cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]))
        >>> round(float(loss), 4)
        1.3863
    """
    logits, weight = _checked_scores("logits", logits, weight, reduction)
    FRACTION.check("label_smoothing", label_smoothing)
    if not jnp.issubdtype(jnp.result_type(target), jnp.floating):
        labels = _checked_labels("logits", logits, target, ignore_index)
        scores = widen(logits)
        # Whatever an ignored row holds, no gradient reaches it. This costs nothing in the forward pass.
        scores = jnp.where((labels == ignore_index)[..., None], jax.lax.stop_gradient(scores), scores)
        largest = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
        log_total = jnp.log(jnp.exp(scores - largest).sum(-1, keepdims=True))
        loss = _by_labels(
            scores,
            lambda x: x - largest - log_total,
            labels,
            weight,
            ignore_index,
            reduction,
            label_smoothing,
        )
        return loss.astype(logits.dtype)
    if np.shape(target) != logits.shape:
        raise ValueError(
            f"target has floats, so it must be probabilities of shape {logits.shape}, got {np.shape(target)}"
        )
    if ignore_index >= 0:
        raise ValueError("ignore_index is for integer labels, but target has probabilities")
    target = jnp.asarray(target)
    shares = (1 - label_smoothing) * widen(target) + label_smoothing / logits.shape[-1]
    if weight is not None:
        shares *= weight
    losses = -jnp.sum(shares * jax.nn.log_softmax(widen(logits)), -1)
    return _reduced(losses, losses.size, reduction).astype(jnp.promote_types(logits.dtype, target.dtype))
