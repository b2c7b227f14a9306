"""The step that a torch optimizer would take next, not taken.

Each function returns one change per parameter that has a gradient, in the order of the parameter groups, and
alters nothing. With `detach_dp=False` the changes are differentiable in the gradients, the parameters, the
state and any hyperparameter that is a tensor.
"""

from __future__ import annotations

import torch
from torch import Tensor, optim

from torch_ref._preview.batches import Batch, is_used, preview
from torch_ref._preview.foreach import Tensors
from torch_ref._preview.rehearsal import rehearse
from torch_ref.ops._core import clamp


def _sgd(batch: Batch) -> Tensors:
    group, grads = batch.group, batch.grads()
    if is_used(group["momentum"]):
        buffer = grads
        if batch.has("momentum_buffer"):
            buffer = (batch.state("momentum_buffer") * group["momentum"]).add_scaled(
                grads, 1 - group["dampening"] if group["momentum"] != 0 else 1.0
            )
        grads = grads.add_scaled(buffer, group["momentum"]) if group["nesterov"] else buffer
    return grads * -group["lr"]


def sgd_step(optimizer: optim.SGD, detach_dp: bool = True) -> list[Tensor]:
    """The next step of an `SGD`.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        detach_dp: Make the result a constant. If False, it is differentiable.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.
    """
    return preview(optimizer, optim.SGD, _sgd, detach_dp, sparse=True)


def adam_step(optimizer: optim.Adam, detach_dp: bool = True, legacy: bool = False) -> list[Tensor]:
    """The next step of an `Adam` or `AdamW`.

    `legacy=True` gives hypnettorch's formula instead, which adds `eps` before the bias correction and
    ignores weight decay and `maximize`.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        detach_dp: Make the result a constant. If False, it is differentiable.
        legacy: Use hypnettorch's formula in place of torch's.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.
    """

    def rule(batch: Batch) -> Tensors:
        group, (beta1, beta2) = batch.group, batch.group["betas"]
        decoupled = group["decoupled_weight_decay"]
        grads = batch.raw_grads if legacy else batch.grads(decay=not decoupled)
        mean = batch.state("exp_avg").lerp(grads, 1 - beta1)
        square = (batch.state("exp_avg_sq") * beta2).add_square(grads, 1 - beta2)
        if group["amsgrad"]:
            square = square.maximum(batch.state("max_exp_avg_sq"))
        root = (1 - beta2**batch.step) ** 0.5
        eps = group["eps"] if legacy else group["eps"] * root
        change = mean.divide_by_root(square, eps, -group["lr"] * root / (1 - beta1**batch.step))
        if decoupled and not legacy and is_used(group["weight_decay"]):
            change = change.add_scaled(batch.params, -group["lr"] * group["weight_decay"])
        return change

    return preview(optimizer, optim.Adam, rule, detach_dp, always=legacy)


def _sparse_adam(batch: Batch) -> Tensors:
    """Autograd cannot follow the sparse constructors in torch's own step."""
    if len(batch.sparse_grads) < len(batch.params.items):
        raise ValueError("SparseAdam takes only sparse gradients")
    group, (beta1, beta2), grads = batch.group, batch.group["betas"], batch.grads(decay=False)
    mean = batch.state("exp_avg").lerp(grads, 1 - beta1)
    square = (batch.state("exp_avg_sq") * beta2).add_square(grads, 1 - beta2)
    rate = group["lr"] * (1 - beta2**batch.step) ** 0.5 / (1 - beta1**batch.step)

    def where_stored(change: Tensor, grad: Tensor) -> Tensor:
        stored = torch.zeros_like(change, dtype=torch.bool)
        stored[tuple(grad.detach().coalesce().indices())] = True
        return torch.where(stored, change, 0)

    return mean.divide_by_root(square, group["eps"], -rate).map(where_stored, Tensors(batch.sparse_grads))


def _rmsprop(batch: Batch) -> Tensors:
    group, grads = batch.group, batch.grads()
    variance = (batch.state("square_avg") * group["alpha"]).add_square(grads, 1 - group["alpha"])
    if group["centered"]:
        variance = variance.add_square(batch.state("grad_avg").lerp(grads, 1 - group["alpha"]), -1.0)
    change = grads.divide_by_root(variance, group["eps"], -group["lr"])
    if is_used(group["momentum"]):
        change = change.add_scaled(batch.state("momentum_buffer"), -group["lr"] * group["momentum"])
    return change


