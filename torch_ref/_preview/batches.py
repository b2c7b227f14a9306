"""Reading a `torch.optim` optimizer without changing it, in batches that one foreach call can handle."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ref._internals import gathers_its_own_state, step_hooks
from torch_ref._preview.foreach import Tensors
from torch_ref._preview.rehearsal import rehearse

# On a CPU, a batch of more elements than this would push its temporaries out of the cache.
_CPU_BATCH = 1 << 16


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


class Batch:
    """Parameters of one group, device and dtype with equal step counts. Complex ones look real."""

    def __init__(self, group: dict[str, Any], params: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.group = group
        self._states = states
        self.params = Tensors(map(_as_real, params))
        self.raw_grads = Tensors(_as_real(p.grad.to_dense()) for p in params if p.grad is not None)
        self.sparse_grads = [p.grad for p in params if p.grad is not None and p.grad.is_sparse]
        self.step = float(states[0].get("step", 0)) + 1

    def has(self, name: str) -> bool:
        return self._states[0].get(name) is not None

    def state(self, name: str, initial: Tensor | float = 0.0) -> Tensors:
        if self.has(name):
            return Tensors(_as_real(state[name]) for state in self._states)
        return self.params.map(lambda p: (p.new_zeros(()) + initial).expand_as(p))

    def grads(self, *, decay: bool = True) -> Tensors:
        """The gradients after `maximize` and coupled weight decay."""
        grads = self.raw_grads * -1.0 if self.group["maximize"] else self.raw_grads
        if decay and is_used(self.group["weight_decay"]):
            grads = grads.add_scaled(self.params, self.group["weight_decay"])
        return grads


def is_used(number: Tensor | float) -> bool:
    """Whether a term with this coefficient matters, for the value or for a derivative."""
    return (isinstance(number, Tensor) and number.requires_grad) or bool(number != 0)


def _batches(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Iterator[list[Tensor]]:
    open_batches: dict[Any, tuple[list[Tensor], int]] = {}
    for p in group["params"]:
        if p.grad is None:
            continue
        state = optimizer.state.get(p, {})  # Indexing would insert an entry.
        key = (
            p.device,
            p.dtype,
            float(state.get("step", 0)),
            state.get("momentum_buffer") is None,
            not state,
        )
        batch, size = open_batches.pop(key, ([], 0))
        batch.append(p)
        size += p.numel()
        if p.is_cpu and size >= _CPU_BATCH:
            yield batch
        else:
            open_batches[key] = batch, size
    yield from (batch for batch, _ in open_batches.values())


def _is_torchs_wrapper(step: Any, original: Any) -> bool:
    """torch's hooks and schedulers wrap `step` without changing it. Anyone else's wrapper may."""
    innermost = inspect.unwrap(original)
    while (step := getattr(step, "__func__", step)) is not innermost:
        module = getattr(step, "__globals__", {}).get("__name__", "")
        if not module.startswith("torch.") or not hasattr(step, "__wrapped__"):
            return False
        step = step.__wrapped__
    return True


def steps_as(optimizer: torch.optim.Optimizer, expected: type[torch.optim.Optimizer]) -> bool:
    """Whether neither a subclass, nor the instance, nor a hook has changed what `step` does."""
    # `AdamW` inherits its step, and torch wraps that again for each class.
    ancestors = type(optimizer).__mro__
    for cls in ancestors[: ancestors.index(expected)]:
        if gathers_its_own_state(cls) or not _is_torchs_wrapper(
            inspect.getattr_static(cls, "step"), expected.step
        ):
            return False
    own_step = vars(optimizer).get("step", expected.step)
    return _is_torchs_wrapper(own_step, expected.step) and not step_hooks(optimizer)


def preview(
    optimizer: torch.optim.Optimizer,
    expected: type[torch.optim.Optimizer],
    rule: Callable[[Batch], Tensors],
    detach: bool,
    *,
    sparse: bool = False,
    always: bool = False,
) -> list[Tensor]:
    """Run `rule` on every parameter that has a gradient, and return the results in the groups' order.

    Where `rule` is not what the optimizer does, its own step is rehearsed instead, unless `always` is set.
    """
    if not isinstance(optimizer, expected):
        raise TypeError(
            f"optimizer must be a torch.optim.{expected.__name__}, got {type(optimizer).__name__}"
        )
    if not always and not steps_as(optimizer, expected):
        return rehearse(optimizer, detach)
    changes = []
    with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
        for g, group in enumerate(optimizer.param_groups):
            for i, p in enumerate(group["params"]):
                if p.grad is not None and p.grad.is_sparse and (not sparse or group.get("weight_decay")):
                    raise ValueError(
                        f"param_groups[{g}]['params'][{i}] has a sparse gradient, which {expected.__name__} "
                        f"does not take{' with weight_decay' * sparse}"
                    )
            options = {k: v.reshape(()) if isinstance(v, Tensor) else v for k, v in group.items()}
            found = {}
            for params in _batches(optimizer, group):
                batch = Batch(options, params, [optimizer.state.get(p, {}) for p in params])
                for p, change in zip(params, rule(batch).items, strict=True):
                    found[id(p)] = torch.complex(*change.unbind(-1)) if p.is_complex() else change
            changes += [found[id(p)] for p in group["params"] if p.grad is not None]
    return changes
