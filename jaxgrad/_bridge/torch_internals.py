"""All that jaxgrad reads of torch without a public way to it. Look here first when a new torch comes out."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxgrad._bridge.tensors import require

if TYPE_CHECKING:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:

    def __getattr__(name: str) -> Any:
        # torch is optional, so the class is imported when it is first asked for.
        if name == "TorchDispatchMode":
            return require("torch.utils._python_dispatch").TorchDispatchMode
        raise AttributeError(name)


# Schedulers


def scheduler_parts(scheduler: Any) -> list[Any]:
    """The schedulers inside a `SequentialLR` or a `ChainedScheduler`. Any other has none."""
    return list(getattr(scheduler, "_schedulers", ()))


def handovers(scheduler: Any) -> list[int]:
    """The steps at which a `SequentialLR` goes on to its next part."""
    return list(getattr(scheduler, "_milestones", ()))


def last_rates(scheduler: Any) -> list[Any] | None:
    """`get_last_lr()`, or None where that would raise."""
    return getattr(scheduler, "_last_lr", None)


def set_last_rates(scheduler: Any, rates: list[float]) -> None:
    scheduler._last_lr = rates


def cyclic_scale_fn(scheduler: Any) -> Any:
    return scheduler._scale_fn_custom


def swa_anneal_strategy(scheduler: Any) -> Any:
    return scheduler._anneal_strategy


class OneCycleShape(NamedTuple):
    pct_start: float
    anneal_strategy: Any
    three_phase: bool


def one_cycle_shape(scheduler: Any) -> OneCycleShape:
    phases = scheduler._schedule_phases
    pct_start = (phases[0]["end_step"] + 1) / scheduler.total_steps
    return OneCycleShape(pct_start, scheduler._anneal_func_type, len(phases) == 3)


# Hooks and modules


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    module = require("torch.optim.optimizer")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def skips_overflows_itself(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a loss scaler calls `step` even after an overflow, as it does for a fused optimizer."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def loads_in_its_own_way(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` does more for this module than to copy tensors."""
    plain = require().nn.Module
    methods = ("_load_from_state_dict", "set_extra_state")
    is_overridden = any(getattr(type(module), name) is not getattr(plain, name) for name in methods)
    return is_overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its plain attributes, its buffers and its parameters."""
    return [vars(module), module._buffers, module._parameters]


def module_versions(state_dict: Any) -> Any:
    """What `load_state_dict` reads to tell an old file from a new one."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def enable_backend(name: str, is_enabled: bool) -> None:
    """`torch.backends.<name>.enabled = ...`, which raises once torch's own test helpers are imported."""
    getattr(require()._C, f"_set_{name}_enabled")(is_enabled)


# CUDA graphs


def is_capturing() -> bool:
    """Whether this thread's operations go into a CUDA graph, and do not run yet."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def is_building_cuda_graph() -> bool:
    """Whether it is capturing, or `torch.compile` is in the run by which it prepares a capture."""
    if is_capturing():
        return True
    graphs = sys.modules.get("torch._inductor.cudagraph_trees")
    if graphs is None or not sys.modules["torch"].cuda.is_initialized():
        return False
    return any(frame.f_globals is vars(graphs) for frame, _ in traceback.walk_stack(None))


# Operators, as a dispatch mode sees them


def is_higher_order(operator: Any) -> bool:
    """Whether it takes functions, as `cond` and `flex_attention` do. Such an operator has no schema."""
    return not hasattr(operator, "_schema")


def leave_mode(mode: Any) -> None:
    """Leave a dispatch mode, unless that has been done."""
    if require("torch.utils._python_dispatch")._get_current_dispatch_mode() is mode:
        mode.__exit__(None, None, None)


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(argument_names(operator), args, strict=False)) | kwargs


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in _arguments(operator)]


def written_names(operator: Any) -> list[str]:
    """The arguments that the operator declares to write to."""
    return [a.name for a in _arguments(operator) if a.alias_info and a.alias_info.is_write]


def _arguments(operator: Any) -> list[Any]:
    return [] if is_higher_order(operator) else operator._schema.arguments


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()


def decomposition(operator: Any) -> Any:
    """A function that computes the operator with simpler ones, or None."""
    return require("torch._decomp").decomposition_table.get(operator)


ENGINE = "_engine_run_backward"
"""The Python function that a backward pass runs under."""


def count_of_nodes() -> int:
    """How many this thread has made. They are numbered in that order."""
    return require()._C._autograd._get_sequence_nr()


def running_node() -> int | None:
    """The number of the node whose backward pass is under way."""
    node = require()._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def notes_of_running_node() -> dict[str, Any]:
    """Return the `metadata` of that node."""
    return require()._C._current_autograd_node().metadata
