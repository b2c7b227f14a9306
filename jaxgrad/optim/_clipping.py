"""Gradient clipping as `torch.nn.utils` does it, as transformations to chain before an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental.sparse import BCOO
from jax.typing import ArrayLike

from jaxgrad._checks import NON_NEGATIVE, POSITIVE, check_scalar
from jaxgrad._mesh_axes import AxisNames, require_axis_name, split_over
from jaxgrad._numerics import clipping_factor, is_half, narrow_value, rescale, standard_promotion, total_norm
from jaxgrad._params import Params


def _coalesced(flat: Params) -> tuple[list[Any], list[Array]]:
    """The gradients with duplicate indices summed, and their values."""
    grads = [g.sum_duplicates(nse=g.nse) if isinstance(g, BCOO) else g for g in flat.leaves]
    return grads, [g.data if isinstance(g, BCOO) else g for g in grads]


def _counted(values: list[Array], flags: list[Any]) -> list[Array]:
    pairs = zip(values, flags, strict=True)
    return [g if flag is True else jnp.where(flag, g, 0) for g, flag in pairs if flag is not False]


def _shards(name: str, grads: list[Array], axis_name: Any) -> list[AxisNames]:
    require_axis_name(name, grads, axis_name)
    return [split_over(grad, axis_name) for grad in grads]


def _rounded_norm(grads: list[Array], norm_type: Any, shards: list[AxisNames]) -> tuple[Array, Any]:
    """Return the norm as torch takes it of gradients in half precision, and the dtype that it has there.

    torch rounds each gradient's norm to that gradient's dtype, and then takes the norm of those.
    """
    norms = []
    for grad, axes in zip(grads, shards, strict=True):
        norms.append(narrow_value(total_norm([grad], norm_type, [axes]), jnp.finfo(grad.dtype).dtype))
    dtype = jnp.finfo(jnp.result_type(*grads)).dtype
    return narrow_value(total_norm([jnp.stack(norms)], norm_type), dtype), dtype


def _factor(grads: list[Array], max_norm: Any, norm_type: Any, shards: list[AxisNames]) -> Array:
    if not any(is_half(grad.dtype) for grad in grads):
        return clipping_factor(grads, max_norm, norm_type, shards)
    norm, dtype = _rounded_norm(grads, norm_type, shards)
    # torch divides a number by a tensor by way of the tensor's reciprocal.
    reciprocal = narrow_value(1 / narrow_value(norm + 1e-6, dtype), dtype)
    factor = narrow_value(jnp.asarray(max_norm, norm.dtype) * reciprocal, dtype)
    return jnp.where(factor > 1, 1, factor)


@standard_promotion
def grad_norm(
    grads: optax.Updates, norm_type: ArrayLike = 2.0, *, active: Any = None, axis_name: Any = None
) -> Array:
    """The norm that `torch.nn.utils.clip_grad_norm_` returns and `clip_grad_norm` acts on.

    Gradients that are None, or not `active`, do not count. `norm_type` may be `inf`. The result is float32 or
    wider, and holds torch's rounded value if the gradients are in half precision.

    Args:
        grads: A pytree of gradients.
        norm_type: The order of the norm.
        active: A tree of booleans that says which of them count, as in `update`.
        axis_name: As in `clip_grad_norm`.

    Returns:
        A scalar in float32 or wider.

    Examples:
        >>> float(optim.grad_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0]), "c": None}))
        5.0
    """
    POSITIVE.check("norm_type", norm_type)
    check_scalar("norm_type", norm_type)
    flat = Params(grads, "grads")
    counted = _counted(_coalesced(flat)[1], flat.flags(active))
    shards = _shards("grad_norm", counted, axis_name)
    if any(is_half(grad.dtype) for grad in counted):
        return _rounded_norm(counted, norm_type.real, shards)[0]
    return total_norm(counted, norm_type.real, shards)


def _stateless(
    edit: Callable[[Params, list[Array], Any], list[Array]],
) -> optax.GradientTransformationExtraArgs:
    """A transformation that edits the gradients' values: for a sparse one, the stored ones."""

    @standard_promotion
    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: Any = None,
        *,
        active: Any = None,
        **ignored: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        flat = Params(updates, "grads")
        grads, values = _coalesced(flat)
        values = edit(flat, values, active)
        edited = [
            BCOO((value, g.indices), shape=g.shape) if isinstance(g, BCOO) else value
            for g, value in zip(grads, values, strict=True)
        ]
        return flat.treedef.unflatten(edited), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def clip_grad_norm(
    max_norm: ArrayLike, norm_type: ArrayLike = 2.0, *, axis_name: Any = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_norm_`: multiply all gradients by `min(1, max_norm / (norm + 1e-6))`.

    Gradients that are None, or not `active`, do not count towards the norm. `norm_type` may be `inf`.

    Args:
        max_norm: The largest norm that the gradients may have together.
        norm_type: The order of the norm.
        axis_name: Inside `shard_map`, the mesh axis, or several, that the gradients are shards along. The
            norm is then that of the whole arrays, and a leaf that is the same on all devices counts once.
            Under `pmap` or `check_vma=False` JAX cannot tell those apart, so all are taken for shards.
            Leave it out after a `pmean`, where each device has the whole gradients. If their types show that
            they differ between devices, it has to be given, and `()` asks for each device's own norm.

    Returns:
        A transformation without state, to chain before the optimizer. The gradients keep their dtypes.

    Examples:
        >>> tx = optim.clip_grad_norm(1.0)
        >>> clipped, _ = tx.update(jnp.array([3.0, 4.0]), tx.init(None))
        >>> [round(g, 5) for g in clipped.tolist()]
        [0.6, 0.8]
    """
    NON_NEGATIVE.check("max_norm", max_norm)
    check_scalar("max_norm", max_norm)
    POSITIVE.check("norm_type", norm_type)
    check_scalar("norm_type", norm_type)

    def edit(flat: Params, grads: list[Array], active: Any) -> list[Array]:
        counted = _counted(grads, flat.flags(active))
        shards = _shards("clip_grad_norm", counted, axis_name)
        factor = _factor(counted, jnp.real(max_norm), norm_type.real, shards)
        return [rescale(g, factor) for g in grads]

    return _stateless(edit)


def clip_grad_value(clip_value: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_value_`: clamp every element to `[-clip_value, clip_value]`.

    Args:
        clip_value: The largest magnitude of an element.

    Returns:
        A transformation without state, to chain before the optimizer. It refuses complex gradients, as torch
            does.

    Examples:
        >>> tx = optim.clip_grad_value(1.0)
        >>> tx.update(jnp.array([-3.0, 0.5]), tx.init(None))[0].tolist()
        [-1.0, 0.5]
    """
    NON_NEGATIVE.check("clip_value", clip_value)
    check_scalar("clip_value", clip_value)

    def edit(flat: Params, grads: list[Array], active: Any) -> list[Array]:
        for i, g in enumerate(grads):
            if jnp.iscomplexobj(g):
                raise TypeError(
                    f"clip_grad_value takes no complex gradients, but {flat.where(i)} is {g.dtype}"
                )
        return [
            jnp.clip(g, -jnp.asarray(clip_value, g.dtype), jnp.asarray(clip_value, g.dtype)) for g in grads
        ]

    return _stateless(edit)
