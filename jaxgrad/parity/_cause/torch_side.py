"""Tracing torch's float64 run. This module imports torch.

The trace is a graph with one `Value` for each tensor that an operator makes. A value has no elements, only a
small sketch by which the same tensor can be recognised in JAX's trace. It also points to the user's call that
made it. One call is often several operators: `F.linear(x, w, b)` gives a value for the transpose of `w` and
one for the product, and both point to that line. A gradient points to the call that it is the gradient of.

`Tracer` builds the graph, and `CallLog` the list of calls.
"""

import bisect
import contextlib
import dataclasses
import inspect
import threading
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jaxgrad._bridge import torch_internals
from jaxgrad._bridge.disk import Disk
from jaxgrad._bridge.tensors import to_numpy
from jaxgrad.parity._cause import sketches
from jaxgrad.parity._cause.fixes import TRAPS
from jaxgrad.parity._cause.frames import Stack, current_frames, is_users
from jaxgrad.parity._cause.trace import (
    COTANGENTS,
    INDICES,
    INPUTS,
    ROUTED,
    Action,
    TorchCall,
    Trace,
    Value,
    rounding_error,
)
from jaxgrad.parity._float64.inputs import constant
from jaxgrad.parity._float64.memory import is_dense
from jaxgrad.parity._float64.operators import Operator, OperatorMode, is_inexact, map_arguments, tensors_in
from jaxgrad.parity._float64.shadows import Operation, Shadows
from jaxgrad.parity._judge.numbers import epsilon
from jaxgrad.parity._judge.tolerances import Locating
from jaxgrad.parity._modules import ModuleCall, ModuleTracker

