"""Several steps of an optimizer, on copies that autograd follows from one step to the next.

`rehearsal.py` previews one step: it runs the optimizer's own `step()` on copies of its tensors, and then
undoes it. Here the undoing waits until the end, so the optimizer keeps its state between the steps in
whatever way it likes. The tensors in that state are only placeholders. `TrackedCopies` knows the real tensor
behind each, which autograd follows.

Each step is taken twice. The first time uses the optimizer's own kernels and is undone at
once. It gives the weights their values, and shows whether the second, tracked one has missed anything.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torch_ref._preview.batches import steps_as
from torch_ref._preview.copies import Copies
from torch_ref._preview.foreach import guarded_sqrt
from torch_ref._preview.rehearsal import (
    KERNEL_CHOICES,
    adapt_options,
    cannot_differentiate,
    check_same_step,
    guarded,
    parameters,
    roots_of,
    run_step,
    stepped,
)
from torch_ref._preview.tracking import TrackedCopies
from torch_ref._preview.undo import objects_undone

# torch leaves out the terms with these factors while they are 0, and with them their derivatives.
_SKIPPED_AT_ZERO = ("weight_decay", "momentum")
_NEGLIGIBLE = 1e-30


class _Snapshot(Copies):
    """Plain copies of what a run has reached."""

    def __init__(self, run: TrackedCopies) -> None:
        super().__init__()
        self._run = run

    def copy(self, x: Tensor) -> Tensor:
        return self._run.copy_of(x).detach().clone()


class Run(contextlib.ExitStack):
    """A context in which `optimizer` takes differentiable steps. On leaving, it is as it was."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._params = parameters(optimizer)
        self._copies = TrackedCopies()
        self._has_stepped = False
        # Autograd cannot follow torch's steps on sparse tensors, so SparseAdam gets a formula. SGD and
        # Adagrad take the same step on a dense gradient.
        self._is_sparse_adam = isinstance(optimizer, SparseAdam) and steps_as(optimizer, SparseAdam)
        self._gets_dense_grads = any(
            isinstance(optimizer, kind) and steps_as(optimizer, kind) for kind in (SGD, Adagrad)
        )

    def __enter__(self) -> Self:
        self.enter_context(objects_undone(*roots_of(self._optimizer)))
        if self._gets_dense_grads:
            for state in self._optimizer.state.values():
                for key, value in state.items():
                    if isinstance(value, Tensor):
                        state[key] = value.to_dense()
        return self

    def value_of(self, param: Tensor) -> Tensor:
        """Return what `param` is at this step, as a tensor that later steps leave alone."""
        return self._copies.copy_of(param).clone()

    def step(self, grads: Mapping[Tensor, Tensor | None]) -> None:
        """Take one step. A parameter that is not in `grads` has no gradient."""
        if self._is_sparse_adam:
            self._step_sparse_adam(grads)
            return
        before = [self.value_of(param).detach() for param in self._params]
        # Copies of the originals keep shared memory shared, which the tracked ones do not.
        snapshot = _Snapshot(self._copies) if self._has_stepped else Copies()
        self._has_stepped = True
        for param in self._params:
            grad = grads.get(param)
            if grad is not None and self._gets_dense_grads:
                grad = grad.to_dense()
            # A step may overwrite its gradient.
            snapshot.set_grad(param, None if grad is None else grad.detach().clone())
            self._copies.set_grad(param, None if grad is None else grad.clone())
        with torch.no_grad():
            exact = stepped(self._optimizer, snapshot)
        try:
            self._tracked_step()
            for param, old, new in zip(self._params, before, exact, strict=True):
                tracked = self._copies.copy_of(param)
                check_same_step(old, new, tracked)
                tracked.detach().copy_(new)  # Only the derivative is the tracked step's.
        except Exception as error:  # The same step has just run, so it is autograd that cannot follow.
            raise cannot_differentiate(self._optimizer, error) from error

    def _tracked_step(self) -> None:
        """Take the step that autograd follows, which needs other options for as long as it runs."""
        groups = self._optimizer.param_groups
        restored = (*KERNEL_CHOICES, *_SKIPPED_AT_ZERO)
        before = [{key: group[key] for key in restored if key in group} for group in groups]
        for group in groups:
            for key in _SKIPPED_AT_ZERO:
                value = group.get(key)
                if isinstance(value, Tensor) and value.requires_grad and not value.any():
                    group[key] = value + _NEGLIGIBLE
        with guarded(self._optimizer, self._copies):
            adapt_options(self._optimizer, self._copies)
            during = [dict(group) for group in groups]
            run_step(self._optimizer, self._copies)
        for group, old, used in zip(groups, before, during, strict=True):
            # An option that the step itself has changed stays so.
            group.update({key: value for key, value in old.items() if group[key] is used[key]})

    def _step_sparse_adam(self, grads: Mapping[Tensor, Tensor | None]) -> None:
        for group in self._optimizer.param_groups:
            for param in group["params"]:
                grad = grads.get(param)
                if grad is not None:
                    weight = self._copies.copy_of(param)
                    change = _sparse_adam_change(group, self._optimizer.state[param], grad)
                    self._copies.assign(param, weight + change)


def _sparse_adam_change(group: dict[str, Any], state: dict[str, Any], grad: Tensor) -> Tensor:
    """Return SparseAdam's step for one parameter, and put new tensors into its `state`."""
    if not grad.is_sparse:
        raise ValueError("SparseAdam takes only sparse gradients.")
    beta1, beta2 = group["betas"]
    dense = -grad.to_dense() if group["maximize"] else grad.to_dense()
    is_stored = torch.zeros_like(dense, dtype=torch.bool)
    is_stored[tuple(grad.detach().coalesce().indices())] = True

    step = state["step"] = state.get("step", 0) + 1
    for key, target, beta in (("exp_avg", dense, beta1), ("exp_avg_sq", dense * dense, beta2)):
        old = state.get(key, torch.zeros_like(dense))
        state[key] = torch.where(is_stored, old + (1 - beta) * (target - old), old)
    rate = group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    change = -rate * state["exp_avg"] / (guarded_sqrt(state["exp_avg_sq"]) + group["eps"])
    return torch.where(is_stored, change, 0)
