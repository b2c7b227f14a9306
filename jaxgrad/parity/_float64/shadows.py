"""Running torch code in float64 without changing it. This module imports torch.

Feeding float64 inputs would not do: the code may cast, close over float32 tensors, or read constants off its
dtype. So it runs as it is, and every operation is repeated on shadows: float64 copies of the tensors' memory.

For `y = x.half().exp()`, torch casts and takes `exp` as always, and the code gets those results. Beside that,
the shadow of `x` is copied without any rounding, and its `exp` in float64 becomes the shadow of `y`. A shadow
belongs to the memory and not to the tensor, so views and operations in place need nothing more.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge.tensors import dtype_of, to_numpy, to_tensor
from jaxgrad._bridge.torch_internals import named_arguments
from jaxgrad.parity._draws.torch_side import Standard, standard_form
from jaxgrad.parity._float64.failures import tolerate
from jaxgrad.parity._float64.inputs import as_if_rounded, constant, jittered, moved
from jaxgrad.parity._float64.memory import Pager, Shadow, fills_alike, flat, is_dense, is_whole
from jaxgrad.parity._float64.operators import (
    Args,
    Kwargs,
    Operator,
    OperatorMode,
    is_inexact,
    leaves_of,
    map_arguments,
    one_by_one,
    tensors_in,
    wide_dtype,
)
from jaxgrad.parity._float64.settings import RandomState
from jaxgrad.parity._float64.tf32 import ProductProbe
from jaxgrad.parity._judge.measured import Scalars
from jaxgrad.parity._judge.numbers import DtypeUse, is_half

_OUTSIDE = "some memory was written outside torch's operators, as by NumPy or a custom kernel"


@dataclasses.dataclass(frozen=True)
class Perturbation:
    """How one float64 run departs from the plain one, in order to measure some noise.

    Attributes:
        nudge: The share by which its inputs are moved.
        perturb_constants: Numbers that are known only to a rounding take other values that they may have had.
        rounding: If not 0, every result is moved as far as its real dtype would round it. This seeds the
            moves.
    """

    nudge: float = 0.0
    perturb_constants: bool = False
    rounding: int = 0


@dataclasses.dataclass
class Operation:
    """One operation, with what the real run made of it. If it has drawn, `drawn()` says what."""

    operator: Operator
    inputs: list[torch.Tensor]
    written: list[torch.Tensor]
    outputs: list[torch.Tensor] = dataclasses.field(default_factory=list)
    drawn: Callable[[], Standard | None] | None = None

    @property
    def changed(self) -> list[torch.Tensor]:
        return self.written + [y for y in self.outputs if not _is_among(y, self.written)]


def _is_among(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(tensor is other for other in others)


def widened_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(wide_dtype(tensor.dtype), copy=True)


class Shadows(OperatorMode):
    """While it is active, torch computes float64 copies of every tensor.

    Args:
        runs: The float64 runs to compute, side by side. Each has its own copies.
        deliberate: The dtypes that a cast really rounds to, since that rounding is part of the formula.
        room: How many bytes of the copies stay in memory between operations. The rest waits on disk.

    Attributes:
        fallback_reason: Why some value had to be taken from the real run, or empty.
        has_rounded_constants: Whether there is anything for a float64 run with `perturb_constants` to do.
        on_operation: Is called after each, with its `args` and `kwargs`.
        probe: Is shown each real operation.
    """

    def __init__(
        self,
        runs: Sequence[Perturbation] = (Perturbation(),),
        deliberate: frozenset[np.dtype] = frozenset(),
        room: float = math.inf,
    ) -> None:
        super().__init__()
        self.runs = runs
        self.deliberate = deliberate
        self.pager = Pager(room)
        self.fallback_reason = ""
        self.has_rounded_constants = False
        self.use = DtypeUse()
        self.scalars = Scalars()
        self.is_paused = False
        self.on_operation: Callable[[Operation, Args, Kwargs], None] | None = None
        self.probe: ProductProbe | None = None
        self._workspaces = WeakIdKeyDictionary()
        """What each float64 run has in place of a workspace of cuDNN's, by the real one's memory."""
        self._shadows = WeakIdKeyDictionary()
        """By the real memory."""
        self._sparse = WeakIdKeyDictionary()
        """The float64 copies of tensors that have no plain memory, by the tensor."""
        self._lazy = WeakIdKeyDictionary()
        """How to make the shadow of each lazy input that no operation has written to, by its memory."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Enter a block of work that is no part of the run."""
        before = self.is_paused
        self.is_paused = True
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            self.is_paused = before

    def forget(self) -> None:
        """Drop all shadows, which would otherwise live as long as the model's weights."""
        self._shadows.clear()
        self._sparse.clear()
        self._workspaces.clear()
        self._lazy.clear()

    def adopt(
        self,
        tensor: torch.Tensor,
        precise: np.ndarray | None = None,
        *,
        is_nudged: bool = True,
        lazily: bool = False,
    ) -> None:
        """Make `tensor` an input. `precise` has more digits of it.

        A lazy shadow exists only during an operation, until one writes to it.
        """
        if not is_inexact(tensor.dtype):
            return
        self.use.given.add(dtype_of(tensor))
        with self.paused():
            alias = tensor.detach()  # It keeps this memory, even if `tensor.data` is replaced.

        def make() -> None:
            values = to_numpy(alias) if precise is None else precise
            copies = []
            for run in self.runs:
                if is_nudged and run.nudge:
                    copies.append(torch.from_numpy(moved(values, run.nudge)).to(alias.device))
                else:
                    copies.append(
                        widened_copy(alias if precise is None else to_tensor(precise)).to(alias.device)
                    )
            self.keep(alias, copies)

        with self.paused():
            self.pager.make_room()
            if lazily and precise is None and self.is_untouched(tensor):  # A tied tensor is adopted twice.
                return
            self._load([tensor], for_good=True)
            if lazily and is_whole(tensor) and tensor.untyped_storage() not in self._shadows:
                self._lazy[tensor.untyped_storage()] = make
            else:
                make()

    def read(self, tensor: torch.Tensor, run: int = 0) -> np.ndarray:
        self.use.given.add(dtype_of(tensor))
        with self.paused():
            self.make_room([tensor])
            self._load([tensor])
            self._renew_if_stale(tensor, is_read=True)
            values = to_numpy(self.copy_of(tensor, run))
            self._unload([tensor])
            return values

    def write(self, tensor: torch.Tensor, run: int, values: torch.Tensor) -> None:
        self.copy_of(tensor, run).copy_(values)
        if is_dense(tensor) and (shadow := self._known(tensor)):
            shadow.on_disk = []

    def is_untouched(self, tensor: torch.Tensor) -> bool:
        """Return whether it is a lazy input that no operation has written to."""
        return is_dense(tensor) and tensor.untyped_storage() in self._lazy

    def peek(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the first run's copy, or else the real values.

        It makes no shadow, so it changes no later result.
        """
        shadow = self._known(tensor) if is_dense(tensor) else None
        if shadow is None or shadow.dtype != tensor.dtype.to_real():
            return widened_copy(tensor)
        return shadow.view(tensor, 0)

    # The shadows

    def _load(self, tensors: list[torch.Tensor], for_good: bool = False) -> None:
        """Make the shadows of those that are lazy inputs. After a write they could not be made again."""
        if not self._lazy:
            return
        for storage in {x.untyped_storage() for x in tensors if is_dense(x)}:
            if storage in self._lazy and storage not in self._shadows:
                self._lazy[storage]()
            if for_good:
                self._lazy.pop(storage, None)

    def _unload(self, tensors: list[torch.Tensor]) -> None:
        for x in tensors:
            if self._lazy and is_dense(x) and x.untyped_storage() in self._lazy:
                self._shadows.pop(x.untyped_storage(), None)

    def _known(self, tensor: torch.Tensor) -> Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        return self.pager.use(shadow) if shadow is not None and shadow.covers(tensor) else None

    def _new_shadow(self, tensor: torch.Tensor, flats: list[torch.Tensor]) -> Shadow:
        return self.pager.use(Shadow(tensor, flats))

    def constants(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Return the float64 copies of floats that come from outside the run."""
        rounded = to_numpy(memory)
        known = constant(rounded)
        self.has_rounded_constants |= known.perturbed is not None
        if rounded.size == 1 and is_half(rounded.dtype):
            self.scalars.add_rounded(rounded)
        return [to_tensor(known.chosen(run.perturb_constants)).to(memory.device) for run in self.runs]

    def copy_of(self, tensor: torch.Tensor, run: int) -> torch.Tensor:
        if not is_dense(tensor):
            if tensor not in self._sparse:
                self._sparse[tensor] = [widened_copy(tensor) for _ in self.runs]
            return self._sparse[tensor][run]
        shadow = self._known(tensor)
        if shadow is None:
            memory = flat(tensor)
            flats = (
                self.constants(memory) if is_inexact(memory.dtype) else [memory.clone() for _ in self.runs]
            )
            shadow = self._shadows[tensor.untyped_storage()] = self._new_shadow(tensor, flats)
        return shadow.view(tensor, run)

    def keep(self, tensor: torch.Tensor, copies: list[torch.Tensor]) -> None:
        """Make these the float64 copies of `tensor`."""
        if not is_dense(tensor):
            self._sparse[tensor] = copies
            return
        shadow = self._known(tensor)
        if shadow is None or shadow.dtype != tensor.dtype.to_real():
            if all(fills_alike(tensor, copy) for copy in copies):
                self._shadows[tensor.untyped_storage()] = self._new_shadow(tensor, list(map(flat, copies)))
                return
            shadow = self._new_shadow(tensor, [widened_copy(flat(tensor)) for _ in copies])
            self._shadows[tensor.untyped_storage()] = shadow
        for run, copy in enumerate(copies):
            shadow.view(tensor, run).copy_(copy)
        shadow.note_write(tensor)

    # Where an operation has no float64, the runs go on from the real values

    def _renewed(self, real: torch.Tensor, reason: str) -> list[torch.Tensor]:
        """Without a `reason` the real values are exact, as a random draw's are."""
        copies = [widened_copy(real) for _ in self.runs]
        if not reason or not is_inexact(real.dtype) or not is_dense(real) or not real.numel():
            return copies
        self.has_rounded_constants = True
        for run, values in zip(self.runs, copies, strict=True):
            if run.perturb_constants:
                values.copy_(to_tensor(jittered(to_numpy(real))))
        return copies

    def _renew_if_stale(self, tensor: torch.Tensor, is_read: bool) -> None:
        shadow = self._known(tensor) if is_dense(tensor) else None
        if shadow is None:
            return
        if shadow.is_blank and is_read and tensor.numel():
            # Something has filled it, perhaps with the very bits that were there from an earlier run.
            stale = [slice(None)]
        else:
            stale = shadow.unseen_writes(tensor)
        if not stale:
            return
        memory = flat(tensor)
        reason = _OUTSIDE if is_inexact(memory.dtype) else ""
        self.fallback_reason = self.fallback_reason or reason
        for part in stale:
            for copy, values in zip(shadow.flats, self._renewed(memory[part], reason), strict=True):
                copy[part] = values
            shadow.note_write(memory[part])

    def _follow_real(self, operation: Operation, is_exact: bool) -> None:
        reason = ""
        has_floats = any(is_inexact(x.dtype) for x in operation.inputs + operation.outputs)
        if has_floats and not is_exact:
            reason = f"torch's {operation.operator.name} ran only in its own dtype"
        self.fallback_reason = self.fallback_reason or reason
        for tensor in operation.changed:
            self.keep(tensor, self._renewed(tensor, reason))

    # One operation

    def handle(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if self.is_paused or operator.func.namespace == "profiler":
            return operator.func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if operator.is_view and all(
            map(is_dense, inputs)
        ):  # It shares its operand's memory, and so its shadow.
            result = operator.func(*args, **kwargs)
            self._report(Operation(operator, inputs, [], tensors_in(result)), args, kwargs)
            return result
        if operator.takes_lists(args) and self._is_too_much_at_once(inputs):
            return self._handle_one_by_one(operator, args, kwargs)
        operation = Operation(operator, inputs, operator.written(args, kwargs))
        # The arguments are widened first, since the real operation may overwrite what they are made from.
        widened = self._widened_arguments(operation, args, kwargs)
        result = self._run_real(operation, args, kwargs)
        result = self.repeat(operation, result, widened)
        self._report(operation, args, kwargs)
        self._unload(inputs)
        return result

    def _report(self, operation: Operation, args: Args, kwargs: Kwargs) -> None:
        if self.on_operation is not None:
            self.on_operation(operation, args, kwargs)

    def _is_too_much_at_once(self, inputs: list[torch.Tensor]) -> bool:
        """A fused step would need the float64 copies of all weights and moments at once."""
        return 4 * sum(x.nbytes for x in inputs if is_dense(x)) > self.pager.room

    def _handle_one_by_one(self, operator: Operator, args: Args, kwargs: Kwargs) -> list[torch.Tensor] | None:
        results = [self.handle(operator, one, kwargs) for one in one_by_one(args)]
        if results[0] is None:  # It works in place.
            return None
        return [y for result in results for y in result]

    def _run_real(self, operation: Operation, args: Args, kwargs: Kwargs) -> Any:
        """Return the real result, and note in `operation` what has happened."""
        operator = operation.operator
        random_state = RandomState(kwargs.get("generator")) if operator.may_draw else None
        result = operator.func(*args, **kwargs)
        operation.outputs = tensors_in(result)
        if random_state is not None and (random_state.has_moved() or operator.draws_unseen(args, kwargs)):
            operation.drawn = functools.partial(standard_form, operator, args, kwargs, result)
        if self.probe is not None:
            self.probe.note(operator, args, kwargs)
        self._note_dtypes(operation)
        self._note_scalars(operation, args)
        return result

    def make_room(self, needed: list[torch.Tensor]) -> None:
        """Keep the shadows in memory within their room, but for those of these tensors."""
        if self.pager.room < math.inf:
            shadows = (self._shadows.get(x.untyped_storage()) for x in needed if is_dense(x))
            self.pager.make_room([shadow for shadow in shadows if shadow is not None])

    def widened(self, argument: Any, run: int) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.copy_of(argument, run)
        return wide_dtype(argument) if isinstance(argument, torch.dtype) else argument

    def _widened_arguments(self, operation: Operation, args: Args, kwargs: Kwargs) -> list[Any] | None:
        """Return `(args, kwargs)` for each float64 run, or None if they cannot be had."""
        in_float32 = operation.operator.only_in_float32(args, kwargs)
        workspaces = operation.operator.workspaces(args, kwargs)
        if any(x.untyped_storage() not in self._workspaces for x in workspaces):
            return None  # The forward pass had no float64. cuDNN would read past the end of the real one.

        def widen(run: int, argument: Any) -> Any:
            if _is_among(argument, in_float32):
                return argument.clone()
            if _is_among(argument, workspaces):
                return self._workspaces[argument.untyped_storage()][run]
            return self.widened(argument, run)

        self.make_room(operation.inputs)
        try:
            self._load(operation.written, for_good=True)
            self._load(operation.inputs)
            for i, x in enumerate(operation.inputs):
                is_read = not _is_among(x, operation.written) and (
                    i > 0 or operation.operator.reads_values(kwargs)
                )
                self._renew_if_stale(x, is_read)
            return [map_arguments(functools.partial(widen, i), (args, kwargs)) for i in range(len(self.runs))]
        except (TypeError, RuntimeError) as error:
            tolerate(error)
            return None  # Such as for bits that are read as another dtype, or a quantized tensor.

    def repeat(self, operation: Operation, result: Any, widened: list[Any] | None) -> Any:
        """Take the operation in each float64 run, and return what the code is to get."""
        operator = operation.operator
        if operator.is_allocation and all(map(is_dense, operation.outputs)):
            self._follow_real(operation, is_exact=True)
            self._shadows[result.untyped_storage()].is_blank = True
            return result
        if operation.drawn is not None:
            self._repeat_draw(operation, operation.drawn(), widened)
            return result
        copies = None if widened is None or operator.is_bookkeeping else self._in_float64(operation, widened)
        if copies is None:
            self._follow_real(operation, is_exact=operator.is_bookkeeping)
            return result
        self._keep_outputs(operation, copies)
        for tensor in operation.changed:
            self._finish(operator, tensor, is_written=_is_among(tensor, operation.written))
        return result if operation.outputs else self.item(result, copies[0])

    def _keep_outputs(self, operation: Operation, copies: list[Any]) -> None:
        """`copies` has the result of each float64 run."""
        for output, *wide_outputs in zip(operation.outputs, *map(tensors_in, copies), strict=True):
            # An operation in place has written to the shadow itself.
            is_in_place = _is_among(output, operation.written) and is_dense(output)
            if not is_in_place or self._known(output) is None:
                self.keep(output, wide_outputs)

    def _repeat_draw(self, operation: Operation, drawn: Standard | None, widened: list[Any] | None) -> None:
        """A draw is an input like any other. What the operation has computed from it is computed again."""
        if drawn is None or drawn.again is None or widened is None:
            self._follow_real(operation, is_exact=drawn is not None and drawn.again is None)
            return
        copies = [drawn.again(named_arguments(operation.operator.func, *arguments)) for arguments in widened]
        for output, *results in zip(operation.outputs, *copies, strict=True):
            self.keep(output, results)

    def item(self, real: Any, exact: Any) -> Any:
        """Return what `.item()` gives.

        Python code goes on with the float64 run's, so that nothing rounded comes back in.
        """
        return exact

    def _in_float64(self, operation: Operation, widened: list[Any]) -> list[Any] | None:
        try:
            copies = [
                operation.operator.in_float64(args, kwargs, operation.inputs, operation.outputs)
                for args, kwargs in widened
            ]
        except Exception as error:  # Whatever float64 lacks. The real operation has just worked.
            tolerate(error)
            return None
        for place, output in enumerate(operation.outputs):
            if operation.operator.is_workspace(output):
                copies = list(map(tensors_in, copies))
                self._workspaces[output.untyped_storage()] = [copy[place] for copy in copies]
                for copy in copies:
                    copy[place] = output.clone()
        form = [(y.shape, wide_dtype(y.dtype)) for y in operation.outputs]
        if any([(y.shape, y.dtype) for y in tensors_in(copy)] != form for copy in copies):
            return None
        return copies

    def _finish(self, operator: Operator, tensor: torch.Tensor, is_written: bool) -> None:
        """Round the float64 copies of a result where they are meant to be rounded."""
        if is_written and is_dense(tensor) and (shadow := self._known(tensor)):
            shadow.note_write(tensor)
        if not is_inexact(tensor.dtype):
            return
        for i, run in enumerate(self.runs):
            if operator.is_cast and dtype_of(tensor) in self.deliberate:
                values = self.copy_of(tensor, i)
                values.copy_(values.to(tensor.dtype))
            elif run.rounding and is_dense(tensor):
                values = self.copy_of(tensor, i)
                values.copy_(to_tensor(as_if_rounded(to_numpy(values), dtype_of(tensor), run.rounding)))

    def _note_dtypes(self, operation: Operation) -> None:
        if not operation.operator.is_move:
            self.use.computed.update(dtype_of(x) for x in operation.inputs if is_inexact(x.dtype))
        elif operation.operator.is_cast and is_inexact(operation.inputs[-1].dtype):
            source = operation.inputs[-1]
            for y in operation.outputs:
                if is_inexact(y.dtype) and y.dtype != source.dtype:
                    self.use.cast.add(dtype_of(y))

    def _note_scalars(self, operation: Operation, args: Args) -> None:
        """Note which constants torch keeps whole, and which it rounds to half precision."""
        operator = operation.operator
        if operator.keeps_numbers:
            self.scalars.kept.update(map(abs, leaves_of(args, float)))
        # The code may make one in half precision itself, as with `torch.tensor(scale).to(x.dtype)`.
        makes_constants = (operator.is_cast or not operation.inputs) and not operator.is_allocation
        if makes_constants:
            for y in operation.outputs:
                if y.numel() == 1 and y.dtype in (torch.bfloat16, torch.float16):
                    self.scalars.add_rounded(to_numpy(y))
