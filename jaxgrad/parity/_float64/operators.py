"""What a float64 run has to know of torch's operators. This module imports torch."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jaxgrad._bridge.torch_internals import (
    TorchDispatchMode,
    argument_names,
    is_building_cuda_graph,
    is_higher_order,
    leave_mode,
    named_arguments,
    written_names,
)
from jaxgrad.parity._pipeline import undone_by

_CASTS = ("_to_copy", "copy_", "_foreach_copy_")
_MOVES = (*_CASTS, "clone", "_unsafe_view", "cat", "stack", "index", "zeros_like")
# Kernels take these only in float32, whatever the weights are: a fused step's counts, and a loss scaler's
# numbers.
_FLOAT32_ARGUMENTS = ("state_steps", "grad_scale", "found_inf", "inv_scale")
# Batch norm writes to these without declaring it.
_STATISTICS = ("running_mean", "running_var")
_VENDOR_RNNS = ("_cudnn_rnn", "miopen_rnn")
# In these arguments, a backward pass of cuDNN's gets the bytes that its forward pass has left for it.
_WORKSPACES = ("reserve", "reserveSpace")
# These compute with a Python number in float32, also beside a tensor in half precision.
_ARITHMETIC = ("add", "sub", "mul", "div")

Args = Sequence[Any]
Kwargs = dict[str, Any]
"""The arguments of an operator: tensors, lists of them, and settings of any type."""


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def map_arguments(fn: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(map_arguments(fn, child) for child in tree)
    if type(tree) is dict:
        return {key: map_arguments(fn, child) for key, child in tree.items()}
    return fn(tree)


def leaves_of(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if not isinstance(tree, list | tuple):
        return [tree] if isinstance(tree, kind) else []
    return [leaf for child in tree for leaf in leaves_of(child, kind)]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return leaves_of(tree, torch.Tensor)


@dataclasses.dataclass(frozen=True)
class Operator:
    """The facts about one of torch's operators, which are worked out once."""

    func: Any
    name: str
    is_view: bool = False
    may_draw: bool = False

    @staticmethod
    @functools.cache
    def of(func: Any) -> "Operator":
        if is_higher_order(func):
            return Operator(func, func.name())
        name = func.overloadpacket.__name__
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        return Operator(func, name, is_view, torch.Tag.nondeterministic_seeded in func.tags)

    @property
    def is_cast(self) -> bool:
        return self.name in _CASTS

    @property
    def is_move(self) -> bool:
        """It does no arithmetic."""
        return self.name in _MOVES

    @property
    def keeps_numbers(self) -> bool:
        """It does not round a Python number to half precision."""
        return self.name.rstrip("_") in _ARITHMETIC

    @property
    def is_allocation(self) -> bool:
        return "empty" in self.name

    @property
    def is_bookkeeping(self) -> bool:
        """Its real result is exact, and has to be the float64 run's too."""
        return self.name.startswith("_amp_update_scale")

    def draws_unseen(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether it draws from a state of its own, and so moves no generator, as cuDNN's RNN does."""
        if self.name not in _VENDOR_RNNS:
            return False
        given = named_arguments(self.func, args, kwargs)
        return bool(given["train"] and given["dropout"] > 0 and given["num_layers"] > 1)

    def is_workspace(self, result: torch.Tensor) -> bool:
        """Return whether this result is bytes for the backward pass, whose size depends on the dtype."""
        return self.name.lstrip("_").startswith(("cudnn", "miopen")) and result.dtype == torch.uint8

    def workspaces(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        """Return the arguments that are such bytes."""
        if not self.name.lstrip("_").startswith(("cudnn", "miopen")):
            return []
        return self._named(_WORKSPACES, args, kwargs)

    def takes_lists(self, args: Args) -> bool:
        """Return whether it does the same to each tensor of some lists, as a fused step does."""
        is_listwise = self.name.startswith(("_foreach_", "_amp_foreach_", "_fused_ad", "_fused_sgd"))
        if not is_listwise or not isinstance(args[0], list | tuple) or len(args[0]) < 2:
            return False
        return all(x.numel() == 1 for x in args if torch.is_tensor(x))

    @functools.cached_property
    def _written(self) -> list[str]:
        return written_names(self.func) + [name for name in argument_names(self.func) if name in _STATISTICS]

    def written(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return self._named(self._written, args, kwargs)

    def only_in_float32(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        if not self.name.startswith(("_fused", "_amp")):
            return []
        return self._named(_FLOAT32_ARGUMENTS, args, kwargs)

    def _named(self, names: Sequence[str], args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        if not names:
            return []
        given = named_arguments(self.func, args, kwargs)
        return tensors_in([given.get(name) for name in names])

    def reads_values(self, kwargs: Kwargs) -> bool:
        """Return whether its result depends on what its first argument holds, and not only on its shape."""
        takes_only_the_form = self.name.endswith("_like") or self.name.startswith("new_")
        return not (takes_only_the_form or kwargs.get("beta") == 0)

    def in_float64(
        self, args: Args, kwargs: Kwargs, real_inputs: list[torch.Tensor], real_outputs: list[torch.Tensor]
    ) -> Any:
        """Return the operation on arguments that have been widened."""
        args = list(args)
        if self.name in ("_softmax", "_log_softmax"):
            args[2] = False  # half_to_float
        elif self.name == "_fused_rms_norm" and named_arguments(self.func, args, kwargs).get("eps") is None:
            args[3:] = [torch.finfo(torch.promote_types(real_inputs[0].dtype, torch.float32)).eps]
        elif self.name.startswith("_scaled_dot_product") and args[0].device.type != "cpu":
            return plain_attention(named_arguments(self.func, args, kwargs), real_outputs)
        elif self.name == "_grouped_mm":
            return grouped_product(named_arguments(self.func, args, kwargs))
        elif self.name.startswith("_fused") and torch.is_tensor(kwargs.get("lr")):
            # CUDA's fused steps take a tensor for the learning rate only in float32.
            return self.func.overloadpacket.default(*args, **kwargs | {"lr": kwargs["lr"].item()})
        if _has_floats(real_outputs) and not _has_floats(real_inputs):
            return self._with_wide_result(args, kwargs, wide_dtype(real_outputs[0].dtype))
        return self.func(*args, **kwargs)

    def _with_wide_result(self, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
        """Without a float input, the result would take the default dtype, which is a global setting."""
        if "dtype" in argument_names(self.func) and "dtype" not in named_arguments(self.func, args, {}):
            return self.func(*args, **kwargs | {"dtype": dtype})
        return self.func(*map_arguments(lambda x: x.double() if torch.is_tensor(x) else x, args), **kwargs)


def _has_floats(tensors: list[torch.Tensor]) -> bool:
    return any(is_inexact(x.dtype) for x in tensors)


def one_by_one(args: Args) -> Iterator[list[Any]]:
    """Yield the arguments of an operator that `takes_lists`, with one entry in each list."""
    for i in range(len(args[0])):
        yield [x[i : i + 1] if isinstance(x, list | tuple) else x for x in args]


def grouped_product(given: Kwargs) -> torch.Tensor:
    """Return what transformers' experts multiply with, forward and backward. It has no float64."""
    a = given["self"]
    b = given["mat2"]
    ends = given["offs"].tolist()
    groups = [slice(start, stop) for start, stop in itertools.pairwise([0, *ends])]
    if b.ndim == 2 == a.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(len(a), b.shape[-1])
    for group, matrix in zip(groups, b, strict=True):
        result[group] = a[group] @ matrix
    return result


def plain_attention(given: Kwargs, real_outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return what a fused attention kernel or its backward pass returns. On a GPU those have no float64."""
    if given.get("dropout_p"):
        raise NotImplementedError("The kernel does not show which weights it has dropped.")
    query = given["query"]
    sharing = query.shape[-3] // given["key"].shape[-3]  # So many query heads have one key head.
    key = given["key"].repeat_interleave(sharing, -3)
    value = given["value"].repeat_interleave(sharing, -3)
    scale = given.get("scale")
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = scale * query @ key.mT
    for mask in tensors_in([given.get("attn_mask"), given.get("attn_bias")]):
        scores = scores + mask
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf(), 0)  # A query that sees nothing gives zeros.
    grad = given.get("grad_out", given.get("grad_out_"))
    if grad is None:
        # The other results are for the backward pass, which does without them here.
        return [weights @ value, *(y.to(wide_dtype(y.dtype), copy=True) for y in real_outputs[1:])]
    by_weights = grad @ value.mT
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
    by_key = (scale * by_scores.mT @ query).unflatten(-3, (-1, sharing)).sum(-3)
    by_value = (weights.mT @ grad).unflatten(-3, (-1, sharing)).sum(-3)
    return [scale * by_scores @ key, by_key, by_value, by_scores][: len(real_outputs)]


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that ordinary code survives: it lets `torch.compile` work, and follows `torch.cond`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enter the mode, and leave it even if the check is interrupted in doing so."""
        with undone_by(lambda: leave_mode(self)):
            self.__enter__()
            yield

    def handle(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_building_cuda_graph():
            # A graph allows no copy to the host, and no stray tensor in its memory. It counts as one kernel.
            return func(*args, **kwargs or {})
        operator = Operator.of(func)
        if operator.name != "cond":
            return self.handle(operator, args, kwargs or {})
        condition, if_true, if_false, operands = args
        with self:  # torch has left the mode to call this method.
            branch = if_true if condition else if_false
            return branch(*operands)
