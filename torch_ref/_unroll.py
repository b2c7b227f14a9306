"""Several steps of a torch optimizer as one differentiable function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from torch_ref._preview.rehearsal import check_needs_no_closure
from torch_ref._preview.run import Run

LossFn = Callable[[Any, Any], Tensor]


class _Loss(nn.Module):
    """`functional_call` swaps a module's tensors only during its `forward`, so the loss has to be one."""

    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        super().__init__()
        self.model = model
        self._loss_fn = lambda batch: loss_fn(model, batch)

    def forward(self, batch: Any) -> Tensor:
        return self._loss_fn(batch)

    def at(
        self, params: dict[str, Tensor], buffers: dict[str, Tensor], batch: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss with these tensors in the model, and the buffers that it leaves."""
        tensors = {f"model.{name}": param for name, param in params.items()}
        for name, buffer in buffers.items():
            # A layer updates its statistics in place, and an earlier step's graph may hold the old ones.
            tensors[f"model.{name}"] = buffer.clone()
        loss = torch.func.functional_call(self, tensors, (batch,))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss_fn must return a scalar tensor, got {found}.")
        return loss.reshape(()), {name: tensors[f"model.{name}"] for name in buffers}


@contextlib.contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Avoid the fused attention and cuDNN's recurrent layers, which have no second derivatives."""
    uses_cudnn = torch.backends.cudnn.enabled
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        torch.backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn


def _trained_names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """Return the names of the model's parameters that the optimizer has, and that get gradients."""
    names = {param: name for name, param in model.named_parameters()}
    trained = []
    for g, group in enumerate(optimizer.param_groups):
        for i, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"The optimizer's param_groups[{g}]['params'][{i}] is no parameter of the model, so "
                    "loss_fn could not see it change. Make it an attribute of the model."
                )
            if param.requires_grad:
                trained.append(names[param])
    return trained


def unroll(
    optimizer: Optimizer,
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterable[Any],
    first_order: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """Take one step of `optimizer` for each batch, on copies that autograd follows.

    This is the counterpart of `jaxgrad.nn.unroll`. The steps are the optimizer's own, with its hooks, and go
    on from its current state. The model and the optimizer are as they were afterwards. Only the random
    generators move on, so that each step and each call has new dropout masks.

    Args:
        optimizer: An optimizer of the model's parameters: any that `calc_delta_theta` can differentiate.
        model: The model.
        loss_fn: `loss_fn(model, batch)` returns a scalar. While it runs, the model has the parameters and
            buffers of the current step.
        batches: An iterable with one batch for each step.
        first_order: Treat each step's gradients as constants, as first-order MAML does.

    Returns:
        `(adapted, losses)`. `adapted` has the parameters and buffers after the last step, by their names, for
            `torch.func.functional_call`. `losses` has the loss before each step. Both are differentiable with
            respect to the model's parameters, the batches, whatever `loss_fn` closes over, and the tensors in
            the optimizer's groups, such as `lr`. torch has no derivative of batch norm's running statistics.

    Raises:
        ValueError: If the optimizer has a parameter that the model does not.
        NotImplementedError: If the optimizer needs a closure, or its step cannot be differentiated exactly.

    Examples:
        >>> model, lr = torch.nn.Linear(1, 1, bias=False), torch.tensor(0.25, requires_grad=True)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr)
        >>> adapted, _ = torch_ref.unroll(optimizer, model, lambda m, x: m(x) ** 2 / 2, torch.ones(2, 1))
        >>> torch.autograd.grad(adapted["weight"].sum(), lr)[0].item()  # of (1 - lr)**2
        -1.5
    """
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    check_needs_no_closure(optimizer)
    trained = _trained_names(optimizer, model)
    originals = dict(model.named_parameters())
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    loss_module = _Loss(model, loss_fn)
    keeps_graph = torch.is_grad_enabled()
    is_second_order = keeps_graph and not first_order
    kernels = _twice_differentiable(model) if is_second_order else contextlib.nullcontext()

    losses = []
    with Run(optimizer) as run, kernels, torch.enable_grad():
        for batch in batches:
            params = {name: run.value_of(param) for name, param in originals.items()}
            loss, buffers = loss_module.at(params, buffers, batch)
            grads = torch.autograd.grad(
                loss,
                [params[name] for name in trained],
                retain_graph=keeps_graph,
                create_graph=is_second_order,
                allow_unused=True,
            )
            run.step({originals[name]: grad for name, grad in zip(trained, grads, strict=True)})
            losses.append(loss)
        adapted = {name: run.value_of(param) for name, param in originals.items()} | buffers

    if not keeps_graph:
        adapted = {name: tensor.detach() for name, tensor in adapted.items()}
    return adapted, torch.stack(losses) if losses else torch.zeros(0)
