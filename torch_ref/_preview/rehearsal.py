"""The preview of any optimizer: its own `step()`, hooks and all, run on copies and then taken back."""

import contextlib
import inspect
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_ref._internals import step_hooks
from torch_ref._preview.copies import Copies, map_tensors, tensors_in
from torch_ref._preview.tracking import TrackedCopies
from torch_ref._preview.undo import objects_undone, random_states_undone
from torch_ref.ops._core import wide

KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


@contextlib.contextmanager
def guarded(optimizer: Optimizer, copies: Copies) -> Iterator[None]:
    """Keep the optimizer's own memory out of reach of compiled code, which sees no copies."""
    params = parameters(optimizer)
    owned = tensors_in((params, [p.grad for p in params], list(optimizer.state.values())))
    originals = [(x, x.data, copies.decoy(x)) for x in owned if x.layout == torch.strided]
    try:
        for x, _, decoy in originals:
            x.data = decoy
        yield
    finally:
        for x, data, _ in originals:
            x.data = data


def roots_of(optimizer: Optimizer) -> list[object]:
    """Return the Python objects through which a step can change anything."""
    return [optimizer, inspect.unwrap(type(optimizer).step), *step_hooks(optimizer)]


def run_step(optimizer: Optimizer, copies: Copies) -> None:
    with torch.compiler.set_stance("force_eager"), copies:
        optimizer.step()


def stepped(optimizer: Optimizer, copies: Copies) -> list[Tensor]:
    """Return the parameters after a step, which is then undone."""
    params = parameters(optimizer)
    with random_states_undone(), objects_undone(*roots_of(optimizer)), guarded(optimizer, copies):
        adapt_options(optimizer, copies)
        run_step(optimizer, copies)
    return [copies.copy_of(p) for p in params]


def adapt_options(optimizer: Optimizer, copies: Copies) -> None:
    for group in optimizer.param_groups:
        for key, value in group.items():
            if key in KERNEL_CHOICES and isinstance(copies, TrackedCopies):
                group[key] = False  # Only the plain kernel is made of operations that autograd knows.
            elif key != "params" and any(x.requires_grad for x in tensors_in(value)):
                # torch refuses a number that needs a gradient as `alpha=`, before any mode is asked.
                group[key] = map_tensors(lambda x: copies.handle(copies.copy_of(x)), value)


def check_needs_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        kind = type(optimizer).__name__
        raise NotImplementedError(f"{kind} needs a closure, so its step does not follow from the gradients")


def check_same_step(old: Tensor, exact: Tensor, tracked: Tensor) -> None:
    """The tracked step may round otherwise. Any more than that, or NaN, means that it missed something."""
    finite = exact.isfinite()
    moved = wide(exact - old)[finite].norm()
    size = wide(exact)[finite].norm()
    gap = wide(tracked.detach() - exact)[finite].norm()
    if not gap <= 1e-3 * moved + 4 * torch.finfo(old.dtype).eps * size:
        raise NotImplementedError("a part of its step runs where autograd cannot follow")


def cannot_differentiate(optimizer: Optimizer, error: Exception, advice: str = "") -> NotImplementedError:
    kind = type(optimizer).__name__
    return NotImplementedError(f"{kind}'s step cannot be differentiated exactly: {error}.{advice}")


def _with_derivatives(optimizer: Optimizer, params: list[Tensor], exact: list[Tensor]) -> list[Tensor]:
    changes = []
    for p, value, tracked in zip(params, exact, stepped(optimizer, TrackedCopies()), strict=True):
        check_same_step(p.detach(), value, tracked)
        change = value - p.detach()
        # The value is that of the real step, and only the derivative is the tracked one's.
        slope = tracked - p
        changes.append(torch.where(slope.isfinite(), change + (slope - slope.detach()), change))
    return changes


def rehearse(optimizer: Optimizer, detach: bool) -> list[Tensor]:
    kind = type(optimizer).__name__
    params = parameters(optimizer)
    check_needs_no_closure(optimizer)
    after = stepped(optimizer, Copies())
    for i, (p, value) in enumerate(zip(params, after, strict=True)):
        if p.grad is None and not torch.allclose(p, value, rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"{kind} would change its parameter number {i}, which has no gradient and so no place in the "
                "result: give it a gradient of zeros, if that leaves the step the same"
            )
    if detach or not torch.is_grad_enabled():
        changes = [value - p.detach() for p, value in zip(params, after, strict=True)]
    else:
        try:
            changes = _with_derivatives(optimizer, params, after)
        except Exception as error:  # The same step has just run, so it is autograd that cannot follow.
            raise cannot_differentiate(optimizer, error, " A detached preview works.") from error
    return [change for p, change in zip(params, changes, strict=True) if p.grad is not None]