_CALL_INDEX = "jaxgrad call"
_PRODUCTS = ("mul", "div", "mm", "bmm", "addmm", "baddbmm", "convolution")
_REARRANGEMENTS = ("roll", "flip", "repeat", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_RESHAPES = ("view", "_unsafe_view", "t", "transpose", "permute", "expand", "clone", "detach", "alias")
_SELECTIONS = ("index", "index_select", "gather", "masked_select")
# A port may spell these out over several lines, so the values inside them are traced too.
_FUSED = ("norm", "softmax", "nll_loss")


def _described(argument: object) -> Any:
    """Return an argument in the form that `TorchCall` keeps."""
    if torch.is_tensor(argument):
        return list(argument.shape) if is_dense(argument) else []
    if isinstance(argument, tuple | list):
        return tuple(map(_described, argument))
    if isinstance(argument, slice):
        return {"start": _described(argument.start), "stop": _described(argument.stop), "step": argument.step}
    if argument is None or type(argument) in (bool, int, float, str):
        return argument
    return "..." if argument is Ellipsis else str(argument)


def _action(operator: Operator) -> Action:
    name = operator.name.rstrip("_")
    if (operator.is_view or operator.is_move or name in _REARRANGEMENTS) and name not in _SELECTIONS:
        return "move"
    if name in _PRODUCTS:
        return "product"
    return "sum" if name == "add" else "other"


def _note_errors(value: Value, real: np.ndarray, exact: np.ndarray) -> None:
    value.error = rounding_error(real, exact)
    is_constant = value.action == "leaf" and not value.sources
    if is_constant and constant(real).perturbed is not None:
        value.constant_error = epsilon(real.dtype)


def _lengths(value: Value) -> list[int]:
    return [length for length in value.shape if length != 1]


class Enough(Exception):
    """The rest of a run is not needed."""


class _Results(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[torch.Tensor] = []

    def handle(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        result = operator.func(*args, **kwargs)
        self.found += tensors_in(result)
        return result


class UserCall(NamedTuple):
    """A call as the user wrote it. Its arguments are None if they are unknown."""

    name: str
    args: Any
    kwargs: Any


def _frame_of_trap() -> types.FrameType | None:
    """Return the outermost function of `torch.nn.functional` that is running now and is a known trap."""
    found = None
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code.co_filename):
        is_functional = frame.f_globals is vars(torch.nn.functional)
        if is_functional and frame.f_code.co_name.lstrip("_") in TRAPS:
            found = frame
        frame = frame.f_back
    return found


def _call_in(frame: types.FrameType) -> UserCall:
    (first, *others), _, _, variables = inspect.getargvalues(frame)
    kwargs = {name: variables[name] for name in others}
    return UserCall(frame.f_code.co_name.lstrip("_"), (variables[first],), kwargs)


def _as_the_stack_shows(call: UserCall, stack: Stack) -> UserCall:
    """Return an operator under the name that the user has written, as far as that can be told."""
    if call.name in TRAPS:
        return call
    if call.name == "lift_fresh":
        return UserCall("tensor", None, None)
    if "scaled_dot_product" in call.name:  # Each kernel has a name of its own.
        return UserCall("scaled_dot_product_attention", None, None)
    for frame in stack.called:
        if frame.file.endswith("functional.py") and frame.function.isidentifier():
            return UserCall(frame.function, None, None)
        layer, _, method = frame.function.partition(".")
        if method == "forward" and layer != "Sequential":
            return UserCall(layer.lstrip("_"), None, None)
    return call._replace(name=call.name.strip("_"))


class CallLog:
    """Finds the user's call that each operator belongs to, and adds it to the trace.

    Attributes:
        running: The call that is under way, if something reports those.
        paired_layers: The model's layers that have a counterpart in JAX.
        modules: Says which layer is running, once it has been attached to a model.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.running: UserCall | None = None
        self.paired_layers: Collection[str] = ()
        self.modules = ModuleTracker(self._on_enter, self._on_leave)
        self._position = 0
        """As in `TorchCall`."""
        self._latest_added: UserCall | None = None
        self._latest_frame: types.FrameType | None = None
        self._differentiated = 0
        """The call whose gradient the backward pass has last been seen to take."""
        self._forward: list[tuple[int, int]] = []
        """For each operation, how many of autograd's nodes there were after it, and its call."""
        self._thread = threading.get_ident()
        self._unlabelled: tuple[list[torch.Tensor], int] = [], 0
        """The latest results on another thread, with their call.

        On a GPU autograd has a thread of its own, which numbers its nodes by itself. So those are labelled,
        which is possible only once their operation has returned.
        """

    def _on_enter(self, call: ModuleCall) -> None:
        # A checkpointed layer runs again in the backward pass.
        if call.name in self.paired_layers and torch_internals.running_node() is None:
            self.trace.layers.append(call.name)
            self._position = 2 * len(self.trace.layers) - 1

    def _on_leave(self, name: str) -> None:
        if name in self.paired_layers:
            self._position = 2 * len(self.trace.layers)

    def label_latest_nodes(self) -> None:
        outputs, call_index = self._unlabelled
        self._unlabelled = [], 0
        nodes: list[Any] = [y.grad_fn for y in outputs if y.grad_fn is not None]
        for node in nodes:
            node.metadata[_CALL_INDEX] = call_index

    def note_differentiable(self, outputs: list[torch.Tensor], call_index: int) -> None:
        """Remember this call, so that the nodes which autograd has made for it can be led back to it."""
        if threading.get_ident() == self._thread:
            self._forward.append((torch_internals.count_of_nodes(), call_index))
        else:
            self._unlabelled = outputs, call_index

    def index_for(self, operator: Operator, args: Any, kwargs: Any) -> int:
        """Return the index in `Trace.calls` of the call that this operator belongs to."""
        call = UserCall(operator.name, args, kwargs)
        node = torch_internals.running_node()
        if node is not None:
            return self._in_backward_pass(node, call)
        if self.running is not None and self.running is self._latest_added:
            return len(self.trace.calls) - 1
        if self.running is None:
            # Nothing reports the calls, as in a loop. But a function that is written in Python has a frame.
            previous = self._latest_frame
            self._latest_frame = _frame_of_trap()
            if self._latest_frame is not None and self._latest_frame is previous:
                return len(self.trace.calls) - 1
            if self._latest_frame is not None:
                call = _call_in(self._latest_frame)
        stack = Stack.of(current_frames())
        return self._add(self.running or call, stack, self._position, self.modules.current)

    def _in_backward_pass(self, node: int, call: UserCall) -> int:
        """A gradient belongs to the call that it is of, unless the user has written its formula."""
        stack = Stack.of(current_frames())
        position = self._position
        layer = self.modules.current
        label = torch_internals.notes_of_running_node().get(_CALL_INDEX)
        if label is not None:
            self._differentiated = label
        elif self._forward:
            place = bisect.bisect(self._forward, node, key=lambda entry: entry[0])
            if place < len(self._forward):
                _, self._differentiated = self._forward[place]
                position = self.trace.calls[self._differentiated].position
            else:  # The nodes that fill in `.grad` have the last number.
                position = -1
            location = self.trace.calls[self._differentiated].location
            layer = location.layer if location else ""
        else:  # No forward pass has been traced.
            return self._add(call, stack, position, layer)
        if stack.user is None:
            return self._differentiated
        return self._add(call, stack, position, layer)

    def _add(self, call: UserCall, stack: Stack, position: int, layer: str) -> int:
        if self.running is None and self._latest_frame is None:
            call = _as_the_stack_shows(call, stack)
        location = stack.location(call.name)
        if location is not None:
            location = dataclasses.replace(location, layer=layer)
        kwargs = None
        if call.args is not None:
            kwargs = {key: _described(x) for key, x in call.kwargs.items()}
        self._latest_added = self.running
        self.trace.calls.append(TorchCall(location, _described(call.args or ()), kwargs, position))
        return len(self.trace.calls) - 1


class Tracer:
    """Notes each operation of `shadows`, which calls it. A value goes by its index in the trace.

    Attributes:
        largest: A tensor with more elements gets no sketch.
        wanted: If set, nothing is sketched. These values are kept in `kept`, and then the run is ended.
        masked: Gives a value without the positions that are not compared.
    """

    def __init__(self, shadows: Shadows) -> None:
        self.shadows = shadows
        self.largest = np.inf
        self.wanted: Collection[int] | None = None
        self.kept: dict[int, Any] = {}
        self.masked: Callable[[np.ndarray], np.ndarray] | None = None
        self._disk = Disk()
        self.start_anew()

    def start_anew(self) -> None:
        """Forget all that has been traced."""
        self.trace = Trace()
        self.calls = CallLog(self.trace)
        self._by_tensor = WeakIdKeyDictionary()
        """Each tensor's value, with the last write to its memory that this includes."""
        self._by_memory = WeakIdKeyDictionary()
        self._from_trainable: set[int] = set()
        """The values that come from a tensor which requires a gradient, with no stop in between."""

    # Values

    def _exact(self, tensor: torch.Tensor) -> np.ndarray:
        return to_numpy(self.shadows.peek(tensor))

    def _add(self, value: Value, exact: np.ndarray, original: Value | None = None) -> int:
        """`original` has the same elements, which saves sorting them."""
        index = self.trace.add(value)
        if self.wanted is not None:
            if index in self.wanted:
                self.kept[index] = self._disk.keep(exact)
            if len(self.kept) == len(self.wanted):
                raise Enough
            return index
        if value.is_activation and self.masked is not None:
            exact = self.masked(exact)
        if original is not None and original.sketch and self.masked is None:
            # A view with the same axes in the same order is at most a transpose of equal ones.
            is_same = _lengths(original) == _lengths(value)
            value.sketch = original.sketch if is_same else sketches.rearranged(original.sketch, exact)
            return index
        value.sketch = sketches.sketch(exact, sketches.in_order(exact))
        if value.sketch and value.error > Locating.CANCELLED:
            value.sketch = value.sketch._replace(is_distinctive=False)
        return index

    def _needs_elements(self, tensor: torch.Tensor, sources: int) -> bool:
        """Return whether the next value, which is no weight, is to be sketched or kept."""
        if self.wanted is not None and len(self.trace.values) not in self.wanted:
            return False
        if sources & COTANGENTS and tensor.numel() in self.trace.weight_sizes:
            return False  # It is taken for the gradient of a large weight.
        return is_dense(tensor) and not tensor.is_quantized and tensor.numel() <= self.largest

    def _new(
        self,
        tensor: torch.Tensor,
        parents: tuple[int, ...],
        sources: int,
        action: Action,
        call_index: int,
        is_view: bool = False,
    ) -> int:
        dtype = str(tensor.dtype).removeprefix("torch.")
        value = Value(parents, sources, action, call_index, tuple(_described(tensor)), dtype)
        for parent in parents:
            sources |= self.trace.values[parent].sources
        if self.trace.is_weight(parents, sources, action):
            if action == "leaf":
                self.trace.note_weight(value)
            return self.trace.add(value)
        if not self._needs_elements(tensor, sources):
            return self.trace.add(value)
        exact = self._exact(tensor)
        if is_view and len(parents) == 1 and (original := self.trace.values[parents[0]]).size == value.size:
            value.error = original.error
            return self._add(value, exact, original)
        if is_inexact(tensor.dtype):
            _note_errors(value, to_numpy(tensor), exact)
        return self._add(value, exact)

    def _remember(self, tensor: torch.Tensor, index: int, is_written: bool) -> None:
        memory = tensor.untyped_storage() if is_dense(tensor) else tensor
        if is_written or memory not in self._by_memory:
            self._by_memory[memory] = index
        self._by_tensor[tensor] = index, self._by_memory[memory]

    def declare(self, tensor: torch.Tensor, sources: int) -> int:
        """Make it a leaf: an input, a weight, a cotangent or, with no sources, a constant."""
        index = self._new(tensor, (), sources, "leaf", -1)
        self._remember(tensor, index, is_written=bool(sources))
        return index

    def declare_input(self, tensor: torch.Tensor) -> None:
        self.declare(tensor, INPUTS if is_inexact(tensor.dtype) else INDICES)

    def index_of(self, tensor: torch.Tensor) -> int:
        last_write = self._by_memory.get(tensor.untyped_storage() if is_dense(tensor) else tensor)
        if last_write is None:
            return self.declare(tensor, 0)
        index, included = self._by_tensor.get(tensor, (last_write, last_write))
        return index if included == last_write else last_write

    # Operations

    def _inside(
        self, operator: Operator, args: Any, kwargs: Any, parents: tuple[int, ...], call_index: int
    ) -> None:
        spelled_out = torch_internals.decomposition(operator.func)
        if spelled_out is None:
            return
        # A fused kernel computes in float32 even for inputs in half precision.
        is_double = any(x.dtype == torch.float64 for x in tensors_in(args))
        args, kwargs = map_arguments(
            lambda x: self.shadows.peek(x).clone() if torch.is_tensor(x) else x, (args, kwargs)
        )
        results = _Results()
        with contextlib.suppress(Exception), results:  # They only refine the place.
            spelled_out(*args, **kwargs)
        floats = "float64" if is_double else "float32"
        for y in results.found:
            if is_inexact(y.dtype) or y.dtype == torch.bool:
                dtype = "bool" if y.dtype == torch.bool else floats
                self._add(Value(parents, 0, "other", call_index, tuple(y.shape), dtype), to_numpy(y))

    def _parents(self, operation: Operation) -> tuple[list[torch.Tensor], tuple[int, ...]]:
        """Return the tensors whose elements the operation reads, and their values."""
        inputs = operation.inputs if operation.operator.reads_values({}) else []
        if operation.drawn is not None:  # It overwrites what was there.
            inputs = [x for x in inputs if not any(x is y for y in operation.written)]
        return inputs, tuple(dict.fromkeys(map(self.index_of, inputs)))

    def _is_spelled_out(self, operator: Operator, inputs: list[torch.Tensor]) -> bool:
        is_fused = any(word in operator.name for word in _FUSED)
        return is_fused and all(x.numel() <= self.largest for x in inputs)

    def __call__(self, operation: Operation, args: Any, kwargs: Any) -> None:
        self.calls.label_latest_nodes()
        if not operation.changed:
            return
        operator = operation.operator
        call_index = self.calls.index_for(operator, args, kwargs)
        inputs, parents = self._parents(operation)
        is_gradient = torch_internals.running_node() is not None and not torch.is_grad_enabled()
        if is_gradient:
            # Batch norm's backward pass takes the running statistics too, and leaves them as they are.
            self._add_results(operator, operation.outputs, parents, COTANGENTS, call_index)
            return
        # An operation in place has already changed its tensor.
        unchanged = [x for x in inputs if not any(x is y for y in operation.written)]
        parents = self._through_stops(unchanged, parents)
        first_result = len(self.trace.values)
        self.calls.note_differentiable(operation.outputs, call_index)
        if self._is_spelled_out(operator, inputs):
            self._inside(operator, args, kwargs, parents, call_index)
        self._add_results(operator, operation.changed, parents, 0, call_index)
        if any(x.requires_grad for x in inputs) or not self._from_trainable.isdisjoint(parents):
            results = range(first_result, len(self.trace.values))
            self._from_trainable.update(x for x in results if self.trace.values[x].action != "stop")

    def _through_stops(self, inputs: list[torch.Tensor], parents: tuple[int, ...]) -> tuple[int, ...]:
        """Return the parents, with a stop after each that has lost its gradient, as under `no_grad`."""
        if not torch.is_grad_enabled() or torch_internals.running_node() is not None:
            return parents
        stops = {}
        for tensor in inputs:
            index = self.index_of(tensor)
            if index in self._from_trainable and not tensor.requires_grad and is_inexact(tensor.dtype):
                stops[index] = self._new(
                    tensor, (index,), 0, "stop", self.trace.values[index].call_index, True
                )
                self._remember(tensor, stops[index], is_written=False)
        return tuple(stops.get(parent, parent) for parent in parents)

    def _add_results(
        self,
        operator: Operator,
        results: list[torch.Tensor],
        parents: tuple[int, ...],
        sources: int,
        call_index: int,
    ) -> None:
        if operator.name in _SELECTIONS and all(self.trace.values[i].is_activation for i in parents):
            sources |= ROUTED
        # autograd calls the operator `detach` too, so only the user's own call cuts a gradient off.
        is_stop = self.calls.running is not None and self.calls.running.name == "detach"
        action = "stop" if is_stop else _action(operator)
        for tensor in results:
            if operator.is_allocation:  # Whatever its memory holds is no value.
                index = self.trace.add(Value((), 0, "leaf", call_index, (), "bool"))
            else:
                index = self._new(tensor, parents, sources, action, call_index, operator.name in _RESHAPES)
            self._remember(tensor, index, is_written=not operator.is_view)


class UserCalls(TorchFunctionMode):
    """Reports the calls as the user wrote them. The shadows see only the operators that those are made of."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        # An attribute, such as `.mT`, comes as its descriptor's `__get__`.
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        self.tracer.calls.running = UserCall(getattr(named, "__name__", str(func)).strip("_"), args, kwargs)
        try:
            return func(*args, **kwargs)
        finally:
            self.tracer.calls.running = None