def rmsprop_step(optimizer: optim.RMSprop, detach_dp: bool = True) -> list[Tensor]:
    """The next step of an `RMSprop`.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        detach_dp: Make the result a constant. If False, it is differentiable.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.
    """
    return preview(optimizer, optim.RMSprop, _rmsprop, detach_dp)


def adagrad_step(optimizer: optim.Adagrad, detach_dp: bool = True) -> list[Tensor]:
    """The next step of an `Adagrad`. A sparse gradient gives a dense change.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        detach_dp: Make the result a constant. If False, it is differentiable.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.
    """

    def rule(batch: Batch) -> Tensors:
        group, grads = batch.group, batch.grads()
        total = batch.state("sum", optimizer.defaults["initial_accumulator_value"]).add_square(grads, 1.0)
        rate = group["lr"] / (1 + (batch.step - 1) * group["lr_decay"])
        return grads.divide_by_root(total, group["eps"], -rate)

    return preview(optimizer, optim.Adagrad, rule, detach_dp, sparse=True)


def _rprop(batch: Batch) -> Tensors:
    group, grads = batch.group, batch.grads(decay=False)
    smallest, largest = group["step_sizes"]

    def change(grad: Tensor, previous: Tensor, size: Tensor) -> Tensor:
        # An element whose gradient flipped does not move, so its shrunken size is not needed.
        agreement = grad * previous
        size = clamp(torch.where(agreement > 0, size * group["etas"][1], size), smallest, largest)
        return -grad.masked_fill(agreement < 0, 0).sign() * size

    return grads.map(change, batch.state("prev"), batch.state("step_size", group["lr"]))


def rprop_step(optimizer: optim.Rprop, detach_dp: bool = True) -> list[Tensor]:
    """The next step of an `Rprop`.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        detach_dp: Make the result a constant. If False, it is differentiable.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.
    """
    return preview(optimizer, optim.Rprop, _rprop, detach_dp)


def calc_delta_theta(
    optimizer: optim.Optimizer,
    use_sgd_change: bool = False,
    lr: Tensor | float | None = None,
    detach_dt: bool = True,
) -> list[Tensor]:
    """The next step of `optimizer`, or `-lr * grad` if `use_sgd_change` is set.

    It takes any optimizer that needs no closure, with its hooks. With `detach_dt=False` it raises
    `NotImplementedError` for one whose step cannot be differentiated exactly.

    Args:
        optimizer: The optimizer, whose parameters have their gradients. It is not changed.
        use_sgd_change: Return `-lr` times the gradients, whatever the optimizer is.
        lr: The rate for `use_sgd_change`.
        detach_dt: Make the result a constant. If False, it is differentiable.

    Returns:
        A list with what would be added to each parameter that has a gradient, in the order of the parameter
            groups.

    Raises:
        TypeError: If `optimizer` is no torch optimizer.
        ValueError: If `use_sgd_change` is set, and `lr` is missing or negative.
        NotImplementedError: If the optimizer needs a closure, or if `detach_dt` is False and its step cannot
            be differentiated exactly.

    Examples:
        >>> p = torch.ones((), requires_grad=True)
        >>> p.grad = torch.tensor(0.5)
        >>> optimizer = torch.optim.AdamW([p], lr=0.1, weight_decay=0.1)
        >>> round(torch_ref.calc_delta_theta(optimizer, use_sgd_change=False)[0].item(), 4)
        -0.11
    """
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    if use_sgd_change:
        if lr is None:
            raise ValueError("use_sgd_change=True needs lr")
        if lr < 0:
            raise ValueError(f"lr must be non-negative, got {lr}")
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach_dt):
            return (Tensors(grad.to_dense() for grad in grads) * -lr).items if grads else []
    if isinstance(optimizer, optim.SGD):
        return sgd_step(optimizer, detach_dt)
    if isinstance(optimizer, optim.Adam):
        return adam_step(optimizer, detach_dt)
    if isinstance(optimizer, optim.RMSprop):
        return rmsprop_step(optimizer, detach_dt)
    if isinstance(optimizer, optim.Adagrad):
        return adagrad_step(optimizer, detach_dt)
    if isinstance(optimizer, optim.Rprop):
        return rprop_step(optimizer, detach_dt)
    if isinstance(optimizer, optim.SparseAdam):
        return preview(optimizer, optim.SparseAdam, _sparse_adam, detach_dt, sparse=True)
    return rehearse(optimizer, detach_dt)
