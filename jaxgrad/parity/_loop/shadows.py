"""Repeating and tracing in float64 a loop that is running for real. This module imports torch.

Such a loop cannot be run again, so the run that measures the noise goes beside the plain one. And the loop
must not be disturbed: it gets the real result of every operation, also of `.item()`.
"""

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.tensors import shared_tensor, to_numpy, to_tensor
from jaxgrad.parity._float64.inputs import moved
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, is_inexact, tensors_in
from jaxgrad.parity._float64.shadows import Operation, Perturbation, Shadows, widened_copy
from jaxgrad.parity._judge.measured import Scalars
from jaxgrad.parity._judge.numbers import DtypeUse, epsilon
from jaxgrad.parity._judge.tolerances import Measuring
from jaxgrad.parity._memory import is_fatal
from jaxgrad.parity._modules import ModuleTracker

PLAIN = 0
PERTURBED = 1
# A cast to one of these always rounds on purpose. Whether one to half precision does shows only afterwards.
_BELOW_HALF = frozenset(
    np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith("float8")
)


class LoopShadows(Shadows):
    """The two float64 runs of a loop.

    Attributes:
        modules: Says whether the loop is inside its model.
        is_stepping: Whether it is inside an optimizer's step.
        lost: Why the float64 run had to be given up, or empty.
        failure: The error, if that was for a lack of memory or of disk space, or since a device failed.
    """

    def __init__(self, room: float, modules: ModuleTracker) -> None:
        super().__init__(
            [Perturbation(), Perturbation(nudge=Measuring.NUDGE, perturb_constants=True)], _BELOW_HALF, room
        )
        self.failure: Exception | None = None
        self.modules = modules
        self.is_stepping = False
        self.lost = ""
        self._of_the_model = WeakIdKeyDictionary()
        """The memory that depends on the model. All other memory is data."""
        self._leak = 0.0
        """The largest share by which a number that was read with `.item()` differs in float64."""
        self._innocent: set[float] = set()
        """The Python numbers that operations were given before any such leak."""

    def begin(self, weights: Iterable[torch.Tensor]) -> None:
        """Start the float64 run from these. What the loop has done so far was only preparation."""
        self.fallback_reason = ""
        self.use = DtypeUse()
        self.scalars = Scalars()
        self.adopt_all(weights)

    def adopt_all(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            # A frozen weight has no float64 copy of its own. The port has the same one, bit for bit.
            is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
            is_lazy = is_frozen and tensor.numel() >= Measuring.LAZY_SIZE
            self.adopt(tensor, is_nudged=not is_lazy, lazily=is_lazy)
            self._mark(tensor)

    def stop(self) -> None:
        self.is_paused = True
        self.forget()

    def nudge_anew(self, weights: Iterable[torch.Tensor]) -> None:
        """Put the perturbed run beside the plain one, so that it measures the noise of one step."""
        for tensor in weights:
            if is_inexact(tensor.dtype) and not self.is_untouched(tensor):
                self.write(tensor, PERTURBED, shared_tensor(moved(self.read(tensor), Measuring.NUDGE)))

    def level_noise(self, grad: torch.Tensor) -> None:
        """Give each element of a gradient at least the typical error of all.

        One perturbed run can underestimate an element's noise. An optimizer scales up the smallest elements,
        where that may be tiny by luck.
        """
        if not is_dense(grad) or grad.is_complex():
            return
        self.make_room([grad])
        plain = self.copy_of(grad, PLAIN)
        constant_error = (self.copy_of(grad, PERTURBED) - plain).abs_().nan_to_num_(0, 0)
        typical = constant_error.norm() / math.sqrt(grad.numel() or 1)
        if grad.ndim == 2 and plain.any():
            # A whole row can be faint, as that of an unlikely token is, and then its noise is faint too.
            rows = plain.norm(dim=1, keepdim=True) * math.sqrt(len(plain)) / plain.norm()
            typical = typical * (rows / Measuring.FAINT_ROW).nan_to_num_(1).clamp_(max=1)
        self.write(
            grad, PERTURBED, constant_error.clamp_(min=typical).masked_fill_(plain == 0, 0).add_(plain)
        )

    def set_stepping(self, is_stepping: bool) -> None:
        """Numbers that the loop has read do not reach into an optimizer's step, nor out of it."""
        self.is_stepping = is_stepping
        self._leak = 0.0

    # Data

    def _memory(self, tensor: torch.Tensor) -> object:
        return tensor.untyped_storage() if is_dense(tensor) else tensor

    def _mark(self, tensor: torch.Tensor) -> None:
        self._of_the_model[self._memory(tensor)] = True

    def take_as_data(self, tensors: list[torch.Tensor]) -> None:
        """Copy the model's arguments to float64 now, before they could pass for its own constants."""
        for tensor in tensors:
            self.copy_of(tensor, PLAIN)

    def constants(self, memory: torch.Tensor) -> list[torch.Tensor]:
        if self.modules.is_inside or self.is_stepping:
            return super().constants(memory)
        # The port is given the same data, bit for bit. It may also have it as a constant with more digits.
        values = to_numpy(memory)
        constant_error = Measuring.CONSTANT_ROUNDING * epsilon(np.promote_types(values.dtype, np.float32))
        return [widened_copy(memory), to_tensor(moved(values, constant_error)).to(memory.device)]

    def _sort(self, operation: Operation) -> None:
        """Note whether an operation belongs to the model, or only prepares its data.

        The port may be given data as the loop has prepared it, or prepare it itself. So the plain run uses
        the loop's rounded data, and the perturbed run computes it again.
        """
        reads_the_model = any(self._memory(x) in self._of_the_model for x in operation.inputs)
        if self.modules.is_inside or self.is_stepping or reads_the_model:
            for tensor in operation.changed:
                self._mark(tensor)
            return
        for tensor in operation.changed:
            if is_dense(tensor) and not operation.operator.is_allocation:
                self.copy_of(tensor, PLAIN).copy_(tensor)

    # Numbers that pass through Python

    def item(self, real: Any, exact: Any) -> Any:
        if isinstance(real, float) and real and math.isfinite(real - exact):
            self._leak = max(self._leak, abs(exact / real - 1))
        return real

    def widened(self, argument: Any, run: int) -> Any:
        if not isinstance(argument, float) or run == PLAIN:
            return super().widened(argument, run)
        is_written_out = float(f"{argument:.{Measuring.INPUT_DIGITS}g}") == argument
        if not self._leak or is_written_out:
            self._innocent.add(argument)
        # Any other may have been computed from a real number, in place of the float64 run's.
        return argument if argument in self._innocent else argument * (1 + self._leak)

    # Whatever happens to the float64 run, the real run goes on

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if self.lost or not all(map(has_values, tensors_in((args, kwargs)))):
            return operator.func(*args, **kwargs)
        return super().handle(operator, args, kwargs)

    def repeat(self, operation: Operation, result: Any, widened: list[Any] | None) -> Any:
        if self.lost or not all(map(has_values, operation.outputs)):
            return result
        if operation.operator.func.namespace not in ("aten", "higher_order"):
            widened = None  # It may do more than compute, as a collective does.
        try:
            super().repeat(operation, result, widened)
            self._sort(operation)
        except Exception as error:
            self.give_up(error, operation.operator.name)
        return result

    def _widened_arguments(self, operation: Operation, args: Any, kwargs: Any) -> list[Any] | None:
        try:
            return super()._widened_arguments(operation, args, kwargs)
        except Exception as error:
            self.give_up(error, operation.operator.name)
            return None

    def give_up(self, error: Exception, where: str) -> None:
        self.lost = f"torch's float64 run has failed in {where}"
        self.failure = error.with_traceback(None) if is_fatal(error) else None
        self.on_operation = None
        self.forget()


def has_values(tensor: torch.Tensor) -> bool:
    """A tensor on the meta device has none, and a subclass keeps its own, perhaps in other tensors."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and not tensor.is_meta


def begins_backward(operator: Operator, args: Any) -> bool:
    """Return whether this makes the cotangent of a loss, which is how `loss.backward()` begins."""
    return operator.name == "ones_like" and args[0].requires_grad and args[0].numel() == 1
