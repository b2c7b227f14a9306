"""All that torch_ref uses of torch without a public way to it. Look here first when a new torch comes out."""

import importlib

import torch
from torch.optim import Optimizer

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcmul = torch._foreach_addcmul
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_lerp = torch._foreach_lerp
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_sqrt = torch._foreach_sqrt


def step_hooks(optimizer: Optimizer) -> list[object]:
    """The optimizer's own, and those of all optimizers."""
    module = importlib.import_module("torch.optim.optimizer")
    tables = [
        # A third-party optimizer may never have called `Optimizer.__init__`.
        getattr(optimizer, "_optimizer_step_pre_hooks", {}),
        getattr(optimizer, "_optimizer_step_post_hooks", {}),
        module._global_optimizer_pre_hooks,
        module._global_optimizer_post_hooks,
    ]
    return [hook for table in tables for hook in table.values()]


def gathers_its_own_state(cls: type) -> bool:
    """Whether the class replaces the method in which torch's optimizers collect their tensors."""
    return "_init_group" in vars(cls)
